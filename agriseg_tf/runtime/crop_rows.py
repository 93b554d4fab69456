"""Crop row detection in a plant probability map. It needs no camera parameters.

In image row y, crop row k lies at x = center(y) + k * spacing(y). Both functions are estimated in three steps:

1. Horizontal strips are correlated with periodic kernels. On flat ground the spacing is linear in y, so a search
   over lines through that spectrum gives `spacing`.
2. The phase of the spectrum along that line, unwrapped from strip to strip, gives `center`, curved or not.
3. The map is resampled along the rows, and both functions are refined as penalized splines.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

MIN_CONFIDENCE = 0.27

# All positions inside this module are in cells of this grid, whatever the size of the image.
_GRID_HEIGHT, _GRID_WIDTH = 96, 256
_STRIP_COUNT = 48
_CENTER = (_GRID_WIDTH - 1) / 2
_MIN_SPACING, _MAX_SPACING, _SPACING_COUNT = 4.0, 200.0, 64
# The standard deviation of the analysis window, in row spacings.
_WINDOW_SPACINGS = 1.2
_CONVEXITY = 0.7
_HARMONIC_WEIGHT = 0.7
# Added to both terms of the odds, which bounds the logit of a probability of 0 or 1.
_PROBABILITY_MARGIN = 0.02
# Variation of the logit below this standard deviation is treated as noise.
_NOISE_FLOOR = 0.2
_ROW_INDICES = np.arange(-2, 3)
_ROW_WEIGHTS = np.array([0.6, 1, 1, 1, 0.6], np.float32)
_SAMPLES_PER_ROW = 16
_HARMONICS = np.arange(1, 4)
_ANGLES = 2 * np.pi * ((np.arange(_SAMPLES_PER_ROW)[:, None] + 0.5) / _SAMPLES_PER_ROW - 0.5)
# Columns: the mean of a profile, its cosine coefficients and its sine coefficients.
_FOURIER_BASIS = (
    np.hstack([np.ones_like(_ANGLES), np.cos(_ANGLES * _HARMONICS), np.sin(_ANGLES * _HARMONICS)]).astype(
        np.float32
    )
    / _SAMPLES_PER_ROW
)
# Positions are weighted by 1 / spacing², down to this spacing.
_MIN_WEIGHT_SPACING = 12.0
_KNOT_COUNT = 12
_CENTER_STIFFNESS, _SPACING_STIFFNESS = 5.0, 20.0
_REFINEMENT_STEPS = 2
_POINT_COUNT = 25
# The rows end where their summed support falls below this.
_MIN_EXTENT_SUPPORT = 0.02


class CropRows(NamedTuple):
    """Parallel crop rows in one image.

    Attributes:
        lines: (row_count, point_count, 2) pixels (x, y) from the image's top left corner. Rows run from left to
            right, and points from near to far. A row that enters through a side of the image has points outside it.
        confidence: From 0 to 1, how consistently adjacent rows stand out from the ground on both their sides.
    """

    lines: np.ndarray
    confidence: float


class _Tables(NamedTuple):
    kernels: np.ndarray
    windows: np.ndarray
    candidate_spacings: np.ndarray
    candidate_indices: np.ndarray
    basis: np.ndarray
    curvature_penalty: np.ndarray


def find_crop_rows(plant_probability: np.ndarray, min_confidence: float = MIN_CONFIDENCE) -> CropRows | None:
    """Find equally spaced rows that run away from the camera.

    Args:
        plant_probability: (H, W) values from 0 to 1. A binary mask works too.
        min_confidence: The lowest `CropRows.confidence` to accept.

    Returns:
        The rows, or None if the map shows none.
    """
    height, width = plant_probability.shape
    evidence = _compute_evidence(np.asarray(plant_probability, np.float32))
    spacing, phasors = _search_spacing(evidence)
    center = _unwrap_center(spacing, phasors)
    center, spacing = (_interpolate_strips(values) for values in (center, spacing))
    for _ in range(_REFINEMENT_STEPS):
        center, spacing = _refine_rows(evidence, center, spacing)
    confidence, near, far = _measure_support(evidence, center, spacing)
    if confidence < min_confidence:
        return None
    scale_x, scale_y = width / _GRID_WIDTH, height / _GRID_HEIGHT
    rows = np.linspace(near + 0.5, far - 0.5, _POINT_COUNT)
    center, spacing = (_extrapolate_linearly(values, rows) for values in (center, spacing))
    indices = _list_visible_rows(center[0], spacing[0])
    x = (center + indices[:, None] * spacing + 0.5) * scale_x
    y = (rows + 0.5) * scale_y
    return CropRows(np.stack([x, np.broadcast_to(y, x.shape)], axis=-1), confidence)


def _compute_evidence(probability: np.ndarray) -> np.ndarray:
    """Return the logit on the grid. Unlike the probability, it shows faint seedlings and gaps in a dense canopy."""
    size = (_GRID_WIDTH, _GRID_HEIGHT)
    # Averaging pairs of lines is much faster than area interpolation by an arbitrary factor.
    probability = cv2.resize(probability, (size[0], 2 * size[1]), interpolation=cv2.INTER_LINEAR)
    probability = cv2.resize(probability, (size[0], size[1]), interpolation=cv2.INTER_AREA)
    return np.log((probability + _PROBABILITY_MARGIN) / (1 + _PROBABILITY_MARGIN - probability))


@lru_cache(maxsize=1)
def _build_tables() -> _Tables:
    spacings = np.geomspace(_MIN_SPACING, _MAX_SPACING, _SPACING_COUNT)
    cycles = (np.arange(_GRID_WIDTH)[:, None] - _CENTER) / spacings
    windows = np.exp(-0.5 * (cycles / _WINDOW_SPACINGS) ** 2)
    windows = np.where(windows > 1e-4, windows, 0) / windows.sum(0)
    waves = [np.exp(2j * np.pi * harmonic * cycles) for harmonic in (1, 2)]
    kernels = np.concatenate([windows * (wave - (windows * wave).sum(0)) for wave in waves], axis=1)

    # A candidate is the spacing at the bottom and its ratio at the top, which is negative above a horizon.
    ratios = np.concatenate(
        [np.linspace(-1.5, -0.25, 11), np.linspace(-0.18, 0.42, 16), np.linspace(0.48, 1.08, 9)]
    )
    heights = 1 - (np.arange(_STRIP_COUNT) + 0.5) / _STRIP_COUNT
    profiles = 1 + (ratios[:, None] - 1) * heights
    # Ground that rises in the distance makes the spacing convex in y.
    convex = profiles[(ratios > 0) & (ratios < 0.45)] - _CONVEXITY * heights * (1 - heights)
    profiles = np.concatenate([profiles, convex])
    candidates = (spacings[spacings > 2.5 * _MIN_SPACING, None, None] * profiles).reshape(-1, _STRIP_COUNT)
    columns = np.log(candidates.clip(1e-3) / _MIN_SPACING) / np.log(spacings[1] / spacings[0])
    # The extra last column of the spectrum is zero, for spacings that the grid cannot resolve.
    columns = np.where(columns < -0.5, _SPACING_COUNT, np.rint(columns).clip(0, _SPACING_COUNT - 1)).astype(
        np.intp
    )
    indices = columns + np.arange(_STRIP_COUNT) * (_SPACING_COUNT + 1)

    # Quadratic B-splines, with second differences of the coefficients as the penalty.
    distance = np.abs(np.linspace(0.5, _KNOT_COUNT - 1.5, _GRID_HEIGHT)[:, None] - np.arange(_KNOT_COUNT))
    basis = np.where(distance < 0.5, 0.75 - distance**2, 0.5 * (1.5 - distance).clip(0) ** 2)
    differences = np.diff(np.eye(_KNOT_COUNT), 2, axis=0)
    kernels = np.ascontiguousarray(kernels, np.complex64).view(np.float32)
    return _Tables(
        kernels, windows.astype(np.float32), candidates, indices, basis, differences.T @ differences
    )


def _search_spacing(evidence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each strip's spacing, and the complex correlation of the strip with a wave of that period."""
    tables = _build_tables()
    strips = cv2.resize(evidence, (_GRID_WIDTH, _STRIP_COUNT), interpolation=cv2.INTER_AREA)
    variance = (strips * strips) @ tables.windows - (strips @ tables.windows) ** 2
    deviation = np.sqrt(variance.clip(0) + _NOISE_FLOOR**2)
    spectrum = (strips @ tables.kernels).view(np.complex64)
    first, second = spectrum[:, :_SPACING_COUNT] / deviation, spectrum[:, _SPACING_COUNT:] / deviation
    # Narrow rows have a second harmonic in phase with the first, which tells a spacing from its half.
    magnitude = np.abs(first) + 1e-6
    harmonic = (second * first.conj() ** 2).real / magnitude**2
    scores = np.zeros((_STRIP_COUNT, _SPACING_COUNT + 1), np.float32)
    scores[:, :-1] = magnitude * (magnitude + _HARMONIC_WEIGHT * harmonic)
    best = scores.take(tables.candidate_indices).sum(1).argmax()
    phasors = np.pad(first, ((0, 0), (0, 1))).take(tables.candidate_indices[best])
    return tables.candidate_spacings[best], phasors


