"""Conversions between pixels and a region graph, checked against loops over pixels."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from skimage import data

from agriseg_tf import ops
from agriseg_tf.classes import VOID
from agriseg_tf.layers import superpixels
from agriseg_tf.models.houthooft.descriptors import (
    BagOfWords,
    compute_color_descriptors,
    compute_gradient_descriptors,
)
from agriseg_tf.models.houthooft.two_tables import TwoTables

COUNT = 20


@pytest.fixture(scope="module")
def images():
    image = np.float32(data.astronaut())
    return np.stack([image[:384:12, ::11][:, :44], image[100:132, 180:224], image[:32, :44] * 0])


@pytest.fixture(scope="module")
def regions(images):
    """The last frame is one region, which leaves every other node unused."""
    return ops.superpixels(images, COUNT).numpy() * np.int32([1, 1, 0])[:, None, None]


def list_regions(regions):
    return [(frame, node, ids == node) for frame, ids in enumerate(regions) for node in np.unique(ids)]


def test_centers_are_medians(regions):
    centers = superpixels.compute_median_centers(tf.constant(regions), COUNT).numpy()
    for frame, node, inside in list_regions(regions):
        assert (
            centers[frame, node].tolist() == np.quantile(np.argwhere(inside), 0.5, 0, method="lower").tolist()
        )


def test_means_weight_each_cell_by_overlap(regions):
    grid = np.random.default_rng(0).random((3, 8, 11, 2), np.float32)
    means = superpixels.compute_region_means(tf.constant(regions), tf.constant(grid), COUNT).numpy()
    for frame, node, inside in list_regions(regions):
        np.testing.assert_allclose(
            means[frame, node], grid[frame].repeat(4, 0).repeat(4, 1)[inside].mean(0), 1e-4
        )
    assert not means[2, 1:].any()


def test_majority_label_is_void_only_if_every_pixel_is():
    regions = tf.constant([[[0, 0, 0, 1, 1, 1, 2, 2]]])
    masks = tf.constant([[[2, 1, 2, VOID, VOID, 1, VOID, VOID]]])
    assert superpixels.compute_majority_labels(regions, masks, 4, 3).numpy().tolist() == [[2, 1, VOID, VOID]]


def test_edges_list_first_and_second_neighbors_once_with_separate_tables(regions):
    outputs = TwoTables(3)(tf.ones((3, COUNT, 3)), tf.constant(regions))
    lengths = superpixels.compute_border_lengths(tf.constant(regions), COUNT).numpy()
    for ids, edges, weights, borders in zip(
        regions, outputs["edges"], outputs["weights"], lengths, strict=True
    ):
        pixel_pairs = [
            *zip(ids[1:].flat, ids[:-1].flat, strict=True),
            *zip(ids.T[1:].flat, ids.T[:-1].flat, strict=True),
        ]
        cuts = [tuple(sorted(pair)) for pair in pixel_pairs if pair[0] != pair[1]]
        first = set(cuts)
        chains = itertools.combinations(first, 2)
        second = {tuple(sorted(set(a) ^ set(b))) for a, b in chains if set(a) & set(b)} - first
        expected = [(*pair, 1, 0) for pair in first] + [(*pair, 0, 1) for pair in second]
        padding = [(-1, -1, 0, 0)] * (len(edges) - len(expected))
        assert list(map(tuple, np.hstack([edges, weights]))) == sorted(expected) + padding
        assert all(borders[pair] == cuts.count(pair) for pair in first)


def test_gradient_descriptors_depend_on_orientation_not_brightness():
    ramp = np.broadcast_to(np.arange(32, dtype=np.float32)[:, None] * 6, (32, 32, 3))
    horizontal, brighter, vertical, flat = compute_gradient_descriptors(
        np.stack([ramp, ramp + 50, ramp.transpose(1, 0, 2), 0 * ramp + 9])
    ).numpy()[:, 3, 3]
    assert horizontal.reshape(16, 8).argmax(1).tolist() == [0] * 16
    assert vertical.reshape(16, 8).argmax(1).tolist() == [2] * 16
    np.testing.assert_allclose(brighter, horizontal, atol=1e-3)
    assert 0.9 < np.linalg.norm(horizontal) <= 1 and flat.max() < 1e-3


def test_bag_of_words_counts_nearest_codewords(images, regions):
    bag, rng = BagOfWords(COUNT), np.random.default_rng(0)
    for codebook in bag.codebooks:
        codebook.assign(rng.random(codebook.shape) * 0.2)
    actual = bag(images[:1], regions[:1]).numpy()[0]
    expected = []
    for describe, codebook in zip(
        (compute_gradient_descriptors, compute_color_descriptors), bag.codebooks, strict=True
    ):
        words = np.square(describe(images[:1]).numpy()[0, ..., None, :] - codebook.numpy()).sum(-1).argmin(-1)
        counts = np.zeros((COUNT, codebook.shape[0]))
        np.add.at(counts, (regions[0, 2::4, 2::4], words), 1)
        expected.append(counts / np.maximum(counts.sum(1, keepdims=True), 1))
    assert [part.shape[1] for part in expected] == [300, 150]
    np.testing.assert_allclose(actual, np.hstack(expected), atol=1e-6)
