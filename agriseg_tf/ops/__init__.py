"""Evaluation, minimisation and lower bounds of pairwise energies on grids and graphs, and SLIC superpixels."""

from agriseg_tf.ops.energy_evaluation import energy, energy_difference
from agriseg_tf.ops.expansion import alpha_expansion, lower_bound
from agriseg_tf.ops.grids import grid_edges
from agriseg_tf.ops.slic import superpixels

__all__ = ["alpha_expansion", "energy", "energy_difference", "grid_edges", "lower_bound", "superpixels"]
