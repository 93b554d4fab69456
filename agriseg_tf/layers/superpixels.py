"""Convert between region maps and graphs with built-in TensorFlow ops, so that a model with regions can be exported.

`regions` is int32 (B, H, W), as `ops.superpixels` returns it, with ids below `count`. An id that no pixel has is a
node with no edges, whose sums and means are 0.
"""

import tensorflow as tf

from agriseg_tf.classes import VOID
from agriseg_tf.resizing import get_spatial_size, resize_labels


def count_region_values(
    regions: tf.Tensor, values: tf.Tensor, count: int, bin_count: int | tf.Tensor
) -> tf.Tensor:
    """Return each region's histogram of `values`, as float32 (B, count, bin_count).

    `values` broadcasts to `regions`. Values from `bin_count` up, such as void, are ignored.
    """
    batch_size = tf.shape(regions)[0]
    nodes = regions + count * tf.range(batch_size)[:, None, None]
    cells = tf.reshape(tf.where(values < bin_count, nodes * bin_count + values, -1), [-1])
    counts = tf.math.unsorted_segment_sum(
        tf.ones_like(cells, tf.float32), cells, batch_size * count * bin_count
    )
    return tf.reshape(counts, (batch_size, count, bin_count))


def compute_region_means(regions: tf.Tensor, grid: tf.Tensor, count: int) -> tf.Tensor:
    """Return each region's mean of a coarse (B, h, w, C) grid that spans the image, as (B, count, C).

    It allocates count × h × w values per frame.
    """
    height, width = get_spatial_size(grid)[0], get_spatial_size(grid)[1]
    cells = resize_labels(tf.reshape(tf.range(height * width), (1, height, width)), get_spatial_size(regions))
    overlaps = count_region_values(regions, cells, count, height * width)
    fractions = overlaps / tf.maximum(tf.reduce_sum(overlaps, -1, keepdims=True), 1)
    return fractions @ tf.reshape(grid, (-1, height * width, grid.shape[-1]))


def compute_majority_labels(regions: tf.Tensor, masks: tf.Tensor, count: int, num_classes: int) -> tf.Tensor:
    """Return each region's most frequent class in masks of any size, (B, count), or void if all its pixels are."""
    counts = count_region_values(regions, resize_labels(masks, get_spatial_size(regions)), count, num_classes)
    return tf.where(tf.reduce_max(counts, -1) > 0, tf.argmax(counts, -1, output_type=tf.int32), VOID)


def compute_median_centers(regions: tf.Tensor, count: int) -> tf.Tensor:
    """Return the lower median of each region's row and column indices, as float32 (B, count, 2)."""
    height, width = get_spatial_size(regions)[0], get_spatial_size(regions)[1]
    medians = []
    for indices, length in ((tf.range(height)[:, None], height), (tf.range(width), width)):
        cumulative = tf.cumsum(count_region_values(regions, indices, count, length), -1)
        medians.append(tf.reduce_sum(tf.cast(2 * cumulative < cumulative[..., -1:], tf.float32), -1))
    return tf.stack(medians, -1)


def compute_border_lengths(regions: tf.Tensor, count: int) -> tf.Tensor:
    """Return the number of adjacent pixel pairs between each two regions, as float32 (B, count, count)."""
    directed_counts = count_region_values(regions[:, :-1], regions[:, 1:], count, count)
    directed_counts += count_region_values(regions[:, :, :-1], regions[:, :, 1:], count, count)
    return (directed_counts + tf.linalg.matrix_transpose(directed_counts)) * (1 - tf.eye(count))


def compute_neighbor_matrices(regions: tf.Tensor, count: int) -> list[tf.Tensor]:
    """Return two binary (B, count, count) matrices: adjacent regions, and regions at a graph distance of 2."""
    adjacency = tf.minimum(compute_border_lengths(regions, count), 1)
    return [adjacency, tf.minimum(adjacency @ adjacency, 1) * (1 - adjacency) * (1 - tf.eye(count))]


def create_edge_list(matrices: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
    """Convert K symmetric, non-negative (B, N, N) weight matrices to the solver's `edges` and `weights`.

    Returns:
        Each pair that has a weight once, as (B, E, 2) padded with -1, and its weights (B, E, K).
    """
    nonzero = tf.where(tf.linalg.band_part(tf.add_n(matrices), 0, -1) > 0)
    weights = tf.stack([tf.gather_nd(matrix, nonzero) for matrix in matrices], -1)
    batch_size, frames = tf.shape(matrices[0], tf.int64)[0], nonzero[:, 0]
    edge_counts = tf.math.unsorted_segment_sum(tf.ones_like(frames), frames, batch_size)
    ranks = tf.range(tf.size(frames, tf.int64)) - tf.gather(tf.cumsum(edge_counts, exclusive=True), frames)
    indices, max_edge_count = tf.stack([frames, ranks], -1), tf.maximum(tf.reduce_max(edge_counts), 1)
    edges = tf.scatter_nd(indices, tf.cast(nonzero[:, 1:], tf.int32) + 1, (batch_size, max_edge_count, 2)) - 1
    return edges, tf.scatter_nd(indices, weights, (batch_size, max_edge_count, len(matrices)))


def broadcast_to_pixels(regions: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Assign each pixel its region's value, which maps (B, count, ...) to (B, H, W, ...)."""
    return tf.gather(values, regions, batch_dims=1)
