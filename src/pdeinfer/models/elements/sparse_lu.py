"""Wide matrices, as in two and three dimensions: one draw at a time, by sparse LU factors."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import sparse

from pdeinfer.models.elements.banded import Matrices
from pdeinfer.models.elements.discretisation.esdirk import Timeline
from pdeinfer.models.elements.dissection import dissect
from pdeinfer.models.elements.frontal import Frontal

_KEPT_ENTRIES = 6e7  # of the factors that are kept between sweeps


class Sparse:
    def __init__(self, dofs: np.ndarray, places: np.ndarray) -> None:
        """`dofs` (cells, per cell) are those that each cell couples, and `places` say where the cells are."""
        starts = np.arange(0, dofs.size + 1, dofs.shape[1], dtype=np.int32)
        members = sparse.csr_array((np.ones(dofs.size, np.float32), dofs.ravel().astype(np.int32), starts))
        self.pattern = (members.T @ members).tocsr()
        self.size = self.pattern.nnz
        self.pattern.data = np.arange(self.size, dtype=np.int32)
        self.frontal = Frontal(self.pattern, dissect(dofs, places))

    def positions(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self.pattern[rows, columns]

    def _matrix(self, values: np.ndarray) -> Any:
        return sparse.csr_array((values.ravel(), self.pattern.indices, self.pattern.indptr), shape=self.pattern.shape)

    def factor(self, matrix: np.ndarray) -> Callable[..., np.ndarray]:
        """(size, 1) -> a solver for (1, dofs, lanes), which it overwrites."""
        factors = self.frontal.factor(matrix.ravel())

        def solve(right: np.ndarray, transposed: bool = False) -> np.ndarray:
            self.frontal.solve(factors, right[0], transposed)
            return right

        return solve

    def sweeper(
        self, matrices: Matrices, timeline: Timeline, varying: bool
    ) -> Callable[[np.ndarray, bool], np.ndarray]:
        assembled = lru_cache(maxsize=1)(lambda stage: matrices(slice(stage, stage + 1)))

        @lru_cache(maxsize=max(1, int(_KEPT_ENTRIES / self.frontal.entries)))
        def factored(stage: int, shift: float) -> tuple[Callable[..., np.ndarray], Any]:
            stiffness, mass = assembled(stage)
            if mass is None:
                return self.factor(stiffness), None
            return self.factor(stiffness + shift * mass), self._matrix(mass)

        def sweep(right: np.ndarray, transposed: bool) -> np.ndarray:
            links = timeline.influence if transposed else timeline.history
            earlier = np.empty_like(right) if transposed else right
            for s in range(timeline.size)[:: -1 if transposed else 1]:
                solve, mass = factored(s * varying, timeline.shifts[s])
                if mass is not None:
                    row = slice(*links.indptr[s : s + 2])
                    share = np.tensordot(links.data[row], earlier[links.indices[row]], 1)
                    right[s] -= share if transposed else mass @ share
                solve(right[s : s + 1], transposed)
                if mass is not None and transposed:
                    earlier[s] = mass.T @ right[s]
            return right

        return sweep
