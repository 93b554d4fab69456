"""A SavedModel decodes image files as `predict` does."""

import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from agriseg_tf.data import read_image
from agriseg_tf.export.image_decoding import decode_images
from tests.helpers.fuzzing import get_fuzz_iterations, mutate_bytes

decode_batch = tf.function(
    decode_images, input_signature=[tf.TensorSpec((None,), tf.string)], autograph=False
)


def encode_image(image, format, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def create_exif(orientation, endian="<"):
    exif = Image.Exif()
    exif.endian, exif[0x010F], exif[0x0112] = endian, "maker", orientation
    return exif


def assert_matches_read_image(content, tolerance=0):
    actual = decode_batch([content])[0].numpy().astype(int)
    np.testing.assert_allclose(actual, read_image(io.BytesIO(content)), atol=tolerance)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("endian", "<>")
def test_exif_orientation_is_applied(images, format, endian):
    for orientation in range(10):
        assert_matches_read_image(encode_image(images[0], format, exif=create_exif(orientation, endian)))


@pytest.mark.parametrize(
    "format_and_mode", ["JPEG L", "JPEG CMYK", "PNG L", "PNG LA", "PNG RGBA", "PNG P", "PNG 1"]
)
def test_any_color_mode_becomes_rgb(images, format_and_mode):
    format, mode = format_and_mode.split()
    image = Image.fromarray(np.dstack([images[0], images[1, ..., 0]])).convert(mode)
    assert_matches_read_image(encode_image(image, format), tolerance=mode == "CMYK")


def test_16_bit_samples_are_scaled(images):
    assert_matches_read_image(encode_image(images[0, ..., 0].astype(np.uint16) * 257, "PNG"))


def test_thumbnail_orientation_is_ignored(images):
    thumbnail = encode_image(images[1, :8, :8], "JPEG", exif=create_exif(6))
    assert_matches_read_image(encode_image(images[0], "JPEG", comment=thumbnail, progressive=True))


def test_xmp_orientation_is_ignored_as_in_browsers(images):
    assert_matches_read_image(encode_image(images[0], "JPEG", xmp=b'<x tiff:Orientation="6"/>'))


def test_corrupt_exif_leaves_the_image_unrotated(images):
    corrupt = encode_image(images[0], "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7f")
    np.testing.assert_array_equal(decode_batch([corrupt]), decode_batch([encode_image(images[0], "JPEG")]))


def test_batch_requires_one_upright_size(images):
    upright, rotated = (
        encode_image(images[0], "PNG", exif=create_exif(orientation)) for orientation in (1, 6)
    )
    np.testing.assert_array_equal(decode_batch([upright, encode_image(images[1], "PNG")]), images)
    with pytest.raises(tf.errors.InvalidArgumentError, match="same upright size"):
        decode_batch([upright, rotated])


def test_truncated_file_is_rejected(images):
    content = encode_image(images[0], "JPEG")
    with pytest.raises(tf.errors.InvalidArgumentError):
        decode_batch([content[: len(content) // 2]])


def test_real_files(real_data):
    paths = [path for name in ("exif", "cmyk") for path in (real_data / "media" / name).glob("*.jp*g")]
    assert paths
    for path in paths:
        assert_matches_read_image(path.read_bytes(), tolerance=1)


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_fuzzed_exif_never_prevents_decoding(images, format):
    exif = create_exif(6).tobytes()
    for rng in get_fuzz_iterations(40):
        content = encode_image(images[0, :8, :12], format, exif=exif[:6] + mutate_bytes(exif[6:], rng))
        assert decode_batch([content]).numpy().size == read_image(io.BytesIO(content)).size == 8 * 12 * 3
