"""The [model] and [engine] sections. Each holds the keys of all kinds, so that one word changes the method."""

from typing import Any, Literal

from pydantic import Field, model_validator

from pdeinfer.problem.settings.approximate import ApproximateSettings
from pdeinfer.problem.settings.basis import BasisSettings
from pdeinfer.problem.settings.elements import ElementsSettings
from pdeinfer.problem.settings.external import ExternalSettings
from pdeinfer.problem.settings.sampling import SamplingSettings

type ModelKind = Literal["auto", "network", "kernel", "elements", "external", "mantle"]
type EngineKind = Literal["auto", "hmc", "nuts", "vi", "eki", "dropout", "sgmcmc", "map", "laplace", "pcn"]


class ModelSettings(BasisSettings, ElementsSettings, ExternalSettings):
    """The [model] section."""

    kind: ModelKind = "auto"

    @model_validator(mode="before")
    @classmethod
    def _a_solver_makes_it_external(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and callable(keys.get("kind")):
            return keys | {"kind": "external", "function": keys["kind"], "url": None}
        if isinstance(keys, dict) and keys.get("kind", "auto") == "auto" and (keys.get("function") or keys.get("url")):
            return keys | {"kind": "external"}
        return keys


class EngineSettings(SamplingSettings, ApproximateSettings):
    """The [engine] section."""

    kind: EngineKind = "auto"
    ess: int = Field(default=400, gt=0)
    max_time: float = Field(default=600.0, gt=0)  # seconds
    seed: int = Field(default=0, ge=0)
