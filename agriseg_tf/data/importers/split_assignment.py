"""Assign each imported frame to a split, and drop duplicate images."""

from collections.abc import Sequence
from dataclasses import replace

from agriseg_tf.data.dataset import Dataset
from agriseg_tf.data.importers.annotations import AnnotatedImage
from agriseg_tf.data.importers.file_index import FileIndex
from agriseg_tf.data.importers.split_definitions import SPLIT_PRECEDENCE, read_declared_splits
from agriseg_tf.data.importers.staging import StagedImage
from agriseg_tf.data.recording_ids import guess_recording_ids
from agriseg_tf.data.splits import HELD_OUT_FRACTION, split_held_out
from agriseg_tf.errors import DataError
from agriseg_tf.io.input_tracker import format_truncated_list

BY_RECORDING = "by-recording"


def resolve_source_splits(index: FileIndex, items: Sequence[AnnotatedImage], split: str | None) -> None:
    """Set each item's split from `split`, or else its annotation, a declaration or its directories.

    Raises:
        DataError: If the source's declarations conflict and `split` is None.
    """
    try:
        declared_splits = read_declared_splits(index)
    except DataError:
        if not split:
            raise
        declared_splits = {}
    for item in items:
        if split in (None, BY_RECORDING):
            item.split = (
                item.split
                or declared_splits.get(item.image_path)
                or index.get_path_split(item.annotation_path)
                or index.get_path_split(item.image_path)
            )
        else:
            item.split = split


def drop_duplicates(
    frames: Sequence[StagedImage], existing: Dataset | None, index: FileIndex
) -> list[StagedImage]:
    """Drop images that `existing` contains, exact duplicates, and duplicates across splits.

    Returns:
        The remaining frames. The dropped ones are recorded in `index` as skipped.
    """
    existing_splits = existing.splits.values() if existing else ()
    existing_keys = {frame.image_key for split_frames in existing_splits for frame in split_frames}
    first_by_key: dict[str, StagedImage] = {}
    dropped = set()
    for frame in sorted(frames, key=lambda frame: (*SPLIT_PRECEDENCE, None).index(frame.item.split)):
        if frame.image_key in existing_keys:
            index.mark_skipped("images that the dataset already contains", frame.item.image_path)
        elif (first := first_by_key.setdefault(frame.image_key, frame)) is frame:
            continue
        elif first.item.split == frame.item.split and first.mask_key != frame.mask_key:
            # A second, different annotation of an image is additional data.
            continue
        else:
            difference = "" if first.mask_key == frame.mask_key else ", with a different mask"
            index.mark_skipped(
                "duplicate images",
                f"{frame.item.image_path} (identical to {first.item.image_path}{difference})",
            )
        dropped.add(frame)
    return [frame for frame in frames if frame not in dropped]


def assign_splits(
    frames: Sequence[StagedImage],
    existing: Dataset | None,
    split: str | None,
    index: FileIndex,
    notes: list[str],
) -> dict[StagedImage, str]:
    """Assign the final splits. A frame without one follows its recording, or else goes to train or val.

    Args:
        frames: The new frames.
        existing: The dataset that they are appended to, if any.
        split: The `split` argument of `import_dataset`.
        index: The source's files.
        notes: Receives warnings.

    Returns:
        The split of each frame.
    """
    splits = {frame: frame.item.split for frame in frames if frame.item.split}
    if split == BY_RECORDING:
        _guess_missing_recordings(frames, index)
        splits = dict.fromkeys(
            _select_test_frames(frames) if "test" in splits.values() and not existing else (), "test"
        )
    elif not split and not existing:
        if len(splits) == len(frames) and "train" not in splits.values():
            notes.append("The source has no training frames, so its frames were assigned to new splits.")
            splits = {}
        elif "train" in splits.values() and len(splits) < len(frames):
            unassigned = format_truncated_list(
                [frame.item.image_path for frame in frames if frame not in splits]
            )
            notes.append(f"The source declares no split for {unassigned}, which may therefore be trained on.")
        if "val" not in splits.values():
            splits = {frame: name for frame, name in splits.items() if name != "train"}
    existing_splits = existing.splits.items() if existing else ()
    assignments = [(frame.metadata.recording, name) for name, members in existing_splits for frame in members]
    total_count = len(assignments) + len(frames)
    assignments += [(frame.metadata.recording, name) for frame, name in splits.items()]
    # New frames of a recording that is already in two splits go to train.
    split_by_recording = {
        recording: name
        for recording, name in sorted(assignments, key=lambda pair: pair[1] == "train")
        if recording
    }
    for frame in frames:
        if frame.metadata.recording in split_by_recording and (split == BY_RECORDING or not frame.item.split):
            splits[frame] = split_by_recording[frame.metadata.recording]
    remaining = [frame for frame in frames if frame not in splits]
    # Frames that are in val only because of their recording do not count as a val split for the others.
    has_val = not split and any(frame.item.split == name == "val" for frame, name in splits.items())
    validation_frames = [] if has_val else _select_validation_frames(remaining, existing, total_count, notes)
    splits = dict.fromkeys(remaining, "train") | splits | dict.fromkeys(validation_frames, "val")

    leaking_recordings = {
        recording
        for recording, name in assignments
        if recording and name != "train" and split_by_recording[recording] == "train"
    }
    if leaking_recordings and not split:
        notes.append(
            f"The recording of {format_truncated_list(sorted(leaking_recordings))} is in several splits, which "
            f'inflates scores. To keep each recording in one split, pass `split="{BY_RECORDING}"`.'
        )
    # Copies of one image with different masks go to the split of the first.
    split_by_key: dict[str, str] = {}
    return {frame: split_by_key.setdefault(frame.image_key, name) for frame, name in splits.items()}


def _select_validation_frames(
    frames: Sequence[StagedImage], existing: Dataset | None, total_count: int, notes: list[str]
) -> Sequence[StagedImage]:
    recordings = [frame.metadata.recording for frame in frames]
    is_one_recording = len(set(recordings)) == 1 and recordings[0] is not None
    if existing and is_one_recording:
        return (
            frames
            if len(existing.splits.get("val", ())) + len(frames) <= HELD_OUT_FRACTION * total_count
            else []
        )
    validation_frames = split_held_out(frames, recordings)[1]
    if validation_frames and is_one_recording:
        notes.append("All frames are from one recording, so val is its last segment, which inflates scores.")
    return validation_frames


def _guess_missing_recordings(frames: Sequence[StagedImage], index: FileIndex) -> None:
    """Derive a recording id from the file name and directories of each frame that has none."""
    guesses = guess_recording_ids([frame.item.image_path.stem for frame in frames], [None] * len(frames))
    for frame, guess in zip(frames, guesses, strict=True):
        recording = "/".join(filter(None, [*index.get_context(frame.item.image_path).subjects, guess]))
        frame.metadata = replace(frame.metadata, recording=frame.metadata.recording or recording or None)


def _select_test_frames(frames: Sequence[StagedImage]) -> Sequence[StagedImage]:
    recordings = [frame.metadata.recording for frame in frames]
    has_enough_recordings = len(set(recordings)) > 2 or None in recordings
    return split_held_out(frames, recordings)[1] if has_enough_recordings else []
