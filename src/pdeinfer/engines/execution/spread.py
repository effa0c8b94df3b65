"""A posterior whose batches of predictions are shared out among the user's workers."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pdeinfer.engines.execution.run import Run
from pdeinfer.engines.execution.workers import Workers
from pdeinfer.posterior.model import Constants, ForwardModel, Observables, Traits, Wrapper
from pdeinfer.posterior.posterior import Posterior

_MOST_TASKS = 64  # of one batch, whatever the number of workers


def spread(posterior: Posterior, run: Run) -> Posterior:
    """With an executor, it offers predictions and no derivatives."""
    if run.executor is None:
        return posterior
    return replace(posterior, model=_Spread(posterior.model, Workers(run.executor, posterior.model)))


@dataclass(frozen=True, eq=False)
class _Spread(Wrapper):
    workers: Workers

    @property
    def traits(self) -> Traits:
        return replace(self.model.traits, differentiable=False)

    def observe(self, latents: np.ndarray, observables: Observables = None, constants: Constants = None) -> np.ndarray:
        pieces = np.array_split(latents, np.clip(len(latents), 1, _MOST_TASKS))
        return np.concatenate(self.workers.map(_observe, [(piece, observables, constants) for piece in pieces]))


def _observe(model: ForwardModel, *arguments: Any) -> np.ndarray:
    return np.asarray(model.observe(*arguments))
