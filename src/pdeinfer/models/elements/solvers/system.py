"""The discrete equations of all stages, and their residuals and matrices for given values of the unknowns."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from pdeinfer.linalg.simd import aligned
from pdeinfer.linalg.storage import Stages
from pdeinfer.models.elements.discretisation import quadrature
from pdeinfer.models.elements.discretisation.assembly import Assembly
from pdeinfer.models.elements.discretisation.coefficients import RATES, STATES, TRAJECTORY, ProbeSite, StageSite
from pdeinfer.models.elements.discretisation.esdirk import Timeline
from pdeinfer.models.elements.discretisation.programs import Program, values_of
from pdeinfer.models.elements.discretisation.spaces import Space
from pdeinfer.models.elements.form.structure import unknowns_in, varies_along
from pdeinfer.models.elements.parameters import Variables
from pdeinfer.posterior.prior.prior import Prior
from pdeinfer.problem.statement import Side
from pdeinfer.symbolic.calculus import nodes
from pdeinfer.symbolic.expression import Call, Coordinate, Expression

type Sweep = Callable[[np.ndarray, bool], np.ndarray]


class System:
    def __init__(self, assembly: Assembly, timeline: Timeline, prior: Prior) -> None:
        self.assembly, self.timeline, self.prior, self.form = assembly, timeline, prior, assembly.form
        self.sites = [StageSite(part.patch, timeline, self.form, prior, assembly.dofs) for part in assembly.parts]
        self.tapes: dict[tuple, Any] = {}
        slopes = [slope for part in assembly.parts for slope in part.slope_expressions]
        self.varying = not self.form.is_linear or any("t" in varies_along(s, self.form.statement) for s in slopes)
        # As where only sources are unknown. Narrow bands are factored for each draw all the same, at little cost.
        known = self.form.is_linear and not any(unknowns_in(slope, self.form.statement) for slope in slopes)
        self.shares_factors = known and not assembly.storage.batched

    @cached_property
    def nodes(self) -> StageSite:
        patch = quadrature.at_nodes(self.assembly.space, None, np.zeros(self.assembly.space.size, bool))
        return StageSite(patch, self.timeline, self.form, self.prior, self.assembly.dofs)

    @cached_property
    def shared_sweep(self) -> Sweep:
        return Equations(self, {}, 1).sweeper({})

    def variables(self, trajectory: np.ndarray) -> Variables:
        """(stages, dofs, lanes), in each of the arrangements that sites read."""
        found = {STATES: _swapped(trajectory), TRAJECTORY: trajectory.reshape(-1, 1, trajectory.shape[-1])}
        if not self.timeline.steady:
            found[RATES] = _swapped(_along_stages(self.timeline.differentiation, trajectory))
        return found

    def gathered(self, weights: Variables, lanes: int) -> np.ndarray:
        """The transpose of `variables`."""
        total = aligned(self.timeline.size, self.assembly.dofs, lanes, fill=0.0)
        if TRAJECTORY in weights:
            total += weights[TRAJECTORY].reshape(total.shape)
        if STATES in weights:
            total += weights[STATES].swapaxes(0, 1)
        if RATES in weights:
            total += _along_stages(self.timeline.transposed, _swapped(weights[RATES]))
        return total


class Equations:
    """A system under given values of the unknowns. States and rates are (dofs, stages, lanes)."""

    def __init__(self, system: System, values: Variables, lanes: int) -> None:
        self.system, self.assembly, self.values, self.lanes = system, system.assembly, values, lanes
        self._fixed: dict[Program, list[Any]] = {}

    def prepared(self, program: Program, site: StageSite) -> list[Any]:
        if program not in self._fixed:
            self._fixed[program] = program.prepare(partial(site.value, variables=self.values))
        return self._fixed[program]

    def _run(self, program: Program, site: StageSite, state: Variables, stages: slice) -> list[Any]:
        fixed = [v if isinstance(v, float) or v.shape[1] == 1 else v[:, stages] for v in self.prepared(program, site)]
        return program.finish(fixed, [site.source(leaf).push(state) for leaf in program.fields])

    def load(self) -> np.ndarray:
        """The residual (stages, dofs, lanes) of a solution that is zero."""
        total = aligned(self.system.timeline.size, self.assembly.dofs, self.lanes, fill=0.0)
        for part, site in zip(self.assembly.parts, self.system.sites, strict=True):
            loads = values_of(part.loads, partial(site.value, variables=self.values)) if part.is_loaded else []
            for index, values in enumerate(loads):
                part.integrate(index, values, total.swapaxes(0, 1))
        return total

    def residual(self, state: Variables, stage: int) -> np.ndarray:
        total = np.zeros((self.assembly.dofs, 1, self.lanes))
        for part, site in zip(self.assembly.parts, self.system.sites, strict=True):
            for index, values in enumerate(self._run(part.integrands, site, state, slice(stage, stage + 1))):
                part.integrate(index, values, total)
        return total

    def matrices(self, state: Variables, stages: slice) -> tuple[np.ndarray, np.ndarray | None]:
        """dF/dU and dF/dV, at a state that is given for these stages alone."""
        assembly, pairs = self.assembly, zip(self.assembly.parts, self.system.sites, strict=True)
        slopes = [self._run(part.slopes, site, state, stages) if part.pairs else [] for part, site in pairs]
        stiffness, mass = (assembly.matrix(slopes, self.lanes, rate=rate) for rate in (False, True))
        return np.zeros((assembly.storage.size, 1, self.lanes)) if stiffness is None else stiffness, mass

    def sweeper(self, state: Variables) -> Sweep:
        """Solves with the Jacobian of all stages' equations, at a state that a linear problem may leave empty."""

        def matrices(stages: slice) -> tuple[np.ndarray, np.ndarray | None]:
            return self.matrices({key: state[key][:, stages] for key in (STATES, RATES) if key in state}, stages)

        timeline = self.system.timeline
        stages = Stages(timeline.shifts, timeline.history, timeline.influence)
        return self.assembly.storage.sweeper(matrices, stages, self.system.varying)


