"""The energies of Houthooft's 2-table SSVM."""

from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from agriseg_tf.layers.superpixels import compute_neighbor_matrices, create_edge_list

# A superpixel has about 6 neighbours of the first degree and 12 of the second. Dividing by those numbers lets
# one learning rate and one penalty suit the unary and both tables.
_TYPICAL_NEIGHBOR_COUNTS = np.array([6, 12], np.float32)[:, None, None]
_L2 = 1e-3


class TwoTables(keras.layers.Layer):
    """Maps each superpixel's class probabilities (B, N, L) and the regions (B, H, W) to the solver's arguments.

    "unary" is linear in the probabilities. "tables" holds one symmetric (L, L) table for adjacent superpixels and
    one for second neighbours. The weights start at zero and have an L2 penalty. At zero, each superpixel keeps its
    most probable class.
    """

    def __init__(self, num_classes: int, name: str | None = None) -> None:
        super().__init__(name=name)
        self.num_classes = num_classes
        self.kernel, self.tables = (
            self.add_weight(shape, "zeros", regularizer=keras.regularizers.L2(_L2), name=name)
            for name, shape in {"kernel": (num_classes,) * 2, "tables": (2, num_classes, num_classes)}.items()
        )
        self.built = True

    def call(self, probabilities: tf.Tensor, regions: tf.Tensor) -> dict[str, tf.Tensor]:
        edges, weights = create_edge_list(compute_neighbor_matrices(regions, probabilities.shape[1]))
        return {
            "unary": -probabilities @ (tf.eye(self.num_classes) + self.kernel),
            "tables": (self.tables + tf.linalg.matrix_transpose(self.tables))
            / (2 * _TYPICAL_NEIGHBOR_COUNTS),
            "weights": weights,
            "edges": edges,
        }

    def compute_output_spec(
        self, probabilities: keras.KerasTensor, regions: keras.KerasTensor
    ) -> dict[str, keras.KerasTensor]:
        return {
            "unary": keras.KerasTensor(probabilities.shape),
            "tables": keras.KerasTensor(self.tables.shape),
            "weights": keras.KerasTensor((regions.shape[0], None, 2)),
            "edges": keras.KerasTensor((regions.shape[0], None, 2), "int32"),
        }

    def copy_class_weights(self, other: TwoTables, class_index_map: Mapping[int, int]) -> None:
        """Copy the entries between common classes. `class_index_map` maps this layer's indices to `other`'s."""
        target_indices, source_indices = (
            np.array(list(class_index_map), int),
            np.array(list(class_index_map.values()), int),
        )
        for weight, source in zip(self.weights, other.weights, strict=True):
            values = weight.numpy()
            values[..., target_indices[:, None], target_indices] = source.numpy()[
                ..., source_indices[:, None], source_indices
            ]
            weight.assign(values)
