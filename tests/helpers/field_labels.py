"""Small synthetic label maps for the tests of metrics and reports."""

import cv2
import numpy as np

from agriseg_tf.classes import ClassSet

FIELD_CLASSES = ClassSet.from_names(["soil", "crop", "weed"])


def make_field_labels(seed, size=(96, 128)):
    """Draw discs of crop (1) and weed (2) on soil (0)."""
    rng, labels = np.random.default_rng(seed), np.zeros(size, np.uint8)
    for class_index in (1, 1, 1, 1, 2, 2):
        centre = [int(rng.integers(length)) for length in size[::-1]]
        cv2.circle(labels, centre, int(min(size) * rng.uniform(0.08, 0.16)), class_index, -1)
    return labels
