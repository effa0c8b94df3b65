"""What every engine is given, and what it gives back."""

import time
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pdeinfer.engines.execution.checkpoint import Checkpoint
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.model import ForwardModel
from pdeinfer.progress import Progress, unwatched


@dataclass(frozen=True)
class Run:
    seed: int = 0
    ess: int = 400
    deadline: float = np.inf  # on the clock of `time.monotonic`
    progress: Progress = unwatched
    executor: Executor | None = None  # the user's own, for work that can be spread
    checkpoint: Checkpoint | None = None

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() >= self.deadline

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
