"""A frame's edits, applied in timestamp order regardless of the order in which they arrive.

A delayed stroke from one tab therefore lies under a later stroke from another, and an undo removes only its own edit.
Edits are logged in the cache directory to survive a restart. The mask remains the only authoritative copy.
"""

import struct
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from agriseg_tf.labeling.edits import LabelEdit, decode_label_map, encode_label_map
from agriseg_tf.pipeline.cache import get_cache_directory

_LOG_RETENTION_SECONDS = 7 * 24 * 3600
# Precedes the compressed runs of each log record. The first record holds the initial label map instead of an edit.
_RECORD_HEADER = struct.Struct("<Q?QI")


class EditHistory:
    """The edits that produced a frame's labels.

    Args:
        frame_key: Names the log file.
        labels: The saved labels. If replaying the log gives other labels, for example because another program wrote
            the mask, the history starts empty.

    Attributes:
        labels: The current labels. The array is replaced and never mutated, so it can be read without a lock.
    """

    def __init__(self, frame_key: str, labels: np.ndarray) -> None:
        self.labels, self._log_path = labels, _get_log_directory() / frame_key
        self._edits: dict[int, LabelEdit] = {}
        with suppress(OSError, ValueError, struct.error, zlib.error):
            initial_record, *edits = _read_log(self._log_path)
            self._initial_map, self._edits = initial_record.runs, {edit.timestamp: edit for edit in edits}
            if np.array_equal(self._replay_edits(self._edits), labels):
                return
        self._initial_map, self._edits = encode_label_map(labels), {}

    def __contains__(self, edit: LabelEdit) -> bool:
        return edit.timestamp in self._edits

    @property
    def latest_timestamp(self) -> int:
        return max(self._edits, default=0)

    def is_newest(self, edit: LabelEdit) -> bool:
        """Return whether `edit` applies directly to `labels`, without a replay."""
        return edit.timestamp > self.latest_timestamp and edit.undone_timestamp not in self._edits

    def compute_labels_with(self, edit: LabelEdit) -> np.ndarray:
        """Return the labels that result from adding `edit`. The history is unchanged."""
        if not self.is_newest(edit):
            return self._replay_edits(self._edits | {edit.timestamp: edit})
        flat_labels = self.labels.flatten()
        edit.apply_to(flat_labels)
        return flat_labels.reshape(self.labels.shape)

    def record_edit(self, edit: LabelEdit, labels: np.ndarray) -> None:
        """Add `edit` after `labels`, the result of `compute_labels_with(edit)`, have been saved."""
        records = [edit] if self._edits else [LabelEdit(0, self._initial_map), edit]
        with suppress(OSError):
            self._log_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._log_path.open("ab" if self._edits else "wb") as log:
                log.writelines(_encode_records(records))
        self._edits[edit.timestamp], self.labels = edit, labels

    def _replay_edits(self, edits: dict[int, LabelEdit]) -> np.ndarray:
        flat_labels = decode_label_map(self._initial_map)
        undone_timestamps = {edit.undone_timestamp for edit in edits.values()}
        for timestamp, edit in sorted(edits.items()):
            # An edit and its undo cancel out. An undo of an unknown edit is applied, which restores the old values.
            if timestamp not in undone_timestamps and edit.undone_timestamp not in edits:
                edit.apply_to(flat_labels)
        return flat_labels.reshape(self.labels.shape)


def remove_old_logs() -> None:
    """Delete the edit logs that have not been written for a week."""
    for path in _get_log_directory().glob("*"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _LOG_RETENTION_SECONDS:
                path.unlink()


def _get_log_directory() -> Path:
    return get_cache_directory() / "edits"


def _encode_records(edits: Iterable[LabelEdit]) -> Iterator[bytes]:
    for edit in edits:
        payload = zlib.compress(edit.runs, 1)
        yield (
            _RECORD_HEADER.pack(edit.timestamp, edit.is_conditional, edit.undone_timestamp, len(payload))
            + payload
        )


def _read_log(path: Path) -> Iterator[LabelEdit]:
    with path.open("rb") as log:
        while header := log.read(_RECORD_HEADER.size):
            timestamp, is_conditional, undone_timestamp, length = _RECORD_HEADER.unpack(header)
            yield LabelEdit(timestamp, zlib.decompress(log.read(length)), is_conditional, undone_timestamp)
