"""Wrappers about derivatives: a model made linear about a point, and a black box that passes for smooth."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pdeinfer.posterior.model import (
    Constants,
    ForwardModel,
    Linearization,
    Observable,
    Observables,
    Traits,
    Wrapper,
    by_observable,
    key_of,
)
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.symbolic import calculus
from pdeinfer.symbolic.expression import Field, Function
from pdeinfer.symbolic.functionals import means_as_fields

_POINT = "linearised_about"
_STEP = 1e-7
_KEPT = 8  # tangents


class Differenced(Wrapper):
    """A black box whose finite differences are taken for derivatives. They are good enough for a proposal."""

    @property
    def traits(self) -> Traits:
        return replace(self.model.traits, differentiable=True)


@dataclass(frozen=True, eq=False)
class Linearised(Wrapper):
    """Fields that are linear in the latents.

    A Gaussian over a network's weights or an unknown function is fitted to the tangent. Its draws are a prior sd long
    in most directions, so in the model itself they would leave the data far behind.
    """

    point: np.ndarray
    _tangents: dict[tuple, Linearization] = field(default_factory=dict, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tangents": {}}

    @property
    def traits(self) -> Traits:
        return replace(self.model.traits, linear=True)

    def observe(self, latents: np.ndarray, observables: Observables = None, constants: Constants = None) -> np.ndarray:
        """Only fields, unknown functions and means are linearised; the expression around them is exact."""
        if observables is None:
            return self.along_tangent(latents, None, constants)
        asked: tuple[dict[tuple, Observable], ...] = ({}, {})  # the other symbols, and those that are linearised
        expressions, keys = [], []
        for observable in observables:
            expression, means = means_as_fields(calculus.expand(observable.expression))
            parts = {
                leaf: observable._replace(expression=means.get(leaf, leaf)) for leaf in calculus.leaves(expression)
            }
            expressions.append(expression)
            keys.append({leaf: key_of([part]) for leaf, part in parts.items()})
            for leaf, part in parts.items():
                asked[isinstance(leaf, Field | Function)][keys[-1][leaf]] = part
        values: dict[tuple, np.ndarray] = {}
        for own, read in zip(asked, (self.model.observe, self.along_tangent), strict=True):
            if parts_of_kind := list(own.values()):
                values |= zip(own, by_observable(read(latents, parts_of_kind, constants), parts_of_kind), strict=True)
        results = []
        for observable, expression, key in zip(observables, expressions, keys, strict=True):
            result = calculus.evaluate(expression, {leaf: values[each] for leaf, each in key.items()}.__getitem__)
            results.append(np.broadcast_to(result, (len(latents), len(observable.points))))
        return np.hstack(results)

    def along_tangent(self, latents: np.ndarray, observables: Observables, constants: Constants) -> np.ndarray:
        """Return what `observe` does, with the whole of each expression linearised."""
        if self.model.traits.overparameterised:  # whose products would be compiled for each question
            near = np.vstack([self.point, self.point + _STEP * (latents - self.point)])
            values = self.model.observe(near, observables, constants)
            return values[0] + (values[1:] - values[0]) / _STEP
        linear = self.tangent(observables, constants)
        return linear.value + linear.jvp(latents - self.point)

    def tangent(self, observables: Observables, constants: Constants = None) -> Linearization:
        """Return the model's linearization at the point."""
        if (linear := self._tangents.get(key := key_of(observables, constants))) is None:
            if len(self._tangents) >= _KEPT:
                self._tangents.clear()
            linear = self._tangents[key] = self.model.with_constants(constants).linearize(self.point, observables)
        return linear

    def linearize(self, latent: np.ndarray, observables: Observables = None) -> Linearization:
        if self.model.traits.overparameterised:
            return super().linearize(latent, observables)
        value = self.observe(latent[None], observables)[0]
        return replace(self.tangent(observables), value=value, hessian=None, nearby=None)

    def describe(self) -> dict[str, Any]:
        return self.model.describe() | {"linearised": True}

    def state(self) -> dict[str, np.ndarray]:
        return self.model.state() | {_POINT: self.point}


@dataclass(frozen=True, eq=False)
class Shifted(Linearised):
    """The tangent of the fitted rows, moved by `shift`. Its mode is found to any tolerance without a solve."""

    shift: np.ndarray

    @property
    def traits(self) -> Traits:
        return replace(super().traits, mode_tolerance=0.0)

    def along_tangent(self, latents: np.ndarray, observables: Observables, constants: Constants) -> np.ndarray:
        assert observables is None
        return super().along_tangent(latents, None, constants) + self.shift


def for_gaussian_draws(model: ForwardModel, point: np.ndarray) -> ForwardModel | None:
    """The tangent of a network at `point`; None for a model that can read such draws itself."""
    return Linearised(model, point) if model.traits.overparameterised and not model.traits.linear else None


def with_derivatives(posterior: Posterior) -> Posterior:
    """Return the posterior, with finite differences for derivatives if its model has none."""
    return posterior if posterior.differentiable else replace(posterior, model=Differenced(posterior.model))


def restored(model: ForwardModel, state: Mapping[str, np.ndarray]) -> ForwardModel:
    """`model`, linearised again if it was when `state` was taken."""
    return Linearised(model, state[_POINT]) if _POINT in state else model
