"""Dropping the packets that the sampled frames of a video do not depend on.

In H.264 and HEVC, no frame after an IDR frame references one before it. The packets between a sampled frame and the
next IDR frame can therefore be dropped, as can non-reference H.264 frames, and the sampled frames stay bit-identical.
Streams of other codecs are not filtered.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import av

# The offset of lengthSizeMinusOne in each codec's decoder configuration record (avcC and hvcC).
_LENGTH_SIZE_OFFSETS = {"h264": 4, "hevc": 21}
_MAX_PENDING_BYTES = 64 << 20
_PROGRESSIVE_OR_UNKNOWN = (0, 1)


class _PacketInfo(NamedTuple):
    is_idr: bool
    is_non_reference: bool
    has_parameter_sets: bool


def filter_packets(
    packets: Iterable[av.Packet], stream: av.VideoStream, get_interval_index: Callable[[int], int]
) -> Iterator[av.Packet]:
    """Yield the packets that are needed to decode the earliest frame of each sampling interval.

    Args:
        packets: The stream's packets, in decoding order.
        stream: Supplies the codec parameters.
        get_interval_index: Maps a presentation timestamp to its sampling interval.
    """
    codec_name, extradata = stream.codec_context.name, stream.codec_context.extradata or b""
    offset = _LENGTH_SIZE_OFFSETS.get(codec_name, len(extradata))
    is_length_prefixed = offset < len(extradata) and extradata[0] == 1
    # The two fields of an interlaced frame can be in separate packets.
    if not is_length_prefixed or stream.codec_context.field_order not in _PROGRESSIVE_OR_UNKNOWN:
        yield from packets
        return

    length_size = (extradata[offset] & 3) + 1
    earliest_pts: dict[int, int] = {}
    pending_packets: list[av.Packet] = []
    pending_bytes = 0
    for packet in packets:
        is_required = packet.pts is None or packet.is_discard
        if packet.pts is not None:
            interval_index = get_interval_index(packet.pts)
            if packet.pts < earliest_pts.get(interval_index, packet.pts + 1):
                earliest_pts[interval_index], is_required = packet.pts, True
        info = _parse_nal_headers(packet, codec_name, length_size)
        if info.is_idr:
            pending_packets, pending_bytes = [], 0
        if is_required or info.has_parameter_sets or pending_bytes > _MAX_PENDING_BYTES:
            yield from pending_packets
            yield packet
            pending_packets, pending_bytes = [], 0
        elif not info.is_non_reference:
            pending_packets.append(packet)
            pending_bytes += packet.size


def _parse_nal_headers(packet: av.Packet, codec_name: str, length_size: int) -> _PacketInfo:
    """Read the NAL unit headers up to the first slice."""
    data, position, has_parameter_sets = memoryview(packet), 0, False
    while position + length_size < len(data):
        header = data[position + length_size]
        if codec_name == "h264":
            nal_type = header & 31
            if 1 <= nal_type <= 5:
                return _PacketInfo(nal_type == 5, not header >> 5, has_parameter_sets)
            has_parameter_sets |= nal_type in (7, 8)
        else:
            nal_type = header >> 1 & 63
            if nal_type < 32:
                return _PacketInfo(nal_type in (19, 20), False, has_parameter_sets)
            has_parameter_sets |= nal_type in (32, 33, 34)
        position += length_size + int.from_bytes(data[position : position + length_size])
    return _PacketInfo(False, False, has_parameter_sets)
