"""Many least-squares descents side by side, for a few latents: Levenberg-Marquardt with a trust region.

Jacobians are forward differences, so each iteration is a few batches of solves, which a model can vectorise.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

type Rows = Callable[[np.ndarray], np.ndarray]  # takes and gives one vector for each descent

_SHIFTS = np.append(0.0, np.geomspace(0.1, 1e18, 64))  # the damping that is tried, in units of the prior's precision
_CHANGE = 1e-3  # of the residuals in a finite difference, over the signal
_CORRECTIONS = 2


@dataclass
class Descents:
    """Each minimises |weights * (residuals(z) - target)|^2 / 2 + |z - centre|^2 / 2. Arrays have a row for each."""

    residuals_at: Rows  # NaN where the solve fails
    points: np.ndarray
    radius: np.ndarray  # of the trust region
    signal: float  # the norm of the residuals of a fit that explains nothing
    best: float = np.inf  # that of the best fit that is known
    centres: np.ndarray | float = 0.0
    targets: np.ndarray | float = 0.0

    def __post_init__(self) -> None:
        count, size = self.points.shape
        self.residuals = self.residuals_at(self.points) - self.targets
        self._centres = np.broadcast_to(self.centres, (count, size))
        self._targets = np.broadcast_to(self.targets, self.residuals.shape)
        self._differences = np.clip(1e-2 * self.radius, 1e-7, 1e-4)[:, None] * np.ones(size)
        self.hessians = np.zeros((count, size, size))  # J'J
        self.tolerance = np.zeros(count)  # the gain that is not worth a step
        self.converged = np.zeros(count, bool)
        self.blocked = np.zeros(count, bool)  # the solve fails where a far better fit is foreseen

    def advance(self, iterations: int, weigh: Rows = np.ones_like, *, precision: float = 1e-3) -> None:
        """Descend until a step would gain under `precision` of the cost. `weigh` gives the weights from residuals."""
        self.converged[:] = False
        active = np.flatnonzero(np.isfinite(self.residuals).all(axis=1))
        for _ in range(iterations):
            if not len(active):
                break
            with np.errstate(all="ignore"):
                active = active[self._step(active, weigh(self.residuals[active]), precision)]

    def _step(self, active: np.ndarray, weights: np.ndarray, precision: float) -> np.ndarray:
        """Returns which of the `active` descents go on."""
        points, residuals = self.points[active], weights * self.residuals[active]
        offsets = points - self._centres[active]
        transposed = self._jacobians(active) * weights[:, None]
        self.hessians[active] = np.nan_to_num(transposed @ transposed.mT, posinf=1e300, neginf=-1e300)
        values, vectors = np.linalg.eigh(self.hessians[active])
        values = 1 + np.maximum(values, 0)
        gradient = np.vecmat(np.matvec(transposed, residuals) + offsets, vectors)
        lengths = np.linalg.norm(gradient[:, None] / (values[:, None] + _SHIFTS[:, None]), axis=-1)
        shifts = _SHIFTS[np.minimum(np.sum(lengths > self.radius[active, None], axis=1), len(_SHIFTS) - 1), None]
        damped = gradient / (values + shifts)
        cost = (np.sum(residuals**2, axis=1) + np.sum(offsets**2, axis=1)) / 2
        promise = np.sum(gradient**2 / values, axis=1) / 2
        expected = np.sum(damped * (gradient - values * damped / 2), axis=1)
        # Each batch of solves has a fixed cost, so the last of them are not spent on descents that lie far behind.
        norms = np.linalg.norm(self.residuals, axis=1)
        behind = norms[active] > 2 * np.nanmin(np.append(norms, self.best)) + self.signal / 20
        tolerance = self.tolerance[active] = np.maximum(np.where(behind, 0.02, precision) * cost, 10 * precision)
        self.converged[active] = promise < tolerance
        going = (promise >= tolerance) & np.isfinite(expected)

        trials = points - np.matvec(vectors, damped)
        foreseen = residuals + np.vecmat(trials - points, transposed)
        length = np.linalg.norm(damped, axis=1)
        gain, pending = np.full(len(active), -np.inf), np.flatnonzero(going)
        for attempt in range(1 + _CORRECTIONS):
            chosen = active[pending]
            found = self.residuals_at(trials[pending]) - self._targets[chosen]
            squares = np.hstack([weights[pending] * found, trials[pending] - self._centres[chosen]]) ** 2
            gained = cost[pending] - squares.sum(axis=1) / 2
            if not attempt:
                lost = pending[np.isnan(gained) & (promise > cost / 2)[pending]]
                goals = points[lost] - np.matvec(vectors[lost], (gradient / values)[lost])
                self.blocked[chosen] = False
                self.blocked[active[lost]] = np.isnan(self.residuals_at(goals)).any(axis=1)
            better = gained > np.maximum(gain[pending], 0)
            gain[pending[better]] = gained[better]
            self.points[chosen[better]], self.residuals[chosen[better]] = trials[pending[better]], found[better]
            # A second-order correction leads a step that fell short back into a curved valley.
            excess = np.matvec(transposed[pending], weights[pending] * found - foreseen[pending])
            correction = np.matvec(vectors[pending], np.vecmat(excess, vectors[pending]) / (values + shifts)[pending])
            trials[pending] -= correction
            short = np.linalg.norm(correction, axis=1) < 0.4 * length[pending]
            if not len(pending := pending[short & ~behind[pending] & (gain < 0.5 * expected)[pending]]):
                break
        factor = np.where(gain > 0.5 * expected, 3.0, np.where(gain > 0.1 * expected, 0.7, 0.25))
        self.radius[active] = np.where(going, np.minimum(factor * length, 2.0), self.radius[active])
        stalled = going & (factor < 1) & (expected < tolerance)
        self.converged[active[stalled]] = True
        return going & ~stalled

    def _jacobians(self, active: np.ndarray) -> np.ndarray:
        """Transposed, and zero along a latent in which the solve fails."""
        steps, size = self._differences[active, :, None], self.points.shape[1]
        beside = self.residuals_at((self.points[active, None] + steps * np.eye(size)).reshape(-1, size))
        changes = beside.reshape(len(active), size, -1) - (self.residuals + self._targets)[active, None]
        transposed = np.where(np.isfinite(changes), changes / steps, 0.0)
        self._differences[active] = np.clip(_CHANGE * self.signal / np.linalg.norm(transposed, axis=-1), 1e-8, 1e-3)
        return transposed
