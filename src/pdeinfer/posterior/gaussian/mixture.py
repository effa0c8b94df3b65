"""Mixtures of Gaussians, and of heavy-tailed ones as importance proposals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pdeinfer.posterior.gaussian.low_rank import Gaussian


@dataclass(frozen=True, eq=False)
class HeavyTailed:
    """A Gaussian turned into a Student t in the directions that the data inform.

    With four more degrees of freedom than directions, the tails cost about a tenth of the draws at any size.
    """

    gaussian: Gaussian

    @cached_property
    def directions(self) -> np.ndarray:
        size = len(self.gaussian.mean)
        return np.eye(size) if size <= 12 else self.gaussian.vectors[np.abs(self.gaussian.values) > 0.3]

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        white, freedom = rng.standard_normal((count, len(self.gaussian.mean))), len(self.directions) + 4
        stretch = np.sqrt(freedom / rng.chisquare(freedom, (count, 1)))
        white += ((stretch - 1) * (white @ self.directions.T)) @ self.directions
        return self.gaussian.mean + self.gaussian.apply_root(white)

    def log_density(self, latents: np.ndarray) -> np.ndarray:
        white, rank = self.gaussian.whiten(latents), len(self.directions)
        freedom, heavy = rank + 4, np.sum((white @ self.directions.T) ** 2, axis=-1)
        constant = math.lgamma((freedom + rank) / 2) - math.lgamma(freedom / 2) - rank / 2 * math.log(freedom / 2)
        tails = constant - (freedom + rank) / 2 * np.log1p(heavy / freedom)
        return tails - (np.sum(white**2, axis=-1) - heavy) / 2 - self.gaussian.log_volume


@dataclass(frozen=True, eq=False)
class Mixture:
    """A mixture of Gaussians or of Student t distributions."""

    parts: Sequence[Gaussian | HeavyTailed]
    shares: np.ndarray

    @staticmethod
    def by_evidence(gaussians: list[Gaussian]) -> "Mixture":
        """Return the mixture in which each Gaussian's share follows its marginal likelihood."""
        evidence = np.array([gaussian.log_evidence for gaussian in gaussians])
        return Mixture(gaussians, np.exp(evidence - np.logaddexp.reduce(evidence)))

    @property
    def gaussians(self) -> list[Gaussian]:
        return [part.gaussian if isinstance(part, HeavyTailed) else part for part in self.parts]

    @property
    def log_evidence(self) -> float:
        return float(np.logaddexp.reduce([gaussian.log_evidence for gaussian in self.gaussians]))

    def defensive(self) -> "Mixture":
        """Return it with heavy tails, and with no share so small that a part's mass could go unnoticed."""
        shares = 0.9 * self.shares + 0.1 / len(self.shares)
        return Mixture([HeavyTailed(gaussian) for gaussian in self.gaussians], shares)

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        counts = rng.multinomial(count, self.shares / self.shares.sum())
        return rng.permutation(np.vstack([part.sample(rng, n) for part, n in zip(self.parts, counts, strict=True)]))

    def log_density(self, latents: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce(self.log_parts(latents), axis=0)

    def log_parts(self, latents: np.ndarray) -> np.ndarray:
        """Return each part's log density times its share, shaped (part, latent vector)."""
        return np.log(self.shares)[:, None] + np.array([part.log_density(latents) for part in self.parts])
