"""The TensorBoard callback."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import agriseg_tf as ag
from agriseg_tf.callbacks import pairwise_plots, tensorboard
from agriseg_tf.callbacks.sample_predictions import select_sample_frames
from agriseg_tf.energies import Energies
from agriseg_tf.errors import UsageError
from agriseg_tf.models import BACKBONES
from tests.helpers.small_network import Small

FIGURE_TAGS = {"frames/predictions", "confusion/recall", "confusion/precision"}
EDGE_TAGS = {f"edges/{name}" for name in ("hinge", "pixels_changed", "solver_ms", "strengths", "tables")}


@pytest.fixture
def data(monkeypatch, tmp_path):
    monkeypatch.setenv("AGRISEG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(BACKBONES, "fast", Small)
    return ag.data.synthetic(4, 3, 1, size=(64, 64))


def read_events(directory):
    """Return each tag's value at each step."""
    reader = EventAccumulator(str(directory), {"tensors": 0}).Reload()
    return {
        tag: {event.step: tf.make_ndarray(event.tensor_proto) for event in reader.Tensors(tag)}
        for tag in reader.Tags()["tensors"]
    }


@pytest.mark.slow
def test_fit_logs_metrics_per_run_and_figures_at_the_end(data, tmp_path):
    model = ag.models.DeepSSVM(data.classes, backbone="fast", image_size=(64, 64), weights=None)
    history = model.fit(
        model.batches(data, "train"),
        validation_data=model.batches(data, "val"),
        epochs=3,
        validation_freq=[1, 3],
        shuffle=False,
        verbose=0,
        callbacks=[ag.callbacks.TensorBoard(tmp_path)],
    ).history
    train, validation = read_events(tmp_path / "train"), read_events(tmp_path / "validation")

    assert train["epoch/loss"] == pytest.approx(dict(enumerate(history["loss"], 1)))
    assert validation["epoch/loss"] == pytest.approx(dict(zip((1, 3), history["val_loss"], strict=True)))
    for run, key in ((train, "mean_iou"), (validation, "val_mean_iou")):
        ious = [steps[3] for tag, steps in run.items() if tag.startswith("iou/")]
        assert np.mean(ious) == pytest.approx(history[key][-1], abs=1e-6)
    assert all(3 in validation[tag] for tag in FIGURE_TAGS | EDGE_TAGS)
    assert validation["edges/hinge"][3] > 0


@pytest.mark.slow
def test_arrays_without_validation_get_figures(data, tmp_path):
    classes = ag.classes.ClassSet.from_names(["<b>x</b>", "$a$", "=1+1", "é/ü", *"abcd"])
    model = ag.models.Softmax(classes, backbone="fast", image_size=(64, 64), weights=None)
    images = np.stack([frame.image() for frame in data.frames("train")])
    masks = np.broadcast_to(np.arange(64, dtype=np.uint8) % 4, images.shape[:3])[..., None]
    model.fit(images, masks, batch_size=2, verbose=0, callbacks=[ag.callbacks.TensorBoard(tmp_path / "logs")])

    tags = set(read_events(tmp_path / "logs" / "train"))
    assert tags >= FIGURE_TAGS and not tags & EDGE_TAGS
    assert {tag for tag in tags if tag.startswith("iou/")} == {f"iou/{name}" for name in classes.names[:4]}
    assert not (tmp_path / "logs" / "validation").exists()


def test_sample_frames_are_evenly_spaced_and_generators_are_not_consumed():
    numbers = np.arange(41)
    pipeline = tf.data.Dataset.from_tensor_slices((numbers, numbers)).batch(4)
    for source in ((numbers, numbers), (pipeline, None), pipeline):
        assert [inputs.numpy().tolist() for inputs, _ in select_sample_frames(source)] == [[0], [20], [40]]
    generator = iter(pipeline.as_numpy_iterator())
    assert select_sample_frames((generator, None)) == [] and next(generator)[0][0] == 0


def test_time_budget_limits_a_recurring_task(monkeypatch):
    now = spent = 0.0
    monkeypatch.setattr(tensorboard, "time", type("Clock", (), {"monotonic": lambda: now}))
    budget = tensorboard._TimeBudget(0.04, expected_seconds=1)
    for _ in range(1000):
        now += 1
        if budget.is_due():
            with budget:
                now, spent = now + 3, spent + 3
    assert 0.035 < spent / now <= 0.04


def test_edge_strengths_agree_between_shared_and_per_edge_tables():
    rng = np.random.default_rng(0)
    tables, weights = rng.random((2, 4, 4)), rng.random((1, 3, 5, 2, 2))
    from_shared_tables = pairwise_plots.compute_edge_strengths(Energies(None, tables, weights))
    per_edge_tables = np.tensordot(weights, tables, 1)
    diagonal = np.eye(4, dtype=bool)
    np.testing.assert_allclose(
        from_shared_tables,
        (per_edge_tables[0][..., ~diagonal].mean(-1) - per_edge_tables[0][..., diagonal].mean(-1)).mean(-1),
    )
    np.testing.assert_allclose(
        from_shared_tables, pairwise_plots.compute_edge_strengths(Energies(None, per_edge_tables))
    )


def test_foreign_model_is_referred_to_the_keras_callback(tmp_path):
    callback = ag.callbacks.TensorBoard(tmp_path)
    callback.set_model(keras.Sequential())
    with pytest.raises(UsageError, match=r"keras\.callbacks\.TensorBoard"):
        callback.on_train_begin()
