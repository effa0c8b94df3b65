"""A solver that can only be called. A run that raises, or returns None or a value that is not finite, has failed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pdeinfer.errors import InferenceError, InputError
from pdeinfer.models.external.plan import Plan
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.model import Constants, Cost, ForwardModel, Observable, Observables, Traits
from pdeinfer.problem.messages import shorten


@dataclass(eq=False)
class BlackBox(ForwardModel):
    """Calls `solver` once for each draw, and counts the runs that fail."""

    plan: Plan
    solver: Callable[..., Any]
    runs: int = field(default=0, init=False)
    failures: int = field(default=0, init=False)
    first_failure: str = field(default="", init=False)

    @property
    def size(self) -> int:
        return self.plan.size

    @property
    def traits(self) -> Traits:
        return Traits("external", Cost.CALL, differentiable=False)

    def observe(self, latents: np.ndarray, observables: Observables = None, constants: Constants = None) -> np.ndarray:
        asked = self.plan.fitted if observables is None else observables
        values = np.full((len(latents), sum(len(each.points) for each in asked)), np.nan)
        for row, latent in enumerate(np.asarray(latents, float) if asked else ()):
            if answer := self._run(latent, asked, constants):
                values[row] = np.concatenate(answer)
        return values

    def _run(self, latent: np.ndarray, observables: Sequence[Observable], constants: Constants) -> list[np.ndarray]:
        self.runs += 1
        arguments = self.plan.arguments(latent, observables, constants)
        try:
            with np.errstate(all="ignore"):
                answer = self.solver(*arguments)
        except (InputError, InferenceError):
            raise
        except Exception as error:
            return self._failed(latent, f"{type(error).__name__}: {shorten(error, 200)}")
        if answer is None:
            return self._failed(latent, "it returned None")
        values = self.plan.read(answer, latent, observables, constants)
        if observables is self.plan.fitted and not all(np.isfinite(each).all() for each in values):
            return self._failed(latent, "its values were not finite")
        return values

    def _failed(self, latent: np.ndarray, cause: str) -> list[np.ndarray]:
        place = ", ".join(f"{name} = {value:.4g}" for name, value in self.plan.unknowns.values(latent).items())
        self.failures, self.first_failure = self.failures + 1, self.first_failure or f"at {place}: {cause}"
        return []

    def checks(self, latents: np.ndarray) -> list[Check]:
        """Engines judge the share of failures among their own draws; this tells the user why runs failed."""
        detail = f"{self.failures} of {self.runs} runs failed" + (
            f", the first {self.first_failure}" * bool(self.failures)
        )
        return [Check("external runs", True, detail, verdict="note")] if self.runs else []

    def describe(self) -> dict[str, Any]:
        return {"solver": getattr(self.solver, "__name__", type(self.solver).__name__), "derivatives": "none"}

    def state(self) -> dict[str, np.ndarray]:
        return {"traced": np.zeros(1, np.int8)}
