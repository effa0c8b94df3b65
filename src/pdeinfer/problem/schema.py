"""The top-level keys of a problem."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from pdeinfer.problem import keys as k, limits
from pdeinfer.problem.measurements import with_names
from pdeinfer.problem.section import Section
from pdeinfer.problem.settings import EngineSettings, ModelSettings
from pdeinfer.problem.settings.mantle import MantleKeys
from pdeinfer.problem.settings.predict import Question
from pdeinfer.problem.settings.simulate import SimulateSettings

_FEW = Field(max_length=limits.NAMES)


def _field_table(fields: Any) -> Any:
    if isinstance(fields, dict):
        return fields
    names = k.listed(fields)
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError('expected distinct names, as in ["u", "v"], or a table of units, as in { u = "m" }')
    return {name: {} for name in names}


class ProblemKeys(Section):
    """The keys of a problem file, checked for their form but not yet for their meaning."""

    title: str = ""
    fields: Annotated[dict[str, Annotated[k.FieldKeys, k.short_for("unit")]], BeforeValidator(_field_table), _FEW] = {}
    equations: k.Texts = []
    initial: k.Initial = []
    domain: k.DomainKeys = Field(default_factory=k.DomainKeys)
    boundary: k.Boundary = {}
    constants: k.Constants = {}
    unknowns: Annotated[dict[str, Annotated[k.UnknownKeys, k.short_for("prior")]], _FEW] = {}
    define: Annotated[dict[str, Annotated[k.DefinitionKeys, k.short_for("value")]], _FEW] = {}
    inputs: k.Inputs = {}
    experiments: Annotated[dict[str, k.ExperimentKeys], Field(max_length=limits.EXPERIMENTS)] = {}
    data: Annotated[list[k.DataKeys], _FEW, BeforeValidator(k.listed), AfterValidator(with_names)] = []
    mantle: MantleKeys | None = None
    model: Annotated[ModelSettings, k.short_for("kind")] = Field(default={}, validate_default=True)
    engine: Annotated[EngineSettings, k.short_for("kind")] = Field(default={}, validate_default=True)
    predict: Annotated[dict[str, Annotated[Question, k.short_for("value")]], _FEW] = {}
    simulate: SimulateSettings | None = None
