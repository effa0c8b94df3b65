"""What a user's solver is passed for Matern and Cells unknowns."""

import jax.numpy as jnp
import numpy as np
import pytest

import pdeinfer
from pdeinfer.models.external.plan import Plan

X, AT, FINE = np.linspace(0.05, 0.95, 8), np.array([0.1, 0.45, 0.9]), (np.arange(200) + 0.5) / 200


def green(x):
    return np.minimum.outer(x, FINE) * (1 - np.maximum.outer(x, FINE)) / len(FINE)


def matern(a, b):
    distance = np.sqrt(3) * np.abs(np.subtract.outer(a, b)) / 0.5
    return 25 * (1 + distance) * np.exp(-distance)


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_matern_source_has_its_gaussian_posterior(xp, tmp_path):
    def poisson(parameters, points):
        return xp.asarray(green(points["x"])) @ parameters["f"](FINE)

    values = green(X) @ np.sin(4 * FINE)
    data = [{"table": {"x": X, "value": values}, "noise": 0.005}]
    problem = pdeinfer.Problem(
        fields=["u"], domain={"x": [0, 1]}, unknowns={"f": "Matern(sd=5, length=0.5)"}, data=data
    )
    result = pdeinfer.infer(problem, model=poisson)
    result.save(tmp_path)
    found = pdeinfer.load_result(tmp_path, function=poisson).predict("f", x=AT)
    cross = matern(AT, FINE) @ green(X).T
    gain = cross @ np.linalg.inv(green(X) @ matern(FINE, FINE) @ green(X).T + 0.005**2 * np.eye(8))
    sd = np.sqrt(25 - np.sum(gain * cross, axis=1))
    assert result.trusted
    assert np.abs((found.mean(["chain", "draw"]) - gain @ values) / sd).max() < 0.25
    assert found.std(["chain", "draw"]).values == pytest.approx(sd, rel=0.15)


def test_a_server_gets_scalars_and_then_each_function_with_its_first_coordinate_running_fastest():
    unknowns = {"m": "Matern(sd=1, length=[0.4, 1])", "a": "Normal(0, 1)", "c": "Cells(Normal(0, 1), shape=[2, 1])"}
    data = [{"table": {"x": X, "y": X, "value": X}, "noise": 0.1}]
    plan = Plan(
        pdeinfer.Problem(domain={"x": [0, 1], "y": [0, 2]}, unknowns=unknowns, data=data, model=print).statement
    )
    latent = np.random.default_rng(0).standard_normal(plan.prior.size)
    (parameters,) = plan.arguments(latent, plan.fitted)
    lattice = parameters["m"](np.linspace(0, 1, 11), np.linspace(0, 2, 9)[:, None])
    assert plan.joined(parameters) == pytest.approx([latent[0], *lattice.ravel(), *latent[-2:]])


def test_a_simulation_refuses_a_true_function_that_would_not_reach_the_solver():
    problem = pdeinfer.Problem(
        fields=["u"],
        domain={"x": [0, 1]},
        unknowns={"f": "Matern(sd=1, length=0.5)"},
        data=[{"table": {"x": X, "value": X}, "noise": 0.1}],
        model=lambda parameters, points: parameters["f"](points["x"]),
        simulate={"truth": {"f": "sin(x)"}},
    )
    with pytest.raises(pdeinfer.InputError, match=r"simulate\.truth\.f"):
        pdeinfer.simulate(problem)
