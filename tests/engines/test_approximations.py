"""map, laplace, vi and eki against exact posteriors; and that they are trusted only where they are right."""

from functools import partial

import numpy as np
import pytest

from pdeinfer.engines.approximate import eki, laplace, vi
from pdeinfer.engines.approximate.importance import Weighted, weigh
from pdeinfer.engines.execution.run import Run
from pdeinfer.engines.optimise import map as map_engine
from pdeinfer.engines.weights import pareto_k, pareto_limit
from pdeinfer.errors import InputError
from pdeinfer.posterior.adam import Adam
from pdeinfer.posterior.gaussian.low_rank import Gaussian
from pdeinfer.problem.settings import EngineSettings
from pdeinfer.problem.statement import Distribution

APPROXIMATIONS = {
    "laplace": (laplace, {}),
    "eki": (eki, {}),
    "low-rank vi": (vi, {"family": "low-rank"}),
    "full-rank vi": (vi, {"family": "full-rank"}),
}
every_approximation = pytest.mark.parametrize("name", APPROXIMATIONS)


def run(engine, posterior, seed=0, ess=400, **settings):
    if isinstance(engine, str):
        engine, settings = APPROXIMATIONS[engine][0], APPROXIMATIONS[engine][1] | settings
    return engine.run(posterior, EngineSettings(**settings), Run(seed, ess))


def trusted(draws):
    return all(check.passed for check in draws.checks if check.verdict == "trusted")


@pytest.mark.parametrize("shape", [0.2, 0.5, 0.9])
def test_pareto_k_is_the_tail_shape_and_agrees_with_arviz(shape):
    from arviz_stats.base import array_stats

    log_weights = -shape * np.log(np.random.default_rng(0).random(100_000))
    assert pareto_k(log_weights) == pytest.approx(shape, abs=0.1)
    assert pareto_k(log_weights) == pytest.approx(float(array_stats.psislw(-log_weights)[1]), abs=0.01)


@pytest.mark.parametrize(("shape", "passes"), [(0.2, True), (1.2, False)])
def test_pareto_k_is_that_of_the_uneven_weights_where_most_are_equal(shape, passes):
    uneven = -shape * np.log((np.arange(50) + 0.5) / 50)
    k = pareto_k(np.concatenate([uneven, 1e-9 * np.random.default_rng(0).normal(size=950)]))
    assert k == pytest.approx(shape, abs=0.2) and (k < pareto_limit(1000)) == passes


def test_the_limit_of_pareto_k_falls_with_few_draws(toy):
    assert [pareto_limit(draws) for draws in (0, 100, 1000, 10_000)] == pytest.approx([0, 1 / 2, 2 / 3, 0.7])
    posterior = toy.linear(3, 2, 0.1).posterior
    for count, passes in (100, False), (4000, True):
        log_weights = -0.62 * np.log((np.arange(count) + 0.5) / count)
        weighted = Weighted(posterior, np.random.default_rng(0).normal(size=(count, posterior.size)), log_weights, 0.5)
        assert 0.5 < weighted.pareto_k < 0.7 and weighted.passes(Run(0, ess=1)) == passes


def test_adam_is_that_of_optax():
    import optax

    reference = optax.scale_by_adam(b2=0.99, eps=0.1)
    adam, state = Adam(mean=0.0, square=0.0, steps=0), reference.init(np.zeros(3))
    for gradient in np.random.default_rng(0).normal(size=(20, 3)):
        adam, change = adam.step(gradient, decay=0.99, epsilon=0.1)
        expected, state = reference.update(gradient, state)
        np.testing.assert_allclose(change, expected, rtol=1e-5)


@every_approximation
def test_a_linear_model_is_trusted_with_the_exact_moments_and_evidence(toy, name):
    case = toy.linear(30, 12, 0.02)
    draws = run(name, case.posterior, ess=2000)
    assert trusted(draws)
    np.testing.assert_allclose((draws.latents[0].mean(axis=0) - case.mean) / case.sd, 0, atol=0.1)
    np.testing.assert_allclose(draws.latents[0].std(axis=0), case.sd, rtol=0.08)
    assert draws.details["log_evidence"] == pytest.approx(case.log_evidence, abs=0.05)


