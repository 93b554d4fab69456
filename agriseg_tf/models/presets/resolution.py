"""Select a working size whose grid is fine enough to represent a dataset's masks."""

import numpy as np
import tensorflow as tf

from agriseg_tf.classes import VOID
from agriseg_tf.data import Dataset
from agriseg_tf.data.splits import sample_evenly
from agriseg_tf.metrics.confusion import compute_confusion_matrix, compute_overall_scores
from agriseg_tf.models.presets.config import ModelPreset
from agriseg_tf.resizing import fit_size_to_area, resize_labels

# The working area doubles, up to this multiple of the default, until masks resampled to the grid keep this mIoU.
_MAX_AREA_RATIO = 4
_MIN_ROUND_TRIP_IOU = 0.85
_SAMPLE_MASK_COUNT = 8


def select_working_size(preset: ModelPreset, data: Dataset) -> tuple[int, int] | None:
    """Return a larger working size if large images hold thin shapes that the default grid would miss, or else None."""
    size, common_size = preset.size, data.get_most_common_size()
    area, max_area = size.area, min(_MAX_AREA_RATIO * size.area, common_size[0] * common_size[1])
    # Pseudo-labels are excluded: their small false regions would enlarge the student and halve its frame rate.
    frames = [frame for frame in data.frames("train") if frame.has_mask]
    if not frames or not preset.sampling.crop_size or 2 * area > max_area:
        return None
    masks = [frame.mask() for frame in sample_evenly(frames, _SAMPLE_MASK_COUNT)]
    node_area = (preset.sampling.stride * size.multiple / (size.cell or size.multiple)) ** 2
    while (
        2 * area <= max_area
        and _compute_round_trip_iou(masks, len(data.classes), round(area / node_area)) < _MIN_ROUND_TRIP_IOU
    ):
        area *= 2
    return None if area == size.area else fit_size_to_area(common_size, area, size.multiple)


def _compute_round_trip_iou(masks: list[np.ndarray], class_count: int, node_count: int) -> float:
    """Return the mIoU between `masks` and their copies resampled through a grid of `node_count` nodes."""
    counts = []
    for mask_array in masks:
        mask = tf.constant(mask_array[None])
        resampled = resize_labels(
            resize_labels(mask, fit_size_to_area(mask_array.shape, node_count, 1)), mask_array.shape
        )
        counts.append(
            compute_confusion_matrix(mask, tf.where(resampled == VOID, mask, resampled), class_count)
        )
    return float(compute_overall_scores(tf.add_n(counts))["mean_iou"])
