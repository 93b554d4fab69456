"""The operations behind the HTTP API. All tabs share one session, so their edits are merged."""

import functools
import shlex
import threading
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from agriseg_tf.classes import VOID
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.labeling.active_learning import ActiveLearner
from agriseg_tf.labeling.annotation_store import UNLABELED, AnnotationStore
from agriseg_tf.labeling.background_worker import BackgroundWorker
from agriseg_tf.labeling.class_editing import (
    ClassListChange,
    apply_class_change,
    describe_classes,
    update_mapping,
)
from agriseg_tf.labeling.edit_history import EditHistory, remove_old_logs
from agriseg_tf.labeling.edits import LabelEdit, encode_label_map
from agriseg_tf.labeling.encoder_loader import EncoderLoader
from agriseg_tf.labeling.frame_records import FileSignature, FrameRecord, get_file_signature
from agriseg_tf.labeling.model_prior import ModelPrior
from agriseg_tf.labeling.original_masks import find_original_mask, get_revert_target
from agriseg_tf.labeling.prefetcher import ProposalPrefetcher
from agriseg_tf.labeling.previews import crop_thumbnail
from agriseg_tf.labeling.query_strategy import PixelQuery
from agriseg_tf.labeling.regions import DEFAULT_REGION_COUNT, MAX_REGION_COUNT, compute_superpixels

_MAX_OPEN_FRAMES = 4
_CACHED_IMAGE_COUNT = 2


class StaleVersionError(Exception):
    """The page has an outdated class list or frame list."""


@dataclass
class _OpenFrame:
    history: EditHistory
    revision: int  # The CRC-32 of the labels.
    file_signatures: tuple[FileSignature, FileSignature]


