"""The record of which void pixels of a mask are unlabelled, as opposed to ignored.

The labelling page stores the record in a chunk of the mask's PNG file, so a single rename saves both, and a mask
that another program rewrites loses the record. A mask without a record has no unlabelled pixels.
"""

import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import PngImagePlugin

from agriseg_tf.classes import VOID
from agriseg_tf.data.unlabelled_index import LABELLING_DIRECTORY, get_index_key
from agriseg_tf.errors import DataError
from agriseg_tf.io.json_files import check_format_version
from agriseg_tf.io.paths import get_normalized_stem
from agriseg_tf.media.images import open_oriented_image

#: The final uppercase letter marks the chunk as unsafe to copy, so PNG editors drop it when they change the pixels.
UNLABELLED_CHUNK = b"unLB"
_VERSION = 2


def has_unlabelled_record(root: Path, path: Path) -> bool:
    """Return whether the mask file `path` of the dataset at `root` is recorded as unfinished, without decoding it."""
    record = read_unlabelled_record(path)
    return get_sidecar_path(root, path).exists() if record is None else bool(record)


def read_unlabelled_pixels(root: Path, path: Path, mask: np.ndarray) -> np.ndarray:
    """Read which void pixels of a mask are recorded as unlabelled.

    Args:
        root: The dataset directory, which contains the sidecar files of format version 1.
        path: The mask file.
        mask: The result of `read_mask` for that file.

    Returns:
        A bool array of shape (H, W). It is all False if there is no record.

    Raises:
        DataError: If the record is corrupt or has a newer format version.
    """
    is_void, record = mask == VOID, read_unlabelled_record(path)
    if record is not None:
        return is_void & _decode_record(path, record, mask.shape)
    if (sidecar_path := get_sidecar_path(root, path)).exists():
        with open_oriented_image(sidecar_path) as sidecar:
            recorded = np.asarray(sidecar.convert("1"))
        # A sidecar can lag one edit behind its mask. If most of it is not void, the mask has been replaced.
        if recorded.shape == mask.shape and 2 * np.count_nonzero(is_void & recorded) > recorded.sum():
            return is_void & recorded
    return np.zeros(mask.shape, bool)


def encode_unlabelled_record(unlabelled: np.ndarray) -> bytes:
    """Encode a bool array as the chunk's content: a version byte, then compressed bits unless all are False."""
    return bytes([_VERSION]) + (zlib.compress(np.packbits(unlabelled).data, 1) if unlabelled.any() else b"")


def read_unlabelled_record(path: Path) -> bytes | None:
    """Read the record from a mask file's header.

    Returns:
        The compressed bits; `b""` if the mask is recorded as finished; None if the file has no record.

    Raises:
        DataError: If the record has a newer format version.
    """
    chunks = []
    # A corrupt file is reported by `read_mask`.
    with suppress(OSError, SyntaxError, ValueError), PngImagePlugin.PngImageFile(path) as image:
        chunks = image.private_chunks
    for name, content, *_ in chunks:
        if name == UNLABELLED_CHUNK and content:
            check_format_version(path, content[0], _VERSION)
            return content[1:]
    return None


def get_sidecar_path(root: Path, path: Path) -> Path:
    """Return the 1-bit image file in which format version 1 stored the record of the mask file `path`."""
    key = get_index_key(root, path.parent.parent, get_normalized_stem(path))
    return root / LABELLING_DIRECTORY / "v1" / "unlabelled" / f"{key}.png"


def _decode_record(path: Path, record: bytes, shape: tuple[int, ...]) -> np.ndarray:
    if not record:
        return np.zeros(shape, bool)
    pixel_count, bits = shape[0] * shape[1], b""
    with suppress(zlib.error):
        bits = zlib.decompressobj().decompress(record, pixel_count // 8 + 2)
    if len(bits) != (pixel_count + 7) // 8:
        raise DataError(
            f"{path} has a corrupt record of its unlabelled pixels. Save it in an image editor to drop the record."
        )
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=pixel_count).view(bool).reshape(shape)
