"""One cycle of algebraic multigrid, from other libraries. The columns of `smooth` are the near null space."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from pdeinfer.linalg.parallel import Comm, orthonormal

type Solve = Callable[[np.ndarray], np.ndarray]


def pyamg_cycle(blocks: sp.bsr_array, smooth: np.ndarray) -> Solve:
    """PyAMG's smoothed aggregation, on one rank."""
    import pyamg

    strength = ("symmetric", {"theta": 0.02})
    solver = pyamg.smoothed_aggregation_solver(
        blocks, smooth, strength=strength, smooth=("energy", {"maxiter": 2}), improve_candidates=None, max_coarse=200
    )
    return solver.aspreconditioner().matvec


def gamg_cycle(blocks: sp.bsr_array, smooth: np.ndarray, comm: Comm) -> Solve:
    """PETSc's GAMG, where each rank gives its own block rows."""
    from petsc4py import PETSc

    smooth = orthonormal(comm, smooth.T)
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
