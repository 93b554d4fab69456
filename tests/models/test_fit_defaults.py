"""Common Keras usage either works or raises one clear error."""

from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf

import agriseg_tf as ag
from agriseg_tf import layers
from agriseg_tf.camera import Camera
from agriseg_tf.errors import UsageError
from tests.helpers.small_network import Small


def build_fine_tuned_network(inputs, num_classes, size):
    fine_tuned = layers.ConvNorm(4, 3, 4, name="slow")
    fine_tuned.enable_fine_tuning(0.1)
    x = fine_tuned(inputs["pixels"] / 64 - 2)
    return layers.ClassScores(num_classes, name="scores")(x), x


@pytest.fixture(scope="module", autouse=True)
def small_backbone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ag.models.BACKBONES, "fast", replace(Small, build_network=build_fine_tuned_network))
        yield


def create_model(scenes):
    return ag.models.Softmax(scenes.classes, backbone="fast", image_size=(64, 64), weights=None)


@pytest.fixture(scope="module")
def model(scenes):
    return create_model(scenes)


@pytest.fixture(scope="module")
def arrays(scenes):
    frames = scenes.frames("train")[:2]
    return np.stack([frame.image() for frame in frames]), np.stack([frame.mask() for frame in frames])


@pytest.mark.slow
def test_scaled_images_are_rejected_but_dark_images_are_accepted(model, arrays):
    images, masks = np.float32(arrays[0]), arrays[1]
    calls = model.predict, model.predict_on_batch, model.scores, lambda x: model.fit(x, masks, verbose=0)
    for call in calls:
        for scaled in (images / 255, images / 127.5 - 1):
            with pytest.raises(UsageError, match=r"^Images must run from 0 to 255.*unscaled\.$"):
                call(scaled)
    assert model.predict_on_batch(images // 128).shape == masks.shape


@pytest.mark.slow
def test_invalid_masks_channels_class_weight_and_cloning_raise_usage_errors(model, arrays):
    images, masks = arrays
    for invalid_masks in (masks / 255, masks + 100):
        with pytest.raises(UsageError, match=r"^Masks must hold integer class indices from 0 to 7"):
            model.fit(images, invalid_masks, verbose=0)
    for call in (model.predict, lambda x: model.fit(x, masks, verbose=0)):
        with pytest.raises(UsageError, match="fourth channel"):
            call(np.concatenate([images, images[..., :1]], -1))
    with pytest.raises(UsageError, match="class_frequencies"):
        model.fit(images, masks, class_weight={0: 2.0})
    with pytest.raises(UsageError, match="from_config"):
        keras.models.clone_model(model)


@pytest.mark.slow
def test_fine_tuned_layer_keeps_its_rate_multiplier_under_any_optimizer(scenes, arrays):
    model = create_model(scenes)
    model.compile(keras.optimizers.Adam(0.01))
    kernels = [model.get_layer("network").get_layer(name).kernel for name in ("slow", "scores")]
    before = [kernel.numpy() for kernel in kernels]
    model.fit(*arrays, verbose=0)
    updates = [
        np.abs(kernel.numpy() - old_kernel).max() for kernel, old_kernel in zip(kernels, before, strict=True)
    ]
    assert updates == pytest.approx([0.001, 0.01], rel=0.02)


@pytest.mark.slow
def test_callbacks_monitor_metrics_and_schedule_spans_fit(scenes, arrays):
    model, early_stopping = create_model(scenes), keras.callbacks.EarlyStopping("val_mean_iou", patience=9)
    history = model.fit(
        *arrays, validation_data=arrays, epochs=3, callbacks=[early_stopping], verbose=0
    ).history
    assert early_stopping.best == pytest.approx(max(history["val_mean_iou"]))
    assert model.optimizer._span.numpy().tolist() == [0, 3]


@pytest.mark.slow
def test_mixed_precision_policy_is_ignored_with_a_warning(scenes, arrays):
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        with pytest.warns(UserWarning, match="float32"):
            model = create_model(scenes)
        assert keras.mixed_precision.global_policy().name == "mixed_float16"
        assert np.isfinite(model.fit(*arrays, verbose=0).history["loss"]).all()
    finally:
        keras.mixed_precision.set_global_policy("float32")


@pytest.mark.slow
def test_fit_records_camera_and_training_frames(tmp_path):
    camera = Camera((48, 80), (60.0, 60.0), (40.0, 24.0), (0.01, 0.0, 0.0, 0.0))
    raw = ag.data.synthetic(3, 1, 1, size=(48, 80), seed=71)
    data, model = replace(raw, camera=camera), create_model(raw)
    before, batches = model.get_config(), model.batches(data, "train")
    assert model.get_config() == before

    model.fit(batches.take(1), verbose=0)
    model.save(tmp_path / "m.keras")
    loaded = ag.models.load(tmp_path / "m.keras")
    assert loaded.camera == camera and model.export_samples is data
    assert loaded.trained_on == {frame.image_key for frame in data.frames("train")}

    [frame] = data.frames("val")
    model.fit(frame.image()[None], frame.mask()[None], corrected=True, verbose=0)
    assert model.camera == camera and frame.image_key in model.trained_on
    unknown = 255 - frame.image()[None], frame.mask()[None]
    with pytest.raises(UsageError, match="corrected=True"):
        model.fit(*unknown, verbose=0)
    model.fit(tf.data.Dataset.from_tensors(unknown), corrected=True, verbose=0)
    assert model.camera == camera
