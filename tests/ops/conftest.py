import itertools
from dataclasses import dataclass

import numpy as np
import pytest


@dataclass
class EnergyCase:
    """A batch of small energies, both as op arguments and as explicit lists of nodes and edges."""

    arguments: dict
    unary: np.ndarray  # (B, N, L)
    edges: np.ndarray  # (B, E, 2)
    tables: np.ndarray  # (B, E, L, L)

    @property
    def shape(self):
        return self.arguments["unary"].shape[:-1]

    def compute_energy(self, frame, labels):
        """Compute reference energies in float64, for labellings (..., N) in which 255 is absent."""
        present, labels = labels != 255, np.where(labels == 255, 0, labels)
        total = np.where(present, self.unary[frame, np.arange(labels.shape[-1]), labels], 0).sum(-1, float)
        for (p, q), table in zip(self.edges[frame], self.tables[frame], strict=True):
            if p >= 0:
                total += table[labels[..., p], labels[..., q]] * (present[..., p] & present[..., q])
        return total

    def compute_energies(self, labels):
        return np.array([self.compute_energy(i, frame.ravel()) for i, frame in enumerate(np.asarray(labels))])

    def find_best_expansion_energy(self, frame, labels):
        subsets = np.array(list(itertools.product([False, True], repeat=labels.size))) & (labels != 255)
        return min(
            self.compute_energy(frame, np.where(subsets, a, labels)).min()
            for a in range(self.unary.shape[-1])
        )


@pytest.fixture(params=["grid-dense", "grid-mixed", "graph-dense", "graph-mixed"])
def make_case(request):
    def build_case(seed=0, batch=3, height=2, width=4, labels=4, metric=True):
        rng = np.random.default_rng(seed)
        nodes = height * width
        unary = rng.normal(size=(batch, nodes, labels)).astype(np.float32)
        # Asymmetric, so that a transposed table is detected.
        shared_tables = rng.uniform(1, 2, (2, labels, labels)) * (1 - np.eye(labels))
        shared_tables = np.float32(shared_tables if metric else rng.normal(size=shared_tables.shape) * 3)
        weights = rng.uniform(0, 0.4, (batch, 2 * nodes, 2)).astype(np.float32)
        tables = np.einsum("bek,kij->beij", weights, shared_tables)
        if request.param.startswith("grid"):
            ids = np.pad(np.arange(nodes).reshape(height, width), (0, 1), constant_values=-1)
            head_nodes = np.stack([ids[:-1, 1:], ids[1:, :-1]], -1).ravel()
            edges = np.stack([np.where(head_nodes < 0, -1, np.arange(2 * nodes) // 2), head_nodes], -1)
            edges = np.tile(edges, (batch, 1, 1))
            node_shape, edge_shape, arguments = (batch, height, width), (batch, height, width, 2), {}
        else:  # With self-loops, repeated edges and padding.
            edges = rng.integers(0, max(nodes, 1), (batch, 2 * nodes, 2))
            edges[rng.random(edges.shape[:2]) < 0.2] = -1
            node_shape, edge_shape, arguments = (batch, nodes), (batch, 2 * nodes), {"edges": edges}
        arguments["unary"] = unary.reshape(*node_shape, labels)
        if request.param.endswith("mixed"):
            arguments |= {"tables": shared_tables, "weights": weights.reshape(*edge_shape, 2)}
        else:
            arguments["tables"] = tables.reshape(*edge_shape, labels, labels)
        return EnergyCase(arguments, unary, edges, tables)

    return build_case
