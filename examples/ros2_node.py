"""A ROS 2 node around an ONNX export's runner. It publishes the inputs of Nav2's semantic segmentation layer.

    PYTHONPATH=vehicle:$PYTHONPATH python3 ros2_node.py --ros-args -p folder:=vehicle -r image:=/camera/image_raw

If the export has a mount, it also publishes an occupancy grid, point clouds for the obstacle layer, and CameraInfo.
It has been tested against mocks of rclpy, but has not been run in ROS 2.
"""

import array
import importlib
from typing import Any

import numpy as np
import rclpy
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from segmenter import GEOMETRY_TOPICS, Segmenter, build_geometry_messages, decode_raw_image, encode_result
from sensor_msgs.msg import Image
from std_msgs.msg import Header
from vision_msgs.msg import LabelInfo, VisionClass


class SegmentationNode(Node):
    """Subscribes to `image`, and publishes its mask of class indices, its confidence and the class names."""

    def __init__(self) -> None:
        super().__init__("segmentation")
        self.segmenter = Segmenter(self.declare_parameter("folder", "vehicle").value)
        self.mask_publisher = self.create_publisher(Image, "segmentation/mask", 1)
        self.confidence_publisher = self.create_publisher(Image, "segmentation/confidence", 1)
        self.vehicle_frame = self.declare_parameter("vehicle_frame", "base_link").value
        self.geometry_publishers = {
            name: self.create_publisher(import_message_type(type_name), f"segmentation/{name}", 1)
            for name, type_name in GEOMETRY_TOPICS.items()
            if self.segmenter.measurer.has_occupancy_grid
        }
        # Published once, and latched for later subscribers.
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self.label_info_publisher = self.create_publisher(LabelInfo, "segmentation/label_info", latched)
        class_map = [
            VisionClass(class_id=entry["index"], class_name=entry["name"]) for entry in self.segmenter.classes
        ]
        self.label_info_publisher.publish(LabelInfo(class_map=class_map))
        # With a depth of 1, a queued frame is replaced by a newer one.
        latest_only = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
        self.create_subscription(Image, "image", self.handle_image, latest_only)

    def handle_image(self, message: Image) -> None:
        """Label one frame. If the camera is covered or frozen, the mask is 255, which Nav2 skips."""
        time = message.header.stamp.sec + message.header.stamp.nanosec / 1e9
        result = self.segmenter(decode_raw_image(message), time)
        mask, confidence = encode_result(result.labels, result.confidence)
        self.mask_publisher.publish(create_mono8_message(mask, message.header))
        self.confidence_publisher.publish(create_mono8_message(confidence, message.header))
        if self.geometry_publishers:
            messages = build_geometry_messages(
                create_message, self.segmenter.measurer, result, message.header, self.vehicle_frame
            )
            for name, publisher in self.geometry_publishers.items():
                publisher.publish(messages[name])


def import_message_type(type_name: str) -> type:
    """Import a type such as "nav_msgs/msg/OccupancyGrid"."""
    module_name, _, class_name = type_name.replace("/", ".").rpartition(".")
    return getattr(importlib.import_module(module_name), class_name)


def create_message(type_name: str, **fields: Any) -> Any:
    """Create a message, with its NumPy arrays converted to `array.array`, which rclpy takes for any sequence."""
    for name, value in fields.items():
        if isinstance(value, np.ndarray):
            fields[name] = array.array(value.dtype.char, value.tobytes())
    return import_message_type(type_name)(**fields)


def create_mono8_message(pixels: np.ndarray, header: Header) -> Image:
    """Wrap uint8 pixels (H, W) in a message."""
    height, width = pixels.shape
    # rclpy accepts an `array.array` as it is, but validates any other sequence element by element.
    data = array.array("B", pixels.tobytes())
    return Image(header=header, height=height, width=width, encoding="mono8", step=width, data=data)


if __name__ == "__main__":
    rclpy.init()
    rclpy.spin(SegmentationNode())
