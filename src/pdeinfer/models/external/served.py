"""A model behind a UM-Bridge server."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from pdeinfer.errors import InputError
from pdeinfer.models.external.black_box import BlackBox
from pdeinfer.models.external.plan import Plan
from pdeinfer.models.external.umbridge import Client
from pdeinfer.posterior.model import Constants, Linearization, Observables, Product, Traits
from pdeinfer.problem.settings import ModelSettings


@dataclass(eq=False)
class Served(BlackBox):
    solver: Client

    @staticmethod
    def of(plan: Plan, settings: ModelSettings) -> "Served":
        if plan.statement.fields:
            raise InputError(
                "fields: a UM-Bridge model predicts the tables' rows, not fields; leave out fields and observe"
            )
        address, config = settings.url or "", settings.config or {}
        return Served(
            plan, Client(address, settings.name, config, settings.timeout, plan.joined, plan.sampling.shape[0])
        )

    def observe(self, latents: np.ndarray, observables: Observables = None, constants: Constants = None) -> np.ndarray:
        if constants:
            raise InputError("constants do not reach a UM-Bridge model, so they cannot be changed")
        return super().observe(latents, observables)

    def describe(self) -> dict[str, Any]:
        return {"solver": f"UM-Bridge at {self.solver.url}", "derivatives": "none"}


class ServedWithDerivatives(Served):
    """The server gives products with its Jacobian, on one side or both."""

    @property
    def traits(self) -> Traits:
        return replace(super().traits, differentiable=True)

    def linearize(self, latent: np.ndarray, observables: Observables = None) -> Linearization:
        if observables is not None:
            return super().linearize(latent, observables)
        client, values, rows = self.solver, self.plan.sampling @ self.prior.flat(latent), self._fitted_rows()

        def push(change: np.ndarray) -> np.ndarray:
            return client.push(values, self.plan.sampling @ self.prior.jvp(latent, change))[rows]

        def pull(weights: np.ndarray) -> np.ndarray:
            gradient = client.pull(values, np.bincount(rows, weights, sum(self.plan.rows.values())))
            return self.prior.vjp(latent, gradient @ self.plan.sampling)

        def forward(changes: np.ndarray) -> np.ndarray:
            if client.supports("ApplyJacobian"):
                return self._each(push, latent, changes, len(rows))
            return changes @ by_gradients().T

        def backward(weights: np.ndarray) -> np.ndarray:
            return (
                self._each(pull, latent, weights, self.size)
                if client.supports("Gradient")
                else weights @ by_products().T
            )

        by_gradients = cache(lambda: backward(np.eye(len(rows))))
        by_products = cache(lambda: forward(np.eye(self.size)))
        return Linearization(self.observe(latent[None])[0], forward, backward)

    def _fitted_rows(self) -> np.ndarray:
        starts = dict(zip(self.plan.rows, np.cumsum([0, *self.plan.rows.values()]), strict=False))
        return np.concatenate([np.zeros(0, int), *(starts[t.name] + t.index for t in self.plan.statement.tables)])

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"derivatives": "the server's"}

    def _each(self, product: Product, latent: np.ndarray, vectors: np.ndarray, length: int) -> np.ndarray:
        """NaN where the server fails, which engines count as a failed solve."""
        results = np.full((len(vectors), length), np.nan)
        for result, vector in zip(results, vectors, strict=True):
            with suppress(OSError):
                result[:] = self.cache.once(partial(self.guarded, product, vector), product.__name__, latent, vector)
        return results
