"""Solves an assembled system on a few ranks: by sparse factors, or by algebraic multigrid if it is too large."""

import math
from functools import cache
from importlib.util import find_spec
from weakref import WeakKeyDictionary

import numpy as np
import scipy.sparse as sp
from scipy.linalg import qr

from pdeinfer.linalg.amg import Solve, gamg_cycle, pyamg_cycle
from pdeinfer.linalg.blocks import pattern
from pdeinfer.linalg.multifrontal import Multifrontal
from pdeinfer.linalg.parallel import Comm, Scatter, allreduce, gather, orthonormal
from pdeinfer.linalg.sparse import add_at
from pdeinfer.stokes.discretisation.boundary import Constraints
from pdeinfer.stokes.discretisation.nodes import Nodes

FACTOR_LIMIT = {2: 100_000, 3: 6000}  # unknowns
UNKNOWNS_PER_WORKER = 20_000
_plans: WeakKeyDictionary[Nodes, dict] = WeakKeyDictionary()


class CoarseSolver:
    """Inverts the sum over ranks of `matrix`, given on the local nodes, on the constrained functions.

    The rows of `null` span its null space. Those of `smooth` guide algebraic multigrid. Without them it factors.
    """

    def __init__(
        self, matrix: sp.bsr_array, constraints: Constraints, null: np.ndarray, smooth: np.ndarray | None = None
    ) -> None:
        self.matrix, self.constraints, self.comm = matrix, constraints, constraints.nodes.comm
        nodes, width, comm = constraints.nodes, constraints.width, self.comm
        counts = comm.allgather(nodes.owned)
        smooth = smooth if sum(counts) * width > FACTOR_LIMIT[nodes.dim] else None
        with_petsc = smooth is not None and find_spec("petsc4py") is not None
        workers = min(comm.size, math.ceil(sum(counts) * width / UNKNOWNS_PER_WORKER)) if with_petsc else 1
        bounds = sum(counts) * np.minimum(np.arange(comm.size + 1), workers) // workers
        numbers = np.arange(nodes.size) + sum(counts[: comm.rank])
        nodes.halo.fill(numbers)
        homes = np.searchsorted(bounds, numbers, side="right") - 1

        self.null = orthonormal(comm, null[:, : constraints.owned])
        self.route = Scatter(comm, np.repeat(homes[: nodes.owned], width))
        self._solve: Solve = lambda nothing: nothing
        if smooth is None:
            self._solve = _factor(constrained(matrix, constraints, self.null), nodes, numbers)
            return
        rows = _gather_rows(comm, constrained(matrix, constraints, self.null), numbers, homes, bounds)
        smooth = self.route.send(smooth[:, : constraints.owned].T)
        if comm.rank < workers:
            team = comm if workers == comm.size or not with_petsc else _subcommunicator(comm.py2f(), workers)
            self._solve = gamg_cycle(rows, smooth, team) if with_petsc else pyamg_cycle(rows, smooth)

    def cycle(self, b: np.ndarray, x: np.ndarray) -> None:
        """Set the owned entries of x to the solution for the load b. Factors take several loads, as columns."""
        load = self.route.send(self._deflate(b[: self.constraints.owned].astype(float)))
        x[: self.constraints.owned] = self._deflate(self.route.reply(self._solve(load)))

    def _deflate(self, x: np.ndarray) -> np.ndarray:
        return x - self.null.T @ allreduce(self.comm, self.null @ x) if len(self.null) else x


