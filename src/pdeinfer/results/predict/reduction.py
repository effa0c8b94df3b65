"""A query over enough points: its value, integral, mean or extreme for each draw."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pdeinfer.posterior.model import Observable
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem.questions import Query
from pdeinfer.problem.statement import Statement
from pdeinfer.results.predict.evaluation import BATCH_VALUES, evaluate
from pdeinfer.results.predict.quadrature import Rule, rule_of

MOST_POINTS = 70_000
TOLERANCE = 0.03  # of the error, in sd of the answer


@dataclass(frozen=True, eq=False)
class Reduction:
    query: Query
    rule: Rule
    observable: Observable
    error: float = 0.0  # the estimate of it, if that is above the tolerance

    @staticmethod
    def at_level(statement: Statement, query: Query, level: int) -> "Reduction":
        rule = rule_of(statement, query, level)
        everywhere = Rule(dict(query.places), np.ones(query.count)).times(rule)
        points = points_of(statement, everywhere.coordinates, len(everywhere.weights))
        return Reduction(query, rule, Observable(query.expression, points, query.side))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """(draw, point) -> (draw, place)"""
        values, kind = values.reshape(len(values), self.query.count, -1), self.query.question.reduction
        if kind in ("max", "min"):
            return getattr(values, kind)(axis=-1)
        return values @ (self.rule.weights if kind == "integral" else self.rule.weights / self.rule.weights.sum())

    def missed(self, values: np.ndarray) -> np.ndarray:
        """How far parabolas through an extreme point and its neighbours go beyond it, as (draw, place).

        A finer grid that finds the same point again shows no change, and this error all the same.
        """
        kind, shape = self.query.question.reduction, self.rule.shape
        gain = np.zeros(len(values) * self.query.count)
        if kind in ("max", "min") and shape:
            heights = values.reshape(len(gain), -1) * (1 if kind == "max" else -1)
            rows, top = np.arange(len(gain)), heights.argmax(axis=1)
            for axis, index in enumerate(np.unravel_index(top, shape)):
                step = int(np.prod(shape[axis + 1 :])) * ((index > 0) & (index < shape[axis] - 1))
                left, right = (heights[rows, top] - heights[rows, top + side * step] for side in (-1, 1))
                gain += np.divide((left - right) ** 2, 8 * (left + right), out=0 * gain, where=left * right > 0)
        return gain.reshape(len(values), -1)


def refined(posterior: Posterior, pilot: np.ndarray, query: Query) -> Reduction:
    """The first that a finer one confirms on the latents `pilot`; else the finest, with its error."""
    coarse = Reduction.at_level(posterior.statement, query, 0)
    if not query.ranges:
        return coarse
    (before,) = evaluate(posterior, pilot, [coarse.observable], query.constants)
    for level in itertools.count(1):
        fine = Reduction.at_level(posterior.statement, query, level)
        (after,) = evaluate(posterior, pilot, [fine.observable], query.constants)
        answers, errors = fine(after), np.maximum(abs(fine(after) - coarse(before)), coarse.missed(before))
        solved = np.isfinite(errors).all(axis=1)
        if not solved.any():
            break
        allowed = TOLERANCE * answers[solved].std(axis=0) + 1e-6 * abs(answers[solved]).max(axis=0)
        if np.all(errors[solved] <= allowed):
            break
        if len(fine.observable.points) * 2 ** len(query.ranges) > MOST_POINTS:
            return replace(fine, error=errors[solved].max())
        coarse, before = fine, after
    return coarse


def reduce_all(posterior: Posterior, latents: np.ndarray, reductions: Sequence[Reduction]) -> list[np.ndarray]:
    """(draw, place) for each. They must change the same constants."""
    observables, constants = [each.observable for each in reductions], reductions[0].query.constants
    step = max(1, BATCH_VALUES // sum(len(observable.points) for observable in observables))
    parts = []
    for start in range(0, len(latents), step):
        values = evaluate(posterior, latents[start : start + step], observables, constants)
        parts.append([reduce(each) for reduce, each in zip(reductions, values, strict=True)])
    return [np.concatenate(each) for each in zip(*parts, strict=True)]


def points_of(statement: Statement, coordinates: Mapping[str, np.ndarray], count: int) -> np.ndarray:
    """A coordinate that is not given does not matter to the expression."""
    return np.column_stack([np.broadcast_to(coordinates.get(a.name, a.low), count) for a in statement.domain.axes])
