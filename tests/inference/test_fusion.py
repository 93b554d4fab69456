import itertools

import numpy as np
import pytest
import tensorflow as tf
from scipy.ndimage import gaussian_filter

from agriseg_tf import ops
from agriseg_tf.inference.fusion import LONG_SCHEDULE, SHORT_SCHEDULE, FusionMove, solve_with_fusion_moves
from agriseg_tf.runtime.sessions import open_session


def create_energy(seed, shape, classes, strength):
    """Return smooth unaries with added noise, two metric tables, and edge weights."""
    rng = np.random.default_rng(seed)
    unary = 30 * gaussian_filter(rng.normal(size=(*shape, classes)), (0, 3, 3, 0))
    tables = rng.uniform(0.5, 1, (2, classes, classes))
    tables = (tables + tables.transpose(0, 2, 1)) * (1 - np.eye(classes))
    parts = unary + rng.normal(0, 0.5, unary.shape), tables, strength * rng.random((*shape, 2, 2))
    return [tf.constant(part, tf.float32) for part in parts]


@pytest.mark.parametrize("shape", [(1, 7), (7, 1), (1, 1)])
def test_binary_chain_is_solved_exactly(shape):
    unary, tables, weights = create_energy(0, (12, *shape), 2, 0.4)
    unary = tf.constant(np.random.default_rng(1).normal(size=unary.shape), tf.float32)
    actual = ops.energy(
        solve_with_fusion_moves(unary, tables, weights, [FusionMove(1, "cheapest", 20)]),
        unary,
        tables,
        weights,
    )

    all_labelings = np.array(list(itertools.product((0, 1), repeat=np.prod(shape)))).reshape(-1, *shape)
    for index in range(12):
        costs, mix = (tf.repeat(part[index : index + 1], len(all_labelings), 0) for part in (unary, weights))
        assert float(actual[index]) == pytest.approx(
            np.min(ops.energy(all_labelings, costs, tables, mix)), abs=1e-4
        )


@pytest.mark.parametrize("moves", [SHORT_SCHEDULE, LONG_SCHEDULE])
def test_result_is_close_to_expansion_on_a_grid_that_no_stride_divides(moves):
    problem = create_energy(0, (2, 41, 55), 6, 0.4)
    expected = ops.alpha_expansion(*problem)
    assert np.mean(np.argmin(problem[0], -1) == expected) < 0.93
    assert np.mean(solve_with_fusion_moves(*problem, moves) == expected) > 0.975


def test_large_weak_region_is_removed_and_a_confident_speck_is_kept():
    unary = np.tile(np.float32([0, 3]), (1, 64, 64, 1))
    unary[0, 14:42, 18:46, 1], unary[0, 53, 9, 1] = -0.2, -20
    problem = tf.constant(unary), 1 - tf.eye(2)[None], tf.fill((1, 64, 64, 2, 1), 2.0)
    assert np.argwhere(solve_with_fusion_moves(*problem)).tolist() == [[0, 53, 9]]
    assert np.sum(solve_with_fusion_moves(*problem, [FusionMove(1, "cheapest", 12)])) > 100


def test_labels_are_independent_of_the_batch_and_of_static_shapes():
    unary, tables, weights = create_energy(3, (3, 9, 11), 5, 1)
    specs = [tf.TensorSpec((None, None, None, 5)), tf.TensorSpec((None, None, None, 2, 2))]
    traced = tf.function(
        lambda costs, mix: solve_with_fusion_moves(costs, tables, mix), specs, autograph=False
    )
    np.testing.assert_array_equal(
        traced(unary, weights)[1:2], solve_with_fusion_moves(unary[1:2], tables, weights[1:2])
    )


@pytest.mark.slow
def test_onnx_runtime_gives_the_same_labels_on_a_grid_that_needs_padding(tmp_path):
    conversion = pytest.importorskip("agriseg_tf.export.onnx_conversion")
    unary, tables, weights = create_energy(4, (1, 21, 27), 3, 0.5)
    moves = FusionMove(8, "cheapest", 2), FusionMove(1, "cheapest", 3)
    specs = [tf.TensorSpec((1, None, None, *x.shape[3:]), name=n) for n, x in (("u", unary), ("w", weights))]
    traced = tf.function(
        lambda u, w: {"nodes": solve_with_fusion_moves(u, tf.constant(tables.numpy()), w, moves)},
        specs,
        autograph=False,
    )
    model = conversion.convert_function(traced, dict.fromkeys("uw", ("rows", "columns")))
    conversion.save_model(model, tmp_path / "decoder.onnx")
    session = open_session(tmp_path / "decoder.onnx", 1, dimensions={"rows": 21, "columns": 27})
    (actual,) = session.run(None, {"u": unary.numpy(), "w": weights.numpy()})
    np.testing.assert_array_equal(actual, solve_with_fusion_moves(unary, tables, weights, moves))
