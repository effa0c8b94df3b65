"""Solve the discrete equations: one sweep if they are linear, else Newton's method stage by stage."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from pdeinfer.linalg.simd import LANES, aligned
from pdeinfer.models.elements.discretisation.coefficients import RATES, STATES
from pdeinfer.models.elements.discretisation.esdirk import STAGES
from pdeinfer.models.elements.discretisation.programs import values_of
from pdeinfer.models.elements.parameters import Variables
from pdeinfer.models.elements.solvers.newton import DampedNewton, Solver
from pdeinfer.models.elements.solvers.system import DiscreteEquations, Sweep
from pdeinfer.models.elements.solvers.tape import can_march, marcher

_PSEUDO_RATES = np.append(2.0 ** np.arange(16, -4, -1), 0)


def solve(equations: DiscreteEquations, tolerance: float, anchor: np.ndarray | None) -> tuple[np.ndarray, Sweep | None]:
    """Return the trajectory (stages, dofs, batch), NaN from where a draw failed, and a linear problem's factors.

    `anchor` is the first stage of a typical solution, from which a steady problem starts.
    """
    system = equations.system
    if system.form.is_linear:
        sweep = system.shared_sweep if system.shares_factors else equations.sweeper({})
        load = equations.load()
        return sweep(np.negative(load, out=load), False), sweep
    return _nonlinear(equations, tolerance, anchor if system.scheme.steady else None), None


def _nonlinear(equations: DiscreteEquations, tolerance: float, anchor: np.ndarray | None) -> np.ndarray:
    """The compiled march goes as far as it can, and damped steps take the stages that are left."""
    scheme, batch = equations.system.scheme, equations.batch
    newton = DampedNewton(equations.assembly.components, tolerance)
    march = marcher(equations, tolerance) if can_march(equations.system) else None
    padded = aligned(scheme.size, equations.assembly.dofs, max(batch, LANES) if march else batch)
    trajectory = padded[..., :batch]
    reached = np.zeros(-(-batch // LANES), int)
    padded[0] = next(_guesses(equations, anchor))[:, 0]
    while True:
        if march:
            march(padded, reached)
        if (stage := int(reached.min())) == scheme.size:
            return np.ascontiguousarray(trajectory)
        if march or stage % STAGES == 0:
            newton.solver = None
        solved = (
            _later_stage(equations, newton, trajectory[:stage]) if stage else _first_stage(equations, newton, anchor)
        )
        np.copyto(trajectory[stage], solved[:, 0], where=np.repeat(reached == stage, LANES)[:batch])
        reached[reached == stage] += 1
        if np.isnan(solved[0]).all() and (reached == stage + 1).all():
            trajectory[stage:] = np.nan
            return np.ascontiguousarray(trajectory)


def _first_stage(equations: DiscreteEquations, newton: DampedNewton, anchor: np.ndarray | None) -> np.ndarray:
    solved = np.full((equations.assembly.dofs, 1, equations.batch), np.nan)
    for guess in _guesses(equations, anchor):
        newton.solver = None
        guess = np.where(np.isnan(solved), guess, np.nan)
        solved = np.where(np.isnan(solved), _Stage(equations, 0, 0.0).solve(newton, guess, guess), solved)
        if np.isfinite(solved).all():
            break
    return solved


def _later_stage(equations: DiscreteEquations, newton: DampedNewton, earlier: np.ndarray) -> np.ndarray:
    weights = equations.system.scheme.memory[len(earlier), :, -len(earlier) :]
    history, guess = np.tensordot(weights, earlier[-weights.shape[1] :, :, None], 1)
    return _Stage(equations, len(earlier), history).solve(newton, guess, earlier[-1, :, None])


class _Stage:
    def __init__(self, equations: DiscreteEquations, stage: int, history: np.ndarray | float) -> None:
        self.equations, self.stage, self.history = equations, stage, history
        self.shift = equations.system.scheme.shifts[stage]

    def solve(self, newton: DampedNewton, guess: np.ndarray, before: np.ndarray) -> np.ndarray:
        """If the guess leads nowhere, go from the state `before` by pseudo-transient continuation."""
        solved = newton.solve(self._residual, self._factor, guess)
        lost = np.isnan(solved[0]) & ~np.isnan(before[0])
        if not self.shift or not lost.any():
            return solved
        state = np.where(lost, before, np.nan)
        for pseudo_rate in self.shift * _PSEUDO_RATES:
            damped = _Stage(self.equations, self.stage, self.history - pseudo_rate * before)
            damped.shift = self.shift + pseudo_rate
            newton.solver = None
            state = newton.solve(damped._residual, damped._factor, state)
        newton.solver = None
        return np.where(lost, state, solved)

    def _residual(self, state: np.ndarray) -> np.ndarray:
        return self.equations.residual(self._with_rate(state), self.stage)

    def _with_rate(self, state: np.ndarray) -> Variables:
        return {STATES: state, RATES: self.shift * state + self.history}

    def _factor(self, state: np.ndarray) -> Solver:
        matrix, mass = self.equations.matrices(self._with_rate(state), slice(self.stage, self.stage + 1))
        if mass is not None:
            matrix += self.shift * mass
        return self.equations.assembly.storage.factor(matrix[:, 0])


def _guesses(equations: DiscreteEquations, anchor: np.ndarray | None) -> Iterator[np.ndarray]:
    """Starts for the first stage, best first. A field with no initial state starts at its mean on the boundary."""
    if anchor is not None:
        yield anchor[:, None, None]
    system, batch = equations.system, equations.batch
    stated = {**system.form.initial.guesses, **system.form.initial.inside}
    guess, ripple = np.zeros((2, system.assembly.space.size, system.assembly.components, batch))
    places = system.nodes.rule.coordinates[0]
    smooth = np.cos(((places - places.min(axis=0)) / np.ptp(places, axis=0)).sum(axis=1))[:, None]
    for k, name in enumerate(system.form.fields):
        if name in stated:
            (values,) = values_of(
                [stated[name]], partial(system.nodes.at(equations.values).value, variables=equations.values)
            )
            guess[:, k] = np.broadcast_to(values, (len(guess), 1, batch))[:, 0]
        else:
            guess[:, k] = level = _boundary_level(equations, name)
            ripple[:, k] = np.where(level == 0, 1.0, level) * (1 + smooth / 2) / 2
    yield guess.reshape(-1, 1, batch)
    if ripple.any():  # for coefficients that vanish with the field or with its gradient
        yield (guess + ripple).reshape(-1, 1, batch)


def _boundary_level(equations: DiscreteEquations, name: str) -> np.ndarray:
    levels = []
    for integral, coefficients in equations.terms:
        pairs = [(test.name, trial.name) for test, trial in integral.pairs]
        if integral.term.dirichlet and pairs == [(name, name)] and not integral.derivatives.fields:
            lookup = partial(coefficients.value, variables=equations.values)
            level = -np.divide(*values_of([integral.loads[0], integral.derivative_expressions[0]], lookup))
            levels.append((level + np.zeros((1, 1, equations.batch)))[:, 0].mean(axis=0))
    return np.mean(levels, axis=0) if levels else np.zeros(equations.batch)
