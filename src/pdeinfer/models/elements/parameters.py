"""From the latent vector to what the equations read: scalar unknowns and the coefficients of unknown functions.

Arrays have one column for each draw or tangent.
"""

import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np
from scipy import sparse

from pdeinfer.mesh.mesh import Mesh
from pdeinfer.models.elements.form.breakpoints import spans
from pdeinfer.models.elements.matern import Matern
from pdeinfer.posterior.prior.scalars import Unknowns
from pdeinfer.posterior.prior.transforms import Transform
from pdeinfer.problem.statement import Statement, Unknown

type Variables = dict[str, np.ndarray]  # each shaped (entries, 1 or stages, lanes)

SCALARS = "@scalars"
_STEP = 2e-3  # of fourth-order differences, which are then good to about 1e-12
_OFFSETS = _STEP * np.arange(-2.0, 3.0)
_SLOPE, _CURVATURE = np.array([1, -8, 0, 8, -1]) / (12 * _STEP), np.array([-1, 16, -30, 16, -1]) / (12 * _STEP**2)


class Elementwise:
    """values = transform(mixing @ latents), where the transform acts on each entry alone."""

    def __init__(
        self, transform: Callable[[np.ndarray], np.ndarray], size: int, mixing: np.ndarray | None = None
    ) -> None:
        self.transform, self.size, self.mixing = transform, size, mixing

    def values(self, latents: np.ndarray) -> np.ndarray:
        return self.transform(self._mixed(latents))

    def push(self, latent: np.ndarray, tangents: np.ndarray) -> np.ndarray:
        return self._derivative(latent, _SLOPE) * self._mixed(tangents)

    def pull(self, latent: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self._mixed(self._derivative(latent, _SLOPE) * weights, transposed=True)

    def bend(self, latent: np.ndarray, weights: np.ndarray, tangents: np.ndarray) -> np.ndarray | float:
        """The Hessian of weights . values, times the tangents."""
        return self._mixed(self._derivative(latent, _CURVATURE) * weights * self._mixed(tangents), transposed=True)

    def _mixed(self, vectors: np.ndarray, *, transposed: bool = False) -> np.ndarray:
        return vectors if self.mixing is None else (self.mixing.T if transposed else self.mixing) @ vectors

    def _derivative(self, latent: np.ndarray, stencil: np.ndarray) -> np.ndarray:
        return self.transform(self._mixed(latent) + _OFFSETS) @ stencil[:, None]


class Cells(Elementwise):
    """Constant on each of equal cells, or on each named region of the mesh."""

    def __init__(self, unknown: Unknown, statement: Statement, mesh: Mesh | None) -> None:
        given = unknown.prior.parameters
        self.axes, self.shape = unknown.axes, given.get("shape")
        self.bounds = np.array([spans(statement)[axis] for axis in self.axes])
        if self.shape is None:
            assert mesh is not None
            self.region = np.full(len(mesh.cells), -1)
            for index, name in enumerate(given["regions"]):
                self.region[mesh.regions[name]] = index
        super().__init__(Transform.of(given["prior"]), math.prod(self.shape) if self.shape else len(given["regions"]))

    def operator(self, points: np.ndarray, cells: np.ndarray, along: tuple[str, ...]) -> sparse.csr_array:
        if self.shape is None:
            columns = self.region[cells]
        else:
            position = (points - self.bounds[:, 0]) / np.ptp(self.bounds, axis=1) * self.shape
            columns = np.ravel_multi_index(tuple(np.floor(position).astype(int).T), self.shape, "clip", order="F")
        values = np.where(columns < 0, np.nan, 1.0)
        return sparse.csr_array((values, np.maximum(columns, 0), np.arange(len(points) + 1)), (len(points), self.size))


class Parameters:
    def __init__(self, statement: Statement, mesh: Mesh | None, stated_cells: Mapping[str, int], level: int) -> None:
        unknowns = Unknowns.of(statement)
        periodic = {axis.name for axis in statement.domain.axes if axis.periodic}

        def scalars(scores: np.ndarray) -> np.ndarray:
            return np.reshape([each(row) for each, row in zip(unknowns.transforms, scores, strict=True)], scores.shape)

        self.names, self._transforms = unknowns.names, unknowns.transforms
        self.functions: dict[str, Cells | Matern] = {
            each.name: Cells(each, statement, mesh)
            if each.prior.family == "Cells"
            else Matern(each, spans(statement), periodic, stated_cells, level)
            for each in statement.functions
        }
        self.blocks: dict[str, Elementwise | Matern] = {SCALARS: Elementwise(scalars, unknowns.size, unknowns.mixing)}
        self.blocks |= self.functions
        ends = [0, *itertools.accumulate(block.size for block in self.blocks.values())]
        self.slices = dict(zip(self.blocks, itertools.starmap(slice, itertools.pairwise(ends)), strict=True))
        self.size = ends[-1]

    def values(self, latents: np.ndarray) -> Variables:
        return {name: block.values(latents[self.slices[name]])[:, None] for name, block in self.blocks.items()}

    def natural(self, latents: np.ndarray) -> np.ndarray:
        """(count, size), with each scalar's latent replaced by its value, or its logarithm if its prior is in that."""
        count, natural = len(self.names), np.array(latents, float)
        values = self.blocks[SCALARS].values(natural[:, :count].T)
        for index, transform in enumerate(self._transforms):
            natural[:, index] = np.log(values[index]) if transform.exponential else values[index]
        return natural

    def push(self, latent: np.ndarray, tangents: np.ndarray) -> Variables:
        parts = {name: part for name, part in self.slices.items() if self.blocks[name].size}
        return {name: self.blocks[name].push(latent[part], tangents[part])[:, None] for name, part in parts.items()}

    def pull(self, latent: np.ndarray, weights: Variables, lanes: int) -> np.ndarray:
        pulled = np.zeros((self.size, lanes))
        for name in weights.keys() & self.blocks.keys():
            pulled[self.slices[name]] = self.blocks[name].pull(latent[self.slices[name]], weights[name][:, 0])
        return pulled

    def bend(self, latent: np.ndarray, weights: Variables, tangents: np.ndarray) -> np.ndarray:
        bent = np.zeros(tangents.shape)
        for name in weights.keys() & self.blocks.keys():
            part = self.slices[name]
            bent[part] = self.blocks[name].bend(latent[part], weights[name][:, 0], tangents[part])
        return bent

    def adopt(self, other: "Parameters", latents: np.ndarray) -> np.ndarray:
        """The latents of another resolution, as a start for a search in this one."""
        parts = []
        for name, block in self.blocks.items():
            own, source = latents[other.slices[name]], other.blocks[name]
            parts.append(block.adopt(source, own) if isinstance(block, Matern) and isinstance(source, Matern) else own)
        return np.concatenate(parts)
