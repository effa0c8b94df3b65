"""Problem files on the multigrid solver, against closed forms and the elements."""

import assess
import numpy as np
import pytest
from numpy import cos, pi, sin

import pdeinfer
from pdeinfer.engines import auto
from pdeinfer.engines.execution.run import Run
from pdeinfer.errors import InputError
from pdeinfer.inference import fit
from pdeinfer.models.registry import choose_model
from pdeinfer.models.stokes.flow import SolvedFlow
from pdeinfer.models.stokes.stated import StatedFlow
from pdeinfer.posterior.gaussian.gauss_newton import Local
from pdeinfer.posterior.model import Observable
from pdeinfer.posterior.taylor import taylor_test
from pdeinfer.symbolic.expression import Field

FREE_SLIP = ["dot(u, normal()) = 0", "tangential(dot(normal(), stress)) = 0"]
PRIOR = "LogNormal(median=1, factor=2)"
MATERN = "Matern(sd=0.3, length=0.3)"
STOKES = {"kind": "stokes", "cells": 16}


def flow(viscosity="mu", force="[0, 100*cos(pi*x)*sin(pi*y)]", axes="xy", observe="u[1]", **keys):
    define = {
        "rate": "(grad(u) + transpose(grad(u)))/2",
        "e": "sqrt(trace(dot(rate, rate))/2 + 1e-12)",
        "stress": f"2*({viscosity})*rate - p*{np.eye(len(axes)).tolist()}",
    }
    table = {axis: [0.2, 0.7] for axis in axes} | {"value": [0.0, 0.0]}
    stated = {
        "fields": {"u": {"components": len(axes)}, "p": {}},
        "domain": {axis: [0, 1] for axis in axes},
        "equations": [f"div(stress) + {force} = 0", "div(u) = 0"],
        "define": define,
        "boundary": {"all": FREE_SLIP},
        "unknowns": {"mu": PRIOR},
        "data": [{"table": table, "observe": observe, "noise": 1}],
        "model": STOKES,
    }
    return pdeinfer.Problem(**stated | keys)


def at_medians(problem, *leaves, points=((0.3, 0.4),)):
    model = pdeinfer.posterior_of(problem).model
    return model.observe(np.zeros((1, model.size)), [Observable(leaf, np.array(points)) for leaf in leaves])[0]


@pytest.mark.parametrize("law", ["div(stress) + F = 0", "grad(p) = mu*lap(u) + F", "3*(F + div(stress)) = 0"])
def test_a_buoyant_load_in_any_spelling(law):
    problem = flow(equations=[law.replace("F", "[0, 100*cos(pi*x)*sin(pi*y)]"), "div(u) = 0"])
    x, y = 0.3 * pi, 0.4 * pi
    exact = 25 / pi**2 * cos(x) * sin(y), -25 / pi * sin(x) * sin(y), -50 / pi * cos(x) * cos(y)
    assert at_medians(problem, Field("u[1]"), Field("u[1]", ("x",)), Field("p")) == pytest.approx(exact, rel=0.02)


def test_questions_may_read_one_more_derivative_than_data():
    centre = np.array([[9.5, 6.5]]) / 32
    x, y = pi * centre[0]
    found = at_medians(flow(model=STOKES | {"cells": 32}), Field("u[1]", ("x", "x")), Field("p", ("y",)), points=centre)
    assert found == pytest.approx(np.array([-25, 50]) * cos(x) * sin(y), rel=0.01)


def test_a_periodic_slab_of_power_law_ice_slides_on_its_bed():
    problem = flow(
        "mu*e^(-2/3)/2",
        "[1, -10]",
        domain={"x": [0, 2], "y": [0, 1], "periodic": ["x"]},
        boundary={"top": "dot(normal(), stress) = 0", "bottom": ["dot(u, normal()) = 0", "stress[0][1] = 4*u[0]"]},
    )
    assert at_medians(problem, Field("u[0]"), Field("p")) == pytest.approx([1 / 4 + (1 - 0.6**4) / 2, 6], rel=1e-3)


