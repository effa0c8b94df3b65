"""hmc and nuts, their starts and their stopping rule, against exact posteriors and against ArviZ."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from scipy import signal

import pdeinfer
from pdeinfer.engines.diagnostics import diagnose
from pdeinfer.engines.execution.run import Run
from pdeinfer.engines.mcmc.hamiltonian import hmc
from pdeinfer.engines.mcmc.stopping import assess
from pdeinfer.posterior.outputs import Monitor
from pdeinfer.problem.settings import EngineSettings


def sample(posterior, name="hmc", ess=1500, seed=0, **keys):
    draws = hmc.sample(name, posterior, EngineSettings(**keys), Run(seed, ess))
    return draws, draws.latents.reshape(-1, posterior.size)


@settings(max_examples=15)
@given(st.floats(-0.5, 0.98), st.sampled_from([301, 5000]), st.floats(0, 0.5), st.sampled_from([1, 12]))
def test_diagnostics_are_those_of_arviz(correlation, length, spread, digits):
    from arviz_stats.base import array_stats

    rng = np.random.default_rng(length)
    series = signal.lfilter([1], [1, -correlation], rng.standard_normal((4, length)))
    series = np.round(series / series.std() + spread * rng.standard_normal((4, 1)), digits)  # rounding makes ties
    (ess,), (rhat,) = diagnose(series[..., None])
    expected = min(array_stats.ess(series, method="bulk"), array_stats.ess(series, method="tail", prob=(0.05, 0.95)))
    assert ess == pytest.approx(expected, rel=0.02)
    assert rhat == pytest.approx(array_stats.rhat(series), abs=2e-4)


@pytest.mark.parametrize("fault", ["stuck", "all stuck", "nan"])
def test_a_broken_chain_does_not_pass(toy, fault):
    monitor = Monitor(toy.posterior(np.eye(1), [0.0], 1.0))
    watched = np.random.default_rng(0).standard_normal((4, 2000, 1))
    assert assess(monitor, watched, 400).reached
    watched[slice(None) if fault == "all stuck" else 0] = np.nan if fault == "nan" else 0.0
    assert not assess(monitor, watched, 400).reached


@pytest.mark.parametrize(
    ("name", "model", "keys"),
    [
        ("hmc", "Traced", {}),
        ("hmc", "WithAdjoint", {}),
        ("hmc", "Traced", {"step_size": 0.08, "steps": 17, "mass": "identity"}),
        ("nuts", "Traced", {}),
        ("nuts", "WithAdjoint", {}),
    ],
)
def test_a_bent_posterior_is_matched(toy, name, model, keys):
    posterior = toy.posterior([[1.0, 0.3], [0.0, 0.4]], [0.9, 0.1], 0.25, bend=0.15, model=getattr(toy, model))
    exact = toy.quadrature(posterior, [0, 0], [5, 5])
    draws, latents = sample(posterior, name, **keys)
    assert all(check.passed for check in draws.checks)
    np.testing.assert_allclose((latents.mean(axis=0) - exact.mean) / exact.sd, 0, atol=0.1)
    np.testing.assert_allclose(latents.std(axis=0), exact.sd, rtol=0.07)
    if keys:
        np.testing.assert_allclose(draws.stats["step_size"], 0.08)
        assert (draws.stats["n_steps"] == 17).all()


def test_a_funnel_with_an_unknown_noise_level_is_matched(toy):
    posterior = toy.posterior(np.ones((4, 1)), [0.3, 0.35, 0.2, 0.31], None, model=toy.Traced)
    exact = toy.quadrature(posterior, [0.3, 0.5], [1.0, 3.0], points=801)
    latents = sample(posterior, ess=6000)[1]
    np.testing.assert_allclose((latents.mean(axis=0) - exact.mean) / exact.sd, 0, atol=0.06)
    assert latents[:, 1].std() == pytest.approx(exact.sd[1], rel=0.06)


def test_two_modes_get_their_true_shares(toy):
    posterior = toy.posterior([[0.0], [0.05]], [2.0, 0.03], 0.1, squares=[[1.0], [0.0]], model=toy.Traced)
    exact = toy.quadrature(posterior, [0], [3], points=6001)
    draws, latents = sample(posterior, ess=400)
    assert all(check.passed for check in draws.checks)
    assert latents.mean() == pytest.approx(exact.mean[0], abs=0.2)
    assert 0.1 < np.mean(latents < 0) < 0.5


def test_failed_solves_are_rejected_and_counted(toy):
    draws, latents = sample(toy.posterior(np.eye(1), [0.0], 1.0, edge=0.5), ess=100)
    assert latents.max() <= 0.5
    assert not next(check for check in draws.checks if check.name == "failed solves").passed


def test_the_same_seed_gives_the_same_draws(toy):
    posterior = toy.posterior([[1.0, 0.3], [0.0, 0.4]], [0.9, 0.1], 0.25, bend=0.15, model=toy.Traced)
    first, again, other = (sample(posterior, ess=100, seed=seed)[1] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first[:100], other[:100])


@pytest.mark.parametrize(
    ("engine", "noise"),
    [
        ({"kind": "hmc"}, 0.3),
        ({"kind": "hmc"}, "independent"),
        ({"kind": "hmc", "step_size": 0.05, "steps": 30}, 0.3),
        pytest.param({"kind": "nuts"}, 0.3, marks=pytest.mark.slow),
    ],
)
def test_a_small_network_matches_weighted_draws_of_its_prior(engine, noise):
    rows = pd.DataFrame({"x": [-0.8, -0.3, 0.1, 0.5, 0.9], "value": [0.2, 1.3, 0.6, 1.4, 0.4]})
    problem = pdeinfer.Problem(
        fields=["u"],
        domain={"x": [-1, 1]},
        unknowns={"k": "LogNormal(0, 0.5)"},
        data=[{"table": rows, "observe": "k*tanh(u) + 0.3*dx(u)", "noise": noise}],
        model={"kind": "network", "hidden": [3], "weights": "standard"},
        engine=engine,
    )
    posterior = pdeinfer.posterior_of(problem)
    prior = np.random.default_rng(0).standard_normal((400_000, posterior.size))
    weights = np.exp(-posterior.misfit(prior))
    assert weights.sum() ** 2 / (weights @ weights) > 1000
    result = pdeinfer.infer(problem, ess=2000)
    assert result.trusted
    for name, values in posterior.scalars(prior).items():
        mean = np.average(np.log(values), weights=weights)
        sd = np.sqrt(np.average((np.log(values) - mean) ** 2, weights=weights))
        draws = np.log(result.tree.posterior[name].values)
        assert abs(draws.mean() - mean) < 0.1 * sd
        assert draws.std() == pytest.approx(sd, rel=0.08)
