"""The steps from a camera frame to labels that do not depend on the inference engine."""

from __future__ import annotations

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from .bands import BandSet
from .freeze_detection import FreezeDetector
from .measurement import FrameMeasurer
from .occupancy_grid import MAX_RANGE, MIN_CONFIDENCE, RESOLUTION
from .temporal_filter import TemporalFilter


class SegmentationResult(NamedTuple):
    """The labels of one frame, at the frame's size.

    Attributes:
        labels: uint8 class indices (H, W).
        confidence: float32 (H, W), the probability that each label is correct. It is 0 everywhere if the camera is
            covered, black, overexposed or frozen.
    """

    labels: np.ndarray
    confidence: np.ndarray


class BaseSegmenter(ABC):
    """Labels one camera's frames in order. `Segmenter` completes it with ONNX Runtime, and `Stream` with TensorFlow.

    Args:
        roles: The role of each class, or None where it has none.
        frame_by_frame: Disables temporal smoothing.
        channel_order: "rgb", or "bgr" for frames from OpenCV.
        measurer: Has the class names, and any camera and mount. By default the classes are named by their indices.
        bands: The bands of a frame, or None for 8-bit RGB.
    """

    #: The exception for an invalid argument.
    _error_type: type[ValueError] = ValueError

    def __init__(
        self,
        roles: Sequence[str | None],
        frame_by_frame: bool,
        channel_order: str,
        measurer: FrameMeasurer | None = None,
        bands: BandSet | None = None,
    ) -> None:
        if channel_order not in ("rgb", "bgr"):
            raise self._error_type(f"`channel_order` is {channel_order!r}, but must be 'rgb' or 'bgr'.")
        if bands and channel_order != "rgb":
            raise self._error_type(
                f"Frames must have the model's bands in their order ({bands}). Omit `channel_order`."
            )
        self._channel_order, self.bands = channel_order, bands
        self._temporal_filter = None if frame_by_frame else TemporalFilter(roles)
        self._freeze_detector = FreezeDetector()
        self.measurer = measurer or FrameMeasurer([str(index) for index in range(len(roles))], roles)

    def measure(self, result: Any, names: str | Sequence[str]) -> dict[str, Any]:
        """Measure a frame. Call it for the frames in order, so that the followed crop row stays the same.

        Args:
            result: The frame's labels and confidence.
            names: Any of "cover", "obstacles", "rows" and "edge".

        Returns:
            The fields of a line of `measurements.jsonl`. Those in metres or degrees are None without a mount.

        Raises:
            ValueError: If a name is unknown or needs a role that no class has, or the frame does not fit the camera.
        """
        return self.measurer.measure(result, names)

    def compute_occupancy_grid(
        self,
        result: Any,
        *,
        resolution: float = RESOLUTION,
        max_range: float = MAX_RANGE,
        min_confidence: float = MIN_CONFIDENCE,
    ) -> np.ndarray:
        """Map a frame to a square grid that is centered on the vehicle's origin.

        Args:
            result: The frame's labels and confidence.
            resolution: The side of a cell in metres.
            max_range: The distance in metres from the origin to each side of the grid.
            min_confidence: Drivable ground with a lower confidence is unknown.

        Returns:
            int8 values as in `nav_msgs/OccupancyGrid`: -1 unknown, 0 free, 100 occupied. The point (x, y) is in row
            `(y + max_range) // resolution` and column `(x + max_range) // resolution`.

        Raises:
            ValueError: If there is no mount or no drivable class, or the grid's size is invalid.
        """
        return self.measurer.compute_occupancy_grid(result, resolution, max_range, min_confidence)

    def reset(self) -> None:
        """Discard the history of earlier frames, as a scene cut, a time gap or a change of size does."""
        self._freeze_detector.reset()
        self.measurer.reset()
        if self._temporal_filter:
            self._temporal_filter.reset()

    def _segment_frame(self, frame: Any, time: Any) -> SegmentationResult:
        frame, time = self._validate_frame(frame), self._validate_time(time)
        if self._channel_order == "bgr":
            frame = cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
        image = self._undistort_frame(frame)
        outputs = self._run_network(image)
        unary = outputs["unary"]
        if self._temporal_filter:
            view = self.bands.render_view(image) if self.bands else image
            unary = self._temporal_filter.blend_unary(view, unary[0], time)[None]
        labels, confidence = self._decode_outputs(outputs, unary, (image.shape[0], image.shape[1]))
        if self._freeze_detector.record_frame(np.nan_to_num(frame) if self.bands else frame, time):
            confidence = np.zeros_like(confidence)
        return SegmentationResult(labels, confidence)

    @abstractmethod
    def _undistort_frame(self, frame: np.ndarray) -> np.ndarray:
        """Return the frame with the model's lens correction, if it needs one."""

    @abstractmethod
    def _run_network(self, image: np.ndarray) -> dict[str, np.ndarray]:
        """Return the network's outputs for a batch of one image. They include "unary"."""

    @abstractmethod
    def _decode_outputs(
        self, outputs: dict[str, np.ndarray], smoothed_unary: np.ndarray, size: tuple[int, int]
    ) -> SegmentationResult:
        """Run the solver on `smoothed_unary`, and return labels and confidence of `size`."""

    def _validate_frame(self, frame: Any) -> np.ndarray:
        frame = np.asarray(frame)
        if self.bands:
            channel_count = frame.shape[2] if frame.ndim == 3 and frame.size else None
            if mismatch := self.bands.describe_mismatch(channel_count, frame.dtype):
                raise self._error_type(f"`frame` is {frame.dtype} of shape {frame.shape}, but {mismatch}")
            return np.ascontiguousarray(frame, np.float32)
        if frame.dtype != np.uint8 or frame.shape[2:] != (3,) or not frame.size:
            raise self._error_type(
                f"`frame` is {frame.dtype} of shape {frame.shape}, but must be uint8 "
                f"{self._channel_order.upper()} of shape (H, W, 3)."
            )
        return np.ascontiguousarray(frame)

    def _validate_time(self, time: Any) -> float | None:
        if time is None:
            return None
        # `float` accepts these types too, but their unit is not seconds.
        if not isinstance(time, (str, bytes, np.datetime64, np.timedelta64)):
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                if math.isfinite(float(time)):
                    return float(time)
        raise self._error_type(
            f"`time` is {time!r:.100}, but must be a finite number of seconds or None. For a datetime pass "
            "`time.timestamp()`, and for a timedelta `time.total_seconds()`."
        )
