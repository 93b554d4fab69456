"""Small ROS bags, written with `rosbags`. A message is a dict of its fields, without the header."""

from functools import cache

import av
import cv2
import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

START_TIME_NS = 1_700_000_000 * 10**9
BAG_FORMATS = (
    "ros1",
    "ros1 BZ2",
    "ros1 LZ4",
    "mcap",
    "mcap STORAGE",
    "sqlite",
    "sqlite MESSAGE",
    "sqlite FILE",
)

_FFMPEG_PACKET = "ffmpeg_image_transport_msgs/msg/FFMPEGPacket"
_COMPRESSED_VIDEO = "foxglove_msgs/msg/CompressedVideo"
_DEFINITIONS = {
    _FFMPEG_PACKET: "std_msgs/Header header;int32 width;int32 height;string encoding;uint64 pts;uint8 flags;"
    "bool is_bigendian;uint8[] data",
    _COMPRESSED_VIDEO: "builtin_interfaces/Time timestamp;string frame_id;uint8[] data;string format",
}


def create_image_message(pixels, encoding, padding=0):
    rows = np.pad(np.frombuffer(pixels.tobytes(), np.uint8).reshape(len(pixels), -1), ((0, 0), (0, padding)))
    fields = {"height": len(pixels), "width": pixels.shape[1], "encoding": encoding, "step": rows.shape[1]}
    return fields | {"is_bigendian": int(pixels.dtype.byteorder == ">"), "data": rows.ravel()}


def create_compressed_message(pixels, image_format):
    """Encode as compressed_image_transport does: OpenCV saves any array as if it were BGR."""
    suffix = next((f".{name}" for name in ("png", "tiff") if name in image_format), ".jpg")
    return {"format": image_format, "data": cv2.imencode(suffix, pixels)[1].ravel()}


def create_video_messages(images, publisher="isaac", encoder="libx264", b_frame_count=0):
    """Encode RGB images with a key frame every 5, in the message type of "isaac", "ffmpeg" or "foxglove"."""
    codec = av.CodecContext.create(encoder, "w")
    (codec.height, codec.width), codec.pix_fmt = images[0].shape[:2], "yuv420p"
    parameters = f"keyint=5:scenecut=0:bframes={b_frame_count}:b-adapt=0:qp=10"
    codec.options = {"preset": "ultrafast", "x264-params": parameters}
    if encoder == "libx265":
        codec.options = {"preset": "ultrafast", "x265-params": f"{parameters}:log-level=none"}
    packets = []
    for index, image in enumerate(images):
        frame = av.VideoFrame.from_ndarray(image).reformat(format="yuv420p")
        frame.pts = index
        packets += codec.encode(frame)
    messages = []
    for packet in packets + codec.encode(None):
        fields = {"format": encoder.replace("libx", "h")}
        if publisher == "ffmpeg":
            fields = {"width": codec.width, "height": codec.height, "encoding": encoder, "pts": packet.pts}
            fields |= {"flags": int(packet.is_keyframe), "is_bigendian": False}
        elif publisher == "foxglove":
            fields["frame_id"] = "optical"
        messages.append(fields | {"data": np.frombuffer(bytes(packet), np.uint8)})
    return messages


def write_bag(path, topics, bag_format="mcap", start=START_TIME_NS, *, seconds=None, trailer=b""):
    """Write the messages of each topic, which are received 30 ms after their stamps, and return the bag's path.

    Args:
        seconds: The stamps relative to `start`. By default they are 0.1 s apart.
        trailer: Bytes to append to each serialized message.
    """
    storage, _, compression = bag_format.partition(" ")
    is_ros1 = storage == "ros1"
    store = _get_typestore(is_ros1)
    serialize = store.serialize_ros1 if is_ros1 else store.serialize_cdr
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_ros1:
        writer = rosbag1.Writer(path := path.with_suffix(".bag"))
        if compression:
            writer.set_compression(writer.CompressionFormat[compression])
    else:
        plugin = rosbag2.StoragePlugin.MCAP if storage == "mcap" else rosbag2.StoragePlugin.SQLITE3
        writer = rosbag2.Writer(path, version=9, storage_plugin=plugin)
        writer.set_compression(rosbag2.CompressionMode[compression or "NONE"], rosbag2.CompressionFormat.ZSTD)
    with writer:
        for topic, messages in topics.items():
            type_name = _get_type_name(messages[0])
            connection = writer.add_connection(topic, type_name, typestore=store)
            for index, fields in enumerate(messages):
                time_ns = start + (index * 10**8 if seconds is None else round(1000 * seconds[index]) * 10**6)
                stamp = store.types["builtin_interfaces/msg/Time"](*divmod(time_ns, 10**9))
                header = store.types["std_msgs/msg/Header"](*[index] * is_ros1, stamp, "optical")
                message = store.types[type_name](
                    stamp if type_name == _COMPRESSED_VIDEO else header, **fields
                )
                writer.write(connection, time_ns + 3 * 10**7, bytes(serialize(message, type_name)) + trailer)
    return path


def _get_type_name(fields):
    types_by_field = {
        "step": "sensor_msgs/msg/Image",
        "pts": _FFMPEG_PACKET,
        "frame_id": _COMPRESSED_VIDEO,
        "roi": "sensor_msgs/msg/CameraInfo",
    }
    return next(
        (name for field, name in types_by_field.items() if field in fields), "sensor_msgs/msg/CompressedImage"
    )


@cache
def _get_typestore(is_ros1):
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_JAZZY)
    for type_name, definition in _DEFINITIONS.items():
        store.register(get_types_from_msg(definition.replace(";", "\n"), type_name))
    return store
