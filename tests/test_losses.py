"""The losses, checked against brute force."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from agriseg_tf import layers, losses, ops
from agriseg_tf.ops.expansion import solve_without_local_search

H, W, L, K = 2, 3, 3, 2
GRID_EDGES = [((y, x), (y + d, x + 1 - d), d) for y in range(H) for x in range(W) for d in (0, 1)]
GRID_EDGES = [(p, q, d) for p, q, d in GRID_EDGES if q[0] < H and q[1] < W]


def generate_problem(seed):
    rng = np.random.default_rng(seed)
    mask = rng.integers(0, L, (1, H, W))
    mask[0, 1, seed % W] = 255
    tables = rng.uniform(1, 2, (K, L, L)) * (1 - np.eye(L))
    delta = rng.uniform(0.5, 2, (L, L)) * (1 - np.eye(L))
    arrays = rng.normal(size=(1, H, W, L)), tables, rng.uniform(0, 0.2, (1, H, W, 2, K)), delta
    return mask, *(tf.constant(array, tf.float32) for array in arrays)


def compute_dense_violation(mask, labels, unary, edge_tables, delta):
    """Compute E(mask) - E(labels) + Δ per labelled node, term by term."""
    mask, total = mask[0], 0.0
    nodes = list(zip(*np.nonzero(mask != 255), strict=True))
    for node in nodes:
        total += unary[0][node][mask[node]] - unary[0][node][labels[node]] + delta[mask[node], labels[node]]
    for p, q, direction in GRID_EDGES:
        if p in nodes and q in nodes:
            table = edge_tables[0][p][direction]
            total += table[mask[p], mask[q]] - table[labels[p], labels[q]]
    return total / len(nodes)


@pytest.mark.parametrize("per_edge", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_hinge_and_gradient_match_brute_force(seed, per_edge):
    mask, unary, tables, weights, delta = generate_problem(seed)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([unary, tables, weights])
        dense = tf.einsum("bhwdk,kij->bhwdij", weights, tables)
        all_labelings = (np.reshape(labels, (H, W)) for labels in itertools.product(range(L), repeat=H * W))
        arrays = unary.numpy(), dense.numpy(), delta.numpy()
        most_violating = max(all_labelings, key=lambda labels: compute_dense_violation(mask, labels, *arrays))
        expected = compute_dense_violation(mask, most_violating, unary, dense, delta)
        pairwise = (dense,) if per_edge else (tables, weights)
        hinge = losses.structured_hinge(mask, unary, *pairwise, delta=delta)
    np.testing.assert_allclose(hinge, [expected], rtol=1e-5)
    for source in (unary, tables, weights):
        np.testing.assert_allclose(tape.gradient(hinge, source), tape.gradient(expected, source), atol=1e-6)


def test_failed_search_is_repeated_from_ground_truth(monkeypatch):
    # No expansion leaves (0, 1), where the unaries start. The ground truth (2, 3) is far lower, and (2, 0) lower still.
    unary = np.array([[[[0, 5, 5, 5], [5, 0, 5, 5]]]], np.float32)
    tables = np.full((1, 1, 2, 2, 4, 4), 100, np.float32)
    tables[0, 0, 0, 0, 0, 1], tables[0, 0, 0, 0, 2, 3], tables[0, 0, 0, 0, 3, 2] = 0, -50, 100
    tables[0, 0, 0, 0, 2, 0] = -53
    mask, no_margin = [[[2, 3]]], np.zeros((4, 4))
    np.testing.assert_allclose(losses.structured_hinge(mask, unary, tables, delta=no_margin), [1.5])
    monkeypatch.setattr(
        ops, "alpha_expansion", lambda *costs, present, **rest: solve_without_local_search(*costs, **rest)
    )
    assert solve_without_local_search(unary, tables).numpy().tolist() == [[[0, 1]]]
    np.testing.assert_allclose(losses.structured_hinge(mask, unary, tables, delta=no_margin), [1.5])


def test_traced_hinge_on_a_graph_equals_hinge_on_the_grid():
    mask, unary, tables, weights, _ = generate_problem(0)
    edges = [[[p[0] * W + p[1], q[0] * W + q[1]] for p, q, _ in GRID_EDGES] + [[-1, -1]]]
    by_edge = [[weights[0][p][d] for p, _, d in GRID_EDGES] + [tf.ones(K)]]
    on_graph = tf.function(losses.structured_hinge)(
        mask.reshape(1, -1),
        tf.reshape(unary, (1, -1, L)),
        tables,
        tf.stack(by_edge),
        edges=tf.constant(edges),
    )
    np.testing.assert_allclose(on_graph, losses.structured_hinge(mask, unary, tables, weights), rtol=1e-6)


def test_void_nodes_are_ignored():
    mask, unary, tables, weights, _ = generate_problem(1)
    changed = unary + 9 * (mask == 255)[..., None] * np.arange(L, dtype=np.float32)
    for loss in (losses.cross_entropy, lambda m, u: losses.structured_hinge(m, u, tables, weights)):
        np.testing.assert_allclose(loss(mask, changed), loss(mask, unary))
        assert loss(np.full_like(mask, 255), unary).numpy().tolist() == [0]


def test_mask_with_unknown_class_is_rejected():
    mask, unary, tables, weights, _ = generate_problem(0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="mask"):
        losses.structured_hinge(np.full_like(mask, L), unary, tables, weights)


def test_class_weights_are_finite_for_absent_classes_and_average_one():
    frequencies = np.array([0.9, 0.1, *[0] * 16])
    weights = losses.class_weights(frequencies, 1.0)
    assert np.isfinite(weights).all() and weights[1] == pytest.approx(9 * weights[0])
    assert weights @ frequencies == pytest.approx(1)


@pytest.mark.slow
def test_custom_keras_model_trains_with_the_hinge():
    class HingeModel(keras.Model):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return tf.reduce_mean(losses.structured_hinge(y, **y_pred))

    keras.utils.set_random_seed(0)
    masks = np.repeat(np.arange(8) // 4, 8).reshape(1, 8, 8).repeat(4, 0)
    noisy = (masks + np.random.default_rng(0).normal(0, 0.4, masks.shape))[..., None]
    image = keras.Input((8, 8, 1))
    outputs = {
        "unary": keras.layers.Dense(2)(image),
        "tables": layers.MetricTables(2, 1)(image),
        "weights": layers.EdgeWeights(1)(image),
    }
    model = HingeModel(image, outputs)
    model.compile(keras.optimizers.Adam(0.1), jit_compile=False)
    model.fit(noisy.repeat(30, 0), masks.repeat(30, 0), batch_size=1, verbose=0)
    energies = model(noisy)
    with_edges = np.mean(ops.alpha_expansion(**energies) == masks)
    assert with_edges > 0.95 and with_edges > np.mean(np.argmin(energies["unary"], -1) == masks)


def test_soft_iou_pools_the_batch_and_ignores_void_and_absent_classes():
    mask = np.array([[[0, 0, 1, 255]], [[255, 255, 1, 1]]])
    predicted = np.array([[[0, 1, 1, 0]], [[2, 2, 1, 1]]])
    unary = -50.0 * np.eye(3)[predicted]
    assert float(losses.soft_iou(mask, unary)) == pytest.approx(1 - (1 / 2 + 3 / 4) / 2)
    assert float(losses.soft_iou(np.full_like(mask, 255), unary)) == 0


def test_allowed_class_loss_counts_only_void_nodes_with_an_allowed_class():
    probabilities = np.float32([[[0.5, 0.3, 0.2]] * 4])
    allowed = [[[True, True, False], [False, False, True], [False] * 3, [True, False, False]]]
    loss = losses.allowed_class_loss([[255, 255, 255, 1]], -np.log(probabilities), allowed)
    np.testing.assert_allclose(loss, [-(np.log(0.8) + np.log(0.2)) / 4], rtol=1e-5)
