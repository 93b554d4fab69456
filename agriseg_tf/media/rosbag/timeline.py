"""Mapping the timestamps of a bag's messages to a continuous timeline."""

import statistics
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise

from agriseg_tf.media.frame_source import FrameStamp, get_max_pause
from agriseg_tf.media.rosbag.messages import NANOSECONDS_PER_SECOND

_DEFAULT_FRAME_PERIOD_NS = NANOSECONDS_PER_SECOND // 25
_MAX_FRAME_PERIOD_NS = 3600 * NANOSECONDS_PER_SECOND


class MessageTimeline:
    """Accumulates elapsed time from the camera's clock, or from the recorder's where the camera's stalls or jumps.

    Where neither clock advances plausibly, one frame period elapses.

    Args:
        frame_period_ns: The typical time between frames.

    Attributes:
        is_discontinuity: Whether both clocks jumped just before the latest frame.
    """

    def __init__(self, frame_period_ns: int) -> None:
        self.is_discontinuity = False
        self._frame_period_ns, self._elapsed_ns = frame_period_ns, 0
        max_pause = get_max_pause(Fraction(frame_period_ns, NANOSECONDS_PER_SECOND))
        self._max_step_ns = int(max_pause * NANOSECONDS_PER_SECOND)
        self._previous_stamp: FrameStamp | None = None

    def advance_to(self, stamp: FrameStamp) -> Fraction:
        """Return the time of the next frame, in seconds since the first."""
        if self._previous_stamp:
            step_ns = _select_step(self._previous_stamp, stamp, self._max_step_ns)
            self._elapsed_ns += step_ns or self._frame_period_ns
            self.is_discontinuity = not step_ns and stamp != self._previous_stamp
        self._previous_stamp = stamp
        return Fraction(self._elapsed_ns, NANOSECONDS_PER_SECOND)


def estimate_frame_period_ns(stamps: Sequence[FrameStamp]) -> int:
    """Return the median time between consecutive `stamps`, preferring the camera's clock."""
    steps_ns = (_select_step(previous, stamp, _MAX_FRAME_PERIOD_NS) for previous, stamp in pairwise(stamps))
    return statistics.median_low(list(filter(None, steps_ns)) or [_DEFAULT_FRAME_PERIOD_NS])


def _select_step(previous: FrameStamp, stamp: FrameStamp, max_step_ns: int) -> int | None:
    """Return the step of the camera's clock, or else of the recorder's, if it is positive and within the limit."""
    for step_ns in (
        stamp.capture_time_ns - previous.capture_time_ns,
        stamp.receive_time_ns - previous.receive_time_ns,
    ):
        if 0 < step_ns <= max_step_ns:
            return step_ns
    return None
