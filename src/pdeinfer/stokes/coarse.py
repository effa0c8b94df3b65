"""Solves an assembled system on a few ranks: by sparse factors, or by algebraic multigrid if it is too large."""

import math
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from .boundary import Constraints
from .forest import Forest
from .parallel import Comm, Route, total
from .sparse import galerkin

Solve = Callable[[np.ndarray], np.ndarray]

FACTOR_LIMIT = {2: 100_000, 3: 6000}  # unknowns
UNKNOWNS_PER_WORKER = 20_000


class CoarseSolver:
    """Inverts the sum over ranks of `matrix`, given on the local nodes, on the constrained functions.

    The rows of `null` span its null space, and those of `smooth` guide algebraic multigrid. `factorise` rules that out.
    """

    def __init__(
        self,
        matrix: sp.bsr_array,
        constraints: Constraints,
        null: np.ndarray,
        smooth: np.ndarray,
        factorise: bool = False,
    ) -> None:
        self.constraints, self.comm = constraints, constraints.nodes.comm
        nodes, width, comm = constraints.nodes, constraints.width, self.comm
        counts = comm.allgather(nodes.owned)
        factorise = factorise or sum(counts) * width <= FACTOR_LIMIT[nodes.dim]
        with_petsc = not factorise and find_spec("petsc4py") is not None
        workers = min(comm.size, math.ceil(sum(counts) * width / UNKNOWNS_PER_WORKER)) if with_petsc else 1
        bounds = sum(counts) * np.minimum(np.arange(comm.size + 1), workers) // workers
        numbers = np.arange(nodes.size) + sum(counts[: comm.rank])
        nodes.halo.fill(numbers)
        homes = np.searchsorted(bounds, numbers, side="right") - 1

        self.null = _orthonormal(comm, null[:, : constraints.owned])
        places = Route(comm, homes[: nodes.owned]).send(nodes.coordinates[1])
        self.route = Route(comm, np.repeat(homes[: nodes.owned], width))
        rows = _gather_rows(comm, self._constrained(matrix), numbers, homes, bounds)
        smooth = self.route.send(smooth[:, : constraints.owned].T)
        self._solve: Solve = lambda nothing: nothing
        if comm.rank >= workers:
            return
        if with_petsc:
            self._solve = _gamg(rows, smooth, comm if workers == comm.size else _team(comm.py2f(), workers))
        else:
            self._solve = _factor(rows, _dissection(nodes.forest, places)) if factorise else _pyamg(rows, smooth)

    def cycle(self, b: np.ndarray, x: np.ndarray) -> None:
        owned = self.constraints.owned
        x[:owned] = self._deflate(
            self.route.reply(self._solve(self.route.send(self._deflate(b[:owned].astype(float)))))
        )

    def _deflate(self, x: np.ndarray) -> np.ndarray:
        return x - total(self.comm, self.null @ x) @ self.null if len(self.null) else x

    def _constrained(self, matrix: sp.bsr_array) -> sp.bsr_array:
        """A definite matrix that agrees with `matrix` on the constrained functions, apart from the null space.

        Springs at a few nodes hold the null space. They carry no force, because the load is made orthogonal to it.
        """
        nodes, width = self.constraints.nodes, self.constraints.width
        if nodes.hanging.nnz:
            matrix = galerkin(matrix, nodes.conforming)
        projectors, stiffness = self.constraints.projectors(), matrix.diagonal().reshape(-1, width).mean(axis=1)
        rows, blocks = np.repeat(np.arange(nodes.size), np.diff(matrix.indptr)), matrix.data.copy()
        held = np.trace(projectors, axis1=1, axis2=2) < width - 0.5
        near = np.flatnonzero(held[rows] | held[matrix.indices])
        blocks[near] = projectors[rows[near]] @ blocks[near] @ projectors[matrix.indices[near]]
        springs = np.eye(width) - projectors
        for node, component in (divmod(pin, width) for pin in _pins(self.comm, self.null)):
            springs[node] += np.outer(projectors[node, component], projectors[node, component])
        centre = np.flatnonzero(rows == matrix.indices)
        blocks[centre] += (springs * stiffness[:, None, None])[rows[centre]]
        return sp.bsr_array((blocks, matrix.indices, matrix.indptr), shape=matrix.shape)


def _orthonormal(comm: Comm, rows: np.ndarray) -> np.ndarray:
    return np.linalg.solve(np.linalg.cholesky(total(comm, rows @ rows.T)), rows) if len(rows) else rows


def _pins(comm: Comm, null: np.ndarray) -> list[int]:
    """This rank's share of a set of unknowns that fix the null space, by elimination with pivoting."""
    pins, null = [], null.copy()
    for vector in null:
        best = int(np.abs(vector).argmax()) if len(vector) else None
        offers = comm.allgather((0.0, None, 0.0) if best is None else (abs(vector[best]), null[:, best], vector[best]))
        winner = int(np.argmax([offer[0] for offer in offers]))
        if winner == comm.rank and best is not None:
            pins.append(best)
        null -= np.outer(offers[winner][1], vector / offers[winner][2])
    return pins


