"""Damped Newton iteration on many draws at once, which keeps its factors while they contract well."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

type Solver = Callable[[np.ndarray], np.ndarray]

_ITERATIONS = 60
SLOW = 0.1  # a contraction that is worth a new Jacobian
_LEAST_DAMPING = 1e-4
SMALLEST_SHARE = 1e-5  # of the largest field: below it a field may be rounding error


@dataclass
class DampedNewton:
    """Newton's method on states (dofs, 1, batch). A draw that does not converge becomes NaN."""

    components: int
    tolerance: float  # relative to each field's size
    solver: Solver | None = None

    def solve(
        self, residual: Callable[[np.ndarray], np.ndarray], factor: Callable[[np.ndarray], Solver], state: np.ndarray
    ) -> np.ndarray:
        """Return the root. The natural monotonicity test decides on damping, so the equations' scales do not matter."""
        fresh = self.solver is None
        self.solver = self.solver or factor(state)
        step = self._step(residual(state))
        damping = np.ones(state.shape[-1])
        result = np.full_like(state, np.nan)
        waiting = np.isfinite(state[0, 0])
        for _ in range(_ITERATIONS):
            trial = state - damping * step
            following = self._step(residual(trial))
            size, next_size = self._sizes(trial, step, following)
            rate = next_size / np.maximum(size, 1e-300)
            done = waiting & (next_size * np.minimum(4 * rate, 1) <= self.tolerance)
            if done.all():
                return trial - following
            np.subtract(trial, following, out=result, where=done)
            better = rate < 1 - damping / 4
            if fresh:
                damping = np.where(better, np.minimum(2 * damping, 1), damping / 4)
                waiting &= (damping > _LEAST_DAMPING) & np.isfinite(size)
            waiting &= ~done
            if not waiting.any():
                break
            state, step = np.where(better, trial, state), np.where(better, following, step)
            if (waiting & ~(rate < SLOW) & (better | (not fresh))).any():
                fresh = True
                self.solver = factor(state)
                step = self._step(residual(state))
            else:
                fresh = fresh and not (waiting & better).any()
        return result

    def _step(self, residual: np.ndarray) -> np.ndarray:
        assert self.solver is not None
        return self.solver(residual.reshape(1, len(residual), -1)).reshape(residual.shape)

    def _sizes(self, state: np.ndarray, step: np.ndarray, following: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        by_field = [each.reshape(-1, self.components * each.shape[-1]) for each in (state, step, following)]
        scale, first, second = (np.einsum("ij,ij->j", each, each).reshape(self.components, -1) for each in by_field)
        scale = scale + first
        scale += SMALLEST_SHARE**2 * scale.sum(axis=0) + 1e-300
        return np.sqrt((first / scale).sum(axis=0)), np.sqrt((second / scale).sum(axis=0))
