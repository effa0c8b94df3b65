"""Threads for work that makes many BLAS calls of middling size.

The wheels of NumPy and SciPy each bring a BLAS, whose idle threads spin. Unless there are cores to spare, they take
the time of the threads that have work: on two cores, a fit then lasts two to five times as long as on one.
"""

import os
from contextlib import AbstractContextManager
from functools import cache

import scipy.linalg  # noqa: F401  (loads its BLAS)
from threadpoolctl import ThreadpoolController


def cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def with_spare_cores() -> AbstractContextManager[object]:
    """At most a quarter of the cores. It may be nested."""
    allowed = (library["num_threads"] for library in _libraries().info())
    return _libraries().limit(limits=min([max(1, cores() // 4), *allowed]))


def without_threads() -> AbstractContextManager[object]:
    """For calls from several threads at once, which a threaded BLAS would make wait for each other."""
    return _libraries().limit(limits=1)


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
