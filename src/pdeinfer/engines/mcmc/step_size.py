"""Step-size adaptation for every sampler: Robbins-Monro on the log step, with Polyak averaging."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pdeinfer.engines.mcmc.record import Stats
from pdeinfer.posterior.model import Array


def gains(done: int, count: int) -> np.ndarray:
    """Return the rates of adaptation of `count` draws, after `done` draws of warm-up."""
    return 1.5 / (3 + done + np.arange(count)) ** 0.6


def adapted(log_step: Array, gain: Array, excess: Array, *, longest: float, xp: Any = np) -> Array:
    """Return the next log step. `excess` is positive where the last step was too timid."""
    return xp.minimum(log_step + gain * excess, float(np.log(longest)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Adaptive:
    """A `Sampler` whose state is a named tuple with a `log_step`. Subclasses define the first three methods."""

    warmup: int  # draws

    @property
    def chunk(self) -> int:
        """The draws of one call of `advance`."""
        raise NotImplementedError

    def started(self, latent: np.ndarray, rng: np.random.Generator) -> Any:
        """Return the state at `latent`, before any tuning."""
        raise NotImplementedError

    def moved(self, state: Any, rng: np.random.Generator, gains: np.ndarray) -> tuple[Any, np.ndarray, Stats]:
        """Make one draw for each of `gains`, and return the next state, the latents and their stats."""
        raise NotImplementedError

    def warm_up(self, start: np.ndarray, rng: np.random.Generator, stop: Callable[[], bool]) -> Any:
        """Return a state whose log step is the mean over the second half of the warm-up."""
        state = self.started(start, rng)
        steps = []
        for done in range(0, self.warmup, self.chunk):
            if stop():
                break
            state = self.moved(state, rng, gains(done, self.chunk))[0]
            steps.append(state.log_step)
        return state._replace(log_step=np.mean(steps[len(steps) // 2 :])) if steps else state

    def advance(self, state: Any, rng: np.random.Generator, count: int) -> tuple[Any, np.ndarray, Stats]:
        """Return the next state, the latents on the way and their stats, with the step held."""
        return self.moved(state, rng, np.zeros(count))
