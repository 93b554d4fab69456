"""Per-frame evidence of an incorrect mask. `label_errors` compares it across frames."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from agriseg_tf.classes import VOID
from agriseg_tf.metrics.mask_transforms import MaskRepair, find_best_transform, refine_shift

# Frames are downscaled to about this many cells. Distances are in cells, and areas are fractions of the frame.
_CELL_COUNT = 96 * 72
_NEIGHBOURHOOD = np.ones((3, 3), np.uint8)
# A transform scores 1 if it removes this fraction of the error area, to which the offset is added first.
_TRANSFORM_GAIN_THRESHOLD = 0.25
_AMBIGUOUS_GAIN_THRESHOLD = 0.65
_ERROR_AREA_OFFSET = 0.003
# A swap scores 1 if each of the two classes gains this area.
_SWAP_GAIN_THRESHOLD = 0.001
# A swap and a flip explain a mask of two large regions equally well, and only the swap preserves its boundaries.
# So the swap is preferred if it gains at least this fraction of what the transform gains.
_SWAP_PREFERENCE = 0.8
# An error has full weight from this distance to the mask's nearest pixel of the predicted class.
_FULL_WEIGHT_DISTANCE = 11
# Its weight decays exponentially, on this scale, with the probability that the model gives to the mask's class.
_PROBABILITY_SCALE = 0.02
# Below this value of Cohen's kappa, the prediction does not fit the mask.
_MIN_KAPPA = 0.5

#: A ground-truth class and a predicted class.
ClassPair = tuple[int, int]


class LabelErrorCause(NamedTuple):
    """The likely error in a mask.

    Attributes:
        kind: "blank", "flipped", "shifted", "swapped", "wrong_class", "left_out" or "mismatch".
        reason: A sentence for the user.
        repair: The operation that corrects the mask, if there is one.
    """

    kind: str
    reason: str
    repair: MaskRepair | None = None


class LabelErrorFeatures(NamedTuple):
    """The evidence in one frame.

    Attributes:
        score: How well the best repair explains the errors. From 1, the mask is a suspect.
        cause: The cause, if the mask is empty or the repair is geometric. Otherwise a score from 1 means a swap.
        confident_error_areas: For each class pair, the area of confident errors far from any boundary.
        areas: For each class pair, its total area.
        is_poor_fit: Whether the prediction disagrees with the mask and no repair explains it.
        ambiguous_gain: The area that the repair corrects, if it is a shift that a model error could also explain.
    """

    score: float
    cause: LabelErrorCause | None
    confident_error_areas: dict[ClassPair, float]
    areas: dict[ClassPair, float]
    is_poor_fit: bool = False
    ambiguous_gain: float | None = None


def extract_label_error_features(
    mask: np.ndarray, labels: np.ndarray, scores: np.ndarray | None, is_sparse: bool
) -> LabelErrorFeatures:
    """Compare one mask with the model's prediction.

    Args:
        mask, labels: uint8 class indices, (H, W).
        scores: The model's class probabilities, (h, w, L), on any grid over the frame, or None.
        is_sparse: Whether the mask is only partly labelled. Such a mask is never a suspect.

    Returns:
        The features that `detect_label_errors` takes.
    """
    if is_sparse:
        # Active learning queries the pixels where the model is uncertain, so disagreement is expected.
        return LabelErrorFeatures(0, None, {}, {})
    if mask.min() == VOID:
        cause = LabelErrorCause("blank", "The mask is empty: every pixel is void.")
        return LabelErrorFeatures(math.inf, cause, {}, {})
    cell_size = max(1.0, math.sqrt(mask.size / _CELL_COUNT))
    grid_size = [max(1, round(length / cell_size)) for length in mask.shape[::-1]]
    grid_mask, grid_labels = (
        cv2.resize(array, grid_size, interpolation=cv2.INTER_NEAREST_EXACT) for array in (mask, labels)
    )
    areas = _compute_pair_areas(grid_mask, grid_labels)
    features = LabelErrorFeatures(
        0, None, _compute_confident_error_areas(grid_mask, grid_labels, scores), areas
    )
    # A single-class mask gains from any shift that moves the other predicted classes out of the frame.
    if has_single_class(areas):
        return features

    transform = find_best_transform(grid_mask, grid_labels, is_square=mask.shape[0] == mask.shape[1])
    error_area = compute_error_area(areas)
    threshold = _AMBIGUOUS_GAIN_THRESHOLD if transform.is_ambiguous else _TRANSFORM_GAIN_THRESHOLD
    gain_fraction = transform.gain / (error_area + _ERROR_AREA_OFFSET)
    # The odds of the gain, relative to the odds of the threshold.
    score = gain_fraction / (1 - gain_fraction) * (1 - threshold) / threshold
    swap_gains = {pair: compute_swap_gains(areas, *pair) for pair in areas}
    swap_pair = max(swap_gains, key=lambda pair: sum(swap_gains[pair]))
    is_geometric = score >= 1 and _SWAP_PREFERENCE * transform.gain > sum(swap_gains[swap_pair])
    if is_geometric:
        repaired_areas = _compute_pair_areas(grid_mask, transform.labels)
    else:
        score = max(score, max(map(min, swap_gains.values())) / _SWAP_GAIN_THRESHOLD)
        swap = dict(zip(swap_pair, swap_pair[::-1], strict=True)) if score >= 1 else {}
        repaired_areas = {
            (swap.get(true, true), predicted): area for (true, predicted), area in areas.items()
        }

    if _compute_kappa(repaired_areas) < _MIN_KAPPA:
        # Some repair improves a poor prediction by chance, so it is no evidence against the mask.
        return features._replace(score=score / (1 + score), is_poor_fit=True)
    if not is_geometric:
        return features._replace(score=score)
    if transform.shift:
        transform = refine_shift(transform, mask, labels, cell_size)
    reason = (
        f"The mask seems to {transform.description}. "
        f"Undoing that removes {transform.gain / error_area:.0%} of the errors."
    )
    cause = LabelErrorCause("shifted" if transform.shift else "flipped", reason, transform.repair)
    return features._replace(
        score=score, cause=cause, ambiguous_gain=transform.gain if transform.is_ambiguous else None
    )


def compute_error_area(areas: dict[ClassPair, float]) -> float:
    """Compute the fraction of the frame in which the mask and the prediction differ."""
    return sum(area for (true, predicted), area in areas.items() if true != predicted)


def compute_swap_gains(areas: dict[ClassPair, float], first: int, second: int) -> tuple[float, float]:
    """Compute the area that each of two classes gains if the mask swaps them, or zeros unless both gain."""
    first_gain = areas.get((first, second), 0) - areas.get((first, first), 0)
    second_gain = areas.get((second, first), 0) - areas.get((second, second), 0)
    return (first_gain, second_gain) if min(first_gain, second_gain) > 0 else (0, 0)


def has_single_class(areas: dict[ClassPair, float]) -> bool:
    """Return whether the mask contains fewer than two classes."""
    return len({true for true, _ in areas}) < 2


def _compute_pair_areas(mask: np.ndarray, labels: np.ndarray) -> dict[ClassPair, float]:
    is_labelled = mask != VOID
    return _sum_by_class_pair(mask[is_labelled], labels[is_labelled], None, mask.size)


def _compute_confident_error_areas(
    mask: np.ndarray, labels: np.ndarray, scores: np.ndarray | None
) -> dict[ClassPair, float]:
    """Sum the errors by class pair, weighted by their distance from a boundary and by the model's confidence."""
    is_boundary = cv2.morphologyEx(mask, cv2.MORPH_GRADIENT, _NEIGHBOURHOOD) > 0
    error_indices = np.flatnonzero((mask != labels) & (mask != VOID) & ~is_boundary)
    true, predicted = mask.take(error_indices), labels.take(error_indices)
    distances = np.empty(len(error_indices), np.float32)
    for class_index in np.flatnonzero(np.bincount(predicted)).tolist():
        is_class = predicted == class_index
        distance_map = cv2.distanceTransform((mask != class_index).view(np.uint8), cv2.DIST_C, 3)
        distances[is_class] = distance_map.take(error_indices[is_class])
    weights = ((np.minimum(distances, _FULL_WEIGHT_DISTANCE) - 1) / (_FULL_WEIGHT_DISTANCE - 1)) ** 2
    if scores is not None:
        axes = zip(np.divmod(error_indices, mask.shape[1]), mask.shape, scores.shape, strict=False)
        rows, columns = (
            (2 * position + 1) * node_count // (2 * length) for position, length, node_count in axes
        )
        weights *= np.exp(scores[rows, columns, true] / -_PROBABILITY_SCALE)
    return _sum_by_class_pair(true, predicted, weights, mask.size)


def _sum_by_class_pair(
    true: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None, cell_count: int
) -> dict[ClassPair, float]:
    class_count = int(predicted.max(initial=0)) + 1
    sums = np.bincount(true.astype(np.intp) * class_count + predicted, weights) / cell_count
    codes = np.flatnonzero(sums)
    return {
        divmod(code, class_count): area
        for code, area in zip(codes.tolist(), sums[codes].tolist(), strict=True)
    }


def _compute_kappa(areas: dict[ClassPair, float]) -> float:
    """Compute Cohen's kappa: 1 for perfect agreement, and 0 for chance. The mask must have two or more classes."""
    true_areas: dict[int, float] = {}
    for (true, _), area in areas.items():
        true_areas[true] = true_areas.get(true, 0) + area
    total = sum(true_areas.values())
    observed = sum(areas.get((index, index), 0) for index in true_areas) / total
    expected = sum(true_areas.get(predicted, 0) * area for (_, predicted), area in areas.items()) / total**2
    return (observed - expected) / (1 - expected)
