"""The Gaussian posterior of a model's affine stand-in, with the noise fitted as for any other model."""

from dataclasses import dataclass, replace

import numpy as np

from pdeinfer.errors import InferenceError
from pdeinfer.posterior.gaussian.curvature import DenseJacobian
from pdeinfer.posterior.gaussian.low_rank import Gaussian, laplace
from pdeinfer.posterior.gaussian.mode import find_mode
from pdeinfer.posterior.model import Linearization, Observables, Traits, Wrapper
from pdeinfer.posterior.posterior import Posterior


@dataclass(frozen=True, eq=False)
class Affine(Wrapper):
    """A model whose fitted rows are taken to be offset + matrix @ latent."""

    offset: np.ndarray
    matrix: np.ndarray

    @property
    def traits(self) -> Traits:
        return Traits(self.model.traits.name)

    @property
    def size(self) -> int:
        return self.matrix.shape[1]

    def linearize(self, latent: np.ndarray, observables: Observables = None) -> Linearization:
        return Linearization.dense(self.offset + latent @ self.matrix.T, lambda: self.matrix)


def affine_gaussian(
    posterior: Posterior, offset: np.ndarray, matrix: np.ndarray, noise: np.ndarray | None = None
) -> Gaussian:
    """With the predictions `offset + matrix @ latent`. The fit of the noise block starts from `noise`."""
    affine = replace(posterior, model=Affine(posterior.model, offset, matrix))
    start = np.concatenate([np.zeros(matrix.shape[1]), np.zeros(posterior.noise.size) if noise is None else noise])
    return laplace(affine, find_mode(affine, start, tolerance=1e-3))


def gaussian_at_noise(posterior: Posterior, offset: np.ndarray, matrix: np.ndarray, noise: np.ndarray) -> Gaussian:
    """Of the model's block alone, with the noise block held: one linear solve, where fitting the noise takes many."""
    observed = posterior.noise.observed
    jacobian = DenseJacobian(np.asarray(posterior.noise.whiten(matrix.T, observed, noise)).T)
    if not np.isfinite(jacobian.gram).all():
        raise InferenceError(f"the {posterior.model.traits.name} model has no finite derivatives at its fit")
    values, vectors = jacobian.spectrum()
    pull = np.asarray(posterior.noise.whiten(observed - offset, observed, noise)) @ jacobian.matrix
    mean = (vectors @ pull / (1 + values)) @ vectors
    height = float(posterior.noise.misfit(offset + matrix @ mean, noise)) + mean @ mean / 2
    return Gaussian(mean, vectors, values, -height - float(np.log1p(values).sum()) / 2)