def test_units_inflows_and_tractions_agree_with_the_elements():
    keys = {
        "fields": {"u": {"components": 2, "unit": "cm/year"}, "p": {"unit": "MPa"}},
        "domain": {"x": ["0 km", "1 km"], "y": ["0 km", "1 km"]},
        "constants": {"eta": "1e19 Pa*s", "L": "1 km", "U": "2 cm/year", "P": "10 MPa", "w": "2e4 Pa/m"},
        "define": {"stress": "mu*eta*exp(y/L)*(grad(u) + transpose(grad(u))) - p*[[1, 0], [0, 1]]"},
        "boundary": {
            "left": "u = [U*y/L, 0]",
            "top": "dot(normal(), stress) = [0, -P*x/L]",
            "right": ["u[0] = U/4", "stress[0][1] = 0"],
            "bottom": FREE_SLIP,
        },
    }
    elements, stokes = (
        at_medians(flow(force="[0, -w*x/L]", **keys, model=model), Field("u[0]"), Field("u[1]"), Field("p"))
        for model in ({"kind": "elements", "cells": 6, "order": 3, "refine": False}, STOKES)
    )
    assert stokes == pytest.approx(elements, rel=0.01)


def round_flow(domain, force, viscosity="mu", **keys):
    """With `R` for the radius, and one datum."""
    axes = "xyz" if "shell" in domain else "xy"
    table = {axis: [1.0] for axis in axes} | {"value": [0.0]}
    stated = {"domain": domain, "data": [{"table": table, "observe": "u[1]", "noise": 1}], "model": {"kind": "stokes"}}
    return flow(viscosity, force.replace("R", f"norm([{', '.join(axes)}])"), axes, **stated | keys)


def answers(problem, expressions, points, side=None):
    """At the priors' medians, each expression being a table's."""
    rows = dict(zip("xyz", np.transpose(points), strict=False)) | {"value": np.zeros(len(points))}
    where = {"on": side} if side else {}
    data = [
        {"name": f"t{k}", "table": rows, "observe": each, "noise": 1, **where} for k, each in enumerate(expressions)
    ]
    model = pdeinfer.posterior_of(problem.replace(data=data)).model
    return model.observe(np.zeros((1, model.size))).reshape(len(expressions), -1)


RADII = [1.22, 2.22]
RING_FORCE = "-(R/2.22)^2*(x^2 - y^2)/R^3*[x, y]"  # a density of r^2 cos(2 phi)
SHELL_FORCE = "-(R/2.22)^3*sqrt(15/(32*pi))*(x^2 - y^2)/R^3*[x, y, z]"  # r^3 times the harmonic of degree and order 2


@pytest.mark.parametrize(
    ("domain", "sides", "exact", "tolerance"),
    [
        ({"annulus": RADII}, FREE_SLIP, assess.CylindricalStokesSolutionSmoothFreeSlip(2, 2), 0.005),
        ({"annulus": RADII}, "u = 0", assess.CylindricalStokesSolutionSmoothZeroSlip(2, 2), 0.005),
        (
            {"annulus": RADII, "angles": [0, "90 deg"]},
            FREE_SLIP,
            assess.CylindricalStokesSolutionSmoothFreeSlip(2, 2),
            0.005,
        ),
        ({"shell": RADII}, FREE_SLIP, assess.SphericalStokesSolutionSmoothFreeSlip(2, 2, 3), 0.02),
    ],
)
def test_round_domains_have_the_flows_of_kramer_and_others(domain, sides, exact, tolerance):
    dim = 2 + ("shell" in domain)
    points = np.array([[1.3, 0.4, 0.3], [0.5, 1.9, 0.2], [1.776, 1.332, 0], [0.9, 1.1, -0.8]])[:, :dim]
    model = STOKES if dim == 2 else {"kind": "stokes"}
    problem = round_flow(domain, [RING_FORCE, SHELL_FORCE][dim - 2], boundary={"all": sides}, model=model)
    *velocity, pressure = answers(problem, [*(f"u[{k}]" for k in range(dim)), "p - mean(p)"], points)
    for found, function in ((np.transpose(velocity), exact.velocity_cartesian), (pressure, exact.pressure_cartesian)):
        true = np.array([function(each) for each in points])
        assert found == pytest.approx(true, abs=tolerance * (1, 4)[found is pressure] * abs(true).max())


