"""Image decoding and encoding. Every image file that the package reads is decoded here."""

import os
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, TiffImagePlugin, UnidentifiedImageError

from agriseg_tf.errors import DataError
from agriseg_tf.io.atomic_write import write_atomically
from agriseg_tf.io.paths import PathLike
from agriseg_tf.io.text_files import read_bytes
from agriseg_tf.media.raster import needs_gdal, open_raster

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".jpe", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".gif"}
    | {".jp2", ".ppm", ".pgm", ".pnm"}
)
# These are TIFF containers, of which Pillow would decode only the thumbnail.
_RAW_SUFFIXES = frozenset({".dng", ".gpr", ".cr2", ".nef", ".arw"})
#: Includes unsupported image formats, so that such a file causes an error instead of being ignored.
KNOWN_IMAGE_SUFFIXES = IMAGE_SUFFIXES | _RAW_SUFFIXES | {".heic", ".heif", ".jxl", ".cr3"}
MAX_PIXELS = 85_000_000

_MAX_FILE_BYTES = 1 << 30
_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF", "JPEG2000", "AVIF")
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# The exceptions that Pillow's decoders raise for corrupt files.
_DECODE_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    TypeError,
    IndexError,
    OverflowError,
    EOFError,
    RuntimeError,
    struct.error,
)


class UnknownBitDepthError(DataError):
    """16-bit samples use only their low bits, and the sensor's bit depth is not known."""


def read_image(
    path: PathLike | IO[bytes],
    skip: Callable[[str, str], None] | None = None,
    *,
    bit_depth: int | None = None,
) -> np.ndarray:
    """Decode an image as RGB, with its EXIF orientation applied.

    Args:
        path: An image file, or a binary file object.
        skip: Called with a reason and a description for each band or page that is dropped.
        bit_depth: The number of significant bits in 16-bit samples. By default, what a TIFF file's tags declare.

    Returns:
        A uint8 array of shape (H, W, 3).

    Raises:
        DataError: If the file is corrupt, too large, or in an unsupported format.
    """
    if needs_gdal(path):
        with open_raster(path) as raster:
            if skip:
                raster.report_unused_bands(skip)
            return raster.read_rgb(bit_depth=bit_depth)[0]
    with _open_image(path) as file:
        if file.mode == "F":
            raise DataError(f"{path} has floating-point pixels of unknown range. Save it with 8 or 16 bits.")
        tags, has_16_bits = getattr(file, "tag_v2", {}), _has_16_bits(file)
        has_more_pages = skip and file.format != "MPO" and getattr(file, "is_animated", False)
        image = _apply_exif_orientation(file)
        if skip and has_more_pages:
            skip("pages after an image's first", str(path))
        if skip and _has_extra_band(image, tags):
            skip("bands other than red, green and blue", f"the last of {path}")
        if image.mode.startswith("I"):
            # Pillow would clip these samples to 255 rather than scale them.
            gray = convert_to_uint8(np.asarray(image), path, bit_depth, _get_declared_bit_depth(tags))
            return np.repeat(gray[..., None], 3, axis=-1)
        image.info.pop("transparency", None)
        pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    if has_16_bits and (bit_depth or _fits_in_bits(pixels, 6)):
        # Pillow keeps only the high byte of each color sample.
        content = np.frombuffer(_read_content(path), np.uint8)
        if (samples := cv2.imdecode(content, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)) is not None:
            return convert_to_uint8(samples[..., ::-1], path, bit_depth, _get_declared_bit_depth(tags))
    return pixels


def write_image(path: PathLike, image: np.ndarray, *, comment: bytes = b"", durable: bool = True) -> None:
    """Write an image atomically.

    Args:
        path: The output file, whose suffix selects the format.
        image: uint8 RGB of shape (H, W, 3).
        comment: Stored only in a JPEG file.
        durable: Whether to flush the file to disk before returning.
    """
    options = {"compress_level": 1} if Path(path).suffix.lower() == ".png" else {"quality": 95}
    with write_atomically(path, durable=durable) as temporary_path:
        Image.fromarray(image).save(temporary_path, comment=comment, **options)  # type: ignore[arg-type]


