"""Every compact layout of an energy gives the same results as its full layout, in every op that accepts it."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from agriseg_tf import losses, ops
from agriseg_tf.inference import diverse_labellings

B, H, W, L = 2, 4, 5, 3
RNG = np.random.default_rng(0)
UNARY, TABLES = RNG.normal(size=(B, H, W, L)), RNG.normal(size=(2, L, L))
WEIGHTS, PER_EDGE_TABLES = RNG.uniform(size=(B, H, W, 2)), RNG.normal(size=(H, W, 2, L, L))
EDGES = ops.grid_edges((H, W), [(0, 1), (1, 0), (1, 1)])
EDGE_WEIGHTS = RNG.uniform(size=len(EDGES))
POTTS = 1 - np.eye(L)

# The compact layout's arguments, and the per-edge tables that they denote.
LAYOUTS = {
    "no weights": ({"tables": TABLES[0]}, TABLES[0]),
    "a stack of one": ({"tables": TABLES[:1]}, TABLES[0]),
    "a number": ({"tables": POTTS, "weights": 0.4}, 0.4 * POTTS),
    "by direction": ({"tables": POTTS, "weights": [0.1, 2]}, np.array([0.1 * POTTS, 2 * POTTS])),
    "by pixel": ({"tables": POTTS, "weights": WEIGHTS[0, ..., :1]}, WEIGHTS[0, ..., :1, None, None] * POTTS),
    "by edge": ({"tables": TABLES[:1], "weights": WEIGHTS[0]}, WEIGHTS[0, ..., None, None] * TABLES[0]),
    "a table per direction": ({"tables": TABLES, "weights": np.eye(2)}, TABLES),
    "per-edge tables": ({"tables": PER_EDGE_TABLES}, PER_EDGE_TABLES),
    "shared edges": (
        {"tables": POTTS, "weights": EDGE_WEIGHTS, "edges": EDGES},
        EDGE_WEIGHTS[:, None, None] * POTTS,
    ),
    "per-edge tables on shared edges": (
        {"tables": EDGE_WEIGHTS[:, None, None] * TABLES[0], "edges": EDGES},
        EDGE_WEIGHTS[:, None, None] * TABLES[0],
    ),
}


def run_all_ops(unary, **edges):
    labels = ops.alpha_expansion(unary, **edges)
    mask = tf.argmax(unary, -1)
    return (
        labels,
        diverse_labellings(unary, **edges, count=2),
        ops.energy(labels, unary, **edges),
        ops.energy_difference(labels, mask, unary, **edges),
        ops.lower_bound(unary, **edges),
        losses.structured_hinge(mask, unary, **edges),
    )


@pytest.mark.parametrize("name", LAYOUTS)
def test_compact_layout_equals_the_full_layout(name):
    compact, tables = LAYOUTS[name]
    unary, full = (
        UNARY,
        {"tables": np.broadcast_to(tables, (B, H, W, 2, L, L))} if "edges" not in compact else None,
    )
    if full is None:
        unary = UNARY.reshape(B, -1, L)
        full = {"tables": np.array([tables] * B), "edges": np.array([EDGES] * B)}
    for batch, single, expected in zip(
        run_all_ops(unary, **compact),
        run_all_ops(unary[1], **compact),
        run_all_ops(unary, **full),
        strict=True,
    ):
        np.testing.assert_allclose(batch, expected, atol=2e-3)
        np.testing.assert_allclose(single, expected[1], atol=2e-3, strict=True)


@pytest.mark.parametrize("name", ["a number", "per-edge tables on shared edges"])
def test_compact_layouts_trace_with_dynamic_shapes(name):
    compact, _ = LAYOUTS[name]
    unary = UNARY.reshape(B, -1, L) if "edges" in compact else UNARY
    signature = [tf.TensorSpec([None] * unary.ndim, tf.float64)]
    traced = tf.function(
        lambda unary: run_all_ops(unary, **compact), input_signature=signature, autograph=False
    )
    for actual, expected in zip(traced(unary), run_all_ops(unary, **compact), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_broadcast_weight_gets_the_summed_gradient():
    labels, weight = UNARY.argmin(-1), tf.Variable(0.5)
    with tf.GradientTape() as tape:
        energy = ops.energy(labels, UNARY, POTTS, weight)
    assert tape.gradient(energy, weight) == sum(np.count_nonzero(np.diff(labels, axis=a)) for a in (1, 2))


@pytest.mark.parametrize(("dtype", "offset"), [(np.float64, 1e12), (np.int32, 2**30), (np.int64, -(2**62))])
def test_a_large_offset_changes_no_label(dtype, offset):
    unary, table = (np.rint(8 * costs).astype(dtype) for costs in (UNARY, TABLES[0]))
    for tables in table, np.broadcast_to(table, PER_EDGE_TABLES.shape):
        expected = ops.alpha_expansion(unary, tables)
        np.testing.assert_array_equal(ops.alpha_expansion(unary + offset, tables + offset), expected)
    if abs(offset) < 2**53:
        hinges = [losses.structured_hinge(unary.argmax(-1), unary + x, table + x) for x in (0, offset)]
        np.testing.assert_allclose(*hinges)


def test_infinite_weights_force_equal_labels_and_cost_only_when_violated():
    unary = tf.Variable(RNG.normal(size=(20, 30, L)))
    weights = np.where(RNG.random((20, 30, 2)) < 0.3, np.inf, 0.2)
    labels = ops.alpha_expansion(unary, POTTS, weights).numpy()
    np.testing.assert_array_equal(labels, ops.alpha_expansion(unary, POTTS, np.minimum(weights, 1e4)))
    assert not np.diff(labels, axis=1)[np.isinf(weights[:, :-1, 0])].any()
    assert ops.lower_bound(unary, POTTS, weights) <= ops.energy(labels, unary, POTTS, weights) < np.inf
    assert ops.energy(np.argmin(unary, -1), unary, POTTS, weights) == np.inf
    table = tf.Variable(POTTS)
    with tf.GradientTape() as tape:
        hinge = losses.structured_hinge(0 * labels, unary, table, weights)
    assert hinge > 0 and all(np.isfinite(gradient).all() for gradient in tape.gradient(hinge, [unary, table]))


def test_infinite_entries_forbid_pairs():
    monotone_table = np.where(np.tri(L, k=-1), np.inf, POTTS / 10)
    labels = ops.alpha_expansion(UNARY, monotone_table).numpy()
    assert (np.diff(labels, axis=1) >= 0).all() and (np.diff(labels, axis=2) >= 0).all()
    assert len(np.unique(labels)) > 1 and np.isfinite(ops.energy(labels, UNARY, monotone_table)).all()


def test_grid_edges_join_each_node_to_its_offsets():
    shape, offsets = (3, 4, 2), [(0, 0, 1), (1, -2, 0), (-1, 1, 1), (0, 9, 0)]
    ids = {position: i for i, position in enumerate(itertools.product(*map(range, shape)))}
    pairs = [(position, tuple(np.add(position, step))) for step in offsets for position in ids]
    assert ops.grid_edges(shape, offsets).tolist() == [[ids[p], ids[q]] for p, q in pairs if q in ids]
    assert ops.grid_edges((2, 2)).tolist() == [[0, 1], [2, 3], [0, 2], [1, 3]]
    np.testing.assert_array_equal(tf.function(lambda: ops.grid_edges((2, 2)))(), ops.grid_edges((2, 2)))
    assert ops.grid_edges((2, 2), []).shape == (0, 2)


@pytest.mark.parametrize(
    "arguments",
    [(5,), ((2, -1),), ((2.5, 2),), ((2**20,) * 2,), ((2, 2), (0, 1)), ((2, 2), [(0, 0)]), ((2,), [(1, 1)])],
)
def test_grid_edges_rejects_invalid_input_with_the_argument_name(arguments):
    with pytest.raises(tf.errors.InvalidArgumentError, match="^offsets is" if arguments[1:] else "^shape is"):
        ops.grid_edges(*arguments)
