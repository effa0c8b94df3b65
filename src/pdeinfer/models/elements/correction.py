"""A fine discretisation at the cost of a coarse one: their difference hardly varies over a narrow posterior."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from pdeinfer.models.elements.interpolant import Region
from pdeinfer.models.elements.model import Elements
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.model import Linearization, Request


@dataclass(frozen=True, eq=False)
class Corrected:
    """Within the region, the coarse model plus the difference at its centre. Beyond it, the fine model."""

    coarse: Elements
    fine: Elements
    region: Region
    _last: dict[tuple, list[np.ndarray]] = field(default_factory=dict, init=False)

    kind = "elements"
    thread_safe = True

    @property
    def size(self) -> int:
        return self.coarse.size

    @cached_property
    def _difference(self) -> np.ndarray:
        centre = self.region.centre[None]
        return (self.fine.predict(centre) - self.coarse.predict(centre))[0]

    def predict(self, latents: np.ndarray) -> np.ndarray:
        inside = self.region.holds(latents)
        values = np.empty((len(latents), self.coarse.rows))
        values[inside] = self.coarse.predict(latents[inside]) + self._difference
        if not inside.all():
            values[~inside] = self.fine.predict(latents[~inside])
        return values

    def linearize(self, latent: np.ndarray) -> Linearization:
        if not self.region.holds(latent[None])[0]:
            return self.fine.linearize(latent)
        linear = self.coarse.linearize(latent)
        return replace(linear, value=linear.value + self._difference)

    def evaluate(
        self, latents: np.ndarray, requests: Sequence[Request], constants: Mapping[str, float] | None = None
    ) -> list[np.ndarray]:
        inside, differences = self.region.holds(latents), self._differences(requests, constants)
        found = [np.empty((len(latents), len(request.points))) for request in requests]
        for model, rows in ((self.coarse, inside), (self.fine, ~inside)):
            solved = model.evaluate(latents[rows], requests, constants) if rows.any() else []
            for values, own, difference in zip(found, solved, differences, strict=False):
                values[rows] = own + difference if model is self.coarse else own
        return found

    def _differences(self, requests: Sequence[Request], constants: Mapping[str, float] | None) -> list[np.ndarray]:
        """The last are kept, since a sampler asks the same after every chunk."""
        places = ((each.expression, each.side, each.points.tobytes()) for each in requests)
        key = (*places, *(constants or {}).items())
        if (differences := self._last.get(key)) is None:
            fine, coarse = (
                each.evaluate(self.region.centre[None], requests, constants) for each in (self.fine, self.coarse)
            )
            differences = list(map(np.subtract, fine, coarse))
            self._last.clear()
            self._last[key] = differences
        return differences

    @property
    def interpolated(self) -> "Corrected":
        return replace(self, coarse=self.coarse.interpolated)

    @property
    def rough(self) -> Elements:
        return self.coarse.rough

    def starts(self) -> np.ndarray:
        return self.coarse.starts()

    def checks(self, latents: np.ndarray) -> list[Check]:
        return self.coarse.checks(latents)

    def describe(self) -> dict[str, Any]:
        coarse = self.coarse.describe()
        return coarse | self.fine.describe() | {"nodal values for the change from the mode": coarse["nodal values"]}

    def state(self) -> dict[str, np.ndarray]:
        fine = np.array(astuple(self.fine.resolution))
        return self.coarse.state() | {"fine": fine, "fine_region": np.vstack([self.region.centre, self.region.axes])}
