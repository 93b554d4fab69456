import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import agriseg_tf as ag
from agriseg_cli.main import main
from agriseg_tf.errors import UsageError
from agriseg_tf.export import saved_model

pytestmark = pytest.mark.slow

C_EXAMPLE = Path(__file__).parents[2] / "examples" / "label_photo.c"


@pytest.fixture(scope="module")
def version_directory(run_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("serving")
    assert main(["export", str(run_directory), "-o", str(directory)]) == 0
    return directory / "1"


@pytest.fixture(scope="module")
def signatures(version_directory):
    loaded = tf.saved_model.load(str(version_directory))
    yield loaded.signatures


@pytest.fixture(scope="module")
def biased_model(run_directory):
    model = ag.models.load(run_directory)
    model.set_class_bias({"person": 3})
    return model


@pytest.fixture(scope="module")
def op_export(biased_model, tmp_path_factory):
    return biased_model.export(tmp_path_factory.mktemp("with_op"), solver="op")


def test_any_batch_and_size_agree_with_predict(model, signatures, images):
    large_image = np.asarray(Image.fromarray(images[0]).resize((1920, 1080)))[None]
    for batch in (images, large_image):
        labels = signatures["serving_default"](images=batch)["labels"].numpy()
        assert labels.dtype == np.int32 and np.mean(labels == model.predict_on_batch(batch)) >= 0.995


def test_scores_are_highest_at_the_labels_and_confidence_matches_predict(model, signatures, images):
    outputs = {name: tensor.numpy() for name, tensor in signatures["scores"](images=images).items()}
    np.testing.assert_allclose(outputs["scores"].sum(-1), 1, atol=1e-5)
    assert np.mean(outputs["scores"].argmax(-1) == outputs["labels"]) > 0.9995
    np.testing.assert_array_equal(
        signatures["confidence"](images=images)["confidence"], outputs["confidence"]
    )
    assert np.abs(outputs["confidence"] - model.predictor(images).confidence).mean() < 0.001


def test_black_frame_has_zero_confidence(signatures, images):
    confidence = signatures["confidence"](images=np.stack([images[0], 0 * images[0]]))["confidence"].numpy()
    assert confidence[0].min() > 0 and not confidence[1].any()


def test_classes_are_an_asset(version_directory, data):
    entries = json.loads((version_directory / "assets" / "classes.json").read_text())["classes"]
    classes = ag.classes.ClassSet.from_config(entries)
    assert (classes.names, classes.roles) == (data.classes.names, data.classes.roles)
    assert [entry["index"] for entry in entries] == list(range(len(entries)))


def test_warm_up_requests_parse_as_tensorflow_serving_messages(version_directory, signatures):
    messages = pytest.importorskip("tensorflow_serving.apis.prediction_log_pb2")
    records = tf.data.TFRecordDataset(str(version_directory / "assets.extra" / "tf_serving_warmup_requests"))
    requests = [messages.PredictionLog.FromString(record.numpy()).predict_log.request for record in records]
    assert {request.model_spec.signature_name for request in requests} == set(signatures)
    for request in requests:
        inputs = {name: tf.constant(tf.make_ndarray(proto)) for name, proto in request.inputs.items()}
        assert signatures[request.model_spec.signature_name](**inputs)["labels"].shape == (1, 96, 128)


def test_saved_model_cli_runs_it_without_this_package(
    version_directory, signatures, images, run_isolated, tmp_path
):
    np.save(tmp_path / "images.npy", images)
    options = ["--tag_set=serve", "--signature_def=serving_default", f"--inputs=images={tmp_path}/images.npy"]
    program = Path(sys.executable).with_name("saved_model_cli")
    run_isolated(program, "run", f"--dir={version_directory}", *options, f"--outdir={tmp_path}")
    expected = signatures["serving_default"](images=images)["labels"]
    np.testing.assert_array_equal(np.load(tmp_path / "labels.npy"), expected)


def test_c_example_runs_it_with_and_without_the_op(
    version_directory, signatures, op_export, model, biased_model, images, run_isolated, tmp_path
):
    if not shutil.which("cc") or sys.platform != "linux":
        pytest.skip("needs a C compiler on Linux")
    library_directory, program, labels_path = (
        tf.sysconfig.get_lib(),
        tmp_path / "label_photo",
        tmp_path / "labels.pgm",
    )
    libraries = [
        "-l:libtensorflow_cc.so.2",
        "-l:libtensorflow_framework.so.2",
        f"-Wl,-rpath,{library_directory}",
    ]
    flags = ["-Wall", "-Werror", f"-I{tf.sysconfig.get_include()}", f"-L{library_directory}"]
    run_isolated("cc", C_EXAMPLE, "-o", program, *flags, *libraries)
    # Stored upside down, with an EXIF orientation that restores it.
    exif, image_path = Image.Exif(), tmp_path / "image.png"
    exif[0x0112] = 3
    Image.fromarray(images[0, ::-1, ::-1]).save(image_path, exif=exif)

    def run_example(model_directory, *op_library):
        run_isolated(program, model_directory, image_path, labels_path, *op_library)
        return np.asarray(Image.open(io.BytesIO(labels_path.read_bytes())))[None]

    expected = signatures["serving_default"](images=images[:1])["labels"]
    np.testing.assert_array_equal(run_example(version_directory), expected)
    op_labels = run_example(op_export.path, op_export.path / "libagriseg_ops.so")
    np.testing.assert_array_equal(op_labels, biased_model.predict_on_batch(images[:1]))
    assert np.sum(op_labels == 0) > np.sum(model.predict_on_batch(images[:1]) == 0)


def test_op_export_equals_predict_on_the_runs_frames(op_export):
    assert op_export.agreement.pixels == 1 and op_export.loss == (0, 0)
    assert op_export.frame_count == 3 and not op_export.synthetic


def test_per_edge_tables_require_the_op(data, tmp_path):
    model = ag.models.DeepSSVM(data.classes, backbone="paper", image_size=(16, 16))
    with pytest.raises(UsageError, match="solver='op'"):
        model.export(tmp_path)
    assert not any(tmp_path.iterdir())


def test_versions_increment_and_only_a_model_is_replaced(tmp_path):
    assert saved_model.get_version_directory(tmp_path / "new", overwrite=True).name == "1"
    for name in ("9", "10"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "saved_model.pb").touch()
    assert [saved_model.get_version_directory(tmp_path, overwrite).name for overwrite in (False, True)] == [
        "11",
        "10",
    ]
    (tmp_path / "2026").mkdir()
    assert saved_model.get_version_directory(tmp_path, overwrite=True).name == "2027"
