"""Mesh files: their groups in each format, and their seams."""

import struct
import sys

import meshio
import numpy as np
import pytest

from pdeinfer.errors import InputError
from pdeinfer.mesh.reading import read_mesh

# Two unit squares side by side. Lines 1 to 4 are the floor's halves, the left wall and the edge between the squares.
POINTS = np.array([[0, 0, 0], [1, 0, 0], [2, 0, 0], [0, 1, 0], [1, 1, 0], [2, 1, 0]], float)
LINES = np.array([[0, 1], [2, 1], [0, 3], [1, 4]])
QUADS = np.array([[0, 1, 4, 3], [1, 2, 5, 4]])
BLOCKS = [("line", LINES), ("quad", QUADS)]


def described(path, **keys):
    """The length of each side, and the centre along x of each region."""
    mesh = read_mesh(path, **keys)[0]
    lengths = {name: round(mesh.quadrature(1, facets)[1].sum(), 4) for name, facets in mesh.sides.items()}
    lengths = {name: length for name, length in lengths.items() if not name.endswith(" only")}
    return lengths, {name: mesh.points[mesh.cells[own], 0].mean() for name, own in mesh.regions.items()}


def gmsh41(tags, names, binary):
    """Each line and each square is an entity, with these physical tags."""

    def row(kinds, *values):
        return struct.pack(f"={kinds}", *values) if binary else " ".join(map(str, values)).encode() + b"\n"

    entities, elements = row("4Q", 0, 4, 2, 0), row("4Q", 6, 6, 1, 6)
    for number, (vertices, own) in enumerate(zip([*LINES, *QUADS], tags, strict=True), 1):
        entities += row(f"i6dQ{len(own)}iQ", number, 0, 0, 0, 2, 1, 0, len(own), *own, 0)
        elements += row("3iQ", len(vertices) // 2, number, len(vertices) - 1, 1)
        elements += row(f"{len(vertices) + 1}Q", number, *(vertices + 1))
    sections = {
        "MeshFormat": f"4.1 {binary:d} 8\n".encode() + row("i", 1) * binary,
        "PhysicalNames": "\n".join([str(len(names)), *names, ""]).encode(),
        "Entities": entities,
        "Nodes": row("4Q3iQ6Q18d", 1, 6, 1, 6, 2, 5, 0, 6, *range(1, 7), *POINTS.ravel()),
        "Elements": elements,
    }
    return b"".join(f"${k}\n".encode() + v + b"\n" * binary + f"$End{k}\n".encode() for k, v in sections.items())


@pytest.mark.parametrize("form", ["text", "windows", "binary"])
def test_gmsh_entities_that_are_reversed_shared_or_in_no_group(tmp_path, form):
    names = ['1 1 "bed"', '1 2 "río seco"', '2 1 "east"', '2 3 "bed"']
    content = gmsh41([[1, -1], [8, -1], [-9, 8], [-2], [], [-1, 3]], names, binary=form == "binary")
    (path := tmp_path / "a.txt").write_bytes(content.replace(b"\n", b"\r\n") if form == "windows" else content)
    assert described(path) == ({"bed": 2, "río seco": 1, "8": 2, "9": 1, "unnamed": 3}, {"east": 1.5, "bed": 1.5})


@pytest.mark.parametrize("binary", [False, True])
def test_gmsh22_repeats_elements_and_names(tmp_path, binary):
    tags = [np.array([1, -1, 2]), np.array([1, 1, 2])]
    blocks = [("line", LINES[[0, 1, 1]]), ("quad", QUADS[[0, 1, 1]])]
    data, names = {"gmsh:physical": tags, "gmsh:geometrical": tags}, {"aa": [1, 1], "ab": [1, 2]}
    meshio.Mesh(POINTS, blocks, cell_data=data, field_data=names).write(path := tmp_path / "a", "gmsh22", binary=binary)
    path.write_bytes(path.read_bytes().replace(b'"ab"', b'"aa"'))
    assert described(path) == ({"aa": 2, "2": 1, "unnamed": 4}, {"aa": 1, "2": 1.5})


@pytest.mark.parametrize("ending", ["vtu", "vtk", "xdmf", "mesh", "meshb", "avs"])
def test_integer_tags(tmp_path, ending):
    data = {"material": [np.array([5, 5, 6, 7]), np.array([1, 2])]}
    meshio.Mesh(POINTS, BLOCKS, cell_data=data).write(path := tmp_path / f"a.{ending}")
    assert described(path) == ({"5": 2, "6": 1, "7": 1, "unnamed": 3}, {"1": 0.5, "2": 1.5})


def test_several_arrays_of_tags_and_mixed_cells(tmp_path):
    data = {"soil": [[0], [1, 1]], "owner id": [[4], [4, 4]], "porosity": [[0.1], [0.2, 0.3]]}
    blocks = [("quad", QUADS[:1]), ("triangle", [[1, 2, 5], [1, 5, 4]])]
    meshio.Mesh(POINTS, blocks, cell_data=data).write(path := tmp_path / "a.vtu")
    assert described(path) == ({"unnamed": 6}, {"soil_0": 0.5, "soil_1": 1.5, "owner_id_4": 1})


def test_med_families(tmp_path):
    mesh = meshio.Mesh(POINTS, BLOCKS, {"point_tags": [0, 0, 0, 1, 1, 1]}, {"cell_tags": [[-1, -2, 0, 0], [0, -3]]})
    mesh.point_tags, mesh.cell_tags = {1: ["roof"]}, {-1: ["floor", "mat"], -2: ["floor"], -3: ["clay"]}
    mesh.write(path := tmp_path / "a.med")
    assert described(path) == ({"roof": 2, "floor": 2, "mat": 1, "unnamed": 2}, {"clay": 1.5})


ABAQUS = """*Node
11, 0, 0\n12, 1, 0\n13, 2, 0\n14, 0, 1\n15, 1, 1\n16, 2, 1
*Element, type=T2D2
7, 11, 14
*Element, type=S4, elset=sand
1, 11, 12, 15, 14
*Element, type=S4
2, 12, 13, 16, 15
*Elset, elset=clay
2,
*Elset, elset=soil
sand, clay
*Elset, elset=walls
7
*Nset, nset=floor, generate
11, 12, 1
** the rest
*Nset, nset=floor
13
*Nset, nset=clay
12, 13, 15, 16
"""
SU2 = """NDIME= 2\nNELEM= 2\n9 0 1 4 3\n9 1 2 5 4\nNPOIN= 6\n0 0\n1 0\n2 0\n0 1\n1 1\n2 1\nNMARK= 2
MARKER_TAG= walls\nMARKER_ELEMS= 1\n3 0 3\nMARKER_TAG= floor\nMARKER_ELEMS= 2\n3 0 1\n3 1 2\n"""
NETGEN = """mesh3d\ndimension\n2\nsurfaceelements\n2\n2 1 0 0 4 1 2 5 4\n2 2 0 0 4 2 3 6 5
edgesegmentsgi2\n3\n1 0 1 2\n2 0 1 4\n3 0 2 3\npoints\n6\n0 0 0\n1 0 0\n2 0 0\n0 1 0\n1 1 0\n2 1 0
materials\n2\n1 soil\n2 soil\n\nbcnames\n3\n1\tfloor\n2\twalls\n3\tfloor\n\nendmesh\n"""


@pytest.mark.parametrize(
    ("name", "text", "regions"),
    [
        ("a.INP", ABAQUS, {"sand": 0.5, "clay": 1.5, "soil": 1}),
        ("a.su2", SU2, {"0": 1}),
        ("a.vol", NETGEN, {"soil": 1}),
    ],
    ids=["abaqus", "su2", "netgen"],
)
def test_names_that_meshio_loses(tmp_path, name, text, regions):
    (tmp_path / name).write_text(text)
    assert described(tmp_path / name) == ({"floor": 2, "walls": 1, "unnamed": 3}, regions)


def test_flac3d_groups(tmp_path, grid):
    points, cells = grid("hexahedron", 2)
    rows = [f"G {number} {x} {y} {z}" for number, (x, y, z) in enumerate(points, 1)]
    rows += [f"Z B8 {n} {' '.join(map(str, own[[0, 1, 3, 4, 2, 7, 5, 6]] + 1))}" for n, own in enumerate(cells, 1)]
    rows += ["F Q4 1 1 2 5 4", 'ZGROUP "rock" SLOT 1', "5 6 7 8", 'FGROUP "gate" SLOT 1', "1", ""]
    (tmp_path / "a.f3grid").write_text("\n".join(rows))
    assert described(tmp_path / "a.f3grid") == ({"gate": 0.25, "unnamed": 5.75}, {"rock": 0.75})


def test_a_format_that_needs_another_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "netCDF4", None)
    (tmp_path / "a.exo").write_bytes(b"CDF")
    with pytest.raises(InputError, match="pip install netCDF4"):
        read_mesh(tmp_path / "a.exo")


