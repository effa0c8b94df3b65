"""The models by the name that `model.kind` gives them. Each is imported only when it is used."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from pdeinfer.errors import InputError
from pdeinfer.models.external.builder import ExternalBuilder
from pdeinfer.problem.build import Builder
from pdeinfer.problem.schema import ProblemKeys
from pdeinfer.problem.statement import Statement
from pdeinfer.progress import Progress
from pdeinfer.symbolic.functionals import under_other_constants

if TYPE_CHECKING:
    from pdeinfer.figures import Plot
    from pdeinfer.posterior.likelihood.noise import Noise
    from pdeinfer.posterior.model import Traits

# Each with whether it may put default priors on what is left open. A prior on the field itself needs none of them.
_PREFERRED = (("elements", False), ("kernel", True), ("network", True), ("elements", True))
_MOST_ON_SPLINES = {3: 2, 4: 1}  # fields, by the number of axes; for more, only the coarsest grid is affordable


class ModelFactory(Protocol):
    """The module that makes one kind of model."""

    def build(
        self,
        statement: Statement,
        settings: Any,
        noise: "Noise",
        seed: int,
        progress: Progress,
        stop: Callable[[], bool],
        engine: str,
    ) -> Any:
        """Return the model of `statement` under the keys of [model]. `engine` decides at most how it is solved."""

    def restore(self, statement: Statement, settings: Any, state: Mapping[str, np.ndarray]) -> Any:
        """Return the model whose `state` a result has stored."""


def statement_builder(problem: ProblemKeys) -> type[Builder]:
    """Return the class that makes the statement. A model with its own equations has its own."""
    if problem.mantle is not None:
        from pdeinfer.models.mantle.earth.builder import MantleBuilder

        return MantleBuilder
    for name in (name for name, keys in problem.experiments.items() if keys.mantle):
        raise InputError(f"experiments.{name}.mantle: it changes keys of [mantle], and there is no such section")
    return ExternalBuilder if problem.model.kind == "external" else Builder


def choose_model(problem: ProblemKeys, statement: Statement) -> tuple[str, list[str]]:
    """Return the kind of model, and why `auto` took it."""
    kind = problem.model.kind
    if problem.mantle is not None:
        if kind not in ("auto", "mantle") or problem.engine.kind in ("dropout", "sgmcmc"):
            other = f"engine {problem.engine.kind}" if kind in ("auto", "mantle") else f"model {kind}"
            raise InputError(f'the {other} cannot work on a [mantle] section; use "auto"')
        if reason := _needs_elements(statement):
            raise InputError(f"data: {reason}")
        return "mantle", []
    if problem.engine.kind == "dropout":
        if kind not in ("auto", "network"):
            raise InputError(f'dropout trains a network, so it needs model = "network", not "{kind}"')
        if problem.model.infer:
            raise InputError("model.infer: dropout has no prior whose scales it could infer")
        kind = "network"
    if kind == "stokes" and problem.engine.kind == "sgmcmc":
        raise InputError('the engine sgmcmc cannot work on the stokes model; use "auto"')
    if (
        kind == "auto"
        and problem.engine.kind != "sgmcmc"
        and len(statement.fields) > 2
        and not _needs_elements(statement)
    ):
        from pdeinfer.models.stokes.choice import advantage

        if reason := advantage(statement, problem.model):
            return "stokes", [f"The model is stokes: the equations are Stokes flow, {reason}."]
    obstacles: dict[str, str] = {}
    for candidate, with_defaults in _PREFERRED if kind == "auto" else [(kind, True)]:
        reason = obstacle(candidate, statement, with_defaults=with_defaults)
        if reason is None and (kind, candidate) == ("auto", "kernel"):
            reason = _too_large_for_splines(problem, statement)
        if reason is None:
            obstacles.pop(candidate, None)
            why = "; ".join(obstacles.values()) or "the equations and conditions determine the solution"
            return candidate, [f"The model is {candidate}: {why}."] if kind == "auto" else []
        obstacles[candidate] = f"{candidate} cannot do the job, as {reason}"
    raise InputError(f"model.kind: {'; '.join(obstacles.values())}")


def _too_large_for_splines(problem: ProblemKeys, statement: Statement) -> str | None:
    """Why the network is the better choice, if it can take the problem and no key asks for a kernel."""
    fields, axes = len(statement.fields), len(statement.domain.axes)
    if not statement.equations or fields <= _MOST_ON_SPLINES.get(axes, fields):
        return None
    if problem.model.kernel or problem.model.smoothness or obstacle("network", statement):
        return None
    return f"it could not refine a grid for {fields} fields in {axes} coordinates"


def obstacle(kind: str, statement: Statement, *, with_defaults: bool = True) -> str | None:
    """Return why this kind of model cannot solve the problem, or None. It imports no numerics."""
    if kind != "elements" and (reason := _needs_elements(statement)):
        return reason
    match kind:
        case "elements":
            from pdeinfer.models import elements

            return elements.obstacle(statement, with_defaults=with_defaults)
        case "kernel" | "network":
            from pdeinfer.models.collocation import obstacles

            return obstacles.obstacle(statement, cuts_off=kind == "kernel")
        case "stokes":
            from pdeinfer.models.stokes import choice

            return choice.obstacle(statement)
        case "external":
            from pdeinfer.models.external import obstacle as find
        case _:
            return "the problem has no [mantle] section"
    return find(statement)


def _needs_elements(statement: Statement) -> str | None:
    if any(under_other_constants(table.expression) for table in (*statement.tables, *statement.held_out)):
        return "only the elements take a table that sets constants"
    return "only the elements take a family of sides" if statement.domain.families else None


def common_traits(kind: str) -> "Traits":
    """Return what can be said of every model of this kind, before one is built."""
    from pdeinfer.posterior.model import Cost, Traits

    cost = {"external": Cost.CALL, "mantle": Cost.SECONDS, "stokes": Cost.SECONDS}.get(kind, Cost.SOLVE)
    return Traits(kind, cost, cost_per_row=kind in ("kernel", "network"))


def builder(kind: str) -> ModelFactory:
    """Return the module that builds and restores this kind of model."""
    module: ModelFactory
    match kind:
        case "elements":
            from pdeinfer.models import elements as module
        case "kernel":
            from pdeinfer.models.collocation.kernel import choice as module
        case "network":
            from pdeinfer.models.collocation.network import choice as module
        case "stokes":
            from pdeinfer.models.stokes import choice as module
        case "external":
            from pdeinfer.models.external import choice as module
        case _:
            from pdeinfer.models.mantle import choice as module
    return module


def plots(
    kind: str, statement: Statement, state: Mapping[str, np.ndarray], draws: Mapping[str, np.ndarray]
) -> dict[str, Callable[[], "Plot"]]:
    """Return by name the plots that only this kind of model has, from a result's `state` and its scalars' draws."""
    if kind != "mantle":
        return {}
    from pdeinfer.models.mantle.plots import available

    return available(statement, state, draws)
