"""Known functions on a grid, and their multilinear interpolation."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Input:
    """A known function, interpolated linearly on a grid."""

    axes: tuple[str, ...]
    grid: tuple[np.ndarray, ...]
    values: np.ndarray
    unit: str | None = None


def interpolate(known: Input, differentiated: Sequence[str], coordinates: Mapping[str, Any]) -> np.ndarray:
    """A known function or its derivative, multilinear inside its grid and constant beyond it."""
    shape = np.broadcast_shapes(*(np.shape(values) for values in coordinates.values()))
    total = np.zeros(shape)
    if any(axis not in known.axes or differentiated.count(axis) > 1 for axis in differentiated):
        return total
    stencils = [
        _stencil(grid, np.asarray(coordinates[axis], float), axis in differentiated)
        for axis, grid in zip(known.axes, known.grid, strict=True)
    ]
    for corner in itertools.product(*stencils):
        total += math.prod(weight for _, weight in corner) * known.values[tuple(index for index, _ in corner)]
    return total


def _stencil(grid: np.ndarray, at: np.ndarray, slope: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    below = np.clip(np.searchsorted(grid, at, side="right") - 1, 0, len(grid) - 2)
    width = grid[below + 1] - grid[below]
    if slope:
        weight = ((at >= grid[0]) & (at <= grid[-1])) / width
        return [(below, -weight), (below + 1, weight)]
    weight = np.clip((at - grid[below]) / width, 0, 1)
    return [(below, 1 - weight), (below + 1, weight)]
