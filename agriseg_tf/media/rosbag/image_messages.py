"""Decoding `sensor_msgs/Image` and `sensor_msgs/CompressedImage` messages to RGB."""

import re
from io import BytesIO

import cv2
import numpy as np

from agriseg_tf.errors import DataError
from agriseg_tf.media.images import MAX_PIXELS, UnknownBitDepthError, convert_to_uint8, read_image
from agriseg_tf.media.rosbag.messages import IMAGE_TYPE, CameraMessage
from agriseg_tf.runtime.ros_messages import PIXEL_LAYOUTS, decode_raw_image, get_layout_name

# librealsense stores a camera's JPEG frames in Image messages.
_JPEG_ENCODINGS = "mjpeg", "mjpg"
_DEPTH_ENCODING_PATTERN = re.compile("16UC1|32FC1|.*compressedDepth")
# librealsense encodes depth as mono16, on a topic such as /device_0/sensor_0/Depth_0/image/data.
_DEPTH_TOPIC_PATTERN = re.compile("depth(?![a-z])", re.IGNORECASE)
# compressed_image_transport writes "SOURCE_ENCODING; CODEC compressed TARGET_ENCODING".
_TRANSPORT_FORMAT_PATTERN = re.compile(r"\s*(?P<source>\w+)\s*;\s*\w+ compressed\s*(?P<target>\w*)")


def is_depth_message(message: CameraMessage, topic: str) -> bool:
    """Return whether `message` is a depth map, which uses the same message types as an image."""
    return bool(
        _DEPTH_ENCODING_PATTERN.match(message.encoding)
        or (message.encoding.startswith("mono16") and _DEPTH_TOPIC_PATTERN.search(topic))
    )


def decode_image_message(message: CameraMessage, name: str, bit_depth: int | None = None) -> np.ndarray:
    """Decode one still image.

    Args:
        message: An `Image`, or a `CompressedImage` in an image format.
        name: Identifies the topic in error messages.
        bit_depth: The number of significant bits in 16-bit samples.

    Returns:
        uint8 RGB of shape (H, W, 3).

    Raises:
        DataError: If the message is corrupt, or its encoding is unsupported.
    """
    is_raw = message.type_name == IMAGE_TYPE and message.encoding.lower() not in _JPEG_ENCODINGS
    try:
        return (_decode_raw_image if is_raw else _decode_compressed_image)(message, name, bit_depth)
    except UnknownBitDepthError as error:
        raise UnknownBitDepthError(
            f"{name} has 16-bit images that use only the low bits, and would be read as nearly black. "
            "Pass `bit_depth` with the sensor's number of bits, such as 10, 12 or 14."
        ) from error
    except DataError:
        raise
    except (ValueError, TypeError, cv2.error) as error:
        raise DataError(f"{name} has an image whose dimensions do not match its data.") from error


def _decode_raw_image(message: CameraMessage, name: str, bit_depth: int | None) -> np.ndarray:
    fields, layout = message.fields, get_layout_name(message.encoding)
    if layout not in PIXEL_LAYOUTS:
        raise DataError(
            f"{name} has images in the unsupported encoding {message.encoding!r:.40}. Record them as rgb8 or JPEG."
        )
    if not 0 < fields.height * fields.width <= MAX_PIXELS:
        raise DataError(f"{name} has an image that is empty, or exceeds {MAX_PIXELS // 10**6} megapixels.")
    return decode_raw_image(fields, lambda samples: convert_to_uint8(samples, name, bit_depth))


def _decode_compressed_image(message: CameraMessage, name: str, bit_depth: int | None) -> np.ndarray:
    """The publisher converts to the target encoding, if there is one, and OpenCV saves the result as if it were BGR."""
    description = f"An image in {name}, of the format {message.encoding!r:.60},"
    image = read_image(_NamedBuffer(message.fields.data, description), bit_depth=bit_depth)
    match = _TRANSPORT_FORMAT_PATTERN.match(message.encoding)
    layout = get_layout_name(
        (match["target"] or match["source"]) if match else message.encoding.partition(";")[0]
    )
    if layout.startswith("bayer") and layout in PIXEL_LAYOUTS:
        return cv2.cvtColor(np.ascontiguousarray(image[..., 0]), PIXEL_LAYOUTS[layout][1])  # type: ignore[arg-type]
    return np.ascontiguousarray(image[..., ::-1]) if match and layout in ("rgb", "rgba") else image


class _NamedBuffer(BytesIO):
    """A file object that `read_image` can name in its error messages."""

    def __init__(self, content: np.ndarray, name: str) -> None:
        super().__init__(content.tobytes())
        self._name = name

    def __str__(self) -> str:
        return self._name
