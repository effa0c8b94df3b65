"""The default noise keeps the least-squares fit and gives honest intervals: on simulated series, and on real ones."""

import numpy as np
import pytest
from scipy.linalg import toeplitz
from scipy.signal import lfilter

import pdeinfer
from pdeinfer.posterior.gaussian import sandwich
from pdeinfer.posterior.gaussian.affine import gaussian_at_noise
from pdeinfer.posterior.likelihood.noise import Noise
from pdeinfer.posterior.model import ForwardModel, Traits
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.results.budget import Budget
from pdeinfer.results.validate.examination import Examination

SD = 0.02
SETS = 200
UNKNOWNS = {"level": "Normal(0, 1)", "mode": "Normal(0, 1)"}


def design_at(x, t):
    """The heat equation's slowest mode, of unknown amplitude, above an unknown level."""
    return np.column_stack([np.ones(len(t)), np.exp(-3 * t) * np.sin(np.pi * x)])


class Heat(ForwardModel):
    traits = Traits("heat")
    size = 2

    def __init__(self, design):
        self.design = design

    def observe(self, latents, observables=None, constants=None):
        return latents @ self.design.T


def data_sets(count, sensors=1, correlation=0.0, rows=500):
    x = np.repeat(np.linspace(0, 1, sensors + 2)[1:-1], rows // sensors)
    t = np.tile(np.linspace(0, 1, rows // sensors), sensors)
    rng = np.random.default_rng(0)
    truths, shocks = rng.standard_normal((count, 2)), SD * rng.standard_normal((count, sensors, rows // sensors))
    shocks[..., 1:] *= np.sqrt(1 - correlation**2)
    values = truths @ design_at(x, t).T + lfilter([1], [1, -correlation], shocks).reshape(count, rows)
    return {"x": x, "t": t, "value": t}, truths, values


def fitted(table, value):
    """The posterior under the default noise, and its exact Gaussian."""
    keys = {"fields": ["u"], "domain": {"x": [0, 1], "t": [0, 1]}, "unknowns": UNKNOWNS}
    problem = pdeinfer.Problem(**keys, define={"both": "level + mode"}, data={"table": table | {"value": value}})
    statement, design = problem.statement, design_at(table["x"], table["t"])
    least_squares = design @ np.linalg.lstsq(design, value)[0]
    noise = sandwich.adjusted(Noise.of(statement), statement.tables, least_squares, lambda rows: design.T)
    posterior = Posterior(statement, Heat(design), noise)
    return posterior, gaussian_at_noise(posterior, np.zeros(len(value)), design, np.zeros(3))


def failed_checks(posterior, gaussian):
    rng = np.random.default_rng(0)
    latents = np.hstack([gaussian.sample(rng, 400), rng.standard_normal((400, 3))])
    checks, _ = Examination.of(posterior, latents[None], {}, rng, Budget()).findings()
    return [check.name for check in checks if check.verdict == "adequate" and not check.passed]


def test_the_fit_is_least_squares_and_its_covariance_the_sandwich():
    table, _, (value,) = data_sets(1, correlation=0.8, rows=4000)
    design = design_at(table["x"], table["t"])
    bread = np.linalg.pinv(design)
    _, gaussian = fitted(table, value)
    np.testing.assert_allclose(gaussian.mean, bread @ value, atol=1e-4)
    exact = SD**2 * np.diag(bread @ toeplitz(0.8 ** np.arange(4000)) @ bread.T)
    np.testing.assert_allclose(np.sqrt(gaussian.variance()), np.sqrt(exact), rtol=0.12)


def test_the_noise_parameters_are_those_of_the_errors():
    table, _, (value,) = data_sets(1, correlation=0.9, rows=4000)
    white = 0.01 * np.random.default_rng(1).standard_normal(4000)
    noise = fitted(table, value + white)[0].noise
    found = {name: each.mean() for name, each in noise.values(np.random.default_rng(0).normal(size=(999, 3))).items()}
    expected = {"noise": 0.01, "noise_model_error": SD, "noise_length": -1 / 4000 / np.log(0.9)}
    assert found == pytest.approx(expected, rel=0.2)


def test_a_process_that_the_model_lacks_neither_bends_the_fit_nor_passes():
    table, _, (value,) = data_sets(1, rows=1000)
    value = value + 0.5 * np.maximum(table["t"] - 0.5, 0)
    posterior, gaussian = fitted(table, value)
    least = np.sqrt(np.linalg.lstsq(posterior.model.design, value)[1][0])
    assert np.linalg.norm(posterior.model.design @ gaussian.mean - value) < 1.1 * least
    assert "drift" in failed_checks(posterior, gaussian)


def test_a_wave_that_is_left_to_the_noise_does_not_pass():
    table, _, (value,) = data_sets(1)
    assert "signal in data" in failed_checks(*fitted(table, value + 0.2 * np.sin(60 * table["t"])))


@pytest.mark.slow
@pytest.mark.parametrize(("sensors", "correlation"), [(1, 0.99), (5, 0.9), (1, 0.9), (1, 0.0), (5, 0.0)])
def test_intervals_cover_and_right_models_pass(sensors, correlation):
    table, truths, values = data_sets(SETS, sensors, correlation)
    fits = [fitted(table, value) for value in values]
    means, sds = np.array([(each.mean, np.sqrt(each.variance())) for _, each in fits]).swapaxes(0, 1)
    coverage = np.mean(np.abs(means - truths) < 1.645 * sds, axis=0)
    alarms = [failed for fit in fits[::2] if (failed := failed_checks(*fit))]
    width = sds.mean(axis=0) / (SD * np.linalg.norm(np.linalg.pinv(fits[0][0].model.design), axis=1))
    print(sensors, correlation, "coverage", coverage, "width over white", width, "alarms", alarms, flush=True)
    slowest = correlation > 0.95  # the record is then only five correlation lengths long
    assert ((coverage >= (0.8 if slowest else 0.85)) & (coverage <= 0.95)).all()
    assert len(alarms) <= (0.06 if slowest else 0.02) * len(fits[::2])
    assert correlation or (width < 1.3).all()
