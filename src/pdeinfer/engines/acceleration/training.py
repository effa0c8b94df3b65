"""The points at which a costly model has been solved with its tangents, and the posterior on their emulator."""

import time
from dataclasses import dataclass, field, replace

import numpy as np

from pdeinfer import ranks
from pdeinfer.engines.execution.run import Run
from pdeinfer.engines.refinement.estimate import Fit
from pdeinfer.engines.surrogates.emulator import Emulator
from pdeinfer.errors import InferenceError
from pdeinfer.posterior.posterior import Posterior

_MOST_NUMBERS = 8000  # values and gradients of one output; the kriging's cost grows with their cube


@dataclass
class Training:
    """The first of the `points` is the mode."""

    fit: Fit
    run: Run
    reserve: int  # the solves for which time and draws must be left
    points: list[np.ndarray] = field(default_factory=list)
    cut_short: bool = False
    misses: list[np.ndarray] = field(default_factory=list)  # the latest round's errors of the rows, in kriging sd
    _seconds: float = 0.0  # of a solve with its tangents, in the latest round

    def __post_init__(self) -> None:
        self._keep(self.fit.centre)
        if not self.points:
            name = self.fit.model.traits.name
            raise InferenceError(f"the {name} model could not be differentiated at the mode; try a finer mesh")
        self.emulated = self._emulated()

    @property
    def room(self) -> int:
        """For more points."""
        return max(_MOST_NUMBERS // (1 + self.fit.model.size) - len(self.points), 0)

    def has_time(self) -> bool:
        self.cut_short |= ranks.agreed(bool(time.monotonic() + self.reserve * self._seconds > self.run.deadline))
        return not self.cut_short

    def solve(self, latents: np.ndarray) -> np.ndarray:
        """Return the true misfits, or NaN if the time ran out. While there is room, they become training points."""
        self.run.progress(f"training the emulator: solve {len(self.points)}", None)
        started, own, room = time.monotonic(), self.fit.posterior.split(latents)[0], self.room
        for part, tangents in ((own[:room], True), (own[room:], False)):
            self.fit.model.solve_ahead(part, lambda: not self.has_time(), tangents=tangents)
        self._seconds = (time.monotonic() - started) / len(latents)
        if self.cut_short:
            return np.full(len(latents), np.nan)
        for point in own[:room]:
            self._keep(point)
        self.emulated = self._emulated() if room else self.emulated
        return self.fit.posterior.misfit(latents)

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
