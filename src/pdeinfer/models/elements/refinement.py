"""Choose the resolution: refine space, time, the cut-off and unknown functions until none of them matters."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from pdeinfer.errors import InferenceError, InputError
from pdeinfer.mesh.mesh import Mesh
from pdeinfer.models.elements.accuracy import SAFETY, Error, Fit
from pdeinfer.models.elements.discretisation.resolution import Resolution
from pdeinfer.models.elements.interpolant import MOST_LATENTS, RADIUS
from pdeinfer.models.elements.model import FEW_DRAWS, Elements
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.likelihood.noise import Noise
from pdeinfer.posterior.model import ForwardModel
from pdeinfer.posterior.prior.matern import Matern
from pdeinfer.problem.statement import Statement
from pdeinfer.progress import Progress

LIMIT, FIELD_LIMIT = 0.1, 0.01  # of `Error.shift` and of `Error.field`
_AIM = 0.05  # for each direction
_ENOUGH = 0.8  # of the limits, for all directions together, where solves are costly
_FIELD_AIMS = 1e-3, 6e-3  # between these, a tenth of the fields' posterior spread
_SIMULATION_AIM = 1e-4  # where nothing is unknown
_LEVELS_TO_SOLVE = 5  # refinements that are tried against a solve that fails
_MOST_LEVELS, _HIGHEST_ORDER = 16, 6
# No finer model is tried than one with so many nodal values, by the number of space axes, and over all stages.
_AFFORDABLE_DOFS, _AFFORDABLE_VALUES = (100, 40_000, 300_000, 130_000), 3e7
_AFFORDABLE_ENTRIES = 4e7
_CHEAP_VALUES = 4e5  # a solve that can be repeated for many draws
_TRIVIAL_VALUES = 3e4  # one that is worth sparing only in an engine's many calls
_DRAWS = 64
_NEGLIGIBLE = 0.2  # of its aim: a costly estimate that was so small is not made again
_CORRECTED_RADIUS = 8.0  # in posterior sd: the least for which a correction is worth having
_ROUGH = 0.1  # of `Error.field`
_INTERPOLATION_LIMIT = 0.02  # of the log likelihood's error, whose sd bounds the shift of any mean, in posterior sd
_WORDS = {"space": "mesh", "time": "time steps", "reach": "cut-off", "functions": "grid of the unknown functions"}


def _affordable(model: Elements) -> bool:
    few = model.nodal_values <= _AFFORDABLE_DOFS[len(model.axes)]
    modest = model.mesh is None or (
        model.order <= _HIGHEST_ORDER and _entries(model, model.mesh) <= _AFFORDABLE_ENTRIES
    )
    return few and modest and model.nodal_values * model.timeline.size <= _AFFORDABLE_VALUES


def _entries(model: Elements, mesh: Mesh) -> int:
    """Of the basis at the quadrature points, which takes most of the memory at a high order."""
    element = replace(mesh.element, order=model.order)
    return len(mesh.cells) * (model.order + 1) ** element.dimension * len(element.lattice)


def _work(model: Elements) -> int:
    return model.nodal_values * model.timeline.size * max(len(model.axes), 1) ** 4


def _cheap(model: Elements, times: int = 1) -> bool:
    return _work(model) <= times * _CHEAP_VALUES


def _correctable(model: Elements) -> bool:
    has_grid = any(isinstance(each, Matern) for each in model.prior.functions.values())
    return model.rows > 0 and 0 < model.size <= MOST_LATENTS and not has_grid and not _cheap(model)


def _directions(model: Elements) -> list[str]:
    infinite = any(np.isinf(axis.high) for axis in model.axes)
    return ["space"] * bool(model.axes) + ["time"] * (not model.timeline.steady) + ["reach"] * infinite


def _is_fixed(model: Elements, direction: str) -> bool:
    settings = model.settings
    in_space = settings.order if model.statement.domain.mesh else settings.cells
    stated = {"space": in_space, "time": settings.steps}.get(direction)
    return stated is not None or getattr(model.resolution, direction) >= _MOST_LEVELS


def _peak(model: Elements, state: np.ndarray) -> str:
    index = int(np.abs(state).argmax())
    node, component = divmod(index, len(model.form.fields))
    patch = model.whole.nodes.patch
    place = ", ".join(map("{} = {:.4g}".format, patch.axes, patch.coordinates[0, node]))
    return f"{model.form.fields[component]} has reached {state[index]:.4g}" + f" at {place}" * bool(place)


def require_solvable(model: Elements) -> None:
    """Raise an error that says where the solve fails at the priors' medians, if it does."""
    latent = np.zeros(model.size)
    trajectory = model.trajectory(latent)
    failed = np.flatnonzero(~np.isfinite(trajectory).all(axis=1))
    if not len(failed):
        return
    stage, parameters = failed[0], model.prior
    where = "" if model.timeline.steady else f" at t = {model.timeline.times[stage]:.4g}"
    if stage:
        where += f", just after {_peak(model, trajectory[stage - 1])}"
    medians = parameters.scalars.values(latent).items()
    values = ", ".join(f"{name} = {value:.4g}" for name, value in medians) or "the unknowns at their priors' medians"
    cause = "are singular or undefined" if model.form.is_linear else "have no solution that Newton's method can find"
    raise InferenceError(
        f"the equations {cause}{where}, with {values}; check the signs and the conditions, or move the priors"
    )


