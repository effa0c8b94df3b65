"""Tasks that share one large argument, on any `concurrent.futures` executor."""

import functools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, wait
from typing import Any

from pdeinfer.errors import InputError

_copies = threading.local()


class Workers:
    """`shared` is pickled once, and each thread of each worker keeps a copy of its own, with whatever that has
    compiled or factored. With `in_place`, for threads and an argument that is safe in them, nothing is copied."""

    def __init__(self, executor: Executor, shared: Any, in_place: bool = False) -> None:
        context = getattr(executor, "_mp_context", None)
        if context is not None and context.get_start_method() == "fork":
            advice = 'give the pool mp_context=multiprocessing.get_context("spawn")'
            raise InputError(f"executor: JAX hangs in a forked process; {advice}")
        self.executor, self.in_place = executor, in_place
        self.shared = shared if in_place else _pickled(shared)

    def map[R](
        self, function: Callable[..., R], arguments: Iterable[tuple[Any, ...]], abandon: Callable[[], bool] = bool
    ) -> list[R]:
        """`function(shared, *each)` for each, in order. Raises `KeyboardInterrupt` once `abandon()` is true."""
        call = function if self.in_place else functools.partial(_with_own_copy, function)
        tasks: list[Future[R]] = []
        try:
            tasks += (self.executor.submit(call, self.shared, *each) for each in arguments)
            while wait(tasks, timeout=0.2).not_done:
                if abandon():
                    raise KeyboardInterrupt
            return [task.result() for task in tasks]
        finally:
            for task in tasks:
                task.cancel()


def _pickled(shared: Any) -> bytes:
    import cloudpickle

    try:
        return cloudpickle.dumps(shared)
    except Exception as error:  # whatever an object's own pickling raises
        raise InputError(f"executor: the model cannot be sent to workers: {error}") from error


def _with_own_copy[R](function: Callable[..., R], pickled: bytes, *arguments: Any) -> R:
    import cloudpickle
    from threadpoolctl import threadpool_limits

    if getattr(_copies, "pickled", None) != pickled:
        _copies.shared, _copies.pickled = cloudpickle.loads(pickled), pickled
    with threadpool_limits(1):  # the workers are the parallelism, and sums must not depend on a number of threads
        return function(_copies.shared, *arguments)
