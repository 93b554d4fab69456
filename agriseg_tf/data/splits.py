"""Holding out frames. Consecutive video frames are near-duplicates, so a random split would leak."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec
import numpy as np

from agriseg_tf.io.json_files import read_json_record, write_json

SPLITS = ("train", "val", "test")
HELD_OUT_FRACTION = 0.15
HELD_OUT_FILE = "held_out.json"
_VERSION = 1


class _HeldOutRecord(msgspec.Struct):
    frames: list[str]
    recordings: list[str] = []


def sample_evenly[T](items: Sequence[T] | np.ndarray, max_count: int) -> list[T]:
    """Return up to `max_count` evenly spaced `items` in order, from the first to the last."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(max_count, len(items))).astype(int)]


def split_held_out[T](
    frames: Sequence[T], recordings: Sequence[str | None] | None = None
) -> tuple[list[T], list[T]]:
    """Hold out as close to 15% of the frames as is possible without dividing a recording.

    Frames without a recording id are held out as one block at their end. So are those of a dataset that consists of
    a single recording.

    Args:
        frames: The frames, sorted by name.
        recordings: Each frame's recording id, or None where it is unknown.

    Returns:
        The training frames and the held-out frames, both in their original order.
    """
    if len(frames) < 2:
        return list(frames), []
    if recordings is None or len(set(recordings)) == 1:
        recordings = [None] * len(frames)
    target_count = max(1, round(HELD_OUT_FRACTION * len(frames)))
    ungrouped = [index for index, recording in enumerate(recordings) if recording is None]
    sizes = Counter(recording for recording in recordings if recording is not None)
    last_recording_by_sum = _find_subset_sums(sizes, target_count)

    def get_block_size(grouped_count: int) -> int:
        return min(len(ungrouped), max(0, target_count - grouped_count))

    def compute_deviation(grouped_count: int) -> tuple[float, float]:
        # A ratio, because holding out 1% is worse than holding out 30%. Ties are broken so that grouped and
        # ungrouped frames contribute in proportion.
        count = grouped_count + get_block_size(grouped_count)
        proportional_count = HELD_OUT_FRACTION * (len(frames) - len(ungrouped))
        return max(count / target_count, target_count / count), abs(grouped_count - proportional_count)

    feasible = [
        count for count in (0, *last_recording_by_sum) if 0 < count + get_block_size(count) < len(frames)
    ]
    remaining = min(
        [count for count in feasible if 2 * count <= len(frames)] or feasible, key=compute_deviation
    )
    held_out = set(ungrouped[len(ungrouped) - get_block_size(remaining) :])
    selected_recordings = set()
    while remaining:
        selected_recordings.add(last_recording_by_sum[remaining])
        remaining -= sizes[last_recording_by_sum[remaining]]
    held_out.update(index for index, recording in enumerate(recordings) if recording in selected_recordings)
    return (
        [frame for index, frame in enumerate(frames) if index not in held_out],
        [frame for index, frame in enumerate(frames) if index in held_out],
    )


def _find_subset_sums(sizes: Counter[str], target_count: int) -> dict[int, str]:
    """Map each subset sum of `sizes` to the recording that first completes it, trying later recordings first."""
    # Bit n of `reachable` represents the sum n. Only sums below `target_count` are extended.
    last_recording_by_sum: dict[int, str] = {}
    reachable, below_target, exhausted_sizes = 1, (1 << target_count) - 1, set()
    for recording, size in reversed(sizes.items()):
        if size in exhausted_sizes:
            continue
        new_sums = (reachable & below_target) << size & ~reachable
        if not new_sums:
            exhausted_sizes.add(size)
        reachable |= new_sums
        while new_sums:
            total = new_sums.bit_length() - 1
            last_recording_by_sum[total], new_sums = recording, new_sums ^ 1 << total
    return last_recording_by_sum


def write_held_out(root: Path, stems: Iterable[str], recordings: Iterable[str] = ()) -> None:
    """Write `held_out.json`, which fixes the fallback validation split of a dataset without `val/`.

    Args:
        root: The dataset directory.
        stems: The held-out frames.
        recordings: Recordings that are held out entirely. They are added to those already listed.
    """
    all_recordings = sorted({*recordings, *read_held_out_recordings(root)})
    write_json(
        root / HELD_OUT_FILE, {"frames": sorted(stems), "recordings": all_recordings}, version=_VERSION
    )


def read_held_out(root: Path) -> set[str]:
    """Return the stems in the `held_out.json` of `root`, if it exists. Raises `DataError` if it is invalid."""
    return set(_read_held_out_record(root).frames)


def read_held_out_recordings(root: Path) -> set[str]:
    """Return the recordings in the `held_out.json` of `root`, if it lists any frame."""
    record = _read_held_out_record(root)
    return set(record.recordings if record.frames else ())


def _read_held_out_record(root: Path) -> _HeldOutRecord:
    path = root / HELD_OUT_FILE
    return read_json_record(path, _HeldOutRecord, _VERSION) if path.exists() else _HeldOutRecord([])
