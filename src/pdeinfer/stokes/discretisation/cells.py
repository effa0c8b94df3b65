"""The geometry of a rank's cells at their quadrature points, and its layout in batches for the kernels."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from pdeinfer.linalg import sparse, threads, tracing
from pdeinfer.linalg.blocks import empty_blocks
from pdeinfer.mesh import cube
from pdeinfer.stokes.discretisation import kernels
from pdeinfer.stokes.discretisation.nodes import Nodes


class Quadrature:
    """Gauss points of isoparametric cells, which represent rigid motions exactly.

    `inverse` holds d(reference)/d(space): shape (cells, points, dim, dim), with one point per cell if `affine`.
    """

    def __init__(self, nodes: Nodes) -> None:
        self.dim, self.per_axis, self.affine = nodes.dim, nodes.degree + 1, nodes.forest.domain.affine
        self.xi, self.reference_weights = cube.tensor_rule(cube.gauss(self.per_axis), self.dim)
        self.shape_values = cube.shape_values(nodes.degree, self.xi)
        corners = nodes.cell_positions()
        self.points = self.shape_values @ corners
        gradients = cube.shape_gradients(nodes.degree, self.xi[:1] if self.affine else self.xi)
        jacobian = np.tensordot(corners - corners[:, :1], gradients, (1, 1)).transpose(0, 2, 1, 3)
        self.inverse, self.volume = map(np.ascontiguousarray, invert(jacobian))
        self.weights = self.volume * self.reference_weights
        self._geometry: dict[str, np.ndarray] = {}

    def packed_geometry(self, dtype: str) -> np.ndarray:
        """The inverse Jacobians and the weights, as the kernels read them."""
        if dtype not in self._geometry:
            if self.affine:
                values = self.inverse.diagonal(axis1=2, axis2=3), self.volume
            else:
                values = self.inverse, self.weights
            self._geometry[dtype] = pack(values, dtype)
        return self._geometry[dtype]


def invert(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Inverses and determinants of 2 x 2 or 3 x 3 matrices, by cofactors: several times faster than LAPACK."""
    if matrices.shape[-1] == 2:
        adjugate = matrices[..., ::-1, ::-1].swapaxes(-1, -2) * [[1, -1], [-1, 1]]
    else:
        adjugate = np.stack([np.cross(matrices[..., i - 2], matrices[..., i - 1]) for i in range(3)], axis=-2)
    determinant = np.einsum("...i,...i", adjugate[..., 0, :], matrices[..., 0])
    return adjugate / determinant[..., None, None], determinant


@sparse.kernel
def _transpose(first: int, last: int, values: np.ndarray, packed: np.ndarray, offset: int) -> None:
    lanes = packed.shape[3]
    for batch in range(first, last):
        for lane in range(min(lanes, len(values) - batch * lanes)):
            cell, target = values[batch * lanes + lane], packed[batch]
            for point in range(cell.shape[0]):
                for i in range(cell.shape[1]):
                    target[point, np.uint64(offset + i), np.uint64(lane)] = cell[point, i]


@sparse.kernel
def _add_cells(blocks: np.ndarray, slots: np.ndarray, matrices: np.ndarray, unit: tuple[int, ...]) -> None:
    width = len(unit)
    count = matrices.shape[1] // width
    for cell in range(len(slots)):
        for i in range(count):
            for j in range(count):
                slot = np.uint64(slots[cell, i * count + j])
                for a in range(width):
                    for b in range(width):
                        blocks[slot, a, b] += matrices[cell, np.uint64(i * width + a), np.uint64(j * width + b)]


def pack(values: np.ndarray | Sequence[np.ndarray], dtype: str) -> np.ndarray:
    """Lay out one or more arrays (cells, points, ...) as (batches, points, all their values, lanes), flat.

    Spare lanes get zeros; if the values are indices, they repeat the last cell's instead.
    """
    parts = [each.reshape(*each.shape[:2], -1) for each in ([values] if isinstance(values, np.ndarray) else values)]
    (cells, points, _), lanes, is_index = parts[0].shape, tracing.lane_count(dtype), parts[0].dtype.kind == "i"
    offsets = np.cumsum([0, *(part.shape[2] for part in parts)])
    packed = np.empty((-(-cells // lanes), points, offsets[-1], lanes), np.int32 if is_index else dtype)
    packed[-1] = parts[0][-1, ..., None] if is_index else 0
    for part, offset in zip(parts, offsets, strict=False):
        part = np.require(part, np.int32 if is_index else float, ["C", "W"])
        threads.run(_transpose, threads.ranges(len(packed), part.size), part, packed, offset)
    return packed.reshape(-1)


class Batches:
    """Runs kernels of one precision for one set of nodes over all local cells."""

    def __init__(self, nodes: Nodes, quadrature: Quadrature, dtype: str) -> None:
        self.nodes, self.quadrature, self.dtype = nodes, quadrature, dtype
        self.lanes = tracing.lane_count(dtype)
        self.node_numbers = pack(nodes.cells, dtype)
        self.cell_numbers = pack(np.arange(len(nodes.cells))[:, None], dtype)
        self.phases = threads.phases(self.node_numbers.reshape(-1, nodes.cells.shape[1] * self.lanes), cost=10)

    def run(self, program: Callable[..., None], *arrays: np.ndarray, **options: Any) -> None:
        """Run a kernel on all batches, in threads."""
        rule = self.quadrature
        element = {"dim": rule.dim, "degree": self.nodes.degree, "points": rule.per_axis, "affine": rule.affine}
        kernel = tracing.compiled(program, self.dtype, **element, **options)
        for shares in self.phases:
            threads.run(kernel, shares, self.node_numbers, rule.packed_geometry(self.dtype), *arrays)

    def strain_rate(self, velocity: np.ndarray) -> np.ndarray:
        """Shape (cells, points, dim, dim), from an expanded velocity."""
        (cells, points), dim = self.quadrature.weights.shape, self.nodes.dim
        packed = np.empty(len(self.cell_numbers) * points * dim * dim, dtype=self.dtype)
        self.run(kernels.strain_rate, velocity, packed)
        return packed.reshape(-1, points * dim * dim, self.lanes).swapaxes(1, 2).reshape(-1, points, dim, dim)[:cells]

    @cached_property
    def sparsity(self) -> tuple[sp.csr_array, np.ndarray, np.ndarray]:
        """The pairs of nodes that share a cell, and where each cell's pairs are stored: plain and packed."""
        cells = self.nodes.cells
        pairs = sparse.cell_pattern(cells, self.nodes.size)
        slots = pairs[np.repeat(cells, cells.shape[1]), np.tile(cells, cells.shape[1]).ravel()].reshape(len(cells), -1)
        return pairs, slots, pack(slots, self.dtype)

    def assemble(
        self, coefficients: np.ndarray, *, anisotropic: bool = False, scalar: bool = False, extra: Any = None
    ) -> sp.bsr_array:
        """The viscous matrix or the scalar Laplacian on the local nodes, plus the cell matrices `extra`."""
        pairs, slots, packed_slots = self.sparsity
        width = 1 if scalar else self.nodes.dim
        matrix = empty_blocks(pairs, width)
        blocks = matrix.data.reshape(-1)
        self.run(kernels.matrix, coefficients, packed_slots, blocks, anisotropic=anisotropic, scalar=scalar)
        if extra is not None:
            _add_cells(matrix.data, slots, np.ascontiguousarray(extra), (0,) * width)
        return matrix