@pytest.mark.parametrize("ending", ["msh", "mdpa", "ply", "off", "dat", "vtu", "wkt"])
def test_a_file_that_was_cut_short(tmp_path, grid, ending):
    points, cells = grid("triangle", 1)
    meshio.Mesh(np.pad(points, ((0, 0), (0, 1))), [("triangle", cells)]).write(path := tmp_path / f"a.{ending}")
    assert described(path)[0] == {"unnamed": 4}
    content = path.read_bytes()
    for length in np.linspace(1, 0.6 * len(content), 8).astype(int):
        path.write_bytes(content[:length])
        with pytest.raises(InputError):
            read_mesh(path)


@pytest.fixture
def write(tmp_path):
    """A file of parts that share no node, each a pair of points and cells."""

    def write(cell_type, *parts, lines=None):
        starts = np.cumsum([0, *(len(points) for points, _ in parts)])
        points = np.vstack([points for points, _ in parts])
        blocks = [(cell_type, np.vstack([cells + start for (_, cells), start in zip(parts, starts, strict=False)]))]
        data = {} if lines is None else {"tag": [np.full(len(blocks[0][1]), -1), np.ones(len(lines), int)]}
        blocks += [] if lines is None else [("line", lines)]
        meshio.Mesh(np.pad(points, ((0, 0), (0, 3 - points.shape[1]))), blocks, cell_data=data).write(
            tmp_path / "a.vtu"
        )
        return tmp_path / "a.vtu"

    return write


