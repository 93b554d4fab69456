"""The encoder, dense bottleneck and decoder that Houthooft's autoencoder and deep SSVM both have."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

_DENSE_UNITS, _BOTTLENECK_CHANNELS = 512, 10


class Hourglass:
    """Holds the layers outside any model, so that `decode_levels` can also run on a window of the encoder's output.

    Args:
        size: The input's (height, width).
        encoder_filters, decoder_filters: The filter counts of the convolutions, and of as many transposed ones.
        dense_gain: Scales the input of the first dense layer.
        channel_count: The number of input channels.
        options: Keyword arguments for every layer with weights.
    """

    def __init__(
        self,
        size: tuple[int, int],
        encoder_filters: Sequence[int],
        decoder_filters: Sequence[int],
        dense_gain: float | None = None,
        channel_count: int = 3,
        **options: Any,
    ) -> None:
        shape = size[0] >> len(encoder_filters), size[1] >> len(encoder_filters), _BOTTLENECK_CHANNELS
        self._input_layers = [
            keras.layers.Reshape((*size, channel_count)),
            keras.layers.Rescaling(1 / 64, -2, name="scale"),
        ]
        self._encoder = [
            (
                keras.layers.Conv2D(
                    filters, 3, padding="same", activation="elu", name=f"conv{number}", **options
                ),
                keras.layers.MaxPooling2D(name=f"pool{number}"),
            )
            for number, filters in enumerate(encoder_filters, 1)
        ]
        self._bottleneck = [
            keras.layers.Flatten(),
            *([keras.layers.Rescaling(dense_gain, name="dense_gain")] if dense_gain else []),
            keras.layers.Dense(_DENSE_UNITS, "elu", name="dense1", **options),
            keras.layers.Dense(shape[0] * shape[1] * shape[2], "elu", name="dense2", **options),
            keras.layers.Reshape(shape, name="bottleneck"),
        ]
        self._transfer = keras.layers.Concatenate(name="transfer")
        self._decoder = [
            (
                create_transposed_convolution(filters, f"deconv{number}", **options),
                keras.layers.UpSampling2D(name=f"up{number}"),
                keras.layers.Concatenate(name=f"skip{number}"),
            )
            for number, filters in enumerate(decoder_filters, 1)
        ]

    def encode_pixels(
        self, x: keras.KerasTensor, imagenet: keras.KerasTensor | None
    ) -> list[keras.KerasTensor]:
        """Return the bottleneck and the skip connections, coarse to fine. `imagenet` joins the level of its size."""
        skips = []
        for layer in self._input_layers:
            x = layer(x)
        for convolve, pool in self._encoder:
            skips.append(convolve(x))
            x = pool(skips[-1])
        for layer in self._bottleneck:
            x = layer(x)
        levels = [x, *reversed(skips)]
        if imagenet is not None:
            index = [level.shape[1] for level in levels].index(imagenet.shape[1])
            levels[index] = self._transfer([levels[index], keras.ops.cast(imagenet, "float32")])
        return levels

    def decode_levels(self, x: keras.KerasTensor, *skips: keras.KerasTensor) -> keras.KerasTensor:
        """Return the last feature map, at the size of the finest skip connection."""
        for (convolve, upsample, concatenate), skip in zip(self._decoder, skips, strict=True):
            x = concatenate([upsample(convolve(x)), skip])
        return x


def create_transposed_convolution(filters: int, name: str, **options: Any) -> keras.Layer:
    """Return a 3×3 transposed convolution with ELU."""
    return _Transposed(filters, 3, padding="same", activation="elu", name=name, **options)


class _Transposed(keras.layers.Conv2DTranspose):
    """Computed as the standard convolution that it equals at stride 1.

    TensorFlow's implementation unrolls patches of the output, which for the interaction branch takes twice as long.
    """

    def call(self, x: tf.Tensor) -> tf.Tensor:
        kernel = tf.transpose(tf.reverse(self.kernel, [0, 1]), [0, 1, 3, 2])
        return tf.nn.elu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), self.bias))
