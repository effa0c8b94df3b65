"""Adaptive design: an emulator gains training points where the posterior lies, until it foresees new solves."""

from collections.abc import Callable
from typing import NamedTuple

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
_PATIENCE = 6  # the draws of a chain for each effective one, after which the emulator is blamed


class _Stage(NamedTuple):
    ess: float  # of the sample that a pool is thinned from, over the ESS that is asked for
    aim: float  # for the forecast of the emulator's error
    least_efficiency: float  # of a pool's weights, below which it is drawn anew
    growth: float  # of the training set in a round, since fitting the kriging and sampling it get dearer


_FAIR, _GOOD = _Stage(0.5, 0.35, 0.3, 0.25), _Stage(4.0, 0.15, 0.7, 0.1)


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
    while error > _FAIR.aim and known < len(training.points) and training.room and training.has_time():
        known = len(training.points)
        error = _improve(training, _pool(training, sample, _FAIR, patience), _FAIR)
    while True:
        pool, known = _pool(training, sample, _GOOD, patience if training.room else np.inf), len(training.points)
        if "out_of_draws" in pool.sample.details and training.has_time():  # chains may stick where the emulator errs
            _improve(training, pool, _GOOD._replace(aim=_FAIR.aim))
            patience *= 2
            continue
        renewable = pool.topped_up() and training.room > 0  # else no other would be better
        finished = _finish(training, pool, _GOOD if renewable else _GOOD._replace(least_efficiency=0))
        if finished or not renewable or training.cut_short or known == len(training.points):
            return pool


def _pool(training: Training, sample: Sampler, stage: _Stage, patience: float) -> Pool:
    ess = int(np.ceil(stage.ess * training.run.ess))
    draws = sample(training.emulated, ess, patience * max(ess, 200))
    if draws.interrupted:
        raise KeyboardInterrupt
    return Pool(draws, training.emulated, training.run)


def _finish(training: Training, pool: Pool, stage: _Stage) -> bool:
    """Return whether it can be the result. Its ESS and its tail are judged last, when the weights have settled."""
    size = 0
    while size < (size := len(pool.solved)):
        _improve(training, pool, stage)
        if pool.efficiency < stage.least_efficiency:
            return False
        passes = pool.topped_up()
    return passes


def _improve(training: Training, pool: Pool, stage: _Stage) -> float:
    """Solve for draws until the error that is foreseen, and returned, is within the aim, or new draws are needed."""
    error, forecasts, uneven = np.inf, [], 0
    while (error > stage.aim or uneven) and uneven < 2 and training.has_time():
        count = _ROUND * max(2, int(stage.growth * len(training.points) / _ROUND))
        if np.isnan(pool.solved).sum() <= training.reserve + count:
            break
        forecasts.append(solve_least_known(training, pool, count))
        error = float(np.mean(forecasts[-2:]))  # one round's few solves may be lucky
        # Heavy weights may be the emulator's own errors, until the next round has solved for their draws.
        uneven = uneven + 1 if pool.efficiency < stage.least_efficiency else 0
    return error
