"""Each class's fraction of a frame, and its area on the ground."""

from __future__ import annotations

import math

import cv2
import numpy as np

from .ground_projection import GroundProjection

#: Areas exclude ground beyond this many camera heights, since a pixel's area diverges at the horizon.
MAX_RANGE_IN_HEIGHTS = 12.0

_MAX_SAMPLE_COUNT = 1 << 17
# `calcHist` returns float32, which is exact up to this count.
_MAX_EXACT_COUNT = 1 << 24


def count_labels(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return the number of pixels of each class in uint8 `labels` (H, W)."""
    counts, row_count = np.zeros(class_count, np.int64), max(1, _MAX_EXACT_COUNT // labels.shape[1])
    for top in range(0, len(labels), row_count):
        histogram = cv2.calcHist([labels[top : top + row_count]], [0], None, [256], [0, 256])
        counts += histogram.ravel()[:class_count].astype(np.int64)
    return counts


class GroundAreaTable:
    """The ground area of blocks of pixels, for the frames of one `GroundProjection`."""

    def __init__(self, projection: GroundProjection) -> None:
        height, width = projection.size
        scale = min(1.0, math.sqrt(_MAX_SAMPLE_COUNT / (height * width)))
        self._size = math.ceil(width * scale), math.ceil(height * scale)
        corners = np.meshgrid(
            np.linspace(0, width, self._size[0] + 1), np.linspace(0, height, self._size[1] + 1)
        )
        points = projection.project_to_ground(np.dstack(corners))
        first, second = points[1:, 1:] - points[:-1, :-1], points[1:, :-1] - points[:-1, 1:]
        areas = np.abs(first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]) / 2
        ranges = projection.compute_ranges(points[:-1, :-1] + first / 2)
        is_counted = np.isfinite(areas) & (ranges <= MAX_RANGE_IN_HEIGHTS * projection.camera_height)
        self._areas = np.where(is_counted, areas, 0).ravel()

    def compute_areas(self, labels: np.ndarray, class_count: int) -> np.ndarray:
        """Return each class's area in square metres."""
        samples = cv2.resize(labels, self._size, interpolation=cv2.INTER_NEAREST_EXACT)
        return np.bincount(samples.ravel().astype(np.intp), self._areas, class_count)[:class_count]