@dataclass
class Refinement:
    statement: Statement
    noise: Noise
    progress: Progress
    stop: Callable[[], bool]  # once true, the errors are still estimated but no longer reduced
    errors: dict[str, Error] = field(default_factory=dict)  # the latest estimate in each direction
    rough: Elements | None = None  # the first model whose errors were within `_ROUGH`
    _ahead: dict[Resolution, Elements] = field(default_factory=dict)  # with what they have assembled and solved
    _negligible: set[str] = field(default_factory=set)  # directions

    def run(self, model: Elements) -> ForwardModel:
        model = self._solvable(model)
        self.fit = Fit.of(model, self.statement, self.noise, np.zeros(model.size + self.noise.size))
        while self._refine_solution() or self._refine_functions():
            pass
        model, self._ahead = self.fit.model, {}
        model.judge = self.checks
        if model.rows and _work(model) > _TRIVIAL_VALUES:
            model.coarser = self._coarser(model)
        if model.rows and 0 < model.size <= MOST_LATENTS:
            self._interpolate(model)
        return self.fit.posterior.model

    def _finer(self, model: Elements, *directions: str) -> Elements:
        resolution = model.resolution.finer(*directions)
        if resolution not in self._ahead:
            self._ahead[resolution] = model.at(resolution)
        return self._ahead[resolution]

    def _coarser(self, model: Elements) -> Elements | None:
        """A given mesh may be so fine that linear elements, which refinement never tries, are roughly right."""
        if self.rough is None:
            return None
        resolution = replace(self.rough.resolution, functions=model.resolution.functions)
        if model.statement.domain.mesh and self.rough.order == 2 and not _cheap(self.rough):
            with suppress(InputError):  # what is observed needs a higher order
                linear = Elements(
                    model.form, model.settings.model_copy(update={"order": 1}), replace(resolution, space=0)
                )
                if self.fit.error(linear).field < _ROUGH:
                    return linear
        return None if resolution == model.resolution else model.at(resolution)

    def _interpolate(self, model: Elements) -> None:
        """Let polynomials stand in for solves near the mode, if the likelihood cannot tell them apart."""
        fit, posterior = self.fit, self.fit.posterior
        model.centre_on(model.centre, RADIUS * fit.axes)
        draws = fit.gaussian.sample(np.random.default_rng(0), FEW_DRAWS + 1)
        errors = posterior.misfit(draws)[:6] - posterior.misfit(draws[:6])
        if np.std(errors) <= _INTERPOLATION_LIMIT:
            model.twin = model.always_interpolating()
        if model.twin is None or _work(model) <= _TRIVIAL_VALUES:
            model.centre_on(model.centre)

    def _solvable(self, model: Elements) -> Elements:
        """Newton's method may only need a finer discretisation to converge."""
        for _ in range(0 if model.form.is_linear else _LEVELS_TO_SOLVE):
            directions = [each for each in _directions(model) if each != "reach" and not _is_fixed(model, each)]
            if np.isfinite(model.trajectory(np.zeros(model.size))).all():
                return model
            if not directions or not _affordable(self._finer(model, *directions)):
                break
            model = self._finer(model, *directions)
        require_solvable(model)
        return model

    def _refine_solution(self) -> bool:
        """Errors that are small beside the worst wait for the next round, which may find them smaller still."""
        model, self._ahead = self.fit.finest, {}
        self.progress(f"choosing the resolution ({model.nodal_values:,} nodal values)", None)
        excess = {direction: self._excess(direction) for direction in _directions(model)}
        if self.rough is None and all(error.field < _ROUGH for error in self.errors.values()):
            self.rough = model
        if np.isinf(excess.get("space", 0)) and excess.get("time") and not model.form.is_linear:
            excess["space"], excess["time"] = 0.0, np.inf  # Newton's method failed, and needs shorter steps
        least, other = max(1, min(max(excess.values()) / 4, 100)), model
        for direction in sorted(excess, key=excess.__getitem__, reverse=True):
            if excess[direction] > least and _affordable(self._finer(other, direction)):
                other = self._finer(other, direction)
        if other is model or self.stop() or self._enough(other, self.errors):
            return False
        refined = [each for each in excess if getattr(other.resolution, each) > getattr(model.resolution, each)]
        waiting = [self._finer(model, each) for each in excess if excess[each] and each not in refined]
        if not (fit := self._corrected(other, waiting) or self._refitted(other)):
            return False
        self.fit, settled = fit, self._total(self.errors).shift < 1  # else the posterior's width may change too
        self._negligible = {each for each in excess if settled and 0 < excess[each] < _NEGLIGIBLE}
        # What is left after a refinement is no more than it has changed, if it gains a factor of two.
        left = self.errors | {each: self.errors[each].over(SAFETY) for each in refined}
        if settled and self._enough(other, left):
            self.errors = left
            return False
        return True

    def _enough(self, next_model: Elements, errors: dict[str, Error]) -> bool:
        total = self._total(errors)
        small = max(total.shift / LIMIT, total.field / FIELD_LIMIT) < _ENOUGH
        return small and not _cheap(next_model) and next_model.size > 0

    def _corrected(self, model: Elements, waiting: list[Elements]) -> Fit | None:
        total = self._total(self.errors)
        if not _correctable(model) or not total.field <= FIELD_LIMIT:
            return None
        if corrected := self.fit.corrected(model, waiting, LIMIT, _CORRECTED_RADIUS + total.shift):
            return Fit.of(corrected, self.statement, self.noise, self.fit.mode.latent)
        return None

    def _excess(self, direction: str) -> float:
        """The error over its aim, or 0 where nothing can be done about it."""
        model = self.fit.finest
        other = self._finer(model, direction)
        if direction in self._negligible and not _cheap(other):
            return _NEGLIGIBLE / 2
        if other.too_large or (direction in self.errors and not _affordable(other)):
            self.errors.setdefault(direction, Error(np.inf, "the unknowns", np.inf))
            return 0.0
        error = self.errors[direction] = self.fit.error(other, by_differences=_correctable(other))
        hopeless = np.isinf(error.shift + error.field) and getattr(model.resolution, direction) >= _LEVELS_TO_SOLVE
        if hopeless or _is_fixed(model, direction) or not _affordable(other):
            return 0.0
        aim = float(np.clip(self.fit.field_spread / 10, *_FIELD_AIMS)) if model.size else _SIMULATION_AIM
        if not _cheap(other, 1 if model.size else 10):
            aim = _FIELD_AIMS[-1]
        return max(error.shift / _AIM, error.field / aim, 1e-9)

    def _refitted(self, model: Elements) -> Fit | None:
        """A very coarse model may have led to a false mode, so the search then starts afresh as well."""
        starts, fits = [self.fit.start_for(model)], []
        if max(error.shift for error in self.errors.values()) > 10 and len(model.axes) < 2 and starts[0].any():
            starts.append(np.zeros_like(starts[0]))
        for start in starts:
            with suppress(InferenceError):  # the solve fails at that start
                fits.append(Fit.of(model, self.statement, self.noise, start))
        if not fits:
            return None
        best = min(fits, key=lambda fit: fit.mode.potential)
        model.centre_on(best.posterior.split(best.mode.latent)[0])
        return best

    def _refine_functions(self) -> bool:
        model = self.fit.model
        if not model.rows or not any(isinstance(each, Matern) for each in model.prior.functions.values()):
            return False
        other = self._finer(model, "functions")
        try:
            start = self.fit.start_for(other)
        except InputError:  # past the limit on coefficients
            self.errors.setdefault("functions", Error(np.inf, "the unknown functions"))
            return False
        fit = Fit.of(other, self.statement, self.noise, start)
        self.errors["functions"] = self.fit.error_of_functions(fit)
        if self.errors["functions"].shift <= _AIM or model.resolution.functions >= 4 or self.stop():
            return False
        self.fit = fit
        return True

    @staticmethod
    def _total(by_direction: dict[str, Error]) -> Error:
        """The directions' errors add in squares."""
        errors = by_direction.values()
        shift, field = np.linalg.norm([(each.shift, each.field) for each in errors], axis=0)
        return Error(float(shift), max(errors, key=lambda each: each.shift).name, float(field))

    def checks(self, latents: np.ndarray) -> list[Check]:
        """Where solves are cheap, the draws themselves have a say."""
        model, errors = self.fit.finest, self.errors
        worst = max(
            errors, key=lambda direction: errors[direction].shift / LIMIT + errors[direction].field / FIELD_LIMIT
        )
        error = self._total(errors)
        finest = model.at(model.resolution.finer(*_directions(model)))
        if _cheap(finest) and model.rows and len(latents) >= 16:
            over_draws = self.fit.error_over(latents[:: -(-len(latents) // _DRAWS)], finest)
            if over_draws.shift > LIMIT / 2:  # which chance alone may give on so few
                over_draws = self.fit.error_over(latents, finest)
            error = max(error, replace(over_draws, field=error.field), key=lambda each: each.shift)
        moved = f"moves {error.name} by {error.shift:.2g} posterior sd (limit {LIMIT}) and " if error.name else ""
        detail = (
            f"the estimated error {moved}is {100 * error.field:.2g}% of the fields' variation (limit {FIELD_LIMIT:.0%})"
        )
        advice = (
            f"most of it comes from the {_WORDS[worst]}: set finer `cells`, `steps` or `order` under [model], "
            "or `refine = false` if this discretisation is the model that you mean"
        )
        return [Check("discretisation", error.shift <= LIMIT and error.field <= FIELD_LIMIT, detail, advice)]
