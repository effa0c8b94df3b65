"""A solver that JAX can trace: compiled, batched and differentiated."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree import static

from pdeinfer.models.external.black_box import BlackBox
from pdeinfer.models.external.plan import Constants
from pdeinfer.posterior.model import Array, Linearization, Request
from pdeinfer.posterior.pytree import PyTree

_BATCH = 64


class Traced(PyTree):
    box: BlackBox = static()
    kind = "external"

    @property
    def size(self) -> int:
        return self.box.size

    def _values(self, latent: Array, requests: Sequence[Request], constants: Constants = None) -> list[Array]:
        plan, latent = self.box.plan, jnp.asarray(latent, float)
        return plan.read(self.box.solver(*plan.arguments(latent, requests, constants)), latent, requests, constants)

    def forward(self, latent: Array) -> Array:
        """The user's code runs in double precision, whatever the precision of `latent`."""
        return jnp.concatenate([jnp.zeros(0), *self._values(latent, self.box.plan.fitted)]).astype(latent.dtype)

    def predict(self, latents: np.ndarray) -> np.ndarray:
        return _in_batches(lambda batch: [_predict(self, batch)], latents)[0]

    def evaluate(
        self, latents: np.ndarray, requests: Sequence[Request], constants: Constants = None
    ) -> list[np.ndarray]:
        asked = _Asked(requests, constants)
        return _in_batches(lambda batch: _evaluate(self, asked, batch), latents) if requests else []

    def linearize(self, latent: np.ndarray) -> Linearization:
        @cache
        def jacobian() -> np.ndarray:
            return np.asarray(_jacobian(self, latent))

        value = self.predict(latent[None])[0]
        return Linearization.dense(value, jacobian)

    def describe(self) -> dict[str, Any]:
        return self.box.describe() | {"derivatives": "JAX"}

    def state(self) -> dict[str, np.ndarray]:
        return {"traced": np.ones(1, np.int8)}


class _Asked:
    """Equal requests share their compiled code. The points reach the user's function as NumPy arrays."""

    def __init__(self, requests: Sequence[Request], constants: Constants) -> None:
        self.requests, self.constants = requests, constants
        self.key = (*((each.expression, each.points.tobytes()) for each in requests), *(constants or {}).items())

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Asked) and self.key == other.key


@jax.jit
def _predict(model: Traced, latents: Array) -> Array:
    return jax.vmap(model.forward)(latents)


@partial(jax.jit, static_argnums=1)
def _evaluate(model: Traced, asked: _Asked, latents: Array) -> list[Array]:
    return jax.vmap(lambda latent: model._values(latent, asked.requests, asked.constants))(latents)


@jax.jit
def _jacobian(model: Traced, latent: Array) -> Array:
    """In the cheaper mode, or in the only one that the user's code allows: Diffrax's default has no forward mode."""
    modes = [jax.jacfwd, jax.jacrev]
    first, second = modes if model.size <= sum(model.box.plan.rows.values()) else modes[::-1]
    try:
        return first(model.forward)(latent)
    except (TypeError, ValueError, NotImplementedError):
        return second(model.forward)(latent)


def _in_batches(function: Callable[[np.ndarray], list[Array]], latents: np.ndarray) -> list[np.ndarray]:
    """Only two shapes are ever compiled: one draw, and a full batch."""
    count, size = len(latents), 1 if len(latents) < 8 else _BATCH
    padded = np.resize(np.asarray(latents, float), (max(-(-count // size), 1) * size, latents.shape[1]))
    batches = [function(padded[start : start + size]) for start in range(0, len(padded), size)]
    return [np.concatenate([np.asarray(each) for each in parts])[:count] for parts in zip(*batches, strict=True)]
