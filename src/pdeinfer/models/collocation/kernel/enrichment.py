"""Where equations determine the fields, the prior must let them.

A smooth prior resists the fronts and layers that equations form, and so favours the unknowns that form none. There
the basis is enriched: polynomial modes with the slowly falling sd of a jump's are added, or its own are raised to that.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pdeinfer.models.collocation.basis.design import Basis, Column
from pdeinfer.models.collocation.basis.scales import Scales
from pdeinfer.models.collocation.kernel.modes import Modes
from pdeinfer.models.collocation.kernel.stationary import Enriched, stationary_modes
from pdeinfer.problem.statement import Statement
from pdeinfer.symbolic.expression import Field

_SMOOTHNESS = 3.5  # orders the polynomials of a correction
_OPEN_SHARE = 0.3  # of the prior's amplitude: the size of a correction to fields that the equations leave open
_PREFIX = "correction_"


def enriched(statement: Statement) -> Enriched:
    """Return where the equations determine the fields, going by the count of equations and conditions."""
    equations, count = statement.equations, len(statement.fields)
    if sum(equation.side is None and not equation.initial for equation in equations) < count:
        return "nothing"
    if "t" in statement.domain.names:
        started = sum(equation.initial and equation.side is None for equation in equations) >= count
        return "everywhere" if started else "nothing" if statement.domain.axes[-1].periodic else "after the start"
    return "everywhere" if {equation.side for equation in equations} >= set(statement.domain.sides) else "nothing"


def roughness(guessed: Scales, scales: Scales) -> float:
    """Return the gain that keeps the added modes at the size that the data suggest, whatever the prior's is."""
    return float(max(np.divide(guessed.amplitudes, scales.amplitudes)))


def correction(statement: Statement, guessed: Scales, scales: Scales, degrees: Sequence[int]) -> Modes:
    """Return the polynomial modes that are added to a basis."""
    where = enriched(statement)
    modes = stationary_modes(statement.domain, scales, degrees, _SMOOTHNESS, where, roughness(guessed, scales))
    factors = modes.mixing.reshape(degrees) * (_OPEN_SHARE if where == "nothing" else 1.0)
    if where == "after the start":
        factors[..., 0] = 0.0
    return replace(modes, mixing=factors.ravel())


@dataclass(frozen=True, eq=False)
class EnrichedBasis:
    """Each field is a draw of `prior` plus a correction, on the same scales."""

    prior: Basis
    correction: Modes

    @property
    def size(self) -> int:
        return self.prior.size + self.correction.size

    def columns(self, points: np.ndarray, fields: Sequence[Field]) -> tuple[Column, ...]:
        pairs = zip(fields, self.prior.columns(points, fields), self.correction.columns(points, fields), strict=True)
        parts = {field.axes: (own.matrix, added.matrix) for field, own, added in pairs}
        return self.correction.scales.columns({order: np.hstack(both) for order, both in parts.items()}, fields)

    def describe(self) -> dict[str, Any]:
        return self.prior.describe() | {"correction_modes": self.correction.count}

    def state(self) -> dict[str, np.ndarray]:
        return self.prior.state() | {_PREFIX + name: array for name, array in self.correction.state().items()}


def restored_correction(statement: Statement, state: Mapping[str, np.ndarray]) -> Modes | None:
    """Return the added modes that `state` holds, if any."""
    own = {name.removeprefix(_PREFIX): array for name, array in state.items() if name.startswith(_PREFIX)}
    return Modes.restore(statement, own) if own else None
