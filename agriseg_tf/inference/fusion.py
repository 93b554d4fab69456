"""Minimizing a grid energy in built-in ops at a fixed cost, for runtimes that lack the compiled α-expansion.

In a fusion move each node either keeps its label or takes a proposed one. That is a binary problem whatever the number
of classes, and a few steps of message passing, computed as sums of shifted arrays, solve it approximately.

A message travels one node per step, so a few steps cannot evaluate a large region. The first moves therefore run on
coarsened copies of the energy, and the later ones start from their result and restore the detail.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import tensorflow as tf

# Above any cost that a network produces and below any that matters. Both are within the range of float16.
_LARGE_COST, _EPSILON = 1e4, 1e-4
# The edge appearance probability. At 1, the grid's cycles count evidence repeatedly; at 0.5 messages spread slowly.
_MESSAGE_WEIGHT = 0.7
# Initial messages favor the current labels by this factor, so that a move does not undo a coarser one.
_INERTIA = 0.7
# Maps a node's four incoming messages and its cost to its four outgoing messages, before clipping.
_MESSAGE_MATRIX = _MESSAGE_WEIGHT - np.eye(4, 5, dtype=np.float32)
# Reparameterizes a node's terms. The input is the four costs of each of its two edges (if neither node switches, the
# neighbor, the node itself, or both) and its two unaries. The output is the cost for the node to switch, each edge's
# contribution to that cost for the neighbor, and each edge's cost if exactly one of its nodes switches.
_NODE_TERM, _NEIGHBOR_TERM, _COUPLING_TERM = np.array([[-1, -1, 1, 1], [-1, 1, -1, 1], [-1, 1, 1, -1]]) / 2
_REPARAMETERIZATION = np.vstack(
    [
        [*_NODE_TERM, *_NODE_TERM, -1, 1],
        *(np.kron(np.eye(2, 3), row)[:, :10] for row in (_NEIGHBOR_TERM, _COUPLING_TERM)),
    ],
    dtype=np.float32,
)


class FusionMove(NamedTuple):
    """One fusion move.

    Attributes:
        stride: Blocks of `stride`×`stride` nodes act as one node. A power of 2.
        proposal: What is proposed for each node: its cheapest other class, or a neighbor's label.
        steps: The number of message passing steps.
    """

    stride: int
    proposal: Literal["cheapest", "neighbor"]
    steps: int


#: For a real-time network.
SHORT_SCHEDULE = (
    FusionMove(4, "cheapest", 8),
    FusionMove(4, "neighbor", 6),
    FusionMove(2, "neighbor", 10),
    FusionMove(1, "neighbor", 8),
    FusionMove(1, "cheapest", 12),
)
#: For a network that takes far longer than any solver.
LONG_SCHEDULE = (
    FusionMove(8, "cheapest", 12),
    FusionMove(8, "neighbor", 12),
    FusionMove(4, "cheapest", 16),
    FusionMove(4, "neighbor", 12),
    FusionMove(2, "neighbor", 12),
    FusionMove(2, "cheapest", 16),
    FusionMove(1, "neighbor", 12),
    FusionMove(1, "cheapest", 20),
    FusionMove(1, "neighbor", 12),
)


def solve_with_fusion_moves(
    unary: tf.Tensor, tables: tf.Tensor, weights: tf.Tensor, moves: Sequence[FusionMove] = SHORT_SCHEDULE
) -> tf.Tensor:
    """Approximate `ops.alpha_expansion` on a grid whose edges mix shared tables.

    The computation does not depend on the costs, so a frame gets the same labels in any batch.

    Args:
        unary: Finite costs (B, H, W, L).
        tables: (K, L, L).
        weights: (B, H, W, 2, K).
        moves: Ordered from the largest stride down to 1.

    Returns:
        int32 labels (B, H, W).

    Example:
        >>> unary = tf.constant([[[[0.0, 2.0], [0.5, 0.0], [0.0, 2.0]]]])
        >>> potts = tf.constant([[[0.0, 1.0], [1.0, 0.0]]])
        >>> solve_with_fusion_moves(unary, potts, tf.ones((1, 1, 3, 2, 1))).numpy().tolist()
        [[[0, 0, 0]]]
    """
    batch, height, width = _get_grid_shape(unary)
    # tf2onnx computes the remainder of a negative number incorrectly.
    pad_rows, pad_columns = (
        moves[0].stride - 1 - (length - 1) % moves[0].stride for length in (height, width)
    )
    # Edges that leave a frame get weight 0, which separates rows, frames and padding in the flattened grid.
    planes = tf.transpose(tf.reshape(weights, [batch, height, width, -1]), [3, 0, 1, 2])
    horizontal, vertical = tf.split(planes, 2)
    horizontal = tf.pad(horizontal[:, :, :, :-1], [[0, 0], [0, 0], [0, pad_rows], [0, pad_columns + 1]])
    vertical = tf.pad(vertical[:, :, :-1], [[0, 0], [0, 0], [0, pad_rows + 1], [0, pad_columns]])
    padded = tf.pad(unary, [[0, 0], [0, pad_rows], [0, pad_columns], [0, 0]])
    labels, stride = None, 0
    for move in moves:
        inertia = 0.0 if labels is None else _INERTIA
        if move.stride != stride:
            stride = move.stride
            costs = tf.nn.avg_pool2d(padded, stride, stride, "VALID") if stride > 1 else padded
            grid = _FlatGrid(
                costs, tables, _coarsen_weights(horizontal, stride, 2), _coarsen_weights(vertical, stride, 1)
            )
            labels = _select_cheapest(costs) if labels is None else _upsample_labels(labels, grid.shape[1:])
        proposed = grid.propose_cheapest(labels) if move.proposal == "cheapest" else _propose_neighbor(labels)
        labels = grid.fuse_labels(labels, proposed, move.steps, inertia)
    return tf.ensure_shape(tf.slice(labels, [0, 0, 0], [batch, height, width]), unary.shape[:3])


class _FlatGrid:
    """The N nodes of a batch as one flat array, in which a node's neighbors are at fixed offsets.

    Args:
        horizontal, vertical: The weights (K, B, H, W) of the edges to the right and downward.
    """

    def __init__(
        self, unary: tf.Tensor, tables: tf.Tensor, horizontal: tf.Tensor, vertical: tf.Tensor
    ) -> None:
        self.unary, self.tables, self.shape = unary, tf.unstack(tables), _get_grid_shape(unary)
        self.class_count, self.width = tables.shape[-1], self.shape[2]
        self.node_count = self.shape[0] * self.shape[1] * self.width
        weights = tf.split(tf.concat([horizontal, vertical], 1), len(self.tables))
        self.weights = [tf.reshape(plane, [2, 1, -1]) for plane in weights]
        self.split_sizes = tf.stack([self.node_count - 1, 1, self.node_count - self.width, self.width])

    def propose_cheapest(self, labels: tf.Tensor) -> tf.Tensor:
        """Return each node's cheapest class other than its label."""
        exclusion = tf.gather(_LARGE_COST * np.eye(self.class_count, dtype=np.float32), labels)
        return _select_cheapest(self.unary + exclusion)

    def fuse_labels(self, current: tf.Tensor, proposed: tf.Tensor, steps: int, inertia: float) -> tf.Tensor:
        """Return the mix of `current` and `proposed` that approximately minimizes the energy."""
        choices = tf.reshape(tf.concat([current, proposed], 0), [2, -1])
        unary_costs = _gather_flat(
            self.unary, choices + tf.range(self.node_count) * self.class_count, [2, -1]
        )
        padded = tf.pad(choices, [[0, 0], [0, self.width]])
        neighbors = tf.concat(
            [tf.slice(padded, [0, offset], [2, self.node_count]) for offset in (1, self.width)], 0
        )
        pairs = tf.reshape(choices * self.class_count, [2, 1, -1]) + tf.reshape(neighbors, [2, 1, 2, -1])
        edge_costs = [
            _gather_flat(table, pairs, [2, 4, -1]) * weights
            for table, weights in zip(self.tables, self.weights, strict=True)
        ]
        terms = tf.concat([tf.reshape(sum(edge_costs[1:], edge_costs[0]), [8, -1]), unary_costs], 0)
        node_costs, neighbor_costs, couplings = tf.split(tf.matmul(_REPARAMETERIZATION, terms), [1, 2, 2])
        switch_costs = tf.matmul(
            np.ones((1, 3), np.float32), tf.concat([node_costs, self._shift_to_neighbors(neighbor_costs)], 0)
        )
        problem = tf.concat([couplings, self._shift_to_neighbors(couplings), switch_costs], 0)
        beliefs = _compute_beliefs(
            tf.reshape(problem, [5, -1, self.width]),
            self.shape[0] * self.shape[1],
            self.width,
            steps,
            inertia,
        )
        return current + (proposed - current) * tf.reshape(tf.cast(beliefs < 0, tf.int32), self.shape)

    def _shift_to_neighbors(self, edge_values: tf.Tensor) -> tf.Tensor:
        """Move values (2, N) from the first node of each edge to its second. The values that wrap around are 0."""
        parts = tf.split(tf.reshape(edge_values, [-1]), self.split_sizes, num=4)
        return tf.reshape(tf.concat([parts[index] for index in (1, 0, 3, 2)], 0), [2, -1])