@pytest.mark.parametrize("name", [*APPROXIMATIONS, vi])
def test_without_data_each_prior_comes_back_under_its_own_name(toy, name):
    priors = {
        "b": Distribution("Normal", {"mean": 3.0, "sd": 0.1}, ""),
        "a": Distribution("LogNormal", {"mu": -2.0, "sigma": 0.5}, ""),
        "c": Distribution("Uniform", {"low": 1.0, "high": 4.0}, ""),
    }
    posterior = toy.posterior(np.zeros((0, 5)), [], 1.0, priors=priors)
    draws = run(name, posterior, ess=2000)
    values = posterior.scalars(draws.latents)
    assert trusted(draws)
    for found, mean, sd in [(values["b"], 3, 0.1), (np.log(values["a"]), -2, 0.5), (values["c"], 2.5, 0.75**0.5)]:
        assert found.mean() == pytest.approx(mean, abs=0.1 * sd)
        assert found.std() == pytest.approx(sd, rel=0.08)


@every_approximation
def test_doubling_the_noise_doubles_the_sd(toy, name):
    case = toy.linear(30, 3, 0.001)
    narrow, wide = (run(name, toy.posterior(case.matrix, case.observed, sd), ess=2000) for sd in (0.001, 0.002))
    np.testing.assert_allclose(wide.latents[0].std(axis=0) / narrow.latents[0].std(axis=0), 2, rtol=0.1)


@every_approximation
def test_the_same_seed_gives_the_same_draws(toy, name):
    posterior = toy.linear(8, 3, 0.1, bend=0.1).posterior
    first, again, other = (run(name, posterior, seed).latents for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first[0, :50], other[0, :50])


@pytest.mark.parametrize("name", ["laplace", "eki"])
def test_weights_correct_a_skewed_posterior_with_an_unknown_noise_level(toy, name):
    posterior = toy.linear(12, 1, 0.1, bend=0.3, known=False, seed=3).posterior
    exact = toy.quadrature(posterior, [0, 0], [4, 4], 801)
    draws = run(name, posterior, ess=4000)
    assert trusted(draws)
    np.testing.assert_allclose((draws.latents[0].mean(axis=0) - exact.mean) / exact.sd, 0, atol=0.06)
    np.testing.assert_allclose(draws.latents[0].std(axis=0), exact.sd, rtol=0.06)


@every_approximation
def test_a_curved_posterior_is_not_trusted(toy, name):
    parabola = toy.posterior([[0.0, 1.0]], [0.0], 0.003, squares=[[1.0, 0.0]])
    assert not trusted(run(name, parabola))


@every_approximation
def test_a_twin_mode_is_either_weighed_or_reported(toy, name):
    twins = toy.posterior([[0.01]], [1.0], 0.02, squares=[[1.0]])
    draws = run(name, twins)
    if name == "laplace":
        assert trusted(draws)
        assert np.mean(draws.latents > 0) == pytest.approx(0.5, abs=0.06)
    else:
        assert [check.name for check in draws.checks if not check.passed] == ["other modes"]


@pytest.mark.parametrize("seed", range(4))
def test_mean_field_is_too_narrow_on_correlated_unknowns_and_says_so(toy, seed):
    posterior = toy.posterior([[1.0, 1.0]], [0.5], 0.1)  # correlation -0.99
    draws = run(vi, posterior, seed)
    assert not trusted(draws)
    np.testing.assert_allclose(draws.latents[0].std(axis=0), 101**-0.5, rtol=0.12)
    assert trusted(run(vi, posterior, seed, family="full-rank"))


