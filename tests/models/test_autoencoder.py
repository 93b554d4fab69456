"""Houthooft's autoencoder."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import agriseg_tf as ag
from agriseg_tf.classes import FARM
from agriseg_tf.errors import UsageError
from agriseg_tf.models.houthooft.autoencoder import Autoencoder, AutoencoderNetwork
from agriseg_tf.resizing import WorkingSize


def test_layer_shapes_match_the_paper():
    # Stateless, so that the 57 million weights are never allocated.
    with keras.StatelessScope(initialize_variables=False):
        shapes = {"pixels": (320, 640, 3), "imagenet": (20, 40, 1000)}
        inputs = {name: keras.Input(shape, name=name) for name, shape in shapes.items()}
        network = keras.Model(
            inputs, AutoencoderNetwork()(inputs, len(FARM), WorkingSize(1, 16, fixed=(320, 640)))[0]
        )
    expected = {
        "conv1": (320, 640, 16),
        "conv2": (160, 320, 32),
        "conv3": (80, 160, 64),
        "conv4": (40, 80, 128),
        "dense1": (512,),
        "dense2": (8000,),
        "bottleneck": (20, 40, 10),
        "transfer": (20, 40, 1010),
        "deconv1": (20, 40, 128),
        "skip1": (40, 80, 128 + 128),
        "deconv2": (40, 80, 64),
        "deconv3": (80, 160, 32),
        "deconv4": (160, 320, 16),
        "skip4": (320, 640, 16 + 16),
        "last": (320, 640, 16),
        "unary": (320, 640, 18),
    }
    assert {name: network.get_layer(name).output.shape[1:] for name in expected} == expected


@pytest.mark.slow
def test_loss_is_weighted_cross_entropy_plus_l2_penalty(scenes):
    model = Autoencoder(scenes.classes, scenes.class_frequencies(), image_size=(48, 80))
    frame = scenes.frames("train")[0]
    outputs = model(frame.image()[None])
    log_probabilities = keras.ops.log_softmax(-outputs["unary"]).numpy()[0]
    weights = ag.losses.class_weights(scenes.class_frequencies(), 0.5)[frame.mask()]
    entropy = -np.mean(weights * np.take_along_axis(log_probabilities, frame.mask()[..., None], -1)[..., 0])
    hidden = [
        layer for layer in model.get_layer("network").layers if getattr(layer, "kernel_regularizer", None)
    ]
    penalty = 1e-5 * sum(np.square(layer.kernel.numpy()).sum() for layer in hidden)
    assert len(hidden) == 4 + 2 + 4 + 1
    loss = model.compute_loss(y=tf.constant(frame.mask()[None]), y_pred=outputs)
    assert float(loss) == pytest.approx(entropy + penalty, 1e-4)


@pytest.mark.slow
def test_training_window_matches_full_frame_unaries_and_mask(scenes, monkeypatch):
    monkeypatch.setattr("agriseg_tf.models.houthooft.autoencoder._WINDOW", (5, 6))
    images = [np.dstack([frame.mask()] * 3).repeat(2, 0).repeat(2, 1) for frame in scenes.frames("train")]
    data = ag.data.Dataset.from_arrays(scenes.classes, train=(images, [image[..., 0] for image in images]))
    model = Autoencoder(data.classes, image_size=(96, 160))
    inputs, masks = next(iter(model.batches(data)))
    assert masks.shape == (4, 80, 96) and inputs["corner"].numpy().any()
    np.testing.assert_array_equal(masks, inputs["images"][..., 0])
    windows, full_frames = model(inputs)["unary"], model(inputs["pixels"])["unary"]
    # Within 31 pixels of its border, a window's convolutions see padding.
    for window, full_frame, (top, left) in zip(windows, full_frames, inputs["corner"], strict=True):
        np.testing.assert_allclose(window[31:-31, 31:-31], full_frame[top:, left:][31:49, 31:65], atol=1e-5)


def test_oversized_image_size_is_rejected():
    with pytest.raises(UsageError, match="480x960"):
        Autoencoder(FARM, image_size=(720, 1280))