def _smooth_phasors(phasors: np.ndarray, sigma: float) -> np.ndarray:
    offsets = np.arange(-int(3 * sigma), int(3 * sigma) + 1)
    return np.convolve(phasors, np.exp(-0.5 * (offsets / sigma) ** 2), "same")


def _unwrap_center(spacing: np.ndarray, phasors: np.ndarray) -> np.ndarray:
    """Return, for each strip, the position of the row that is nearest to the image's center at the bottom."""
    phasors = phasors * np.abs(phasors)
    # Averaged phase steps bridge gaps in the rows. The residual then removes their accumulated error.
    steps = np.angle(_smooth_phasors(phasors[1:] * phasors[:-1].conj(), 3))
    phase = np.concatenate([[0], np.cumsum(steps)])
    phase += np.unwrap(np.angle(_smooth_phasors(phasors * np.exp(-1j * phase), 2)))
    cycles = phase / (2 * np.pi)
    return _CENTER + (cycles - np.rint(cycles[-1])) * spacing


def _interpolate_strips(values: np.ndarray) -> np.ndarray:
    return _extrapolate_linearly(values, (np.arange(_GRID_HEIGHT) + 0.5) * _STRIP_COUNT / _GRID_HEIGHT - 0.5)


def _extrapolate_linearly(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Interpolate `values` linearly at fractional indices, continuing the slope past both ends."""
    left = np.floor(positions).astype(np.intp).clip(0, len(values) - 2)
    return values[left] + (positions - left) * (values[left + 1] - values[left])


def _sample_rows(
    evidence: np.ndarray, center: np.ndarray, spacing: np.ndarray, margin: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the profile (y, row, sample) across each row, and whether it is `margin` spacings inside the image."""
    offsets = (
        (np.arange(len(_ROW_INDICES) * _SAMPLES_PER_ROW) + 0.5) / _SAMPLES_PER_ROW + _ROW_INDICES[0] - 0.5
    )
    x = (center[:, None] + offsets * spacing[:, None]).astype(np.float32)
    y = np.repeat(np.arange(_GRID_HEIGHT, dtype=np.float32)[:, None], len(offsets), axis=1)
    profiles = cv2.remap(evidence, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    distance = np.abs(center[:, None] + _ROW_INDICES * spacing[:, None] - _CENTER)
    is_visible = (distance < _CENTER - margin * spacing[:, None]) & (spacing[:, None] > 1.5 * _MIN_SPACING)
    return profiles.reshape(_GRID_HEIGHT, -1, _SAMPLES_PER_ROW), is_visible


def _correlate_profiles(profiles: np.ndarray, is_visible: np.ndarray) -> np.ndarray:
    """Match each profile against the mean profile, which adapts the template to the width of the rows.

    Returns:
        (3, y, row): the correlation, and its first and negated second derivative by a shift in radians.
    """
    samples = profiles.reshape(-1, _SAMPLES_PER_ROW)
    moments = samples @ _FOURIER_BASIS
    variance = (samples * samples) @ _FOURIER_BASIS[:, 0] - moments[:, 0] ** 2
    coefficients = moments[:, 1:] / np.sqrt(variance.clip(0) + _NOISE_FLOOR**2)[:, None]
    cosines, sines = coefficients[:, : len(_HARMONICS)], coefficients[:, len(_HARMONICS) :]
    template = is_visible.ravel().astype(np.float32) @ cosines
    template[0] = abs(template[0]) + 1e-6
    template *= np.sqrt(2) / np.linalg.norm(template)
    responses = [cosines @ template, sines @ (template * _HARMONICS), cosines @ (template * _HARMONICS**2)]
    return np.reshape(responses, (3, *is_visible.shape))


def _refine_rows(
    evidence: np.ndarray, center: np.ndarray, spacing: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Take one Gauss-Newton step on the correlation of the rows with their template."""
    tables = _build_tables()
    profiles, is_visible = _sample_rows(evidence, center, spacing, margin=0.15)
    response, slope, curvature = _correlate_profiles(profiles, is_visible)
    # A weed between the rows has a negative response, and so no weight.
    scale = spacing.clip(_MIN_WEIGHT_SPACING)
    weights = response.clip(0) * is_visible * _ROW_WEIGHTS / scale[:, None] ** 2
    shifts = (slope / np.maximum(curvature, 0.8) / (2 * np.pi)).clip(-0.15, 0.15)
    targets = center[:, None] + (_ROW_INDICES + shifts) * spacing[:, None]

    basis = tables.basis
    moments = [basis.T * (weights @ _ROW_INDICES**power) @ basis for power in range(3)]
    penalty = tables.curvature_penalty / scale[-1] ** 2
    normal = np.empty((2, _KNOT_COUNT, 2, _KNOT_COUNT))
    normal[0, :, 0], normal[1, :, 1] = (
        moments[0] + _CENTER_STIFFNESS * penalty,
        moments[2] + _SPACING_STIFFNESS * penalty,
    )
    normal[0, :, 1] = normal[1, :, 0] = moments[1]
    weighted_targets = weights * targets
    right_side = np.stack([weighted_targets.sum(1), weighted_targets @ _ROW_INDICES]) @ basis
    # The ridge keeps the system regular where the map is uniform.
    normal = normal.reshape(2 * _KNOT_COUNT, -1) + 1e-12 * np.eye(2 * _KNOT_COUNT)
    center, spacing = np.linalg.solve(normal, right_side.ravel()).reshape(2, -1) @ basis.T
    return center, spacing


def _measure_support(evidence: np.ndarray, center: np.ndarray, spacing: np.ndarray) -> tuple[float, int, int]:
    """Return the confidence, and the nearest and farthest grid row that show crop rows."""
    profiles, is_visible = _sample_rows(evidence, center, spacing, margin=0.5)
    correlation = (_correlate_profiles(profiles, is_visible)[0] * is_visible).sum() / max(is_visible.sum(), 1)
    # Averaged along the rows, so that single plants and gaps count as a row.
    profiles = cv2.blur(profiles.reshape(_GRID_HEIGHT, -1), (1, 9)).reshape(profiles.shape)
    middle = _SAMPLES_PER_ROW // 2
    peak = (profiles[..., middle - 1] + profiles[..., middle]) / 2
    # A row needs a gap on both sides. The verge of a trail has only one.
    left, right = (profiles[..., 0] + profiles[..., 1]) / 2, (profiles[..., -1] + profiles[..., -2]) / 2
    support = np.tanh(peak - np.maximum(left, right)) * is_visible
    row_support = support.sum(0) / np.maximum(is_visible.sum(0), _GRID_HEIGHT / 3)
    # Two adjacent rows must stand out, and all rows must look alike, which random patches do not.
    confidence = float(np.minimum(row_support[1:], row_support[:-1]).max().clip(0) * correlation)
    supported = np.flatnonzero(support.clip(0).sum(1) > _MIN_EXTENT_SUPPORT)
    if len(supported) < 2:
        return 0.0, 0, 0
    return max(confidence, 0.0), int(supported[-1]), int(supported[0])


def _list_visible_rows(center: float, spacing: float) -> np.ndarray:
    """Return the indices of the rows that cross the image at the near end, and of one more on each side."""
    spacing = max(spacing, _MIN_SPACING)
    return np.arange(np.floor(-center / spacing), np.ceil((_GRID_WIDTH - 1 - center) / spacing) + 1)


class RowTracker:
    """Follows one row through a video, although its index in `CropRows.lines` changes as rows enter the view.

    Args:
        max_missed_frames: After this many consecutive frames without rows, the row is chosen again.
    """

    def __init__(self, max_missed_frames: int = 10) -> None:
        self._max_missed_frames = max_missed_frames
        self.reset()

    def reset(self) -> None:
        """Forget the followed row."""
        self._point: tuple[float, float] | None = None
        self._missed_frame_count = 0

    def follow_row(self, rows: CropRows | None, initial_index: int) -> int | None:
        """Return the index of the followed row in the next frame, or None if `rows` is None.

        Args:
            rows: The frame's rows. The row may move by under half a spacing between frames.
            initial_index: The row to follow if none is followed yet, or if the followed row has left the view.
        """
        if rows is None:
            self._missed_frame_count += 1
            if self._missed_frame_count >= self._max_missed_frames:
                self.reset()
            return None
        index = initial_index
        if self._point is not None:
            x, y = self._point
            distances = np.abs([np.interp(y, line[::-1, 1], line[::-1, 0]) - x for line in rows.lines])
            if distances.min() < abs(rows.lines[1, 0, 0] - rows.lines[0, 0, 0]):
                index = int(distances.argmin())
        x, y = rows.lines[index, _POINT_COUNT // 8]
        self._point, self._missed_frame_count = (float(x), float(y)), 0
        return index
