"""Predictions from stored draws: values at points, integrals, extremes and the chances of passing a threshold."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pdeinfer.errors import InputError
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.model import Observable
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem import questions
from pdeinfer.problem.questions import Query
from pdeinfer.problem_file import Problem
from pdeinfer.results import summary
from pdeinfer.results.predict.evaluation import SOLVED_DRAWS, needs_model, needs_solves
from pdeinfer.results.predict.new_sensors import with_model_error
from pdeinfer.results.predict.reduction import Reduction, reduce_all, refined
from pdeinfer.results.store import groups

PILOT_DRAWS = 6
CHEAP_VALUES = 2_000_000  # draws times points


@dataclass(frozen=True, eq=False)
class Answer:
    query: Query
    values: xr.DataArray  # (chain, draw, place)
    checks: list[Check]
    widened: np.ndarray | None = None  # (2, place): the 95% interval with the model's error

    def figures(self) -> list[summary.Record]:
        return [self._at(place) for place in range(self.query.count)]

    def _at(self, place: int) -> summary.Record:
        values = self.values.values[..., place]
        where = {axis: at[place] for axis, at in self.query.places.items()}
        chances = [_chance(values, self.query, side) for side in self.query.thresholds if np.isfinite(values).sum() > 1]
        figures = summary.figures_of(values[np.isfinite(values)])
        if self.widened is not None:
            figures |= zip(summary.WIDENED, self.widened[:, place], strict=True)
        return figures | {"unit": self.query.unit, "at": where, "chances": chances}


def _chance(values: np.ndarray, query: Query, side: str) -> summary.Record:
    """With Wilson's 95% interval for the Monte Carlo error, from the effective number of draws."""
    threshold, finite = query.thresholds[side], np.isfinite(values)
    share = np.mean((values > threshold if side == "above" else values < threshold)[finite])
    weight = 1.96**2 / _effective_count(values[finite])
    middle, half = share + weight / 2, np.sqrt(weight * share * (1 - share) + weight**2 / 4)
    low, high = (middle - half) / (1 + weight), (middle + half) / (1 + weight)
    event = f"{side} {threshold:g} {query.unit or ''}".strip()
    return {"event": event, "probability": share, "low": max(low, 0), "high": min(high, 1)}


def _effective_count(values: np.ndarray) -> float:
    """By batch means."""
    batches = np.array([batch.mean() for batch in np.array_split(values, min(20, len(values)))])
    return min(len(values), len(batches) * values.var() / batches.var()) if batches.var() else len(values)


@dataclass(frozen=True, eq=False)
class Batch:
    """Queries that share their draws and their constants, and so their solves."""

    latents: xr.DataArray
    reductions: list[Reduction]

    @property
    def observables(self) -> list[Observable]:
        return [reduction.observable for reduction in self.reductions]

    def answers(self, posterior: Posterior, values: Sequence[np.ndarray] | None = None) -> Iterator[Answer]:
        """`values` are those of `observables`, if they are at hand."""
        latents, flat = self.latents, self.latents.values.reshape(-1, posterior.size)
        if values is None:
            reduced = reduce_all(posterior, flat, self.reductions)
        else:
            reduced = [reduce(each) for reduce, each in zip(self.reductions, values, strict=True)]
        samples = {"chain": latents["chain"], "draw": latents["draw"]}
        for reduction, each in zip(self.reductions, reduced, strict=True):
            shaped = xr.DataArray(each.reshape(*latents.shape[:2], -1), samples, ("chain", "draw", "place"))
            pointwise = reduction.query.question.reduction == "value" and np.isfinite(each).sum(axis=0).min() > 1
            widened = with_model_error(posterior, reduction.observable, each, flat) if pointwise else None
            yield Answer(reduction.query, shaped, list(_doubts(reduction.query, each, reduction.error)), widened)