def _gather_rows(
    comm: Comm, local: sp.bsr_array, numbers: np.ndarray, homes: np.ndarray, bounds: np.ndarray
) -> sp.bsr_array:
    """Sum the ranks' matrices into one, of which rank r holds the block rows from bounds[r] to bounds[r + 1]."""
    lengths, count, width = np.diff(local.indptr), bounds[-1], local.blocksize[0]
    route = Route(comm, np.repeat(homes, lengths))
    places = route.send(np.repeat(numbers, lengths) * count + numbers[local.indices])
    places, slots = np.unique(places, return_inverse=True)
    entries = route.send(local.data).reshape(-1, width**2).T
    blocks = np.column_stack([np.bincount(slots, entry, len(places)) for entry in entries]).reshape(-1, width, width)
    ends = np.searchsorted(places, np.arange(bounds[comm.rank], bounds[comm.rank + 1] + 1) * count)
    indices = (places % count).astype(np.int32), ends.astype(np.int32)
    return sp.bsr_array((blocks, *indices), shape=((len(ends) - 1) * width, count * width))


@cache
def _team(handle: int, workers: int) -> Comm:
    """The first ranks of a communicator. It is made once, because MPI has few communicators to give."""
    from mpi4py import MPI

    comm = MPI.Intracomm(MPI.Comm.f2py(handle))
    return comm.Create_group(comm.group.Incl(range(workers)))


def _dissection(forest: Forest, t: np.ndarray) -> np.ndarray | None:
    """A nested-dissection order of 2D nodes at patch coordinates t: a line that halves a block follows both halves.

    It factors twice as fast as minimum degree, which is left the small 3D matrices.
    """
    extent = forest.extent(2)
    bits = int(extent.max()).bit_length()
    if forest.dim != 2 or bits > 30:
        return None
    point = np.rint(t * extent).astype(np.int64)
    inside = np.clip(point, 1, extent - 1)
    morton = sum((inside[:, axis] >> bit & 1) << 2 * bit + axis for axis in range(2) for bit in range(bits))
    block = ((inside & -inside) ** 2 * [1, 2]).max(axis=1)
    for seam, _, _ in forest.domain.aliases(np.zeros(len(t), dtype=int), point, extent):
        block[seam] = 1 << 2 * bits
    return np.lexsort((block, morton | 2 * block - 1))


def _factor(blocks: sp.bsr_array, order: np.ndarray | None) -> Solve:
    width, matrix = blocks.blocksize[0], blocks.tocsr()
    rows = np.arange(matrix.shape[0]) if order is None else (order[:, None] * width + np.arange(width)).ravel()
    matrix, back = matrix[rows], np.argsort(rows).astype(np.int32)
    matrix.eliminate_zeros()
    # The matrix is symmetric, so its rows serve as columns.
    columns = sp.csc_array((matrix.data, back[matrix.indices], matrix.indptr), shape=matrix.shape)
    ordering = "MMD_AT_PLUS_A" if order is None else "NATURAL"
    try:
        factors = splu(columns, permc_spec=ordering, diag_pivot_thresh=0, options={"SymmetricMode": True})
    except RuntimeError:  # singular: every rank learns of it from the residual
        return lambda load: np.full_like(load, np.nan)
    return lambda load: factors.solve(load[rows])[back]


def _pyamg(blocks: sp.bsr_array, smooth: np.ndarray) -> Solve:
    import pyamg

    strength = ("symmetric", {"theta": 0.02})
    solver = pyamg.smoothed_aggregation_solver(
        blocks, smooth, strength=strength, smooth=("energy", {"maxiter": 2}), improve_candidates=None, max_coarse=200
    )
    return solver.aspreconditioner().matvec


def _gamg(blocks: sp.bsr_array, smooth: np.ndarray, comm: Comm) -> Solve:
    from petsc4py import PETSc

    smooth = _orthonormal(comm, smooth.T)
    comm = comm if comm.size > 1 else PETSc.COMM_SELF
    matrix = blocks.tocsr()
    csr = (matrix.indptr.astype(PETSc.IntType), matrix.indices.astype(PETSc.IntType), matrix.data)
    operator = PETSc.Mat().createAIJ((matrix.shape, matrix.shape), bsize=blocks.blocksize[0], csr=csr, comm=comm)
    operator.setOption(PETSc.Mat.Option.SPD, True)
    modes = [PETSc.Vec().createWithArray(row.copy(), comm=comm) for row in smooth]
    operator.setNearNullSpace(PETSc.NullSpace().create(vectors=modes, comm=comm))
    PETSc.Options("stokes_coarse_")["pc_gamg_threshold"] = 0.01
    cycle = PETSc.PC().create(comm)
    cycle.setOptionsPrefix("stokes_coarse_")
    cycle.setType("gamg")
    cycle.setOperators(operator)
    cycle.setFromOptions()
    cycle.setUp()
    x, b = operator.createVecs()

    def solve(load: np.ndarray) -> np.ndarray:
        b.array[:] = load
        cycle.apply(b, x)
        return x.array_r.copy()

    return solve
