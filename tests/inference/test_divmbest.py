import itertools

import numpy as np
import pytest

from agriseg_tf import ops
from agriseg_tf.errors import UsageError
from agriseg_tf.inference import disagreement, diverse_labellings

POTTS = 1 - np.eye(2, dtype=np.float32)[None]


@pytest.mark.parametrize("seed", range(3))
def test_each_labeling_is_optimal_after_earlier_labels_are_penalized(seed):
    rng = np.random.default_rng(seed)
    unary, weights = rng.normal(size=(3, 3, 2)), rng.random((3, 3, 2, 1))
    solutions = diverse_labellings(unary[None], POTTS, weights[None], count=5, diversity=0.6).numpy()[0]

    all_labelings = np.array(list(itertools.product((0, 1), repeat=9))).reshape(-1, 3, 3)
    energies = ops.energy(
        all_labelings, np.tile(unary, (512, 1, 1, 1)), POTTS, np.tile(weights, (512, 1, 1, 1, 1))
    ).numpy()
    for labels in solutions:
        np.testing.assert_array_equal(labels, all_labelings[energies.argmin()])
        energies = energies + 0.6 * (all_labelings == labels).sum((1, 2))
    assert len(np.unique(solutions, axis=0)) > 1


def test_graph_with_per_edge_tables_absent_nodes_and_forbidden_labels():
    unary = np.array([[[0, 0.1, np.inf], [0, 9, 9], [0.2, 0, 9], [0, 0, 0]]] * 2)
    edges = [[[0, 1], [1, 2], [-1, -1]]] * 2
    tables = np.tile(0.01 * (1 - np.eye(3)), (2, 3, 1, 1))
    present = [[True, True, True, False]] * 2
    solutions = diverse_labellings(unary, tables, edges=edges, present=present, count=3, diversity=1.0)
    assert solutions.numpy().tolist() == [[[0, 0, 1, 255], [1, 0, 0, 255], [0, 0, 1, 255]]] * 2


def test_frame_with_one_low_energy_labeling_repeats_it():
    solutions = diverse_labellings([[[[0.0, 50.0], [0.0, 50.0]]]], POTTS, np.ones((1, 1, 2, 2, 1)))
    assert solutions.shape == (1, 10, 1, 2)
    assert not solutions.numpy().any() and not disagreement(solutions).any()


def test_disagreement_is_the_fraction_of_alternatives_that_differ():
    assert disagreement([[[0, 0, 0], [0, 1, 1], [0, 0, 2]]]).tolist() == [[0, 0.5, 1]]
    assert disagreement([[[3, 4]]]).tolist() == [[0, 0]]


@pytest.mark.parametrize(
    "options", [{"count": 0}, {"count": 101}, {"count": 2.5}, {"diversity": -1}, {"diversity": np.nan}]
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(UsageError, match=f"is {next(iter(options.values()))}, but must be"):
        diverse_labellings(np.zeros((1, 1, 2, 2)), POTTS, np.ones((1, 1, 2, 2, 1)), **options)
