"""Models by finite differences: one made linear about a point, and a black box given a Jacobian."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from pdeinfer.posterior.model import Linearization, Model, Request
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.symbolic import calculus
from pdeinfer.symbolic.expression import Field, Function

_POINT = "linearised_about"
_NUDGE = 1e-7


@dataclass(frozen=True, eq=False)
class Wrapper:
    """The same model; subclasses change one thing about it."""

    model: Model

    @property
    def kind(self) -> str:
        return self.model.kind

    @property
    def size(self) -> int:
        return self.model.size

    def predict(self, latents: np.ndarray) -> np.ndarray:
        return self.model.predict(latents)

    def evaluate(
        self, latents: np.ndarray, requests: Sequence[Request], constants: Mapping[str, float] | None = None
    ) -> list[np.ndarray]:
        return self.model.evaluate(latents, requests, constants)

    def describe(self) -> dict[str, Any]:
        return self.model.describe()

    def state(self) -> dict[str, np.ndarray]:
        return self.model.state()


class Differenced(Wrapper):
    """Central differences, with a step long enough to ignore a solver's tolerance. Good enough for a proposal."""

    def linearize(self, latent: np.ndarray) -> Linearization:
        value = self.predict(latent[None])[0]

        @cache
        def jacobian() -> np.ndarray:
            steps = 1e-3 * np.eye(self.size)
            above, below = np.split((self.predict(latent + np.vstack([steps, -steps])) - value) / 1e-3, 2)
            one_sided = np.where(np.isfinite(above), above, -below)
            return np.nan_to_num(np.where(np.isfinite(above - below), (above - below) / 2, one_sided)).T

        return Linearization.dense(value, jacobian)


@dataclass(frozen=True, eq=False)
class Linearised(Wrapper):
    """Fields that are linear in the latents.

    A Gaussian over a network's weights is fitted to the network's tangent. Its draws are a prior sd long in most
    directions, so in the network itself they would leave the data far behind.
    """

    point: np.ndarray

    def predict(self, latents: np.ndarray) -> np.ndarray:
        return self._tangent(lambda near: [self.model.predict(near)], latents)[0]

    def evaluate(
        self, latents: np.ndarray, requests: Sequence[Request], constants: Mapping[str, float] | None = None
    ) -> list[np.ndarray]:
        """Only fields and unknown functions are linearised; the expression around them is exact."""
        results = []
        for request in requests:
            expression = calculus.expand(request.expression)
            leaves = calculus.leaves(expression)
            fields = [leaf for leaf in leaves if isinstance(leaf, Field | Function)]
            others = list(leaves.difference(fields))

            def at(near: np.ndarray, wanted: list = fields, request: Request = request) -> list[np.ndarray]:
                parts = [request._replace(expression=leaf) for leaf in wanted]
                return self.model.evaluate(near, parts, constants) if parts else []

            values = dict(zip(fields + others, self._tangent(at, latents) + at(latents, others), strict=True))
            result = calculus.evaluate(expression, values.__getitem__)
            results.append(np.broadcast_to(result, (len(latents), len(request.points))))
        return results

    def describe(self) -> dict[str, Any]:
        return self.model.describe() | {"linearised": True}

    def state(self) -> dict[str, np.ndarray]:
        return self.model.state() | {_POINT: self.point}

    def _tangent(self, function: Callable[[np.ndarray], list[np.ndarray]], latents: np.ndarray) -> list[np.ndarray]:
        near = np.vstack([self.point, self.point + _NUDGE * (latents - self.point)])
        return [values[0] + (values[1:] - values[0]) / _NUDGE for values in function(near)]


def for_gaussian_draws(model: Model, point: np.ndarray) -> Model | None:
    """The tangent of a network at `point`; None for a model that can read such draws itself."""
    return Linearised(model, point) if model.kind == "network" and not getattr(model, "is_linear", False) else None


def with_derivatives(posterior: Posterior) -> Posterior:
    return posterior if posterior.differentiable else replace(posterior, model=Differenced(posterior.model))


def restored(model: Model, state: Mapping[str, np.ndarray]) -> Model:
    """`model`, linearised again if it was when `state` was taken."""
    return Linearised(model, state[_POINT]) if _POINT in state else model
