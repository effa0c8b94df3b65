"""Sampling on the cheapest surrogate that passes its test, and restoring that surrogate from a result."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from pdeinfer.engines.approximate.ridge import Ridge
from pdeinfer.engines.coefficients import has_scalars_by_table
from pdeinfer.engines.execution.run import Draws, Fitted, Run
from pdeinfer.engines.optimise.modes import Modes
from pdeinfer.engines.refinement.at_mode import TRIVIAL
from pdeinfer.engines.refinement.estimate import CHEAP, Fit, is_large
from pdeinfer.engines.surrogates.by_table import ByTable
from pdeinfer.engines.surrogates.check import verified
from pdeinfer.engines.surrogates.multifidelity import Corrected, FirstOrder
from pdeinfer.engines.surrogates.polynomial import RADIUS, Polynomial, Region, Whiten, can_interpolate
from pdeinfer.engines.surrogates.tiles import MOST_TILED, Tiled
from pdeinfer.interrupts import Overdue
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.gaussian.gauss_newton import affords_jacobian
from pdeinfer.posterior.gaussian.low_rank import Gaussian
from pdeinfer.posterior.gaussian.mixture import Mixture
from pdeinfer.posterior.likelihood.noise import Noise
from pdeinfer.posterior.linearised import Linearised, with_derivatives
from pdeinfer.posterior.model import Cost, ForwardModel, layers_of
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.posterior.refinement import Refinable
from pdeinfer.problem.settings import EngineSettings
from pdeinfer.problem.statement import Statement

_LIMIT = 0.1  # of the shift of any mean, in posterior sd
_SOLVES = 16
_COSTLY_SOLVES = 5
_ROUGH_SOLVES = 48
_MOVED_DRAWS, _TRIED_MODES, _MARGIN = 8, 3, 0.8
_GAUSSIAN = "laplace", "vi"  # engines that give up soon where a surrogate is needed
_CORRECTABLE = 2.0  # a coarse model's own shift, of which a correction to first order leaves about a tenth
_LEAST_SHARE = 0.02  # of a mode's mass: a lighter one gets fewer draws than a polynomial needs solves


class _Candidate(NamedTuple):
    quick: ForwardModel  # for the engine
    kept: ForwardModel  # through which its draws are to be read
    rough: bool = False  # so that its test takes more solves


def sampled(
    posterior: Posterior, fit: Fit | None, engine: Callable[[Posterior, Run], Draws], settings: EngineSettings, run: Run
) -> Fitted:
    """Return the draws of `engine` on the first surrogate about `fit` that passes, or else on true solves."""
    true = replace(posterior, model=fit.finest) if fit and fit.correction else posterior
    others, run = _other_modes(fit, settings, run) if fit else ([], run)
    for quick, kept, rough in _in_time(_candidates(fit, others, run), run) if fit else ():
        surrogate = replace(posterior, model=quick)
        draws = engine(surrogate, run)
        solves = _ROUGH_SOLVES if rough else _SOLVES if true.model.traits.work <= CHEAP else _COSTLY_SOLVES
        draws, check, _ = verified(
            true, surrogate, draws, run, name="surrogate", solves=solves, limit=_LIMIT, advice="Raise --max-time."
        )
        if check.passed or draws.interrupted or run.out_of_time:
            return Fitted(replace(posterior, model=kept), draws, [check])
    for model in _first_order(fit, posterior.coarse) if fit else ():
        assert fit
        surrogate = replace(posterior, model=model, coarse=None)
        if settings.kind not in _GAUSSIAN and not _is_promising(fit, surrogate, run):
            continue
        draws = engine(surrogate, run)
        if draws.model:  # a Gaussian's draws, which are not trusted in any case
            return Fitted(replace(surrogate, model=draws.model), draws, [])
        if (check := _moved_draws(fit, surrogate, draws, run)).passed or draws.interrupted or run.out_of_time:
            return Fitted(replace(surrogate, coarse=model.coarse.model), draws, [check])
    draws = engine(true, run)
    return Fitted(replace(true, model=draws.model, coarse=None) if draws.model else true, draws, [])


def _in_time(candidates: Iterator[_Candidate], run: Run) -> Iterator[_Candidate]:
    """One whose solves run past the deadline is abandoned, with all that follow."""
    while True:
        candidate = None
        with suppress(Overdue), run.enforced():
            candidate = next(candidates, None)
        if candidate is None:
            return
        yield candidate


def _first_order(fit: Fit, coarse: ForwardModel | None) -> Iterator[FirstOrder]:
    """For a large model, those on ever finer coarse models that save half of its work."""
    if (
        not is_large(fit.model)
        or not fit.mode.local.linear.jacobian
        or not affords_jacobian(fit.posterior, fit.mode.local.linear)
    ):
        return
    while isinstance(coarse, Refinable) and 2 * coarse.traits.work < fit.model.traits.work:
        coarse.centre_on(fit.centre)
        if fit.error(coarse).shift < _CORRECTABLE and coarse.linearize(fit.centre).jacobian:
            yield FirstOrder(fit.model, fit.centre, Linearised(coarse, fit.centre))
        for name in [name for name, each in coarse.directions.items() if not each.adds_latents]:
            coarse = coarse and coarse.finer(name)


def _is_promising(fit: Fit, surrogate: Posterior, run: Run) -> bool:
    """Sampling takes minutes, so a few randomised modes first show whether the test of the draws could pass."""
    modes = fit.randomised_modes(surrogate, run.rng(46), _TRIED_MODES, tolerance=1.0)
    error = fit.error_of(surrogate, takewhile(lambda _: not run.out_of_time, modes))
    return run.out_of_time or (error.shift <= _MARGIN * _LIMIT and error.field <= (fit.finest.accuracy.field or np.inf))


def _moved_draws(fit: Fit, surrogate: Posterior, draws: Draws, run: Run) -> Check:
    run.progress("testing the surrogate on new solves", None)
    error = fit.error_of(surrogate, takewhile(lambda _: not run.out_of_time, tested := draws.thinned(_MOVED_DRAWS)))
    if run.out_of_time:
        return Check("surrogate", False, "the time ran out before its test had ended", "Raise --max-time.")
    limit = fit.finest.accuracy.field or np.inf
    detail = (
        f"true solves would move {error.name} in {len(tested)} draws by {error.shift:.2g} posterior sd "
        f"(limit {_LIMIT}), and the fields by {100 * error.field:.2g}% of their variation (limit {limit:.0%})"
    )
    return Check("surrogate", error.shift <= _LIMIT and error.field <= limit, detail, "Raise --max-time.")


def _other_modes(fit: Fit, settings: EngineSettings, run: Run) -> tuple[list[Gaussian], Run]:
    """The modes besides `fit` that are worth a polynomial, and `run` with its search narrowed to the real ones."""
    posterior, search = fit.posterior, run.search
    if search is None or len(search.starts) < 2 or not can_interpolate(posterior) or _is_trivial(posterior.model):
        return [], run
    mixture = Modes(with_derivatives(posterior), settings, run, fit.mode.latent).search().mixture
    starts = [posterior.split(each.mean)[0] for each in mixture.gaussians]
    heavy = (each for each, share in zip(mixture.gaussians, mixture.shares, strict=True) if share > _LEAST_SHARE)
    others = [each for each in heavy if np.linalg.norm(fit.gaussian.whiten(each.mean)) > 1]
    return others, run if run.out_of_time else replace(run, search=search._replace(starts=starts))


def _candidates(fit: Fit, others: Sequence[Gaussian], run: Run) -> Iterator[_Candidate]:
    fine = fit.correction.fine if fit.correction else fit.model
    for mode in others:
        fine = _around(fine, fit.posterior.statement, mode.mean[: fine.size], RADIUS * mode.axes(fine.size))
    if correction := fit.correction:
        found = _polynomial(fit, fit.model)
        quick, kept, rough = _tiled(fit, found, fit.model, run) or found or _Candidate(fit.model, fit.model)
        quick = replace(correction, model=quick, fine=_never_solving(fine))
        yield _Candidate(quick, replace(correction, model=kept, fine=fine), rough)
    found = _polynomial(fit, fine)
    yield from filter(None, (_tiled(fit, found, fine, run), found))


def _polynomial(fit: Fit, model: ForwardModel) -> _Candidate | None:
    if not can_interpolate(fit.posterior):
        if not has_scalars_by_table(fit.posterior.statement, model):  # and the axes of many latents are costly
            return None
        by_table = ByTable.of(model, fit.posterior.statement, fit.centre, RADIUS * fit.axes)
        return _Candidate(by_table, model) if by_table else None
    kept = _around(model, fit.posterior.statement, fit.centre, RADIUS * fit.axes)
    if not (fitted := replace(kept, whiten=_whitening(fit)).regression(None)):  # copies share their regressions
        return None
    return _Candidate(_never_solving(kept), model if _is_trivial(model) else kept, fitted.rough)


def _whitening(fit: Fit) -> Whiten:
    noise, latent = fit.posterior.noise, fit.posterior.split(fit.mode.latent)[1]
    return partial(_whitened, noise, fit.mode.local.linear.value, latent)


def _whitened(noise: Noise, predicted: np.ndarray, latent: np.ndarray, errors: np.ndarray) -> np.ndarray:
    return np.asarray(noise.whiten(errors, predicted, latent), float)


def _tiled(fit: Fit, found: _Candidate | None, model: ForwardModel, run: Run) -> _Candidate | None:
    """Tiles beneath the polynomials at the modes, if there are none of those or the posterior curves out of them."""
    solver = layers_of(model)[-1]
    if not can_interpolate(fit.posterior) or not 1 < model.size <= MOST_TILED or _is_trivial(solver):
        return None
    at_mode = Mixture([fit.gaussian], np.ones(1))
    if found and not Ridge(replace(fit.posterior, model=found.quick), at_mode, run).is_curved:
        return None

    def over_tiles(model: ForwardModel) -> ForwardModel:
        if isinstance(model, Polynomial):
            model.regression(None)  # from true solves, not from the tiles
            return replace(model, model=over_tiles(model.model))
        return Tiled(model, _whitening(fit), fit.mode.local.linear.value)

    quick, kept, _ = found or _Candidate(_never_solving(model), model)
    return _Candidate(over_tiles(quick), kept, rough=True)


def _is_trivial(model: ForwardModel) -> bool:
    return model.traits.cost == Cost.SOLVE and model.traits.work <= TRIVIAL


def _never_solving(model: ForwardModel) -> ForwardModel:
    """With polynomials that serve single draws too, as an engine needs."""
    return replace(model, model=_never_solving(model.model), solved_draws=0) if isinstance(model, Polynomial) else model


def _around(model: ForwardModel, statement: Statement, centre: np.ndarray, axes: np.ndarray) -> Polynomial:
    return Polynomial(model, Region(centre, axes, model.prior.natural), statement)


def restored(
    restore: Callable[[Mapping[str, np.ndarray]], ForwardModel], statement: Statement, state: Mapping[str, np.ndarray]
) -> ForwardModel:
    """Return the model that `restore` makes of `state`, within the surrogates that `state` was taken through."""
    model = restore(state)
    if "roughness" in state:
        from pdeinfer.engines.surrogates.emulator import Emulator

        return Emulator.restored(model, statement, state)
    if (point := state.get("corrected_about")) is not None:
        coarse = {name.removeprefix("coarse."): array for name, array in state.items() if name.startswith("coarse.")}
        return FirstOrder(model, point, Linearised(restore(coarse), point))
    model = _within_regions(model, statement, state)
    if "fine_region" not in state:
        return model
    fine = {name.removeprefix("fine."): array for name, array in state.items() if name.startswith("fine.")}
    finer = restore(fine or {**state, "resolution": state["fine"]})  # as format 1 has it
    region = Region(state["fine_region"][0], state["fine_region"][1:])
    return Corrected(model, _within_regions(finer, statement, fine), region)


def _within_regions(model: ForwardModel, statement: Statement, state: Mapping[str, np.ndarray]) -> ForwardModel:
    regions = np.reshape(state["region"], (-1, model.size, model.size)) if "region" in state else ()
    for at in reversed(range(len(regions))):
        model = _around(model, statement, state["centres"][at], regions[at])
    return model
