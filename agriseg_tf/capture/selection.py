"""Selecting frames to label: sharp, well exposed, distinct, evenly spaced, and uncertain for a model."""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
from tqdm import tqdm

from agriseg_tf.capture.deduplication import DuplicateFilter, create_thumbnail, downscale_by_halving
from agriseg_tf.concurrency import map_in_threads
from agriseg_tf.data.splits import sample_evenly
from agriseg_tf.errors import UsageError

# A frame below this quality score is selected only if too few others remain.
_MIN_QUALITY = 0.4
# The model scores this many candidates for each selected frame.
_CANDIDATES_PER_FRAME = 3
_ANALYSIS_LENGTH = 480


def select_frames(
    images: Sequence[np.ndarray | Callable[[], np.ndarray]], count: int, model: Any = None
) -> list[int]:
    """Select evenly spaced images, after discarding low-quality ones and near duplicates.

    Args:
        images: In capture order. RGB arrays, or functions that return one, so that they need not all be in
            memory. The functions are called from several threads.
        count: The number of images to select.
        model: A segmentation model. If given, each selected image is the most uncertain of a few neighbors.

    Returns:
        The sorted indices of `count` images, or of all if there are fewer.

    Raises:
        UsageError: If `count` is below 1.
    """
    validate_frame_count(count)
    if len(images) <= count:
        return list(range(len(images)))

    def load_image(index: int) -> np.ndarray:
        image = images[index]
        return image() if callable(image) else image

    def analyze_image(index: int) -> tuple[tuple[float, float], np.ndarray]:
        image = downscale_by_halving(load_image(index), _ANALYSIS_LENGTH)
        return measure_image_quality(image), create_thumbnail(image)

    def compute_uncertainty(index: int) -> float:
        return float(1 - model.scores(load_image(index)[None]).max(axis=-1).mean())

    analyses = map_in_threads(analyze_image, range(len(images)))
    measurements, thumbnails = zip(
        *tqdm(analyses, "Comparing frames", len(images), leave=False, delay=1, disable=None), strict=True
    )
    quality, duplicate_filter = compute_quality_scores(np.array(measurements)), DuplicateFilter()
    acceptable = np.flatnonzero(quality >= min(_MIN_QUALITY, np.sort(quality)[-count])).tolist()
    distinct = [index for index in acceptable if duplicate_filter.add_if_new(thumbnails[index])]
    if len(distinct) <= count:
        duplicates = sorted(set(acceptable) - set(distinct))
        return sorted(distinct + sample_evenly(duplicates, count - len(distinct)))
    if model is None:
        return sample_evenly(distinct, count)
    candidate_groups = np.array_split(sample_evenly(distinct, _CANDIDATES_PER_FRAME * count), count)
    return [
        max(group.tolist(), key=compute_uncertainty)
        for group in tqdm(candidate_groups, "Scoring frames", leave=False, delay=1, disable=None)
    ]


def validate_frame_count(count: int) -> None:
    """Raise `UsageError` if `count` is below 1."""
    if count < 1:
        raise UsageError(f"The number of frames to select must be at least 1, not {count}.")


def measure_image_quality(image: np.ndarray) -> tuple[float, float]:
    """Return an RGB image's sharpness, which is meaningful only relative to others, and its exposure from 0 to 1."""
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    blurred = cv2.blur(gray, (7, 7))

    def compute_gradient_norm(plane: np.ndarray, direction: tuple[int, int]) -> float:
        return cv2.norm(cv2.Sobel(plane, cv2.CV_16S, *direction), cv2.NORM_L2)

    # The ratio is independent of contrast. Motion blur affects one direction, so the worse one counts.
    sharpness = min(
        compute_gradient_norm(gray, direction) / (compute_gradient_norm(blurred, direction) + 1) - 1
        for direction in ((1, 0), (0, 1))
    )
    histogram = cv2.calcHist([gray], [0], None, [256], [0, 256]).ravel() / gray.size
    low_level, high_level = np.searchsorted(histogram.cumsum(), [0.02, 0.98])
    exposure = min(1, histogram[12:248].sum() / 0.6) * min(1, (high_level - low_level) / 80)
    return max(sharpness, 0.0), float(exposure)


def compute_quality_scores(measurements: np.ndarray) -> np.ndarray:
    """Score rows of `measure_image_quality` from 0 to 1, relative to their upper quartile, which may be dark too."""
    reference = np.quantile(measurements, 0.75, axis=0).clip(1e-6) * (0.7, 0.9)
    return (measurements / reference).clip(1e-3, 1).prod(axis=1) ** 2
