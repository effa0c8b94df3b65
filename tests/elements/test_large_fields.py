"""What spares work under an unknown function: blocks of columns, draws side by side, and coarse models."""

import numpy as np
import pytest

import pdeinfer
from pdeinfer.engines.refinement import estimate
from pdeinfer.engines.surrogates.multifidelity import FirstOrder
from pdeinfer.posterior.linearised import Linearised
from pdeinfer.posterior.model import Observable

POINTS = np.random.default_rng(0).uniform(0.1, 0.9, (9, 2))
TABLE = {"x": POINTS[:, 0], "y": POINTS[:, 1], "value": np.zeros(9)}
BOX = {"domain": {"x": [0, 1], "y": [0, 1]}, "model": {"refine": False, "cells": 9, "order": 2}}
FIELD = {"boundary": {"all": "u = 0"}, "unknowns": {"m": "Matern(sd=0.5, length=0.5)"}}
NONLINEAR = {"equations": ["-div(exp(m)*(1 + u^2)*grad(u)) = 10 + m"], "data": [{"table": TABLE, "noise": 0.01}]}
EXPERIMENTS = {
    "equations": ["-div(exp(m)*grad(u)) = 1 + q*x*m"],
    "constants": {"q": 0},
    "experiments": {name: {"constants": {"q": q}} for name, q in (("a", 1), ("b", -2))},
    "data": [{"table": TABLE, "noise": 0.01, "experiment": name, "name": name} for name in "ab"],
}


@pytest.mark.parametrize("keys", [NONLINEAR, EXPERIMENTS], ids=["nonlinear", "load cases"])
def test_blocks_of_products_match_differences_of_solves_side_by_side(solved, keys):
    model, rng = solved(**BOX, **FIELD, **keys).model, np.random.default_rng(1)
    latent, tangents = rng.standard_normal(model.size), rng.standard_normal((11, model.size))
    linear = model.linearize(latent)
    weights = rng.standard_normal((11, len(linear.value)))
    slopes = (model.observe(latent + 1e-4 * tangents) - model.observe(latent - 1e-4 * tangents)) / 2e-4
    assert linear.jvp(tangents) == pytest.approx(slopes, abs=1e-5)
    assert linear.vjp(weights) @ tangents.T == pytest.approx(weights @ slopes.T, abs=1e-4)
    above, below = (model.linearize(latent + step * tangents[3]).vjp(weights[:1])[0] for step in (1e-4, -1e-4))
    assert linear.hessian(weights[0], np.zeros_like)(tangents)[3] == pytest.approx((above - below) / 2e-4, abs=1e-5)
    assert linear.jvp(tangents) == pytest.approx(slopes, abs=1e-5)  # through what the Hessian has assembled


def test_a_solve_from_a_solution_nearby_finds_the_same_values_and_derivatives(solved):
    model = solved(**BOX, **FIELD, **NONLINEAR).model
    first, second = np.random.default_rng(1).standard_normal((2, model.size))
    moved, fresh = model.linearize(first).nearby(second), model.linearize(second)
    assert moved.value == pytest.approx(fresh.value, rel=1e-8)
    assert moved.jacobian() == pytest.approx(fresh.jacobian(), abs=1e-8)


def test_a_first_order_correction_leaves_a_small_error_of_second_order(solved, cube_mesh):
    case = solved(domain={"mesh": cube_mesh("triangle", 8)}, **FIELD, **NONLINEAR)
    fine = case.model.at(type(case.model.resolution)(functions=case.model.resolution.functions))
    coarse, (point, step) = fine.coarser(), np.random.default_rng(1).standard_normal((2, fine.size))
    model, latents = FirstOrder(fine, point, Linearised(coarse, point)), point + np.outer([0.1, 0.05], step)
    for asked in (None, [Observable(case.problem.quantity("exp(m)*dx(u)^2")[0].expression, POINTS)]):
        errors, own = (
            np.linalg.norm(each.observe(latents, asked) - fine.observe(latents, asked), axis=1)
            for each in (model, coarse)
        )
        assert errors[0] / errors[1] == pytest.approx(4, rel=0.2) and errors[0] < own[0] / 100
    linear, slope = model.linearize(latents[0]), np.subtract(*model.observe(latents[0] + np.outer([1e-4, -1e-4], step)))
    assert linear.jacobian() @ step == pytest.approx(slope / 2e-4, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["auto", "laplace"])
def test_a_large_model_is_sampled_through_a_coarse_one_and_read_back(cube_mesh, monkeypatch, tmp_path, engine):
    """Against the same run with a true solve for each draw. The Gaussian is read through its tangent."""
    values = 9 * np.prod(POINTS * (1 - POINTS), axis=1) + 0.1
    problem = pdeinfer.Problem(
        fields=["u"],
        domain={"mesh": cube_mesh("triangle", 22)},
        **FIELD,
        equations=["-div(exp(m)*grad(u)) = 10"],
        data=[{"table": TABLE | {"value": values}, "noise": 0.02 if engine == "auto" else 0.002}],
    )
    exact = pdeinfer.infer(problem).tree["posterior"]
    monkeypatch.setattr(estimate, "CHEAP", 1e4)
    monkeypatch.setattr("pdeinfer.engines.refinement.at_mode.CHEAP", 1e4)
    result = pdeinfer.infer(problem, engine=engine)
    assert result.trusted == (engine == "auto")
    detail, limit = ("nodal values beyond the tangent", 0.12) if engine == "auto" else ("linearised", 0.4)
    assert detail in result.to_dict()["model_details"]
    own, true = (each["m"].values.reshape(-1, 41 * 41) for each in (result.tree["posterior"], exact))
    assert np.sqrt(np.mean((own.mean(axis=0) - true.mean(axis=0)) ** 2 / true.var(axis=0))) < limit
    result.save(tmp_path / "out")
    saved, latents = pdeinfer.load_result(tmp_path / "out").posterior, result.latents.values[0, ::100]
    assert abs(saved.predict(latents) - values).max() < 5 * problem.statement.tables[0].sd[0]
    assert saved.predict(latents) == pytest.approx(result.posterior.predict(latents))
