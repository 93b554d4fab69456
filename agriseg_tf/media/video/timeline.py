"""Mapping a video track's packet timestamps to a continuous timeline."""

from collections import Counter
from fractions import Fraction

import av

from agriseg_tf.media.frame_source import get_max_pause

# FFmpeg's AVFMT_TS_DISCONT: the format allows timestamp discontinuities, as MPEG-TS does.
_ALLOWS_DISCONTINUITIES = 0x200
# In such a format, a longer gap before a key frame is a discontinuity. FFmpeg's dts_delta_threshold is the same.
_MAX_GAP_SECONDS = 10
# H.264 and HEVC reorder at most 16 frames, so a longer backward step is a clock jump.
_MAX_REORDER_PERIODS = 17
_MIN_BACKWARD_JUMP_SECONDS = 2


class PacketTimeline:
    """Rewrites presentation timestamps so that a clock jump or a concatenation lasts one frame period.

    Attributes:
        end_time: The end of the latest frame so far, in seconds since the start of the track.
        has_discontinuity: Whether any timestamp has been rewritten.
    """

    def __init__(self, stream: av.VideoStream, fps: Fraction) -> None:
        container_format = stream.container.format
        self.end_time, self.has_discontinuity = Fraction(0), False
        self._allows_discontinuities = bool(container_format.flags & _ALLOWS_DISCONTINUITIES)
        self._has_edit_lists = container_format.name.startswith("mov")
        time_base = stream.time_base or Fraction(1, 90_000)
        self._time_base = Fraction(time_base.numerator, time_base.denominator)
        self._start_pts, self._frame_period = stream.start_time or 0, 1 / fps
        self._offset = self._previous_offset = 0
        self._latest_pts: int | None = None
        self._last_dts: int | None = None
        self._step_ms_counts = Counter[int]()

    def convert_to_seconds(self, pts: int) -> Fraction:
        return (pts - self._start_pts) * self._time_base

    def rewrite_pts(self, packet: av.Packet) -> bool:
        """Shift `packet.pts` onto the timeline, and return whether the packet follows a discontinuity."""
        if packet.pts is None:
            return False
        offset, is_discontinuity = self._offset, False
        if self._latest_pts is None:
            self._frame_period = (packet.duration or 0) * self._time_base or self._frame_period
        elif self._is_jump(packet.pts + offset - self._latest_pts, packet.is_keyframe):
            previous_step = packet.pts + self._previous_offset - self._latest_pts
            if not packet.is_keyframe and not self._is_jump(previous_step, is_keyframe=False):
                # A B-frame that is displayed before the jump, but stored after it.
                offset = self._previous_offset
            else:
                offset = self._start_pts + round(self.end_time / self._time_base) - packet.pts
                self._previous_offset, self._offset = self._offset, offset
                self.has_discontinuity = is_discontinuity = True
                self._last_dts = None
        packet.pts += offset
        self._latest_pts = packet.pts if self._latest_pts is None else max(self._latest_pts, packet.pts)
        self._record_dts(packet.dts)
        return is_discontinuity

    def extend_end_time(self, packet: av.Packet) -> None:
        """Advance `end_time` to the end of `packet`."""
        duration = (packet.duration or 0) * self._time_base
        # MP4 stores a clock jump as the duration of the preceding packet.
        if not duration or duration > get_max_pause(self._frame_period):
            duration = self._frame_period
        timestamp = packet.dts if packet.pts is None else packet.pts
        self.end_time = max(self.end_time, self.convert_to_seconds(timestamp or 0) + duration)

    def count_missing_packets(self) -> int:
        """Return how many packets would fill the timestamp gaps, at the most common frame period."""
        if not self._step_ms_counts:
            return 0
        [(period, _)] = self._step_ms_counts.most_common(1)
        return sum(count * max(round(step / period) - 1, 0) for step, count in self._step_ms_counts.items())

    def _is_jump(self, step_ticks: int, is_keyframe: bool) -> bool:
        step = step_ticks * self._time_base
        if step >= 0:
            is_concatenation = (
                is_keyframe and self._allows_discontinuities and step > _MAX_GAP_SECONDS + self._frame_period
            )
            return is_concatenation or step > get_max_pause(self._frame_period)
        # A key frame is displayed after all earlier packets, unless an MP4 edit list repeats it.
        max_reordering = max(Fraction(_MIN_BACKWARD_JUMP_SECONDS), _MAX_REORDER_PERIODS * self._frame_period)
        return not self._has_edit_lists and (is_keyframe or -step > max_reordering)

    def _record_dts(self, dts: int | None) -> None:
        if dts is not None and self._last_dts is not None and (step_ticks := dts - self._last_dts) > 0:
            step = step_ticks * self._time_base
            if step <= get_max_pause(self._frame_period):
                self._frame_period = step
                self._step_ms_counts[max(round(1000 * step), 1)] += 1
        self._last_dts = dts
