"""Detection of incorrect masks among a model's ordinary errors.

A model that was trained on a few incorrect masks still predicts their frames much like the others. A mask is
therefore a suspect if either of these holds:

- It would fit the prediction far better if it were flipped, rotated or shifted, or two of its classes swapped.
- The model confidently predicts a class that the mask does not have nearby, over a much larger area than it confuses
  those two classes in other frames. Errors along boundaries, which every frame has, are ignored.

The second test trusts the model, so it is disabled if the model fits too many frames poorly.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from agriseg_tf.metrics.label_error_features import (
    ClassPair,
    LabelErrorCause,
    LabelErrorFeatures,
    compute_error_area,
    compute_swap_gains,
    has_single_class,
)

# An error scores 1 at this multiple of its class pair's mean area in other frames, plus `_MIN_AREA` of the frame.
_ANOMALY_FACTOR = 30
_MIN_AREA = 0.002
# `_MIN_AREA` grows by this multiple of the predicted class's rate of confident errors in other frames.
_FALSE_POSITIVE_FACTOR = 250
# One frame contributes at most this area to the mean, or the area that `_CAP_QUANTILE` of the frames exceed.
_MIN_AREA_CAP = 0.01
_CAP_QUANTILE = 0.1
# Frames with this anomaly score are excluded from the mean.
_OUTLIER_SCORE = 3
# The factor on the anomaly score of a single-class mask.
_SINGLE_CLASS_FACTOR = 8
# If this fraction of the remaining pixels is also wrong, no single object explains the errors.
_MISMATCH_FRACTION = 0.5
# An ambiguous shift must correct this multiple of the median frame's error area.
_AMBIGUOUS_SHIFT_FACTOR = 2.5
# If the model fits more than this fraction of the frames poorly, it is too weak to judge masks.
_MAX_POOR_FIT_FRACTION = 0.25


def describe_weak_model(frames: Sequence[LabelErrorFeatures]) -> str | None:
    """Check whether the model is accurate enough to judge the masks.

    Args:
        frames: The features of every frame.

    Returns:
        A warning for the user if the model is too weak, or else None.
    """
    # Agreement beyond chance is undefined for a single-class mask.
    frame_count = sum(not has_single_class(frame.areas) for frame in frames)
    poor_fit_count = sum(frame.is_poor_fit for frame in frames)
    if poor_fit_count <= _MAX_POOR_FIT_FRACTION * frame_count:
        return None
    return (
        f"The model is too weak to judge these masks: its prediction fits {poor_fit_count} of {frame_count} frames "
        "poorly. Only masks that are empty, or that a swap, flip or shift makes fit, are listed as suspects. "
        "Others may be wrong too. Train on more frames like these, or for longer, and evaluate again."
    )


def detect_label_errors(
    frames: Sequence[LabelErrorFeatures], class_names: Sequence[str]
) -> Iterator[tuple[float, LabelErrorCause | None]]:
    """Score each mask's likelihood of being incorrect.

    Args:
        frames: The features of every frame.
        class_names: The name of each class index.

    Yields:
        Each frame's suspicion, from 0 to 1, and its likely cause if the suspicion is at least 0.5.
    """
    is_model_weak = describe_weak_model(frames) is not None
    frames = _discount_ambiguous_shifts(frames, is_model_weak)
    is_single_class = np.array([bool(frame.areas) and has_single_class(frame.areas) for frame in frames])
    is_reference = np.array([bool(frame.areas) and frame.score < 1 for frame in frames])
    # A single-class mask is unusual in itself, unless most masks have a single class.
    is_unusual = is_single_class & (2 * is_single_class.sum() < is_reference.sum())
    is_reference &= ~is_unusual
    # Outliers would raise the mean of their class pair, and so hide smaller errors.
    is_reference &= [score < _OUTLIER_SCORE for score, _ in _score_anomalies(frames, is_reference.tolist())]
    anomalies = _score_anomalies(frames, is_reference.tolist())
    for frame, has_unusual_mask, (anomaly_score, pair) in zip(frames, is_unusual, anomalies, strict=True):
        anomaly_score *= _SINGLE_CLASS_FACTOR if has_unusual_mask else 1
        if is_model_weak:
            # The score still ranks the frames, but stays below the threshold.
            anomaly_score /= 1 + anomaly_score
        score, cause = max(frame.score, anomaly_score), frame.cause
        if score >= 1 and not cause:
            cause = _diagnose_cause(frame, pair, class_names)
        yield float(1 - 1 / (1 + score)), cause


def _discount_ambiguous_shifts(
    frames: Sequence[LabelErrorFeatures], is_model_weak: bool
) -> list[LabelErrorFeatures]:
    """Drop the cause of each ambiguous shift that is within the model's ordinary boundary error."""
    median_error_area = np.median([compute_error_area(frame.areas) for frame in frames if frame.areas] or [0])
    min_gain = math.inf if is_model_weak else _AMBIGUOUS_SHIFT_FACTOR * float(median_error_area)
    return [
        frame._replace(score=frame.ambiguous_gain / min_gain, cause=None)
        if frame.ambiguous_gain is not None and frame.ambiguous_gain < min_gain
        else frame
        for frame in frames
    ]


