"""Layers with one channel per class."""

from collections.abc import Mapping

import keras
import tensorflow as tf


class ClassScores(keras.layers.Conv2D):
    """A 1×1 convolution with one output per class, whose weights can be transferred to another class set."""

    def __init__(self, num_classes: int, name: str | None = None) -> None:
        super().__init__(
            num_classes, 1, kernel_initializer=keras.initializers.RandomNormal(0, 0.02), name=name
        )

    def copy_class_weights(self, other: ClassScores, class_index_map: Mapping[int, int]) -> None:
        """Copy the outputs of common classes. `class_index_map` maps this layer's indices to `other`'s."""
        for target, source in zip(self.weights, other.weights, strict=True):
            if target.shape[:-1] == source.shape[:-1]:
                values = target.numpy()
                values[..., list(class_index_map)] = source.numpy()[..., list(class_index_map.values())]
                target.assign(values)


class ClassBias(keras.layers.Layer):
    """Subtracts a user-defined bias from each class's cost, except in training."""

    def build(self, shape: tuple) -> None:
        self.bias = self.add_weight(shape[-1:], "zeros", trainable=False, name="bias")

    def call(self, unary: tf.Tensor, training: bool = False) -> tf.Tensor:
        return unary if training else tf.nn.bias_add(unary, -self.bias.value)

    def compute_output_shape(self, shape: tuple) -> tuple:
        return shape

    def copy_class_weights(self, other: ClassBias, class_index_map: Mapping[int, int]) -> None:
        """Copy nothing: a bias that was tuned for one model does not apply to another."""
