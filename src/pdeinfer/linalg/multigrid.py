"""Matrices too large to factor: BiCGSTAB under a V-cycle of multigrid, whose smoother is an incomplete LU.

The first coarse level has linear elements, and the others come from smoothed aggregation. All fields of a node share
its interpolation, so the Galerkin products keep their coupling. Incomplete factors need no symmetry, and follow the
strong couplings of thin cells and of streams, which a smoother that works point by point cannot.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from pdeinfer.caches import jit
from pdeinfer.linalg.multifrontal import Multifrontal
from pdeinfer.linalg.simd import LANES, load, store
from pdeinfer.linalg.sparse import times
from pdeinfer.linalg.storage import TOLERANCE, Solver, Storage

type Map = Callable[[np.ndarray], np.ndarray]  # of columns

_STRONG = 0.3  # of a row's most negative entry: just above what a thin trilinear cell gives its weak directions
_SHIFTS = 0.0, 0.01, 0.1, 1.0  # of the diagonal, against a breakdown where a jump cuts through cells (Manteuffel)
_COARSEST = 600  # values, which are solved for exactly
_ERROR = 1e-10  # of each field, over its size
_ITERATIONS, _RESTARTS = 60, 3
# Times, in units of one entry's product: to set up and to cycle for each entry, and to factor for each operation.
_SET_UP, _CYCLE, _OPERATION = 100, 6, 0.05
_USUAL_CYCLES = 12
_compiled = jit(error_model="numpy", fastmath={"contract", "reassoc"})
_u = np.uint64


class Nodes(NamedTuple):
    """What coarsening must know of a level, on which node i holds field f at i * fields + f."""

    diffuses: np.ndarray  # for each field
    fixed: np.ndarray  # (nodes, fields): by a Dirichlet condition
    linear: sparse.csr_array | None = None  # the interpolation from the vertices, if there are other nodes


class Multigrid(Storage):
    """Wide matrices, one at a time. It turns to the `direct` solver once iterating has cost as much, or has failed."""

    iterative = True

    def __init__(self, pattern: sparse.csr_array, nodes: Nodes, direct: Multifrontal | None = None) -> None:
        super().__init__(pattern)
        self.nodes, self.direct = nodes, direct
        self.factor_entries = 2 * pattern.nnz
        self.solves = self.cycles = 0  # so far, with up to `LANES` columns each

    def pays(self, solves: int) -> bool:
        """Whether it should be cheaper than the factors, for so many solves with each matrix."""
        if self.direct is None:
            return True
        iterating = self.size * (_SET_UP + solves * _USUAL_CYCLES * _CYCLE)
        return iterating < self._factoring + solves * self.direct.factor_entries

    @property
    def _factoring(self) -> float:
        if self.direct is None:
            return np.inf
        _, pivots, rows, _ = self.direct.panels[0].T
        return float(_OPERATION * 2 * pivots @ rows.astype(float) ** 2)

    def factor(self, values: np.ndarray) -> Solver:
        """The solver gives NaN for a column whose residual stays large, if there is no direct solver."""
        level = _Level(self._matrix(values), self.nodes) if np.isfinite(values).all() else None
        factors: Solver | None = None
        spent = 0.0

        def solve(right: np.ndarray, transposed: bool = False) -> np.ndarray:
            nonlocal level, factors, spent
            for first in range(0, right.shape[-1], LANES):
                part, iterated = right[..., first : first + LANES], level
                if iterated and np.isfinite(part).any():
                    found, cycles = iterated.solve(part[0], transposed)
                    spent += cycles * _CYCLE * self.size * part.shape[-1] ** 0.5
                    self.solves, self.cycles = self.solves + 1, self.cycles + cycles
                    failed = (np.isnan(found[0]) & np.isfinite(part[0]).all(axis=0)).any()
                    if self.direct and (failed or spent > 2 * self._factoring):
                        factors, level = self.direct.factor(values), None
                    if not (failed and factors):
                        part[0] = found
                        continue
                part[...] = factors(part.copy(), transposed) if factors else np.nan
            return right

        return solve

    def _matrix(self, values: np.ndarray) -> Any:
        return sparse.csr_array((values.ravel(), self.pattern.indices, self.pattern.indptr), shape=self.pattern.shape)


class _Level:
    """A matrix with its smoother and all coarser levels."""

    def __init__(self, matrix: sparse.csr_array, nodes: Nodes) -> None:
        self.matrix, self.fields = matrix, len(nodes.diffuses)
        self.diagonal = matrix.diagonal()
        self.exact = self.coarser = None
        if matrix.shape[0] <= _COARSEST:
            self.exact = linalg.lapack.dgetrf(matrix.toarray())[:2]
            return
        count = matrix.shape[0]
        self.factors = matrix.indptr, matrix.indices, np.empty(count, int), np.empty(matrix.nnz, "f"), np.empty(count)
        for shift in _SHIFTS:
            if _factor_incompletely(matrix.data, shift, *self.factors, np.zeros(count)):
                break
        by_node = _aggregated(matrix, nodes) if nodes.linear is None else nodes.linear
        if not by_node.nnz:
            return
        weights = sparse.kron(by_node, sparse.eye_array(self.fields), "csr")
        free = ~nodes.fixed.ravel()
        kept = np.ones(weights.shape[1], bool) if nodes.linear is None else (weights == 1).T @ free
        weights.data *= np.repeat(free, np.diff(weights.indptr)) * kept[weights.indices]
        weights.eliminate_zeros()
        self.weights = weights
        unused = np.bincount(weights.indices, minlength=len(kept)) == 0
        coarse = weights.T.tocsr() @ (matrix @ weights) + sparse.diags_array(unused.astype(float), format="csr")
        coarse.sort_indices()
        self.coarser = _Level(coarse, Nodes(nodes.diffuses, unused.reshape(-1, self.fields)))

    def solve(self, right: np.ndarray, transposed: bool) -> tuple[np.ndarray, int]:
        """Return the solutions, NaN where their backward error is too large, and the number of cycles."""
        count, cycles = right.shape[1], 0
        right = np.pad(right, ((0, 0), (0, LANES - count if count > 1 else 0)))
        matrix = self.matrix.T if transposed else self.matrix

        def preconditioned(columns: np.ndarray) -> np.ndarray:
            nonlocal cycles
            cycles += 1
            return self.cycle(columns, transposed)

        def sizes(columns: np.ndarray) -> np.ndarray:
            by_node = columns.reshape(-1, self.fields, columns.shape[1])
            return np.sqrt(np.einsum("ijk,ijk->jk", by_node, by_node))

        def is_small(error: np.ndarray, x: np.ndarray) -> bool:
            """The preconditioned residual is about the error, whatever the contrasts and the fields' units."""
            scales = sizes(x)
            return not (sizes(error) > _ERROR * (scales + 1e-5 * scales.max(axis=0))).any()

        x, residual, scales = np.zeros_like(right), right, np.abs(self.diagonal)[:, None]
        with np.errstate(all="ignore"):
            for _ in range(_RESTARTS):
                converged = _bicgstab(lambda v: preconditioned(times(matrix, v)), preconditioned(residual), x, is_small)
                residual = right - times(matrix, x)
                solved = (np.abs(residual) <= 10 * TOLERANCE * scales * np.abs(x).max(axis=0)).all(axis=0) & converged
                if (solved | np.isnan(x[0])).all():
                    break
        return np.where(solved, x, np.nan)[:, :count], cycles

    def cycle(self, right: np.ndarray, transposed: bool) -> np.ndarray:
        """Return an approximate solution."""
        if self.exact:
            return np.ascontiguousarray(linalg.lu_solve(self.exact, right, int(transposed), check_finite=False))
        x = self._smoothed(right.copy(), transposed)
        if self.coarser:
            matrix = self.matrix.T if transposed else self.matrix
            x += times(self.weights, self.coarser.cycle(times(self.weights.T, right - times(matrix, x)), transposed))
            x += self._smoothed(right - times(matrix, x), transposed)
        return x

    def _smoothed(self, right: np.ndarray, transposed: bool) -> np.ndarray:
        _substitute(right[None] if right.shape[1] > 1 else right.reshape(1, -1), *self.factors, transposed)
        return right