class Reading:
    """One expression at given places and times."""

    def __init__(self, system: System, expression: Expression, points: np.ndarray, side: Side | None) -> None:
        space = system.assembly.space
        system.form.require_readable(expression, space.element.order)
        points = _off_axis(points, expression, space)
        patch = quadrature.at_points(space, points[:, : len(space.axes)], side)
        times = np.zeros(len(points)) if system.timeline.steady else points[:, -1]
        self.site = ProbeSite(patch, times, system.timeline, system.form, system.prior, system.assembly.dofs)
        self.expression, self.count = system.form.readable(expression, side), len(points)

    def __call__(self, variables: Variables, lanes: int) -> np.ndarray:
        """(points, lanes)"""
        (values,) = values_of([self.expression], partial(self.site.value, variables=variables))
        return np.broadcast_to(values, (self.count, 1, lanes))[:, 0]


def _off_axis(points: np.ndarray, expression: Expression, space: Space) -> np.ndarray:
    """A quotient by r, as in the Laplacian, is read just beside the axis."""
    divisors = [node.arguments[1] for node in nodes(expression) if isinstance(node, Call) and node.name == "divide"]
    if Coordinate("r") not in divisors:
        return points
    radii, moved = space.vertices[..., space.axes.index("r")], points.copy()
    column = moved[:, space.axes.index("r")]
    column[column == 0] = radii[radii > 0].min() / 10
    return moved


def _swapped(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array.swapaxes(0, 1))


def _along_stages(matrix: Any, trajectory: np.ndarray) -> np.ndarray:
    return (matrix @ trajectory.reshape(len(trajectory), -1)).reshape(trajectory.shape)
