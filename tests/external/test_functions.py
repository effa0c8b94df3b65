import jax.numpy as jnp
import numpy as np
import pytest

import pdeinfer
from pdeinfer import InferenceError, InputError, Problem
from pdeinfer.posterior.model import Observable, Traceable

FIELD = {"fields": ["y"], "domain": {"x": [0, 1]}}


def test_a_callable_that_predicts_rows(line, tmp_path):
    result = pdeinfer.infer(Problem(**line.keys), model=lambda p: p["a"] + p["b"] * line.x)
    line.assert_found(result)
    result.save(tmp_path / "out")
    assert (tmp_path / "out" / "report.html").exists()


@pytest.mark.parametrize("engine", ["auto", "hmc"])
def test_a_jax_function_of_points(line, engine):
    problem = Problem(**line.keys, **FIELD, model=lambda p, at: p["a"] + p["b"] * jnp.asarray(at["x"]))
    assert isinstance(pdeinfer.posterior_of(problem).model, Traceable)
    result = pdeinfer.infer(problem, engine=engine)
    line.assert_found(result)
    assert float(result.predict("y", x=[0.5]).mean()) == pytest.approx(line.mean @ [1, 0.5], abs=0.01)


def test_a_saved_result_asks_for_its_function(line, tmp_path):
    def solver(p, at):
        return {"y": p["a"] + p["b"] * at["x"]}

    pdeinfer.infer(Problem(**line.keys, **FIELD), model=solver).save(tmp_path / "out")
    result = pdeinfer.load_result(tmp_path / "out")
    with pytest.raises(InputError, match="give it again"):
        result.predict("y", x=[0.123])
    result = pdeinfer.load_result(tmp_path / "out", function=solver)
    assert float(result.predict("y", x=[0.123]).mean()) == pytest.approx(line.mean @ [1, 0.123], abs=0.015)


@pytest.mark.parametrize(("limit", "trusted"), [(4.0, True), (0.0, False)])
def test_failed_runs_are_survived_and_counted(line, limit, trusted):
    def solver(p):
        if p["b"] > line.mean[1] + limit * 0.093:
            raise RuntimeError("diverged")
        return p["a"] + p["b"] * line.x

    found = pdeinfer.infer(Problem(**line.keys), model=solver, ess=1500 if trusted else 100, max_time=20).to_dict()
    assert found["trusted"] is trusted
    assert any("RuntimeError: 'diverged'" in check["detail"] for check in found["checks"])


def test_rows_keep_their_order_when_some_are_held_out(line):
    held = line.keys["data"] | {"name": "first", "holdout": True}
    partly = line.keys["data"] | {"name": "second", "holdout": {"x": {"above": 0.5}}}
    for answer in (np.arange(24.0), {"second": np.arange(12.0, 24), "first": np.arange(12.0)[:, None]}):
        problem = Problem(**line.keys | {"data": [held, partly]}, model=lambda p, answer=answer: answer)
        model = pdeinfer.posterior_of(problem).model
        assert model.observe(np.zeros((1, 2))).tolist() == [list(range(12, 18))]
        observables = [Observable(table.expression, table.points) for table in problem.statement.held_out]
        assert np.hstack(model.observe_each(np.zeros((1, 2)), observables)).tolist() == [[*range(12), *range(18, 24)]]


def test_cells_vectors_and_constants_reach_the_solver():
    problem = Problem(
        fields={"v": {"components": 2}},
        domain={"x": [0, 1], "y": [0, 1]},
        constants={"c": 10},
        unknowns={"m": "Cells(Normal(0, 1), shape=[3, 2])"},
        data={"table": {"x": [0.9, 0.1], "y": [0.1, 0.9], "value": [0, 0]}, "observe": "v[1] + m", "noise": 1},
        model=lambda p, at: np.column_stack([at["x"], p["c"] * p["m"][5] * at["y"]]),
    )
    np.testing.assert_allclose(pdeinfer.posterior_of(problem).predict(np.arange(6.0)[None]), [[5 + 2, 45 + 3]])


@pytest.mark.parametrize(
    ("solver", "error", "message"),
    [
        (lambda p: np.zeros(11), InputError, r"shape \(12,\).*not \(11,\)"),
        (lambda p: p["a"], InputError, r"shape \(12,\)"),
        (lambda p: p["alpha"], InferenceError, "KeyError: 'alpha'"),
        (lambda p: np.full(12, np.nan), InferenceError, "not finite"),
        ("external", InputError, "either a function"),
        ({"function": "os:system"}, InputError, "cannot name code"),
        ({"url": "file:///model"}, InputError, "not an address"),
    ],
)
def test_faults_in_the_solver_stop_the_run(line, solver, error, message):
    with pytest.raises(error, match=message):
        pdeinfer.posterior_of(Problem(**line.keys, model=solver))


def test_an_engine_that_needs_derivatives_names_those_that_do_not(line):
    with pytest.raises(InputError, match="pcn"):
        pdeinfer.infer(Problem(**line.keys), model=lambda p: p["a"] + p["b"] * line.x, engine="hmc")
