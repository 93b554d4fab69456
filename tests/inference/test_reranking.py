import numpy as np
import pytest
import tensorflow as tf
from scipy.stats import entropy

from agriseg_tf.errors import UsageError
from agriseg_tf.inference import reranking_costs
from agriseg_tf.inference.reranking import SMOOTHING, count_classes_per_patch, select_best_proposal


@pytest.mark.parametrize("background", [None, 2])
def test_costs_are_equation_1(background):
    rng = np.random.default_rng(0)
    probabilities, proposals = rng.dirichlet(np.ones(3), (2, 2, 3)), rng.integers(3, size=(2, 4, 4, 6))
    probabilities[0, 0, 0] = 1, 0, 0
    expected = np.zeros((2, 4))
    for frame, index, row, column in np.ndindex(2, 4, 2, 3):
        patch = proposals[frame, index, 2 * row : 2 * row + 2, 2 * column : 2 * column + 2]
        fractions = np.bincount(patch.ravel(), minlength=3) / 4
        p, q = probabilities[frame, row, column] + SMOOTHING / 3, fractions + SMOOTHING / 3
        expected[frame, index] += entropy(p, q) + entropy(q, p) + (0.02 * fractions[2] if background else 0)
    np.testing.assert_allclose(
        reranking_costs(probabilities, proposals, background=background), expected, rtol=1e-5
    )


def test_class_counts_ignore_void():
    counts = count_classes_per_patch(tf.constant([[[0, 255, 255, 255], [1, 1, 255, 255]]]), 2, (1, 2))
    assert counts.numpy().tolist() == [[[[1, 2], [0, 0]]]]


def test_every_pixel_falls_in_one_of_nearly_equal_patches():
    counts = count_classes_per_patch(tf.zeros((1, 350, 500), tf.int32), 1, (13, 13)).numpy()
    assert counts.sum() == 350 * 500 and 26 * 38 <= counts.min() <= counts.max() <= 27 * 39


def test_void_proposal_ranks_below_a_correct_one():
    proposals = tf.constant([[[[255, 255]], [[1, 0]], [[0, 1]]]])
    assert select_best_proposal([[[[0.99, 0.01], [0.01, 0.99]]]], proposals).numpy().tolist() == [[[0, 1]]]


def test_invalid_proposals_are_rejected():
    probabilities = np.full((1, 2, 2, 2), 0.5)
    for shape in ((3, 4, 4), (2, 3, 4, 4), (1, 0, 4, 4)):
        with pytest.raises(UsageError, match=r"\(B, M, H, W\)"):
            reranking_costs(probabilities, np.zeros(shape, int))
    with pytest.raises(tf.errors.InvalidArgumentError, match="class indices from 0 to"):
        reranking_costs(probabilities, np.full((1, 3, 4, 4), 2))
    with pytest.raises(UsageError, match="`background` is 2"):
        reranking_costs(probabilities, np.zeros((1, 3, 4, 4), int), background=2)
