"""Geometric transforms of a sample's arrays. Each array's role selects the interpolation and the padding."""

import math
from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np

from agriseg_tf.classes import VOID
from agriseg_tf.data.sample import ArrayRole, Sample

#: The name of a teacher's class scores in a sample, shape (h, w, L).
TEACHER = "teacher"
#: The lower bound of those scores: exactly 0 means that the teacher lacks the class. Smaller float16 values are slow.
MIN_TEACHER_SCORE = 2.0**-14

#: For each role but `IMAGE`, the value that carries no information.
NEUTRAL_VALUES = {
    ArrayRole.FEATURES: 0,
    ArrayRole.MASK: VOID,
    ArrayRole.SOFT_LABELS: 0,
    ArrayRole.ALLOWED_CLASSES: 1,
}
_UINT8_PADDING = 120
_MAX_OPENCV_CHANNELS = 4
# The mean of an entire frame would take far longer than the crop that it pads.
_MAX_MEAN_SAMPLE_LENGTH = 64


def get_reference_image(sample: Mapping[str, Any]) -> Any:
    """Return the array of `sample` whose size a model's predicted labels have."""
    return sample["images"] if "images" in sample else sample["pixels"]


def flip_horizontally(sample: Sample) -> Sample:
    """Return `sample` with each array mirrored from left to right."""
    return sample.map_arrays(lambda array, _: array[:, ::-1])


def crop_array(
    array: np.ndarray,
    role: ArrayRole,
    corner: np.ndarray,
    extent: np.ndarray,
    shape: np.ndarray | None = None,
) -> np.ndarray:
    """Extract and resample a window, which may extend past the array's border.

    Masks and allowed classes use the nearest neighbour, and all other roles bilinear interpolation. An 8-bit image
    is padded with grey, any other image with its mean in each band, and the other roles with `NEUTRAL_VALUES`.

    Args:
        array: Of shape (H, W) for a mask, and otherwise (H, W, C) with any number of channels.
        role: What `array` represents.
        corner, extent: The window's (top, left) and (height, width), as fractions of the array's size.
        shape: The (height, width) of the result. By default the resolution is unchanged.

    Returns:
        An array of the same dtype. It is a view of `array` if no resampling is needed.
    """
    start, length = corner * array.shape[:2], extent * array.shape[:2]
    shape = np.maximum(length.round().astype(int), 1) if shape is None else shape
    step, first = length / shape, start.round().astype(int)
    is_inside = (first >= 0).all() and (first + shape <= array.shape[:2]).all()
    if is_inside and np.abs([start - first, length - shape]).max() < 1e-6:
        return array[first[0] : first[0] + shape[0], first[1] : first[1] + shape[1]]
    first_centre = start + (step - 1) / 2
    if role in (ArrayRole.FEATURES, ArrayRole.SOFT_LABELS):
        return _resample_bilinear(array, first_centre, step, shape)
    matrix = np.array([[step[1], 0, first_centre[1]], [0, step[0], first_centre[0]]])
    return _warp_affine(array, role, matrix, shape)


def _warp_affine(array: np.ndarray, role: ArrayRole, matrix: np.ndarray, shape: np.ndarray) -> np.ndarray:
    if array.ndim == 3 and array.shape[2] > _MAX_OPENCV_CHANNELS:
        groups = np.split(array, range(_MAX_OPENCV_CHANNELS, array.shape[2], _MAX_OPENCV_CHANNELS), axis=2)
        return np.concatenate([_warp_affine(group, role, matrix, shape) for group in groups], axis=2)
    if role != ArrayRole.IMAGE:
        interpolation, padding = cv2.INTER_NEAREST, (NEUTRAL_VALUES[role],) * _MAX_OPENCV_CHANNELS
    elif array.dtype == np.uint8:
        interpolation, padding = cv2.INTER_LINEAR, (_UINT8_PADDING,) * _MAX_OPENCV_CHANNELS
    else:
        step = math.ceil(max(array.shape[:2]) / _MAX_MEAN_SAMPLE_LENGTH)
        means = np.nanmean(array[::step, ::step], (0, 1), float)
        interpolation, padding = cv2.INTER_LINEAR, tuple(means.tolist())
    flags = interpolation | cv2.WARP_INVERSE_MAP
    warped = cv2.warpAffine(array, matrix, shape[::-1].tolist(), flags=flags, borderValue=padding)
    # OpenCV drops a channel axis of length 1.
    return warped.reshape(*shape, *array.shape[2:])


def _resample_bilinear(
    array: np.ndarray, first_centre: np.ndarray, step: np.ndarray, shape: np.ndarray
) -> np.ndarray:
    """Resample with zero padding. Unlike OpenCV, this supports float16 and thousands of channels."""
    taps = []
    for axis in (0, 1):
        positions, last = first_centre[axis] + step[axis] * np.arange(shape[axis]), array.shape[axis] - 1
        is_inside, positions = np.abs(positions - last / 2) < last / 2 + 0.501, np.clip(positions, 0, last)
        lower = positions.astype(int)
        fraction = np.float32(positions - lower)
        taps.append(
            [(lower, (1 - fraction) * is_inside), (np.minimum(lower + 1, last), fraction * is_inside)]
        )
    terms = [
        array[np.ix_(rows, columns)] * np.outer(row_weights, column_weights)[..., None]
        for rows, row_weights in taps[0]
        for columns, column_weights in taps[1]
    ]
    return np.sum(terms, 0).astype(array.dtype)