@contextmanager
def open_oriented_image(path: PathLike | IO[bytes]) -> Iterator[Image.Image]:
    """Yield the decoded image in its stored mode, with its EXIF orientation applied. Errors are as `read_image`'s."""
    with _open_image(path) as image:
        yield _apply_exif_orientation(image)


def read_16_bit_color(path: PathLike) -> np.ndarray | None:
    """Decode all bits of a 16-bit color image, of which Pillow keeps only the high byte.

    Returns:
        A uint16 RGB or RGBA array of shape (H, W, 3 or 4), or None if the file has another bit depth.

    Raises:
        DataError: If the file is corrupt, has an EXIF rotation, or stores its bands in separate planes.
    """
    with _open_image(path) as file:
        if not _has_16_bits(file):
            return None
        is_planar = getattr(file, "tag_v2", {}).get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
        is_supported = not is_planar and _apply_exif_orientation(file) is file
    content = np.frombuffer(_read_content(path), np.uint8)
    samples = cv2.imdecode(content, cv2.IMREAD_UNCHANGED) if is_supported else None
    if samples is None or samples.ndim != 3 or samples.dtype != np.uint16:
        raise DataError(
            f"{path} has 16 bits per channel in an unsupported layout. Save it as a grayscale PNG."
        )
    return samples[..., [2, 1, 0, 3][: samples.shape[2]]]


def is_image_file(path: Path) -> bool:
    """Return whether `path` has the header of a supported image format, regardless of its suffix."""
    with suppress(DataError), _open_image(path):
        return True
    return False


def read_jpeg_comment(path: PathLike) -> bytes:
    """Return the comment in a JPEG file's header, or b"" for any other file, including a corrupt one."""
    try:
        if not Path(path).is_file():
            return b""
        with JpegImagePlugin.JpegImageFile(os.fspath(path)) as image:
            return image.info.get("comment", b"")
    except _DECODE_ERRORS:
        return b""


def convert_to_uint8(
    samples: np.ndarray, name: object, bit_depth: int | None = None, declared_bit_depth: int | None = None
) -> np.ndarray:
    """Scale 16-bit samples to 8 bits.

    A 10- to 14-bit sensor often leaves the high bits empty. Its depth is never estimated from the samples, because
    that would brighten only the dark frames of a sequence.

    Args:
        samples: Integers from 0 to 65535.
        name: Identifies the image in error messages.
        bit_depth: The number of significant bits, as the user gave it. It is checked against `samples`.
        declared_bit_depth: The number that the file declares, which applies if `bit_depth` is None.

    Raises:
        UnknownBitDepthError: If neither depth is given, and `samples` looks like unscaled sensor data.
        DataError: If `samples` is out of range.
    """
    minimum, maximum = int(samples.min()), int(samples.max())
    if minimum < 0 or maximum > 0xFFFF:
        raise DataError(
            f"{name} has values from {minimum} to {maximum}. Save it with 8 or 16 bits, unsigned."
        )
    if bit_depth and not _fits_in_bits(samples, bit_depth):
        raise DataError(f"{name} has values up to {maximum}, which do not fit a `bit_depth` of {bit_depth}.")
    bit_depth = bit_depth or declared_bit_depth
    # In data that was scaled to 16 bits, the low bits are zero or repeat the high byte.
    if not bit_depth and _fits_in_bits(samples, 14) and (samples & 3).any() and (samples % 257).any():
        raise UnknownBitDepthError(
            f"{name} has 16 bits but values up to only {maximum}, as from a sensor of "
            f"{max(10, maximum.bit_length())} bits or more, and would be read as nearly black. Scale all of this "
            "camera's frames by one factor, to fill 8 or 16 bits, or train on a dataset that lists them in bands.csv."
        )
    return np.minimum(samples >> (bit_depth or 16) - 8, 255).astype(np.uint8)


