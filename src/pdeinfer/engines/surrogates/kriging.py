"""Interpolation of values and their gradients between a few points: a linear trend plus a Matern-5/2 process."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
from scipy import linalg
from scipy.spatial.distance import cdist, pdist

from pdeinfer.posterior.model import Array

_LENGTHS = (0.7, 1.4, 3.0, 6.0, 12.0)  # over the points' typical distance
_ROUGHNESS = (1e-5, 1e-3, 1e-2)  # the share of a gradient's variance that is no guide to its neighbours
_MOST_SEARCHED = 2500  # values and gradients of one output, on which those two are chosen
_FLOOR = 0.02  # of the mean curvature, in directions where none has been seen
_RATES, _CAUTION, _FEWEST_WARPED = np.linspace(-1.5, 1.5, 31), 0.7, 12  # of warps; the share that is taken; points


@dataclass(frozen=True, eq=False)
class Kriging:
    """Values are (points, outputs), gradients (points, inputs, outputs).

    Each input z is warped to (exp(rate z) - 1) / rate, about the first point: a Box-Cox transform of what it is the
    logarithm of. Distances are those of the warped inputs times `metric`.
    """

    points: np.ndarray
    metric: np.ndarray
    roughness: float
    rates: np.ndarray | float = 0.0

    @classmethod
    def suited_to(cls, points: np.ndarray, values: np.ndarray, gradients: np.ndarray) -> Self:
        """Lengths are short where gradients vary. Their scale has the greatest likelihood, pooled over the outputs."""
        size = points.shape[1]
        plain = cls(points, np.eye(size), _ROUGHNESS[0], _rates(points - points[0], gradients))
        varying = gradients / plain._slopes
        varying -= varying.mean(axis=0)
        variation = np.einsum("pio,pjo->ij", varying, varying)
        if not variation.trace() > 0:
            return plain
        shape = np.linalg.cholesky(variation / variation.trace() + _FLOOR * np.eye(size) / size)
        shape /= np.median(pdist(plain._x @ shape))

        some = np.linspace(0, len(points) - 1, min(len(points), max(_MOST_SEARCHED // (1 + size), 9))).astype(int)

        @cache
        def deviance(length: float, roughness: float) -> float:
            return cls(points[some], shape / length, roughness, plain.rates)._deviance(values[some], gradients[some])

        best = _LENGTHS[2], _ROUGHNESS[1]
        while (better := min(_beside(*best), key=lambda each: deviance(*each))) != best:
            best = better
        return replace(plain, metric=shape / best[0], roughness=best[1])

    def coefficients(self, values: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """Return the interpolant of these values and gradients, as (features, outputs)."""
        _, root, trend = self._factors
        white = linalg.solve_triangular(root, self._stacked(values, gradients), lower=True, check_finite=False)
        linear = np.linalg.pinv(trend) @ white
        rest = linalg.solve_triangular(root, white - trend @ linear, lower=True, trans="T", check_finite=False)
        return np.vstack([rest, linear])

    def features(self, inputs: Array, xp: Any = np) -> Array:
        """(count, features): the interpolant is these times the coefficients. `xp` is NumPy or jax.numpy."""
        x = self._placed(inputs, xp)
        apart = x[:, None] - self._x
        reach = xp.sqrt(5 * xp.einsum("cpi,cpi->cp", apart, apart) + 1e-30)
        decay = xp.exp(-reach)
        by_gradients = ((5 / 3 * (1 + reach) * decay)[..., None] * apart).reshape(len(x), self.points.size)
        return xp.hstack([_matern(reach, decay), by_gradients, xp.ones((len(x), 1)), x])

    def covariance(self, inputs: np.ndarray) -> np.ndarray:
        """Return that of the interpolant's errors at these inputs, up to a factor."""
        _, root, trend = self._factors
        features, x = self.features(inputs), self._placed(inputs)
        white = linalg.solve_triangular(root, features[:, : len(root)].T, lower=True, check_finite=False)
        untold = features[:, len(root) :].T - trend.T @ white  # of the trend
        reach = 5**0.5 * cdist(x, x)
        prior = _matern(reach, np.exp(-reach))
        return prior - white.T @ white + untold.T @ np.linalg.pinv(trend.T @ trend, hermitian=True) @ untold

    def _placed(self, inputs: Array, xp: Any = np) -> Array:
        rates = np.where(self.rates, self.rates, 1e-12)
        return xp.expm1(rates * (inputs - self.points[0])) / rates @ self.metric

    @cached_property
    def _x(self) -> np.ndarray:
        return self._placed(self.points)

    @property
    def _slopes(self) -> np.ndarray:
        """Of the warps, (points, inputs, 1)."""
        return np.exp(self.rates * (self.points - self.points[0]))[..., None]

    def _feature_gradients(self, x: np.ndarray) -> np.ndarray:
        count, size = x.shape
        apart, reach = (x[:, None] - self._x).swapaxes(1, 2), 5**0.5 * cdist(x, self._x)[:, None]
        decay, identity = 5 / 3 * np.exp(-reach), np.eye(size)
        by_gradients = (-5 * decay * apart)[..., None] * apart.swapaxes(1, 2)[:, None]
        by_gradients += (decay * (1 + reach))[..., None] * identity[:, None]
        parts = -decay * (1 + reach) * apart, by_gradients, np.zeros((count, size)), np.tile(identity, (count, 1))
        return np.hstack([part.reshape(count * size, -1) for part in parts])

    def _stacked(self, values: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        by_x = np.linalg.inv(self.metric) @ (gradients / self._slopes)
        return np.vstack([values, by_x.reshape(self.points.size, values.shape[1])])

    @cached_property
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
        volume, root, trend = self._factors
        white = linalg.solve_triangular(root, self._stacked(values, gradients), lower=True, check_finite=False)
        rest = white - trend @ (np.linalg.pinv(trend) @ white)
        return volume + (len(trend) - trend.shape[1]) * np.log(np.sum(rest**2) + 1e-300)


def _matern(reach: Array, decay: Array) -> Array:
    return (1 + reach + reach**2 / 3) * decay


def _rates(points: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """For each input, that of the exponential which its gradients follow best."""
    curves = np.exp(_RATES[:, None, None] * points)
    explained = np.sum(np.einsum("rpi,pio->rio", curves, gradients) ** 2, axis=2) / np.sum(curves**2, axis=1)
    return _CAUTION * _RATES[explained.argmax(axis=0)] * explained.any(axis=0) * (len(points) >= _FEWEST_WARPED)


def _beside(length: float, roughness: float) -> list[tuple[float, float]]:
    """This choice, and those one step from it."""
    i, j = _LENGTHS.index(length), _ROUGHNESS.index(roughness)
    lengths, others = _LENGTHS[max(i - 1, 0) : i + 2], _ROUGHNESS[max(j - 1, 0) : j + 2]
    return [(length, roughness), *((each, roughness) for each in lengths), *((length, each) for each in others)]
