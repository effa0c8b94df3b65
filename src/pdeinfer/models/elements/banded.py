"""Narrow matrices, as on an interval: many draws are factored at once, and whole sweeps in time run compiled.

Entry (i, j) of a matrix with half-width b is kept at 2 b i + j + b. It is factored as L D U without pivoting.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numba import njit

from pdeinfer.caches import jit
from pdeinfer.models.elements.discretisation.esdirk import Timeline
from pdeinfer.models.elements.lanes import LANES, aligned, less_product, load, product, quotient, store, zero_like

type Matrices = Callable[[slice], tuple[np.ndarray, np.ndarray | None]]  # stages -> dF/dU and dF/dV


class Banded:
    def __init__(self, dofs: np.ndarray) -> None:
        """`dofs` (cells, per cell) are those that each cell couples."""
        self.count = int(dofs.max()) + 1
        self.first, self.last = np.full(self.count, self.count), np.zeros(self.count, int)
        np.minimum.at(self.first, dofs, dofs.min(axis=1, keepdims=True))
        np.maximum.at(self.last, dofs, dofs.max(axis=1, keepdims=True))
        self.first, self.last = np.minimum.accumulate(self.first[::-1])[::-1].copy(), np.maximum.accumulate(self.last)
        self.half = int((self.last - np.arange(self.count)).max())
        self.size = self.count * (2 * self.half + 1)

    def positions(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return 2 * self.half * rows + columns + self.half

    def factor(self, matrix: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """(size, lanes), which is overwritten -> a solver for (1, dofs, lanes), which it overwrites."""
        factors = _narrowed(matrix[None])
        factor_bands(factors, self.last, self.half, matrix.shape[-1])
        return partial(self._solve, factors)

    def _solve(self, factors: np.ndarray, right: np.ndarray) -> np.ndarray:
        solve_bands(_narrowed(right), factors, self.first, self.last, self.half, right.shape[-1])
        return right

    def sweeper(
        self, matrices: Matrices, timeline: Timeline, varying: bool
    ) -> Callable[[np.ndarray, bool], np.ndarray]:
        """A solver of all stages' equations, or of their transposes, for (stages, dofs, lanes), which it overwrites."""
        stiffness, mass = (None if each is None else each.transpose(1, 0, 2) for each in matrices(slice(None)))
        assert stiffness is not None
        shifts, groups = np.unique(timeline.shifts, return_inverse=True)
        if varying:
            shifts, groups = timeline.shifts, np.arange(timeline.size)
        if mass is None:
            combined, mass, groups = stiffness, np.zeros((0, 0, stiffness.shape[-1])), groups * (len(stiffness) > 1)
        else:
            combined = np.multiply(shifts[:, None, None], mass, out=aligned(len(shifts), *mass.shape[1:]))
            combined += stiffness
        factors, masses = _narrowed(np.ascontiguousarray(combined)), _narrowed(aligned(*mass.shape, fill=mass))
        factor_bands(factors, self.last, self.half, combined.shape[-1])

        def sweep(right: np.ndarray, transposed: bool) -> np.ndarray:
            links = timeline.influence if transposed else timeline.history
            right = np.ascontiguousarray(right)
            work = _narrowed(aligned(len(right) if transposed else 1, *right.shape[1:]))
            couplings = links.indptr.astype(int), links.indices.astype(int), links.data
            band = self.first, self.last, self.half
            _sweep(_narrowed(right), work, factors, groups, masses, *couplings, *band, right.shape[-1], transposed)
            return right

        return sweep


def _narrowed(array: np.ndarray) -> np.ndarray:
    """One lane is a plain number; more must fill whole vectors."""
    assert array.flags.c_contiguous and (array.shape[-1] == 1 or array.shape[-1] % LANES == 0)
    return array[..., 0] if array.shape[-1] == 1 else array


_compiled = jit(error_model="numpy")


@_compiled
def factor_bands(matrices, last, half, lanes):  # type: ignore[no-untyped-def]
    for lane in range(0, lanes, LANES):
        for m in range(len(matrices)):
            for k in range(len(last)):
                pivot_row, width = 2 * half * k + half + k, last[k] - k
                inverse = quotient(1.0, load(matrices, m, pivot_row, lane))
                store(matrices, m, pivot_row, lane, inverse)
                for i in range(1, width + 1):
                    row = pivot_row + 2 * half * i
                    ratio = product(load(matrices, m, row, lane), inverse)
                    store(matrices, m, row, lane, ratio)
                    for j in range(1, width + 1):
                        above = load(matrices, m, pivot_row + j, lane)
                        store(matrices, m, row + j, lane, less_product(load(matrices, m, row + j, lane), ratio, above))
                for j in range(1, width + 1):
                    store(matrices, m, pivot_row + j, lane, product(load(matrices, m, pivot_row + j, lane), inverse))


@njit(inline="always")
def _solve(x, s, factors, m, first, last, half, down, across, lane):  # type: ignore[no-untyped-def]
    """Entry (i, j) is at down * i + across * j + half, so that swapping the two strides transposes."""
    for i in range(len(first)):
        total = load(x, s, i, lane)
        for j in range(first[i], i):
            total = less_product(total, load(factors, m, down * i + across * j + half, lane), load(x, s, j, lane))
        store(x, s, i, lane, total)
    for i in range(len(first) - 1, -1, -1):
        total = product(load(x, s, i, lane), load(factors, m, (down + across) * i + half, lane))
        for j in range(last[i], i, -1):
            total = less_product(total, load(factors, m, down * i + across * j + half, lane), load(x, s, j, lane))
        store(x, s, i, lane, total)


@_compiled
def solve_bands(x, factors, first, last, half, lanes):  # type: ignore[no-untyped-def]
    for lane in range(0, lanes, LANES):
        _solve(x, 0, factors, 0, first, last, half, 2 * half, 1, lane)


@_compiled
def _sweep(x, work, factors, groups, masses, starts, stages, weights, first, last, half, lanes, transposed):  # type: ignore[no-untyped-def]
    """x_s = A_s^-1 (x_s - M_s sum_j D_sj x_j) forwards, or x_s = A_s^-T (x_s - sum_j D_js M_j' x_j) backwards."""
    down, across = (1, 2 * half) if transposed else (2 * half, 1)
    source, target = (work, x) if transposed else (x, work)
    for lane in range(0, lanes, LANES):
        for count in range(len(x)):
            s = len(x) - 1 - count if transposed else count
            for phase in range(3):
                if phase == (1 if transposed else 2):
                    _solve(x, s, factors, groups[s], first, last, half, down, across, lane)
                elif not len(masses):
                    continue
                elif phase == 0:  # less the other stages' share
                    for i in range(len(first)):
                        total = load(x, s, i, lane) if transposed else zero_like(x)
                        for k in range(starts[s], starts[s + 1]):
                            total = less_product(total, weights[k], load(source, stages[k], i, lane))
                        store(target, s * transposed, i, lane, total)
                else:  # plus the product with the mass matrix
                    m, into = min(s, len(masses) - 1), s * transposed
                    for i in range(len(first)):
                        total = zero_like(x)
                        for j in range(first[i], last[i] + 1):
                            entry = load(masses, m, down * i + across * j + half, lane)
                            total = less_product(total, entry, load(target, into, j, lane))
                        kept = zero_like(x) if transposed else load(x, s, i, lane)
                        store(source, s, i, lane, less_product(kept, 1.0, total))
