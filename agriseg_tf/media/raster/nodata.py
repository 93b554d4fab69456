"""The values that a network gets for pixels without data."""

import numpy as np

_MAX_SAMPLE_COUNT = 4096


def fill_invalid_pixels(pixels: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Return `pixels` (H, W, C) with the mean of the valid pixels wherever `is_valid` (H, W) is False.

    A black border or a nodata value would change the labels next to it, and NaN would spread over the entire tile.
    """
    if is_valid.all():
        return pixels
    indices = np.flatnonzero(is_valid)
    samples = pixels[np.unravel_index(indices[:: len(indices) // _MAX_SAMPLE_COUNT + 1], is_valid.shape)]
    filled = pixels.copy()
    for band, mean in enumerate(samples.mean(0) if len(samples) else np.zeros(pixels.shape[2])):
        np.copyto(filled[..., band], mean, "unsafe", where=~is_valid)
    return filled
