"""Under `mpiexec` every rank runs the whole program, and the first alone writes."""

import sys


def is_first() -> bool:
    """True too until a solver has started MPI."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is None or mpi.COMM_WORLD.rank == 0


def agreed[T](value: T) -> T:
    """The first rank's. This starts MPI."""
    from mpi4py import MPI

    return MPI.COMM_WORLD.bcast(value)
