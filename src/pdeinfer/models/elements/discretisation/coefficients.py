"""The value of each symbol at some points, as an array (points, stages, batch) with 1 where it does not vary."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pdeinfer.linalg.sparse import times
from pdeinfer.models.elements.discretisation.esdirk import EsdirkScheme
from pdeinfer.models.elements.discretisation.programs import values_of
from pdeinfer.models.elements.discretisation.quadrature import QuadraturePoints, at_nodes, at_points
from pdeinfer.models.elements.discretisation.spaces import FunctionSpace
from pdeinfer.models.elements.form.blocks import OWN_POINT, ByCase, OnSides
from pdeinfer.models.elements.form.initial import InitialWeight
from pdeinfer.models.elements.form.structure import in_space
from pdeinfer.models.elements.form.weak import Form
from pdeinfer.models.elements.parameters import Variables
from pdeinfer.posterior.prior.prior import SCALARS, Prior
from pdeinfer.problem.statement import Side
from pdeinfer.symbolic.binding import Binding
from pdeinfer.symbolic.expression import Field, Function, Leaf, Normal, Parameter

STATES, RATES = "@states", "@rates"  # the keys of a system's solution among the variables: (dofs, stages, batch)


def trajectory_key(block: tuple[str, ...]) -> str:
    """Return the key of a block's solution among the variables, shaped (stages * dofs, 1, batch)."""
    return f"@trajectory of {block[0]}"


class BlockGrid(NamedTuple):
    """Where the fields of one block are discretised."""

    fields: tuple[str, ...]
    space: FunctionSpace
    scheme: EsdirkScheme


@dataclass(frozen=True, eq=False)
class InterpolationOperator:
    """The linear map from one of the variables to a symbol's values: `matrices`, applied in turn."""

    key: str
    matrices: tuple[sparse.csr_array, ...]
    shape: tuple[int, int]  # points and stages

    @cached_property
    def _transposes(self) -> list[Any]:
        return [matrix.T for matrix in reversed(self.matrices)]

    def apply(self, variables: Variables) -> np.ndarray:
        """Return the symbol's values (points, stages, batch)."""
        source = variables[self.key]
        values = source.reshape(len(source), -1)
        for matrix in self.matrices:
            values = times(matrix, values)
        return values.reshape(self.shape[0], -1, source.shape[-1])

    def add_transpose(self, weights: np.ndarray, totals: Variables) -> None:
        """Add the transpose's image to `totals`."""
        batch = weights.shape[-1]
        for axis in (1, 0):
            if self.shape[axis] < weights.shape[axis]:
                weights = weights.sum(axis=axis, keepdims=True)
        values: np.ndarray = weights.reshape(self.matrices[-1].shape[0], -1)
        for matrix in self._transposes:
            values = times(matrix, values)
        values = values.reshape(len(values), -1, batch)
        if self.key in totals:
            values += totals[self.key]
        totals[self.key] = values


class Coefficients(ABC):
    """The values of symbols at some points, or the interpolation operators that give them."""

    def __init__(self, rule: QuadraturePoints, moments: np.ndarray, form: Form, prior: Prior) -> None:
        """`moments` are shaped (1, stages) or (points, 1)."""
        self.rule, self.form, self.prior = rule, form, prior
        places = rule.coordinates.reshape(rule.count, len(rule.axes))
        self.coordinates = {axis: places[:, k, None] for k, axis in enumerate(rule.axes)} | {"t": moments}
        self._sources: dict[Leaf, Any] = {}

    def source(self, leaf: Leaf) -> Any:
        """Return a symbol's interpolation operator, or its value if that is known."""
        if leaf not in self._sources:
            self._sources[leaf] = self._field(leaf) if isinstance(leaf, Field) else self._other(leaf)
        return self._sources[leaf]

    def moves(self, leaf: Field | Function | Parameter) -> bool:
        """Return whether the symbol depends on the latent vector."""
        if isinstance(leaf, ByCase):
            return isinstance(first := leaf.options[0], Parameter) and self.moves(first)
        return isinstance(leaf, Field) or leaf.name in self.prior.names or leaf.name in self.prior.functions

    def value(self, leaf: Leaf, variables: Variables) -> Any:
        """Return a symbol's value under these variables."""
        source = self.source(leaf)
        return source.apply(variables) if isinstance(source, InterpolationOperator) else source

    @abstractmethod
    def _field(self, leaf: Field) -> InterpolationOperator: ...

    @abstractmethod
    def _initial_weight(self, weight: InitialWeight) -> np.ndarray: ...

    def _scalars(self, names: list[str], repeats: int = 1) -> InterpolationOperator:
        """Each of some scalar unknowns in turn, for so many stages."""
        indices = np.repeat([self.prior.names.index(name) for name in names], repeats)
        return InterpolationOperator(
            SCALARS, (sparse.eye_array(len(self.prior.names), format="csr")[indices],), (1, len(indices))
        )

    def _other(self, leaf: Leaf) -> Any:
        if isinstance(leaf, Parameter) and leaf.name in self.prior.names:
            return self._scalars([leaf.name])
        if isinstance(leaf, Function) and leaf.name in self.prior.functions:
            return self._function(leaf)
        if isinstance(leaf, Normal):
            assert self.rule.normals is not None
            return self.rule.flat(self.rule.normals[..., self.rule.axes.index(leaf.axis)])[:, None, None]
        if isinstance(leaf, InitialWeight):
            return self._initial_weight(leaf)[..., None]
        value = Binding(self.coordinates, self.form.statement.constants, self.form.statement.inputs)(leaf)
        return float(value) if isinstance(leaf, Parameter) else value[..., None]

    def _function(self, leaf: Function) -> InterpolationOperator:
        function = self.prior.functions[leaf.name]
        places = [self.coordinates[axis] for axis in function.axes]
        shape = np.broadcast_shapes((1, 1), *(each.shape for each in places))
        points = np.zeros((*shape, len(places)))
        for k, each in enumerate(places):
            points[..., k] = each
        cells = np.broadcast_to(self.rule.flat(self.rule.cells)[: shape[0], None], shape)
        matrix = function.stencil(points.reshape(cells.size, len(places)), leaf.axes, cells.ravel()).matrix
        return InterpolationOperator(leaf.name, (matrix,), (shape[0], shape[1]))


