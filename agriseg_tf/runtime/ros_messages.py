"""The pixel data of ROS `sensor_msgs/Image` messages, for both bags and a live node, without `cv_bridge`."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

#: The mask value that Nav2's semantic segmentation layer skips.
UNLABELED = 255

#: The samples per pixel and the conversion to RGB of each encoding, without its bit depth.
PIXEL_LAYOUTS = {
    "rgb": (3, None),
    "bgr": (3, cv2.COLOR_BGR2RGB),
    "rgba": (4, cv2.COLOR_RGBA2RGB),
    "bgra": (4, cv2.COLOR_BGRA2RGB),
    "mono": (1, cv2.COLOR_GRAY2RGB),
    "bayer_rggb": (1, cv2.COLOR_BayerRGGB2RGB),
    "bayer_bggr": (1, cv2.COLOR_BayerBGGR2RGB),
    "bayer_gbrg": (1, cv2.COLOR_BayerGBRG2RGB),
    "bayer_grbg": (1, cv2.COLOR_BayerGRBG2RGB),
    "uyvy": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuyv": (2, cv2.COLOR_YUV2RGB_YUYV),
    "nv12": (1, cv2.COLOR_YUV2RGB_NV12),
    "nv21": (1, cv2.COLOR_YUV2RGB_NV21),
}
# OpenCV's type names specify no channel order, so OpenCV's BGR is assumed.
_ENCODING_ALIASES = {
    "yuv422": "uyvy",
    "yuv422_yuy2": "yuyv",
    "8uc1": "mono8",
    "8uc3": "bgr8",
    "8uc4": "bgra8",
}


def get_layout_name(encoding: str) -> str:
    """Return an encoding's key in `PIXEL_LAYOUTS`, which is its name without the bit depth."""
    return re.sub("(8|16)$", "", _ENCODING_ALIASES.get(encoding.lower(), encoding.lower()))


def decode_raw_image(
    message: Any, convert_to_8_bits: Callable[[np.ndarray], np.ndarray] | None = None
) -> np.ndarray:
    """Convert a `sensor_msgs/Image` to uint8 RGB (H, W, 3).

    Args:
        convert_to_8_bits: Scales the samples of a 16-bit encoding. By default their high byte is kept.

    Raises:
        ValueError: If the encoding is unsupported, or the dimensions do not match the data.
    """
    layout = get_layout_name(message.encoding)
    if layout not in PIXEL_LAYOUTS:
        raise ValueError(f"The image encoding {message.encoding!r:.40} is not supported. Use rgb8.")
    channel_count, conversion = PIXEL_LAYOUTS[layout]
    dtype = np.dtype((">u2" if message.is_bigendian else "<u2") if message.encoding.endswith("16") else "u1")
    # The chroma plane of NV12 and NV21 follows the luma plane, with half as many rows.
    row_count = message.height * 3 // 2 if layout.startswith("nv") else message.height
    # Rows may be padded. Some drivers leave `step` at 0, or include the chroma plane in it.
    pixel_stride = channel_count * dtype.itemsize
    row_stride = (
        message.step if 0 < message.step * row_count <= len(message.data) else message.width * pixel_stride
    )
    try:
        shape, strides = (row_count, message.width, channel_count), (row_stride, pixel_stride, dtype.itemsize)
        pixels: np.ndarray = np.ndarray(shape, dtype, message.data, 0, strides)
    except (ValueError, TypeError) as error:
        raise ValueError(_describe_size_mismatch(message)) from error
    if dtype.itemsize > 1:
        pixels = (convert_to_8_bits or _keep_high_byte)(pixels[..., :3])
        conversion = {"rgba": None, "bgra": cv2.COLOR_BGR2RGB}.get(layout, conversion)
    try:
        return pixels.copy() if conversion is None else cv2.cvtColor(pixels, conversion)
    except cv2.error as error:
        raise ValueError(_describe_size_mismatch(message)) from error


def encode_result(mask: np.ndarray, confidence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mono8 pixels of the mask and confidence topics.

    Nav2 applies a class's cost whatever its confidence, so the mask is `UNLABELED` where the confidence is 0.

    Args:
        mask: The uint8 class value of each pixel.
        confidence: From 0 to 1.
    """
    return np.where(confidence > 0, mask, np.uint8(UNLABELED)), np.round(255 * confidence).astype(np.uint8)


def _keep_high_byte(samples: np.ndarray) -> np.ndarray:
    return (samples >> 8).astype(np.uint8)


def _describe_size_mismatch(message: Any) -> str:
    return (
        f"An image's size of {message.height}x{message.width} does not match its {len(message.data)} bytes of "
        f"{message.encoding!r:.40}."
    )
