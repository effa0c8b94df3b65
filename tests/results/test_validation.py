import numpy as np
import pytest
from scipy import signal, stats

from pdeinfer.results.predict.new_sensors import NewSensors
from pdeinfer.results.validate import scoring
from pdeinfer.results.validate.sensitivity import power_scaling

LATE = {"holdout": {"x": {"above": 0.6}}}


def failures(result):
    return {check.name: check for check in result.checks if not check.passed}


def test_a_right_model_is_rarely_called_inadequate_and_its_intervals_cover(exact):
    results = [exact.solve(exact.line(60, seed=seed, table=LATE), 100) for seed in range(40)]
    assert sum(result.adequate is True for result in results) >= 39
    held_out = [result.to_dict()["validation"][1] for result in results]
    assert np.mean([score["coverage"] for score in held_out]) == pytest.approx(0.95, abs=0.025)
    assert np.mean([score["rms_error"] / score["predicted_error"] for score in held_out]) == pytest.approx(1, abs=0.08)


def test_correlated_errors_pass_where_the_noise_allows_for_them(exact):
    table = LATE | {"noise": {"sd": 0.001, "model_error": 0.1, "length": -1 / 199 / np.log(0.8)}}
    kicks = np.random.default_rng(0).standard_normal((20, 250))
    errors = signal.lfilter([0.6], [1, -0.8], kicks)[:, 50:]
    results = [exact.solve(exact.line(200, errors=each, table=table), 50) for each in errors]
    assert sum(result.adequate for result in results) >= 19
    assert np.mean([each.to_dict()["validation"][1]["coverage"] for each in results]) == pytest.approx(0.95, abs=0.04)


def test_a_fit_alone_cannot_confirm_a_model(line):
    assert line.adequate is None
    assert not failures(line)


def test_an_understated_sd_contradicts_the_model_but_not_the_sampler(exact):
    result = exact.solve(exact.line(60, stated_sd=0.05), 100)
    assert (result.trusted, result.adequate) == (True, False)
    assert list(failures(result)) == ["fit to u"]


def test_correlated_errors_of_the_right_size_are_noticed(exact):
    errors = signal.lfilter([0.6], [1, -0.8], np.random.default_rng(1).standard_normal(300))
    result = exact.solve(exact.line(300, errors=errors), 100)
    assert result.adequate is False
    assert "times too narrow" in failures(result)["residuals of u"].advice
    assert result.to_dict()["validation"][0]["lag1"] == pytest.approx(
        np.corrcoef(errors[1:], errors[:-1])[0, 1], abs=0.02
    )


def test_a_model_that_fits_but_cannot_extrapolate_fails_on_held_out_rows(exact):
    result = exact.solve(exact.line(60, bend=1.2, table=LATE), 100)
    assert result.adequate is False
    assert list(failures(result)) == ["held-out rows of u"]


def test_held_out_rows_of_unknown_noise_confirm_nothing(exact):
    problem = exact.line()
    slopes = {"table": {"x": [0.1, 0.2, 0.3], "value": [2.0, 2.5, 1.0]}, "observe": "dx(u)", "holdout": True}
    result = exact.solve(problem.replace(data=[*problem.data, slopes]), 100)
    assert result.adequate is None
    assert "cannot be judged" in failures(result)["held-out rows of dx_u"].detail
    assert exact.solve(problem.replace(data=[*problem.data, slopes | {"noise": 0.7}]), 100).adequate is True


def test_an_outlier_is_pointed_at(exact):
    errors = np.random.default_rng(0).standard_normal(201)
    errors[50] = 7
    result = exact.solve(exact.line(201, errors=errors), 100)
    assert "at (0.25)" in failures(result)["outliers in u"].detail
    assert result.adequate is None


def test_a_long_table_is_examined_in_part_and_stored_whole(exact):
    result = exact.solve(exact.line(30_000, stated_sd=0.07), 50)
    assert result.to_dict()["validation"][0]["rows"] == 5000
    assert result.tree["observed_data"]["u"].size == 30_000
    assert list(failures(result)) == ["fit to u"]


@pytest.mark.parametrize("engine", ["map", "dropout"])
def test_what_is_no_posterior_gets_no_verdict(exact, engine):
    assert exact.solve(exact.line(60, bend=3, table=LATE), 100, engine).adequate is None


def test_power_scaling_gives_the_derivatives_of_a_conjugate_posterior():
    precision, datum = 0.5, 3.0  # of the likelihood; the prior's is 1
    variance = 1 / (1 + precision)
    mean = datum * precision * variance
    draws = np.random.default_rng(0).normal(mean, np.sqrt(variance), 400_000)
    change = power_scaling(draws, -(draws**2) / 2)
    assert change["shift"] == pytest.approx(-np.log(2) * mean * np.sqrt(variance), rel=0.02)
    assert change["log_sd"] == pytest.approx(-np.log(2) * variance / 2, rel=0.03)


def test_an_unknown_that_the_data_do_not_inform_is_named(exact):
    unknowns = {"a": "Normal(0, 5)", "b": "Normal(0, 5)", "idle": "Uniform(0, 1)"}
    found = failures(exact.solve(exact.line(unknowns=unknowns)))
    assert set(found) == {"information", "prior sensitivity"}
    assert all("idle" in check.detail and ";" not in check.detail for check in found.values())


def test_a_prior_at_odds_with_the_data_is_named(exact):
    found = failures(exact.solve(exact.line(unknowns={"a": "Normal(0, 5)", "b": "Normal(0, 0.3)"})))
    assert "put b" in found["prior against data"].detail
    assert "moves b by -" in found["prior sensitivity"].detail


def test_periods_are_contiguous_and_have_gaps(exact):
    folds = scoring.folds_of(exact.line(100).statement.tables, 5, "auto")
    assert (sum(fold.scored["u"].astype(int) for fold in folds) == 1).all()
    assert list(np.flatnonzero(folds[1].scored["u"])) == list(range(20, 40))
    assert list(np.flatnonzero(folds[1].withheld["u"])) == list(range(18, 42))


def test_sensors_are_held_out_whole(exact):
    table = {"x": [0.9, 0.1, 0.5] * 4, "t": np.repeat(np.arange(4), 3), "value": np.arange(12.0)}
    tables = exact.line(domain={"x": [0, 1], "t": [0, 3]}, data=[{"table": table, "observe": "u"}]).statement.tables
    folds = scoring.folds_of(tables, 5, "auto")
    assert [set(tables[0].points[fold.withheld["u"], 0]) for fold in folds] == [{0.1}, {0.5}, {0.9}]
    assert [set(tables[0].points[fold.scored["u"], 1]) for fold in scoring.folds_of(tables, 2, "period")] == [
        {0, 1},
        {2, 3},
    ]


def test_the_log_score_is_the_exact_joint_density(exact):
    result = exact.solve(exact.line(40, table={"holdout": {"x": {"above": 0.1}}}))
    posterior = result.posterior
    (table,), (mean, covariance) = posterior.statement.held_out, exact.moments(posterior)
    design = 5 * np.column_stack([np.ones(len(table.value)), table.points])
    truth = stats.multivariate_normal(design @ mean, design @ covariance @ design.T + np.diag(table.sd**2))
    latents = result.latents.values.reshape(-1, 2)
    sensors = NewSensors.of(posterior.noise.on([table]), [table], posterior.statement.tables)
    score = scoring.log_score(sensors, table, latents @ design.T, latents[:, :0], np.random.default_rng(0))
    assert score == pytest.approx(truth.logpdf(table.value), abs=0.15)
