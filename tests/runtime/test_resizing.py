from dataclasses import asdict

import cv2
import numpy as np
import pytest
import tensorflow as tf

from agriseg_tf.resizing import WorkingSize, resize_images
from agriseg_tf.runtime.resizing import compute_working_size, resize_to_planes


@pytest.mark.parametrize("rule", [WorkingSize(96 * 192, 32), WorkingSize(112 * 168, 14, 12)])
@pytest.mark.parametrize("size", [(360, 480), (1080, 1920), (213, 32), (1, 1), (3, 4000)])
def test_runner_resizes_as_the_model_does(rule, size):
    working_size = compute_working_size(asdict(rule), *size)
    assert (
        working_size
        == rule.get_network_input_size(size)
        == tuple(rule.get_network_input_size(tf.constant(size)))
    )
    frame = cv2.resize(np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8), size[::-1])
    actual = resize_to_planes(frame, working_size).transpose(0, 2, 3, 1)
    np.testing.assert_allclose(actual, resize_images(frame[None], working_size), atol=0.8)
