"""Expressions at fixed points, ready to be evaluated on any values of the fields and parameters."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from jax.tree import static

from pdeinfer.posterior.model import Array, Observable, observables_of
from pdeinfer.posterior.prior.scalars import Unknowns
from pdeinfer.posterior.prior.transforms import namespace
from pdeinfer.posterior.pytree import PyTree
from pdeinfer.problem.statement import Side, Statement, Table
from pdeinfer.symbolic import calculus
from pdeinfer.symbolic.expression import Coordinate, Expression, Field, Function, Leaf, Normal, Parameter
from pdeinfer.symbolic.inputs import interpolate

type Jets = Mapping[Field, Array]  # the fields and their derivatives at a site's points: (..., points)

_NUDGE = 1e-5


class Parameters(PyTree):
    """The constants, and the unknowns as a function of their latents."""

    unknowns: Unknowns
    constants: dict[str, Array]

    @staticmethod
    def of(statement: Statement) -> "Parameters":
        return Parameters(Unknowns.of(statement), {}).changed(statement.constants)

    def changed(self, constants: Mapping[str, float] | None) -> "Parameters":
        arrays = {name: np.asarray(value, float) for name, value in (constants or {}).items()}
        return Parameters(self.unknowns, self.constants | arrays)

    @property
    def size(self) -> int:
        return self.unknowns.size

    def __call__(self, latents: Array) -> dict[str, Array]:
        """Each broadcasts against (..., points)."""
        return self.constants | self.unknowns.values(latents[..., None, : self.size])

    def slopes(self, latent: Array) -> Array:
        """d unknown / d latent, (unknowns, unknowns)."""
        nudges = _NUDGE * np.eye(self.size)
        above, below = (self.unknowns.values(latent[: self.size] + sign * nudges) for sign in (1, -1))
        slopes = [(above[name] - below[name]) / (2 * _NUDGE) for name in self.unknowns.names]
        return np.array(slopes).reshape(self.size, self.size)


class Site(PyTree):
    """Its rows are each expression at every point, one expression after another."""

    points: Array
    known: tuple[Array, ...]  # the values of `known_leaves`
    weights: Array  # (expressions, points), or None
    expressions: tuple[Expression, ...] = static()
    known_leaves: tuple[Leaf, ...] = static()
    fields: tuple[Field, ...] = static()

    @staticmethod
    def of(
        statement: Statement,
        expressions: Sequence[Expression],
        points: np.ndarray,
        side: Side | None = None,
        weights: np.ndarray | None = None,
    ) -> "Site":
        points = np.asarray(points, float)
        leaves = sorted({leaf for expression in expressions for leaf in calculus.leaves(expression)}, key=repr)
        known = tuple(leaf for leaf in leaves if not isinstance(leaf, Field | Parameter))
        values = tuple(_known_values(statement, leaf, points, side) for leaf in known)
        fields = tuple(leaf for leaf in leaves if isinstance(leaf, Field))
        return Site(points, values, weights, tuple(map(calculus.expand, expressions)), known, fields)

    @property
    def rows(self) -> int:
        return len(self.expressions) * len(self.points)

    def evaluate(self, expressions: Sequence[Expression], jets: Jets, parameters: Mapping[str, Array]) -> list[Array]:
        """Any expressions in this site's symbols, unweighted and not broadcast."""
        symbols: dict[Any, Array] = {**dict(zip(self.known_leaves, self.known, strict=True)), **jets}

        def lookup(leaf: Leaf) -> Array:
            return parameters[leaf.name] if isinstance(leaf, Parameter) else symbols[leaf]

        return calculus.evaluate_all(expressions, lookup, namespace(self.points, list(jets.values()), parameters))

    def values(self, jets: Jets, parameters: Mapping[str, Array], batch: tuple[int, ...] = ()) -> Array:
        values = self.evaluate(self.expressions, jets, parameters)
        if self.weights is not None:
            values = [weights * value for weights, value in zip(self.weights, values, strict=True)]
        xp = namespace(self.points, values)
        return joined([xp.broadcast_to(value, (*batch, len(self.points))) for value in values], batch)

    def slopes(self, jets: Jets, parameters: Mapping[str, Array], by: Sequence[Leaf]) -> list[dict[Leaf, Array]]:
        """For each expression, its weighted partial derivatives (points,) in those of `by` that it holds."""
        slopes = []
        for index, expression in enumerate(self.expressions):
            partials = _partials(expression, tuple(by))
            values = self.evaluate(list(partials.values()), jets, parameters)
            weights = np.ones(len(self.points)) if self.weights is None else self.weights[index]
            slopes.append({leaf: weights * value for leaf, value in zip(partials, values, strict=True)})
        return slopes


def joined(parts: Sequence[Array], batch: tuple[int, ...] = ()) -> Array:
    """Rows side by side; there may be none."""
    if len(parts) == 1:
        return parts[0]
    return namespace(parts).concatenate(parts, axis=-1) if parts else np.zeros((*batch, 0), np.float32)


def table_sites(statement: Statement, tables: Sequence[Table]) -> tuple[Site, ...]:
    return observable_sites(statement, observables_of(tables))


def observable_sites(statement: Statement, observables: Sequence[Observable]) -> tuple[Site, ...]:
    """Neighbours that have the same points share a site, and with it the fields' derivatives there."""
    groups: list[list[Observable]] = []
    for observable in observables:
        last = groups[-1][0] if groups else None
        if last is not None and last.side == observable.side and np.array_equal(last.points, observable.points):
            groups[-1].append(observable)
        else:
            groups.append([observable])
    return tuple(
        Site.of(statement, [observable.expression for observable in group], group[0].points, group[0].side)
        for group in groups
    )


@lru_cache(maxsize=1024)
def _partials(expression: Expression, by: tuple[Leaf, ...]) -> dict[Leaf, Expression]:
    held = calculus.leaves(expression)
    return {leaf: calculus.differentiate(expression, leaf) for leaf in by if leaf in held}


def _known_values(statement: Statement, leaf: Leaf, points: np.ndarray, side: Side | None) -> np.ndarray:
    domain = statement.domain
    match leaf:
        case Coordinate(name):
            return points[:, domain.names.index(name)]
        case Function(name, axes):
            return interpolate(statement.inputs[name], axes, dict(zip(domain.names, points.T, strict=True)))
        case Normal(axis) if domain.mesh is not None and side is not None:
            normals = domain.mesh.normals_at(points[:, : domain.mesh.dimension], domain.mesh.boundaries[side.name])
            return normals[:, domain.names.index(axis)]
    raise ValueError(f"{leaf} has no value here")
