"""Comparing an export's labels with those of `predict`: how often they agree, and how much accuracy is lost."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from agriseg_tf.classes import VOID, ClassSet

# The IoU of a class with fewer pixels than this in all frames is too noisy to reject an export.
_MIN_CLASS_PIXELS = 2000
# The loss of living pixels is relative to at least this fraction of all pixels, since a distant person's boundary
# alone is a large part of their area.
_MIN_LIVING_FRACTION = 0.005


class AgreementStats:
    """The agreement between two sets of labels. Its `repr` is a table by class.

    Args:
        classes: The classes that the labels index.
        pairs: For each frame, the labels of `predict` and those of the export.

    Attributes:
        pixels: The fraction of pixels with the same label.
        by_class: The IoU between the two sets, for each class that occurs in either.
    """

    def __init__(self, classes: ClassSet, pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        shape = len(classes), len(classes)
        counts = np.sum([_count_pairs(expected, actual, shape) for expected, actual in pairs], 0)
        intersections, unions = np.diag(counts), _compute_unions(counts)
        self.pixels = float(intersections.sum() / counts.sum())
        self.by_class = {
            classes.names[index]: float(intersections[index] / unions[index])
            for index in np.flatnonzero(unions)
        }
        self._unions = dict(zip(classes.names, unions.tolist(), strict=True))

    def get_worst_class(self) -> tuple[str, float]:
        """Return the name and IoU of the class that agrees least, among those with enough pixels."""
        min_pixels = min(_MIN_CLASS_PIXELS, max(self._unions.values()))
        eligible = [(name, iou) for name, iou in self.by_class.items() if self._unions[name] >= min_pixels]
        return min(eligible, key=lambda entry: entry[1])

    def __repr__(self) -> str:
        width = max(len("class"), *map(len, self.by_class))
        rows = (
            f"{name:{width}}  {self._unions[name]:9}  {100 * iou:16.2f}"
            for name, iou in self.by_class.items()
        )
        return "\n".join([f"{'class':{width}}  {'pixels':>9}  IoU with predict", *rows])


class AccuracyLoss(NamedTuple):
    """How much less accurate an export is than `predict`, in percentage points. A negative loss is a gain.

    Attributes:
        mean_iou: The loss of mIoU.
        living_recall: The loss in the fraction of living pixels that get a living class, or 0 if there is none.
    """

    mean_iou: float
    living_recall: float


def estimate_confusion(labels: np.ndarray, grid_scores: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Compute the expected confusion matrix of one frame.

    The ground truth is `mask` where that is labeled. Elsewhere it is distributed as the model's calibrated scores, so
    a changed label costs much where the model is confident, and little where two classes are nearly tied.

    Args:
        labels: (H, W).
        grid_scores: The model's scores (h, w, L), on a grid that spans the frame.
        mask: (H, W), or None if the frame has none.

    Returns:
        float64 (L, L), indexed by true class and label.
    """
    (height, width), (rows, columns, class_count) = labels.shape, grid_scores.shape
    node_rows = (2 * np.arange(height) + 1) * rows // (2 * height)
    node_columns = (2 * np.arange(width) + 1) * columns // (2 * width)
    nodes = node_rows[:, None] * columns + node_columns
    mask = np.full(labels.shape, VOID) if mask is None else mask
    is_void = mask == VOID
    label_counts = _count_pairs(nodes[is_void], labels[is_void], (rows * columns, class_count))
    expected = grid_scores.reshape(-1, class_count).T.astype(float) @ label_counts
    return expected + _count_pairs(mask[~is_void], labels[~is_void], (class_count, class_count))


def compute_accuracy_loss(classes: ClassSet, baseline: np.ndarray, candidate: np.ndarray) -> AccuracyLoss:
    """Compare two confusion matrices (L, L) of the same ground truth: `predict`'s `baseline` and an export's."""
    # A class that neither predicts has an IoU of 0 in both, and would only dilute the mean.
    predicted_pixels = np.maximum(baseline.sum(0), candidate.sum(0))
    is_scored = predicted_pixels >= min(_MIN_CLASS_PIXELS, predicted_pixels.max())
    baseline_iou, candidate_iou = (
        np.mean(np.diag(counts)[is_scored] / np.maximum(_compute_unions(counts)[is_scored], 1))
        for counts in (baseline, candidate)
    )
    living = classes.get_role_indices("living")
    missed_pixels = (baseline - candidate)[np.ix_(living, living)].sum()
    living_pixels = max(baseline[living].sum(), _MIN_LIVING_FRACTION * baseline.sum())
    return AccuracyLoss(100 * float(baseline_iou - candidate_iou), 100 * float(missed_pixels / living_pixels))


def _count_pairs(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    indices = np.ravel(rows).astype(np.int64) * shape[1] + np.ravel(columns)
    return np.bincount(indices, minlength=shape[0] * shape[1]).reshape(shape)


def _compute_unions(counts: np.ndarray) -> np.ndarray:
    return counts.sum(0) + counts.sum(1) - np.diag(counts)
