"""Teaches an emulator where the posterior lies, until fresh solves agree with it."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from pdeinfer import ranks
from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.engines.surrogates import checks
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.gaussian.low_rank import Gaussian
from pdeinfer.posterior.gaussian.mode import Mode, find_mode
from pdeinfer.posterior.model import Costly
from pdeinfer.posterior.posterior import Posterior

log = logging.getLogger(__name__)

_ROUND = 8  # lessons
_CANDIDATES = 400
_ROUGH, _GOOD = 0.5, 0.1  # spreads of the weights: from which sampling is worth a try, and the check
_MOST_NUMBERS = 4000  # values and slopes of one output; the kriging's cost grows with their cube


@dataclass
class Training:
    posterior: Posterior
    mode: Mode
    gaussian: Gaussian
    run: Run
    first_errors: np.ndarray = field(default_factory=lambda: np.zeros(0))  # with the model linear about the mode
    cut: bool = False  # for want of time
    _rounds: int = 0
    _seconds: list[float] = field(default_factory=list)  # of each solve

    def __post_init__(self) -> None:
        self._before = self.emulated = self._emulated()

    @property
    def model(self) -> Costly:
        assert isinstance(self.posterior.model, Costly)
        return self.posterior.model

    def until_true(self, sample: Callable[[Posterior], Draws]) -> tuple[Posterior, Draws, list[Check]]:
        if self._teach_roughly() > _GOOD and self._may_go_on():
            self._teach(self._disputed(ranks.agreed(sample(self.emulated)), 2 * _ROUND))
        while True:
            emulated = self.emulated
            draws = ranks.agreed(sample(emulated))
            latents, found = checks.emulator(self.posterior, emulated, draws, self.run)
            log.info("%d lessons: %s", len(self.model.lessons), found[0].detail)
            if found[0].passed or draws.interrupted or not self._may_go_on():
                return emulated, draws, found
            self._teach(np.vstack([latents[:_ROUND], self._disputed(draws, _ROUND)]))

    def _teach_roughly(self) -> float:
        """Gives the spread of the weights in the last round."""
        error = np.inf
        while error > _ROUGH and self._may_go_on():
            errors = self._teach(ranks.agreed(self._randomised_modes()))
            self.first_errors = errors if self._rounds == 1 else self.first_errors
            error = checks.spread(errors)
        return error

    def _disputed(self, draws: Draws, count: int) -> np.ndarray:
        """The draws at which the last lessons changed the likelihood most: it is least settled there."""
        flat = np.unique(draws.latents.reshape(-1, self.posterior.size).astype(float), axis=0)
        flat = self.run.rng(43).permutation(flat)[:_CANDIDATES]
        change = self.emulated.misfit(flat) - self._before.misfit(flat)
        return flat[np.argsort(-np.abs(change - np.median(change)))[:count]]

    def for_reading(self, draws: Draws) -> tuple[Posterior, list[Check]]:
        """For draws that were made on the model itself. Those of an untested Gaussian are read linearly."""
        if not all(check.passed for check in draws.checks if check.verdict == "trusted"):
            return self.emulated, []
        self._teach(self.run.rng(42).choice(draws.latents.reshape(-1, self.posterior.size), 3 * _ROUND))
        return self.emulated, checks.emulator(self.posterior, self.emulated, draws, self.run)[1][1:]

    def _emulated(self) -> Posterior:
        noise = self.posterior.split(self.mode.latent)[1]
        return replace(self.posterior, model=self.model.emulator(lambda rows: self.mode.local.whiten(rows, noise)))

    def _may_go_on(self) -> bool:
        """With time left for the last check."""
        needed = (checks.FRESH_SOLVES + 2) * np.median(self._seconds or [0.0])
        self.cut = ranks.agreed(bool(time.monotonic() + needed > self.run.deadline))
        return not self.cut and len(self.model.lessons) * (1 + self.model.size) < _MOST_NUMBERS

    def _teach(self, latents: np.ndarray) -> np.ndarray:
        """Gives the error of the misfit that the emulator made at each."""
        errors = []
        for latent in latents:
            if not self._may_go_on():
                break
            self.run.progress(f"teaching the emulator: solve {len(self.model.lessons)}", None)
            started, known = time.monotonic(), len(self.model.cache.entries)
            errors.append(self.posterior.misfit(latent[None])[0] - self.emulated.misfit(latent[None])[0])
            if len(self.model.cache.entries) > known:
                self._seconds.append(time.monotonic() - started)
            self.model.learn(self.posterior.split(latent)[0])
        self._before, self.emulated = self.emulated, self._emulated()
        log.info("%d lessons; the last ones' errors were %s", len(self.model.lessons), np.round(errors, 2))
        return np.array(errors)

    def _randomised_modes(self) -> np.ndarray:
        """Under perturbed data and priors. They are spread much like the posterior, and cost far less than chains."""
        self._rounds += 1
        emulated = self.emulated
        rng, noise, modes = self.run.rng(40, self._rounds), emulated.noise, []
        for draw in self.gaussian.sample(rng, _ROUND):
            level = emulated.split(draw)[1]
            perturbed = replace(emulated, noise=noise.with_observed(noise.simulate(rng, noise.observed, level)))
            start = np.append(emulated.split(self.mode.latent)[0], level)
            centre = rng.standard_normal(emulated.size)
            modes.append(
                find_mode(perturbed, start, centre=centre, fit_noise=False, tolerance=0.01, iterations=30).latent
            )
        return np.array(modes)
