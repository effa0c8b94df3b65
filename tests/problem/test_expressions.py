import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import special

from pdeinfer.errors import InputError
from pdeinfer.problem.statement import Input
from pdeinfer.problem_file import Problem
from pdeinfer.symbolic.calculus import differentiate, evaluate, leaves, nodes
from pdeinfer.symbolic.expression import Call, Coordinate, Field, Number, Parameter
from pdeinfer.symbolic.inputs import interpolate

BOX = Problem(
    fields={"u": {}, "v": {"components": 2}},
    domain={"x": [0, 1], "y": [0, 1], "t": [0, 1]},
    constants={"lambda": 2, "E": 3, "gamma": 5, "η": 7, "w": [1, -1]},
)
CYLINDER = Problem(fields=["u"], domain={"r": [0, 1], "z": [0, 1]})
AT = {"x": 0.3, "y": 0.7, "t": 0.2, "r": 0.5, "z": 2.0} | dict(BOX.statement.constants)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("lambda*E^2+1", 19),
        ("-E^2", -9),
        ("2^3^-1", 2 ** (1 / 3)),
        ("2**3**2", 512),
        ("gamma - E - 1 + η", 8),
        ("12/E/2*gamma", 10),
        ("1e-1*pi \u2212 .5", 0.1 * math.pi - 0.5),
        ("where(0 < x <= 0.3 & (y > 1 | t < 1), 4, 6)", 4),
        ("max(x, y) + min(x, y) + abs(-t) + mod(7, E)", 2.2),
        ("erfc(x) + atan2(y, x) + ln(t)", special.erfc(0.3) + math.atan2(0.7, 0.3) + math.log(0.2)),
        ("lap(lap(x^4*y^2))", 24 * 0.49 + 48 * 0.09),
        ("div(x*grad(x*y))", 0.7),
        ("dot(w, grad(x*y))", 0.4),
        ("dot([y, x^2], grad([y, x^2]))[1]", 2 * 0.3 * 0.7),
        ("curl([y, x^2])", -0.4),
        ("div(grad([x^3, y^2]))[0]", 1.8),
        ("trace(transpose(grad([x*y, y]))) + norm([3, 4])", 6.7),
    ],
)
def test_values(value_of, text, expected):
    assert value_of(BOX.quantity(text)[0].expression, **AT) == pytest.approx(expected)


def test_cylindrical_operators(value_of):
    assert value_of(CYLINDER.quantity("lap(log(r) + r^2 + z^2)")[0].expression, **AT) == pytest.approx(6)
    assert value_of(CYLINDER.quantity("dr(r^2)")[0].expression, **AT) == pytest.approx(1)
    assert value_of(CYLINDER.quantity("lap([r^3, r^2])")[0].expression, **AT) == pytest.approx(8 * 0.5)


def test_the_normal_points_outward(value_of):
    slopes = [
        value_of(BOX.quantity("dn(2*x + 3*y)", on=side)[0].expression) for side in ("left", "right", "bottom", "top")
    ]
    assert slopes == [-2, 2, -3, 3]


UNARY = "sin cos tanh atan asinh abs erf erfc -".split()  # noqa: SIM905
BOUNDED = "tan asin acos atanh log log10 sqrt exp sinh cosh exp1".split()  # noqa: SIM905


def _grown(inner):
    return st.one_of(
        st.builds("{}({})".format, st.sampled_from(UNARY), inner),
        st.builds("{}(0.5 + sin({})/3)".format, st.sampled_from(BOUNDED), inner),
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner),
        st.builds("({} / acosh(3 + cos({})))".format, inner, inner),
        st.builds("(2 + sin({}))^tanh({})".format, inner, inner),
        st.builds("{}({}, 0.11 + {})".format, st.sampled_from(["min", "max", "atan2"]), inner, inner),
    )


