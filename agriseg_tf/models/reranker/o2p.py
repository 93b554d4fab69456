"""O2P: second-order pooling over segments, and pasting the scored segments into a segmentation.

Carreira, Caseiro, Batista and Sminchisescu, "Semantic segmentation with second-order pooling", 2012.
"""

import numpy as np
import tensorflow as tf

from agriseg_tf.inference.divmbest import div_m_best

_POWER = 0.75
# Added to each eigenvalue: a segment of a few nodes has a singular matrix, which has no logarithm.
_EIGENVALUE_FLOOR = 0.1
# A segment's pasting priority is its score over its area to this power. Otherwise large segments hide small ones.
_PRIORITY_AREA_POWER = 0.4
# DivMBest's penalty is per pixel, but a score is a ratio. A segment gets its mean penalty times its area to this power.
_PENALTY_AREA_POWER = 0.5


def get_pooled_size(depth: int) -> int:
    """Return the length of a pooled descriptor, for local descriptors of length `depth`."""
    return depth * (depth + 1) // 2


def pool_second_order(local: tf.Tensor, segments: tf.Tensor, areas: tf.Tensor) -> tf.Tensor:
    """Compute each segment's descriptor: the logarithm of its mean outer product, power-normalised.

    Args:
        local: (N, D), a descriptor for each node.
        segments: (S, N) zeros and ones.
        areas: (N,), the nodes' weights.

    Returns:
        (S, `get_pooled_size(D)`), the upper triangles. An empty segment gets zeros.
    """
    depth = local.shape[-1]
    products = tf.reshape(local[:, :, None] * local[:, None], (-1, depth * depth))
    means = tf.reshape(_compute_area_fractions(segments, areas) @ products, (-1, depth, depth))
    values, vectors = tf.linalg.eigh(means)
    # log(M + floor·I), minus the multiple of I that is common to all segments.
    logs = tf.matmul(
        vectors * tf.math.log1p(tf.nn.relu(values) / _EIGENVALUE_FLOOR)[:, None], vectors, transpose_b=True
    )
    upper = np.ravel_multi_index(np.triu_indices(depth), (depth, depth))
    entries = tf.gather(tf.reshape(logs, (-1, depth * depth)), upper, axis=1)
    return tf.sign(entries) * tf.abs(entries) ** _POWER


def paste_diverse_segments(
    scores: tf.Tensor, segments: tf.Tensor, areas: tf.Tensor, count: int, diversity: float | tf.Tensor
) -> tf.Tensor:
    """Run DivMBest on greedy pasting: each segment takes its best class, and better segments cover worse ones.

    Args:
        scores: (B, S, L), each segment's expected overlap with each class.
        segments: (B, S, N) zeros and ones, which together cover every node.
        areas: (B, N).

    Returns:
        (B, count, N) labels, of which the first is O2P's result with no penalty.
    """
    fractions = _compute_area_fractions(segments, areas[:, None])
    sizes = tf.maximum(tf.linalg.matvec(segments, areas) / tf.reduce_sum(areas, -1, keepdims=True), 1e-3)
    exclusion = tf.where(tf.linalg.matrix_transpose(segments) > 0, 0.0, -np.inf)

    def paste_segments(penalties: tf.Tensor, previous_labels: tf.Tensor | None) -> tf.Tensor:
        penalized_scores = scores - fractions @ penalties * sizes[..., None] ** _PENALTY_AREA_POWER
        priorities = tf.reduce_max(penalized_scores, -1) / sizes**_PRIORITY_AREA_POWER
        top_segments = tf.argmax(exclusion + priorities[:, None], -1)
        return tf.gather(tf.argmax(penalized_scores, -1, output_type=tf.int32), top_segments, batch_dims=1)

    return div_m_best(paste_segments, tf.zeros_like(areas[..., None] * scores[:, :1]), count, diversity)


def _compute_area_fractions(segments: tf.Tensor, areas: tf.Tensor) -> tf.Tensor:
    weighted = segments * areas
    return tf.math.divide_no_nan(weighted, tf.reduce_sum(weighted, -1, keepdims=True))
