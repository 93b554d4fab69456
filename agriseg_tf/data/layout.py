"""The layout of a dataset directory: each image's split, mask file and metadata."""

from pathlib import Path
from typing import NamedTuple

from agriseg_tf.data.bands import BANDS_FILE
from agriseg_tf.data.frame_metadata import (
    CAMERA_FILE,
    METADATA_FILE,
    FrameMetadata,
    read_frame_metadata,
    read_metadata_file,
)
from agriseg_tf.data.splits import HELD_OUT_FILE, SPLITS
from agriseg_tf.data.unlabelled_index import UNLABELLED_INDEX_FILE, get_index_key, read_unlabelled_index
from agriseg_tf.errors import DataError
from agriseg_tf.io.input_tracker import InputTracker
from agriseg_tf.io.paths import get_normalized_stem, list_files
from agriseg_tf.media.band_files import BandFiles, group_band_files
from agriseg_tf.media.images import IMAGE_SUFFIXES, KNOWN_IMAGE_SUFFIXES
from agriseg_tf.runtime.bands import BandSet

LAYOUT_HINT = "A dataset contains classes.csv, train/images and train/masks; val/ and test/ are optional."

_SPLIT_ALIASES = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_METADATA_FILES = "classes.csv", BANDS_FILE, HELD_OUT_FILE, UNLABELLED_INDEX_FILE, "skipped.txt"


class DatasetEntry(NamedTuple):
    """The files of one frame.

    Attributes:
        image: The image file. If the frame has a file for each band, this has the frame's stem and does not exist.
        mask: None for an unlabelled frame.
        band_files: The files that hold its bands, or None in an RGB dataset.
    """

    split: str
    image: Path
    mask: Path | None
    metadata: FrameMetadata
    band_files: BandFiles | None = None


def find_split_directories(root: Path) -> dict[str, Path]:
    """Find the directory that contains `images/` and `masks/` for each split. `Val` and `valid` count as "val".

    Returns:
        The directory of each split that exists. If `root` itself contains `images/`, it is that of "train".

    Raises:
        DataError: If two directories match the same split.
    """
    directories: dict[str, Path] = {}
    for path in sorted(root.iterdir()) if root.is_dir() else ():
        split = _SPLIT_ALIASES.get(path.name.lower(), path.name.lower())
        is_split = split in SPLITS and path.is_dir() and (path.name == split or (path / "images").is_dir())
        if is_split and directories.setdefault(split, path) != path:
            raise DataError(
                f"{directories[split]} and {path} could both be {split}. Merge them, or rename one."
            )
    if (root / "images").is_dir():
        if "train" in directories:
            raise DataError(f"{root} has both images/ and train/. Move images/ and masks/ into a split.")
        directories["train"] = root
    return {split: directories[split] for split in SPLITS if split in directories}


def index_images_by_stem(
    directory: Path, errors: list[str], *, allow_subdirectories: bool = False
) -> dict[str, Path]:
    """List the image files directly in `directory`.

    Args:
        directory: The directory to list. It need not exist.
        errors: Receives a message for each duplicate stem, and for each subdirectory that contains images.
        allow_subdirectories: Whether to ignore subdirectories instead.

    Returns:
        The files by normalized stem, which is what pairs an image with its mask.
    """
    paths: dict[str, Path] = {}
    if not directory.is_dir():
        return paths
    for path in list_files(directory, KNOWN_IMAGE_SUFFIXES):
        first_path = paths.setdefault(get_normalized_stem(path), path)
        if first_path != path:
            errors.append(f"{first_path} and {path} share a stem, which pairs images with masks. Rename one.")
    if not allow_subdirectories:
        _check_subdirectories(directory, errors)
    return paths


def _check_subdirectories(directory: Path, errors: list[str]) -> None:
    for child in sorted(directory.glob("*/")):
        if child.is_dir() and not child.name.startswith((".", "@")) and list_files(child, IMAGE_SUFFIXES):
            errors.append(f"{child} is a subdirectory, which is not read. Move its images into {directory}.")


