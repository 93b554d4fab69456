"""Behaviour that every model family and backbone must have."""

import keras
import numpy as np
import pytest

import agriseg_tf as ag
from agriseg_tf.classes import VOID
from agriseg_tf.errors import UsageError

pytestmark = pytest.mark.slow

CASES = {
    "deep-ssvm-accurate": (ag.models.DeepSSVM, {"backbone": "accurate", "image_size": (28, 42)}),
    "deep-ssvm-fast": (ag.models.DeepSSVM, {"backbone": "fast", "image_size": (64, 96), "weights": None}),
    "deep-ssvm-paper": (ag.models.DeepSSVM, {"backbone": "paper", "image_size": (16, 24)}),
    "softmax-paper": (ag.models.Softmax, {"backbone": "paper", "image_size": (16, 24)}),
    "autoencoder": (ag.models.Autoencoder, {"image_size": (32, 48)}),
    "superpixel-ssvm": (ag.models.SuperpixelSSVM, {"image_size": (32, 48), "superpixels": 12}),
    "reranker": (ag.models.CoarseReranker, {"image_size": (42, 70)}),
}


@pytest.fixture(scope="module", params=CASES)
def model(request, scenes):
    family, options = CASES[request.param]
    if request.param in ("deep-ssvm-accurate", "reranker"):
        request.getfixturevalue("hub_weights")
    keras.utils.set_random_seed(0)
    model = family(scenes.classes, class_frequencies=scenes.class_frequencies(), **options)
    model.prepare(scenes)
    batches = model.batches(scenes, "train")
    model.fit(batches, validation_data=model.batches(scenes, "val"), epochs=12, shuffle=False, verbose=0)
    model.training_history = model.history.history
    return model


@pytest.fixture(scope="module")
def arrays(scenes):
    frames = scenes.frames("train")
    return np.stack([frame.image() for frame in frames]), np.stack([frame.mask() for frame in frames])


def test_every_family_has_a_case():
    assert {family for family, _ in CASES.values()} == set(ag.models.FAMILIES.values())


def test_model_is_functional(model):
    assert model(keras.Input((None, None, 3))).keys() == model.output.keys()


def test_fit_lowers_the_loss(model):
    history = model.training_history
    assert 0 < history["loss"][-1] < 0.9 * history["loss"][0]
    assert {"mean_iou", "val_mean_iou", "val_pixel_accuracy", "val_loss"} <= history.keys()


def test_default_epoch_count_is_bounded(model, scenes):
    assert 1 < model.get_default_epoch_count(scenes, len(model.batches(scenes, "train"))) < 2000


def test_labels_have_input_size_and_do_not_depend_on_batch_size(model, arrays):
    labels = model.predict(arrays[0], batch_size=3, verbose=0)
    assert (labels.shape, labels.dtype) == ((7, 48, 80), np.int32)
    np.testing.assert_array_equal(model.predict(arrays[0], batch_size=1, verbose=0), labels)
    assert model.predict_on_batch(np.zeros((1, 131, 7, 3), np.uint8)).shape == (1, 131, 7)


def test_evaluate_report_and_predict_agree(model, scenes, arrays):
    images, masks = arrays
    accuracy = np.mean(model.predict(images, batch_size=3, verbose=0) == masks)
    assert model.report(scenes, "train").pixel_accuracy == pytest.approx(accuracy, abs=1e-3)
    logs = model.evaluate(model.create_frame_batches(scenes, "train", 3), return_dict=True, verbose=0)
    assert logs["pixel_accuracy"] == pytest.approx(accuracy, abs=1e-3)
    assert model.confusion.counts.numpy().sum() == masks.size


def test_void_pixels_are_ignored_and_loss_stays_finite(model, arrays):
    images, masks = arrays[0][:2], arrays[1][:2].copy()
    masks[0], masks[1, :24] = VOID, VOID
    assert 0 < model.evaluate(images, masks, return_dict=True, verbose=0)["loss"] < np.inf
    assert model.confusion.counts.numpy().sum() == masks[1, 24:].size


def test_saved_model_keeps_labels_and_optimizer_state(model, arrays, tmp_path, monkeypatch):
    model.save(tmp_path / "m.keras")
    monkeypatch.setattr(
        "agriseg_tf.backbones.hub.fetch_weights_file", lambda *source: pytest.fail("accessed the hub")
    )
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert loaded.get_config() == model.get_config()
    np.testing.assert_array_equal(
        loaded.predict_on_batch(arrays[0][:1]), model.predict_on_batch(arrays[0][:1])
    )
    for actual, expected in zip(model.optimizer.variables, loaded.optimizer.variables, strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_predictor_labels_equal_predict_and_scores_peak_at_them(model, arrays):
    labels, confidence, scores = model.predictor(arrays[0][:1], scores=True)
    np.testing.assert_array_equal(labels, model.predict_on_batch(arrays[0][:1]))
    np.testing.assert_allclose(scores.sum(-1), 1, rtol=1e-5)
    np.testing.assert_array_equal(scores.argmax(-1), labels)
    assert confidence.shape == labels.shape and 0 <= confidence.min() <= confidence.max() <= 1.0001


def test_class_bias_favors_its_class(model, arrays):
    model.set_class_bias({"person": 1e4})
    try:
        assert (model.predict_on_batch(arrays[0][:1]) == model.classes.names.index("person")).all()
    finally:
        model.set_class_bias({})


def test_image_without_batch_axis_is_rejected(model, arrays):
    with pytest.raises(UsageError, match=r"image\[None\]"):
        model(arrays[0][0])


def test_with_image_size_keeps_weights_and_attributes(model, arrays):
    assert model.with_image_size(None) is model and model.with_image_size(model.image_size) is model
    image_size = tuple(2 * length for length in model.image_size)
    if getattr(model, "backbone", None) == "paper" or model.family == "autoencoder":
        with pytest.raises(UsageError, match="cannot run at"):
            model.with_image_size(image_size)
        return
    resized = model.with_image_size(image_size)
    assert resized.image_size == image_size and resized.trained_on == model.trained_on
    for actual, expected in zip(resized.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_array_equal(actual, expected)
    if isinstance(model, ag.models.DeepSSVM):
        images = arrays[0][:1]
        assert resized(images)["unary"].shape[1] == 2 * model(images)["unary"].shape[1]
