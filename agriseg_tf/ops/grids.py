"""Edge lists for grids of any dimension and neighbourhood."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from agriseg_tf.ops.argument_conversion import create_argument_error

_MAX_NODES = 2**27


def grid_edges(shape: Sequence[int], offsets: ArrayLike | None = None) -> np.ndarray:
    """List the edges from each node of a grid to the node at each offset from it.

    Nodes are numbered in row-major order, as by `unary.reshape(-1, L)`. The edges of the first offset come
    first, in the order of their first nodes. No edge leaves the grid.

    Args:
        shape: The grid's size along each axis.
        offsets: A step along each axis, for each kind of edge. By default, one step along one axis. An offset
            and its opposite join the same nodes, so eight neighbours are `[(0, 1), (1, 0), (1, 1), (1, -1)]`.

    Returns:
        Pairs of node indices, int32 of shape (E, 2).

    Raises:
        tf.errors.InvalidArgumentError: If `shape` or `offsets` is malformed, or there are over 2**27 nodes.

    Example:
        >>> grid_edges((2, 2), [(0, 1), (1, -1)]).tolist()
        [[0, 1], [2, 3], [1, 2]]
    """
    sizes = _to_integer_array(shape)
    if sizes is None or sizes.ndim != 1 or not sizes.size or sizes.min() < 0:
        raise create_argument_error(
            f"shape is {shape}, but must hold the number of nodes along each axis, such as (H, W)."
        )
    if math.prod(sizes.tolist()) > _MAX_NODES:
        raise create_argument_error(
            f"shape is {shape}, but a frame may have at most {_MAX_NODES} nodes. Split it."
        )
    steps = np.eye(sizes.size, dtype=int)[::-1] if offsets is None else _to_integer_array(offsets)
    if steps is None or (len(steps) and (steps.shape[1:] != sizes.shape or not steps.any(1).all())):
        raise create_argument_error(
            f"offsets is {offsets!s}, but must be a list of steps, each of {sizes.size} integers that are "
            "not all 0."
        )
    nodes = np.arange(sizes.prod(), dtype=np.int32).reshape(sizes)

    def select_nodes_with_neighbour(step: np.ndarray) -> np.ndarray:
        return nodes[tuple(map(slice, np.maximum(-step, 0), np.maximum(sizes - step, 0)))].ravel()

    edge_groups = [
        np.stack([select_nodes_with_neighbour(step), select_nodes_with_neighbour(-step)], 1) for step in steps
    ]
    return np.concatenate([np.empty((0, 2), np.int32), *edge_groups])


def _to_integer_array(values: ArrayLike) -> np.ndarray | None:
    try:
        array = np.asarray(values)
    except ValueError:
        return None
    return array.astype(np.int64) if array.ndim and (array.dtype.kind in "iu" or not array.size) else None
