"""Grid models and their presets."""

from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf

import agriseg_tf as ag
from agriseg_tf.classes import FARM, ClassSet
from agriseg_tf.data import Dataset
from agriseg_tf.models.presets.dinov2 import ACCURATE
from agriseg_tf.pipeline.cached_reader import StageReader
from agriseg_tf.pipeline.preprocessing import LazyBatch, Stage, find_producer_stage
from tests.helpers.small_network import Small


def create_tiny_model(classes, family=ag.models.DeepSSVM):
    return family(classes, backbone="paper", image_size=(16, 24))


def test_paper_network_shapes_match_the_paper():
    network = ag.models.DeepSSVM(FARM, backbone="paper").get_layer("network")
    expected = {
        "conv1": (80, 160, 16),
        "conv2": (40, 80, 32),
        "conv3": (20, 40, 64),
        "dense1": (512,),
        "dense2": (2000,),
        "bottleneck": (10, 20, 10),
        "deconv1": (10, 20, 128),
        "skip1": (20, 40, 128 + 64),
        "deconv2": (20, 40, 32),
        "deconv3": (40, 80, 32),
        "skip3": (80, 160, 32 + 16),
        "unary_branch": (80, 160, 18),
        "unary": (80, 160, 18),
        "interaction_branch": (80, 160, 2 * 18**2),
        "tables": (80, 160, 2, 18, 18),
    }
    assert {name: network.get_layer(name).output.shape[1:] for name in expected} == expected
    layer, x = network.get_layer("deconv1"), tf.random.normal((1, 4, 5, 10))
    np.testing.assert_allclose(layer(x), keras.layers.Conv2DTranspose.call(layer, x), atol=1e-5)


@pytest.mark.slow
def test_fit_accepts_arrays_a_keras_optimizer_and_jit_compile(scenes):
    images, masks = (
        np.stack([getattr(frame, part)() for frame in scenes.frames("train")]) for part in ("image", "mask")
    )
    masks[:, :10] = 255
    model = create_tiny_model(scenes.classes)
    with pytest.warns(UserWarning, match="jit_compile"):
        model.compile("adam", metrics=[keras.metrics.Accuracy()], jit_compile=True)
    logs = model.fit(images, masks, batch_size=7, verbose=0).history
    assert logs["loss"][0] > 0 and logs["accuracy"] == pytest.approx(logs["pixel_accuracy"])


@pytest.mark.slow
def test_cached_features_are_computed_once_for_mixed_shapes(scenes, hub_weights, monkeypatch, tmp_path):
    monkeypatch.setenv("AGRISEG_CACHE", str(tmp_path))
    monkeypatch.setitem(
        ag.models.BACKBONES, "accurate", replace(ACCURATE, size=replace(ACCURATE.size, area=42 * 70))
    )
    frames = scenes.frames("train")[:2]
    pairs = [frames[0].image(), np.rot90(frames[1].image())], [frames[0].mask(), np.rot90(frames[1].mask())]
    data = Dataset.from_arrays(scenes.classes, train=pairs)
    first = list(ag.models.Softmax(data.classes).batches(data))
    monkeypatch.setattr(Stage, "run_unbatched", lambda *arguments: pytest.fail("encoded again"))
    for actual, expected in zip(first, ag.models.DeepSSVM(data.classes).batches(data), strict=True):
        np.testing.assert_array_equal(actual[0]["features"], expected[0]["features"])


@pytest.mark.slow
def test_bfloat16_features_are_used_for_training_only(scenes, hub_weights, monkeypatch):
    monkeypatch.setattr("agriseg_tf.models.presets.dinov2.has_native_bfloat16", lambda: True)
    model, frame = ag.models.Softmax(scenes.classes, image_size=(28, 42)), scenes.frames("val")[0]
    training_features = StageReader(model.data_loader.stages, for_training=True)(frame, ["features"])[
        "features"
    ]
    exact = find_producer_stage(model.data_loader.stages, "features").run(
        tf.constant(frame.image()[None], tf.float32)
    )
    validation_batch = next(iter(model.batches(scenes, "val")))[0]
    np.testing.assert_allclose(validation_batch["features"][0], exact["features"][0], rtol=2e-3, atol=1e-3)
    assert 1e-3 < np.abs(np.float32(training_features) - validation_batch["features"][0].numpy()).mean() < 0.1


