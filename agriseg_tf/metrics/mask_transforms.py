"""Search for the shift, flip or rotation that best explains how a mask differs from a prediction.

The search transforms the prediction rather than the mask, which is equivalent and leaves void in place.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import cv2
import numpy as np

from agriseg_tf.classes import VOID

#: An operation that corrects a mask, as JSON values. "action" is "swap", with the class names "first" and "second";
#: "shift", by "dy" pixels down and "dx" right; "flip_horizontal", "flip_vertical", "rotate_180", "rotate_clockwise",
#: "rotate_counterclockwise" or "transpose".
MaskRepair = dict[str, str | int]
Shift = tuple[int, int]

_DIRECTIONS = [(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1) if dy or dx]
_INITIAL_SHIFTS = [(distance * dy, distance * dx) for distance in (1, 3, 6) for dy, dx in _DIRECTIONS]
_MAX_SHIFT = 16
# A shift is ambiguous if one kind of error accounts for more than this fraction of what it corrects.
_MAX_SINGLE_ERROR_FRACTION = 0.8


class MaskTransform(NamedTuple):
    """A transform that the mask may have undergone.

    Attributes:
        gain: The fraction of the frame that undoing the transform corrects.
        labels: The prediction with the transform applied.
        description: A phrase that completes "The mask seems to".
        repair: The inverse transform.
        shift: The (down, right) offset, if the transform is a shift.
        is_ambiguous: Whether the shift corrects only one kind of error. A shifted region has opposite errors on its
            opposite edges, so the model may instead have misplaced one boundary, such as a straight field edge.
    """

    gain: float
    labels: np.ndarray
    description: str
    repair: MaskRepair
    shift: Shift | None = None
    is_ambiguous: bool = False


def find_best_transform(mask: np.ndarray, labels: np.ndarray, *, is_square: bool) -> MaskTransform:
    """Find the transform of `labels` that agrees most with `mask`.

    Args:
        mask, labels: uint8 class indices at a low resolution, (h, w).
        is_square: Whether the frame is square at full resolution, which allows quarter turns.

    Returns:
        The transform. Its gain is 0 if none improves the agreement.
    """
    baseline = np.count_nonzero(mask == labels)
    shift_labels = _make_shifter(labels, _MAX_SHIFT)
    shift = _climb_agreement(mask, shift_labels, (0, 0), _INITIAL_SHIFTS, _MAX_SHIFT)
    # A real shift is a local maximum. One that reaches the limit only moves the model's errors out of the frame.
    if _MAX_SHIFT in map(abs, shift):
        shift = 0, 0
    candidates = [_describe_shift(shift_labels(shift), shift), *_generate_orientations(labels, is_square)]
    gains = [
        int(np.count_nonzero(mask == candidate.labels) - baseline) / mask.size for candidate in candidates
    ]
    best = candidates[gains.index(max(gains))]
    is_ambiguous = best.shift is not None and _corrects_one_error_kind(mask, labels, best.labels)
    return best._replace(gain=max(gains), is_ambiguous=is_ambiguous)


def refine_shift(
    transform: MaskTransform, mask: np.ndarray, labels: np.ndarray, cell_size: float
) -> MaskTransform:
    """Refine a shift from cells to pixels.

    Args:
        transform: A shift that `find_best_transform` found.
        mask, labels: The same frame at full resolution, (H, W).
        cell_size: The width of a low-resolution cell in pixels.

    Returns:
        `transform` with its shift, description and repair in pixels.
    """
    dy, dx = transform.shift or (0, 0)
    shift, stride = (round(dy * cell_size), round(dx * cell_size)), math.ceil(cell_size)
    limit = max(map(abs, shift)) + 2 * stride
    shift_labels = _make_shifter(labels, limit)
    while stride > 1:
        stride = math.ceil(stride / 2)
        offsets = [(stride * row, stride * column) for row, column in _DIRECTIONS]
        shift = _climb_agreement(mask, shift_labels, shift, offsets, limit)
    return _describe_shift(transform.labels, shift)._replace(
        gain=transform.gain, is_ambiguous=transform.is_ambiguous
    )


def _make_shifter(labels: np.ndarray, limit: int) -> Callable[[Shift], np.ndarray]:
    """Return a function that shifts `labels` by up to `limit`, replicating its border."""
    padded = cv2.copyMakeBorder(labels, limit, limit, limit, limit, cv2.BORDER_REPLICATE)
    height, width = labels.shape

    def shift_labels(shift: Shift) -> np.ndarray:
        top, left = limit - shift[0], limit - shift[1]
        return padded[top : top + height, left : left + width]

    return shift_labels


def _climb_agreement(
    mask: np.ndarray,
    shift_labels: Callable[[Shift], np.ndarray],
    shift: Shift,
    offsets: list[Shift],
    limit: int,
) -> Shift:
    """Hill-climb from `shift`: the first step by one of `offsets`, and further steps by 1."""
    best_count = np.count_nonzero(mask == shift_labels(shift))
    while True:
        candidates = ((shift[0] + dy, shift[1] + dx) for dy, dx in offsets)
        count, best_shift = max(
            (np.count_nonzero(mask == shift_labels(candidate)), candidate)
            for candidate in candidates
            if abs(candidate[0]) <= limit and abs(candidate[1]) <= limit
        )
        if count <= best_count:
            return shift
        best_count, shift, offsets = count, best_shift, _DIRECTIONS


def _corrects_one_error_kind(mask: np.ndarray, labels: np.ndarray, shifted_labels: np.ndarray) -> bool:
    """Return whether a single (true, predicted) class pair dominates the net reduction of errors."""
    is_changed = (labels != shifted_labels) & (mask != VOID)
    true = mask[is_changed].astype(np.intp)
    class_count = int(max(true.max(initial=0), labels.max())) + 1
    before, after = (
        np.bincount(true * class_count + predicted[is_changed], minlength=class_count**2)
        for predicted in (labels, shifted_labels)
    )
    reductions = before - after
    reductions[:: class_count + 1] = 0
    return bool(reductions.max() > _MAX_SINGLE_ERROR_FRACTION * reductions.clip(0).sum())


def _generate_orientations(labels: np.ndarray, is_square: bool) -> Iterator[MaskTransform]:
    orientations = [
        (cv2.flip(labels, 1), "flipped horizontally", "flip_horizontal"),
        (cv2.flip(labels, 0), "flipped vertically", "flip_vertical"),
        (cv2.flip(labels, -1), "rotated by 180°", "rotate_180"),
    ]
    if is_square:
        orientations += [
            (np.rot90(labels, -1), "rotated clockwise by 90°", "rotate_counterclockwise"),
            (np.rot90(labels), "rotated anticlockwise by 90°", "rotate_clockwise"),
            (labels.T, "transposed", "transpose"),
        ]
    for oriented_labels, description, action in orientations:
        yield MaskTransform(0, oriented_labels, f"be {description}", {"action": action})


def _describe_shift(shifted_labels: np.ndarray, shift: Shift) -> MaskTransform:
    directions = ("too high", "too low"), ("too far left", "too far right")
    phrases = (
        f"{abs(offset)} pixels {direction[offset > 0]}"
        for offset, direction in zip(shift, directions, strict=True)
        if offset
    )
    repair: MaskRepair = {"action": "shift", "dy": -shift[0], "dx": -shift[1]}
    return MaskTransform(0, shifted_labels, f"lie about {' and '.join(phrases)}", repair, shift)
