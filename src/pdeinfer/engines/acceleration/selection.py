"""Which draws of a pool are worth a solve, and how far the weights of the others may then be off."""

import logging

import numpy as np

from pdeinfer import ranks
from pdeinfer.engines.acceleration.pool import Pool
from pdeinfer.engines.acceleration.training import Training
from pdeinfer.engines.surrogates.emulator import Emulator

log = logging.getLogger(__name__)

_MOST_CANDIDATES = 2000  # in one round; their covariance grows with their square


def solve_least_known(training: Training, pool: Pool, count: int) -> float:
    """Solve for the draws that tell most about all weights. Return the spread of errors that is then foreseen."""
    unsolved, before = np.flatnonzero(np.isnan(pool.solved)), training.emulated
    rows = np.sort(training.run.rng(42, len(unsolved)).permutation(unsolved)[:_MOST_CANDIDATES])
    latents, logs = pool.weighted.latents[rows], pool.weighted.log_weights
    weights = np.exp(logs - logs.max())
    assert isinstance(before.model, Emulator)
    covariance = before.model.kriging.covariance(before.split(latents)[0])
    predicted, sd = before.predict(latents), np.sqrt(covariance.diagonal().clip(1e-30))
    stakes = weights[rows] * _mean_squares(training, latents, predicted, sd) / sd**2
    # Without room in the emulator, a solve tells of its own draw alone.
    chosen, left = _most_telling(covariance if training.room else np.diag(sd**2), stakes, count)
    chosen = ranks.agreed(chosen)
    misfits = training.solve(latents[chosen])
    pool.update(training.emulated, latents[chosen], misfits)
    true = training.fit.posterior.predict  # earlier misses are dropped, as they are in another kernel's sd
    training.misses = [(true(latents[[k]])[0] - predicted[k]) / sd[k] for k in chosen[np.isfinite(misfits)]]
    squares = _mean_squares(training, latents, predicted, left)
    error = np.sqrt(np.average(squares, weights=weights[rows]) * weights[unsolved].sum() / weights.sum())
    log.info("with %d points the error is foreseen as %.2g; %s", len(training.points), error, pool.weighted.details())
    return ranks.agreed(float(error))


def _most_telling(covariance: np.ndarray, stakes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Choose greedily by the fall of the variances' sum under these stakes. Also return the sd that are left."""
    chosen, least = list[int](), 1e-12 * covariance.diagonal().max()
    for _ in range(min(count, len(stakes))):
        gains = covariance**2 @ stakes / covariance.diagonal().clip(least)
        gains[chosen] = -1
        chosen.append(best := int(gains.argmax()))
        covariance = covariance - np.outer(covariance[best], covariance[best]) / max(covariance[best, best], 1e-30)
    return np.array(chosen), np.sqrt(covariance.diagonal().clip(0))


def _mean_squares(training: Training, latents: np.ndarray, predicted: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Of each draw's misfit, if the rows miss as they lately did. A draw with little noise feels that most."""
    misfit = training.emulated.misfit_under
    own = misfit(latents, predicted)
    errors = [misfit(latents, predicted + sd[:, None] * miss) - own for miss in training.misses]
    return np.mean(np.square(errors or [sd]), axis=0).clip(max=100)
