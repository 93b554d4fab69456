"""Reading and writing GeoTIFF files."""

import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import rasterio.shutil

from agriseg_tf.classes import ClassSet
from agriseg_tf.data import read_image, read_mask
from agriseg_tf.errors import DataError
from agriseg_tf.media.raster import is_geotiff, open_raster
from agriseg_tf.media.raster.writer import open_label_raster
from tests.helpers.raster_factory import write_geotiff

PIXELS = np.full((32, 48, 3), (200, 60, 20), np.uint8)


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (PIXELS * np.uint16(257), {"interleave": "band", "compress": "deflate"}),
        (PIXELS * np.uint16(16), {"nbits": 12}),
        (PIXELS, {"compress": "webp", "webp_lossless": True, "tiled": True}),
        (PIXELS, {"bigtiff": "yes", "compress": "zstd"}),
    ],
)
def test_read_image_decodes_as_gdal_does(tmp_path, pixels, options):
    path = write_geotiff(tmp_path / "a.tif", pixels, **options)
    assert is_geotiff(path)
    np.testing.assert_array_equal(read_image(path), PIXELS)


@pytest.mark.parametrize(("dtype", "nodata"), [("f4", np.nan), ("f4", -9999), ("u2", 65535), ("u1", 9)])
def test_nodata_in_a_mask_is_void(tmp_path, dtype, nodata):
    path = write_geotiff(tmp_path / "a.tif", np.array([[0, 1, nodata]], dtype), nodata=nodata)
    assert read_mask(path, ClassSet.from_names(["a", "b"])).tolist() == [[0, 1, 255]]


def test_integer_nodata_applies_only_where_all_bands_have_it(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", np.array([[[0, 0, 0], [9, 0, 0]]], np.uint8), nodata=0)
    with open_raster(path) as raster:
        assert raster.read_rgb()[1].tolist() == [[False, True]]


@pytest.mark.parametrize(
    ("crs", "pixel_size", "origin", "expected"),
    [
        ("EPSG:32632", 0.01, (500_000, 5_000_000), 0.01),
        ("EPSG:2263", 1, (1_000_000, 200_000), 0.3048),
        ("EPSG:3857", 1, (0, 8_399_738), 0.5),
        ("EPSG:4326", 1e-6, (9, 0), 0.111),
    ],
)
def test_ground_resolution_is_in_true_metres(tmp_path, crs, pixel_size, origin, expected):
    transform = rasterio.Affine(pixel_size, 0, origin[0], 0, -pixel_size, origin[1])
    with open_raster(write_geotiff(tmp_path / "a.tif", PIXELS, crs=crs, transform=transform)) as raster:
        assert raster.ground_resolution == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize(("class_id", "nodata"), [(3, 255), (300, 255), (255, 65535)])
def test_gdal_reads_the_names_and_colors_of_labels(tmp_path, class_id, nodata):
    classes, path = (
        ClassSet([(0, "soil", (9, 8, 7)), (class_id, "<R&ü>", (1, 200, 3))]),
        tmp_path / "labels.tif",
    )
    with (
        open_raster(write_geotiff(tmp_path / "a.tif", np.zeros((600, 600), np.uint8))) as source,
        open_label_raster(path, source, classes) as write_labels,
    ):
        write_labels((slice(0, 1), slice(1, 4)), np.array([[0, 1, 255]], np.uint8))
    with rasterio.open(path) as dataset:
        assert dataset.read(1)[0, :4].tolist() == [nodata, 0, class_id, nodata]
        assert dataset.read(1)[-1, -1] == dataset.nodata == nodata
        assert dataset.colormap(1)[class_id] == (1, 200, 3, 255)
    rasterio.shutil.copy(path, tmp_path / "labels.vrt", driver="VRT")
    assert ElementTree.parse(tmp_path / "labels.vrt").findall(".//Category")[class_id].text == "<R&ü>"


def test_missing_extra_is_named(tmp_path, monkeypatch):
    path = write_geotiff(tmp_path / "a.tif", PIXELS)
    monkeypatch.delitem(sys.modules, "agriseg_tf.media.raster.reader")
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(DataError, match=r"a\.tif.*\[geo\]"):
        read_image(path)
