"""Converting decoded video frames to standard dynamic range RGB in display orientation."""

from fractions import Fraction
from functools import cache

import av
import cv2
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc, VideoReformatter

from agriseg_tf.errors import DataError

# The matrix coefficient codes of ITU-T H.273.
_BT709, _UNSPECIFIED, _RESERVED, _BT601, _YCGCO, _BT2020, _BT2020_CONSTANT = 1, 2, 3, 6, 8, 9, 10
_YCGCO_TO_RGB = np.array([[1, -1, 1], [1, 1, 0], [1, -1, -1]])
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)
_BT2020_LUMINANCE = np.array([[0.2627, 0.678, 0.0593]])
_HDR_TRANSFERS = ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67
# HDR reference white in cd/m² (ITU-R BT.2408).
_REFERENCE_WHITE = 203
# Linear values above this fraction of reference white are compressed rather than clipped.
_TONE_MAP_KNEE = 0.75
_GAMMA = 2.4
# A sample aspect ratio beyond this factor comes from a corrupt header, and is ignored.
_MAX_SAMPLE_ASPECT_RATIO = 4
# The tone mapping table covers linear values up to this multiple of reference white.
_HEADROOM = 4


class RgbConverter:
    """Converts frames to RGB with square pixels, at the first frame's size and orientation.

    Args:
        first_frame: Supplies the size and the display matrix.
        sample_aspect_ratio: The pixel width divided by the pixel height, or None for square pixels.
        name: Identifies the source in error messages.
        assume_bt601: Reads untagged frames as BT.601 at any size. Video players assume BT.709 from 720p up.
    """

    def __init__(
        self,
        first_frame: av.VideoFrame,
        sample_aspect_ratio: av.AVRational | Fraction | None,
        name: str,
        *,
        assume_bt601: bool = False,
    ) -> None:
        self._name, self._assume_bt601, self._reformatter = name, assume_bt601, VideoReformatter()
        ratio = sample_aspect_ratio or 1
        is_plausible = 1 / _MAX_SAMPLE_ASPECT_RATIO <= ratio <= _MAX_SAMPLE_ASPECT_RATIO
        self._width = max(round(first_frame.width * ratio), 1) if is_plausible else first_frame.width
        self._height = first_frame.height
        matrix = first_frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        self._is_transposed = abs(b) > abs(a)
        self._axis_steps = [-1 if value < 0 else 1 for value in ((b, c) if self._is_transposed else (d, a))]

    def __call__(self, frame: av.VideoFrame) -> np.ndarray:
        """Return `frame` as uint8 of shape (H, W, 3), or raise `DataError` for an unsupported color space."""
        try:
            image = self._convert_to_rgb(frame)
        except (OSError, ValueError) as error:
            raise DataError(
                f"{self._name} has a color space that cannot be converted to RGB (pixel format "
                f"{frame.format.name}, matrix {frame.colorspace}). Convert it to H.264 with BT.709 colors."
            ) from error
        row_step, column_step = self._axis_steps
        if self._is_transposed:
            image = image.swapaxes(0, 1)
        return np.ascontiguousarray(image[::row_step, ::column_step])

    def _convert_to_rgb(self, frame: av.VideoFrame) -> np.ndarray:
        declared_matrix = frame.colorspace
        frame.colorspace = self._resolve_matrix(frame)
        if declared_matrix == _YCGCO:
            planes = self._reformat_frame(frame, "yuv444p", dst_color_range=ColorRange.JPEG)
            offsets = -_YCGCO_TO_RGB @ [[0], [128], [128]]
            return cv2.transform(np.dstack(list(planes)), np.hstack([_YCGCO_TO_RGB, offsets]).astype(float))
        if _is_hdr_or_wide_gamut(frame):
            is_wide_gamut = frame.color_primaries != ColorPrimaries.BT709
            return _apply_tone_mapping(self._reformat_frame(frame, "rgb48le"), frame.color_trc, is_wide_gamut)
        return self._reformat_frame(frame, "rgb24")

    def _resolve_matrix(self, frame: av.VideoFrame) -> int:
        """Return the matrix code to pass to libswscale, which lacks YCgCo and constant-luminance BT.2020."""
        if frame.colorspace not in (_UNSPECIFIED, _RESERVED):
            return {_YCGCO: _BT601, _BT2020_CONSTANT: _BT2020}.get(frame.colorspace, frame.colorspace)
        if _is_hdr_or_wide_gamut(frame):
            return _BT2020
        is_high_definition = frame.width >= 1280 or frame.height > 576
        return _BT709 if is_high_definition and not self._assume_bt601 else _BT601

    def _reformat_frame(
        self, frame: av.VideoFrame, pixel_format: str, dst_color_range: int | None = None
    ) -> np.ndarray:
        return self._reformatter.reformat(
            frame, self._width, self._height, pixel_format, dst_color_range=dst_color_range, threads=1
        ).to_ndarray()


def _is_hdr_or_wide_gamut(frame: av.VideoFrame) -> bool:
    return frame.color_trc in _HDR_TRANSFERS or frame.color_primaries == ColorPrimaries.BT2020


def _apply_tone_mapping(signal: np.ndarray, transfer: int, is_wide_gamut: bool) -> np.ndarray:
    """Map 16-bit RGB to 8-bit BT.709. FFmpeg's version takes seconds to initialize, and desaturates foliage."""
    linear = _build_linearization_table(transfer).take(signal)
    if transfer == ColorTrc.ARIB_STD_B67:
        # HLG is scene-referred, so apply its OOTF for a 1000 cd/m² display.
        linear *= cv2.pow(cv2.transform(linear, _BT2020_LUMINANCE), 0.2)[..., None] * (
            1000 / _REFERENCE_WHITE
        )
    matrix = (_BT2020_TO_BT709 if is_wide_gamut else np.eye(3)) * 0xFFFF / _HEADROOM
    table_indices = cv2.transform(linear, matrix).clip(0, 0xFFFF).astype(np.uint16)
    return _build_tone_map_table(transfer in _HDR_TRANSFERS).take(table_indices)


@cache
def _build_linearization_table(transfer: int) -> np.ndarray:
    """Return the linear value of each 16-bit code, as ITU-R BT.2100 defines it."""
    signal = np.linspace(0, 1, 1 << 16)
    if transfer == ColorTrc.SMPTE2084:
        root = signal ** (1 / 78.84375)
        luminance = (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (
            16384 / 2610
        ) * 10_000
        linear = luminance / _REFERENCE_WHITE
    elif transfer == ColorTrc.ARIB_STD_B67:
        linear = np.where(
            signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        )
    else:
        linear = signal**_GAMMA
    return linear.astype(np.float32)


@cache
def _build_tone_map_table(compress_highlights: bool) -> np.ndarray:
    linear = np.linspace(0, _HEADROOM, 1 << 16)
    if compress_highlights:
        excess = np.maximum(linear - _TONE_MAP_KNEE, 0)
        linear += excess / (1 + excess / (1 - _TONE_MAP_KNEE)) - excess
    return np.round(255 * linear.clip(0, 1) ** (1 / _GAMMA)).astype(np.uint8)
