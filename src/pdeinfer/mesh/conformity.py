"""Seams and overlaps. Finite elements take every facet with one cell for a boundary, so cells that touch must share it.

A part is a set of cells that are joined by facets.
"""

import itertools

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from pdeinfer.errors import InputError
from pdeinfer.mesh.mesh import Mesh
from pdeinfer.mesh.search import INSIDE

# Both are shares of the shortest edge of the facets at that place.
_COINCIDENT = 1e-3  # above the rounding of coordinates to six digits
_SLIVER = 0.1  # the gap between two parts that follow one curve, each with its own chords


def require_unfolded(mesh: Mesh) -> None:
    """Refuses cells without volume, and cells that lie on the same side of a facet that they share."""
    lowest = mesh.lowest_numbers.ravel()
    numbers = np.arange(len(lowest))
    # By reference facet, which bounds the memory.
    normals = np.stack([mesh.normals(each) for each in numbers.reshape(len(mesh.cells), -1).T], axis=1)
    normals = normals.reshape(-1, mesh.dimension)
    if len(flat := np.flatnonzero(np.isnan(normals[:, 0]))):
        raise InputError(f"the cell at {_place(mesh, flat[0])} is flat, or has a vertex twice")
    folded = (lowest != numbers) & (np.vecdot(normals, normals[lowest]) > 0) | (np.bincount(lowest)[lowest] > 2)
    if folded.any():
        raise InputError(f"cells overlap at {_place(mesh, np.argmax(folded))}: the mesh is folded, or has a part twice")


def fused_vertices(mesh: Mesh, parts: np.ndarray | None) -> np.ndarray:
    """For each vertex, the lowest one on the boundary that coincides with it; given `parts`, in another of them."""
    facets = mesh.facet_vertices(mesh.outer_facets)
    tolerances = np.full(len(mesh.points), np.inf)
    np.minimum.at(tolerances, facets, _COINCIDENT * _shortest_edges(mesh, facets)[:, None])
    outer = np.unique(facets)
    near = KDTree(mesh.points[outer]).query_ball_point(mesh.points[outer], tolerances[outer])
    one = np.repeat(outer, list(map(len, near)))
    other = outer[np.fromiter(itertools.chain.from_iterable(near), int)]
    joined = np.linalg.norm(mesh.points[one] - mesh.points[other], axis=1) <= tolerances[other]
    if parts is not None:
        part_of = np.zeros(len(mesh.points), int)
        part_of[mesh.cells] = parts[:, None]
        joined &= part_of[one] != part_of[other]
    labels = _components(one[joined], other[joined], len(mesh.points))
    return np.unique(labels, return_index=True)[1][labels]


def require_no_seam(mesh: Mesh, parts: np.ndarray, sides: list[np.ndarray]) -> None:
    """Refuses a boundary with a cell just beyond it, but for a slit in one part that is one of `sides` (numbers)."""
    numbers = mesh.outer_facets
    facets = mesh.facet_vertices(numbers)
    centres = mesh.points[facets].mean(axis=1)
    steps = mesh.normals(numbers) * _shortest_edges(mesh, facets)[:, None]
    own = parts[mesh.owners(numbers)[0]]

    def parts_beyond(share: float) -> np.ndarray:
        found = mesh.locate(centres + share * steps)
        return np.where(found.outside <= INSIDE, parts[found.cells], -1)

    touched = parts_beyond(2 * _COINCIDENT)
    for beyond in [touched, parts_beyond(_SLIVER)] if parts.any() else []:
        if (wrong := (beyond >= 0) & (beyond != own)).any():
            raise InputError(
                f"two parts of the mesh overlap or meet at {_place(mesh, numbers[np.argmax(wrong)])} without sharing "
                "their nodes, so the seam would be a boundary. Mesh them as one (in Gmsh: BooleanFragments or "
                "Coherence); or, if they are apart, set fuse = false"
            )
    closed = numbers[touched >= 0]
    slits = [side for side in sides if len(closed) and np.isin(side, closed).all()]
    if len(wrong := np.setdiff1d(closed, np.concatenate([closed[:0], *slits]))):
        raise InputError(
            f"the mesh touches or overlaps itself at {_place(mesh, wrong[0])} without sharing its nodes. If this is a "
            "slit, set fuse = false; if it is a seam whose nodes coincide, set fuse = true"
        )


def parts_of(mesh: Mesh) -> np.ndarray:
    """The number of each cell's part."""
    neighbours = mesh.owners(mesh.lowest_numbers)[0]
    return _components(np.indices(neighbours.shape)[0].ravel(), neighbours.ravel(), len(mesh.cells))


def _components(one: np.ndarray, other: np.ndarray, size: int) -> np.ndarray:
    return connected_components(coo_array((np.ones(len(one)), (one, other)), (size, size)), directed=False)[1]


def _shortest_edges(mesh: Mesh, facets: np.ndarray) -> np.ndarray:
    return np.linalg.norm(mesh.points[facets] - mesh.points[np.roll(facets, 1, axis=1)], axis=2).min(axis=1)


def _place(mesh: Mesh, facet: int | np.integer) -> str:
    centre = mesh.points[mesh.facet_vertices(np.array([facet]))[0]].mean(axis=0)
    return f"({', '.join(f'{each:.7g}' for each in centre)})"
