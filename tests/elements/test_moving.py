"""Jumps, point sources and pulses at unknown places and times."""

import numpy as np
import pytest
from scipy.special import ndtr

from pdeinfer.posterior.model import Observable

ENDS = {"domain": {"x": [0, 1]}, "boundary": {"left": "u = 1", "right": "u = 0"}}
PLACE = "Normal(0.5, 0.2)"
DRAWS = np.random.default_rng(0).normal(size=(20, 2)) * 1.5  # places pass each other, and leave the domain
X = np.linspace(0.03, 0.97, 11)


def test_two_interfaces_and_a_fixed_one(solved):
    conductivity = "where(x < a, 1, 3)*where(x > b, 0.2, 1)*where(x < 0.4, 2, 1)"
    case = solved(equations=[f"div({conductivity}*grad(u)) = 0"], unknowns={"a": PLACE, "b": PLACE}, **ENDS)
    for (a, b), values in zip(0.5 + 0.2 * DRAWS, case.values("u", X, DRAWS), strict=True):
        knots = np.sort(np.clip([0, 0.4, a, b, 1], 0, 1))
        x = (knots[1:] + knots[:-1]) / 2
        k = np.where(x < a, 1, 3) * np.where(x > b, 0.2, 1) * np.where(x < 0.4, 2, 1)
        resistance = np.append(0, np.cumsum(np.diff(knots) / k))
        assert values == pytest.approx(1 - np.interp(X, knots, resistance) / resistance[-1], abs=1e-5)


def test_point_sources_that_pass_each_other(solved):
    case = solved(
        equations=["-lap(u) = delta(x - a) + 2*delta(x - b) - delta(x - 0.3)"],
        unknowns={"a": PLACE, "b": PLACE},
        **ENDS | {"boundary": {"all": "u = 0"}},
    )

    def slope(place):
        return ((place > X) - place) * (place > 0) * (place < 1)

    a, b = (0.5 + 0.2 * DRAWS).T[..., None]
    assert case.values("dx(u)", X, DRAWS) == pytest.approx(slope(a) + 2 * slope(b) - slope(0.3), abs=1e-5)


def test_a_well_at_an_unknown_place(solved):
    case = solved(
        equations=["-lap(u) = delta(x - a, y - b)"],
        unknowns={"a": PLACE, "b": PLACE},
        domain={"x": [0, 1], "y": [0, 1]},
        boundary={"all": "u = 0"},
    )
    n, (a, b) = np.pi * np.arange(1, 100), (0.3, 0.62)
    exact = np.sum(2 * np.sin(n * 0.8) * np.sin(n * a) * np.sinh(n * 0.2) * np.sinh(n * (1 - b)) / np.sinh(n) / n)
    assert case.values("u", [0.8, 0.2], np.array([[-1, 0.6]])) == pytest.approx(exact, rel=1e-3)


def test_a_skin_of_unknown_radius_around_a_well(solved):
    case = solved(
        equations=["div(where(r < a, 0.2, 1)*grad(u)) = 0"],
        unknowns={"a": "LogNormal(0, 0.5)"},
        domain={"r": [0.1, 10]},
        boundary={"inner": "dn(u) = 50", "outer": "u = 0"},
    )
    a = np.exp(0.5 * DRAWS[:8, :1])
    assert case.values("u", [0.1], DRAWS[:8, :1]) == pytest.approx(np.log(10 / a) + 5 * np.log(a / 0.1), rel=4e-3)


@pytest.mark.parametrize("source", ["where(t > a, 1, 0)", "exp(-(t - a)^2/2e-8)/(1e-4*sqrt(2*pi))"])
def test_a_pump_or_a_pulse_at_an_unknown_time(solved, source):
    case = solved(equations=[f"dt(u) = {source} - u"], initial=["u = 0"], unknowns={"a": PLACE}, domain={"t": [0, 1]})
    draws = DRAWS[:, :1] / 2
    since = X - (0.5 + 0.2 * draws)
    exact = 1 - np.exp(-np.maximum(since, 0)) if "where" in source else np.exp(-since) * ndtr(since / 1e-4)
    assert case.values("u", X, draws) == pytest.approx(exact, abs=5e-3)


