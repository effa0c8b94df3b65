"""Adaptive design: an emulator gains training points where the posterior lies, until it foresees new solves."""

from collections.abc import Callable

import numpy as np

from pdeinfer import ranks
from pdeinfer.engines.acceleration.pool import Pool
from pdeinfer.engines.acceleration.selection import solve_least_known
from pdeinfer.engines.acceleration.training import Training
from pdeinfer.engines.execution.run import Draws
from pdeinfer.engines.surrogates.check import spread
from pdeinfer.posterior.posterior import Posterior

type Sampler = Callable[[Posterior, int, float], Draws]  # takes the ESS that is wanted, and the most draws of a chain

_ROUND = 8  # training points
_ROUGH = 0.5  # the spread of the weights from which sampling is worth a try
_MODE_ROUNDS = 4  # after which it is tried anyway, since the posterior may lie far from any mode
_FAIR, _GOOD = 0.35, 0.15  # its forecasts at which the final sample is drawn, and at which the emulator is frozen
_ROUGH_ESS, _FINAL_ESS = 0.5, 4.0  # of the samples that pools are thinned from, over the ESS that is asked for
_PATIENCE = 6  # the draws of a chain for each effective one, after which the emulator is blamed


def train_at_modes(training: Training) -> np.ndarray:
    """Add rounds of randomised modes. Return the errors of the first, where the model is linear about the mode."""
    rounds = list[np.ndarray]()
    while len(rounds) < _MODE_ROUNDS and training.room and training.has_time():
        before, rng = training.emulated, training.run.rng(40, len(rounds) + 1)
        latents = ranks.agreed(np.array([*training.fit.randomised_modes(before, rng, _ROUND, 0.01)]))
        errors = training.solve(latents) - before.misfit(latents)
        rounds.append(errors[~np.isnan(errors)])
        if spread(rounds[-1]) <= _ROUGH:
            break
    return rounds[0] if rounds else np.zeros(0)


def train_at_draws(training: Training, sample: Sampler) -> Pool:
    """Add rounds of the emulator's own draws, from small samples until it is fair. Return the last sample."""
    error, known, patience = np.inf, 0, _PATIENCE
    while error > _FAIR and known < len(training.points) and training.room and training.has_time():
        known = len(training.points)
        error = _improve(training, _pool(training, sample, _ROUGH_ESS, patience), _FAIR, renewable=True)
    while True:
        pool, known = _pool(training, sample, _FINAL_ESS, patience), len(training.points)
        if "out_of_draws" in pool.sample.details and training.has_time():  # chains may stick where the emulator errs
            _improve(training, pool, _FAIR, renewable=True)
            patience *= 2
            continue
        renewable = pool.topped_up() and training.room > 0  # else no other would be better
        finished = _finish(training, pool, renewable)
        if finished or not renewable or training.cut_short or known == len(training.points):
            return pool


def _pool(training: Training, sample: Sampler, share: float, patience: int) -> Pool:
    ess = int(np.ceil(share * training.run.ess))
    draws = sample(training.emulated, ess, patience * max(ess, 200))
    if draws.interrupted:
        raise KeyboardInterrupt
    return Pool(draws, training.emulated, training.run)


def _finish(training: Training, pool: Pool, renewable: bool) -> bool:
    """Return whether it can be the result. Its ESS and its tail are judged last, when the weights have settled."""
    size = 0
    while size < (size := len(pool.solved)):
        _improve(training, pool, _GOOD, renewable=renewable)
        if renewable and not pool.is_even:
            return False
        passes = pool.topped_up()
    return passes


def _improve(training: Training, pool: Pool, aim: float, *, renewable: bool) -> float:
    """Solve for draws until the error that is foreseen, and returned, is within `aim`, or new draws are needed."""
    error, forecasts = np.inf, []
    while error > aim and training.has_time():
        count = _ROUND * max(2, len(training.points) // 80)  # it grows as fitting the kriging anew gets dearer
        if np.isnan(pool.solved).sum() <= training.reserve + count:
            break
        forecasts.append(solve_least_known(training, pool, count))
        error = float(np.mean(forecasts[-2:]))  # one round's few solves may be lucky
        if renewable and not pool.is_even:
            break
    return error
