"""The longest boundary between crop and drivable ground, as one smooth line in any direction."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

MIN_CONFIDENCE = 0.3

# All lengths in this module are in cells of a grid whose diagonal has this length.
_GRID_DIAGONAL = 320
_BLUR_SIGMA = 2.0
_LINE_SIGMA = 12.0
_MIN_LENGTH = 40
# The line continues behind an occluder, such as a person, for up to this distance.
_MAX_GAP = 80
# The line ends where its polygonal approximation with this tolerance turns by more than `_MAX_TURN`.
_CORNER_TOLERANCE, _MAX_TURN = 16, math.radians(75)
# The confidence is sampled at this distance on both sides of the line.
_SIDE_DISTANCE = 8
_POINT_COUNT = 25


class CropEdge(NamedTuple):
    """The edge of the standing crop.

    Attributes:
        line: (point_count, 2) pixels (x, y) from the image's top left corner, starting at the lower end.
        confidence: From 0 to 1, the mean confidence of crop on one side and of drivable ground on the other.
    """

    line: np.ndarray
    confidence: float


def find_crop_edge(
    labels: np.ndarray, confidence: np.ndarray, roles: Sequence[str | None]
) -> CropEdge | None:
    """Find the edge between the roles `crop` and `drivable`.

    Args:
        labels: uint8 class indices (H, W).
        confidence: float32 (H, W).
        roles: The role of each class.

    Returns:
        The edge, or None if there is no boundary of sufficient length and confidence.
    """
    height, width = labels.shape
    scale = _GRID_DIAGONAL / math.hypot(height, width)
    size = max(3, round(width * scale)), max(3, round(height * scale))
    signs = np.array([{"crop": 1, "drivable": -1}.get(role or "", 0) for role in roles], np.float32)
    # Positive for crop, negative for drivable ground, and 0 for other classes.
    evidence = signs.take(cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT).astype(np.intp))
    evidence *= cv2.resize(confidence, size, interpolation=cv2.INTER_NEAREST_EXACT)
    pieces = [piece for boundary in _trace_boundaries(evidence) for piece in _split_at_corners(boundary)]
    points = max(pieces, key=len, default=np.empty((0, 2)))
    if len(points) < _MIN_LENGTH:
        return None
    line = _smooth_line(points)
    tangents = np.gradient(line, axis=0)
    normals = tangents[:, ::-1] * (1, -1) / np.linalg.norm(tangents, axis=1, keepdims=True).clip(1e-9)
    sides = [_sample_nearest(evidence, line + sign * _SIDE_DISTANCE * normals).mean() for sign in (1, -1)]
    edge_confidence = abs(float(sides[0] - sides[1])) / 2
    if edge_confidence < MIN_CONFIDENCE:
        return None
    # The contour passes through the centers of crop cells, on average half a cell inside the boundary.
    line += 0.5 * np.sign(sides[1] - sides[0]) * normals * np.abs(normals).max(axis=1, keepdims=True)
    line = (line * (width / size[0], height / size[1])).clip(0, (width, height))
    return CropEdge(line if line[0, 1] >= line[-1, 1] else line[::-1], edge_confidence)


def _trace_boundaries(evidence: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the open sections (N, 2) of the crop's contours that adjoin drivable ground."""
    blurred = cv2.GaussianBlur(evidence, (0, 0), _BLUR_SIGMA)
    kernel = np.ones((3, 3), np.uint8)
    is_valid = cv2.dilate(((blurred < 0) & (evidence != 0)).view(np.uint8), kernel) > 0
    # Next to another class, the blur moves the boundary.
    is_valid &= cv2.dilate((evidence == 0).view(np.uint8), kernel) == 0
    is_border = np.ones(evidence.shape, bool)
    is_border[1:-1, 1:-1] = False
    mask = ((blurred > 0) & (evidence != 0)).view(np.uint8)
    for contour in cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]:
        if len(contour) < _MIN_LENGTH:
            continue
        columns, rows = contour[:, 0].T
        is_kept = is_valid[rows, columns]
        points = contour[is_kept, 0] + 0.5
        steps = np.linalg.norm(points - np.roll(points, 1, axis=0), axis=1)
        border_counts = np.cumsum(is_border[rows, columns] & ~is_kept)
        if len(points) < _MIN_LENGTH:
            continue
        # A section starts after a stretch along the image's border, or after a long gap.
        counts = border_counts[is_kept]
        is_start = (np.diff(counts, prepend=counts[-1] - border_counts[-1]) > 0) | (steps > _MAX_GAP)
        if not is_start.any() and steps.max() > 2:
            is_start[steps.argmax()] = True
        # A contour with no start surrounds a patch, and is no edge.
        if len(starts := np.flatnonzero(is_start)):
            yield from np.split(np.roll(points, -starts[0], axis=0), starts[1:] - starts[0])


def _split_at_corners(points: np.ndarray) -> list[np.ndarray]:
    if len(points) < _MIN_LENGTH:
        return []
    vertices = cv2.approxPolyDP(points.astype(np.float32), _CORNER_TOLERANCE, False)[:, 0]
    x, y = np.diff(vertices, axis=0).T
    turns = np.abs((np.diff(np.arctan2(y, x)) + math.pi) % math.tau - math.pi)
    corners = vertices[1:-1][turns > _MAX_TURN]
    return np.split(points, sorted(int(np.abs(points - corner).sum(axis=1).argmin()) for corner in corners))


def _smooth_line(points: np.ndarray) -> np.ndarray:
    """Return `_POINT_COUNT` evenly spaced points of a local linear regression on arc length."""
    lengths = np.concatenate([[0], np.cumsum(np.linalg.norm(np.diff(points, axis=0), axis=1))])
    samples = np.linspace(0, lengths[-1], math.ceil(lengths[-1]) + 1)
    points = np.stack([np.interp(samples, lengths, points[:, axis]) for axis in (0, 1)], axis=-1)
    distances = samples - np.linspace(0, lengths[-1], _POINT_COUNT)[:, None]
    weights = np.exp(-0.5 * np.minimum((distances / _LINE_SIGMA) ** 2, 100))
    first_moment, second_moment = (
        (weights * distances**power).sum(axis=1, keepdims=True) for power in (1, 2)
    )
    weights *= second_moment - first_moment * distances
    return weights @ points / weights.sum(axis=1, keepdims=True)


def _sample_nearest(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    columns, rows = points.astype(int).clip(0, np.array(image.shape[::-1]) - 1).T
    return image[rows, columns]