def test_tables_and_unknown_functions_stay_where_they_are(solved):
    keys = {
        "equations": ["dt(u) = div(where(x < a, 1, 2)*exp(m)*grad(u)) + where(t > b, f, 0) - u^2"],
        "initial": ["u = 1 - x^2"],
        "inputs": {"f": {"table": {"t": [0, 1], "value": [1, 5]}}},
        "domain": {"x": [0, 1], "t": [0, 1]},
        "boundary": {"left": "dn(u) = t", "right": "u = 0"},
        "model": {"refine": False, "order": 6, "steps": 200},
    }
    field = {"m": {"prior": "Matern(mean=0, sd=0.3, length=1, nu=2.5)", "over": "x"}}
    moving = solved(**keys, unknowns={"a": PLACE, "b": PLACE} | field)
    fixed = solved(**keys, unknowns=field, constants={"a": 0.3, "b": 0.64})
    rng = np.random.default_rng(1)
    draws, points = rng.normal(size=(3, fixed.model.size)), rng.uniform(0.05, 1, (12, 2))
    for text in ("u", "dx(u) + dt(u)"):
        values = moving.values(text, points, np.hstack([np.tile([-1, 0.7], (3, 1)), draws]))
        assert values == pytest.approx(fixed.values(text, points, draws), abs=1e-3)

    observables = [Observable(moving.problem.quantity("u*dx(u)")[0].expression, points)]
    latent, direction = rng.normal(size=(2, moving.model.size))
    weights, step = rng.normal(size=(1, 12)), 1e-5
    linear, above, below = (moving.model.linearize(latent + h * direction, observables) for h in (0, step, -step))
    slope = (above.value - below.value) / (2 * step)
    assert linear.jvp(direction[None])[0] == pytest.approx(slope, abs=1e-4)
    assert linear.vjp(weights) @ direction == pytest.approx(weights @ slope, abs=1e-4)
    curvature = (above.vjp(weights) - below.vjp(weights)) / (2 * step)
    assert linear.hessian(weights[0], np.zeros_like)(direction[None]) == pytest.approx(curvature, abs=1e-3)


def test_a_switch_at_an_unknown_time_in_a_square(solved):
    case = solved(
        equations=["dt(u) = where(t < a, 0.1, 0.02)*lap(u)"],
        initial=["u = sin(pi*x)*sin(pi*y)"],
        unknowns={"a": PLACE},
        domain={"x": [0, 1], "y": [0, 1], "t": [0, 1]},
        boundary={"all": "u = 0"},
    )
    exact = np.exp(-2 * np.pi**2 * (0.1 * 0.3 + 0.02 * 0.6))
    assert case.values("u", [0.5, 0.5, 0.9], np.array([[-1.0]])) == pytest.approx(exact, rel=1e-3)


@pytest.mark.parametrize("pulse", ["f", "exp(-(t - 0.7)^2/1e-8)/(1e-4*sqrt(pi))"])
def test_a_known_pulse_stays_resolved_while_a_switch_moves(solved, pulse):
    case = solved(
        equations=[f"dt(u) = where(t > a, 1, 0) + {pulse}"],
        initial=["u = 0"],
        inputs={"f": {"table": {"t": [0, 0.6999, 0.7, 0.7001, 1], "value": [0, 0, 1e4, 0, 0]}}},
        unknowns={"a": PLACE},
        domain={"t": [0, 1]},
    )
    draws = np.array([[-1.3], [-0.2], [0.4]])
    assert case.values("u", [1], draws) == pytest.approx(1.5 - 0.2 * draws, abs=1e-2)
