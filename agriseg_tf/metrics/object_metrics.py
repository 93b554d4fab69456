"""Boundary and object metrics, which pixel counts do not capture."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from skimage.measure import label as label_components

from agriseg_tf.classes import VOID
from agriseg_tf.run_length_encoding import find_runs

#: A boundary pixel is matched within this fraction of the frame's diagonal, along each axis.
BOUNDARY_TOLERANCE = 0.005
#: A predicted region below this fraction of the frame is a speck.
SPECK_AREA_FRACTION = 0.0005
#: The minimum fraction of the frame for each object size. Smaller regions are ignored as annotation noise.
OBJECT_SIZES = {"small": 0.0001, "medium": 0.001, "large": 0.01}


def count_boundary_pixels(mask: np.ndarray, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Count each class's boundary pixels, (L, 4): true, true and matched, predicted, predicted and matched."""
    true, predicted = (
        _extract_boundaries(mask),
        _extract_boundaries(np.where(mask == VOID, VOID, labels).astype(np.uint8)),
    )
    kernel = np.ones((2 * max(1, round(BOUNDARY_TOLERANCE * math.hypot(*mask.shape))) + 1,) * 2, np.uint8)
    counts = np.zeros((num_classes, 4), np.int64)
    for index in np.union1d(true[true != VOID], predicted[predicted != VOID]):
        true_boundary, predicted_boundary = (
            (true == index).view(np.uint8),
            (predicted == index).view(np.uint8),
        )
        parts = (
            true_boundary,
            true_boundary & cv2.dilate(predicted_boundary, kernel),
            predicted_boundary,
            predicted_boundary & cv2.dilate(true_boundary, kernel),
        )
        counts[index] = [np.count_nonzero(part) for part in parts]
    return counts


def _extract_boundaries(labels: np.ndarray) -> np.ndarray:
    """Return the label of each pixel that is adjacent to another class, and void elsewhere."""
    is_boundary = np.zeros(labels.shape, bool)
    for before, after in ((np.s_[:-1], np.s_[1:]), (np.s_[:, :-1], np.s_[:, 1:])):
        differs = (labels[before] != labels[after]) & (labels[before] != VOID) & (labels[after] != VOID)
        is_boundary[before] |= differs
        is_boundary[after] |= differs
    return np.where(is_boundary, labels, np.uint8(VOID))


class PairedRuns:
    """A joint run-length encoding of a mask and its predicted labels, by row.

    Attributes:
        starts, lengths: The flat index and pixel count of each run.
        true, predicted: The ground-truth and predicted class of each run.
    """

    def __init__(self, mask: np.ndarray, labels: np.ndarray) -> None:
        self.starts, self.lengths = find_runs(mask, labels, within_rows=True)
        self.true, self.predicted = mask.take(self.starts), labels.take(self.starts)

    def compute_confusion_matrix(self, num_classes: int) -> np.ndarray:
        """Count pixels by ground-truth class (row) and predicted class (column), ignoring void."""
        is_labelled = self.true != VOID
        cell_indices = self.true[is_labelled].astype(int) * num_classes + self.predicted[is_labelled]
        counts = np.bincount(cell_indices, self.lengths[is_labelled], num_classes**2)
        return counts.astype(np.int64).reshape(num_classes, num_classes)


class ObjectError(NamedTuple):
    """A missed or false-positive object.

    Attributes:
        area_fraction: Its misclassified pixels, as a fraction of the frame.
        box: Top, left, bottom and right.
        confused_class: The most frequent class of those pixels in the other label map.
    """

    area_fraction: float
    box: tuple[int, int, int, int]
    confused_class: int


class ConnectedObjects:
    """The connected components of a mask or of its predicted labels.

    Attributes:
        classes, area_fractions: For each component.
        is_failed: For each component, whether over half of its pixels are misclassified.
    """

    def __init__(self, label_map: np.ndarray, runs: PairedRuns, *, predicted: bool) -> None:
        run_classes, self._other_classes = (
            (runs.predicted, runs.true) if predicted else (runs.true, runs.predicted)
        )
        self._runs, self._shape = runs, label_map.shape
        self._regions = label_components(label_map, background=VOID, connectivity=2).take(runs.starts)
        self._error_lengths = runs.lengths * ((runs.true != runs.predicted) & (runs.true != VOID))
        areas, self._error_areas = (
            np.bincount(self._regions, x) for x in (runs.lengths, self._error_lengths)
        )
        self.classes = np.full(len(areas), VOID)
        self.classes[self._regions] = run_classes
        self.area_fractions, self.is_failed = areas / label_map.size, 2 * self._error_areas > areas
        self._size_indices = np.digitize(self.area_fractions, list(OBJECT_SIZES.values())) - 1
        self._is_counted = (self.classes != VOID) & (self._size_indices >= 0)

    def count_by_class_and_size(self, num_classes: int) -> np.ndarray:
        """Count objects by class and size, (L, 3, 2): all objects, and those that failed."""
        counts, is_counted = np.zeros((num_classes, len(OBJECT_SIZES), 2), np.int64), self._is_counted
        np.add.at(
            counts,
            (self.classes[is_counted], self._size_indices[is_counted]),
            np.stack([is_counted, self.is_failed], -1)[is_counted],
        )
        return counts

    def find_largest_errors(self) -> dict[int, ObjectError]:
        """Find each class's failed object with the most misclassified pixels."""
        failed_regions = np.flatnonzero(self._is_counted & self.is_failed)
        largest = {
            int(self.classes[region]): region
            for region in failed_regions[np.argsort(self._error_areas[failed_regions])]
        }
        return {index: self._describe_error(region) for index, region in largest.items()}

    def _describe_error(self, region: int) -> ObjectError:
        run_indices = np.flatnonzero(self._regions == region)
        rows, columns = np.divmod(self._runs.starts[run_indices], self._shape[1])
        right = (columns + self._runs.lengths[run_indices]).max()
        return ObjectError(
            float(self._error_areas[region]) / math.prod(self._shape),
            (int(rows[0]), int(columns.min()), int(rows[-1]) + 1, int(right)),
            int(np.bincount(self._other_classes[run_indices], self._error_lengths[run_indices]).argmax()),
        )
