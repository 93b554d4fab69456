"""Loading a dataset directory, with all of its errors reported together."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from agriseg_tf.camera import Camera
from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.concurrency import map_in_threads
from agriseg_tf.data.bands import BANDS_FILE, create_band_set, measure_ranges, read_band_table
from agriseg_tf.data.dataset import ArrayReader, Dataset, Frame
from agriseg_tf.data.frame_metadata import get_common_camera
from agriseg_tf.data.layout import LAYOUT_HINT, DatasetEntry, find_entries
from agriseg_tf.data.masks import read_mask
from agriseg_tf.data.sparse_masks import has_unlabelled_record, read_unlabelled_pixels
from agriseg_tf.data.splits import SPLITS, sample_evenly
from agriseg_tf.data.undistortion_policy import resolve_undistortion
from agriseg_tf.data.validation_split import record_fallback_val, split_fallback_val
from agriseg_tf.errors import DataError
from agriseg_tf.io.input_tracker import InputTracker, format_truncated_list
from agriseg_tf.io.paths import PathLike
from agriseg_tf.media.band_files import read_band_image, read_sample_types
from agriseg_tf.media.images import UnknownBitDepthError, read_image
from agriseg_tf.runtime.bands import COLOR_NAMES, BandSet

type _Splits = dict[str, list[Frame]]

# The number of images that are examined for 10- to 14-bit samples, after a dataset has failed to load as RGB.
_MAX_PROBED_IMAGES = 16


def load(
    root: PathLike, *, classes: ClassSet | None = None, record: bool = True, fill_void: bool = False
) -> Dataset:
    """Open a dataset directory. Every image and mask is read once, for validation.

    Args:
        root: The dataset directory.
        classes: A teacher's classes. With them, any image may lack a mask. If all do, the dataset takes these classes.
        record: Whether to write a fallback validation split to `held_out.json`, so that it stays the same as the
            dataset grows.
        fill_void: Declare all void pixels of the training masks as unlabelled, so that training fills them in.

    Returns:
        The dataset. Its `notes` contain the warnings.

    Raises:
        DataError: If the dataset is invalid. The message has a line for each error.
    """
    root = Path(root)
    if not root.is_dir():
        raise DataError(f"{root} is not a directory. {LAYOUT_HINT}")
    return _load_directory(root, read_band_table(root), classes, record, fill_void, [])


def _load_directory(
    root: Path,
    bands: BandSet | None,
    classes: ClassSet | None,
    record: bool,
    fill_void: bool,
    warnings: list[str],
) -> Dataset:
    tracker, masks_optional, teacher_classes = InputTracker(root), classes is not None, classes
    errors: list[str] = []
    entries = find_entries(tracker, errors, warnings, masks_optional=masks_optional, bands=bands)
    bands = bands and _add_sample_types(bands, entries)
    labelled_entries = [entry for entry in entries if entry.mask]
    if labelled_entries or classes is None:
        classes = ClassSet.read(root / "classes.csv")
    else:
        _warn_about_unused_classes(root / "classes.csv", classes, warnings)
    splits: _Splits = defaultdict(list)
    read_frame = partial(_read_labelled_frame, root, classes, bands, tracker)
    for entry, frame in _read_frames(labelled_entries, read_frame, errors):
        is_filled = fill_void and entry.split == "train"
        splits[entry.split].append(frame.mark_void_as_unlabelled() if is_filled else frame)
    if errors and not bands and (bands := _find_undeclared_bands(entries)):
        warning = (
            f"The images use only the low bits of 16, so they are read as the bands {bands}, with a normalization "
            f"that is measured on train. To name the bands, add a {BANDS_FILE}."
        )
        return _load_directory(root, bands, teacher_classes, record, fill_void, [warning])
    if not errors and not splits and not masks_optional:
        errors.append(
            " ".join([f"{root} contains no images with masks.", LAYOUT_HINT, *tracker.format_warnings()])
        )
    camera = _find_common_camera(labelled_entries or entries, errors)
    _warn_about_shared_recordings(splits, warnings)
    if has_fallback_val := "val" not in splits and "train" in splits:
        splits.update(split_fallback_val(root, splits["train"], warnings))
    _check_duplicates(splits, errors, warnings)
    _check_labels(root, classes, splits, errors, warnings)
    _raise_if_errors(root, errors)
    if has_fallback_val and record:
        record_fallback_val(root, splits, warnings)
    unlabelled_entries = [entry for entry in entries if not entry.mask and entry.split == "train"]
    data = Dataset(
        classes,
        {split: splits[split] for split in SPLITS if split in splits},
        root,
        warnings + tracker.format_warnings(),
        camera,
        has_fallback_val,
        partial(_read_unlabelled_frames, root, unlabelled_entries, bands, camera),
    )
    if not bands or not entries:
        return data
    readers = [frame.image for frame in data.splits.get("train", ())] or [
        _create_image_reader(entry, bands) for entry in unlabelled_entries or entries
    ]
    return data.with_bands(measure_ranges(bands, readers))


def _warn_about_unused_classes(path: Path, teacher_classes: ClassSet, warnings: list[str]) -> None:
    """Warn if a dataset without masks has a class list that differs from `teacher_classes`, which replace it."""
    with suppress(DataError):
        classes = ClassSet.read(path)
        has_other_roles = any(classes.roles) and classes.roles != teacher_classes.roles
        if classes.names != teacher_classes.names or has_other_roles:
            warnings.append(
                f"{path} is not used, because the dataset has no mask and takes the teacher's classes and roles. "
                "To use it, label part of a frame. To rename, merge or drop the teacher's classes, pass `mapping`."
            )


def _add_sample_types(bands: BandSet, entries: Sequence[DatasetEntry]) -> BandSet:
    """Return `bands` with the sample types of the first readable frame, which all others must then have."""
    for entry in entries:
        with suppress(DataError):
            return read_sample_types(entry.band_files or {}, bands)
    return bands


def _find_undeclared_bands(entries: Sequence[DatasetEntry]) -> BandSet | None:
    """Return the bands of a dataset of 10- to 14-bit color or gray images, or None for any other dataset."""
    for entry in sample_evenly(entries, _MAX_PROBED_IMAGES):
        try:
            read_image(entry.image)
        except UnknownBitDepthError:
            for names in (["gray"], COLOR_NAMES):
                bands = create_band_set(names)
                with suppress(DataError):
                    if "16-bit" in read_sample_types({"": entries[0].image}, bands).sample_types:
                        return bands
            return None
        except DataError:
            continue
    return None


def _create_image_reader(entry: DatasetEntry, bands: BandSet | None) -> ArrayReader:
    if bands and entry.band_files:
        files = {pattern: path.absolute() for pattern, path in entry.band_files.items()}
        return partial(read_band_image, files, bands)
    return partial(read_image, entry.image.absolute())


def _raise_if_errors(root: Path, errors: list[str]) -> None:
    if errors:
        lines = "\n".join(errors).split("\n")
        raise DataError(f"{root} has {len(lines)} error{'s' * (len(lines) > 1)}:\n  " + "\n  ".join(lines))


def _read_labelled_frame(
    root: Path, classes: ClassSet, bands: BandSet | None, tracker: InputTracker, entry: DatasetEntry
) -> Frame:
    assert entry.mask
    root, mask_path = root.absolute(), entry.mask.absolute()
    read_indices = partial(read_mask, mask_path, classes)
    if bands and entry.band_files:
        read_pixels = partial(read_band_image, entry.band_files, bands)
    else:
        read_pixels = partial(read_image, entry.image, tracker.mark_skipped)
    frame = Frame.from_readers(str(entry.image), read_pixels, read_indices)

    def read_unlabelled() -> np.ndarray:
        return read_unlabelled_pixels(root, mask_path, read_indices())

    has_unlabelled = (
        frame.pixel_counts[VOID] and has_unlabelled_record(root, mask_path) and read_unlabelled().any()
    )
    return replace(
        frame,
        image=_create_image_reader(entry, bands),
        metadata=entry.metadata,
        read_unlabelled=read_unlabelled if has_unlabelled else None,
    )


def _read_unlabelled_frames(
    root: Path, entries: Sequence[DatasetEntry], bands: BandSet | None, camera: Camera | None
) -> list[Frame]:
    def read_frame(entry: DatasetEntry) -> Frame:
        frame = Frame.from_image_reader(str(entry.image), _create_image_reader(entry, bands), entry.metadata)
        required_camera = resolve_undistortion(camera, entry.metadata, entry.image, corrected=False)
        return frame.undistort(required_camera) if required_camera else frame

    errors: list[str] = []
    frames = [frame for _, frame in _read_frames(entries, read_frame, errors)]
    _raise_if_errors(root, errors)
    return frames


def _read_frames(
    entries: Sequence[DatasetEntry], read_frame: Callable[[DatasetEntry], Frame], errors: list[str]
) -> list[tuple[DatasetEntry, Frame]]:
    """Read the entries in parallel. Each one that fails is omitted, and its message is appended to `errors`."""

    def try_read_frame(entry: DatasetEntry) -> Frame | DataError:
        try:
            return read_frame(entry)
        except DataError as error:
            return error

    results = list(
        tqdm(
            map_in_threads(try_read_frame, entries),
            "Checking",
            len(entries),
            leave=False,
            delay=2,
            disable=None,
        )
    )
    errors += [str(result) for result in results if isinstance(result, DataError)]
    return [
        (entry, result) for entry, result in zip(entries, results, strict=True) if isinstance(result, Frame)
    ]


def _find_common_camera(entries: Sequence[DatasetEntry], errors: list[str]) -> Camera | None:
    try:
        return get_common_camera({str(entry.image): entry.metadata for entry in entries})
    except DataError as error:
        errors.append(str(error))
        return None


def _warn_about_shared_recordings(splits: _Splits, warnings: list[str]) -> None:
    recordings = {
        split: {frame.metadata.recording for frame in frames if frame.metadata.recording}
        for split, frames in splits.items()
    }
    for split in ("val", "test"):
        if shared := sorted(recordings.get("train", set()) & recordings.get(split, set())):
            warnings.append(
                f"train and {split} share the recording of {format_truncated_list(shared)}, which inflates scores."
            )


def _check_duplicates(splits: _Splits, errors: list[str], warnings: list[str]) -> None:
    first_occurrences: dict[str, tuple[str, Frame]] = {}
    for split, frames in splits.items():
        for frame in frames:
            first_split, first_frame = first_occurrences.setdefault(frame.image_key, (split, frame))
            message = f"{first_frame.name} and {frame.name} are the same image"
            if first_split != split:
                errors.append(f"{message}, in {first_split} and {split}, which inflates scores. Remove one.")
            elif first_frame is not frame:
                warnings.append(f"{message}.")


def _check_labels(
    root: Path, classes: ClassSet, splits: _Splits, errors: list[str], warnings: list[str]
) -> None:
    split_counts = {
        split: np.sum([frame.pixel_counts for frame in frames], axis=0) for split, frames in splits.items()
    }
    total_counts = np.sum([np.zeros(256), *split_counts.values()], axis=0)
    is_void_listed = any(entry.id == 255 or entry.name.lower() == "void" for entry in classes.entries)
    # In a sparse mask, 255 is declared as unlabelled, so it cannot be a second class.
    are_all_sparse = all(
        frame.coverage == "sparse"
        for frames in splits.values()
        for frame in frames
        if frame.pixel_counts[:VOID].any()
    )
    is_binary = total_counts[VOID] and np.count_nonzero(total_counts[:VOID]) == 1
    if is_binary and not is_void_listed and not are_all_sparse:
        errors.append(
            f"The masks contain one class and the value 255, which {root / 'classes.csv'} does not list, so it "
            "may be void or a second class. Add a row for id 255, with the class's name or 'void'."
        )
    if "train" in split_counts:
        absent = [
            name for name, count in zip(classes.names, split_counts["train"], strict=False) if not count
        ]
        if len(absent) == len(classes):
            errors.append(f"The training masks in {root} are all void. Label some pixels.")
        elif absent:
            warnings.append(
                f"No training pixel is labelled {', '.join(absent)}, so a model cannot learn that."
            )
