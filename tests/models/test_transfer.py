"""The ImageNet inputs of Houthooft's models."""

import numpy as np
import pytest
import tensorflow as tf
from skimage import data

import agriseg_tf as ag
from agriseg_tf.backbones import ImageNetClassifier
from agriseg_tf.classes import FARM
from agriseg_tf.errors import UsageError

ESPRESSO, CATS = 967, range(281, 286)


@pytest.mark.slow
def test_classifier_labels_each_window(hub_weights):
    classifier = ImageNetClassifier(pool=7)
    classifier.load()
    two_images = np.hstack([tf.image.resize(image, (224, 288)) for image in (data.coffee(), data.chelsea())])
    probabilities = np.exp(classifier(two_images[None]))[0]
    assert probabilities.shape == (7, 18, 1000)
    np.testing.assert_allclose(probabilities.sum(-1), 1, rtol=1e-4)
    assert probabilities[3, 4].argmax() == ESPRESSO and probabilities[3, 13].argmax() in CATS


def test_imagenet_grid_joins_deep_ssvm_after_first_upsampling(scenes):
    network = ag.models.DeepSSVM(scenes.classes, backbone="paper", transfer=True, weights=None).get_layer(
        "network"
    )
    assert network.input["imagenet"].shape[1:] == (20, 40, 1000)
    assert network.get_layer("skip1").output.shape[1:] == (20, 40, 128 + 64 + 1000)


@pytest.mark.slow
def test_cached_classifier_output_is_shared_by_families_and_equals_recomputation(
    scenes, hub_weights, monkeypatch
):
    autoencoder = ag.models.Autoencoder(scenes.classes, image_size=(32, 48), transfer=True)
    inputs, _ = next(iter(autoencoder.batches(scenes, "val")))
    assert inputs["imagenet"].shape == (3, 2, 3, 1000) and inputs["imagenet"].numpy().std() > 0.01
    np.testing.assert_allclose(
        autoencoder(inputs)["unary"], autoencoder(inputs["images"])["unary"], atol=1e-4
    )
    assert not any(weight.trainable for weight in autoencoder.get_layer("imagenet_classifier").weights)
    assert np.isfinite(autoencoder.fit(autoencoder.batches(scenes).take(1), verbose=0).history["loss"]).all()

    superpixel_model = ag.models.SuperpixelSSVM(scenes.classes, image_size=(32, 48), transfer=True)
    with monkeypatch.context() as patch:
        patch.setattr(ImageNetClassifier, "call", lambda *arguments: pytest.fail("classified again"))
        inputs, _ = next(iter(superpixel_model.batches(scenes, "val")))
    np.testing.assert_allclose(
        superpixel_model(inputs)["unary"], superpixel_model(inputs["images"])["unary"], atol=1e-3
    )


def test_too_many_windows_and_weights_without_transfer_are_rejected():
    with pytest.raises(UsageError, match="80x160 windows"):
        ag.models.Softmax(FARM, backbone="paper", image_size=(320, 640), transfer=True)
    with pytest.raises(UsageError, match="Without `transfer=True`"):
        ag.models.Autoencoder(FARM, image_size=(32, 32), weights="some/directory")
