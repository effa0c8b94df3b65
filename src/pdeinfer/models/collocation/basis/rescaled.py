"""A model whose prior has an unknown amplitude and length scale.

The latents keep their standard normal prior. A map that depends on the factors turns them into the latents of a model
with fixed scales, which are then distributed as the prior with the other scales says.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import jax
import numpy as np

from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.model import Array, Linearization, Prefitted, Request, SelfChecking
from pdeinfer.posterior.prior.transforms import namespace
from pdeinfer.posterior.pytree import PyTree
from pdeinfer.problem.prior_factors import AMPLITUDE_SD, LENGTH_SD
from pdeinfer.problem.settings import ModelSettings
from pdeinfer.problem.statement import Statement, Table


class Stretch(Protocol):
    """A pytree."""

    def __call__(self, coefficients: Array, amplitudes: Array, log_lengths: Array) -> Array: ...

    def checks(self, log_lengths: np.ndarray) -> list[Check]: ...

    def state(self) -> dict[str, np.ndarray]: ...


class Rescaling(PyTree):
    stretch: Stretch
    to_amplitudes: Array  # (unknowns, fields): from the unknowns' latents to the factors' logarithms
    to_lengths: Array  # (unknowns, axes)

    @staticmethod
    def of(statement: Statement, settings: ModelSettings, stretch: Stretch) -> "Rescaling":
        count, fields, axes = len(statement.unknowns), len(statement.fields), len(statement.domain.axes)
        lengths = "length" in settings.infer
        to_amplitudes = np.eye(count, fields, fields + axes * lengths - count) * ("amplitude" in settings.infer)
        return Rescaling(stretch, AMPLITUDE_SD * to_amplitudes, LENGTH_SD * lengths * np.eye(count, axes, axes - count))

    def __call__(self, latent: Array) -> Array:
        xp, count = namespace(self, latent), len(self.to_lengths)
        unknowns = latent[:count]
        coefficients = self.stretch(latent[count:], xp.exp(unknowns @ self.to_amplitudes), unknowns @ self.to_lengths)
        return xp.concatenate([unknowns, coefficients.astype(latent.dtype)])

    def many(self, latents: np.ndarray) -> np.ndarray:
        return np.array([self(latent) for latent in latents]).reshape(latents.shape)


class Rescaled(PyTree):
    fixed: Any
    rescaling: Rescaling

    @property
    def kind(self) -> str:
        return self.fixed.kind

    @property
    def size(self) -> int:
        return self.fixed.size

    def on(self, tables: Sequence[Table]) -> "Rescaled":
        return replace(self, fixed=self.fixed.on(tables))

    def forward(self, latent: Array) -> Array:
        return self.fixed.forward(self.rescaling(latent))

    def predict(self, latents: np.ndarray) -> np.ndarray:
        return self.fixed.predict(self.rescaling.many(latents))

    def linearize(self, latent: np.ndarray) -> Linearization:
        linear = self.fixed.linearize(self.rescaling(latent))
        return Linearization(
            linear.value,
            lambda changes: linear.jvp(np.asarray(_push(self.rescaling, latent, changes))),
            lambda weights: np.asarray(_pull(self.rescaling, latent, linear.vjp(weights))),
            lambda: np.asarray(_pull(self.rescaling, latent, linear.jacobian())),
        )

    def evaluate(
        self, latents: np.ndarray, requests: Sequence[Request], constants: Mapping[str, float] | None = None
    ) -> list[np.ndarray]:
        return self.fixed.evaluate(self.rescaling.many(latents), requests, constants)

    def starts(self) -> np.ndarray:
        """No datum sees the factors in the fixed model, so its fits have them at 1."""
        return self.fixed.starts() if isinstance(self.fixed, Prefitted) else np.empty((0, self.size))

    def checks(self, latents: np.ndarray) -> list[Check]:
        own = self.fixed.checks(self.rescaling.many(latents)) if isinstance(self.fixed, SelfChecking) else []
        to_lengths = self.rescaling.to_lengths
        return [*own, *self.rescaling.stretch.checks(latents[:, : len(to_lengths)] @ to_lengths)]

    def describe(self) -> dict[str, Any]:
        return self.fixed.describe()

    def state(self) -> dict[str, np.ndarray]:
        return self.fixed.state() | self.rescaling.stretch.state()


@jax.jit
def _push(rescaling: Rescaling, latent: Array, changes: Array) -> Array:
    return jax.vmap(lambda change: jax.jvp(rescaling, (latent,), (change,))[1])(changes)


@jax.jit
def _pull(rescaling: Rescaling, latent: Array, weights: Array) -> Array:
    return jax.vmap(jax.vjp(rescaling, latent)[1])(weights)[0]
