"""Runs kernels that release the interpreter lock on several threads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numba
import numpy as np

from pdeinfer import ranks

# Under mpiexec the ranks already fill the cores, unless the user says otherwise.
_ALONE = not ranks.launched() or "NUMBA_NUM_THREADS" in os.environ
COUNT: int = numba.config.NUMBA_NUM_THREADS if _ALONE else 1  # type: ignore[attr-defined]
# Fewer array entries than this do not repay waking a thread.
GRAIN = 100_000
_pool = ThreadPoolExecutor(thread_name_prefix="pdeinfer")


def run(kernel: Callable[..., None], shares: Sequence[tuple], *arguments: Any) -> None:
    """Call `kernel(*share, *arguments)` for all shares at once."""
    others = [_pool.submit(kernel, *share, *arguments) for share in shares[1:]]
    kernel(*shares[0], *arguments)
    for other in others:
        other.result()


def _share_count(work: int) -> int:
    return max(1, min(COUNT, work // GRAIN))


def ranges(count: int, work: int) -> list[tuple[int, int]]:
    """Shares (first, last) of `count` independent rows that touch `work` array entries in all."""
    shares = _share_count(work)
    return list(pairwise(count * share // shares for share in range(shares + 1)))


def phases(targets: np.ndarray) -> list[list[tuple[np.ndarray]]]:
    """Group the rows of `targets` into phases of shares, such that no two shares of a phase have a target in common."""
    waiting, result = np.arange(len(targets)), []
    while (shares := min(len(waiting), _share_count(len(waiting) * targets.shape[1]))) > 1:
        taken = np.zeros(targets.max() + 1, dtype=bool)
        phase, postponed = [], []
        for rows in np.array_split(waiting, shares):
            clash = taken[targets[rows]].any(axis=1)
            taken[targets[rows[~clash]]] = True
            phase.append((rows[~clash],))
            postponed.append(rows[clash])
        result.append(phase)
        waiting = np.concatenate(postponed)
    return [*result, [(waiting,)]]
