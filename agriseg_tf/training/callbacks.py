"""The Keras callbacks of a run: progress output, checkpoints and the adaptive schedule."""

import logging
import math
import tempfile
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import keras
import numpy as np
from tqdm import tqdm

from agriseg_tf.errors import DataError
from agriseg_tf.training.run_directory import AGREEMENT_METRIC, VALIDATION_METRIC, RunFolder, RunHistory
from agriseg_tf.training.run_writer import RunWriter

_logger = logging.getLogger(__name__)


class ProgressBarCallback(keras.callbacks.Callback):
    """Shows a progress bar during each epoch, and logs a line after it.

    Args:
        get_final_epoch: Returns the number of the run's last epoch, which can decrease during the run.
    """

    def __init__(self, get_final_epoch: Callable[[], int]) -> None:
        super().__init__()
        self._get_final_epoch = get_final_epoch

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._title, self._start_time = f"Epoch {epoch + 1}/{self._get_final_epoch()}", time.monotonic()
        self._bar = tqdm(desc=self._title, total=self.params["steps"], leave=False, disable=None, unit="step")

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._bar.set_postfix_str(f"loss {float(logs['loss']):.3f}", refresh=False)
        self._bar.update()

    def on_test_begin(self, logs: Any = None) -> None:
        self._bar.set_postfix_str("validating")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._bar.close()
        line = f"{self._title}  {time.monotonic() - self._start_time:4.0f} s  loss {logs['loss']:.3f}"
        line += f"  mIoU {100 * logs['mean_iou']:.1f}"
        if VALIDATION_METRIC in logs:
            line += f"  val mIoU {100 * logs[VALIDATION_METRIC]:.1f}"
        if AGREEMENT_METRIC in logs:
            line += f"  agreement with the teacher {100 * logs[AGREEMENT_METRIC]:.1f}"
        _logger.info("%s", line)


class TeacherAgreementCallback(keras.callbacks.Callback):
    """Replaces the validation logs, which are against a teacher's labels, by `AGREEMENT_METRIC`. It must run first."""

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        validation_logs = {name: logs.pop(name) for name in list(logs) if name.startswith("val_")}
        if validation_logs:
            logs[AGREEMENT_METRIC] = validation_logs[VALIDATION_METRIC]


class CheckpointCallback(keras.callbacks.Callback):
    """Writes the history after each epoch, and a checkpoint after some.

    Args:
        run: The run directory.
        writer: None on a worker that is not the chief.
        completed_epochs: The number of epochs before this call of `fit`.
        checkpoint_epochs: The epochs after which to save, counted from 1.
        margin: A new checkpoint becomes the best unless its score is more than this below the highest so far.

    Attributes:
        history: The run's history so far.
    """

    def __init__(
        self,
        run: RunFolder,
        writer: RunWriter | None,
        completed_epochs: int,
        checkpoint_epochs: Collection[int],
        margin: float,
    ) -> None:
        super().__init__()
        self._run, self._writer, self._checkpoint_epochs, self._margin = (
            run,
            writer,
            checkpoint_epochs,
            margin,
        )
        self.history = (
            run.read_history().truncate_to_epoch(completed_epochs) if completed_epochs else RunHistory()
        )
        if not run.best.exists():
            self.history.best = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._start_time = time.monotonic()
        self._train_confusion: np.ndarray | None = None

    def on_test_begin(self, logs: Any = None) -> None:
        self._train_confusion = self.model.confusion.counts.numpy()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        is_checkpoint = epoch + 1 in self._checkpoint_epochs
        # The last step can make the weights non-finite after its own loss was logged.
        weights = self.model.trainable_weights if is_checkpoint else ()
        are_weights_finite = all(np.isfinite(weight.numpy()).all() for weight in weights)
        if not (are_weights_finite and all(map(math.isfinite, logs.values()))):
            raise create_divergence_error(self._run, self.history.best)
        self.history.epochs.append({**logs, "seconds": round(time.monotonic() - self._start_time, 2)})
        if is_checkpoint:
            self.model.never_predicted = tuple(self._find_unpredicted_classes())
            if self.model.never_predicted:
                self.history.never_predicted[epoch + 1] = list(self.model.never_predicted)
            highest_score = max(self.history.get_validation_scores().values(), default=0)
            if not self.history.best or logs.get(VALIDATION_METRIC, 0) >= highest_score - self._margin:
                self.history.best = epoch + 1
        if self._writer:
            self._writer.record_epoch(self.history, self.model if is_checkpoint else None)
        elif is_checkpoint:
            # Saving reduces the metrics across workers, so the chief would deadlock if it saved alone.
            with tempfile.TemporaryDirectory() as temporary_directory:
                self.model.save(Path(temporary_directory, self._run.last.name))

    def _find_unpredicted_classes(self) -> list[str]:
        """Judge by the validation pass, and by the training pass for classes that the validation masks lack."""
        confusion = self.model.confusion.counts.numpy()
        is_predicted = confusion.any(0)
        if self._train_confusion is not None:
            is_predicted |= ~confusion.any(1) & self._train_confusion.any(0)
        return [self.model.classes.names[index] for index in np.flatnonzero(~is_predicted)]


class AdaptiveLengthCallback(keras.callbacks.Callback):
    """Shortens the learning-rate schedule and stops `fit` when the run's last epoch moves forward.

    Args:
        get_final_epoch: Returns the number of the last epoch, from a history that is already updated.
    """

    def __init__(self, get_final_epoch: Callable[[], int]) -> None:
        super().__init__()
        self._get_final_epoch = get_final_epoch

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._previous_final_epoch = self._get_final_epoch()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        final_epoch = self._get_final_epoch()
        if final_epoch < self._previous_final_epoch:
            _logger.info("The validation score has plateaued, so the run ends after epoch %d.", final_epoch)
            self.model.optimizer.set_schedule(final_epoch * self.params["steps"], start=0)
        if epoch + 1 >= final_epoch:
            self.model.stop_training = True


def create_divergence_error(run: RunFolder, best_epoch: int | None) -> DataError:
    """Return the error for a non-finite loss. It names the run's best model if there is a `best_epoch`."""
    remark = f" The best model so far is still {run.best}." if best_epoch else ""
    return DataError(f"Training diverged: the loss is no longer finite.{remark} Try a lower `learning_rate`.")
