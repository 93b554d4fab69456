"""The mapping between pixels and flat ground.

Pixels are (x, y) from the image's top left corner, so the center of the first pixel is at 0.5. Ground points are
(x, y) in metres in the vehicle's frame: x forward and y left.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .undistortion import LensInverse, distort_pixels, matches_aspect_ratio

# Columns: OpenCV's camera axes (right, down, forward) in the frame of a level camera (forward, left, up).
OPTICAL_AXES = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])
# A line's pose is fitted to its points within this multiple of the nearest one's range, plus the camera's height.
_NEAR_RANGE_FACTOR = 2.0


class GroundLine(NamedTuple):
    """A straight line on the ground.

    Attributes:
        offset: Its perpendicular distance from the vehicle's origin in metres, positive to the left.
        heading: Its direction in degrees from the vehicle's x axis, positive to the left, from -90 to 90.
        point: The centroid (x, y) of the points that it was fitted to.
    """

    offset: float
    heading: float
    point: np.ndarray

    def compute_distance(self, point: np.ndarray) -> float:
        """Return the perpendicular distance of a ground point from this line."""
        angle = math.radians(self.heading)
        return abs(float(point[1] * math.cos(angle) - point[0] * math.sin(angle)) - self.offset)


def compute_rotation(pitch: float, roll: float, yaw: float) -> np.ndarray:
    """Return the matrix that rotates rays from OpenCV's camera frame to the vehicle's. Angles are in degrees."""
    angles = np.radians([pitch, roll, yaw])
    (cos_pitch, cos_roll, cos_yaw), (sin_pitch, sin_roll, sin_yaw) = np.cos(angles), np.sin(angles)
    about_z = np.array([[cos_yaw, -sin_yaw, 0], [sin_yaw, cos_yaw, 0], [0, 0, 1]])
    about_y = np.array([[cos_pitch, 0, sin_pitch], [0, 1, 0], [-sin_pitch, 0, cos_pitch]])
    about_x = np.array([[1, 0, 0], [0, cos_roll, -sin_roll], [0, sin_roll, cos_roll]])
    return about_z @ about_y @ about_x @ OPTICAL_AXES


class GroundProjection:
    """Projects between the ground and the frames of one mounted camera at one size.

    Args:
        lens: The result of `Camera.get_lens_parameters` for the camera that describes the frames.
        mount: The result of `Mount.get_config`.
        size: The frames' (height, width).

    Attributes:
        camera_position: The ground point below the camera.
        camera_height: The camera's height in metres.
        pixel_angle: The angle in radians of one pixel on the optical axis.
        downward_step: The unit (x, y) in the image that points towards the ground.

    Raises:
        ValueError: If `size` has another aspect ratio than the camera, or no pixel shows the ground.
    """

    def __init__(self, lens: Mapping[str, Any], mount: Mapping[str, float], size: tuple[int, int]) -> None:
        height, width = self.size = size
        if not matches_aspect_ratio(lens, height, width):
            raise ValueError(
                f"The frame is {height}x{width} (height x width), but `camera` has the aspect ratio of "
                f"{lens['size'][0]}x{lens['size'][1]}. Pass a calibration of the same recording mode."
            )
        self._lens, self._inverse = lens, LensInverse(lens)
        self._scale = np.array([width / lens["size"][1], height / lens["size"][0]])
        self._rotation = compute_rotation(mount["pitch"], mount["roll"], mount["yaw"])
        self.camera_position, self.camera_height = np.array([mount["x"], mount["y"]]), mount["height"]
        self.pixel_angle = 1 / float(self._scale[0] * lens["focal"][0])
        roll = math.radians(mount["roll"])
        self.downward_step = np.array([math.sin(roll), math.cos(roll)])
        samples = np.dstack(np.meshgrid(np.linspace(0, width, 17), np.linspace(0, height, 17)))
        if not (self.compute_rays(samples)[..., 2] < 0).any():
            raise ValueError(
                f"With a pitch of {mount['pitch']:g}°, the camera sees no ground. In `mount`, a positive pitch "
                "looks down."
            )

    def compute_rays(self, pixels: np.ndarray) -> np.ndarray:
        """Return the direction (..., 3) in the vehicle's frame of each pixel (..., 2). It is not normalized."""
        normalized = self._inverse.undistort_pixels(pixels / self._scale - 0.5)
        return normalized @ self._rotation[:, :2].T + self._rotation[:, 2]

    def project_to_ground(self, pixels: np.ndarray) -> np.ndarray:
        """Return the ground point (..., 2) of each pixel (..., 2), or NaN at and above the horizon."""
        rays = self.compute_rays(pixels)
        descent = np.where(rays[..., 2:] < -1e-9, -rays[..., 2:], np.nan)
        return self.camera_position + rays[..., :2] * (self.camera_height / descent)

    def project_to_image(self, points: np.ndarray) -> np.ndarray:
        """Return the pixel (..., 2) of each ground point (..., 2), or NaN outside the frame."""
        rays = (points - self.camera_position) @ self._rotation[:2] - self.camera_height * self._rotation[2]
        is_in_range = rays[..., 2] > math.cos(self._inverse.max_angle) * np.linalg.norm(rays, axis=-1)
        depth, (center_x, center_y) = np.where(is_in_range, rays[..., 2], np.nan), self._lens["centre"]
        raw = distort_pixels(
            self._lens, rays[..., 0] / depth + center_x, rays[..., 1] / depth + center_y, 1.0
        )
        pixels = (np.stack(raw, axis=-1) + 0.5) * self._scale
        is_inside = ((pixels >= 0) & (pixels < self.size[::-1])).all(axis=-1, keepdims=True)
        return np.where(is_inside, pixels, np.nan)

    def compute_ranges(self, points: np.ndarray) -> np.ndarray:
        """Return the distance of each ground point (..., 2) from `camera_position`."""
        return np.linalg.norm(points - self.camera_position, axis=-1)

    def fit_ground_lines(self, lines: np.ndarray) -> list[GroundLine | None]:
        """Fit a straight line on the ground to the near part of each polyline (line_count, point_count, 2).

        Returns:
            For each polyline its fit, or None if fewer than two of its points show the ground.
        """
        is_inside = ((lines >= 0) & (lines <= self.size[::-1])).all(axis=-1)
        points = self.project_to_ground(lines)
        is_valid = is_inside & np.isfinite(points[..., 0])
        return [self._fit_ground_line(points[index, is_valid[index]]) for index in range(len(lines))]

    def _fit_ground_line(self, points: np.ndarray) -> GroundLine | None:
        if len(points) < 2:
            return None
        ranges = self.compute_ranges(points)
        nearest, second_nearest = np.sort(ranges)[:2]
        points = points[ranges <= max(_NEAR_RANGE_FACTOR * nearest + self.camera_height, second_nearest)]
        centroid = points.mean(axis=0)
        x, y = (points - centroid).T
        angle = 0.5 * math.atan2(2 * x @ y, x @ x - y @ y)
        offset = centroid[1] * math.cos(angle) - centroid[0] * math.sin(angle)
        return GroundLine(float(offset), math.degrees(angle), centroid)
