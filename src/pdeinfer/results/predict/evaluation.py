"""Expressions at points for many draws, with as few solves and as little memory as may be."""

from collections.abc import Mapping, Sequence

import numpy as np

from pdeinfer.posterior.model import Cost, Observable
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.symbolic import calculus
from pdeinfer.symbolic.expression import Coordinate, Expression, Parameter

BATCH_VALUES = 8_000_000
SOLVED_DRAWS = 400  # where each draw costs a solve


def needs_solves(posterior: Posterior) -> bool:
    return bool(posterior.statement.equations) or posterior.model.traits.cost > Cost.FORMULA


def needs_model(expression: Expression) -> bool:
    return not all(isinstance(leaf, Parameter | Coordinate) for leaf in calculus.leaves(expression))


def evaluate(
    posterior: Posterior,
    latents: np.ndarray,
    observables: Sequence[Observable],
    constants: Mapping[str, float] | None = None,
    dtypes: Sequence[type] = (),
) -> list[np.ndarray]:
    """One array (count, points) for each observable, from whole latent vectors; NaN where a solve failed."""
    kinds = zip(observables, dtypes or [float] * len(observables), strict=True)
    values: list[np.ndarray] = [np.empty((len(latents), len(observable.points)), dtype) for observable, dtype in kinds]
    modelled = [index for index, observable in enumerate(observables) if needs_model(observable.expression)]
    step = max(1, BATCH_VALUES // max(1, sum(len(observable.points) for observable in observables)))
    for start in range(0, len(latents), step):
        batch = np.asarray(latents[start : start + step], float)
        asked = [observables[index] for index in modelled]
        answers = posterior.model.observe_each(posterior.split(batch)[0], asked, constants or None) if asked else []
        by_model = dict(zip(modelled, answers, strict=True))
        for index, observable in enumerate(observables):
            answer = by_model[index] if index in by_model else _directly(posterior, batch, observable, constants or {})
            values[index][start : start + step] = answer
    return values


def _directly(
    posterior: Posterior, latents: np.ndarray, observable: Observable, constants: Mapping[str, float]
) -> np.ndarray:
    scalars = posterior.unknowns.values(latents[:, None])
    binding = posterior.statement.bind(observable.points).with_parameters({**constants, **scalars})
    return binding.evaluate(observable.expression)
