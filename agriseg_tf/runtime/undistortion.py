"""The fisheye and pinhole lens models, and the maps that undistort their frames.

`lens` is the dictionary that `Camera.get_lens_parameters` returns and that an export stores. `ops` is `numpy` or
`keras.ops`, so the same formulas also build the TensorFlow graphs. Rays are in OpenCV's camera frame: x right, y down
and z forward. Pixels have the center of the first one at 0.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np

_TABLE_LENGTH = 1 << 14
_TANGENTIAL_ITERATIONS = 6


def is_pinhole(lens: Mapping[str, Any]) -> bool:
    """Return whether `lens` has OpenCV's pinhole model. A fisheye lens has no "model" entry."""
    return lens.get("model") == "pinhole"


def compute_radius(angles: Any, distortion: Sequence[float], ops: Any = np) -> Any:
    """Return θ (1 + k1 θ² + k2 θ⁴ + ...): the distance from the principal point, in focal lengths, of rays at θ."""
    squares, polynomial = ops.array(angles**2, "float64"), 0.0
    for coefficient in (*distortion[::-1], 1.0):
        polynomial = coefficient + polynomial * squares
    return angles * ops.array(polynomial, angles.dtype)


def distort_pixels(
    lens: Mapping[str, Any], columns: Any, rows: Any, pinhole_focal: float, ops: Any = np
) -> tuple[Any, Any]:
    """Map pixels of a pinhole view to (x, y) in the raw frame. Both refer to a frame of `lens["size"]`."""
    (focal_x, focal_y), (center_x, center_y) = lens["focal"], lens["centre"]
    x, y = (columns - center_x) / pinhole_focal, (rows - center_y) / pinhole_focal
    if is_pinhole(lens):
        scale = _compute_radial_scale(x * x + y * y, lens["distortion"])
        shift_x, shift_y = _compute_tangential_shift(x, y, lens["distortion"])
        return (x * scale + shift_x) * focal_x + center_x, (y * scale + shift_y) * focal_y + center_y
    tangents = ops.maximum(ops.hypot(x, y), 1e-9)
    scale = compute_radius(ops.arctan(tangents), lens["distortion"], ops) / tangents
    return x * scale * focal_x + center_x, y * scale * focal_y + center_y


def find_max_angle(lens: Mapping[str, Any]) -> float:
    """Return the angle from the axis, at most 89°, up to which the radius increases.

    Beyond the calibrated range the polynomial may decrease, and project invisible rays into the frame.
    """
    angles = np.linspace(0, np.radians(89), 891)
    decreasing = np.flatnonzero(np.diff(_compute_lens_radius(lens, angles)) <= 0)
    return float(angles[max(decreasing[0], 1) if len(decreasing) else -1])


class LensInverse:
    """Maps raw pixels to rays, through a table of the radial distortion.

    Attributes:
        max_angle: The result of `find_max_angle`. Pixels beyond it get a ray at that angle.
    """

    def __init__(self, lens: Mapping[str, Any]) -> None:
        self._lens, self.max_angle = lens, find_max_angle(lens)
        angles = np.linspace(0, self.max_angle, _TABLE_LENGTH)
        self._radii, self._angles = _compute_lens_radius(lens, angles), angles

    def undistort_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return the (x, y) at z = 1 of the ray of each pixel (..., 2) in a frame of `lens["size"]`."""
        lens, distortion = self._lens, self._lens["distortion"]
        x, y = ((pixels[..., axis] - lens["centre"][axis]) / lens["focal"][axis] for axis in (0, 1))
        if is_pinhole(lens) and not any(distortion):
            return np.stack([x, y], axis=-1)
        ray = self._invert_radial_distortion(x, y)
        for _ in range(_TANGENTIAL_ITERATIONS if is_pinhole(lens) and any(distortion[2:4]) else 0):
            shift_x, shift_y = _compute_tangential_shift(*ray, distortion)
            ray = self._invert_radial_distortion(x - shift_x, y - shift_y)
        return np.stack(ray, axis=-1)

    def _invert_radial_distortion(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        radii = np.maximum(np.sqrt(x * x + y * y), 1e-9)
        scale = np.tan(np.interp(radii, self._radii, self._angles)) / radii
        return x * scale, y * scale


def compute_undistortion_maps(
    lens: Mapping[str, Any], height: Any, width: Any, ops: Any = np
) -> tuple[Any, Any]:
    """Return the raw frame's x and y to sample for each undistorted pixel, as float32 (height, width)."""
    scale_x, scale_y = width / lens["size"][1], height / lens["size"][0]
    columns = (ops.arange(width, dtype="float32") + 0.5) / scale_x - 0.5
    rows = (ops.arange(height, dtype="float32")[:, None] + 0.5) / scale_y - 0.5
    x, y = distort_pixels(lens, columns, rows, lens["corrected_focal"], ops)
    x, y = (x + 0.5) * scale_x - 0.5, (y + 0.5) * scale_y - 0.5
    return ops.clip(x, 0, width - 1), ops.clip(y, 0, height - 1)


def matches_aspect_ratio(lens: Mapping[str, Any], height: Any, width: Any) -> Any:
    """Return whether a frame has the calibrated aspect ratio. Another ratio implies another crop of the sensor."""
    return abs(width / height * lens["size"][0] / lens["size"][1] - 1) <= lens["shape_tolerance"]


def remap_image(
    image: np.ndarray, maps: tuple[np.ndarray, np.ndarray], interpolation: int = cv2.INTER_LINEAR
) -> np.ndarray:
    """Sample `image` at the result of `compute_undistortion_maps`."""
    remapped = cv2.remap(image, *maps, interpolation, borderMode=cv2.BORDER_REPLICATE)
    # OpenCV drops a channel axis of length 1.
    return remapped.reshape(*remapped.shape[:2], *image.shape[2:])


def _compute_lens_radius(lens: Mapping[str, Any], angles: np.ndarray) -> np.ndarray:
    if not is_pinhole(lens):
        return compute_radius(angles, lens["distortion"])
    tangents = np.tan(angles)
    return tangents * _compute_radial_scale(tangents**2, lens["distortion"])


def _compute_radial_scale(squares: Any, distortion: Sequence[float]) -> Any:
    k1, k2, _, _, k3, k4, k5, k6 = distortion
    numerator = 1 + squares * (k1 + squares * (k2 + squares * k3))
    return numerator / (1 + squares * (k4 + squares * (k5 + squares * k6)))


def _compute_tangential_shift(x: Any, y: Any, distortion: Sequence[float]) -> tuple[Any, Any]:
    p1, p2 = distortion[2:4]
    return 2 * p1 * x * y + p2 * (3 * x * x + y * y), p1 * (x * x + 3 * y * y) + 2 * p2 * x * y
