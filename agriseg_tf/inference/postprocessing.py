"""From labels on a model's grid to labels and scores at the image size."""

from dataclasses import dataclass

import tensorflow as tf

from agriseg_tf.resizing import Size, get_spatial_size, resize_labels

# The cost margin assigned to a label that the pairwise terms chose against the unaries.
_OVERRIDE_MARGIN = 0.25
_LARGE_COST = 1e4  # Above any cost that a network produces, and still finite in float16.
# Beyond this enlargement boundaries are already smooth, and more per-class values would only use memory.
_MAX_BOUNDARY_SCALE = 4


@dataclass(frozen=True)
class Postprocessor:
    """Upsamples the solver's result on a grid that spans the image, in built-in ops only.

    Attributes:
        unary: The costs (B, h, w, L).
        nodes: The labels (B, h, w) that the solver chose.
        block_size: Boundaries are located to within this many pixels. 2 takes a quarter of the time of 1.
        temperature: Divides the costs, which calibrates the scores.
    """

    unary: tf.Tensor
    nodes: tf.Tensor
    block_size: int = 1
    temperature: float = 1.0

    def compute_labels(self, size: Size) -> tf.Tensor:
        """Return int32 labels (B, *size)."""
        return resize_labels(self.compute_boundary_labels(size), size)

    def compute_boundary_labels(self, size: Size) -> tf.Tensor:
        """Return int32 labels at `get_boundary_size`, from where nearest-neighbor resizing reaches `size`.

        Each pixel takes the label of one of the surrounding nodes, weighted by distance and by cost margin.
        """
        one_hot = tf.gather(tf.eye(self.unary.shape[-1]), self.nodes)
        # With a last axis of length 1, the next ops would be twenty times slower in ONNX Runtime.
        label_costs = tf.reduce_sum(tf.minimum(self.unary, _LARGE_COST) * one_hot, -1)
        margins = tf.reduce_min(self.unary + _LARGE_COST * one_hot, -1) - label_costs
        votes = one_hot * (tf.clip_by_value(margins, 0, _LARGE_COST) + _OVERRIDE_MARGIN)[..., None]
        votes = tf.image.resize(votes, get_boundary_size(get_spatial_size(self.nodes), size, self.block_size))
        return tf.argmax(votes, -1, output_type=tf.int32)

    def compute_grid_scores(self) -> tf.Tensor:
        """Return scores (B, h, w, L) that sum to 1 and are highest at each node's label."""
        return tf.nn.softmax(align_costs_with_labels(self.unary, self.nodes) * (-1 / self.temperature))

    def compute_scores(self, labels: tf.Tensor) -> tf.Tensor:
        """Return scores (B, H, W, L) that sum to 1 and are highest at `labels` (B, H, W)."""
        size = get_spatial_size(labels)
        boundary_size = tf.convert_to_tensor(
            get_boundary_size(get_spatial_size(self.nodes), size, self.block_size)
        )
        costs = tf.image.resize(-tf.math.log(self.compute_grid_scores() + 1e-30), boundary_size)
        scores = tf.nn.softmax(-align_costs_with_labels(costs, resize_labels(labels, boundary_size)))
        return tf.image.resize(scores, size, "nearest")


def align_costs_with_labels(unary: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Return `unary` with the cost of `labels` lowered wherever it is not already the minimum."""
    overriding_labels = tf.where(labels != tf.argmin(unary, -1, output_type=tf.int32), labels, -1)
    min_costs = tf.reduce_min(unary, -1, keepdims=True)
    is_overriding = overriding_labels[..., None] == tf.range(unary.shape[-1])
    return tf.where(is_overriding, min_costs - _OVERRIDE_MARGIN, unary)


def get_boundary_size(grid_size: Size, size: Size, block_size: int) -> Size:
    """Return the resolution at which boundaries are located, for a grid of `grid_size` over an image of `size`."""
    is_static = isinstance(grid_size, tuple) and isinstance(size, tuple)
    minimum, maximum = (min, max) if is_static else (tf.minimum, tf.maximum)
    return tuple(
        minimum(
            maximum(size[axis] // block_size, minimum(size[axis], grid_size[axis])),
            _MAX_BOUNDARY_SCALE * grid_size[axis],
        )
        for axis in (0, 1)
    )
