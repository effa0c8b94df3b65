"""The mantle's flow on one mesh: parameters in, readings and their derivatives out."""

import logging
from collections import deque
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from pdeinfer.errors import InputError
from pdeinfer.linalg.parallel import allreduce
from pdeinfer.models.mantle.layout import ReadingLayout
from pdeinfer.models.mantle.meshing import mesh_of, refusing
from pdeinfer.models.mantle.observations import Observation, ObservationOperator
from pdeinfer.models.mantle.physics import Medium, Physics
from pdeinfer.models.mantle.structure import Structure
from pdeinfer.stokes import Flow, FreeSlip, Options, Solution, Stokes
from pdeinfer.stokes.solvers.linear import Schur

log = logging.getLogger(__name__)

# Of the residual. Newton's last step must be small too, so velocities are better than this.
TOLERANCE = {2: 1e-5, 3: 1e-4}
DERIVATIVE_TOLERANCE = {2: 1e-5, 3: 1e-3}
SCHUR: dict[int, Schur] = {2: "auto", 3: "mass"}  # on cells of uniform rock, four times as fast as BFBT
KEPT_NUMBERS = 5e7  # in earlier flows, on each rank


class MantleFlow:
    """Its cells are halved `refine` times. Below zero they are doubled, and the weak zones widen with them."""

    def __init__(self, layout: ReadingLayout, refine: int = 0, tolerance: float | None = None) -> None:
        earth = layout.earth
        dim, structure = earth.geometry.dim, Structure(earth, 2.0 ** max(-refine, 0))
        self.earth, self.options = earth, Options(rtol=tolerance or TOLERANCE[dim], schur=SCHUR[dim])
        self.derivative_tolerance = tolerance or DERIVATIVE_TOLERANCE[dim]
        with refusing():
            self.stokes = Stokes(mesh_of(structure, 2.0**-refine), FreeSlip())
        self.medium = Medium(structure, self.stokes)
        self.operator = ObservationOperator(layout, self.stokes, self.medium)
        for name in self.operator.empty()[:1] if refine >= 0 else ():
            raise InputError(f"mantle: {name} is read from a place too small for the mesh; enlarge it, or refine")
        kept = max(int(KEPT_NUMBERS * self.stokes.mesh.comm.size / self.stokes.unknowns), 1)
        self._earlier: deque[tuple[np.ndarray, Flow]] = deque(maxlen=kept)
        self.solves = 0

    def solve(self, values: Mapping[str, float], guess: Flow | None = None) -> "SolvedFlow":
        """From `guess`, else from the nearest earlier flow. `values` has every parameter, in its usual unit."""
        physics, place = Physics(self.medium, values), self._place(values)
        if guess is None and self._earlier:
            guess = min(self._earlier, key=lambda earlier: np.linalg.norm(earlier[0] - place))[1]
        for start in (guess, None)[guess is None :]:
            solution = self.stokes.solve(physics.law, physics.force, guess=start, options=self.options)
            self.solves += 1
            log.info("%d unknowns: %s", self.stokes.unknowns, solution.report)
            if solution.converged:
                self._earlier.append((place, solution.flow))
                break
        return SolvedFlow(self, physics, solution)

    def _place(self, values: Mapping[str, float]) -> np.ndarray:
        """Logarithms, weighted by about how much each changes the viscosity."""
        weights = {"n": 4.0, "E": 3.0, "slab_buoyancy": 3.0}
        return np.array([weights.get(name, 1.0) * np.log(values[name]) for name in self.earth.parameters])


class SolvedFlow:
    """If `solution` did not converge, all else raises `SolveError`. Derivatives are by each parameter's logarithm."""

    def __init__(self, mantle: MantleFlow, physics: Physics, solution: Solution) -> None:
        self.mantle, self.physics, self.solution = mantle, physics, solution

    @cached_property
    def _observation(self) -> Observation:
        return Observation(self.mantle.operator, self.solution.flow, self.physics.viscosity)

    @property
    def readings(self) -> np.ndarray:
        return self._observation.values

    def tangents(self, changes: np.ndarray) -> np.ndarray:
        """(count, parameters) -> (count, readings), by one linear solve each."""
        physics, rate, names = self.physics, self._observation.rate, list(self.mantle.earth.parameters)
        regimes, tangents = physics.regimes(rate), []
        for change in changes:
            log_viscosity, force = np.zeros(rate.shape), np.zeros(physics.force.shape)
            for index in np.flatnonzero(change):
                log_viscosity += change[index] * physics.viscosity_by(names[index], rate, regimes)
                force += change[index] * physics.force_by(names[index])
            response = self.solution.sensitivity(log_viscosity, force, rtol=self.mantle.derivative_tolerance)
            tangents.append(self._observation.tangent(response, log_viscosity))
        return np.reshape(tangents, (len(changes), len(self.readings)))

    def gradient(self, weights: np.ndarray) -> np.ndarray:
        """Of `weights` times the readings, by one adjoint solve."""
        physics, rate = self.physics, self._observation.rate
        functional, direct = self._observation.adjoint(weights)
        by_viscosity, by_force = self.solution.gradient(functional, rtol=self.mantle.derivative_tolerance)
        regimes, by_viscosity = physics.regimes(rate), by_viscosity + direct
        parts = [
            np.sum(by_viscosity * physics.viscosity_by(name, rate, regimes)) + np.sum(by_force * physics.force_by(name))
            for name in self.mantle.earth.parameters
        ]
        return allreduce(self.solution.mesh.comm, parts)
