"""The one test of a frozen surrogate: its importance weights against true solves at new draws."""

import logging
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.special import chdtri

from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.engines.weights import effective_size, resampling
from pdeinfer.interrupts import Overdue
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.model import Cost
from pdeinfer.posterior.posterior import Posterior

log = logging.getLogger(__name__)

_NEGLIGIBLE = 0.03  # a spread of the weights below which applying them would only add the noise of resampling
_FIRST, _HOPELESS = 12, 1.5  # so many costly solves with such a spread end the test, which has then failed
_RIDGE = 1.0  # in units of one solve


def spread(errors: np.ndarray, exact: float = 0.0) -> float:
    """Return the relative sd of the weights that correct these errors of the misfit: a bound on any mean's shift.

    Beside the draws that they are a sample of, the share `exact` of all draws has no error.
    """
    if len(errors) < 4 or not np.isfinite(errors).all():
        return np.inf
    least = min(errors.min(), 0.0 if exact else np.inf)
    weights, unit = np.exp(least - errors), np.exp(least) if exact else 0.0
    variance = (1 - exact) * (weights.var(ddof=1) + exact * (weights.mean() - unit) ** 2)
    return float(variance**0.5 / ((1 - exact) * weights.mean() + exact * unit))


def errors_at(true: Posterior, surrogate: Posterior, latents: np.ndarray, run: Run) -> np.ndarray:
    """Return the errors of the surrogate's misfit. Solves end when the time is up, and costly ones when hopeless."""
    if true.model.traits.cost != Cost.SECONDS:
        with suppress(Overdue), run.enforced():
            return true.misfit(latents) - surrogate.misfit(latents)
        return np.zeros(0)
    errors = np.zeros(0)
    for part in filter(len, np.split(latents, [_FIRST])):
        true.model.solve_ahead(true.split(part)[0], lambda: run.out_of_time)
        if run.out_of_time:
            break
        errors = np.append(errors, true.misfit(part) - surrogate.misfit(part))
        log.info("the test's errors are %s", errors.round(2).tolist())
        if spread(errors) > _HOPELESS:
            break
    return errors


def verified(
    true: Posterior,
    surrogate: Posterior,
    draws: Draws,
    run: Run,
    *,
    name: str,
    solves: int,
    limit: float,
    advice: str,
    exact: np.ndarray | bool = False,
) -> tuple[Draws, Check, np.ndarray]:
    """Return the draws with the weights applied, the check, and the draws that were solved for.

    The weights of all draws come from a regression of the solved ones' on the latents. What it cannot foresee, by
    cross-validation, is the error that is left. The test is on the upper 95% confidence bound of that error.
    Where some draws are `exact`, being weighted by solves of their own, the others are tested and left as they are.
    """
    run.progress(f"testing the {name} on new solves", None)
    flat, share = draws.flat, float(np.mean(exact))
    untested = np.flatnonzero(~np.broadcast_to(exact, len(flat)))
    chosen = run.rng(41).choice(untested, min(solves, len(untested)), replace=False)
    errors = errors_at(true, surrogate, flat[chosen], run)
    if len(errors) < len(chosen) and run.out_of_time:
        detail = f"the time ran out during the {solves} solves that test it"
        return draws, Check(name, False, detail, "Raise --max-time: the same command goes on from here."), flat[:0]
    error = spread(errors, share if len(errors) == len(chosen) else 0.0)
    chosen, applied = chosen[: len(errors)], ""
    if _NEGLIGIBLE < error < np.inf and 3 * true.size <= len(errors) and not share:
        foreseen, left = _regressed(flat, chosen, errors)
        if spread(left) < error:
            draws, applied = (
                _resampled(draws, -foreseen, run),
                f", once its weights (which vary by {error:.2g}) are applied",
            )
            error = spread(left)
    bound = error * np.sqrt(max(len(errors) - 1, 1) / chdtri(max(len(errors) - 1, 1), 0.95))
    detail = (
        f"on {len(errors)} new solves, it moves no mean by more than {bound:.2g} posterior sd (limit {limit}){applied}"
    )
    return draws, Check(name, bool(bound <= limit), detail, advice), flat[chosen]


def _regressed(latents: np.ndarray, solved: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The errors of all `latents` by ridge regression, and the leave-one-out residuals of the solved ones."""
    white = np.linalg.svd(latents - latents.mean(axis=0), full_matrices=False)[0] * np.sqrt(len(latents))
    features = np.column_stack([np.ones(len(white)), white])
    ridge = _RIDGE * np.diag(np.arange(features.shape[1]) > 0)
    projection = np.linalg.solve(features[solved].T @ features[solved] + ridge, features[solved].T)
    foreseen = features @ (projection @ errors)
    return foreseen, (errors - foreseen[solved]) / (1 - np.vecdot(features[solved], projection.T))


def _resampled(draws: Draws, log_weights: np.ndarray, run: Run) -> Draws:
    efficiency = effective_size(log_weights) / len(log_weights)
    ess = {name: efficiency * each for name, each in draws.ess.items()}
    index = resampling(log_weights.reshape(draws.latents.shape[:2]), run.rng(44).random())
    return replace(draws.taken(index), ess=ess)
