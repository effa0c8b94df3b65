"""Markov chains side by side, until the stopping rule holds, time is up or the user interrupts.

Chains advance in chunks of a fixed length, each with its own random stream, and are judged after numbers of chunks
that follow from the draws alone. So neither the clock nor the number of workers changes a converged result,
and neither does resuming from a checkpoint.
"""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np
from threadpoolctl import threadpool_limits

from pdeinfer.blas import cores
from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.engines.execution.workers import Workers
from pdeinfer.engines.mcmc.record import Record, Stats
from pdeinfer.engines.mcmc.stopping import Convergence, assess
from pdeinfer.errors import Halt
from pdeinfer.interrupts import finishing
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.outputs import Monitor
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.posterior.solve_cache import digest

_FIRST_DRAWS, _PILOT_DRAWS = 200, 2000  # a chain: the least, and the most, before the first look
_REMOTE_SECONDS = 1.0  # what a task for the user's executor should last, to be worth sending
_MOST_FAILED, _MOST_DIVERGING = 0.01, 0.02
_RETUNINGS = 3


class Sampler(Protocol):
    """A Markov kernel. Its stats have one value a draw: "failed" and "solves" count, and "diverging" marks."""

    @property
    def chunk(self) -> int:
        """The draws of one call of `advance`: a fraction of a second's worth."""

    def warm_up(self, start: np.ndarray, rng: np.random.Generator, stop: Callable[[], bool]) -> Any:
        """A tuned state: a pytree of arrays and numbers, of the same structure however soon `stop` is true."""

    def advance(self, state: Any, rng: np.random.Generator, count: int) -> tuple[Any, np.ndarray, Stats]:
        """The next state, the latents (count, size) on the way, and their stats."""


@runtime_checkable
class Pooling(Protocol):
    """A sampler whose chains share their tuning."""

    def pooled(self, states: list[Any]) -> list[Any]:
        """The chains after warm-up, with what they learned shared out."""


@runtime_checkable
class Retunable(Protocol):
    """A sampler that can tell when its tuning has failed."""

    def more_careful(self, stats: Stats) -> Sampler | None:
        """A sampler to start afresh with, if these stats (chain, draw) show that the tuning has failed."""


def chain_count(stated: int | None) -> int:
    """Return the number of chains to run."""
    return stated or max(4, min(cores(), 16))


def run_chains(name: str, posterior: Posterior, sampler: Sampler, starts: np.ndarray, run: Run) -> Draws:
    """Run one chain from each of `starts` until they converge or must stop."""
    threads = min(cores(), len(starts)) if posterior.model.traits.thread_safe else 1
    if run.solves_remotely:  # the threads only wait
        threads = len(starts)
    with (
        finishing() as interrupted,
        ThreadPoolExecutor(threads) as own,
        threadpool_limits(1 if threads > 1 or run.executor else None),
    ):
        key = digest(name, starts.round(4) + 0.0)  # workers may have moved their last digits
        chains = _Chains(sampler, Monitor(posterior), starts, run, run.executor or own, interrupted, key)
        try:
            chains.sample()
        except KeyboardInterrupt:
            interrupted.set()
            chains.details["stopped_early"] = True
            if not chains.record.made:
                raise
            chains.save()
        except (BrokenExecutor, Halt) as error:
            chains.save()
            if isinstance(error, Halt) or not chains.record.made:
                raise
            chains.remarks.append(Check("workers", False, f"the executor broke down: {error}", "Run it again."))
            chains.details["stopped_early"] = True
        return chains.draws(name)


type _Shared = tuple[Sampler, Monitor]


def _warm_up(
    shared: _Shared, start: np.ndarray, rng: np.random.Generator, deadline: float, asked: threading.Event | None
) -> Any:
    """`deadline` is on the wall clock, which other machines share."""
    return shared[0].warm_up(start, rng, lambda: time.time() >= deadline or (asked is not None and asked.is_set()))


def _advance(shared: _Shared, state: Any, rngs: list[np.random.Generator]) -> tuple[Any, list[Stats]]:
    """A chunk for each of `rngs`."""
    (sampler, monitor), chunks = shared, []
    for rng in rngs:
        state, latents, stats = sampler.advance(state, rng, sampler.chunk)
        chunks.append(stats | {"latents": latents, "watched": monitor(latents)})
    return state, chunks


