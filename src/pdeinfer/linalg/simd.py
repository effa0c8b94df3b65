"""SIMD vectors: their LLVM instructions, and a Numba type with which one kernel serves a number or `LANES` numbers.

An array with two axes holds numbers. One with a third axis holds draws, of which `LANES` are taken from `lane` on.
"""

import math
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

VECTOR_BYTES = 64
LANES = VECTOR_BYTES // 8
_DOUBLES, _LANE = ir.VectorType(ir.DoubleType(), LANES), ir.IntType(32)


def aligned(*shape: int, fill: np.ndarray | float | None = None) -> np.ndarray:
    """An array in which no vector straddles two cache lines."""
    room = np.empty(math.prod(shape) + LANES)
    first = -room.ctypes.data // 8 % LANES
    array = room[first : first + len(room) - LANES].reshape(shape)
    if fill is not None:
        array[...] = fill
    return array


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, picks: Any) -> ir.Value:
    """The vector of the lanes `picks`, counted through both vectors."""
    return builder.shuffle_vector(first, second, ir.VectorType(_LANE, len(picks))(list(map(_LANE, picks))))


def broadcast(builder: ir.IRBuilder, value: ir.Value, kind: ir.Type) -> ir.Value:
    """The value as one of this type: a number goes into every lane."""
    if value.type == kind:
        return value
    vector = builder.insert_element(kind(None), value, _LANE(0))
    return shuffle(builder, vector, vector, [0] * kind.count)


def arithmetic(builder: ir.IRBuilder, name: str, kind: ir.Type, *operands: ir.Value) -> ir.Value:
    """The result of "add", "sub", "mul" or "div" on reals. LLVM may fuse a product with a sum."""
    return getattr(builder, "f" + name)(*(broadcast(builder, each, kind) for each in operands), flags=["contract"])


class _Lanes(types.Type):
    """The Numba type of `LANES` doubles. It has the four operations, also with a number, and `abs`."""


_lanes = _Lanes("Lanes")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _DOUBLES)


def _define(name: str, *operations: Any) -> None:
    pairs = [(_lanes, _lanes), (_lanes, types.float64), (types.float64, _lanes)]
    for operation in operations:
        type_callable(operation)(lambda _context: lambda a, b: _lanes if (a, b) in pairs else None)
        for pair in pairs:
            lower_builtin(operation, *pair)(lambda _c, builder, _s, both: arithmetic(builder, name, _DOUBLES, *both))


_define("add", operator.add, operator.iadd)
_define("sub", operator.sub, operator.isub)
_define("mul", operator.mul)
_define("div", operator.truediv)
type_callable(abs)(lambda _context: lambda value: _lanes if value == _lanes else None)


@lower_builtin(abs, _lanes)
def _absolute(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
    kind = ir.FunctionType(_DOUBLES, [_DOUBLES])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.fabs.v{LANES}f64"), arguments)


def _pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind = signature.args[0]
    indices = [context.cast(builder, arguments[k], signature.args[k], types.intp) for k in range(1, kind.ndim + 1)]
    array = context.make_array(kind)(context, builder, arguments[0])
    pointer = cgutils.get_item_pointer(context, builder, kind, array, indices)
    return builder.bitcast(pointer, _DOUBLES.as_pointer()) if kind.ndim == 3 else pointer


@intrinsic
def load(_typing: Any, array: Any, row: Any, column: Any, lane: Any) -> Any:
    """array[row, column], or array[row, column, lane : lane + LANES]."""
    kind = _lanes if array.ndim == 3 else types.float64
    return kind(array, row, column, lane), lambda *given: given[1].load(_pointer(*given), align=8)


@intrinsic
def store(_typing: Any, array: Any, row: Any, column: Any, lane: Any, value: Any) -> Any:
    """Write where `load` reads."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _pointer(context, builder, signature, arguments)
        builder.store(broadcast(builder, arguments[-1], pointer.type.pointee), pointer, align=8)

    return types.none(array, row, column, lane, value), emit


@intrinsic
def zero_like(_typing: Any, array: Any) -> Any:
    """Zero, of the type that `load` gives."""
    kind = _lanes if array.ndim == 3 else types.float64
    return kind(array), lambda context, _builder, _signature, _arguments: context.get_value_type(kind)(None)
