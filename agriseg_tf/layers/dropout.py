"""Stateless channel dropout."""

import keras
import numpy as np
import tensorflow as tf

_PATTERN_COUNT = 4093


class DropChannels(keras.layers.Layer):
    """In training, sets the fraction `rate` of each sample's channels to zero, and scales up the rest.

    A hash of the sample's values selects the channels, so they are the same in any batch, replica or resumed run.
    """

    def __init__(self, rate: float, name: str | None = None) -> None:
        super().__init__(name=name)
        self.rate = rate

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not training:
            return x
        is_kept = np.random.default_rng(0).random(_PATTERN_COUNT + x.shape[-1]) >= self.rate
        # An integer sum is exact, so it does not depend on the order of summation.
        digest = tf.reduce_sum(tf.bitcast(x[..., 0], tf.int32) % _PATTERN_COUNT, (1, 2)) % _PATTERN_COUNT
        gains = tf.gather(np.float32(is_kept / is_kept.mean()), digest[:, None] + tf.range(x.shape[-1]))
        return x * gains[:, None, None]

    def compute_output_shape(self, shape: tuple) -> tuple:
        return shape
