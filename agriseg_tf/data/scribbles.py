"""Recognising masks that look like points or scribbles. The result only triggers a warning, and changes no data."""

import cv2
import numpy as np

from agriseg_tf.classes import VOID
from agriseg_tf.data.dataset import Dataset
from agriseg_tf.data.splits import sample_evenly

_MAX_LABELLED_FRACTION = 0.25
_MAX_INSPECTED_MASKS = 16
# A point's maximum radius in pixels, and the maximum radii of a point and a stroke as fractions of the longer side.
_POINT_PIXELS, _POINT_FRACTION, _STROKE_FRACTION = 3, 0.01, 0.04
# The minimum area of a stroke, in squared radii. That of a disc is π.
_MIN_STROKE_AREA = 16


def get_scribble_warnings(data: Dataset) -> list[str]:
    """Return a warning that suggests `fill_void` if training masks look like points or scribbles, or else none."""
    candidates = [
        frame
        for frame in data.splits.get("train", ())
        if frame.coverage == "dense"
        and 0 < frame.pixel_counts[:VOID].sum() <= _MAX_LABELLED_FRACTION * frame.pixel_counts.sum()
    ]
    inspected = sample_evenly(candidates, _MAX_INSPECTED_MASKS)
    if 2 * sum(is_scribbled(frame.mask()) for frame in inspected) <= len(inspected):
        return []
    return [
        f"Training masks such as that of {inspected[0].name} look like points or scribbles. Their void pixels are "
        "ignored. If those pixels belong to your classes and are only unlabelled, pass `fill_void=True`."
    ]


def is_scribbled(mask: np.ndarray) -> bool:
    """Return whether most labelled pixels of the (H, W) `mask` lie in tiny or in thin, elongated regions."""
    is_labelled = np.pad(mask != VOID, 1).view(np.uint8)
    component_count, components = cv2.connectedComponents(is_labelled)
    indices = np.flatnonzero(is_labelled)
    component_indices = components.take(indices).astype(np.intp)
    radii = np.zeros(component_count, np.float32)
    np.maximum.at(radii, component_indices, cv2.distanceTransform(is_labelled, cv2.DIST_L2, 3).take(indices))
    areas = np.bincount(component_indices, minlength=component_count)
    is_point = radii <= max(_POINT_PIXELS, _POINT_FRACTION * max(mask.shape))
    is_stroke = (radii <= _STROKE_FRACTION * max(mask.shape)) & (areas >= _MIN_STROKE_AREA * radii**2)
    return bool(2 * areas[is_point | is_stroke].sum() > areas.sum())
