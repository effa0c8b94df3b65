"""A fine discretisation at the cost of a coarse one: their difference hardly varies over a narrow posterior."""

from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from pdeinfer.models.elements.interpolant import Region
from pdeinfer.models.elements.model import Elements
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.model import Constants, ForwardModel, Linearization, Observables, Traits, key_of
from pdeinfer.posterior.prior.prior import Prior


@dataclass(frozen=True, eq=False)
class Corrected(ForwardModel):
    """Within the region, the coarse model plus the difference at its centre. Beyond it, the fine model."""

    coarse: Elements
    fine: Elements
    region: Region
    _last: dict[tuple, np.ndarray] = field(default_factory=dict, init=False)

    @property
    def traits(self) -> Traits:
        return self.coarse.traits

    @cached_property
    def prior(self) -> Prior:
        return self.coarse.prior

    @property
    def size(self) -> int:
        return self.coarse.size

    def observe(self, latents: np.ndarray, observables: Observables = None, constants: Constants = None) -> np.ndarray:
        inside, difference = self.region.holds(latents), self._difference(observables, constants)
        values = np.empty((len(latents), len(difference)))
        if inside.any():
            values[inside] = self.coarse.observe(latents[inside], observables, constants) + difference
        if not inside.all():
            values[~inside] = self.fine.observe(latents[~inside], observables, constants)
        return values

    def linearize(self, latent: np.ndarray, observables: Observables = None) -> Linearization:
        if not self.region.holds(latent[None])[0]:
            return self.fine.linearize(latent, observables)
        linear = self.coarse.linearize(latent, observables)
        return replace(linear, value=linear.value + self._difference(observables, None))

    def _difference(self, observables: Observables, constants: Constants) -> np.ndarray:
        key = key_of(observables, constants)
        if (difference := self._last.get(key)) is None:
            fine, coarse = (
                each.observe(self.region.centre[None], observables, constants) for each in (self.fine, self.coarse)
            )
            if len(self._last) > 16:
                self._last.clear()
            difference = self._last[key] = (fine - coarse)[0]
        return difference

    @property
    def interpolated(self) -> "Corrected":
        return replace(self, coarse=self.coarse.interpolated)

    @property
    def rough(self) -> Elements:
        return self.coarse.rough

    def checks(self, latents: np.ndarray) -> list[Check]:
        return self.coarse.checks(latents)

    def describe(self) -> dict[str, Any]:
        coarse = self.coarse.describe()
        return coarse | self.fine.describe() | {"nodal values for the change from the mode": coarse["nodal values"]}

    def state(self) -> dict[str, np.ndarray]:
        fine = np.array(astuple(self.fine.resolution))
        return self.coarse.state() | {"fine": fine, "fine_region": np.vstack([self.region.centre, self.region.axes])}
