"""Pixel-exact label overlays, fast enough for video.

A tint alone is invisible on a background of the same colour. The image is therefore desaturated, and each region
gets a bright outline next to a dark line, one of which is visible on any background.
"""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import cv2
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from agriseg_tf.classes import VOID, ClassSet

#: The fraction of its saturation that the image keeps under the overlay.
SATURATION = 0.55
_OPACITY = 0.5
_OUTLINE_WHITENESS = 0.35
# Outlines are one pixel wider for each multiple of this in the image's longer dimension.
_PIXELS_PER_LINE_WIDTH = 900
_LUMA = np.array([0.299, 0.587, 0.114])

_MIN_FONT_SIZE = 9
_MAX_LEGEND_FRACTION = 0.2


def paint(image: np.ndarray, labels: np.ndarray, classes: ClassSet, *, legend: bool = False) -> np.ndarray:
    """Draw labels over an image: each class is tinted and outlined, and void is darkened.

    Args:
        image: RGB from 0 to 255, (H, W, 3).
        labels: Class indices, (H, W), with 255 for void.
        classes: The classes that `labels` indexes.
        legend: Whether to draw a legend along the top. It lists every class, so that it is constant in a video.
            If that would cover over a fifth of the image, it lists only the classes in `labels`.

    Returns:
        A new uint8 image, (H, W, 3).
    """
    image, labels = np.asarray(image, np.uint8), np.asarray(labels, np.uint8)
    tints, outline_colors = _build_palettes(classes.colors)
    desaturation = (1 - _OPACITY) * (SATURATION * np.eye(3) + (1 - SATURATION) * _LUMA)
    result = cv2.transform(image, desaturation)
    cv2.add(result, cv2.applyColorMap(labels, (_OPACITY * tints).astype(np.uint8)[:, None]), result)
    _draw_outlines(result, labels, outline_colors)
    if legend:
        draw_legend(result, labels, classes)
    return result


def render_overlay_layer(labels: np.ndarray, colors: np.ndarray) -> np.ndarray:
    """Render the tints and outlines of `paint` as an RGBA layer, for a browser to composite over the image."""
    tints, outline_colors = (
        np.pad(palette, ((0, 0), (0, 1)), constant_values=255) for palette in _build_palettes(colors)
    )
    tints[:, 3] = 255 * _OPACITY
    layer = tints.take(labels, 0)
    _draw_outlines(layer, labels, outline_colors)
    return layer


def find_present_classes(labels: np.ndarray, classes: ClassSet) -> list[int]:
    """Return the indices of the classes that occur in `labels`, excluding void."""
    counts = cv2.calcHist([np.asarray(labels, np.uint8)], [0], None, [256], [0, 256])
    return np.flatnonzero(counts.ravel()[: len(classes)]).tolist()


def _build_palettes(colors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Build the tint and outline colour of each label value, (256, 3). Void is black, like the boundary line."""
    tints, outline_colors = np.zeros((2, 256, 3), np.uint8)
    tints[: len(colors)] = colors
    outline_colors[: len(colors)] = _OUTLINE_WHITENESS * 255 + (1 - _OUTLINE_WHITENESS) * colors
    return tints, outline_colors


def _draw_outlines(image: np.ndarray, labels: np.ndarray, outline_colors: np.ndarray) -> None:
    width = 1 + max(labels.shape) // _PIXELS_PER_LINE_WIDTH
    boundary = cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, np.ones((width + 1,) * 2, np.uint8))
    outline_indices = np.flatnonzero(cv2.dilate(boundary, np.ones((2 * width + 1,) * 2, np.uint8)) > 0)
    palette_indices = np.where(
        boundary.take(outline_indices) > 0, np.uint8(VOID), labels.take(outline_indices)
    )
    # NumPy copies pixels several times faster as single items than as rows of channels.
    pixel_dtype = f"V{image.shape[2]}"
    image.view(pixel_dtype).put(outline_indices, outline_colors.view(pixel_dtype).take(palette_indices))


def draw_legend(image: np.ndarray, labels: np.ndarray, classes: ClassSet) -> None:
    """Draw the legend of `paint` along the top of `image`, in place."""
    height, width = image.shape[:2]
    legend_image = _render_legend(classes, range(len(classes)), height, width)
    if len(legend_image) > _MAX_LEGEND_FRACTION * height:
        legend_image = _render_legend(classes, tuple(find_present_classes(labels, classes)), height, width)[
            : height // 2
        ]
    image[: len(legend_image)] = legend_image


@lru_cache(maxsize=16)
def _render_legend(classes: ClassSet, class_indices: Sequence[int], height: int, width: int) -> np.ndarray:
    """Render swatches and names, in the largest font up to the default that fits `_MAX_LEGEND_FRACTION`."""
    for size in range(max(11, round(width / 70)), _MIN_FONT_SIZE - 1, -1):
        font, line_height, gap = load_font(size), round(1.4 * size), size // 3
        positions, x, y = [], gap, gap
        for index in class_indices:
            length = size + gap + round(font.getlength(classes.names[index]))
            if x > gap and x + length > width:
                x, y = gap, y + line_height
            positions.append((x, y))
            x += length + size
        if y + line_height <= _MAX_LEGEND_FRACTION * height:
            break
    legend_image = Image.new("RGB", (width, y + line_height), (24, 24, 24))
    draw = ImageDraw.Draw(legend_image)
    for index, (x, y) in zip(class_indices, positions, strict=True):
        draw.rectangle((x, y, x + size, y + size), tuple(classes.colors[index].tolist()), (170, 170, 170))
        draw.text((x + size + gap + 1, y + size / 2), classes.names[index], "white", font, anchor="lm")
    return np.asarray(legend_image)


@lru_cache(maxsize=64)
def load_font(size: int) -> ImageFont.FreeTypeFont:
    """Load the font of legends and captions, at `size` pixels."""
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)
