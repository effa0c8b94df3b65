"""Flows on one mesh: a viscosity and a force in, readings and their derivatives out."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, Protocol, Self

import numpy as np

from pdeinfer.errors import InputError
from pdeinfer.linalg.parallel import allreduce
from pdeinfer.stokes import Flow, Functional, Law, Options, Solution, Stokes

log = logging.getLogger(__name__)

KEPT_NUMBERS = 5e7  # in earlier flows, on each rank


@contextmanager
def refusing(place: str) -> Iterator[None]:
    """Turn a mesh that is too large for the memory into an `InputError` at this key."""
    try:
        yield
    except MemoryError as error:
        raise InputError(f"{place}: {error}") from None


class Physics(Protocol):
    """A viscosity and a force at the quadrature points. Changes of log viscosity are at a fixed strain rate."""

    @property
    def law(self) -> Law | np.ndarray:
        """The viscosity."""

    @property
    def force(self) -> np.ndarray:
        """The body force."""

    def changes(self, flow: Flow, directions: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the changes of the log viscosity and the force along each row of (count, parameters)."""

    def gradient(self, flow: Flow, by_viscosity: np.ndarray, by_force: np.ndarray) -> np.ndarray:
        """Return this rank's share of the transpose of `changes`."""


class Observation(Protocol):
    """The readings of one flow."""

    values: np.ndarray

    def tangent(self, change: Flow, log_viscosity: np.ndarray) -> np.ndarray:
        """Return the change of the readings with the flow and the log viscosity."""

    def adjoint(self, weights: np.ndarray) -> tuple[Functional, np.ndarray | float]:
        """The transpose of `tangent`."""


class FlowSolver:
    """Starts each solve from the nearest earlier flow."""

    def __init__(self, stokes: Stokes, options: Options, derivative_tolerance: float) -> None:
        self.stokes, self.options, self.derivative_tolerance = stokes, options, derivative_tolerance
        kept = max(int(KEPT_NUMBERS * stokes.mesh.comm.size / stokes.unknowns), 1)
        # With the log of a nonlinear viscosity, which gives the flow's stress.
        self._earlier: deque[tuple[np.ndarray, Flow, np.ndarray | None]] = deque(maxlen=kept)
        self._recent: list | deque = self._earlier  # which new flows join
        self.solves = 0

    @contextmanager
    def side_by_side(self) -> Iterator[None]:
        """Solves in this context start from none of each other, so that they do not depend on their order."""
        self._recent = []
        try:
            yield
        finally:
            self._earlier += sorted(self._recent, key=lambda recent: recent[0].tolist())
            self._recent = self._earlier

    def solution(
        self, physics: Physics, place: np.ndarray, guess: Flow | None, settled: Callable[[Flow], bool] | None = None
    ) -> Solution:
        """From `guess`, else from the flow whose `place` among the parameters was nearest, else from rest."""
        law, stress = physics.law, None
        if guess is None and self._earlier:
            _, guess, logs = min(self._earlier, key=lambda earlier: np.linalg.norm(earlier[0] - place))
            stress = None if logs is None else 2 * np.exp(logs, dtype=float)[..., None, None] * guess.strain_rate
        solve = partial(self.stokes.solve, law, physics.force, options=self.options, settled=settled)
        for start, its_stress in [(guess, stress), (None, None)][guess is None :]:
            solution = solve(guess=start, stress=its_stress)
            self.solves += 1
            log.info("%d unknowns: %s", self.stokes.unknowns, solution.report)
            if solution.converged:
                logs = np.log(solution.viscosity).astype(np.float32) if isinstance(law, Law) else None
                self._recent.append((place, solution.flow, logs))
                break
        return solution

    def observation(self, physics: Any, flow: Flow) -> Observation:
        """Return the readings of a flow."""
        raise NotImplementedError


class SolvedFlow[Solver: FlowSolver, Material: Physics]:
    """If `solution` did not converge, all else raises `SolveError`."""

    def __init__(self, solver: Solver, physics: Material, solution: Solution) -> None:
        self.solver, self.physics, self.solution = solver, physics, solution

    @property
    def parts(self) -> Sequence[Self]:
        """The flow of each experiment."""
        return [self]

    @cached_property
    def _observation(self) -> Observation:
        return self.solver.observation(self.physics, self.solution.flow)

    @property
    def readings(self) -> np.ndarray:
        return self._observation.values

    def tangents(self, directions: np.ndarray) -> np.ndarray:
        """(count, parameters) -> (count, readings), by a linear solve for each that is not zero."""
        tangents = np.zeros((len(directions), len(self.readings)), np.float32)
        rows = np.flatnonzero(directions.any(axis=1))
        waiting: deque[np.ndarray] = deque()  # the changes of log viscosity whose block is being solved

        def changes() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for change in self.physics.changes(self.solution.flow, directions[rows]):
                waiting.append(change[0])
                yield change

        responses = self.solution.sensitivities(changes(), rtol=self.solver.derivative_tolerance)
        for row, response in zip(rows, responses, strict=True):
            tangents[row] = self._observation.tangent(response, waiting.popleft())
        return tangents

    def densities(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the derivatives of `weights` times the readings by the log viscosity and the force at each point."""
        functional, direct = self._observation.adjoint(weights)
        by_viscosity, by_force = self.solution.gradient(functional, rtol=self.solver.derivative_tolerance)
        return by_viscosity + direct, by_force

    def gradient(self, weights: np.ndarray) -> np.ndarray:
        """Return those by the parameters, which take one adjoint solve however many they are."""
        return allreduce(self.solution.mesh.comm, self.physics.gradient(self.solution.flow, *self.densities(weights)))


class SolvedTogether(SolvedFlow):
    """Independent flows, whose readings and parameters follow each other. `counts` are those of the parameters."""

    def __init__(self, parts: Sequence[SolvedFlow], counts: Sequence[int]) -> None:
        super().__init__(parts[0].solver, parts[0].physics, parts[0].solution)
        self._parts, self._ends = parts, np.cumsum(counts)[:-1]

    @property
    def parts(self) -> Sequence[Any]:
        return self._parts

    @property
    def readings(self) -> np.ndarray:
        return np.concatenate([each.readings for each in self.parts])

    def tangents(self, directions: np.ndarray) -> np.ndarray:
        shares = np.split(directions, self._ends, axis=1)
        return np.hstack([each.tangents(own) for each, own in zip(self.parts, shares, strict=True)])

    def gradient(self, weights: np.ndarray) -> np.ndarray:
        shares = np.split(weights, np.cumsum([len(each.readings) for each in self.parts])[:-1])
        return np.concatenate([each.gradient(own) for each, own in zip(self.parts, shares, strict=True)])
