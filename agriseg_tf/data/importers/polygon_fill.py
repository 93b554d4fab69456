"""Scan-convert many polygons at once, with exactly the pixels that pycocotools gives.

COCO rounds vertices to a grid five times finer than the pixels, draws each edge there as a digital line, and toggles
coverage wherever a line crosses the centre of a pixel column. This module computes only those crossings.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

_SCALE = 5
# The grid column just left of a pixel's centre. An edge crosses the pixel column between it and the next.
_CENTER = 2
# The number of crossings that one vectorized step computes, which bounds its memory.
_MAX_BATCH_CROSSINGS = 1 << 14


def fill_polygons(polygons: Sequence[np.ndarray], size: tuple[int, int]) -> list[np.ndarray]:
    """Fill each polygon by the even-odd rule.

    Args:
        polygons: Finite (x, y) vertices in pixels, as float arrays of shape (N, 2) with N above 0.
        size: The image's (height, width).

    Returns:
        For each polygon, the alternating start and end offsets of its runs, as int32 in column-major order.
    """
    if not polygons:
        return []
    height, width = size
    first_edges = np.cumsum([0, *map(len, polygons)])
    x0, y0 = np.trunc(_SCALE * np.concatenate(polygons).T + 0.5, order="C")
    successors = np.arange(1, len(x0) + 1)
    successors[first_edges[1:] - 1] = first_edges[:-1]
    x1, y1 = x0[successors], y0[successors]
    first_columns, end_columns = (
        np.ceil((x - _CENTER) / _SCALE).clip(0, width).astype(np.int64)
        for x in (np.minimum(x0, x1), np.maximum(x0, x1))
    )
    crossing_counts = end_columns - first_columns

    # A digital line starts at the end with the smaller coordinate along its major axis.
    dx, dy = x1 - x0, y1 - y0
    is_steep = np.abs(dx) < np.abs(dy)
    major, minor = np.where(is_steep, dy, dx), np.where(is_steep, dx, dy)
    edges = np.stack(
        [np.where(major < 0, x1, x0), np.where(major < 0, y1, y0), minor / np.where(major, major, 1)]
    )
    # Adding this to an offset makes one sort order the crossings by polygon first.
    polygon_stride = height * width + 1
    edge_bases = (np.arange(len(polygons)) * polygon_stride).repeat(np.diff(first_edges))

    crossing_bounds = np.concatenate([[0], crossing_counts.cumsum()])
    column_shifts = first_columns - crossing_bounds[:-1]
    polygon_bounds = crossing_bounds[first_edges]
    runs, first = [], 0
    while first < len(polygons):
        end = max(
            first + 1,
            int(polygon_bounds.searchsorted(polygon_bounds[first] + _MAX_BATCH_CROSSINGS, "right")) - 1,
        )
        batch = slice(first_edges[first], first_edges[end])
        counts = crossing_counts[batch]
        columns = column_shifts[batch].repeat(counts) + np.arange(polygon_bounds[first], polygon_bounds[end])
        grid_rows = _compute_grid_rows(
            columns, edges[:, batch].repeat(counts, axis=1), is_steep[batch].repeat(counts)
        )
        rows = np.ceil((grid_rows - _CENTER) / _SCALE).clip(0, height).astype(np.int64)
        bases = edge_bases[batch].repeat(counts)
        offsets = (np.sort(bases + columns * height + rows) - bases).astype(np.int32)
        bounds = (polygon_bounds[first : end + 1] - polygon_bounds[first]).tolist()
        runs += [offsets[start:stop] for start, stop in pairwise(bounds)]
        first = end
    return runs


def _compute_grid_rows(columns: np.ndarray, edges: np.ndarray, is_steep: np.ndarray) -> np.ndarray:
    """Return the upper grid row of the step at which each digital line crosses the centre of its pixel column.

    The expressions that end in `+ 0.5` repeat COCO's order of operations, on which the rounding of ties depends.
    """
    x, y, slopes = edges
    grid_columns, is_decreasing = columns * float(_SCALE) + _CENTER, slopes < 0
    shallow_rows = np.trunc(y + slopes * (grid_columns - x + is_decreasing) + 0.5)
    # A steep line crosses either on entering the row nearest to the exact intersection, or on leaving it.
    steps = np.rint((grid_columns + 0.5 - x) / np.where(is_steep, slopes, 1))
    has_crossed = (x + slopes * steps + 0.5 >= grid_columns + 1) != is_decreasing
    return np.where(is_steep, y + steps - has_crossed, shallow_rows)
