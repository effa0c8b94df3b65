"""Hamiltonian Monte Carlo: the choice of starts, metric and tuning for each shape of model."""

from dataclasses import replace

import numpy as np

from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.engines.mcmc import starts
from pdeinfer.engines.mcmc.chains import chain_count, run_chains
from pdeinfer.engines.mcmc.hamiltonian import metric as metric_adaptation, network_tuning
from pdeinfer.engines.mcmc.hamiltonian.sampler import Hamiltonian
from pdeinfer.engines.mcmc.hamiltonian.transitions import Tuning
from pdeinfer.engines.optimise.modes import Modes
from pdeinfer.errors import InputError
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.gaussian.low_rank import Gaussian
from pdeinfer.posterior.gaussian.mixture import Mixture
from pdeinfer.posterior.model import ConditionallyLinear
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem.settings import EngineSettings

_INFORMED = 0.1  # an eigenvalue; weaker directions cost a step more than whitening them gains


def run(posterior: Posterior, settings: EngineSettings, run: Run) -> Draws:
    """Sample by Hamiltonian Monte Carlo."""
    return sample("hmc", posterior, settings, run)


def sample(name: str, posterior: Posterior, settings: EngineSettings, run: Run, modes: Modes | None = None) -> Draws:
    """Run chains of hmc or nuts, by `name`. `modes` are those whose Gaussians have failed as a proposal."""
    chains, model = chain_count(settings.chains), posterior.model
    if not isinstance(model, ConditionallyLinear):
        found = (modes or Modes(posterior, settings, run)).search()
        sampler, points = _whitened(name, posterior, settings, run, chains, found.mixture, modes is not None)
        checks = found.checks
    else:
        sampler, points, checks = _layered(name, posterior, settings, run, chains)
    draws = run_chains(name, posterior, sampler, points, run)
    draws.checks += checks
    draws.details |= {key: float(draws.stats[key].mean()) for key in ("acceptance_rate", "step_size", "n_steps")}
    return draws


def _whitened(
    name: str, posterior: Posterior, settings: EngineSettings, run: Run, chains: int, found: Mixture, failed: bool
) -> tuple[Hamiltonian, np.ndarray]:
    heaviest = found.gaussians[0]
    informed = np.abs(heaviest.values) > _INFORMED
    metric = replace(heaviest, vectors=heaviest.vectors[informed], values=heaviest.values[informed])
    sampler = _about(name, posterior, settings, metric)
    if len(found.parts) > 1:
        sampler = replace(sampler, modes=found.defensive())
    points = starts.around_modes(posterior, found, chains, run)
    self_tuning = settings.mass is None and settings.step_size is None
    if self_tuning and metric_adaptation.needs_learning(posterior, found, run, failed=failed):
        return metric_adaptation.learned(sampler, points, run)
    return sampler, points


def _about(name: str, posterior: Posterior, settings: EngineSettings, gaussian: Gaussian) -> Hamiltonian:
    """A quarter turn in the coordinates that `gaussian` whitens gives an independent draw if it is the posterior."""
    warmup = 60 if posterior.potential is None else 300
    ones = np.ones(posterior.size)
    tuning = Tuning(inverse_root_mass=ones, duration_share=ones, persistence=0 * ones)
    max_depth = None if name == "hmc" else settings.max_depth or 10
    sampler = Hamiltonian(posterior, max_depth, gaussian, tuning, first_step=0.7, warmup=warmup, gradients=4)
    return _as_stated(sampler, settings, stiffness=np.sqrt(1 + gaussian.values.max(initial=0.0)))


def _layered(
    name: str, posterior: Posterior, settings: EngineSettings, run: Run, chains: int
) -> tuple[Hamiltonian, np.ndarray, list[Check]]:
    """A stated step or mass is meant for the weights themselves, so nothing is collapsed then."""
    if settings.mass == "laplace":
        raise InputError('engine.mass: a network has no one Laplace approximation; leave it out, or use "identity"')
    found = starts.for_network(posterior, chains, settings, run)
    collapse = not (settings.mass or settings.step_size)
    max_depth = None if name == "hmc" else settings.max_depth or (4 if collapse else 7)
    sampler = network_tuning.sampler(posterior, found, max_depth, collapse=collapse)
    points = np.array([fit.latent for fit in found.fits])
    return _as_stated(sampler, settings, 3 / sampler.first_step), points, found.checks


def _as_stated(sampler: Hamiltonian, settings: EngineSettings, stiffness: float) -> Hamiltonian:
    tuning, size = sampler.tuning, sampler.posterior.size
    if settings.mass not in (None, "laplace"):
        mass = np.asarray(1.0 if settings.mass == "identity" else settings.mass)
        if mass.size not in (1, size):
            raise InputError(f"engine.mass has {mass.size} entries, but there are {size} latent variables")
        tuning = tuning._replace(inverse_root_mass=np.broadcast_to(mass**-0.5, size))
        sampler = replace(sampler, metric=Gaussian.standard(size), first_step=float(mass.min() ** 0.5 / stiffness))
    if settings.mass not in (None, "laplace") or settings.step_size is not None:
        tuning = tuning._replace(duration_share=np.full(size, np.inf))
    if settings.steps is not None:
        tuning = tuning._replace(fewest_steps=float(settings.steps), most_steps=float(settings.steps), stagger=0.0)
    if settings.step_size is not None:
        tuning = tuning._replace(adapts=False, jitter=0.0)
        sampler = replace(sampler, first_step=settings.step_size)
    return replace(sampler, tuning=tuning, warmup=sampler.warmup if settings.warmup is None else settings.warmup)