@dataclass
class _Chains:
    sampler: Sampler
    monitor: Monitor
    starts: np.ndarray
    run: Run
    executor: Executor
    interrupted: threading.Event
    key: str  # of the checkpoint
    # All that a checkpoint holds:
    record: Record = field(default_factory=Record)
    states: list[Any] = field(default_factory=list)
    retunings: list[Stats] = field(default_factory=list)  # the stats that called for each
    target: float = 0.0  # the draws a chain after which to look again
    expected: float = 0.0  # and after which they should have converged

    reproducible: bool = True  # false once the clock has cut a warm-up short
    assessed: tuple[int, Convergence] | None = None  # after so many draws
    batch: int = 1  # chunks a task
    remarks: list[Check] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)

    def sample(self) -> None:
        if not self._resumed():
            self._begin(*self._warmed_up(self.sampler, self.starts, 0))
            self.reproducible = not self._stop()
        while self._extended():
            if self._retuned():
                continue
            convergence = self._convergence()
            if self._stop():
                break
            if convergence.reached:
                return
            if self.record.made >= self.run.most_draws:
                self.details["out_of_draws"] = True
                return
            self.expected = self.record.made * np.clip(1.08 * convergence.shortfall, 1.2, 1000)
            # A shortfall of R-hat is a rough guide, but many effective draws say well how many more are needed.
            well_measured = self.run.ess / convergence.shortfall > 1000
            self.target = min(self.expected, self.record.made * (100 if well_measured else 2), self.run.most_draws)
        if not self.record.made:
            raise KeyboardInterrupt
        self.details["stopped_early"] = True
        self.save()

    def _stop(self) -> bool:
        return self.interrupted.is_set() or self.run.out_of_time

    def _workers(self, sampler: Sampler) -> Workers:
        return Workers(self.executor, (sampler, self.monitor), in_place=self.run.executor is None)

    def _warmed_up(self, sampler: Sampler, starts: np.ndarray, attempt: int) -> tuple[Workers, list[Any]]:
        self.run.progress("warming up", None)
        workers, deadline = self._workers(sampler), time.time() + self.run.deadline - time.monotonic()
        asked = self.interrupted if workers.in_place else None
        tasks = [(start, self.run.rng(1, attempt, chain), deadline, asked) for chain, start in enumerate(starts)]
        states = workers.map(_warm_up, tasks, self.interrupted.is_set)
        return workers, sampler.pooled(states) if isinstance(sampler, Pooling) else states

    def _begin(self, workers: Workers, states: list[Any]) -> None:
        self.workers, self.states, self.record, self.assessed = workers, states, Record(), None
        self.target = float(np.clip(self.run.ess / len(states), _FIRST_DRAWS, _PILOT_DRAWS))
        self.expected = max(self.target, self.run.ess / len(states))

    def _extended(self) -> bool:
        """Whether the chains got to the target. Even out of time they make one chunk, so that there is a result."""
        while (made := self.record.made) < self.target:
            if self.interrupted.is_set() or (self.run.out_of_time and made):
                return False
            self.run.progress("sampling", min(made / self.expected, 1.0))
            self._step(range(made, math.ceil(self.target), self.sampler.chunk)[: self.batch])
            if self.run.checkpoint is not None and self.run.checkpoint.due:
                self.save()
        return True

    def _step(self, firsts: range) -> None:
        """One task a chain, of the chunks that begin at the draws `firsts`."""
        started, attempt = time.monotonic(), len(self.retunings)
        tasks = [
            (state, [self.run.rng(2, attempt, chain, first) for first in firsts])
            for chain, state in enumerate(self.states)
        ]
        states, chunks = zip(*self.workers.map(_advance, tasks), strict=True)
        self.states = list(states)
        for by_chain in zip(*chunks, strict=True):
            self.record.add(by_chain)
        if not self.workers.in_place and len(firsts) == self.batch and time.monotonic() - started < _REMOTE_SECONDS:
            self.batch *= 2

    def _retuned(self) -> bool:
        """A warm-up that is cut short changes nothing: the draws so far are worth more."""
        if len(self.retunings) == _RETUNINGS or not isinstance(self.sampler, Retunable):
            return False
        if (sampler := self.sampler.more_careful(stats := self.record.stats())) is None or self._stop():
            return False
        warmed = self._warmed_up(sampler, self.record["latents"][:, -1], len(self.retunings) + 1)
        if self._stop():
            return False
        self.sampler = sampler
        self.retunings.append(stats)
        self._begin(*warmed)
        return True

    def save(self) -> None:
        if self.run.checkpoint is None or not self.reproducible or not self.record.made:
            return
        record = self.record
        arrays = {"counts": np.array([record.made, record.stride, record.size, len(self.retunings)])}
        arrays |= {"plan": np.array([self.target, self.expected])}
        groups = {"record": record.arrays(), "state": {str(i): x for i, x in enumerate(jax.tree.leaves(self.states))}}
        groups |= {f"retuning{number}": stats for number, stats in enumerate(self.retunings)}
        arrays |= {f"{group}.{name}": array for group, members in groups.items() for name, array in members.items()}
        try:
            self.run.checkpoint.save(self.key, arrays)
        except OSError as error:  # a full disk must not end the run
            self.remarks = [each for each in self.remarks if each.name != "checkpoint"]
            self.remarks.append(Check("checkpoint", False, f"it could not be written: {error}", verdict="note"))

    def _resumed(self) -> bool:
        arrays = None if self.run.checkpoint is None else self.run.checkpoint.load(self.key)
        if arrays is None:
            return False

        def group(name: str) -> Stats:
            return {key.removeprefix(name): array for key, array in arrays.items() if key.startswith(name)}

        made, stride, size, retunings = arrays["counts"].tolist()
        self.run.progress(f"resuming after {made} draws a chain", None)
        self.details["resumed_after"] = made
        self.retunings = [group(f"retuning{number}.") for number in range(retunings)]
        for stats in self.retunings:
            self.sampler = self.sampler.more_careful(stats)  # type: ignore[attr-defined]
        blank = self.sampler.warm_up(self.starts[0], self.run.rng(1), lambda: True)
        leaves, structure = jax.tree.flatten([blank] * len(self.starts))
        stored = zip(leaves, group("state.").values(), strict=True)
        self.states = jax.tree.unflatten(
            structure, (array.item() if isinstance(leaf, float | int) else array for leaf, array in stored)
        )
        self.workers, self.record = self._workers(self.sampler), Record([group("record.")], made, stride, size)
        self.target, self.expected = arrays["plan"].tolist()
        return True

    def _convergence(self) -> Convergence:
        if self.assessed is None or self.assessed[0] != self.record.made:
            self.run.progress("checking convergence", None)
            self.assessed = self.record.made, assess(self.monitor, self.record["watched"], self.run.ess)
        return self.assessed[1]

    def draws(self, engine: str) -> Draws:
        convergence, stats = self._convergence(), self.record.stats()
        self.details["least_ess"] = convergence.least_ess
        return Draws(
            engine,
            self.record["latents"],
            convergence.checks + _sampler_checks(stats) + self.remarks,
            convergence.ess,
            convergence.rhat,
            stats,
            self.monitor.on_grid(self.record["watched"]),
            {"thinning": self.record.stride, "retunings": len(self.retunings)} | self.details,
            self.interrupted.is_set(),
        )


def _sampler_checks(stats: Stats) -> list[Check]:
    checks = []
    if "solves" in stats:
        failed, solves = int(stats["failed"].sum()), int(stats["solves"].sum())
        detail = f"{failed} of {solves} solves failed; the limit is {_MOST_FAILED:.0%}"
        advice = "Narrow the priors to values for which the equations can be solved."
        checks.append(Check("failed solves", failed <= _MOST_FAILED * solves, detail, advice))
    if "diverging" in stats:
        share = stats["diverging"].mean(axis=1).max()
        detail = f"{share:.2%} of trajectories in the worst chain; the limit is {_MOST_DIVERGING:.0%}"
        advice = "Leave `step_size` to the engine or lower it, or narrow the priors."
        checks.append(Check("divergences", bool(share <= _MOST_DIVERGING), detail, advice))
    return checks