def _score_anomalies(
    frames: Sequence[LabelErrorFeatures], is_reference: list[bool]
) -> list[tuple[float, ClassPair]]:
    """Find each frame's most anomalous class pair and its score, relative to the other reference frames."""
    references = list(itertools.compress(frames, is_reference))
    area_caps = _compute_area_caps(references)

    def sum_areas(group: list[LabelErrorFeatures]) -> list[dict[Any, float]]:
        """Sum the confident errors by pair and by predicted class, and the total area by predicted class."""
        by_pair, by_class, predicted_areas = sums = [defaultdict[Any, float](float) for _ in range(3)]
        for frame in group:
            for pair, area in frame.confident_error_areas.items():
                by_pair[pair] += min(area, area_caps[pair])
                by_class[pair[1]] += min(area, area_caps[pair])
            for (_, predicted), area in frame.areas.items():
                predicted_areas[predicted] += area
        return list(sums)

    totals, anomalies = sum_areas(references), []
    for frame, is_included in zip(frames, is_reference, strict=True):
        contributions, strongest = sum_areas([frame] * is_included), (0.0, (0, 0))
        for pair, area in frame.confident_error_areas.items():
            pair_area, false_positive_area, predicted_area = (
                max(0.0, total[key] - contribution[key])
                for total, contribution, key in zip(
                    totals, contributions, (pair, pair[1], pair[1]), strict=True
                )
            )
            mean_area = pair_area / max(1, len(references) - is_included)
            false_positive_rate = false_positive_area / (predicted_area + _MIN_AREA)
            threshold = _ANOMALY_FACTOR * mean_area + _MIN_AREA * (
                1 + _FALSE_POSITIVE_FACTOR * false_positive_rate
            )
            strongest = max(strongest, (area / threshold, pair))
        anomalies.append(strongest)
    return anomalies


def _compute_area_caps(frames: list[LabelErrorFeatures]) -> dict[ClassPair, float]:
    """Compute the maximum that one frame contributes to each class pair's mean area."""
    areas_by_pair: dict[ClassPair, list[float]] = defaultdict(list)
    for frame in frames:
        for pair, area in frame.confident_error_areas.items():
            areas_by_pair[pair].append(area)
    rank = math.ceil(_CAP_QUANTILE * len(frames))
    return {
        pair: max([_MIN_AREA_CAP, *sorted(areas, reverse=True)[rank : rank + 1]])
        for pair, areas in areas_by_pair.items()
    }


def _diagnose_cause(
    frame: LabelErrorFeatures, pair: ClassPair, class_names: Sequence[str]
) -> LabelErrorCause:
    """Find the likely cause for a suspect without a geometric repair, whose most anomalous error is `pair`."""
    areas, true = frame.areas, pair[0]
    area, true_name = areas.get(pair, 0), class_names[true]
    prediction = f"the model predicts {class_names[pair[1]]} on {area:.{int(area < 0.1)}%} of the frame"
    if has_single_class(areas):
        return LabelErrorCause(
            "blank", f"The mask may be blank: it contains only {true_name}, but {prediction}."
        )
    swap_gain, *swap_pair = max(
        (sum(compute_swap_gains(areas, *candidate)), *candidate) for candidate in areas
    )
    if frame.score >= 1 or (swap_gain >= area > 0 and not frame.is_poor_fit):
        first, second = (class_names[int(index)] for index in sorted(swap_pair))
        reason = f"The mask seems to have {first} and {second} swapped."
        return LabelErrorCause("swapped", reason, {"action": "swap", "first": first, "second": second})
    other_error_area = compute_error_area(areas) - area
    if other_error_area > max(area, _MISMATCH_FRACTION * (sum(areas.values()) - area)):
        return LabelErrorCause("mismatch", "The mask hardly fits this image, and may belong to another.")
    if area > areas.get((true, true), 0):
        return LabelErrorCause(
            "wrong_class", f"The mask's {true_name} may have the wrong class: {prediction} there."
        )
    return LabelErrorCause(
        "left_out", f"An object may be missing: {prediction}, where the mask has {true_name}."
    )
