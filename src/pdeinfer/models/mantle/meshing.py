"""The mesh of a section or of the globe, fine in the weak zones, the plates and the slabs."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from pdeinfer import ranks
from pdeinfer.errors import InputError
from pdeinfer.models.mantle.earth.earth import Earth
from pdeinfer.models.mantle.earth.sphere import CORE_RADIUS, RADIUS, UPPER_MANTLE
from pdeinfer.models.mantle.structure import PLATE_THICKNESS, Structure
from pdeinfer.stokes import Annulus, Mesh, Shell
from pdeinfer.stokes.mesh import memory

GROWTH = {2: 0.5, 3: 2.0}  # of the cells with distance; in 3D as fast as still keeps a core on the finest
FLATNESS = {2: 1.0, 3: 2.0}  # of the upper mantle's cells


def mesh_of(structure: Structure, scale: float) -> Mesh:
    """With every cell `scale` times its stated size."""
    earth = structure.earth
    sizes, dim = earth.sizes, earth.geometry.dim

    def size(x: np.ndarray) -> np.ndarray:
        points = x.reshape(-1, dim)
        depth = RADIUS - np.linalg.norm(points, axis=1)
        from_plates = np.clip(depth - PLATE_THICKNESS, 0, structure.from_slabs(points))
        coarsening = max(scale, 1)  # a coarser mesh grows as fast; a finer one halves every cell
        wanted = np.minimum(
            coarsening * sizes.finest + GROWTH[dim] * structure.weakness(points).gap,
            coarsening * sizes.plates + GROWTH[dim] * from_plates,
        )
        return np.minimum(wanted, coarsening * sizes.coarsest).reshape(x.shape[:-1])

    require_memory(earth, scale)
    mesh = Mesh(_domain(earth)).refine_to(size)
    for _ in range(round(-np.log2(scale))):
        mesh = mesh.adapt(refine=True)
    return mesh


@contextmanager
def refusing() -> Iterator[None]:
    """Turn a mesh that is too large for the memory into an `InputError`."""
    try:
        yield
    except MemoryError as error:
        raise InputError(f"mantle.mesh: {error}") from None


def require_memory(earth: Earth, scale: float) -> None:
    """For the cells of the plates, or of the weak zones' cores: a quick bound, before any mesh is built."""
    geometry, sizes = earth.geometry, earth.sizes
    surface = 4 * np.pi * RADIUS**2 if geometry.dim == 3 else RADIUS * np.radians(geometry.length)
    boundaries = earth.steps.length.sum() if geometry.dim == 3 else len(earth.steps)
    in_cores = boundaries * sizes.core * min(sizes.depth, sizes.width) / sizes.finest**geometry.dim
    cells = max(surface * PLATE_THICKNESS / sizes.plates**geometry.dim, in_cores) / scale**geometry.dim
    with refusing():
        memory.require(ranks.world(), int(cells), geometry.dim, 2)


def _domain(earth: Earth) -> Annulus | Shell:
    """Root cells that halve to the finest size, with the base of the upper mantle between two layers of them."""
    geometry, sizes = earth.geometry, earth.sizes
    root = sizes.finest * 2.0 ** np.floor(np.log2(max(sizes.coarsest / sizes.finest, 1)))
    upper = int(np.ceil(FLATNESS[geometry.dim] * UPPER_MANTLE / root - 0.1))
    lower = int(np.ceil((RADIUS - UPPER_MANTLE - CORE_RADIUS) / root))
    radii = np.append(
        np.linspace(CORE_RADIUS, RADIUS - UPPER_MANTLE, lower + 1)[1:],
        np.linspace(RADIUS - UPPER_MANTLE, RADIUS, upper + 1)[1:-1],
    ).tolist()
    arc = np.radians(geometry.length if geometry.dim == 2 else 90)
    cells = upper + lower, max(int(np.ceil(RADIUS * arc / root)), int(np.ceil(arc)))
    if geometry.dim == 3:
        return Shell(CORE_RADIUS, RADIUS, cells, radii=radii)
    return Annulus(CORE_RADIUS, RADIUS, cells, angles=(0, arc) if geometry.has_walls else None, radii=radii)
