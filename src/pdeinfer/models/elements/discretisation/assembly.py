"""Residual vectors and matrices from the values of the integrands and of their slopes at the quadrature points."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from scipy import sparse

from pdeinfer.errors import InputError
from pdeinfer.linalg.banded import Banded
from pdeinfer.linalg.sparse import times
from pdeinfer.linalg.storage import Storage
from pdeinfer.models.elements.discretisation import quadrature
from pdeinfer.models.elements.discretisation.programs import Program
from pdeinfer.models.elements.discretisation.spaces import Space
from pdeinfer.models.elements.form.breakpoints import position_of
from pdeinfer.models.elements.form.structure import fields_in, in_space, without
from pdeinfer.models.elements.form.weak import Form, Term
from pdeinfer.symbolic.algebra import ZERO
from pdeinfer.symbolic.calculus import differentiate
from pdeinfer.symbolic.expression import Field

_WIDEST_BAND = 24  # to either side of the diagonal
_MOST_BAND_ENTRIES = 3e7


class Part:
    """One term on one patch."""

    def __init__(self, term: Term, patch: quadrature.Patch, fields: Sequence[str], free: np.ndarray) -> None:
        """`free` says which equations the term enters."""
        self.term, self.patch, self.fields, self.free = term, patch, fields, free
        self.expressions = list(term.integrands.values())
        self.integrands = Program(self.expressions)
        slopes = {
            (test, trial): slope
            for test, integrand in term.integrands.items()
            for trial in fields_in(integrand)
            if (slope := differentiate(integrand, trial)) != ZERO
        }
        self.pairs, self.slope_expressions = list(slopes), list(slopes.values())
        self.slopes = Program(self.slope_expressions)
        self.loads = [without(each, fields_in(each)) for each in self.expressions]  # where all fields are zero
        self.is_loaded = any(load != ZERO for load in self.loads)
        self._test = cache(lambda index: _Test(list(term.integrands)[index], self))

    def integrate(self, index: int, values: Any, total: np.ndarray) -> None:
        """Add an integrand's integrals to `total`, shaped (dofs, stages, lanes)."""
        if isinstance(values, float) and not values:
            return
        test = self._test(index)
        if isinstance(values, float) or len(values) < self.patch.count:
            total[test.rows] += test.sums * values
        else:
            total[test.rows] += times(test.matrix, values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])

    def test_entries(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """(points, nodes of a cell): the equations that an integrand's values enter, and their weights there."""
        test, shape = self._test(index), (self.patch.count, -1)
        rows = np.arange(len(self.free))[test.rows][test.transpose.indices]
        return rows.reshape(shape), test.transpose.data.reshape(shape)

    def multiplier(self, index: int, adjoint: np.ndarray) -> np.ndarray:
        """The transpose of `integrate`."""
        test = self._test(index)
        return times(test.transpose, adjoint[test.rows].reshape(len(test.sums), -1)).reshape(-1, *adjoint.shape[1:])


class _Test:
    """Integrates values at a part's points against one kind of test function, into the equations `rows`."""

    def __init__(self, test: Field, part: Part) -> None:
        patch, count = part.patch, len(part.free)
        basis = patch.operator(test.axes, part.fields.index(test.name), len(part.fields), count)
        weights = np.repeat(patch.flat(patch.weights), patch.nodes.shape[1]) * part.free[basis.indices]
        self.rows: Any = slice(None)
        columns = basis.indices
        if 2 * patch.nodes.size < count:
            self.rows, columns = np.unique(columns, return_inverse=True)
            count = len(self.rows)
        self.transpose = sparse.csr_array((basis.data * weights, columns, basis.indptr), (patch.count, count))
        self.matrix = self.transpose.T
        self.sums = (self.matrix @ np.ones(patch.count))[:, None, None]


@dataclass(frozen=True)
class _Block:
    """The cell matrices that couple two fields in one part are `table @ (slopes * geometry)`."""

    part: int
    slopes: list[int]
    geometry: list[np.ndarray]  # each (points per cell, cells, 1, 1)
    table: np.ndarray  # (test node * trial node, slopes * points per cell)

    @property
    def entries(self) -> int:
        return len(self.table) * self.geometry[0].shape[1]


def _storage(space: Space, components: int, stages: int) -> Storage:
    coupled = (space.nodes[..., None] * components + np.arange(components)).reshape(len(space.nodes), -1)
    half = np.ptp(coupled, axis=1).max()
    if len(space.axes) < 2 or (half <= _WIDEST_BAND and 2 * half * coupled.max() * stages <= _MOST_BAND_ENTRIES):
        return Banded(coupled)
    from pdeinfer.linalg.multifrontal import Multifrontal  # compiles on import

    return Multifrontal(coupled, space.places)


class Assembly:
    """Node i carries field f at i * fields + f."""

    def __init__(self, form: Form, space: Space, stages: int) -> None:
        self.form, self.space, self.components = form, space, len(form.fields)
        self.dofs = space.size * self.components
        self.storage = _storage(space, self.components, stages)
        self.parts = self._parts()
        self.points = sum(part.patch.count for part in self.parts)
        self._plans = {rate: self._plan(rate) for rate in (False, True)}

    def _parts(self) -> list[Part]:
        fields, space = self.form.fields, self.space
        fixed, parts = np.zeros((space.size, self.components), bool), []
        for term in self.form.terms:
            if term.nodal:
                taken = fixed[:, fields.index(next(iter(term.integrands)).name)]
                patch = quadrature.at_nodes(space, term.sides, taken)
                taken[patch.nodes] = True
                parts.append(Part(term, patch, fields, np.ones(self.dofs, bool)))
        for term in self.form.terms:
            if not term.nodal:
                parts += [Part(term, patch, fields, ~fixed.ravel()) for patch in self._patches(term)]
        return [part for part in parts if part.patch.count]

    def _patches(self, term: Term) -> Iterator[quadrature.Patch]:
        if not term.points:
            yield from quadrature.on_sides(self.space, term.sides) if term.sides else [quadrature.interior(self.space)]
            return
        statement = self.form.statement
        positions = np.array([position_of(point, statement) for point in term.points])
        patch = quadrature.at_points(self.space, positions)
        low, high = np.transpose([(axis.low, axis.high) for axis in statement.domain.axes[: positions.shape[1]]])
        inside = ((low <= positions) & (positions <= high) & ~np.isnan(patch.reference[0])).all(axis=1)
        for position in positions[~inside | (patch.flat(patch.weights) == 0)]:
            raise InputError(f"the point source at {position.tolist()} lies outside the domain or on the axis r = 0")
        yield patch

    def _plan(self, rate: bool) -> tuple[list[_Block], Any]:
        """The blocks of dF/dU or of dF/dV, and the matrix that adds their entries into the storage."""
        blocks, positions, kept = [], [], []
        for index, part in enumerate(self.parts):
            grouped: dict[tuple[str, str], list[Any]] = defaultdict(list)
            for slope, (test, trial) in enumerate(part.pairs):
                if ("t" in trial.axes) == rate:
                    grouped[test.name, trial.name] += [(slope, *each) for each in _products(part.patch, test, trial)]
            for names, products in grouped.items():
                slopes, geometry, tables = map(list, zip(*products, strict=True))
                blocks.append(_Block(index, slopes, geometry, np.hstack(tables)))
                rows, columns = (part.patch.nodes.T * self.components + self.form.fields.index(name) for name in names)
                rows, columns = (each.ravel() for each in np.broadcast_arrays(rows[:, None], columns[None]))
                positions.append(self.storage.positions(rows, columns).astype(np.int32))
                kept.append(part.free[rows])
        if not blocks:
            return [], None
        used = np.concatenate(kept)
        entries = np.ones(used.sum()), np.concatenate(positions)[used], np.append(0, np.cumsum(used)).astype(np.int32)
        return blocks, sparse.csc_array(entries, shape=(self.storage.size, len(used)))

    def matrix(self, slopes: Sequence[Sequence[Any]], lanes: int, *, rate: bool) -> np.ndarray | None:
        """(storage, 1 or stages, lanes), from each part's slopes; None if it is zero."""
        blocks, scatter = self._plans[rate]
        if not blocks:
            return None
        used = [[slopes[block.part][index] for index in block.slopes] for block in blocks]
        stages = max((value.shape[1] for values in used for value in values if not isinstance(value, float)), default=1)
        local, first = np.empty((scatter.shape[1], stages * lanes)), 0
        for block, values in zip(blocks, used, strict=True):
            shape = block.geometry[0].shape[:2]
            weighted = np.empty((len(values), *shape, stages, lanes))
            for value, geometry, out in zip(values, block.geometry, weighted, strict=True):
                varies = not isinstance(value, float) and len(value) > 1
                np.multiply(value.reshape(*shape, *value.shape[1:]) if varies else value, geometry, out=out)
            out = local[first : first + block.entries].reshape(len(block.table), -1)
            np.matmul(block.table, weighted.reshape(block.table.shape[1], -1), out=out)
            first += block.entries
        return times(scatter, local).reshape(-1, stages, lanes)


def _products(patch: quadrature.Patch, test: Field, trial: Field) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for test_table, test_factor in patch.chain_rule(test.axes):
        for trial_table, trial_factor in patch.chain_rule(in_space(trial)):
            geometry = np.broadcast_to(patch.weights * test_factor * trial_factor, patch.shape)
            table = np.einsum("qi,qj->ijq", test_table[:, 0], trial_table[:, 0])
            yield geometry[..., None, None], table.reshape(-1, table.shape[-1])
