"""Sparse products: with many columns at once, and threaded on vectors that hold 1 to 3 components per node.

The kernels take the number of components as the length of a tuple, which makes it a constant of the compiled code.
"""

from typing import Any

import numba
import numpy as np
import scipy.sparse as sp

from pdeinfer.caches import jit
from pdeinfer.linalg import threads
from pdeinfer.linalg.simd import LANES, aligned, load, store, zero_like

kernel = jit(fastmath={"contract"}, error_model="numpy")
Array = np.ndarray
_u = numba.uint64  # unsigned indices need no test for wrapping round


@kernel
def _interpolate(first, last, rows, ends, columns, weights, x, y, unit):  # type: ignore[no-untyped-def]
    width = len(unit)
    for row in range(first, last):
        a = b = c = x.dtype.type(0)
        for k in range(_u(ends[row]), _u(ends[row + 1])):
            j = columns[k] * width
            a += weights[k] * x[_u(j)]
            if width > 1:
                b += weights[k] * x[_u(j + 1)]
            if width > 2:
                c += weights[k] * x[_u(j + 2)]
        for i in range(width):
            y[_u(rows[row] * width + i)] += (a, b, c)[i]


@kernel
def _multiply_blocks(first, last, ends, columns, blocks, x, y, unit):  # type: ignore[no-untyped-def]
    width = len(unit)
    for row in range(first, last):
        a = b = c = x.dtype.type(0)
        for k in range(ends[row], ends[row + 1]):
            for i in range(width):
                value, entry = x[_u(columns[_u(k)] * width + i)], k * width * width + i
                a += blocks[_u(entry)] * value
                if width > 1:
                    b += blocks[_u(entry + width)] * value
                if width > 2:
                    c += blocks[_u(entry + 2 * width)] * value
        for i in range(width):
            y[_u(row * width + i)] = (a, b, c)[i]


@kernel
def _triple_product(left: tuple, middle: tuple, right: tuple, result: tuple, unit: tuple) -> None:
    """Each matrix is (row ends, columns, values); the middle one and the result have blocks of len(unit) values."""
    size = len(unit)
    slot = np.empty(len(result[0]), np.int64)
    for row in range(len(result[0]) - 1):
        for k in range(result[0][row], result[0][row + 1]):
            slot[result[1][k]] = k
        for a in range(left[0][row], left[0][row + 1]):
            for b in range(middle[0][left[1][a]], middle[0][left[1][a] + 1]):
                j = middle[1][_u(b)]
                for c in range(_u(right[0][_u(j)]), _u(right[0][_u(j + 1)])):
                    weight, target = left[2][a] * right[2][c], slot[_u(right[1][c])] * size
                    for i in range(size):
                        result[2][_u(target + i)] += weight * middle[2][_u(b * size + i)]


@kernel
def _multiply_columns(ends, indices, weights, source, result, by_rows):  # type: ignore[no-untyped-def]
    for i in range(len(ends) - 1):
        for lane in range(0, source.shape[2], LANES):
            if by_rows:
                total = zero_like(source)
                for k in range(_u(ends[i]), _u(ends[i + 1])):
                    total += weights[k] * load(source, 0, indices[k], lane)
                store(result, 0, i, lane, total)
            else:
                value = load(source, 0, i, lane)
                for k in range(_u(ends[i]), _u(ends[i + 1])):
                    store(result, 0, indices[k], lane, load(result, 0, indices[k], lane) + weights[k] * value)


def times(matrix: Any, columns: Array) -> Array:
    """The product of a CSR or CSC matrix, several times faster than SciPy's where the columns fill whole vectors."""
    if columns.shape[1] % LANES or matrix.indices.dtype != np.int32:
        return matrix @ columns
    by_rows = matrix.format == "csr"
    result = aligned(1, matrix.shape[0], columns.shape[1], fill=None if by_rows else 0.0)
    source = np.require(columns, float, ["C", "W"])[None]
    _multiply_columns(matrix.indptr, matrix.indices, matrix.data, source, result, by_rows)
    return result[0]


def incidence(dofs: Array, count: int) -> sp.csr_array:
    """Which of `count` dofs each cell holds, from their numbers (cells, per cell)."""
    ends = np.arange(0, dofs.size + 1, dofs.shape[1], dtype=np.int32)
    return sp.csr_array((np.ones(dofs.size, bool), dofs.ravel().astype(np.int32), ends), shape=(len(dofs), count))


def cell_pattern(dofs: Array, count: int | None = None) -> sp.csr_array:
    """The pairs of dofs that share a cell, as a sorted matrix whose data number them."""
    members = incidence(dofs, count or dofs.max() + 1)
    pairs = (members.T @ members).tocsr()
    pairs.data = np.arange(pairs.nnz, dtype=np.int32)
    return pairs


def _parts(matrix: Any) -> tuple[Array, Array, Array]:
    return matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False), matrix.data.reshape(-1)


def pattern(matrix: Any) -> sp.csr_array:
    """Where a compressed matrix has entries or blocks."""
    shape = np.array(matrix.shape) // getattr(matrix, "blocksize", 1)
    return sp.csr_array((np.ones(len(matrix.indices), dtype=bool), matrix.indices, matrix.indptr), shape=tuple(shape))


def empty_blocks(where: sp.csr_array, width: int) -> sp.bsr_array:
    """A square matrix with a zero block at each entry of `where`."""
    size = where.shape[0] * width
    return sp.bsr_array((np.zeros((where.nnz, width, width)), where.indices, where.indptr), shape=(size, size))


def galerkin(matrix: sp.bsr_array, weights: sp.csr_array) -> sp.bsr_array:
    """The Galerkin product W' A W, where W acts on each component alike."""
    transposed, width = weights.T.tocsr(), matrix.blocksize[0]
    result = empty_blocks(pattern(transposed) @ pattern(matrix) @ pattern(weights), width)
    _triple_product(_parts(transposed), _parts(matrix), _parts(weights), _parts(result), (0,) * width**2)
    return result


class Interpolation:
    """A sparse matrix W that acts on each component alike."""

    def __init__(self, weights: Any) -> None:
        weights = weights.tocsr()
        self.rows = np.flatnonzero(np.diff(weights.indptr)).astype(np.int32)
        ends, self.columns, values = _parts(weights)
        self.ends = np.append(ends[self.rows], ends[-1])
        self.weights = {np.dtype(dtype): values.astype(dtype, copy=False) for dtype in (np.float32, np.float64)}
        self.shares = threads.ranges(len(self.rows), weights.nnz)

    def add(self, x: Array, y: Array, width: int) -> None:
        """y += W x. They may be one array if no row reads what another writes."""
        if len(self.rows):
            arrays = self.rows, self.ends, self.columns, self.weights[x.dtype], x.reshape(-1), y.reshape(-1)
            threads.run(_interpolate, self.shares, *arrays, (0,) * width)


class BlockMatrix:
    """A block sparse matrix in a given precision."""

    def __init__(self, matrix: sp.bsr_array, dtype: Any) -> None:
        self.ends, self.columns, blocks = _parts(matrix)
        self.blocks, self.unit = blocks.astype(dtype, copy=False), (0,) * matrix.blocksize[0]
        self.shares = threads.ranges(len(self.ends) - 1, len(blocks) // 4)

    def multiply(self, x: Array, y: Array) -> None:
        """y = A x."""
        threads.run(_multiply_blocks, self.shares, self.ends, self.columns, self.blocks, x, y, self.unit)
