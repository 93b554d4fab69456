"""Losses that ignore void pixels, and class weights for them."""

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from agriseg_tf import distributed, ops
from agriseg_tf.classes import VOID
from agriseg_tf.ops.argument_conversion import (
    TensorLike,
    assert_condition,
    create_argument_error,
    to_float_tensor,
    to_index_tensor,
)
from agriseg_tf.ops.energy_spec import EnergySpec

# Lower frequencies are clamped to this, so that a few mislabelled pixels cannot dominate the loss.
_MIN_CLASS_FREQUENCY = 1e-3
_MASKED_LOGIT = -1e4


def class_weights(frequencies: ArrayLike, power: float) -> np.ndarray:
    """Compute loss weights that favour rare classes.

    Args:
        frequencies: Each class's pixel count or fraction, (L,). Fractions below 0.1% are raised to that.
        power: 0 gives equal weights, and 1 inverse frequencies.

    Returns:
        float32 `frequencies ** -power`, scaled so that the mean weight per pixel is 1.
    """
    counts = np.asarray(frequencies, np.float64)
    fractions = counts / counts.sum()
    weights = np.maximum(fractions, _MIN_CLASS_FREQUENCY) ** -power
    return (weights / (weights @ fractions)).astype(np.float32)


def cross_entropy(mask: TensorLike, unary: TensorLike, weights: TensorLike | None = None) -> tf.Tensor:
    """Compute the softmax cross-entropy of `-unary`.

    Args:
        mask: The true class of each node, (B, ...), with 255 as void.
        unary: Each node's cost for each class, (B, ..., L).
        weights: A weight for each true class, (L,).

    Returns:
        The mean over each frame's non-void nodes, (B,). It is 0 for a frame that is all void.
    """
    mask, unary = to_index_tensor("mask", mask), to_float_tensor(unary)
    is_labeled = mask != VOID
    ground_truth = tf.where(is_labeled, mask, 0)
    factors = tf.cast(is_labeled, tf.float32)
    if weights is not None:
        factors *= tf.gather(to_float_tensor(weights), ground_truth)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(ground_truth, -unary)
    return _sum_by_frame(losses * factors) / _count_labeled_nodes(is_labeled)


def allowed_class_loss(mask: TensorLike, unary: TensorLike, allowed: TensorLike) -> tf.Tensor:
    """Compute the partial-label loss: the negative log probability that a node's class is in its allowed set.

    Args:
        mask, unary: As for `cross_entropy`. Only void nodes count, since the others have an exact class.
        allowed: Booleans in the shape of `unary`. A node with no allowed class is ignored.

    Returns:
        The sum over each frame's counted nodes, divided by the number of all its nodes, (B,).
    """
    mask, logits, allowed = to_index_tensor("mask", mask), -to_float_tensor(unary), tf.cast(allowed, tf.bool)
    is_counted = tf.cast((mask == VOID) & tf.reduce_any(allowed, -1), logits.dtype)
    losses = tf.reduce_logsumexp(logits, -1) - tf.reduce_logsumexp(
        tf.where(allowed, logits, _MASKED_LOGIT), -1
    )
    return _sum_by_frame(losses * is_counted) / _sum_by_frame(tf.ones_like(is_counted))


def soft_iou(mask: TensorLike, unary: TensorLike) -> tf.Tensor:
    """Compute one minus the mean IoU of the softmax of `-unary`, over the classes present in `mask`.

    Args:
        mask, unary: As for `cross_entropy`.

    Returns:
        A scalar for the batch of all replicas, since one frame has too few pixels of a rare class to estimate its IoU.
    """
    mask, unary = to_index_tensor("mask", mask), to_float_tensor(unary)
    flat_shape = [tf.shape(unary)[0], tf.reduce_prod(tf.shape(unary)[1:-1]), unary.shape[-1]]
    ground_truth = tf.reshape(tf.one_hot(mask, unary.shape[-1]), flat_shape)
    probabilities = tf.reshape(
        tf.nn.softmax(-unary) * tf.cast(mask != VOID, tf.float32)[..., None], flat_shape
    )
    counts = tf.stack(
        [tf.reduce_sum(part, 1) for part in (ground_truth * probabilities, ground_truth, probabilities)], 1
    )
    intersection, true_area, predicted_area = tf.unstack(distributed.compute_global_batch_mean(counts), 3)
    is_present = tf.cast(true_area > 0, tf.float32)
    class_losses = 1 - intersection / (true_area + predicted_area - intersection + 1 - is_present)
    return tf.math.divide_no_nan(tf.reduce_sum(is_present * class_losses), tf.reduce_sum(is_present))


