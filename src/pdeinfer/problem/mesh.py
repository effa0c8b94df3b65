"""Gmsh meshes, with their named boundaries and regions."""

from pathlib import Path
from typing import Any

import numpy as np

from pdeinfer.errors import InputError
from pdeinfer.problem import limits
from pdeinfer.problem.files import Arrays
from pdeinfer.problem.messages import listing, shorten
from pdeinfer.problem.statement import Mesh
from pdeinfer.reference import simplex

# The corners of each facet, in Gmsh's numbering.
_FACETS = {
    "triangle": [(0, 1), (1, 2), (2, 0)],
    "quad": [(0, 1), (1, 2), (2, 3), (3, 0)],
    "tetra": [(0, 1, 2), (0, 1, 3), (0, 2, 3), (1, 2, 3)],
    "hexahedron": [(0, 1, 2, 3), (4, 5, 6, 7), (0, 1, 5, 4), (1, 2, 6, 5), (2, 3, 7, 6), (3, 0, 4, 7)],
}
_CORNERS = {"line": 2, "triangle": 3, "quad": 4, "tetra": 4, "hexahedron": 8}
UNNAMED = "unnamed"  # the part of the boundary that no group holds
_SLACK = 0.1  # of a cell's size: a point on a curved boundary lies beyond the straight facets


def read(path: Path) -> Arrays:
    import meshio.gmsh

    limits.require(path.stat().st_size, limits.MESH_BYTES, "bytes")
    try:
        raw = meshio.gmsh.read(path)
    except Exception as error:  # meshio lets through whatever its parsing raises
        if "Incompatible cell data" in str(error):
            raise InputError("some elements are in no physical group; save the mesh without Mesh.SaveAll") from None
        raise InputError(f"this is not a mesh in Gmsh's format 2.2 or 4.1 ({shorten(error, 100)})") from None
    dimension = max((block.dim for block in raw.cells), default=0)
    kinds = {block.type.rstrip("0123456789") for block in raw.cells if block.dim == dimension}
    if len(kinds) != 1 or not kinds <= _FACETS.keys():
        raise InputError(
            f"the cells must all be one of {listing(_FACETS)}, but are {listing(sorted(kinds)) or 'missing'}. "
            "Once a physical group exists, Gmsh saves only the cells that are in one"
        )
    (kind,) = kinds
    listed, regions = _elements(raw, dimension, _CORNERS[kind])
    # Format 2.2 repeats a cell for each group that holds it.
    first, inverse = _distinct(listed)
    used, cells = np.unique(listed[first], return_inverse=True)
    points = raw.points[used]
    if not np.isfinite(points).all() or np.ptp(points[:, dimension:], axis=0).sum() > 1e-9 * np.ptp(points):
        raise InputError("the points must be finite, and a mesh of two dimensions must lie in the x-y plane")
    arrays = {"points": points[:, :dimension], "cell_type": np.array(kind), "cells": cells.reshape(len(first), -1)}
    boundaries = _boundaries(raw, dimension, listed[first][:, _FACETS[kind]])
    groups = {
        "boundary": {name: np.searchsorted(used, facets) for name, facets in boundaries.items()},
        "region": {name: np.unique(inverse[members]) for name, members in regions.items()},
    }
    for role, members in groups.items():
        arrays[f"{role}_names"] = np.array(list(members), dtype=str)
        arrays |= {f"{role}_{index}": each for index, each in enumerate(members.values())}
    return arrays


