"""Render the images that the pages show: frames, prediction previews and answer thumbnails."""

import io

import cv2
import numpy as np
from PIL import Image

from agriseg_tf.classes import ClassSet
from agriseg_tf.labeling.regions import resize_rgb_image
from agriseg_tf.plot.overlay import paint

_PREVIEW_HEIGHT = 240
_THUMBNAIL_SIZE = 128
# The same crop and brightening as in static/magnifier.js.
_MIN_CROP_SIZE = 48
_CROP_FRACTION = 0.2
_TARGET_BRIGHTNESS = 70
_MAX_GAIN = 3


def encode_jpeg(image: np.ndarray) -> bytes:
    """Encode an RGB `image` at high quality, without chroma subsampling."""
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=95, subsampling=0)
    return file.getvalue()


def resize_for_preview(image: np.ndarray) -> np.ndarray:
    """Resize `image` to the preview height, or less if it is over three times as wide as high."""
    height, width = image.shape[:2]
    scale = _PREVIEW_HEIGHT / max(height, width / 3)
    return resize_rgb_image(image, (max(1, round(height * scale)), max(1, round(width * scale))))


def draw_prediction(
    image: np.ndarray, labels: np.ndarray, logits: np.ndarray, classes: ClassSet
) -> np.ndarray:
    """Overlay a classifier's prediction on an image.

    Args:
        image: The RGB image.
        labels: The K labels that the classifier knows.
        logits: Their (h, w, K) logits, on a grid that spans the image.
        classes: Provides the colors.

    Returns:
        The overlay, or `image` if there are fewer than two labels.
    """
    if len(labels) < 2:
        return image
    # The blur approximates the graph cut in training, and hides small errors that need no answer.
    planes = [
        cv2.resize(cv2.GaussianBlur(plane, (0, 0), 0.7), image.shape[1::-1])
        for plane in logits.transpose(2, 0, 1)
    ]
    return paint(image, labels[np.argmax(planes, 0)], classes)


def crop_thumbnail(image: np.ndarray, y: int, x: int) -> np.ndarray:
    """Return a square thumbnail centered on the pixel (`y`, `x`) of `image`, brightened if it is dark."""
    height, width = image.shape[:2]
    radius = int(max(_MIN_CROP_SIZE, _CROP_FRACTION * (height * width) ** 0.5) / 2)
    crop = Image.fromarray(image).crop((x - radius, y - radius, x + radius + 1, y + radius + 1))
    thumbnail = resize_rgb_image(np.asarray(crop), (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    brightness = image[max(0, y - radius) : y + radius + 1, max(0, x - radius) : x + radius + 1].max(2).mean()
    return cv2.convertScaleAbs(thumbnail, alpha=np.clip(_TARGET_BRIGHTNESS / (brightness + 1), 1, _MAX_GAIN))
