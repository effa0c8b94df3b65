"""`Result.predict`: draws of an expression at any points."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from pdeinfer.errors import InputError
from pdeinfer.posterior.model import Observable
from pdeinfer.posterior.outputs import output_grid
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem import questions
from pdeinfer.problem.domain import side_named, side_position
from pdeinfer.problem.statement import Statement
from pdeinfer.problem_file import Problem
from pdeinfer.results.predict.evaluation import evaluate, needs_model
from pdeinfer.results.predict.prediction import chosen
from pdeinfer.results.predict.reduction import points_of
from pdeinfer.results.store import groups

MOST_VALUES = 250_000_000


def at_points(
    problem: Problem,
    posterior: Posterior,
    latents: xr.DataArray,
    text: str,
    stated: Mapping[str, Any],
    *,
    constants: Mapping[str, Any],
    unit: str | None,
    on: str | None,
    grid: bool,
    draws: int | None,
) -> xr.DataArray:
    statement = problem.statement
    side = None if on is None else side_named(statement.domain, on)
    quantities = problem.quantity(text, unit, side)
    changed = questions.changed_constants(problem, constants)
    given = questions.coordinates_in(statement, stated)
    questions.require_inside(statement, {} if grid else questions.together(given), side)
    if side and side.axis:
        given[side.axis] = np.asarray(side_position(statement.domain, side))
    expressions = [quantity.expression for quantity in quantities]
    places = _places(statement, given, questions.axes_of(statement, *expressions), grid)
    latents = chosen(posterior, latents, any(map(needs_model, expressions)), draws)
    shape = (*latents.shape[:2], *places.sizes.values())
    if np.prod(shape, dtype=float) * len(quantities) > MOST_VALUES:
        raise InputError(f"that is more than {MOST_VALUES:,} values: ask for fewer points, or for fewer `draws`")
    columns = {str(axis): at.variable.set_dims(places.sizes).values.ravel() for axis, at in places.items()}
    points = points_of(statement, columns, int(np.prod(shape[2:])))
    observables = [Observable(expression, points, side) for expression in expressions]
    values = evaluate(posterior, latents.values.reshape(-1, latents.shape[-1]), observables, changed)
    answer = xr.DataArray(
        np.stack(values, axis=-1).reshape(*shape, -1),
        {"chain": latents["chain"], "draw": latents["draw"], **places},
        ("chain", "draw", *places.sizes, "component"),
        name=text,
        attrs=groups.units(quantities[0].unit),
    )
    return answer if len(quantities) > 1 else answer.isel(component=0)


def _places(statement: Statement, given: dict[str, np.ndarray], needed: Sequence[str], grid: bool) -> xr.Coordinates:
    lists = {axis: at for axis, at in given.items() if at.ndim}
    pointwise = questions.together(lists) if len(lists) > 1 and not grid else {}
    variables = {}
    for axis in statement.domain.axes:
        name, units = axis.name, groups.units(axis.unit)
        if name in pointwise:
            variables[name] = xr.Variable("point", pointwise[name], units)
        elif name in given and name not in lists:
            variables[name] = xr.Variable((), given[name], units)
        elif name in lists or name in needed:
            variables[name] = xr.Variable(
                name, lists[name].ravel() if name in lists else output_grid(statement)[name], units
            )
    return xr.Coordinates(variables)
