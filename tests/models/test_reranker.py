"""`CoarseReranker`, with a stub encoder."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import agriseg_tf as ag
from agriseg_tf.backbones.dinov2 import PATCH_SIZE
from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.data import Dataset
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.models.reranker import model as reranker
from agriseg_tf.models.reranker.model import FEATURE_CHANNELS, CoarseReranker

pytestmark = pytest.mark.slow

COLORS = np.uint8([[40, 160, 40], [200, 60, 40], [60, 60, 220]])


class ColorEncoder(keras.layers.Layer):
    """A stub for DINOv2 that needs no download and traces quickly."""

    def call(self, images):
        mixing = np.random.default_rng(0).normal(size=(3, FEATURE_CHANNELS)).astype(np.float32)
        return tf.sin(tf.nn.avg_pool2d(images / 128, PATCH_SIZE, PATCH_SIZE, "VALID") @ mixing)


def generate_boxes(count, seed):
    """Return images and masks of two boxes on a background, in frames of two sizes."""
    rng = np.random.default_rng(seed)
    masks = [np.zeros((40, 48 + 8 * (number % 2)), np.uint8) for number in range(count)]
    for mask in masks:
        for index, left in zip(rng.permutation([1, 2]), (2, 26), strict=True):
            top = rng.integers(22)
            mask[top : top + 18, left : left + 20] = index
    return [COLORS[mask] for mask in masks], masks


@pytest.fixture(scope="module")
def data():
    classes = ClassSet.from_names(["Background", "bale", "tarp"])
    return Dataset.from_arrays(classes, train=generate_boxes(6, 0), val=generate_boxes(2, 1))


@pytest.fixture(scope="module", autouse=True)
def stub_stages():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reranker, "DinoV2", ColorEncoder)
        patch.setattr(reranker, "_AREA", 98 * 126)
        yield


@pytest.fixture(scope="module")
def model(data):
    keras.utils.set_random_seed(0)
    model = CoarseReranker(data.classes, data.class_frequencies(), weights=None)
    model.prepare(data)
    model.fit(model.batches(data, "train"), epochs=20, shuffle=False, verbose=0)
    return model


def test_fit_requires_prepare_and_prepare_requires_labels(data):
    model = CoarseReranker(data.classes, weights=None)
    images, masks = generate_boxes(1, 0)
    with pytest.raises(UsageError, match="prepare"):
        model.fit(np.stack(images), np.stack(masks), verbose=0)
    with pytest.raises(DataError, match="is void"):
        model.prepare(Dataset.from_arrays(data.classes, train=(images, [np.full_like(masks[0], VOID)])))


def test_prediction_is_best_ranked_proposal_and_finds_the_boxes(model):
    (image,), (mask,) = generate_boxes(1, 2)
    outputs = model(image[None])
    ranking = model.rerank(image[None], outputs["proposals"])
    np.testing.assert_array_equal(
        model.solve_labels(outputs)[0], outputs["proposals"][0, ranking.order[0, 0]]
    )
    assert np.mean(model.create_postprocessor(outputs).compute_labels(mask.shape)[0] == mask) > 0.9
    assert model.background == 0 and pytest.approx(model.diversity) in reranker.DIVERSITIES


def test_external_proposals_are_ranked_at_any_size(model):
    (image,), (mask,) = generate_boxes(1, 2)
    proposals = np.stack([0 * mask, mask[:, ::-1], mask]).repeat(3, 1)
    assert model.rerank(image[None], proposals[None]).order[0, 0] == 2


@pytest.mark.parametrize("size", [(1, 1), (30, 40)])
def test_blank_image_gets_labels(model, size):
    labels = model.create_postprocessor(model(np.tile(COLORS[0], (1, *size, 1)))).compute_labels(size)
    assert labels.shape == (1, *size) and not labels.numpy().any()


def test_loss_is_cross_entropy_on_class_fractions_without_void(model):
    masks = np.full((2, 26, 26), VOID, np.int32)
    masks[0, :2, :2] = [[0, 1], [1, VOID]]
    unary = np.random.default_rng(0).normal(size=(2, 13, 13, 3)).astype(np.float32)
    weighted = -tf.nn.log_softmax(-unary[0, 0, 0]).numpy() * ag.losses.class_weights(
        model.class_frequencies, reranker._WEIGHT_POWER
    )
    losses = model.compute_frame_losses(tf.constant(masks), {"unary": tf.constant(unary)})
    np.testing.assert_allclose(losses, [weighted @ [1 / 3, 2 / 3, 0], 0], rtol=1e-5)


def test_saved_model_continues_its_dropout_sequence(model, tmp_path):
    model.save(tmp_path / "m.keras")
    loaded, inputs = ag.models.load(tmp_path / "m.keras"), {"pooled": tf.ones((1, 13, 13, FEATURE_CHANNELS))}
    assert loaded.diversity == model.diversity
    np.testing.assert_array_equal(
        loaded(inputs, training=True)["unary"], model(inputs, training=True)["unary"]
    )


def test_export_reproduces_labels(model, data, tmp_path):
    exported = model.export(tmp_path, solver="op", samples=data, verbose=False)
    assert exported.agreement.pixels == 1


def test_coarse_plot_has_a_panel_for_each_class(model):
    (image,), _ = generate_boxes(1, 2)
    probabilities = model.coarse(image[None])
    titles = [axes.get_title() for axes in ag.plot.coarse(image, probabilities[0], model.classes).axes]
    assert titles[2].startswith("Background") and len(titles) == 5
    with pytest.raises(UsageError, match="one frame's"):
        ag.plot.coarse(image, probabilities, model.classes)
