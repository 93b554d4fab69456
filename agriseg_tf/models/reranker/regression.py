"""The linear fits behind CPMC's ranker and O2P's scores."""

import numpy as np
from scipy import linalg, optimize

_MAX_ITERATIONS = 100


def compute_principal_axes(samples: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean (D,) of `samples` (S, D), and their first `count` principal axes (D, count)."""
    mean = samples.mean(0, dtype=np.float64).astype(np.float32)
    scatter = np.zeros((len(mean), len(mean)))
    # In chunks, so that float16 samples are never all converted at once.
    for chunk in np.array_split(samples, -(-len(samples) // 4096)):
        centered = chunk - mean
        scatter += centered.T @ centered
    _, axes = linalg.eigh(scatter, subset_by_index=(len(mean) - count, len(mean) - 1))
    return mean, axes[:, ::-1].astype(np.float32)


def fit_support_vector_regression(
    samples: np.ndarray, targets: np.ndarray, weights: np.ndarray, *, margin: float, penalty: float
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a linear support vector regressor for each column of `targets`, with a squared loss.

    It minimises the weighted mean of `max(0, |x·w + b - y| - margin)²`, plus `penalty · |w|²`.

    Args:
        samples, targets, weights: (S, D), (S, L) and (S,).

    Returns:
        w and b: (D, L) and (L,).
    """
    fractions = (weights / weights.sum()).astype(np.float32)[:, None]
    design = np.concatenate([samples, np.ones_like(fractions)], 1, dtype=np.float32)
    ridge = np.append(np.full(samples.shape[1], penalty), 0)[:, None]
    # In this basis the Hessian without a margin is the identity, so L-BFGS needs few iterations.
    curvatures, axes = linalg.eigh((design * fractions).T @ design + np.diagflat(ridge))
    basis = axes / np.sqrt(np.maximum(curvatures, 1e-7 * curvatures[-1]))

    def compute_objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        solution = basis @ flat.reshape(len(basis), -1)
        errors = design @ solution.astype(np.float32) - targets
        excess = errors - np.clip(errors, -margin, margin)
        weighted = fractions * excess
        value = np.sum(weighted * excess, dtype=np.float64) + np.sum(ridge * solution**2)
        return value, 2 * (basis.T @ (design.T @ weighted + ridge * solution)).ravel()

    start = np.zeros(len(basis) * targets.shape[1])
    options = {"maxiter": _MAX_ITERATIONS, "ftol": 1e-8}
    optimum = optimize.minimize(compute_objective, start, jac=True, method="L-BFGS-B", options=options).x
    solution = (basis @ optimum.reshape(len(basis), -1)).astype(np.float32)
    return solution[:-1], solution[-1]
