"""One entry of [predict]."""

from typing import Self

from pydantic import Field, model_validator

from pdeinfer.problem.keys import Amount, Amounts, Range
from pdeinfer.problem.section import Section

REDUCTIONS = ("value", "integral", "mean", "max", "min")


class Question(Section):
    """An expression, and where and how to take it."""

    value: str | None = None
    integral: str | None = None
    mean: str | None = None
    max: str | None = None
    min: str | None = None
    at: dict[str, Amounts] = Field(default_factory=dict)
    over: dict[str, Range] = Field(default_factory=dict)
    on: str | None = None
    above: Amount = None
    below: Amount = None
    constants: dict[str, Amount] = Field(default_factory=dict)
    unit: str | None = None

    @model_validator(mode="after")
    def _asks_one_thing(self) -> Self:
        if sum(getattr(self, key) is not None for key in REDUCTIONS) != 1:
            raise ValueError(f"give exactly one of {', '.join(REDUCTIONS)}")
        return self

    @property
    def reduction(self) -> str:
        return next(key for key in REDUCTIONS if getattr(self, key) is not None)
