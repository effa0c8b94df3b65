"""Sampling a layered model that gives no gradient in its outer latents: a network that solves equations.

Each sweep makes a Hamiltonian move in the inner latents, and then a Crank-Nicolson proposal for the outer ones. That
proposal carries the inner latents along, to the same place in their new conditional Gaussian, so it is judged almost
by the evidence alone. For a wide last layer the evidence depends little on the hidden weights, and steps are long.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from pdeinfer.engines.mcmc.chains import Stats
from pdeinfer.engines.mcmc.hamiltonian.sampler import Hamiltonian
from pdeinfer.engines.mcmc.hamiltonian.transitions import Chain
from pdeinfer.engines.mcmc.step_size import Adaptive, adapted
from pdeinfer.posterior.gaussian.affine import affine_gaussian, gaussian_at_noise
from pdeinfer.posterior.gaussian.low_rank import Gaussian
from pdeinfer.posterior.posterior import Posterior

_ACCEPTANCE = 0.3
_FREE_REACH = 0.6  # from here the outer latents matter so little that one proposal a chunk is enough


class _Sweep(NamedTuple):
    outer: np.ndarray
    chain: Chain
    log_step: float


def conditional(posterior: Posterior, outer: np.ndarray, like: Gaussian | None = None) -> tuple[Posterior, Gaussian]:
    """The posterior of the inner and the noise latents, and a Gaussian near it that depends on `outer` alone.

    The noise block's mean and sd are taken from `like`, if it is given.
    """
    layered: Any = posterior.model
    model = layered.given(outer)
    inner = replace(posterior, model=model)
    if like is None:
        return inner, affine_gaussian(inner, *model.affine())
    noise = like.mean[model.size :]
    offset, matrix = model.affine()
    block = gaussian_at_noise(inner, offset, matrix, noise)
    values = np.concatenate([block.values, 1 / like.variance(slice(model.size, None)) - 1])
    return inner, Gaussian(np.concatenate([block.mean, noise]), block_diag(block.vectors, np.eye(len(noise))), values)


@dataclass(frozen=True, eq=False)
class Transport(Adaptive):
    """Metropolis within Gibbs: HMC in the inner latents, and pCN with transport in the outer ones."""

    posterior: Posterior
    inner: Hamiltonian  # for any outer latents
    chunk = 4

    def started(self, latent: np.ndarray, rng: np.random.Generator) -> _Sweep:
        outer = latent[self._outer]
        return _Sweep(outer, self._given(outer).started(np.delete(latent, self._outer), rng), np.log(_FREE_REACH) + 0.1)

    @property
    def _outer(self) -> slice:
        return slice(self.inner.posterior.model.size, self.posterior.model.size)

    def _given(self, outer: np.ndarray) -> Hamiltonian:
        posterior, metric = conditional(self.posterior, outer, self.inner.metric)
        return replace(self.inner, posterior=posterior, metric=metric)

    def moved(self, state: _Sweep, rng: np.random.Generator, gains: np.ndarray) -> tuple[_Sweep, np.ndarray, Stats]:
        outer, chain, log_step = state
        sampler = self._given(outer)
        latents, rows = list[np.ndarray](), list[Stats]()
        for gain in gains:
            reach = np.exp(log_step)
            if not latents or reach < _FREE_REACH:
                proposal = np.sqrt(1 - reach**2) * outer + reach * rng.standard_normal(len(outer))
                other = self._given(proposal)
                ratio = _log_density(other, chain) - _log_density(sampler, chain)
                chance = np.exp(min(ratio, 0.0)) if np.isfinite(ratio) else 0.0
                if rng.random() < chance:
                    outer, sampler, chain = proposal, other, chain._replace(misfit=np.array(np.nan))
                log_step = adapted(log_step, gain, chance - _ACCEPTANCE, longest=1.0)
            chain, (inner,), stats = sampler.moved(chain, rng, np.array([gain]))
            latents.append(np.insert(inner, self._outer.start, outer))
            rows.append(stats | {"hidden_acceptance_rate": np.array([chance]), "hidden_step_size": np.array([reach])})
        stats = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
        return _Sweep(outer, chain, log_step), np.array(latents), stats


def _log_density(sampler: Hamiltonian, chain: Chain) -> float:
    """The log density in the sampler's whitened coordinates, less the prior of the outer latents."""
    latent = sampler.metric.mean + sampler.metric.apply_root(chain.white)
    return float(sampler.posterior.log_density(latent[None])[0]) + sampler.metric.log_volume
