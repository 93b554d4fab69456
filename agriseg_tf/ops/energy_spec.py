"""Conversion of the energy layouts that the ops accept to one canonical, batched layout."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from agriseg_tf.ops.argument_conversion import (
    TensorLike,
    create_argument_error,
    to_float_tensor,
    to_index_tensor,
    to_lossless_tensor,
)

PartialShape = Sequence[int | None]


class EnergySpec(NamedTuple):
    """A batch of energies. In the shapes, "nodes" is (H, W) or (N), and "edges" is (H, W, 2) or (E).

    A tensor shared by the batch has a first axis of size 1. Dynamic dimensions are validated at run time.
    """

    unary: tf.Tensor  # (B, nodes, L)
    tables: tf.Tensor  # (B, edges, L, L), or (K, L, L) with weights
    weights: tf.Tensor | None  # (B, edges, K)
    edges: tf.Tensor | None  # (B, E, 2)
    unbatched_arguments: frozenset[str]  # The arguments that were passed without their first axis.

    @classmethod
    def from_arguments(
        cls, unary: TensorLike, tables: TensorLike, weights: TensorLike | None, edges: TensorLike | None
    ) -> EnergySpec:
        """Convert and validate the arguments of `alpha_expansion`, and broadcast them to the canonical layout."""
        unary, tables = to_lossless_tensor(unary, "unary"), to_lossless_tensor(tables, "tables")
        weights = None if weights is None else to_float_tensor(weights, "weights")
        edges = None if edges is None else to_index_tensor("edges", edges)
        if any(value is not None and value.shape.rank is None for value in (unary, tables, weights, edges)):
            return cls(unary, tables, weights, edges, frozenset())

        unbatched, full_rank = set(), 4 if edges is None else 3
        if unary.shape.rank not in (full_rank - 1, full_rank):
            raise create_argument_error(
                f"unary has shape {unary.shape}, but must be (H, W, L) or (B, H, W, L) on the grid. With `edges` "
                "it must be (N, L) or (B, N, L)."
            )
        if unary.shape.rank < full_rank:
            unary = tf.expand_dims(unary, 0)
            unbatched |= {"unary", "weights", "edges", "initial"}
        if edges is not None and edges.shape.rank == 2:
            edges = tf.expand_dims(edges, 0)
            unbatched.add("edges")
        if edges is not None and not (
            edges.shape.is_compatible_with([None, None, 2])
            and _is_broadcastable(edges.shape[:1], unary.shape[:1])
        ):
            raise create_argument_error(
                f"edges has shape {edges.shape['edges' in unbatched :]}, but must be (E, 2), or (B, E, 2) for a "
                f"graph in each of unary's {unary.shape[0]} frames."
            )
        spec, label_count = cls(unary, tables, weights, edges, frozenset(unbatched)), unary.shape[-1]
        if tables.shape.rank < 2 or not tables.shape[-2:].is_compatible_with([label_count, label_count]):
            raise create_argument_error(
                f"tables has shape {tables.shape}, but must end in ({label_count}, {label_count}): a cost for "
                "each pair of unary's labels."
            )
        is_one_table = tables.shape.rank == 2 or tables.shape[:-2] == [1]
        return (
            spec._normalize_shared_tables()
            if is_one_table or weights is not None
            else spec._normalize_per_edge_tables()
        )

    def batch_node_values(self, name: str, values: tf.Tensor) -> tf.Tensor:
        """Validate a per-node argument, and add the batch axis if `unary` was passed without one."""
        expected = self.unary.shape[self._is_unbatched() : -1]
        if not values.shape.is_compatible_with(expected):
            raise create_argument_error(
                f"{name} has shape {values.shape}, but must have shape {expected}: one value per node."
            )
        return tf.expand_dims(values, 0) if self._is_unbatched() else values

    def restore_batch_shape(self, result: tf.Tensor) -> tf.Tensor:
        """Remove the batch axis from `result` if `unary` was passed without one."""
        return tf.squeeze(result, 0) if self._is_unbatched() else result

    def broadcast_to_batch(self) -> EnergySpec:
        """Return the same energies with every shared tensor repeated for each frame."""

        def repeat_over_batch(values: tf.Tensor | None) -> tf.Tensor | None:
            if values is None or not values.shape.rank or values.shape[0] != 1 or self.unary.shape[0] == 1:
                return values
            return tf.broadcast_to(values, tf.concat([tf.shape(self.unary)[:1], tf.shape(values)[1:]], 0))

        tables = repeat_over_batch(self.tables) if self.weights is None else self.tables
        return self._replace(
            tables=tables, weights=repeat_over_batch(self.weights), edges=repeat_over_batch(self.edges)
        )

    def _is_unbatched(self) -> bool:
        return "unary" in self.unbatched_arguments

    def _normalize_shared_tables(self) -> EnergySpec:
        tables, unbatched = self.tables, self.unbatched_arguments
        weights = tf.ones(()) if self.weights is None else self.weights
        if tables.shape.rank > 3:
            raise create_argument_error(
                f"tables has shape {tables.shape}, but with `weights` must be (L, L) or (K, L, L). A table for "
                "each edge takes no weights."
            )
        shape = self._get_edge_shape()
        # With a single table, the table axis of `weights` is optional.
        rank = weights.shape.rank
        if tables.shape.rank == 2:
            tables, unbatched = tf.expand_dims(tables, 0), unbatched | {"tables"}
            has_table_axis = rank > len(shape) - self._is_unbatched() and weights.shape[-1] in (1, None)
        else:
            has_table_axis = (
                tables.shape[0] != 1 or not rank or rank > len(shape) or weights.shape[-1] in (1, None)
            )
        self._check_broadcastable("weights", weights, [*shape, tables.shape[0]] if has_table_axis else shape)
        weights = weights if has_table_axis else tf.expand_dims(weights, -1)
        return self._replace(
            tables=tables,
            weights=self._broadcast_over_edges(weights, tables, 0, 1),
            unbatched_arguments=unbatched,
        )

    def _normalize_per_edge_tables(self) -> EnergySpec:
        if self.edges is None and self.tables.shape.rank == 3:
            raise create_argument_error(
                f"tables has shape {self.tables.shape}, so pass `weights` to say how its tables mix: 1 adds them "
                "up, and np.eye(2) gives the first of two to edges to the right and the second to those below."
            )
        self._check_broadcastable("tables", self.tables, [*self._get_edge_shape(), *self.tables.shape[-2:]])
        unbatched = (
            self.unbatched_arguments | {"tables"} if self._is_unbatched() else self.unbatched_arguments
        )
        return self._replace(
            tables=self._broadcast_over_edges(self.tables, self.tables, -2, None),
            unbatched_arguments=unbatched,
        )

    def _get_edge_shape(self) -> PartialShape:
        return (
            [*self.unary.shape[:-1], 2] if self.edges is None else [self.unary.shape[0], self.edges.shape[1]]
        )

    def _check_broadcastable(self, name: str, values: tf.Tensor, shape: PartialShape) -> None:
        if not _is_broadcastable(values.shape, shape):
            hint = (
                "On the grid, each node has two edges: to the right and below." if self.edges is None else ""
            )
            raise create_argument_error(
                f"{name} has shape {values.shape}, but must have shape {tuple(shape[self._is_unbatched() :])} or "
                f"broadcast to it. {hint}".strip()
            )

    def _broadcast_over_edges(
        self, values: tf.Tensor, tables: tf.Tensor, start: int, stop: int | None
    ) -> tf.Tensor:
        """Broadcast `values` over the edges and the axes `start:stop` of `tables`, but not over the batch."""
        shape = [*self._get_edge_shape(), *tables.shape[start:stop]]
        has_batch = values.shape.rank == len(shape)
        if has_batch and all(
            size != 1 or target == 1 for size, target in zip(values.shape[1:], shape[1:], strict=True)
        ):
            return values
        shape[0] = values.shape[0] if has_batch else 1
        if None not in shape:
            return tf.broadcast_to(values, shape)
        edges = [tf.shape(self.unary)[1:-1], [2]] if self.edges is None else [tf.shape(self.edges)[1:2]]
        sizes = [tf.shape(values)[:1] if has_batch else [1], *edges, tf.shape(tables)[start:stop]]
        return tf.ensure_shape(tf.broadcast_to(values, tf.concat(sizes, 0)), shape)


def _is_broadcastable(shape: PartialShape, full_shape: PartialShape) -> bool:
    """Return whether `shape` can broadcast to `full_shape`."""
    pairs = zip(reversed(list(shape)), reversed(list(full_shape)), strict=False)
    return len(shape) <= len(full_shape) and all(
        expected_size is None or size in (1, None, expected_size) for size, expected_size in pairs
    )
