"""Matern fields: the solution of (kappa^2 - div grad)^(alpha/2) m = white noise, with alpha = nu + d/2.

The equation is discretised on a grid along the anisotropy's own axes, so that it separates, and is solved in the
eigenvectors of each axis. The grid reaches far past the domain in growing cells, which keeps its boundary from showing.
"""

import math
from collections.abc import Mapping
from functools import reduce

import numpy as np
from scipy import sparse

from pdeinfer.errors import InputError
from pdeinfer.mesh.cube import lagrange
from pdeinfer.problem.statement import Unknown

_PADDING, _GROWTH = 2.5, 1.5  # in correlation lengths; from one cell to the next
_CELLS_PER_LENGTH = 4
_MOST_ALONG, MOST_COEFFICIENTS = 2048, 2_000_000


class Matern:
    def __init__(
        self,
        unknown: Unknown,
        spans: Mapping[str, tuple[float, float]],
        periodic: set[str],
        cells: Mapping[str, int],
        level: int,
    ) -> None:
        """`cells` are those of a mesh that the user fixed, which the grid then matches."""
        given = unknown.prior.parameters
        self.axes, self.mean = unknown.axes, float(given["mean"])
        self.periodic = [axis in periodic for axis in self.axes]
        matched = bool(cells) and set(self.axes) <= set(cells)
        # Of the interpolation between the grid's nodes. Linear is enough where they lie as close as a fine mesh's.
        self.degree = 1 if (matched and len(self.axes) > 1) or len(self.axes) > 3 else 3
        self.bounds = np.array([spans[axis] for axis in self.axes]).reshape(-1, 2)
        self.frame = _rotation(given["angle"], len(self.axes)) / np.reshape(given["length"], (-1, 1))
        if given["angle"] and any(self.periodic):
            raise InputError(f"unknowns.{unknown.name}: a Matern field cannot be turned in a periodic domain")
        reach = self.frame[..., None] * self.bounds
        self.low = reach.min(axis=2).sum(axis=1)
        widths = reach.max(axis=2).sum(axis=1) - self.low
        if matched:
            counts = np.array([cells[axis] for axis in self.axes])
        else:
            counts = np.maximum(np.ceil(widths * _CELLS_PER_LENGTH - 1e-9), 8).astype(int)
        self.counts = counts * 2**level
        self.spacing = widths / self.counts
        if self.counts.max(initial=0) > _MOST_ALONG or math.prod(self.counts.tolist()) > MOST_COEFFICIENTS:
            raise InputError(
                f"unknowns.{unknown.name}: the correlation length needs a grid of {' x '.join(map(str, self.counts))} "
                f"cells; the limits are {_MOST_ALONG} along an axis and {MOST_COEFFICIENTS:,} in all"
            )
        self._diagonalise(given["nu"] or 1.5, given["sd"])

    def _diagonalise(self, nu: float, sd: float) -> None:
        pairs = [_modes(*each) for each in zip(self.counts, self.spacing, self.periodic, strict=True)]
        self.vectors = [vectors for _, vectors in pairs]
        eigenvalues = reduce(np.add.outer, [values for values, _ in pairs], np.zeros(()))
        self.spectrum = ((1 + eigenvalues / (2 * nu)) ** (-(nu + len(pairs) / 2) / 2))[..., None]
        self.scale = sd / np.sqrt(_along_axes([vectors**2 for vectors in self.vectors], self.spectrum**2))
        self.size = self.spectrum.size

    def values(self, latents: np.ndarray) -> np.ndarray:
        return self.mean + self.push(latents, latents)

    def push(self, latent: np.ndarray, tangents: np.ndarray) -> np.ndarray:
        modes = self.spectrum * tangents.reshape(*self.spectrum.shape[:-1], -1)
        return (self.scale * _along_axes(self.vectors, modes)).reshape(self.scale.size, -1)

    def pull(self, latent: np.ndarray, weights: np.ndarray) -> np.ndarray:
        scaled = self.scale * weights.reshape(*self.scale.shape[:-1], -1)
        return (self.spectrum * _along_axes([vectors.T for vectors in self.vectors], scaled)).reshape(self.size, -1)

    def bend(self, latent: np.ndarray, weights: np.ndarray, tangents: np.ndarray) -> np.ndarray | float:
        return 0.0

    def adopt(self, other: "Matern", latents: np.ndarray) -> np.ndarray:
        """Another resolution's latents, mode by mode: a start for a search."""
        modes = np.zeros((*self.spectrum.shape[:-1], latents.shape[1]))
        common = tuple(map(slice, np.minimum(self.spectrum.shape, other.spectrum.shape)[:-1]))
        modes[common] = latents.reshape(*other.spectrum.shape[:-1], -1)[common]
        return modes.reshape(self.size, -1)

    def operator(self, points: np.ndarray, cells: np.ndarray, along: tuple[str, ...]) -> sparse.csr_array:
        """From the grid's values to a derivative at `points`. Past the finite part of an axis the field is constant."""
        clipped = np.where(self.periodic, points, np.clip(points, *self.bounds.T))
        position = (clipped @ self.frame.T - self.low) / self.spacing
        slopes = self.frame / self.spacing[:, None]
        total = 0.0
        for turn in np.ndindex(*[len(self.axes)] * len(along)):
            factor = math.prod(slopes[k, self.axes.index(axis)] for k, axis in zip(turn, along, strict=True))
            columns, weights = np.zeros((len(points), 1), np.int32), np.full((len(points), 1), float(factor))
            for k, count in enumerate(self.scale.shape[:-1]):
                indices, shares = _stencil(position[:, k], count, self.periodic[k], self.degree, turn.count(k))
                columns = (columns[:, :, None] * count + indices[:, None]).reshape(len(points), -1)
                weights = (weights[:, :, None] * shares[:, None]).reshape(len(points), -1)
            total = total + weights
        starts = np.arange(0, columns.size + 1, columns.shape[1], dtype=np.int32)
        return sparse.csr_array((np.ravel(total), columns.ravel(), starts), shape=(len(points), self.scale.size))


