"""DINOv2's blocks as ONNX nodes, in float32 and int8, against the Keras model."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import agriseg_tf as ag
from agriseg_tf.errors import DataError
from agriseg_tf.export import runtime_bundle
from agriseg_tf.export.serving_graph import ServingGraph
from agriseg_tf.models.presets import dinov2
from agriseg_tf.models.weight_transfer import find_encoders
from agriseg_tf.runtime import Segmenter
from agriseg_tf.runtime.sessions import open_session

onnx_network = pytest.importorskip("agriseg_tf.export.onnx_network")
pytestmark = pytest.mark.slow


@pytest.fixture
def create_model(data, monkeypatch):
    """A function that returns a model with two random blocks, whose channels have very unequal ranges."""
    monkeypatch.setattr(dinov2, "_OUTPUT_BLOCKS", (1, 2))

    def create_random_model(**options):
        keras.utils.set_random_seed(0)
        model, rng = ag.models.Softmax(data.classes, weights=None, **options), np.random.default_rng(0)
        for weight in next(find_encoders(model)).weights:
            weight.assign(rng.normal(0, 0.02, weight.shape) * rng.lognormal(0, 0.5, weight.shape[-1]))
        return model

    return create_random_model


@pytest.mark.parametrize("tiled", [False, True])
def test_both_precisions_match_the_keras_model(create_model, images, tiled):
    # 13 rows of patches make two tiles.
    model = create_model(image_size=(182, 56), tiled=tiled)
    network = onnx_network.OnnxNetwork(
        ServingGraph(model, None, with_ops=False),
        [tf.TensorSpec((1, *images.shape[1:]), name="images")],
        lambda run_network, pixels: {"unary": run_network({"images": pixels})["unary"]},
    )
    calibration, held_out = ({"images": np.float32(image[None])} for image in images)
    expected = model(held_out["images"])["unary"].numpy()

    def compute_relative_error(onnx_model):
        (actual,) = open_session(onnx_model.SerializeToString(), 1).run(None, held_out)
        return np.std(actual - expected) / np.std(expected - expected.mean((1, 2)))

    standard_model, int8_model = network.build_float_model(), network.build_int8_model([calibration])
    assert not any(node.domain for node in standard_model.graph.node)
    assert compute_relative_error(standard_model) < 0.002
    assert compute_relative_error(network.build_float_model(use_contrib_ops=True)) < 0.002
    assert 0.002 < compute_relative_error(int8_model) < 0.15
    assert int8_model.ByteSize() < 0.4 * standard_model.ByteSize()


def test_runner_keeps_the_aspect_ratio_without_a_fixed_working_size(
    create_model, images, tmp_path, monkeypatch
):
    small_area = dinov2.replace(dinov2.ACCURATE, size=dinov2.replace(dinov2.ACCURATE.size, area=56 * 84))
    monkeypatch.setitem(ag.models.BACKBONES, "accurate", small_area)
    model = create_model()
    model.export(tmp_path, "onnx", samples=images)
    segmenter = Segmenter(tmp_path, frame_by_frame=True)
    for image in (images[0], images[1, :, :40]):
        assert np.mean(segmenter(image).labels == model.predict_on_batch(image[None])[0]) > 0.99


def test_int8_export_at_another_size_quantizes_the_network_but_not_the_solver(
    model, data, tmp_path, capsys, monkeypatch
):
    import onnx

    monkeypatch.setattr("agriseg_tf.export.quantization._MIN_CONVOLUTION_WEIGHTS", 500)
    monkeypatch.setattr(runtime_bundle, "_MIN_USEFUL_SPEEDUP", 1e6)
    exported = model.export(
        tmp_path, "onnx", precision="int8", samples=data, image_size=(64, 96), min_agreement=0.9
    )
    assert 0.9 < exported.runner.agreement.pixels < 1 and "int8 is not faster" in capsys.readouterr().err
    settings = json.loads((tmp_path / "runner/settings.json").read_text())
    assert (settings["precision"], settings["working_size"]["fixed"]) == ("int8", [64, 96])
    for name, is_quantized in ("model", True), ("runner/network", True), ("runner/decoder", False):
        op_types = {node.op_type for node in onnx.load(tmp_path / f"{name}.onnx").graph.node}
        assert ("QuantizeLinear" in op_types) == is_quantized


def test_lossy_int8_export_is_rejected(create_model, images, tmp_path, monkeypatch):
    monkeypatch.setattr("agriseg_tf.export.onnx_int8_transformer._MAX_SIGNED", 0.4)
    model = create_model(image_size=(56, 56))
    model.temperature = 1e-3
    with pytest.raises(DataError, match="int8 is too lossy for this model"):
        model.export(tmp_path, "onnx", precision="int8", samples=images)
    assert not any(tmp_path.iterdir())
