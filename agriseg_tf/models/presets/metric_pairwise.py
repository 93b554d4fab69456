"""Pairwise terms with metric tables, and the loss that trains them."""

from dataclasses import dataclass, replace

import keras
import numpy as np
import tensorflow as tf

from agriseg_tf import layers, losses
from agriseg_tf.energies import Energies
from agriseg_tf.models.presets.config import GridLoss, Tensors
from agriseg_tf.resizing import get_spatial_size

_TABLE_COUNT = 2
_HINGE_WEIGHT = 0.5
# With its full gradient, the hinge would scale up the unaries until the pairwise terms had no effect.
_HINGE_GRADIENT_TO_UNARIES = 0.1
# Primes, so that every start index gives a different window.
_NOISE_SHAPE = 61, 67


def build_metric_pairwise_terms(features: keras.KerasTensor, class_count: int) -> Tensors:
    """Return shared metric "tables", and each edge's "weights" for them, predicted from `features`."""
    # The pairwise gradient would change the shared features and make the unaries less accurate.
    features = keras.ops.stop_gradient(features)
    return {
        "tables": layers.MetricTables(class_count, _TABLE_COUNT, name="tables")(features),
        "weights": layers.EdgeWeights(_TABLE_COUNT, name="weights")(features),
    }


@dataclass(frozen=True)
class MetricLoss(GridLoss):
    """Cross-entropy and soft IoU for the unaries, and the hinge for the edges.

    On training frames the unaries are nearly correct, so the pairwise terms would learn to stay weak. The hinge
    therefore gets the unaries with smooth noise added, which mislabels entire regions as happens on unseen frames.

    Attributes:
        margin: The hinge's margin for an average pixel, in logits. A larger margin trains stronger edges.
        noise, noise_span: The noise's standard deviation in logits, and its correlation length in nodes.
        edge_decay: The penalty per unit of mean edge weight. The hinge never weakens an edge that no labelling cuts.
    """

    margin: float
    noise: float
    noise_span: int
    edge_decay: float = 0.0

    def compute_unary_loss(self, masks: tf.Tensor, unary: tf.Tensor, frequencies: np.ndarray) -> tf.Tensor:
        return super().compute_unary_loss(masks, unary, frequencies) + losses.soft_iou(masks, unary)

    def compute_structured_loss(
        self, masks: tf.Tensor, energies: Energies, frequencies: np.ndarray
    ) -> tf.Tensor:
        unary, gradient_scale = energies.unary, _HINGE_GRADIENT_TO_UNARIES
        noisy = gradient_scale * unary + tf.stop_gradient(
            (1 - gradient_scale) * unary + self.generate_noise(masks, unary.shape[-1])
        )
        # Like IoU, the margins penalise both the false negative and the false positive.
        weights = losses.class_weights(frequencies, self.weight_power)
        delta = self.margin * (weights[:, None] + weights) / 2 * (1 - np.eye(len(weights), dtype=np.float32))
        hinge = losses.structured_hinge(masks, **replace(energies, unary=noisy).terms, delta=delta)
        decay = self.edge_decay * tf.reduce_mean(energies.weights, (1, 2, 3, 4))
        return _HINGE_WEIGHT * hinge + decay + self.compute_unary_loss(masks, unary, frequencies)

    def generate_noise(self, masks: tf.Tensor, class_count: int) -> tf.Tensor:
        """Return a window of a fixed noise field, selected by a hash of each mask and so independent of the batch."""
        field = np.random.default_rng(0).normal(0, self.noise, (*_NOISE_SHAPE, class_count))
        size, start = get_spatial_size(masks), tf.reduce_sum(masks, (1, 2))[:, None]
        rows, columns = (
            (start + tf.range(size[axis] // self.noise_span + 1)) % _NOISE_SHAPE[axis] for axis in (0, 1)
        )
        cells = rows[:, :, None] * _NOISE_SHAPE[1] + columns[:, None]
        return tf.image.resize(tf.gather(np.float32(field).reshape(-1, class_count), cells), size)
