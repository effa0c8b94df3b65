"""`engine = "dropout"`: a way of training the network model, given the shape of an engine."""

from collections import deque

import numpy as np

from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.models.collocation.network import dropout
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem.settings import EngineSettings

_STEPS = 40_000
_MOST_DRAWS = 1000


def run(posterior: Posterior, settings: EngineSettings, run: Run) -> Draws:
    """The draws are from the last quarter of the steps, so the unknowns scatter as the training does."""
    steps, call = settings.iterations or _STEPS, dropout.BLOCKS * dropout.BLOCK_STEPS
    most = min(_MOST_DRAWS, int(2e7 / posterior.size))
    last: deque[np.ndarray] = deque(maxlen=max(1, most // dropout.BLOCKS))
    calls, interrupted = 0, False
    try:
        for calls, latents in enumerate(dropout.training(posterior, settings.rate, steps, run.rng(37)), 1):
            last.append(latents)
            run.progress("training with dropout", calls * call / steps)
            if run.out_of_time:
                break
    except KeyboardInterrupt:
        if not last:
            raise
        interrupted = True
    detail = f"dropout at a rate of {settings.rate:g} gives no posterior: its spread follows the rate, not the noise"
    return Draws(
        "dropout",
        np.vstack(list(last)[-max(1, calls // 4) :])[None],
        [Check("uncertainty", False, detail, 'Use engine = "auto" for intervals.')],
        details={"rate": settings.rate, "steps": calls * call},
        interrupted=interrupted,
    )
