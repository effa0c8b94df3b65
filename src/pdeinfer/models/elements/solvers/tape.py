"""One stage's equations as sparse products and elementwise instructions on a single array of cells, for `march`.

The cells hold, in this order: the band's factors, the state, its rate, the fields at the quadrature points, the values
that are the same at every stage, those that are not (first of all the negated shift), and intermediate results.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pdeinfer.linalg.simd import LANES, aligned
from pdeinfer.models.elements.discretisation.assembly import Integral
from pdeinfer.models.elements.discretisation.coefficients import RATES
from pdeinfer.models.elements.discretisation.programs import Program
from pdeinfer.models.elements.solvers.march import OPERATIONS, march
from pdeinfer.models.elements.solvers.system import DiscreteEquations, System
from pdeinfer.symbolic.expression import Field

type Code = list[list[int]]

_MOST_FACTORS = 4  # an integer power up to this one is multiplied out
_WIDTH = 2**31 - 1  # of the matrices, which address cells that are not yet counted


class _Operand(NamedTuple):
    start: int
    length: int
    number: float | None = None


def can_march(system: System) -> bool:
    """Return whether the compiled march can solve a system."""
    programs = [
        program for integral in system.assembly.integrals for program in (integral.integrands, integral.derivatives)
    ]
    names = {name for program in programs for name, _, _ in program.dependent.steps}
    return system.assembly.storage.batched and names <= {"negative", *OPERATIONS}


def marcher(equations: DiscreteEquations, tolerance: float) -> Callable[[np.ndarray, np.ndarray], None]:
    """Return `march` as a function of the trajectory, with a batch of at least `LANES`, and of the stages reached."""
    system = equations.system
    batch = max(equations.batch, LANES)
    values: list[Any] = [-system.scheme.shifts[None, :, None], -1.0]
    for integral, coefficients in equations.terms:
        values += [
            *equations.prepared(integral.integrands, coefficients),
            *equations.prepared(integral.derivatives, coefficients),
        ]
    shapes = tuple(value if isinstance(value, float) else value.shape[:2] for value in values)
    tape = system.tapes.get(shapes) or system.tapes.setdefault(shapes, Tape(system, shapes))
    inputs, staged = np.empty((1, tape.constants, batch)), np.empty((system.scheme.size, tape.varying, batch))
    for value, (is_staged, rows) in zip(values, tape.rows, strict=True):
        (staged if is_staged else inputs)[:, rows] = value if isinstance(value, float) else value.swapaxes(0, 1)
    storage, dofs = system.assembly.storage, system.assembly.dofs
    cells, step, history = (aligned(1, count, LANES, fill=0.0) for count in (tape.size, dofs, dofs))
    work = (
        cells,
        step,
        history,
        aligned(2, storage.size, LANES),
        np.zeros((2, system.assembly.components, LANES)),
        np.zeros((2, LANES)),
    )
    active = min(equations.batch, LANES)
    fixed = inputs, staged, system.scheme.memory, tape.code, storage.band, work, active, tolerance
    return lambda trajectory, reached: march(trajectory, reached, *fixed)


class Tape:
    """The instructions and sparse matrices of one stage."""

    def __init__(self, system: System, shapes: Sequence[Any]) -> None:
        """`shapes` gives each prepared value's points and stages, or the number that it is."""
        assembly = system.assembly
        pairs = list(zip(system.assembly.integrals, system.coefficients, strict=True))
        self.size, self.storage = assembly.storage.size, assembly.storage
        state = self._reserve(2 * assembly.dofs).start
        fields = [
            {leaf: self._reserve(integral.rule.count) for leaf in integral.integrands.fields}
            for integral in assembly.integrals
        ]
        operators = [
            coefficients.source(leaf) for integral, coefficients in pairs for leaf in integral.integrands.fields
        ]
        readers = [
            _shifted(operator.matrices[0], state + assembly.dofs * (operator.key == RATES)) for operator in operators
        ]
        first_input = self.size
        self._inputs = iter(self._place(shapes))
        self.shift, self.minus_one = next(self._inputs), next(self._inputs)
        integrands: Code = []
        derivatives: Code = []
        residual, matrix = [], []
        for (integral, coefficients), own in zip(pairs, fields, strict=True):
            for index, result in enumerate(self._translate(integral.integrands, own, integrands)):
                rows, weights = integral.test_entries(index)
                residual.append((weights, rows, _cells(result, integral)))
            for pair, result in zip(
                integral.pairs, self._translate(integral.derivatives, own, derivatives), strict=True
            ):
                matrix.append(
                    self._matrix_entries(integral, pair, coefficients.source(pair[1]).matrices[0], result, derivatives)
                )
        self.code = (
            (state, first_input),
            _negated(sparse.vstack(readers, format="csr")),
            np.array(integrands, int).reshape(-1, 9),
            _negated(_summed(residual, assembly.dofs)),
            np.array(derivatives, int).reshape(-1, 9),
            _negated(_summed(matrix, self.storage.size)),
        )

    def _matrix_entries(
        self, integral: Integral, pair: tuple[Field, Field], basis: Any, derivative: _Operand, code: Code
    ) -> tuple:
        """The weights with which a derivative's cells enter the band, and their places there."""
        test, trial = pair
        rows, weights = (each[:, :, None] for each in integral.test_entries(list(integral.term.integrands).index(test)))
        columns, values = (each.reshape(len(rows), 1, -1) for each in (basis.indices, basis.data))
        if "t" in trial.axes:
            derivative = self._emit("multiply", [derivative, self.shift], code)
            values = -values
        return weights * values, self.storage.positions(rows, columns), _cells(derivative, integral)[..., None]

    def _reserve(self, length: int, number: float | None = None) -> _Operand:
        self.size += length
        return _Operand(self.size - length, length, number)

    def _place(self, shapes: Sequence[Any]) -> list[_Operand]:
        staged = [k == 0 or (not isinstance(shape, float) and shape[1] > 1) for k, shape in enumerate(shapes)]
        operands = {}
        rows = {}
        counts = []
        for kind in (False, True):
            first = self.size
            for k, shape in enumerate(shapes):
                if staged[k] == kind:
                    operands[k] = self._reserve(1, shape) if isinstance(shape, float) else self._reserve(shape[0])
                    rows[k] = kind, slice(operands[k].start - first, self.size - first)
            counts.append(self.size - first)
        self.constants, self.varying = counts
        self.rows = [rows[k] for k in range(len(shapes))]
        return [operands[k] for k in range(len(shapes))]

    def _translate(self, program: Program, fields: dict[Field, _Operand], code: Code) -> list[_Operand]:
        slots = [*(next(self._inputs) for _ in range(program.prepared)), *(fields[leaf] for leaf in program.fields)]
        for name, arguments, _ in program.dependent.steps:
            slots.append(self._emit(name, [slots[slot] for slot in arguments], code))
        return [slots[slot] for slot in program.dependent.outputs]

    def _emit(self, name: str, operands: list[_Operand], code: Code) -> _Operand:
        if name == "negative":
            name = "multiply"
            operands = [self.minus_one, *operands]
        if name == "power" and operands[1].number in range(2, _MOST_FACTORS + 1):
            result = operands[0]
            for _ in range(int(operands[1].number or 0) - 1):
                result = self._emit("multiply", [result, operands[0]], code)
            return result
        result = self._reserve(max(operand.length for operand in operands))
        sources = [each for operand in (operands * 3)[:3] for each in (operand.start, operand.length > 1)]
        code.append([OPERATIONS.index(name), result.start, result.length, *sources])
        return result


def _cells(operand: _Operand, integral: Integral) -> np.ndarray:
    return operand.start + np.arange(integral.rule.count)[:, None] * (operand.length > 1)


def _shifted(matrix: sparse.csr_array, offset: int) -> sparse.csr_array:
    return sparse.csr_array((matrix.data, matrix.indices + offset, matrix.indptr), (matrix.shape[0], _WIDTH))


def _summed(entries: Sequence[Sequence[np.ndarray]], count: int) -> sparse.csr_array:
    full = [np.broadcast_arrays(*each) for each in entries]
    values, rows, columns = (np.concatenate([each.ravel() for each in kind]) for kind in zip(*full, strict=True))
    matrix = sparse.csr_array((values, (rows, columns)), (count, _WIDTH))
    matrix.eliminate_zeros()
    return matrix


def _negated(matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return matrix.indptr.astype(np.uint32), matrix.indices.astype(np.uint32), -matrix.data
