"""Confidence intervals for IoU, by a two-stage Bayesian bootstrap (Rubin).

Frames are strongly correlated, so each draw weights the recordings at random, and within each recording its blocks of
consecutive frames. Each draw also adds a pseudo-frame as a prior, or else a class that occurs once would have an
interval of zero width.
"""

from collections.abc import Hashable, Sequence

import numpy as np

#: The fraction of draws that an interval contains.
CONFIDENCE_LEVEL = 0.95
_DRAW_COUNT = 1000
_PRIOR_WEIGHT = 0.5


def compute_iou(pixel_counts: np.ndarray) -> np.ndarray:
    """Compute IoU (..., L) from true-positive, true and predicted pixels (..., 3, L). It is NaN for absent classes."""
    true_positives, true, predicted = np.moveaxis(pixel_counts, -2, 0)
    return true_positives / np.where(true > 0, true + predicted - true_positives, np.nan)


def compute_finite_mean(scores: np.ndarray) -> np.ndarray:
    """Compute the mean of the finite values along the last axis, or NaN if there are none."""
    counts = np.isfinite(scores).sum(-1)
    return np.nansum(scores, -1) / np.where(counts > 0, counts, np.nan)


def group_indices[Key: Hashable](keys: Sequence[Key]) -> dict[Key, list[int]]:
    """Return the indices at which each key occurs."""
    groups: dict[Key, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return groups


def compute_iou_intervals(pixel_counts: np.ndarray, recordings: Sequence[Hashable]) -> np.ndarray:
    """Compute the interval of each class's IoU and of their mean.

    Args:
        pixel_counts: (frames, 3, L), as for `compute_iou`, with each recording's frames in order.
        recordings: The recording of each frame.

    Returns:
        The lower and upper limits, (L + 1, 2). The last row is the mean's.
    """
    rng = np.random.default_rng(0)
    sums = _draw_weighted_sums(pixel_counts, recordings, rng)
    # The pseudo-frame is either entirely correct or entirely wrong.
    true = rng.gamma(_PRIOR_WEIGHT, _compute_mean_frame_counts(pixel_counts)[1], sums[:, 1].shape)
    prior_true_positives = true * rng.integers(2, size=true.shape)
    return _compute_interval(
        _compute_iou_with_mean(sums + np.stack([prior_true_positives, true, prior_true_positives], 1)),
        _compute_iou_with_mean(pixel_counts.sum(0)),
    )


def compute_difference_intervals(
    pixel_counts_a: np.ndarray, pixel_counts_b: np.ndarray, recordings: Sequence[Hashable]
) -> np.ndarray:
    """Compute the intervals of model A's IoU minus model B's on the same frames. See `compute_iou_intervals`."""
    rng = np.random.default_rng(0)
    sums = _draw_weighted_sums(np.stack([pixel_counts_a, pixel_counts_b], 1), recordings, rng)
    # The pseudo-frame swaps the models' results. So, as in a sign test, five frames are never significant.
    sums += rng.exponential(size=(_DRAW_COUNT, 1, 1, 1)) * np.stack(
        [_compute_mean_frame_counts(pixel_counts_b), _compute_mean_frame_counts(pixel_counts_a)]
    )
    draws = _compute_iou_with_mean(sums)
    return _compute_interval(
        draws[:, 0] - draws[:, 1],
        _compute_iou_with_mean(pixel_counts_a.sum(0)) - _compute_iou_with_mean(pixel_counts_b.sum(0)),
    )


def _compute_iou_with_mean(pixel_counts: np.ndarray) -> np.ndarray:
    """Compute each class's IoU followed by their mean, (..., L + 1)."""
    ious = compute_iou(pixel_counts)
    return np.concatenate([ious, compute_finite_mean(ious)[..., None]], -1)


def _draw_weighted_sums(
    pixel_counts: np.ndarray, recordings: Sequence[Hashable], rng: np.random.Generator
) -> np.ndarray:
    """Compute the weighted sum over the frames for each draw."""
    sums, groups = np.zeros((_DRAW_COUNT, pixel_counts[0].size)), group_indices(recordings).values()
    for members, weight in zip(groups, rng.dirichlet(np.ones(len(groups)), _DRAW_COUNT).T, strict=True):
        block_starts = np.arange(0, len(members), int(len(members) ** (1 / 3)))
        block_sums = np.add.reduceat(pixel_counts[members], block_starts).reshape(len(block_starts), -1)
        weights = rng.dirichlet(np.ones(len(block_starts)), _DRAW_COUNT) * len(block_starts)
        sums += (len(groups) * weight[:, None] * weights) @ block_sums
    return sums.reshape(_DRAW_COUNT, *pixel_counts.shape[1:])


def _compute_mean_frame_counts(pixel_counts: np.ndarray) -> np.ndarray:
    """Compute each class's mean pixel counts over the frames that contain it."""
    return pixel_counts.sum(0) / np.maximum(np.count_nonzero(pixel_counts[:, 1], 0), 1)


def _compute_interval(draws: np.ndarray, scores: np.ndarray) -> np.ndarray:
    low, high = np.quantile(draws, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2], 0)
    return np.stack([np.minimum(low, scores), np.maximum(high, scores)], -1)