@pytest.mark.parametrize("cell_type", ["triangle", "quad", "tetra", "hexahedron"])
@pytest.mark.parametrize(("scale", "origin"), [(1, 0), (1e-6, 0), (50, 6e6)])
def test_parts_are_fused_whatever_their_scale(grid, write, cell_type, scale, origin):
    points, cells = grid(cell_type, 2)
    beside = points + np.eye(points.shape[1])[0] + np.random.default_rng(0).normal(0, 1e-6, points.shape)
    path = write(cell_type, (points * scale + origin, cells), (beside * scale + origin, cells))
    mesh, notes = read_mesh(path)
    area = mesh.quadrature(1, mesh.sides["unnamed"])[1].sum() / scale ** (mesh.dimension - 1)
    assert area == pytest.approx(6 if mesh.dimension == 2 else 10, rel=1e-4)
    assert "fused" in notes[0] and len(read_mesh(path, fuse=False)[0].points) == 2 * len(points)


@pytest.mark.parametrize("cell_type", ["triangle", "hexahedron"])
@pytest.mark.parametrize(
    ("count", "size", "shift"),
    [(3, 1, 1), (4, 1, 1), (3, 1, 1.01), (2, 1, 0.7), (2, 0.3, 0.2), (2, 1, 0)],
    ids=["unmatched", "hanging", "sliver", "overlap", "enclosed", "twice"],
)
def test_parts_that_do_not_conform_are_refused(grid, write, cell_type, count, size, shift):
    points, cells = grid(cell_type, count)
    other = size * points + (shift if size < 1 else shift * np.eye(points.shape[1])[0])
    with pytest.raises(InputError, match=r"overlap .*at \("):
        read_mesh(write(cell_type, grid(cell_type, 2), (other, cells)))


def test_parts_that_are_apart_stay_so(grid, write):
    points, cells = grid("quad", 2)
    assert described(write("quad", (points, cells), (points + np.array([1.2, 0]), cells)))[0] == {"unnamed": 8}


def test_a_slit_is_kept_if_named_and_asked_about_if_not(grid, write):
    points, cells = grid("quad", 2)
    cells[2, 0] = 9  # the lower right square gets a vertex of its own at (0.5, 0)
    part = (np.vstack([points, [0.5, 0]]), cells)
    with pytest.raises(InputError, match=r"itself at \(0.5, 0.25\).*fuse"):
        read_mesh(path := write("quad", part))
    assert [described(path, fuse=fuse)[0]["unnamed"] for fuse in (True, False)] == [4, 5]
    assert described(write("quad", part, lines=[[3, 4], [4, 9]]))[0] == {"1": 1, "unnamed": 4}


@pytest.mark.parametrize(("centre", "message"), [([1.3, 0.5], "folded"), ([0.5, 0], "flat")])
def test_folded_and_flat_cells_are_refused(grid, write, centre, message):
    points, cells = grid("triangle", 2)
    points[4] = centre
    with pytest.raises(InputError, match=message):
        read_mesh(write("triangle", (points, cells)))
