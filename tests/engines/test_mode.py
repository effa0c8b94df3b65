import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import optimize

from pdeinfer.errors import InferenceError
from pdeinfer.posterior.gaussian.curvature import DenseJacobian
from pdeinfer.posterior.gaussian.least_squares import Fit, minimise
from pdeinfer.posterior.gaussian.low_rank import laplace
from pdeinfer.posterior.gaussian.mode import find_mode

METHODS = ["gauss-newton", "gauss-newton-cg", "newton-cg", "bfgs"]


@given(st.integers(0, 12), st.integers(1, 12), st.integers(-3, 9), st.floats(1, 100))
def test_a_dense_step_solves_the_damped_problem_at_any_stiffness(rows, size, exponent, shift):
    rng = np.random.default_rng(rows + 13 * size)
    matrix, residual = 10.0**exponent * rng.normal(size=(rows, size)), 10.0**exponent * rng.normal(size=rows)
    offset = rng.normal(size=size)
    stacked = np.vstack([matrix, np.sqrt(shift) * np.eye(size)])
    exact = np.linalg.lstsq(stacked, -np.concatenate([residual, offset / np.sqrt(shift)]), rcond=1e-30)[0]
    np.testing.assert_allclose(DenseJacobian(matrix).step(residual, offset, shift)[0], exact, atol=1e-6)


def test_the_descent_follows_a_narrow_curved_valley():
    def on_circle(z):
        return Fit(np.array([1e4 * (z @ z - 1)]), lambda: 2e4 * z[None])

    found = minimise(on_circle, np.array([-0.6, 0.8]), np.array([3.0, 0.0]), tolerance=1e-8)
    assert found.converged
    np.testing.assert_allclose(found.latent, [1, 0], atol=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_finds_the_mode_of_a_nonlinear_model(toy, method):
    posterior = toy.linear(30, 60, 0.01, bend=0.2).posterior
    exact = optimize.minimize(posterior.potential_and_gradient, np.zeros(60), jac=True, method="BFGS")
    mode = find_mode(posterior, method=method, tolerance=1e-7)
    assert mode.converged
    assert mode.potential == pytest.approx(exact.fun, abs=1e-4)
    np.testing.assert_allclose(mode.latent, exact.x, atol=0.01)


@pytest.mark.parametrize(("rows", "size"), [(20, 300), (300, 20), (400, 500)])
def test_laplace_is_exact_for_a_linear_model(toy, rows, size):
    case = toy.linear(rows, size, 1e-3, decay=2.5)
    gaussian = laplace(case.posterior, find_mode(case.posterior, tolerance=1e-6))
    np.testing.assert_allclose(gaussian.mean, case.mean, atol=2e-3)
    np.testing.assert_allclose(np.sqrt(gaussian.variance()), case.sd, rtol=2e-3)
    assert gaussian.log_evidence == pytest.approx(case.log_evidence, abs=0.1)
    assert len(gaussian.values) < 150


def test_a_stated_rank_keeps_the_leading_directions(toy):
    case = toy.linear(400, 500, 1e-3, decay=2.0)
    gaussian = laplace(case.posterior, find_mode(case.posterior), rank=15)
    np.testing.assert_allclose((1 + gaussian.values) ** -0.5, case.informed_sd[:15], rtol=1e-3)


def test_the_full_hessian_matches_differences_of_gradients(toy):
    posterior = toy.linear(12, 5, 0.1, bend=0.3).posterior
    mode = find_mode(posterior, method="newton-cg", tolerance=1e-9)
    gradients = [[posterior.potential_and_gradient(mode.latent + s * h)[1] for h in 1e-5 * np.eye(5)] for s in (1, -1)]
    exact = np.linalg.inv(np.subtract(*gradients) / 2e-5).diagonal()
    np.testing.assert_allclose(laplace(posterior, mode, hessian="full").variance(), exact, rtol=1e-5)
    assert not np.allclose(laplace(posterior, mode).variance(), exact, rtol=1e-3)


def test_the_bfgs_hessian_is_near_the_true_one(toy):
    case = toy.linear(6, 40, 0.01)
    gaussian = laplace(case.posterior, find_mode(case.posterior, method="bfgs", tolerance=1e-9), hessian="bfgs")
    sd = np.linalg.norm(gaussian.apply_root(case.informed), axis=1)
    np.testing.assert_allclose(sd, case.informed_sd, rtol=0.2)


def test_an_unknown_noise_level_does_not_vanish_when_the_model_can_interpolate(toy):
    case = toy.linear(38, 200, 0.01, decay=2.0, known=False)
    latents = np.linspace(-3, 3, 601)
    levels = case.posterior.noise.values(latents[:, None])["noise"]
    marginals = [case.matrix @ case.matrix.T + level**2 * np.eye(38) for level in levels]
    exact = np.array([case.observed @ np.linalg.solve(m, case.observed) + np.linalg.slogdet(m)[1] for m in marginals])
    weights = np.exp((exact.min() - exact - latents**2) / 2)
    sd = np.sqrt(np.cov(latents, aweights=weights, ddof=0))
    gaussian = laplace(case.posterior, find_mode(case.posterior))
    assert gaussian.mean[-1] == pytest.approx(np.average(latents, weights=weights), abs=0.3 * sd)
    assert np.sqrt(gaussian.variance()[-1]) == pytest.approx(sd, rel=0.1)


def test_randomised_modes_are_posterior_draws_of_a_linear_model(toy):
    case = toy.linear(5, 30, 0.01)
    centre = np.random.default_rng(1).standard_normal(30)
    moved = toy.posterior(case.matrix, case.observed - case.matrix @ centre, 0.01)
    np.testing.assert_allclose(
        find_mode(case.posterior, centre=centre).latent, centre + find_mode(moved).latent, atol=1e-6
    )


@pytest.mark.parametrize("method", METHODS)
def test_failed_solves_are_stepped_around_but_named_at_the_start(toy, method):
    assert find_mode(toy.posterior([[1.0]], [1.0], 0.01, bend=2.0, edge=0.6), method=method).latent == pytest.approx(
        0.5, abs=1e-3
    )
    with pytest.raises(InferenceError, match="a = 0"):
        find_mode(toy.posterior([[1.0]], [1.0], 0.01, edge=-1.0), method=method)
