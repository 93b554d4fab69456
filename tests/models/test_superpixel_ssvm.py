"""Houthooft's superpixel model."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import agriseg_tf as ag
from agriseg_tf.classes import FARM, VOID, ClassSet
from agriseg_tf.data import Dataset
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.layers.convolution import ConvNorm
from agriseg_tf.models.houthooft.superpixel_ssvm import SuperpixelSSVM, split_training_frames
from agriseg_tf.models.houthooft.unary_cnn import build_unary_cnn, create_cnn_inputs, mirror_inputs
from agriseg_tf.pipeline.preprocessing import LazyBatch

TINY = {"image_size": (32, 48), "superpixels": 12}
THREE_CLASSES = ClassSet.from_names(["sky", "soil", "crop"])


def create_striped_dataset(*masks):
    """Return a dataset with a frame for each list of class indices, drawn as vertical stripes."""
    masks = [np.uint8(mask)[None].repeat(32, 0).repeat(48 // len(mask), 1) for mask in masks]
    return Dataset.from_arrays(THREE_CLASSES, train=([np.dstack([mask * 80] * 3) for mask in masks], masks))


@pytest.fixture(scope="module")
def run(scenes, tmp_path_factory):
    """A dataset and its training run. The frames have two shapes and void pixels, and some classes are absent."""
    frames = scenes.frames("train")[:4]
    images, masks = [frame.image() for frame in frames], [frame.mask().copy() for frame in frames]
    masks[0][:20] = VOID
    images[1], masks[1] = np.rot90(images[1]), np.rot90(masks[1])
    data = Dataset.from_arrays(scenes.classes, train=(images, masks), val=(images[:2], masks[:2]))
    settings = ag.training.Settings("superpixel-ssvm", epochs=2, image_size=(48, 64))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("agriseg_tf.models.houthooft.superpixel_stages._STEPS", 800)
        patch.setattr("agriseg_tf.models.houthooft.descriptors._KMEANS_ROUNDS", 2)
        return data, ag.training.train(data, tmp_path_factory.mktemp("run"), settings)


@pytest.fixture(scope="module")
def model(run):
    return ag.models.load(run[1].last)


def test_cnn_layers_match_the_paper():
    cnn = build_unary_cnn(len(FARM), transfer=True)
    expected = {
        "cnn_conv1": (64, 64, 16),
        "cnn_pool1": (32, 32, 16),
        "cnn_conv2": (32, 32, 32),
        "cnn_conv3": (16, 16, 64),
        "cnn_features": (8 * 8 * 64 + 2 + 450 + 1000,),
        "cnn_dense1": (1024,),
        "cnn_dense2": (1024,),
        "cnn_scores": (18,),
    }
    assert {name: cnn.get_layer(name).output.shape[1:] for name in expected} == expected

    def find_layers(layer_type):
        return [layer for layer in cnn.layers if isinstance(layer, layer_type)]

    assert [layer.size for layer in find_layers(ConvNorm)] == [5, 3, 3]
    assert [layer.rate for layer in find_layers(keras.layers.Dropout)] == [0.5, 0.5]
    assert (
        len(find_layers(keras.layers.ELU))
        == len(find_layers((ConvNorm, keras.layers.BatchNormalization)))
        == 5
    )
    for layer in find_layers((ConvNorm, keras.layers.Dense)):
        kernel = layer.kernel.numpy()
        fans = np.prod(kernel.shape[:-2]) * sum(kernel.shape[-2:])
        assert kernel.std() == pytest.approx((2 / fans) ** 0.5, rel=0.1)


def test_window_spans_84_pixels_and_mirrors_with_its_position():
    coordinates = np.float32(np.dstack([*np.indices((101, 201)), np.zeros((101, 201))]))
    nodes = {"frame": [1, 1], "centre": tf.constant([[50.0, 150], [0, 0]]), "words": tf.zeros((2, 450))}
    inputs = create_cnn_inputs(tf.constant([0 * coordinates, coordinates]), nodes)
    window, steps = inputs["windows"][0].numpy(), (np.arange(64) + 0.5) * 84 / 64 - 42
    np.testing.assert_allclose([window[:, 0, 0], window[0, :, 1]], [50 + steps, 150 + steps], atol=1e-3)
    assert (inputs["windows"].numpy()[1, :32] == 128).all()
    flipped = mirror_inputs(inputs, tf.constant([True, False]))
    np.testing.assert_array_equal(flipped["windows"], [window[:, ::-1], inputs["windows"][1]])
    np.testing.assert_allclose(flipped["position"], [[0, -0.5], [-1, -1]])


@pytest.mark.slow
def test_cnn_batches_sample_classes_by_inverse_square_root_frequency(monkeypatch):
    data, batches = create_striped_dataset([0, 0, 0, 0, 0, 1], [0, 0, VOID, 0, 0, 1, 0, VOID]), []
    model = SuperpixelSSVM(THREE_CLASSES, [25, 1, 0], image_size=(32, 48), superpixels=96)
    monkeypatch.setattr(
        model.stages.classifier, "fit_cnn", lambda pixels, source, steps: batches.extend(source)
    )
    model.prepare(data, steps=50)
    labels, flips = (np.stack([batch[name] for batch in batches]) for name in ("label", "mirror"))
    assert labels.shape == (50, 32) and set(labels.flat) == {0, 1}
    # A fifth as many superpixels, each of five times the weight.
    assert labels.mean() == pytest.approx(0.5, abs=0.06) and flips.mean() == pytest.approx(0.5, abs=0.06)


def test_cnn_and_ssvm_frames_are_disjoint_and_each_has_every_class():
    data = create_striped_dataset(*[[0, 1]] * 5, [0, 2], [2, 1], *[[1, 0]] * 57, [VOID])
    frames, (for_cnn, for_ssvm) = data.frames("train"), split_training_frames(data)
    assert sorted(frames.index(frame) for frame in for_ssvm) == [5, *range(27, 32), *range(59, 64)]
    assert set(for_cnn) == set(frames[:-1]) - set(for_ssvm)
    single = create_striped_dataset([0, 1])
    assert split_training_frames(single) == (single.frames("train"), single.frames("train"))
    with pytest.raises(DataError, match="void"):
        split_training_frames(create_striped_dataset([VOID]))


@pytest.mark.slow
def test_fit_trains_only_the_ssvm_and_resume_skips_prepare(run, model, monkeypatch):
    data, run_directory = run
    assert [weight.shape for weight in model.trainable_weights] == [(8, 8), (2, 8, 8)]
    assert list(run_directory.logs.glob("validation/events*"))
    monkeypatch.setattr(SuperpixelSSVM, "prepare", lambda *args: pytest.fail("prepared again"))
    monkeypatch.setattr("agriseg_tf.training.trainer.TensorBoard", lambda logs: keras.callbacks.Callback())
    ag.training.train(data, run_directory.path, ag.training.Settings(epochs=3), resume=True)
    later = ag.models.load(run_directory.last)
    changed = [
        new.name
        for new, old in zip(later.weights, model.weights, strict=True)
        if np.any(new.numpy() != old.numpy())
    ]
    assert changed == ["kernel", "tables"]


@pytest.mark.slow
def test_without_ssvm_returns_the_cnn_argmax(run, model):
    image = run[0].frames("train")[2].image()[None]
    nodes, cnn_only = (
        LazyBatch(model.data_loader.stages, {"images": tf.constant(image)}),
        model.without_ssvm(),
    )
    cnn_labels = nodes["probabilities"].numpy().argmax(-1)
    np.testing.assert_array_equal(cnn_only.solve_labels(cnn_only(image)), cnn_labels)
    assert model(image)["tables"].numpy().any()


@pytest.mark.slow
def test_uniform_and_tiny_images_and_one_superpixel_get_labels(model):
    single = SuperpixelSSVM(THREE_CLASSES, image_size=(32, 32), superpixels=1)
    for candidate in (model, single):
        for size in ((1, 1), (20, 30)):
            outputs = candidate(np.zeros((1, *size, 3), np.uint8))
            labels = candidate.create_postprocessor(outputs).compute_labels(size).numpy()
            assert labels.shape == (1, *size) and labels.max() < len(candidate.classes)


@pytest.mark.slow
def test_chunked_classification_preserves_superpixel_order():
    stages = SuperpixelSSVM(THREE_CLASSES, image_size=(32, 48), superpixels=101).stages
    rng = np.random.default_rng(0)
    pixels = tf.constant(rng.uniform(0, 255, (2, 32, 48, 3)), tf.float32)
    nodes = {
        "centre": rng.random((2, 101, 2), np.float32) * 31,
        "words": rng.random((2, 101, 450), np.float32),
    }
    last = {name: tf.constant(x[1, -3:]) for name, x in nodes.items()} | {"frame": [1] * 3}
    probabilities = stages.classifier({"pixels": pixels, **nodes})
    np.testing.assert_allclose(
        probabilities[1, -3:], stages.classifier.cnn(create_cnn_inputs(pixels, last)), atol=1e-4
    )


@pytest.mark.slow
def test_export_with_op_reproduces_labels(model, run, tmp_path):
    with pytest.raises(UsageError, match="solver='op'"):
        model.export(tmp_path, samples=run[0], verbose=False)
    assert model.export(tmp_path, solver="op", samples=run[0], verbose=False).agreement.pixels == 1


@pytest.mark.slow
def test_inherit_copies_codebooks_and_common_classes_but_requires_prepare(model):
    names = model.classes.names
    target_model = SuperpixelSSVM(ClassSet.from_names([names[-1], "new", names[2]]), **TINY)
    target_model.inherit(model)
    np.testing.assert_array_equal(target_model.stages.words.codebooks[0], model.stages.words.codebooks[0])
    actual, expected = (
        candidate.cnn.get_layer("cnn_scores").kernel.numpy() for candidate in (target_model, model)
    )
    np.testing.assert_array_equal(actual[:, [0, 2]], expected[:, [-1, 2]])
    actual, expected = (
        candidate.get_layer("two_tables").tables.numpy() for candidate in (target_model, model)
    )
    np.testing.assert_array_equal(actual[:, 0, 2], expected[:, -1, 2])
    with pytest.raises(UsageError, match="prepare"):
        target_model.fit(np.zeros((1, 8, 8, 3)), np.zeros((1, 8, 8)), verbose=0)


@pytest.mark.parametrize(
    "options", [{"superpixels": 0}, {"superpixels": 2001}, {"weights": "some/directory"}]
)
def test_invalid_arguments_are_rejected(options):
    with pytest.raises(UsageError, match=str(*options.values())):
        SuperpixelSSVM(THREE_CLASSES, **options)
