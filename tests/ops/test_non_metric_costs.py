"""Non-metric tables and the lower bound. The C++ tests cover many more instances."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from agriseg_tf import ops
from agriseg_tf.ops import expansion, library


def compute_minimum_energies(case):
    all_labellings = np.array(
        list(itertools.product(range(case.unary.shape[-1]), repeat=case.unary.shape[1]))
    )
    return np.array([case.compute_energy(frame, all_labellings).min() for frame in range(len(case.unary))])


def test_bound_and_labels_bracket_the_minimum_energy(make_case):
    case = make_case(batch=12, labels=3, metric=False)
    minimum = compute_minimum_energies(case)
    np.testing.assert_allclose(
        case.compute_energies(ops.alpha_expansion(**case.arguments)), minimum, atol=1e-4
    )
    bound = tf.function(ops.lower_bound, autograph=False)(**case.arguments)
    assert bound.dtype == tf.float32 and (bound.numpy() <= minimum + 1e-5).all()
    assert np.isclose(bound, minimum, atol=1e-4).mean() > 0.5


def test_a_long_chain_is_solved_as_by_dynamic_programming():
    rng = np.random.default_rng(0)
    unary, tables = rng.normal(size=(500, 6)), rng.normal(size=(499, 6, 6)) * 3
    minimum = unary[0]
    for costs, table in zip(unary[1:], tables, strict=True):
        minimum = (minimum[:, None] + table).min(0) + costs
    edges = ops.grid_edges([500])
    labels = ops.alpha_expansion(unary, tables, edges=edges)
    assert float(ops.energy(labels, unary, tables, edges=edges)) == pytest.approx(minimum.min())
    assert float(ops.lower_bound(unary, tables, edges=edges)) == pytest.approx(minimum.min())


def test_supermodular_grid_is_solved_like_its_flipped_submodular_equivalent():
    rng = np.random.default_rng(0)
    unary, weights = rng.normal(size=(30, 40, 2)), rng.uniform(0, 2, (30, 40, 2))
    checkerboard = np.indices((30, 40)).sum(0) % 2
    submodular_labels = ops.alpha_expansion(
        np.where(checkerboard[..., None], unary[..., ::-1], unary), 1 - np.eye(2), weights
    )
    np.testing.assert_array_equal(
        ops.alpha_expansion(unary, np.eye(2), weights), submodular_labels ^ checkerboard
    )


def test_bound_of_a_frustrated_triangle_equals_the_linear_relaxation():
    energy = {"unary": np.zeros((3, 2)), "tables": np.eye(2), "edges": [[0, 1], [1, 2], [2, 0]]}
    assert ops.energy(ops.alpha_expansion(**energy), **energy) == 1
    assert float(ops.lower_bound(**energy)) == pytest.approx(0, abs=1e-6)
    assert ops.lower_bound(**energy | {"unary": np.ones((3, 2))}, present=[True, True, False]) == 2


def test_graphs_saved_without_the_search_attribute_run_only_expansion_moves():
    unary, tables = np.float32([[[[0, 0.1], [0, 0.1]]]]), np.float32([[[1, 0], [0, 5]]])
    weights = np.ones((1, 1, 2, 2, 1), np.float32)
    default_attribute_labels = library.load_op_library().agriseg_alpha_expansion(
        unary, tables, [weights], [], [], []
    )
    assert (
        default_attribute_labels.numpy().tolist()
        == expansion.solve_without_local_search(unary, tables).numpy().tolist()
        == [[[0, 0]]]
    )
    assert ops.alpha_expansion(unary, tables).numpy().sum() == 1
