"""DivMBest: several low-energy labelings that differ from one another.

Batra, Yadollahpour, Guzman-Rivera and Shakhnarovich, "Diverse M-best solutions in Markov random fields", 2012.
"""

import math
import numbers
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from agriseg_tf.errors import UsageError
from agriseg_tf.ops.argument_conversion import TensorLike
from agriseg_tf.ops.energy_spec import EnergySpec
from agriseg_tf.ops.expansion import solve_div_m_best

MAX_COUNT = 100
#: The default λ for a network's energies, in logits.
DEFAULT_DIVERSITY = 1.0

#: Takes the unaries and the previous labeling, if any, and returns the best labeling.
Solver = Callable[[tf.Tensor, tf.Tensor | None], tf.Tensor]


def check_diversity_options(count: int, diversity: float | tf.Tensor = DEFAULT_DIVERSITY) -> None:
    """Raise `UsageError` unless `count` and `diversity` are valid for DivMBest."""
    if not (isinstance(count, numbers.Integral) and 1 <= count <= MAX_COUNT):
        raise UsageError(f"The number of labelings is {count}, but must be an integer from 1 to {MAX_COUNT}.")
    if isinstance(diversity, numbers.Real) and not 0 <= diversity < math.inf:
        raise UsageError(f"`diversity` is {diversity}, but must be finite and not negative.")


def div_m_best(solve: Solver, unary: tf.Tensor, count: int, diversity: float | tf.Tensor) -> tf.Tensor:
    """Solve repeatedly, each time adding `diversity` to the cost of the label that each node took.

    Args:
        solve: Minimizes the energy for given unaries.
        unary: (B, ..., L), the costs of the first round.
        count: The number of labelings, at most 100.
        diversity: The paper's λ. A node changes label only once its accumulated penalty exceeds its cost margin.

    Returns:
        (B, count, ...) labels. Some are identical if no other labeling is close to the best.

    Raises:
        UsageError: If `count` or `diversity` is out of range.
    """
    check_diversity_options(count, diversity)
    solutions = [solve(unary, None)]
    for _ in range(count - 1):
        # An absent node is 255, which is out of range for `one_hot` and adds no penalty.
        unary += tf.one_hot(solutions[-1], tf.shape(unary)[-1], tf.cast(diversity, tf.float32), 0.0)
        solutions.append(solve(unary, solutions[-1]))
    return tf.stack(solutions, 1)


def diverse_labellings(
    unary: TensorLike,
    tables: TensorLike,
    weights: TensorLike | None = None,
    *,
    edges: TensorLike | None = None,
    present: TensorLike | None = None,
    count: int = 10,
    diversity: float = DEFAULT_DIVERSITY,
) -> tf.Tensor:
    """Run DivMBest on any energy that `ops.alpha_expansion` takes, reusing each solve's labels and flows in the next.

    Args:
        unary, tables, weights, edges, present: As for `ops.alpha_expansion`.
        count: The number of labelings, at most 100. The first is the result of `alpha_expansion`.
        diversity: The penalty for each earlier use of a label at a node. Higher values differ more from the best.

    Returns:
        int32 labels, (B, count, H, W) or (B, count, N), and without B for one frame.

    Raises:
        UsageError: If `count` or `diversity` is out of range.

    Example:
        >>> unary = [[[0.0, 5.0], [0.0, 0.3], [5.0, 0.0]]]  # Only the middle pixel is ambiguous.
        >>> diverse_labellings(unary, 1 - tf.eye(2), count=2).numpy().tolist()
        [[[0, 0, 1]], [[0, 1, 1]]]
    """
    check_diversity_options(count, diversity)
    return solve_div_m_best(
        EnergySpec.from_arguments(unary, tables, weights, edges), present, int(count), diversity
    )


def disagreement(labellings: ArrayLike) -> np.ndarray:
    """Compute where alternative labelings differ from the best one.

    Args:
        labellings: (B, M, ...) labels, with the best first.

    Returns:
        float32 (B, ...), the fraction of the other M - 1 labelings that differ from the first.
    """
    labellings = np.asarray(labellings)
    alternative_count = max(labellings.shape[1] - 1, 1)
    return np.asarray(np.sum(labellings[:, 1:] != labellings[:, :1], 1, np.float32) / alternative_count)
