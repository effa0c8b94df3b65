"""The value of each symbol at a patch's points, as an array (points, stages, lanes) with 1 where it does not vary."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from pdeinfer.linalg.sparse import times
from pdeinfer.models.elements.discretisation.esdirk import Timeline
from pdeinfer.models.elements.discretisation.quadrature import Patch
from pdeinfer.models.elements.form.initial import weight_of_start
from pdeinfer.models.elements.form.structure import in_space
from pdeinfer.models.elements.form.weak import Form
from pdeinfer.models.elements.parameters import Variables
from pdeinfer.posterior.prior.prior import SCALARS, Prior
from pdeinfer.symbolic.binding import Binding
from pdeinfer.symbolic.expression import Field, Function, Leaf, Normal, Parameter

# The solution's keys among the variables: (dofs, stages, lanes) twice, and (stages * dofs, 1, lanes).
STATES, RATES, TRAJECTORY = "@states", "@rates", "@trajectory"
_ORDERS = {weight_of_start(order): order for order in range(5)}


@dataclass(frozen=True, eq=False)
class Link:
    """The linear map from one of the variables to a symbol's values: `matrices`, applied in turn."""

    key: str
    matrices: tuple[sparse.csr_array, ...]
    shape: tuple[int, int]  # points and stages

    @cached_property
    def _transposes(self) -> list[Any]:
        return [matrix.T for matrix in reversed(self.matrices)]

    def push(self, variables: Variables) -> np.ndarray:
        source = variables[self.key]
        values = source.reshape(len(source), -1)
        for matrix in self.matrices:
            values = times(matrix, values)
        return values.reshape(self.shape[0], -1, source.shape[-1])

    def pull(self, weights: np.ndarray, totals: Variables) -> None:
        """Add the transpose's image to `totals`."""
        lanes = weights.shape[-1]
        for axis in (1, 0):
            if self.shape[axis] < weights.shape[axis]:
                weights = weights.sum(axis=axis, keepdims=True)
        values: np.ndarray = weights.reshape(self.matrices[-1].shape[0], -1)
        for matrix in self._transposes:
            values = times(matrix, values)
        values = values.reshape(len(values), -1, lanes)
        if self.key in totals:
            values += totals[self.key]
        totals[self.key] = values


class Site(ABC):
    def __init__(self, patch: Patch, moments: np.ndarray, form: Form, prior: Prior, dofs: int) -> None:
        """`moments` are shaped (1, stages) or (points, 1)."""
        self.patch, self.form, self.prior, self.dofs = patch, form, prior, dofs
        places = patch.coordinates.reshape(patch.count, len(patch.axes))
        self.coordinates = {axis: places[:, k, None] for k, axis in enumerate(patch.axes)} | {"t": moments}
        self._sources: dict[Leaf, Any] = {}

    def source(self, leaf: Leaf) -> Any:
        """A `Link`, or the value of a symbol that is known."""
        if leaf not in self._sources:
            self._sources[leaf] = self._field(leaf) if isinstance(leaf, Field) else self._other(leaf)
        return self._sources[leaf]

    def moves(self, leaf: Field | Function | Parameter) -> bool:
        """With the latent vector."""
        return isinstance(leaf, Field) or leaf.name in self.prior.names or leaf.name in self.prior.functions

    def value(self, leaf: Leaf, variables: Variables) -> Any:
        source = self.source(leaf)
        return source.push(variables) if isinstance(source, Link) else source

    @abstractmethod
    def _field(self, leaf: Field) -> Link: ...

    @abstractmethod
    def _start(self, order: int) -> np.ndarray: ...

    def _in_space(self, leaf: Field) -> sparse.csr_array:
        fields = self.form.fields
        return self.patch.operator(in_space(leaf), fields.index(leaf.name), len(fields), self.dofs)

    def _other(self, leaf: Leaf) -> Any:
        names = self.prior.names
        if isinstance(leaf, Parameter) and leaf.name in names:
            return Link(SCALARS, (sparse.eye_array(1, len(names), k=names.index(leaf.name), format="csr"),), (1, 1))
        if isinstance(leaf, Function) and leaf.name in self.prior.functions:
            return self._function(leaf)
        if isinstance(leaf, Normal):
            assert self.patch.normals is not None
            return self.patch.flat(self.patch.normals[..., self.patch.axes.index(leaf.axis)])[:, None, None]
        if leaf in _ORDERS:
            return self._start(_ORDERS[leaf])[..., None]  # type: ignore[index]
        value = Binding(self.coordinates, self.form.statement.constants, self.form.statement.inputs)(leaf)
        return float(value) if isinstance(leaf, Parameter) else value[..., None]

    def _function(self, leaf: Function) -> Link:
        function = self.prior.functions[leaf.name]
        places = [self.coordinates[axis] for axis in function.axes]
        shape = np.broadcast_shapes((1, 1), *(each.shape for each in places))
        points = np.zeros((*shape, len(places)))
        for k, each in enumerate(places):
            points[..., k] = each
        cells = np.broadcast_to(self.patch.flat(self.patch.cells)[: shape[0], None], shape)
        matrix = function.stencil(points.reshape(cells.size, len(places)), leaf.axes, cells.ravel()).matrix
        return Link(leaf.name, (matrix,), (shape[0], shape[1]))


class StageSite(Site):
    """Each point of the patch at each stage."""

    def __init__(self, patch: Patch, timeline: Timeline, form: Form, prior: Prior, dofs: int) -> None:
        super().__init__(patch, timeline.times[None], form, prior, dofs)
        self.timeline = timeline

    def _field(self, leaf: Field) -> Link:
        key = RATES if "t" in leaf.axes else STATES
        return Link(key, (self._in_space(leaf),), (self.patch.count, self.timeline.size))

    def _start(self, order: int) -> np.ndarray:
        return self.timeline.start[None]


class ProbeSite(Site):
    """Each point of the patch at a time of its own."""

    def __init__(
        self, patch: Patch, moments: np.ndarray, timeline: Timeline, form: Form, prior: Prior, dofs: int
    ) -> None:
        super().__init__(patch, moments[:, None], form, prior, dofs)
        self.timeline = timeline
        self.times, self.moment = np.unique(moments, return_inverse=True)

    def _field(self, leaf: Field) -> Link:
        """Interpolate in time just the nodal values that are needed, and these in space."""
        across, shape = self._in_space(leaf), (self.patch.count, 1)
        if self.timeline.steady:
            return Link(TRAJECTORY, (across,), shape)
        moments = np.repeat(self.moment, np.diff(across.indptr))
        needed, columns = np.unique(moments * self.dofs + across.indices, return_inverse=True)
        weights = self.timeline.interpolation(self.times, leaf.axes.count("t"), leaf.name in self.form.start.inside)[0]
        along = weights[needed // self.dofs]
        places = along.indices.astype(int) * self.dofs + np.repeat(needed % self.dofs, np.diff(along.indptr))
        first = sparse.csr_array((along.data, places, along.indptr), (len(needed), self.timeline.size * self.dofs))
        second = sparse.csr_array((across.data, columns, across.indptr), (shape[0], len(needed)))
        return Link(TRAJECTORY, (first, second), shape)

    def _start(self, order: int) -> np.ndarray:
        return self.timeline.interpolation(self.times, order, True)[1][self.moment, None]