@given(st.recursive(st.sampled_from(["x", "(x*y)", "1.3", "(x + t)"]), _grown, max_leaves=6))
def test_derivatives_match_differences(text):
    def at(text, x):
        return evaluate(BOX.quantity(text)[0].expression, lambda leaf: (AT | {"x": x})[leaf.name])

    difference = (at(text, 0.3 + 1e-6) - at(text, 0.3 - 1e-6)) / 2e-6
    assert at(f"dx({text})", 0.3) == pytest.approx(difference, rel=1e-5, abs=1e-6)


def test_a_field_s_derivatives_are_separate_symbols(value_of):
    expression = BOX.quantity("dx(u*dy(u))")[0].expression
    assert leaves(expression) == {Field("u"), Field("u", ("x",)), Field("u", ("y",)), Field("u", ("x", "y"))}
    assert differentiate(expression, Field("u", ("x", "y"))) == Field("u")


@pytest.mark.parametrize("xp", [np, jnp])
def test_single_precision_is_kept(xp):
    expression = BOX.quantity("sin(E)*u^2/3 + where(x < 1, sqrt(u), 0)")[0].expression
    with jax.enable_x64():
        value = evaluate(expression, lambda leaf: 3.0 if leaf.name == "E" else xp.ones(2, "float32"), xp)
    assert value.dtype == np.float32


def test_shared_subtrees_cost_nothing():
    define = {"a0": "sin(u)"} | {f"a{i}": f"a{i - 1}*sin(a{i - 1})" for i in range(1, 41)}
    problem = Problem(fields=["u"], domain={"x": [0, 1]}, define=define)
    expression = problem.quantity("dx(dx(a40))")[0].expression
    assert len(list(nodes(expression))) < 100
    assert np.isfinite(evaluate(expression, lambda leaf: 1.0))
    assert pickle.loads(pickle.dumps(expression)) is expression


def test_point_sources():
    def source(text):
        problem = BOX.replace(equations=[f"lap(u) = {text}"], constants=BOX.constants | {"E": 0.5})
        return problem.statement.equations[0].right

    assert source("delta(x - 0.2, E - y)") == Call("delta", (Number(0.2), Parameter("E")))
    assert source("delta(y - E)*delta(x - 0.2)") == source("delta(x - 0.2, y - E)")
    for text, message in [
        ("delta(x)", "each of x, y once"),
        ("delta(2*x, y)", "minus a position"),
        ("delta(x, y)^2", "factor"),
    ]:
        with pytest.raises(InputError, match=message):
            source(text)


def test_vector_equations_have_one_row_for_each_component():
    statement = BOX.replace(
        equations=["dt(v) = lap(v) - grad(u)"], boundary={"left": "v = [y, 0]", "all": "v = 0"}
    ).statement
    assert [each.name for each in statement.fields] == ["u", "v[0]", "v[1]"]
    assert [each.side and each.side.name for each in statement.equations[::2]] == [
        None,
        "left",
        "right",
        "bottom",
        "top",
    ]
    assert statement.equations[2].right == Coordinate("y")


def test_inputs_are_multilinear_inside_and_constant_beyond():
    x, t = np.array([0.0, 1, 3]), np.array([0.0, 2])
    known = Input(("x", "t"), (x, t), np.outer(1 + x, 2 + t))
    at = {"x": np.array([0.5, 2.0, 4.0]), "t": np.array([1.0, 0.5, 1.0]), "y": np.zeros(3)}
    np.testing.assert_allclose(interpolate(known, (), at), [4.5, 7.5, 12])
    np.testing.assert_allclose(interpolate(known, ("x",), at), [3, 2.5, 0])
    np.testing.assert_allclose(interpolate(known, ("y",), at), 0)


TOKENS = "u v x w E 0 2 1e308 ( ) ( ) [ ] , + - * / ^ < = & dx grad div dot where sin delta"


@given(st.lists(st.sampled_from(TOKENS.split()), max_size=9))
def test_any_text_is_read_or_refused(tokens):
    try:
        quantities = BOX.quantity(" ".join(tokens))
    except InputError as error:
        assert str(error)
    else:
        assert all(not isinstance(n, Number) or math.isfinite(n.value) for q in quantities for n in nodes(q.expression))
