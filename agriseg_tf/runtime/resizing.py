"""The working size of a network input, and resizing frames to it with OpenCV.

`agriseg_tf.resizing` applies the same rules in TensorFlow ops.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np

#: Where `needs_supersampling`, each output pixel is the mean of this many bilinear samples per axis.
SUPERSAMPLING_FACTOR = 3


def count_cells(size: Any, area: int, multiple: int, ops: Any = np) -> Any:
    """Return the rows and columns of `multiple`×`multiple` cells that cover about `area` pixels.

    Args:
        size: The (height, width) whose aspect ratio is kept.
        ops: `numpy`, or `keras.ops` for a size that is a tensor.
    """
    dimensions = ops.array(size, "float32")
    cells = ops.round(dimensions * ops.sqrt(np.float32(area) / ops.prod(dimensions)) / multiple)
    # The upper limit keeps an extreme aspect ratio from exceeding `area` by far.
    return ops.array(ops.clip(cells, 2, 4 * area**0.5 // multiple), "int32")


def compute_working_size(rule: Mapping[str, Any] | None, height: int, width: int) -> tuple[int, int]:
    """Return the (height, width) at which a network input takes a frame.

    Args:
        rule: The fields of `agriseg_tf.resizing.WorkingSize`, or None if the graph resizes frames itself.
    """
    if rule is None:
        return height, width
    multiple = rule["multiple"]
    size = rule["fixed"] or count_cells((height, width), rule["area"], multiple) * multiple
    cell = rule.get("cell") or multiple
    return int(size[0]) * cell // multiple, int(size[1]) * cell // multiple


def needs_supersampling(source_size: Any, target_size: Any) -> Any:
    """Return whether bilinear resizing would alias, which is when it shrinks the area by more than a factor of 4."""
    return source_size[0] * source_size[1] > 4 * target_size[0] * target_size[1]


def resize_channels(image: np.ndarray, size: tuple[int, int], interpolation: int) -> np.ndarray:
    """Resize (H, W, C) to (*size, C). `cv2.resize` drops a single channel, and averages at most 4."""
    if 1 < image.shape[2] <= 4:
        return cv2.resize(image, size[::-1], interpolation=interpolation)
    return np.dstack(
        [cv2.resize(plane, size[::-1], interpolation=interpolation) for plane in cv2.split(image)]
    )


def resize_to_planes(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize a frame (H, W, C) as the model does, to float32 (1, C, *size)."""
    planes = np.empty((1, frame.shape[2], *size), np.float32)
    interpolation = cv2.INTER_LINEAR
    if needs_supersampling(frame.shape, size):
        frame = cv2.resize(frame, (SUPERSAMPLING_FACTOR * size[1], SUPERSAMPLING_FACTOR * size[0]))
        interpolation = cv2.INTER_AREA
    for channel, plane in enumerate(cv2.split(frame)):
        cv2.resize(plane.astype(np.float32), size[::-1], planes[0, channel], interpolation=interpolation)
    return planes
