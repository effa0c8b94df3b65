"""The elements as a family of discretisations: in space, time, the cut-off and the grids of unknown functions."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pdeinfer.errors import InferenceError, InputError
from pdeinfer.models.elements.model import Elements
from pdeinfer.models.elements.solvers.system import System
from pdeinfer.posterior.model import Observables
from pdeinfer.posterior.prior.matern import Matern
from pdeinfer.posterior.refinement import Accuracy, Direction, Refinable

_LEVELS_TO_SOLVE = 5  # refinements that are tried against a solve that fails
_MOST_LEVELS = 16
_MOST_FUNCTION_LEVELS = 4
_HIGHEST_ORDER = 6
# No run is made on more nodal values than these, by the number of space axes, and over all stages.
_AFFORDABLE_DOFS = (100, 40_000, 300_000, 130_000)
_AFFORDABLE_VALUES = 3e7
_AFFORDABLE_ENTRIES = 4e7  # of the basis at the quadrature points, which takes most of the memory at a high order
_WORDS = {"space": "mesh", "time": "time steps", "reach": "cut-off", "functions": "grid of the unknown functions"}


class RefinableElements(Elements, Refinable):
    """Elements whose resolution the engines choose."""

    accuracy = Accuracy("discretisation", shift=0.1, field=0.01, safety=1.5)  # if a refinement gains a factor of three

    @property
    def directions(self) -> Mapping[str, Direction]:
        settings = self.settings
        present = {
            "space": bool(self.axes),
            "time": "t" in self.statement.domain.names,
            "reach": any(np.isinf(axis.high) for axis in self.axes),
            "functions": any(isinstance(each, Matern) for each in self.prior.functions.values()),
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
        if (mesh := self.mesh) is not None:
            element = replace(mesh.element, order=self.order)
            entries = len(mesh.cells) * (self.order + 1) ** element.dimension * len(element.lattice)
            if self.order > _HIGHEST_ORDER or entries > _AFFORDABLE_ENTRIES:
                return False
        few = self.nodal_values <= _AFFORDABLE_DOFS[len(self.axes)]
        return few and self.all_values <= _AFFORDABLE_VALUES

    def finer(self, direction: str, observables: Observables = None) -> "RefinableElements | None":
        other = self.at(self.resolution.finer(direction))
        try:
            other.centre_on(None if self.centre is None else other.prior.adopt(self.prior, self.centre))
        except InputError:  # past the limit on a function's coefficients
            return None
        return None if other.too_large else other

    def coarser(self) -> "RefinableElements | None":
        """A given mesh may be so fine that linear elements, which refinement never tries, are roughly right."""
        if self.mesh is None or self.order != 2:
            return None
        try:
            settings = self.settings.model_copy(update={"order": 1})
            return RefinableElements(self.form, settings, replace(self.resolution, space=0))
        except InputError:  # what is observed needs a higher order
            return None

    def solvable(self) -> "RefinableElements":
        """Return the first model that has a solution at the priors' medians. Newton's method may need a finer one."""
        model = self
        for _ in range(0 if self.form.is_linear else _LEVELS_TO_SOLVE):
            if _failure(model) is None:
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
        raise InferenceError(
            f"the equations {failure}, with {values}; check the signs and the conditions, or move the priors"
        )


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
    node, component = divmod(index, len(system.form.fields))
    rule = system.nodes.rule
    place = ", ".join(map("{} = {:.4g}".format, rule.axes, rule.coordinates[0, node]))
    return f"{system.cases[case][component]} has reached {state[index]:.4g}" + f" at {place}" * bool(place)
