"""Preconditioned Crank-Nicolson about the Laplace approximation. Its chains need predictions alone."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pdeinfer.engines.approximate.population import MOST_ADAPTED, adapted
from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.engines.mcmc import starts, step_size
from pdeinfer.engines.mcmc.chains import Stats, chain_count, run_chains
from pdeinfer.engines.optimise.modes import Modes
from pdeinfer.posterior.gaussian.low_rank import Gaussian
from pdeinfer.posterior.gaussian.mixture import Mixture
from pdeinfer.posterior.linearised import with_derivatives
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem.settings import EngineSettings

_ACCEPTANCE = 0.3


def run(posterior: Posterior, settings: EngineSettings, run: Run) -> Draws:
    """Sample by pCN about the heaviest mode."""
    modes = Modes(with_derivatives(posterior), settings, run).search()
    jumps = adapted(posterior, modes.mixture, run).proposal if posterior.size <= MOST_ADAPTED else None
    return sample(posterior, settings, run, modes, jumps)


def sample(posterior: Posterior, settings: EngineSettings, run: Run, modes: Modes, jumps: Mixture | None) -> Draws:
    """Run pCN chains. `jumps` is an independence proposal, tried once a draw; by default, one between modes."""
    found = modes.search().mixture
    if jumps is None and len(found.parts) > 1:
        jumps = found.defensive()
    warmup = 100 if settings.warmup is None else settings.warmup
    steps = 2 if posterior.size <= MOST_ADAPTED else 10
    sampler = CrankNicolson(posterior, found.gaussians[0], jumps, steps, settings.step_size, warmup=warmup)
    points = starts.around_modes(posterior, found, chain_count(settings.chains), run)
    draws = run_chains("pcn", posterior, sampler, points, run)
    draws.checks += modes.checks
    draws.details |= {key: float(draws.stats[key].mean()) for key in ("acceptance_rate", "step_size")}
    return draws


class _Position(NamedTuple):
    latent: np.ndarray
    log_density: float
    log_step: float


@dataclass(frozen=True, eq=False)
class CrankNicolson(step_size.Adaptive):
    """The pCN sampler. Proposals leave `reference` invariant, so only the departure from it limits the step."""

    posterior: Posterior
    reference: Gaussian
    jumps: Mixture | None
    steps: int  # between draws
    stated_step: float | None = None  # else it is tuned
    chunk = 10

    def started(self, latent: np.ndarray, rng: np.random.Generator) -> _Position:
        return _Position(latent, self._log_density(latent), np.log(min(self.stated_step or 0.5, 1.0)))

    def moved(
        self, state: _Position, rng: np.random.Generator, gains: np.ndarray
    ) -> tuple[_Position, np.ndarray, Stats]:
        latents, rows = [], []
        solves = self.steps + (self.jumps is not None)
        for gain in gains * (self.stated_step is None):
            state, chance, failed = self._draw(state, rng)
            latents.append(state.latent)
            rows.append((state.log_density, np.exp(state.log_step), chance, failed, solves))
            state = state._replace(log_step=step_size.adapted(state.log_step, gain, chance - _ACCEPTANCE, longest=1.0))
        names = ("lp", "step_size", "acceptance_rate", "failed", "solves")
        return state, np.array(latents), dict(zip(names, np.array(rows).T, strict=True))

    def _draw(self, state: _Position, rng: np.random.Generator) -> tuple[_Position, float, int]:
        """The next state, the mean chance of acceptance, and how many solves failed."""
        reference, chances, failed = self.reference, [], 0
        for step in range(self.steps + (self.jumps is not None)):
            law: Gaussian | Mixture = reference
            if self.jumps is not None and step == self.steps:
                law, proposal = self.jumps, self.jumps.sample(rng, 1)[0]
            else:
                reach = np.exp(state.log_step) * (rng.uniform(0.3, 1.0) if state.log_step < 0 else 1.0)
                kick = reference.apply_root(rng.standard_normal(len(state.latent)))
                proposal = reference.mean + np.sqrt(1 - reach**2) * (state.latent - reference.mean) + reach * kick
            log_density = self._log_density(proposal)
            here, there = law.log_density(np.array([state.latent, proposal]))
            chances.append(np.exp(min(log_density - there - state.log_density + here, 0.0)))
            failed += not np.isfinite(log_density)
            if rng.random() < chances[-1]:
                state = _Position(proposal, log_density, state.log_step)
        return state, float(np.mean(chances[: self.steps])), failed

    def _log_density(self, latent: np.ndarray) -> float:
        return float(self.posterior.log_density(latent[None])[0])
