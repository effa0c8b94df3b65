"""Continuous piecewise polynomials on a box or on a mesh: where the nodes are, and in which cell a point lies."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from pdeinfer.models.elements.facets import corners_of, facets_of, vertex_tags
from pdeinfer.problem.statement import Axis, Mesh, Side
from pdeinfer.reference.element import Element

_OUTSIDE = 0.25  # of a cell: a curved boundary bulges past its straight facets
_INSIDE = 1e-9
_POINTS_AT_ONCE = 20_000


class Space(ABC):
    axes: tuple[str, ...]
    element: Element
    vertices: np.ndarray  # (cells, corners, axes): coordinates
    nodes: np.ndarray  # (cells, nodes of the element): numbers
    places: np.ndarray  # (cells, axes): where each cell is, by which to cut the mesh in halves
    affine: bool

    @cached_property
    def size(self) -> int:
        return int(self.nodes.max()) + 1

    @abstractmethod
    def locate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each point's cell, and its place in the reference cell, which is NaN outside the domain."""

    @abstractmethod
    def facets(self, side: Side) -> tuple[np.ndarray, np.ndarray]:
        """The cell of each facet of a side, and the facet's number in it."""

    def place(self, cells: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """(points, 1 or cells, axes) in the reference cell -> (points, cells, axes) in the domain."""
        weights, vertices = self.element.corners.tabulate(reference), self.vertices[cells]
        return sum(weights[..., k, None] * vertices[:, k] for k in range(vertices.shape[1]))  # type: ignore[return-value]

    def mapping(self, cells: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The derivatives of the reference coordinates (points or 1, cells, reference axis, axis), and the volumes."""
        reference = reference[:1] if self.affine else reference
        slopes = [self.element.corners.tabulate(reference, (axis,)) for axis in range(len(self.axes))]
        jacobian = self.vertices[cells].swapaxes(1, 2) @ np.stack(slopes, axis=-1)
        return np.linalg.inv(jacobian), np.abs(np.linalg.det(jacobian))


class Box(Space):
    """The product of intervals, cut at `lines`. Nodes are numbered for a narrow band."""

    affine = True

    def __init__(self, axes: Sequence[Axis], lines: Sequence[np.ndarray], order: int) -> None:
        self.axes, self.lines = tuple(axis.name for axis in axes), lines
        self.periodic = [axis.periodic for axis in axes]
        self.element = Element(len(axes), order)
        self.shape = tuple(len(cuts) - 1 for cuts in lines)
        self.indices = np.indices(self.shape).reshape(len(axes), math.prod(self.shape))
        self.places, corners = self.indices.T, self.element.corners.lattice
        self.vertices = np.zeros((math.prod(self.shape), len(corners), len(axes)))
        self.nodes = np.zeros((len(self.vertices), len(self.element.lattice)), int)
        for k in np.argsort(self.shape, kind="stable")[::-1]:
            self.vertices[..., k] = lines[k][self.indices[k][:, None] + corners[:, k]]
            count = order * self.shape[k] + (not self.periodic[k])
            along = (order * self.indices[k][:, None] + self.element.lattice[:, k]) % count
            if self.periodic[k]:  # folded, so that both ends are neighbours
                along = np.minimum(2 * along, 2 * (count - along) - 1)
            self.nodes = self.nodes * count + along

    def locate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cells, reference = np.zeros(len(points), int), np.zeros(points.shape)
        for k, cuts in enumerate(self.lines):
            at = cuts[0] + (points[:, k] - cuts[0]) % (cuts[-1] - cuts[0]) if self.periodic[k] else points[:, k]
            index = np.clip(np.searchsorted(cuts, at, side="right") - 1, 0, len(cuts) - 2)
            cells = cells * self.shape[k] + index
            reference[:, k] = np.clip((at - cuts[index]) / np.diff(cuts)[index], 0, 1)
        return cells, reference

    def facets(self, side: Side) -> tuple[np.ndarray, np.ndarray]:
        k = self.axes.index(str(side.axis))
        cells = np.flatnonzero(self.indices[k] == side.upper * (self.shape[k] - 1))
        return cells, np.full(len(cells), 2 * k + side.upper)

    def mapping(self, cells: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        widths = (self.vertices[cells, -1] - self.vertices[cells, 0])[None]
        return np.eye(len(self.axes)) / widths[..., None], widths.prod(axis=-1)


class Unstructured(Space):
    def __init__(self, axes: Sequence[Axis], mesh: Mesh, order: int, stated: Mesh | None = None) -> None:
        """`stated` is the mesh of simplices that `mesh` was cut from, if it is another."""
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        self.stated = None if stated is None or stated is mesh else Unstructured(axes, stated, 1)
        corners, cells = corners_of(mesh)
        self.axes, self.mesh = tuple(axis.name for axis in axes), mesh
        self.element, self.affine = Element(corners.dimension, order, corners.simplex), corners.simplex
        self.vertices = mesh.points[cells]
        # A cell's lowest corner, since cuts by centres are more jagged.
        self.places = self.vertices.min(axis=1) / np.median(np.ptp(self.vertices, axis=1), axis=0)
        shares = np.rint(corners.tabulate(self.element.lattice / order) * order**corners.dimension).astype(np.uint64)
        nodes = np.unique(vertex_tags(mesh)[cells] @ shares.T, return_inverse=True)[1].reshape(len(cells), -1)
        members = sparse.csr_array((np.ones(nodes.size), nodes.ravel(), np.arange(0, nodes.size + 1, len(shares))))
        self.nodes = np.argsort(reverse_cuthill_mckee((members.T @ members).tocsr(), symmetric_mode=True))[nodes]

    def facets(self, side: Side) -> tuple[np.ndarray, np.ndarray]:
        facets = facets_of(self.mesh)
        return np.divmod(facets.named[side.name], facets.per_cell)

    def locate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cells, reference, outside = self._nearest(points)
        if self.stated is None:
            reference[outside > _OUTSIDE] = np.nan
            return cells, reference
        # Which points count as inside must not depend on the layers, and a thin cell must not be extended far.
        doubtful = np.flatnonzero(outside > _INSIDE)
        parents, within = self.stated.locate(points[doubtful])
        reference[doubtful[np.isnan(within[:, 0])]] = np.nan
        far = np.isfinite(within[:, 0]) & (outside[doubtful] > _OUTSIDE)
        within = np.maximum(within[far], 0)
        moved = self.stated.place(parents[far], (within / np.maximum(within.sum(axis=1, keepdims=True), 1))[None])[0]
        cells[doubtful[far]], reference[doubtful[far]], _ = self._nearest(moved)
        return cells, reference

    def _nearest(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each point's cell, its place there, and how far outside that is."""
        from scipy.spatial import KDTree

        scale = np.ptp(self.mesh.points, axis=0)
        centres = self.vertices.mean(axis=1) / scale
        cells, reference, outside = np.zeros(len(points), int), np.zeros(points.shape), np.full(len(points), np.inf)

        def try_pairs(chosen: np.ndarray, candidates: np.ndarray) -> None:
            inside = self._pull_back(points[chosen], candidates)
            distance = self.element.beyond_facets(inside).max(axis=1)
            np.minimum.at(outside, chosen, distance)
            best = distance == outside[chosen]
            cells[chosen[best]], reference[chosen[best]] = candidates[best], inside[best]

        tree = KDTree(centres)
        for rank in range(1, min(4, len(centres)) + 1):
            waiting = np.flatnonzero(outside > _INSIDE)
            try_pairs(waiting, tree.query(points[waiting] / scale, [rank])[1][:, 0])
        # A thin cell's centre may be far from a point in it, so each cell looks for the points that are left.
        radii = (1 + _OUTSIDE) * np.linalg.norm(self.vertices / scale - centres[:, None], axis=2).max(axis=1)
        waiting = np.flatnonzero(outside > _INSIDE)
        for first in range(0, len(waiting), _POINTS_AT_ONCE):
            batch = waiting[first : first + _POINTS_AT_ONCE]
            near = KDTree(points[batch] / scale).query_ball_point(centres, radii, return_sorted=False)
            members = np.fromiter(itertools.chain.from_iterable(near), int)
            try_pairs(batch[members], np.repeat(np.arange(len(near)), list(map(len, near))))
        return cells, reference, outside

    @cached_property
    def _inverses(self) -> np.ndarray:
        return self.mapping(np.arange(len(self.nodes)), self.element.corners.nodes[:1, None])[0][0]

    def _pull_back(self, points: np.ndarray, cells: np.ndarray) -> np.ndarray:
        if self.affine:
            return np.matvec(self._inverses[cells], points - self.vertices[cells, 0])
        reference = np.full((1, *points.shape), 0.5)
        for _ in range(6):
            nearby = np.clip(reference, 0, 1)  # beyond the cell its map may fold over
            miss = points - self.place(cells, nearby)
            reference = nearby + (self.mapping(cells, nearby)[0] @ miss[..., None])[..., 0]
        return reference[0]
