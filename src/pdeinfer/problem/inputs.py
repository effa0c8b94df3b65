"""Known functions from tables."""

import math

import numpy as np

from pdeinfer.errors import InputError
from pdeinfer.problem.files import Arrays
from pdeinfer.problem.messages import listing
from pdeinfer.problem.statement import Domain, Input
from pdeinfer.problem.units import parse_unit


def build_input(records: Arrays, unit: str | None) -> Input:
    """The records on the grid that they fill. A coordinate that has one value only is dropped."""
    varying = [
        (str(name), each) for name, each in zip(records["axes"], records["points"].T, strict=True) if np.ptp(each)
    ]
    if not varying:
        raise InputError("an input needs a coordinate with two or more values; name its column under columns")
    axes = tuple(name for name, _ in varying)
    grid, indices = zip(*(np.unique(values, return_inverse=True) for _, values in varying), strict=True)
    shape, count = tuple(map(len, grid)), len(records["value"])
    if math.prod(shape) > count:
        raise InputError(f"the {count} values do not fill a grid of {' by '.join(map(str, shape))} in {listing(axes)}")
    stated = parse_unit(str(records["unit"]))
    target = stated if unit is None else parse_unit(unit)
    given, values = stated.convert(records["value"], target), np.full(shape, np.nan)
    values[indices] = given
    if len(clash := np.flatnonzero(values[indices] != given)):
        point = listing(f"{name} = {each[clash[0]]:g}" for name, each in varying)
        raise InputError(f"{records['line_word']} {records['lines'][clash[0]]}: there are two values at {point}")
    if np.isnan(values).any():
        raise InputError(f"the values do not fill a grid in {listing(axes)}")
    return Input(axes, grid, values, target.label)


def coverage_notes(known: Input, domain: Domain) -> list[str]:
    """Return a note for each axis that the input does not span."""
    notes = []
    for name, grid in zip(known.axes, known.grid, strict=True):
        axis = domain.axes[domain.names.index(name)]
        slack = 1e-6 * np.ptp(grid)
        if grid[0] >= axis.high or grid[-1] <= axis.low:
            raise InputError(f"{name} runs from {grid[0]:g} to {grid[-1]:g}, wholly outside the domain; check its unit")
        if grid[0] > axis.low + slack or grid[-1] < axis.high - slack:
            notes.append(f"covers {name} only from {grid[0]:g} to {grid[-1]:g}, and keeps its end values beyond")
    return notes
