"""Find the answers in a mask, and score how well each agrees with all other labels."""

import math

import cv2
import numpy as np
from scipy import linalg

from agriseg_tf.labeling.annotation_store import UNLABELED
from agriseg_tf.labeling.proposals import compute_rbf_kernel

# A larger connected area of labels is a brush stroke. Up to this size, it consists of adjacent answers.
_MAX_ANSWER_AREA = 3
# Tuned on simulated answers for training frames of CamVid and Yamaha-CMU Off-Road.
_PATCH_WEIGHT = 0.4
_CONTEXT_WEIGHT = 0.6
_KERNEL_BIAS = 0.1
_LABEL_NOISE = 0.5
# Bounds the cubic cost. More examples are scored in separate random batches.
_MAX_BATCH_SIZE = 3000


def find_answers(labels: np.ndarray) -> np.ndarray:
    """Return the (N, 2) coordinates (y, x) of the isolated labeled pixels in (H, W) `labels`."""
    is_labeled = labels != UNLABELED
    _, components, statistics, _ = cv2.connectedComponentsWithStats(is_labeled.view(np.uint8), connectivity=4)
    is_small = statistics[:, cv2.CC_STAT_AREA] <= _MAX_ANSWER_AREA
    return np.argwhere(is_labeled & is_small.take(components))


def compute_label_agreement(
    embeddings: np.ndarray, context_embeddings: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Predict each example from all the others, by leave-one-out kernel ridge regression in closed form.

    The query classifier cannot do this, because it has been fitted to the wrong answers too. The context matters
    because most correct answers that look wrong lie on an outline, next to their class.

    Args:
        embeddings: The (N, D) embedding of each example's patch.
        context_embeddings: The (N, D) embedding of the 3×3 patches around it.
        labels: The (N,) labels.

    Returns:
        The (N,) predicted score of each example's own label, which is near 0 for a likely mistake and near 1 for a
        typical example, and the (N,) labels with the highest predicted score.
    """
    descriptors = np.hstack([_PATCH_WEIGHT**0.5 * embeddings, _CONTEXT_WEIGHT**0.5 * context_embeddings])
    values, channels = np.unique(labels, return_inverse=True)
    scores = np.eye(len(values), dtype=np.float32)[channels]
    batch_count = math.ceil(len(labels) / _MAX_BATCH_SIZE)
    for batch in np.array_split(np.random.default_rng(0).permutation(len(labels)), batch_count):
        kernel = compute_rbf_kernel(descriptors[batch], descriptors[batch]) + _KERNEL_BIAS
        kernel[np.diag_indices_from(kernel)] += _LABEL_NOISE
        inverse = linalg.inv(kernel, overwrite_a=True)
        scores[batch] -= inverse @ scores[batch] / inverse.diagonal()[:, None]
    return scores[np.arange(len(labels)), channels], values[scores.argmax(1)]
