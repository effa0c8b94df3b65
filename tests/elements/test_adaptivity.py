"""Local refinement resolves what one question needs, at small cost."""

import numpy as np
import pytest
from scipy.special import erfc, erfcx

from pdeinfer import Problem
from pdeinfer.models import elements
from pdeinfer.posterior.likelihood.noise import Noise
from pdeinfer.posterior.model import Observable


def answer(text, point, **keys):
    """The value once no refinement changes it by 0.1%, and the nodal values over all stages that it takes."""
    problem = Problem(fields=["u"], **keys)
    statement = problem.statement
    model = elements.build(statement, problem.model, Noise.of(statement))
    asked, latent = [Observable(problem.quantity(text)[0].expression, np.array([point], float))], np.zeros((1, 0))
    while True:
        value = model.observe(latent, asked).item()
        finer = (model.finer(direction, asked) for direction in model.directions)
        better = next((each for each in finer if abs(each.observe(latent, asked).item() / value - 1) > 1e-3), None)
        if better is None:
            restored = elements.restore(statement, problem.model, model.state())
            assert restored.observe(latent, asked).item() == value
            return value, model.all_values
        model = better


def in_time(end):
    """On a half line, with a datum near the inlet."""
    data = [{"table": {"x": [1], "t": [1], "value": [0.5]}, "noise": 1}]
    return {"initial": ["u = 0"], "domain": {"x": [0, "inf"], "t": [0, end]}, "data": data}


@pytest.mark.parametrize("on_mesh", [False, True])
def test_a_head_beside_a_well(cube_mesh, on_mesh):
    domain = {"mesh": cube_mesh("triangle", 5)} if on_mesh else {"x": [0, 1], "y": [0, 1]}
    equations = ["-lap(u) = delta(x - 0.5, y - 0.5)"]
    value, cost = answer("u", [0.5001, 0.5], equations=equations, domain=domain, boundary={"all": "u = 0"})
    conformal_radius = 0.5393526
    assert value == pytest.approx(np.log(conformal_radius / 1e-4) / (2 * np.pi), rel=2e-3)
    assert cost < 30_000


def test_a_flux_long_before_the_first_datum():
    keys = {"equations": ["dt(u) = lap(u)"], "boundary": {"left": "u = 1", "right": "u = 0"}, **in_time(100)}
    value, cost = answer("-dx(u)", [0, 1e-6], **keys)
    assert value == pytest.approx(1 / np.sqrt(np.pi * 1e-6), rel=2e-3)
    assert cost < 300_000


def test_a_front_far_downstream():
    keys = {"equations": ["dt(u) + dx(u) = 0.02*lap(u)"], "boundary": {"left": "u = 1", "right": "dn(u) = 0"}}
    value, cost = answer("u", [10, 9], **keys, **in_time(12))
    width = 2 * np.sqrt(0.02 * 9)
    assert value == pytest.approx((erfc(1 / width) + np.exp(-1 / width**2) * erfcx(19 / width)) / 2, rel=2e-3)
    assert cost < 500_000


@pytest.mark.parametrize("diffusivity", [1e-4, 1e-6])
def test_the_flux_through_a_boundary_layer(diffusivity):
    keys = {"equations": [f"dx(u) = {diffusivity}*lap(u) + 1"], "domain": {"x": [0, 1]}, "boundary": {"all": "u = 0"}}
    value, cost = answer(f"{diffusivity}*dx(u)", [1], **keys)
    assert value == pytest.approx(diffusivity - 1, rel=2e-3)
    assert cost < 2000
