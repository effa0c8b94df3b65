"""Minibatch Langevin dynamics with control variates at the mode, preconditioned by the Laplace approximation.

The Gaussian part of the dynamics is integrated exactly and has no gradient noise, so steps can be as long as the
posterior is Gaussian. No step is corrected: trust comes from importance weights on all rows at the end.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from pdeinfer.engines.approximate.importance import weigh
from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.engines.mcmc.chains import Stats, chain_count, run_chains
from pdeinfer.engines.mcmc.minibatch_laplace import batched_laplace
from pdeinfer.engines.mcmc.step_size import Adaptive, adapted
from pdeinfer.engines.optimise.modes import Modes
from pdeinfer.posterior.gaussian.low_rank import Gaussian
from pdeinfer.posterior.gaussian.mixture import HeavyTailed
from pdeinfer.posterior.minibatches import Batched
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem.settings import EngineSettings

_DRIFT_ERROR = 0.03  # squared, in units of the step's own noise
_LONGEST = 1.5


def run(posterior: Posterior, settings: EngineSettings, run: Run) -> Draws:
    """Sample by stochastic-gradient Langevin dynamics, and test the draws' Gaussian by importance sampling."""
    batched = Batched(posterior.statement, posterior.model, posterior.noise, settings.batch, run.seed)
    sample = batched.batch(0) if batched.count else batched.rest
    modes = Modes(sample, settings, run)
    rough = (modes.search() if modes.is_cheap else modes).mixture.gaussians[0]
    gaussian = batched_laplace(batched, rough.mean, lambda: run.out_of_time) if batched.count else rough
    warmup = 100 if settings.warmup is None else settings.warmup
    gradient = batched.potential_and_gradient(gaussian.mean)[1]
    sampler = Langevin(batched, gaussian, gradient, settings.step_size, warmup=warmup)
    chains = run_chains("sgmcmc", posterior, sampler, np.tile(gaussian.mean, (chain_count(settings.chains), 1)), run)
    chains.details |= {"batches": max(batched.count, 1), "step_size": float(chains.stats["step_size"].mean())}
    proposal = HeavyTailed(_fitted(gaussian, chains.latents.reshape(-1, posterior.size)))
    weighted = weigh(batched, proposal, run, count=0 if chains.interrupted else None)
    if not weighted.passes(run):
        checks = [*weighted.checks(run), *chains.checks]
        return replace(chains, checks=checks, interrupted=chains.interrupted or weighted.interrupted)
    draws = weighted.draws("sgmcmc", run)
    draws.checks += modes.checks_of_one_peak(rough.mean)
    draws.details |= chains.details
    return draws


def _fitted(laplace: Gaussian, latents: np.ndarray) -> Gaussian:
    """The chains' mean and covariance, where there are draws enough to estimate them."""
    if len(latents) < latents.shape[1] ** 2:
        return replace(laplace, mean=latents.mean(axis=0)) if len(latents) > 10 * latents.shape[1] else laplace
    return Gaussian.from_covariance(latents.mean(axis=0), np.atleast_2d(np.cov(latents.T)))


class _Particle(NamedTuple):
    white: np.ndarray
    force: np.ndarray  # the gradient of the posterior's departure from the Gaussian, in whitened coordinates
    log_step: float


@dataclass(frozen=True, eq=False)
class Langevin(Adaptive):
    """Stochastic-gradient Langevin dynamics with control variates, in the coordinates that `gaussian` whitens."""

    posterior: Batched
    gaussian: Gaussian
    at_mode: np.ndarray  # the gradient on all rows
    stated_step: float | None  # else it is tuned
    chunk = 25
    _controls: dict[int, np.ndarray] = field(default_factory=dict)

    def started(self, latent: np.ndarray, rng: np.random.Generator) -> _Particle:
        return _Particle(self.gaussian.whiten(latent), np.zeros_like(latent), np.log(self.stated_step or 0.01))

    def moved(
        self, state: _Particle, rng: np.random.Generator, gains: np.ndarray
    ) -> tuple[_Particle, np.ndarray, Stats]:
        whites, errors = [], []
        for gain in gains:
            state, error = self._step(state, rng)
            whites.append(state.white)
            errors.append(error)
            if self.stated_step is None:
                excess = np.clip(np.log(_DRIFT_ERROR / np.clip(error, 1e-30, 1e30)) / 2, -4, 1)
                state = state._replace(log_step=adapted(state.log_step, gain, excess, longest=_LONGEST))
        steps = np.full(len(gains), np.exp(state.log_step))
        stats = {"step_size": steps, "diverging": np.array(errors) > 1000 * _DRIFT_ERROR}
        return state, self.gaussian.mean + self.gaussian.apply_root(np.array(whites)), stats

    def _step(self, state: _Particle, rng: np.random.Generator) -> tuple[_Particle, float]:
        """The next state, and how far the change of force would have moved it. A step that blows up is not taken."""
        keep = np.exp(-np.exp(state.log_step))
        kick = np.sqrt(1 - keep**2) * rng.standard_normal(len(state.white))
        white = keep * state.white - (1 - keep) * state.force + kick
        force = self._force(white, rng)
        error = float(np.sum((force - state.force) ** 2) * (1 - keep) / (1 + keep))
        if not error <= 1000 * _DRIFT_ERROR:
            return state, np.inf
        return _Particle(white, force, state.log_step), error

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
