"""Which cells of a mesh its named facets belong to."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from pdeinfer.models.elements.form.structure import Unsupported
from pdeinfer.problem.statement import Domain, Mesh
from pdeinfer.reference.element import CELL_TYPES, Element


def vertex_tags(mesh: Mesh) -> np.ndarray:
    """Random 64-bit numbers, so that a weighted sum of them names a facet or a node whichever cell it is seen from."""
    return np.random.default_rng(0).integers(2**64, size=len(mesh.points), dtype=np.uint64)


def corners_of(mesh: Mesh) -> tuple[Element, np.ndarray]:
    """The first-order element, and each cell's vertices in its order."""
    if mesh.cell_type not in CELL_TYPES:
        raise Unsupported(f"the mesh has cells of the type {mesh.cell_type}")
    simplex, order = CELL_TYPES[mesh.cell_type]
    return Element(mesh.points.shape[1], 1, simplex), mesh.cells[:, order]


class Facets:
    """A facet is numbered cell * per_cell + its number in the cell."""

    def __init__(self, mesh: Mesh) -> None:
        element, cells = corners_of(mesh)
        tags = vertex_tags(mesh)
        self.per_cell = len(element.facet_normals)
        keys = np.stack([tags[cells[:, element.facet_nodes(k)]].sum(axis=1) for k in range(self.per_cell)], axis=1)
        known, first, owners = np.unique(keys, return_index=True, return_counts=True)
        self.outer = first[owners == 1]
        self.named = {}
        for name, vertices in mesh.boundaries.items():
            self.named[name] = first[np.isin(known, tags[vertices].sum(axis=1))]


@lru_cache(maxsize=2)
def facets_of(mesh: Mesh) -> Facets:
    return Facets(mesh)


def check_coverage(domain: Domain, with_conditions: Sequence[str], with_flux: Sequence[str]) -> None:
    assert domain.mesh is not None
    facets = facets_of(domain.mesh)
    covered = np.concatenate([np.zeros(0, int), *(facets.named[name] for name in with_conditions)])
    if len(bare := np.setdiff1d(facets.outer, covered)):
        groups = [name for name, own in facets.named.items() if np.isin(own, bare).any()]
        where = f"the side {groups[0]}" if groups else f"a part of the mesh's boundary ({len(bare)} facets in no group)"
        raise Unsupported(f"{where} has no boundary condition")
    for name in with_flux:
        own = facets.named[name]
        if shared := [other for other in with_flux if other != name and np.isin(own, facets.named[other]).any()]:
            raise Unsupported(f"the sides {name} and {shared[0]} overlap, and both have a condition on the flux")