def batches_of(
    posterior: Posterior, latents: xr.DataArray, queries: Sequence[Query], draws: int | None = None
) -> Iterator[Batch]:
    alike: dict[tuple[Any, ...], list[Query]] = {}
    for query in queries:
        alike.setdefault((needs_model(query.expression), *sorted(query.constants.items())), []).append(query)
    flat = latents.values.reshape(-1, posterior.size)
    pilot = flat[groups.spread(len(flat), PILOT_DRAWS)]
    for (modelled, *_), group in alike.items():
        reductions = [refined(posterior, pilot, query) for query in group]
        costly = modelled and sum(len(each.observable.points) for each in reductions) * len(flat) > CHEAP_VALUES
        yield Batch(
            chosen(posterior, latents, modelled, SOLVED_DRAWS if costly and draws is None else draws), reductions
        )


def in_order(answers: Iterable[Answer], queries: Sequence[Query]) -> list[Answer]:
    return sorted(answers, key=lambda answer: queries.index(answer.query))


def chosen(posterior: Posterior, latents: xr.DataArray, modelled: bool, draws: int | None) -> xr.DataArray:
    """As many of the stored draws as are asked for, or as are cheap."""
    if draws is not None and draws < 1:
        raise InputError("the number of draws must be positive")
    if draws is None and modelled and needs_solves(posterior):
        draws = SOLVED_DRAWS
    return latents if draws is None else latents.isel(draw=groups.thinned(latents.shape, draws))


def _doubts(query: Query, values: np.ndarray, error: float) -> Iterator[Check]:
    name, failed = f"prediction {query.name}", np.mean(~np.isfinite(values))
    if failed:
        detail = f"{failed:.1%} of the draws have no finite value, and are left out"
        yield Check(name, False, detail, "Check that it is defined at these places and under these constants.", "note")
    if error:
        detail = f"with the most points allowed, its error is still about {error:.2g} {query.unit or ''}"
        yield Check(name, False, detail.strip(), "Split `over` at the feature that is hard to resolve.", "note")


def as_dataset(answers: Sequence[Answer]) -> xr.Dataset:
    """Answers made from fewer draws than others are NaN at the rest."""
    variables = []
    for answer in answers:
        query, values = answer.query, answer.values
        if query.count == 1:
            values = values.isel(place=0)
        else:
            places = {f"{query.name}_{axis}": ("place", at) for axis, at in query.places.items()}
            values = values.assign_coords(places).rename(place=f"{query.name}_place")
        variables.append(values.rename(query.name).assign_attrs(groups.units(query.unit)))
    return xr.merge(variables, join="outer", compat="no_conflicts", combine_attrs="drop_conflicts").drop_attrs(
        deep=False
    )


@dataclass(frozen=True, eq=False)
class Predictions:
    """What `Result.ask` gives."""

    answers: list[Answer]

    @property
    def draws(self) -> xr.Dataset:
        return as_dataset(self.answers)

    @property
    def checks(self) -> list[Check]:
        return [check for answer in self.answers for check in answer.checks]

    def to_dict(self) -> dict[str, list[summary.Record]]:
        """As under "predictions" in summary.json."""
        return summary.plain({answer.query.name: answer.figures() for answer in self.answers})

    def summary(self) -> pd.DataFrame:
        """A row for each prediction and place, with the probabilities of being `above` and `below`."""
        rows = [
            {"name": name, **each["at"], **{key: each[key] for key in (*summary.FIGURES, "unit")}}
            | {key: each[key] for key in summary.WIDENED if key in each}
            | {chance["event"].split()[0]: chance["probability"] for chance in each["chances"]}
            for name, figures in self.to_dict().items()
            for each in figures
        ]
        return pd.DataFrame(rows).set_index("name")

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().to_html()


def ask(
    problem: Problem,
    posterior: Posterior,
    latents: xr.DataArray,
    asked: Mapping[str, Any] | None,
    constants: Mapping[str, Any],
    draws: int | None,
) -> Predictions:
    stated = questions.own_questions(problem) if asked is None else problem.replace(predict=dict(asked)).predict
    changed = {
        name: each.model_copy(update={"constants": each.constants | dict(constants)}) for name, each in stated.items()
    }
    queries = questions.queries_of(problem, changed)
    if not queries:
        raise InputError("there is nothing to predict: the problem has no [predict] section, and no question was given")
    batches = batches_of(posterior, latents, queries, draws)
    return Predictions(in_order((each for batch in batches for each in batch.answers(posterior)), queries))
