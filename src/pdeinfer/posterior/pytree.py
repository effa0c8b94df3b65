"""Frozen dataclasses that JAX can take as arguments, and whose methods cost a host loop nothing to look up."""

from dataclasses import dataclass
from typing import dataclass_transform

import jax


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(jax.tree.static,))
class PyTree:
    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclass(cls, frozen=True, eq=False))
