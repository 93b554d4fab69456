"""Verifying an export in its target runtime before it is committed."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from agriseg_tf.errors import DataError
from agriseg_tf.export.label_comparison import (
    AccuracyLoss,
    AgreementStats,
    compute_accuracy_loss,
    estimate_confusion,
)
from agriseg_tf.export.representative_data import ExportSample
from agriseg_tf.export.serving_graph import ServingGraph

#: The limit on both fields of `AccuracyLoss`, in percentage points.
MAX_LOSS = 1.0

# A class's IoU may fall short of 1 by this multiple of the overall disagreement, since a thin class is all boundary.
_CLASS_TOLERANCE_FACTOR = 30
# The median of three calls excludes a slow first one.
_MIN_TIMED_CALLS, _MAX_TIMED_CALLS, _MAX_TIMED_SECONDS = 3, 20, 0.5

type LabelFunction = Callable[[np.ndarray], np.ndarray]


class VerificationResult(NamedTuple):
    """An export's labels compared with those of `predict`, and its median time per frame."""

    agreement: AgreementStats
    loss: AccuracyLoss
    milliseconds: float


class ExportVerifier:
    """Compares exports with `predict` on sample frames.

    Args:
        graph: What is being exported.
        samples: Frames as the export takes them.
        min_agreement: The fraction of pixels that must get `predict`'s label. If given, it replaces `MAX_LOSS`.
    """

    def __init__(
        self, graph: ServingGraph, samples: Sequence[ExportSample], min_agreement: float | None
    ) -> None:
        self._graph, self._samples, self._min_agreement = graph, samples, min_agreement
        self._expected_labels, self._grid_scores = [], []
        for sample in samples:
            image = graph.camera.undistort_image(sample.image) if graph.camera else sample.image
            labels, scores = graph.model.predictor.predict_with_grid_scores(image[None])
            self._expected_labels.append(labels[0])
            self._grid_scores.append(scores[0])
        self._baseline_confusion = self._estimate_confusion(self._expected_labels)

    def verify_export(
        self, label_frame: LabelFunction, timed_function: Callable[[np.ndarray], object] | None = None
    ) -> VerificationResult:
        """Compare and time one export.

        Args:
            label_frame: Maps a frame (H, W, 3) to its labels (H, W).
            timed_function: What to time on a frame. By default, `label_frame`.

        Raises:
            DataError: If the export loses too much accuracy, or agrees less than `min_agreement`.
        """
        classes, labels = self._graph.model.classes, [label_frame(sample.image) for sample in self._samples]
        agreement = AgreementStats(classes, zip(self._expected_labels, labels, strict=True))
        loss = compute_accuracy_loss(classes, self._baseline_confusion, self._estimate_confusion(labels))
        if self._min_agreement is None:
            failure = describe_excess_loss(loss)
        else:
            failure = describe_low_agreement(agreement, self._min_agreement)
        if failure:
            raise DataError(
                f"{failure} Nothing was written. {self._suggest_remedy()}To accept it, pass a `min_agreement` below "
                f"its agreement of {agreement.pixels:.4f}.\n{agreement}"
            )
        milliseconds = measure_milliseconds(lambda: (timed_function or label_frame)(self._samples[-1].image))
        return VerificationResult(agreement, loss, milliseconds)

    def _estimate_confusion(self, labels: Sequence[np.ndarray]) -> np.ndarray:
        masks = [sample.mask for sample in self._samples]
        return np.sum(list(map(estimate_confusion, labels, self._grid_scores, masks)), 0)

    def _suggest_remedy(self) -> str:
        if self._graph.precision == "int8":
            return "int8 is too lossy for this model, so use `precision='float32'`. "
        return "A SavedModel with `solver='op'` is exact. " if self._graph.moves else ""


def describe_excess_loss(loss: AccuracyLoss) -> str | None:
    """Return a message if either loss exceeds `MAX_LOSS`, and otherwise None."""
    if max(loss) <= MAX_LOSS:
        return None
    return (
        f"Compared with predict, the export loses {loss.mean_iou:.2f} points of mIoU and {loss.living_recall:.2f}% "
        f"of the living pixels, but each loss must be at most {MAX_LOSS:g}."
    )


def describe_low_agreement(agreement: AgreementStats, min_agreement: float) -> str | None:
    """Return a message if too few pixels agree, overall or in one class, and otherwise None."""
    name, iou = agreement.get_worst_class()
    min_iou = max(0, 1 - _CLASS_TOLERANCE_FACTOR * (1 - min_agreement))
    if agreement.pixels >= min_agreement and iou >= min_iou:
        return None
    return (
        f"The export agrees with predict on {100 * agreement.pixels:.2f}% of pixels, with an IoU of "
        f"{100 * iou:.1f} for '{name}', but must reach {100 * min_agreement:g}% and {100 * min_iou:.0f}."
    )


def measure_milliseconds(function: Callable[[], object]) -> float:
    """Return the median time of a few calls of `function`."""
    durations: list[float] = []
    while len(durations) < _MAX_TIMED_CALLS and (
        len(durations) < _MIN_TIMED_CALLS or sum(durations) < _MAX_TIMED_SECONDS
    ):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return 1000 * statistics.median(durations)
