"""Importance weights: what they leave of a sample, how heavy their tail is, and how they are applied."""

import numpy as np

_TIED = 1e-6  # log weights that are closer to the tail's threshold are no part of the tail


def resampling(log_weights: np.ndarray, offset: float) -> np.ndarray:
    """Return the index (chain, draw) of systematic resampling within each chain. `offset` is uniform on (0, 1).

    Copies stay side by side, where an ESS from autocorrelation sees them.
    """
    totals = np.cumsum(np.exp(log_weights - log_weights.max(axis=1, keepdims=True)), axis=1)
    return np.array([np.searchsorted(each, (np.arange(len(each)) + offset) * each[-1] / len(each)) for each in totals])


def effective_size(log_weights: np.ndarray) -> float:
    """Return Kish's effective sample size of importance weights."""
    if not np.isfinite(top := log_weights.max(initial=-np.inf)):
        return 0.0
    weights = np.exp(log_weights - top)
    return float(weights.sum() ** 2 / (weights @ weights))


def pareto_limit(draws: int) -> float:
    """The Pareto k above which so many draws are unreliable: the PSIS threshold of Vehtari and others (2024)."""
    return min(1 - 1 / float(np.log10(max(draws, 10))), 0.7)


def pareto_k(log_weights: np.ndarray) -> float:
    """The shape of the weights' upper tail, by Zhang and Stephens' estimator as Vehtari and others (2024) use it.

    ArviZ has the same figure, but takes longer to import than a small problem takes to solve.
    """
    size = int(np.ceil(min(len(log_weights) / 5, 3 * np.sqrt(len(log_weights)))))
    top = np.sort(log_weights)[-size - 1 :]
    if size < 5 or not np.isfinite(top).all():
        return np.inf
    weights = np.exp(top - top[-1])
    excess = weights[top - top[0] > _TIED] - weights[0]
    if weights[0] > 0.5 or (size := len(excess)) < 5:
        # The fit ignores scale, and would find a heavy tail in differences that move no estimate. Hill's does not.
        return float(np.mean(top[1:] - top[0]))
    excess = np.maximum(excess, 1e-100)
    knots = np.arange(1, 31 + int(np.sqrt(size))) - 0.5
    rates = 1 / excess[-1] + (1 - np.sqrt(len(knots) / knots)) / (3 * excess[int(size / 4 + 0.5) - 1])
    shapes = np.log1p(-rates[:, None] * excess).mean(axis=1)
    profile = size * (np.log(-rates / shapes) - shapes - 1)
    shape = np.log1p(-np.average(rates, weights=np.exp(profile - profile.max())) * excess).mean()
    return float((size * shape + 5) / (size + 10))
