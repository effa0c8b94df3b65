"""Exact derivatives of the discrete predictions y = o(U, p), where F(U, p) = 0 and A = dF/dU.

    tangent  A dU = -F_p dp,            J dp = o_U dU + o_p dp
    adjoint  A' l = -o_U' w,            J' w = o_p' w + F_p' l
    Hessian  c = (second derivatives of w . o + l . F) (dU, dp),  A' m = -c_U,  H dp = c_p + F_p' m

Every solve reuses the factors at the solution. Vectors are columns here, and the last axis of all other arrays.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pdeinfer.linalg.simd import LANES, aligned
from pdeinfer.linalg.sparse import add_through
from pdeinfer.models.elements.discretisation.assembly import Integral
from pdeinfer.models.elements.discretisation.coefficients import Coefficients, InterpolationOperator
from pdeinfer.models.elements.discretisation.programs import values_of
from pdeinfer.models.elements.parameters import Variables, as_flat, as_variables
from pdeinfer.models.elements.solvers.chord import Anchor
from pdeinfer.models.elements.solvers.system import DiscreteEquations, ObservationOperator, Sweep, System
from pdeinfer.posterior.prior.prior import Prior
from pdeinfer.posterior.prior.stencil import Stencil
from pdeinfer.symbolic.algebra import ZERO
from pdeinfer.symbolic.calculus import differentiate, nodes
from pdeinfer.symbolic.expression import Expression, Field, Function, Parameter

type Symbol = Field | Function | Parameter
# An expression's index, a symbol in it, and the derivative's values.
type Derivatives = list[tuple[int, InterpolationOperator, Any]]
type _Through = tuple[InterpolationOperator, Any, InterpolationOperator]
type Curvatures = tuple[list[_Through], int]  # with the number of cells

_EQUATIONS = "@equations"  # the key of a system's residuals or multipliers: (dofs, stages, batch)


@lru_cache(maxsize=4096)
def _derivatives(expression: Expression) -> list[tuple[Symbol, Expression]]:
    symbols = [node for node in nodes(expression) if isinstance(node, Field | Function | Parameter)]
    return [(leaf, derivative) for leaf in symbols if (derivative := differentiate(expression, leaf)) != ZERO]


class _Pointwise:
    """The derivatives of some expressions at their points, in the symbols that the latent vector moves."""

    def __init__(self, coefficients: Coefficients, expressions: Sequence[Expression], variables: Variables) -> None:
        self.coefficients = coefficients
        self.expressions = [coefficients.differentiable(each) for each in expressions]
        self.lookup = partial(coefficients.value, variables=variables)

    def _moving(self, expression: Expression) -> list[tuple[Symbol, Expression]]:
        return [(leaf, derivative) for leaf, derivative in _derivatives(expression) if self.coefficients.moves(leaf)]

    def _first_derivatives(self, fields: bool) -> Derivatives:
        found = [(k, *pair) for k, each in enumerate(self.expressions) for pair in self._moving(each)]
        found = [entry for entry in found if isinstance(entry[1], Field) == fields]
        values = values_of([derivative for _, _, derivative in found], self.lookup) if found else []
        return [(k, self.coefficients.source(leaf), value) for (k, leaf, _), value in zip(found, values, strict=True)]

    @cached_property
    def in_fields(self) -> Derivatives:
        return self._first_derivatives(True)

    @cached_property
    def in_unknowns(self) -> Derivatives:
        return self._first_derivatives(False)

    def curvatures(self, weight: Callable[[int], np.ndarray]) -> Curvatures:
        """The second derivatives of the sum of the expressions, each times its weight."""
        total: dict[tuple[InterpolationOperator, InterpolationOperator], np.ndarray] = {}
        for k, expression in enumerate(self.expressions):
            found = [
                (first, *pair) for first, derivative in self._moving(expression) for pair in self._moving(derivative)
            ]
            values = values_of([curvature for _, _, curvature in found], self.lookup)
            weights = weight(k) if found else 0.0
            for (first, second, _), value in zip(found, values, strict=True):
                key = self.coefficients.source(first), self.coefficients.source(second)
                total[key] = total.get(key, 0.0) + weights * value
        return [(left, value, right) for (left, right), value in total.items()], self.coefficients.rule.shape[1]


def _jvp(derivatives: Sequence[tuple[Any, InterpolationOperator, Any]], tangents: Variables) -> dict[Any, np.ndarray]:
    """The sum of derivative * tangent for each first entry."""
    moved = {
        operator: operator.apply(tangents) for operator in dict.fromkeys(operator for _, operator, _ in derivatives)
    }
    totals: dict[Any, np.ndarray] = {}
    for key, operator, derivative in derivatives:
        change = derivative * moved[operator]
        totals[key] = totals[key] + change if key in totals else change
    return totals


def _add_vjp(derivatives: Derivatives, weight: Callable[[int], np.ndarray], totals: Variables) -> None:
    weights = {k: weight(k) for k in dict.fromkeys(k for k, _, _ in derivatives)}
    sums: dict[InterpolationOperator, np.ndarray] = {}
    for k, operator, derivative in derivatives:
        sums[operator] = sums[operator] + derivative * weights[k] if operator in sums else derivative * weights[k]
    for operator, values in sums.items():
        operator.add_transpose(values, totals)


def _add_through(term: _Through, cells: int, known: Variables, totals: Variables) -> None:
    """Add left' (weight * right) to `totals` in one pass. Both operators are plain, and the columns fill vectors."""
    left, weight, right = term
    if left.key not in totals:
        totals[left.key] = aligned(left.matrices[0].shape[1], left.shape[1], known[right.key].shape[-1], fill=0.0)
    weights = np.reshape(weight, np.shape(weight)[:2] or (1, 1))
    cells = cells if left.shape[0] % cells == 0 else 1  # assembled terms have none
    add_through(left.matrices[0], weights, right.matrices[0], known[right.key], totals[left.key], cells)


