"""A proposal for a few unknowns whose width depends much on the noise parameters, as under correlated errors.

Together they form a funnel, which no mixture of Gaussians covers. But given the noise, the linearised model has a
Gaussian posterior. So a mixture is adapted to the noise parameters alone, without a solve, and the rest follows them.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from pdeinfer.engines.approximate.population import MOST_ADAPTED, adapted
from pdeinfer.engines.execution.run import Run
from pdeinfer.posterior.gaussian.linear import LinearGaussian
from pdeinfer.posterior.gaussian.low_rank import Gaussian
from pdeinfer.posterior.gaussian.mixture import HeavyTailed, Mixture
from pdeinfer.posterior.likelihood.noise import Noise
from pdeinfer.posterior.posterior import Posterior

_MOST_ENTRIES = 100_000  # of the Jacobian, which is whitened anew for every draw
_BATCH = 64


@jax.jit
@partial(jax.vmap, in_axes=(None, None, 0))
def _given(noise: Noise, tangent: tuple[Any, Any, Any], latent: Any) -> tuple[Any, Any, Any]:
    """The model's mean and the root of its precision, and the log density of `latent` with the model integrated out."""
    centre, value, jacobian = tangent
    step = LinearGaussian(noise, latent, value, jacobian, reference=value, offset=centre)
    mean = centre + step.mean
    potential = noise.misfit(value + jacobian @ step.mean, latent) + (mean @ mean + latent @ latent) / 2
    return mean, step.root, step.log_volume - potential


@dataclass(frozen=True, eq=False)
class _Marginal(Posterior):
    """Over the noise latents alone."""

    tangent: tuple[np.ndarray, np.ndarray, np.ndarray]  # the model's latents, its predictions there, and their Jacobian

    @property
    def size(self) -> int:
        return self.noise.size

    def given(self, latents: np.ndarray) -> list[np.ndarray]:
        padded = np.pad(latents, ((0, -len(latents) % _BATCH), (0, 0))).reshape(-1, _BATCH, self.size)
        batches = [_given(self.noise, self.tangent, batch) for batch in padded]
        return [np.concatenate(parts)[: len(latents)] for parts in zip(*batches, strict=True)]

    def log_density(self, latents: np.ndarray) -> np.ndarray:
        return np.nan_to_num(self.given(latents)[2], nan=-np.inf, neginf=-np.inf)

    def scalars(self, latents: np.ndarray) -> dict[str, np.ndarray]:
        return self.noise.values(latents)


@dataclass(frozen=True, eq=False)
class Conditional:
    """A proposal: a mixture in the noise latents, and given them the linearised model's Gaussian."""

    marginal: _Marginal
    noise: Mixture
    white: HeavyTailed

    def _factors(self, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the noise is too wild for a factorisation, the prior's."""
        mean, root, density = self.marginal.given(noise)
        usable = np.isfinite(density)[:, None]
        return np.where(usable, mean, 0.0), np.where(usable[..., None], root, np.eye(mean.shape[1]))

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        noise, white = self.noise.sample(rng, count), self.white.sample(rng, count)
        mean, root = self._factors(noise)
        return np.hstack([mean + np.linalg.solve(root.mT, white[..., None])[..., 0], noise])

    def log_density(self, latents: np.ndarray) -> np.ndarray:
        own, noise = np.split(latents, [-self.marginal.size], axis=1)
        mean, root = self._factors(noise)
        volume = np.log(np.linalg.diagonal(root)).sum(axis=1)
        return self.noise.log_density(noise) + self.white.log_density(np.vecmat(own - mean, root)) + volume


def conditional(posterior: Posterior, first: Mixture, run: Run) -> Conditional | None:
    """Return that proposal; None where it does not apply, or where no mixture covers the noise parameters."""
    size, rows = posterior.model.size, len(posterior.noise.observed)
    small = 0 < size <= MOST_ADAPTED and 0 < posterior.noise.size <= MOST_ADAPTED and size * rows <= _MOST_ENTRIES
    if not small or not posterior.differentiable or len(first.parts) > 1:
        return None
    (gaussian,) = first.gaussians
    linear = posterior.linearize(gaussian.mean)
    tangent = gaussian.mean[:size], np.asarray(linear.value, float), np.asarray(linear.jvp(np.eye(size)), float).T
    marginal = _Marginal(posterior.statement, posterior.model, posterior.noise, tangent)
    root = gaussian.apply_root(np.eye(posterior.size)[size:])
    near = Gaussian.from_covariance(gaussian.mean[size:], root @ root.T)
    # A part of the noise that the data can do without keeps its prior. One part for each says so from the start.
    freed = [_freed(near, np.arange(marginal.size) == index) for index in range(marginal.size)]
    parts = [near, *freed, Gaussian.standard(marginal.size)]
    noise, covers = adapted(marginal, Mixture(parts, np.full(len(parts), 1 / len(parts))), replace(run, executor=None))
    return Conditional(marginal, noise, HeavyTailed(Gaussian.standard(size))) if covers else None


def _freed(gaussian: Gaussian, free: np.ndarray) -> Gaussian:
    root = gaussian.apply_root(np.eye(len(free)))[~free]
    covariance = np.eye(len(free))
    covariance[np.ix_(~free, ~free)] = root @ root.T
    return Gaussian.from_covariance(np.where(free, 0.0, gaussian.mean), covariance)
