import numpy as np
import pytest

import pdeinfer
from pdeinfer.errors import InputError
from pdeinfer.problem.units import magnitude, parse_unit
from pdeinfer.problem_file import Problem


@pytest.mark.parametrize(
    ("text", "unit", "expected"),
    [
        ("788 m^3/day", "L/s", 788e3 / 86400),
        ("2 m2 s-1", "cm**2/s", 2e4),
        ("3 µm²", "mm^2", 3e-6),
        ("1 W/(m K)", "W/m/K", 1),
        ("1 W/m/degC", "W/m/K", 1),
        ("2 /hour", "1/day", 48),
        ("20 °C", "K", 293.15),
        ("212 degF", "degC", 100),
        ("5%", None, 0.05),
        ("90 deg", None, np.pi / 2),
        ("4 m^(1/2)", "cm^0.5", 40),
        (7, "m", 7),
    ],
)
def test_quantities(text, unit, expected):
    assert magnitude(text, unit) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 metr", "did you mean 'met"),
        ("1 J/kg K", "ambiguous"),
        ("1 m^9^9^9", "not a unit"),
        ("1 9**9**9", "not a unit"),
        ("1 m +", "not a unit"),
        ("1,5 m", "not a number"),
        ("1 s", "do not match"),
        ("1 dB", "logarithmic"),
    ],
)
def test_bad_quantities(text, message):
    with pytest.raises(InputError, match=message):
        magnitude(text, "m")


HEAT = Problem(
    fields={"T": "degC", "h": "cm"},
    domain={"x": ["0 m", "1 m"], "t": ["0 s", "2 hour"]},
    constants={"T0": "10 degC", "Tk": "300 K", "Tf": "50 degF", "rise": "2 K", "L": "50 cm", "k": "2 m/day"},
)
AT = dict(HEAT.statement.constants) | {"T": 20.0, "T_x": 3.0, "h": 5.0, "x": 0.25, "t": 1.0}


@pytest.mark.parametrize(
    ("text", "unit", "expected"),
    [
        ("T", "K", 293.15),
        ("T + rise", None, 22),
        ("rise + T", "degC", 22),
        ("T - T0", "degC", 10),
        ("T - Tf", "K", 10),
        ("Tk - T", "K", 6.85),
        ("(T + T0)/2", "degC", 15),
        ("T0*(1 - x/L) + T*x/L", "degC", 15),
        ("T^4/Tk^4", None, (293.15 / 300) ** 4),
        ("dx(T)", "K/cm", 0.03),
        ("max(T, Tk)", None, 26.85),
        ("where(T < Tk, h, L)", "mm", 50),
        ("where(T > 0, 1, 2)", None, 1),
        ("sin(x/L)", None, np.sin(0.5)),
        ("k*t", None, 2 / 24),
        ("sqrt(h*L) + x", "cm", np.sqrt(250) + 25),
    ],
)
def test_conversions_are_folded_in(value_of, text, unit, expected):
    assert value_of(HEAT.quantity(text, unit)[0].expression, **AT) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "residual"), [("T = 0", 20), ("T = Tk", -6.85), ("T - Tk = 0", -6.85), ("h = L", -45)]
)
def test_equations_take_the_unit_of_their_left_side(value_of, text, residual):
    (equation,) = HEAT.replace(initial=text).statement.equations
    assert value_of(equation.left, **AT) - value_of(equation.right, **AT) == pytest.approx(residual)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("h = 1", "do not match"),
        ("dt(h) = k*dx(dx(h))", r"cm/hour \(length time\^-1\) against"),
        ("h = L*sin(x)", "can have no unit"),
        ("T = T0 + T0", "state amplitudes and differences in K"),
        ("T = Tk + T0*sin(x/L)", "state amplitudes and differences in K"),
        ("T = T0*sin(x/L)", "state amplitudes and differences in K"),
    ],
)
def test_mismatches(text, message):
    with pytest.raises(InputError, match=message):
        _ = HEAT.replace(initial=text).statement


def test_derived_units():
    assert [HEAT.quantity(text)[0].unit for text in ("k*L", "k*t/L", "T + rise", "T - T0")] == [
        "m^2/day",
        None,
        "degC",
        "K",
    ]


def test_a_prior_converts_constants_but_not_bare_numbers():
    unknowns = {"a": {"prior": "Normal(Tk, rise)", "unit": "degC"}, "b": {"prior": "Uniform(1, L)", "unit": "mm"}}
    a, b = HEAT.replace(unknowns=unknowns).statement.unknowns
    assert a.prior.parameters == pytest.approx({"mean": 26.85, "sd": 2})
    assert b.prior.parameters == {"low": 1, "high": 500}


def rod(length, size, temperature, zero):
    x = np.linspace(0.1, 0.9, 9)
    value = 20 + 2.5 * x * (1 - x) + 0.01 * np.random.default_rng(0).standard_normal(9)
    return Problem(
        fields={"T": temperature},
        equations="-k*lap(T) = q",
        domain={"x": [0, f"{size} {length}"]},
        boundary={"all": "T = T0"},
        constants={"T0": "20 degC", "q": "10 W/m^3"},
        unknowns={"k": {"prior": f"LogNormal(median={1 / size}, factor=3)", "unit": f"W/{length}/K"}},
        data={"table": {"x": x * size, "value": value + zero}, "noise": "independent"},
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", ["elements", "kernel"])
def test_the_posterior_does_not_depend_on_the_units(model):
    first, second = (
        pdeinfer.infer(problem, model=model, ess=2000).to_dict()["unknowns"]["k"]
        for problem in (rod("m", 1, "degC", 0), rod("nm", 1e9, "K", 273.15))
    )
    assert first["mean"] == pytest.approx(2, abs=3 * first["sd"])
    assert second["mean"] * 1e9 == pytest.approx(first["mean"], abs=0.15 * first["sd"])
    assert second["sd"] * 1e9 == pytest.approx(first["sd"], rel=0.1)


@pytest.mark.parametrize(
    ("spellings", "target", "expected"),
    [
        ("deg K|degK|degrees_K|°K|degree_Kelvin|Kelvin|degrees Kelvin", "K", 1),
        ("degrees_Celsius|degree_C|Deg C|Celsius|degrees centigrade|oC|*C|℃|° C", "K", 274.15),
        ("degrees_Fahrenheit|deg_F|℉", "degC", -155 / 9),
        ("degrees_north|degree_E|degreesN", "degree", 1),
        ("min.|Minutes|MINUTES", "s", 60),
        ("kg.m-2.s-1|kg m**-2 s**-1|kg·m⁻²·s⁻¹", "g/m^2/s", 1000),
        ("Percent|1e-2|10^-2|pct", "1", 0.01),
        ("1e-3 m|10**-3 Meters|1E-03 metres", "mm", 1),
        ("delta_degree_Fahrenheit|degree_Rankine", "K", 5 / 9),
        ("mH2O", "Pa", 9806.65),
    ],
)
def test_the_spellings_of_agencies_and_loggers(spellings, target, expected):
    for text in spellings.split("|"):
        assert parse_unit(text).convert(1.0, parse_unit(target)) == pytest.approx(expected), text
