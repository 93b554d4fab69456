"""Training, teaching, evaluating, predicting and exporting with named bands."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest

from agriseg_tf import data, evaluation, models, teaching, training
from agriseg_tf.camera import Camera
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.inference.undistortion import undistort_images
from agriseg_tf.layers.bands import normalize_bands
from agriseg_tf.media.raster import open_raster
from agriseg_tf.models.weight_transfer import get_weighted_layers
from agriseg_tf.pipeline.cached_reader import StageReader
from agriseg_tf.prediction import Stream, predict_files
from agriseg_tf.runtime import Segmenter

pytestmark = pytest.mark.slow


def test_graph_and_numpy_normalize_identically(dataset, create_frame):
    image = create_frame(0)[0].astype(np.float32)
    image[0, :4, 3] = np.nan, np.inf, -3.4e38, 1e6
    expected = dataset.bands.normalize_image(image)
    assert expected[0, :4, 3].tolist() == [0, 0, 0, 510]
    np.testing.assert_allclose(normalize_bands(image[None], dataset.bands)[0], expected, atol=1e-3)


@pytest.mark.parametrize("band_count", [1, 5])
def test_undistortion_keeps_reflectances(band_count):
    camera = Camera.load("gopro-hero3")
    image = np.tile(np.linspace(0, 1, 64, dtype=np.float32)[:, None], (36, 1, band_count))
    actual = undistort_images(image[None], camera, to_integers=False)[0]
    np.testing.assert_allclose(actual, camera.undistort_image(image), atol=1e-3)


def test_model_learns_from_a_band_beside_the_encoder(model, dataset):
    report = evaluation.evaluate(model, dataset)
    assert model.bands == dataset.bands and report.mean_iou > 0.85
    assert dataset.bands.describe_view() in report.notes


def test_report_renders_the_view(model, dataset, tmp_path):
    evaluation.save(evaluation.evaluate(model, dataset), tmp_path / "report")
    assert dataset.bands.describe_view() in (tmp_path / "report/report.html").read_text()


def test_frozen_encoder_gets_the_view_and_inherits_from_rgb(dataset):
    options = {"image_size": (28, 42), "weights": None}
    rgb_model = models.Softmax(dataset.classes, **options)
    encoder = get_weighted_layers(rgb_model)["dinov2"]
    encoder.patch_kernel.assign(np.random.default_rng(0).normal(size=encoder.patch_kernel.shape))
    band_model = models.Softmax(dataset.classes, bands=dataset.bands, **options)
    band_model.inherit(rgb_model)
    frame = dataset.frames("train")[0]
    expected, actual = (
        StageReader(member.data_loader.stages)(source, ["features"])["features"]
        for member, source in ((rgb_model, frame.to_rgb()), (band_model, frame))
    )
    assert expected.std() > 0.5 and np.abs(actual - expected).mean() < 0.05
    assert np.isfinite(band_model.fit(band_model.batches(dataset), verbose=0).history["loss"][0])


def test_wrong_arrays_are_refused(model, create_frame):
    image = create_frame(0)[0]
    for predict in (lambda array: model.predictor(array[None]), Stream(model)):
        with pytest.raises(UsageError, match="4 bands in the last axis: red, green, blue, nir"):
            predict(image[..., :3])
        with pytest.raises(UsageError, match="are 16-bit"):
            predict(image.astype(np.uint8))


def test_wrong_datasets_are_refused(model, dataset, classes, create_frame, tmp_path):
    image, mask = create_frame(0)
    rgb_data = data.Dataset.from_arrays(classes, test=([image[..., :3].astype(np.uint8)], [mask]))
    with pytest.raises(DataError, match="Add nir"):
        evaluation.evaluate(model, rgb_data)
    with pytest.raises(DataError, match=r"bands=data\.bands"):
        models.Softmax(classes, backbone="paper", image_size=(16, 16)).batches(dataset)
    with pytest.raises(UsageError, match="takes only 8-bit RGB"):
        training.train(dataset, tmp_path / "run", training.Settings(model="autoencoder"))


def test_band_teacher_labels_unlabelled_frames(model, root, create_frame):
    for path in root.glob("train/masks/*"):
        path.unlink()
    frame = teaching.taught(data.load(root, classes=model.classes), model).frames("train")[0]
    assert np.mean(frame.mask() == create_frame(0)[1]) > 0.9
    with pytest.raises(UsageError, match="`footage` is read as 8-bit RGB"):
        teaching.taught(data.load(root, classes=model.classes), model, root)


def test_rgb_teacher_teaches_a_band_student(dataset):
    options = {"backbone": "paper", "image_size": (16, 16)}
    taught_data = teaching.taught(dataset, models.Softmax(dataset.classes, **options))
    student = models.Softmax(dataset.classes, bands=dataset.bands, **options)
    inputs, _ = next(iter(student.batches(taught_data)))
    assert inputs["pixels"].shape[-1] == 4 and "teacher" in inputs


def test_predict_groups_files_and_names_incomplete_frames(model, root, create_frame, tmp_path):
    (root / "test/images/f9_nir.png").unlink()
    summary = predict_files(model, root / "test/images", tmp_path / "labels", overlay=True)
    assert summary.frame_count == 1 and "f9_rgb.png has no file for the bands: nir" in summary.errors[0]
    assert np.mean(data.read_mask(tmp_path / "labels/f8.png", model.classes) == create_frame(8)[1]) > 0.9
    assert cv2.imread(tmp_path / "labels/f8_overlay.jpg") is not None
    assert summary.warnings == [model.bands.describe_view()]


@pytest.mark.parametrize("is_split", [False, True])
def test_predict_labels_geotiff_files(model, create_frame, write_geotiff, tmp_path, monkeypatch, is_split):
    image, mask = create_frame(8)
    image[:4] = 0
    if is_split:
        monkeypatch.setattr(
            model, "bands", replace(model.bands, patterns=("*_rgb.tif",) * 3 + ("*_nir.tif",))
        )
        parts = {"field_rgb.tif": image[..., :3], "field_nir.tif": image[..., 3:]}
    else:
        parts = {"field.tif": image}
    paths = [write_geotiff(tmp_path / name, part, nodata=0) for name, part in parts.items()]
    assert not predict_files(model, paths, tmp_path / "labels", overlay=True, image_size=(64, 96)).errors
    with open_raster(tmp_path / "labels/field.tif") as raster:
        labels = raster.dataset.read(1)
    assert (labels[:4] == 255).all() and np.mean(labels[4:] == mask[4:]) > 0.9


@pytest.mark.parametrize("format", ["savedmodel", "litert", "onnx"])
def test_export_takes_raw_bands(model, create_frame, tmp_path, format):
    result = model.export(tmp_path / "export", format, verbose=False, min_agreement=0.98)
    assert not result.synthetic
    metadata = json.loads(next((tmp_path / "export").rglob("classes.json")).read_text())
    assert metadata["bands"] == model.bands.get_config()
    if format == "onnx":
        segmenter, (image, mask) = Segmenter(tmp_path / "export"), create_frame(8)
        with_nodata = image.astype(np.float32)
        with_nodata[0, 0] = np.nan
        for time, frame in enumerate((image, with_nodata)):
            assert np.mean(segmenter(frame, time / 10).labels == mask) > 0.9
        with pytest.raises(ValueError, match="red, green, blue, nir"):
            segmenter(image[..., :3])