@pytest.mark.parametrize("family", ["mean-field", "low-rank", "full-rank"])
def test_vi_leaves_the_mode_for_the_best_gaussian(toy, family):
    """For one latent the bound is a one-dimensional integral, which can be maximised on a grid."""
    posterior = toy.posterior([[0.0]], [-0.1], 0.05, squares=[[1.0]], model=toy.Traced)
    nodes, weights = np.polynomial.hermite_e.hermegauss(20)
    widths = np.linspace(0.02, 0.3, 200)
    densities = posterior.log_density(np.outer(widths, nodes).reshape(-1, 1)).reshape(200, -1)
    bounds = densities @ weights / weights.sum() + np.log(widths) + 0.5
    assert run(vi, posterior, family=family).details["elbo"] == pytest.approx(bounds.max(), abs=0.03)


def test_full_rank_vi_refuses_what_it_cannot_hold(toy):
    with pytest.raises(InputError, match="low-rank"):
        run(vi, toy.posterior(np.ones((1, 2000)), [0.0], 1.0), family="full-rank")


@pytest.mark.parametrize("sd", [0.1, 0.001])
@pytest.mark.parametrize(("rows", "size"), [(40, 10), (40, 100), (40, 2000)])
def test_the_ensemble_has_the_posterior_spread_at_any_noise_level(toy, monkeypatch, rows, size, sd):
    monkeypatch.setattr(eki, "weigh", partial(weigh, count=0))  # the members themselves, uncorrected
    case = toy.linear(rows, size, sd, decay=1.5, model=toy.BlackBox)
    draws = run(eki, case.posterior)
    members = draws.latents[0]
    assert not trusted(draws)
    np.testing.assert_allclose((members @ case.informed.T).std(axis=0), case.informed_sd, rtol=0.15)
    np.testing.assert_allclose(members.std(axis=0), case.sd, rtol=0.15)


@pytest.mark.parametrize("size", [10, 2000])
def test_the_ensemble_settles_on_the_posterior_mean(toy, size):
    case = toy.linear(40, size, 0.001, decay=1.5, model=toy.BlackBox)
    error = (run(eki, case.posterior).latents[0].mean(axis=0) - case.mean) @ case.informed.T / case.informed_sd
    assert np.sqrt(np.mean(error**2)) < 0.25


def test_too_many_failed_solves_lose_trust(toy):
    draws = run(laplace, toy.posterior([[1.0]], [0.0], 1.0, edge=1.0))
    assert [check.name for check in draws.checks if not check.passed] == ["failed solves"]


def test_map_takes_the_highest_mode_and_is_never_trusted(toy):
    posterior = toy.posterior([[0.3], [-0.1]], [1.0, 0.5], 0.02, squares=[[1.0], [0.2]])
    grid = np.linspace(-3, 3, 60_001)[:, None]
    draws = run(map_engine, posterior)
    assert draws.latents.item() == pytest.approx(grid[np.argmax(posterior.log_density(grid))].item(), abs=1e-3)
    assert not trusted(draws)


@pytest.mark.parametrize("engine", [map_engine, laplace, vi])
def test_a_black_box_is_pointed_to_the_engines_that_can_run_it(toy, engine):
    with pytest.raises(InputError, match="eki and pcn"):
        run(engine, toy.linear(3, 2, 0.1, model=toy.BlackBox).posterior)


def test_a_gaussian_takes_a_new_marginal_and_keeps_its_conditional():
    rng, chosen, others = np.random.default_rng(0), np.array([0, 5]), [1, 2, 3, 4]
    old = Gaussian(rng.normal(size=6), np.linalg.qr(rng.normal(size=(6, 2)))[0].T, np.array([40.0, 3.0]))
    new = old.with_marginal(chosen, np.array([1.0, 2.0]), wanted := np.array([[0.5, 0.1], [0.1, 2.0]]))
    before, after = (np.linalg.matrix_power(each.apply_root(np.eye(6)), 2) for each in (old, new))
    np.testing.assert_allclose(new.mean[chosen], [1, 2])
    np.testing.assert_allclose(after[np.ix_(chosen, chosen)], wanted)
    np.testing.assert_allclose(np.linalg.inv(after)[others], np.linalg.inv(before)[others], atol=1e-10)
