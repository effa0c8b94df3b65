"""Refinement of a mesh of simplices by cutting edges, which leaves no hanging vertex."""

import itertools

import numpy as np

from pdeinfer.mesh.mesh import Mesh


def cut_edges(mesh: Mesh, edges: np.ndarray, share: float) -> Mesh:
    """The mesh with a new vertex on each of `edges`, at `share` of the way from its first end to its second.

    The edges are distinct, and are cut in order. Vertices keep their numbers, and sides and regions their extent.
    """
    near, far = mesh.points[edges.T]
    cells, parents = _split(mesh.cells, edges, len(mesh.points))
    return Mesh(
        np.vstack([mesh.points, near + share * (far - near)]),
        mesh.cell_type,
        cells,
        sides={name: _split(facets, edges, len(mesh.points))[0] for name, facets in mesh.sides.items()},
        regions={name: np.flatnonzero(np.isin(parents, members)) for name, members in mesh.regions.items()},
    )


def _split(simplices: np.ndarray, edges: np.ndarray, vertices: int) -> tuple[np.ndarray, np.ndarray]:
    """The pieces and their parents, when edge k gets the vertex `vertices + k`.

    Every simplex takes its edges in that same order, so neighbours cut the facet between them alike.
    """
    scale, parents = vertices + len(edges), np.arange(len(simplices))
    keys, pairs = edges @ [scale, 1], np.array(list(itertools.permutations(range(simplices.shape[1]), 2)))
    order = np.argsort(keys)
    while True:
        own = simplices[:, pairs] @ [scale, 1]
        numbers = np.where(np.isin(own, keys), order[np.searchsorted(keys, own, sorter=order) % len(keys)], len(keys))
        cut = np.flatnonzero(numbers.min(axis=1) < len(keys))
        if not len(cut):
            return simplices, parents
        ends, new = pairs[numbers[cut].argmin(axis=1)], vertices + numbers[cut].min(axis=1)
        simplices, parents = np.vstack([simplices, simplices[cut]]), np.append(parents, parents[cut])
        simplices[cut, ends[:, 0]], simplices[np.arange(-len(cut), 0), ends[:, 1]] = new, new
