"""Gaussians in latent space as the prior plus a low-rank update, and the Laplace approximation in that form."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from scipy import linalg

from pdeinfer.errors import InferenceError, InputError
from pdeinfer.posterior.gaussian.curvature import leading_eigenpairs
from pdeinfer.posterior.gaussian.gauss_newton import affords_jacobian
from pdeinfer.posterior.gaussian.marginal_noise import NoiseFit
from pdeinfer.posterior.gaussian.mode import Mode
from pdeinfer.posterior.posterior import Posterior

type Hessian = Literal["gauss-newton", "full", "bfgs"]

_DENSE_PRODUCTS = 300  # a Jacobian that takes no more products is as cheap as a search for its range
_FLATTEST = -0.9  # short of the mode, the full Hessian may not be positive


@dataclass(frozen=True, eq=False)
class Gaussian:
    """N(mean, (I + V' diag(values) V)^-1), where V holds the orthonormal `vectors` as rows."""

    mean: np.ndarray
    vectors: np.ndarray
    values: np.ndarray
    log_evidence: float = np.nan

    @classmethod
    def standard(cls, size: int) -> Self:
        """Return the prior."""
        return cls(np.zeros(size), np.zeros((0, size)), np.zeros(0))

    @classmethod
    def from_covariance(cls, mean: np.ndarray, covariance: np.ndarray, basis: np.ndarray | None = None) -> Self:
        """Return the Gaussian with `covariance` in the orthonormal rows of `basis`, and the prior's elsewhere."""
        variances, vectors = np.linalg.eigh(covariance)
        values = 1 / np.maximum(variances, 1e-15 * variances.max(initial=1e-200)) - 1
        return cls(mean, vectors.T if basis is None else vectors.T @ basis, values)

    @property
    def log_volume(self) -> float:
        """Half the log determinant of the covariance."""
        return -float(np.log1p(self.values).sum()) / 2

    def apply_root(self, white: np.ndarray) -> np.ndarray:
        """The covariance's symmetric root: standard normal vectors (..., size) become deviations from the mean."""
        return self._stretch(white, -0.5)

    def axes(self, count: int) -> np.ndarray:
        """Return as rows one sd along each of a set of uncorrelated directions of the first `count` latents."""
        return np.linalg.qr(self.apply_root(np.eye(count, len(self.mean))).T, "r")

    def whiten(self, latents: np.ndarray) -> np.ndarray:
        """The inverse of `mean + apply_root(white)`."""
        return self._stretch(latents - self.mean, 0.5)

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return draws, one a row."""
        return self.mean + self.apply_root(rng.standard_normal((count, len(self.mean))))

    def log_density(self, latents: np.ndarray) -> np.ndarray:
        """Return it without the factor (2 pi)^(-size/2), which `Posterior.log_density` leaves out too."""
        return -np.sum(self.whiten(latents) ** 2, axis=-1) / 2 - self.log_volume

    def variance(self, indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the marginal variances of these latents."""
        shares = self.vectors[:, indices] ** 2
        uninformed = np.maximum(1 - shares.sum(axis=0), 0.0) if len(self.values) < len(self.mean) else 0.0
        return uninformed + 1 / (1 + self.values) @ shares

    def covariance(self, indices: np.ndarray | slice) -> np.ndarray:
        """Return the covariance of these latents."""
        root = self.apply_root((np.arange(len(self.mean))[indices, None] == np.arange(len(self.mean))).astype(float))
        return root @ root.T

    def with_marginal(self, indices: np.ndarray, mean: np.ndarray, covariance: np.ndarray) -> Self:
        """Return the Gaussian with these moments of some latents, and the same conditional of the others."""
        chosen = (np.arange(len(self.mean)) == indices[:, None]).astype(float)
        basis, cross = linalg.orth(np.vstack([self.vectors, chosen]).T).T, self._stretch(chosen, -1)
        regression = np.linalg.solve(cross[:, indices], cross)
        gain = regression @ basis.T
        joint = self._stretch(basis, -1) @ basis.T + gain.T @ (covariance - cross[:, indices]) @ gain
        return self.from_covariance(self.mean + (mean - self.mean[indices]) @ regression, joint, basis)

    def _stretch(self, vectors: np.ndarray, power: float) -> np.ndarray:
        return vectors + (vectors @ self.vectors.T * ((1 + self.values) ** power - 1)) @ self.vectors


def laplace(
    posterior: Posterior,
    mode: Mode,
    rank: int | None = None,
    hessian: Hessian = "gauss-newton",
    stop: Callable[[], bool] = lambda: False,
) -> Gaussian:
    """The Gaussian at `mode`. Without a `rank`, it keeps every direction that the data inform."""
    if hessian == "bfgs":
        vectors, values = _from_secants(mode)
    else:
        local, noise = mode.local, posterior.split(mode.latent)[1]
        products = min(_DENSE_PRODUCTS, 3 * rank) if rank else _DENSE_PRODUCTS
        dense = affords_jacobian(posterior, local.linear, products)
        probe = local.jacobian if dense else local.linear.vjp(np.ones((1, len(local.linear.value))))
        if not np.isfinite(probe).all():
            raise InferenceError("the model's derivatives are not finite where the search for the mode ended")
        if dense and hessian == "gauss-newton":
            values, vectors = local.dense(noise).spectrum()
        else:
            product = local.hessian(noise, full=hessian == "full")
            values, vectors = leading_eigenpairs(product, posterior.model.size, rank, stop)
        values, vectors = np.maximum(values[:rank], _FLATTEST), vectors[:rank]
        if len(noise):
            root, drift = NoiseFit(local, np.zeros(posterior.size), dense).root_precision(noise)
            vectors, values = _join_noise(vectors, values, root, drift)
    return Gaussian(mode.latent, vectors, values, log_evidence=-mode.potential - float(np.log1p(values).sum()) / 2)


def _from_secants(mode: Mode) -> tuple[np.ndarray, np.ndarray]:
    if mode.inverse_hessian is None:
        raise InputError('hessian = "bfgs" needs optimiser = "bfgs"')
    moves, first = np.reshape(mode.inverse_hessian.pairs, (-1, len(mode.latent))), mode.inverse_hessian.vectors
    basis = np.linalg.qr((moves if first is None else np.vstack([first, moves])).T)[0].T
    gaussian = Gaussian.from_covariance(mode.latent, mode.inverse_hessian(basis) @ basis.T, basis)
    return gaussian.vectors, gaussian.values


def _join_noise(
    vectors: np.ndarray, values: np.ndarray, noise_root: np.ndarray, drift: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The joint precision's eigenpairs, where the model's block is centred on a mode that drifts with the noise."""
    stiffness = np.sqrt(1 + values)
    root = linalg.block_diag(np.diag(stiffness), noise_root)
    root[: len(values), len(values) :] = -stiffness[:, None] * (vectors @ drift.T)
    basis = linalg.block_diag(vectors, np.eye(len(noise_root)))
    _, singular, rotation = linalg.svd(root)
    return rotation @ basis, singular**2 - 1
