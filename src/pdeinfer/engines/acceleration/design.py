"""Adaptive design: an emulator gains training points where the posterior lies, until it foresees new solves."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from pdeinfer import ranks
from pdeinfer.engines.acceleration.pool import Pool
from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.engines.refinement.estimate import Fit
from pdeinfer.engines.surrogates.check import spread
from pdeinfer.engines.surrogates.emulator import Emulator
from pdeinfer.errors import InferenceError
from pdeinfer.posterior.posterior import Posterior

log = logging.getLogger(__name__)

ROUND = 8  # training points
_ROUGH = 0.5  # the spread of the weights from which sampling is worth a try
_MODE_ROUNDS = 4  # after which it is tried anyway, since the posterior may lie far from any mode
_FAIR, _GOOD = 0.35, 0.15  # its forecasts at which the final sample is drawn, and at which the emulator is frozen
_EVEN = 0.7  # the efficiency of a pool's weights, below which its emulator has missed a tail and it is drawn anew
_ROUGH_ESS, _FINAL_ESS = 0.5, 4.0  # of the samples that pools are thinned from, over the ESS that is asked for
_MOST_NUMBERS = 8000  # values and gradients of one output; the kriging's cost grows with their cube
_MOST_CANDIDATES = 2000  # in one round; their covariance grows with their square


@dataclass
class Design:
    """The training points so far, the first of which is the mode, and the posterior on their emulator."""

    fit: Fit
    run: Run
    reserve: int  # the solves for which time and draws must be left
    points: list[np.ndarray] = field(default_factory=list)
    first_errors: np.ndarray = field(default_factory=lambda: np.zeros(0))  # with the model linear about the mode
    cut_short: bool = False
    _seconds: float = 0.0  # of a solve with its tangents, in the latest round
    _patience: int = 6  # the draws of a chain for each effective one, after which the emulator is blamed
    _misses: list[np.ndarray] = field(default_factory=list)  # the latest round's errors of the rows, in kriging sd

    def __post_init__(self) -> None:
        self._keep(self.fit.centre)
        if not self.points:
            name = self.fit.model.traits.name
            raise InferenceError(f"the {name} model could not be differentiated at the mode; try a finer mesh")
        self.emulated = self._emulated()

    def train(self, sample: Callable[[Posterior, int, float], Draws]) -> Pool:
        """Add rounds of points, each of which first tests the emulator of the rounds before. Return its draws.

        `sample` takes the ESS that is wanted, and the most draws of a chain.
        """
        error, rounds = np.inf, 0
        while error > _ROUGH and rounds < _MODE_ROUNDS and self._room and self._has_time():
            modes = self.fit.randomised_modes(self.emulated, self.run.rng(40, rounds := rounds + 1), ROUND, 0.01)
            emulated, latents = self.emulated, ranks.agreed(np.array([*modes]))
            errors = self._solve(latents) - emulated.misfit(latents)
            errors = errors[~np.isnan(errors)]
            self.first_errors, error = errors if rounds == 1 else self.first_errors, spread(errors)
        error, known = np.inf, 0  # the randomised modes are not quite the posterior's draws
        while error > _FAIR and known < len(self.points) and self._room and self._has_time():
            known = len(self.points)
            error = self._improve(self._pool(sample, _ROUGH_ESS))
        while True:
            pool, known = self._pool(sample, _FINAL_ESS), len(self.points)
            if "out_of_draws" in pool.draws.details and self._has_time():  # chains may stick where the emulator errs
                self._improve(pool)
                self._patience *= 2
                continue
            renewable = pool.topped_up(self.emulated) and self._room > 0  # else no other would be better
            if self._finish(pool, _EVEN * renewable) or not renewable or self.cut_short or known == len(self.points):
                return pool

    def _finish(self, pool: Pool, least_efficiency: float) -> bool:
        """Return whether it can be the result. Its ESS is judged last, when the weights have settled."""
        size = 0
        while size < (size := len(pool.solved)):
            self._improve(pool, _GOOD, least_efficiency)
            if pool.efficiency(self.emulated) < least_efficiency:
                return False
            enough = pool.topped_up(self.emulated)
        return enough

    def _pool(self, sample: Callable[[Posterior, int, float], Draws], share: float) -> Pool:
        ess = int(np.ceil(share * self.run.ess))
        draws = sample(self.emulated, ess, self._patience * max(ess, 200))
        if draws.interrupted:
            raise KeyboardInterrupt
        return Pool.of(draws, self.emulated, self.run)

    def _improve(self, pool: Pool, aim: float = _FAIR, least_efficiency: float = _EVEN) -> float:
        """Solve for draws until the error that is foreseen, and returned, is within `aim`, or new draws are needed."""
        error, forecasts = np.inf, []
        while error > aim and np.isnan(pool.solved).sum() > self.reserve + self._round and self._has_time():
            forecasts.append(self._solve_least_known(pool))
            error = float(np.mean(forecasts[-2:]))  # one round's few solves may be lucky
            if pool.efficiency(self.emulated) < least_efficiency:
                break
        return error

    def _solve_least_known(self, pool: Pool) -> float:
        """Solve for the draws that tell most about all weights. Return the spread of errors that is then foreseen."""
        unsolved = np.flatnonzero(np.isnan(pool.solved))
        rows = np.sort(self.run.rng(42, len(unsolved)).permutation(unsolved)[:_MOST_CANDIDATES])
        latents, logs = pool.draws.flat[rows], pool.log_weights(self.emulated)
        weights = np.exp(logs - logs.max())
        emulator = self.emulated.model
        assert isinstance(emulator, Emulator)
        covariance = emulator.kriging.covariance(self.emulated.split(latents)[0])
        predicted, sd = self.emulated.predict(latents), np.sqrt(covariance.diagonal().clip(1e-30))
        stakes, chosen = weights[rows] * self._mean_squares(latents, predicted, sd) / sd**2, list[int]()
        if not self._room:  # a solve then tells of its own draw alone
            covariance = np.diag(sd**2)
        for _ in range(min(self._round, len(rows))):
            gains = covariance**2 @ stakes / covariance.diagonal().clip(1e-12 * sd.max() ** 2)
            gains[chosen] = -1
            chosen.append(best := int(gains.argmax()))
            covariance = covariance - np.outer(covariance[best], covariance[best]) / max(covariance[best, best], 1e-30)
        chosen = ranks.agreed(chosen)
        misfits, self._misses = self._solve(latents[chosen]), []  # earlier ones are in the sd of another kernel
        for index, misfit in zip(chosen, misfits, strict=True):
            pool.record(latents[index], misfit)
            if np.isfinite(misfit):
                self._misses.append((self.fit.posterior.predict(latents[[index]])[0] - predicted[index]) / sd[index])
        squares = self._mean_squares(latents, predicted, np.sqrt(covariance.diagonal().clip(0)))
        error = np.sqrt(np.average(squares, weights=weights[rows]) * weights[unsolved].sum() / weights.sum())
        heaviest = weights.max() / weights.mean()
        log.info("its error is foreseen as %.2g; the heaviest of %d weights was %.1f", error, len(weights), heaviest)
        return ranks.agreed(float(error))

    def _mean_squares(self, latents: np.ndarray, predicted: np.ndarray, sd: np.ndarray) -> np.ndarray:
        """Of each draw's misfit, if the rows miss as they lately did. A draw with little noise feels that most."""
        misfit = self.emulated.misfit_under
        own = misfit(latents, predicted)
        errors = [misfit(latents, predicted + sd[:, None] * miss) - own for miss in self._misses]
        return np.mean(np.square(errors or [sd]), axis=0).clip(max=100)

    def _solve(self, latents: np.ndarray) -> np.ndarray:
        """Return the true misfits, or NaN if the time ran out. While there is room, they become training points."""
        self.run.progress(f"training the emulator: solve {len(self.points)}", None)
        started, own, room = time.monotonic(), self.fit.posterior.split(latents)[0], self._room
        for part, tangents in ((own[:room], True), (own[room:], False)):
            self.fit.model.solve_ahead(part, lambda: not self._has_time(), tangents=tangents)
        self._seconds = (time.monotonic() - started) / len(latents)
        if self.cut_short:
            return np.full(len(latents), np.nan)
        misfits = self.fit.posterior.misfit(latents)
        errors = np.round(misfits - self.emulated.misfit(latents), 2).tolist()
        for point in own[:room]:
            self._keep(point)
        self.emulated = self._emulated() if room else self.emulated
        log.info("%d training points; the last solves showed the errors %s", len(self.points), errors)
        return misfits

    def _keep(self, point: np.ndarray) -> None:
        linear = self.fit.model.linearize(point)
        known = any(np.array_equal(each, point) for each in self.points)
        if not known and np.isfinite(linear.value).all() and np.isfinite(linear.jvp(np.eye(len(point)))).all():
            self.points.append(point)

    def _emulated(self) -> Posterior:
        posterior, mode = self.fit.posterior, self.fit.mode
        noise = posterior.split(mode.latent)[1]
        points = np.array(self.points)
        model = Emulator.trained(
            posterior.model, posterior.statement, points, lambda rows: mode.local.whiten(rows, noise)
        )
        return replace(posterior, model=model)

    def _has_time(self) -> bool:
        self.cut_short |= ranks.agreed(bool(time.monotonic() + self.reserve * self._seconds > self.run.deadline))
        return not self.cut_short

    @property
    def _round(self) -> int:
        """It grows as fitting the kriging anew gets dearer."""
        return ROUND * max(2, len(self.points) // 80)

    @property
    def _room(self) -> int:
        return max(_MOST_NUMBERS // (1 + self.fit.model.size) - len(self.points), 0)
