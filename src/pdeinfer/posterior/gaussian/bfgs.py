"""BFGS from a cheaper model's Hessian, or else from the identity, which in latent space is the prior's."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

type Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]  # the value and the gradient

_MOST_NUMBERS = 5e7  # kept in pairs of steps and gradient changes


@dataclass
class InverseHessian:
    """The L-BFGS approximation, as pairs of steps and changes of the gradient."""

    pairs: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    vectors: np.ndarray | None = None  # the Hessian to start from is I + vectors' diag(values) vectors
    values: np.ndarray | float = 0.0

    def update(self, step: np.ndarray, change: np.ndarray) -> None:
        """Add a pair, if it keeps the approximation positive."""
        if step @ change > 1e-10 * np.linalg.norm(step) * np.linalg.norm(change):
            self.pairs = [*self.pairs[-max(10, int(_MOST_NUMBERS / 2 / len(step))) :], (step, change)]

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        """The two-loop recursion, on one vector or on one a row."""
        shares = []
        for step, change in reversed(self.pairs):
            shares.append(vectors @ step / (step @ change))
            vectors = vectors - np.multiply.outer(shares[-1], change)
        if self.vectors is not None:
            vectors = vectors - (vectors @ self.vectors.T * (self.values / (1 + self.values))) @ self.vectors
        for (step, change), share in zip(self.pairs, reversed(shares), strict=True):
            vectors = vectors + np.multiply.outer(share - vectors @ change / (step @ change), step)
        return vectors


class Descent(NamedTuple):
    """Where BFGS ended."""

    point: np.ndarray
    value: float
    inverse_hessian: InverseHessian
    iterations: int
    converged: bool


def bfgs(
    objective: Objective,
    start: np.ndarray,
    *,
    inverse: InverseHessian | None = None,
    tolerance: float = 1e-4,
    iterations: int = 1000,
    stop: Callable[[], bool] = lambda: False,
) -> Descent:
    """Descend until a full step would gain less than `tolerance`. An infinite value rejects a trial point."""
    flatter = 0.9 if inverse else 0.5  # without a Hessian to start from, each line must teach more of it
    point, inverse = np.array(start, float), replace(inverse or InverseHessian())
    value, gradient = objective(point)
    count, promise = 0, np.inf
    while np.isfinite(value) and count < iterations and not stop():
        direction = -inverse(gradient)
        promise = -gradient @ direction / 2
        if promise < tolerance:
            break
        if (found := _line_search(objective, point, value, direction, -2 * promise, tolerance, flatter)) is None:
            break
        step, value, new_gradient = found
        inverse.update(step, new_gradient - gradient)
        point, gradient, count = point + step, new_gradient, count + 1
    return Descent(point, value, inverse, count, bool(promise < max(tolerance, 1e-2)))


def _line_search(
    objective: Objective,
    point: np.ndarray,
    value: float,
    direction: np.ndarray,
    derivative: float,
    tolerance: float,
    flatter: float,
) -> tuple[np.ndarray, float, np.ndarray] | None:
    """A lower point with `flatter` times the derivative, else the lowest found: its step, value and gradient."""
    best = None
    low, low_value, low_derivative, high = 0.0, value, derivative, np.inf
    length = min(1.0, 2 / float(np.linalg.norm(direction)))  # two prior sd at most, to begin with
    for _ in range(25):
        new_value, gradient = objective(point + length * direction)
        new_derivative, width = gradient @ direction, length - low
        lower = new_value < min(low_value, value + 1e-4 * length * derivative)
        if lower and (best is None or new_value < best[1]):
            best = length * direction, new_value, gradient
        if lower and abs(new_derivative) <= -flatter * derivative:
            break
        if lower and new_derivative < 0:
            low, low_value, low_derivative = length, new_value, new_derivative
            length = min(3 * length, (length + high) / 2)
        else:
            high = length
            rise = new_value - low_value - low_derivative * width
            length = low + width * (
                np.clip(-low_derivative * width / (2 * rise), 0.01, 0.9) if 0 < rise < np.inf else 0.2
            )
        if -derivative * (high - low) < 0.4 * tolerance:  # nothing worth a solve is left between them
            break
    return best
