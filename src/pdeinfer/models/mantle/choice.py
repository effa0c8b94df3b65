"""Building and restoring the mantle model, which has no keys under [model]."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pdeinfer.models.mantle.model import MantleModel
from pdeinfer.problem.statement import Statement


def build(statement: Statement, *args: Any, **options: Any) -> MantleModel:
    """Return the model on the stated mesh."""
    return MantleModel(statement)


def restore(statement: Statement, settings: Any, state: Mapping[str, np.ndarray]) -> MantleModel:
    """Return the model with the solves that a result has stored."""
    return MantleModel(statement).with_solves(state)
