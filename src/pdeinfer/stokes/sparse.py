"""Threaded sparse products on vectors that hold 1 to 3 components per node.

The kernels take the number of components as the length of a tuple, which makes it a constant of the compiled code.
"""

from typing import Any

import numba
import numpy as np
import scipy.sparse as sp

from pdeinfer import caches

from . import threads

jit = caches.jit(fastmath={"contract"}, error_model="numpy")
Array = np.ndarray
_u = numba.uint64  # unsigned indices need no test for wrapping round


@jit
def _spread(
    first: int, last: int, rows: Array, ends: Array, columns: Array, weights: Array, x: Array, y: Array, unit: tuple
) -> None:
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


@jit
def _multiply(
    first: int, last: int, ends: Array, columns: Array, blocks: Array, x: Array, y: Array, unit: tuple
) -> None:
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


@jit
def _sandwich(left: tuple, middle: tuple, right: tuple, result: tuple, unit: tuple) -> None:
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


def _parts(matrix: Any) -> tuple[Array, Array, Array]:
    return matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False), matrix.data.reshape(-1)


def pattern(matrix: Any) -> sp.csr_array:
    """Where a compressed matrix has entries or blocks."""
    shape = np.array(matrix.shape) // getattr(matrix, "blocksize", 1)
    return sp.csr_array((np.ones(len(matrix.indices), dtype=bool), matrix.indices, matrix.indptr), shape=tuple(shape))


def empty_blocks(where: sp.csr_array, width: int) -> sp.bsr_array:
    size = where.shape[0] * width
    return sp.bsr_array((np.zeros((where.nnz, width, width)), where.indices, where.indptr), shape=(size, size))


def galerkin(matrix: sp.bsr_array, weights: sp.csr_array) -> sp.bsr_array:
    """W' A W, where W acts on each component alike."""
    transposed, width = weights.T.tocsr(), matrix.blocksize[0]
    result = empty_blocks(pattern(transposed) @ pattern(matrix) @ pattern(weights), width)
    _sandwich(_parts(transposed), _parts(matrix), _parts(weights), _parts(result), (0,) * width**2)
    return result


class Spread:
    """y += W x, where the sparse W acts on each component alike. x and y may be one array if they do not interfere."""

    def __init__(self, weights: Any) -> None:
        weights = weights.tocsr()
        self.rows = np.flatnonzero(np.diff(weights.indptr)).astype(np.int32)
        ends, self.columns, values = _parts(weights)
        self.ends = np.append(ends[self.rows], ends[-1])
        self.weights = {np.dtype(dtype): values.astype(dtype, copy=False) for dtype in (np.float32, np.float64)}
        self.shares = threads.ranges(len(self.rows), weights.nnz)

    def add(self, x: Array, y: Array, width: int) -> None:
        if len(self.rows):
            arrays = self.rows, self.ends, self.columns, self.weights[x.dtype], x.reshape(-1), y.reshape(-1)
            threads.run(_spread, self.shares, *arrays, (0,) * width)


class BlockMatrix:
    def __init__(self, matrix: sp.bsr_array, dtype: Any) -> None:
        self.ends, self.columns, blocks = _parts(matrix)
        self.blocks, self.unit = blocks.astype(dtype, copy=False), (0,) * matrix.blocksize[0]
        self.shares = threads.ranges(len(self.ends) - 1, len(blocks) // 4)

    def multiply(self, x: Array, y: Array) -> None:
        threads.run(_multiply, self.shares, self.ends, self.columns, self.blocks, x, y, self.unit)
