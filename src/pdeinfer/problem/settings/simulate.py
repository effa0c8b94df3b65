"""The [simulate] section: what is true, and where the sensors are."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from pdeinfer.problem.keys import Amount, Amounts, Constants, Initial, listed, short_for
from pdeinfer.problem.limits import ROWS
from pdeinfer.problem.section import Section


class Span(Section):
    """The `values` listed, or `count` values from `start` to `stop`, which default to the ends of the domain."""

    values: Amounts = None
    count: int | None = Field(default=None, gt=0, le=ROWS)
    start: Amount = None
    stop: Amount = None
    spacing: Literal["linear", "log"] = "linear"

    @model_validator(mode="after")
    def _is_listed_or_counted(self) -> Self:
        if (self.values is None) == (self.count is None):
            raise ValueError("give a value, a list, or { count = ... }")
        return self


Values = Annotated[Span, short_for("values")]


class Layout(Section):
    """Every combination of the coordinates given, at each of `random` places along the others."""

    x: Values | None = None
    y: Values | None = None
    z: Values | None = None
    r: Values | None = None
    t: Values | None = None
    angle: Values | None = None  # these three are the mantle's
    lon: Values | None = None
    lat: Values | None = None
    random: int | None = Field(default=None, gt=0, le=ROWS)
    sensor: str | None = None
    sd: Amount = None
    correlation: float = Field(default=0.0, gt=-1, lt=1)  # of the errors of successive rows in a sensor's series


class SimulateSettings(Section):
    """The true values, and the layouts of the tables."""

    seed: int = Field(default=0, ge=0)
    refine: int = Field(default=0, ge=0, le=3)  # times that a mantle's cells are halved
    truth: dict[str, Amount] = Field(default_factory=dict)
    constants: Constants = Field(default_factory=dict)  # for use in the truth
    initial: Initial = Field(default_factory=list)
    tables: dict[str, Annotated[list[Layout], BeforeValidator(listed), Field(min_length=1)]] = Field(
        default_factory=dict
    )