@pytest.mark.slow
def test_large_sizes_use_tiled_attention_except_in_version_1(scenes, monkeypatch):
    monkeypatch.setattr("agriseg_tf.models.presets.dinov2._OUTPUT_BLOCKS", (1,))
    default, large = (
        ag.models.Softmax(scenes.classes, image_size=size, weights=None) for size in (None, (980, 980))
    )
    config = large.get_config() | {"version": 1}
    del config["tiled"]
    stored = ag.models.Softmax.from_config(config | {"version": 1})
    assert (default.tiled, large.tiled, stored.tiled) == (False, True, False)


def test_large_preset_uses_a_wider_encoder():
    with keras.StatelessScope(initialize_variables=False):
        size = ag.models.BACKBONES["large"].size
        stages = ag.models.BACKBONES["large"].create_stages(size)
        assert LazyBatch(stages, {"images": keras.Input((None, None, 3))})["features"].shape[-1] == 4 * 768


@pytest.mark.slow
def test_inherit_keeps_the_weights_of_common_classes():
    options = {"backbone": "fast", "image_size": (64, 64), "weights": None}
    source = ag.models.DeepSSVM(ClassSet.from_names(["sky", "soil", "crop"]), **options)
    target = ag.models.DeepSSVM(ClassSet.from_names(["crop", "person", "weed", "sky"]), **options)
    target.inherit(source)
    images = np.random.default_rng(0).uniform(0, 255, (1, 64, 64, 3))
    before, after = ({key: x.numpy() for key, x in model(images).items()} for model in (source, target))
    np.testing.assert_allclose(
        after["unary"][..., [3, 0]], before["unary"][..., [0, 2]], rtol=1e-4, atol=1e-12
    )
    np.testing.assert_allclose(after["tables"][:, 3, 0], before["tables"][:, 0, 2])


def test_hinge_noise_is_independent_of_the_batch():
    loss = ag.models.BACKBONES["fast"].loss
    masks = tf.random.stateless_uniform((3, 40, 40), (0, 0), 0, 5, tf.int32)
    noise = loss.generate_noise(masks, 5).numpy()
    np.testing.assert_array_equal(loss.generate_noise(masks[1:2], 5)[0], noise[1])
    assert np.abs(noise[0] - noise[1]).mean() > 1


@pytest.mark.parametrize(
    ("size", "stem_width", "expected"),
    [((1500, 2000), 3, (1008, 1344)), ((1500, 2000), 200, None), ((600, 800), 1, None)],
)
def test_only_thin_shapes_in_large_images_enlarge_the_working_size(size, stem_width, expected):
    mask = np.zeros(size, np.uint8)
    mask[:, np.arange(size[1]) % 401 < stem_width] = 1
    data = Dataset.from_arrays(ClassSet.from_names(["soil", "crop"]), train=([np.dstack([mask] * 3)], [mask]))
    assert ag.models.DeepSSVM.size_for(data) == expected
    assert ag.models.DeepSSVM.size_for(data, "paper") is None
    pseudo_labeled = replace(data, splits={"train": [replace(data.frames("train")[0], has_mask=False)]})
    assert ag.models.DeepSSVM.size_for(pseudo_labeled) is None


@pytest.mark.parametrize(("min_area_ratio", "expected"), [(1.0, [1, 1, 2]), (0.25, [0.5, 0.5, 2])])
def test_default_step_count_scales_with_the_square_root_of_the_working_area(
    scenes, monkeypatch, min_area_ratio, expected
):
    preset = replace(Small, size=replace(Small.size, area=256 * 256), min_area_ratio=min_area_ratio)
    monkeypatch.setitem(ag.models.BACKBONES, "fast", preset)
    data = replace(scenes, splits={"train": list(scenes.frames("train")) * 20})
    default, *others = (
        ag.models.Softmax(
            data.classes, backbone="fast", image_size=size, weights=None
        ).get_default_epoch_count(data, 1)
        for size in (None, (64, 64), (128, 128), (512, 512))
    )
    assert np.divide(others, default) == pytest.approx(expected, rel=1e-3)
