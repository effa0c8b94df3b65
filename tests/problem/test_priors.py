import jax
import numpy as np
import pytest
from scipy import stats

from pdeinfer.errors import InputError
from pdeinfer.posterior.prior.scalars import Unknowns
from pdeinfer.problem_file import Problem


def statement(unknowns, **domain):
    return Problem(fields=["u"], domain=domain or {"x": [0, 1], "y": [0, 1]}, unknowns=unknowns).statement


LAWS = {
    "Normal(2, sd=3)": stats.norm(2, 3),
    "LogNormal(1, 0.5)": stats.lognorm(0.5, scale=np.e),
    "LogNormal(median=1e-9, factor=10)": stats.lognorm(np.log(10), scale=1e-9),
    "HalfNormal(2)": stats.halfnorm(scale=2),
    "Uniform(-1, 2*pi)": stats.uniform(-1, 1 + 2 * np.pi),
    "LogUniform(0.1, 100)": stats.loguniform(0.1, 100),
    "TruncatedNormal(1, 2, low=0)": stats.truncnorm(-0.5, np.inf, 1, 2),
    "TruncatedNormal(1, 2, high=3)": stats.truncnorm(-np.inf, 1, 1, 2),
    "TruncatedNormal(1, 2, 0.5, 4)": stats.truncnorm(-0.25, 1.5, 1, 2),
    "Exponential(mean=4)": stats.expon(scale=4),
    "Gamma(0.5, rate=2)": stats.gamma(0.5, scale=0.5),
    "InverseGamma(3, 2)": stats.invgamma(3, scale=2),
    "Beta(2, 0.7)": stats.beta(2, 0.7),
    "StudentT(3, 1, 2)": stats.t(3, 1, 2),
    "Laplace(1, 2)": stats.laplace(1, 2),
    "Cauchy(0, 2)": stats.cauchy(0, 2),
    "HalfCauchy(2)": stats.halfcauchy(scale=2),
}


@pytest.mark.parametrize("text", LAWS)
def test_each_family_has_its_quantiles(text):
    unknowns, scores = Unknowns.of(statement({"k": text})), np.linspace(-4, 4, 200)
    values = unknowns.values(scores[:, None])
    np.testing.assert_allclose(stats.norm.ppf(LAWS[text].cdf(values["k"])), scores, atol=2e-4)
    np.testing.assert_allclose(unknowns.latent(values)[:, 0], scores, atol=1e-6)
    single = unknowns.values(np.array([[-10], [-9], [0], [9], [10]], "float32"))["k"]
    assert single.dtype == np.float32 and (single[1:] >= single[:-1]).all()


def test_slopes_are_right_at_the_knots_too():
    unknowns = Unknowns.of(statement({"k": "Gamma(2, 3)"}))
    scores = np.array([-1.0, 0.0, 0.01, 2.5])
    slopes = jax.jit(jax.vmap(jax.grad(lambda score: unknowns.values(score[None])["k"])))(scores)
    density = stats.gamma(2, scale=1 / 3).pdf(unknowns.values(scores[:, None])["k"])
    np.testing.assert_allclose(slopes, stats.norm.pdf(scores) / density, rtol=1e-3)


@pytest.mark.parametrize(
    "text", ["MultivariateNormal(mean=[1, 2], cov=[[4, -3], [-3, 9]])", "Normal([1, 2], sd=[2, 3], corr=-0.5)"]
)
def test_a_joint_prior_has_its_covariance(text):
    unknowns = Unknowns.of(statement({"c": "Normal(0, 1)", "a, b": text}))
    values = unknowns.values(np.vstack([np.zeros(3), np.eye(3)]))
    np.testing.assert_allclose(unknowns.latent(values)[1:], np.eye(3), atol=1e-12)
    points = np.column_stack([values[name] for name in "abc"])
    root = points[1:] - points[0]
    np.testing.assert_allclose(points[0], [1, 2, 0])
    np.testing.assert_allclose(root.T @ root, [[4, -3, 0], [-3, 9, 0], [0, 0, 1]], atol=1e-12)


def test_unknown_functions():
    unknowns = {
        "m": "Matern(sd=2, length=[0.5, 0.1], angle=pi/4)",
        "q": {"prior": "Cells(LogNormal(4, 2), shape=8)", "over": "t"},
    }
    m, q = statement(unknowns, x=[0, 1], y=[0, 1], t=[0, 1]).functions
    assert m.axes == ("x", "y")
    assert m.prior.parameters == {"mean": 0, "sd": 2, "length": (0.5, 0.1), "angle": np.pi / 4, "nu": None}
    assert (q.axes, q.prior.parameters["shape"], q.prior.parameters["prior"].parameters["mu"]) == (("t",), (8,), 4)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("k", "Lognormal(0, 1)", "did you mean 'LogNormal'"),
        ("k", "Normal(0, sigma=1)", "no parameter of Normal named 'sigma'"),
        ("k", "Normal(0)", "needs sd"),
        ("k", "Normal(0, -1)", "sd must be positive"),
        ("k", "Normal(0, x)", "only numbers and constants"),
        ("k", "LogUniform(0, 1)", "low must be positive"),
        ("k", "LogNormal(median=0, factor=2)", "median must be positive"),
        ("k", "LogNormal(median=1, factor=0.5)", "factor must be above 1"),
        ("k", "LogNormal(1500, 2)", "those of the logarithm"),
        ("k", "Uniform(2, 1)", "must be below"),
        ("k", "0.7", "belongs under"),
        ("k", "Matern(0, 1, length=[1, 2, 3])", "needs 2 values"),
        ("k", "Cells(Normal(0, 1), shape=[1e4, 1e4])", "above the limit"),
        ("k", "Cells(Normal(0, 1), regions=all)", "has none"),
        ("a, b", "Normal(0, 1, corr=1.5)", "positive definite"),
        ("a, b", "MultivariateNormal(0, cov=[[1, 0.5], [0, 1]])", "symmetric"),
    ],
)
def test_bad_priors(name, text, message):
    with pytest.raises(InputError, match=f"unknowns.{name}: .*{message}"):
        statement({name: text})
