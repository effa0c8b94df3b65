"""Monotone maps from a standard normal score to a value with a stated prior."""

import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree import static

from pdeinfer.posterior.model import Array
from pdeinfer.posterior.pytree import PyTree
from pdeinfer.problem.statement import Prior

_SCORES = np.linspace(-8, 8, 513)
_STEP = float(_SCORES[1] - _SCORES[0])


def namespace(*arrays: Any) -> Any:
    """jax.numpy if any array or tracer in these pytrees is JAX's, else NumPy, which compiles nothing."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arrays)) else np


def special(xp: Any) -> Any:
    return importlib.import_module("scipy.special" if xp is np else "jax.scipy.special")


class Transform(PyTree):
    """value = outer(shift + scale * inner(score)), elementwise, where `outer` is the identity or `exp`.

    `inner` is the identity, the normal distribution function, or a spline through the family's quantiles.
    """

    shift: Array
    scale: Array
    knots: Array  # the spline's values and slopes at `_SCORES`, on the scale of `inner`'s link
    inner: str = static()
    exponential: bool = static()

    @staticmethod
    def of(prior: Prior) -> "Transform":
        given, knots = prior.parameters, None
        match prior.family:
            case "Normal":
                shift, scale, inner = given["mean"], given["sd"], "identity"
            case "LogNormal":
                shift, scale, inner = given["mu"], given["sigma"], "identity"
            case "Uniform":
                shift, scale, inner = given["low"], given["high"] - given["low"], "ndtr"
            case "LogUniform":
                shift, scale, inner = math.log(given["low"]), math.log(given["high"] / given["low"]), "ndtr"
            case _:
                shift, scale, inner, knots = _tabulated(prior)
        logarithmic = prior.family in ("LogNormal", "LogUniform")
        return Transform(np.asarray(shift, float), np.asarray(scale, float), knots, inner, logarithmic)

    def __call__(self, score: Array) -> Array:
        xp = namespace(self, score)
        score = xp.asarray(score)
        dtype = xp.result_type(score, 0.0)
        inner = score
        if self.inner == "ndtr":
            inner = special(xp).ndtr(score)
        elif self.knots is not None:
            link = special(xp).expit if self.inner == "expit" else getattr(xp, self.inner)
            inner = link(_spline(xp.asarray(self.knots, dtype), score, xp))
        value = xp.asarray(self.shift, dtype) + xp.asarray(self.scale, dtype) * inner
        return xp.exp(value) if self.exponential else value

    def inverse(self, value: Array) -> np.ndarray:
        """The score of a value; not finite outside the prior's support."""
        with np.errstate(all="ignore"):
            outer = np.log(value) if self.exponential else np.asarray(value, float)
            inner = (outer - np.asarray(self.shift)) / np.asarray(self.scale)
            if self.knots is None:
                return special(np).ndtri(inner) if self.inner == "ndtr" else inner
            knots, linked = np.asarray(self.knots), _unlinked(self.inner, inner)
            direction = np.sign(knots[1][0])
            score = np.interp(direction * linked, direction * knots[0], _SCORES)
            for _ in range(4):
                score = score + (linked - _spline(knots, score, np)) / np.interp(score, _SCORES, knots[1])
            return score


def _unlinked(link: str, value: np.ndarray) -> np.ndarray:
    return {"exp": np.log, "sinh": np.arcsinh, "expit": special(np).logit}[link](value)


def _spline(knots: Array, score: Array, xp: Any) -> Array:
    """Cubic Hermite interpolation, continued as a straight line."""
    inside = xp.where(xp.abs(score) <= 8, score, xp.where(score > 0, 8, -8).astype(knots.dtype))
    position = (inside + 8) / _STEP
    cell = xp.minimum(xp.floor(position), len(_SCORES) - 2)
    t, index = position - cell, cell.astype(int)
    low, rise = knots[0][index], knots[0][index + 1] - knots[0][index]
    first, last = knots[1][index] * _STEP, knots[1][index + 1] * _STEP
    cubic = low + t * (first + t * (3 * rise - 2 * first - last + t * (first + last - 2 * rise)))
    return cubic + (score - inside) * xp.where(score > 0, knots[1][-1], knots[1][0])


def _tabulated(prior: Prior) -> tuple[float, float, str, np.ndarray]:
    """JAX has no quantile function for most families, so SciPy's is tabulated on a scale where it is nearly linear."""
    from scipy.interpolate import PchipInterpolator

    from pdeinfer.problem.priors import distribution

    law = distribution(prior)
    low, high = map(float, law.support())
    tail = special(np).ndtr(-np.abs(_SCORES))
    quantiles = np.where(_SCORES < 0, law.ppf(tail), law.isf(tail))
    width = float(law.ppf(0.75) - law.ppf(0.25))
    if math.isfinite(low) and math.isfinite(high):
        shift, scale, link = low, high - low, "expit"
    elif math.isfinite(low) or math.isfinite(high):
        shift, scale, link = (low, width, "exp") if math.isfinite(low) else (high, -width, "exp")
    else:
        shift, scale, link = float(law.median()), width, "sinh"
    inner = (quantiles - shift) / scale
    with np.errstate(all="ignore"):
        linked = _unlinked(link, inner)
    # Rounding blurs the quantiles that crowd against a bound; past the last sharp one the spline runs straight.
    sharp = np.isfinite(linked) & (np.minimum(quantiles - low, high - quantiles) > 1e-9 * np.abs(quantiles))
    curve, within = PchipInterpolator(_SCORES[sharp], linked[sharp]), np.clip(_SCORES, *_SCORES[sharp][[0, -1]])
    slopes = curve(within, 1)
    return shift, scale, link, np.stack([curve(within) + (_SCORES - within) * slopes, slopes])
