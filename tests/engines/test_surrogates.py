"""A surrogate must not change an answer, and its one test must catch it where it would."""

from dataclasses import dataclass, replace

import cloudpickle
import numpy as np
import pytest

import pdeinfer
from pdeinfer.engines.acceleration.pool import Pool
from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.engines.surrogates.by_table import ByTable
from pdeinfer.engines.surrogates.check import spread, verified
from pdeinfer.engines.surrogates.emulator import Emulator
from pdeinfer.engines.surrogates.polynomial import Interpolant, Region, Spreads
from pdeinfer.posterior.model import Observable, Wrapper
from pdeinfer.symbolic.expression import Field

TIMES = np.linspace(0.2, 2, 10)


def decay(solver, **keys):
    values = 2 * np.exp(-0.7 * TIMES) + 0.01 * np.random.default_rng(0).standard_normal(10)
    return pdeinfer.Problem(
        fields=["u"],
        domain={"t": [0, 4]},
        unknowns={"a": "LogNormal(0, 1)", "k": "LogNormal(0, 1)"},
        data=[{"table": {"t": TIMES, "value": values}, "noise": 0.01}],
        model=solver,
        **keys,
    )


def exponential(parameters, points):
    return parameters["a"] * np.exp(-parameters["k"] * points["t"])


def exact_moments(problem, solver):
    a, k = np.meshgrid(np.linspace(1.9, 2.1, 300), np.linspace(0.65, 0.75, 300))
    misses = solver({"a": a[..., None], "k": k[..., None]}, {"t": TIMES}) - problem.statement.tables[0].value
    weights = np.exp(-np.sum(misses**2, axis=-1) / 2e-4 - (np.log(a) ** 2 + np.log(k) ** 2) / 2) / (a * k)
    mean = np.average(k, weights=weights)
    return mean, np.sqrt(np.average((k - mean) ** 2, weights=weights))


def stepped(parameters, points):
    return exponential(parameters, points) + 0.004 * (parameters["k"] > 0.697)


@pytest.mark.parametrize(("solver", "spared"), [(exponential, True), (stepped, False)])
def test_a_black_box_is_spared_its_runs_only_where_it_is_smooth(solver, spared, tmp_path):
    runs = []
    problem = decay(lambda *given: runs.append(1) or solver(*given), engine={"ess": 4000})
    result, (mean, sd) = pdeinfer.infer(problem), exact_moments(problem, solver)
    assert result.trusted and (len(runs) < 4000) == spared
    assert result.summary().loc["k", "mean"] == pytest.approx(mean, abs=0.08 * sd)
    assert result.summary().loc["k", "sd"] == pytest.approx(sd, rel=0.06)
    result.save(tmp_path)
    later = pdeinfer.load_result(tmp_path, solver).predict("u", t=[3.0])
    np.testing.assert_allclose(later, result.predict("u", t=[3.0]))


def test_each_mode_of_a_black_box_has_its_own_polynomial(tmp_path):
    def squared(parameters, points):
        runs.append(1)
        return exponential({"a": 2.0, "k": parameters["r"] ** 2}, points)

    runs = []
    problem = decay(squared, engine={"ess": 4000}).replace(unknowns={"r": "Normal(0.5, 1)"})
    result = pdeinfer.infer(problem)
    draws = result.tree["posterior"]["r"].values
    root = np.sqrt(0.7)
    assert result.trusted and len(runs) < 2000
    assert np.mean(draws > 0) == pytest.approx(1 / (1 + np.exp(-root)), abs=0.03)  # the prior's odds of the two roots
    assert np.abs(draws).mean() == pytest.approx(root, abs=0.005)
    result.save(tmp_path)
    runs.clear()
    later = pdeinfer.load_result(tmp_path, squared).predict("u", t=[3.0])
    assert len(runs) < 500
    assert float(later.mean()) == pytest.approx(np.mean(2 * np.exp(-3 * draws**2)), rel=2e-3)


def test_a_solver_with_errors_far_below_the_noise_still_has_a_polynomial():
    def jittery(parameters, points):
        return exponential(parameters, points) + 5e-5 * np.sin(1e5 * parameters["k"] * points["t"])

    problem = decay(jittery)
    result, (mean, sd) = pdeinfer.infer(problem), exact_moments(problem, jittery)
    assert result.trusted and any(check.name == "surrogate" for check in result.checks)
    assert result.summary().loc["k", "mean"] == pytest.approx(mean, abs=0.15 * sd)
    assert result.summary().loc["k", "sd"] == pytest.approx(sd, rel=0.1)


