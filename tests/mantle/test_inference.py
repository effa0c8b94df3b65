import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy.interpolate import RectBivariateSpline

import pdeinfer
from pdeinfer.engines.acceleration import training
from pdeinfer.engines.execution.run import Run
from pdeinfer.engines.refinement.at_mode import fitted
from pdeinfer.linalg import threads
from pdeinfer.mantle import MantleModel
from pdeinfer.models.mantle.flow import MantleFlow
from pdeinfer.models.mantle.model import MODE_TOLERANCE
from pdeinfer.posterior.gaussian.low_rank import laplace
from pdeinfer.posterior.gaussian.mode import find_mode
from pdeinfer.posterior.model import Observable
from pdeinfer.symbolic.expression import Field

SMALL = Path(__file__).with_name("small.toml")


@pytest.fixture(scope="module")
def result():
    return pdeinfer.infer(pdeinfer.load(SMALL))


@pytest.fixture(scope="module")
def moments(result):
    """By quadrature over true solves."""
    posterior, latents = pdeinfer.posterior_of(result.problem), result.latents.values.reshape(-1, 2)
    knots = latents.mean(axis=0)[:, None] + latents.std(axis=0)[:, None] * np.linspace(-5, 5, 11)
    solved = posterior.predict(np.stack(np.meshgrid(*knots, indexing="ij"), -1).reshape(-1, 2)).T.reshape(2, 11, 11)
    fine = np.linspace(*knots[:, [0, -1]].T, 300).T
    rows = np.array([RectBivariateSpline(*knots, each)(*fine) for each in solved])
    grid = np.array(np.meshgrid(*fine, indexing="ij"))
    weights = np.exp(-np.sum(((rows - posterior.noise.observed[:, None, None]) / 3) ** 2 + grid**2, axis=0) / 2).ravel()
    mean = np.average(grid.reshape(2, -1), 1, weights)
    return mean, np.sqrt(np.diag(np.cov(grid.reshape(2, -1), aweights=weights)))


@pytest.mark.parametrize("training_points", [None, 2])
def test_the_draws_match_quadrature_even_if_the_emulator_cannot_grow(result, moments, training_points, monkeypatch):
    if training_points:
        monkeypatch.setattr(training, "_MOST_NUMBERS", 3 * training_points)
        result = pdeinfer.infer(result.problem, ess=100)
    (mean, sd), latents = moments, result.latents.values.reshape(-1, 2)
    assert np.abs((latents.mean(axis=0) - mean) / sd).max() < 0.2
    assert latents.std(axis=0) == pytest.approx(sd, rel=0.15)
    passed = {check.name: check.passed for check in result.checks}
    assert passed["emulator"] and passed["weighted draws"]


def test_the_mesh_check_estimates_how_far_a_finer_mesh_moves_the_mode(result, monkeypatch):
    details, modes = result.to_dict()["engine_details"], []
    monkeypatch.setitem(MODE_TOLERANCE, 2, 1e-4)
    for refine in (0, 1):
        posterior = replace(result.posterior, model=MantleModel(result.problem.statement, refine))
        modes.append(find_mode(posterior, posterior.unknowns.latent(details["mode"])))
    shifts = (modes[1].latent - modes[0].latent) / np.sqrt(laplace(posterior, modes[1]).variance())
    assert np.abs(shifts).max() > 0.15
    assert list(details["shifts_in_sd"].values()) == pytest.approx(shifts, rel=0.25, abs=0.05)
    assert result.trusted == (max(map(abs, details["shifts_in_sd"].values())) <= 0.3)


def test_the_mesh_check_does_not_take_for_noise_what_the_unknowns_absorb():
    """One row says nothing of a small noise, on any mesh."""
    row = {"table": {"angle": [7], "value": [20]}, "observe": "v", "noise": {"sd": "LogNormal(median=0.05, factor=2)"}}
    problem = pdeinfer.load(SMALL).replace(data=[row])
    fit = fitted(pdeinfer.posterior_of(problem), None, problem.engine, Run())
    finer = fit.model.finer("space")
    assert abs(finer.observe(fit.centre[None]).item() - 20) > 5 * 0.05
    true = find_mode(replace(fit.posterior, model=finer), fit.mode.latent).latent - fit.mode.latent
    assert fit.error(finer).step == pytest.approx(true, abs=0.03)


def test_a_mesh_that_fails_its_check_is_reported_before_the_sampling(monkeypatch, caplog):
    monkeypatch.setattr(MantleModel, "accuracy", MantleModel.accuracy._replace(shift=0.01))
    monkeypatch.setattr(training.Training, "__post_init__", lambda _: sys.exit())
    with pytest.raises(SystemExit):
        pdeinfer.infer(pdeinfer.load(SMALL))
    assert "will not be trusted: mesh" in caplog.text and "Lower finest" in caplog.text


