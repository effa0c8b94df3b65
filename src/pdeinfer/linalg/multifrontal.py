"""Multifrontal LU factors, whose work is done in dense matrix products, and in which nothing pivots.

A front is eliminated in panels. With the front [[A, B], [C, D]] and a panel's pivots in A, the panel keeps the columns
G = [A^-1; -C A^-1] and the rows X = A^-1 B, and passes D - C X on. A solve takes one product with each.
Of a symmetric matrix only the upper half of each front is formed, and -X' stands for the lower part of G.

Small fronts are too small for BLAS. So `LANES` such matrices can be factored side by side: the kernels take arrays
(1, entries) of numbers, or (1, entries, LANES) of vectors.
"""

import numpy as np
from llvmlite import binding
from numba import njit, types
from numba.extending import get_cython_function_address

from pdeinfer.caches import jit
from pdeinfer.linalg.dissection import dissect
from pdeinfer.linalg.simd import LANES, aligned, load, store, zero_like
from pdeinfer.linalg.sparse import cell_pattern, positions_in
from pdeinfer.linalg.storage import TOLERANCE, Solver, Storage, probe_load

_u = np.uint64
_NARROW, _WIDE, _LARGE_FRONT = 16, 48, 300  # pivots in a panel; the size of a front from which panels are wide
_STRIP = 64  # rows of a symmetric front that one product updates
_ASYMMETRY = 1e-13  # of a row, which is taken for rounding
_MOST_ABREAST = 1e6  # entries of the factors of matrices that go side by side

binding.add_symbol("pdeinfer_dgemm", get_cython_function_address("scipy.linalg.cython_blas", "dgemm"))
_dgemm = types.ExternalFunction("pdeinfer_dgemm", types.void(*[types.uintp] * 13))


