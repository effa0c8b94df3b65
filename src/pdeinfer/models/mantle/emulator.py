"""The mantle's readings between the points at which it was solved, for sampling and for a saved result."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pdeinfer.errors import InferenceError
from pdeinfer.models.mantle.readout import Readout
from pdeinfer.posterior.kriging import Kriging
from pdeinfer.posterior.model import (
    Array,
    Constants,
    Cost,
    ForwardModel,
    Linearization,
    Observables,
    Product,
    Traits,
)
from pdeinfer.posterior.prior.prior import Prior

if TYPE_CHECKING:
    from pdeinfer.models.mantle.model import MantleModel

_AT_ONCE = 1000  # latent vectors
_NEAR, _FEWEST = 4.0, 9  # in sd of the noise; lessons


class Lesson(NamedTuple):
    latent: np.ndarray
    readings: np.ndarray
    tangents: np.ndarray  # (latent, readings)


@jax.tree_util.register_static  # so that its arrays keep double precision, which the kriging needs
@dataclass(frozen=True, eq=False)
class Emulator(ForwardModel):
    model: "MantleModel"
    kriging: Kriging
    readings: np.ndarray  # (lessons, readings)
    tangents: np.ndarray  # (lessons, latent, readings)
    _changed: dict[tuple, "Emulator"] = field(default_factory=dict)

    @staticmethod
    def trained(model: "MantleModel", whiten: Product) -> "Emulator":
        """Its length scales suit the fitted rows. Lessons far from the first one's fit would only blur it."""
        latents, readings, tangents = map(np.array, zip(*model.lessons, strict=True))
        rows = [model.linearize(latent) for latent in latents]
        values = whiten(np.array([each.value for each in rows]))
        slopes = whiten(np.array([each.jvp(np.eye(model.size)) for each in rows]))
        away = np.linalg.norm(values - values[0], axis=1)
        kept = away <= max(_NEAR + 2 * model.size**0.5, np.sort(away)[: max(len(away) // 2, _FEWEST)][-1])
        kriging = Kriging.suited_to(latents[kept], values[kept], slopes[kept])
        return Emulator(model, kriging, readings[kept], tangents[kept])

    @staticmethod
    def restored(model: "MantleModel", state: Mapping[str, np.ndarray]) -> "Emulator":
        kriging = Kriging(state["latents"], state["metric"], float(state["roughness"][0]))
        return Emulator(model, kriging, state["readings"], state["tangents"])

    @cached_property
    def prior(self) -> Prior:
        return self.model.prior

    @property
    def size(self) -> int:
        return self.model.size

    def _coefficients(self, readout: Readout) -> np.ndarray:
        slopes = self.tangents.reshape(-1, self.readings.shape[1]) @ readout.picking
        shape = (*self.tangents.shape[:2], slopes.shape[1])
        return self.kriging.coefficients(self.readings @ readout.picking, slopes.reshape(shape))

    @cached_property
    def _fitted(self) -> np.ndarray:
        return self._coefficients(self.model.fitted)

    def _picked(self, latents: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        batches = np.array_split(latents, 1 + len(latents) // _AT_ONCE)
        return np.vstack([self.kriging.features(batch) @ coefficients for batch in batches])

    def forward(self, latent: Array) -> Array:
        latents = jnp.asarray(latent, float)[None]
        picked = self.kriging.features(latents, jnp) @ self._fitted
        return self.model.fitted.rows(latents, picked, jnp)[0].astype(latent.dtype)

    @property
    def traits(self) -> Traits:
        return replace(self.model.traits, cost=Cost.SOLVE, start=None, thread_safe=True, mode_tolerance=0.0)

    def linearize(self, latent: np.ndarray, observables: Observables = None) -> Linearization:
        if observables is not None:
            return super().linearize(latent, observables)
        picked = self._picked(latent[None], self._fitted)
        by_latent, by_picks = self.model.fitted.slopes(latent, picked[0])
        slopes = by_latent + self.kriging.feature_slopes(latent) @ self._fitted @ by_picks
        value = self.model.fitted.rows(latent[None], picked)[0]
        return Linearization.dense(value, lambda: slopes.T)

    def observe(self, latents: np.ndarray, observables: Observables = None, constants: Constants = None) -> np.ndarray:
        if observables is None:
            return self.model.fitted.rows(latents, self._picked(latents, self._fitted))
        readout = self.model.readout(observables, constants)
        return readout.rows(latents, self._picked(latents, self._under(constants)._coefficients(readout)))

    def _under(self, constants: Constants) -> "Emulator":
        """Constants that change the flow take one new solve for each lesson."""
        key = tuple(sorted((constants or {}).items()))
        if key in self._changed:
            return self._changed[key]
        if not key or (changed := self.model.under(constants)) is self.model:
            return self
        for latent in self.kriging.points:
            changed.learn(latent)
        if len(changed.lessons) < len(self.readings):
            raise InferenceError("the mantle's flow could not be solved under the changed constants")
        _, readings, tangents = map(np.array, zip(*changed.lessons, strict=True))
        self._changed[key] = Emulator(changed, self.kriging, readings, tangents)
        return self._changed[key]

    def describe(self) -> dict[str, Any]:
        return self.model.describe() | {"solves_emulated_from": len(self.readings)}

    def state(self) -> dict[str, np.ndarray]:
        kriging = self.kriging
        own = {"latents": kriging.points, "metric": kriging.metric, "roughness": np.array([kriging.roughness])}
        return self.model.state() | own | {"readings": self.readings, "tangents": self.tangents}
