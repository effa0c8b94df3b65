"""A solver that can only be called. A run that raises, or returns None or a value that is not finite, has failed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pdeinfer.errors import Disconnected, Halt, InferenceError, InputError
from pdeinfer.models.external.plan import Plan
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.model import Constants, Cost, ForwardModel, Observable, Observables, Traits
from pdeinfer.posterior.prior.prior import Prior
from pdeinfer.posterior.solve_cache import SolveCache, digest
from pdeinfer.problem.messages import shorten

_CONTROLS = 20  # failures in a row of a solve that once succeeded, after which the solver is taken to be gone


class _Solve(NamedTuple):
    answer: np.ndarray = np.array(np.nan)  # as `Plan.packed` gives it; a single NaN if the run failed
    failure: str = ""
    timed_out: bool = False


@dataclass(eq=False)
class BlackBox(ForwardModel):
    """Calls `solver` once for each draw, and counts the runs that fail."""

    plan: Plan
    solver: Callable[..., Any]
    known_good: np.ndarray | None = None  # a latent vector at which the solver has succeeded
    cache: SolveCache = field(default_factory=lambda: SolveCache(room=0), init=False)
    spread: Callable[..., Iterator[tuple[int, Any]]] | None = field(default=None, init=False)
    when_lost: type[Exception] = field(default=Disconnected, init=False)
    runs: int = field(default=0, init=False)
    failures: int = field(default=0, init=False)
    first_failure: str = field(default="", init=False)

    @cached_property
    def prior(self) -> Prior:
        return self.plan.prior

    @property
    def size(self) -> int:
        return self.prior.size

    @property
    def traits(self) -> Traits:
        return Traits("external", Cost.CALL, differentiable=False)

    def observe(self, latents: np.ndarray, observables: Observables = None, constants: Constants = None) -> np.ndarray:
        observables = self.plan.fitted if observables is None else observables
        results = np.full((len(latents), sum(len(each.points) for each in observables)), np.nan)
        latents = np.asarray(latents, float)
        for rows, solve in self._solves(latents, observables, constants) if observables else ():
            latent, failure = latents[rows[0]], solve.failure
            if solve.answer.ndim:
                values = self.plan.read(self.plan.unpacked(solve.answer), latent, observables, constants)
                if observables is self.plan.fitted and not all(np.isfinite(each).all() for each in values):
                    failure = "its values were not finite"
                else:
                    results[rows] = np.concatenate(values)
                    if observables is self.plan.fitted:
                        self.known_good = latent.copy()
                        self.cache.offer_example(latent, results[rows[0]])
            self.runs += 1
            self.failures += bool(failure)
            if failure and not self.first_failure:
                place = ", ".join(f"{name} = {value:.4g}" for name, value in self.prior.scalars.values(latent).items())
                self.first_failure = f"at {place}: {failure}"
        return results

    def _solves(
        self, latents: np.ndarray, observables: Sequence[Observable], constants: Constants
    ) -> Iterator[tuple[list[int], _Solve]]:
        """Each distinct solve, from the cache or as it ends, with the rows of `latents` that ask for it."""
        points = [each.points for each in observables if self.plan.statement.fields]
        question = digest(repr(dict(constants or {})), *points)
        missing: dict[str, list[int]] = {}
        for row, latent in enumerate(latents):
            if (answer := self.cache.entries.get(key := digest(question, latent))) is None:
                missing.setdefault(key, []).append(row)
            else:
                yield [row], _Solve(answer, "" if answer.ndim else "it had failed there before")
        keys, tasks = list(missing), [(latents[rows[0]], observables, constants) for rows in missing.values()]
        for index, solve in (
            self.spread(BlackBox._solve, tasks) if self.spread else enumerate(self._solve(*task) for task in tasks)
        ):
            if not solve.timed_out:  # the next run may allow more time
                self.cache.add(keys[index], solve.answer)
            yield missing[keys[index]], solve

    def _solve(self, latent: np.ndarray, observables: Sequence[Observable], constants: Constants) -> _Solve:
        arguments = self.plan.arguments(latent, observables, constants)
        try:
            answer = self.guarded(self.solver, *arguments)
        except (InputError, InferenceError, self.when_lost):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {shorten(error, 200)}"
            return _Solve(failure=cause, timed_out=isinstance(error, TimeoutError))
        return _Solve(failure="it returned None") if answer is None else _Solve(self.plan.packed(answer, observables))

    def guarded(self, call: Callable[..., Any], *arguments: Any, retry: bool = True) -> Any:
        """`call(*arguments)`. An `OSError` passes for a failed solve only if the solver is shown to be alive."""
        try:
            with np.errstate(all="ignore"):
                return call(*arguments)
        except OSError as error:
            if not self._is_alive(error):
                raise self.when_lost(f"{self.describe()['solver']} no longer answers: {shorten(error, 200)}") from None
            if not (retry and isinstance(error, ConnectionError)):
                raise
        return self.guarded(call, *arguments, retry=False)

    def _is_alive(self, error: OSError) -> bool:
        """Whether it can repeat a solve in which it has succeeded."""
        if self.known_good is None:
            return not isinstance(error, ConnectionError | TimeoutError)
        for _ in range(_CONTROLS):
            try:
                self.solver(*self.plan.arguments(self.known_good, self.plan.fitted))
            except Exception as again:
                if isinstance(again, TimeoutError):
                    break
            else:
                return True
        return False

    @contextmanager
    def keeping_solves(self, cache: SolveCache, spread: Callable[..., Any] | None) -> Iterator[None]:
        """A solver that is lost meanwhile raises `Halt`, which no engine takes for a failed solve."""
        self.cache, self.spread, self.when_lost = cache, spread, Halt
        try:
            yield
        finally:
            self.spread, self.when_lost = None, Disconnected

    def checks(self, latents: np.ndarray) -> list[Check]:
        """Engines judge the share of failures among their own draws; this tells the user why runs failed."""
        first = f", the first {self.first_failure}" if self.failures else ""
        detail = f"{self.failures} of {self.runs} runs failed{first}"
        runs = [Check("external runs", True, detail, verdict="note")] if self.runs else []
        return [*runs, *self.prior.checks(latents)]

    def describe(self) -> dict[str, Any]:
        return {"solver": getattr(self.solver, "__name__", type(self.solver).__name__), "derivatives": "none"}

    def state(self) -> dict[str, np.ndarray]:
        return {"traced": np.zeros(1, np.int8)}
