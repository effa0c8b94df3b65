"""Preconditioned Crank-Nicolson about the Laplace approximation. Its chains need predictions alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pdeinfer.engines.approximate.population import MOST_ADAPTED, adapted
from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.engines.mcmc import starts
from pdeinfer.engines.mcmc.chains import Stats, chain_count, run_chains
from pdeinfer.engines.optimise import modes
from pdeinfer.posterior.gaussian.low_rank import Gaussian
from pdeinfer.posterior.gaussian.mixture import Mixture
from pdeinfer.posterior.linearised import with_derivatives
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem.settings import EngineSettings

_ACCEPTANCE = 0.3


def run(posterior: Posterior, settings: EngineSettings, run: Run) -> Draws:
    smooth = with_derivatives(posterior)
    mode = modes.first_mode(smooth, settings, run)
    found = modes.all_gaussians(smooth, settings, run, mode, modes.gaussian_at(smooth, settings, run, mode))
    return sample(
        posterior,
        settings,
        run,
        found,
        adapted(posterior, found, run).proposal if posterior.size <= MOST_ADAPTED else None,
    )


def sample(posterior: Posterior, settings: EngineSettings, run: Run, found: Mixture, jumps: Mixture | None) -> Draws:
    """`jumps` is an independent proposal that is tried once a draw; by default there is one only between modes."""
    if jumps is None and len(found.parts) > 1:
        jumps = found.defensive()
    warmup = 100 if settings.warmup is None else settings.warmup
    sampler = CrankNicolson(posterior, found.gaussians[0], jumps, warmup, 2 if posterior.size <= MOST_ADAPTED else 10)
    if settings.step_size is not None:
        sampler = replace(sampler, step_size=min(settings.step_size, 1.0))
    points = starts.around_modes(posterior, found, chain_count(settings.chains), run)
    draws = run_chains("pcn", posterior, sampler, points, run)
    draws.details |= {key: float(draws.stats[key].mean()) for key in ("acceptance_rate", "step_size")}
    return draws


class _State(NamedTuple):
    latent: np.ndarray
    log_density: float
    step_size: float


@dataclass(frozen=True, eq=False)
class CrankNicolson:
    """Its proposals leave `reference` invariant, so only the posterior's departure from that limits the step."""

    posterior: Posterior
    reference: Gaussian
    jumps: Mixture | None
    warmup: int
    steps: int  # between draws
    step_size: float | None = None  # tuned unless stated
    chunk: int = 10

    def warm_up(self, start: np.ndarray, rng: np.random.Generator, stop: Callable[[], bool]) -> _State:
        state = _State(start, self._log_density(start), self.step_size or 0.5)
        for done in range(self.warmup):
            if stop():
                break
            state, chance, _ = self._draw(state, rng)
            if self.step_size is None:
                factor = np.exp(3 * (chance - _ACCEPTANCE) / (3 + done) ** 0.6)
                state = state._replace(step_size=min(state.step_size * factor, 1.0))
        return state

    def advance(self, state: _State, rng: np.random.Generator, count: int) -> tuple[_State, np.ndarray, Stats]:
        latents, rows = [], []
        for _ in range(count):
            state, chance, failed = self._draw(state, rng)
            latents.append(state.latent)
            rows.append((state.log_density, state.step_size, chance, failed, self.steps + (self.jumps is not None)))
        names = ("lp", "step_size", "acceptance_rate", "failed", "solves")
        return state, np.array(latents), dict(zip(names, np.array(rows).T, strict=True))

    def _draw(self, state: _State, rng: np.random.Generator) -> tuple[_State, float, int]:
        """The next state, the mean chance of acceptance, and how many solves failed."""
        reference, chances, failed = self.reference, [], 0
        for step in range(self.steps + (self.jumps is not None)):
            law: Gaussian | Mixture = reference
            if self.jumps is not None and step == self.steps:
                law, proposal = self.jumps, self.jumps.sample(rng, 1)[0]
            else:
                reach = state.step_size * (rng.uniform(0.3, 1.0) if state.step_size < 1 else 1.0)
                kick = reference.apply_root(rng.standard_normal(len(state.latent)))
                proposal = reference.mean + np.sqrt(1 - reach**2) * (state.latent - reference.mean) + reach * kick
            log_density = self._log_density(proposal)
            here, there = law.log_density(np.array([state.latent, proposal]))
            chances.append(np.exp(min(log_density - there - state.log_density + here, 0.0)))
            failed += not np.isfinite(log_density)
            if rng.random() < chances[-1]:
                state = _State(proposal, log_density, state.step_size)
        return state, float(np.mean(chances[: self.steps])), failed

    def _log_density(self, latent: np.ndarray) -> float:
        return float(self.posterior.log_density(latent[None])[0])
