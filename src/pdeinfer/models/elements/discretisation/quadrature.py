"""Points in cells, at which the basis is evaluated: quadrature points, boundary nodes or places of observation."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import sparse

from pdeinfer.mesh.element import Element
from pdeinfer.models.elements.discretisation.spaces import Space, Unstructured
from pdeinfer.problem.statement import Side

_NODE = Element(0, 1)


@dataclass(frozen=True, eq=False)
class Patch:
    """Arrays are shaped (points per cell, cells, ...), with 1 along an axis on which they do not vary."""

    axes: tuple[str, ...]
    element: Element
    cells: np.ndarray
    nodes: np.ndarray
    reference: np.ndarray
    coordinates: np.ndarray
    inverse: np.ndarray  # the derivatives of the reference coordinates
    weights: np.ndarray
    normals: np.ndarray | None = None
    _operators: dict = field(default_factory=dict, init=False)

    @property
    def shape(self) -> tuple[int, int]:
        return self.coordinates.shape[0], self.coordinates.shape[1]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def flat(self, values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values, self.shape).ravel()

    def chain_rule(self, axes: Sequence[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The basis, differentiated along `axes`, is the sum of table[point, cell, node] * factor[point, cell]."""
        for along in itertools.product(range(len(self.axes)), repeat=len(axes)):
            factor = np.ones((1, 1))
            for reference_axis, axis in zip(along, axes, strict=True):
                factor = factor * self.inverse[..., reference_axis, self.axes.index(axis)]
            if factor.any():
                yield self.element.tabulate(self.reference, along), factor

    def operator(self, axes: tuple[str, ...], component: int, components: int, size: int) -> sparse.csr_array:
        """From the `size` values of all fields at the nodes to one field's derivative at the points."""
        if (axes, component, components) not in self._operators:
            width = self.nodes.shape[1]
            values = np.zeros((*self.shape, width))
            for table, factor in self.chain_rule(axes):
                values += table * factor[..., None]
            columns = np.broadcast_to((self.nodes * components + component).astype(np.int32), values.shape)
            starts = np.arange(0, values.size + 1, width, dtype=np.int32)
            self._operators[axes, component, components] = sparse.csr_array(
                (values.ravel(), columns.ravel(), starts), shape=(self.count, size)
            )
        return self._operators[axes, component, components]


def _patch(space: Space, cells: np.ndarray, reference: np.ndarray, weights: np.ndarray) -> Patch:
    inverse, volumes = space.mapping(cells, reference)
    coordinates = space.place(cells, reference)
    weights = weights * volumes * (coordinates[..., space.axes.index("r")] if "r" in space.axes else 1.0)
    return Patch(space.axes, space.element, cells, space.nodes[cells], reference, coordinates, inverse, weights)


def interior(space: Space) -> Patch:
    points, weights = space.element.quadrature()
    return _patch(space, np.arange(len(space.nodes)), points[:, None], weights[:, None])


def on_sides(space: Space, sides: Sequence[Side]) -> Iterator[Patch]:
    for facet, cells in _by_facet(space, sides):
        points, weights = space.element.facet_quadrature(facet)
        patch = _patch(space, cells, points[:, None], weights[:, None])
        normals = space.element.facet_normals[facet] @ patch.inverse
        lengths = np.linalg.norm(normals, axis=-1)
        yield replace(patch, weights=patch.weights * lengths, normals=normals / lengths[..., None])


def at_nodes(space: Space, sides: Sequence[Side] | None, taken: np.ndarray) -> Patch:
    """The nodes of the sides, or all nodes, apart from those `taken`; each acts as a cell with one node."""
    wanted = np.full(space.nodes.shape, sides is None)
    for facet, cells in _by_facet(space, sides or ()):
        wanted[np.ix_(cells, space.element.facet_nodes(facet))] = True
    cells, local = np.nonzero(wanted & ~taken[space.nodes])
    nodes, first = np.unique(space.nodes[cells, local], return_index=True)
    coordinates = space.place(cells[first], space.element.nodes[local[first]][None])
    nowhere = np.zeros((1, 1, 0))
    return Patch(space.axes, _NODE, cells[first], nodes[:, None], nowhere, coordinates, nowhere, np.ones((1, 1)))


def at_points(space: Space, points: np.ndarray, side: Side | None = None) -> Patch:
    """With the weight of a point source, and on a mesh's side with the normal of the nearest facet."""
    cells, reference = space.locate(points)
    patch = _patch(space, cells, np.nan_to_num(reference[None], nan=0.5), np.ones((1, 1)))
    radii = points[None, :, space.axes.index("r")] if "r" in space.axes else np.ones((1, 1))
    normals = None
    if side and isinstance(space, Unstructured):
        normals = space.mesh.normals_at(points, space.mesh.boundaries[side.name])[None]
    return replace(patch, reference=reference[None], coordinates=points[None], weights=radii, normals=normals)


def _by_facet(space: Space, sides: Sequence[Side]) -> Iterator[tuple[int, np.ndarray]]:
    if sides:
        cells, facets = np.concatenate([space.facets(side) for side in sides], axis=1)
        for facet in np.unique(facets):
            yield int(facet), np.unique(cells[facets == facet])
