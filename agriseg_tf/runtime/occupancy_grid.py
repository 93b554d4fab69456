"""An occupancy grid in the vehicle's frame, with the values and the layout of ROS's `nav_msgs/OccupancyGrid`.

The grid is square and centered on the vehicle's origin. Its column index increases with x, and its row index with y.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np

from .ground_projection import GroundProjection
from .obstacles import compute_footprint, find_obstacles

UNKNOWN, FREE, OCCUPIED = -1, 0, 100
RESOLUTION, MAX_RANGE, MIN_CONFIDENCE = 0.1, 20.0, 0.7
MAX_GRID_LENGTH = 2000

_DRIVABLE, _BLOCKED = 1, 2
_RAY_COUNT = 1440


class OccupancyMapper:
    """Converts the labels of one `GroundProjection`'s frames to grids.

    Args:
        resolution: The side of a cell in metres.
        max_range: The distance in metres from the origin to each side of the grid, rounded up to a cell.

    Raises:
        ValueError: If the grid would be empty, or have over `MAX_GRID_LENGTH` cells a side.
    """

    def __init__(self, projection: GroundProjection, resolution: float, max_range: float) -> None:
        if not (resolution > 0 and 1 <= max_range / resolution <= MAX_GRID_LENGTH / 2):
            raise ValueError(
                f"`max_range` is {max_range} and `resolution` is {resolution}, but both must be positive, with a "
                f"ratio from 1 to {MAX_GRID_LENGTH // 2}."
            )
        self._projection, self._resolution = projection, resolution
        length = self._length = 2 * math.ceil(max_range / resolution - 1e-6)
        centers = (np.arange(length) + 0.5 - length / 2) * resolution
        pixels = projection.project_to_image(np.dstack(np.meshgrid(centers, centers))).reshape(-1, 2)
        self._cell_indices = np.flatnonzero(np.isfinite(pixels[:, 0]))
        columns, rows = pixels[self._cell_indices].astype(np.intp).T
        self._pixel_indices = rows * projection.size[1] + columns
        # Each visible cell's two neighbors on the side of the camera.
        rows, columns = np.divmod(self._cell_indices, length)
        camera_x, camera_y = projection.camera_position
        nearer_columns = (columns - np.where(centers[columns] > camera_x, 1, -1)).clip(0, length - 1)
        nearer_rows = (rows - np.where(centers[rows] > camera_y, 1, -1)).clip(0, length - 1)
        self._nearer_indices = np.stack([rows * length + nearer_columns, nearer_rows * length + columns])

    def compute_grid(
        self, labels: np.ndarray, confidence: np.ndarray, roles: Sequence[str | None], min_confidence: float
    ) -> np.ndarray:
        """Return an int8 grid of `UNKNOWN`, `FREE` and `OCCUPIED`.

        Drivable ground of at least `min_confidence` is free. The footprints of obstacles are occupied, and so is the
        near boundary of crop and of classes without a role. The ground that those hide is unknown.
        """
        grid = np.full(self._length**2, UNKNOWN, np.int8)
        if confidence.any():
            kinds = np.array(
                [{"drivable": _DRIVABLE, "crop": _BLOCKED, None: _BLOCKED}.get(role, 0) for role in roles]
            )
            cell_kinds = kinds.take(labels.take(self._pixel_indices))
            is_drivable = np.zeros(len(grid), bool)
            is_drivable[self._cell_indices] = cell_kinds == _DRIVABLE
            is_confident = confidence.take(self._pixel_indices) >= min_confidence
            grid[self._cell_indices[(cell_kinds == _DRIVABLE) & is_confident]] = FREE
            is_boundary = (cell_kinds == _BLOCKED) & is_drivable.take(self._nearer_indices).any(axis=0)
            grid[self._cell_indices[is_boundary]] = OCCUPIED
            for region in find_obstacles(labels, roles, self._projection):
                if region.position is not None:
                    cells = compute_footprint(region, self._projection) / self._resolution + self._length / 2
                    columns, rows = cells[((cells >= 0) & (cells < self._length)).all(axis=1)].astype(int).T
                    grid[rows * self._length + columns] = OCCUPIED
        return grid.reshape(self._length, self._length)


def list_occupied_points(grid: np.ndarray, resolution: float) -> np.ndarray:
    """Return the center (x, y) of each occupied cell."""
    return (np.argwhere(grid == OCCUPIED)[:, ::-1] + 0.5 - len(grid) / 2) * resolution


def list_free_ray_ends(grid: np.ndarray, resolution: float) -> np.ndarray:
    """Return the point (x, y) at which the first free run ends, on each ray from the origin that has one."""
    offsets, maps = _build_rays(len(grid))
    rays = cv2.remap(grid.view(np.uint8), maps, None, cv2.INTER_NEAREST).view(np.int8)
    has_started = np.logical_or.accumulate(rays != UNKNOWN, axis=1)
    is_clear = (rays == FREE) & ~np.logical_or.accumulate(has_started & (rays != FREE), axis=1)
    ray_indices = np.flatnonzero(is_clear.any(axis=1))
    return offsets[ray_indices, -1 - is_clear[ray_indices, ::-1].argmax(axis=1)] * resolution


@lru_cache(maxsize=2)
def _build_rays(length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each ray sample's (x, y) in cells from the origin, and its cell as a map for `cv2.remap`."""
    bearings = (np.arange(_RAY_COUNT) + 0.5) * math.tau / _RAY_COUNT
    directions = np.stack([np.cos(bearings), np.sin(bearings)], axis=-1)
    offsets = directions[:, None] * (np.arange(length // 2)[:, None] + 0.5)
    return offsets, np.floor(offsets + length / 2).astype(np.int16)