def _compute_beliefs(problem: tf.Tensor, rows: int, columns: int, steps: int, inertia: float) -> tf.Tensor:
    """Return each node's min-marginal cost of switching, by reweighted min-sum message passing.

    The two colors of a checkerboard send in alternation, so each step processes half of the nodes.

    Args:
        problem: (5, rows, columns). The first four planes are the cost of the right, lower, left and upper edge if
            exactly one of its nodes switches. That can be negative, such as where neighbors would swap labels. The
            last plane is the cost for the node to switch.
    """
    # With an odd width, the colors alternate along the entire flattened grid.
    half = (columns + 1) // 2
    width, count = 2 * half + 1, (rows + 1) // 2 * (2 * half + 1)
    problem = tf.pad(problem, [[0, 0], [0, rows % 2], [0, width - columns]])
    by_color = tf.split(tf.reshape(tf.transpose(tf.reshape(problem, [-1, 2])), [10, -1]), [4, 1, 4, 1])
    couplings, costs = by_color[::2], [tf.reshape(row, [-1]) for row in by_color[1::2]]
    upper = [tf.abs(edges) for edges in couplings]
    lower = [-bound for bound in upper]
    signs = [edges / tf.maximum(bound, _EPSILON) for edges, bound in zip(couplings, upper, strict=True)]
    # Each row of messages is rotated to its receivers, and stored in the row of the opposite direction. A black
    # node's right neighbor has the same index in its color, and so has a white node's left neighbor.
    split_sizes = (
        tf.stack([count, count - half, half, 1, count - 1, half + 1, count - half - 1]),
        tf.stack([count - 1, 1, count - half - 1, half + 1, count, half, count - half]),
    )
    orders = (4, 3, 6, 5, 0, 2, 1), (4, 6, 5, 1, 0, 3, 2)
    incoming = [tf.concat([inertia * tf.nn.relu(couplings[0]), by_color[1]], 0), None]
    for step in range(steps):
        sender, receiver = step % 2, 1 - step % 2
        outgoing = tf.minimum(
            tf.maximum(tf.matmul(_MESSAGE_MATRIX, incoming[sender]), lower[sender]), upper[sender]
        )
        parts = tf.split(tf.reshape(signs[sender] * outgoing, [-1]), split_sizes[sender], num=7)
        incoming[receiver] = tf.reshape(
            tf.concat([*(parts[index] for index in orders[sender]), costs[receiver]], 0), [5, -1]
        )
    sums = tf.matmul(np.eye(2, dtype=np.float32).repeat(5, 1), tf.concat(incoming, 0))
    return tf.slice(tf.reshape(tf.transpose(sums), [-1, width]), [0, 0], [rows, columns])