class Multifrontal(Storage):
    """Wide matrices. The arguments are those of `dissect`."""

    def __init__(self, dofs: np.ndarray, places: np.ndarray) -> None:
        super().__init__(pattern := cell_pattern(dofs))
        self.tree = tree = dissect(dofs, places)
        self.entries = pattern.indptr.astype(int), pattern.indices.astype(np.int32), pattern.T.tocsr().data
        self.probe = probe_load(pattern.shape[0])
        sizes = np.diff(tree.starts)
        widths = np.where(sizes > _LARGE_FRONT, _WIDE, _NARROW)
        counts = -(-tree.pivots // widths)
        front = np.repeat(np.arange(len(sizes)), counts)
        done = (np.arange(len(front)) - (np.cumsum(counts) - counts)[front]) * widths[front]
        pivots, rows = np.minimum(widths[front], tree.pivots[front] - done), sizes[front] - done
        entries = pivots * (2 * rows - pivots), pivots * rows  # in general, and if symmetric
        # For each panel: its place among the members, its pivots, its rows, and its place in the factors.
        self.panels = [np.column_stack([tree.starts[front] + done, pivots, rows, np.cumsum(e) - e]) for e in entries]
        self.factor_entries, self.symmetric_entries = (int(each.sum()) for each in entries)
        self.widest = int(sizes.max())
        self.abreast = self.factor_entries <= _MOST_ABREAST
        waiting, self.deepest = [0], 0
        for passed, children in zip((sizes - tree.pivots).tolist(), tree.children.tolist(), strict=True):
            del waiting[len(waiting) - children :]
            waiting += [waiting[-1] + passed**2] * (passed > 0)
            self.deepest = max(self.deepest, waiting[-1])

    def positions(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return positions_in(*self.entries[:2], rows, columns)

    def factor(self, values: np.ndarray) -> Solver:
        solve = self.factor_unchecked(values)
        if self.backward_error(values, solve) <= TOLERANCE:
            return solve
        if values.size == self.size:
            return super().factor(values)
        solvers = [self.factor(np.ascontiguousarray(each)) for each in values.reshape(-1, LANES).T]

        def one_by_one(right: np.ndarray, transposed: bool = False) -> np.ndarray:
            for lane, own in enumerate(solvers):
                right[..., lane::LANES] = own(right[..., lane::LANES].copy(), transposed)
            return right

        return one_by_one

    def _flat(self, values: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(values, float).reshape(1, self.size, *[LANES] * (values.size > self.size))

    def backward_error(self, values: np.ndarray, solve: Solver) -> float:
        """That of a solver of this matrix under the random load; of several matrices, the largest."""
        values = self._flat(values)
        solution = solve(np.repeat(self.probe[None, :, None], values.size // self.size, axis=2))
        squares = np.empty((1, 1, *values.shape[2:]))
        _squared_error(values, *self.entries[:2], solution.reshape(1, -1, *values.shape[2:]), self.probe, squares)
        return float(squares.max() ** 0.5)

    def factor_unchecked(self, values: np.ndarray) -> Solver:
        """A solver that never pivots, for a preconditioner, whose user checks the residual."""
        values = self._flat(values)
        symmetric = values.ndim == 2 and _is_symmetric(values[0], self.entries[0], self.entries[2])
        sizes = (self.symmetric_entries if symmetric else self.factor_entries) + 1, self.widest**2 + self.deepest
        factors, work = (aligned(1, size, *values.shape[2:]) for size in sizes)
        places, stacked = np.full(len(self.probe), -1), np.empty(len(self.tree.pivots), int)
        scratch = work, places, stacked, np.empty(self.widest, int), _ARGUMENTS.copy(), aligned(2, _WIDE, _WIDE)
        _factor(factors, values, self.entries, tuple(self.tree), panels := self.panels[symmetric], symmetric, scratch)

        def solve(right: np.ndarray, transposed: bool = False) -> np.ndarray:
            right = np.ascontiguousarray(right, float)
            vector = [LANES] * (right.shape[-1] % LANES == 0)
            columns = right.shape[-1] // (LANES if vector else 1)
            flat, work = right[0].reshape(1, -1, *vector), aligned(1, 2 * self.widest * columns, *vector)
            count = columns if right.shape[-1] > 1 else None  # which compiles a kernel for one column
            _solve(flat, count, factors, self.tree.members, panels, work, transposed, symmetric, _ARGUMENTS.copy())
            return right

        return solve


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
    return _u(np.int64(array.ctypes.data) + 8 * offset)


@_compiled
def _multiply_vectors(shape, sign, left, a, strides, right, b, ldb, adds, result, c, ldc):  # type: ignore[no-untyped-def]
    """Set or add sign A B, four rows at a time. B holds vectors, and A vectors or numbers."""
    (rows, columns, inner), (down, along) = shape, strides
    for i in range(0, rows, 4):
        second, third, fourth = min(1, rows - 1 - i), min(2, rows - 1 - i), min(3, rows - 1 - i)  # or the last again
        for j in range(columns):
            p = q = r = s = zero_like(right)
            for k in range(inner):
                value, at = load(right, 0, b + k * ldb + j, 0), a + i * down + k * along
                p, q = p + load(left, 0, at, 0) * value, q + load(left, 0, at + second * down, 0) * value
                r += load(left, 0, at + third * down, 0) * value
                s += load(left, 0, at + fourth * down, 0) * value
            at, p, q, r, s = c + i * ldc + j, sign * p, sign * q, sign * r, sign * s
            if adds:
                p, q = p + load(result, 0, at, 0), q + load(result, 0, at + second * ldc, 0)
                r, s = r + load(result, 0, at + third * ldc, 0), s + load(result, 0, at + fourth * ldc, 0)
            store(result, 0, at, 0, p)
            store(result, 0, at + second * ldc, 0, q)
            store(result, 0, at + third * ldc, 0, r)
            store(result, 0, at + fourth * ldc, 0, s)


@_compiled
def _squared_error(values, rows, columns, x, right, squares):  # type: ignore[no-untyped-def]
    error = zero_like(x)
    for i in range(len(right)):
        residual = terms = zero_like(x) + right[i]
        for k in range(_u(rows[i]), _u(rows[i + 1])):
            term = load(values, 0, k, 0) * load(x, 0, columns[k], 0)
            residual, terms = residual - term, terms + abs(term)
        error += (residual / terms) * (residual / terms)
    store(squares, 0, 0, 0, error)


@_compiled
def _is_symmetric(values, rows, mirror):  # type: ignore[no-untyped-def]
    for i in range(len(rows) - 1):
        apart = size = 0.0
        for k in range(_u(rows[i]), _u(rows[i + 1])):
            apart, size = apart + abs(values[k] - values[_u(mirror[k])]), size + abs(values[k])
        if not apart <= _ASYMMETRY * size:
            return False
    return True


@_compiled
def _factor(factors, values, pattern, tree, panels, symmetric, scratch):  # type: ignore[no-untyped-def]
    """`work` holds the front, then a stack of what fronts have passed on. `places` is -1 outside the current front."""
    members, starts, pivots, children = tree
    work, places, stacked, into, room, block = scratch
    top, depth, panel = len(into) ** 2, 0, 0
    for front in range(len(pivots)):
        first, size, own = starts[front], starts[front + 1] - starts[front], pivots[front]
        for i in range(size):
            places[members[first + i]] = i
        _fill(work, size, members[first : first + own], places, values, pattern, symmetric)
        for _ in range(children[front]):
            depth -= 1
            passed = members[starts[stacked[depth]] + pivots[stacked[depth]] : starts[stacked[depth] + 1]]
            top -= len(passed) ** 2
            _absorb(work, size, top, passed, places, into, symmetric)
        for i in range(size):
            places[members[first + i]] = -1
        while panel < len(panels) and panels[panel, 0] < first + own:
            corner = (panels[panel, 0] - first) * (size + 1)
            width, rows, offset = panels[panel, 1], panels[panel, 2], panels[panel, 3]
            if factors.ndim == 3:
                _eliminate_abreast(factors, offset, work, corner, size, width, rows)
            else:
                _eliminate(factors[0], offset, work[0], corner, size, width, rows, symmetric, room, block)
            panel += 1
        for i in range(own, size):
            for j in range(_u((i - own) * symmetric), _u(size - own)):
                store(work, 0, _u(top) + j, 0, load(work, 0, _u(i * size + own) + j, 0))
            top += size - own
        stacked[depth] = front
        depth += size > own


@_compiled
def _fill(front, size, eliminated, places, values, pattern, symmetric):  # type: ignore[no-untyped-def]
    """Start a front with the matrix's entries in the rows and columns that it eliminates."""
    rows, columns, mirror = pattern
    for i in range(_u(size * size)):
        store(front, 0, i, 0, 0.0)
    for i in range(len(eliminated)):
        for k in range(_u(rows[eliminated[i]]), _u(rows[eliminated[i] + 1])):
            j = places[_u(columns[k])]
            if j >= i:
                store(front, 0, i * size + j, 0, load(values, 0, k, 0))
                if not symmetric:
                    store(front, 0, j * size + i, 0, load(values, 0, mirror[k], 0))


@_compiled
def _absorb(work, size, top, passed, places, into, symmetric):  # type: ignore[no-untyped-def]
    """Add to the front what a child has left on the stack. All fronts list their members in one order."""
    for i in range(len(passed)):
        into[i] = places[passed[i]]
    for i in range(len(passed)):
        row, source = _u(into[i] * size), _u(top + i * len(passed))
        for j in range(_u(i * symmetric), _u(len(passed))):
            at = row + _u(into[j])
            store(work, 0, at, 0, load(work, 0, at, 0) + load(work, 0, source + j, 0))


@_compiled
def _eliminate(factors, offset, front, corner, size, width, rows, symmetric, room, block):  # type: ignore[no-untyped-def]
    """One panel: Gauss-Jordan on its pivots, then three products."""
    span, rest, vectors = _u(width), rows - width, (width + LANES - 1) // LANES
    for i in range(span):
        store(block, 0, i, LANES * (vectors - 1), 0.0)
        for j in range(span):
            block[0, i, j] = front[_u(corner) + (j * _u(size) + i if symmetric and j < i else i * _u(size) + j)]
    for k in range(span):
        inverse = 1.0 / block[0, k, k]
        for i in range(span):
            block[1, 0, i], block[0, i, k] = block[0, i, k], 0.0
        block[0, k, k], block[1, 0, k] = 1.0, 0.0
        for lane in range(0, LANES * vectors, LANES):
            pivot_row = load(block, 0, k, lane) * inverse
            store(block, 0, k, lane, pivot_row)
            for i in range(span):
                store(block, 0, i, lane, load(block, 0, i, lane) - block[1, 0, i] * pivot_row)
    for i in range(span):
        for j in range(span):
            factors[_u(offset) + i * span + j] = block[0, i, j]
    a, g, x = _at(factors, offset), _at(factors, offset + width * width), _at(factors, offset + rows * width)
    b, c, d = _at(front, corner + width), _at(front, corner + width * size), _at(front, corner + width * (size + 1))
    _multiply(room, width, rest, width, 1, False, a, width, b, size, 0, g if symmetric else x, rest)
    if symmetric:
        for row in range(0, rest, _STRIP):
            b, x = _at(front, corner + width + row), _at(factors, offset + width * width + row)
            d = _at(front, corner + (width + row) * (size + 1))
            _multiply(room, min(_STRIP, rest - row), rest - row, width, -1, True, b, size, x, rest, 1, d, size)
        return
    _multiply(room, rest, width, width, -1, False, c, size, a, width, 0, g, width)
    _multiply(room, rest, rest, width, -1, False, c, size, x, rest, 1, d, size)


@_compiled
def _eliminate_abreast(factors, a, front, corner, size, width, rows):  # type: ignore[no-untyped-def]
    """The same for matrices side by side."""
    rest, g, x = rows - width, a + width * width, a + rows * width
    for i in range(width):
        for j in range(width):
            store(factors, 0, a + i * width + j, 0, load(front, 0, corner + i * size + j, 0))
    for k in range(width):
        pivots = a + k * width
        inverse = 1.0 / load(factors, 0, pivots + k, 0)
        store(factors, 0, pivots + k, 0, 1.0)
        for j in range(width):
            store(factors, 0, pivots + j, 0, load(factors, 0, pivots + j, 0) * inverse)
        for row in range(a, g, width):
            if row != pivots:
                share = load(factors, 0, row + k, 0)
                store(factors, 0, row + k, 0, 0.0)
                for j in range(width):
                    store(
                        factors, 0, row + j, 0, load(factors, 0, row + j, 0) - share * load(factors, 0, pivots + j, 0)
                    )
    b, c, d = corner + width, corner + width * size, corner + width * (size + 1)
    _multiply_vectors((width, rest, width), 1.0, factors, a, (width, 1), front, b, size, False, factors, x, rest)
    _multiply_vectors((rest, width, width), -1.0, front, c, (size, 1), factors, a, width, False, factors, g, width)
    _multiply_vectors((rest, rest, width), -1.0, front, c, (size, 1), factors, x, rest, True, front, d, size)


@njit(inline="always")
def _add_product(work, target, rows, inner, sign, transposed, factors, offset, source, lanes, room):  # type: ignore[no-untyped-def]
    """Add sign op(A) work[source:] to work[target:]. For one column, BLAS would spend most of its time on packing."""
    height, width = (_u(inner), _u(rows)) if transposed else (_u(rows), _u(inner))
    if lanes > 1:
        a, b, c = _at(factors, offset), _at(work, source * lanes), _at(work, target * lanes)
        _multiply(room, rows, lanes, inner, sign, transposed, a, width, b, lanes, 1, c, lanes)
    elif transposed:
        for i in range(height):
            weight = sign * work[_u(source) + i]
            for j in range(width):
                work[_u(target) + j] += weight * factors[_u(offset) + i * width + j]
    else:
        for i in range(height):
            total = 0.0
            for j in range(width):
                total += factors[_u(offset) + i * width + j] * work[_u(source) + j]
            work[_u(target) + i] += sign * total


@_compiled
def _solve(right, columns, factors, members, panels, work, transposed, symmetric, room):  # type: ignore[no-untyped-def]
    """The transposed solve takes the same steps with the roles of G and X exchanged.

    A symmetric one goes forth as that does and back as the plain one, and applies the A^-1 in between.
    """
    lanes = 1 if columns is None else columns
    spare, numbers, matrix = work.shape[1] // lanes // 2, work.reshape(-1), factors.reshape(-1)
    forth = len(panels) << symmetric
    for step in range(forth + len(panels)):
        back = step >= forth
        panel = forth + len(panels) - 1 - step if back else step >> symmetric
        first, width, rows, offset = panels[panel, 0], panels[panel, 1], panels[panel, 2], panels[panel, 3]
        if symmetric:
            transposed = not back and step % 2 == 0
            rows = rows if back or transposed else width
        for i in range(rows):
            for lane in range(lanes):
                store(work, 0, i * lanes + lane, 0, load(right, 0, members[_u(first + i)] * lanes + lane, 0))
        if back == transposed:
            target, height, source, inner, sign = 0, width if back else rows, spare, rows if back else width, 1
            for k in range(inner * lanes):
                store(work, 0, spare * lanes + k, 0, load(work, 0, k, 0))
                store(work, 0, k, 0, 0.0)
        else:
            offset, sign = offset + (width if symmetric else rows) * width, -1
            target, height, source, inner = (0, width, width, rows - width) if back else (width, rows - width, 0, width)
        if work.ndim == 3:
            shape, strides, b, c = (height, lanes, inner), (1, height) if transposed else (inner, 1), source, target
            _multiply_vectors(
                shape, 1.0 * sign, factors, offset, strides, work, b * lanes, lanes, True, work, c * lanes, lanes
            )
        else:
            _add_product(numbers, target, height, inner, sign, transposed, matrix, offset, source, lanes, room)
        for i in range(width if back else rows):
            for lane in range(lanes):
                store(right, 0, members[_u(first + i)] * lanes + lane, 0, load(work, 0, i * lanes + lane, 0))
