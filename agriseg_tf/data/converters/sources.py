"""List the frames to convert: those of a dataset directory, or predictions with their images."""

from dataclasses import dataclass, replace
from pathlib import Path

from agriseg_tf.camera import Camera
from agriseg_tf.data.bands import BANDS_FILE
from agriseg_tf.data.frame_metadata import CAMERA_FILE, FrameMetadata, MetadataFinder
from agriseg_tf.data.layout import LAYOUT_HINT, find_entries
from agriseg_tf.data.splits import HELD_OUT_FILE, read_held_out
from agriseg_tf.data.undistortion_policy import resolve_undistortion
from agriseg_tf.errors import DataError
from agriseg_tf.io.input_tracker import InputTracker, make_unique_stems
from agriseg_tf.io.paths import get_normalized_stem, list_files
from agriseg_tf.media.images import IMAGE_SUFFIXES

#: The split of predictions, which is also CVAT's name for a subset without a name.
DEFAULT_SPLIT = "default"


@dataclass(frozen=True)
class SourceFrame:
    """The files of one frame.

    Attributes:
        undistortion_camera: The camera to undistort the image with so that it aligns with the mask, if any.
    """

    split: str
    image_path: Path
    mask_path: Path
    metadata: FrameMetadata
    undistortion_camera: Camera | None = None


def list_dataset_frames(directory: Path, notes: list[str]) -> list[SourceFrame]:
    """List the labelled frames of a dataset directory. Frames in its `held_out.json` are in "val".

    Args:
        directory: The dataset directory.
        notes: Receives warnings about unlabelled frames and unused files.

    Returns:
        The frames.

    Raises:
        DataError: If the layout is invalid or there is no labelled frame.
    """
    if (directory / BANDS_FILE).exists():
        raise DataError(f"{directory} has a {BANDS_FILE}, but the output formats hold only 8-bit RGB images.")
    tracker, errors = InputTracker(directory), list[str]()
    entries = find_entries(tracker, errors, notes, masks_optional=False)
    if errors:
        raise DataError(f"{directory} is not a valid dataset:\n  " + "\n  ".join(errors))
    has_val = any(entry.split == "val" for entry in entries)
    held_out_stems = (
        set() if has_val or not (directory / HELD_OUT_FILE).exists() else read_held_out(directory)
    )
    frames = [
        SourceFrame(
            "val"
            if entry.split == "train" and get_normalized_stem(entry.image) in held_out_stems
            else entry.split,
            entry.image,
            entry.mask,
            entry.metadata,
        )
        for entry in entries
        if entry.mask
    ]
    if not frames:
        raise DataError(
            f"{directory} contains no images with masks. {LAYOUT_HINT} "
            "To convert the output of `agriseg predict`, pass its input directory as `images`."
        )
    notes += tracker.format_warnings()
    return frames


def list_predicted_frames(
    directory: Path, image_directory: Path, output: Path, notes: list[str]
) -> list[SourceFrame]:
    """Pair the label files that `predict` wrote with its input images.

    Args:
        directory: The output directory of `predict`.
        image_directory: Contains the input images, at any depth.
        output: The conversion's output directory, which is not searched.
        notes: Receives warnings about labels without an image, and other unused files.

    Returns:
        The frames.

    Raises:
        DataError: If no label file has an image.
    """
    tracker = InputTracker([directory, image_directory], excluded_directories=[output])
    mask_by_stem = {get_normalized_stem(path): path for path in list_files(directory, {".png"})}
    is_same_directory = directory.resolve() == image_directory.resolve()
    images = [
        path
        for path in tracker.files
        if path.suffix.lower() in IMAGE_SUFFIXES
        and (
            path.parent == directory and path.suffix != ".png"
            if is_same_directory
            else tracker.get_source_input(path) == image_directory
        )
    ]
    # `predict` writes a camera file if its labels are aligned with the undistorted images.
    camera = Camera.load(directory / CAMERA_FILE) if (directory / CAMERA_FILE).is_file() else None
    tracker.mark_used(directory / "classes.csv", directory / CAMERA_FILE)
    find_metadata, frames = MetadataFinder(), []
    for image, unique_stem in zip(images, make_unique_stems(images), strict=True):
        # `predict` reads only the top level of a directory, so deeper images do not affect those stems.
        stems = [unique_stem, image.stem] if image.parent == image_directory else [unique_stem]
        masks = (mask_by_stem.pop(get_normalized_stem(Path(f"{stem}.png")), None) for stem in stems)
        if mask := next(filter(None, masks), None):
            metadata = find_metadata(image)
            undistortion_camera = resolve_undistortion(camera, metadata, image, corrected=False)
            metadata = replace(metadata, camera=undistortion_camera or metadata.camera)
            frames.append(SourceFrame(DEFAULT_SPLIT, image, mask, metadata, undistortion_camera))
            tracker.mark_used(image, mask)
    if not frames:
        raise DataError(
            f"No PNG file in {directory} is named after an image in {image_directory}. For a video or a bag, extract "
            "images with `agriseg frames`, and run `agriseg predict` on those."
        )
    for mask in mask_by_stem.values():
        tracker.mark_skipped("labels without an image", mask)
    notes += tracker.format_warnings()
    return frames
