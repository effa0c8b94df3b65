"""Multifrontal LU factors without pivoting, whose work is done in dense matrix products.

A front is eliminated in panels. With the front [[A, B], [C, D]] and a panel's pivots in A, the panel keeps the columns
G = [A^-1; -C A^-1] and the rows X = A^-1 B, and passes D - C X on. A solve takes one product with each.
"""

import numpy as np
from llvmlite import binding
from numba import njit, types
from numba.extending import get_cython_function_address
from scipy import sparse

from pdeinfer.caches import jit
from pdeinfer.models.elements.dissection import Tree
from pdeinfer.models.elements.lanes import LANES, aligned, less_product, load, product, store

_NARROW, _WIDE, _LARGE_FRONT = 16, 48, 300  # pivots in a panel; the size of a front from which panels are wide

binding.add_symbol("pdeinfer_dgemm", get_cython_function_address("scipy.linalg.cython_blas", "dgemm"))
_dgemm = types.ExternalFunction("pdeinfer_dgemm", types.void(*[types.uintp] * 13))


class Frontal:
    """Factors matrices with one symmetric pattern."""

    def __init__(self, pattern: sparse.csr_array, tree: Tree) -> None:
        numbered = sparse.csr_array((np.arange(pattern.nnz), pattern.indices, pattern.indptr))
        self.tree = tree
        self.pattern = pattern.indptr.astype(int), pattern.indices.astype(np.int32), numbered.T.tocsr().data
        sizes = np.diff(tree.starts)
        widths = np.where(sizes > _LARGE_FRONT, _WIDE, _NARROW)
        counts = -(-tree.pivots // widths)
        front = np.repeat(np.arange(len(sizes)), counts)
        done = (np.arange(len(front)) - (np.cumsum(counts) - counts)[front]) * widths[front]
        pivots, rows = np.minimum(widths[front], tree.pivots[front] - done), sizes[front] - done
        entries = pivots * (2 * rows - pivots)
        # For each panel: its place among the members, its pivots, its rows, and its place in the factors.
        self.panels = np.column_stack([tree.starts[front] + done, pivots, rows, np.cumsum(entries) - entries])
        self.entries, self.widest = int(entries.sum()), int(sizes.max())
        waiting, self.deepest = [0], 0
        for passed, children in zip((sizes - tree.pivots).tolist(), tree.children.tolist(), strict=True):
            del waiting[len(waiting) - children :]
            waiting += [waiting[-1] + passed**2] * (passed > 0)
            self.deepest = max(self.deepest, waiting[-1])

    def factor(self, values: np.ndarray) -> np.ndarray:
        factors, work = np.empty(self.entries + 1), np.empty(self.widest**2 + self.deepest)
        places, stacked = np.full(len(self.pattern[0]), -1), np.empty(len(self.tree.pivots), int)
        scratch = work, places, stacked, np.empty(self.widest, int), _ARGUMENTS.copy(), aligned(2, _WIDE, _WIDE)
        _factor(factors, values, self.pattern, tuple(self.tree), self.panels, scratch)
        return factors

    def solve(self, factors: np.ndarray, right: np.ndarray, transposed: bool) -> None:
        """Overwrites `right`, shaped (dofs, lanes)."""
        work = np.empty((2 * self.widest, right.shape[1]))
        _solve(right, factors, self.tree.members, self.panels, work, transposed, _ARGUMENTS.copy())


# Room for what BLAS takes by address: six sizes, the letters N and T, and the numbers -1, 0 and 1.
_ARGUMENTS = np.concatenate([np.array([0] * 6 + [*b"NT"], np.int32), np.array([-1.0, 0.0, 1.0]).view(np.int32)])
_compiled = jit(error_model="numpy", fastmath={"contract", "reassoc"})


@jit("void(i4[::1], i8, i8, i8, i8, b1, u8, i8, u8, i8, i8, u8, i8)")
def _multiply(room, rows, columns, inner, alpha, transposed, a, lda, b, ldb, beta, c, ldc):  # type: ignore[no-untyped-def]
    """c = alpha op(a) b + beta c, for row-major matrices given by their addresses; alpha and beta are -1, 0 or 1."""
    if rows and columns and inner:
        room[0], room[1], room[2], room[3], room[4], room[5] = columns, rows, inner, ldb, lda, ldc
        at = np.int64(room.ctypes.data)
        scale, keep, letter = at + 40 + 8 * alpha, at + 40 + 8 * beta, at + 24 + 4 * transposed
        _dgemm(at + 24, letter, at, at + 4, at + 8, scale, b, at + 12, a, at + 16, keep, c, at + 20)


@njit(inline="always")
def _at(array, offset):  # type: ignore[no-untyped-def]
    return np.uint64(np.int64(array.ctypes.data) + 8 * offset)


@_compiled
def _factor(factors, values, pattern, tree, panels, scratch):  # type: ignore[no-untyped-def]
    """`work` holds the front, then a stack of what fronts have passed on. `places` is -1 outside the current front."""
    members, starts, pivots, children = tree
    work, places, stacked, into, room, block = scratch
    top, depth, panel = len(into) ** 2, 0, 0
    for front in range(len(pivots)):
        first, size, own = starts[front], starts[front + 1] - starts[front], pivots[front]
        for i in range(size):
            places[members[first + i]] = i
        _fill(work, size, members[first : first + own], places, values, pattern)
        for _ in range(children[front]):
            depth -= 1
            passed = members[starts[stacked[depth]] + pivots[stacked[depth]] : starts[stacked[depth] + 1]]
            top -= len(passed) ** 2
            _absorb(work, size, top, passed, places, into)
        for i in range(size):
            places[members[first + i]] = -1
        while panel < len(panels) and panels[panel, 0] < first + own:
            corner = (panels[panel, 0] - first) * (size + 1)
            _eliminate(factors, panels[panel, 3], work, corner, size, panels[panel, 1], panels[panel, 2], room, block)
            panel += 1
        for i in range(own, size):
            for j in range(np.uint64(size - own)):
                work[np.uint64(top) + j] = work[np.uint64(i * size + own) + j]
            top += size - own
        stacked[depth] = front
        depth += size > own


@_compiled
def _fill(front, size, eliminated, places, values, pattern):  # type: ignore[no-untyped-def]
    """Start a front with the matrix's entries in the rows and columns that it eliminates."""
    rows, columns, mirror = pattern
    for i in range(np.uint64(size * size)):
        front[i] = 0.0
    for i in range(len(eliminated)):
        for k in range(np.uint64(rows[eliminated[i]]), np.uint64(rows[eliminated[i] + 1])):
            j = places[np.uint64(columns[k])]
            if j >= i:
                front[np.uint64(i * size + j)] = values[k]
                front[np.uint64(j * size + i)] = values[np.uint64(mirror[k])]


@_compiled
def _absorb(work, size, top, passed, places, into):  # type: ignore[no-untyped-def]
    """Add to the front what a child has left on the stack."""
    for i in range(len(passed)):
        into[i] = places[passed[i]]
    for i in range(len(passed)):
        row, source = np.uint64(into[i] * size), np.uint64(top + i * len(passed))
        for j in range(np.uint64(len(passed))):
            work[row + np.uint64(into[j])] += work[source + j]


@_compiled
def _eliminate(factors, offset, front, corner, size, width, rows, room, block):  # type: ignore[no-untyped-def]
    """One panel: Gauss-Jordan on its pivots, then three products."""
    span, rest, vectors = np.uint64(width), rows - width, (width + LANES - 1) // LANES
    for i in range(span):
        store(block, 0, i, LANES * (vectors - 1), 0.0)
        for j in range(span):
            block[0, i, j] = front[np.uint64(corner) + i * np.uint64(size) + j]
    for k in range(span):
        inverse = 1.0 / block[0, k, k]
        for i in range(span):
            block[1, 0, i], block[0, i, k] = block[0, i, k], 0.0
        block[0, k, k], block[1, 0, k] = 1.0, 0.0
        for lane in range(0, LANES * vectors, LANES):
            pivot_row = product(load(block, 0, k, lane), inverse)
            store(block, 0, k, lane, pivot_row)
            for i in range(span):
                store(block, 0, i, lane, less_product(load(block, 0, i, lane), block[1, 0, i], pivot_row))
    for i in range(span):
        for j in range(span):
            factors[np.uint64(offset) + i * span + j] = block[0, i, j]
    a, g, x = _at(factors, offset), _at(factors, offset + width * width), _at(factors, offset + rows * width)
    b, c, d = _at(front, corner + width), _at(front, corner + width * size), _at(front, corner + width * (size + 1))
    _multiply(room, width, rest, width, 1, False, a, width, b, size, 0, x, rest)
    _multiply(room, rest, width, width, -1, False, c, size, a, width, 0, g, width)
    _multiply(room, rest, rest, width, -1, False, c, size, x, rest, 1, d, size)


@_compiled
def _solve(right, factors, members, panels, work, transposed, room):  # type: ignore[no-untyped-def]
    """The transposed solve takes the same steps with the roles of G and X exchanged."""
    lanes, half = right.shape[1], len(work) // 2
    for step in range(2 * len(panels)):
        back = step >= len(panels)
        panel = 2 * len(panels) - 1 - step if back else step
        first, width, rows, offset = panels[panel, 0], panels[panel, 1], panels[panel, 2], panels[panel, 3]
        for i in range(rows):
            for lane in range(np.uint64(lanes)):
                work[np.uint64(i), lane] = right[np.uint64(members[first + i]), lane]
        head, tail, spare = _at(work, 0), _at(work, width * lanes), _at(work, half * lanes)
        g, x, rest = _at(factors, offset), _at(factors, offset + rows * width), rows - width
        if back == transposed:
            for i in range(rows if back else width):
                for lane in range(np.uint64(lanes)):
                    work[np.uint64(half + i), lane], work[np.uint64(i), lane] = work[np.uint64(i), lane], 0.0
            height, inner = (width, rows) if back else (rows, width)
            _multiply(room, height, lanes, inner, 1, transposed, g, width, spare, lanes, 1, head, lanes)
        elif back:
            _multiply(room, width, lanes, rest, -1, False, x, rest, tail, lanes, 1, head, lanes)
        else:
            _multiply(room, rest, lanes, width, -1, True, x, rest, head, lanes, 1, tail, lanes)
        for i in range(width if back else rows):
            for lane in range(np.uint64(lanes)):
                right[np.uint64(members[first + i]), lane] = work[np.uint64(i), lane]
