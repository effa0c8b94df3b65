"""Refinement until the discretisation no longer moves the mode."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pdeinfer.engines.execution.run import Run
from pdeinfer.engines.optimise import modes
from pdeinfer.engines.optimise.grid_continuation import Descent, from_coarser
from pdeinfer.engines.refinement.estimate import CHEAP, Error, Fit, is_large
from pdeinfer.engines.surrogates.multifidelity import Corrected
from pdeinfer.engines.surrogates.polynomial import can_interpolate
from pdeinfer.errors import InferenceError, InputError
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.gaussian.mode import find_mode
from pdeinfer.posterior.model import Cost, ForwardModel
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.posterior.refinement import Refinable
from pdeinfer.problem.settings import EngineSettings

TRIVIAL = 3e4  # the work of a solve that is worth sparing only in an engine's many calls
_AIM = 0.5  # of the limit on shifts, for each direction
_ENOUGH = 0.8  # of the limits, for all directions together, where solves are costly
_FIELD_AIMS = 0.1, 0.6  # of the limit; between these, a tenth of the fields' posterior spread
_SIMULATION_AIM = 1e-4  # where nothing is unknown
_NEGLIGIBLE = 0.2  # of its aim: a costly estimate that was so small is not made again
_HOPELESS = 5  # refinements, after which a solve that still fails is given up
_CORRECTED_RADIUS = 8.0  # in posterior sd: the least for which a correction is worth having
_ROUGH = 0.1  # of `Error.field`
_SETTLED = 0.5  # a shift, from which on a large model's mesh shows what its unknown functions need
_SMALL, _LARGE, _FORESEEN = 1e-5, 1e-3, 0.03  # tolerances of a mode: by the model's size, and after a Newton step


def fitted(posterior: Posterior, start: np.ndarray | None, settings: EngineSettings, run: Run, **effort: Any) -> Fit:
    """Return the mode that `start` leads to, with the model centred on it. `effort` goes to `find_mode`."""
    model = posterior.model.model if isinstance(posterior.model, Corrected) else posterior.model
    if start is None and is_large(model) and model.traits.start is None:
        with suppress(InferenceError):
            start = from_coarser(posterior, settings, run).get("start")
    if isinstance(model, Refinable) and start is not None:
        model.centre_on(posterior.split(start)[0])
    if model.traits.cost == Cost.SECONDS:
        how = from_coarser(posterior, settings, run) if start is None else Descent(start=start)
        mode = modes.first_mode(posterior, settings, run, **how)
        mode = replace(mode, potential=-posterior.log_density(mode.latent[None])[0])  # whatever its prior's centre
        fit = Fit(posterior, mode, lambda *_: modes.gaussian_at(posterior, settings, run, mode))
    else:
        effort = {"tolerance": _LARGE if is_large(model) else _SMALL, "iterations": 100} | effort
        fit = Fit(posterior, find_mode(posterior, start, stop=lambda: run.out_of_time, **effort))
    if isinstance(model, Refinable):
        model.centre_on(fit.centre)
    return fit


@dataclass(eq=False)
class AtMode:
    """A `Level`: the fit on one discretisation, and the latest estimate of the error in each direction."""

    fit: Fit
    settings: EngineSettings
    run: Run
    errors: dict[str, Error] = field(default_factory=dict)
    rough: Refinable | None = None  # the first model whose fields were roughly right
    assumed: dict[str, float] = field(default_factory=dict)  # excesses that are not worth estimating again
    refinements: Counter[str] = field(default_factory=Counter)
    _ahead: dict[tuple[str, ...], Refinable | None] = field(default_factory=dict, init=False)
    _ahead_fits: dict[str, Fit | None] = field(default_factory=dict, init=False)

    @property
    def error(self) -> Error:
        """Of all directions together."""
        return Error.total(list(self.errors.values()))

    def finer(self, *directions: str) -> Refinable | None:
        """Return the model that is finer in all these directions. It is kept, with what it has assembled and solved."""
        if not directions:
            return self.fit.finest
        if directions not in self._ahead:
            base = self.finer(*directions[:-1])
            self._ahead[directions] = base and base.finer(directions[-1])
        return self._ahead[directions]

    def excess(self) -> dict[str, float]:
        """Directions that add latents take a new fit, so they wait until the others are settled."""
        directions = self.fit.finest.directions
        self.run.progress("choosing the resolution", None)
        excess = {name: self._excess(name) for name, each in directions.items() if not each.adds_latents}
        if self.rough is None and all(error.field < _ROUGH for error in self.errors.values()):
            self.rough = self.fit.finest
        mending = [name for name in excess if directions[name].stabilises and excess[name]]
        if mending and np.isinf(list(excess.values())).any():
            return dict.fromkeys(mending, np.inf)
        unsettled = max(excess.values(), default=0) > 1 and not self._is_enough(excess)
        if unsettled and not (is_large(self.fit.finest) and self.error.shift < _SETTLED):
            return excess
        has_rows = len(self.fit.posterior.noise.observed) > 0
        adding = {name: self._excess(name) for name, each in directions.items() if each.adds_latents and has_rows}
        if unsettled and max(adding.values(), default=0) <= 1:  # a finer mesh would take much longer to say the same
            self.assumed = {**self.assumed, **adding}
            return excess
        return adding

    def _excess(self, name: str) -> float:
        model, other = self.fit.finest, self.finer(name)
        direction = model.directions[name]
        if other is None or (other.traits.cost == Cost.SECONDS and self.run.out_of_time):
            self.errors.setdefault(name, Error(np.inf))
            return 0.0
        if name in self.assumed and other.traits.work > CHEAP:
            return self.assumed[name]
        if name in self.errors and not other.affordable:
            return 0.0
        error = self.errors[name] = self._estimate(name, other)
        hopeless = np.isinf(error.shift + error.field) and self.refinements[name] >= _HOPELESS
        if hopeless or direction.fixed or not other.affordable:
            return 0.0
        least, most = (share * (model.accuracy.field or 0.01) for share in _FIELD_AIMS)
        aim = float(np.clip(self.fit.field_spread / 10, least, most)) if model.size else _SIMULATION_AIM
        if other.traits.work > (1 if model.size else 10) * CHEAP:
            aim = most
        return max(error.shift / (_AIM * model.accuracy.shift), error.field / aim, 1e-9)

    def _estimate(self, name: str, other: Refinable) -> Error:
        if self.fit.finest.directions[name].adds_latents:
            fit = self._ahead_fits[name] = self._refitted(other)
            return Error(np.inf, "the unknown functions") if fit is None else self.fit.error_against(fit)
        if other.traits.cost < Cost.SECONDS:
            other.centre_on(self.fit.centre)
        try:
            return self.fit.error(other, by_differences=self._has_few_latents)
        except InputError:  # it does not fit in memory
            return Error(np.inf)

    def _is_within(self, error: Error, share: float) -> bool:
        accuracy = self.fit.finest.accuracy
        return error.shift <= share * accuracy.shift and error.field <= share * (accuracy.field or np.inf)

    def _is_enough(self, excess: Mapping[str, float]) -> bool:
        following = self.finer(max(excess, key=excess.__getitem__))
        costly = following is not None and following.traits.work > CHEAP and following.size > 0
        return costly and self._is_within(self.error, _ENOUGH)

    @property
    def _has_few_latents(self) -> bool:
        has_grid = any(each.adds_latents for each in self.fit.finest.directions.values())
        return can_interpolate(self.fit.posterior) and not has_grid

    def _is_correctable(self, model: Refinable) -> bool:
        return self._has_few_latents and model.traits.work > CHEAP

    def refined(self, directions: Sequence[str]) -> "AtMode | None":
        """Those of the directions are taken that can be afforded together."""
        taken: tuple[str, ...] = ()
        for name in directions:
            taken += (name,) * ((other := self.finer(*taken, name)) is not None and other.affordable)
        if not taken or (other := self.finer(*taken)) is None:
            return None
        if taken[0] in self._ahead_fits:
            fit, rough = self._ahead_fits[taken[0]], self.rough and self.rough.finer(taken[0])
            if fit and is_large(other) and not fit.mode.converged:
                fit = fitted(fit.posterior, fit.mode.latent, self.settings, self.run)
            return None if fit is None else replace(self, fit=fit, rough=rough, assumed={})
        if (fit := self._corrected(other, taken) or self._refitted(other, taken)) is None:
            return None
        level = replace(
            self, fit=fit, errors=dict(self.errors), assumed={}, refinements=self.refinements + Counter(taken)
        )
        if self.error.shift < 1:  # else the posterior's width may change too
            # What is left after a refinement is no more than it has changed, if it gains a factor of two.
            safety = other.accuracy.safety
            left = {
                name: replace(each, shift=each.shift / safety, field=each.field / safety) if name in taken else each
                for name, each in self.errors.items()
            }
            if other.size and other.traits.work > CHEAP and self._is_within(Error.total(list(left.values())), _ENOUGH):
                level.errors = left
                level.assumed = {name: 0.0 for name in left if not other.directions[name].adds_latents}
            else:
                small = (name for name, each in self.errors.items() if self._is_within(each, _AIM * _NEGLIGIBLE / 2))
                level.assumed = {name: _NEGLIGIBLE for name in small if not other.directions[name].adds_latents}
            level.assumed |= {name: each for name, each in self.assumed.items() if other.directions[name].adds_latents}
        return level

    def _corrected(self, other: Refinable, taken: Sequence[str]) -> Fit | None:
        if not self._is_correctable(other) or not self._is_within(replace(self.error, shift=0.0), 1.0):
            return None
        later = [name for name, each in other.directions.items() if name not in taken and not each.fixed]
        waiting = [model for name in later if (model := self.finer(name)) and model.affordable]
        if corrected := self.fit.corrected(other, waiting, _CORRECTED_RADIUS + self.error.shift):
            return fitted(replace(self.fit.posterior, model=corrected), self.fit.mode.latent, self.settings, self.run)
        return None

    def _refitted(self, model: Refinable, taken: Sequence[str] = ()) -> Fit | None:
        prior, latent = self.fit.model.prior, self.fit.mode.latent
        start = np.append(model.prior.adopt(prior, self.fit.centre), latent[prior.size :])
        steps = [step for name in taken if name in self.errors and (step := self.errors[name].step) is not None]
        effort: dict[str, float] = {}
        if is_large(model) and self.error.shift < _SETTLED:
            if steps:
                start, effort = start + np.sum(steps, axis=0), {"tolerance": _FORESEEN}
            elif not (taken or self.fit.posterior.noise.size):  # one step shows an error, as on a finer mesh
                effort = {"iterations": 1}
        with suppress(InferenceError):  # the solve fails at that start
            return fitted(replace(self.fit.posterior, model=model), start, self.settings, self.run, **effort)
        return None

    def coarse_model(self) -> ForwardModel | None:
        """Return the cheapest model that is roughly right, if it is worth having beside the one that was chosen."""
        rough = self.rough
        if rough is None or self.fit.finest.traits.work <= TRIVIAL or not len(self.fit.posterior.noise.observed):
            return None
        if rough.traits.work > CHEAP and (coarser := rough.coarser()) and self.fit.error(coarser).field < _ROUGH:
            rough = coarser
        rough.centre_on(self.fit.centre)
        return None if rough is self.fit.posterior.model else rough

    def check(self, at_draws: Error, *, stopped: bool = False) -> Check:
        """Return the verdict on the discretisation, by the larger of its errors at the mode and at the draws.

        `stopped` says that refinement has had its share of the time.
        """
        model, error = self.fit.finest, self.error
        accuracy = model.accuracy
        error = max(error, replace(at_draws, field=error.field), key=lambda each: each.shift)
        worst = max(
            self.errors,
            key=lambda name: self.errors[name].shift / accuracy.shift + self.errors[name].field / (accuracy.field or 1),
        )
        parts = [f"moves {error.name} by {error.shift:.2g} posterior sd (limit {accuracy.shift})"] * bool(error.name)
        if accuracy.field:
            parts.append(f"is {100 * error.field:.2g}% of the fields' variation (limit {accuracy.field:.0%})")
        detail = f"the estimated error {' and '.join(parts)}"
        if np.isinf(error.shift) and not error.name:
            detail = "no finer discretisation could be tried, so the unknowns hold for this one alone"
        direction, finer = model.directions[worst], self._ahead.get((worst,))
        could_go_on = stopped and not direction.fixed and finer is not None and finer.affordable
        advice = "The time ran out. Raise --max-time." if self.run.out_of_time or could_go_on else direction.advice
        return Check(accuracy.check, self._is_within(error, 1.0), detail, advice)
