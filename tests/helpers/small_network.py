"""A minimal replacement for the `fast` preset, of the same layer types, that traces ten times as fast."""

from dataclasses import replace

from agriseg_tf import layers
from agriseg_tf.models.presets.mobilenet import FAST


def build_network(inputs, num_classes, size):
    x = layers.ConvNorm(12, 3, 2, name="first")(inputs["pixels"] / 64 - 2)
    x = layers.ConvNorm(12, 3, 2, name="second")(x)
    return layers.ClassScores(num_classes, name="scores")(x), x


Small = replace(FAST, build_network=build_network, learning_rate=2e-2)