def _assembled(terms: Sequence[_Through]) -> list[_Through]:
    """Steady terms, summed over their points. That takes as long as fifty columns do, and makes each far cheaper."""
    sums: dict[tuple, Any] = {}
    rest = []
    for left, weight, right in terms:
        steady = left.shape == right.shape and left.shape[0] > left.shape[1] == 1 and np.shape(weight)[1:2] <= (1,)
        if steady and left.is_plain and right.is_plain:
            weights = sparse.diags_array(np.broadcast_to(np.ravel(weight), left.shape[0]))
            matrix, key = (weights @ right.matrices[0]).T.tocsr() @ left.matrices[0], (left.key, right.key)
            sums[key] = sums[key] + matrix if key in sums else matrix
        else:
            rest.append((left, weight, right))
    for (left_key, right_key), matrix in sums.items():
        shape, identity = (matrix.shape[0], 1), sparse.eye_array(matrix.shape[0], format="csr")
        left = InterpolationOperator(left_key, (matrix,), shape)
        rest.append((left, 1.0, InterpolationOperator(right_key, (identity,), shape)))
    return rest


def _merged(terms: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Matrices with a weight for each row, as one with the entries of all."""
    count, width = terms[0][0].shape
    if any(np.ptp(np.diff(matrix.indptr)) for matrix, _ in terms):
        return terms
    values = np.hstack([matrix.data.reshape(count, -1) * np.reshape(weight, (-1, 1)) for matrix, weight in terms])
    columns = np.hstack([matrix.indices.reshape(count, -1) for matrix, _ in terms])
    return [(Stencil(columns, values, width).matrix, 1.0)]


class SystemSolution(NamedTuple):
    """A system's trajectory at one latent vector, with the factors if the solve has left them."""

    equations: DiscreteEquations
    trajectory: np.ndarray
    sweep: Sweep | None
    anchor: Anchor | None = None  # from which to solve a draw nearby

    @staticmethod
    def at(anchor: Anchor) -> "SystemSolution":
        """Return the solution that an anchor holds. They share their factors, which are made when first needed."""
        trajectory = anchor.state.swapaxes(0, 1)
        return SystemSolution(anchor.stage.equations, trajectory, lambda *given: anchor.solver(*given), anchor)


class _LinearizedSystem:
    """The tangent and adjoint equations of one system."""

    def __init__(self, solution: SystemSolution) -> None:
        self.system = solution.equations.system
        variables = solution.equations.values | self.system.variables(solution.trajectory)
        self.sweep = solution.sweep or solution.equations.sweeper(variables)
        self.terms = [
            (integral, _Pointwise(coefficients, integral.expressions, variables))
            for integral, coefficients in solution.equations.terms
        ]

    @cached_property
    def _in_one_pass(self) -> list[tuple[list[_Through], Derivatives]]:
        """For each integral, the terms of F_p that blocks of columns take in one pass, and the rest."""
        found = []
        for integral, local in self.terms:
            terms: dict[InterpolationOperator, list[tuple[Any, Any]]] = defaultdict(list)
            rest = []
            for k, operator, slope in local.in_unknowns:
                test = integral.test_matrix(k) if self.system.scheme.steady and operator.is_plain else None
                if test is None or not test.shape[0] == operator.shape[0] > 1:
                    rest.append((k, operator, slope))
                else:
                    terms[operator].append((test, slope))
            through = [
                (InterpolationOperator(_EQUATIONS, (test,), (integral.rule.count, self.system.stages)), slope, operator)
                for operator, own in terms.items()
                for test, slope in (_merged(own) if self.system.stages == 1 and len(own) > 2 else own)
            ]
            found.append((through, rest))
        return found

    def assemble(self) -> None:
        """Prepare for many blocks of columns."""
        self._in_one_pass = [(_assembled(through), rest) for through, rest in self._in_one_pass]

    def _terms(self, batch: int) -> Iterator[tuple[Integral, list[_Through], Derivatives]]:
        for index, (integral, local) in enumerate(self.terms):
            yield (integral, [], local.in_unknowns) if batch % LANES else (integral, *self._in_one_pass[index])

    def tangent(self, moved: Variables, batch: int) -> np.ndarray:
        """Return the change of the trajectory under a change of the unknowns."""
        right = aligned(self.system.stages, self.system.assembly.dofs, batch, fill=0.0)
        for integral, through, rest in self._terms(batch):
            for term in through:
                _add_through(term, integral.rule.shape[1], moved, {_EQUATIONS: right.swapaxes(0, 1)})
            for index, values in _jvp(rest, moved).items():
                integral.integrate(index, values, right.swapaxes(0, 1))
        return self.sweep(np.negative(right, out=right), False)

    def adjoint(self, totals: Variables, batch: int) -> np.ndarray:
        """Pass the weights on the solution in `totals` on to the unknowns, and return the multipliers that do so."""
        right = self.system.gathered(totals, batch)
        adjoint = np.ascontiguousarray(self.sweep(np.negative(right, out=right), True).swapaxes(0, 1))
        for integral, through, rest in self._terms(batch):
            for term in through:
                _add_through(term[::-1], integral.rule.shape[1], {_EQUATIONS: adjoint}, totals)
            _add_vjp(rest, partial(integral.multiplier, adjoint=adjoint), totals)
        return adjoint

    def curvatures(self, adjoint: np.ndarray) -> list[Curvatures]:
        """Return the second derivatives of the equations, weighted by the multipliers."""
        return [local.curvatures(partial(integral.multiplier, adjoint=adjoint)) for integral, local in self.terms]


class DiscreteAdjoint:
    """Products with the Jacobian and the Hessian of some observations at one latent vector, a column."""

    def __init__(
        self,
        solutions: Sequence[SystemSolution],
        observations: Sequence[ObservationOperator],
        prior: Prior,
        latent: np.ndarray,
    ) -> None:
        self.latent = latent[:, 0]
        self.prior = prior
        self.systems = [_LinearizedSystem(solution) for solution in solutions]
        variables = dict(solutions[0].equations.values) if solutions else as_variables(prior, prior.flat(latent.T))
        for solution in solutions:
            variables |= solution.equations.system.by_block(solution.trajectory)
        self.operands = []
        for operand in dict.fromkeys(each for observation in observations for each in observation.operands):
            variables[operand.key] = operand.values(variables, batch=1)
            self.operands.append(
                (operand, _Pointwise(operand.coefficients.at(variables), [operand.expression], variables))
            )
        ends = np.cumsum([0, *(observation.count for observation in observations)])
        self.rows = int(ends[-1])
        self.observations = [
            (
                slice(first, first + observation.count),
                _Pointwise(observation.coefficients.at(variables), [observation.expression], variables),
            )
            for first, observation in zip(ends, observations, strict=False)
        ]

    def jvp(self, tangents: np.ndarray) -> np.ndarray:
        """Return the Jacobian-vector products (JVP), by one tangent solve for each column."""
        return self._observed(self._tangents(tangents)[0], tangents.shape[1])

    def vjp(self, weights: np.ndarray) -> np.ndarray:
        """Return the vector-Jacobian products (VJP), by one adjoint solve for each column."""
        totals: Variables = {}
        self._seed(weights, totals)
        self._adjoints(totals, weights.shape[1])
        return self.prior.vjp(self.latent, as_flat(self.prior, totals, weights.shape[1])).T

    def multipliers(self, weights: np.ndarray) -> list[np.ndarray]:
        """Return each system's adjoint solution (dofs, stages, batch) for a weighted sum of the rows."""
        totals: Variables = {}
        self._seed(weights, totals)
        return self._adjoints(totals, weights.shape[1])

    def hessian(
        self, weights: np.ndarray, metric: Callable[[np.ndarray], np.ndarray]
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Return the Hessian-vector product (HVP) that `Linearization.hessian` describes, as a function of columns."""
        gradient: Variables = {}
        lock = threading.Lock()
        seeds = self._seed(weights, gradient)
        of_systems = [*map(_LinearizedSystem.curvatures, self.systems, self._adjoints(gradient, batch=1))]
        of_observations = [local.curvatures([weights[rows, None]].__getitem__) for rows, local in self.observations]
        of_observations += [local.curvatures([seed].__getitem__) for local, seed in seeds]

        @cache
        def assembled() -> list[list[Curvatures]]:
            for each in self.systems:
                each.assemble()
            return [[(_assembled(terms), cells) for terms, cells in each] for each in of_systems]

        def product(tangents: np.ndarray) -> np.ndarray:
            with lock:
                by_system = of_systems if (batch := tangents.shape[1]) % LANES else assembled()
            moved, changes = self._tangents(tangents)
            totals: Variables = {}
            _add_curvatures(of_observations, moved, totals)
            self._seed(metric(self._observed(moved, batch)), totals)
            for each, curvatures in zip(self.systems[::-1], by_system[::-1], strict=True):
                _add_curvatures(curvatures, moved | each.system.variables(changes[each.system]), totals)
                each.adjoint(totals, batch)
            through_prior = self.prior.hvp(self.latent, as_flat(self.prior, gradient, 1), tangents.T)
            return (self.prior.vjp(self.latent, as_flat(self.prior, totals, batch)) + through_prior).T

        return product

    def _adjoints(self, totals: Variables, batch: int) -> list[np.ndarray]:
        """The last system comes first, as it passes weights on to those upstream."""
        return [each.adjoint(totals, batch) for each in self.systems[::-1]][::-1]

    def _tangents(self, tangents: np.ndarray) -> tuple[Variables, dict[System, np.ndarray]]:
        """The changes of all that observations read, and those of the systems' trajectories."""
        moved = as_variables(self.prior, self.prior.jvp(self.latent, tangents.T))
        changes: dict[System, np.ndarray] = {}
        for each in self.systems:
            moved |= each.system.given(changes)
            changes[each.system] = each.tangent(moved, tangents.shape[1])
            moved |= each.system.by_block(changes[each.system])
        for operand, local in self.operands:
            found = _jvp([*local.in_fields, *local.in_unknowns], moved)
            moved[operand.key] = np.broadcast_to(found.get(0, 0.0), (*operand.shape, tangents.shape[1]))
        return moved, changes

    def _observed(self, moved: Variables, batch: int) -> np.ndarray:
        change = np.zeros((self.rows, batch))
        for rows, local in self.observations:
            for values in _jvp([*local.in_fields, *local.in_unknowns], moved).values():
                change[rows] = values[:, 0]
        return change

    def _seed(self, weights: np.ndarray, totals: Variables) -> list[tuple[_Pointwise, np.ndarray]]:
        """Pass the rows' weights on to the solutions and the unknowns. Returns those that the operands get."""
        for rows, local in self.observations:
            _add_vjp([*local.in_fields, *local.in_unknowns], [weights[rows, None]].__getitem__, totals)
        seeds = []
        for operand, local in reversed(self.operands):
            if operand.key in totals:
                seeds.append((local, totals.pop(operand.key)))
                _add_vjp([*local.in_fields, *local.in_unknowns], [seeds[-1][1]].__getitem__, totals)
        return seeds


def _add_curvatures(curvatures: Sequence[Curvatures], moved: Variables, totals: Variables) -> None:
    for terms, cells in curvatures:
        rest = []
        for left, value, right in terms:
            plain = left.is_plain and right.is_plain and left.shape[0] == right.shape[0] >= 2
            if plain and moved[right.key].shape[-1] % LANES == 0:
                _add_through((left, value, right), cells, moved, totals)
            else:
                rest.append((left, right, value))
        for operator, values in _jvp(rest, moved).items():
            operator.add_transpose(values, totals)
