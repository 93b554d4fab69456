"""Losses on a teacher's class scores.

Hinton, Vinyals and Dean, "Distilling the knowledge in a neural network", 2015.
"""

import numpy as np
import tensorflow as tf

# Scores are used at temperature 1. A higher temperature or weight makes a small student neglect rare classes.
_LOSS_WEIGHT = 0.5
_MASKED_COST_OFFSET = 30.0


def mask_unknown_classes(unary: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
    """Return `unary` with a high constant cost for classes that the teacher lacks, so that no loss penalises them."""
    is_unknown = (scores == 0) & (tf.reduce_max(scores, -1, keepdims=True) > 0)
    min_cost = tf.reduce_min(tf.where(is_unknown, np.inf, unary), -1, keepdims=True)
    return tf.where(is_unknown, tf.stop_gradient(min_cost) + _MASKED_COST_OFFSET, unary)


def compute_distillation_loss(
    masks: tf.Tensor, unary: tf.Tensor, scores: tf.Tensor, class_weights: np.ndarray
) -> tf.Tensor:
    """Return each frame's KL divergence from the teacher's `scores`, over the nodes where they agree with the mask."""
    teacher_labels = tf.argmax(scores, -1, output_type=tf.int32)
    is_consistent = (teacher_labels == masks) & (tf.reduce_max(scores, -1) > 0.1)
    targets = tf.math.divide_no_nan(scores, tf.reduce_sum(scores, -1, keepdims=True))
    divergences = tf.nn.softmax_cross_entropy_with_logits(targets, -unary)
    divergences += tf.reduce_sum(tf.math.xlogy(targets, targets), -1)
    weights = tf.gather(class_weights, teacher_labels) * tf.cast(is_consistent, tf.float32)
    return _LOSS_WEIGHT * tf.reduce_mean(weights * divergences, (1, 2))