class LabelingSession:
    """Thread-safe access to a dataset for the pages. Dicts are returned as JSON, and bytes as in `edits`.

    Args:
        store: The dataset.
        prior: The model whose predictions are the initial proposals. By default, the dataset's starting model.
    """

    def __init__(self, store: AnnotationStore, prior: ModelPrior | None) -> None:
        remove_old_logs()
        self.store, self._prior, self._loader = store, prior, EncoderLoader()
        self._open_frames: dict[FrameRecord, _OpenFrame] = {}
        self._lock = threading.RLock()
        self._read_cached_image = functools.lru_cache(_CACHED_IMAGE_COUNT)(
            lambda frame, signature: frame.read_image()
        )
        self._prefetcher = ProposalPrefetcher(store, self._read_saved_labels, self._loader, prior)
        self._learner: ActiveLearner | None = None

    @property
    def learner(self) -> ActiveLearner:
        """The active learner. It starts on first use, because it encodes every training frame."""
        with self._lock:
            self._learner = self._learner or ActiveLearner(self.store, self._read_saved_labels, self._loader)
            return self._learner

    def reload_store(self, version: str | None = None) -> None:
        """Load the changes that other programs made to the dataset.

        Args:
            version: The store version that the caller knows, or None to skip the check.

        Raises:
            StaleVersionError: If `version` is outdated.
            DataError: If classes.csv has become invalid.
        """
        with self._lock:
            if self.store.reload_classes():
                self._open_frames.clear()
            for frame in self.store.reload_states():
                self._mark_changed(frame)
            if version not in (None, self.store.version):
                raise StaleVersionError("The dataset's classes or frames have changed.")

    def get_model_warnings(self) -> list[str]:
        """Return warnings about classes that the model and the dataset do not share."""
        return self._prior.get_warnings(self.store.classes) if self._prior else []

    def describe_dataset(self) -> dict[str, Any]:
        """Return the description that every page loads first. `classes` is empty until the user chooses some."""
        with self._lock:
            store = self.store
            return {
                "key": store.key,
                "version": store.version,
                "name": store.root.resolve().name,
                "directory": str(store.root.resolve()),
                "trainCommand": format_train_command(store),
                "classes": describe_classes(store.classes) if store.has_classes else [],
                "startingModel": store.starting_model and store.starting_model.name,
                "frames": [{"key": key, "name": frame.name} for key, frame in store.frames.items()],
                "frameStates": self._encode_frame_states(),
                "defaultRegionCount": DEFAULT_REGION_COUNT,
                "bandView": store.bands and store.bands.describe_view(),
                "warnings": self.get_model_warnings(),
            }

    def add_class(self, name: str) -> None:
        """Append a class, with the errors of `AnnotationStore.add_class`."""
        with self._lock:
            self.store.add_class(name)
            self.reload_store()

    def change_classes(self, change: ClassListChange, version: str | None) -> None:
        """Apply `change` to the class list of store `version`, with the errors of `apply_class_change`."""
        with self._lock:
            self.reload_store(version)
            previous_names = self.store.classes.names if self.store.has_classes else ()
            apply_class_change(self.store, change)
            if prior := self._prior:
                model_names = prior.model.classes.names
                prior.mapping = update_mapping(prior.mapping, model_names, previous_names, change.new_names)
            self.reload_store()

    def pop_query(self) -> PixelQuery | None:
        """Return the next query, or None if none is ready. No two tabs get the same one."""
        with self._lock:
            return self.learner.pop_query()

    def read_image(self, frame: FrameRecord) -> np.ndarray:
        """Return the RGB pixels that training reads, whatever the file's format, orientation or color profile."""
        return self._read_cached_image(frame, get_file_signature(frame.source_path))

    def render_thumbnail(self, frame: FrameRecord, y: int, x: int) -> np.ndarray:
        """Return a thumbnail around a pixel of `frame`. Raises `UsageError` if (`y`, `x`) is outside the image."""
        image = self.read_image(frame)
        if y >= image.shape[0] or x >= image.shape[1]:
            raise UsageError(f"The pixel y={y}, x={x} is outside {frame.name}.")
        return crop_thumbnail(image, y, x)

    def compute_regions(self, frame: FrameRecord, count: int) -> bytes:
        """Return about `count` superpixels of `frame`. Raises `UsageError` if `count` is out of range."""
        if not 1 <= count <= MAX_REGION_COUNT:
            raise UsageError(f"`count` must be from 1 to {MAX_REGION_COUNT}. Received {count}.")
        return encode_label_map(compute_superpixels(self.read_image(frame), count))

    def read_labels(self, frame: FrameRecord) -> tuple[bytes, dict[str, Any]]:
        """Return the labels of `frame` and their metadata."""
        with self._lock:
            labels, metadata = self._open_frame(frame).history.labels, self._get_metadata(frame)
        return encode_label_map(labels), metadata | {"height": labels.shape[0], "width": labels.shape[1]}

    def read_original_labels(self, frame: FrameRecord) -> bytes:
        """Return the labels that Revert restores. Raises `DataError` if there are none of the image's size."""
        with self._lock:
            size = self._open_frame(frame).history.labels.shape
            if not get_revert_target(self.store.root, frame):
                raise DataError(f"{frame.name} has not been edited here, so there is nothing to revert.")
            labels = self.store.read_original_labels(frame)
        if labels is not None and labels.shape != size:
            raise DataError(
                f"{find_original_mask(self.store.root, frame)} does not have the image's current size."
            )
        return encode_label_map(np.full(size, UNLABELED, np.uint8) if labels is None else labels)

    def compute_mask_checksum(self, frame: FrameRecord) -> int | None:
        """Return the CRC-32 of the mask file, as in a report's repair link, or None if `frame` has no mask."""
        with self._lock:
            return zlib.crc32(frame.mask_path.read_bytes()) if frame.mask_path.exists() else None

    def propose_labels(self, frame: FrameRecord) -> tuple[bytes, dict[str, Any]]:
        """Return the proposals for `frame` and their metadata."""
        with self._lock:
            labels, metadata = self._open_frame(frame).history.labels, self._get_metadata(frame)
        return encode_label_map(self._prefetcher.propose_labels(frame, labels)), metadata

    def get_frame_status(self, frame: FrameRecord) -> dict[str, Any]:
        """Return the metadata by which a page detects that its labels or proposals of `frame` are stale."""
        with self._lock:
            notice = self._prefetcher.get_notice(frame)
            return self._get_metadata(frame) | {"notice": notice, "frameStates": self._encode_frame_states()}

    def save_edit(self, frame: FrameRecord, edit: LabelEdit, version: str | None = None) -> dict[str, Any]:
        """Apply an edit and write the mask. Saving the same edit again has no further effect.

        Args:
            frame: The edited frame.
            edit: The edit.
            version: The store version whose class indices `edit` uses.

        Returns:
            The frame's metadata. `baseRevision` is the revision to which `edit` was applied, or None after a replay.
            `isApplied` is False if a new edit changed no pixel.

        Raises:
            StaleVersionError: If `version` is outdated.
            UsageError: If `edit` is malformed.
            OSError: If the mask cannot be written. The edit can be sent again.
        """
        with self._lock:
            self.reload_store(version)
            open_frame = self._open_frame(frame)
            history = open_frame.history
            edit.validate(history.labels.size, [*range(len(self.store.classes)), UNLABELED, VOID])
            base_revision = open_frame.revision if history.is_newest(edit) else None
            labels = history.compute_labels_with(edit)
            is_changed = not np.array_equal(labels, history.labels)
            is_applied = is_changed or edit in history
            try:
                if is_changed:
                    self.store.write_labels(frame, labels)
            finally:
                # After a failure the mask may already be new, but the retry must still write the remaining files.
                open_frame.file_signatures = _get_file_signatures(frame)
            history.record_edit(edit, labels)
            open_frame.revision = zlib.crc32(labels.data)
            self._mark_changed(frame)
            result = {
                "baseRevision": base_revision,
                "isApplied": is_applied,
                "frameStates": self._encode_frame_states(),
            }
            return self._get_metadata(frame) | result

    def close(self) -> None:
        for worker in self._list_workers():
            worker.close()
        self._loader.close()

    def _list_workers(self) -> list[BackgroundWorker]:
        return [self._prefetcher, self._learner] if self._learner else [self._prefetcher]

    def _mark_changed(self, frame: FrameRecord) -> None:
        for worker in self._list_workers():
            worker.mark_changed(frame)

    def _read_saved_labels(self, frame: FrameRecord) -> np.ndarray | None:
        with self._lock:
            return self.store.read_saved_labels(frame)

    def _open_frame(self, frame: FrameRecord) -> _OpenFrame:
        """Return the frame from the LRU cache, or read it if it is absent or another program changed its files."""
        open_frame, signatures = self._open_frames.pop(frame, None), _get_file_signatures(frame)
        if open_frame is None or open_frame.file_signatures != signatures:
            labels = self.store.read_labels(frame)
            if open_frame:
                self._mark_changed(frame)
            open_frame = _OpenFrame(EditHistory(frame.key, labels), zlib.crc32(labels.data), signatures)
        self._open_frames[frame] = open_frame
        if len(self._open_frames) > _MAX_OPEN_FRAMES:
            del self._open_frames[next(iter(self._open_frames))]
        return open_frame

    def _get_metadata(self, frame: FrameRecord) -> dict[str, Any]:
        open_frame = self._open_frame(frame)
        return {
            "revision": open_frame.revision,
            "proposalVersion": f"{open_frame.revision}-{self._prefetcher.get_proposal_version(frame)}",
            "latestTimestamp": open_frame.history.latest_timestamp,
            "revertTarget": get_revert_target(self.store.root, frame),
        }

    def _encode_frame_states(self) -> str:
        return "".join(frame.state[0] for frame in self.store.frames.values())


def format_train_command(store: AnnotationStore) -> str:
    """Return the shell command that trains on `store`."""
    return f"agriseg train {shlex.quote(str(store.root))} -o RUN"


def _get_file_signatures(frame: FrameRecord) -> tuple[FileSignature, FileSignature]:
    return get_file_signature(frame.source_path), get_file_signature(frame.mask_path)
