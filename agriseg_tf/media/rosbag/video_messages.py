"""Decoding a topic whose messages are the packets of a video stream."""

import re
from collections.abc import Iterable, Iterator

import av

from agriseg_tf.media.frame_source import FrameStamp
from agriseg_tf.media.images import MAX_PIXELS
from agriseg_tf.media.rosbag.messages import IMAGE_TYPE, CameraMessage

# A message names its codec, as in "h264" or "hevc;nv12;bgr8", or its encoder, as in "libx264" or "h264_nvenc".
_DECODER_PATTERNS = {"h264": r"[hx]\.?264|\bavc", "hevc": r"[hx]\.?265|hevc", "libdav1d": "av1", "vp9": "vp9"}
# An Annex B start code, followed by the header of a slice or an IDR slice.
_H264_SLICE_PATTERN = re.compile(rb"\0\0\x01[\x01\x21\x41\x61\x25\x45\x65]")


def get_decoder_name(message: CameraMessage) -> str | None:
    """Return the FFmpeg decoder for a video packet, or None if `message` is a still image."""
    if message.type_name == IMAGE_TYPE:
        return None
    encoding = message.encoding.lower()
    return next((name for name, pattern in _DECODER_PATTERNS.items() if re.search(pattern, encoding)), None)


def _is_h264_header_only(data: bytes) -> bool:
    return data.startswith((b"\0\0\1", b"\0\0\0\1")) and not _H264_SLICE_PATTERN.search(data)


class VideoMessageDecoder:
    """Decodes one topic's packets. The attributes describe what has been decoded so far.

    Args:
        decoder_name: The result of `get_decoder_name`.

    Attributes:
        leading_message_count: The messages before the first key frame. A recording usually starts with some.
        is_corrupt: Whether a later frame was lost.
    """

    def __init__(self, decoder_name: str) -> None:
        codec = av.CodecContext.create(decoder_name, "r")
        assert isinstance(codec, av.VideoCodecContext)
        self._codec = codec
        self._codec.options = {"max_pixels": str(MAX_PIXELS)}
        self._pending_stamps: dict[int, FrameStamp] = {}
        self.leading_message_count, self.is_corrupt = 0, False

    def decode_messages(
        self, messages: Iterable[CameraMessage | None]
    ) -> Iterator[tuple[FrameStamp, av.VideoFrame]]:
        """Yield the intact frames in presentation order. A None in `messages` is a corrupt message."""
        is_intact = has_started = False
        for frame in self._decode_packets(messages):
            # Frames between an error and the next key frame are predicted from corrupt references.
            is_intact = frame is not None and (is_intact or frame.key_frame) and not frame.is_corrupt
            if frame is None or not is_intact or frame.pts not in self._pending_stamps:
                self.is_corrupt |= has_started
                continue
            assert frame.pts is not None
            if not has_started:
                has_started, self.leading_message_count = True, frame.pts
            yield self._pop_stamp(frame.pts, frame.key_frame), frame

    def _decode_packets(self, messages: Iterable[CameraMessage | None]) -> Iterator[av.VideoFrame | None]:
        """Yield each frame with its packet's index as `pts`, and None for each packet that fails to decode."""
        parameter_sets, packet_index = b"", 0
        for message in messages:
            data = message.fields.data.tobytes() if message else b""
            if not message or not data:
                yield None
            elif self._codec.name == "h264" and _is_h264_header_only(data):
                # Some encoders publish SPS and PPS in messages of their own, which FFmpeg rejects alone.
                parameter_sets += data
                continue
            else:
                packet, parameter_sets = av.Packet(parameter_sets + data), b""
                packet.pts, self._pending_stamps[packet_index] = packet_index, message.stamp
                yield from self._decode_packet(packet)
            packet_index += 1
        yield from self._decode_packet(None)

    def _decode_packet(self, packet: av.Packet | None) -> Iterable[av.VideoFrame | None]:
        try:
            return self._codec.decode(packet)
        except av.FFmpegError:
            return [None]

    def _pop_stamp(self, packet_index: int, is_keyframe: bool) -> FrameStamp:
        if is_keyframe:
            # Earlier packets that have produced no frame by now never will.
            self._pending_stamps = {
                index: stamp for index, stamp in self._pending_stamps.items() if index >= packet_index
            }
        stamps = self._pending_stamps
        if self._codec.has_b_frames:
            # Publishers stamp packets in decoding or in presentation order. The earliest stamp is right for both.
            earliest_index = min(stamps, key=stamps.__getitem__)
            stamps[earliest_index], stamps[packet_index] = stamps[packet_index], stamps[earliest_index]
        return stamps.pop(packet_index)
