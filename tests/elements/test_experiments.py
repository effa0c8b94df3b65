"""Experiments are separate solves, and those with one operator share its factors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pdeinfer.engines.execution.run import Run
from pdeinfer.engines.execution.spread import spread
from pdeinfer.posterior.model import Observable

LINE, SQUARE = {"x": [0, 1]}, {"x": [0, 1], "y": [0, 1]}
IN_TIME = {"t": [0, 1]}
FIELD = "Matern(mean=0, sd=0.3, length=0.7)"
SCALE = "LogNormal(0, 0.3)"
OWN = {"prior": "Normal(1, 0.3)", "shared": False}

# The problem, what each experiment has of its own, and how many systems are solved.
CASES = {
    "boundary values that differ at corners": (
        {"equations": ["div(exp(m)*grad(u)) = 0"], "domain": SQUARE, "unknowns": {"m": FIELD}},
        [{"boundary": {"all": "u = 0", side: "u = 1 + x"}} for side in ("left", "top", "right", "bottom")],
        1,
    ),
    "point sources of unknown strengths": (
        {
            "equations": ["-k*lap(u) + u = q^2*delta(x - a, y - 0.4)"],
            "domain": SQUARE,
            "boundary": {"all": "k*dn(u) = -u"},
            "unknowns": {"k": SCALE, "q": OWN},
        },
        [{"constants": {"a": a}} for a in (0.2, 0.45, 0.8)],
        1,
    ),
    "unlike initial states and fluxes": (
        {
            "equations": ["dt(u) = div(exp(m)*(1 + t)*grad(u)) + k*sin(a*t)"],
            "domain": LINE | IN_TIME,
            "boundary": {"left": "u = a*t", "right": "dn(u) = 0"},
            "unknowns": {"k": SCALE, "m": {"prior": FIELD, "over": "x"}},
        },
        [
            {"constants": {"a": 1}, "initial": ["u = 0"]},
            {"constants": {"a": 2}, "initial": ["u = k*x"], "boundary": {"right": "dn(u) = k"}},
            {"constants": {"a": 0}, "initial": ["u = m*x^2"], "boundary": {"left": "u = 0"}},
        ],
        1,
    ),
    "waves in a square": (
        {
            "equations": ["dt(dt(u)) = k*lap(u)"],
            "initial": ["u = sin(pi*x)*sin(a*pi*y)", "dt(u) = 0"],
            "domain": SQUARE | IN_TIME,
            "boundary": {"all": "u = 0"},
            "unknowns": {"k": SCALE},
        },
        [{"constants": {"a": a}} for a in (1, 2)],
        1,
    ),
    "two kinds of boundary": (
        {"equations": ["-k*lap(u) = 1"], "domain": LINE, "boundary": {"all": "u = 0"}, "unknowns": {"k": SCALE}},
        [{}, {"boundary": {"right": "dn(u) = 1"}}, {"boundary": {"right": "u = 2"}}],
        2,
    ),
    "nonlinear": (
        {
            "equations": ["dt(u) = k*lap(u) + q*u*(1 - u)"],
            "initial": ["u = a*x"],
            "domain": LINE | IN_TIME,
            "boundary": {"all": "dn(u) = 0"},
            "unknowns": {"k": SCALE, "q": OWN},
        },
        [{"constants": {"a": a}} for a in (0.3, 0.8)],
        2,
    ),
}


def together(solved, keys, experiments, **more):
    model = {"cells": 5, "order": 3, "steps": 6, "refine": False}
    return solved(**keys | {"model": model} | more, experiments={f"e{k}": own for k, own in experiments.items()})


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("draws", [1, 9])
def test_each_experiment_is_solved_as_if_it_were_alone(solved, name, draws):
    keys, experiments, systems = CASES[name]
    case, rng = together(solved, keys, dict(enumerate(experiments))), np.random.default_rng(0)
    assert len(case.model.layouts) == systems
    latents, points = rng.normal(size=(draws, case.model.size)), rng.uniform(size=(30, len(keys["domain"])))
    scalars = [unknown.name for unknown in case.problem.statement.unknowns]
    for k, own in enumerate(experiments):
        alone = together(solved, keys, {k: own})
        kept = [scalars.index(unknown.name) for unknown in alone.problem.statement.unknowns]
        expected = alone.values(f"u_e{k}", points, latents[:, [*kept, *range(len(scalars), case.model.size)]])
        np.testing.assert_allclose(case.values(f"u_e{k}", points, latents), expected, atol=1e-8)


@pytest.mark.parametrize("name", CASES)
def test_derivatives_of_an_observable_that_reads_several_experiments(solved, name):
    keys, experiments, _ = CASES[name]
    case, rng = together(solved, keys, dict(enumerate(experiments))), np.random.default_rng(1)
    model, points = case.model, rng.uniform(size=(7, len(keys["domain"])))
    texts = ["u_e0*dx(u_e1)", f"u_e{len(experiments) - 1}"]
    observables = [Observable(case.problem.quantity(text)[0].expression, points) for text in texts]
    latent, tangents, weights = rng.normal(size=model.size), rng.normal(size=(3, model.size)), rng.normal(size=(1, 14))
    linear, step = model.linearize(latent, observables), 1e-4
    above, below = ([model.linearize(latent + sign * step * v, observables) for v in tangents] for sign in (1, -1))
    slopes = np.array([a.value - b.value for a, b in zip(above, below, strict=True)]) / (2 * step)
    bends = np.vstack([a.vjp(weights) - b.vjp(weights) for a, b in zip(above, below, strict=True)]) / (2 * step)
    np.testing.assert_allclose(linear.jvp(tangents), slopes, atol=1e-5)
    np.testing.assert_allclose(linear.vjp(weights) @ tangents.T, weights @ slopes.T, atol=1e-5)
    np.testing.assert_allclose(linear.hessian(weights[0], np.zeros_like)(tangents), bends, atol=1e-4)


def test_wells_share_one_factorisation_for_a_solve_and_its_gradient(solved, monkeypatch):
    keys, experiments, _ = CASES["point sources of unknown strengths"]
    data = [{"table": {"x": [0.1], "y": [0.9], "value": [0.1]}, "noise": 1, "experiment": f"e{k}"} for k in range(3)]
    case = together(solved, keys, dict(enumerate(experiments)), data=data)
    storage = case.model.assembly(case.model.layouts[0]).storage
    factor, factored = storage.factor, []
    monkeypatch.setattr(storage, "factor", lambda matrix: factored.append(1) or factor(matrix))
    case.posterior.potential_and_gradient(np.full(case.posterior.size, 0.3))
    assert len(factored) == 1


def test_experiments_that_switch_at_different_times_keep_their_own_steps(solved):
    starts = np.linspace(0.05, 0.8, 12)
    case = solved(
        equations=["dt(u) = where(t > a, 1, 0) - u"],
        initial=["u = 0"],
        domain=IN_TIME,
        experiments={f"e{k}": {"constants": {"a": a}} for k, a in enumerate(starts)},
    )
    assert max(layout.scheme.restarts.sum() for layout in case.model.layouts) == 2
    assert case.values("u_e0 - u_e11", [0.9]) == pytest.approx(np.exp(-0.1) - np.exp(-0.85), abs=1e-5)


def test_an_executor_gets_each_operator_as_a_task(solved, monkeypatch):
    keys, experiments, _ = CASES["two kinds of boundary"]
    data = [{"table": {"x": [0.5], "value": [0.1]}, "noise": 1, "experiment": f"e{k}"} for k in range(3)]
    case, tasks = together(solved, keys, dict(enumerate(experiments)), data=data), []
    with ThreadPoolExecutor(2) as pool:
        submit = pool.submit
        monkeypatch.setattr(pool, "submit", lambda *task: tasks.append(1) or submit(*task))
        values = spread(case.posterior, Run(executor=pool)).model.observe(np.zeros((1, 1)))
    assert len(tasks) == 2
    np.testing.assert_allclose(values, [[1 / 8, 7 / 8, 9 / 8]])


def test_fitted_rows_and_heads_near_the_wells_can_be_read_together(solved):
    wells = {f"e{k}": {"constants": {"a": a}} for k, a in enumerate([0.5, 0.21, 0.77])}
    data = [{"table": {"x": [0.5], "y": [0.9], "value": [0.03]}, "noise": 0.01, "experiment": name} for name in wells]
    keys = {"equations": ["-lap(u) = delta(x - a, y - 0.5)"], "boundary": {"all": "u = 0"}}
    case = solved(**keys, domain=SQUARE, experiments=wells, data=data)
    table = case.problem.statement.tables[0]
    both = [Observable(table.expression, table.points), Observable(table.expression, np.array([[0.5, 0.53]]))]
    far, near = case.model.observe(np.zeros((1, 0)), both)[0]
    assert far == case.model.observe(np.zeros((1, 0)))[0, 0]
    assert near == pytest.approx(np.log(0.5393526 / 0.03) / (2 * np.pi), rel=5e-3)
