"""A fine discretisation at the cost of a coarse one: their difference hardly varies over a narrow posterior."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pdeinfer.engines.surrogates.polynomial import Region
from pdeinfer.engines.surrogates.surrogate import Surrogate
from pdeinfer.posterior.model import Constants, ForwardModel, Linearization, Observables


@dataclass(frozen=True, eq=False)
class Corrected(Surrogate):
    """Within the region, the coarse `model` plus the difference at its centre. Beyond it, the fine model."""

    fine: ForwardModel
    region: Region
    _regressions: dict[tuple, Any] = field(default_factory=dict, init=False, repr=False)

    def regress(self, observables: Observables, constants: Constants) -> np.ndarray:
        centre = self.region.centre[None]
        coarse = self.model.model if isinstance(self.model, Surrogate) else self.model
        return (self.fine.observe(centre, observables, constants) - coarse.observe(centre, observables, constants))[0]

    def observe(self, latents: np.ndarray, observables: Observables = None, constants: Constants = None) -> np.ndarray:
        inside, difference = self.region.holds(latents), self.regression(observables, constants)
        values = np.empty((len(latents), len(difference)))
        if inside.any():
            values[inside] = self.model.observe(latents[inside], observables, constants) + difference
        if not inside.all():
            values[~inside] = self.fine.observe(latents[~inside], observables, constants)
        return values

    def linearize(self, latent: np.ndarray, observables: Observables = None) -> Linearization:
        if not self.region.holds(latent[None])[0]:
            return self.fine.linearize(latent, observables)
        linear = self.model.linearize(latent, observables)
        return replace(linear, value=linear.value + self.regression(observables))

    def describe(self) -> dict[str, Any]:
        coarse = self.model.describe()
        return coarse | self.fine.describe() | {"nodal values for the change from the mode": coarse["nodal values"]}

    def state(self) -> dict[str, np.ndarray]:
        fine = {f"fine.{name}": array for name, array in self.fine.state().items()}
        return self.model.state() | fine | {"fine_region": np.vstack([self.region.centre, self.region.axes])}
