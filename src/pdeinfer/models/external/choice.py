"""Which kind of external model a solver makes, found by trying it."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from pdeinfer.errors import InferenceError, InputError
from pdeinfer.models.external.black_box import BlackBox
from pdeinfer.models.external.plan import Plan
from pdeinfer.models.external.served import Served, ServedWithDerivatives
from pdeinfer.models.external.traced import Traced
from pdeinfer.posterior.likelihood.noise import Noise
from pdeinfer.posterior.model import ForwardModel
from pdeinfer.problem.settings import ModelSettings
from pdeinfer.problem.statement import Statement
from pdeinfer.progress import Progress

_TRIALS = 10


def build(
    statement: Statement, settings: ModelSettings, noise: Noise, seed: int, progress: Progress, *args: Any, **rest: Any
) -> ForwardModel:
    """Return the solver as a black box, a traced function or a server, whichever a trial solve shows it to be."""
    if (settings.function is None) == (settings.url is None):
        raise InputError("model: an external model needs either a function, passed from Python, or a UM-Bridge url")
    progress("trying the external model", None)
    box = _black_box(statement, settings)
    latent, answer = _first_success(box, np.random.default_rng(seed))
    box.known_good = latent
    if isinstance(box, Served):
        return ServedWithDerivatives(box.plan, box.solver, latent) if box.solver.has_derivatives else box
    returns_jax = any(isinstance(each, jax.Array) for each in jax.tree.leaves(answer))
    if settings.jax or (settings.jax is None and returns_jax):
        traced = Traced(box)
        try:
            jax.eval_shape(traced.forward, latent)
        except Exception as error:  # the user's code may fail in any way when it is given tracers
            if settings.jax:
                raise InputError(f"model.jax: JAX cannot trace the function: {error}") from error
        else:
            return traced
    return box


def restore(statement: Statement, settings: ModelSettings, state: Mapping[str, np.ndarray]) -> ForwardModel:
    """Return the kind of model that a result has stored, without a trial solve."""
    box = _black_box(statement, settings)
    return Traced(box) if state["traced"].any() and settings.function is not None else box


def _black_box(statement: Statement, settings: ModelSettings) -> BlackBox:
    plan = Plan(statement)
    return Served.of(plan, settings) if settings.url else BlackBox(plan, settings.function or _absent)


def _absent(*arguments: object) -> None:
    raise InputError(
        "a saved result does not hold the external model's function; give it again with "
        "result.problem = result.problem.replace(model=function)"
    )


def _first_success(box: BlackBox, rng: np.random.Generator) -> tuple[np.ndarray, object]:
    """A fault in the user's code should stop the run here, with its traceback, and not pass for failed solves."""
    first_error = None
    for latent in (np.zeros(box.size), *rng.standard_normal((_TRIALS - 1, box.size))):
        try:
            answer = box.guarded(box.solver, *box.plan.arguments(latent, box.plan.fitted))
        except (InputError, InferenceError):
            raise
        except Exception as error:
            first_error = first_error or error
            continue
        if answer is not None and all(
            np.isfinite(each).all() for each in box.plan.read(answer, latent, box.plan.fitted)
        ):
            return latent, answer
    cause = f"{type(first_error).__name__}: {first_error}" if first_error else "its values are not finite"
    raise InferenceError(
        f"the external model failed at the priors' medians and at {_TRIALS - 1} draws from them: {cause}"
    ) from first_error
