"""The fallback validation split of a dataset without `val/`. It is chosen once, and is stable as the dataset grows."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from agriseg_tf.data.dataset import Frame
from agriseg_tf.data.splits import (
    HELD_OUT_FILE,
    HELD_OUT_FRACTION,
    read_held_out,
    read_held_out_recordings,
    split_held_out,
    write_held_out,
)
from agriseg_tf.io.paths import get_natural_sort_key, get_normalized_stem


def split_fallback_val(root: Path, frames: Sequence[Frame], warnings: list[str]) -> dict[str, list[Frame]]:
    """Split training frames into "train" and "val", following `held_out.json` if it exists.

    Args:
        root: The dataset directory.
        frames: All labelled training frames.
        warnings: Receives the messages about the choice.

    Returns:
        The frames by split. "val" is missing if there are too few frames.
    """
    recorded_frames = _find_recorded_val_frames(root, frames)
    val_frames = recorded_frames or _choose_val_frames(frames)
    if not val_frames:
        return {"train": list(frames)}
    warnings.append(
        f"There is no val/, so {len(val_frames)} of the training frames are held out for validation."
    )
    if frames[0].metadata.recording and len({frame.metadata.recording for frame in frames}) == 1:
        warnings.append(
            "All frames are from one recording, so val is a segment of it, which inflates scores."
        )
    if recorded_frames and len(val_frames) < HELD_OUT_FRACTION * len(frames) / 4:
        warnings.append(
            f"That is few for {len(frames)} frames. Add a val/ directory, or remove {root / HELD_OUT_FILE} to "
            "choose them again."
        )
    return {
        "train": [frame for frame in frames if frame not in val_frames],
        "val": [frame for frame in frames if frame in val_frames],
    }


def record_fallback_val(root: Path, splits: Mapping[str, Sequence[Frame]], warnings: list[str]) -> None:
    """Add any new "val" frames of `splits` to `held_out.json`. A write failure is appended to `warnings`."""
    recorded_stems, val_frames = read_held_out(root), splits.get("val", ())
    try:
        if new_stems := set(map(_get_frame_stem, val_frames)) - recorded_stems:
            recordings = _get_recording_ids(val_frames) - _get_recording_ids(splits["train"])
            write_held_out(root, recorded_stems | new_stems, recordings)
    except OSError as error:
        warnings.append(
            f"{root / HELD_OUT_FILE} cannot be written ({error.strerror}), so adding frames may change val."
        )


def split_fallback_val_v1(frames: Iterable[Frame]) -> dict[str, list[Frame]]:
    """Return the "train" and "val" that release 0.1.0 derived from `frames` without a `held_out.json`."""
    frames = sorted(frames, key=lambda frame: get_natural_sort_key(Path(frame.name).name))
    # That release recognised only the recordings of extracted frames and of GoPro images.
    recordings = [
        metadata.recording if metadata.video or str(metadata.recording).startswith("GOPR") else None
        for metadata in (frame.metadata for frame in frames)
    ]
    train_frames, val_frames = split_held_out(frames, recordings)
    train_keys = {frame.image_key for frame in train_frames}
    return {
        "train": train_frames + [frame for frame in val_frames if frame.image_key in train_keys],
        "val": [frame for frame in val_frames if frame.image_key not in train_keys],
    }


def _find_recorded_val_frames(root: Path, frames: Sequence[Frame]) -> set[Frame]:
    """Return the listed frames, all frames of the listed recordings, and any duplicates of their images."""
    stems, recordings = read_held_out(root), read_held_out_recordings(root)
    image_keys = {
        frame.image_key
        for frame in frames
        if _get_frame_stem(frame) in stems or frame.metadata.recording in recordings
    }
    val_frames = {frame for frame in frames if frame.image_key in image_keys}
    return val_frames if len(val_frames) < len(frames) else set()


def _choose_val_frames(frames: Sequence[Frame]) -> set[Frame]:
    # Sparse masks give unreliable scores, so dense masks are preferred.
    dense_frames = [frame for frame in frames if frame.coverage == "dense"]
    candidates = dense_frames if len(dense_frames) > 1 else frames
    retained, selected = split_held_out(candidates, [frame.metadata.recording for frame in candidates])
    recordings = _get_recording_ids(selected) - _get_recording_ids(retained)
    val_frames = {*selected, *(frame for frame in frames if frame.metadata.recording in recordings)}
    train_keys = {frame.image_key for frame in frames if frame not in val_frames}
    return {frame for frame in val_frames if frame.image_key not in train_keys}


def _get_recording_ids(frames: Iterable[Frame]) -> set[str]:
    return {frame.metadata.recording for frame in frames if frame.metadata.recording}


def _get_frame_stem(frame: Frame) -> str:
    return get_normalized_stem(Path(frame.name))
