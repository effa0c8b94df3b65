"""Refuses work that cannot fit in memory, before any of it is allocated."""

import math
import platform

from pdeinfer.linalg.parallel import Comm, on_any_rank
from pdeinfer.memory import available_bytes

# Peak use per unknown of a multigrid solve apart from its Krylov vectors, and of a Krylov iteration.
BYTES_PER_UNKNOWN = 600
BYTES_PER_ITERATION = 16
FACTOR_BYTES_PER_UNKNOWN = 5000
SHORTEST_RESTART = 20


def unknowns(cells: int, dim: int, degree: int) -> int:
    """About how many unknowns so many cells have."""
    return cells * (dim * degree**dim + math.comb(degree - 1 + dim, dim))


def free(comm: Comm) -> float:
    """This rank's share of the bytes that are free on its machine."""
    machines = comm.allgather(platform.node())
    return available_bytes() / machines.count(machines[comm.rank])


def require(comm: Comm, cells: int, dim: int, degree: int) -> None:
    """Raise `MemoryError` on all ranks if a solve on so many cells cannot fit on one of them."""
    count = unknowns(cells, dim, degree)
    needed = count * (BYTES_PER_UNKNOWN + SHORTEST_RESTART * BYTES_PER_ITERATION) / comm.size
    room = free(comm)
    if on_any_rank(comm, needed > room):
        raise MemoryError(
            f"a mesh of {cells:,} cells of degree {degree} has about {count:,} unknowns and needs about "
            f"{needed / 1e9:,.1f} GB on each of {comm.size} rank(s), but {room / 1e9:,.1f} GB are available; "
            "refine less, or run on more machines"
        )
