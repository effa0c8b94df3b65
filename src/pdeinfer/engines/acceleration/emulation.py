"""Sampling where a solve takes seconds: on an emulator that is trained, frozen and then tested once.

Of hundreds of latents no emulator can be trained, and engines work on true solves for as long as the clock allows.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pdeinfer import ranks
from pdeinfer.engines.acceleration import design
from pdeinfer.engines.acceleration.training import Training
from pdeinfer.engines.execution.run import Draws, Fitted, Run
from pdeinfer.engines.optimise import modes
from pdeinfer.engines.refinement.at_mode import AtMode
from pdeinfer.engines.refinement.estimate import Error, Fit
from pdeinfer.engines.surrogates.check import verified
from pdeinfer.engines.weights import effective_size
from pdeinfer.interrupts import Overdue
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.model import Constants, Linearization, Observable, Observables, Product, Wrapper
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.symbolic.expression import Field

log = logging.getLogger(__name__)

_LIMIT = 0.3  # of the shift of a mean, or of a prediction's rms error, in posterior sd
_STRONG = 0.5  # correlation
_GRACE = 0.02  # of the time that was left, by which an engine may overrun it to end by itself
_LATE_DRAWS = 100
_LEAST_SAMPLING = 0.05  # of the time so far, which is granted even when the time is up, since the solves are paid for


def emulated(resolution: AtMode, engine: Callable[[Posterior, Run], Draws], run: Run) -> Fitted:
    """Return the draws of `engine` on an emulator. That of laplace is the model linearised at the mode."""
    fit, started = resolution.fit, time.monotonic()
    if not run.out_of_time and not (mesh := resolution.check(Error())).passed and ranks.is_first():
        log.warning("this run will not be trusted: %s: %s. %s", mesh.name, mesh.detail, mesh.advice)
    if not fit.model.traits.emulated:
        return _on_true_solves(fit, engine, run)
    posterior, solves = fit.posterior, int(np.clip(8 * fit.posterior.size, 24, 48))
    training = Training(fit, run, reserve=solves)

    def sample(on: Posterior, ess: int, most_draws: float = np.inf) -> Draws:
        now = time.monotonic()
        deadline = max(run.deadline, now + 3 + _LEAST_SAMPLING * (now - started))
        draws = ranks.agreed(engine(on, Run(run.seed, ess, deadline, run.progress, most_draws=most_draws)))
        return replace(draws, checks=[check for check in draws.checks if check.name != "mode"])  # that of the emulator

    if resolution.settings.kind == "map":
        draws, checks = engine(posterior, run), []
    else:
        if trains := resolution.settings.kind != "laplace":
            name, advice = "emulator", "Narrow the priors, or hold some unknowns constant."
            first_errors = design.train_at_modes(training)
            draws, exact = ranks.agreed(design.train_at_draws(training, sample).resampled())
        else:
            name, advice = "Gaussian", 'Use engine = "auto", which trains an emulator.'
            draws = sample(training.emulated, run.ess)
            exact = np.zeros(draws.latents[..., 0].size, bool)
        draws, check, solved = verified(
            posterior,
            training.emulated,
            draws,
            run,
            name=name,
            solves=solves,
            limit=_LIMIT,
            advice="Raise --max-time: the same command goes on from here." if training.cut_short else advice,
            exact=exact,
        )
        # Not all draws that have been solved for are training points, so they take their share in this test too.
        others = run.rng(48).permutation(draws.flat[exact])
        solved = np.vstack([solved, others[: round(len(solved) * len(others) / max(np.sum(~exact), 1))]])
        checks = [check, *_predictions(posterior, training.emulated, solved, draws), modes.mode_note(fit.mode)]
        checks += [_gaussian(fit, draws, first_errors)] if trains else []
    draws.details |= modes.mode_details(fit.mode) | _modes(fit, resolution.error.step)
    draws.details["stopped_early"] = run.out_of_time or training.cut_short
    return Fitted(training.emulated, draws, checks + _trade_offs(posterior, draws))


def _on_true_solves(fit: Fit, engine: Callable[[Posterior, Run], Draws], run: Run) -> Fitted:
    """Engines look at the clock only between batches. One that overruns it leaves the Gaussian at the mode."""
    late = replace(run, deadline=run.deadline + 1 + _GRACE * max(run.deadline - time.monotonic(), 0))
    if ranks.world().size > 1:  # where chains would each go by their own rank's clock
        run = replace(run, deadline=np.inf)
    try:
        draws = engine(replace(fit.posterior, model=_Timed(fit.model, late)), run)
    except Overdue:
        detail = "the time ran out, so these are draws of the Gaussian at the mode, which no solve has tested"
        check = Check("time", False, detail, "Raise --max-time: the same command goes on from here.")
        draws = Draws("laplace", fit.gaussian.sample(run.rng(45), _LATE_DRAWS)[None], [check])
    draws.details["stopped_early"] = late.out_of_time or run.out_of_time
    return Fitted(fit.posterior, draws, [])


@dataclass(frozen=True, eq=False)
class _Timed(Wrapper):
    """Raises `Overdue` in place of any solve after the deadline of `run`."""

    run: Run

    def _in_time(self, product: Product) -> Product:
        def one(vector: np.ndarray) -> np.ndarray:
            if self.run.out_of_time:
                raise Overdue
            return product(vector[None])

        return lambda vectors: np.concatenate([*map(one, vectors)]) if len(vectors) else product(vectors)

    def observe(self, latents: np.ndarray, observables: Observables = None, constants: Constants = None) -> np.ndarray:
        return self._in_time(lambda one: self.model.observe(one, observables, constants))(latents)

    def linearize(self, latent: np.ndarray, observables: Observables = None) -> Linearization:
        self.observe(latent[None], observables)
        linear = self.model.linearize(latent, observables)
        return Linearization(linear.value, self._in_time(linear.jvp), self._in_time(linear.vjp))


def _modes(fit: Fit, step: np.ndarray | None) -> dict[str, dict[str, float]]:
    def values(latent: np.ndarray) -> dict[str, float]:
        return {name: float(value) for name, value in fit.posterior.scalars(latent).items()}

    details = {"mode": values(fit.mode.latent)}
    if step is not None and np.isfinite(step).all():
        shifts = (step / np.sqrt(fit.gaussian.variance())).tolist()
        details["mode_on_a_finer_mesh"] = values(fit.mode.latent + step)
        details["shifts_in_sd"] = dict(zip(fit.model.prior.names, shifts, strict=False))
    return details


def _predictions(posterior: Posterior, emulated: Posterior, solved: np.ndarray, draws: Draws) -> list[Check]:
    names, point = posterior.statement.integrals, np.zeros((1, len(posterior.statement.domain.axes)))
    if not names or not len(solved):
        return []

    def read(source: Posterior, latents: np.ndarray) -> np.ndarray:
        return source.model.observe(source.split(latents)[0], [Observable(Field(name), point) for name in names])

    ordered = np.sort(read(emulated, draws.thinned(1000)), axis=0)  # in ranks, since many of them span decades
    true, guessed = ((read(source, solved)[:, None] > ordered).mean(axis=1) for source in (posterior, emulated))
    errors = np.sqrt(12 * np.mean((true - guessed) ** 2, axis=0))
    poor = ", ".join(name for name, error in zip(names, errors, strict=True) if error > _LIMIT)
    detail = f"their rms error on new solves is at most {errors.max():.2g} posterior sd ({names[errors.argmax()]})"
    return [Check("emulated predictions", not poor, detail, f"Take these as rough: {poor}.", "note")]


def _gaussian(fit: Fit, draws: Draws, errors: np.ndarray) -> Check:
    """`errors` are those of the misfit at draws of the Gaussian, with the model linear about the mode."""
    names = fit.model.prior.names
    standard = ((draws.thinned(10_000) - fit.gaussian.mean) / np.sqrt(fit.gaussian.variance()))[:, : len(names)]
    shifts, ratios = standard.mean(axis=0), standard.std(axis=0)
    far, unlike = np.abs(shifts).argmax(), np.abs(np.log(ratios + 1e-300)).argmax()
    tested = f"solves at {len(errors)} of its draws give an effective sample of {effective_size(-errors):.1f}"
    detail = (
        f"{tested if len(errors) else 'there was no time to test it'}; "
        f"sampling moves {names[far]} by {shifts[far]:+.2f} of the Gaussian's sd, "
        f"and the sd of {names[unlike]} by a factor {ratios[unlike]:.2f}"
    )
    return Check("Gaussian at the mode", True, detail, verdict="note")


def _trade_offs(posterior: Posterior, draws: Draws) -> list[Check]:
    names, latents = posterior.model.prior.names, draws.thinned(10_000)
    if len(latents) < 100 or len(names) < 2:
        return []
    pairs = np.triu_indices(len(names), 1)
    correlations = np.corrcoef(latents[:, : len(names)].T)[pairs]
    strongest = [each for each in np.argsort(-np.abs(correlations))[:5] if abs(correlations[each]) > _STRONG]
    listed = "; ".join(f"{names[pairs[0][k]]} with {names[pairs[1][k]]} {correlations[k]:+.2f}" for k in strongest)
    detail = f"the strongest correlations are {listed}" if listed else f"no two unknowns correlate beyond {_STRONG}"
    return [Check("trade-offs", True, detail, verdict="note")]