@contextmanager
def _open_image(path: PathLike | IO[bytes]) -> Iterator[Image.Image]:
    size_message = f"{path} exceeds the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down."
    if isinstance(path, str | os.PathLike):
        if Path(path).is_fifo():
            raise DataError(f"{path} is a pipe, but an image must be a regular file.")
        if Path(path).suffix.lower() in _RAW_SUFFIXES:
            raise DataError(f"{path} is a camera raw file. Convert it to JPEG, PNG or TIFF.")
    try:
        with Image.open(path, formats=_PILLOW_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise DataError(size_message)
            yield image
    except DataError:
        raise
    except Image.DecompressionBombError as error:
        raise DataError(size_message) from error
    except UnidentifiedImageError as error:
        raise DataError(f"{path} {_describe_unknown_format(path)}") from error
    except _DECODE_ERRORS as error:
        cause = getattr(error, "strerror", None) or f"it is corrupt or truncated ({error}). Copy it again"
        raise DataError(f"{path} cannot be read: {cause}.") from error


def _describe_unknown_format(path: PathLike | IO[bytes]) -> str:
    with suppress(KeyError, *_DECODE_ERRORS):
        file = BytesIO(_read_content(path))
        tags = TiffImagePlugin.ImageFileDirectory_v2(file.read(8))
        file.seek(tags.next)
        tags.load(file)
        return (
            f"is a TIFF file with {tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)} bands of "
            f"{tags[TiffImagePlugin.BITSPERSAMPLE][0]} bits, and does not declare which are red, green and blue. "
            "Save the three bands to use as RGB, with 8 or 16 bits."
        )
    return "is not a JPEG, PNG, BMP, TIFF, WebP or AVIF image. Convert or remove it."


def _read_content(path: PathLike | IO[bytes]) -> bytes:
    if isinstance(path, str | os.PathLike):
        return read_bytes(path, _MAX_FILE_BYTES)
    path.seek(0)
    return path.read()


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Replaces Pillow's `exif_transpose`, which fails on corrupt EXIF and, unlike browsers, also applies XMP."""
    # Loading a TIFF file already applies its orientation.
    image.load()
    exif = Image.Exif()
    try:
        exif.load(image.info.get("exif", b""))
        transpose = _EXIF_TRANSPOSES.get(exif.get(ExifTags.Base.Orientation, 1))
    except _DECODE_ERRORS:
        transpose = None
    if transpose is None:
        return image
    oriented = image.transpose(transpose)
    oriented.format = image.format
    return oriented


def _fits_in_bits(samples: np.ndarray, bit_count: int) -> bool:
    """Return whether all samples are below 2 ** `bit_count`, allowing 0.1% for hot pixels."""
    return int(np.count_nonzero(samples > 2**bit_count - 1)) <= samples.size // 1000


def _has_16_bits(file: Image.Image) -> bool:
    if file.format == "TIFF":
        return 16 in getattr(file, "tag_v2", {}).get(TiffImagePlugin.BITSPERSAMPLE, ())
    # Only the decoder arguments show the depth, and loading the image clears them.
    decoder_arguments = str([tile.args for tile in getattr(file, "tile", ())])
    return file.format in ("PNG", "PPM") and (";16" in decoder_arguments or "65535" in decoder_arguments)


def _get_declared_bit_depth(tags: Mapping[int, Any]) -> int | None:
    """Return the sensor depth in TIFF tags. A MaxSampleValue that is just the image's maximum is ignored."""
    white_levels = tags.get(ExifTags.Base.MaxSampleValue, ())
    depths = [depth for depth in (10, 12, 14) if 2**depth - 1 in white_levels]
    depths += [depth for depth in (10, 12, 14) if depth in tags.get(TiffImagePlugin.BITSPERSAMPLE, ())]
    return next(iter(depths), None)


def _has_extra_band(image: Image.Image, tags: Mapping[int, Any]) -> bool:
    """Near infrared is often stored as alpha, so an alpha band counts unless it is fully opaque."""
    bands = image.getbands()
    if tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) > len(bands) or "X" in bands:
        return True
    return "A" in bands and image.mode != "LAB" and image.getchannel("A").getextrema() != (255, 255)
