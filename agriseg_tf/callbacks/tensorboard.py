"""Log training metrics and figures for TensorBoard."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from matplotlib.backends.backend_agg import FigureCanvasAgg

from agriseg_tf import plot
from agriseg_tf.callbacks import pairwise_plots
from agriseg_tf.callbacks.sample_predictions import SamplePrediction, predict_sample, select_sample_frames
from agriseg_tf.distributed import is_chief
from agriseg_tf.errors import UsageError
from agriseg_tf.io.paths import PathLike
from agriseg_tf.metrics.confusion import compute_class_scores, compute_overall_scores
from agriseg_tf.models import SegmentationModel

# For predicting samples and for plotting: the allowed fraction of training time, and the initial estimate in seconds.
_PREDICTION_BUDGET = 0.015, 0.7
_PLOT_BUDGET = 0.025, 2.2


class TensorBoard(keras.callbacks.Callback):
    """Logs metrics, predictions, confusion matrices and the learned pairwise costs. View them with `tensorboard`.

    Keras's logs and each class's IoU are written after every epoch. The rest is computed from three validation
    frames (or training frames, without validation) as often as 4% of the training time allows, and at the end.

    Args:
        log_dir: The directory for the runs `train` and `validation`. Of several workers, only the chief writes.
    """

    def __init__(self, log_dir: PathLike = "logs") -> None:
        super().__init__()
        self.log_dir = Path(log_dir)
        self._is_fitting = False

    def on_train_begin(self, logs: Any = None) -> None:
        if not isinstance(self.model, SegmentationModel):
            raise UsageError(
                f"This callback needs one of agriseg's models, not a {type(self.model).__name__}. "
                "Use keras.callbacks.TensorBoard."
            )
        self._is_fitting, self._is_chief = True, is_chief(self.model.distribute_strategy)
        self._writers: dict[str, tf.summary.SummaryWriter] = {}
        self._frames: dict[str, list] = {}
        self._confusion_counts: dict[str, np.ndarray] = {}
        self._prediction_budget, self._plot_budget = (
            _TimeBudget(*_PREDICTION_BUDGET),
            _TimeBudget(*_PLOT_BUDGET),
        )
        self._unplotted_step: int | None = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._finished_runs: list[str] = []

    def on_test_begin(self, logs: Any = None) -> None:
        if self._is_fitting:
            self._end_pass("train")

    def on_test_end(self, logs: Any = None) -> None:
        if self._is_fitting:
            self._end_pass("validation")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._end_pass("train")
        if not self._is_chief:
            return
        step = self._unplotted_step = epoch + 1
        for run in self._finished_runs:
            run_logs = {
                name: value for name, value in logs.items() if name.startswith("val_") == (run != "train")
            }
            scores = {f"epoch/{name.removeprefix('val_')}": value for name, value in run_logs.items()}
            ious = zip(
                self.model.classes.names,
                compute_class_scores(self._confusion_counts[run])["iou"].numpy(),
                strict=True,
            )
            self._write_scalars(run, step, scores | {f"iou/{name}": iou for name, iou in ious})
        if self._get_sample_run() in self._finished_runs and self._prediction_budget.is_due():
            self._log_samples(step, include_figures=self._plot_budget.is_due())
        for writer in self._writers.values():
            writer.flush()

    def on_train_end(self, logs: Any = None) -> None:
        self._is_fitting = False
        if self._unplotted_step is not None:
            self._log_samples(self._unplotted_step, include_figures=True)
        for writer in self._writers.values():
            writer.close()
        self._frames.clear()

    def _end_pass(self, run: str) -> None:
        if run not in self._finished_runs:
            self._finished_runs.append(run)
            # Reading the counts is an all-reduce, so every worker must do it.
            self._confusion_counts[run] = self.model.confusion.counts.numpy()

    def _get_sample_run(self) -> str:
        return "validation" if "validation" in self._confusion_counts else "train"

    def _log_samples(self, step: int, *, include_figures: bool) -> None:
        run = self._get_sample_run()
        if run not in self._frames:
            # With `validation_split` there is no `validation_data`, so the training arrays are used.
            source = getattr(self.model.fit_inputs, run)
            self._frames[run] = select_sample_frames(
                self.model.fit_inputs.train if source is None else source
            )
        # The solver would reject the non-finite energies of a diverged model.
        if not self._frames[run] or not all(
            np.isfinite(weight.numpy()).all() for weight in self.model.trainable_weights
        ):
            return
        with self._prediction_budget:
            samples = [predict_sample(self.model, *frame) for frame in self._frames[run]]
            means = {
                name: np.mean([sample.scalars[name] for sample in samples]) for name in samples[0].scalars
            }
            self._write_scalars(run, step, {f"edges/{name}": mean for name, mean in means.items()})
        if include_figures:
            with self._plot_budget, self._get_writer(run).as_default(step):
                for name, figure in self._create_figures(samples, self._confusion_counts[run]).items():
                    canvas = FigureCanvasAgg(figure)
                    canvas.draw()
                    tf.summary.image(name, np.asarray(canvas.buffer_rgba())[None, ..., :3])
            self._unplotted_step = None

    def _create_figures(self, samples: list[SamplePrediction], counts: np.ndarray) -> dict[str, plot.Figure]:
        classes = self.model.classes
        images, masks, labels, energies, _ = zip(*samples, strict=True)
        means = {name: float(score) for name, score in compute_overall_scores(counts).items()}
        report: Any = SimpleNamespace(classes=classes, confusion=counts, **means)
        figures = {
            "frames/predictions": plot.overlays(images, labels, classes, masks),
            "confusion/recall": plot.confusion(report, "recall"),
            "confusion/precision": plot.confusion(report, "precision"),
        }
        if energies[0].has_edges:
            figures["edges/tables"] = pairwise_plots.plot_pairwise_tables(energies[0], classes)
            if energies[0].is_grid:
                figures["edges/strengths"] = pairwise_plots.plot_edge_strengths(samples)
        return figures

    def _write_scalars(self, run: str, step: int, scalars: Mapping[str, Any]) -> None:
        with self._get_writer(run).as_default(step):
            for name, value in scalars.items():
                if np.ndim(value) == 0 and not (name.startswith("iou/") and math.isnan(value)):
                    tf.summary.scalar(name, value)

    def _get_writer(self, run: str) -> tf.summary.SummaryWriter:
        if run not in self._writers:
            # If the directory cannot be created, Python's error names it, whereas TensorFlow's is a stack trace.
            (self.log_dir / run).mkdir(parents=True, exist_ok=True)
            self._writers[run] = tf.summary.create_file_writer(str(self.log_dir / run))
        return self._writers[run]


class _TimeBudget:
    """Limits a recurring task, timed as a context manager, to a fraction of the time since construction."""

    def __init__(self, fraction: float, expected_seconds: float) -> None:
        self._fraction, self._last_seconds, self._total_seconds, self._creation_time = (
            fraction,
            expected_seconds,
            0.0,
            time.monotonic(),
        )

    def is_due(self) -> bool:
        return self._total_seconds + self._last_seconds <= self._fraction * (
            time.monotonic() - self._creation_time
        )

    def __enter__(self) -> None:
        self._start = time.monotonic()

    def __exit__(self, *error: object) -> None:
        self._last_seconds = time.monotonic() - self._start
        self._total_seconds += self._last_seconds
