"""What every engine is given, and what it gives back."""

import time
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from pdeinfer import ranks
from pdeinfer.engines.execution.checkpoint import Checkpoint
from pdeinfer.interrupts import within
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.model import ForwardModel
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.progress import Progress, unwatched

_GRACE = 2.0  # seconds


class Search(NamedTuple):
    """What a scan of the prior has found."""

    starts: list[np.ndarray]  # the model's latents near each mode, the heaviest first
    check: Check


@dataclass(frozen=True)
class Run:
    """What one run may spend, and the means that it has."""

    seed: int = 0
    ess: int = 400
    deadline: float = np.inf  # on the clock of `time.monotonic`
    progress: Progress = unwatched
    executor: Executor | None = None  # the user's own, for work that can be spread
    checkpoint: Checkpoint | None = None
    solves_remotely: bool = False  # whether the model itself sends each solve to the user's executor
    collective: bool = False  # whether all MPI ranks go by the first one's clock
    search: Search | None = None  # once it has been made
    most_draws: float = np.inf  # of a chain; unlike the deadline, this gives the same result every time

    @property
    def start(self) -> np.ndarray | None:
        """The model's latents near the heaviest mode, if a search has found one."""
        return next(iter(self.search.starts), None) if self.search else None

    @property
    def out_of_time(self) -> bool:
        """In a `collective` run, every rank must ask."""
        late = time.monotonic() >= self.deadline
        return ranks.agreed(late) if self.collective else late

    def enforced(self) -> AbstractContextManager[None]:
        """Return the context in which solves that begin well after the deadline raise `Overdue`."""
        return within(max(self.deadline - time.monotonic(), 0) + _GRACE)

    def rng(self, *stream: int) -> np.random.Generator:
        """The same generator for the same seed and `stream`, independent of all others."""
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=stream))


@dataclass
class Draws:
    """Equally weighted draws: an engine that weights its draws resamples them."""

    engine: str
    latents: np.ndarray  # (chain, draw, latent)
    checks: list[Check]  # the draws are trusted if there are checks and all pass
    ess: dict[str, float] = field(default_factory=dict)  # of unknowns and noise parameters, where it applies
    rhat: dict[str, float] = field(default_factory=dict)
    stats: dict[str, np.ndarray] = field(default_factory=dict)  # (chain, draw), under ArviZ's names
    on_grid: dict[str, np.ndarray] = field(default_factory=dict)  # (chain, draw, point), if already evaluated
    details: dict[str, Any] = field(default_factory=dict)  # JSON values: tuning, iterations, evidence
    interrupted: bool = False
    model: ForwardModel | None = None  # through which the latents are to be read, if not the posterior's own

    @property
    def flat(self) -> np.ndarray:
        """The latent vectors of all chains: (count, latent)."""
        return self.latents.reshape(-1, self.latents.shape[2]).astype(float)

    def taken(self, index: np.ndarray) -> "Draws":
        """Return the draws at these places of each chain: (chain, count)."""
        places = np.arange(len(index))[:, None], index
        stats = {name: values[places] for name, values in self.stats.items()}
        return replace(self, latents=self.latents[places], stats=stats, on_grid={})

    def thinned(self, most: int) -> np.ndarray:
        """Return at most about so many of the latent vectors, evenly spread over the chains: (count, latent)."""
        chains, count, size = self.latents.shape
        kept = self.latents[:, :: -(-chains * count // most)]
        return kept.reshape(chains * kept.shape[1], size).astype(float)


class Fitted(NamedTuple):
    """All that a run has found, before it is made a result."""

    posterior: Posterior  # through which the draws are read
    draws: Draws
    checks: list[Check]  # of the model, its resolution and its surrogate
