"""Interpolation of values and their gradients between a few points: a linear trend plus a Matern-5/2 process."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, Self

import numpy as np
from scipy import linalg
from scipy.spatial.distance import cdist, pdist

from pdeinfer.posterior.model import Array

_LENGTHS = (0.7, 1.4, 3.0, 6.0, 12.0)  # over the points' typical distance
_ROUGHNESS = (1e-5, 1e-3, 1e-2)  # the share of a gradient's variance that is no guide to its neighbours
_FLOOR = 0.02  # of the mean curvature, in directions where none has been seen


@dataclass(frozen=True, eq=False)
class Kriging:
    """Values are (points, outputs), gradients (points, inputs, outputs). Distances are those of `inputs @ metric`."""

    points: np.ndarray
    metric: np.ndarray
    roughness: float

    @classmethod
    def suited_to(cls, points: np.ndarray, values: np.ndarray, gradients: np.ndarray) -> Self:
        """Lengths are short where gradients vary. Their scale has the greatest likelihood, pooled over the outputs."""
        size, varying = points.shape[1], gradients - gradients.mean(axis=0)
        variation = np.einsum("pio,pjo->ij", varying, varying)
        if not variation.trace() > 0:
            return cls(points, np.eye(size), _ROUGHNESS[0])
        shape = np.linalg.cholesky(variation / variation.trace() + _FLOOR * np.eye(size) / size)
        shape /= np.median(pdist(points @ shape))
        choices = [cls(points, shape / length, rough) for length, rough in product(_LENGTHS, _ROUGHNESS)]
        best = min(choices, key=lambda choice: choice._deviance(values, gradients))
        return cls(points, best.metric, best.roughness)

    def coefficients(self, values: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """Return the interpolant of these values and gradients, as (features, outputs)."""
        _, root, trend = self._factors()
        white = linalg.solve_triangular(root, self._stacked(values, gradients), lower=True, check_finite=False)
        linear = np.linalg.pinv(trend) @ white
        rest = linalg.solve_triangular(root, white - trend @ linear, lower=True, trans="T", check_finite=False)
        return np.vstack([rest, linear])

    def features(self, inputs: Array, xp: Any = np) -> Array:
        """(count, features): the interpolant is these times the coefficients. `xp` is NumPy or jax.numpy."""
        x = (inputs - self.points[0]) @ self.metric
        apart = x[:, None] - self._x
        reach = xp.sqrt(5 * xp.einsum("cpi,cpi->cp", apart, apart) + 1e-30)
        decay = xp.exp(-reach)
        by_gradients = ((5 / 3 * (1 + reach) * decay)[..., None] * apart).reshape(len(x), self.points.size)
        return xp.hstack([(1 + reach + reach**2 / 3) * decay, by_gradients, xp.ones((len(x), 1)), x])

    @cached_property
    def _x(self) -> np.ndarray:
        return (self.points - self.points[0]) @ self.metric

    def _feature_gradients(self, x: np.ndarray) -> np.ndarray:
        count, size = x.shape
        apart, reach = (x[:, None] - self._x).swapaxes(1, 2), 5**0.5 * cdist(x, self._x)[:, None]
        decay, identity = 5 / 3 * np.exp(-reach), np.eye(size)
        by_gradients = (-5 * decay * apart)[..., None] * apart.swapaxes(1, 2)[:, None]
        by_gradients += (decay * (1 + reach))[..., None] * identity[:, None]
        parts = -decay * (1 + reach) * apart, by_gradients, np.zeros((count, size)), np.tile(identity, (count, 1))
        return np.hstack([part.reshape(count * size, -1) for part in parts])

    def _stacked(self, values: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        return np.vstack([values, (np.linalg.inv(self.metric) @ gradients).reshape(self.points.size, values.shape[1])])

    def _factors(self) -> tuple[float, np.ndarray, np.ndarray]:
        """The log determinant in the likelihood, the covariance's root, and the trend whitened by it."""
        count, size = self.points.shape
        rows = np.vstack([self.features(self.points), self._feature_gradients(self._x)])
        covariance, trend = rows[:, : len(rows)], rows[:, len(rows) :]
        covariance[np.diag_indices(len(rows))] += self.roughness * np.repeat([1e-3, 1], [count, count * size])
        root = linalg.cholesky(covariance, lower=True, check_finite=False)
        trend = linalg.solve_triangular(root, trend, lower=True, check_finite=False)
        volume = 2 * np.log(root.diagonal()).sum() + np.linalg.slogdet(trend.T @ trend)[1]
        return volume + 2 * (count - 1) * np.linalg.slogdet(self.metric)[1], root, trend

    def _deviance(self, values: np.ndarray, gradients: np.ndarray) -> float:
        """Twice the negative restricted log likelihood, with the variance at its best."""
        volume, root, trend = self._factors()
        white = linalg.solve_triangular(root, self._stacked(values, gradients), lower=True, check_finite=False)
        rest = white - trend @ (np.linalg.pinv(trend) @ white)
        return volume + (len(trend) - trend.shape[1]) * np.log(np.sum(rest**2) + 1e-300)
