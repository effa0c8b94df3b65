"""Narrow sources, pulses, layers and inclusions are found from the statement."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from pdeinfer import Problem
from pdeinfer.models import elements
from pdeinfer.symbolic.binding import Binding
from pdeinfer.symbolic.intervals import enclose

SQUARE = {"domain": {"x": [0, 1], "y": [0, 1]}, "boundary": {"all": "u = 0"}}
LINE = {"domain": {"x": [0, 1]}, "boundary": {"all": "u = 0"}}
DECAY = {"initial": ["u = 0"], "domain": {"t": [0, 100]}}
DISC = "-lap(u) = where((x - 0.37)^2 + (y - 0.55)^2 < R^2, 1/(pi*R^2), 0)"
FAR = np.array([[0.7, 0.3], [0.15, 0.8]])


def green(x, y, x0=0.37, y0=0.55):
    """Of the unit square, as a sine series along x."""
    n = np.pi * np.arange(1, 100)[:, None]
    across = np.sinh(n * np.minimum(y, y0)) * np.sinh(n * (1 - np.maximum(y, y0))) / np.sinh(n)
    return np.sum(2 * np.sin(n * x) * np.sin(n * x0) * across / n, axis=0)


@pytest.mark.parametrize(
    "text",
    [
        "sin(7*x)*cos(3*x*y) - tan(x)",
        "x^3/(y - 0.3) + (x*y)^-2",
        "where(x^2 < y, abs(x)^1.5, mod(5*y, 0.7)) + floor(3*x)",
        "erfc(x)/cosh(4*y) + sqrt(x + 2)*log(y + 3) + min(x, y) + arctan2(x, y)",
    ],
)
@settings(max_examples=30, derandomize=True)
@given(corner=st.tuples(*[st.floats(-1.5, 1.5)] * 2), size=st.floats(1e-3, 2))
def test_intervals_hold_every_value(text, corner, size):
    expression = Problem(fields=["u"], domain=SQUARE["domain"]).quantity(text)[0].expression
    points = corner + size * np.random.default_rng(0).uniform(size=(200, 2))
    values = Binding(dict(zip("xy", points.T, strict=True)), {}, {}).evaluate(expression)
    boxes = {axis: (np.array([low]), np.array([low + size])) for axis, low in zip("xy", corner, strict=True)}
    low, high = enclose(expression, boxes, {}, {})
    assert low - 1e-9 <= values.min() and values.max() <= high + 1e-9


@pytest.mark.parametrize(
    "pulse",
    [
        "exp(-(t - 43.21)^2/(2*w^2))/(w*sqrt(2*pi))",
        "1/cosh((t - 43.21)/w)^2/(2*w)",
        "where(abs(t - 43.21) < w, 0.5/w, 0)",
        "max(0, 1 - abs(t - 43.21)/w)/w",
        "(tanh((t - 43.21)/w + 2) - tanh((t - 43.21)/w - 2))/(8*w)",
    ],
)
@pytest.mark.parametrize("width", [1e-2, 1e-6])
def test_a_pulse_between_the_steps(solved, pulse, width):
    case = solved(equations=[f"dt(u) = -u/50 + {pulse}"], constants={"w": width}, **DECAY)
    assert case.values("u", [40, 80]) == pytest.approx([0, np.exp(-(80 - 43.21) / 50)], abs=3e-4)
    assert case.model.describe()["time steps"] < 600


def test_a_pulse_is_found_again_under_other_constants(solved):
    case = solved(equations=["dt(u) = exp(-(t - a)^2/w^2)/(w*sqrt(pi))"], constants={"a": 20, "w": 3}, **DECAY)
    assert case.values("u", [90], constants={"a": 61.7, "w": 1e-3}) == pytest.approx(1, abs=1e-3)


def test_a_narrow_initial_state_and_a_thin_barrier(solved):
    spike = solved(
        equations=["dt(u) = lap(u)"],
        initial=["u = exp(-(x - 0.413)^2/1e-8)/(1e-4*sqrt(pi))"],
        **LINE | {"domain": {"x": [0, 1], "t": [0, 0.6]}},
    )
    assert spike.values("u", [0.5, 0.3]) == pytest.approx(2 * np.sin(0.413 * np.pi) * np.exp(-0.3 * np.pi**2), rel=2e-3)
    barrier = solved(
        equations=["div(grad(u)/(1 + 1e4*exp(-(x - 0.413)^2/1e-8))) = 0"],
        **LINE | {"boundary": {"left": "u = 0", "right": "u = 1"}},
    )
    assert barrier.values("u", [0.2]) == pytest.approx(0.2 / (1 + np.sqrt(np.pi)), rel=1e-3)


def test_a_spike_in_a_table(solved):
    x = np.linspace(0, 1, 2001)
    source = {"table": {"x": x, "value": np.where(np.arange(2001) == 826, 2000.0, 0)}}
    case = solved(equations=["-lap(u) = f"], inputs={"f": source}, **LINE)
    assert case.values("u", [0.2]) == pytest.approx(0.2 * (1 - 0.413), rel=2e-3)


@pytest.mark.parametrize("on_mesh", [False, True])
def test_a_small_disc(solved, cube_mesh, on_mesh):
    domain = {"domain": {"mesh": cube_mesh("triangle", 6)}} if on_mesh else {}
    keys = {"equations": [DISC], "constants": {"R": 0.003}, "unknowns": {"a": "Normal(0, 1)"}, **SQUARE, **domain}
    case = solved(**keys)
    assert case.values("u", FAR) == pytest.approx(green(*FAR.T), rel=2e-3)
    restored = elements.restore(case.problem.statement, case.problem.model, case.model.state())
    expected, case.model = case.values("u", FAR), restored
    assert (case.values("u", FAR) == expected).all()


def test_a_feature_that_cannot_be_resolved_fails_a_check(solved, cube_mesh):
    pulse = {"equations": ["dt(u) = exp(-(t - 43.21)^2/w^2)/w"], **DECAY}
    for keys in [
        pulse | {"constants": {"w": 1e-16}},
        pulse | {"constants": {"w": 1e-3}, "model": {"steps": 50}},
        {"equations": [DISC], "constants": {"R": 1e-4}, **SQUARE, "domain": {"mesh": cube_mesh("quad", 2)}},
    ]:
        model = solved(**keys, unknowns={"a": "Normal(0, 1)"}).model
        assert [check.passed for check in model.checks(np.zeros((1, 1)))] == [False]