def constrained(matrix: sp.bsr_array, constraints: Constraints, null: np.ndarray) -> sp.bsr_array:
    """A definite matrix that agrees with `matrix` on the constrained functions, apart from the null space.

    Springs at a few nodes hold the null space. They carry no force, because the load is made orthogonal to it.
    """
    nodes, width = constraints.nodes, constraints.width
    matrix = condensed.copy() if (condensed := nodes.condensed(matrix)) is matrix else condensed
    rows, blocks = np.repeat(np.arange(nodes.size, dtype=np.int32), np.diff(matrix.indptr)), matrix.data
    centre, diagonal = np.flatnonzero(rows == matrix.indices), np.zeros((nodes.size, width))
    projectors, diagonal[rows[centre]] = constraints.projectors(), blocks.diagonal(axis1=1, axis2=2)[centre]
    stiffness = np.where(diagonal < 0, diagonal, diagonal.clip(0).mean(axis=1, keepdims=True))  # < 0 for a pressure
    held = np.trace(projectors, axis1=1, axis2=2) < width - 0.5
    near = np.flatnonzero(np.repeat(held, np.diff(matrix.indptr)) | held.take(matrix.indices))
    blocks[near] = projectors[rows[near]] @ blocks[near] @ projectors[matrix.indices[near]]
    springs = np.eye(width) - projectors
    for node, component in (divmod(pin, width) for pin in _pinned_dofs(nodes.comm, null)):
        springs[node] += np.outer(projectors[node, component], projectors[node, component])
    centre = centre[springs.any(axis=(1, 2))[rows[centre]]]
    blocks[centre] += springs[rows[centre]] * stiffness[rows[centre], None]
    return matrix


def _pinned_dofs(comm: Comm, null: np.ndarray) -> np.ndarray:
    """This rank's share of a set of unknowns that fix the null space: a pivoted QR on each rank, then on its picks."""
    picks = qr(null, mode="r", pivoting=True)[1][: len(null)]
    offers = comm.allgather(null[:, picks])
    winners = qr(np.hstack(offers), mode="r", pivoting=True)[1][: len(null)]
    return picks[np.isin(np.arange(len(picks)) + sum(offer.shape[1] for offer in offers[: comm.rank]), winners)]


def _gather_rows(
    comm: Comm, local: sp.bsr_array, numbers: np.ndarray, homes: np.ndarray, bounds: np.ndarray
) -> sp.bsr_array:
    """Sum the ranks' matrices into one, of which rank r holds the block rows from bounds[r] to bounds[r + 1]."""
    lengths, count, width = np.diff(local.indptr), bounds[-1], local.blocksize[0]
    route = Scatter(comm, np.repeat(homes, lengths))
    places = route.send(np.repeat(numbers, lengths) * count + numbers[local.indices])
    places, slots = np.unique(places, return_inverse=True)
    entries = route.send(local.data).reshape(-1, width**2).T
    blocks = np.column_stack([np.bincount(slots, entry, len(places)) for entry in entries]).reshape(-1, width, width)
    ends = np.searchsorted(places, np.arange(bounds[comm.rank], bounds[comm.rank + 1] + 1) * count)
    indices = (places % count).astype(np.int32), ends.astype(np.int32)
    return sp.bsr_array((blocks, *indices), shape=((len(ends) - 1) * width, count * width))


@cache
def _subcommunicator(handle: int, workers: int) -> Comm:
    """The first ranks of a communicator. It is made once, because MPI has few communicators to give."""
    from mpi4py import MPI

    comm = MPI.Intracomm(MPI.Comm.f2py(handle))
    return comm.Create_group(comm.group.Incl(range(workers)))


def _factor(blocks: sp.bsr_array, nodes: Nodes, numbers: np.ndarray) -> Solve:
    """Factors on the first rank. The elimination tree and the entries' places in it are found once for a mesh."""
    comm, width = nodes.comm, blocks.blocksize[0]
    plans = _plans.setdefault(nodes, {})
    if width not in plans:
        dofs = (numbers[:, None] * width + np.arange(width)).astype(np.int32)
        (patch, t), domain = nodes.centres, nodes.forest.domain
        places = t * domain.roots if domain.patches == 1 else domain.position(patch, t)  # cuts then follow faces
        cells, places = gather(comm, dofs[nodes.conforming_cells]), gather(comm, places)
        rows, columns = (gather(comm, dofs[each]) for each in pattern(blocks).tocoo().coords)
        plans[width] = None
        if comm.rank == 0:
            storage = Multifrontal(cells.reshape(len(cells), -1), places)
            plans[width] = storage, storage.positions(np.repeat(rows, width), np.tile(columns, width).ravel())
    entries = gather(comm, blocks.data)
    if comm.rank:
        return lambda nothing: nothing
    storage, positions = plans[width]
    add_at(values := np.zeros((storage.size, 1)), positions, entries.reshape(-1, 1))
    solve = storage.factor_unchecked(values)
    return lambda load: solve(load.reshape(1, len(load), -1)).reshape(load.shape)
