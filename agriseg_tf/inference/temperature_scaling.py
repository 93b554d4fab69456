"""Confidence calibration: of the pixels with a confidence of 0.8, 80% should be correct."""

from collections.abc import Iterable

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from agriseg_tf.classes import VOID

_TEMPERATURE_RANGE = 0.25, 8.0
_PIXELS_PER_FRAME = 2000
_MAX_PIXELS = 200_000
_BIN_COUNT = 15


def fit_temperature(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> float:
    """Find the divisor of a model's costs that minimizes the Brier score of its confidence.

    Args:
        pairs: For each held-out frame, its scores (h, w, L) at a temperature of 1, on any grid that spans the frame,
            and its mask (H, W).

    Returns:
        The temperature, or 1 if no pixel is labeled.

    Example:
        >>> scores = np.tile([0.99, 0.01], (10, 10, 1))
        >>> mask = (np.arange(100).reshape(10, 10) < 10).astype(np.uint8)  # The accuracy is 90%, not 99%.
        >>> round(fit_temperature([(scores, mask)]), 1)
        2.1
    """
    rng, sampled_scores, ground_truth = np.random.default_rng(0), [], []
    for scores, mask in pairs:
        labeled = np.flatnonzero(mask != VOID)
        pixels = rng.choice(labeled, min(len(labeled), _PIXELS_PER_FRAME), replace=False)
        rows, columns = (
            (2 * coordinates + 1) * grid_length // (2 * mask_length)
            for coordinates, grid_length, mask_length in zip(
                np.unravel_index(pixels, mask.shape), scores.shape[:2], mask.shape, strict=True
            )
        )
        sampled_scores.append(np.asarray(scores)[rows, columns])
        ground_truth.append(mask.flat[pixels])
    if not (pixel_count := sum(map(len, ground_truth))):
        return 1.0
    step = -(-pixel_count // _MAX_PIXELS)
    logits = np.log(np.concatenate(sampled_scores)[::step].astype(np.float32) + 1e-30)
    is_correct = logits.argmax(-1) == np.concatenate(ground_truth)[::step]

    def compute_brier_score(log_temperature: float) -> float:
        # Unlike the log-likelihood, it is not dominated by a few confident pixels with a mislabeled mask.
        confidence = softmax(logits / np.float32(np.exp(log_temperature)), -1).max(-1)
        return float(np.mean(np.square(confidence - is_correct), dtype=np.float64))

    result = minimize_scalar(compute_brier_score, bounds=np.log(_TEMPERATURE_RANGE), options={"xatol": 0.005})
    return float(np.exp(result.x))


def compute_calibration_error(frames: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> float:
    """Compute the expected calibration error over the labeled pixels.

    Args:
        frames: The labels, confidence and mask of each frame.

    Returns:
        The mean difference between confidence and accuracy in 15 equal bins of confidence, weighted by pixel count.
    """
    differences, pixel_count = np.zeros(_BIN_COUNT), 0
    for labels, confidence, mask in frames:
        is_labeled = mask != VOID
        values, is_correct = confidence[is_labeled], (labels == mask)[is_labeled]
        bins = np.minimum(values * _BIN_COUNT, _BIN_COUNT - 1).astype(int)
        differences += np.bincount(bins, values - is_correct, _BIN_COUNT)
        pixel_count += len(values)
    return float(np.abs(differences).sum() / max(pixel_count, 1))