@pytest.mark.parametrize("kind", ["stokes", "elements"])
@pytest.mark.parametrize(
    "outer",
    [["dot(u, normal()) = 0", "tangential(dot(normal(), stress)) = -3*u"], "dot(normal(), stress) = [y, -x]*0.3"],
)
def test_couette_flow_under_friction_or_traction_and_its_torque(kind, outer):
    """With the speed (1 - b) r + b/r, the shear stress is -2 b/r^2; either condition makes b = 1.2."""
    model = {"kind": kind, "cells": [8, 64], "refine": False}
    problem = round_flow({"annulus": [1, 2]}, "[0, 0]", boundary={"inner": "u = [-y, x]", "outer": outer}, model=model)
    torque = "integral(dot([-y, x], dot(normal(), stress)), on=inner)"
    found = answers(problem, ["u[1]", torque, "integral(dot(u, [-y, x]))"], [[1.5, 0]])[:, 0]
    assert found == pytest.approx([0.5, 4 * pi * 1.2, 2 * pi * (1.8 - 0.75)], rel=0.01)


def test_a_shell_slides_round_its_core():
    """With the speed ((1 - b) r + b/r^2) sin(colatitude), the shear stress is -3 b/r^3 of that sine."""
    sliding = ["dot(u, normal()) = 0", "tangential(dot(normal(), stress)) = -2*u"]
    problem = round_flow({"shell": [1, 2]}, "[0, 0, 0]", boundary={"inner": "u = [-y, x, 0]", "outer": sliding})
    b, shear = 32 / 31, "dot([-y, x, 0], dot(normal(), stress))"
    found = answers(problem, ["u[1]", f"integral({shear}, on=outer)"], [[1.5, 0, 0]])[:, 0]
    assert found == pytest.approx([(1 - b) * 1.5 + b / 1.5**2, -8 * pi * b], rel=0.02)


def test_both_models_agree_on_a_sector_in_units():
    keys = {
        "fields": {"u": {"components": 2, "unit": "cm/year"}, "p": {"unit": "MPa"}},
        "constants": {"eta": "1e19 Pa*s", "L": "1 km", "U": "2 cm/year", "w": "2e4 Pa/m"},
        "define": {"stress": "mu*eta*exp(y/L)*(grad(u) + transpose(grad(u))) - p*[[1, 0], [0, 1]]"},
        "boundary": {
            "start": ["u[1] = 0", "stress[0][1] = 0"],
            "inner": ["dot(u, normal()) = -U*y/L", FREE_SLIP[1]],
            "outer": "dot(normal(), stress) = 0",
            "end": FREE_SLIP,
        },
    }
    domain = {"annulus": ["1 km", "2000 m"], "angles": [0, "pi/3"]}
    elements, stokes = (
        answers(round_flow(domain, "[0, -w*x/L]", **keys, model=model), ["u[0]", "u[1]", "p"], [[1.2, 0.7]])
        for model in ({"kind": "elements", "order": 3, "refine": False}, {"kind": "stokes"})
    )
    assert stokes == pytest.approx(elements, rel=0.01)


def test_second_derivatives_allow_for_the_curvature_of_cells_and_nothing_lies_in_the_hole():
    sides = {"inner": "u = [-y, x]", "outer": "u = [-y, x]/4"}  # the vortex [-y, x]/r^2
    problem = round_flow({"annulus": [1, 2]}, "[0, 0]", boundary=sides, model=STOKES | {"cells": [32, 256]})
    radius, angle = 1 + 16.5 / 32, 2 * pi * 20.5 / 256
    found = at_medians(
        problem, Field("u[1]", ("x", "x")), points=[[radius * cos(angle), radius * sin(angle)], [0.5, 0]]
    )
    assert found == pytest.approx([2 * cos(3 * angle) / radius**3, np.nan], rel=0.01, nan_ok=True)


def test_a_torque_that_nothing_resists_is_refused():
    with pytest.raises(InputError, match="net force or torque"):
        at_medians(round_flow({"annulus": RADII}, "[-y, x + 1]"), Field("u[0]"), points=[[1.5, 0]])


@pytest.mark.parametrize(
    ("domain", "fault"),
    [
        ({"annulus": [0, 1]}, "inner radius must be positive"),
        ({"annulus": [1, 2], "angles": [0, 90]}, "radians"),
        ({"shell": [1, 2], "angles": [0, 1]}, "sector of an annulus"),
        ({"shell": [1, 2], "x": [0, 1]}, "leave out x"),
        ({"annulus": [2, 3]}, "is not in the mesh"),
    ],
)
def test_faults_of_a_round_domain_are_named(domain, fault):
    with pytest.raises(InputError, match=fault):
        _ = round_flow(domain, "0").statement


