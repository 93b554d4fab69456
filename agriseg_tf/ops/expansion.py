"""Python wrappers of the compiled α-expansion solver."""

import math
import numbers
from typing import Any

import tensorflow as tf

from agriseg_tf.ops import library
from agriseg_tf.ops.argument_conversion import (
    TensorLike,
    create_argument_error,
    to_bool_tensor,
    to_float_tensor,
    to_index_tensor,
)
from agriseg_tf.ops.energy_evaluation import compute_signed_energy
from agriseg_tf.ops.energy_spec import EnergySpec

for _op_name in ("AlphaExpansion", "DiverseLabellings", "EnergyGap", "LevelReals", "LevelIntegers"):
    tf.no_gradient(f"Agriseg{_op_name}")


def alpha_expansion(
    unary: TensorLike,
    tables: TensorLike,
    weights: TensorLike | None = None,
    *,
    edges: TensorLike | None = None,
    initial: TensorLike | None = None,
    present: TensorLike | None = None,
    max_sweeps: int | None = None,
) -> tf.Tensor:
    """Find labels of low `energy`, for one frame or for each of a batch.

    With any tables, the result is no worse than the initial labels, and no single-node change improves it.
    If every table is a metric, no expansion move does. It is exact on trees, and with two labels if swapping
    them at some nodes makes every edge submodular. It does not depend on the thread count, and has no gradient.

    Args:
        unary: Each label's cost at each node, such as minus the logits: (H, W, L) on a grid, or (N, L) with
            `edges`, or a batch of either. `+inf` forbids a label. L is at most 255.
        tables: An edge's cost for each pair of labels, the row being the label of its left, upper or first
            node. One table (L, L); or (K, L, L), which `weights` mix; or with no weights one for each edge,
            (B, H, W, 2, L, L) or (B, E, L, L), which may broadcast. `+inf` forbids a pair.
        weights: Each edge's factor on one table, (B, H, W, 2) or (B, E), or on each of K, with a last axis of
            K. They may broadcast, down to one number, and are 1 by default. On the axis of size 2, index 0 is
            the edge to the right and 1 the edge below; edges that leave the grid are ignored. `+inf` allows only
            the pairs at which the table is 0.
        edges: (E, 2) or (B, E, 2) pairs of nodes, for any other graph; see `grid_edges`. A row of -1 is padding.
        initial: A label for each node to start from. By default, and wherever it has a forbidden label, a node
            starts at the label with the lowest unary.
        present: A boolean for each node. A node that is not present has no cost and no edges.
        max_sweeps: The maximum number of passes over the labels. 0 returns the initial labels.

    Returns:
        An int32 label for each node, and 255 at nodes that are not present.

    Raises:
        tf.errors.InvalidArgumentError: If shapes disagree, a cost is NaN or -inf, an edge or initial label is
            out of range, or no labelling is found that avoids every infinite cost.

    Example:
        >>> unary = [[[0.0, 2.0], [0.5, 0.0], [0.0, 2.0]]]  # One row of three pixels, two labels.
        >>> alpha_expansion(unary, 1 - tf.eye(2)).numpy().tolist()
        [[0, 0, 0]]

    Reference:
        Boykov, Veksler and Zabih, "Fast approximate energy minimization via graph cuts", PAMI 2001.
    """
    if max_sweeps is not None and not (isinstance(max_sweeps, numbers.Integral) and max_sweeps >= 0):
        raise create_argument_error(
            f"max_sweeps is {max_sweeps}, but must be an int of 0 or more, or None for no limit."
        )
    spec = EnergySpec.from_arguments(unary, tables, weights, edges)
    sweep_limit = -1 if max_sweeps is None else min(int(max_sweeps), tf.int32.max)
    return spec.restore_batch_shape(
        _run_op("alpha_expansion", spec, initial, present, max_sweeps=sweep_limit, search=1)
    )


