"""The energy terms that a model passes to its solver."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from agriseg_tf import ops
from agriseg_tf.ops.expansion import solve_without_local_search

_TERMS = "unary", "tables", "weights", "edges"


@dataclass(frozen=True)
class Energies:
    """A batch's unaries and edges, in one of the forms that `ops.alpha_expansion` takes, or unaries alone.

    Example:
        >>> row = Energies(tf.constant([[[[0.0, 2.0], [0.5, 0.0], [0.0, 2.0]]]]))
        >>> row.minimize().numpy().tolist()
        [[[0, 1, 0]]]
        >>> Energies(row.unary, 1 - tf.eye(2)[None], tf.ones((1, 1, 3, 2, 1))).minimize().numpy().tolist()
        [[[0, 0, 0]]]
    """

    unary: tf.Tensor
    tables: tf.Tensor | None = None
    weights: tf.Tensor | None = None
    edges: tf.Tensor | None = None
    #: Restricts the solver to expansion moves, for unconstrained tables that were trained with those alone.
    needs_plain_moves: bool = False

    @classmethod
    def from_outputs(cls, outputs: Mapping[str, Any], needs_plain_moves: bool = False) -> Energies:
        """Select the terms from a model's outputs, whose keys are the solver's argument names."""
        return cls(**{name: outputs.get(name) for name in _TERMS}, needs_plain_moves=needs_plain_moves)

    @property
    def has_edges(self) -> bool:
        return self.tables is not None

    @property
    def is_grid(self) -> bool:
        return self.edges is None

    @property
    def has_shared_tables(self) -> bool:
        """Whether each edge is a weighted sum of a few shared tables, which then have no batch axis."""
        return self.weights is not None

    @property
    def terms(self) -> dict[str, tf.Tensor]:
        """The terms as keyword arguments for the solver, the hinge loss and DivMBest."""
        return {name: getattr(self, name) for name in _TERMS if getattr(self, name) is not None}

    def minimize_unary(self) -> tf.Tensor:
        """Return each node's lowest-cost int32 label, ignoring the edges."""
        return tf.argmin(self.unary, -1, output_type=tf.int32)

    def minimize(self, initial: tf.Tensor | None = None) -> tf.Tensor:
        """Return the int32 label of each node that the solver finds, starting from `initial` if provided."""
        if not self.has_edges:
            return self.minimize_unary()
        return (solve_without_local_search if self.needs_plain_moves else ops.alpha_expansion)(
            **self.terms, initial=initial
        )
