"""Pairwise costs that are metric by construction, so that every expansion move is solved exactly."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

# Adam changes a weight by about the learning rate per step, which is too little for a table in a short run.
_LOGIT_SCALE = 10.0
_HIDDEN_CHANNELS = 16
# A class change has a cost even on an object boundary. Otherwise isolated nodes there would not be penalised.
_MIN_EDGE_WEIGHT = 0.12
# Colour differences below this, summed over the channels, are mostly noise.
_COLOR_NOISE_LEVEL = 12.0


@keras.saving.register_keras_serializable(package="agriseg_tf")
class MetricTables(keras.layers.Layer):
    """K learned (L, L) tables: symmetric, zero on the diagonal, and between 1 and 2 off it.

    No entry can exceed the sum of two others, so each table is a metric, and so is any non-negative linear
    combination of them. Call the layer with no argument or, in a functional model, with any tensor, which it ignores.

    Args:
        num_classes: L.
        num_tables: K.

    Example:
        >>> tuple(MetricTables(num_classes=5, num_tables=2)().shape)
        (2, 5, 5)
    """

    def __init__(self, num_classes: int, num_tables: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_classes, self.num_tables = num_classes, num_tables
        initializer = keras.initializers.RandomNormal(stddev=0.3 / _LOGIT_SCALE)
        self.logits = self.add_weight((num_tables, num_classes, num_classes), initializer, name="logits")
        self.built = True

    def __call__(self, inputs: Any = 0.0, **kwargs: Any) -> tf.Tensor:
        return super().__call__(tf.constant(inputs) if isinstance(inputs, float) else inputs, **kwargs)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        symmetric = self.logits + tf.transpose(self.logits, [0, 2, 1])
        return (1 + tf.sigmoid(_LOGIT_SCALE * symmetric)) * (
            1 - tf.eye(self.num_classes, dtype=symmetric.dtype)
        )

    def compute_output_shape(self, shape: Any) -> tuple[int, int, int]:
        return self.num_tables, self.num_classes, self.num_classes

    def copy_class_weights(self, other: MetricTables, class_index_map: Mapping[int, int]) -> None:
        """Copy the entries between common classes. `class_index_map` maps this layer's indices to `other`'s."""
        logits, tables = self.logits.numpy(), np.arange(min(self.num_tables, other.num_tables))
        target_indices, source_indices = (
            np.array(list(class_index_map), int),
            np.array(list(class_index_map.values()), int),
        )
        logits[np.ix_(tables, target_indices, target_indices)] = other.logits.numpy()[
            np.ix_(tables, source_indices, source_indices)
        ]
        self.logits.assign(logits)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_classes": self.num_classes, "num_tables": self.num_tables}


class Contrast(keras.layers.Layer):
    """Maps pixels to the log colour difference across each edge of a grid with a node every `stride` pixels."""

    def __init__(self, stride: int, name: str | None = None) -> None:
        super().__init__(name=name)
        self.stride = stride

    def call(self, pixels: tf.Tensor) -> tf.Tensor:
        colors = tf.nn.avg_pool2d(pixels, self.stride, self.stride, "VALID")
        right = tf.pad(colors[:, :, 1:] - colors[:, :, :-1], [[0, 0], [0, 0], [0, 1], [0, 0]])
        down = tf.pad(colors[:, 1:] - colors[:, :-1], [[0, 0], [0, 1], [0, 0], [0, 0]])
        differences = tf.stack([tf.reduce_sum(tf.abs(difference), -1) for difference in (right, down)], -1)
        return tf.math.log(1 + differences / _COLOR_NOISE_LEVEL)

    def compute_output_shape(self, shape: tuple) -> tuple:
        return shape[0], *(length and length // self.stride for length in shape[1:3]), 2


@keras.saving.register_keras_serializable(package="agriseg_tf")
class EdgeWeights(keras.layers.Layer):
    """Maps features (B, H, W, C) to each grid edge's positive weight for K tables: (B, H, W, 2, K).

    A two-layer network reads the 2×2 window that holds a node and its right and lower neighbours.

    Args:
        num_tables: K.
    """

    def __init__(self, num_tables: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_tables = num_tables
        self.window = keras.layers.Conv2D(
            _HIDDEN_CHANNELS, 2, padding="same", activation="relu", name="window"
        )
        self.roots = keras.layers.Conv2D(
            2 * num_tables,
            1,
            kernel_initializer=keras.initializers.RandomNormal(stddev=0.02),
            bias_initializer=keras.initializers.Constant(0.35),
            name="roots",
        )

    def build(self, shape: tuple) -> None:
        self.window.build(shape)
        self.roots.build((*shape[:3], _HIDDEN_CHANNELS))

    def call(self, features: tf.Tensor) -> tf.Tensor:
        weights = 4 * tf.square(self.roots(self.window(features))) + _MIN_EDGE_WEIGHT / self.num_tables
        shape = tf.concat([tf.shape(weights)[:3], [2, self.num_tables]], 0)
        return tf.ensure_shape(tf.reshape(weights, shape), self.compute_output_shape(features.shape))

    def compute_output_shape(self, shape: tuple) -> tuple:
        return *shape[:3], 2, self.num_tables

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_tables": self.num_tables}
