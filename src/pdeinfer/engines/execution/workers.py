"""Tasks that share one large argument, on any `concurrent.futures` executor."""

import queue
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import suppress
from functools import partial
from typing import Any

from pdeinfer.errors import InputError
from pdeinfer.interrupts import Waiter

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
        self._waiter = Waiter()

    @property
    def _is_closed(self) -> bool:
        """Whether it belongs to a closed Dask client, which may leave tasks open and cannot cancel them."""
        return getattr(getattr(self.executor, "_client", None), "status", "") in ("closing", "closed")

    def map[R](
        self, function: Callable[..., R], arguments: Iterable[tuple[Any, ...]], abandon: Callable[[], bool] = bool
    ) -> list[R]:
        """`function(shared, *each)` for each, in order. Raises `KeyboardInterrupt` once `abandon()` is true."""
        results = dict(self.as_completed(function, arguments, abandon))
        return [results[index] for index in range(len(results))]

    def as_completed[R](
        self, function: Callable[..., R], arguments: Iterable[tuple[Any, ...]], abandon: Callable[[], bool] = bool
    ) -> Iterator[tuple[int, R]]:
        """The index and result of each task as it ends. All that have ended come before any error.

        An error that is not the function's own, whatever the executor calls it, is raised as `BrokenExecutor`.
        """
        errors: list[BaseException] = []  # which threads share, so that no more of their tasks start after one
        call = partial(_outcome, errors, function if self.in_place else partial(_with_own_copy, function))
        tasks: dict[Future[_Outcome], int] = {}
        ended: queue.SimpleQueue[Future[_Outcome]] = queue.SimpleQueue()
        ready: list[Future[_Outcome]] = []

        def poll(seconds: float) -> bool:
            with suppress(queue.Empty):
                ready.append(ended.get(timeout=seconds))
                return True
            if abandon():
                raise KeyboardInterrupt
            if self._is_closed:
                raise BrokenExecutor("its client is closed")
            return False

        error: BaseException | None = None
        try:
            try:
                for index, each in enumerate(arguments):
                    tasks[task := self.executor.submit(call, self.shared, *each)] = index
                    task.add_done_callback(ended.put)  # `wait` would miss a task that a shutdown cancels
            except Exception as refusal:
                error = _broken(refusal)
            while tasks and (error is None or not ended.empty()):
                (Waiter() if self.in_place else self._waiter).wait(poll)
                index = tasks.pop(task := ready.pop())
                try:
                    result, failure = task.result()
                except KeyboardInterrupt:
                    raise
                except BaseException as fault:  # asyncio's CancelledError is no Exception
                    failure = _broken(fault)
                if failure is None:
                    yield index, result
                error = error or failure
        finally:
            for task in () if self._is_closed else tasks:
                task.cancel()
        if error is not None:
            raise error


type _Outcome = tuple[Any, BaseException | None]


def _outcome(errors: list[BaseException], function: Callable[..., Any], *arguments: Any) -> _Outcome:
    if errors:
        return None, errors[0]
    try:
        return function(*arguments), None
    except BaseException as error:
        error.add_note("".join(traceback.format_tb(error.__traceback__)))  # which pickling drops
        errors.append(error)
        return None, error


def _broken(error: BaseException) -> BrokenExecutor:
    return BrokenExecutor(" ".join(str(error).split())[:200] or type(error).__name__)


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
