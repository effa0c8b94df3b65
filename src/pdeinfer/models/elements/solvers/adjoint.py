"""Exact derivatives of the discrete predictions y = o(U, p), where F(U, p) = 0 and A = dF/dU.

    tangent  A dU = -F_p dp,            J dp = o_U dU + o_p dp
    adjoint  A' l = -o_U' w,            J' w = o_p' w + F_p' l
    Hessian  c = (second derivatives of w . o + l . F) (dU, dp),  A' m = -c_U,  H dp = c_p + F_p' m

Every solve reuses the factors at the solution. Vectors are columns here, and the last axis of all other arrays.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from pdeinfer.linalg.simd import aligned
from pdeinfer.models.elements.discretisation.coefficients import Link, Site
from pdeinfer.models.elements.discretisation.programs import values_of
from pdeinfer.models.elements.parameters import Variables, as_flat, as_variables
from pdeinfer.models.elements.solvers.system import Equations, Reading, Sweep
from pdeinfer.posterior.prior.prior import Prior
from pdeinfer.symbolic.algebra import ZERO
from pdeinfer.symbolic.calculus import differentiate, nodes
from pdeinfer.symbolic.expression import Expression, Field, Function, Parameter

type Symbol = Field | Function | Parameter
type Slopes = list[tuple[int, Link, Any]]  # an expression's index, a symbol in it, and the derivative's values
type Curvatures = dict[tuple[Link, Link], np.ndarray]


@lru_cache(maxsize=4096)
def _derivatives(expression: Expression) -> list[tuple[Symbol, Expression]]:
    symbols = [node for node in nodes(expression) if isinstance(node, Field | Function | Parameter)]
    return [(leaf, slope) for leaf in symbols if (slope := differentiate(expression, leaf)) != ZERO]


class _Pointwise:
    """The derivatives of some expressions at a site, in the symbols that the latent vector moves."""

    def __init__(self, site: Site, expressions: Sequence[Expression], variables: Variables) -> None:
        self.site, self.expressions, self.lookup = site, expressions, partial(site.value, variables=variables)

    def _moving(self, expression: Expression) -> list[tuple[Symbol, Expression]]:
        return [(leaf, slope) for leaf, slope in _derivatives(expression) if self.site.moves(leaf)]

    def _slopes(self, fields: bool) -> Slopes:
        found = [(k, *pair) for k, each in enumerate(self.expressions) for pair in self._moving(each)]
        found = [entry for entry in found if isinstance(entry[1], Field) == fields]
        values = values_of([slope for _, _, slope in found], self.lookup) if found else []
        return [(k, self.site.source(leaf), value) for (k, leaf, _), value in zip(found, values, strict=True)]

    @cached_property
    def in_fields(self) -> Slopes:
        return self._slopes(True)

    @cached_property
    def in_unknowns(self) -> Slopes:
        return self._slopes(False)

    def curvatures(self, weight: Callable[[int], np.ndarray]) -> Curvatures:
        """The second derivatives of the sum of the expressions, each times its weight."""
        total: Curvatures = {}
        for k, expression in enumerate(self.expressions):
            found = [(first, *pair) for first, slope in self._moving(expression) for pair in self._moving(slope)]
            values = values_of([curvature for _, _, curvature in found], self.lookup)
            weights = weight(k) if found else 0.0
            for (first, second, _), value in zip(found, values, strict=True):
                key = self.site.source(first), self.site.source(second)
                total[key] = total.get(key, 0.0) + weights * value
        return total


def _pushed(slopes: Sequence[tuple[Any, Link, Any]], tangents: Variables) -> dict[Any, np.ndarray]:
    """The sum of slope * tangent for each first entry."""
    moved = {link: link.push(tangents) for link in dict.fromkeys(link for _, link, _ in slopes)}
    totals: dict[Any, np.ndarray] = {}
    for key, link, slope in slopes:
        change = slope * moved[link]
        totals[key] = totals[key] + change if key in totals else change
    return totals


def _pull(slopes: Slopes, weight: Callable[[int], np.ndarray], totals: Variables) -> None:
    weights = {k: weight(k) for k in dict.fromkeys(k for k, _, _ in slopes)}
    sums: dict[Link, np.ndarray] = {}
    for k, link, slope in slopes:
        sums[link] = sums[link] + slope * weights[k] if link in sums else slope * weights[k]
    for link, values in sums.items():
        link.pull(values, totals)


class Solution(NamedTuple):
    """A system's trajectory at one latent vector, with the factors if the solve has left them."""

    equations: Equations
    trajectory: np.ndarray
    sweep: Sweep | None


