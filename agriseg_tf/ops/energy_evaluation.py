"""Evaluation of an energy with built-in TensorFlow ops.

Only the terms that contribute are gathered, so the cost depends on the number of terms and not on the table size.
"""

from typing import NamedTuple

import tensorflow as tf

from agriseg_tf.ops.argument_conversion import TensorLike, assert_condition, to_index_tensor
from agriseg_tf.ops.energy_spec import EnergySpec

ABSENT = 255


def energy(
    labels: TensorLike,
    unary: TensorLike,
    tables: TensorLike,
    weights: TensorLike | None = None,
    *,
    edges: TensorLike | None = None,
) -> tf.Tensor:
    """Compute each frame's sum of node and edge costs at `labels`.

    It is differentiable in `unary`, `tables` and `weights`, and does not need the compiled library.

    Args:
        labels: An integer for each node of `unary`. A node labelled 255 has no cost and no edges.
        unary, tables, weights, edges: As for `alpha_expansion`.

    Returns:
        float32 of shape (B,), or () for one frame.

    Raises:
        tf.errors.InvalidArgumentError: If shapes are inconsistent, or a label or edge is out of range.

    Example:
        >>> unary = [[[0.0, 2.0], [0.5, 0.0], [0.0, 2.0]]]
        >>> float(energy([[0, 1, 0]], unary, 1 - tf.eye(2)))
        2.0
    """
    return _evaluate_energy(EnergySpec.from_arguments(unary, tables, weights, edges), labels=labels)


def energy_difference(
    labels: TensorLike,
    other: TensorLike,
    unary: TensorLike,
    tables: TensorLike,
    weights: TensorLike | None = None,
    *,
    edges: TensorLike | None = None,
) -> tf.Tensor:
    """Compute `energy(labels, ...) - energy(other, ...)` from only the terms in which the labellings differ.

    This is faster than two calls, and avoids the cancellation error of subtracting two large sums.

    Args:
        labels, other: Two labellings, as for `energy`.
        unary, tables, weights, edges: As for `alpha_expansion`.

    Returns:
        float32 of shape (B,), or () for one frame.

    Raises:
        tf.errors.InvalidArgumentError: As for `energy`.
    """
    return _evaluate_energy(
        EnergySpec.from_arguments(unary, tables, weights, edges), labels=labels, other=other
    )


def _evaluate_energy(spec: EnergySpec, **labellings: TensorLike) -> tf.Tensor:
    batched_labellings = {
        name: spec.batch_node_values(name, to_index_tensor(name, labels))
        for name, labels in labellings.items()
    }
    return spec.restore_batch_shape(tf.cast(compute_signed_energy(spec, **batched_labellings), tf.float32))


class _EnergyTerms(NamedTuple):
    """A selection of nodes or edges, indexed across the batch."""

    index: tf.Tensor  # (T,) int64
    frame: tf.Tensor  # (T,) int64
    # One (T,) tensor for each labelling, which is 0 where that labelling lacks the term.
    entries: list[tf.Tensor]  # A label, or an index into a flattened table.
    signs: list[tf.Tensor]  # 1 for the first labelling and -1 for the second.


def compute_signed_energy(spec: EnergySpec, **labellings: tf.Tensor) -> tf.Tensor:
    """Compute the energy of one batched labelling, or of the first minus the second, as float64 (B,)."""
    unary, tables, weights, edges, _ = spec.broadcast_to_batch()
    with tf.control_dependencies(_build_assertions(labellings, unary, tables, weights, edges)):
        validated = [tf.identity(labels) for labels in labellings.values()]
    batch_size, label_count = tf.shape(unary)[0], tf.shape(unary)[-1]

    nodes = _select_terms(validated, absent=ABSENT)
    pairs = _select_terms(
        [_compute_pair_indices(labels, label_count, edges) for labels in validated], absent=-1
    )
    pair_costs = (
        _gather_costs(tables, label_count * label_count, pairs)
        if weights is None
        else _gather_weighted_costs(tables, weights, pairs)
    )
    costs = tf.concat([_gather_costs(unary, label_count, nodes), pair_costs], 0)
    total = tf.math.unsorted_segment_sum(costs, tf.concat([nodes.frame, pairs.frame], 0), batch_size)
    return tf.ensure_shape(total, unary.shape[:1])


def _compute_pair_indices(labels: tf.Tensor, label_count: tf.Tensor, edges: tf.Tensor | None) -> tf.Tensor:
    """Compute each edge's index into its flattened table, or -1 if the edge is not in the graph."""
    # Negative enough that any pair index computed from it is negative.
    absent_sentinel = -(1 << 20)
    labels = tf.where(tf.equal(labels, ABSENT), absent_sentinel, labels)
    if edges is None:
        padded = tf.pad(labels, [[0, 0], [0, 1], [0, 1]], constant_values=absent_sentinel)
        row = labels * label_count
        pairs = tf.stack([row + padded[:, :-1, 1:], row + padded[:, 1:, :-1]], axis=-1)
    else:
        padded = tf.pad(labels, [[0, 0], [1, 0]], constant_values=absent_sentinel)
        endpoint_labels = tf.gather(padded, edges + 1, batch_dims=1)
        pairs = endpoint_labels[..., 0] * label_count + endpoint_labels[..., 1]
    return tf.maximum(pairs, -1)


