"""Variational inference: Adam on the evidence lower bound, from the Laplace approximation."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from pdeinfer.engines.approximate.importance import judged, weigh
from pdeinfer.engines.approximate.ridge import Ridge
from pdeinfer.engines.approximate.variational import Scaling, Variational
from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.engines.optimise.modes import Modes
from pdeinfer.errors import InputError
from pdeinfer.posterior.adam import Adam
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.model import Array
from pdeinfer.posterior.posterior import Posterior, Potential
from pdeinfer.problem.settings import EngineSettings

type Gradients = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # the potential and its gradient, for each row

_FULL_RANK_LIMIT = 1500
_PAIRS = 2  # of mirrored draws a step
_FIRST_RATE, _LAST_RATE = 0.05, 0.002


def run(posterior: Posterior, settings: EngineSettings, run: Run) -> Draws:
    """Fit a Gaussian by maximising the ELBO, and test it by importance sampling."""
    rank = {"mean-field": 0, "low-rank": settings.rank or 50, "full-rank": posterior.size}[settings.family]
    if settings.family == "full-rank" and rank > _FULL_RANK_LIMIT:
        raise InputError(
            f'engine.family: "full-rank" takes at most {_FULL_RANK_LIMIT} latents, and this model has {rank}; '
            'use "low-rank"'
        )
    to_mode = settings.model_copy(update={"iterations": None, "rank": None, "hessian": "gauss-newton"})
    modes = Modes(posterior, to_mode, run)
    mixture = (modes.search() if modes.is_cheap else modes).mixture
    scaling = Scaling.of(mixture.gaussians[0], rank, rigid=posterior.model.traits.overparameterised)
    window = 250 if posterior.potential else 40
    ascent = _Ascent(scaling, _gradients(posterior), run.rng(35))
    ascent.run(window, settings.iterations or 80 * window, run)
    fitted = Variational(scaling, ascent.average)
    weighted = weigh(posterior, fitted, run, count=0 if ascent.interrupted else None)
    draws = judged("vi", posterior, Ridge(posterior, mixture, run).examined(weighted, fitted), fitted, run)
    if weighted.passes(run):
        draws.checks += modes.checks_of_one_peak(fitted.mean)
    detail = f"{'levelled off' if ascent.settled else 'still rising'} at {ascent.bound:.1f} after {ascent.steps} steps"
    draws.checks.append(Check("lower bound", ascent.settled, detail, "Raise `iterations` under [engine].", "note"))
    draws.details |= {
        "family": settings.family,
        "rank": len(scaling.stretch),
        "steps": ascent.steps,
        "elbo": ascent.bound,
    }
    draws.interrupted |= ascent.interrupted
    return draws


@dataclass
class _Ascent:
    """Adam, whose rate halves whenever a window of steps is no better than the one before."""

    scaling: Scaling
    gradients: Gradients
    rng: np.random.Generator
    rate: float = _FIRST_RATE
    steps: int = 0
    bound: float = -np.inf
    interrupted: bool = False

    def __post_init__(self) -> None:
        self.parameters, self.average = np.zeros((2, self.scaling.parameter_count))
        self.adam = Adam(mean=0.0, square=0.0, steps=0)

    @property
    def settled(self) -> bool:
        return self.rate < _LAST_RATE

    def run(self, window: int, most_steps: int, run: Run) -> None:
        try:
            while not self.settled and self.steps < most_steps and not run.out_of_time:
                run.progress("variational inference", self.steps / most_steps)
                bounds: list[float] = []
                total = np.zeros_like(self.parameters)
                while len(bounds) < window and self.steps < most_steps and not (bounds and run.out_of_time):
                    bounds.append(self._step())
                    total += self.parameters
                finite = np.array(bounds)[np.isfinite(bounds)]
                bound = finite.mean() if len(finite) else -np.inf
                if not len(finite) or bound < self.bound + finite.std() / np.sqrt(len(finite)) + 1e-3:
                    self.rate /= 2
                self.bound, self.average = bound, total / len(bounds)
        except KeyboardInterrupt:
            self.interrupted = True

    def _step(self) -> float:
        self.steps += 1
        member = Variational(self.scaling, self.parameters)
        half = self.rng.standard_normal((_PAIRS, len(self.scaling.scale)))
        white = np.vstack([half, -half])
        potentials, gradients = self.gradients(member.draw(white))
        solved = np.isfinite(potentials) & np.isfinite(gradients).all(axis=1)
        if not solved.any():
            return -np.inf
        gradient = member.gradient(white[solved], gradients[solved])
        # In the scaling's units a gradient far below 1 means that the parameter is right, and must not be blown up.
        self.adam, change = self.adam.step(gradient, decay=0.99, epsilon=0.1)
        self.parameters = self.parameters - self.rate * change
        return float(np.mean(np.sum(white[solved] ** 2, axis=1) / 2 - potentials[solved]) + member.log_volume)


def _gradients(posterior: Posterior) -> Gradients:
    if (potential := posterior.potential) is not None:
        potential = jax.device_put(potential)
        return lambda latents: jax.device_get(_traced_gradients(potential, latents))

    def by_adjoint(latents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        potentials, gradients = zip(*map(posterior.potential_and_gradient, latents), strict=True)
        return np.array(potentials), np.array(gradients)

    return by_adjoint


@jax.jit
def _traced_gradients(potential: Potential, latents: Array) -> tuple[Array, Array]:
    return jax.vmap(jax.value_and_grad(potential.__call__))(latents)
