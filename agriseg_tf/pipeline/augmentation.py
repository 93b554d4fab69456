"""Random augmentation of training samples. Each function takes its random generator, so results are reproducible."""

import cv2
import numpy as np

#: The probability that a crop is centred on a class sampled by weight, instead of at a uniform position.
CLASS_FOCUS_PROBABILITY = 0.5


def sample_crop_corner(
    mask: np.ndarray, size: tuple[float, float], class_weights: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Sample the position of a crop.

    Args:
        mask: The (H, W) class indices of the frame.
        size: The crop's (height, width), in pixels of `mask`.
        class_weights: The relative probability of centring the crop on each class that `mask` contains, shape (L,).
        rng: The random generator.

    Returns:
        (top, left). A coordinate is negative where the crop is larger than the mask.
    """
    shape = np.array(mask.shape)
    centre = rng.random(2) * shape
    subsampled = mask[::2, ::2]
    weights = class_weights * (np.bincount(subsampled.ravel(), minlength=256)[: len(class_weights)] > 0)
    if rng.random() < CLASS_FOCUS_PROBABILITY and weights.any():
        indices = np.flatnonzero(subsampled == rng.choice(len(weights), p=weights / weights.sum()))
        centre = (
            2 * np.array(np.unravel_index(rng.choice(indices), subsampled.shape))
            + rng.uniform(-0.3, 0.3, 2) * size
        )
    # Clipping, unlike rejection, samples the frame's border about as often as its interior.
    slack = shape - size
    return np.where(
        slack > 0, np.clip(centre - np.divide(size, 2), 0, np.maximum(slack, 0)), rng.random(2) * slack
    )


def jitter_colors(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Randomize an image's exposure and per-band gain, and for 8-bit RGB also its saturation and gamma.

    Args:
        image: A contiguous array of shape (H, W, C) and any dtype.
        rng: The random generator.

    Returns:
        An array of the same shape and dtype.
    """
    saturation = rng.uniform(0.7, 1.3)
    gains = np.exp(rng.uniform(-0.25, 0.25) + rng.uniform(-0.06, 0.06, (image.shape[2], 1)))
    if image.dtype != np.uint8 or image.shape[2] != 3:
        scaled = image * np.float32(gains[:, 0])
        if np.issubdtype(image.dtype, np.integer):
            scaled = scaled.round().clip(np.iinfo(image.dtype).min, np.iinfo(image.dtype).max)
        return scaled.astype(image.dtype)
    color_matrix = saturation * np.eye(3) + (1 - saturation) * np.array([0.299, 0.587, 0.114])
    gamma_curve = 255 * np.linspace(0, 1, 256) ** np.exp(rng.uniform(-0.35, 0.35))
    return cv2.LUT(cv2.transform(image, gains * color_matrix), gamma_curve.round().astype(np.uint8))