def _select_terms(entries: list[tf.Tensor], absent: int) -> _EnergyTerms:
    """Select the terms that are present in one labelling, or that differ between two."""
    terms_per_frame = tf.reduce_prod(tf.shape(entries[0], tf.int64)[1:])
    flat = [tf.reshape(entry, [-1]) for entry in entries]
    index = tf.where(tf.not_equal(flat[0], flat[1] if len(flat) == 2 else absent))[:, 0]
    selected = [tf.gather(values, index) for values in flat]
    exists = [tf.cast(tf.not_equal(entry, absent), tf.int32) for entry in selected]
    return _EnergyTerms(
        index,
        index // tf.maximum(terms_per_frame, 1),
        [entry * flag for entry, flag in zip(selected, exists, strict=True)],
        [tf.cast(flag, tf.float64) * (-1) ** i for i, flag in enumerate(exists)],
    )


def _gather_costs(costs: tf.Tensor, size: tf.Tensor, terms: _EnergyTerms) -> tf.Tensor:
    """Gather each term's signed sum of entries. Every node or edge has `size` entries in `costs`."""
    entries = tf.cast(tf.stack(terms.entries), tf.int64)
    # One gather for all labellings, since each gather's gradient is as large as `costs`.
    values = tf.cast(_gather_rows(costs, [-1], terms.index * tf.cast(size, tf.int64) + entries), tf.float64)
    # An absent term reads entry 0, which may be +inf.
    return tf.reduce_sum(tf.math.multiply_no_nan(values, tf.stack(terms.signs)), axis=0)


def _gather_weighted_costs(tables: tf.Tensor, weights: tf.Tensor, terms: _EnergyTerms) -> tf.Tensor:
    """Gather each edge's signed sum of weighted table entries, with 0 times infinity defined as 0."""

    def zero_infinities(values: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.math.is_inf(values), tf.zeros((), tf.float64), values)

    table_count, table_size = tf.shape(tables)[0], tf.shape(tables)[1] ** 2
    edge_count = tf.reduce_prod(tf.shape(weights)[:-1])
    tables_by_entry = tf.transpose(tf.cast(tables, tf.float64), [1, 2, 0])
    entries = _gather_rows(
        tables_by_entry, [table_size, table_count], tf.stack(terms.entries)
    )  # (labellings, T, K)
    entries = tf.math.multiply_no_nan(entries, tf.stack(terms.signs)[..., None])
    factors = tf.cast(_gather_rows(weights, [edge_count, table_count], terms.index), tf.float64)
    # Infinite terms are kept out of the gradient, which they would turn to NaN.
    products = tf.stop_gradient(entries * factors)
    infinite = tf.where(tf.math.is_inf(products), products, tf.zeros((), tf.float64))
    return tf.reduce_sum(
        tf.reduce_sum(zero_infinities(entries), 0) * zero_infinities(factors) + tf.reduce_sum(infinite, 0), 1
    )


def _gather_rows(values: tf.Tensor, shape: TensorLike, index: tf.Tensor) -> tf.Tensor:
    """Gather rows of the reshaped `values`. Unlike `tf.gather`, this has a dense gradient, which is faster."""
    return tf.gather_nd(tf.reshape(values, shape), index[..., None])


def _build_assertions(
    labellings: dict[str, tf.Tensor],
    unary: tf.Tensor,
    tables: tf.Tensor,
    weights: tf.Tensor | None,
    edges: tf.Tensor | None,
) -> list[tf.Operation | None]:
    """Build assertions on shapes and indices, without which flat indexing could read the wrong entries."""
    nodes, label_count = tf.shape(unary)[:-1], tf.shape(unary)[-1]
    checks = [
        assert_condition(label_count <= ABSENT, "unary may have at most 255 labels, but has", label_count)
    ]

    def expect_shape(name: str, tensor: tf.Tensor, *parts: TensorLike) -> None:
        shape, expected = tf.shape(tensor), tf.concat(parts, 0)
        # The rank is prepended, so that shapes of different ranks compare as unequal instead of raising.
        padded = [tf.concat([[tf.size(s)], s, tf.zeros(7, tf.int32)], 0)[:7] for s in (shape, expected)]
        message = [f"{name} has shape", shape, "but must have shape", expected]
        checks.append(assert_condition(tf.reduce_all(tf.equal(*padded)), *message))

    if edges is None:
        edge_shape = tf.concat([nodes, [2]], 0)
    else:
        edge_shape = tf.concat([nodes[:1], tf.shape(edges)[1:2]], 0)
        expect_shape("edges", edges, edge_shape, [2])
        valid = tf.reduce_all((edges >= 0) & (edges < nodes[1]), -1) | tf.reduce_all(tf.equal(edges, -1), -1)
        rule = "edges must hold two nodes, or -1 twice for padding. The number of nodes is"
        checks.append(assert_condition(tf.reduce_all(valid), rule, nodes[1]))
    if weights is None:
        expect_shape("tables", tables, edge_shape, [label_count, label_count])
    else:
        expect_shape("tables", tables, tf.shape(tables)[:1], [label_count, label_count])
        expect_shape("weights", weights, edge_shape, tf.shape(tables)[:1])
    for name, labels in labellings.items():
        expect_shape(name, labels, nodes)
        low, high = tf.reduce_min(labels), tf.reduce_max(tf.where(tf.equal(labels, ABSENT), 0, labels))
        message = [
            f"{name} runs from",
            low,
            "to",
            high,
            "but each must be 255, or from 0 to",
            label_count - 1,
        ]
        checks.append(assert_condition((low >= 0) & (high < label_count), *message))
    return checks
