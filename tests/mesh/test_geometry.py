"""Facets, normals, locating, quadrature and refinement, on sheared boxes whose geometry is known."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from pdeinfer.mesh.mesh import Mesh
from pdeinfer.mesh.refinement import cut_edges

SHEAR = np.array([[2.0, 0.3, 0.1], [-0.5, 1.0, 0.2], [0.1, 0.4, 0.5]])


@pytest.fixture(params=["triangle", "quad", "tetra", "hexahedron"])
def box(request, grid):
    """Distorted inside. Its sides are the planes y = 1 and, within it, x = 1/2."""
    points, cells = grid(request.param, 4)
    moved = points + 0.03 * np.sin(2 * np.pi * points) * np.cos(3 * np.roll(points, 1, axis=1))
    mesh = Mesh(moved, request.param, cells, sides={}, regions={})
    facets = mesh.facet_vertices(np.unique(mesh.lowest_numbers))
    on = {"top": points[:, 1] == 1, "middle": points[:, 0] == 0.5}
    return replace(mesh, sides={name: facets[own[facets].all(axis=1)] for name, own in on.items()})


def test_an_interior_side_is_kept_but_is_no_boundary(box):
    stored = Mesh.from_arrays(box.to_arrays())
    assert list(stored.boundaries) == ["top"]
    points, weights = stored.quadrature(2, stored.sides["middle"])
    assert weights @ (points[:, 0] * points[:, 1] ** 2) == pytest.approx(1 / 6)


def test_rules_integrate_a_cubic(box):
    for facets, integral in [(None, 1 / 6), (box.sides["top"], 1 / 3)]:
        points, weights = box.quadrature(2, facets)
        assert weights @ (points[:, 0] ** 2 * points[:, 1]) == pytest.approx(integral)


def test_points_and_normals_in_a_sheared_box(box):
    shear = SHEAR[: box.dimension, : box.dimension]
    mesh = replace(box, points=box.points @ shear)
    unit = np.random.default_rng(0).uniform(-0.2, 1.2, (500, box.dimension))
    found, inside = mesh.locate(unit @ shear), (np.abs(unit - 0.5) < 0.5).all(axis=1)
    assert np.array_equal(found.outside < 1e-9, inside)
    placed = mesh.element.place(mesh.corner_points[found.cells], found.reference[None])[0]
    np.testing.assert_allclose(placed[inside], unit[inside] @ shear, atol=1e-9)
    unit[:, 1] = 1
    on_top, gradient = unit[inside] @ shear, np.linalg.inv(shear)[:, 1]
    normal = gradient / np.linalg.norm(gradient)
    assert np.abs(mesh.normals_at(on_top, mesh.sides["top"]) - normal).max() < 1e-12
    assert mesh.locate_on(on_top, mesh.sides["top"])[1].max() < 1e-9
    assert mesh.locate_on(on_top + 0.2 * normal, mesh.sides["top"])[1].min() > 0.1


@pytest.mark.parametrize("box", ["triangle", "tetra"], indirect=True)
def test_cutting_edges_keeps_an_interior_side_on_the_cells(box):
    pairs = list(itertools.combinations(range(box.dimension + 1), 2))
    edges = np.unique(np.sort(box.cells[:, pairs].reshape(-1, 2)), axis=0)
    finer = cut_edges(box, edges, share=0.5)
    assert len(finer.cells) == 2**box.dimension * len(box.cells)
    assert len(finer.outer_facets) == 2 ** (box.dimension - 1) * len(box.outer_facets)
    assert (finer.facet_numbers(finer.sides["middle"]) >= 0).all()
    assert finer.quadrature(1, finer.sides["middle"])[1].sum() == pytest.approx(1)


@pytest.mark.parametrize("box", ["triangle", "tetra"], indirect=True)
def test_normals_among_thin_facets_obey_the_divergence_theorem(box):
    ends = box.cells[:, list(itertools.permutations(range(box.dimension + 1), 2))].reshape(-1, 2)
    on_wall = box.points[:, 0] == 0
    mesh = cut_edges(box, np.unique(ends[on_wall[ends[:, 0]] & ~on_wall[ends[:, 1]]], axis=0), share=0.02)
    facets = mesh.facet_vertices(mesh.outer_facets)
    points, weights = mesh.quadrature(4, facets)
    assert weights @ np.vecdot(points + 1, mesh.normals_at(points, facets)) == pytest.approx(mesh.dimension, rel=1e-10)
