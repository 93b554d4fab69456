"""CPMC: ranked figure-ground segments from parametric min-cuts, on one frame's graph of superpixels.

Carreira and Sminchisescu, "Constrained parametric min-cuts for automatic object segmentation", 2010.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from agriseg_tf import ops

SEGMENT_COUNT = 150

_SEEDS_PER_AXIS = 7
# Without background seeds, a node's unary favours the figure if its cosine distance to the seed is below the bias.
_SIMILARITY_BIASES = np.array([0.15, 0.25, 0.37, 0.5, 0.65, 0.8, 0.95], np.float32)
# With the image border as background, only the edges limit the figure, and each node in it lowers the energy by this.
_UNIFORM_BIASES = np.array([0.02, 0.08], np.float32)
# An edge keeps 1/e of its strength across these squared differences.
_COLOR_SCALE = 0.015
_FEATURE_SCALE = 0.3
_DUPLICATE_IOU = 0.95
_POTTS = 1 - np.eye(2, dtype=np.float32)[None]
_RANKING_FEATURE_COUNT = 11
#: The number of weights that `rank_segments` takes: one for each product of two features.
RANKER_SIZE = _RANKING_FEATURE_COUNT**2


class SuperpixelGraph(NamedTuple):
    """One frame's superpixel graph. Padding nodes have an area of 0.

    Attributes:
        areas: (N,), relative to the mean superpixel area.
        centers, colors, features: (N, 2) and (N, 3) from 0 to 1, and (N, D) of unit length.
        touches_border: (N, 4), whether the node touches the image's top, left, right and bottom.
        edges, edge_lengths: (E, 2) adjacent nodes, and the length of their boundary in superpixel widths.
    """

    areas: tf.Tensor
    centers: tf.Tensor
    colors: tf.Tensor
    features: tf.Tensor
    touches_border: tf.Tensor
    edges: tf.Tensor
    edge_lengths: tf.Tensor


def compute_figure_ground_cuts(graph: SuperpixelGraph) -> tf.Tensor:
    """Return the figure of an exact minimum cut for each seed and bias: binary (C, N), with many duplicates."""
    count, is_valid = tf.shape(graph.areas)[0], graph.areas > 0
    steps = (np.arange(_SEEDS_PER_AXIS, dtype=np.float32) + 0.5) / _SEEDS_PER_AXIS
    seed_positions = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 1, 2)
    distances = tf.where(is_valid, tf.reduce_sum(tf.square(graph.centers - seed_positions), -1), np.inf)
    seeds, _ = tf.unique(tf.argmin(distances, -1, output_type=tf.int32))

    dissimilarity = 1 - tf.matmul(tf.gather(graph.features, seeds), graph.features, transpose_b=True)
    similarity_costs = (dissimilarity - _SIMILARITY_BIASES[:, None, None]) * graph.areas
    # Objects often touch the bottom of the image, so one background hypothesis excludes that border.
    background_masks = tf.stack(
        [tf.reduce_any(graph.touches_border, -1), tf.reduce_any(graph.touches_border[:, :3], -1)]
    )
    uniform = tf.where(background_masks[:, None], np.inf, -_UNIFORM_BIASES[:, None] * graph.areas)
    uniform = tf.tile(tf.reshape(uniform, (-1, 1, count)), (1, tf.size(seeds), 1))

    is_seed = seeds[:, None] == tf.range(count)
    figure = tf.where(is_seed, 0.0, tf.concat([similarity_costs, uniform], 0))
    ground = tf.broadcast_to(tf.where(is_seed, np.inf, 0.0), tf.shape(figure))
    unary = tf.reshape(tf.stack([ground, figure], -1), (-1, count, 2))
    cuts = tf.shape(unary)[0]
    # With two labels and a metric, α-expansion ends at the global minimum.
    labels = ops.alpha_expansion(
        unary,
        _POTTS,
        tf.tile(_compute_edge_costs(graph)[None, :, None], (cuts, 1, 1)),
        edges=tf.tile(graph.edges[None], (cuts, 1, 1)),
    )
    return tf.cast(labels, tf.float32) * tf.cast(is_valid, tf.float32)


def _compute_edge_costs(graph: SuperpixelGraph) -> tf.Tensor:
    """Return the cost of cutting each edge, which is low where its nodes differ."""

    def compute_squared_distances(values: tf.Tensor) -> tf.Tensor:
        ends = tf.gather(values, graph.edges)
        return tf.reduce_sum(tf.square(ends[:, 0] - ends[:, 1]), -1)

    return graph.edge_lengths * tf.exp(
        -compute_squared_distances(graph.colors) / _COLOR_SCALE
        - compute_squared_distances(graph.features) / _FEATURE_SCALE
    )


def compute_pairwise_ious(segments: tf.Tensor, areas: tf.Tensor) -> tf.Tensor:
    """Return the IoU of every pair of segments, (C, C)."""
    intersections = tf.matmul(segments * areas, segments, transpose_b=True)
    sizes = tf.linalg.diag_part(intersections)
    return tf.math.divide_no_nan(intersections, sizes[:, None] + sizes - intersections)


def compute_ranking_features(graph: SuperpixelGraph, segments: tf.Tensor, ious: tf.Tensor) -> tf.Tensor:
    """Return class-independent features of each segment's plausibility, (C, `RANKER_SIZE`)."""
    weighted, total = segments * graph.areas, tf.reduce_sum(graph.areas)
    sizes = tf.reduce_sum(weighted, -1)
    ends = tf.gather(tf.transpose(segments), tf.transpose(graph.edges))
    is_cut = tf.abs(ends[0] - ends[1])
    perimeter, cut = tf.unstack(tf.stack([graph.edge_lengths, _compute_edge_costs(graph)]) @ is_cut)

    def compute_segment_means(values: tf.Tensor) -> tf.Tensor:
        return weighted @ values / sizes[:, None]

    mean_features, center = compute_segment_means(graph.features), compute_segment_means(graph.centers)
    outside = tf.math.l2_normalize((graph.areas - weighted) @ graph.features, -1)
    on_border = tf.cast(tf.reduce_any(graph.touches_border, -1), tf.float32)
    features = [
        tf.ones_like(sizes),
        tf.math.log(sizes / total) / 4,
        tf.sqrt(sizes / total),
        cut / (perimeter + 1e-3),
        perimeter / tf.sqrt(sizes) / 10,
        tf.norm(mean_features, axis=-1),
        tf.reduce_sum(tf.math.l2_normalize(mean_features, -1) * outside, -1),
        center[:, 0],
        tf.abs(center[:, 1] - 0.5),
        tf.linalg.matvec(segments, on_border) / tf.reduce_sum(on_border),
        # Stability: the number of seeds and biases that give this segment.
        tf.math.log(tf.reduce_sum(tf.cast(ious > _DUPLICATE_IOU, tf.float32), -1)) / 4,
    ]
    stacked = tf.stack(features, -1)
    return tf.reshape(stacked[:, :, None] * stacked[:, None], (-1, RANKER_SIZE))


def rank_segments(graph: SuperpixelGraph, ranker: tf.Tensor) -> tf.Tensor:
    """Return binary (`SEGMENT_COUNT`, N): the full image, then distinct cuts from best to worst, then empty rows."""
    cuts = compute_figure_ground_cuts(graph)
    ious = compute_pairwise_ious(cuts, graph.areas)
    ranks = tf.linalg.matvec(compute_ranking_features(graph, cuts, ious), ranker)
    kept = tf.image.non_max_suppression_overlaps(ious, ranks, SEGMENT_COUNT - 1, _DUPLICATE_IOU)
    # The full image provides a label for every node that is in no cut.
    segments = tf.concat([tf.cast(graph.areas > 0, tf.float32)[None], tf.gather(cuts, kept)], 0)
    padded = tf.pad(segments, [[0, SEGMENT_COUNT - 1 - tf.size(kept)], [0, 0]])
    return tf.ensure_shape(padded, (SEGMENT_COUNT, graph.areas.shape[0]))
