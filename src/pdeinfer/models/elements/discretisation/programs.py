"""Expressions as straight-line programs, which a solver can run thousands of times at little cost."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from pdeinfer.models.elements.form.initial import InitialWeight
from pdeinfer.symbolic.algebra import apply
from pdeinfer.symbolic.calculus import children, nodes
from pdeinfer.symbolic.expression import Call, Expression, Field, Number


class _Steps:
    """From the values of `inputs` to those of `outputs`, through `calls`. A value is dropped after its last use."""

    def __init__(self, inputs: Sequence[Expression], calls: Sequence[Call], outputs: Sequence[Expression]) -> None:
        slots = {node: index for index, node in enumerate([*inputs, *calls])}
        self.outputs = [slots[output] for output in outputs]
        self.steps: list[tuple[str, list[int], list[int]]] = [
            (node.name, [slots[argument] for argument in node.arguments], []) for node in calls
        ]
        last_use = {slot: spent for _, arguments, spent in self.steps for slot in arguments}
        for slot in last_use.keys() - set(self.outputs):
            last_use[slot].append(slot)

    def __call__(self, values: list[Any]) -> list[Any]:
        for name, arguments, spent in self.steps:
            values.append(apply(name, [values[slot] for slot in arguments]))
            for slot in spent:
                values[slot] = None
        return [values[slot] for slot in self.outputs]


class Program:
    """Expanded expressions, of which what does not depend on the fields is prepared once for all Newton steps.

    The initial state's weight is left out of that: it would spread the initial state over all stages.
    """

    def __init__(self, expressions: Sequence[Expression]) -> None:
        moving: dict[Expression, None] = {}
        for node in nodes(*expressions):
            if isinstance(node, Field) or any(
                child in moving or isinstance(child, InitialWeight) for child in children(node)
            ):
                moving[node] = None
        calls = [node for node in moving if isinstance(node, Call)]
        used = [*(argument for node in calls for argument in node.arguments), *expressions]
        fixed = list(dict.fromkeys(node for node in used if node not in moving))
        self.fields = [node for node in moving if isinstance(node, Field)]
        self.prepared = len(fixed)
        self._symbols = [node for node in nodes(*fixed) if not isinstance(node, Call)]
        self._before = _Steps(self._symbols, [node for node in nodes(*fixed) if isinstance(node, Call)], fixed)
        self.dependent = _Steps([*fixed, *self.fields], calls, expressions)

    def prepare(self, lookup: Callable[[Any], Any]) -> list[Any]:
        """Return the values of the parts that do not depend on the fields."""
        return self._before([float(node.value) if isinstance(node, Number) else lookup(node) for node in self._symbols])

    def finish(self, prepared: Sequence[Any], fields: Sequence[Any]) -> list[Any]:
        """Return the expressions' values, from the prepared ones and those of `self.fields`."""
        return self.dependent([*prepared, *fields])


_program = lru_cache(maxsize=1024)(Program)


def values_of(expressions: Sequence[Expression], lookup: Callable[[Any], Any]) -> list[Any]:
    """Return the values of expanded expressions, given each symbol's."""
    program = _program(tuple(expressions))
    return program.finish(program.prepare(lookup), [lookup(field) for field in program.fields])
