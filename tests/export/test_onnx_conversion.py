import keras
import numpy as np
import pytest
import tensorflow as tf

from agriseg_tf.runtime.sessions import open_session

onnx_conversion = pytest.importorskip("agriseg_tf.export.onnx_conversion")


def assert_converts_exactly(function, shape, tmp_path):
    traced = tf.function(lambda x: {"y": function(x)}, [tf.TensorSpec(shape, name="x")], autograph=False)
    onnx_conversion.save_model(onnx_conversion.convert_function(traced), tmp_path / "model.onnx")
    inputs = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    (actual,) = open_session(tmp_path / "model.onnx", 1).run(None, {"x": inputs})
    np.testing.assert_allclose(actual, function(inputs), atol=2e-4)


@pytest.mark.parametrize(
    ("source", "target"), [((213, 32), (96, 16)), ((47, 61), (29, 122)), ((41, 9), (82, 3))]
)
def test_resize_produces_exactly_the_requested_size(source, target, tmp_path):
    assert int(float(np.float32(96 / 213)) * 213) == 95
    assert_converts_exactly(lambda x: tf.image.resize(x, target), (1, *source, 3), tmp_path)


def test_gelu_and_erfc_convert(tmp_path):
    assert_converts_exactly(lambda x: keras.activations.gelu(x) + tf.math.erfc(x), (2, 5), tmp_path)


def test_class_bias_directly_after_a_convolution_converts(tmp_path):
    def convolve_with_two_biases(images):
        scores = tf.nn.bias_add(tf.nn.conv2d(images, tf.ones((1, 1, 3, 2)), 1, "SAME"), [1.0, 2.0])
        return tf.nn.bias_add(scores, [0.5, -3.0])

    assert_converts_exactly(convolve_with_two_biases, (1, 4, 5, 3), tmp_path)