def test_tables_are_interpolated_in_their_own_coefficients_and_solved_beyond_them():
    problem = pdeinfer.Problem(
        fields=["u"],
        equations=["dt(u) = -exp(mu + tau*e)*u"],
        initial=["u = a"],
        domain={"t": [0, 2]},
        unknowns={"e": {"prior": "Normal(0, 1)", "shared": False}} | dict.fromkeys(["mu", "tau", "a"], "Normal(0, 1)"),
        experiments={"one": {}, "two": {}},
        data=[{"table": {"t": TIMES, "value": TIMES}, "noise": 0.1, "experiment": name} for name in ("one", "two")],
    )
    posterior, centre = pdeinfer.posterior_of(problem), np.full(5, 0.5)
    quick = ByTable.of(posterior.model, posterior.statement, centre, 0.6 * np.eye(5))
    latents = centre + np.geomspace(0.01, 1, 40)[:, None] * np.random.default_rng(0).standard_normal((40, 5))
    assert 10 < quick.interpolants[0].region.holds(latents).sum() < 40
    as_a_worker_has_it = cloudpickle.loads(cloudpickle.dumps(quick))
    np.testing.assert_allclose(as_a_worker_has_it.observe(latents), posterior.model.observe(latents), atol=1e-3)


def test_an_emulator_of_any_model_gives_its_fields_between_the_solves():
    posterior, rng = pdeinfer.posterior_of(decay(exponential)), np.random.default_rng(0)
    points, others = 0.1 * rng.standard_normal((20, 2)), rng.uniform(-0.1, 0.1, (20, 2))
    emulator = Emulator.trained(posterior.model, posterior.statement, points, lambda rows: rows)
    asked = [Observable(Field("u"), np.array([[0.1], [3.0]]))]
    for observables in (None, asked):
        true = posterior.model.observe(others, observables)
        assert np.all(np.abs(emulator.observe(others, observables) - true).mean(axis=0) < 0.01 * true.std(axis=0))


def test_an_emulator_gives_each_experiment_a_kriging_in_its_own_latents():
    def both(parameters):
        return np.exp(np.outer([parameters["a"], parameters["b"]], TIMES) * parameters["shared"]).ravel()

    unknowns = dict.fromkeys(("a", "shared", "b"), "LogNormal(-1, 0.5)")
    data = [{"table": {"value": np.ones(20)}, "noise": 1}]
    problem, rng = pdeinfer.Problem(unknowns=unknowns, data=data, model={"function": both}), np.random.default_rng(0)
    model, (points, others) = pdeinfer.posterior_of(problem).model, rng.uniform(-1.5, 1.5, (2, 30, 3))
    emulator = Emulator.trained(model, problem.statement, points, lambda rows: rows / 100)
    assert [part.used.tolist() for part in emulator.parts] == [[False, True, True], [True, True, False]]
    restored, true = Emulator.restored(model, problem.statement, emulator.state()), model.observe(others)
    np.testing.assert_allclose(restored.observe(others), emulator.observe(others))
    apart, whole = (
        np.std(each.observe(others) - true) for each in (emulator, replace(emulator, parts=(), _regressions={}))
    )
    assert apart < min(0.01 * true.std(), whole / 2)


@dataclass(frozen=True, eq=False)
class Distorted(Wrapper):
    gain: float = 1.0
    offset: float = 0.0

    def observe(self, latents, observables=None, constants=None):
        return self.gain * self.model.observe(latents) + self.offset


def judged(seed, exact=False, **distortion):
    """The true posterior of each latent is N(0, 1 / 101). The draws are exact for the distorted model."""
    data = [{"table": {"value": [0.0, 0.0]}, "noise": 0.1}]
    problem = pdeinfer.Problem(
        unknowns=dict.fromkeys("ab", "Normal(0, 1)"), data=data, model=lambda p: [p["a"], p["b"]]
    )
    true = pdeinfer.posterior_of(problem)
    model = Distorted(true.model, **distortion)
    precision = 1 + 100 * model.gain**2
    latents = np.random.default_rng(seed).normal(
        -100 * model.gain * model.offset / precision, precision**-0.5, (2, 2000, 2)
    )
    keys = {"name": "surrogate", "solves": 48, "limit": 0.3, "advice": "", "exact": exact}
    return verified(true, replace(true, model=model), Draws("exact", latents, []), Run(seed), **keys)[:2]


def test_a_surrogate_that_narrows_the_posterior_by_a_third_fails():
    assert not any(judged(seed, gain=1.5)[1].passed for seed in range(20))


def test_the_weights_of_the_new_solves_undo_a_shift():
    draws, check = judged(0, offset=0.03)
    assert check.passed and np.abs(draws.latents.mean(axis=(0, 1))).max() < 0.006


def test_exact_draws_dilute_the_error_of_the_others_and_hide_none():
    tenth, nearly_all = np.arange(4000) % 10 == 0, np.arange(4000) % 80 > 0
    assert not any(judged(seed, tenth, gain=1.5)[1].passed for seed in range(20))
    assert judged(0, nearly_all, gain=1.5)[1].passed


def test_exact_draws_count_when_fewer_are_left_than_the_test_may_solve():
    assert judged(0, np.arange(4000) % 100 > 0, gain=1.3)[1].passed and not judged(0, gain=1.3)[1].passed


