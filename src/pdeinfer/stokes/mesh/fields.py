"""Turns what the user gives for a field (a constant, an array or a function of position) into checked values."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from pdeinfer.linalg.parallel import Comm

Field = ArrayLike | Callable[[np.ndarray], ArrayLike]


def sample(name: str, field: Field, x: np.ndarray, comm: Comm, *, rank: int = 0, positive: bool = False) -> np.ndarray:
    """Values at the points x (..., dim) of a scalar, vector (`rank` 1) or tensor (`rank` 2) field."""
    values = np.asarray(field(x) if callable(field) else field, dtype=float)
    each = x.shape[-1:] * rank
    shape, complaint = x.shape[:-1] + each, None
    if values.shape not in (each, shape):
        complaint = f"{name} must have shape {shape}, or {each} if it is constant, not {values.shape}"
    elif (bad := ~np.isfinite(values) | (positive and values <= 0)).any():
        where = tuple(np.argwhere(np.broadcast_to(bad, shape))[:1].ravel())
        demand = "positive and finite" if positive else "finite"
        if where:
            value = np.broadcast_to(values, shape)[where]
            complaint = f"{name} must be {demand}, but is {value} at {x[where[: x.ndim - 1]].tolist()}"
    for message in comm.allgather(complaint):
        if message:
            raise ValueError(message)
    return np.broadcast_to(values, shape)
