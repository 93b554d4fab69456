"""Normalizing the raw values of named bands."""

import keras
import tensorflow as tf

from agriseg_tf.runtime.bands import NODATA_MAGNITUDE, NORMALIZED_LIMITS, BandSet


class NormalizeBands(keras.layers.Layer):
    """Applies `normalize_bands`."""

    def __init__(self, bands: BandSet, name: str | None = None) -> None:
        super().__init__(name=name)
        self.bands = bands

    def call(self, images: tf.Tensor) -> tf.Tensor:
        return normalize_bands(images, self.bands)

    def compute_output_spec(self, images: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor((*images.shape[:3], len(self.bands.channel_indices)))


def normalize_bands(images: tf.Tensor, bands: BandSet) -> tf.Tensor:
    """Compute `BandSet.normalize_image` for a batch (B, H, W, C), in ops that every export format has."""
    offsets, gains = bands.get_normalization()
    planes = tf.split(tf.cast(images, tf.float32), len(bands), 3)
    channels = tf.concat([planes[index] for index in bands.channel_indices], 3)
    # The comparison is also false for NaN.
    centered = tf.where(tf.abs(channels) < NODATA_MAGNITUDE, channels - offsets, 0.0)
    return tf.clip_by_value(centered * gains, *NORMALIZED_LIMITS)


def get_view_channels(channels: tf.Tensor) -> tf.Tensor:
    """Return the RGB view of normalized channels (B, H, W, C). An RGB batch is returned as it is."""
    return channels if channels.shape[-1] == 3 else channels[..., :3]
