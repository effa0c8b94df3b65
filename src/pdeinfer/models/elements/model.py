"""The finite-element model at one resolution."""

import math
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import cache, cached_property, partial
from typing import Any, Self

import numpy as np

from pdeinfer.errors import InputError
from pdeinfer.mesh.mesh import Mesh
from pdeinfer.models.elements.discretisation.assembly import Assembly
from pdeinfer.models.elements.discretisation.coefficients import TRAJECTORY
from pdeinfer.models.elements.discretisation.grading import graded
from pdeinfer.models.elements.discretisation.resolution import (
    Resolution,
    element_order,
    mesh_lines,
    space_axes,
    stated_cells,
    time_steps,
)
from pdeinfer.models.elements.discretisation.spaces import Box, Unstructured
from pdeinfer.models.elements.form.structure import fields_in
from pdeinfer.models.elements.form.weak import Form
from pdeinfer.models.elements.parameters import Variables, as_variables
from pdeinfer.models.elements.solvers.adjoint import Sensitivity
from pdeinfer.models.elements.solvers.batches import in_columns, lanes_for
from pdeinfer.models.elements.solvers.forward import solve
from pdeinfer.models.elements.solvers.system import Equations, Reading, System
from pdeinfer.models.elements.solvers.tape import can_march
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.model import Constants, ForwardModel, Linearization, Observable, Observables, Product, Traits
from pdeinfer.posterior.prior.prior import Prior
from pdeinfer.problem.settings.elements import ElementsSettings

# By the number of space axes.
MOST_DOFS = (100, 200_000, 1_500_000, 300_000)
MOST_VALUES = 100_000_000  # nodal values over all stages
_TIGHT, _LOOSE = 1e-10, 1e-6  # Newton's tolerance for a few draws, as in an optimiser, and for a sample
_FEW_DRAWS = 16  # up to so many are solved tightly
_CHEAP_JACOBIAN, _FEW_COLUMNS = 2e7, 128  # solves in blocks cost a fraction of those of conjugate gradients
_KEPT_READINGS, _KEPT_TRAJECTORIES, _KEPT_VALUES = 16, 256, 3e7


