"""Temporal smoothing: the costs of earlier frames, warped along the optical flow into the next frame's unaries."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

# Optical flow is computed on thumbnails of this (width, height), whatever the frame size.
_THUMBNAIL_SIZE = 192, 128
# The weight of the history where the image is unchanged. It decays with the intensity difference, on this scale.
_HISTORY_WEIGHT, _INTENSITY_SCALE = 0.75, 27.0
# Stored cost margins are clipped to `_MAX_MARGIN` logits and then amplified. A label therefore persists through
# small fluctuations of the network's output, and yields to a confident change.
_HISTORY_GAIN, _MAX_MARGIN = 2.0, 2.1
# The flow is too coarse to locate boundaries and thin objects, so detail finer than `_DETAIL_SIGMA` nodes is
# attenuated to `_DETAIL_WEIGHT`.
_DETAIL_SIGMA, _DETAIL_WEIGHT = 1.5, 0.42
# The history is dropped after a longer gap in seconds, or if the aligned thumbnails correlate less.
_MAX_TIME_GAP, _MIN_CORRELATION = 0.5, 0.45
# A living class keeps its margin over the other classes if its margins in two consecutive frames sum to more.
_MIN_LIVING_MARGIN_SUM = -0.3
_LARGE_COST = 1e6


class _FrameState(NamedTuple):
    shape: tuple[int, ...]
    time: float | None
    thumbnail: np.ndarray
    gray: np.ndarray
    living_margin: np.ndarray
    costs: np.ndarray


class TemporalFilter:
    """Blends each frame's unaries with those of earlier frames, where they show the same surface.

    It never suppresses a living class that the network predicts in two consecutive frames.

    Args:
        roles: The role of each class, or None where it has none.
    """

    def __init__(self, roles: Sequence[str | None]) -> None:
        self._living_classes = [index for index, role in enumerate(roles) if role == "living"]
        self._other_classes = [index for index, role in enumerate(roles) if role != "living"]
        self._flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._flow.setFinestScale(1)
        self._flow.setGradientDescentIterations(8)
        self.reset()

    def reset(self) -> None:
        """Discard the history."""
        self._previous: _FrameState | None = None

    def blend_unary(self, frame: np.ndarray, unary: np.ndarray, time: float | None = None) -> np.ndarray:
        """Add a frame to the history and return its smoothed costs.

        Args:
            frame: uint8 RGB (H, W, 3).
            unary: The network's costs (h, w, L). They are not modified.
            time: In seconds, if known.

        Returns:
            Costs (h, w, L). After a scene cut, a time gap or a change of size they are `unary` itself.
        """
        oversampled = cv2.resize(frame, (2 * _THUMBNAIL_SIZE[0], 2 * _THUMBNAIL_SIZE[1]))
        thumbnail = cv2.resize(oversampled, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
        rows, columns, class_count = unary.shape
        costs: np.ndarray = cv2.transpose(unary.reshape(-1, class_count)).reshape(class_count, rows, columns)
        previous, margin = self._previous, self._compute_living_margin(costs)
        current = _FrameState(frame.shape, time, thumbnail, _to_gray(thumbnail), margin, costs)
        if previous and (motion := self._estimate_motion(previous, current)):
            sources, weights = motion
            corrections = np.empty_like(costs)
            for plane, correction in zip(previous.costs, corrections):
                _warp_image(plane, sources, correction)
            corrections -= corrections.min(0)
            corrections -= costs
            corrections *= weights
            for plane, correction in zip(costs, corrections):
                blurred = cv2.GaussianBlur(correction, (7, 7), _DETAIL_SIGMA)
                plane += cv2.addWeighted(correction, _DETAIL_WEIGHT, blurred, 1 - _DETAIL_WEIGHT, 0)
            margin_sum = margin + _warp_image(previous.living_margin, sources)
            is_protected = (margin > 0) & (margin_sum > _MIN_LIVING_MARGIN_SUM)
            costs[self._living_classes] -= is_protected * np.maximum(
                margin - self._compute_living_margin(costs), 0
            )
            unary = cv2.transpose(costs.reshape(class_count, -1)).reshape(unary.shape)
        costs -= costs.min(0)
        np.minimum(costs, _MAX_MARGIN, out=costs)
        costs *= _HISTORY_GAIN
        self._previous = current
        return unary

    def _compute_living_margin(self, costs: np.ndarray) -> np.ndarray:
        """Return each node's lowest cost among the other classes minus its lowest among the living classes."""
        # Plane by plane, since indexing with a list would copy nearly all costs.
        minima = np.full((2, *costs.shape[1:]), _LARGE_COST, costs.dtype)
        for minimum, classes in zip(minima, (self._other_classes, self._living_classes)):
            for index in classes:
                np.minimum(minimum, costs[index], out=minimum)
        return minima[0] - minima[1]

    def _estimate_motion(
        self, previous: _FrameState, current: _FrameState
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return each node's (x, y) on the previous grid and its history weight, or None at a discontinuity."""
        gap = 0 if current.time is None or previous.time is None else current.time - previous.time
        if current.shape != previous.shape or not 0 <= gap <= _MAX_TIME_GAP:
            return None
        flow = self._flow.calc(current.gray, previous.gray, None)  # type: ignore[call-overload]
        aligned = _warp_image(previous.thumbnail, _get_coordinate_grid(*current.gray.shape) + flow)
        if _correlate_detail(_to_gray(aligned), current.gray) < _MIN_CORRELATION:
            return None
        rows, columns = current.costs.shape[1:]
        scale = np.diag(np.divide((columns, rows), _THUMBNAIL_SIZE))
        sources = _get_coordinate_grid(rows, columns) + cv2.transform(
            cv2.resize(flow, (columns, rows)), scale
        )
        difference = _to_gray(cv2.absdiff(aligned, current.thumbnail))
        difference = cv2.resize(difference.astype(np.float32), (columns, rows))
        was_in_view = cv2.inRange(sources, (-0.5, -0.5), (columns - 0.5, rows - 0.5)) > 0
        return sources, _HISTORY_WEIGHT * np.exp(-np.square(difference / _INTENSITY_SCALE)) * was_in_view


@functools.lru_cache(maxsize=4)
def _get_coordinate_grid(rows: int, columns: int) -> np.ndarray:
    return cv2.merge(np.meshgrid(np.arange(columns, dtype=np.float32), np.arange(rows, dtype=np.float32)))


def _warp_image(image: np.ndarray, sources: np.ndarray, output: np.ndarray | None = None) -> np.ndarray:
    return cv2.remap(image, sources, None, cv2.INTER_LINEAR, output, borderMode=cv2.BORDER_REPLICATE)


def _to_gray(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def _correlate_detail(first: np.ndarray, second: np.ndarray) -> float:
    """Return the correlation of two high-pass filtered images. Unfiltered, any two with a bright sky correlate."""
    details = [cv2.subtract(image, cv2.blur(image, (5, 5)), dtype=cv2.CV_32F) for image in (first, second)]
    squared_norms = [cv2.norm(detail, cv2.NORM_L2SQR) for detail in details]
    dot_product = (sum(squared_norms) - cv2.norm(details[0], details[1], cv2.NORM_L2SQR)) / 2
    return dot_product / max(math.sqrt(squared_norms[0] * squared_norms[1]), 1)
