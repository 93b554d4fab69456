"""The confusion matrix, and the scores derived from it."""

from typing import Any

import keras
import tensorflow as tf

from agriseg_tf.classes import VOID


def compute_confusion_matrix(masks: tf.Tensor, labels: tf.Tensor, num_classes: int) -> tf.Tensor:
    """Count pixels by ground-truth class (row) and predicted class (column), ignoring void.

    Args:
        masks, labels: Class indices of the same shape.
        num_classes: The class count L.

    Returns:
        int64 of shape (L, L).
    """
    ground_truth = tf.cast(masks, tf.int32)
    cell_indices = tf.where(ground_truth == VOID, -1, ground_truth * num_classes + tf.cast(labels, tf.int32))
    counts = tf.math.bincount(
        tf.reshape(cell_indices, [-1]) + 1, minlength=num_classes**2 + 1, dtype=tf.int64
    )
    return tf.reshape(counts[1:], (num_classes, num_classes))


def compute_class_scores(counts: tf.Tensor) -> dict[str, tf.Tensor]:
    """Compute per-class scores from the confusion matrix `counts`.

    Returns:
        "iou", "precision" and "recall", each of shape (L,). They are NaN for a class that is in no mask. A class
        that is in a mask but is never predicted has a precision of 0.
    """
    counts = tf.cast(counts, tf.float64)
    true_positives, true, predicted = (
        tf.linalg.diag_part(counts),
        tf.reduce_sum(counts, 1),
        tf.reduce_sum(counts, 0),
    )
    denominators = {"iou": true + predicted - true_positives, "precision": predicted, "recall": true}
    nan = tf.constant(float("nan"), tf.float64)
    return {
        name: tf.where(true > 0, true_positives / tf.maximum(denominator, 1), nan)
        for name, denominator in denominators.items()
    }


def compute_overall_scores(counts: tf.Tensor) -> dict[str, tf.Tensor]:
    """Compute overall scores from the confusion matrix `counts`.

    Returns:
        "pixel_accuracy", and "mean_iou", "mean_precision" and "mean_recall" over the classes that are in a mask.
    """
    counts = tf.cast(counts, tf.float64)
    present = tf.reduce_sum(counts, 1) > 0
    present_count = tf.reduce_sum(tf.cast(present, tf.float64))
    means = {
        f"mean_{name}": tf.math.divide_no_nan(tf.reduce_sum(tf.where(present, values, 0)), present_count)
        for name, values in compute_class_scores(counts).items()
    }
    return {**means, "pixel_accuracy": tf.math.divide_no_nan(tf.linalg.trace(counts), tf.reduce_sum(counts))}


@keras.saving.register_keras_serializable(package="agriseg_tf")
class Confusion(keras.metrics.Metric):
    """A Keras metric that logs `mean_iou` and `pixel_accuracy`. `counts` is the confusion matrix."""

    def __init__(self, num_classes: int, name: str = "confusion", dtype: str | None = None) -> None:
        super().__init__(name=name, dtype=dtype)
        self.num_classes = num_classes
        self.counts = self.add_variable((num_classes, num_classes), "zeros", dtype="int64", name="counts")

    def update_state(self, masks: tf.Tensor, labels: tf.Tensor, sample_weight: Any = None) -> None:
        self.counts.assign_add(compute_confusion_matrix(masks, labels, self.num_classes))

    def result(self) -> dict[str, tf.Tensor]:
        scores = compute_overall_scores(self.counts.value)
        return {name: tf.cast(scores[name], tf.float32) for name in ("mean_iou", "pixel_accuracy")}

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_classes": self.num_classes}
