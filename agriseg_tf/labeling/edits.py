"""The wire format of label maps and edits: runs of pixels in row-major order, as little-endian uint32."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from agriseg_tf.errors import UsageError
from agriseg_tf.run_length_encoding import find_runs

_EDIT_RUN = struct.Struct("<4I")


def encode_label_map(values: np.ndarray) -> bytes:
    """Return `values` as (value, length) pairs. A run may span several rows."""
    starts, lengths = find_runs(values)
    return np.stack([values.take(starts), lengths], 1).astype("<u4").tobytes()


def decode_label_map(runs: bytes) -> np.ndarray:
    """Return the flat uint8 array that `encode_label_map` encoded as `runs`."""
    values, lengths = np.frombuffer(runs, "<u4").reshape(-1, 2).T
    return np.repeat(values.astype(np.uint8), lengths)


class LabelEdit(NamedTuple):
    """One stroke or answer, or the undo of one.

    Attributes:
        timestamp: When the user made the edit, in microseconds since the epoch. It also identifies the edit.
        runs: (start, length, old value, new value) for every covered pixel, whether or not it changed.
        is_conditional: Whether only pixels that still have the old value change, as for answers and proposals.
        undone_timestamp: The timestamp of the edit that this one undoes, or 0.
    """

    timestamp: int
    runs: bytes
    is_conditional: bool = False
    undone_timestamp: int = 0

    def validate(self, pixel_count: int, allowed_values: Sequence[int]) -> None:
        """Raise `UsageError` unless all runs lie within `pixel_count` pixels and write one of `allowed_values`."""
        if len(self.runs) % _EDIT_RUN.size:
            raise UsageError(
                f"An edit has {len(self.runs)} bytes, but must have a multiple of {_EDIT_RUN.size}."
            )
        starts, lengths, _, new_values = np.frombuffer(self.runs, "<u4").reshape(-1, 4).astype(np.int64).T
        if np.any(starts + lengths > pixel_count) or lengths.sum() > pixel_count:
            raise UsageError(f"An edit extends beyond the frame's {pixel_count} pixels.")
        if not np.isin(new_values, allowed_values).all():
            raise UsageError("An edit writes a value that is not a class index, void or unlabelled.")

    def apply_to(self, flat_labels: np.ndarray) -> None:
        """Apply the edit to `flat_labels` in place."""
        # Unpacked lazily: as Python lists, the runs of the largest edit would need almost a gigabyte.
        for start, length, old_value, new_value in _EDIT_RUN.iter_unpack(self.runs):
            run = flat_labels[start : start + length]
            run[run == old_value if self.is_conditional else ...] = new_value
