"""The one test of a frozen surrogate: its importance weights against true solves at new draws."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.special import chdtri

from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.interrupts import Overdue
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.model import Cost
from pdeinfer.posterior.posterior import Posterior

_NEGLIGIBLE = 0.03  # a spread of the weights below which applying them would only add the noise of resampling
_FIRST, _HOPELESS = 12, 1.5  # so many costly solves with such a spread end the test, which has then failed
_RIDGE = 1.0  # in units of one solve


def spread(errors: np.ndarray) -> float:
    """Return the relative sd of the weights that correct these errors of the misfit: a bound on any mean's shift."""
    if len(errors) < 4 or not np.isfinite(errors).all():
        return np.inf
    weights = np.exp(errors.min() - errors)
    return float(weights.std(ddof=1) / weights.mean())


def errors_at(true: Posterior, surrogate: Posterior, latents: np.ndarray, run: Run) -> np.ndarray:
    """Return the errors of the surrogate's misfit. Solves end when the time is up."""
    if not _is_costly(true):
        with suppress(Overdue), run.enforced():
            return true.misfit(latents) - surrogate.misfit(latents)
        return np.zeros(0)
    true.model.solve_ahead(true.split(latents)[0], lambda: run.out_of_time)
    errors = []
    for latent in latents:
        if run.out_of_time:
            break
        errors.append(true.misfit(latent[None])[0] - surrogate.misfit(latent[None])[0])
    return np.array(errors)


def _is_costly(true: Posterior) -> bool:
    return true.model.traits.cost == Cost.SECONDS


def verified(
    true: Posterior, surrogate: Posterior, draws: Draws, run: Run, *, name: str, solves: int, limit: float, advice: str
) -> tuple[Draws, Check, np.ndarray]:
    """Return the draws with the weights applied, the check, and the draws that were solved for.

    The weights of all draws come from a regression of the solved ones' on the latents. What it cannot foresee, by
    cross-validation, is the error that is left. The test is on the upper 95% confidence bound of that error.
    """
    run.progress(f"testing the {name} on new solves", None)
    flat = draws.latents.reshape(-1, true.size).astype(float)
    chosen = run.rng(41).choice(len(flat), min(solves, len(flat)), replace=False)
    errors = errors_at(true, surrogate, flat[chosen[: _FIRST if _is_costly(true) else None]], run)
    if _is_costly(true) and len(errors) == _FIRST and spread(errors) > _HOPELESS:
        chosen = chosen[:_FIRST]
    elif _is_costly(true):
        errors = np.append(errors, errors_at(true, surrogate, flat[chosen[len(errors) :]], run))
    if len(errors) < len(chosen):
        detail = f"the time ran out after {len(errors)} of the {solves} solves that test it"
        return draws, Check(name, False, detail, "Raise --max-time: the same command goes on from here."), flat[:0]
    error, applied = spread(errors), ""
    if _NEGLIGIBLE < error < np.inf and 3 * true.size <= len(errors):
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
    """Systematically within each chain, which keeps its order."""
    chains, count = draws.latents.shape[:2]
    weights = np.exp(log_weights - log_weights.max()).reshape(chains, count)
    places = (np.arange(count) + run.rng(44).random()) / count
    index = (
        np.arange(chains)[:, None],
        np.array([np.searchsorted(each.cumsum() / each.sum(), places) for each in weights]),
    )
    efficiency = weights.mean() ** 2 / np.mean(weights**2)
    return replace(
        draws,
        latents=draws.latents[index],
        stats={name: values[index] for name, values in draws.stats.items()},
        on_grid={},
        ess={name: efficiency * ess for name, ess in draws.ess.items()},
    )