def _aggregated(matrix: sparse.csr_array, nodes: Nodes) -> sparse.csr_array:
    """The interpolation from aggregates of nodes that are strongly coupled both ways, so that none spans a jump."""
    from pyamg.aggregation import standard_aggregation
    from pyamg.strength import classical_strength_of_connection

    fields = len(nodes.diffuses)
    blocks = [matrix[k::fields, k::fields] if fields > 1 else matrix for k in np.flatnonzero(nodes.diffuses)]
    scaled = [sparse.diags_array(1 / np.where(each.diagonal(), each.diagonal(), np.inf)) @ each for each in blocks]
    operator = sum(scaled[1:], scaled[0])
    strong = classical_strength_of_connection(operator, _STRONG, norm="min").astype(bool)
    strong = strong.multiply(strong.T).tocsr()
    aggregates = standard_aggregation(strong)[0].astype(float)
    filtered = operator.multiply(strong).tocsr()
    filtered += sparse.diags_array(operator.sum(axis=1) - filtered.sum(axis=1))
    damping = 4 / 3 / np.maximum(abs(filtered).sum(axis=1), 1e-300)
    return aggregates - sparse.diags_array(damping) @ (filtered @ aggregates)


def _bicgstab(apply: Map, residual: np.ndarray, x: np.ndarray, is_small: Callable[..., bool]) -> bool:
    """Van der Vorst's method on each column. It improves `x`, and returns whether the residual became small."""

    def ratio(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.divide(a, b, out=np.zeros_like(a), where=b != 0)

    def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->j", a, b)

    shadow, direction = residual.copy(), residual.copy()
    overlap = dot(shadow, residual)
    for _ in range(_ITERATIONS):
        image = apply(direction)
        length = ratio(overlap, dot(shadow, image))
        x += length * direction
        residual -= length * image
        if is_small(residual, x):
            return True
        second = apply(residual)
        damping = ratio(dot(second, residual), dot(second, second))
        x += damping * residual
        residual -= damping * second
        if is_small(residual, x):
            return True
        before, overlap = overlap, dot(shadow, residual)
        direction = residual + ratio(overlap, before) * ratio(length, damping) * (direction - damping * image)
    return False


@_compiled
def _factor_incompletely(values, shift, ends, columns, middles, ratios, inverses, row):  # type: ignore[no-untyped-def]
    """L D U on the matrix's own pattern. Row i of `ratios` has L before `middles[i]` and U after it.

    Returns whether each pivot has kept the sign of its diagonal.
    """
    is_stable = True
    for i in range(len(middles)):
        middle = ends[i]
        for k in range(_u(ends[i]), _u(ends[i + 1])):
            row[_u(columns[k])] = values[k]
            middle += columns[k] < i
        row[i] = diagonal = row[i] * (1 + shift)
        for k in range(_u(ends[i]), _u(middle)):
            j = _u(columns[k])
            entry = row[j]
            ratios[k] = entry * inverses[j]
            for m in range(_u(middles[j] + 1), _u(ends[j + _u(1)])):
                row[_u(columns[m])] -= entry * ratios[m]  # what falls outside the pattern is never read
        pivot = row[i]
        is_stable &= pivot * diagonal >= 0
        middles[i], inverses[i] = middle, 1 / pivot
        for k in range(_u(middle), _u(ends[i + 1])):
            ratios[k] = row[_u(columns[k])] / pivot
    return is_stable


@_compiled
def _substitute(x, ends, columns, middles, ratios, inverses, transposed):  # type: ignore[no-untyped-def]
    count = len(middles)
    for step in range(2 * count):
        back = step >= count
        i = 2 * count - 1 - step if back else step
        first, last = (middles[i] + 1, np.int64(ends[i + 1])) if back != transposed else (np.int64(ends[i]), middles[i])
        value = load(x, 0, i, 0)
        if transposed:
            for k in range(_u(first), _u(last)):
                store(x, 0, columns[k], 0, load(x, 0, columns[k], 0) - np.float64(ratios[k]) * value)
        else:
            value = value * inverses[i] if back else value
            for k in range(_u(first), _u(last)):
                value -= np.float64(ratios[k]) * load(x, 0, columns[k], 0)
        store(x, 0, i, 0, value * inverses[i] if transposed and not back else value)