def test_a_table_without_noise_gets_a_model_error_for_its_rows_and_one_for_its_patches():
    rows = {"angle": [2, 6, 10, 18], "value": [20, 22, 19, -8], "sd": [1, 1, 1, 1]}
    problem = pdeinfer.load(SMALL).replace(data=[{"table": rows, "observe": "v"}])
    assert pdeinfer.posterior_of(problem).noise.names == ("model_error", "noise_offset")


def test_a_mesh_that_is_not_checked_is_not_trusted(result):
    keys = result.problem.mantle.model_dump(exclude_unset=True)
    unchecked = result.problem.replace(mantle=keys | {"mesh": keys["mesh"] | {"check": False}})
    assert not next(check for check in pdeinfer.infer(unchecked, engine="map").checks if check.name == "mesh").passed


def test_a_saved_result_predicts_what_true_solves_give_also_under_other_constants(result, tmp_path):
    result.save(tmp_path)
    saved, model = pdeinfer.load_result(tmp_path), MantleModel(result.problem.statement)
    assert "could not be drawn" not in (tmp_path / "report.html").read_text()
    assert saved.plot("flow").axes and saved.plot("pairs").axes
    for constants in ({}, {"mu_lower": 3e21}):
        predicted = saved.predict("v", angle=[7], constants=constants, draws=5)
        latents = saved.latents.sel(draw=predicted["draw"]).values.reshape(-1, 2)
        true = model.observe_each(latents, [Observable(Field("v"), np.array([[7.0]]))], constants)[0]
        assert predicted.values.ravel() == pytest.approx(true.ravel(), rel=0.03)
    assert saved.ask().summary().loc["shear_trench", "sd"] > 0


def test_a_saved_answer_has_the_error_of_the_mesh_without_a_new_solve(result, tmp_path, monkeypatch):
    result.save(tmp_path)
    mode = result.posterior.unknowns.latent(result.to_dict()["engine_details"]["mode"])[None]
    where = [Observable(Field("v"), np.array([[7.0]]))]
    coarse, fine = (MantleModel(result.problem.statement, refine).observe(mode, where).item() for refine in (0, 1))
    monkeypatch.delattr(MantleFlow, "solve")
    (answer,) = pdeinfer.load_result(tmp_path).ask({"v7": {"value": "v", "at": {"angle": 7}}}).to_dict()["v7"]
    assert answer["error"] == pytest.approx(abs(fine - coarse), rel=0.05)


def test_solves_side_by_side_do_not_depend_on_the_threads(monkeypatch):
    statement, latents, found = pdeinfer.load(SMALL).statement, np.random.default_rng(0).standard_normal((6, 2)), []
    for count in (1, 3):
        monkeypatch.setattr(threads, "COUNT", count)
        (model := MantleModel(statement)).solve_ahead(latents, tangents=True)
        found.append([(each.value, each.jacobian()) for each in map(model.linearize, latents)])
        assert model.flow.solves == len(latents)
    np.testing.assert_equal(*found)
    alone = MantleModel(statement).observe(latents)
    assert np.array([value for value, _ in found[0]]) == pytest.approx(alone, rel=2e-3)


def test_bfgs_from_a_coarser_hessian_ends_at_the_mode_of_gauss_newton_without_a_tangent(monkeypatch):
    problem = with_keys(pdeinfer.load(SMALL), mesh={"continuation": 1})
    problem = problem.replace(data=[{"file": "small.csv", "observe": "v", "noise": {"sd": "LogNormal(1.5, 1)"}}])
    monkeypatch.setitem(MODE_TOLERANCE, 2, 1e-3)
    plain = fitted(pdeinfer.posterior_of(problem), None, problem.engine, Run())
    posterior = pdeinfer.posterior_of(problem)
    monkeypatch.setattr(posterior.model, "_computed", partial(readings_only, posterior.model._computed))
    updated = fitted(posterior, None, problem.replace(engine={"optimiser": "bfgs"}).engine, Run())
    assert updated.mode.converged and np.linalg.norm(plain.gaussian.whiten(updated.mode.latent)) < 0.3
    assert updated.mode.potential == pytest.approx(plain.mode.potential, abs=0.3)


def readings_only(computed, what, latent):
    assert what == "readings"
    return computed(what, latent)


def test_a_killed_run_resumes_without_solving_anything_twice(tmp_path, monkeypatch):
    problem, solve, count = pdeinfer.load(SMALL), MantleFlow.solve, [0]

    def counted(*arguments):
        count[0] += 1
        if count[0] == fatal:
            raise SystemExit
        return solve(*arguments)

    monkeypatch.setattr(MantleFlow, "solve", counted)
    fatal = None
    whole = pdeinfer.infer(problem, engine="map")
    needed, fatal, count[0] = count[0], 4, 0
    with pytest.raises(SystemExit):
        pdeinfer.infer(problem, engine="map", checkpoint=tmp_path / "kept")
    resumed = pdeinfer.infer(problem, engine="map", checkpoint=tmp_path / "kept")
    assert needed > 4 and count[0] <= needed + 1
    assert resumed.summary()["mean"].values == pytest.approx(whole.summary()["mean"].values, rel=1e-3)


