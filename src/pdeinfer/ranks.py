"""The ranks of an MPI launch. Each runs the whole program, and the first alone writes. A serial run loads no MPI."""

import os
import sys
from typing import Any

from pdeinfer.errors import InputError

type Comm = Any  # an intracommunicator of mpi4py, or a `SingleRank`

ALONE_VARIABLE = "PDEINFER_NO_MPI"
# Slurm's comes last, because an mpiexec may start its own daemons by srun.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK", "PALS_RANKID")  # of launchers that may state no size
_ALONE = f"To run independent copies, each with its own output, set {ALONE_VARIABLE}=1."
_joined: Comm = None


class SingleRank:
    """The communicator of a serial run: mpi4py's collectives on Python objects, without MPI."""

    rank = 0
    size = 1

    def bcast(self, value: Any, *_args: Any, **_options: Any) -> Any:
        return value

    def allgather(self, value: Any, *_args: Any, **_options: Any) -> list[Any]:
        return [value]

    def Barrier(self) -> None:
        pass

    allreduce = reduce = alltoall = bcast
    gather = allgather


def launched() -> bool:
    """Whether mpiexec, srun or the like started this process as one of several."""
    if os.environ.get(ALONE_VARIABLE):
        return False
    size = _launched_size()
    return size > 1 if size else any(name in os.environ for name in _RANK_VARIABLES)


def world() -> Comm:
    """The communicator of all ranks. MPI starts only under a launcher, or if the program has imported it itself."""
    global _joined
    if _joined is None and (launched() or ("mpi4py.MPI" in sys.modules and not os.environ.get(ALONE_VARIABLE))):
        _joined = _join()
    return SingleRank() if _joined is None else _joined


def is_first() -> bool:
    """Whether this rank prints and saves. Every process does until `world` has joined it to others."""
    return _joined is None or _joined.rank == 0


def agreed[T](value: T) -> T:
    """The first rank's value."""
    return world().bcast(value)


def join_command() -> None:
    """Join the ranks of a launch of the command, which must all have been given the same arguments."""
    if launched():
        if any(arguments != sys.argv[1:] for arguments in world().allgather(sys.argv[1:])):
            raise InputError(f"the ranks of this launch have different arguments, but only the first saves. {_ALONE}")
        os.environ[ALONE_VARIABLE] = "1"  # for worker processes, which inherit the launcher's variables


def leave() -> None:
    """After an error that may be this rank's alone: it now prints, and its exit ends those that wait for it."""
    global _joined
    if _joined is not None and _joined.size > 1:
        from mpi4py.run import set_abort_status

        set_abort_status(1)
        _joined = None


def _launched_size() -> int | None:
    return next((int(size) for name in _SIZE_VARIABLES if (size := os.environ.get(name, "")).isdecimal()), None)


def _join() -> Comm:
    size = _launched_size()
    launch = f"this is one of {size or 'several'} processes of mpiexec or srun"
    if "OMPI_COMM_WORLD_SIZE" in os.environ:  # mpi4py would prefer an MPICH in the virtual environment
        os.environ.setdefault("MPI4PY_MPIABI", "openmpi")
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the second if it finds no MPI library
        raise InputError(
            f"{launch}, but MPI cannot be loaded ({str(error).splitlines()[0]}). Install pdeinfer[mpi] to use the "
            f"machine's own MPI, or pdeinfer[mpich] if it has none. {_ALONE}"
        ) from None
    if size and size > 1 and MPI.COMM_WORLD.size != size:
        raise InputError(
            f"{launch}, but {MPI.get_vendor()[0]}, which mpi4py loaded, sees {MPI.COMM_WORLD.size}. Use that MPI's own "
            f"mpiexec, or set MPI4PY_LIBMPI to the launcher's libmpi; srun may need --mpi=pmix or pmi2. {_ALONE}"
        )
    return MPI.COMM_WORLD
