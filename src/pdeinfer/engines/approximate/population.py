"""Fits a mixture to a posterior with few latents, by population Monte Carlo.

A mixture fitted to its own weighted draws ends where they did: it can have even weights and still miss the tails of a
curved ridge. So the target is the posterior to a power below 1, and walkers test each fit by trying to leave it.
"""

from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from pdeinfer.engines.approximate.annealing import Walkers
from pdeinfer.engines.approximate.importance import Weighted, weigh
from pdeinfer.engines.execution.run import Run
from pdeinfer.engines.weights import effective_size
from pdeinfer.posterior.gaussian.low_rank import Gaussian
from pdeinfer.posterior.gaussian.mixture import HeavyTailed, Mixture
from pdeinfer.posterior.posterior import Posterior

MOST_ADAPTED = 30  # latents; a covariance of more takes longer to learn than a chain does to run
_ROUNDS = 12
_PATCHES = 64
_WALKERS, _WALK = 256, 4
_UNCOVERED = np.log(8.0)  # a weight, over the mean weight
_MOST_ESCAPES = 0.008  # of the walkers


class Adapted(NamedTuple):
    """A mixture, and its verdict."""

    proposal: Mixture
    covers: bool  # whether the walkers found nothing beyond it


def adapted(posterior: Posterior, first: Mixture, run: Run) -> Adapted:
    """Return a mixture that is adapted to the posterior, starting from `first`."""
    size, rng = posterior.size, run.rng(33)
    power = 1 / (1 + 2 / np.sqrt(max(size, 1)))
    fitted = Mixture([replace(g, values=power * (1 + g.values) - 1) for g in first.gaussians], first.shares)
    proposals, latents, log_target = [fitted.defensive()], np.empty((0, size)), np.empty(0)
    for turn in range(1, _ROUNDS + 1):
        proposal = proposals[-1]
        drawn = weigh(posterior, proposal, run, count=512 * (1 + size // 5), least_efficiency=0.0, stream=turn)
        if drawn.interrupted:
            raise KeyboardInterrupt
        if run.out_of_time or not drawn.ess:
            break
        latents = np.vstack([latents, drawn.latents])
        log_target = np.append(log_target, power * (drawn.log_weights + proposal.log_density(drawn.latents)))
        pooled = log_target - np.logaddexp.reduce([each.log_density(latents) for each in proposals], axis=0)
        weights = _flattened(pooled, 20 + 5 * size)
        chosen = rng.choice(len(latents), _WALKERS, p=weights / weights.sum())
        walk = Walkers(posterior, fitted, latents[chosen], log_target[chosen] / power, rng)
        for _ in takewhile(lambda _: not run.out_of_time, range(_WALK)):
            walk.step(power)
        walkers, log_targets = walk.points, power * walk.log_density
        excess = log_targets - proposal.log_density(walkers) - np.logaddexp.reduce(pooled) - np.log(turn / len(pooled))
        points = np.vstack([latents, walkers])
        counts = np.append(weights, np.full(_WALKERS, min(weights.sum() / _WALKERS, 1)))
        fitted = _refitted(_grown(fitted, walkers, excess, counts.sum()), points, counts)
        if np.mean(excess > _UNCOVERED) <= _MOST_ESCAPES and drawn.efficiency > 0.15:
            # The last draws make a closer fit at no cost in solves. Half is left to the one that the walkers tested.
            closer = fitted.defensive()
            shares = np.append(proposal.shares, closer.shares) / 2
            return Adapted(Mixture([*proposal.parts, *closer.parts], shares), not run.out_of_time)
        # A share of the first proposal is kept, so that adaptation cannot lose a mode.
        shares = np.append(0.9 * fitted.shares, 0.1 * first.shares)
        proposals.append(Mixture(fitted.gaussians + first.gaussians, shares).defensive())
    return Adapted(proposals[-1], False)


def patched(mixture: Mixture, weighted: Weighted) -> Mixture:
    """Return the mixture with a further part at each of its heaviest draws, which show where it is thin."""
    heaviest = weighted.latents[np.argsort(-weighted.log_weights)[:_PATCHES]]
    nearest = (mixture.gaussians[index] for index in mixture.log_parts(heaviest).argmax(axis=0))
    parts = [HeavyTailed(replace(each, mean=latent)) for each, latent in zip(nearest, heaviest, strict=True)]
    return Mixture([*mixture.parts, *parts], np.append(0.85 * mixture.shares, np.full(len(parts), 0.15 / len(parts))))


def _flattened(log_weights: np.ndarray, least_ess: float) -> np.ndarray:
    """Weights that sum to their effective number, flattened until that is enough for a covariance."""
    for _ in range(100):
        if effective_size(log_weights) >= least_ess:
            break
        log_weights = 0.8 * log_weights
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum() * effective_size(log_weights)


def _grown(mixture: Mixture, walkers: np.ndarray, excess: np.ndarray, support: float) -> Mixture:
    """With up to two more parts, at the walkers that are covered worst, if `support` draws can carry them."""
    for _ in range(2):
        if support < (len(mixture.parts) + 1) * (10 + 3 * walkers.shape[1]):
            break
        seed = walkers[np.argmax(excess)]
        nearest = mixture.gaussians[int(np.argmax(mixture.log_parts(seed[None])))]
        grown = Mixture([*mixture.gaussians, replace(nearest, mean=seed)], np.append(mixture.shares, 0.1))
        mixture, excess = grown, excess + mixture.log_density(walkers) - grown.log_density(walkers)
    return mixture


def _refitted(mixture: Mixture, points: np.ndarray, weights: np.ndarray) -> Mixture:
    """Weighted expectation-maximisation."""
    points, weights = points[weights > 1e-3], weights[weights > 1e-3]
    for _ in range(8):
        logs = mixture.log_parts(points)
        owned = weights * np.exp(logs - np.logaddexp.reduce(logs, axis=0))
        gaussians = [_moments(points, *part) for part in zip(owned, mixture.gaussians, strict=True)]
        mixture = Mixture(gaussians, (owned.sum(axis=1) + 1) / (weights.sum() + len(owned)))
    return mixture


def _moments(points: np.ndarray, weights: np.ndarray, old: Gaussian) -> Gaussian:
    """The old covariance counts as a few more draws, which keeps a part with little weight from collapsing."""
    mean = (weights @ points + old.mean) / (weights.sum() + 1)
    scatter, prior = (weights * (points - mean).T) @ (points - mean), 2 * len(mean) + 2
    return Gaussian.from_covariance(mean, (scatter + prior * old.covariance(slice(None))) / (weights.sum() + prior))
