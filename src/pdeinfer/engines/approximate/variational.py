"""The Gaussian families of `vi`, as one form: a diagonal scale, then a triangular map in a few directions."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg

from pdeinfer.posterior.gaussian.low_rank import Gaussian


@dataclass(frozen=True, eq=False)
class Scaling:
    """Fixed units, taken from the Laplace approximation, in which every parameter starts at 0 and matters at 1."""

    laplace: Gaussian
    vectors: np.ndarray  # the directions with a full covariance: none for mean field
    stretch: np.ndarray  # the sd in each of them
    scale: np.ndarray  # each latent's conditional sd once those directions are whitened
    rigid: bool  # whether the mean moves in units of `scale`, as the Laplace covariance holds only nearby

    @classmethod
    def of(cls, laplace: Gaussian, rank: int, *, rigid: bool) -> Self:
        """Return the units for a family with a full covariance in `rank` directions."""
        order = np.argsort(-np.abs(laplace.values))
        vectors, values = laplace.vectors[order], laplace.values[order]
        scale = (1 + values[rank:] @ vectors[rank:] ** 2) ** -0.5
        if rank >= len(laplace.mean) > len(values):
            vectors = np.vstack([vectors, np.linalg.qr(vectors.T, mode="complete")[0].T[len(values) :]])
            values = np.append(values, np.zeros(len(vectors) - len(values)))
        return cls(laplace, vectors[:rank], (1 + values[:rank]) ** -0.5, scale, rigid)

    @property
    def parameter_count(self) -> int:
        return 2 * len(self.scale) + len(self.stretch) ** 2

    def move(self, shift: np.ndarray) -> np.ndarray:
        """Map a shift of the mean from these units to latents."""
        return self.scale * shift if self.rigid else self.laplace.apply_root(shift)


class Variational:
    """The member of the family with these `parameters`: the mean's shift, the log scales, and the triangle."""

    def __init__(self, scaling: Scaling, parameters: np.ndarray) -> None:
        size, rank = len(scaling.scale), len(scaling.stretch)
        shift, log_scale, square = np.split(parameters, [size, 2 * size])
        square = square.reshape(rank, rank)
        self.scaling = scaling
        self.mean = scaling.laplace.mean + scaling.move(shift)
        self.scale = scaling.scale * np.exp(log_scale)
        self.triangle = np.tril(square, -1) / np.sqrt(max(rank, 1)) + np.diag(np.exp(square.diagonal()))

    @cached_property
    def log_volume(self) -> float:
        return float(np.log(self.scale).sum() + np.log(self.scaling.stretch * self.triangle.diagonal()).sum())

    def draw(self, white: np.ndarray) -> np.ndarray:
        """Map standard normal vectors to draws."""
        scaled, vectors = self.scale * white, self.scaling.vectors
        inside = scaled @ vectors.T
        return self.mean + scaled + (inside @ self.triangle.T * self.scaling.stretch - inside) @ vectors

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self.draw(rng.standard_normal((count, len(self.mean))))

    def log_density(self, latents: np.ndarray) -> np.ndarray:
        offsets, vectors = latents - self.mean, self.scaling.vectors
        inside = offsets @ vectors.T
        scaled = offsets + (self._solve(inside / self.scaling.stretch, "N") - inside) @ vectors
        return -np.sum((scaled / self.scale) ** 2, axis=-1) / 2 - self.log_volume

    def gradient(self, white: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """Return the gradient of the KL divergence, from the potential's `gradients` at `draw(white)`.

        The entropy is differentiated along the draws too, so the noise vanishes where the family is exact.
        """
        scaling, vectors = self.scaling, self.scaling.vectors
        own = white / self.scale
        inside = own @ vectors.T
        gradients = gradients - own - (self._solve(inside, "T") / scaling.stretch - inside) @ vectors
        along, scaled = gradients @ vectors.T, self.scale * white
        by_scale = (gradients + (along * scaling.stretch @ self.triangle - along) @ vectors) * scaled
        square = (along * scaling.stretch).T @ (scaled @ vectors.T) / len(white)
        square = np.tril(square, -1) / np.sqrt(max(len(square), 1)) + np.diag((square * self.triangle).diagonal())
        return np.concatenate([scaling.move(gradients.mean(axis=0)), by_scale.mean(axis=0), square.ravel()])

    def _solve(self, vectors: np.ndarray, trans: str) -> np.ndarray:
        if not len(self.triangle):
            return vectors
        return linalg.solve_triangular(self.triangle, vectors.T, trans, lower=True, check_finite=False).T
