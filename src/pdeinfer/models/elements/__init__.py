"""Finite elements: solve the equations exactly, and infer only the unknowns.

`obstacle` needs only symbols, so the numerical modules are imported when a model is built.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from pdeinfer.errors import InputError
from pdeinfer.models.elements.form.structure import Unsupported
from pdeinfer.models.elements.form.weak import Form, weak_form
from pdeinfer.problem.settings.elements import ElementsSettings
from pdeinfer.problem.statement import Statement
from pdeinfer.progress import Progress, unwatched

if TYPE_CHECKING:
    from pdeinfer.posterior.likelihood.noise import Noise
    from pdeinfer.posterior.model import ForwardModel


def obstacle(statement: Statement) -> str | None:
    """Why finite elements cannot do the job, if so."""
    try:
        weak_form(statement)
    except Unsupported as reason:
        return str(reason)
    return None


def build(
    statement: Statement,
    settings: ElementsSettings,
    noise: "Noise",
    seed: int = 0,
    progress: Progress = unwatched,
    stop: Callable[[], bool] = lambda: False,
    engine: str = "auto",
) -> "ForwardModel":
    """At a resolution that is fine enough for the posterior, whatever the seed."""
    from pdeinfer.models.elements.discretisation.grading import first_layers
    from pdeinfer.models.elements.discretisation.resolution import Resolution
    from pdeinfer.models.elements.model import Elements
    from pdeinfer.models.elements.refinement import Refinement, require_solvable
    from pdeinfer.posterior.checks import Check

    form = _form(statement)
    model = Elements(form, settings, Resolution(layers=first_layers(form) if settings.refine else 0))
    if settings.refine:
        return Refinement(statement, noise, progress, stop).run(model)
    require_solvable(model)
    detail = "not estimated: with refine = false the discrete equations are the model"
    model.judge = lambda latents: [Check("discretisation", True, detail, verdict="note")]
    return model


def restore(statement: Statement, settings: ElementsSettings, state: Mapping[str, np.ndarray]) -> "ForwardModel":
    from pdeinfer.models.elements.correction import Corrected
    from pdeinfer.models.elements.discretisation.resolution import Resolution
    from pdeinfer.models.elements.interpolant import Region
    from pdeinfer.models.elements.model import Elements

    model = Elements(_form(statement), settings, Resolution(*map(int, state["resolution"])))
    model.centre_on(next(iter(state["centres"]), None), state.get("region"))
    if "fine" not in state:
        return model
    fine, region = model.at(Resolution(*map(int, state["fine"]))), state["fine_region"]
    return Corrected(model, fine, Region(region[0], region[1:]))


def _form(statement: Statement) -> Form:
    try:
        return weak_form(statement)
    except Unsupported as reason:
        raise InputError(f'finite elements cannot solve this problem: {reason}. Try model = "network"') from None