def _coarsen_weights(weights: tf.Tensor, stride: int, axis: int) -> tf.Tensor:
    """Return the per-node weights of the edges between blocks along `axis`, with each boundary at its cheapest."""
    if stride == 1:
        return weights
    _, batch, height, width = (weights.shape[index] or tf.shape(weights)[index] for index in range(4))
    normal, tangent = ((stride, 1), (1, stride)) if axis == 1 else ((1, stride), (stride, 1))
    lines = tf.nn.avg_pool2d(tf.reshape(weights, [-1, height, width, 1]), tangent, tangent, "VALID")
    # A window runs from one block's center to the next one's. Beyond the last block the weight is 0.
    padding = [[0, stride // 2 if index == axis else 0] for index in range(4)]
    lines = tf.pad(lines[:, stride // 2 :] if axis == 1 else lines[:, :, stride // 2 :], padding)
    negated_minimum = tf.nn.max_pool2d(lines * (-1 / stride), normal, normal, "VALID")
    return -tf.reshape(negated_minimum, [-1, batch, height // stride, width // stride])


def _get_grid_shape(unary: tf.Tensor) -> list:
    return [unary.shape[axis] or tf.shape(unary)[axis] for axis in range(3)]


def _gather_flat(values: tf.Tensor, indices: tf.Tensor, shape: list[int]) -> tf.Tensor:
    """Gather with flattened values and indices, which is the fastest form in every runtime."""
    return tf.reshape(tf.gather(tf.reshape(values, [-1]), tf.reshape(indices, [-1])), shape)


def _select_cheapest(costs: tf.Tensor) -> tf.Tensor:
    return tf.argmin(costs, -1, output_type=tf.int32)


def _upsample_labels(labels: tf.Tensor, size: list) -> tf.Tensor:
    # For an integer factor the op's defaults match `tf.image.resize`, whose coordinate mode ONNX has removed.
    upsampled = tf.raw_ops.ResizeNearestNeighbor(images=tf.cast(labels, tf.float32)[..., None], size=size)
    return tf.cast(tf.squeeze(upsampled, -1), tf.int32)


def _propose_neighbor(labels: tf.Tensor) -> tf.Tensor:
    """Return the highest label in each 3×3 neighborhood, or the lowest where the node already has the highest."""
    current = tf.cast(labels, tf.float32)[..., None]
    highest, lowest = tf.nn.max_pool2d(current, 3, 1, "SAME"), -tf.nn.max_pool2d(-current, 3, 1, "SAME")
    return tf.cast(tf.squeeze(lowest + (highest - lowest) * tf.minimum(highest - current, 1), -1), tf.int32)
