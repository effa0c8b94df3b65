"""The places and times of jumps and point sources that depend on the unknowns, as expressions in those."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from pdeinfer.models.elements.form.structure import JUMPS, Unsupported, fields_in, unknowns_in, varies_along
from pdeinfer.problem.statement import Statement
from pdeinfer.symbolic.algebra import ZERO, call, divide, negative, subtract
from pdeinfer.symbolic.calculus import differentiate, nodes, substitute
from pdeinfer.symbolic.expression import Call, Coordinate, Expression, Function, Number

_COMPARISONS = ("less", "less_equal", "greater", "greater_equal")
_INNER = Coordinate("@inner")


def moving_places(
    integrands: Sequence[Expression], points: Iterable[tuple[Expression, ...]], statement: Statement
) -> dict[str, list[Expression]]:
    """Return the places along each axis. Raises `Unsupported` for one that no mesh line can follow."""
    places: dict[str, list[Expression]] = defaultdict(list)
    on_lines = [name for name in statement.domain.names if name == "t" or not statement.domain.mesh]
    for point in points:
        for axis, place in zip(statement.domain.names, point, strict=False):
            if moving := unknowns_in(place, statement):
                if axis not in on_lines or varies_along(place, statement):
                    raise Unsupported(
                        f"a point source lies at the unknown {moving[0]} in a mesh; a narrow Gaussian can stand for it"
                    )
                places[axis].append(place)
    for node in _switches(integrands):
        if varies_along(node, statement) and unknowns_in(node, statement):
            level = subtract(*node.arguments) if node.name in _COMPARISONS else node.arguments[0]
            found = roots(level, statement) if node.name in (*_COMPARISONS, "sign") else None
            if found is None or found[0] not in on_lines:
                raise Unsupported(
                    f"a term switches where the unknown {unknowns_in(node, statement)[0]} says, and not at one time "
                    "or along one axis of a box; a steep tanh can stand for it"
                )
            places[found[0]] += found[1]
    for axis in sorted(places.keys() & oblique_axes(integrands, statement)):
        raise Unsupported(f"a place along {axis} is unknown, and another term switches on a curve that crosses {axis}")
    return places


def oblique_axes(integrands: Sequence[Expression], statement: Statement) -> set[str]:
    """Return the axes of jumps that depend on several. A mesh that moved along one would slide across them."""
    along = (varies_along(node, statement) for node in _switches(integrands))
    return set().union(*(axes for axes in along if len(axes) > 1))


def _switches(integrands: Sequence[Expression]) -> Iterator[Call]:
    for node in nodes(*integrands):
        if (
            isinstance(node, Call)
            and node.name in JUMPS
            and not node.name.startswith("logical")
            and not fields_in(node)
        ):
            yield node


def roots(expression: Expression, statement: Statement, linear: bool = False) -> tuple[str, list[Expression]] | None:
    """Return the one axis along which an expression varies and where it vanishes, if a formula gives that."""
    axes = varies_along(expression, statement)
    if len(axes) != 1 or any(isinstance(node, Function) for node in nodes(expression)):
        return None
    found = _solutions(expression, ZERO, statement, linear)
    return (axes.pop(), found) if found else None


def _solutions(left: Expression, right: Expression, statement: Statement, linear: bool) -> list[Expression]:
    """Of left = right, where `left` is linear in the coordinate, or in a modulus or square that can be solved."""
    varying = [node for node in nodes(left) if varies_along(node, statement)]
    if any(isinstance(node, Call) and node.name in JUMPS for node in varying):
        return []
    for inner in varying[: 1 if linear else None]:
        slope = differentiate(substitute(left, {inner: _INNER}), _INNER)
        rest = substitute(left, {inner: ZERO})
        if slope == ZERO or varies_along(slope, statement) or varies_along(rest, statement):
            continue
        value = divide(subtract(right, rest), slope)
        match inner:
            case Coordinate():
                return [value]
            case Call("abs", (operand,)) | Call("power", (operand, Number(2))):
                size = value if inner.name == "abs" else call("sqrt", call("maximum", value, ZERO))
                return [root for end in (size, negative(size)) for root in _solutions(operand, end, statement, linear)]
    return []
