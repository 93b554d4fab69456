"""Detecting a camera that repeats one frame."""

from __future__ import annotations

import cv2
import numpy as np

#: A camera counts as frozen once its frames have been byte-identical for this many seconds.
FREEZE_TIMEOUT = 1.0


class FreezeDetector:
    """Tracks how long a camera's frames have been byte-identical. Sensor noise rules that out in a working camera."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Discard the stored frame."""
        self._frame: np.ndarray | None = None
        self._first_time = 0.0

    def record_frame(self, frame: np.ndarray, time: float | None) -> bool:
        """Record the next frame and return whether the camera is frozen. Frames with no `time` never are."""
        if time is None:
            self.reset()
            return False
        if (
            self._frame is None
            or self._frame.shape != frame.shape
            or time < self._first_time
            or cv2.norm(self._frame, frame, cv2.NORM_INF) > 0
        ):
            # A copy, since capture APIs reuse their buffer.
            self._frame, self._first_time = frame.copy(), time
        return time - self._first_time >= FREEZE_TIMEOUT
