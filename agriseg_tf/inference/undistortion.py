"""`Camera.undistort_image` in built-in TensorFlow ops, for exports."""

import keras
import tensorflow as tf

from agriseg_tf.camera import Camera
from agriseg_tf.resizing import get_spatial_size
from agriseg_tf.runtime.undistortion import compute_undistortion_maps, matches_aspect_ratio


def undistort_images(images: tf.Tensor, camera: Camera, *, to_integers: bool = True) -> tf.Tensor:
    """Undistort raw float32 frames (B, H, W, C). The result has the same shape, and is rounded if `to_integers`."""
    size = get_spatial_size(images)
    x, y = camera.compute_undistortion_maps(size) if isinstance(size, tuple) else _build_maps(camera, size)
    height, width, channel_count = size[0], size[1], images.shape[3]
    x, y = tf.reshape(x, [-1]), tf.reshape(y, [-1])
    left, top = tf.minimum(tf.cast(x, tf.int32), width - 2), tf.minimum(tf.cast(y, tf.int32), height - 2)
    x_weight, y_weight = (x - tf.cast(left, tf.float32))[:, None], (y - tf.cast(top, tf.float32))[:, None]
    pixels, top_left = tf.reshape(images, [-1, height * width, channel_count]), top * width + left

    def interpolate_row(indices: tf.Tensor) -> tf.Tensor:
        first, second = (tf.gather(pixels, indices + offset, axis=1) for offset in (0, 1))
        return first + x_weight * (second - first)

    upper, lower = interpolate_row(top_left), interpolate_row(top_left + width)
    values = upper + y_weight * (lower - upper)
    return tf.reshape(tf.round(values) if to_integers else values, [-1, height, width, channel_count])


def _build_maps(camera: Camera, size: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Build `Camera.compute_undistortion_maps` for a size that is known only at run time."""
    lens, (height, width) = camera.get_lens_parameters(), tf.unstack(tf.cast(size, tf.float32))
    rows, columns = camera.size
    message = f"Raw frames must have the aspect ratio of the camera's {rows}x{columns} (height x width), not"
    with tf.control_dependencies([tf.Assert(matches_aspect_ratio(lens, height, width), [message, size])]):
        return compute_undistortion_maps(lens, height, width, keras.ops)
