"""The noise parameters' own posterior, with the linearised model integrated out.

At the joint mode, a model that can interpolate the data would have no noise at all. Integrating first avoids that.
Without a dense Jacobian there is no determinant to integrate with, and the model's block is held fixed.
"""

from dataclasses import dataclass

import numpy as np

from pdeinfer.posterior.gaussian.bfgs import bfgs
from pdeinfer.posterior.gaussian.gauss_newton import Local
from pdeinfer.posterior.gaussian.linear import LinearGaussian


@dataclass
class NoiseFit:
    """The marginal posterior of the noise latents, about the linearisation `local`."""

    local: Local
    centre: np.ndarray  # of the whole latent vector's prior
    integrate: bool

    def best(self, start: np.ndarray, tolerance: float) -> tuple[np.ndarray, float]:
        """The mode, and how much lower the potential is there than at `start`."""
        found = bfgs(self.potential_and_gradient, start, tolerance=tolerance, iterations=50)
        return found.point, self._potential(start)[0] - found.value

    def potential_and_gradient(self, noise: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the negative log marginal posterior, and its gradient."""
        potential, gradient, volume = self._potential(noise)
        if self.integrate and np.isfinite(potential):
            beside = [self.local.dense(noise + step).log_determinant() / 2 for step in 1e-3 * np.eye(len(noise))]
            gradient = gradient + (np.array(beside) - volume) / 1e-3
        return potential, gradient

    def root_precision(self, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """R with R'R the noise block's precision, and how the model's mode moves with each noise latent (one a row)."""
        beside = noise + 1e-2 * np.eye(len(noise))
        hessian = np.array([self.potential_and_gradient(each)[1] for each in beside])
        hessian = (hessian - self.potential_and_gradient(noise)[1]) / 1e-2
        values, vectors = np.linalg.eigh(np.nan_to_num(hessian + hessian.T) / 2)
        drift = (np.array([self._step(each)[0] for each in beside]) - self._step(noise)[0]) / 1e-2
        return (vectors * np.sqrt(np.maximum(values, 0.5))).T, drift

    def _step(self, noise: np.ndarray) -> tuple[np.ndarray, float]:
        """To the linearised model's mode under `noise`; and half the log determinant of the precision there."""
        local = self.local
        if not self.integrate:
            return np.zeros_like(local.coefficients), 0.0
        fit = local.fit(noise)
        if not np.isfinite(fit.misfit):
            return np.zeros_like(local.coefficients), np.inf
        value = np.asarray(local.linear.value, float)
        offset = local.coefficients - local.posterior.split(self.centre)[0] + fit.extra_gradient
        given = LinearGaussian(local.posterior.noise, noise, value, local.jacobian, reference=value, offset=offset)
        return given.mean, -float(given.log_volume)

    def _potential(self, noise: np.ndarray) -> tuple[float, np.ndarray, float]:
        """The potential, its gradient but for the determinant's part, and that part."""
        local = self.local
        step, volume = self._step(noise)
        predicted = local.linear.value + (local.jacobian @ step if self.integrate else 0.0)
        misfit, _, by_noise = local.posterior.misfit_and_slopes(predicted, noise)
        offset = np.concatenate([local.coefficients + step, noise]) - self.centre
        return misfit + volume + offset @ offset / 2, by_noise + local.posterior.split(offset)[1], volume
