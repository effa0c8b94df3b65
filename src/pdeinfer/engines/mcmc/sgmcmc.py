"""Minibatch Langevin dynamics with control variates at the mode, preconditioned by the Laplace approximation.

The Gaussian part of the dynamics is integrated exactly and has no gradient noise, so steps can be as long as the
posterior is Gaussian. No step is corrected: trust comes from importance weights on all rows at the end.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from pdeinfer.engines.approximate.importance import weigh
from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.engines.mcmc.chains import Stats, chain_count, run_chains
from pdeinfer.engines.mcmc.minibatch_laplace import batched_laplace
from pdeinfer.engines.optimise import modes
from pdeinfer.posterior.gaussian.low_rank import Gaussian
from pdeinfer.posterior.gaussian.mixture import HeavyTailed
from pdeinfer.posterior.minibatches import Batched
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem.settings import EngineSettings

_DRIFT_ERROR = 0.03  # squared, in units of the step's own noise
_LONGEST = 1.5


def run(posterior: Posterior, settings: EngineSettings, run: Run) -> Draws:
    batched = Batched(posterior.statement, posterior.model, posterior.noise, settings.batch, run.seed)
    sample = batched.batch(0) if batched.count else batched.rest
    mode = modes.best_mode(sample, settings, run)
    rough = modes.gaussian_at(sample, settings, run, mode)
    gaussian = batched_laplace(batched, mode.latent, lambda: run.out_of_time) if batched.count else rough
    warmup = 100 if settings.warmup is None else settings.warmup
    sampler = Langevin(batched, gaussian, batched.potential_and_gradient(gaussian.mean)[1], warmup, settings.step_size)
    chains = run_chains("sgmcmc", posterior, sampler, np.tile(gaussian.mean, (chain_count(settings.chains), 1)), run)
    chains.details |= {"batches": max(batched.count, 1), "step_size": float(chains.stats["step_size"].mean())}
    proposal = HeavyTailed(_fitted(gaussian, chains.latents.reshape(-1, posterior.size)))
    weighted = weigh(batched, proposal, run, count=0 if chains.interrupted else None)
    if not weighted.passes(run):
        checks = [*weighted.checks(run), *chains.checks]
        return replace(chains, checks=checks, interrupted=chains.interrupted or weighted.interrupted)
    draws = weighted.draws("sgmcmc", run)
    draws.checks.append(modes.single_mode_check(sample, settings, run, mode, rough))
    draws.details |= chains.details
    return draws


def _fitted(laplace: Gaussian, latents: np.ndarray) -> Gaussian:
    """The chains' mean and covariance, where there are draws enough to estimate them."""
    if len(latents) < latents.shape[1] ** 2:
        return replace(laplace, mean=latents.mean(axis=0)) if len(latents) > 10 * latents.shape[1] else laplace
    return Gaussian.from_covariance(latents.mean(axis=0), np.atleast_2d(np.cov(latents.T)))


class _State(NamedTuple):
    white: np.ndarray
    force: np.ndarray  # the gradient of the posterior's departure from the Gaussian, in whitened coordinates
    step_size: float


@dataclass(frozen=True, eq=False)
class Langevin:
    posterior: Batched
    gaussian: Gaussian
    at_mode: np.ndarray  # the gradient on all rows
    warmup: int
    step_size: float | None  # tuned unless stated
    chunk: int = 25
    _controls: dict[int, np.ndarray] = field(default_factory=dict)

    def warm_up(self, start: np.ndarray, rng: np.random.Generator, stop: Callable[[], bool]) -> _State:
        white = self.gaussian.whiten(start)
        state = _State(white, np.zeros_like(white), self.step_size or 0.01)
        for done in range(self.warmup):
            if stop():
                break
            state, error = self._step(state, rng)
            if self.step_size is None:
                change = np.clip(np.log(_DRIFT_ERROR / max(error, 1e-30)) / 2, -4, 1) * min(1, 10 / (done + 1))
                state = state._replace(step_size=min(state.step_size * np.exp(change), _LONGEST))
        return state

    def advance(self, state: _State, rng: np.random.Generator, count: int) -> tuple[_State, np.ndarray, Stats]:
        whites, errors = [], []
        for _ in range(count):
            state, error = self._step(state, rng)
            whites.append(state.white)
            errors.append(error)
        stats = {"step_size": np.full(count, state.step_size), "diverging": np.array(errors) > 1000 * _DRIFT_ERROR}
        return state, self.gaussian.mean + self.gaussian.apply_root(np.array(whites)), stats

    def _step(self, state: _State, rng: np.random.Generator) -> tuple[_State, float]:
        """The next state, and how far the change of force would have moved it. A step that blows up is not taken."""
        keep = np.exp(-state.step_size)
        kick = np.sqrt(1 - keep**2) * rng.standard_normal(len(state.white))
        white = keep * state.white - (1 - keep) * state.force + kick
        force = self._force(white, rng)
        error = float(np.sum((force - state.force) ** 2) * (1 - keep) / (1 + keep))
        if not error <= 1000 * _DRIFT_ERROR:
            return state, np.inf
        return _State(white, force, state.step_size), error

    def _force(self, white: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        posterior, mode = self.posterior, self.gaussian.mean
        latent = mode + self.gaussian.apply_root(white)

        def change(index: int) -> np.ndarray:
            """Of one part's misfit gradient since the mode; part -1 is the rest."""
            part = posterior.rest if index < 0 else posterior.batch(index)
            if index not in self._controls:
                self._controls[index] = part.potential_and_gradient(mode)[1] - mode
            potential, gradient = part.potential_and_gradient(latent)
            return gradient - latent - self._controls[index] + (0.0 if np.isfinite(potential) else np.nan)

        gradient = self.at_mode + latent - mode + change(-1)
        if posterior.count:
            gradient += posterior.count * change(int(rng.integers(posterior.count)))
        return self.gaussian.apply_root(gradient) - white
