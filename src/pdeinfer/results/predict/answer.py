"""The draws that answer one question, with their numerical error and its tolerance."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import xarray as xr

from pdeinfer.posterior.checks import Check
from pdeinfer.problem.questions import Query
from pdeinfer.results import summary
from pdeinfer.results.predict.reduction import Reduction

_OF_VALUE = 0.002
_ZERO = 1e-6  # of an expression's size over the domain: no solver tells a smaller answer from zero
_MOST_UNDEFINED = 0.01  # of the draws


def distance(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the rms difference over draws: zero where neither has a value, and infinite where only one has."""
    differences = np.where(np.isfinite(values) | np.isfinite(others), values - others, 0.0)
    return np.nan_to_num(np.sqrt(np.mean(differences**2, axis=0)), nan=np.inf, posinf=np.inf)


def _quantiles(values: np.ndarray, levels: list[float]) -> np.ndarray:
    """Of each place's finite draws, or zero. `np.nanquantile` would loop over the places."""
    finite = np.isfinite(values)
    ranks = np.round(np.outer(levels, finite.sum(axis=0) - 1)).astype(int)
    return np.nan_to_num(np.take_along_axis(np.sort(np.where(finite, values, np.nan), axis=0), ranks, axis=0))


@dataclass(frozen=True, eq=False)
class Answer:
    """A query's values (draw, place), chain after chain."""

    reduction: Reduction
    values: np.ndarray
    draws: np.ndarray  # the numbers of those that each chain gives
    error: np.ndarray | None = None  # of the discretisation at each place, where there is one to estimate
    of_sd: float = 0.1  # the share of its sd that the error may reach
    scale: float = 0.0  # the answer that the expression's size over the domain would give
    pooled: bool = False  # whether the places are judged together, as a picture of a field
    doubt: str = ""  # any other reason not to rely on it
    advice: str = ""
    notes: tuple[Check, ...] = ()
    widened: np.ndarray | None = None  # (2, place): the 95% interval with the model's error

    @property
    def query(self) -> Query:
        return self.reduction.query

    @property
    def is_asked(self) -> bool:
        """False for a figure that the model offers by itself, whose error is shown and does not decide on trust."""
        return self.query.name not in self.reduction.statement.integrals

    @property
    def shaped(self) -> xr.DataArray:
        """The values over chain, draw and place."""
        values = self.values.reshape(-1, len(self.draws), self.query.count)
        return xr.DataArray(values, {"chain": np.arange(len(values)), "draw": self.draws}, ("chain", "draw", "place"))

    @cached_property
    def _quartiles(self) -> np.ndarray:
        return _quantiles(self.values, [0.25, 0.5, 0.75])

    @cached_property
    def _sd(self) -> np.ndarray:
        """The interquartile range stands for it where heavy tails would inflate it."""
        return np.fmin(self.values.std(axis=0), (self._quartiles[2] - self._quartiles[0]) / 1.35)

    def excess(self, error: np.ndarray, values: np.ndarray | None = None, zero: float = _ZERO) -> np.ndarray:
        """Return `error` over the tolerance at each place, for an answer the size of `values` if they are given.

        An answer below `zero` times the scale need only be known to be so.
        """
        size = abs(self._quartiles[1] if values is None else _quantiles(values, [0.5])[0])
        floor = zero * self.scale * (size <= zero * self.scale) + 1e-300
        tolerance = np.max([self.of_sd * self._sd, _OF_VALUE * size, floor], axis=0)
        if self.pooled:
            return np.full(len(tolerance), np.sqrt(np.mean(error**2)) / (np.sqrt(np.mean(tolerance**2)) + 1e-300))
        return error / tolerance

    @cached_property
    def total_error(self) -> np.ndarray:
        """Of the discretisation and the quadrature, at each place."""
        return np.zeros(self.query.count) + self.reduction.error + (0.0 if self.error is None else self.error)

    @cached_property
    def _undefined(self) -> np.ndarray:
        """The share of draws at each place. A picture may reach beyond a mesh."""
        shares = np.mean(~np.isfinite(self.values), axis=0)
        return shares * (shares < 1) if self.pooled and shares.min() < 1 else shares

    @cached_property
    def resolved(self) -> np.ndarray:
        """Whether the answer can be relied on, at each place."""
        return (self.excess(self.total_error) <= 1) & (self._undefined <= _MOST_UNDEFINED) & (not self.doubt)

    def checks(self) -> Iterator[Check]:
        """Yield what is amiss. It decides on trust if the answer is not resolved, and else is a note."""
        name, error = summary.PREDICTION + self.query.name, self.total_error
        excess = self.excess(error, zero=0.0 if self.resolved.all() else _ZERO)
        amount = f"{error[excess.argmax()]:.2g} {self.query.unit or ''}".strip()
        yield from (replace(note, name=name) for note in self.notes)
        if self.doubt:
            yield Check(name, False, self.doubt, self.advice)
            return
        if undefined := self._undefined.max():
            detail = f"{undefined:.1%} of the draws have no finite value, and are left out"
            advice = "Check that it is defined at these places and under these constants."
            yield Check(name, False, detail, advice, "trusted" if undefined > _MOST_UNDEFINED else "note")
        if not self.is_asked:
            return
        if not self.excess(error).max() <= 1:
            limit = f"over {self.of_sd} of its sd and {_OF_VALUE:.1%} of its value"
            detail = f"its error is still about {amount}, {limit}" if error.max() < np.inf else "its error is unknown"
            advice = "Split `over` at the feature that is hard to resolve." if self.reduction.error else self.advice
            yield Check(name, False, detail, advice)
        elif excess.max() > 1 and error[excess.argmax()] > 1e-12 * self.scale:
            yield Check(name, False, f"it is near zero, and known only to within {amount}", verdict="note")

    def figures(self) -> list[summary.Record]:
        """Return the entry of summary.json for each place."""
        return [self._at(place) for place in range(self.query.count)]

    def _at(self, place: int) -> summary.Record:
        values = self.values[np.isfinite(self.values[:, place]), place]
        figures = summary.figures_of(values)
        if self.widened is not None:
            figures |= zip(summary.WIDENED, self.widened[:, place], strict=True)
        return figures | {
            "unit": self.query.unit,
            "at": {axis: at[place] for axis, at in self.query.places.items()},
            "chances": [_chance(values, self.query, side) for side in self.query.thresholds if len(values) > 1],
            "error": None if self.error is None and not self.reduction.error else self.total_error[place],
            "resolved": self.resolved[place],
        }


def _chance(values: np.ndarray, query: Query, side: str) -> summary.Record:
    """With Wilson's 95% interval for the Monte Carlo error, from the effective number of draws by batch means."""
    threshold = query.thresholds[side]
    share = np.mean(values > threshold if side == "above" else values < threshold)
    batches = np.array([batch.mean() for batch in np.array_split(values, min(20, len(values)))])
    count = min(len(values), len(batches) * values.var() / batches.var()) if batches.var() else len(values)
    weight = 1.96**2 / count
    middle, half = share + weight / 2, np.sqrt(weight * share * (1 - share) + weight**2 / 4)
    low, high = (middle - half) / (1 + weight), (middle + half) / (1 + weight)
    event = f"{side} {threshold:g} {query.unit or ''}".strip()
    return {"event": event, "probability": share, "low": max(low, 0), "high": min(high, 1)}
