"""CPMC, O2P and the fits behind them."""

import itertools

import numpy as np
import tensorflow as tf
from scipy import linalg

from agriseg_tf.models.reranker import cpmc, o2p
from agriseg_tf.models.reranker.regression import compute_principal_axes, fit_support_vector_regression


def grid_nodes(features):
    """One node for each cell of an (h, w, D) grid."""
    height, width, _ = features.shape
    ids = np.arange(height * width).reshape(height, width)
    rows, columns = np.divmod(ids.ravel(), width)
    edges = [
        *zip(ids[:-1].flat, ids[1:].flat, strict=True),
        *zip(ids[:, :-1].flat, ids[:, 1:].flat, strict=True),
    ]
    return cpmc.SuperpixelGraph(
        areas=tf.ones(ids.size),
        centers=tf.constant(np.stack([(rows + 0.5) / height, (columns + 0.5) / width], -1), tf.float32),
        colors=tf.zeros((ids.size, 3)),
        features=tf.math.l2_normalize(tf.constant(features.reshape(ids.size, -1), tf.float32), -1),
        touches_border=tf.constant(
            np.stack([rows == 0, columns == 0, columns == width - 1, rows == height - 1], -1)
        ),
        edges=tf.constant(np.reshape(edges, (-1, 2)), tf.int32),
        edge_lengths=tf.ones(len(edges)),
    )


def test_each_cut_is_the_exact_minimum_and_grows_with_the_bias():
    nodes = grid_nodes(np.random.default_rng(0).normal(0.7, 1, size=(3, 3, 3)))
    biases = cpmc._SIMILARITY_BIASES
    cuts = cpmc.compute_figure_ground_cuts(nodes).numpy().reshape(-1, 9, 9)[: len(biases)]
    every = np.array(list(itertools.product((0, 1), repeat=9)))
    ends = every[:, nodes.edges.numpy()]
    outlines = (ends[..., 0] != ends[..., 1]) @ cpmc._compute_edge_costs(nodes).numpy()
    features = nodes.features.numpy()
    for bias, by_seed in zip(biases, cuts, strict=True):
        energies = outlines + (1 - features @ features.T - bias) @ every.T
        best = np.where(every.T, energies, np.inf).argmin(1)
        assert sorted(by_seed.tolist()) == sorted(every[best].tolist())
    assert (np.diff(cuts, axis=0) >= 0).all() and cuts[0].sum() < cuts[-1].sum()


def test_segments_are_distinct_and_include_the_whole_frame_and_its_objects():
    objects = np.zeros((8, 8), int)
    objects[1:4, 1:4], objects[5:, 4:] = 1, 2
    segments = cpmc.rank_segments(grid_nodes(np.eye(3)[objects]), tf.zeros(cpmc.RANKER_SIZE)).numpy()
    found = [row.tolist() for row in segments[1:] if row.any()]
    assert segments.shape == (150, 64) and segments[0].all()
    assert len(set(map(tuple, found))) == len(found)
    assert all((objects.ravel() == index).tolist() in found for index in range(3))


def test_pooling_is_the_powered_logarithm_of_the_mean_outer_product():
    rng = np.random.default_rng(0)
    local, areas = rng.normal(size=(6, 4)).astype(np.float32), rng.uniform(0.5, 2, 6).astype(np.float32)
    segments = np.float32([[1, 1, 1, 1, 1, 0], [0, 1, 0, 0, 0, 0], [0] * 6])
    pooled = o2p.pool_second_order(tf.constant(local), segments, areas).numpy()
    for descriptor, weights in zip(pooled[:2], segments * areas, strict=False):
        mean = (local.T * weights) @ local / weights.sum()
        entries = linalg.logm(np.eye(4) + mean / o2p._EIGENVALUE_FLOOR)[np.triu_indices(4)]
        np.testing.assert_allclose(descriptor, np.sign(entries) * abs(entries) ** 0.75, atol=1e-3)
    assert not pooled[2].any()


def test_pasting_keeps_a_small_object_on_top_and_then_tries_its_second_class():
    segments = np.float32([[[1] * 10, [1] + [0] * 9, [0] * 10]])
    scores = np.float32([[[0.9, 0, 0], [0, 0.6, 0.58], [0, 0, 9]]])
    found = o2p.paste_diverse_segments(scores, segments, tf.ones((1, 10)), 2, 0.1)
    assert found.numpy().tolist() == [[[1] + [0] * 9, [2] + [0] * 9]]


def test_principal_axes_are_those_of_the_svd():
    samples = np.random.default_rng(0).normal(3, [1, 5, 2, 0.1], (5000, 4))
    mean, axes = compute_principal_axes(samples, 2)
    np.testing.assert_allclose(mean, samples.mean(0), rtol=1e-5)
    np.testing.assert_allclose(abs(np.linalg.svd(samples - mean, False)[2][:2] @ axes), np.eye(2), atol=1e-4)


def test_no_nearby_regressor_has_a_lower_objective():
    rng = np.random.default_rng(0)
    samples, weights = rng.normal(size=(60, 3)), rng.random(60)
    targets = samples @ rng.normal(size=(3, 2)) + rng.normal(1, 0.3, (60, 2))

    def objective(w, b):
        excess = np.maximum(abs(samples @ w + b - targets) - 0.2, 0)
        return np.average(excess**2, 0, weights).sum() + 0.05 * np.sum(w**2)

    w, b = fit_support_vector_regression(samples, targets, weights, margin=0.2, penalty=0.05)
    nearby = [objective(w + step[:3], b + step[3]) for step in rng.normal(0, 0.003, (200, 4, 2))]
    assert objective(w, b) < min(nearby)
