"""The default noise in whole runs: with other tables, engines and models, in stored results, and on real data."""

import itertools

import numpy as np
import pytest

import pdeinfer

T = np.linspace(0.02, 4, 200)
WHITE = np.random.default_rng(0).standard_normal((2, 200))
# A fast process at the start, which the model lacks, beside little noise.
VALUES = 2 * np.exp(-0.7 * T) + 0.3 * np.exp(-8 * T) + 0.001 * WHITE[0]


def decay(noise=None, others=(), **keys):
    stated = {
        "fields": ["u"],
        "domain": {"t": [0, 4]},
        "equations": ["dt(u) = -k*u"],
        "initial": ["u = a"],
        "unknowns": {"k": "LogNormal(0, 1)", "a": "Normal(0, 3)"},
        "data": [{"name": "main", "table": {"t": T, "value": VALUES}, "noise": noise}, *others],
    }
    return pdeinfer.Problem(**stated | keys)


def rms_error(result):
    return result.to_dict()["validation"][0]["rms_error"]


@pytest.fixture(scope="module")
def result():
    return pdeinfer.infer(decay())


@pytest.fixture(scope="module")
def least_squares():
    from scipy.optimize import least_squares

    return np.sqrt(2 * least_squares(lambda p: p[0] * np.exp(-p[1] * T) - VALUES, [1, 1]).cost / len(T))


def test_the_curve_stays_on_the_data_and_the_interval_holds_the_truth(result, least_squares):
    k = result.to_dict()["unknowns"]["k"]
    assert (result.trusted, result.adequate) == (True, False)
    assert rms_error(result) < 1.2 * least_squares
    assert k["q025"] < 0.7 < k["q975"] < 1


def test_a_saved_result_has_the_same_density_and_noise(result, tmp_path):
    result.save(tmp_path)
    saved, latents = pdeinfer.load_result(tmp_path), result.latents.values[0, :20]
    np.testing.assert_allclose(saved.posterior.log_density(latents), result.posterior.log_density(latents))
    for name, values in saved.posterior.scalars(latents).items():
        np.testing.assert_allclose(values, result.tree["posterior"][name].sel(draw=result.latents.draw)[0, :20])
    assert np.log(saved.tree["prior"]["noise"]).std() == pytest.approx(np.log(10), rel=0.01)


def test_a_result_of_the_first_release_keeps_its_correlated_noise(request):
    """The sample was saved by 0.1.0; its field and its replicates were then dropped, to keep it small."""
    stored = pdeinfer.load_result(request.path.parents[1] / "results" / "stored" / "default-noise-1.nc")
    for name, values in stored.posterior.scalars(stored.latents.values).items():
        np.testing.assert_allclose(values, stored.tree["posterior"][name].sel(draw=stored.latents.draw))
    (last,), (then,) = stored.ask().to_dict()["last"], stored.to_dict()["predictions"]["last"]
    assert last["q975_with_model_error"] == pytest.approx(then["q975_with_model_error"], rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"engine": "hmc"}, {"engine": "eki"}, {"engine": "pcn"}, {"model": "kernel"}])
def test_engines_and_models_agree(result, keys):
    found, expected = (each.to_dict()["unknowns"]["k"] for each in (pdeinfer.infer(decay(), **keys), result))
    assert found["mean"] == pytest.approx(expected["mean"], abs=0.3 * expected["sd"])
    assert found["sd"] == pytest.approx(expected["sd"], rel=0.25)


@pytest.mark.slow
def test_mirrored_modes_keep_their_weights_beside_a_table_of_another_noise():
    other = {"name": "other", "table": {"t": T[::20], "value": 2 * np.exp(-0.7 * T[::20]) + 0.1 * WHITE[1, :10]}}
    found = pdeinfer.infer(decay(others=[other | {"noise": "student"}], initial=["u = a^2"]))
    draws = found.tree["posterior"]["a"].values
    assert found.trusted
    assert np.mean(draws > 0) == pytest.approx(0.5, abs=0.08)
    assert np.mean(draws**2) == pytest.approx(2.1, abs=0.1)


def on_real_data(problem, **keys):
    entry = problem.data[0].model_dump(exclude_unset=True, by_alias=True) | {"noise": None} | keys
    found = pdeinfer.infer(problem.replace(data=entry))
    print(found)
    assert found.trusted
    return found, found.to_dict()["unknowns"]["k"]


@pytest.mark.slow
def test_the_wells_of_oude_korendijk_agree(shared):
    problem = pdeinfer.load(shared / "cases" / "oude-korendijk")
    found = [on_real_data(problem, where=where)[1] for where in ({}, {"well": "P30"}, {"well": "P90"})]
    assert all(
        first["q025"] < second["q975"] < 1.5 * first["q025"] for first, second in itertools.product(found, found)
    )
    assert found[0]["median"] == pytest.approx(66.1, rel=0.01)  # the published least-squares fit


@pytest.mark.slow
def test_linz_has_a_wide_interval_and_a_drifting_conductivity(shared, request):
    result, k = on_real_data(pdeinfer.load(request.config.rootpath / "examples" / "linz", shared / "data" / "measured"))
    assert (k["q025"], k["q975"]) == pytest.approx((2.005, 2.085), abs=0.01)
    assert [check.name for check in result.checks if check.verdict == "adequate" and not check.passed] == ["drift"]


@pytest.mark.slow
def test_the_sandbox_has_its_measured_conductivity(shared):
    problem = pdeinfer.load(shared / "faults" / "trust" / "borehole" / "after-one-hour.toml")
    result, k = on_real_data(problem)
    assert k["q025"] < 2.88 < k["q975"]
    assert rms_error(result) < 1.3 * 0.0845  # that of least squares
    assert on_real_data(problem, noise="correlated")[0].adequate is False
