"""The ROS message types that carry images, and their deserialization."""

from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from rosbags.serde import SerdeError
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from agriseg_tf.media.frame_source import FrameStamp

IMAGE_TYPE = "sensor_msgs/msg/Image"
COMPRESSED_IMAGE_TYPE = "sensor_msgs/msg/CompressedImage"
FFMPEG_PACKET_TYPE = "ffmpeg_image_transport_msgs/msg/FFMPEGPacket"
COMPRESSED_VIDEO_TYPE = "foxglove_msgs/msg/CompressedVideo"
CAMERA_MESSAGE_TYPES = IMAGE_TYPE, COMPRESSED_IMAGE_TYPE, FFMPEG_PACKET_TYPE, COMPRESSED_VIDEO_TYPE
CAMERA_INFO_TYPE = "sensor_msgs/msg/CameraInfo"

NANOSECONDS_PER_SECOND = 10**9

_THIRD_PARTY_DEFINITIONS = {
    FFMPEG_PACKET_TYPE: (
        "std_msgs/Header header\nint32 width\nint32 height\nstring encoding\nuint64 pts\nuint8 flags\n"
        "bool is_bigendian\nuint8[] data"
    ),
    COMPRESSED_VIDEO_TYPE: "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format",
}
# librealsense appends the depth scale to every Image as a float32, but declares the standard type.
_REALSENSE_TRAILER_BYTES = 4


class SerializedMessage(NamedTuple):
    """A message as a bag stores it. `receive_time_ns` is in nanoseconds since the Unix epoch."""

    topic: str
    type_name: str
    is_ros1: bool
    receive_time_ns: int
    data: bytes

    @property
    def is_valid(self) -> bool:
        """Whether the fields have their declared types. A corrupt SQLite row may contain any type."""
        return isinstance(self.receive_time_ns, int) and isinstance(self.data, bytes | memoryview)


class CameraMessage(NamedTuple):
    """A deserialized message.

    Attributes:
        encoding: The `encoding` or `format` field.
        fields: The `rosbags` message object.
    """

    type_name: str
    encoding: str
    stamp: FrameStamp
    fields: Any


def deserialize_message(message: SerializedMessage) -> CameraMessage | None:
    """Deserialize a message of one of `CAMERA_MESSAGE_TYPES`, or return None if it is corrupt."""
    if (fields := deserialize_fields(message)) is None:
        return None
    if message.type_name == COMPRESSED_VIDEO_TYPE:
        time, frame_id = fields.timestamp, fields.frame_id
    else:
        time, frame_id = fields.header.stamp, fields.header.frame_id
    stamp = FrameStamp(time.sec * NANOSECONDS_PER_SECOND + time.nanosec, message.receive_time_ns, frame_id)
    encoding = fields.encoding if message.type_name in (IMAGE_TYPE, FFMPEG_PACKET_TYPE) else fields.format
    return CameraMessage(message.type_name, encoding, stamp, fields)


def deserialize_fields(message: SerializedMessage) -> Any:
    """Return the `rosbags` object of a message, or None if it is corrupt."""
    store = _get_typestore(message.is_ros1)
    deserialize = store.deserialize_ros1 if message.is_ros1 else store.deserialize_cdr
    with suppress(SerdeError, AssertionError):
        return deserialize(message.data, message.type_name)
    if message.type_name == IMAGE_TYPE:
        with suppress(SerdeError, AssertionError):
            return deserialize(message.data[:-_REALSENSE_TRAILER_BYTES], IMAGE_TYPE)
    return None


@cache
def _get_typestore(is_ros1: bool) -> Typestore:
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    for type_name, definition in _THIRD_PARTY_DEFINITIONS.items():
        store.register(get_types_from_msg(definition, type_name))
    return store
