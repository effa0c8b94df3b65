"""A solver that JAX can trace: compiled, batched and differentiated."""

from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree import static

from pdeinfer.models.external.black_box import BlackBox
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.model import Array, Constants, Cost, ForwardModel, Linearization, Observables, Traits, key_of
from pdeinfer.posterior.prior.prior import Prior
from pdeinfer.posterior.pytree import PyTree

_BATCH = 64


class Traced(PyTree, ForwardModel):
    """The solver in `box`, under `jit` and `vmap`."""

    box: BlackBox = static()

    @cached_property
    def prior(self) -> Prior:
        return self.box.prior

    @property
    def size(self) -> int:
        return self.box.size

    @property
    def traits(self) -> Traits:
        return Traits("external", Cost.CALL, thread_safe=True)

    def forward(self, latent: Array, observables: Observables = None, constants: Constants = None) -> Array:
        """The user's code runs in double precision, whatever the precision of `latent`."""
        plan, double = self.box.plan, jnp.asarray(latent, float)
        asked = plan.fitted if observables is None else observables
        values = plan.read(self.box.solver(*plan.arguments(double, asked, constants)), double, asked, constants)
        return jnp.concatenate([jnp.zeros(0), *values]).astype(latent.dtype)

    def observe(self, latents: np.ndarray, observables: Observables = None, constants: Constants = None) -> np.ndarray:
        """Only two shapes are ever compiled: one draw, and a full batch."""
        count, size = len(latents), 1 if len(latents) < 8 else _BATCH
        padded = np.resize(np.asarray(latents, float), (max(-(-count // size), 1) * size, latents.shape[1]))
        asked = _Asked(key_of(observables, constants), observables, constants)
        return np.concatenate([_observe(self, asked, batch) for batch in np.split(padded, len(padded) // size)])[:count]

    def linearize(self, latent: np.ndarray, observables: Observables = None) -> Linearization:
        jacobian = cache(lambda: np.asarray(_jacobian(self, _Asked(key_of(observables), observables), latent)))
        return Linearization.dense(self.observe(latent[None], observables)[0], jacobian)

    def checks(self, latents: np.ndarray) -> list[Check]:
        return self.prior.checks(latents)

    def describe(self) -> dict[str, Any]:
        return self.box.describe() | {"derivatives": "JAX"}

    def state(self) -> dict[str, np.ndarray]:
        return {"traced": np.ones(1, np.int8)}


@dataclass(frozen=True)
class _Asked:
    """Equal observables share their compiled code. The points reach the user's function as NumPy arrays."""

    key: tuple
    observables: Observables = field(compare=False)
    constants: Constants = field(default=None, compare=False)


@partial(jax.jit, static_argnums=1)
def _observe(model: Traced, asked: _Asked, latents: Array) -> Array:
    return jax.vmap(lambda latent: model.forward(latent, asked.observables, asked.constants))(latents)


@partial(jax.jit, static_argnums=1)
def _jacobian(model: Traced, asked: _Asked, latent: Array) -> Array:
    """In the cheaper mode, or in the only one that the user's code allows: Diffrax's default has no forward mode."""
    modes = [jax.jacfwd, jax.jacrev]
    first, second = modes if model.size <= sum(model.box.plan.rows.values()) else modes[::-1]
    forward = partial(model.forward, observables=asked.observables)
    try:
        return first(forward)(latent)
    except (TypeError, ValueError, NotImplementedError):
        return second(forward)(latent)
