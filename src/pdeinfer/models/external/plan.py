"""What a user's solver is given, and how its answer becomes the values of expressions.

With `fields`, it is called as solver(parameters, points) and gives the fields at those points. Without, it is called
as solver(parameters) and gives a prediction for each row of the tables, held out or not.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pdeinfer.errors import InputError
from pdeinfer.posterior.model import Array, Constants, Observable, observables_of
from pdeinfer.posterior.prior.scalars import Unknowns
from pdeinfer.posterior.prior.transforms import Transform, namespace
from pdeinfer.problem.messages import listing
from pdeinfer.problem.statement import Statement, Unknown
from pdeinfer.symbolic import calculus
from pdeinfer.symbolic.expression import Coordinate, Field, Function, Leaf, Normal
from pdeinfer.symbolic.inputs import interpolate


class Plan:
    def __init__(self, statement: Statement) -> None:
        self.statement, self.unknowns = statement, Unknowns.of(statement)
        self.fitted = observables_of(statement.tables)
        self.cells: dict[str, tuple[Unknown, Transform, slice]] = {}
        self.size = self.unknowns.size
        for unknown in statement.functions:
            given = unknown.prior.parameters
            latents = slice(self.size, self.size + math.prod(given["shape"]))
            self.cells[unknown.name], self.size = (unknown, Transform.of(given["prior"]), latents), latents.stop
        self.rows = dict.fromkeys(statement.table_names, 0)
        for table in (*statement.tables, *statement.held_out):
            self.rows[table.name] = self.rows.get(table.name, 0) + len(table.value)

    def values(self, latent: Array) -> dict[str, Array]:
        """The unknowns in the order of the latents: scalars, then each function's cells."""
        return self.unknowns.values(latent) | {name: cell(latent[own]) for name, (_, cell, own) in self.cells.items()}

    def arguments(
        self, latent: Array, observables: Sequence[Observable], constants: Constants = None
    ) -> tuple[Any, ...]:
        values = self.values(latent)
        if namespace(latent) is np:
            values = {name: value if name in self.cells else float(value) for name, value in values.items()}
        parameters = {**self.statement.constants, **(constants or {}), **values}
        if not self.statement.fields:
            return (parameters,)
        names = self.statement.domain.names
        points = np.concatenate([np.empty((0, len(names))), *(observable.points for observable in observables)])
        return parameters, dict(zip(names, points.T.copy(), strict=True))

    def read(
        self, answer: Any, latent: Array, observables: Sequence[Observable], constants: Constants = None
    ) -> list[Array]:
        """Each observable's values."""
        xp = namespace(latent)
        ends = np.cumsum([0, *(len(observable.points) for observable in observables)])
        given = self._fields(answer, ends[-1], xp) if self.statement.fields else self._tables(answer, xp)
        parameters = {**self.statement.constants, **(constants or {}), **self.values(latent)}
        results = []
        for observable, start in zip(observables, ends, strict=False):

            def lookup(leaf: Leaf, points: np.ndarray = observable.points, start: int = start) -> Array:
                if isinstance(leaf, Normal) or (isinstance(leaf, Field) and leaf.axes):
                    raise InputError("an external model gives values, and no derivatives")
                if not isinstance(leaf, Field):
                    return self._known(leaf, points, parameters)
                if self.statement.fields:
                    return given[leaf.name][start : start + len(points)]
                return xp.append(given[leaf.name], np.nan)[self._rows_at(leaf.name, points)]

            results.append(
                xp.broadcast_to(calculus.evaluate(observable.expression, lookup, xp), len(observable.points))
            )
        return results

    def packed(self, answer: Any, observables: Sequence[Observable]) -> np.ndarray:
        """The solver's answer as one array: the tables' rows, or a row for each component of a field."""
        if not self.statement.fields:
            return np.concatenate([np.zeros(0), *self._tables(answer, np).values()])
        return np.array(list(self._fields(answer, sum(len(each.points) for each in observables), np).values()))

    def unpacked(self, packed: np.ndarray) -> Any:
        """An answer that `read` takes."""
        if not self.statement.fields:
            return packed
        rows = iter(packed)
        return {field: np.column_stack([next(rows) for _ in names]) for field, names in self._components().items()}

    def _components(self) -> dict[str, list[str]]:
        components: dict[str, list[str]] = {}
        for each in self.statement.fields:
            components.setdefault(each.name.partition("[")[0], []).append(each.name)
        return components

    def _known(self, leaf: Any, points: np.ndarray, parameters: Mapping[str, Array]) -> Array:
        domain = self.statement.domain
        coordinates = dict(zip(domain.names, points.T, strict=True))
        if not isinstance(leaf, Function):
            return (coordinates if isinstance(leaf, Coordinate) else parameters)[leaf.name]
        if leaf.name in self.statement.inputs:
            return interpolate(self.statement.inputs[leaf.name], leaf.axes, coordinates)
        unknown = self.cells[leaf.name][0]
        axes, shape = [axis for axis in domain.axes if axis.name in unknown.axes], unknown.prior.parameters["shape"]
        places = [n * (coordinates[a.name] - a.low) // (a.high - a.low) for a, n in zip(axes, shape, strict=True)]
        cell = np.ravel_multi_index([place.astype(int) for place in places], shape, mode="clip", order="F")
        return 0.0 if leaf.axes else parameters[leaf.name][cell]

    def _rows_at(self, name: str, points: np.ndarray) -> np.ndarray:
        """The table's rows at these points; -1 where it has none."""
        tables = [table for table in (*self.statement.tables, *self.statement.held_out) if table.name == name]
        for table in tables:
            if table.index is not None and np.array_equal(table.points, points):
                return table.index
        rows = {tuple(point): row for t in tables for point, row in zip(t.points, np.asarray(t.index), strict=True)}
        return np.array([rows.get(tuple(point), -1) for point in points], int)

    def _fields(self, answer: Any, count: int, xp: Any) -> dict[str, Array]:
        components = self._components()
        answer = _by_name(answer if isinstance(answer, Mapping) else {next(iter(components)): answer}, components)
        given: dict[str, Array] = {}
        for field, names in components.items():
            values = _shaped(answer[field], count, len(names), f"for the field {field}", xp)
            given |= {name: values[:, index] for index, name in enumerate(names)}
        return given

    def _tables(self, answer: Any, xp: Any) -> dict[str, Array]:
        if isinstance(answer, Mapping):
            answer = _by_name(answer, self.rows)
            return {
                name: _shaped(answer[name], n, 1, f"for the table {name}", xp)[:, 0] for name, n in self.rows.items()
            }
        counts = list(self.rows.values())
        values = _shaped(answer, sum(counts), 1, "for the tables' complete rows", xp)[:, 0]
        return dict(zip(self.rows, xp.split(values, np.cumsum(counts)[:-1]), strict=False))


def _by_name(answer: Mapping[str, Any], names: Mapping[str, Any]) -> Mapping[str, Any]:
    if missing := [name for name in names if name not in answer]:
        raise InputError(f"the external model must return a dict of {listing(names)}, and gave no {missing[0]}")
    return answer


def _shaped(values: Any, count: int, components: int, what: str, xp: Any) -> Array:
    """Nothing is broadcast, so that a wrong shape cannot pass for a fit."""
    try:
        values = xp.asarray(values, float)
    except (TypeError, ValueError):
        raise InputError(f"the external model must return numbers {what}, not {type(values).__name__}") from None
    shape = (count,) if components == 1 else (count, components)
    if values.shape not in (shape, (count, components)) and not values.size == count * components == 1:
        raise InputError(f"the external model must return the shape {shape} {what}, not {values.shape}")
    return values.reshape(count, components)
