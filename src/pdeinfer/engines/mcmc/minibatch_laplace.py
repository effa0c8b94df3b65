"""The Laplace approximation on all rows of a batched posterior, with the curvature taken from some of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from pdeinfer.posterior.gaussian.curvature import Curvature
from pdeinfer.posterior.gaussian.gauss_newton import Local
from pdeinfer.posterior.gaussian.least_squares import Fit, minimise
from pdeinfer.posterior.gaussian.low_rank import Gaussian
from pdeinfer.posterior.minibatches import Batched
from pdeinfer.posterior.posterior import Posterior

_GRAM_WORK = 2e10  # rows * latents^2
_MOST_BATCHES = 40


@dataclass
class _Known(Curvature):
    gaussian: Gaussian

    def step(self, residual: np.ndarray, offset: np.ndarray, shift: float) -> tuple[np.ndarray, float]:
        white = self.gaussian.apply_root(offset)
        return -self.gaussian.apply_root(white), -float(white @ white)


def batched_laplace(posterior: Batched, start: np.ndarray, stop: Callable[[], bool]) -> Gaussian:
    """Return the Laplace approximation, by Newton steps with all rows' gradient and some rows' Hessian."""

    def linearise(latent: np.ndarray) -> Fit:
        potential, gradient = posterior.potential_and_gradient(latent)
        misfit = potential - latent @ latent / 2
        return Fit(np.zeros(0), lambda: _Known(_gaussian(posterior, latent)), misfit, lambda: gradient - latent)

    found = minimise(linearise, start, tolerance=0.05, iterations=15, stop=stop)
    assert isinstance(found.fit.curvature, _Known)
    return replace(found.fit.curvature.gaussian, mean=found.latent)


def _gaussian(posterior: Batched, latent: np.ndarray) -> Gaussian:
    affordable = _GRAM_WORK / (posterior.batch_rows * posterior.size**2)
    used = int(np.clip(affordable, 1, min(posterior.count, _MOST_BATCHES)))
    sampled = sum(_hessian(posterior.batch(index), latent) for index in range(used))
    values, vectors = np.linalg.eigh(_hessian(posterior.rest, latent) + posterior.count / used * sampled)
    return Gaussian(latent, vectors.T[values > 1e-4], values[values > 1e-4])


def _hessian(part: Posterior, latent: np.ndarray) -> np.ndarray:
    """Of the misfit: Gauss-Newton in the model's block, and by differences in the noise block."""
    coefficients, noise = part.split(latent)
    local = Local(part, coefficients)
    jacobian = local.dense(noise).matrix
    gradients = [
        part.misfit_and_slopes(local.linear.value, noise + step)[2]
        for step in 1e-4 * np.eye(len(noise) + 1, len(noise))
    ]
    hessian = (np.array(gradients)[:-1] - gradients[-1]) / 1e-4
    values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
    return linalg.block_diag(jacobian.T @ jacobian, vectors * np.abs(values) @ vectors.T)
