"""Detecting frames that show no scene: black, overexposed, or from a covered lens.

Brightness cannot separate them, since dusk is darker than many covered lenses. What they all lack is high-frequency
detail above the sensor noise. The test uses built-in ops only, so that every export includes it.
"""

import numpy as np
import tensorflow as tf

# The frame is sampled at this size, downscaled by 2, and evaluated in 8×10 tiles.
_SAMPLE_SIZE = 100, 124
_TILE_SIZE = 6
# Insensitive to gradients. Scaled so that its mean square on white noise equals the noise variance.
_LAPLACIAN = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]], np.float32)[..., None, None] / np.float32(20**0.5)
# Downscaling by 2 leaves a quarter of the noise variance. The excess allows for sampling error and compression.
_RESIDUAL_NOISE_RATIO = 0.4
_MAX_NOISE_VARIANCE = 150.0
# Detail must exceed this many gray levels plus this fraction of the frame's contrast, which blurred frames also have.
_MIN_DETAIL, _CONTRAST_FRACTION = 0.5, 0.03
_MIN_BRIGHTNESS, _MAX_BRIGHTNESS = 6.0, 240.0
# More than a burned-in timestamp or a light leak covers, and less than a horizon under a uniform sky.
_MIN_DETAILED_FRACTION = 0.15


def compute_visibility(images: tf.Tensor) -> tf.Tensor:
    """Return float32 (B,): 1 for each RGB frame (B, H, W, 3), from 0 to 255, that shows a scene, and otherwise 0.

    Example:
        >>> compute_visibility(tf.zeros((1, 360, 480, 3))).numpy().tolist()
        [0.0]
    """
    samples = tf.image.resize(tf.cast(images, tf.float32), _SAMPLE_SIZE)
    gray = tf.nn.conv2d(samples, np.full((1, 1, 3, 1), 1 / 3, np.float32), 1, "VALID")
    downscaled = _average_tiles(gray, 2)
    noise = tf.minimum(_compute_laplacian_energy(gray, 2 * _TILE_SIZE), _MAX_NOISE_VARIANCE)
    detail = _compute_laplacian_energy(downscaled, _TILE_SIZE) - _RESIDUAL_NOISE_RATIO * noise
    contrast = tf.sqrt(_average_frames(tf.square(downscaled - _average_frames(downscaled))))
    threshold = _MIN_DETAIL + _CONTRAST_FRACTION * contrast
    brightness = _average_tiles(downscaled, _TILE_SIZE)
    has_detail = (
        (detail > tf.square(threshold)) & (brightness > _MIN_BRIGHTNESS) & (brightness < _MAX_BRIGHTNESS)
    )
    is_visible = _average_frames(tf.cast(has_detail, tf.float32)) > _MIN_DETAILED_FRACTION
    return tf.reshape(tf.cast(is_visible, tf.float32), [-1])


def _average_tiles(values: tf.Tensor, tile_size: int) -> tf.Tensor:
    return tf.nn.avg_pool2d(values, tile_size, tile_size, "VALID")


def _average_frames(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(values, (1, 2, 3), keepdims=True)


def _compute_laplacian_energy(values: tf.Tensor, tile_size: int) -> tf.Tensor:
    return _average_tiles(tf.square(tf.nn.conv2d(values, _LAPLACIAN, 1, "VALID")), tile_size)
