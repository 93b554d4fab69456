"""Keras layers that the models share, and that any other model may use."""

from agriseg_tf.layers.bands import NormalizeBands
from agriseg_tf.layers.class_head import ClassBias, ClassScores
from agriseg_tf.layers.convolution import ConvNorm
from agriseg_tf.layers.dropout import DropChannels
from agriseg_tf.layers.pairwise import Contrast, EdgeWeights, MetricTables
from agriseg_tf.layers.resampling import DepthToSpace, ResizeImages, Upsample

__all__ = [
    "ClassBias",
    "ClassScores",
    "Contrast",
    "ConvNorm",
    "DepthToSpace",
    "DropChannels",
    "EdgeWeights",
    "MetricTables",
    "NormalizeBands",
    "ResizeImages",
    "Upsample",
]
