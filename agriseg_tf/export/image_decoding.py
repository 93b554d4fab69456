"""Decoding JPEG and PNG bytes to upright RGB in built-in ops, with the same result as `read_image`."""

import tensorflow as tf

_ORIENTATION_TAG = 0x0112
_APP1, _START_OF_SCAN = 0xE1, 0xDA
# Each segment takes one iteration of a slow loop, and a malformed file can consist of empty segments only.
_MAX_SEGMENTS = 20_000


def decode_images(encoded: tf.Tensor) -> tf.Tensor:
    """Decode strings (B,) to uint8 (B, H, W, 3). All images of a batch must have the same upright size."""
    first = _decode_image(encoded[0])

    def decode_same_size(image_bytes: tf.Tensor) -> tf.Tensor:
        image = _decode_image(image_bytes)
        message = [
            "The images of one request must have the same upright size, not",
            tf.shape(first),
            tf.shape(image),
        ]
        with tf.control_dependencies([tf.Assert(tf.reduce_all(tf.shape(image) == tf.shape(first)), message)]):
            return tf.identity(image)

    def decode_batch() -> tf.Tensor:
        return tf.concat(
            [first[None], tf.map_fn(decode_same_size, encoded[1:], fn_output_signature=tf.uint8)], 0
        )

    return tf.ensure_shape(
        tf.cond(tf.size(encoded) > 1, decode_batch, lambda: first[None]), (None, None, None, 3)
    )


def _decode_image(encoded: tf.Tensor) -> tf.Tensor:
    # Despite its name, this op also decodes PNG. Its default, a faster DCT, gives other pixel values than Pillow.
    image = tf.io.decode_jpeg(encoded, channels=3, dct_method="INTEGER_ACCURATE")
    orientation = _read_orientation(_ByteReader(encoded))

    def is_one_of(*values: int) -> tf.Tensor:
        return tf.reduce_any(orientation == tf.constant(values, tf.int64))

    image = tf.cond(is_one_of(5, 6, 7, 8), lambda: tf.transpose(image, (1, 0, 2)), lambda: image)
    flips = tf.stack([is_one_of(3, 4, 7, 8), is_one_of(2, 3, 6, 7)])
    return tf.ensure_shape(tf.reverse(image, tf.where(flips)[:, 0]), (None, None, 3))


class _ByteReader:
    """Reads integers from a byte string. Out-of-range offsets read the last byte, so no read fails."""

    def __init__(self, encoded: tf.Tensor) -> None:
        self._values = tf.io.decode_raw(encoded, tf.uint8)
        self.size = tf.size(self._values, tf.int64)

    def read_integer(self, offsets: tf.Tensor, length: int, big_endian: tf.Tensor | bool = True) -> tf.Tensor:
        byte_indices = tf.range(length, dtype=tf.int64)
        indices = tf.clip_by_value(tf.cast(offsets, tf.int64)[..., None] + byte_indices, 0, self.size - 1)
        shifts = 8 * tf.where(big_endian, length - 1 - byte_indices, byte_indices)
        return tf.reduce_sum(
            tf.bitwise.left_shift(tf.cast(tf.gather(self._values, indices), tf.int64), shifts), -1
        )

    def matches_bytes(self, offset: tf.Tensor, text: bytes) -> tf.Tensor:
        return self.read_integer(offset, len(text)) == int.from_bytes(text)


def _read_orientation(file: _ByteReader) -> tf.Tensor:
    """Return the EXIF orientation from 1 to 8, or 0 if there is none."""
    start = tf.cond(
        file.matches_bytes(0, b"\x89PNG"), lambda: _find_png_exif(file), lambda: _find_jpeg_exif(file)
    )
    is_big_endian = file.matches_bytes(start, b"MM")
    directory = start + file.read_integer(start + 4, 4, is_big_endian)
    entry_count = tf.where(
        is_big_endian | file.matches_bytes(start, b"II"), file.read_integer(directory, 2, is_big_endian), 0
    )
    entries = directory + 2 + 12 * tf.range(entry_count)
    # The standard specifies a 16-bit value, but some writers use 32 bits.
    is_long = file.read_integer(entries + 2, 2, is_big_endian) == 4
    values = tf.where(
        is_long,
        file.read_integer(entries + 8, 4, is_big_endian),
        file.read_integer(entries + 8, 2, is_big_endian),
    )
    orientations = tf.where(file.read_integer(entries, 2, is_big_endian) == _ORIENTATION_TAG, values, 0)
    return tf.maximum(tf.reduce_max(orientations), 0)


def _find_jpeg_exif(file: _ByteReader) -> tf.Tensor:
    """Return the offset of the EXIF block, or the file size. A plain search could match inside a thumbnail."""

    def is_exif(offset: tf.Tensor) -> tf.Tensor:
        return (file.read_integer(offset + 1, 1) == _APP1) & file.matches_bytes(offset + 4, b"Exif\0\0")

    def should_continue(offset: tf.Tensor) -> tf.Tensor:
        is_header = file.matches_bytes(offset, b"\xff") & (file.read_integer(offset + 1, 1) != _START_OF_SCAN)
        return (offset < file.size) & is_header & ~is_exif(offset)

    def skip_segment(offset: tf.Tensor) -> list[tf.Tensor]:
        return [
            offset
            + tf.where(
                file.matches_bytes(offset + 1, b"\xff"),
                tf.ones_like(offset),
                2 + file.read_integer(offset + 2, 2),
            )
        ]

    (offset,) = tf.while_loop(
        should_continue, skip_segment, [tf.constant(2, tf.int64)], maximum_iterations=_MAX_SEGMENTS
    )
    return tf.where(is_exif(offset), offset + 10, file.size)


def _find_png_exif(file: _ByteReader) -> tf.Tensor:
    (offset,) = tf.while_loop(
        lambda offset: (offset < file.size) & ~file.matches_bytes(offset + 4, b"eXIf"),
        lambda offset: [offset + 12 + file.read_integer(offset, 4)],
        [tf.constant(8, tf.int64)],
        maximum_iterations=_MAX_SEGMENTS,
    )
    # Some writers keep the JPEG segment's name in the chunk.
    return tf.where(file.matches_bytes(offset + 8, b"Exif\0\0"), offset + 14, offset + 8)
