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
    """A black box whose solver is a UM-Bridge client."""

    solver: Client

    @staticmethod
    def of(plan: Plan, settings: ModelSettings) -> "Served":
        """Return the model at the address in `settings`."""
        if plan.statement.fields:
            raise InputError(
                "fields: a UM-Bridge model predicts the tables' rows, not fields; leave out fields and observe"
            )
        address, config = settings.url or "", settings.config or {}
        client = Client(address, settings.name, config, settings.timeout, plan.joined, size=plan.sampling.shape[0])
        return Served(plan, client)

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
        client, rows = self.solver, self._fitted_rows()
        values = self.plan.sampling @ self.prior.flat(latent)
        has_jvp, has_vjp = client.supports("ApplyJacobian"), client.supports("Gradient")

        def jvp(change: np.ndarray) -> np.ndarray:
            return client.jvp(values, self.plan.sampling @ self.prior.jvp(latent, change))[rows]

        def vjp(weights: np.ndarray) -> np.ndarray:
            gradient = client.vjp(values, np.bincount(rows, weights, sum(self.plan.rows.values())))
            return self.prior.vjp(latent, gradient @ self.plan.sampling)

        forward: Product = partial(self._each, jvp, latent, len(rows))
        backward: Product = partial(self._each, vjp, latent, self.size)
        # A side that the server lacks goes through the whole Jacobian, from the other.
        jacobian = cache(lambda: backward(np.eye(len(rows))) if has_vjp else forward(np.eye(self.size)).T)
        dense = Linearization.dense(self.observe(latent[None])[0], jacobian)
        return Linearization(dense.value, forward if has_jvp else dense.jvp, backward if has_vjp else dense.vjp)

    def _fitted_rows(self) -> np.ndarray:
        starts = dict(zip(self.plan.rows, np.cumsum([0, *self.plan.rows.values()]), strict=False))
        return np.concatenate([np.zeros(0, int), *(starts[t.name] + t.index for t in self.plan.statement.tables)])

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"derivatives": "the server's"}

    def _each(self, product: Product, latent: np.ndarray, length: int, vectors: np.ndarray) -> np.ndarray:
        """NaN where the server fails, which engines count as a failed solve."""
        results = np.full((len(vectors), length), np.nan)
        for result, vector in zip(results, vectors, strict=True):
            with suppress(OSError):
                result[:] = self.cache.once(partial(self.guarded, product, vector), product.__name__, latent, vector)
        return results
