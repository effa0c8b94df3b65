import numpy as np
import pytest
from scipy import stats

from pdeinfer.errors import InputError


def scalars(result, draws):
    posterior = result.tree["posterior"].dataset.sel(draw=draws["draw"].values)
    return posterior["a"].values, posterior["b"].values


def asked(result, **question):
    draws = result.ask({"answer": question}).draws["answer"]
    return draws, *scalars(result, draws)


@pytest.fixture(scope="module")
def well(exact):
    """h = a log(r / 1 m) t / T + b, in a cylinder."""
    problem = exact.line(
        fields={"h": "m"},
        domain={"r": ["0.1 m", "100 m"], "t": ["0 min", "60 min"]},
        constants={"one": "1 m", "T": "1 hour"},
        unknowns={"a": {"prior": "Normal(1, 0.1)", "unit": "m"}, "b": {"prior": "Normal(0, 0.1)", "unit": "m"}},
        define={"true_h": "a*log(r/one)*t/T + b"},
        data=[],
    )
    return exact.solve(problem, 25)


def test_values_and_derivatives_at_new_points(line):
    draws = line.predict("u + dx(u)", x=[0.1, 0.7])
    a, b = scalars(line, draws)
    assert draws.dims == ("chain", "draw", "x")
    np.testing.assert_allclose(draws.sel(x=0.7), a + 1.7 * b)
    assert line.predict("u", x=0.5).dims == line.predict("a*b").dims == ("chain", "draw")
    assert line.predict("u").sizes["x"] == 101
    np.testing.assert_allclose(line.predict("dn(u)", on="left"), -b)


def test_lists_go_together_unless_a_grid_is_asked_for(well):
    points = well.predict("h", r=[1, "1000 cm"], t=[0, "1 hour"], unit="cm")
    a, b = scalars(well, points)
    np.testing.assert_allclose(points, 100 * np.stack([b, a * np.log(10) + b], -1))
    grid = well.predict("h", r=[1, 10], t=[0, 30, 60], grid=True)
    assert grid.dims == ("chain", "draw", "r", "t")
    np.testing.assert_allclose(grid.sel(r=10, t=30), a * np.log(10) / 2 + b)
    with pytest.raises(InputError, match="2 of r and 3 of t"):
        well.predict("h", r=[1, 10], t=[0, 30, 60])


def test_changed_constants_are_converted(well):
    draws = well.predict("h", r=10, t=60, constants={"T": "30 min"})
    a, b = scalars(well, draws)
    np.testing.assert_allclose(draws, 2 * a * np.log(10) + b)
    both = well.ask({"now": {"value": "T", "unit": "min"}, "then": {"value": "T", "constants": {"T": 2}}}).summary()
    assert list(both["mean"]) == [60, 2]


def test_integrals_means_and_extremes(line):
    draws, a, b = asked(line, integral="u^2")
    np.testing.assert_allclose(draws, a**2 + a * b + b**2 / 3)
    draws, a, b = asked(line, mean="u", over={"x": [0.5, 1]})
    np.testing.assert_allclose(draws, a + 0.75 * b)
    draws, a, b = asked(line, min="u")
    np.testing.assert_allclose(draws, a)
    draws, a, b = asked(line, max="b*exp(-((x - 0.3337)/0.01)^2)")
    np.testing.assert_allclose(draws, b, atol=0.05 * b.std())
    draws, a, b = asked(line, min="a + 1000*(x - 0.5 - 1/300)^2")  # one point is the nearest on two grids running
    np.testing.assert_allclose(draws, a, atol=0.05 * a.std())


def test_axisymmetric_integrals_have_their_weight_and_unit(well):
    draws, a, b = asked(well, integral="h", at={"t": "1 hour"}, unit="liter")
    primitive = [np.pi * r**2 * (a * (np.log(r) - 0.5) + b) for r in (0.1, 100)]
    np.testing.assert_allclose(draws, 1000 * (primitive[1] - primitive[0]), rtol=1e-6)
    flow, a, _ = asked(well, integral="dn(h)", on="inner", over={"t": [0, 60]})
    np.testing.assert_allclose(flow, -2 * np.pi * a * 30)
    assert flow.attrs["units"] == "min*m"


def test_a_reduction_that_does_not_settle_says_so(line):
    (doubt,) = line.ask({"wild": {"integral": "sin(1e9*x^2) + 1e-9*a"}}, draws=4).checks
    assert "error is still" in doubt.detail


def test_exceedance_matches_the_exact_probability(line, exact):
    mean, covariance = exact.moments(line.posterior)
    truth = stats.norm(5 * mean.sum(), 5 * np.sqrt(covariance.sum()))
    question = {"value": "u", "at": {"x": 1}, "above": truth.ppf(0.8), "below": -100}
    above, below = line.ask({"end": question}, draws=4000).to_dict()["end"][0]["chances"]
    assert above["low"] < 0.2 < above["high"] < above["low"] + 0.04
    assert below["probability"] == 0 < below["high"] < 0.01


def test_the_problems_own_predictions_are_in_the_summary_and_the_tree(line):
    assert line.to_dict()["predictions"] == line.ask().to_dict()
    assert line.tree["predictions"]["sum"].mean() == pytest.approx(line.summary()["mean"].sum())


def test_undefined_draws_are_counted(line):
    answers = line.ask({"root": f"sqrt(a - {line.summary().loc['a', 'median']})"})
    assert "50.0% of the draws" in answers.checks[0].detail


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ("u", "depends on x"),
        ("uu", "did you mean 'u'"),
        ({"value": "u", "at": {"x": 2}}, "outside the domain"),
        ({"value": "u", "at": {"y": 0}}, "no coordinate 'y'"),
        ({"value": "a", "constants": {"gian": 2}}, "did you mean 'gain'"),
        ({"value": "a", "max": "u"}, "exactly one"),
        ({"integral": "u", "over": {"x": [1, 0]}}, "rising"),
        ({"integral": "u", "over": {"x": [0, 1]}, "at": {"x": 0}}, "twice"),
        ({"value": "a", "above": "1 m"}, "units do not match"),
        ({"valeu": "a"}, "value"),
    ],
)
def test_bad_questions_are_refused_by_name(line, question, message):
    with pytest.raises(InputError, match=f"(?s)predict.bad.*{message}"):
        line.ask({"bad": question})
