"""Reading datasets with named bands."""

import json
import re
from pathlib import Path

import cv2
import numpy as np
import pytest

from agriseg_tf import data
from agriseg_tf.data.bands import create_band_set, measure_ranges
from agriseg_tf.errors import DataError
from agriseg_tf.labeling import AnnotationStore
from agriseg_tf.media.band_files import group_band_files, read_band_image
from agriseg_tf.runtime.bands import BandSet


@pytest.mark.parametrize(
    ("names", "expected_channels"),
    [
        ("blue green red nir", "red green blue nir"),
        ("nir red", "red nir red"),
        ("green red rededge nir", "red green red rededge nir"),
        ("thermal", "thermal thermal thermal"),
        ("a b nir c", "a nir b c"),
    ],
)
def test_view_keeps_color_bands_in_their_channels(names, expected_channels):
    bands = create_band_set(names.split())
    assert [bands.names[index] for index in bands.channel_indices] == expected_channels.split()


def test_load_keeps_all_12_bits_and_the_band_order(dataset, create_frame):
    frame = dataset.frames("test")[0]
    np.testing.assert_array_equal(frame.image(), create_frame(8)[0])
    assert Path(frame.name).stem == "f8" and not dataset.notes
    assert dataset.bands.names == ("red", "green", "blue", "nir")


def test_ranges_come_from_train_only_and_color_bands_share_one(root):
    cv2.imwrite(root / "test/images/f8_nir.png", np.full((64, 96), 60_000, np.uint16))
    red, green, blue, nir = data.load(root).bands.ranges
    assert red == green == blue
    np.testing.assert_allclose([red, nir], [(900, 1500), (900, 3500)], atol=5)


def test_8_bit_color_is_not_rescaled_and_nodata_is_not_measured():
    image = np.float32([[[10, 20, 30, 0.25], [40, 50, 60, 0.5], [70, 80, 90, np.nan]]])
    bands = BandSet(("red", "green", "blue", "ndvi"), ("",) * 4, ("8-bit",) * 3 + ("floating-point",))
    bands = measure_ranges(bands, [lambda: image])
    np.testing.assert_array_equal(bands.render_view(image), image[..., :3])
    assert bands.normalize_image(image)[0, :, 3].tolist() == [0, 255, 0]


def test_files_of_a_frame_may_differ_only_in_their_suffix(root, create_frame):
    for path in list(root.glob("*/images/*")):
        stem, _, band = path.stem.partition("_")
        cv2.imwrite(
            path.with_name(stem + (".tif" if band == "nir" else ".png")),
            cv2.imread(path, cv2.IMREAD_UNCHANGED),
        )
        path.unlink()
    (root / "bands.csv").write_text("name,pattern\nred,\ngreen,\nblue,\nnir,*.tif\n")
    np.testing.assert_array_equal(data.load(root).frames("train")[0].image(), create_frame(0)[0])


def test_several_wildcards_form_the_stem():
    paths = [Path("0001_nir_crop.png"), Path("0001_red_crop.png"), Path("0001_ndvi_crop.png")]
    frames, unmatched = group_band_files(
        paths, create_band_set(["nir", "red"], ["*_nir_*.png", "*_red_*.png"]), []
    )
    assert list(frames) == [Path("0001_crop.png")] and unmatched == paths[2:]


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (None, "f3_rgb.png has no file for the bands: nir"),
        (np.ones((64, 96), np.uint8), "f3_nir.png has 8-bit samples, but the band nir is 16-bit"),
        (np.ones((32, 96), np.uint16), "f3_nir.png is 32x96"),
        (
            np.arange(64 * 96 * 3, dtype=np.uint16).reshape(64, 96, 3),
            "f3_nir.png has the wrong bands: it has 3",
        ),
    ],
)
def test_frame_with_wrong_bands_is_refused_by_name(root, replacement, message):
    (path := root / "train/images/f3_nir.png").unlink()
    if replacement is not None:
        cv2.imwrite(path, replacement)
    with pytest.raises(DataError, match=re.escape(message)):
        data.load(root)


