import os

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from agriseg_tf.data import read_image
from agriseg_tf.errors import DataError
from agriseg_tf.media import images

GRAY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
RGB = np.dstack([GRAY] * 3)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("gray.png", Image.fromarray(GRAY)),
        ("sixteen.png", Image.fromarray(GRAY.astype(np.uint16) * 257)),
        ("alpha.PNG", Image.fromarray(RGB).convert("RGBA")),
        ("champ de maïs.tif", Image.fromarray(RGB).convert("CMYK")),
    ],
)
def test_other_color_modes_convert_to_rgb(tmp_path, name, image):
    image.save(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name), RGB)


@pytest.mark.parametrize(("orientation", "rotation_count"), [(3, 2), (6, 1), (8, 3)])
def test_exif_orientation_is_applied(tmp_path, orientation, rotation_count):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(RGB, rotation_count)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), RGB)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pnm"])
@pytest.mark.parametrize("image", [GRAY, RGB], ids=["gray", "color"])
def test_unscaled_sensor_data_needs_a_bit_depth_but_a_dark_16_bit_image_does_not(tmp_path, name, image):
    for bits in (10, 12, 14):
        cv2.imwrite(str(tmp_path / name), (image.astype(np.uint16) << bits - 8) + 1)
        with pytest.raises(DataError, match=f"{name} has 16 bits.*sensor of {bits} bits"):
            read_image(tmp_path / name)
        np.testing.assert_array_equal(read_image(tmp_path / name, bit_depth=bits), RGB)
    for factor in (256, 257):
        cv2.imwrite(str(tmp_path / name), (image // 10).astype(np.uint16) * factor)
        np.testing.assert_array_equal(read_image(tmp_path / name), RGB // 10)


@pytest.mark.parametrize("image", [GRAY, RGB], ids=["gray", "color"])
def test_declared_bit_depth_scales_dark_and_bright_images_equally(tmp_path, image):
    for attenuation in (1, 10):
        samples = (image // attenuation).astype(np.uint16) << 4 | 1
        tifffile.imwrite(tmp_path / "a.tif", samples, extratags=[(281, "H", 1, 4095)])
        np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), RGB // attenuation)


def test_dropped_bands_and_pages_are_reported(tmp_path):
    def get_skip_reasons(pixels, **options):
        tifffile.imwrite(tmp_path / "a.tif", pixels, **options)
        reasons = []
        read_image(tmp_path / "a.tif", lambda reason, _: reasons.append(reason.split()[0]))
        return reasons

    assert get_skip_reasons(np.dstack([RGB, np.full_like(GRAY, 255)])) == get_skip_reasons(RGB) == []
    assert (
        get_skip_reasons(np.dstack([RGB, GRAY]))
        == get_skip_reasons(np.dstack([RGB, GRAY]), extrasamples=[0])
        == ["bands"]
    )
    assert get_skip_reasons(np.stack([GRAY] * 5)) == ["pages"]
    with pytest.raises(DataError, match="5 bands"):
        get_skip_reasons(np.dstack([GRAY] * 5), photometric="minisblack", planarconfig="contig")


def test_pipe_is_rejected_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "a.jpg")
    with pytest.raises(DataError, match="is a pipe"):
        read_image(tmp_path / "a.jpg")


def test_truncated_jpeg_is_rejected(tmp_path):
    path = tmp_path / "partial.jpg"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[:1500])
    with pytest.raises(DataError, match=r"partial\.jpg.*truncated"):
        read_image(path)


def test_image_over_the_pixel_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", GRAY.size - 1)
    Image.fromarray(GRAY).save(tmp_path / "a.png")
    with pytest.raises(DataError, match="megapixels"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize(("directory", "tolerance"), [("pngsuite", 0), ("exif", 1), ("cmyk", 1.5)])
def test_real_files_match_opencv(real_data, directory, tolerance):
    paths = [path for path in (real_data / "media" / directory).iterdir() if path.suffix in (".png", ".jpg")]
    assert paths
    for path in paths:
        reference = cv2.imread(str(path))[..., ::-1]
        assert np.abs(read_image(path).astype(int) - reference).mean() <= tolerance, path.name