def on_two_ranks(*arguments, prelude=""):
    program = [sys.executable, "-c", f"{prelude}\nfrom pdeinfer.cli import main; main()"]
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", *program, "run", SMALL, *arguments]
    quiet = {"OMP_NUM_THREADS": "1", "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"}
    return subprocess.run(command, env=os.environ | quiet, capture_output=True, text=True, timeout=600)


@pytest.mark.slow
def test_two_ranks_stay_in_step_when_the_first_warns_of_the_mesh(tmp_path):
    strict = "from pdeinfer.mantle import MantleModel as M; M.accuracy = M.accuracy._replace(shift=0.01)"
    ran = on_two_ranks("--engine", "laplace", "--out", tmp_path, prelude=strict)
    assert ran.returncode == 3 and ran.stderr.count("will not be trusted: mesh") == 1, ran.stderr


@pytest.mark.slow
def test_two_ranks_find_what_one_does(result, tmp_path):
    ran = on_two_ranks("--out", tmp_path)
    assert ran.stdout.count("saved in") == 1, ran.stderr
    shared, alone = json.loads((tmp_path / "summary.json").read_text()), result.to_dict()
    assert shared["engine_details"]["mode"] == pytest.approx(alone["engine_details"]["mode"], rel=1e-3)
    for name, figures in alone["predictions"].items():
        assert abs(shared["predictions"][name][0]["mean"] - figures[0]["mean"]) < 0.25 * figures[0]["sd"], name


@pytest.mark.slow
def test_the_twin_example_recovers_its_truth(request):
    problem = pdeinfer.load(request.config.rootpath / "examples" / "mantle-twin" / "problem.toml")
    found = pdeinfer.infer(problem)
    influence, truth = found.to_dict()["prior_influence"], found.posterior.unknowns.latent(problem.simulate.truth)
    assert found.trusted
    assert all(
        abs(each["centre"] - true) < 3 * each["width"] for each, true in zip(influence.values(), truth, strict=True)
    )
    assert sum(each["width"] < 0.5 for each in influence.values()) >= 3


def with_keys(problem, **mantle):
    keys = problem.mantle.model_dump(exclude_unset=True)
    return problem.replace(mantle=keys | {name: keys.get(name, {}) | own for name, own in mantle.items()})


def test_adjoints_choose_a_part_of_the_cells_whose_halving_shows_the_error_of_all(request):
    twin = pdeinfer.load(request.config.rootpath / "examples" / "mantle-twin" / "problem.toml")
    model = MantleModel(with_keys(twin, mesh={"check": "adjoint"}).statement)
    whole, latent = MantleModel(model.statement, 1), np.zeros((1, model.size))
    whole.neighbour, partial, own = model, model.finer("space"), model.observe(latent)
    estimate, error = (each.observe(latent) - own for each in (partial, whole))
    assert np.linalg.norm(estimate - error) < 0.15 * np.linalg.norm(error)
    assert partial.flow.stokes.unknowns < 0.5 * whole.flow.stokes.unknowns


def test_a_saved_result_keeps_the_adjoint_estimate(result, tmp_path):
    guided = pdeinfer.infer(with_keys(result.problem, mesh={"check": "adjoint"}), engine="map")
    guided.save(tmp_path)
    model, where = MantleModel(guided.problem.statement), [Observable(Field("v"), np.array([[7.0]]))]
    model.centre_on(mode := guided.latents.values.ravel())
    coarse, fine = (each.observe(mode[None], where).item() for each in (model, model.finer("space")))
    (answer,) = pdeinfer.load_result(tmp_path).ask({"v7": {"value": "v", "at": {"angle": 7}}}).to_dict()["v7"]
    assert answer["error"] == pytest.approx(abs(fine - coarse), rel=0.05)


@pytest.mark.parametrize(("factor", "passes"), [(1.05, True), (4, False)])
def test_new_solves_pass_the_gaussian_only_where_the_flow_is_nearly_linear(factor, passes):
    problem = with_keys(pdeinfer.load(SMALL), mesh={"check": False})
    medians = {"mu_upper": 1e20, "w_trench": 8e-4}
    unknowns = {name: f"LogNormal(median={median}, factor={factor})" for name, median in medians.items()}
    value = MantleModel(problem.replace(unknowns=unknowns).statement).observe(np.zeros((1, 2)))[0, :1]
    data = [{"table": {"angle": problem.statement.tables[0].points[:1, 0], "value": value}, "observe": "v", "noise": 1}]
    found = pdeinfer.infer(problem.replace(unknowns=unknowns, data=data), engine="laplace")
    assert {check.name: check.passed for check in found.checks}["Gaussian"] == passes
