"""A basis model without exact equations: its coefficients are its latents."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax.tree import static

from pdeinfer.models.collocation.basis.design import Basis, Design, Slopes, Tangent
from pdeinfer.models.collocation.basis.reading import Host, Reader
from pdeinfer.models.collocation.basis.sites import Parameters, table_sites
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.model import Array, Linearization, Request
from pdeinfer.posterior.pytree import PyTree
from pdeinfer.problem.statement import Statement, Table


class Linear(PyTree):
    """Predictions from fields that are affine in the latents after the unknowns'."""

    design: Design
    parameters: Parameters

    def forward(self, latent: Array) -> Array:
        return self.design(latent[..., self.parameters.size :], self.parameters(latent))

    def tangent(self, latent: Array) -> Tangent:
        count = self.parameters.size
        return Tangent(self.design, self.design.jets(latent[count:]), self.parameters, latent[:count])

    def slopes(self, latent: np.ndarray) -> Slopes:
        return self.tangent(latent).slopes()

    def affine(self, slopes: Slopes) -> tuple[Array, Array]:
        return slopes.affine(self.design)


class _Origin(NamedTuple):
    reader: Reader
    basis: Basis
    fits: np.ndarray
    checks: Sequence[Check]


class Direct(Linear):
    origin: Host[_Origin] = static()
    kind = "kernel"

    @staticmethod
    def of(statement: Statement, basis: Basis, fit: np.ndarray | None = None, checks: Sequence[Check] = ()) -> "Direct":
        design, parameters = Design.of(basis, table_sites(statement, statement.tables)), Parameters.of(statement)
        fits = np.empty((0, parameters.size + basis.size)) if fit is None else fit[None]
        return Direct(design, parameters, Host(_Origin(Reader(statement), basis, fits, checks)))

    @property
    def size(self) -> int:
        return self.parameters.size + self.design.size

    def on(self, tables: Sequence[Table]) -> "Direct":
        """The same map from latents to fields, with other rows."""
        origin = self.origin.content
        return replace(self, design=Design.of(origin.basis, table_sites(origin.reader.statement, tables)))

    def predict(self, latents: np.ndarray) -> np.ndarray:
        return self.forward(latents)

    def linearize(self, latent: np.ndarray) -> Linearization:
        tangent, count = self.tangent(latent), self.parameters.size
        return Linearization(
            tangent.value,
            lambda changes: changes[:, :count] @ tangent.by_unknowns.T + tangent.push(changes[:, count:]),
            lambda weights: np.hstack([weights @ tangent.by_unknowns, tangent.pull(weights)]),
            lambda: np.hstack([tangent.by_unknowns, tangent.matrix]),
        )

    def evaluate(
        self, latents: np.ndarray, requests: Sequence[Request], constants: Mapping[str, float] | None = None
    ) -> list[np.ndarray]:
        reader, basis = self.origin.content[:2]
        parameters = self.parameters.changed(constants)(latents)
        return reader.on_basis(basis, latents[:, self.parameters.size :], parameters, requests)

    def starts(self) -> np.ndarray:
        return self.origin.content.fits

    def checks(self, latents: np.ndarray) -> list[Check]:
        return list(self.origin.content.checks)

    def describe(self) -> dict[str, Any]:
        return self.origin.content.basis.describe()

    def state(self) -> dict[str, np.ndarray]:
        return self.origin.content.basis.state()
