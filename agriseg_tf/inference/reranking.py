"""Ranking candidate segmentations by their agreement with a coarse prediction: Cogswell and Batra's equation 1."""

import tensorflow as tf

from agriseg_tf.classes import VOID
from agriseg_tf.errors import UsageError
from agriseg_tf.layers.superpixels import count_region_values
from agriseg_tf.ops.argument_conversion import TensorLike, to_float_tensor, to_index_tensor
from agriseg_tf.resizing import Size, get_spatial_size, resize_labels

BACKGROUND_PENALTY = 0.02
# The probability mass that is spread uniformly, since the divergence from an exact zero is infinite.
SMOOTHING = 1e-3


def count_classes_per_patch(labels: tf.Tensor, num_classes: int, grid: Size) -> tf.Tensor:
    """Return each class's pixel count (B, h, w, L) in each patch of `grid`, for labels (B, H, W). Void is ignored."""
    patch_count = grid[0] * grid[1]
    patches = resize_labels(
        tf.reshape(tf.range(patch_count), (1, grid[0], grid[1])), get_spatial_size(labels)
    )
    counts = count_region_values(tf.broadcast_to(patches, tf.shape(labels)), labels, patch_count, num_classes)
    return tf.reshape(counts, (-1, grid[0], grid[1], num_classes))


def reranking_costs(
    probabilities: TensorLike, proposals: TensorLike, *, background: int | None = None
) -> tf.Tensor:
    """Compute each proposal's symmetric KL divergence from `probabilities`, summed over patches. Lower is better.

    Args:
        probabilities: (B, h, w, L), a distribution over the classes for each patch.
        proposals: (B, M, H, W) class indices, at any size. Pixels marked 255 are ignored, and a patch with no
            other pixel counts as a uniform distribution.
        background: The index of the class whose area costs `BACKGROUND_PENALTY` per patch, if there is one.

    Returns:
        (B, M) costs.

    Raises:
        UsageError: If the shapes do not match, or `background` is not a class index.

    Example:
        >>> probabilities = [[[[0.9, 0.1], [0.3, 0.7]]]]  # Two patches, side by side.
        >>> proposals = [[[[0, 0, 0, 0]], [[0, 0, 1, 1]], [[1, 1, 1, 1]]]]
        >>> tf.argsort(reranking_costs(probabilities, proposals)).numpy().tolist()
        [[1, 0, 2]]
    """
    probabilities, proposals = to_float_tensor(probabilities), to_index_tensor("proposals", proposals)
    batch_shape, ranks = probabilities.shape[:1], (probabilities.shape.rank, proposals.shape.rank)
    if ranks != (4, 4) or 0 in proposals.shape or not batch_shape.is_compatible_with(proposals.shape[:1]):
        raise UsageError(
            f"`probabilities` and `proposals` have shapes {probabilities.shape} and {proposals.shape}, but must be "
            "(B, h, w, L) and (B, M, H, W), with no empty axis."
        )
    num_classes, shape = probabilities.shape[-1], tf.shape(proposals)
    if background is not None and not 0 <= background < num_classes:
        raise UsageError(
            f"`background` is {background}, but must be None or a class index below {num_classes}."
        )
    is_valid = ((proposals >= 0) & (proposals < num_classes)) | (proposals == VOID)
    message = ["`proposals` must hold 255 for void, or class indices from 0 to", num_classes - 1]
    with tf.control_dependencies([tf.Assert(tf.reduce_all(is_valid), message)]):
        labels = tf.reshape(proposals, (-1, shape[2], shape[3]))
    counts = count_classes_per_patch(labels, num_classes, get_spatial_size(probabilities))
    counts = tf.reshape(counts, tf.concat([shape[:2], tf.shape(probabilities)[1:]], 0))
    fractions = tf.math.divide_no_nan(counts, tf.reduce_sum(counts, -1, keepdims=True))
    p, q = _smooth_distribution(probabilities[:, None]), _smooth_distribution(fractions)
    costs = tf.reduce_sum((p - q) * tf.math.log(p / q), (2, 3, 4))
    if background is not None:
        costs += BACKGROUND_PENALTY * tf.reduce_sum(fractions[..., background], (2, 3))
    return costs


def select_best_proposal(
    probabilities: tf.Tensor, proposals: tf.Tensor, *, background: int | None = None
) -> tf.Tensor:
    """Return the proposal (B, H, W) with the lowest `reranking_costs`. Ties go to the first."""
    costs = reranking_costs(probabilities, proposals, background=background)
    return tf.gather(proposals, tf.argmin(costs, -1), batch_dims=1)


def _smooth_distribution(fractions: tf.Tensor) -> tf.Tensor:
    fractions += SMOOTHING / tf.cast(tf.shape(fractions)[-1], tf.float32)
    return fractions / tf.reduce_sum(fractions, -1, keepdims=True)
