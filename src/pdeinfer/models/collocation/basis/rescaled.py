"""A model whose prior has an unknown amplitude and length scale.

The latents keep their standard normal prior. A map that depends on the factors turns them into the latents of a model
with fixed scales, which are then distributed as the prior with the other scales says.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from jax.tree_util import Partial

from pdeinfer.models.collocation.basis.sites import prior_of
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.model import (
    Array,
    Constants,
    ForwardModel,
    Linearization,
    Observable,
    Observables,
    Traits,
)
from pdeinfer.posterior.prior.prior import Prior
from pdeinfer.posterior.prior.transforms import namespace
from pdeinfer.posterior.pytree import PyTree, traced_jvp, traced_vjp
from pdeinfer.problem.priors import AMPLITUDE_SD, LENGTH_SD
from pdeinfer.problem.settings import ModelSettings
from pdeinfer.problem.statement import Statement


class Stretch(Protocol):
    """A pytree that maps coefficients to those of the same draw under other hyperparameters."""

    def __call__(self, coefficients: Array, amplitudes: Array, log_lengths: Array) -> Array: ...

    def checks(self, log_lengths: np.ndarray) -> list[Check]: ...

    def state(self) -> dict[str, np.ndarray]: ...


class Rescaling(PyTree):
    """The non-centred map from latents, which include the hyperparameters, to those of a model with fixed scales."""

    stretch: Stretch
    to_amplitudes: Array  # (unknowns, fields): from the unknowns' latents to the factors' logarithms
    to_lengths: Array  # (unknowns, axes)

    @staticmethod
    def of(statement: Statement, settings: ModelSettings, stretch: Stretch) -> "Rescaling":
        count, fields, axes = len(statement.unknowns), len(statement.fields), len(statement.domain.axes)
        lengths = "length" in settings.infer
        to_amplitudes = np.eye(count, fields, fields + axes * lengths - count) * ("amplitude" in settings.infer)
        to_lengths = lengths * np.eye(count, axes, axes - count)
        functions = [(0, prior_of(statement).size - count), (0, 0)]
        return Rescaling(
            stretch, AMPLITUDE_SD * np.pad(to_amplitudes, functions), LENGTH_SD * np.pad(to_lengths, functions)
        )

    def __call__(self, latent: Array) -> Array:
        xp, count = namespace(self, latent), len(self.to_lengths)
        unknowns = latent[:count]
        coefficients = self.stretch(latent[count:], xp.exp(unknowns @ self.to_amplitudes), unknowns @ self.to_lengths)
        return xp.concatenate([unknowns, coefficients.astype(latent.dtype)])

    def many(self, latents: np.ndarray) -> np.ndarray:
        """Return the image of each row."""
        return np.array([self(latent) for latent in latents]).reshape(latents.shape)


class Rescaled(PyTree, ForwardModel):
    """A model whose latents pass through `rescaling` first. A known start has the factors at 1."""

    fixed: Any
    rescaling: Rescaling

    @property
    def traits(self) -> Traits:
        return self.fixed.traits

    @cached_property
    def prior(self) -> Prior:
        return self.fixed.prior

    @property
    def size(self) -> int:
        return self.fixed.size

    def observing(self, observables: Sequence[Observable]) -> "Rescaled":
        return replace(self, fixed=self.fixed.observing(observables))

    def forward(self, latent: Array) -> Array:
        return self.fixed.forward(self.rescaling(latent))

    def linearize(self, latent: np.ndarray, observables: Observables = None) -> Linearization:
        linear = self.fixed.linearize(self.rescaling(latent), observables)
        rescaling = Partial(Rescaling.__call__, self.rescaling)
        return Linearization(
            linear.value,
            lambda changes: linear.jvp(np.asarray(traced_jvp(rescaling, latent, changes))),
            lambda weights: np.asarray(traced_vjp(rescaling, latent, linear.vjp(weights))),
            lambda: np.asarray(traced_vjp(rescaling, latent, linear.jacobian())),
        )

    def observe(self, latents: np.ndarray, observables: Observables = None, constants: Constants = None) -> np.ndarray:
        return self.fixed.observe(self.rescaling.many(latents), observables, constants)

    def checks(self, latents: np.ndarray) -> list[Check]:
        own = self.fixed.checks(self.rescaling.many(latents))
        to_lengths = self.rescaling.to_lengths
        return [*own, *self.rescaling.stretch.checks(latents[:, : len(to_lengths)] @ to_lengths)]

    def describe(self) -> dict[str, Any]:
        return self.fixed.describe()

    def state(self) -> dict[str, np.ndarray]:
        return self.fixed.state() | self.rescaling.stretch.state()
