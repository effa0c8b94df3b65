"""Building and restoring the mantle model."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from pdeinfer.models.mantle.earth.earth import MantleStatement
from pdeinfer.problem.settings import ModelSettings
from pdeinfer.problem.statement import Statement
from pdeinfer.progress import Progress

if TYPE_CHECKING:
    from pdeinfer.posterior.likelihood.noise import Noise
    from pdeinfer.posterior.model import ForwardModel


def obstacle(statement: Statement) -> str | None:
    return None if isinstance(statement, MantleStatement) else "the problem has no [mantle] section"


def build(
    statement: Statement,
    settings: ModelSettings,
    noise: "Noise",
    seed: int,
    progress: Progress,
    stop: Callable[[], bool] = lambda: False,
    engine: str = "auto",
) -> "ForwardModel":
    from pdeinfer.models.mantle.model import MantleModel

    return MantleModel(statement)


def restore(statement: Statement, settings: ModelSettings, state: Mapping[str, np.ndarray]) -> "ForwardModel":
    from pdeinfer.models.mantle.model import MantleModel

    return MantleModel(statement).with_solves(state)