def index_frames_by_stem(
    directory: Path, bands: BandSet | None, errors: list[str], *, allow_subdirectories: bool = False
) -> dict[str, tuple[Path, BandFiles | None]]:
    """Return the `image` and `band_files` of a `DatasetEntry` for each frame in `directory`, by normalized stem.

    Files that match no pattern of `bands` are omitted. The other arguments are as for `index_images_by_stem`.
    """
    if not bands or not directory.is_dir():
        paths = index_images_by_stem(directory, errors, allow_subdirectories=allow_subdirectories)
        return {stem: (path, None) for stem, path in paths.items()}
    # The files of a frame may share a stem, as with the patterns *.jpg and *.tif.
    frames, _ = group_band_files(list_files(directory, KNOWN_IMAGE_SUFFIXES), bands, errors)
    if not allow_subdirectories:
        _check_subdirectories(directory, errors)
    return {get_normalized_stem(path): (path, files) for path, files in frames.items()}


def find_entries(
    tracker: InputTracker,
    errors: list[str],
    warnings: list[str],
    *,
    masks_optional: bool,
    bands: BandSet | None = None,
) -> list[DatasetEntry]:
    """Pair the images of a dataset directory with their masks and metadata.

    Args:
        tracker: Has the dataset directory as its only input. Each file that is used is marked in it.
        errors, warnings: Receive the messages.
        masks_optional: Whether an image may lack a mask although `to_label.json` does not list it.
        bands: The dataset's bands, whose patterns group files into frames.

    Returns:
        An entry for each image that has no error.
    """
    [root] = tracker.inputs
    tracker.mark_used(*(root / name for name in _METADATA_FILES))
    directories, unlabelled_keys, entries = find_split_directories(root), read_unlabelled_index(root), []
    for split, directory in (directories or {"train": root}).items():
        images = index_frames_by_stem(directory / "images", bands, errors)
        masks = index_images_by_stem(directory / "masks", errors)
        if not images and not directories and masks_optional:
            images = index_frames_by_stem(root, bands, errors, allow_subdirectories=True)
        elif not images and directories and list_files(directory, IMAGE_SUFFIXES):
            errors.append(f"{directory} contains images outside images/ and masks/. {LAYOUT_HINT}")
        tracker.mark_used(*masks.values())
        warnings += [
            f"{mask} has no image, and is not used." for stem, mask in masks.items() if stem not in images
        ]
        listed_metadata, unlabelled_count = _read_listed_metadata(tracker, [root, directory], errors), 0
        for stem, (image, band_files) in images.items():
            tracker.mark_used(*(band_files.values() if band_files else [image]))
            if not (
                stem in masks or masks_optional or get_index_key(root, directory, stem) in unlabelled_keys
            ):
                errors.append(
                    f"{image} has no mask. Add {directory / 'masks' / image.stem}.png, label it, or remove it."
                )
                continue
            unlabelled_count += stem not in masks
            try:
                metadata = read_frame_metadata(image, listed_metadata)
            except DataError as error:
                errors.append(str(error))
            else:
                entries.append(DatasetEntry(split, image, masks.get(stem), metadata, band_files))
        if unlabelled_count and not masks_optional:
            warnings.append(f"Still to label: {unlabelled_count} of the images in {directory}.")
    return entries


def _read_listed_metadata(
    tracker: InputTracker, directories: list[Path], errors: list[str]
) -> dict[str, FrameMetadata]:
    """Merge the `frames.json` files of `directories`. A later directory takes precedence."""
    merged: dict[str, FrameMetadata] = {}
    for directory in dict.fromkeys(directories):
        try:
            metadata_by_stem = read_metadata_file(directory)
        except DataError as error:
            errors += {str(error)} - set(errors)
            continue
        tracker.mark_used(directory / METADATA_FILE)
        if any(metadata.camera for metadata in metadata_by_stem.values()):
            tracker.mark_used(directory / CAMERA_FILE)
        merged |= metadata_by_stem
    return merged
