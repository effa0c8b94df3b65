"""Frozen dataclasses that JAX can take as arguments, and whose methods cost a host loop nothing to look up."""

from dataclasses import dataclass
from typing import dataclass_transform

import jax
from jax.tree_util import Partial

from pdeinfer.symbolic.algebra import Array


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(jax.tree.static,))
class PyTree:
    """Each subclass is a frozen dataclass, registered with JAX."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclass(cls, frozen=True, eq=False))


@jax.jit
def traced_jvp(function: Partial, point: Array, tangents: Array) -> Array:
    """Return the function's Jacobian at `point` times each row of `tangents`."""
    return jax.vmap(lambda tangent: jax.jvp(function, (point,), (tangent,))[1])(tangents)


@jax.jit
def traced_vjp(function: Partial, point: Array, weights: Array) -> Array:
    """Return each row of `weights` times the function's Jacobian at `point`."""
    return jax.vmap(jax.vjp(function, point)[1])(weights)[0]
