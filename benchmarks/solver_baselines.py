"""Baseline α-expansions, for comparison only: GCO's licence is for research and PyMaxflow's is the GPL.

Each takes one frame and returns its labels and CPU seconds. Reshaping and rounding the input is not timed.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import gco
import maxflow
import numpy as np
from solver_problems import BenchmarkProblem


@dataclass
class EdgeListEnergy:
    """One frame as a list of edges, with no padding."""

    unary: np.ndarray  # (N, L)
    first: np.ndarray  # (E,)
    second: np.ndarray  # (E,)
    tables: np.ndarray  # (E, L, L), or (K, L, L) with weights
    weights: np.ndarray | None  # (E, K)

    def get_edge_costs(self, rows: np.ndarray | int, columns: np.ndarray | int) -> np.ndarray:
        if self.weights is None:
            return self.tables[np.arange(len(self.first)), rows, columns]
        entries = np.moveaxis(self.tables, 0, -1)[rows, columns]
        return np.einsum("ek,ek->e", self.weights, np.broadcast_to(entries, self.weights.shape))

    def compute_energy(self, labels: np.ndarray) -> float:
        nodes = self.unary[np.arange(len(self.unary)), labels[: len(self.unary)]]
        return nodes.sum(dtype=float) + self.get_edge_costs(labels[self.first], labels[self.second]).sum(
            dtype=float
        )

    def sum_term_minima(self) -> float:
        """Sum the minimum of each term. Energies are compared relative to it, which cancels constant offsets."""
        # The minimum of a shared table is 0.
        edges = self.tables.min((1, 2)).sum(dtype=float) if self.weights is None else 0
        return self.unary.min(-1).sum(dtype=float) + edges


def iterate_graphs(problem: BenchmarkProblem) -> Iterator[EdgeListEnergy]:
    for frame, unary in enumerate(problem.unary):
        if problem.edges is None:
            nodes = np.arange(unary[..., 0].size).reshape(unary.shape[:2])
            padded = np.pad(nodes, (0, 1), constant_values=-1)
            first, second = np.stack([nodes, nodes], -1), np.stack([padded[:-1, 1:], padded[1:, :-1]], -1)
            unary = unary.reshape(nodes.size, -1)
        else:
            first, second = problem.edges[frame].T
            unary = unary[problem.present[frame]]
        is_edge = second >= 0
        if problem.weights is None:
            yield EdgeListEnergy(unary, first[is_edge], second[is_edge], problem.tables[frame][is_edge], None)
        else:
            yield EdgeListEnergy(
                unary, first[is_edge], second[is_edge], problem.tables, problem.weights[frame][is_edge]
            )


def run_gco_expansion(graph: EdgeListEnergy, from_unary_minima: bool = False) -> tuple[np.ndarray, float]:
    """Run GCO v3 to convergence, from its default labels (all 0) or from the unary minima."""
    (table,), weights = graph.tables, graph.weights[:, 0]
    unary = graph.unary - graph.unary.min(-1, keepdims=True)
    # GCO takes integers up to 10^7. Integer energies are not rescaled.
    is_integer = all((values == np.rint(values)).all() for values in (unary, weights))
    scale = 1 if is_integer else min(1e4, 5e6 / max(unary.max(), weights.max() * table.max()))
    assert (table == np.rint(table)).all()
    unary, weights, table = np.intc(np.rint(unary * scale)), np.intc(np.rint(weights * scale)), np.intc(table)
    first, second = np.intc(graph.first), np.intc(graph.second)

    start = time.process_time()
    solver = gco.GCO()
    solver.create_general_graph(*unary.shape)
    solver.set_data_cost(unary)
    solver.set_all_neighbors(first, second, weights)
    solver.set_smooth_cost(table)
    seconds = time.process_time() - start
    if from_unary_minima:  # Not timed, because only the Python wrapper needs one call per node.
        for node, label in enumerate(unary.argmin(-1).tolist()):
            solver.init_label_at_site(node, label)
    start = time.process_time()
    solver.expansion(-1)
    labels = solver.get_labels()
    solver.destroy_graph()
    return labels, seconds + time.process_time() - start


def run_pymaxflow_expansion(graph: EdgeListEnergy) -> tuple[np.ndarray, float]:
    """Run expansion to convergence from the unary minima, building each move in NumPy and cutting it by PyMaxflow."""
    first, second = graph.first, graph.second
    node_count, num_labels = graph.unary.shape
    nodes = np.arange(node_count)
    start = time.process_time()
    labels = graph.unary.argmin(-1)
    current_costs = graph.get_edge_costs(labels[first], labels[second])
    energy, alpha, stalled_moves = graph.compute_energy(labels), 0, 0
    while stalled_moves < num_labels:
        first_only, second_only = (
            graph.get_edge_costs(alpha, labels[second]),
            graph.get_edge_costs(labels[first], alpha),
        )
        both = graph.get_edge_costs(alpha, alpha)
        capacity = np.maximum(first_only + second_only - current_costs - both, 0) / 2
        half, asymmetry = (both - current_costs) / 2, (first_only - second_only) / 2
        switch = graph.unary[:, alpha] - graph.unary[nodes, labels]
        switch = (
            switch
            + np.bincount(first, half + asymmetry, node_count)
            + np.bincount(second, half - asymmetry, node_count)
        )
        cut = maxflow.Graph[float](node_count, len(first))
        cut.add_nodes(node_count)
        cut.add_edges(first, second, capacity, capacity)
        cut.add_grid_tedges(nodes, np.maximum(switch, 0), np.maximum(-switch, 0))
        cut.maxflow()
        moved = np.where(cut.get_grid_segments(nodes), alpha, labels)
        stalled_moves += 1
        if (moved != labels).any():
            costs = graph.get_edge_costs(moved[first], moved[second])
            moved_energy = graph.unary[nodes, moved].sum(dtype=float) + costs.sum(dtype=float)
            if moved_energy < energy:
                labels, current_costs, energy, stalled_moves = moved, costs, moved_energy, 1
        alpha = (alpha + 1) % num_labels
    return labels, time.process_time() - start
