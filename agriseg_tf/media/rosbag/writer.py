"""Writing predictions as a ROS 2 bag, in the messages that Nav2's semantic segmentation layer subscribes to."""

import errno
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

import numpy as np
from rosbags.interfaces import Qos, QosDurability, QosHistory, QosLiveliness, QosReliability, QosTime
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.media.frame_source import FrameStamp
from agriseg_tf.media.rosbag.messages import IMAGE_TYPE, NANOSECONDS_PER_SECOND
from agriseg_tf.runtime.base import SegmentationResult
from agriseg_tf.runtime.measurement import FrameMeasurer
from agriseg_tf.runtime.ros_geometry import GEOMETRY_TOPICS, build_geometry_messages
from agriseg_tf.runtime.ros_messages import encode_result

MASK_TOPIC = "/segmentation/mask"
CONFIDENCE_TOPIC = "/segmentation/confidence"
LABEL_INFO_TOPIC = "/segmentation/label_info"

_VISION_CLASS_TYPE, _LABEL_INFO_TYPE = "vision_msgs/msg/VisionClass", "vision_msgs/msg/LabelInfo"
_MESSAGE_DEFINITIONS = {
    _VISION_CLASS_TYPE: "uint16 class_id\nstring class_name",
    _LABEL_INFO_TYPE: "std_msgs/Header header\nvision_msgs/VisionClass[] class_map\nfloat32 threshold",
}
_INFINITE_DURATION = QosTime(9223372036, 854775807)
# LabelInfo is published once, and retained for late subscribers.
_LATCHED_QOS = Qos(
    history=QosHistory.KEEP_LAST,
    depth=1,
    reliability=QosReliability.RELIABLE,
    durability=QosDurability.TRANSIENT_LOCAL,
    deadline=_INFINITE_DURATION,
    lifespan=_INFINITE_DURATION,
    liveliness=QosLiveliness.AUTOMATIC,
    liveliness_lease_duration=_INFINITE_DURATION,
    avoid_ros_namespace_conventions=False,
)
# Version 9 stores QoS profiles in a form that only Jazzy and later can read.
_BAG_VERSION: Final = 8


@contextmanager
def open_bag_writer(
    directory: Path, classes: ClassSet, *, sqlite: bool, measurer: FrameMeasurer | None = None
) -> Iterator[Callable[[FrameStamp, np.ndarray, np.ndarray], None]]:
    """Create a bag of masks and confidence maps.

    Args:
        directory: The bag directory, which must not exist.
        classes: The masks contain these classes' ids, or their indices if an id exceeds 254. Void stays 255.
        sqlite: Selects SQLite storage, Humble's default, instead of compressed MCAP.
        measurer: If it has an occupancy grid, the bag also gets `GEOMETRY_TOPICS`.

    Yields:
        `write_frame(stamp, labels, confidence)`, for class indices and confidences from 0 to 1, both (H, W).
    """
    store = get_typestore(Stores.ROS2_HUMBLE)
    for type_name, definition in _MESSAGE_DEFINITIONS.items():
        store.register(get_types_from_msg(definition, type_name))
    types: Any = store.types
    mask_values = classes.ids if max(classes.ids) < VOID else range(len(classes))
    class_map = [
        types[_VISION_CLASS_TYPE](int(value), name)
        for value, name in zip(mask_values, classes.names, strict=True)
    ]
    lookup_table = np.full(VOID + 1, VOID, np.uint8)
    lookup_table[: len(classes)] = mask_values
    plugin = StoragePlugin.SQLITE3 if sqlite else StoragePlugin.MCAP
    writer = Writer(directory, version=_BAG_VERSION, storage_plugin=plugin)
    if not sqlite:
        writer.set_compression(CompressionMode.STORAGE, CompressionFormat.ZSTD)
    with _translate_sqlite_errors(directory), writer:
        image_connections = [
            writer.add_connection(topic, IMAGE_TYPE, typestore=store)
            for topic in (MASK_TOPIC, CONFIDENCE_TOPIC)
        ]
        label_info_connection = writer.add_connection(
            LABEL_INFO_TOPIC, _LABEL_INFO_TYPE, typestore=store, offered_qos_profiles=[_LATCHED_QOS]
        )
        geometry_connections = {
            name: writer.add_connection(f"/segmentation/{name}", type_name, typestore=store)
            for name, type_name in GEOMETRY_TOPICS.items()
            if measurer and measurer.has_occupancy_grid
        }
        is_first_frame = True

        def create_message(type_name: str, **fields: Any) -> Any:
            return types[type_name](**fields)

        def write_frame(stamp: FrameStamp, labels: np.ndarray, confidence: np.ndarray) -> None:
            nonlocal is_first_frame
            time = types["builtin_interfaces/msg/Time"](
                *divmod(stamp.capture_time_ns, NANOSECONDS_PER_SECOND)
            )
            header = types["std_msgs/msg/Header"](time, stamp.frame_id)
            if is_first_frame:
                is_first_frame = False
                label_info = store.serialize_cdr(
                    types[_LABEL_INFO_TYPE](header, class_map, 0.0), _LABEL_INFO_TYPE
                )
                writer.write(label_info_connection, stamp.receive_time_ns, label_info)
            planes = encode_result(lookup_table.take(labels), confidence)
            for connection, plane in zip(image_connections, planes, strict=True):
                image = types[IMAGE_TYPE](header, *plane.shape, "mono8", 0, plane.shape[1], plane.ravel())
                writer.write(connection, stamp.receive_time_ns, store.serialize_cdr(image, IMAGE_TYPE))
            if measurer and geometry_connections:
                result = SegmentationResult(labels, confidence)
                for name, message in build_geometry_messages(
                    create_message, measurer, result, header
                ).items():
                    data = store.serialize_cdr(message, GEOMETRY_TOPICS[name])
                    writer.write(geometry_connections[name], stamp.receive_time_ns, data)

        yield write_frame


@contextmanager
def _translate_sqlite_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        code = errno.ENOSPC if error.sqlite_errorcode == sqlite3.SQLITE_FULL else errno.EIO
        raise OSError(code, os.strerror(code), str(directory)) from error
