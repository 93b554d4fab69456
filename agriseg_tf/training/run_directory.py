"""A run directory: the settings, history and models of one training run."""

import hashlib
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import keras
import msgspec
import numpy as np

from agriseg_tf.data import Dataset
from agriseg_tf.data.validation_split import split_fallback_val_v1
from agriseg_tf.errors import DataError
from agriseg_tf.export.representative_data import write_sample_image
from agriseg_tf.io.atomic_write import write_atomically
from agriseg_tf.io.json_files import read_json_record, write_json
from agriseg_tf.io.paths import PathLike
from agriseg_tf.models.loading import MODEL_FILE, SAMPLES_DIRECTORY
from agriseg_tf.training.settings import RunRecord, Settings

SETTINGS_FILE, FRAMES_FILE, HISTORY_FILE = "settings.json", "trained_on.json", "history.json"
LAST_FILE = "last.keras"
#: The key of an epoch's logs that decides which checkpoint is the best.
VALIDATION_METRIC = "val_mean_iou"
#: The key of the mIoU against the teacher's labels, which replaces it if there is no validation set.
AGREEMENT_METRIC = "teacher_agreement"

_SETTINGS_VERSION, _FRAMES_VERSION, _HISTORY_VERSION = 3, 2, 2

Logs = dict[str, float]


@dataclass
class RunHistory:
    """The content of `history.json`. Epoch numbers start at 1.

    Attributes:
        best: The epoch whose checkpoint is the run's `best` model.
        never_predicted: For each checkpoint's epoch, the classes that it assigned to no pixel, if there are any.
        epochs: Keras's logs for each finished epoch, with its duration as "seconds".
    """

    best: int | None = None
    never_predicted: dict[int, list[str]] = field(default_factory=dict)
    epochs: list[Logs] = field(default_factory=list)

    def truncate_to_epoch(self, epoch: int) -> RunHistory:
        """Return the history up to `epoch`. After a kill, the history can be ahead of the last checkpoint."""
        never_predicted = {number: names for number, names in self.never_predicted.items() if number <= epoch}
        return RunHistory(
            self.best if (self.best or 0) <= epoch else None, never_predicted, self.epochs[:epoch]
        )

    def get_validation_scores(self, metric: str = VALIDATION_METRIC) -> dict[int, float]:
        """Return the value of `metric` for each epoch that has one."""
        return {number: logs[metric] for number, logs in enumerate(self.epochs, 1) if metric in logs}


class _HistoryRecord(msgspec.Struct):
    epochs: list[Logs]
    best: int | msgspec.UnsetType | None = msgspec.UNSET
    never_predicted: dict[str, list[str]] = {}


