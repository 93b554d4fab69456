"""Layers that change the spatial size of images and feature maps."""

from collections.abc import Callable

import keras
import tensorflow as tf

from agriseg_tf.errors import UsageError
from agriseg_tf.resizing import Size, get_spatial_size, resize_images


class ResizeImages(keras.layers.Layer):
    """Resizes images of any size to `rule(input_size)`."""

    def __init__(self, rule: Callable[[Size], Size], name: str | None = None) -> None:
        super().__init__(name=name)
        self.rule = rule

    def call(self, images: tf.Tensor) -> tf.Tensor:
        return resize_images(images, self.rule(get_spatial_size(images)))

    def compute_output_shape(self, shape: tuple) -> tuple:
        return shape[0], None, None, shape[3]

    def get_config(self) -> dict:
        # Every model starts with this layer, and only `clone_model` calls a layer's `get_config`.
        raise UsageError(
            "agriseg's models cannot be cloned layer by layer. For a copy, call "
            "`type(model).from_config(model.get_config())`, and then `set_weights(model.get_weights())`."
        )


class _UpscalingLayer(keras.layers.Layer):
    def __init__(self, factor: int, name: str | None = None) -> None:
        super().__init__(name=name)
        self.factor = factor

    def compute_output_shape(self, shape: tuple) -> tuple:
        return shape[0], *(length and length * self.factor for length in shape[1:3]), shape[3]


class Upsample(_UpscalingLayer):
    """Bilinear upsampling by `factor`, in one op."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        size = get_spatial_size(x)
        return tf.image.resize(x, (size[0] * self.factor, size[1] * self.factor))


class DepthToSpace(_UpscalingLayer):
    """Rearranges each cell's channels into a block of `factor` × `factor` cells."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.depth_to_space(x, self.factor)

    def compute_output_shape(self, shape: tuple) -> tuple:
        return *super().compute_output_shape(shape)[:3], shape[3] // self.factor**2
