"""Importing a GeoTIFF with a mask or with GeoJSON polygons."""

import json
import re
from itertools import product

import numpy as np
import pytest
import rasterio.warp

from agriseg_tf.data import load
from agriseg_tf.data.importers import import_dataset
from agriseg_tf.errors import DataError, UsageError
from tests.helpers.raster_factory import CRS, TRANSFORM, write_geotiff

SIZE = 200, 600


@pytest.fixture
def image_path(tmp_path):
    pixels = np.random.default_rng(0).integers(1, 256, (*SIZE, 3), np.uint8)
    pixels[:20] = 0
    return write_geotiff(tmp_path / "source/field.tif", pixels, nodata=0)


def assemble_masks(directory):
    """Return each pixel's class name, or "", and its split, from the positions in the tiles' names."""
    data, names, splits = load(directory), np.full(SIZE, "", object), np.full(SIZE, "", object)
    for split, frames in data.splits.items():
        for frame in frames:
            top, left = map(int, re.search(r"_y(\d+)_x(\d+)", frame.name).groups())
            rows, columns = np.nonzero((mask := frame.mask()) != 255)
            names[rows + top, columns + left] = np.take(data.classes.names, mask[rows, columns])
            splits[rows + top, columns + left] = split
            assert frame.metadata.ground_resolution == pytest.approx(0.01, rel=1e-3)
    return names, splits


def write_polygons(path, boxes, crs="OGC:CRS84", key="class"):
    features = []
    for name, (top, left, bottom, right) in boxes:
        xs, ys = rasterio.transform.xy(
            TRANSFORM, [top, top, bottom, bottom, top], [left, right, right, left, left], offset="ul"
        )
        ring = np.transpose(rasterio.warp.transform(CRS, crs, xs, ys)).tolist()
        geometry = {"type": "Polygon", "coordinates": [ring]}
        features.append({"type": "Feature", "properties": {key: name, "fid": 1}, "geometry": geometry})
    member = (
        {"crs": {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::32632"}}} if crs == CRS else {}
    )
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features, **member}))
    return path


@pytest.mark.parametrize("mask_pixel_size", [1, 2])
def test_mask_is_cut_into_splits_that_do_not_touch(image_path, tmp_path, mask_pixel_size):
    ids = np.random.default_rng(1).integers(0, 2, (20, 60), np.uint8).repeat(10, 0).repeat(10, 1)
    transform = TRANSFORM @ rasterio.Affine.scale(mask_pixel_size)
    write_geotiff(
        tmp_path / "source/mask.tif", ids[::mask_pixel_size, ::mask_pixel_size], transform=transform
    )
    (tmp_path / "source/classes.csv").write_text("id,name\n0,soil\n1,weed\n")
    assert import_dataset(tmp_path / "source", tmp_path / "data").format == "geotiff"
    names, splits = assemble_masks(tmp_path / "data")
    is_used = names != ""
    assert not is_used[:20].any() and is_used[20:].mean() > 0.94
    assert (names == np.take(["soil", "weed"], ids))[is_used].all()
    columns = {split: np.flatnonzero((splits == split).any(0)) for split in ("train", "val", "test")}
    for first, second in product(columns, repeat=2):
        assert first == second or np.abs(columns[first][:, None] - columns[second]).min() > 16
    assert 0.12 < (splits == "test").sum() / is_used.sum() < 0.18


@pytest.mark.parametrize("crs", ["OGC:CRS84", CRS])
def test_polygons_are_rasterized_with_nested_ones_on_top(image_path, tmp_path, crs):
    boxes = [("weed", (50, 120, 60, 140)), ("crop", (0, 100, 150, 300)), ("crop", (0, 700, 9, 709))]
    polygons = write_polygons(tmp_path / "a.geojson", boxes, crs)
    result = import_dataset(image_path, tmp_path / "data", masks=polygons, unlabelled="soil", split="train")
    expected = np.full(SIZE, "soil", object)
    expected[:150, 100:300], expected[50:60, 120:140], expected[:20] = "crop", "weed", ""
    np.testing.assert_array_equal(assemble_masks(tmp_path / "data")[0], expected)
    assert any("1 outside the raster" in note for note in result.notes)


def test_ambiguous_polygons_are_refused(image_path, tmp_path):
    polygons = write_polygons(tmp_path / "a.geojson", [("crop", (30, 0, 90, 500))], key="species")
    with pytest.raises(UsageError, match="fid, species"):
        import_dataset(image_path, tmp_path / "data", masks=polygons)
    with pytest.raises(UsageError, match="uncovered"):
        import_dataset(image_path, tmp_path / "data", masks=polygons, class_property="species")
    with pytest.raises(DataError, match="No polygon"):
        import_dataset(
            image_path, tmp_path / "data", masks=write_polygons(polygons, [("crop", (0, 700, 9, 709))])
        )
    assert not (tmp_path / "data").exists()


def test_append_refuses_another_ground_resolution(image_path, tmp_path):
    polygons = write_polygons(tmp_path / "a.geojson", [("crop", (30, 0, 90, 500))])
    import_dataset(polygons, tmp_path / "data", images=image_path, unlabelled="soil")
    coarse = write_geotiff(
        tmp_path / "b.tif", np.ones((*SIZE, 3), np.uint8), transform=TRANSFORM @ rasterio.Affine.scale(2)
    )
    with pytest.raises(DataError, match="m per pixel"):
        import_dataset(coarse, tmp_path / "data", masks=polygons, unlabelled="soil", append=True)


@pytest.mark.parametrize(("dtype", "band_count"), [("f4", 5), ("f4", 1), ("u2", 3), ("u2", 4)])
def test_other_bands_keep_their_raw_values(tmp_path, dtype, band_count):
    rng = np.random.default_rng(0)
    samples = rng.uniform(0, 4095, (*SIZE, band_count)).astype(dtype)
    image_path = write_geotiff(tmp_path / "a.tif", samples)
    mask_path = write_geotiff(tmp_path / "mask.tif", rng.integers(0, 2, SIZE, np.uint8))
    import_dataset(image_path, tmp_path / "data", masks=mask_path)
    data = load(tmp_path / "data")
    assert len(data.bands) == band_count and (data.bands.names[0] == "red") == (band_count == 3)
    np.testing.assert_array_equal(data.frames("train")[0].image(), samples[:128, :128])
    assert not import_dataset(image_path, tmp_path / "data", masks=mask_path, append=True).frames