def _elements(raw: Any, dimension: int, corners: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The corners of the elements of one dimension, and each physical group's members among them."""
    blocks = [index for index, block in enumerate(raw.cells) if block.dim == dimension]
    if not blocks:
        return np.zeros((0, corners), int), {}
    elements = np.concatenate([raw.cells[index].data[:, :corners] for index in blocks]).astype(np.int64)
    starts = np.cumsum([0, *(len(raw.cells[index]) for index in blocks)])
    physical = raw.cell_data.get("gmsh:physical", [])
    tags = np.concatenate([physical[index] for index in blocks]) if len(physical) == len(raw.cells) else np.zeros(0)
    names = {int(tag): name for name, (tag, own) in raw.field_data.items() if own == dimension}
    groups = {names.get(tag, str(tag)): np.flatnonzero(tags == tag) for tag in np.unique(tags).tolist() if tag}
    for name in names.values():
        if name in raw.cell_sets:  # format 4.1, where an element can be in several groups
            members = (raw.cell_sets[name][index] for index in blocks)
            groups[name] = np.concatenate(
                [start + each.astype(int) for start, each in zip(starts, members, strict=False)]
            )
    return elements, {name: members for name, members in groups.items() if len(members)}


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct set of vertices first occurs, and which of them each row is."""
    ordered = np.sort(rows, axis=1)
    order = np.lexsort(ordered.T)
    new = np.r_[True, (np.diff(ordered[order], axis=0) != 0).any(axis=1)]
    first = order[new]
    inverse = np.empty(len(rows), int)
    inverse[order] = np.argsort(np.argsort(first))[np.cumsum(new) - 1]
    return np.sort(first), inverse


def _boundaries(raw: Any, dimension: int, facets: np.ndarray) -> dict[str, np.ndarray]:
    """The named groups on the outer boundary. Groups inside the mesh are not sides."""
    facets = facets.reshape(-1, facets.shape[-1])
    listed, groups = _elements(raw, dimension - 1, facets.shape[1])
    first, kind = _distinct(np.concatenate([facets, listed]))
    outer = np.bincount(kind[: len(facets)], minlength=len(first)) == 1
    members = {name: np.unique(kind[len(facets) + each]) for name, each in groups.items()}
    members = {name: each[outer[each]] for name, each in members.items()}
    named = np.concatenate([np.zeros(0, int), *members.values()])
    members[UNNAMED] = np.union1d(members.get(UNNAMED, named[:0]), np.setdiff1d(np.flatnonzero(outer), named))
    return {name: facets[first[each]] for name, each in members.items() if len(each)}


def from_arrays(arrays: Arrays) -> Mesh:
    boundaries, regions = (
        {name: arrays[f"{role}_{index}"] for index, name in enumerate(arrays[f"{role}_names"].tolist())}
        for role in ("boundary", "region")
    )
    return Mesh(arrays["points"], str(arrays["cell_type"]), arrays["cells"], boundaries, regions)


def first_outside(mesh: Mesh, points: np.ndarray, boundary: str | None = None) -> int | None:
    """The first of `points` that is in no cell, or on no facet of `boundary`."""
    from scipy.spatial import KDTree

    elements = mesh.cells if boundary is None else mesh.boundaries[boundary]
    corners = mesh.points[simplex.pieces(elements, mesh.points.shape[1] - (boundary is not None))]
    centres = corners.mean(axis=1)
    tree, reach = KDTree(centres), (1 + 4 * _SLACK) * np.linalg.norm(corners - centres[:, None], axis=2).max()
    distinct, first = np.unique(points, axis=0, return_index=True)
    missed = np.arange(len(distinct))
    for rank in range(1, min(6, len(corners)) + 1):
        missed = missed[~_holds(corners[tree.query(distinct[missed], [rank])[1][:, 0]], distinct[missed])]
    for index in missed[np.argsort(first[missed])]:
        if not _holds(corners[tree.query_ball_point(distinct[index], reach)], distinct[index]).any():
            return int(first[index])
    return None


def _holds(corners: np.ndarray, points: np.ndarray) -> np.ndarray:
    edges, offsets = corners[:, 1:] - corners[:, :1], points - corners[:, 0]
    weights = np.einsum("nd,nde->ne", offsets, np.linalg.pinv(edges))
    distance = np.linalg.norm(offsets - np.einsum("ne,ned->nd", weights, edges), axis=1)
    inside = (weights.min(axis=1) >= -_SLACK) & (weights.sum(axis=1) <= 1 + _SLACK)
    return inside & (distance <= _SLACK * np.linalg.norm(edges, axis=2).max(axis=1))
