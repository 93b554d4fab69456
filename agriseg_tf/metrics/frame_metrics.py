"""Metrics of a single frame."""

import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np

from agriseg_tf.classes import VOID
from agriseg_tf.errors import UsageError
from agriseg_tf.metrics import object_metrics
from agriseg_tf.metrics.bootstrap import compute_finite_mean, compute_iou
from agriseg_tf.metrics.label_error_features import (
    LabelErrorCause,
    LabelErrorFeatures,
    extract_label_error_features,
)

# Labels are stored for thumbnails, compressed and with at most this height and width.
_MAX_STORED_DIMENSION = 800
_STORED_CONFUSION_COUNT = 3


class ScoringInput(NamedTuple):
    """One frame to score. `Report` also accepts a (mask, labels) tuple.

    Attributes:
        mask, labels: Class indices, (H, W).
        scores: The model's class probabilities, (h, w, L), on any grid over the frame. They improve the detection
            of label errors.
        is_sparse: Whether the mask is only partly labelled. Such a mask has no objects and is never a suspect.
    """

    mask: np.ndarray
    labels: np.ndarray
    scores: np.ndarray | None = None
    name: str | None = None
    recording: str | None = None
    is_sparse: bool = False


class AggregateCounts(NamedTuple):
    """Counts that are reported only as sums over all frames."""

    confusion: np.ndarray
    objects: np.ndarray
    predicted_objects: np.ndarray
    boundaries: np.ndarray
    specks: int


@dataclass(eq=False)
class FrameScores:
    """One frame's entry in a `Report`.

    Attributes:
        pixel_counts: Each class's true-positive, true and predicted pixels, (3, L).
        confusions: The largest errors, each as the true class, the predicted class and a fraction of the frame.
        missed, false_positives: The number of such objects, by class.
        largest_missed, largest_false_positives: The largest such object, by class.
        suspicion: From 0 to 1, higher if the mask is more likely to be incorrect.
        cause: The likely error in the mask, if it is a suspect.
    """

    name: str
    recording: str | None
    is_sparse: bool
    pixel_counts: np.ndarray = field(repr=False)
    confusions: list[tuple[int, int, float]] = field(repr=False)
    missed: dict[int, int] = field(repr=False)
    false_positives: dict[int, int] = field(repr=False)
    largest_missed: dict[int, object_metrics.ObjectError] = field(repr=False)
    largest_false_positives: dict[int, object_metrics.ObjectError] = field(repr=False)
    _compressed_labels: tuple[tuple[int, int], bytes] = field(repr=False)
    suspicion: float = 0.0
    cause: LabelErrorCause | None = None

    @property
    def iou(self) -> np.ndarray:
        return compute_iou(self.pixel_counts)

    @property
    def mean_iou(self) -> float:
        return float(compute_finite_mean(self.iou))

    @property
    def pixel_accuracy(self) -> float:
        return compute_pixel_accuracy(self.pixel_counts)

    def decode_labels(self) -> np.ndarray:
        """Return the predicted labels, downscaled if the frame is large."""
        shape, compressed = self._compressed_labels
        return np.frombuffer(zlib.decompress(compressed), np.uint8).reshape(shape)


def compute_pixel_accuracy(pixel_counts: np.ndarray) -> float:
    """Compute the accuracy from `FrameScores.pixel_counts`, or NaN if no pixel is labelled."""
    true_positives, true, _ = pixel_counts.sum(1).tolist()
    return true_positives / true if true else np.nan


def score_frame(
    frame: ScoringInput, num_classes: int
) -> tuple[FrameScores, AggregateCounts, LabelErrorFeatures]:
    """Score one frame.

    Args:
        frame: The mask and its prediction.
        num_classes: The class count.

    Returns:
        The frame's scores, its contribution to the totals, and its evidence of label errors.

    Raises:
        UsageError: If the shapes differ or a label is out of range.
    """
    mask, labels = np.asarray(frame.mask, np.uint8), np.asarray(frame.labels, np.uint8)
    if mask.shape != labels.shape or mask.ndim != 2:
        raise UsageError(
            f"Frame {frame.name} has a mask of shape {mask.shape} and labels of {labels.shape}, "
            "but both must be (H, W)."
        )
    runs = object_metrics.PairedRuns(mask, labels)
    if (max_label := max(runs.predicted.max(), runs.true[runs.true != VOID].max(initial=0))) >= num_classes:
        raise UsageError(
            f"Frame {frame.name} contains the label {max_label}, but class indices must be from 0 to "
            f"{num_classes - 1}. Only a mask may contain 255."
        )
    confusion = runs.compute_confusion_matrix(num_classes)
    errors = confusion - np.diag(confusion.diagonal())
    cells = np.flatnonzero(errors)
    largest_cells = cells[np.argsort(-errors.take(cells))[:_STORED_CONFUSION_COUNT]].tolist()

    dense_mask = mask
    if frame.is_sparse:
        dense_mask = np.full_like(mask, VOID)
        runs = object_metrics.PairedRuns(dense_mask, labels)
    true, predicted = (
        object_metrics.ConnectedObjects(dense_mask, runs, predicted=False),
        object_metrics.ConnectedObjects(labels, runs, predicted=True),
    )
    totals = AggregateCounts(
        confusion,
        true.count_by_class_and_size(num_classes),
        predicted.count_by_class_and_size(num_classes),
        object_metrics.count_boundary_pixels(dense_mask, labels, num_classes),
        int(
            np.count_nonzero(
                predicted.is_failed & (predicted.area_fractions < object_metrics.SPECK_AREA_FRACTION)
            )
        ),
    )
    missed, false_positives = (
        {index: count for index, count in enumerate(counts[..., 1].sum(1).tolist()) if count}
        for counts in (totals.objects, totals.predicted_objects)
    )
    frame_scores = FrameScores(
        str(frame.name),
        frame.recording,
        frame.is_sparse,
        np.stack([confusion.diagonal(), confusion.sum(1), confusion.sum(0)]),
        [
            (cell // num_classes, cell % num_classes, float(errors.take(cell)) / mask.size)
            for cell in largest_cells
        ],
        missed,
        false_positives,
        true.find_largest_errors(),
        predicted.find_largest_errors(),
        _compress_labels(labels),
    )
    return frame_scores, totals, extract_label_error_features(mask, labels, frame.scores, frame.is_sparse)


def _compress_labels(labels: np.ndarray) -> tuple[tuple[int, int], bytes]:
    if (scale := _MAX_STORED_DIMENSION / max(labels.shape)) < 1:
        size = [max(1, round(scale * length)) for length in labels.shape[::-1]]
        labels = cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT)
    return labels.shape, zlib.compress(labels.tobytes(), 1)
