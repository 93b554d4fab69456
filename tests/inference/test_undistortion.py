import numpy as np
import pytest
import tensorflow as tf

from agriseg_tf.camera import Camera
from agriseg_tf.inference.undistortion import undistort_images


@pytest.mark.parametrize("shape", [(2, 45, 80, 3), (None, None, None, 3)])
def test_graph_undistorts_as_the_camera_does(scenes, shape):
    camera = Camera((90, 160), (80, 82), (77, 46), (0.05, -0.02, 0.01, 0.004))
    images = np.stack([frame.image() for frame in scenes.frames("train")[:2]])
    undistort_batch = tf.function(
        lambda batch: undistort_images(tf.cast(batch, "float32"), camera), [tf.TensorSpec(shape, tf.uint8)]
    )
    raw = images[:, :45]
    errors = np.abs(undistort_batch(raw) - np.stack([camera.undistort_image(image) for image in raw]))
    assert errors.max() <= 3 and errors.mean() < 0.2
    if shape[1] is None:
        with pytest.raises(tf.errors.InvalidArgumentError, match="aspect ratio of the camera"):
            undistort_batch(images)