@pytest.mark.parametrize(
    "text",
    ["", "name,pattern\n", "name\nnir\nNIR\n", "name,pattern\nnir,../*.png\n", "name,pattern\nnir,a.png\n"],
)
def test_invalid_table_is_refused(root, text):
    (root / "bands.csv").write_text(text)
    with pytest.raises(DataError, match=r"bands\.csv: "):
        data.load(root)


def test_12_bit_color_loads_without_a_table(root, create_frame):
    (root / "bands.csv").unlink()
    for path in list(root.glob("*/images/*")):
        path.unlink() if "nir" in path.name else path.rename(path.with_name(path.name.replace("_rgb", "")))
    loaded = data.load(root)
    np.testing.assert_array_equal(loaded.frames("train")[0].image(), create_frame(0)[0][..., :3])
    assert "red, green, blue" in loaded.notes[0]


def test_geotiff_bands_are_matched_by_description(tmp_path, create_frame, write_geotiff):
    image, bands = create_frame(0)[0].astype(np.float32), create_band_set(["nir", "red"])
    image[0, 0] = -9999
    path = write_geotiff(tmp_path / "a.tif", image, ["Red", "Green", "Blue", "NIR"], nodata=-9999)
    np.testing.assert_array_equal(
        read_band_image({"": path}, bands), np.where(image < 0, np.nan, image)[..., [3, 0]]
    )
    path = write_geotiff(tmp_path / "b.tif", image[..., :2], ["rededge", "red"])
    with pytest.raises(DataError, match=r"b\.tif has the wrong bands: it has 2 \(rededge, red\)"):
        read_band_image({"": path}, bands)


def test_fourth_8_bit_band_is_not_taken_as_alpha(tmp_path, write_geotiff):
    image = np.random.default_rng(0).integers(0, 3, (8, 8, 4), np.uint8)
    bands = create_band_set(["red", "green", "blue", "nir"])
    np.testing.assert_array_equal(
        read_band_image({"": write_geotiff(tmp_path / "a.tif", image)}, bands), image
    )


@pytest.mark.parametrize(
    ("dtype", "band_count"), [("uint8", 1), ("uint16", 2), ("int16", 2), ("float32", 12)]
)
def test_arrays_survive_save_and_load(tmp_path, classes, create_frame, dtype, band_count):
    images = (
        np.random.default_rng(0).uniform(-100 * (dtype[0] != "u"), 250, (2, 64, 96, band_count)).astype(dtype)
    )
    masks, names = [create_frame(0)[1]], [f"b{index}" for index in range(band_count)]
    original = data.Dataset.from_arrays(
        classes, bands=names, train=(images[:1], masks), val=(images[1:], masks)
    )
    original.save(tmp_path / "saved")
    loaded = data.load(tmp_path / "saved")
    assert loaded.frames("val")[0].image_key == original.frames("val")[0].image_key
    assert (loaded.bands.ranges, loaded.bands.sample_types) == (
        original.bands.ranges,
        original.bands.sample_types,
    )


def test_config_survives_json_and_is_validated(dataset):
    config = json.loads(json.dumps(dataset.bands.get_config()))
    assert BandSet.from_config(config) == dataset.bands
    for change in ({"ranges": [[1, 1]] * 4}, {"names": ["red"]}, {"sample_types": None}):
        with pytest.raises(ValueError, match="`bands` is"):
            BandSet.from_config(config | change)


def test_labeling_shows_the_view_and_writes_one_mask_per_frame(root, dataset):
    (root / "train/masks/f2.png").unlink()
    store = AnnotationStore(root)
    frame, expected = store.find_frame("f2"), dataset.frames("train")[2]
    assert len(store.frames) == 10 and not store.get_warnings()
    np.testing.assert_array_equal(frame.read_image(), expected.to_rgb().image())
    assert store.read_labels(frame).shape == expected.size
    store.write_labels(frame, expected.mask())
    assert data.load(root).frames("train")[2].mask_key == expected.mask_key
