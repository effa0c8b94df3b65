"""The network with exact equations.

For any hidden weights, the output layer and a polynomial correction are solved for together, like the coefficients
of any basis. A finite network cannot satisfy equations exactly, and what it misses would pull the unknowns.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from pdeinfer.models.collocation.basis.geometry import quadrature
from pdeinfer.models.collocation.basis.reading import Reader
from pdeinfer.models.collocation.basis.sites import prior_of
from pdeinfer.models.collocation.equations.points import Collocation
from pdeinfer.models.collocation.equations.reference import Reference, equations_state
from pdeinfer.models.collocation.equations.residuals import residual_check, residuals_at
from pdeinfer.models.collocation.equations.solved import SolvedBasis
from pdeinfer.models.collocation.equations.solver import UpdatePolicy
from pdeinfer.models.collocation.kernel.enrichment import EnrichedBasis
from pdeinfer.models.collocation.kernel.modes import Modes, cardinal
from pdeinfer.models.collocation.layers.architecture import Architecture, Features
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.model import Constants, ForwardModel, Observables, Traits
from pdeinfer.posterior.prior.prior import Prior
from pdeinfer.symbolic.expression import Field

HELD = "hidden_weights_held"
_KEPT_BYTES = 500_000_000  # of models for recent hidden weights, each with its matrices and factor


def corrected(features: Features, correction: Modes, square: bool) -> EnrichedBasis:
    """Under square collocation the network enters through its interpolant: finer detail would escape the equations."""
    if not square:
        return EnrichedBasis(features, correction)
    domain, degrees = correction.domain, [line.coefficients.shape[1] for line in correction.lines]
    (values,) = features.columns(quadrature(domain, degrees)[0], [Field(correction.scales.fields[0])])
    lines = tuple(cardinal(count, axis.periodic) for axis, count in zip(domain.axes, degrees, strict=True))
    return EnrichedBasis(Modes(domain, correction.scales, lines, values.matrix, features.describe()), correction)


@dataclass(frozen=True, eq=False)
class _Held(EnrichedBasis):
    network: EnrichedBasis  # without weights

    def describe(self) -> dict[str, Any]:
        return self.network.describe() | {"hidden weights": "held at one draw of their prior"}

    def state(self) -> dict[str, np.ndarray]:
        return self.network.state() | {HELD: np.ones(1, np.int8)}


@dataclass(frozen=True, eq=False)
class SolvingNetwork(ForwardModel):
    """Latents: [unknowns | white vector of output layer and correction | hidden layers, which have no gradient]."""

    architecture: Architecture
    correction: Modes
    collocation: Collocation
    reference: Reference
    policy: UpdatePolicy
    build_checks: Sequence[Check] = ()
    _recent: OrderedDict[bytes, SolvedBasis] = field(default_factory=OrderedDict, init=False)
    _solved: dict[bytes, np.ndarray] = field(default_factory=dict, init=False)

    kind = "network"
    held = 0
    _lock = threading.Lock()

    @cached_property
    def prior(self) -> Prior:
        return prior_of(self.collocation.statement)

    @property
    def inner(self) -> int:
        return self.prior.size + self.architecture.output_size + self.correction.size

    @property
    def size(self) -> int:
        return self.inner + self.architecture.hidden_size

    @property
    def layers(self) -> tuple[slice, ...]:
        return slice(0, self.inner), slice(self.inner, self.size)

    def given(self, outer: np.ndarray) -> SolvedBasis:
        outer = np.asarray(outer, float)
        with self._lock:
            model = self._recent.pop(outer.tobytes(), None)
        if model is None:
            basis = self._basis(outer)
            model = SolvedBasis.of(self.kind, basis, self.collocation, self.reference, policy=self.policy)
        matrices = sum(len(site.points) * len(site.fields) + site.rows for site in self.collocation.sites) + self.inner
        with self._lock:
            self._recent[outer.tobytes()] = model
            while len(self._recent) > np.clip(_KEPT_BYTES // (8 * matrices * self.inner), 1, 64):
                self._recent.popitem(last=False)
        return model

    def with_hidden_held(self) -> SolvedBasis:
        """At one draw of their prior, for a basis so large that each new draw would take seconds."""
        basis = self._basis(Features.typical(self.architecture).hidden[0])
        held = _Held(basis.prior, basis.correction, self._unweighted)
        return SolvedBasis.of(
            self.kind, held, self.collocation, self.reference, policy=self.policy, build_checks=self.build_checks
        )

    def _basis(self, outer: np.ndarray) -> EnrichedBasis:
        return corrected(Features(self.architecture, outer), self.correction, self.collocation.square)

    @property
    def _unweighted(self) -> EnrichedBasis:
        return EnrichedBasis(Features(self.architecture, np.zeros(0)), self.correction)

    @property
    def traits(self) -> Traits:
        return Traits(
            self.kind,
            differentiable=False,
            thread_safe=True,
            near_fit_only=True,
            overparameterised=True,
            collocated=True,
        )

    def widened(self) -> None:
        return None

    def observe(self, latents: np.ndarray, observables: Observables = None, constants: Constants = None) -> np.ndarray:
        return np.vstack([self._observe(outer, inner, observables, constants) for outer, inner in self._runs(latents)])

    def _observe(
        self, outer: np.ndarray, inner: np.ndarray, observables: Observables, constants: Constants
    ) -> np.ndarray:
        """Solutions are remembered, which spares the report a factorisation for each draw of the sampler."""
        if constants or observables is None:
            return self.given(outer).observe(inner, observables, constants)
        keys = [hashlib.sha256(latent.tobytes() + outer.tobytes()).digest() for latent in inner]
        if len(self._solved) * self.inner * 8 > _KEPT_BYTES:
            self._solved.clear()
        known = [found for key in keys if (found := self._solved.get(key)) is not None]
        coefficients = np.array(known) if len(known) == len(keys) else self.given(outer).coefficients(inner)
        self._solved.update(zip(keys, coefficients, strict=True))
        statement = self.collocation.statement
        return Reader(statement).on_basis(self._basis(outer), coefficients, self.prior(inner), observables)

    def _runs(self, latents: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Consecutive draws often share their hidden weights."""
        changes = np.flatnonzero((latents[1:, self.inner :] != latents[:-1, self.inner :]).any(axis=1)) + 1
        for run in np.split(np.asarray(latents, float), changes):
            yield run[0, self.inner :], run[:, : self.inner]

    def residuals(self, latents: np.ndarray, points: np.ndarray, constants: Constants = None) -> np.ndarray:
        return residuals_at(self, self.collocation, latents, points, constants)

    def checks(self, latents: np.ndarray) -> list[Check]:
        return [
            *self.build_checks,
            *self.prior.checks(latents),
            residual_check(self, self.collocation, latents, slice(self.prior.size, self.inner)),
        ]

    def describe(self) -> dict[str, Any]:
        return self._unweighted.describe() | self.collocation.describe()

    def state(self) -> dict[str, np.ndarray]:
        return self._unweighted.state() | equations_state(self.collocation, self.reference, self.policy)