class _LinearizedSystem:
    """The tangent and adjoint equations of one system."""

    def __init__(self, solution: Solution) -> None:
        self.system = solution.equations.system
        variables = solution.equations.values | self.system.variables(solution.trajectory)
        self.sweep = solution.sweep or solution.equations.sweeper(variables)
        pairs = zip(self.system.assembly.parts, self.system.sites, strict=True)
        self.terms = [(part, _Pointwise(site, part.expressions, variables)) for part, site in pairs]

    def tangent(self, moved: Variables, lanes: int) -> np.ndarray:
        """Return the change of the trajectory under a change of the unknowns."""
        right = aligned(self.system.stages, self.system.assembly.dofs, lanes, fill=0.0)
        for part, local in self.terms:
            for index, values in _pushed(local.in_unknowns, moved).items():
                part.integrate(index, values, right.swapaxes(0, 1))
        return self.sweep(np.negative(right, out=right), False)

    def adjoint(self, totals: Variables, lanes: int) -> np.ndarray:
        """Pass the weights on the solution in `totals` on to the unknowns, and return the multipliers that do so."""
        right = self.system.gathered(totals, lanes)
        adjoint = np.ascontiguousarray(self.sweep(np.negative(right, out=right), True).swapaxes(0, 1))
        for part, local in self.terms:
            _pull(local.in_unknowns, partial(part.multiplier, adjoint=adjoint), totals)
        return adjoint

    def curvatures(self, adjoint: np.ndarray) -> list[Curvatures]:
        """Return the second derivatives of the equations, weighted by the multipliers."""
        return [local.curvatures(partial(part.multiplier, adjoint=adjoint)) for part, local in self.terms]


class Sensitivity:
    """Products with the Jacobian and the Hessian of some observations at one latent vector, a column."""

    def __init__(
        self, solutions: Sequence[Solution], readings: Sequence[Reading], prior: Prior, latent: np.ndarray
    ) -> None:
        self.latent, self.prior = latent[:, 0], prior
        self.systems = [_LinearizedSystem(solution) for solution in solutions]
        variables = dict(solutions[0].equations.values) if solutions else as_variables(prior, prior.flat(latent.T))
        for solution in solutions:
            variables |= solution.equations.system.by_block(solution.trajectory)
        ends = np.cumsum([0, *(reading.count for reading in readings)])
        self.rows = int(ends[-1])
        self.readings = [
            (slice(first, first + reading.count), _Pointwise(reading.site, [reading.expression], variables))
            for first, reading in zip(ends, readings, strict=False)
        ]

    def jvp(self, tangents: np.ndarray) -> np.ndarray:
        return self._observed(self._tangents(tangents)[0], tangents.shape[1])

    def vjp(self, weights: np.ndarray) -> np.ndarray:
        totals: Variables = {}
        self._seed(weights, totals)
        for each in self.systems:
            each.adjoint(totals, weights.shape[1])
        return self.prior.vjp(self.latent, as_flat(self.prior, totals, weights.shape[1])).T

    def hessian(
        self, weights: np.ndarray, metric: Callable[[np.ndarray], np.ndarray]
    ) -> Callable[[np.ndarray], np.ndarray]:
        gradient: Variables = {}
        self._seed(weights, gradient)
        of_systems = [each.curvatures(each.adjoint(gradient, lanes=1)) for each in self.systems]
        of_readings = [local.curvatures([weights[rows, None]].__getitem__) for rows, local in self.readings]

        def product(tangents: np.ndarray) -> np.ndarray:
            moved, changes = self._tangents(tangents)
            lanes = tangents.shape[1]
            totals: Variables = {}
            self._seed(metric(self._observed(moved, lanes)), totals)
            _add_curvatures(of_readings, moved, totals)
            for each, curvatures, change in zip(self.systems, of_systems, changes, strict=True):
                _add_curvatures(curvatures, moved | each.system.variables(change), totals)
                each.adjoint(totals, lanes)
            through_prior = self.prior.hvp(self.latent, as_flat(self.prior, gradient, 1), tangents.T)
            return (self.prior.vjp(self.latent, as_flat(self.prior, totals, lanes)) + through_prior).T

        return product

    def _tangents(self, tangents: np.ndarray) -> tuple[Variables, list[np.ndarray]]:
        """The changes of all that observations read, and those of the systems' trajectories."""
        moved = as_variables(self.prior, self.prior.jvp(self.latent, tangents.T))
        changes = [each.tangent(moved, tangents.shape[1]) for each in self.systems]
        for each, change in zip(self.systems, changes, strict=True):
            moved |= each.system.by_block(change)
        return moved, changes

    def _observed(self, moved: Variables, lanes: int) -> np.ndarray:
        change = np.zeros((self.rows, lanes))
        for rows, local in self.readings:
            for values in _pushed([*local.in_fields, *local.in_unknowns], moved).values():
                change[rows] = values[:, 0]
        return change

    def _seed(self, weights: np.ndarray, totals: Variables) -> None:
        for rows, local in self.readings:
            _pull([*local.in_fields, *local.in_unknowns], [weights[rows, None]].__getitem__, totals)


def _add_curvatures(curvatures: Sequence[Curvatures], moved: Variables, totals: Variables) -> None:
    for each in curvatures:
        for link, values in _pushed([(*links, value) for links, value in each.items()], moved).items():
            link.pull(values, totals)
