"""Baseline solvers for non-metric tables.

Each takes one frame and returns its labels and CPU seconds. Building a compiled solver's graph from Python is not
timed.
"""

import time

import numpy as np
import scipy.sparse
import thinqpbo
from ad3 import factor_graph
from solver_baselines import EdgeListEnergy


def get_per_edge_tables(graph: EdgeListEnergy) -> np.ndarray:
    return graph.tables if graph.weights is None else np.tensordot(graph.weights, graph.tables, 1)


def run_ad3(graph: EdgeListEnergy) -> tuple[np.ndarray, float, float]:
    """Run AD3 with pystruct's settings. The third result is the objective value of its linear programme."""
    factors, nodes = factor_graph.PFactorGraph(), []
    for costs in np.float64(graph.unary):
        nodes.append(factors.create_multi_variable(len(costs)))
        nodes[-1].set_log_potentials(-costs)
    for p, q, table in zip(graph.first, graph.second, get_per_edge_tables(graph), strict=True):
        factors.create_factor_dense([nodes[p], nodes[q]], (-table).ravel().tolist())
    start = time.process_time()
    value, marginals, _, _ = factors.solve(eta=0.1, adapt=True, max_iter=1000)
    return np.reshape(marginals, graph.unary.shape).argmax(-1), time.process_time() - start, -value


def run_qpbo_expansion(graph: EdgeListEnergy) -> tuple[np.ndarray, float]:
    """Run expansion to convergence from the unary minima, solving each move by QPBO-I."""
    first, second, nodes = graph.first, graph.second, np.arange(len(graph.unary))
    labels, seconds, alpha, stalled_moves = graph.unary.argmin(-1), 0.0, 0, 0
    while stalled_moves < graph.unary.shape[1]:
        move = thinqpbo.QPBODouble(len(nodes), len(first))
        move.add_node(len(nodes))
        list(map(move.add_unary_term, nodes.tolist(), graph.unary[nodes, labels], graph.unary[:, alpha]))
        costs = [
            graph.get_edge_costs(a, b).tolist()
            for a in (labels[first], alpha)
            for b in (labels[second], alpha)
        ]
        list(map(move.add_pairwise_term, first.tolist(), second.tolist(), *costs))
        start = time.process_time()
        move.solve()
        move.compute_weak_persistencies()
        move.improve()
        seconds += time.process_time() - start
        moved = np.where(np.fromiter(map(move.get_label, nodes.tolist()), int) == 1, alpha, labels)
        stalled_moves += 1
        if graph.compute_energy(moved) < graph.compute_energy(labels):
            labels, stalled_moves = moved, 1
        alpha = (alpha + 1) % graph.unary.shape[1]
    return labels, seconds


def run_max_product(graph: EdgeListEnergy, max_iterations: int = 100) -> tuple[np.ndarray, float]:
    """Run damped parallel belief propagation in NumPy, and return the best labels of any iteration."""
    tables, edge_count = get_per_edge_tables(graph), len(graph.first)
    tables = (
        np.concatenate([tables, tables.transpose(0, 2, 1)]).transpose(1, 2, 0).copy()
    )  # [sender, receiver, arc]
    senders, receivers = np.r_[graph.first, graph.second], np.r_[graph.second, graph.first]
    arcs = np.arange(2 * edge_count)
    incidence = scipy.sparse.csr_array(
        (np.ones(2 * edge_count, np.float32), (receivers, arcs)), (len(graph.unary), 2 * edge_count)
    )
    messages, beliefs, labellings = np.zeros(tables.shape[1:], np.float32), graph.unary, []
    start = time.process_time()
    for _ in range(max_iterations):
        sent = (tables + (beliefs[senders].T - np.roll(messages, edge_count, 1))[:, None]).min(0)
        step = (sent - sent.min(0) - messages) / 2
        messages += step
        beliefs = graph.unary + incidence @ messages.T
        labellings.append(beliefs.argmin(-1))
        if abs(step).max() < 1e-4:
            break
    seconds = time.process_time() - start
    return min(labellings, key=graph.compute_energy), seconds
