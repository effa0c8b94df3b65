"""The elements as a family of discretisations: in space, time, the cut-off and the grids of unknown functions."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from pdeinfer.errors import InferenceError, InputError
from pdeinfer.models.elements.adaptivity import adjoint_foci, early_foci, feature_foci, unresolved_feature
from pdeinfer.models.elements.discretisation.foci import Focus
from pdeinfer.models.elements.discretisation.resolution import Resolution
from pdeinfer.models.elements.form.switches import has_switches
from pdeinfer.models.elements.laws import law_checks
from pdeinfer.models.elements.model import Elements
from pdeinfer.models.elements.solvers.system import System
from pdeinfer.models.elements.waves import inflow_checks, shock_checks
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.model import Constants, Observables, key_of
from pdeinfer.posterior.refinement import Accuracy, Direction, Refinable
from pdeinfer.symbolic.expression import Expression

_LEVELS_TO_SOLVE = 5  # refinements that are tried against a solve that fails
_EVERYWHERE = 0.999  # the share of an operand that is out of range, where a law is not defined at all
_MOST_LEVELS = 16
_LEVELS_TO_ADAPT = 3
_LEVELS_OF_ORDER = 2  # of a plane box, before its cells are cut
_COSTLY = 2e6  # work, from which a question's first step is global: most need no second
_ROUNDS, _MOST_GROWTH = 16, 16  # of local refinement, in one step of the global one
_MOST_FUNCTION_LEVELS = 4
_HIGHEST_ORDER = 6
# No run is made on more nodal values than these, by the number of space axes, and over all stages.
_AFFORDABLE_DOFS = (100, 40_000, 300_000, 130_000)
_AFFORDABLE_ITERATED = 400_000, 1e8  # under multigrid, with the entries of the cells' matrices
_AFFORDABLE_VALUES = 3e7
_AFFORDABLE_ENTRIES = 4e7  # of the basis at the quadrature points, which takes most of the memory at a high order
_WORDS = {
    "space": "mesh",
    "time": "time steps",
    "reach": "cut-off",
    "switches": "spread of the jumps",
    "functions": "grid of the unknown functions",
}


class RefinableElements(Elements, Refinable):
    """Elements whose resolution the engines choose."""

    accuracy = Accuracy("discretisation", shift=0.1, field=0.01, safety=1.5)  # if a refinement gains a factor of three
    _questioned = False  # whether it was refined for observables
    _adaptations: Mapping[tuple, Resolution] = {}  # the latest, which serves all directions

    @property
    def yardsticks(self) -> Mapping[str, Sequence[Expression]]:
        return self.form.yardsticks

    @property
    def directions(self) -> Mapping[str, Direction]:
        settings = self.settings
        present = {
            "space": bool(self.axes),
            "time": "t" in self.statement.domain.names,
            "reach": any(np.isinf(axis.high) for axis in self.axes),
            "switches": has_switches(self.statement),
            "functions": any(each.prior.family == "Matern" and not each.argument for each in self.statement.functions),
        }
        stated = {"space": settings.order if self.statement.domain.mesh else settings.cells, "time": settings.steps}
        return {
            name: Direction(
                advice=f"most of it comes from the {_WORDS[name]}: set finer `cells`, `steps` or `order` "
                "under [model], or `refine = false` if this discretisation is the model that you mean",
                fixed=stated.get(name) is not None
                or getattr(self.resolution, name) >= (_MOST_FUNCTION_LEVELS if name == "functions" else _MOST_LEVELS),
                adds_latents=name == "functions",
                stabilises=name == "time" and not self.form.is_linear,
            )
            for name in present
            if present[name]
        }

    @property
    def affordable(self) -> bool:
        if self.order <= _HIGHEST_ORDER and self.iterates_within(*_AFFORDABLE_ITERATED):
            return self.all_values <= _AFFORDABLE_VALUES
        if (mesh := self.mesh) is not None:
            element = replace(mesh.element, order=self.order)
            entries = len(mesh.cells) * (self.order + 1) ** element.dimension * len(element.lattice)
            if self.order > _HIGHEST_ORDER or entries > _AFFORDABLE_ENTRIES:
                return False
        few = self.nodal_values <= _AFFORDABLE_DOFS[len(self.axes)]
        return few and self.all_values <= _AFFORDABLE_VALUES

    def finer(self, direction: str, observables: Observables = None) -> "RefinableElements | None":
        resolution = self._adapted(direction, observables) if direction in ("space", "time") else self.resolution
        other = self.at(resolution.finer(direction))
        other._questioned = observables is not None
        try:
            other.centre_on(None if self.centre is None else other.prior.adopt(self.prior, self.centre))
        except InputError:  # past the limit on a function's coefficients
            return None
        if direction == "space":
            other._coarser = self
        elif direction == "functions":  # the mesh is the same, and the solution nearly so
            other.layouts, other._spaces, other._assemblies = self.layouts, self._spaces, self._assemblies
            other._latest = {layout: (other._typical, anchor) for layout, (_, anchor) in self._latest.items()}
        return None if other.too_large else other

    def _focused(self, foci: set[Focus]) -> "RefinableElements":
        """With these foci as well, each no finer than can be afforded."""
        for deepest in sorted({focus.level for focus in foci - self.resolution.foci}, reverse=True):
            allowed = {focus.coarser(max(focus.level - deepest, 0)) for focus in foci}
            if (other := self.at(replace(self.resolution, foci=self.resolution.foci | allowed))).affordable:
                return other if other.all_values > self.all_values else self
        return self

    def with_features(self) -> "RefinableElements":
        """Return the model that resolves the statement's narrow features at the typical values of the unknowns."""
        return self._focused(feature_foci(self, self._typical))

    def with_layers(self) -> "RefinableElements":
        """Return the model that is refined locally for the thin plumes and layers of a fast, steady stream."""
        if not self.form.stabilised or "t" in self.statement.domain.names or self.directions["space"].fixed:
            return self
        plane = len(self.axes) == 2 and self.mesh is None  # on which the highest order soon repays its cost
        model = self.at(replace(self.resolution, space=_LEVELS_OF_ORDER)) if plane else self
        return model._evened(model, None, self.statement.domain.names)

    def with_constants(self, constants: Constants) -> "RefinableElements":
        other = super().with_constants(constants)
        return other.with_features() if constants and self.resolution.version > 1 else other

    def _adapted(self, direction: str, observables: Observables) -> Resolution:
        """Refined locally until the error is evenly spread. Most fits end before that would repay its adjoints."""
        model = self.with_features()
        level = getattr(self.resolution, direction)
        if observables is None and (level < _LEVELS_TO_ADAPT or level % 2 == 0):
            return model.resolution
        # A question may need short steps before small cells can help it, or the reverse.
        free = {name for name, each in self.directions.items() if not each.fixed or (name == "space" and self.mesh)}
        free &= {direction} if observables is None else free
        axes = [axis for axis in self.statement.domain.names if ("time" if axis == "t" else "space") in free]
        if (key := (key_of(observables), self._typical.tobytes(), *axes)) not in self._adaptations:
            model = model._focused(early_foci(model, observables)) if "t" in axes else model
            waits = observables is not None and not self._questioned and self.traits.work > _COSTLY
            model = self._evened(model, observables, axes) if axes and not waits else model
            self._adaptations = {key: model.resolution}
        return self._adaptations[key]

    def _evened(self, model: "RefinableElements", observables: Observables, axes: Sequence[str]) -> "RefinableElements":
        for _ in range(_ROUNDS):
            following = model._focused(adjoint_foci(model, self._typical, observables, axes))
            if following is model or following.all_values > _MOST_GROWTH * self.all_values:
                break
            if observables is not None:  # a nonlinear solve starts from the round before
                following._coarser = model
            model = following
        return model

    def checks(self, latents: np.ndarray) -> list[Check]:
        """Two resolutions that both miss a feature agree, so each must also be resolved where it is known to lie."""
        checks = self.prior.checks(latents, [each.name for each in self.statement.functions if each.argument])
        checks += inflow_checks(self, self._typical) or shock_checks(self, self._typical)
        checks += law_checks(self, self.form, self._typical) + self._failed_under_settings(latents)
        if (missed := unresolved_feature(self.with_features(), self._typical)) is None:
            return checks
        advice = "Leave `cells` and `steps` out of [model], mesh with triangles or tetrahedra, or state a point source."
        return [*checks, Check("narrow features", False, f"{missed}, which the cells or steps cannot resolve", advice)]

    def state(self) -> dict[str, np.ndarray]:
        stabilised = [self.form.fields.index(name) for name in self.form.stabilised]
        return super().state() | ({"stabilised": np.array(stabilised)} if stabilised else {})

    def coarser(self) -> "RefinableElements | None":
        """Our own first grid for a stated one, steps that pass over most knots of an input, or linear elements."""
        if (self.settings.cells or self.settings.steps) and not (self.statement.functions or self.mesh):
            settings = self.settings.model_copy(update={"cells": None, "steps": None})
            with suppress(InferenceError):
                other = RefinableElements(self.form, settings, Resolution(version=self.resolution.version))
                if 3 * (other := other.with_features()).all_values < self.all_values:
                    return other.solvable()
        if self.resolution.time == 0 and "t" in self.statement.domain.names:
            other = self.at(replace(self.resolution, time=-1))
            if other.all_values < self.all_values / 3:
                return other
        return self._coarser if self.mesh and self.order == 2 and not self.statement.domain.shape else None

    def solvable(self) -> "RefinableElements":
        """Return the first model that has a solution at the priors' medians. Newton's method may need a finer one."""
        model = self
        for _ in range(0 if self.form.is_linear else _LEVELS_TO_SOLVE):
            if _failure(model) is None:
                for undefined in law_checks(model, self.form, np.zeros(self.size), most=_EVERYWHERE):
                    raise InferenceError(f"at the priors' medians, {undefined.detail}. {undefined.advice}")
                return model
            free = [name for name, each in model.directions.items() if name in ("space", "time") and not each.fixed]
            if not free or not (finer := model.at(model.resolution.finer(*free))).affordable:
                break
            model = finer
        require_solvable(model)
        return model