def _rotation(angle: float, dimension: int) -> np.ndarray:
    turn = np.eye(dimension)
    if angle:
        turn[:2, :2] = [[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]]
    return turn


def _modes(count: int, spacing: float, periodic: bool) -> tuple[np.ndarray, np.ndarray]:
    """The eigenpairs of -d2/dx2, for linear elements with lumped mass, at the nodes inside the domain."""
    growing = spacing * _GROWTH ** np.arange(1, 60)
    padding = growing[: 0 if periodic else 1 + np.searchsorted(np.cumsum(growing), _PADDING)]
    widths = np.concatenate([padding[::-1], np.full(count, spacing), padding])
    size = len(widths) + (not periodic)
    left, right = np.eye(size)[: len(widths)], np.eye(size)[np.arange(1, len(widths) + 1) % size]
    roots = np.sqrt(widths @ (left + right) / 2)
    differences = (right - left) / np.sqrt(widths)[:, None] / roots
    values, vectors = np.linalg.eigh(differences.T @ differences)
    vectors = (vectors / roots[:, None])[len(padding) : size - len(padding)]
    if periodic:  # each eigenvalue is double, and the basis must not depend on the library's choice
        angles = 2 * np.pi * np.outer(np.arange(size), (np.arange(size) + 1) // 2) / size
        vectors = np.where((np.arange(size) % 2 == 0) & (np.arange(size) > 0), np.sin(angles), np.cos(angles))
        vectors = vectors / np.linalg.norm(vectors, axis=0)
    # Differences understate a short wave's curvature.
    waves = 2 / spacing * np.arcsin(np.sqrt(np.clip(values * spacing**2 / 4, 0, 1)))
    return waves**2, vectors * np.sign(np.exp(-np.arange(len(vectors)) / math.pi) @ vectors)


def _along_axes(matrices: list[np.ndarray], array: np.ndarray) -> np.ndarray:
    """Apply one matrix along each axis but the last."""
    moved = array
    for matrix in matrices:
        moved = (moved.reshape(len(moved), -1).T @ matrix.T).reshape(*moved.shape[1:], len(matrix))
    return np.moveaxis(moved, 0, -1)


def _stencil(
    position: np.ndarray, count: int, periodic: bool, degree: int, order: int
) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and weights of Lagrange interpolation, or of its derivative, on a grid of whole numbers."""
    degree = min(degree, count - 1)
    first = np.floor(position).astype(np.int32) - degree // 2
    first = first if periodic else np.clip(first, 0, count - 1 - degree)
    offsets = np.arange(degree + 1, dtype=np.int32)
    span = max(degree, 1)
    return (first[:, None] + offsets) % count, lagrange(offsets / span, (position - first) / span, order) / span**order