def structured_hinge(
    mask: TensorLike,
    unary: TensorLike,
    tables: TensorLike,
    weights: TensorLike | None = None,
    *,
    edges: TensorLike | None = None,
    delta: TensorLike | None = None,
) -> tf.Tensor:
    """Compute the margin-rescaled hinge `max_y [E(mask) - E(y) + Δ(mask, y)]`.

    `ops.alpha_expansion` finds y, with any tables. The gradient reaches only the unary and table entries of the
    mask and of y, where the two differ. A `keras.losses.Loss` cannot span several outputs, so call this from a
    model's `compute_loss`.

    Args:
        mask: The true class of each node of `unary`. A node marked 255 has no cost and no edges.
        unary, tables, weights, edges: As for `ops.alpha_expansion`.
        delta: (L, L), the cost of predicting the column where the row is true. By default 1 off the diagonal.

    Returns:
        Each frame's hinge divided by its number of non-void nodes, (B,).

    Raises:
        tf.errors.InvalidArgumentError: If the shapes do not match, or `mask` holds a class that `unary` lacks.

    Example:
        >>> unary = [[[0.0, 2.0], [0.5, 0.0]]]  # The second pixel's unary favours the wrong label.
        >>> float(structured_hinge([[0, 0]], unary, 1 - tf.eye(2)))
        0.25

    Reference:
        Tsochantaridis et al., "Large margin methods for structured and interdependent output variables", 2005.
    """
    spec = EnergySpec.from_arguments(unary, tables, weights, edges)
    mask, unary = spec.batch_node_values("mask", to_index_tensor("mask", mask)), spec.unary
    class_count = tf.shape(unary)[-1]
    delta = 1 - tf.eye(class_count) if delta is None else to_float_tensor(delta, "delta")
    if not delta.shape.is_compatible_with([unary.shape[-1]] * 2):
        raise create_argument_error(
            f"delta has shape {delta.shape}, but must be (L, L), and L is {unary.shape[-1]}."
        )
    is_labeled = mask != VOID
    ground_truth = tf.where(is_labeled, mask, 0)
    message = [
        "mask must hold 255 for void, or classes below",
        class_count,
        "but goes up to",
        tf.reduce_max(ground_truth),
    ]
    dtype = tf.float32 if unary.dtype == tf.float32 else tf.float64
    with tf.control_dependencies(
        [assert_condition(tf.reduce_all((ground_truth >= 0) & (ground_truth < class_count)), *message)]
    ):
        augmented = tf.cast(unary, dtype) - tf.gather(tf.cast(delta, dtype), ground_truth)
    costs = augmented, spec.tables, spec.weights

    def compute_violation(labels: tf.Tensor) -> tf.Tensor:
        return ops.energy_difference(mask, labels, *costs, edges=spec.edges)

    def find_most_violating_labels(initial: tf.Tensor | None, present: tf.Tensor) -> tf.Tensor:
        return ops.alpha_expansion(*costs, edges=spec.edges, initial=initial, present=present)

    # The search is approximate. A result with a higher energy than the ground truth is a search failure, not zero
    # loss. Those frames are searched again from the ground truth, from which the energy can only fall.
    first_labels = find_most_violating_labels(None, is_labeled)
    has_failed = tf.reshape(
        compute_violation(first_labels) < 0, tf.concat([[-1], tf.ones(tf.rank(mask) - 1, tf.int32)], 0)
    )
    final_labels = tf.cond(
        tf.reduce_any(has_failed),
        lambda: tf.where(
            has_failed, find_most_violating_labels(ground_truth, is_labeled & has_failed), first_labels
        ),
        lambda: first_labels,
    )
    hinge = tf.maximum(compute_violation(tf.ensure_shape(final_labels, first_labels.shape)), 0.0)
    return spec.restore_batch_shape(hinge / _count_labeled_nodes(is_labeled))


def _sum_by_frame(values: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tf.reduce_sum(values, tf.range(1, tf.rank(values))), values.shape[:1])


def _count_labeled_nodes(is_labeled: tf.Tensor) -> tf.Tensor:
    return tf.maximum(_sum_by_frame(tf.cast(is_labeled, tf.float32)), 1.0)