class RunFolder:
    """A run directory. Each file is replaced atomically, so a killed run keeps its last consistent state.

    Args:
        path: The directory, which need not exist.

    Attributes:
        best: The model file to use: the newest checkpoint, unless an earlier one is significantly better on "val".
        last: The newest checkpoint, with the optimizer state from which the run resumes.
        logs: The TensorBoard directory.
        samples: A directory with a few of the dataset's images, on which an export is verified.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.best, self.last = self.path / MODEL_FILE, self.path / LAST_FILE
        self.logs, self.samples = self.path / "logs", self.path / SAMPLES_DIRECTORY
        self._settings_path, self._history_path = self.path / SETTINGS_FILE, self.path / HISTORY_FILE
        self._frames_path = self.path / FRAMES_FILE

    def has_started(self) -> bool:
        """Return whether the directory contains a run's settings."""
        return self._settings_path.is_file()

    def read_record(self) -> RunRecord:
        """Read `settings.json`. Raises `DataError` if it is missing, invalid or of a newer version."""
        return read_json_record(self._settings_path, RunRecord, _SETTINGS_VERSION)

    def read_settings(self) -> tuple[Settings, str]:
        """Return the run's settings with their defaults resolved, and the digest of its data."""
        record = self.read_record()
        return record.to_settings(), record.data_key

    def read_frame_names(self) -> dict[str, list[str]] | None:
        """Return the names of the run's "train" and "val" frames, or None for a run of release 0.1.0."""
        if not self._frames_path.exists():
            return None
        return read_json_record(self._frames_path, dict[str, list[str]], _FRAMES_VERSION)

    def restore_splits(self, data: Dataset) -> Dataset | None:
        """Return `data` with the run's "train" and "val", or None if its images or masks differ from the run's.

        The splits can differ from those of `data` because release 0.1.0 chose another fallback validation set.
        """
        candidates = [data]
        if data.has_fallback_val:
            frames = (frame for split in ("train", "val") for frame in data.splits.get(split, ()))
            candidates.append(replace(data, splits={**data.splits, **split_fallback_val_v1(frames)}))
        data_key, names = self.read_record().data_key, self.read_frame_names()
        for candidate in reversed(candidates):
            # The digest does not cover the boundary between the two splits.
            has_same_val = names is None or len(names.get("val", ())) == len(candidate.splits.get("val", ()))
            if has_same_val and hash_dataset(candidate) == data_key:
                return candidate
        return None

    def history(self) -> list[Logs]:
        """Return Keras's logs for each finished epoch, with its duration as "seconds"."""
        return self.read_history().epochs

    def read_history(self) -> RunHistory:
        """Read `history.json`, or return an empty history if it is missing. Raises `DataError` if it is invalid."""
        if not self._history_path.exists():
            return RunHistory()
        record = read_json_record(self._history_path, _HistoryRecord, _HISTORY_VERSION)
        epoch_numbers = range(1, len(record.epochs) + 1)
        # Version 1 has no "best", and always kept the highest score.
        best = find_highest_scoring_epoch(record.epochs) if record.best is msgspec.UNSET else record.best
        if best is not None and best not in epoch_numbers:
            raise DataError(
                f'In {self._history_path}, "best" is {best}, but must be the number of one of its epochs.'
            )
        never_predicted = {
            epoch: names for epoch in epoch_numbers if (names := record.never_predicted.get(str(epoch)))
        }
        return RunHistory(best, never_predicted, record.epochs)

    def write_initial_files(
        self, record: RunRecord, samples: Sequence[np.ndarray], frame_names: Mapping[str, Sequence[str]]
    ) -> None:
        """Write the run's settings, its sample images and the names of its frames."""
        write_json(self._settings_path, record, version=_SETTINGS_VERSION)
        write_json(self._frames_path, frame_names, version=_FRAMES_VERSION)
        for index, image in enumerate(samples):
            write_sample_image(self.samples, index, image)

    def write_history(self, history: RunHistory) -> None:
        """Replace `history.json`."""
        write_json(self._history_path, asdict(history), version=_HISTORY_VERSION)

    def save_checkpoint(self, model: keras.Model, *, is_best: bool) -> None:
        """Save `model` as `last`, and as `best` too if `is_best`."""
        # `last` is replaced second, so a resumed run never skips an epoch whose best model was not written.
        with write_atomically(self.last) as temporary_path:
            model.save(temporary_path)
            if is_best:
                self.copy_to_best(temporary_path)

    def copy_to_best(self, model_file: Path) -> None:
        """Replace `best` with a copy of `model_file`."""
        with write_atomically(self.best) as temporary_path:
            shutil.copyfile(model_file, temporary_path)


def hash_dataset(data: Dataset) -> str:
    """Return a digest of the class names and the "train" and "val" frames. Stored runs depend on its exact form."""
    frames = (*data.splits.get("train", ()), *data.splits.get("val", ()))
    keys = [(frame.image_key, frame.mask_key) for frame in frames]
    return hashlib.sha256(repr((data.classes.names, keys)).encode()).hexdigest()[:32]


def find_highest_scoring_epoch(epochs: Sequence[Logs]) -> int | None:
    """Return the number of the last epoch with the highest validation mIoU, or without validation, of the last one."""
    return max(
        range(1, len(epochs) + 1),
        key=lambda epoch: (epochs[epoch - 1].get(VALIDATION_METRIC, -1), epoch),
        default=None,
    )
