"""The interface of video files, bags and live sources: timestamped frames in order."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from agriseg_tf.camera import Camera
from agriseg_tf.errors import UsageError

# A forward timestamp step that exceeds both limits is a clock jump. A shorter one is a pause in the recording.
_MAX_PAUSE_SECONDS = Fraction(60)
_MAX_PAUSE_PERIODS = 10


class FrameStamp(NamedTuple):
    """A frame's capture and receive times in nanoseconds since the Unix epoch, and its ROS `frame_id`."""

    capture_time_ns: int
    receive_time_ns: int
    frame_id: str = ""


@dataclass(frozen=True, eq=False)
class VideoFrame:
    """A decoded frame, which unpacks as `time, image`.

    Attributes:
        time: Seconds since the start of the source. A clock jump counts as one frame period.
        image: RGB in display orientation, uint8 of shape (H, W, 3).
        stamp: The absolute timestamps, for a bag or a live source.
    """

    time: float
    image: np.ndarray
    stamp: FrameStamp | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.time, self.image))


class FrameSource(ABC):
    """A stream of frames, decoded in constant memory. The constructor reads only metadata.

    Attributes:
        name: Identifies the source in messages. It never contains credentials.
        stem: The base name of files derived from the source.
        fps: The average frame rate.
        duration: The declared or estimated length in seconds, or None if unknown.
        clock_range: The first and last timestamps in seconds, if the clock continues into the recording's next file.
        unused_streams: Descriptions of the video tracks, image topics and messages that are not read.
        corruption_warning: Describes any truncation or corruption, once `read_frames` is exhausted.
        has_clock_jump: Whether the current call of `read_frames` has passed a clock jump in a video file or bag.
    """

    name: str
    stem: str
    fps = Fraction(25)
    duration: float | None = None
    clock_range: tuple[float, float] | None = None
    unused_streams: tuple[str, ...] = ()
    corruption_warning: str | None = None
    has_clock_jump = False

    @abstractmethod
    def read_frames(self, rate: float | None = None) -> Generator[VideoFrame]:
        """Decode the frames in order.

        Args:
            rate: If given, yield only the first frame of each interval of 1 / `rate` seconds.

        Raises:
            DataError: If no frame can be decoded.
        """

    def read_camera(self, is_rectified: bool) -> Camera | None:
        """Return the intrinsics that the source records, or None. Only bags record any."""
        return None

    def measure_duration(self) -> float | None:
        """Return `duration` without any clock jumps that it includes. This may read the entire source."""
        return self.duration


class RateSampler:
    """Selects the first timestamp in each interval of 1 / `rate` seconds, or all if `rate` is None."""

    def __init__(self, rate: float | None) -> None:
        if rate is not None and not 0 < rate < math.inf:
            raise UsageError(f"`rate` must be a finite number of frames per second above 0, not {rate}.")
        self._rate = None if rate is None else Fraction(rate).limit_denominator(10**9)
        self._last_interval_index: int | None = None

    def get_interval_index(self, seconds: Fraction) -> int:
        return math.floor(seconds * (self._rate or 1))

    def should_sample(self, seconds: Fraction) -> bool:
        return self._rate is None or self.get_interval_index(seconds) != self._last_interval_index

    def mark_sampled(self, seconds: Fraction) -> None:
        self._last_interval_index = self.get_interval_index(seconds)


def get_max_pause(frame_period: Fraction) -> Fraction:
    """Return the longest step between frames, in seconds, that is elapsed time rather than a clock jump."""
    return max(_MAX_PAUSE_SECONDS, _MAX_PAUSE_PERIODS * frame_period)
