"""The significance test for keeping an earlier checkpoint instead of the last one.

The learning rate anneals to zero, so the last checkpoint is usually the best. The maximum of many scores on a small
validation set is mostly noise.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.special import stdtrit

from agriseg_tf import models
from agriseg_tf.data import Dataset
from agriseg_tf.data.dataset import Frame
from agriseg_tf.metrics.confusion import compute_confusion_matrix

# The mIoU margin for a single scene. Errors within a recording are correlated, so its variance underestimates noise.
_ONE_SCENE_MARGIN = 0.07
_CONFIDENCE = 0.99


def compute_noise_margin(frames: Sequence[Frame]) -> float:
    """Return the mIoU difference that counts as noise on `frames`, from their number of independent scenes."""
    scenes = {frame.metadata.recording or frame.name for frame in frames}
    return _ONE_SCENE_MARGIN / math.sqrt(max(1, len(scenes)))


def compute_frame_counts(model_file: Path, data: Dataset) -> np.ndarray:
    """Return the ground-truth, predicted and intersecting pixel counts of each "val" frame and class: (N, 3, L)."""
    model, rows = models.load(model_file), []
    for inputs, masks in model.batches(data, "val"):
        for mask, labels in zip(masks, model.predict_on_batch(inputs), strict=True):
            counts = compute_confusion_matrix(mask, labels, len(model.classes)).numpy()
            rows.append([counts.sum(1), counts.sum(0), counts.diagonal()])
    return np.array(rows)


def is_significantly_better(earlier: np.ndarray, later: np.ndarray, margin: float) -> bool:
    """Test whether an earlier checkpoint has the higher mIoU.

    Args:
        earlier, later: The results of `compute_frame_counts` for the two checkpoints.
        margin: The minimum difference.

    Returns:
        Whether the difference exceeds `margin`, and a one-sided jackknife t-test over frames is significant at 99%.
    """
    count = len(earlier)
    if count < 2:
        return False
    difference = _compute_mean_iou(earlier.sum(0)) - _compute_mean_iou(later.sum(0))
    jackknife_differences = _compute_mean_iou(earlier.sum(0) - earlier) - _compute_mean_iou(
        later.sum(0) - later
    )
    return bool(
        difference
        > max(margin, stdtrit(count - 1, _CONFIDENCE) * math.sqrt(count - 1) * jackknife_differences.std())
    )


def _compute_mean_iou(counts: np.ndarray) -> np.ndarray:
    actual, predicted, intersection = np.moveaxis(counts, -2, 0)
    return (intersection / np.maximum(actual + predicted - intersection, 1)).sum(-1) / np.maximum(
        (actual > 0).sum(-1), 1
    )