class Elements(ForwardModel):
    """Finite elements in space and ESDIRK steps in time, with discrete tangents and adjoints."""

    def __init__(self, form: Form, settings: ElementsSettings, resolution: Resolution) -> None:
        """Lays the discretisation out, and leaves building it to its first use."""
        self.form, self.statement, self.settings, self.resolution = form, form.statement, settings, resolution
        self.axes = space_axes(form)
        self.order = element_order(form, settings, resolution.space)
        self.lines = [] if self.statement.domain.mesh else mesh_lines(form, settings, resolution)
        self.timeline = time_steps(form, settings, resolution.time)
        self.centre: np.ndarray | None = None  # a typical latent vector: the mode, once it is known
        self._readings: dict[tuple, Reading] = {}
        self._trajectories: dict[tuple, np.ndarray] = {}  # of tight solves, which refinement and interpolation repeat

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker builds its own matrices."""
        return type(self), (self.form, self.settings, self.resolution), {"centre": self.centre}

    def at(self, resolution: Resolution) -> Self:
        """Return the same problem at another resolution."""
        other = type(self)(self.form, self.settings, resolution)
        other.centre_on(self.centre)
        return other

    @cached_property
    def mesh(self) -> Mesh | None:
        return self.statement.domain.mesh and graded(self.form, self.resolution.layers)

    @cached_property
    def nodal_values(self) -> int:
        """At one time; on a mesh, an estimate."""
        if mesh := self.mesh:
            return len(self.form.fields) * len(mesh.points) * self.order ** len(self.axes)
        return len(self.form.fields) * math.prod((len(cuts) - 1) * self.order + 1 for cuts in self.lines)

    @property
    def too_large(self) -> bool:
        return self.nodal_values > MOST_DOFS[len(self.axes)] or self.nodal_values * self.timeline.size > MOST_VALUES

    @cached_property
    def prior(self) -> Prior:
        stated = stated_cells(self.form, self.settings)
        return Prior.of(self.statement, self.mesh, stated, self.resolution.functions)

    @property
    def size(self) -> int:
        return self.prior.size

    @cached_property
    def assembly(self) -> Assembly:
        if self.too_large:
            raise InputError(
                f"model: the elements have {self.nodal_values:,} nodal values at {self.timeline.size:,} stages; "
                f"the limits are {MOST_DOFS[len(self.axes)]:,} at a time and {MOST_VALUES:,} in all"
            )
        mesh, stated = self.mesh, self.statement.domain.mesh
        space = Unstructured(self.axes, mesh, self.order, stated) if mesh else Box(self.axes, self.lines, self.order)
        return Assembly(self.form, space, self.timeline.size)

    @cached_property
    def whole(self) -> System:
        return System(self.assembly, self.timeline, self.prior)

    @cached_property
    def fitted(self) -> System:
        """Ends with the last fitted row."""
        if self.timeline.steady or not len(self.statement.measured_at("t")):
            return self.whole
        shorter = self.timeline.until(
            max((table.points[:, -1].max() for table in self.statement.tables), default=np.inf)
        )
        return self.whole if shorter is self.timeline else System(self.assembly, shorter, self.prior)

    @cached_property
    def tables(self) -> list[Reading]:
        return [Reading(self.fitted, table.expression, table.points, table.side) for table in self.statement.tables]

    @cached_property
    def rows(self) -> int:
        return sum(len(table.value) for table in self.statement.tables)

    def centre_on(self, latent: np.ndarray | None) -> None:
        """Take `latent` as typical: a steady nonlinear solve starts from its solution."""
        self.centre = latent
        self.__dict__.pop("_anchor", None)

    @cached_property
    def _anchor(self) -> np.ndarray | None:
        if self.form.is_linear or not self.timeline.steady or self.centre is None:
            return None
        with np.errstate(all="ignore"):
            state = solve(self._equations(self.whole, self.centre[:, None]), _LOOSE, None)[0][0, :, 0]
        return state if np.isfinite(state).all() else None

    def _equations(self, system: System, columns: np.ndarray) -> Equations:
        return Equations(system, as_variables(self.prior, self.prior.flat(columns.T)), columns.shape[1])

    def trajectory(self, latent: np.ndarray) -> np.ndarray:
        """(stages, dofs)"""
        with np.errstate(all="ignore"):
            return solve(self._equations(self.whole, latent[:, None]), _TIGHT, self._anchor)[0][..., 0]

    def _footprint(self, system: System) -> int:
        return system.timeline.size * max(self.assembly.dofs, self.assembly.points)

    def _solved(self, system: System, readings: Sequence[Reading], tolerance: float, latents: np.ndarray) -> np.ndarray:
        count, needs_solution = sum(reading.count for reading in readings), _need_solution(readings)

        def read(columns: np.ndarray) -> np.ndarray:
            equations = self._equations(system, columns)
            if not needs_solution:
                return _values(readings, equations.values, columns.shape[1])
            trajectory = self._trajectories.get((system, columns.tobytes()))
            if trajectory is None:
                trajectory = solve(equations, tolerance, self._anchor)[0]
                self._keep(system, columns, trajectory, tolerance)
            return _solved_values(readings, equations, trajectory)

        matrices = self.assembly.storage.size * (system.timeline.size if system.varying and self.form.is_linear else 1)
        entries = max(self._footprint(system), 0 if system.shares_factors else matrices, count)
        lanes = lanes_for(entries, 2e5 if self.form.is_linear or can_march(system) else 2e6)
        one_by_one = needs_solution and not self.assembly.storage.batched and not system.shares_factors
        return in_columns(read, np.asarray(latents, float), 1 if one_by_one else lanes, count)

    def _keep(self, system: System, columns: np.ndarray, trajectory: np.ndarray, tolerance: float) -> None:
        """Only what a solve would give again to the last bit, and only where it is costly."""
        if tolerance == _TIGHT and self._anchor is None and not self.assembly.storage.batched:
            room = min(_KEPT_TRAJECTORIES, _KEPT_VALUES // trajectory.size)
            kept = self._trajectories if len(self._trajectories) < room else {}
            self._trajectories = kept | {(system, columns.tobytes()): trajectory}

    @property
    def traits(self) -> Traits:
        work = self.nodal_values * self.timeline.size * max(len(self.axes), 1) ** 4
        return Traits("elements", work=work, batched=len(self.axes) < 2, start=self.centre, thread_safe=True)

    def linearize(self, latent: np.ndarray, observables: Observables = None) -> Linearization:
        system, readings = self._operators(observables)
        column = np.array(latent, float)[:, None]
        with np.errstate(all="ignore"):
            equations = self._equations(system, column)
            trajectory, sweep = solve(equations, _TIGHT, self._anchor)
            self._keep(system, column, trajectory, _TIGHT)
            value = _solved_values(readings, equations, trajectory)[:, 0]
        rows = len(value)
        sensitivity = cache(partial(Sensitivity, equations, readings, column, trajectory, sweep))
        lanes = lanes_for(self._footprint(system), 2e5)

        if self.size < 4 and not self.assembly.storage.batched:  # most of a vector would be padding
            lanes = 1

        def jvp(tangents: np.ndarray) -> np.ndarray:
            return in_columns(lambda columns: sensitivity().jvp(columns), tangents, lanes, rows)

        def vjp(weights: np.ndarray) -> np.ndarray:
            return in_columns(lambda columns: sensitivity().vjp(columns), weights, lanes, self.size)

        def jacobian() -> np.ndarray:
            return jvp(np.eye(self.size)).T if self.size <= rows else vjp(np.eye(rows))

        def hessian(weights: np.ndarray, metric: Product) -> Product:
            with np.errstate(all="ignore"):
                product = sensitivity().hessian(np.asarray(weights)[:, None], lambda columns: metric(columns.T).T)
            return partial(in_columns, product, lanes=lanes, width=self.size)

        count = min(self.size, rows)
        cheap = count <= _FEW_COLUMNS or count * self._footprint(system) <= _CHEAP_JACOBIAN
        return Linearization(value, jvp, vjp, jacobian if cheap else None, hessian)

    def observe(self, latents: np.ndarray, observables: Observables = None, constants: Constants = None) -> np.ndarray:
        if constants:
            return self.with_constants(constants).observe(latents, observables)
        return self._solved(*self._operators(observables), _TIGHT if len(latents) <= _FEW_DRAWS else _LOOSE, latents)

    def with_constants(self, constants: Constants) -> Self:
        if not constants:
            return self
        changed = replace(self.statement, constants={**self.statement.constants, **constants})
        other = type(self)(replace(self.form, statement=changed), self.settings, self.resolution)
        other.centre_on(self.centre)
        return other

    def _operators(self, observables: Observables) -> tuple[System, list[Reading]]:
        if observables is None:
            return self.fitted, self.tables
        ends = self.fitted.timeline.edges
        early = not len(ends) or all(
            observable.points[:, -1].max(initial=ends[0]) <= ends[-1] for observable in observables
        )
        system = self.fitted if early else self.whole
        return system, [self._reading(system, observable) for observable in observables if len(observable.points)]

    def _reading(self, system: System, observable: Observable) -> Reading:
        points = np.asarray(observable.points, float)
        key = system, observable.expression, observable.side, points.tobytes()
        if (reading := self._readings.get(key)) is None:
            if len(self._readings) >= _KEPT_READINGS:
                self._readings = {}
            reading = self._readings[key] = Reading(system, observable.expression, points, observable.side)
        return reading

    def checks(self, latents: np.ndarray) -> list[Check]:
        detail = "not estimated: with refine = false the discrete equations are the model"
        return [] if self.settings.refine else [Check("discretisation", True, detail, verdict="note")]

    def describe(self) -> dict[str, Any]:
        mesh, statement = self.mesh, self.statement
        described: dict[str, Any] = {
            "order": self.order,
            "cells": len(mesh.cells) if mesh else math.prod(len(cuts) - 1 for cuts in self.lines),
            "nodal values": self.assembly.dofs,
        }
        if not self.timeline.steady:
            described["time steps"] = len(self.timeline.restarts)
        for axis, cuts in zip(self.axes, self.lines, strict=False):
            if math.isinf(axis.high):
                described[f"cut-off in {axis.name}"] = float(cuts[-1])
        for function in statement.functions:
            described[function.name] = f"{function.prior.text}, {self.prior.functions[function.name].size} coefficients"
        return described

    def state(self) -> dict[str, np.ndarray]:
        centres = np.zeros((0, self.size)) if self.centre is None else self.centre[None]
        return {"resolution": np.array(astuple(self.resolution)), "centres": centres}


def _need_solution(readings: Sequence[Reading]) -> bool:
    return bool(fields_in(*(reading.expression for reading in readings)))


def _values(readings: Sequence[Reading], variables: Variables, lanes: int) -> np.ndarray:
    return np.concatenate([np.zeros((0, lanes)), *(reading(variables, lanes) for reading in readings)])


def _solved_values(readings: Sequence[Reading], equations: Equations, trajectory: np.ndarray) -> np.ndarray:
    variables = equations.values | {TRAJECTORY: trajectory.reshape(-1, 1, equations.lanes)}
    values = _values(readings, variables, equations.lanes)
    values[:, ~np.isfinite(trajectory[-1]).all(axis=0)] = np.nan
    return values