@pytest.mark.parametrize(("bias", "exact"), [(0.0, 0.0), (0.0, 0.6), (0.8, 0.3), (-0.8, 0.9)])
def test_the_spread_with_exact_draws_is_that_of_all_weights(bias, exact):
    errors = np.random.default_rng(0).normal(bias, 0.3, 1000)
    weights = np.append(np.exp(-errors), np.ones(round(1000 * exact / (1 - exact))))
    assert spread(errors, exact) == pytest.approx(weights.std() / weights.mean(), rel=2e-3)


def pool_of(latents, details=None, **distortion):
    """With the true posterior, which is N(0, 1 / 101)."""
    data = [{"table": {"value": [0.0]}, "noise": 0.1}]
    true = pdeinfer.posterior_of(pdeinfer.Problem(unknowns={"a": "Normal(0, 1)"}, data=data, model=lambda p: [p["a"]]))
    wrong = replace(true, model=Distorted(true.model, **distortion))
    return Pool(Draws("exact", latents, [], details=details or {}), wrong, Run(ess=1000)), true


def test_a_pool_of_wrong_draws_is_put_right_by_its_solves():
    pool, true = pool_of(np.random.default_rng(0).normal(3 / 101, 101**-0.5, (4, 5000, 1)), offset=-0.03)
    assert pool.resampled()[0].flat.mean() == pytest.approx(0.03, abs=0.01)

    def solve(offset):
        solved = replace(true, model=Distorted(true.model, offset=offset))
        pool.update(pool.weighted.posterior, pool.sample.flat, solved.misfit(pool.sample.flat))

    solve(0.0)
    draws, exact = pool.resampled()
    assert exact.all() and (draws.flat.mean(), draws.flat.std()) == pytest.approx((0, 0.1), abs=0.01)
    assert pool.topped_up() and len(pool.solved) == 2500 and 1000 < draws.ess["a"] < 2200
    solve(0.025)
    assert not pool.resampled()[0].checks[-1].passed
    assert pool.topped_up() and 2500 < len(pool.solved) <= 5000
    solve(0.15)
    assert pool.efficiency < 0.2 and not pool.topped_up()


def test_the_weights_of_a_pool_correct_the_evidence():
    latents = np.random.default_rng(0).normal(0, 26**-0.5, (1, 4000, 1))
    pool, true = pool_of(latents, {"log_evidence": -np.log(26) / 2}, gain=0.5)
    pool.update(true, [], [])
    assert pool.resampled()[0].details["log_evidence"] == pytest.approx(-np.log(101) / 2, abs=0.05)


def test_a_pool_that_lacks_a_tail_fails_though_its_ess_is_enough():
    rng = np.random.default_rng(0)
    pool, true = pool_of(rng.normal(0, 101**-0.5, (4, 5000, 1)))
    weights = 1 + 0.01 * rng.permutation(np.linspace(0, 1, len(pool.sample.flat) + 1)[1:]) ** -0.9
    pool.update(true, pool.sample.flat, true.misfit(pool.sample.flat) - np.log(weights))
    assert not pool.topped_up() and pool.weighted.resampled_ess > 1000 and pool.weighted.pareto_k > 0.7


def test_a_decay_over_many_orders_of_magnitude_is_interpolated_by_its_logarithm():
    def solve(latents):
        return np.exp(-(20 + 8 * latents[:, :1] + latents[:, 1:] ** 2) * TIMES)

    interpolant = Interpolant.of(solve, Region(np.zeros(2), np.eye(2)), Spreads([len(TIMES)]).excess)
    latents = np.random.default_rng(0).uniform(-0.7, 0.7, (50, 2))
    assert interpolant(latents, solve) == pytest.approx(solve(latents), rel=1e-8, abs=0)


def test_tiles_spare_the_solves_along_a_ridge_that_curves_out_of_one_polynomial():
    """The data give only a + k, and the priors are wide."""
    runs, times = [], TIMES[:4]

    def solver(parameters, points):
        runs.append(1)
        return np.exp(-(parameters["a"] + parameters["k"]) * points["t"])

    data = [{"table": {"t": times, "value": np.exp(-2 * times)}, "noise": 0.01}]
    result = pdeinfer.infer(decay(solver).replace(data=data), ess=2000)
    a, k = np.exp(np.meshgrid(*[np.linspace(-4, 1.5, 900)] * 2))
    misses = np.exp(-(a + k)[..., None] * times) - np.exp(-2 * times)
    weights = np.exp(-np.sum(misses**2, axis=-1) / 2e-4 - (np.log(a) ** 2 + np.log(k) ** 2) / 2)
    sd = np.sqrt(np.cov(k.ravel(), aweights=weights.ravel()))
    assert result.trusted and len(runs) < 6000  # most of them for the fields
    assert result.summary().loc["k", "mean"] == pytest.approx(np.average(k, weights=weights), abs=0.08 * sd)
    assert result.summary().loc["k", "sd"] == pytest.approx(sd, rel=0.06)
