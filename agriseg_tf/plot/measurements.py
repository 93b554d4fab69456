"""Drawing a frame's measurements over its overlay: lines, boxes, distances and a top-down view."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageDraw

from agriseg_tf.plot.overlay import load_font
from agriseg_tf.runtime.occupancy_grid import FREE, OCCUPIED, RESOLUTION, UNKNOWN

_WHITE, _BLACK, _YELLOW, _CYAN, _RED = (255, 255, 255), (0, 0, 0), (255, 230, 0), (0, 230, 255), (255, 60, 60)
_UNKNOWN_COLOR, _FREE_COLOR = (60, 60, 60), (215, 235, 215)
# The side of the top-down view, and the height of the smallest box with a caption, relative to the image's height.
_INSET_FRACTION, _MIN_CAPTION_FRACTION = 0.36, 0.04
_RING_METRES = 5

type _Color = tuple[int, int, int]


def draw_measurements(
    image: np.ndarray, measurements: Mapping[str, Any], grid: np.ndarray | None = None
) -> None:
    """Draw on `image` in place.

    Args:
        image: uint8 RGB (H, W, 3).
        measurements: The result of `Segmenter.measure`.
        grid: An occupancy grid at the default resolution, drawn at the bottom right with x pointing up.
    """
    height, width = image.shape[:2]
    thickness = max(2, max(height, width) // 640)
    captions: list[tuple[str, Sequence[float]]] = []
    if rows := measurements.get("rows"):
        for index, line in enumerate(rows["lines"]):
            _draw_line(image, line, _YELLOW if index == rows["followed"] else _WHITE, thickness)
        captions += _describe_line(rows, rows["lines"][rows["followed"]])
    if edge := measurements.get("edge"):
        _draw_line(image, edge["line"], _CYAN, thickness)
        captions += _describe_line(edge, edge["line"])
    for obstacle in measurements.get("obstacles", ()):
        left, top, right, bottom = obstacle["box"]
        cv2.rectangle(image, (left, top), (right - 1, bottom - 1), _RED, max(1, thickness - 1))
        if obstacle["x"] is not None and bottom - top >= _MIN_CAPTION_FRACTION * height:
            distance = math.hypot(obstacle["x"], obstacle["y"])
            captions.append((f"{obstacle['class']} {distance:.1f} m", (left, bottom)))
    # A caption is omitted where it would cover the top-down view or the caption of something nearer.
    is_covered = np.zeros((height, width), bool)
    if grid is not None and (length := int(_INSET_FRACTION * min(height, width))) > 1:
        image[-length:, -length:] = _render_top_down_view(grid, length)
        is_covered[-length:, -length:] = True
    for text, position in captions:
        _draw_caption(image, text, position, is_covered)


def _describe_line(
    measurement: Mapping[str, Any], line: Sequence[Sequence[float]]
) -> list[tuple[str, Sequence[float]]]:
    if measurement["offset"] is None:
        return []
    return [(f"{measurement['offset']:+.2f} m, {measurement['heading']:+.1f}°", line[len(line) // 3])]


def _draw_line(image: np.ndarray, line: Sequence[Sequence[float]], color: _Color, thickness: int) -> None:
    # 4 fractional bits. OpenCV has the center of the first pixel at 0.
    points = np.round(16 * (np.array(line) - 0.5)).astype(np.int32)
    for stroke_color, stroke_thickness in (_BLACK, thickness + 2), (color, thickness):
        cv2.polylines(image, [points], False, stroke_color, stroke_thickness, cv2.LINE_AA, 4)


def _draw_caption(image: np.ndarray, text: str, position: Sequence[float], is_covered: np.ndarray) -> None:
    height, width = image.shape[:2]
    size = max(10, round(width / 80))
    font = load_font(size)
    caption = Image.new("RGB", (min(width, round(font.getlength(text)) + 4), min(height, round(1.3 * size))))
    ImageDraw.Draw(caption).text((2, caption.height / 2), text, "white", font, anchor="lm")
    left, top = np.clip(position, 0, (width - caption.width, height - caption.height)).astype(int)
    area = np.s_[top : top + caption.height, left : left + caption.width]
    if not is_covered[area].any():
        image[area], is_covered[area] = np.asarray(caption), True


def _render_top_down_view(grid: np.ndarray, length: int) -> np.ndarray:
    """Render the part of `grid` in the camera's direction, with a ring every 5 metres."""
    grid, origin = np.ascontiguousarray(grid.T[::-1, ::-1]), len(grid) // 2
    window, known_cells = origin, np.argwhere(grid != UNKNOWN) - origin
    # The window is the half-size square ahead of, behind or beside the origin, or else centered on it.
    direction = known_cells.mean(axis=0) if len(known_cells) else np.zeros(2)
    direction = np.round(direction / max(np.abs(direction).max(), 1 / RESOLUTION))
    top, left = ((direction + 1) * window / 2).astype(int).tolist()
    grid, scale = grid[top : top + window, left : left + window], length / window
    view = np.full((length, length, 3), _UNKNOWN_COLOR, np.uint8)
    view[cv2.resize((grid == FREE).view(np.uint8), (length, length), interpolation=cv2.INTER_NEAREST) > 0] = (
        _FREE_COLOR
    )
    center = round((origin - left) * scale), round((origin - top) * scale)
    for radius in np.arange(_RING_METRES / RESOLUTION, 2 * window, _RING_METRES / RESOLUTION):
        cv2.circle(view, center, round(radius * scale), (130, 130, 130), 1, cv2.LINE_AA)
    # Area interpolation keeps lines that are one cell wide.
    view[
        cv2.resize((grid == OCCUPIED).astype(np.float32), (length, length), interpolation=cv2.INTER_AREA) > 0
    ] = _RED
    cv2.circle(view, center, max(2, length // 40), _YELLOW, -1, cv2.LINE_AA)
    cv2.rectangle(view, (0, 0), (length - 1, length - 1), _WHITE)
    return view
