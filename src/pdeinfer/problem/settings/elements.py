"""The keys of [model] for finite elements."""

from typing import Annotated

from pydantic import Field

from pdeinfer.problem.section import Section

type Count = Annotated[int, Field(gt=0, le=1_000_000)]


class ElementsSettings(Section):
    """How fine the elements are. Whatever is left out is found by refinement."""

    order: int | None = Field(None, ge=1, le=8)  # of the polynomials in each cell
    cells: Count | list[Count] | None = None  # along each space axis of a box
    steps: Count | None = None  # equal time steps
    refine: bool = True  # false: the discrete model is the model, so its error is neither reduced nor estimated
