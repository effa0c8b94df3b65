"""The test that lets an approximation earn trust: importance weights against the posterior itself."""

import time
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from pdeinfer.engines.approximate.annealing import Walkers
from pdeinfer.engines.diagnostics import diagnose
from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.engines.execution.spread import spread
from pdeinfer.engines.weights import effective_size, pareto_k, pareto_limit, resampling
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.gaussian.mixture import Mixture
from pdeinfer.posterior.model import Cost
from pdeinfer.posterior.posterior import Posterior

FEWEST_EFFECTIVE = 30  # draws; fewer say less than the Gaussian does
_MOST_MISSED = 0.01
_DOUBTFUL_K = 0.5, 0.75  # so near the limit, the estimate is confirmed on more draws
_EVEN = 0.8  # the efficiency of weights
_PILOT = 256
_MANY = 30  # latents
_HOPELESS = 2.0  # the log weights' interquartile range, over the sd that normal ones of the least efficiency have
_TIMED = 8  # draws
_FEWEST = 1024  # for a usable Pareto fit
_LATE_DRAWS = 400  # reported once the time is up, since each may take a solve
_MOST_NUMBERS = 4e7
_ADVICE = 'The approximation is too far from the posterior. Use engine = "auto".'


class Proposal(Protocol):
    """A distribution to draw latents from."""

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray: ...

    def log_density(self, latents: np.ndarray) -> np.ndarray: ...


class Solved(NamedTuple):
    """Draws of a proposal, with what it has found on the way."""

    latents: np.ndarray
    log_density: np.ndarray  # its own
    predicted: np.ndarray | None  # by the posterior's model


@runtime_checkable
class Solving(Protocol):
    """A proposal whose draws take solves."""

    def solved(self, rng: np.random.Generator, count: int, run: Run) -> Solved: ...


