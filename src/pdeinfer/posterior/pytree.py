"""Frozen dataclasses that JAX can take as arguments, and whose methods cost a host loop nothing to look up."""

from dataclasses import dataclass, field
from typing import Any, dataclass_transform

import jax


def static(**options: Any) -> Any:
    """A field that is part of the tree's structure: another value compiles anew."""
    return field(metadata={"static": True}, **options)


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(static,))
class PyTree:
    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclass(cls, frozen=True, eq=False))