class StageCoefficients(Coefficients):
    """At each quadrature point and each stage, for one load case after another."""

    def __init__(self, rule: QuadraturePoints, grid: BlockGrid, form: Form, prior: Prior, cases: int = 1) -> None:
        super().__init__(rule, np.tile(grid.scheme.times, cases)[None], form, prior)
        self.grid, self.cases = grid, cases

    def _field(self, leaf: Field) -> InterpolationOperator:
        key = RATES if "t" in leaf.axes else STATES
        shape = self.rule.count, self.cases * self.grid.scheme.size
        return InterpolationOperator(key, (_across(self.rule, self.grid, leaf),), shape)

    def _initial_weight(self, weight: InitialWeight) -> np.ndarray:
        return np.tile(self.grid.scheme.initial_weights, self.cases)[None]

    def _other(self, leaf: Leaf) -> Any:
        stages, space = self.grid.scheme.size, self.grid.space
        if isinstance(leaf, ByCase) and self.moves(leaf):
            return self._scalars([each.name for each in leaf.options if isinstance(each, Parameter)], repeats=stages)
        if isinstance(leaf, ByCase):
            one_case = StageCoefficients(self.rule, self.grid, self.form, self.prior)
            by_case = values_of(leaf.options, partial(one_case.value, variables={}))
        elif isinstance(leaf, OnSides):
            nodes = [at_nodes(space, sides, taken=np.zeros(space.size, bool)).nodes for sides in leaf.sides]
            by_case = [np.isin(self.rule.nodes, each)[..., None] for each in nodes]
        elif leaf == OWN_POINT:
            by_case = list(np.eye(self.cases)[..., None, None])
        else:
            return super()._other(leaf)
        return np.concatenate(np.broadcast_arrays(np.zeros((1, stages, 1)), *by_case)[1:], axis=1, dtype=float)


class ObservedCoefficients(Coefficients):
    """Points in space and time, at which the fields of several blocks may be read."""

    def __init__(
        self, points: np.ndarray, side: Side | None, grids: Mapping[str, BlockGrid], form: Form, prior: Prior
    ) -> None:
        """`grids` has that of each field that is read, and at least one."""
        spaces = dict.fromkeys(grid.space for grid in grids.values())
        self.rules = {space: at_points(space, points[:, : len(space.axes)], side) for space in spaces}
        moments = points[:, -1] if "t" in form.statement.domain.names else np.zeros(len(points))
        super().__init__(next(iter(self.rules.values())), moments[:, None], form, prior)
        self.grids = grids
        self.times, self.moment = np.unique(moments, return_inverse=True)

    def _field(self, leaf: Field) -> InterpolationOperator:
        """Interpolate in time just the nodal values that are needed, and these in space."""
        grid = self.grids[leaf.name]
        across = _across(self.rules[grid.space], grid, leaf)
        key = trajectory_key(grid.fields)
        count, dofs = across.shape
        if grid.scheme.steady:
            return InterpolationOperator(key, (across,), (count, 1))
        moments = np.repeat(self.moment, np.diff(across.indptr))
        needed, columns = np.unique(moments * dofs + across.indices, return_inverse=True)
        weights = grid.scheme.interpolation(self.times, leaf.axes.count("t"), leaf.name in self.form.initial.inside)[0]
        along = weights[needed // dofs]
        places = along.indices.astype(int) * dofs + np.repeat(needed % dofs, np.diff(along.indptr))
        first = sparse.csr_array((along.data, places, along.indptr), (len(needed), grid.scheme.size * dofs))
        second = sparse.csr_array((across.data, columns, across.indptr), (count, len(needed)))
        return InterpolationOperator(key, (first, second), (count, 1))

    def _initial_weight(self, weight: InitialWeight) -> np.ndarray:
        return self.grids[weight.name].scheme.interpolation(self.times, weight.order, True)[1][self.moment, None]


def _across(rule: QuadraturePoints, grid: BlockGrid, leaf: Field) -> sparse.csr_array:
    components = len(grid.fields)
    return rule.operator(in_space(leaf), grid.fields.index(leaf.name), components, components * grid.space.size)
