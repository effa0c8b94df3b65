"""Layers of ever thinner cells around the corners and edges of a mesh at which a solution is singular.

There a higher order alone gains little. With one more layer for each order, the error falls exponentially again.
"""

import itertools
from functools import lru_cache

import numpy as np

from pdeinfer.mesh.mesh import Mesh
from pdeinfer.mesh.refinement import cut_edges
from pdeinfer.models.elements.discretisation.foci import Focus, bisected_mesh
from pdeinfer.models.elements.form.weak import Form

_SHRINK = 0.25  # the width of a layer, as a share of the one around it
_FIRST_LAYERS = 2  # more gain nothing at order two
# The interior angles, in units of pi, from which a ridge is singular. The solution goes as r^(pi / angle) between like
# conditions, as r^(pi / 2 angle) between a value and a flux, and worse for a clamped solid.
_ALIKE, _FLUX_JUMPS, _MIXED, _MIXED_SYSTEM = 1.2, 0.8, 0.6, 0.4
_FEW_CELLS = 1000  # a layer may add so many, or else half of what the mesh has; a jagged boundary would need more


@lru_cache(maxsize=4)
def refined_mesh(form: Form, layers: int, foci: frozenset[Focus]) -> Mesh:
    """Return the stated mesh with these layers, bisected around the foci."""
    return bisected_mesh(graded(form, layers), form.statement, foci)


def first_layers(form: Form) -> int:
    """Return how many layers a mesh starts with."""
    return _FIRST_LAYERS if len(singular_vertices(form)) else 0


@lru_cache(maxsize=8)
def graded(form: Form, layers: int) -> Mesh:
    """Return the stated mesh with these layers. Only triangles and tetrahedra are cut."""
    stated = form.statement.domain.mesh
    assert stated is not None
    if not layers or not len(corners := singular_vertices(form)):
        return stated
    coarser = graded(form, layers - 1)
    mesh = _with_layer(coarser, corners)
    return mesh if len(mesh.cells) - len(coarser.cells) <= max(_FEW_CELLS, len(stated.cells) / 2) else coarser


@lru_cache(maxsize=2)
def singular_vertices(form: Form) -> np.ndarray:
    """Return the vertices of ridges (vertices in 2D, edges in 3D) that are re-entrant or lie between conditions."""
    mesh = form.statement.domain.mesh
    if mesh is None or mesh.cell_type not in ("triangle", "tetra"):
        return np.zeros(0, int)
    tags = mesh.vertex_keys
    width = mesh.dimension - 1
    subsets = list(itertools.combinations(range(width + 1), width))
    ridges = {name: facets[:, subsets].reshape(-1, width) for name, facets in mesh.boundaries.items()}
    listed = np.concatenate(list(ridges.values()))
    keys, first, ridge = np.unique(tags[listed].sum(axis=1), return_index=True, return_inverse=True)
    changes = np.zeros((2, len(keys)), bool)  # of any condition, and of which fields are fixed
    terms = [term for term in form.terms if term.sides]
    fixed = [[term for term in terms if term.dirichlet and next(iter(term.integrands)).name == f] for f in form.fields]
    for kind, group in [*((0, [term]) for term in terms), *((1, group) for group in fixed)]:
        names = {side.name for term in group for side in term.sides}
        holds = np.concatenate([np.full(len(own), name in names) for name, own in ridges.items()])
        changes[kind] |= (np.bincount(ridge, holds) > 0) & (np.bincount(ridge, ~holds) > 0)
    mixed = _MIXED if len(form.statement.fields) == 1 else _MIXED_SYSTEM
    least = np.select([changes[1], changes[0]], [mixed, _FLUX_JUMPS], _ALIKE)
    return np.unique(listed[first[_angles(mesh, tags, keys) > least * np.pi]])


def _angles(mesh: Mesh, tags: np.ndarray, ridges: np.ndarray) -> np.ndarray:
    """The sum of the cells' angles at each of the ridges, which are named by sorted sums of tags."""
    corners = mesh.points[mesh.cells]
    normals = np.linalg.inv(corners[:, 1:] - corners[:, :1]).mT  # of the facet that faces each corner
    normals = np.concatenate([-normals.sum(axis=1, keepdims=True), normals], axis=1)
    normals /= np.linalg.norm(normals, axis=2, keepdims=True)
    total = np.zeros(len(ridges))
    own = tags[mesh.cells]
    for one, other in itertools.combinations(range(own.shape[1]), 2):
        keys = own.sum(axis=1) - own[:, one] - own[:, other]
        at = np.searchsorted(ridges, keys) % len(ridges)
        angles = np.arccos(np.clip(-np.vecdot(normals[:, one], normals[:, other]), -1, 1))
        total += np.bincount(at, angles * (ridges[at] == keys), len(ridges))
    return total


def _with_layer(mesh: Mesh, corners: np.ndarray) -> Mesh:
    """Cuts each edge that leads away from `corners`. In 3D the new cells are long along a singular edge."""
    singular = np.isin(np.arange(len(mesh.points)), corners)
    ends = mesh.cells[:, list(itertools.permutations(range(mesh.cells.shape[1]), 2))].reshape(-1, 2)
    edges = np.unique(ends[singular[ends[:, 0]] & ~singular[ends[:, 1]]], axis=0)
    return cut_edges(mesh, edges, share=_SHRINK)
