"""The models by the name that `model.kind` gives them. Each is imported only when it is used."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from pdeinfer.problem.statement import Statement
from pdeinfer.progress import Progress

if TYPE_CHECKING:
    from pdeinfer.posterior.likelihood.noise import Noise


class Builder(Protocol):
    """The module that makes one kind of model."""

    def build(
        self,
        statement: Statement,
        settings: Any,
        noise: "Noise",
        seed: int,
        progress: Progress,
        stop: Callable[[], bool],
        engine: str,
    ) -> Any:
        """Return the model of `statement` under the keys of [model]. `engine` decides at most how it is solved."""

    def restore(self, statement: Statement, settings: Any, state: Mapping[str, np.ndarray]) -> Any:
        """Return the model whose `state` a result has stored."""


def obstacle(kind: str, statement: Statement) -> str | None:
    """Return why this kind of model cannot solve the problem, or None. It imports no numerics."""
    match kind:
        case "elements":
            from pdeinfer.models.elements import obstacle as find
        case "kernel" | "network":
            from pdeinfer.models.collocation.obstacles import obstacle as find
        case "external":
            from pdeinfer.models.external import obstacle as find
        case _:
            from pdeinfer.models.mantle.choice import obstacle as find
    return find(statement)


def builder(kind: str) -> Builder:
    """Return the module that builds and restores this kind of model."""
    match kind:
        case "elements":
            from pdeinfer.models import elements

            return elements
        case "kernel":
            from pdeinfer.models.collocation.kernel import choice as kernel

            return kernel
        case "network":
            from pdeinfer.models.collocation.network import choice as network

            return network
        case "external":
            from pdeinfer.models.external import choice as external

            return external
        case _:
            from pdeinfer.models.mantle import choice as mantle

            return mantle
