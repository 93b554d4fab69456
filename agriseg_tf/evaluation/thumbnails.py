"""The report's thumbnails: a small JPEG of each image, and transparent layers that the browser composites on it."""

import base64
import io
import math
from typing import Any

import cv2
import numpy as np
from PIL import Image

from agriseg_tf.classes import VOID
from agriseg_tf.evaluation.evaluator import Evaluation
from agriseg_tf.plot.overlay import find_present_classes, render_overlay_layer

Box = tuple[int, int, int, int]

_FRAME_PIXELS = 400 * 400
_CROP_PIXELS = 150 * 150
# A crop is this multiple of its object's size, and at least this fraction of the frame's longer dimension.
_CROP_CONTEXT_FACTOR = 1.6
_MIN_CROP_FRACTION = 0.12
# The size at which a sparse mask's labels are drawn, as a fraction of the frame's longer dimension.
_SPARSE_MARKER_FRACTION = 0.025

# style.css uses the same colours in its legends.
_ERROR_COLOR, _FIXED_COLOR, _TRANSPARENT = (255, 45, 85, 190), (40, 170, 255, 190), (0, 0, 0, 0)
_SPARSE_CORRECT_COLOR, _VOID_COLOR = (255, 255, 255, 220), (45, 62, 100, 200)


class ThumbnailRenderer:
    """Reads one frame of a report once, and renders any number of thumbnails from it."""

    def __init__(self, report: Evaluation, frame_index: int) -> None:
        frame, scores = report.data.frames(report.split)[frame_index], report.by_frame[frame_index]
        self.image, self.mask, self.classes = frame.to_rgb().image(), frame.mask(), report.classes
        self.is_sparse, self.stored_labels = scores.is_sparse, scores.decode_labels()
        self.labels = _resize_labels(self.stored_labels, self.mask.shape)
        self.baseline_labels = (
            report.against.other.by_frame[frame_index].decode_labels() if report.against else None
        )

    def get_downscaled_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the image, mask and predicted labels at the size at which the labels were stored."""
        image = cv2.resize(self.image, self.stored_labels.shape[::-1], interpolation=cv2.INTER_AREA)
        return (
            image,
            _resize_labels(self._dilate_sparse_labels(self.mask), self.stored_labels.shape),
            self.stored_labels,
        )

    def render_frame(self) -> dict[str, Any]:
        """Render the entire frame with its mask, prediction and error layers, as data URLs."""
        height, width = self.mask.shape
        thumbnails = self._render_region((0, 0, height, width), min(_FRAME_PIXELS, self.mask.size))
        size, is_correct = thumbnails["size"], self.labels == self.mask
        thumbnails["errors"] = self._render_error_layer(
            is_correct, [_ERROR_COLOR, _SPARSE_CORRECT_COLOR if self.is_sparse else _TRANSPARENT], size
        )
        if self.baseline_labels is not None:
            categories = np.uint8(2) * is_correct + (
                _resize_labels(self.baseline_labels, self.mask.shape) == self.mask
            )
            thumbnails["changes"] = self._render_error_layer(
                categories, [_TRANSPARENT, _ERROR_COLOR, _FIXED_COLOR, _TRANSPARENT], size
            )
            thumbnails["baseline"] = _encode_layer(
                render_overlay_layer(_resize_labels(self.baseline_labels, size), self.classes.colors)
            )
            thumbnails["classes"] = sorted(
                {*thumbnails["classes"], *find_present_classes(self.baseline_labels, self.classes)}
            )
        return thumbnails

    def render_object_crop(self, box: Box) -> dict[str, Any]:
        """Render an object with its context. "box" is its top, left, bottom and right, as fractions of the crop."""
        start, end, frame_size = np.array(box[:2]), np.array(box[2:]), np.array(self.mask.shape)
        crop_size = np.minimum(
            frame_size,
            math.ceil(max(_CROP_CONTEXT_FACTOR * max(end - start), _MIN_CROP_FRACTION * max(frame_size))),
        )
        corner = np.clip((start + end - crop_size) // 2, 0, frame_size - crop_size)
        relative_box = np.concatenate([(start - corner) / crop_size, (end - corner) / crop_size])
        return self._render_region((*corner, *(corner + crop_size)), _CROP_PIXELS) | {
            "box": relative_box.round(3).tolist()
        }

    def _render_region(self, box: Box, pixel_count: int) -> dict[str, Any]:
        top, left, bottom, right = box
        scale = math.sqrt(pixel_count / ((bottom - top) * (right - left)))
        size = max(1, round(scale * (bottom - top))), max(1, round(scale * (right - left)))
        image, mask, labels = (
            array[top:bottom, left:right] for array in (self.image, self.mask, self.labels)
        )
        image = cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
        mask, labels = _resize_labels(self._dilate_sparse_labels(mask), size), _resize_labels(labels, size)
        return {
            "size": size,
            "image": _encode_data_url(image, "jpeg", quality=65, optimize=True),
            "mask": _encode_layer(render_overlay_layer(mask, self.classes.colors)),
            "labels": _encode_layer(render_overlay_layer(labels, self.classes.colors)),
            "classes": find_present_classes(np.concatenate([mask, labels]), self.classes)
            + [VOID] * bool(mask.max() == VOID),
        }

    def _render_error_layer(
        self, categories: np.ndarray, colors: list[tuple[int, ...]], size: tuple[int, int]
    ) -> str:
        palette = np.full((256, 4), _VOID_COLOR, np.uint8)
        palette[: len(colors)] = colors
        palette_indices = np.where(self.mask == VOID, VOID, categories.astype(np.uint8))
        return _encode_layer(
            palette.take(_resize_labels(self._dilate_sparse_labels(palette_indices), size), 0)
        )

    def _dilate_sparse_labels(self, mask: np.ndarray) -> np.ndarray:
        """Enlarge a sparse mask's labels. Void is the highest value, so erosion expands them into it."""
        marker_size = max(3, round(_SPARSE_MARKER_FRACTION * max(mask.shape)))
        return cv2.erode(mask, np.ones((marker_size, marker_size), np.uint8)) if self.is_sparse else mask


def _resize_labels(labels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return cv2.resize(labels, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)


def _encode_layer(rgba: np.ndarray) -> str:
    return _encode_data_url(rgba, "webp", lossless=True, method=1, quality=0)


def _encode_data_url(array: np.ndarray, image_format: str, **options: Any) -> str:
    file = io.BytesIO()
    Image.fromarray(array).save(file, image_format, **options)
    return f"data:image/{image_format};base64,{base64.b64encode(file.getvalue()).decode()}"
