"""Long tables: compressed where their noise allows and a check on all rows agrees, else met in minibatches."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.errors import InputError
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.likelihood import compression
from pdeinfer.posterior.likelihood.noise import Noise
from pdeinfer.posterior.model import Observing, observables_of
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem.statement import Statement

BASIS_MODELS = ("kernel", "network")  # hold a row of numbers for every datum
_COMPRESSING = (*BASIS_MODELS, "elements")  # read their fields at any point, at little cost
_MOST_CORRELATED = 200_000  # rows of a table in a basis model
_FINENESS = (1, 4)
_CHECKED_DRAWS = 12
_MOST_ERROR = 0.1  # the sd of the log likelihood's error, which bounds the shift of any mean, in posterior sd


class Fitted(NamedTuple):
    posterior: Posterior  # through which the draws are read
    draws: Draws
    checks: list[Check]  # of the model


type Build = Callable[[Statement], Posterior]
type Sample = Callable[[Posterior, str], Fitted]  # by an engine of this kind


def fit(statement: Statement, model: str, engine: str, run: Run, build: Build, sample: Sample) -> Fitted:
    long = [table for table in statement.tables if compression.is_long(table)]
    divisible = model in BASIS_MODELS
    if long and model in _COMPRESSING and engine != "sgmcmc" and all(map(compression.is_compressible, long)):
        fitted = _by_compression(statement, engine, run, build, sample)
        if fitted.checks[-1].passed or engine != "auto" or fitted.draws.interrupted or run.out_of_time:
            return fitted
    if long and divisible and engine in ("auto", "sgmcmc") and all(map(compression.is_separable, long)):
        stand_in = build(compression.compressed(statement))
        return sample(on_all_rows(statement, stand_in), "sgmcmc")
    for table in long if divisible else ():
        if len(table.value) > _MOST_CORRELATED:
            raise InputError(
                f"data {table.name}: the {model} model takes {len(table.value):,} rows with {table.noise} noise only "
                'by engine = "sgmcmc", and only if their errors are independent; state an sd, or noise = "independent"'
            )
    return sample(build(statement), engine)


def on_all_rows(statement: Statement, built: Posterior) -> Posterior:
    return Posterior(statement, Observing(built.model, observables_of(statement.tables)), Noise.of(statement))


def _by_compression(statement: Statement, engine: str, run: Run, build: Build, sample: Sample) -> Fitted:
    """The last check is that of the compression."""
    for fineness in _FINENESS:
        run.progress("compressing the data", None)
        small, draws, checks = sample(build(compression.compressed(statement, fineness)), engine)
        run.progress("checking on all rows", None)
        whole = on_all_rows(statement, small)
        check = _agreement(whole, small, draws.latents.reshape(-1, small.size))
        if check.passed or draws.interrupted or run.out_of_time:
            break
    evidence = {key: draws.details[key] for key in ("log_evidence", "laplace_log_evidence") if key in draws.details}
    draws.details |= {key: value - compression.left_out(small.statement) for key, value in evidence.items()}
    return Fitted(whole, replace(draws, model=None), [*checks, check])


def _agreement(whole: Posterior, small: Posterior, latents: np.ndarray) -> Check:
    chosen = latents[:: -(-len(latents) // _CHECKED_DRAWS)].astype(float)
    predicted, noise = whole.predict(chosen), whole.split(chosen)[1]
    errors = np.array(list(map(whole.noise.misfit, predicted, noise))) - small.misfit(chosen)
    spread = float(np.std(errors[np.isfinite(errors)])) if np.isfinite(errors).any() else np.inf
    detail = (
        f"{len(small.noise.observed):,} rows stand for {len(whole.noise.observed):,}; the error of the log likelihood "
        f"varies by {spread:.1g} between draws (limit {_MOST_ERROR})"
    )
    return Check("compression", spread <= _MOST_ERROR, detail, 'The fields are too rough; use engine = "sgmcmc".')