@dataclass(eq=False)
class Weighted:
    """Draws with their importance weights."""

    posterior: Posterior
    latents: np.ndarray
    log_weights: np.ndarray  # minus infinity where the solve failed
    offset: float  # uniform on (0, 1), for resampling
    interrupted: bool = False
    missed: float = 0.0  # the share of a curved ridge that the proposal leaves out; NaN if the clock cut that test
    chains: int = 1  # whose draws follow each other

    @cached_property
    def ess(self) -> float:
        return effective_size(self.log_weights)

    @property
    def efficiency(self) -> float:
        return self.ess / max(len(self.latents), 1)

    @property
    def log_evidence(self) -> float:
        """The estimate of the log marginal likelihood."""
        return float(np.logaddexp.reduce(self.log_weights) - np.log(len(self.latents)))

    @property
    def is_usable(self) -> bool:
        """Whether the resampled draws beat the proposal's own, even if they are too few to pass."""
        return self.resampled_ess >= FEWEST_EFFECTIVE and self.pareto_k < 1 and not self.missed > _MOST_MISSED

    @property
    def is_doubtful(self) -> bool:
        """Whether Pareto k is near its limit, or is high though the weights are even, so that a few draws decide it."""
        return self.pareto_k >= _DOUBTFUL_K[0] and (self.pareto_k <= _DOUBTFUL_K[1] or self.efficiency > _EVEN)

    @cached_property
    def chosen(self) -> np.ndarray:
        """The places of the resampled draws among the `latents`."""
        index = resampling(self.log_weights.reshape(self.chains, -1), self.offset)
        return (index + index.shape[1] * np.arange(self.chains)[:, None]).ravel()

    @cached_property
    def ess_by_name(self) -> dict[str, float]:
        """Of the resampled draws. It is least for an unknown whose tails get the largest weights."""
        scalars = self.posterior.scalars(self.latents)
        series = (values[self.chosen].reshape(self.chains, -1, 1) for values in scalars.values())
        return {
            name: float(np.fmin(diagnose(each)[0][0], self._distinct))
            for name, each in zip(scalars, series, strict=True)
        }

    @property
    def resampled_ess(self) -> float:
        return min(self.ess_by_name.values(), default=self._distinct) if self.ess else 0.0

    @cached_property
    def _distinct(self) -> float:
        """The ESS that the copies leave to a quantity that has nothing to do with the weights."""
        return min(self.ess, float(len(self.chosen) ** 2 / np.sum(np.bincount(self.chosen) ** 2)))

    @cached_property
    def pareto_k(self) -> float:
        return pareto_k(self.log_weights)

    def lacks_only_tails(self, run: Run) -> bool:
        """Return whether the draws are enough, and a few of them are too heavy."""
        return (
            self.resampled_ess >= run.ess and self.pareto_k >= pareto_limit(len(self.latents)) and not self.interrupted
        )

    def passes(self, run: Run) -> bool:
        """Return whether all checks pass."""
        return all(check.passed for check in self.checks(run))

    def checks(self, run: Run) -> list[Check]:
        """Return the PSIS diagnostic with the ESS, and the count of failed solves."""
        count, failed = len(self.latents), int(np.isneginf(self.log_weights).sum())
        limit = pareto_limit(count)
        advice = "The time ran out. Raise --max-time." if run.out_of_time else _ADVICE
        advice = "Run it again, to the end." if self.interrupted else advice
        checks = [
            Check(
                "importance weights",
                bool(self.pareto_k < limit and self.resampled_ess >= run.ess and not self.interrupted),
                f"Pareto k {self.pareto_k:.2f} (limit {limit:.2f}); "
                f"weighted ESS {self.ess:.0f} of {count} draws, and {self.resampled_ess:.0f} once resampled "
                f"(needs {run.ess})",
                advice,
            ),
            Check(
                "failed solves",
                failed <= 0.01 * count,
                f"{failed} of {count} (limit 1%)",
                "Narrow the priors to where the equations can be solved.",
            ),
        ]
        if not self.missed <= _MOST_MISSED:
            detail = f"the proposal misses {self.missed:.0%} of it (limit 1%)" if self.missed > 0 else "not followed"
            checks.append(Check("curved ridge", False, detail, advice))
        return checks

    def details(self) -> dict[str, Any]:
        """Return the figures that a result stores."""
        figures = {"draws": len(self.latents), "ess": self.ess, "resampled_ess": self.resampled_ess}
        return {"importance": figures | {"pareto_k": self.pareto_k}}

    def draws(self, engine: str, run: Run) -> Draws:
        """Return the resampled draws, with the log marginal likelihood."""
        count = len(self.latents)
        evidence = {
            "log_evidence": self.log_evidence,
            "log_evidence_error": float(np.sqrt(max(1 / self.ess - 1 / count, 0.0))),
        }
        latents, details = self.latents[self.chosen][None], self.details() | evidence
        return Draws(engine, latents, self.checks(run), self.ess_by_name, details=details)


