"""Plots of a model's learned pairwise costs."""

from collections.abc import Sequence

import numpy as np

from agriseg_tf.callbacks.sample_predictions import SamplePrediction
from agriseg_tf.classes import ClassSet
from agriseg_tf.energies import Energies
from agriseg_tf.plot.figure import Figure, escape_mathtext


def compute_edge_strengths(energies: Energies) -> np.ndarray:
    """Return the mean cost of a class change on each node's two edges, (h, w), for the first frame of a grid."""
    tables = np.asarray(energies.tables)
    class_count = tables.shape[-1]
    diagonal_sum = np.trace(tables, axis1=-2, axis2=-1)
    change_cost = (tables.sum((-2, -1)) - diagonal_sum) / max(
        1, class_count * (class_count - 1)
    ) - diagonal_sum / class_count
    edge_costs = np.asarray(energies.weights) @ change_cost if energies.has_shared_tables else change_cost
    return edge_costs[0].mean(-1)


def plot_edge_strengths(samples: Sequence[SamplePrediction]) -> Figure:
    """Plot a row for each sample: its image, and its edge strengths on a common colour scale."""
    maps = [compute_edge_strengths(sample.energies) for sample in samples]
    low, high = np.percentile(np.concatenate([strength_map.ravel() for strength_map in maps]), [1, 99])
    heights = [4 * sample.image.shape[0] / sample.image.shape[1] for sample in samples]
    figure = Figure(9, sum(heights) + 0.4)
    grid = figure.subplots(len(samples), 2, squeeze=False, height_ratios=heights)
    for (left, right), sample, strength_map in zip(grid, samples, maps, strict=True):
        extent = left.imshow(sample.image).get_extent()
        mappable = right.imshow(strength_map, cmap="magma", vmin=min(low, 0), vmax=high, extent=extent)
        left.set_axis_off()
        right.set_axis_off()
    grid[0, 0].set_title("Image")
    grid[0, 1].set_title("Edge strength (dark: free to cut)")
    figure.colorbar(mappable, ax=grid, label="cost of a change of class", aspect=40)
    return figure


def plot_pairwise_tables(energies: Energies, classes: ClassSet) -> Figure:
    """Plot the shared tables or, if each edge has a separate table, their mean over a frame."""
    costs, class_count = np.asarray(energies.tables), len(classes)
    if energies.has_shared_tables:
        titles = [f"Table {number}" for number in range(1, len(costs) + 1)]
        # A zero diagonal would compress the other entries into one end of the colour scale.
        costs = np.where(np.eye(class_count, dtype=bool) & (costs == 0), np.nan, costs)
    else:
        titles, costs = ["Mean table"], costs.reshape(-1, class_count, class_count).mean(0, keepdims=True)
    finite_costs = costs[np.isfinite(costs)] if class_count > 1 else np.zeros(1)
    panel_inches = min(0.25 * class_count + 1, 12)
    figure = Figure(len(costs) * panel_inches + 2.6, panel_inches + 1.6)
    panels = figure.subplots(1, len(costs), squeeze=False, sharey=True)[0]
    names, size = list(map(escape_mathtext, classes.names)), min(10, 50 * panel_inches / class_count)
    for axes, table, title in zip(panels, costs, titles, strict=True):
        mappable = axes.imshow(table, cmap="viridis", vmin=finite_costs.min(), vmax=finite_costs.max())
        axes.set_xticks(range(class_count), names, rotation=45, ha="right", rotation_mode="anchor", size=size)
        axes.set_yticks(range(class_count), names, size=size)
        axes.set_title(title)
    figure.colorbar(mappable, ax=panels, label="cost of being neighbours")
    return figure
