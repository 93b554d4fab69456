"""Detecting near-duplicate frames, such as those of a stationary vehicle."""

import cv2
import numpy as np

# (height, width). Sensor noise averages out at this size.
_THUMBNAIL_SIZE = 36, 64
# A pixel has changed if it differs by this fraction of the thumbnail's contrast, clipped to these gray levels.
_CONTRAST_FRACTION, _MIN_THRESHOLD, _MAX_THRESHOLD = 0.25, 3, 12
# Engine vibration may shift an edge by up to a quarter of a thumbnail pixel.
_GRADIENT_DIVISOR = 4
# A distant person covers about this fraction of the frame.
_MIN_CHANGED_FRACTION = 0.02
_HISTORY_LENGTH = 64


def create_thumbnail(image: np.ndarray) -> np.ndarray:
    """Return the small RGB image that `DuplicateFilter` compares."""
    height, width = _THUMBNAIL_SIZE
    return cv2.resize(downscale_by_halving(image, 4 * width), (width, height), interpolation=cv2.INTER_AREA)


def downscale_by_halving(image: np.ndarray, min_length: int) -> np.ndarray:
    """Halve `image` while its longer edge stays at least `min_length`. This is OpenCV's fastest area resize."""
    while max(image.shape[:2]) >= 2 * min_length and min(image.shape[:2]) > 1:
        image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return image


class DuplicateFilter:
    """Compares each thumbnail with a ring buffer of the latest distinct ones."""

    def __init__(self) -> None:
        self._history = np.zeros((_HISTORY_LENGTH, 3, _THUMBNAIL_SIZE[0] * _THUMBNAIL_SIZE[1]), np.int16)
        self._added_count = 0

    def add_if_new(self, thumbnail: np.ndarray) -> bool:
        """Add `thumbnail` to the history and return True, unless it is a near duplicate of one there."""
        pixels = np.ascontiguousarray(thumbnail.reshape(-1, 3).T, np.int16)
        threshold = int(
            np.clip(_CONTRAST_FRACTION * pixels.std(axis=1).mean(), _MIN_THRESHOLD, _MAX_THRESHOLD)
        )
        gradients = (
            cv2.morphologyEx(thumbnail, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)).reshape(-1, 3).T
        )
        differences = np.abs(self._history[: self._added_count] - pixels)
        is_changed = (differences > threshold + gradients // _GRADIENT_DIVISOR).any(axis=1)
        if (np.count_nonzero(is_changed, axis=1) < _MIN_CHANGED_FRACTION * pixels.shape[1]).any():
            return False
        self._history[self._added_count % _HISTORY_LENGTH] = pixels
        self._added_count += 1
        return True
