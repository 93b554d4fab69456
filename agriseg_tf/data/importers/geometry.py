"""Polygon approximations of other shapes. Every function returns (x, y) vertices of shape (N, 2)."""

import math
from typing import Any

import cv2
import numpy as np

_ELLIPSE_VERTEX_COUNT = 180
_BEZIER_VERTEX_COUNT = 32


def get_box_vertices(left: float, top: float, right: float, bottom: float) -> np.ndarray:
    """Return the corners of an axis-aligned box, clockwise from the top left."""
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]], float)


def get_ellipse_vertices(x: float, y: float, radius_x: float, radius_y: float) -> np.ndarray:
    """Return points on an axis-aligned ellipse with the centre (`x`, `y`)."""
    angles = np.linspace(0, 2 * math.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
    return np.stack([x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)], axis=1)


def get_bezier_vertices(control_points: Any) -> np.ndarray:
    """Return points on the cubic Bézier curve of four `control_points`, without its end point."""
    t = np.linspace(0, 1, _BEZIER_VERTEX_COUNT, endpoint=False)
    weights = np.stack([(1 - t) ** 3, 3 * (1 - t) ** 2 * t, 3 * (1 - t) * t**2, t**3], axis=1)
    return weights @ np.asarray(control_points, float)


def get_convex_hull(points: Any) -> np.ndarray:
    """Return the convex hull of (x, y) `points`. Raises `ValueError` unless they are finite."""
    points = np.asarray(points, float).reshape(-1, 2)
    if not len(points) or not np.abs(points).max() < np.finfo(np.float32).max:
        raise ValueError("The points must be finite.")
    return cv2.convexHull(points.astype(np.float32)).reshape(-1, 2)


def rotate_vertices(vertices: np.ndarray, degrees: float, pivot: np.ndarray | None = None) -> np.ndarray:
    """Rotate `vertices` clockwise, as displayed, about `pivot`, which defaults to their mean."""
    pivot = vertices.mean(axis=0) if pivot is None else pivot
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return (vertices - pivot) @ np.array([[cos, sin], [-sin, cos]]) + pivot