@pytest.mark.parametrize("shape", [[2, 1], [8, 8]])
def test_derivatives_pass_the_taylor_test(shape):
    problem = flow(
        "mu*k*(0.1 + e)^(1/n - 1)*exp(p/20)",
        "[0, 5*k*cos(pi*x)]",
        observe="stress[0][1] + u[0]*p + mean(k*u[0]^2, on=top)",
        boundary={"top": "dot(normal(), stress) = 0", "all": FREE_SLIP},
        unknowns={"mu": PRIOR, "n": "Uniform(1.5, 3)", "k": f"Cells(LogNormal(0, 0.5), shape={shape})"},
    )
    posterior = pdeinfer.posterior_of(problem)
    assert [check for check in taylor_test(posterior, np.full(posterior.size, 0.3)) if not check.passed] == []


def test_inputs_and_laws_of_the_strain_rate_have_the_elements_flow_and_exact_derivatives():
    x, y = np.mgrid[:1:3j, :1:3j].reshape(2, -1)
    keys = {
        "inputs": {
            "T": {"table": {"x": x, "y": y, "value": x * y}},
            "k": {"table": {"s": [0, 30], "value": [2, 1]}, "of": "s"},
        },
        "unknowns": {"R": {"prior": "Matern(sd=0.1, length=6)", "of": {"s": [0, 10]}}},
    }
    elements, stokes = (
        pdeinfer.posterior_of(flow("k(e)*exp(R(e) - T)", "[0, 200*T]", **keys, model=model))
        for model in ({"kind": "elements", "cells": 8, "order": 2, "refine": False}, STOKES)
    )
    latent = np.random.default_rng(0).standard_normal(stokes.size)
    assert stokes.predict(latent[None]) == pytest.approx(elements.predict(latent[None]), rel=0.01)
    assert [check for check in taylor_test(stokes, latent) if not check.passed] == []


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"viscosity": "mu + u[0]^2"}, "depends on the velocity itself"),
        ({"viscosity": "mu + where(x > 0.9, rate[0][0]^2, e)"}, "second invariant"),
        ({"equations": ["mu*lap(u) + grad(p) = [0, x]", "div(u) = 0"]}, "opposite sign"),
        ({"viscosity": "where(y < mu/2, 1, 2)"}, "jumps at an unknown place"),
        ({"force": "[0, x] - dot(u, grad(u))"}, "inertia"),
        ({"boundary": {"top": "u = [mu, 0]", "all": "u = 0"}}, "side top depends on unknowns"),
        ({"equations": ["div(stress) = [0, x]", "div(u) = p"]}, "divergence is zero"),
        ({"equations": ["div(mu*(1 + x)*grad(u)) - grad(p) = [0, x]", "div(u) = 0"]}, "the stress is not"),
    ],
)
def test_what_it_cannot_solve_is_refused_by_name_and_left_to_the_elements(keys, reason):
    with pytest.raises(InputError, match=reason):
        pdeinfer.infer(flow(**keys))
    large = flow(**keys, model={"cells": 600})
    assert choose_model(large, large.statement)[0] == "elements"


def test_auto_takes_it_for_large_problems_and_for_a_free_rotation():
    boxes = [flow(force="[0, 0, x]", axes="xyz", model=model) for model in ({}, {"cells": 4}, {"cells": 24})]
    rings = [
        round_flow({"annulus": RADII}, RING_FORCE, boundary={"all": each}, model={}) for each in ("u = 0", FREE_SLIP)
    ]
    shell = round_flow(
        {"shell": RADII}, SHELL_FORCE, "exp(mu)", boundary={"all": "u = 0"}, model={}, unknowns={"mu": MATERN}
    )
    chosen = [choose_model(each, each.statement)[0] for each in (*boxes, *rings, shell)]
    assert chosen == ["stokes", "elements", "stokes", "elements", "stokes", "stokes"]


