"""Lets samplers call a model that JAX cannot trace: hmc directly, and the compiled nuts through a callback."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import jax
import numpy as np
from jax.tree import static

from pdeinfer.posterior.model import Array, Linearization
from pdeinfer.posterior.posterior import Posterior, Potential
from pdeinfer.posterior.pytree import PyTree


@dataclass
class Tally:
    """Counts the solves of one call of a sampler, and keeps the last for its adjoint."""

    posterior: Posterior
    solves: int = 0
    failed: int = 0
    latent: np.ndarray = field(default_factory=lambda: np.zeros(0))
    last: Linearization | None = None  # at that latent
    error: BaseException | None = None

    def solve(self, latent: np.ndarray) -> Linearization | None:
        """Linearise the model at `latent`; None if that fails."""
        self.latent, self.last = latent.copy(), None
        if np.isfinite(latent).all():
            linear = self.posterior.linearize(latent)
            self.last = linear if np.isfinite(linear.value).all() else None
            self.solves, self.failed = self.solves + 1, self.failed + (self.last is None)
        return self.last

    def __call__(self, latent: np.ndarray) -> tuple[np.float64, np.ndarray]:
        """The misfit and its gradient."""
        if not len(self.posterior.noise.observed):
            return np.float64(0.0), np.zeros(len(latent))
        if (linear := self.solve(latent)) is None:
            return np.float64(np.inf), np.full(len(latent), np.nan)
        misfit, gradient = self.posterior.misfit_and_gradient(linear, latent)
        return np.float64(misfit), gradient


_tallies: dict[int, Tally] = {}
_handles = itertools.count()


class _Bridge(PyTree):
    """Names its model by a number, so that one compilation serves every model of its size."""

    handle: Array
    rows: int = static()

    def forward(self, latent: Array) -> Array:
        return _forward(self.rows, self.handle, latent) if self.rows else latent[:0]


@contextmanager
def bridged(posterior: Posterior) -> Iterator[tuple[Potential, Tally]]:
    """Yield a traceable potential that calls back to the host. Compiled code must finish within the block."""
    handle = next(_handles)
    tally = _tallies[handle] = Tally(posterior)
    try:
        yield Potential(_Bridge(np.int32(handle), len(posterior.noise.observed)), posterior.noise), tally
    finally:
        del _tallies[handle]
    if tally.error is not None:
        raise tally.error


def _solve(handle: Array, latent: Array) -> np.ndarray:
    tally = _tallies[int(handle)]
    if tally.error is None:
        try:
            tally.solve(np.asarray(latent))
        except BaseException as error:  # raised again outside, where it keeps its type
            tally.error = error
    if tally.last is None:
        return np.full(len(tally.posterior.noise.observed), np.nan)
    return np.asarray(tally.last.value, float)


def _adjoint(handle: Array, latent: Array, _: Array, weights: Array) -> np.ndarray:
    """JAX may drop, repeat or reorder pure callbacks, so the last solve need not be this one's."""
    tally = _tallies[int(handle)]
    if not np.array_equal(tally.latent, latent):
        _solve(handle, latent)
    if tally.last is not None and tally.error is None:
        try:
            return np.asarray(tally.last.vjp(np.asarray(weights)[None])[0], float)
        except BaseException as error:
            tally.error = error
    return np.full(len(latent), np.nan)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _forward(rows: int, handle: Array, latent: Array) -> Array:
    return jax.pure_callback(_solve, jax.ShapeDtypeStruct((rows,), latent.dtype), handle, latent)


def _forward_pass(rows: int, handle: Array, latent: Array) -> tuple[Array, tuple[Array, ...]]:
    value = _forward(rows, handle, latent)
    return value, (handle, latent, value)  # the value orders the adjoint after its solve


def _backward_pass(rows: int, saved: tuple[Array, ...], weights: Array) -> tuple[None, Array]:
    return None, jax.pure_callback(_adjoint, jax.ShapeDtypeStruct(saved[1].shape, saved[1].dtype), *saved, weights)


_forward.defvjp(_forward_pass, _backward_pass)
