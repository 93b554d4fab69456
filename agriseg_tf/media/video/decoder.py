"""Decoding a video track into intact frames with their presentation times."""

import heapq
from collections.abc import Iterator
from fractions import Fraction

import av

from agriseg_tf.errors import DataError
from agriseg_tf.media.frame_source import RateSampler
from agriseg_tf.media.images import MAX_PIXELS
from agriseg_tf.media.video.packet_filter import filter_packets
from agriseg_tf.media.video.timeline import PacketTimeline

# FFmpeg's AVFMT_NOTIMESTAMPS.
_NO_TIMESTAMPS = 0x80
# At a concatenation, the demuxer flags up to this many preceding packets as corrupt although they are intact.
_MAX_FALSELY_FLAGGED_PACKETS = 2
# Frame files are named by the millisecond, so reordered frames at a clock jump are kept this far apart.
_MIN_FRAME_STEP = Fraction(1, 1000)


class TrackDecoder:
    """Decodes the best video track of an open container. The attributes describe what has been read so far.

    Args:
        container: The open input.
        name: Identifies the input in error messages.

    Attributes:
        has_timestamps: False for an elementary H.264 or MJPEG stream, which has only a frame rate.
        is_corrupt: Whether a packet or frame was corrupt.
        has_read_error: Whether demuxing ended with an error.
        packet_count: The number of packets demuxed without error.
        timeline: The track's end time and discontinuities.

    Raises:
        DataError: If there is no decodable video track, or its frames exceed `MAX_PIXELS`.
    """

    def __init__(self, container: av.container.InputContainer, name: str) -> None:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise DataError(f"{name} has no video track that can be decoded. Convert it to H.264.")
        if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
            raise DataError(f"{name} exceeds the limit of {MAX_PIXELS // 10**6} megapixels per frame.")
        self.container, self.stream, self.format_name = container, stream, container.format.name
        self.has_timestamps = not container.format.flags & _NO_TIMESTAMPS and self.format_name != "jpeg_pipe"
        declared_rate = stream.average_rate if self.has_timestamps else stream.codec_context.framerate
        rate = declared_rate or stream.guessed_rate or 25
        self.fps = Fraction(rate.numerator, rate.denominator)
        self.timeline = PacketTimeline(stream, self.fps)
        self.is_corrupt = self.has_read_error = False
        self.packet_count = 0
        self._corrupt_packet_count = self._frame_count = 0
        self._is_flushed = False
        self._is_avi = self.format_name == "avi"
        self._pending_avi_timestamps: list[int] = []

    def decode_frames(self, rate: float | None = None) -> Iterator[tuple[Fraction, av.VideoFrame]]:
        """Yield `(seconds, frame)` for each intact frame, or for the first of each 1 / `rate` seconds."""
        sampler, packets, time = RateSampler(rate), self.read_packets(), -1 / self.fps
        if rate is not None and self.has_timestamps and not self._is_avi:
            packets = filter_packets(
                packets,
                self.stream,
                lambda pts: sampler.get_interval_index(self.timeline.convert_to_seconds(pts)),
            )
        is_intact = True
        for frame in self._decode_packets(packets):
            if frame is not None:
                time = self._get_frame_time(frame, time)
            # Frames between an error and the next key frame are predicted from corrupt references.
            is_intact = frame is not None and (is_intact or frame.key_frame) and not frame.is_corrupt
            if frame is None or not is_intact:
                self.is_corrupt = True
                continue
            self._frame_count += 1
            if sampler.should_sample(time):
                sampler.mark_sampled(time)
                yield time, frame
        self._is_flushed = True

    def count_lost_frames(self) -> int:
        """Return how many frames were corrupt, or are missing from the timestamps, in an unsampled decode."""
        buffered_count = 0 if self._is_flushed else self.stream.codec_context.reorder_depth
        undecoded_count = self.packet_count + self._corrupt_packet_count - self._frame_count - buffered_count
        return max(undecoded_count, 0) + self.timeline.count_missing_packets()

    def read_packets(self) -> Iterator[av.Packet]:
        """Yield the intact packets, with their timestamps rewritten onto `timeline`."""
        suspect_packets: list[av.Packet] = []
        try:
            for packet in self.container.demux(self.stream):
                if not packet.size:
                    continue
                is_discontinuity = (
                    self.has_timestamps and not self._is_avi and self.timeline.rewrite_pts(packet)
                )
                self.timeline.extend_end_time(packet)
                self.packet_count += not packet.is_corrupt
                self._corrupt_packet_count += packet.is_corrupt
                if is_discontinuity:
                    yield from (*suspect_packets, packet)
                    suspect_packets = []
                elif suspect_packets or packet.is_corrupt:
                    suspect_packets.append(packet)
                    if len(suspect_packets) > _MAX_FALSELY_FLAGGED_PACKETS:
                        yield from self._drop_corrupt_packets(suspect_packets)
                        suspect_packets = []
                else:
                    yield packet
        except av.FFmpegError:
            self.is_corrupt = self.has_read_error = True
        yield from self._drop_corrupt_packets(suspect_packets)

    def _drop_corrupt_packets(self, suspect_packets: list[av.Packet]) -> list[av.Packet]:
        self.is_corrupt |= bool(suspect_packets)
        return [packet for packet in suspect_packets if not packet.is_corrupt]

    def _decode_packets(self, packets: Iterator[av.Packet]) -> Iterator[av.VideoFrame | None]:
        """Yield the frames in presentation order, and None for each packet that fails to decode."""
        while True:
            packet = next(packets, None)
            if packet is not None and self._is_avi:
                packet.pts = packet.dts
            try:
                frames = self.stream.codec_context.decode(packet)
            except av.FFmpegError:
                yield None
            else:
                if packet is not None and self._is_avi and packet.dts is not None:
                    heapq.heappush(self._pending_avi_timestamps, packet.dts)
                yield from frames
            if packet is None:
                return

    def _get_frame_time(self, frame: av.VideoFrame, previous_time: Fraction) -> Fraction:
        pts = frame.pts if self.has_timestamps else None
        if self._pending_avi_timestamps:
            # AVI stores only packet indices, with gaps for dropped frames. Reordered frames take them in order.
            earliest_dts = heapq.heappop(self._pending_avi_timestamps)
            pts = earliest_dts if self.stream.codec_context.has_b_frames else pts
        if pts is None:
            return previous_time + 1 / self.fps
        time = self.timeline.convert_to_seconds(pts)
        return max(time, previous_time + _MIN_FRAME_STEP) if self.timeline.has_discontinuity else time