def require_solvable(model: Elements) -> None:
    """Raise an error that says where the solve fails at the priors' medians, if it does."""
    if (failure := _failure(model)) is not None:
        medians = model.prior.scalars.values(np.zeros(model.size)).items()
        values = (
            ", ".join(f"{name} = {value:.4g}" for name, value in medians) or "the unknowns at their priors' medians"
        )
        advice = "check the signs and the conditions"
        if not model.form.is_linear:
            changes = "t" in model.statement.domain.names
            advice = "see that nothing blows up or jumps there" if changes else "give the fields a `guess`"
        raise InferenceError(f"the equations {failure}, with {values}; {advice}, or move the priors")


def _failure(model: Elements) -> str | None:
    """How and where a solve fails at the priors' medians."""
    column = np.zeros((model.size, 1))
    for system in map(model.system, model.layouts):
        with np.errstate(all="ignore"):
            trajectory = model.solution(system, column, model.unknowns(column)).trajectory[..., 0]
        for row in np.flatnonzero(~np.isfinite(trajectory).all(axis=1)):
            case, stage = divmod(int(row), system.scheme.size)
            linear = system.form.is_linear
            failure = "are singular or undefined" if linear else "have no solution that Newton's method can find"
            failure += "" if system.scheme.steady else f" at t = {system.scheme.times[stage]:.4g}"
            return failure + (f", just after {_peak(system, case, trajectory[row - 1])}" if stage else "")
    return None


def _peak(system: System, case: int, state: np.ndarray) -> str:
    index = int(np.abs(state).argmax())
    numbering, rule = system.assembly.numbering, system.nodes.rule
    component = numbering.fields[index]
    node = np.argmax(numbering.at_nodes(component, np.arange(rule.count)) == index)
    axes = system.form.reduced.get(system.form.fields[component], rule.axes)
    place = ", ".join(f"{axis} = {rule.coordinates[0, node, rule.axes.index(axis)]:.4g}" for axis in axes)
    return f"{system.cases[case][component]} has reached {state[index]:.4g}" + f" at {place}" * bool(place)
