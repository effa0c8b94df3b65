"""A posterior whose batches of predictions are shared out among the user's workers."""

from dataclasses import dataclass, replace

import numpy as np

from pdeinfer.engines.execution.run import Run
from pdeinfer.engines.execution.workers import Workers
from pdeinfer.posterior.linearised import Wrapper
from pdeinfer.posterior.model import Model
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

    def predict(self, latents: np.ndarray) -> np.ndarray:
        pieces = np.array_split(latents, np.clip(len(latents), 1, _MOST_TASKS))
        return np.concatenate(self.workers.map(_predict, [(piece,) for piece in pieces]))


def _predict(model: Model, latents: np.ndarray) -> np.ndarray:
    return np.asarray(model.predict(latents))
