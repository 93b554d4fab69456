"""Pretrained encoders, as plain Keras layers."""

from agriseg_tf.backbones.classifier import ImageNetClassifier
from agriseg_tf.backbones.dinov2 import DinoV2
from agriseg_tf.backbones.mobilenet_v3 import MobileNetV3
from agriseg_tf.backbones.mobilenet_v4 import MobileNet
from agriseg_tf.backbones.registry import ENCODERS

__all__ = ["ENCODERS", "DinoV2", "ImageNetClassifier", "MobileNet", "MobileNetV3"]
