"""Adaptive design: an emulator gains training points where the posterior lies, until it foresees new solves."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from pdeinfer import ranks
from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.engines.refinement.estimate import Fit
from pdeinfer.engines.surrogates.check import errors_at, spread
from pdeinfer.engines.surrogates.emulator import Emulator
from pdeinfer.errors import InferenceError
from pdeinfer.posterior.posterior import Posterior

log = logging.getLogger(__name__)

ROUND = 8  # training points
_CANDIDATES = 1000
_GROWTH = 1.5  # of the training points, after which the candidates are drawn anew
_MEDIAN_OF_NORMAL = 0.6745  # of its size, in sd
_ROUGH = 0.5  # the spread of the weights from which sampling is worth a try
_MODE_ROUNDS = 4  # after which it is tried anyway, since the posterior may lie far from any mode
_GOOD = 0.12  # and its forecast at which the emulator is frozen; a few far draws make the test find more
_MOST_NUMBERS = 4000  # values and gradients of one output; the kriging's cost grows with their cube


@dataclass
class Design:
    """The training points so far, the first of which is the mode, and the posterior on their emulator."""

    fit: Fit
    run: Run
    reserve: int  # the solves for which time must be left
    points: list[np.ndarray] = field(default_factory=list)
    first_errors: np.ndarray = field(default_factory=lambda: np.zeros(0))  # with the model linear about the mode
    cut_short: bool = False
    _seconds: float = 0.0  # of a solve with its tangents, in the latest round

    def __post_init__(self) -> None:
        self._keep(self.fit.centre)
        if not self.points:
            name = self.fit.model.traits.name
            raise InferenceError(f"the {name} model could not be differentiated at the mode; try a finer mesh")
        self.emulated = self._emulated()

    def train(self, sample: Callable[[Posterior], Draws]) -> None:
        """Add rounds of points, each of which first tests the emulator of the rounds before."""
        error, rounds = np.inf, 0
        while error > _ROUGH and rounds < _MODE_ROUNDS and self._may_go_on():
            modes = self.fit.randomised_modes(self.emulated, self.run.rng(40, rounds := rounds + 1), ROUND, 0.01)
            errors = self.add(ranks.agreed(np.array([*modes])))
            self.first_errors = errors if rounds == 1 else self.first_errors
            error = spread(errors)
        error, sampled_on = np.inf, 0  # the randomised modes are not quite the posterior's draws
        while error > _GOOD and self._may_go_on():
            if len(self.points) > _GROWTH * sampled_on:
                draws, sampled_on = sample(self.emulated), len(self.points)
                if draws.interrupted:
                    raise KeyboardInterrupt
                candidates = np.unique(draws.thinned(_CANDIDATES), axis=0).astype(float)
            error = self._add_least_known(candidates)

    def _add_least_known(self, draws: np.ndarray) -> float:
        """Solve where the kriging is least sure. Its errors there scale its sd at the other draws to a forecast."""
        emulator = self.emulated.model
        assert isinstance(emulator, Emulator)
        covariance = emulator.kriging.covariance(self.emulated.split(draws)[0])
        sd, chosen = np.sqrt(covariance.diagonal().clip(1e-30)), []
        for _ in range(min(2 * ROUND, len(draws))):
            chosen.append(best := int(covariance.diagonal().argmax()))
            covariance = covariance - np.outer(covariance[best], covariance[best]) / max(covariance[best, best], 1e-30)
        count, errors = len(self.points), self.add(draws[chosen := ranks.agreed(chosen)])
        if len(self.points) == count:  # there is nothing more to learn, and the test will tell
            return 0.0
        scale = np.median(np.abs(errors) / sd[chosen][: len(errors)]) / _MEDIAN_OF_NORMAL
        log.info("its error is foreseen as %.2g", error := scale * np.sqrt(covariance.diagonal().clip(0).mean()))
        return ranks.agreed(float(error))

    def add(self, latents: np.ndarray) -> np.ndarray:
        """Solve at `latents` while there is time and room, and return the errors that the emulator made there."""
        self.run.progress(f"training the emulator: solve {len(self.points)}", None)
        started, latents = time.monotonic(), latents[: self._room]
        self.fit.model.solve_ahead(self.fit.posterior.split(latents)[0], lambda: not self._may_go_on(), tangents=True)
        self._seconds = (time.monotonic() - started) / max(len(latents), 1)
        errors: list[float] = []
        for latent in () if self.cut_short else latents:
            errors += list(errors_at(self.fit.posterior, self.emulated, latent[None], self.run))
            self._keep(self.fit.posterior.split(latent)[0])
        self.emulated = self._emulated()
        log.info("%d training points; the last ones' errors were %s", len(self.points), np.round(errors, 2))
        return np.array(errors)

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

    def _may_go_on(self) -> bool:
        self.cut_short = ranks.agreed(bool(time.monotonic() + self.reserve * self._seconds > self.run.deadline))
        return not self.cut_short and self._room > 0

    @property
    def _room(self) -> int:
        return _MOST_NUMBERS // (1 + self.fit.model.size) - len(self.points)