def weigh(
    posterior: Posterior,
    proposal: Proposal,
    run: Run,
    *,
    least_efficiency: float = 0.05,
    count: int | None = None,
    stream: int = 0,
    annealing: int = 0,
) -> Weighted:
    """Draw `count` times; or until the weights pass, or show that they would need too many draws to.

    Draws of a mixture may then take so many steps of `annealing`.
    """
    rng, solving = run.rng(30, stream), spread(posterior, run)
    slow = is_slow(posterior)
    batch = 32 if slow or posterior.size > 5000 or posterior.model.traits.cost >= Cost.CALL else _PILOT
    batch = _FEWEST if annealing else batch
    most = max(_PILOT, int(_MOST_NUMBERS / max(posterior.size, 1))) if count is None else count
    weighted = Weighted(posterior, np.empty((0, posterior.size)), np.empty(0), run.rng(31).random())
    look, second_look = count or batch, False
    try:
        while len(weighted.latents) < most and not run.out_of_time:
            latents, log_weights = [weighted.latents], [weighted.log_weights]
            for _ in range(len(weighted.latents), min(look, most), batch):
                drawn, own, predicted = _drawn(proposal, rng, batch, run)
                if predicted is None:
                    drawn = drawn[: len(densities := _log_densities(solving, drawn, run))]
                else:
                    densities = -posterior.misfit_under(drawn, predicted) - np.sum(drawn**2, axis=1) / 2
                if annealing and isinstance(proposal, Mixture):
                    walkers = Walkers(solving, proposal, drawn, densities, rng)
                    log_weights.append(walkers.annealed(annealing, run))
                    latents.append(walkers.points)
                else:
                    log_weights.append(densities - own[: len(drawn)])
                    latents.append(drawn)
                if run.out_of_time:
                    break
            weighted = replace(weighted, latents=np.concatenate(latents), log_weights=np.concatenate(log_weights))
            total, ess = len(weighted.latents), weighted.resampled_ess
            run.progress("importance sampling", min(ess / run.ess, 1.0))
            wasteful = total >= 4 * _FEWEST and ess < min(total * least_efficiency / 2, run.ess / 2)
            poor = weighted.efficiency < least_efficiency
            if slow and total == batch and least_efficiency:  # so few say more by their spread than by their ESS
                quartiles = np.quantile(weighted.log_weights.clip(min=-1e300), [0.25, 0.75])
                poor = np.ptp(quartiles) > _HOPELESS * np.sqrt(-np.log(least_efficiency))
            if wasteful or poor or (weighted.ess < 1.5 and total < _PILOT and not slow):
                break
            if ess < run.ess or total < _FEWEST:
                look = min(4 * total, max(_FEWEST, int(1.05 * total * run.ess / ess)))
            elif not weighted.is_doubtful or second_look or total > 20 * _FEWEST:
                break
            else:  # the estimate of k is noisy, but looking again and again would let any tail through
                look, second_look = 4 * total, True
    except KeyboardInterrupt:
        return replace(weighted, interrupted=True)
    return weighted


def is_slow(posterior: Posterior) -> bool:
    """Return whether it has many latents, and solves that are made a few at a time."""
    traits = posterior.model.traits
    return traits.cost == Cost.SOLVE and not traits.batched and posterior.size > _MANY


def _drawn(proposal: Proposal, rng: np.random.Generator, count: int, run: Run) -> Solved:
    if isinstance(proposal, Solving):
        return proposal.solved(rng, count, run)
    return Solved(latents := proposal.sample(rng, count), proposal.log_density(latents), None)


def _log_densities(posterior: Posterior, latents: np.ndarray, run: Run) -> np.ndarray:
    """Of as many of `latents` as the time allows. Slow solves come in growing pieces, or small ones near the end."""
    traits, started = posterior.model.traits, time.monotonic()
    if traits.cost != Cost.SOLVE or (traits.batched and not traits.near_fit_only):
        return posterior.log_density(latents)
    found = posterior.log_density(latents[:_TIMED])
    while len(found) < len(latents) and not run.out_of_time:
        pace, left = (time.monotonic() - started) / len(found), run.deadline - time.monotonic()
        count = int(np.clip(left / (8 * pace + 1e-9), _TIMED, 3 * len(found)))
        found = np.append(found, posterior.log_density(latents[len(found) : len(found) + count]))
    return found


def judged(engine: str, posterior: Posterior, weighted: Weighted, unweighted: Proposal | np.ndarray, run: Run) -> Draws:
    """Return the resampled draws if they pass or only lacked time; else the approximation's own."""
    if weighted.passes(run) or (run.out_of_time and weighted.is_usable):
        return weighted.draws(engine, run)
    if not isinstance(unweighted, np.ndarray):
        count = min(max(run.ess, 1000), max(100, int(_MOST_NUMBERS / 2 / max(posterior.size, 1))))
        unweighted = unweighted.sample(run.rng(32), min(count, _LATE_DRAWS) if run.out_of_time else count)
    checks = weighted.checks(run)
    return Draws(engine, unweighted[None], checks, details=weighted.details(), interrupted=weighted.interrupted)