def lower_bound(
    unary: TensorLike,
    tables: TensorLike,
    weights: TensorLike | None = None,
    *,
    edges: TensorLike | None = None,
    present: TensorLike | None = None,
) -> tf.Tensor:
    """Compute a lower bound on the `energy` of every labelling.

    Labels whose energy equals the bound are optimal. It is tight on trees. On other graphs it approaches the bound
    of the linear relaxation, and takes many times as long as `alpha_expansion`. There is no gradient.

    Args:
        unary, tables, weights, edges, present: As for `alpha_expansion`.

    Returns:
        float32 of shape (B,), or () for one frame.

    Raises:
        tf.errors.InvalidArgumentError: As for `alpha_expansion`.

    Example:
        >>> float(lower_bound([[[0.0, 2.0], [0.5, 0.0], [0.0, 2.0]]], 1 - tf.eye(2)))
        0.5

    Reference:
        Kolmogorov, "Convergent tree-reweighted message passing for energy minimization", PAMI 2006.
    """
    spec = EnergySpec.from_arguments(unary, tables, weights, edges)
    labels, gaps = _run_op("energy_gap", spec, None, present)
    labels = tf.ensure_shape(labels, spec.unary.shape[:-1])
    bound = tf.stop_gradient(
        compute_signed_energy(spec, labels=labels) - tf.ensure_shape(gaps, labels.shape[:1])
    )
    nearest_float32 = tf.cast(bound, tf.float32)
    is_rounded_up = tf.cast(nearest_float32, tf.float64) > bound
    return spec.restore_batch_shape(
        tf.where(is_rounded_up, tf.math.nextafter(nearest_float32, -math.inf), nearest_float32)
    )


def solve_div_m_best(
    spec: EnergySpec, present: TensorLike | None, count: int, diversity: TensorLike
) -> tf.Tensor:
    """Run DivMBest inside the solver, which reuses its flows. See `inference.diverse_labellings`."""
    labels = _run_op(
        "diverse_labellings", spec, None, present, diversity=to_float_tensor(diversity), count=count
    )
    shape = spec.unary.shape
    return spec.restore_batch_shape(
        tf.ensure_shape(labels, shape[:1].concatenate([count]).concatenate(shape[1:-1]))
    )


def solve_without_local_search(
    unary: TensorLike,
    tables: TensorLike,
    weights: TensorLike | None = None,
    *,
    edges: TensorLike | None = None,
    initial: TensorLike | None = None,
) -> tf.Tensor:
    """Run only expansion moves, as `alpha_expansion` did when 0.1.0 models with unconstrained tables were trained."""
    spec = EnergySpec.from_arguments(unary, tables, weights, edges)
    return spec.restore_batch_shape(_run_op("alpha_expansion", spec, initial, None, search=0))


def _run_op(
    op_name: str, spec: EnergySpec, initial: TensorLike | None, present: TensorLike | None, **options: Any
) -> Any:
    arguments = (
        _normalize_costs(spec.unary, axes=1),
        _normalize_costs(spec.tables, axes=2),
        [] if spec.weights is None else [spec.weights],
        [] if spec.edges is None else [spec.edges],
        [] if initial is None else [spec.batch_node_values("initial", to_index_tensor("initial", initial))],
        [] if present is None else [spec.batch_node_values("present", to_bool_tensor("present", present))],
    )
    with library.clean_op_errors(spec.unbatched_arguments):
        return getattr(library.load_op_library(), f"agriseg_{op_name}")(
            *arguments, **options, threads=library.get_thread_limit()
        )


def _normalize_costs(costs: tf.Tensor, axes: int) -> tf.Tensor:
    """Cast to float32. Wider types first subtract each node's or table's minimum, to preserve their differences."""
    if costs.dtype == tf.float32:
        return costs
    op_library = library.load_op_library()
    return (op_library.agriseg_level_integers if costs.dtype.is_integer else op_library.agriseg_level_reals)(
        costs, axes
    )
