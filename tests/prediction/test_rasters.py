"""`predict` on GeoTIFF files and on large images."""

import json

import numpy as np
import pytest
import rasterio

import agriseg_tf as ag
from agriseg_tf.data import read_mask, write_image
from agriseg_tf.errors import UsageError
from agriseg_tf.inference import tile_network
from agriseg_tf.prediction import predict_files
from tests.helpers.raster_factory import CRS, TRANSFORM, BrightestBandNetwork, write_geotiff

pytestmark = pytest.mark.slow

LABELS = np.random.default_rng(0).integers(0, 3, (10, 15), np.uint8).repeat(10, 0).repeat(10, 1)
IMAGE = np.eye(3, dtype=np.uint8)[LABELS] * 200


@pytest.fixture(scope="module")
def model(scenes):
    return ag.models.DeepSSVM(scenes.classes, backbone="paper", image_size=(32, 40))


@pytest.fixture
def network(monkeypatch):
    network = BrightestBandNetwork()
    monkeypatch.setattr(tile_network, "ModelTileNetwork", lambda *_: network)
    return network


def test_labels_keep_the_grid_and_transparent_pixels_are_void(model, network, tmp_path):
    pixels = np.dstack([IMAGE, np.full(LABELS.shape, 255, np.uint8)])
    pixels[:, :50, 3] = 0
    path = write_geotiff(tmp_path / "field.tif", pixels, photometric="rgb", alpha="yes")
    summary = predict_files(model, path, tmp_path / "out", measure="cover", overlay=True)
    assert (summary.frame_count, summary.errors, summary.warnings) == (1, [], [])
    with rasterio.open(tmp_path / "out/field.tif") as dataset:
        assert (dataset.crs, dataset.transform, dataset.nodata) == (CRS, TRANSFORM, 255)
        assert dataset.profile["tiled"] and dataset.profile["compress"] == "deflate"
        ids = dataset.read(1)
    np.testing.assert_array_equal(ids, np.where(pixels[..., 3], np.take(model.classes.ids, LABELS), 255))
    record = json.loads((tmp_path / "out/measurements.jsonl").read_text())
    name, pixel_count = model.classes.names[1], (LABELS[:, 50:] == 1).sum()
    assert record["cover_area"][name] == pytest.approx(pixel_count * 1e-4) and record["unit"] == "metre"
    assert record["cover"][name] == pytest.approx(pixel_count / 10_000)
    assert (tmp_path / "out/field_overlay.jpg").is_file()


def test_one_tile_gets_the_labels_of_predict(model, tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (32, 40, 3), np.uint8)
    predict_files(model, write_geotiff(tmp_path / "a.tif", image), tmp_path / "out")
    labels = read_mask(tmp_path / "out/a.tif", model.classes)
    np.testing.assert_array_equal(labels, model.predict_on_batch(image[None])[0])


def test_raster_is_resampled_to_the_stored_ground_resolution(model, network, tmp_path, monkeypatch):
    monkeypatch.setattr(model, "frame_size", (32, 40))
    monkeypatch.setattr(model, "ground_resolution", 0.025)
    restored = model.from_config(json.loads(json.dumps(model.get_config())))
    predict_files(restored, write_geotiff(tmp_path / "a.tif", IMAGE), tmp_path / "out")
    [tile] = network.tiles
    np.testing.assert_array_equal(tile[2:40:4, 2:60:4], IMAGE[::10, ::10])
    np.testing.assert_array_equal(read_mask(tmp_path / "out/a.tif", model.classes), LABELS)


def test_truncated_raster_is_named_and_leaves_no_file(model, network, tmp_path):
    path = write_geotiff(tmp_path / "a.tif", IMAGE)
    path.write_bytes(path.read_bytes()[:30_000])
    [error] = predict_files(model, path, tmp_path / "out").errors
    assert "a.tif cannot be read" in error
    assert not list(tmp_path.glob("out/**/*.tif"))


def test_large_image_is_tiled_on_request_and_otherwise_warns(model, network, tmp_path, monkeypatch):
    monkeypatch.setattr(model, "frame_size", (32, 40))
    write_image(tmp_path / "a.png", IMAGE)
    [warning] = predict_files(model, tmp_path / "a.png", tmp_path / "shrunk").warnings
    assert "factor of 3.4" in warning and "tile=True" in warning
    assert not predict_files(model, tmp_path / "a.png", tmp_path / "out", tile=True, measure="cover").warnings
    np.testing.assert_array_equal(read_mask(tmp_path / "out/a.png", model.classes), LABELS)
    with pytest.raises(UsageError, match="labelled in tiles"):
        predict_files(model, tmp_path / "a.png", tmp_path / "other", tile=True, alternatives=2)