def test_no_solve_is_made_twice_in_a_run_or_in_its_replay(monkeypatch):
    latents = np.array([[-1.0], [0.5], [2.0]])
    model, replayed = (pdeinfer.posterior_of(flow(model=STOKES | {"cells": 4})).model for _ in range(2))
    replayed.cache = model.cache
    model.solve_ahead(latents, tangents=True)
    monkeypatch.delattr(StatedFlow, "solve")
    slopes = []
    for each in (model, replayed):
        each.solve_ahead(latents, tangents=True)
        slopes.append([linear.jacobian()[:, 0] / linear.value for linear in map(each.linearize, latents)])
    assert np.array(slopes) == pytest.approx(-np.log(2), rel=1e-3)


def weakly_seen_function():
    """The data are those of a viscosity of 1.2."""
    x, y = np.random.default_rng(0).uniform(0.05, 0.95, (2, 6))
    table = {"x": x, "y": y, "value": 25 / pi**2 / 1.2 * cos(pi * x) * sin(pi * y)}
    keys = {"unknowns": {"mu": MATERN}, "data": [{"table": table, "observe": "u[1]", "noise": 0.2}]}
    keys["predict"] = {"middle": {"value": "mu", "at": {"x": 0.5, "y": 0.5}}}
    return flow("exp(mu)", **keys, model=STOKES | {"cells": 8})


def test_the_jacobian_of_hundreds_of_latents_takes_an_adjoint_for_each_row(monkeypatch):
    posterior = pdeinfer.posterior_of(weakly_seen_function())
    latent, step = np.random.default_rng(0).standard_normal((2, posterior.size))
    above, below = posterior.predict(latent + np.outer([1e-3, -1e-3], step))
    monkeypatch.delattr(SolvedFlow, "tangents")
    assert posterior.size > 300
    assert Local(posterior, latent).jacobian @ step == pytest.approx((above - below) / 2e-3, abs=1e-4)


def test_an_engine_that_would_overrun_the_clock_leaves_the_gaussian(monkeypatch):
    def endless(posterior, settings, run):
        monkeypatch.setattr(Run, "out_of_time", True)
        posterior.predict(np.ones((1, posterior.size)))
        pytest.fail("a solve was made after the deadline")

    monkeypatch.setattr(auto, "run", endless)
    _, draws, _ = fit(weakly_seen_function(), "stokes", Run())
    assert [(check.name, check.passed) for check in draws.checks] == [("time", False)]


@pytest.mark.slow
def test_an_unknown_function_has_the_posterior_that_the_elements_find():
    stokes, elements = (pdeinfer.infer(weakly_seen_function(), model=kind) for kind in ("stokes", "elements"))
    own, other = (each.to_dict()["predictions"]["middle"][0] for each in (stokes, elements))
    assert stokes.trusted
    assert own["mean"] == pytest.approx(other["mean"], abs=0.2 * other["sd"])
    assert own["sd"] == pytest.approx(other["sd"], rel=0.15)


@pytest.mark.slow
def test_a_run_refines_its_mesh_finds_the_exact_posterior_and_is_saved(tmp_path, monkeypatch):
    x, y = np.random.default_rng(0).uniform(0.05, 0.95, (2, 10))
    shape = 25 / pi**2 * cos(pi * x) * sin(pi * y)
    data = [{"table": {"x": x, "y": y, "value": shape / 1.5}, "observe": "u[1]", "noise": 0.02}]
    questions = {"here": {"value": "u[1]", "at": {"x": 0.3, "y": 0.4}}, "energy": {"value": "mean(dot(u, u))"}}
    result = pdeinfer.infer(flow(data=data, model={"kind": "stokes"}, predict=questions))
    sd = 0.02 * 1.5**2 / np.linalg.norm(shape)
    assert result.trusted
    assert result.summary().loc["mu", "mean"] == pytest.approx(1.5, abs=0.3 * sd)
    assert result.summary().loc["mu", "sd"] == pytest.approx(sd, rel=0.15)
    result.save(tmp_path)
    opened = pdeinfer.load_result(tmp_path)
    energy = opened.ask({"twice": {"value": "2*mean(dot(u, u))"}}).to_dict()["twice"][0]
    assert energy["mean"] == pytest.approx((25 / pi**2 / 1.5) ** 2, rel=0.01)
    monkeypatch.delattr(StatedFlow, "solve")
    (answer,) = pdeinfer.load_result(tmp_path).ask({"here": questions["here"]}).to_dict()["here"]
    assert answer["mean"] == pytest.approx(25 / pi**2 / 1.5 * cos(0.3 * pi) * sin(0.4 * pi), rel=5e-3)
