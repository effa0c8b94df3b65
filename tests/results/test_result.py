import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, strategies as st

from pdeinfer.errors import InputError
from pdeinfer.posterior.checks import Check
from pdeinfer.results import build, summary
from pdeinfer.results.predict import fields
from pdeinfer.results.result import load_result


def test_summary_has_the_exact_moments(line, exact):
    mean, covariance = exact.moments(line.posterior)
    table, sd = line.summary(), 5 * np.sqrt(np.diag(covariance))
    assert list(table.index) == ["a", "b"]
    np.testing.assert_allclose((table["mean"] - 5 * mean) / sd, 0, atol=0.05)
    np.testing.assert_allclose(table["sd"], sd, rtol=0.04)
    np.testing.assert_allclose((table["q975"] - table["q025"]) / sd, 3.92, rtol=0.05)


def test_summary_json_has_the_documented_keys(line, tmp_path):
    line.save(tmp_path)
    record = json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)
    assert list(record)[:8] == ["format", "trusted", "adequate", "model", "engine", "seconds", "unknowns", "checks"]
    assert (record["format"], record["trusted"], record["adequate"]) == (1, True, None)
    assert list(record["unknowns"]["a"]) == ["mean", "sd", "median", "q025", "q975", "ess", "rhat", "unit"]
    assert record["unknowns"]["a"]["ess"] is None
    assert record["seconds"] > 1


def test_arviz_reads_the_file(line, tmp_path):
    import arviz

    line.save(tmp_path)
    tree = arviz.from_netcdf(tmp_path / "posterior.nc")
    assert tree.posterior["true_u"].dims == ("chain", "draw", "x")
    assert tree.posterior["true_u"].shape == (4, 1000, 101)
    assert arviz.summary(tree, var_names=["a"], round_to="none").loc["a", "mean"] == pytest.approx(
        line.summary().loc["a", "mean"]
    )
    np.testing.assert_array_equal(tree.observed_data["u"], line.problem.statement.tables[0].value)
    assert "A line" in tree.attrs["problem"]
    assert tree.attrs["seed"] == "3"


def test_thinned_fields_belong_to_the_draws_that_they_name(exact, line, monkeypatch):
    assert line.tree["posterior"]["u"].dims == ("chain", "draw", "x")
    monkeypatch.setattr(build, "MOST_SOLVES", 400)
    posterior = exact.solve(exact.line()).tree["posterior"].dataset
    assert posterior["u"].dims == ("chain", "field_draw", "x")
    assert posterior["u"].dtype == np.float32
    same = posterior[["a", "b"]].sel(draw=posterior["field_draw"])
    np.testing.assert_allclose(posterior["u"], same["a"] + same["b"] * posterior["x"], rtol=1e-6)


def test_a_large_field_is_thinned_to_the_limit(exact, monkeypatch):
    monkeypatch.setattr(fields, "MOST_BYTES", 101 * 4 * 100)
    posterior = exact.solve(exact.line()).tree["posterior"].dataset
    assert posterior["u"].nbytes == posterior["true_u"].nbytes == fields.MOST_BYTES
    same = posterior["a"].sel(draw=posterior["field_draw"])
    np.testing.assert_allclose(posterior["u"].isel(x=0), same, rtol=1e-6)
    np.testing.assert_allclose(posterior["true_u"].isel(x=0), same, rtol=1e-6)


def test_fields_that_the_engine_evaluated_are_kept_whole(exact):
    given_values = np.random.default_rng(0).normal(size=(4, 300, 101))
    result = exact.solve(exact.line(), 300, on_grid={"u": given_values})
    assert result.tree["posterior"]["u"].dims == ("chain", "draw", "x")
    np.testing.assert_array_equal(result.tree["posterior"]["u"], given_values.astype(np.float32))


def test_solves_and_stored_latents_do_not_grow_with_the_draws(exact):
    result = exact.solve(exact.line(predict={"end": {"value": "u", "at": {"x": 1}}}), 20_000)
    assert result.posterior.model.solves < 500
    assert result.to_dict()["predictions"] == result.ask().to_dict()
    assert result.latents.shape == (4, build.MOST_LATENTS // 4, 2)


def test_vectors_scalars_and_units(exact):
    problem = exact.line(
        fields={"u": {"components": 2, "unit": "m"}},
        domain={"x": ["0 m", "1 m"], "t": ["0 s", "2 s"]},
        unknowns={"a": {"prior": "Normal(1, 1)", "unit": "m/s"}},
        define={"true_u": "[a*t, x]", "twice": "2*a"},
        data=[],
    )
    result = exact.solve(problem, 50)
    posterior = result.tree["posterior"].dataset
    assert posterior["u"].dims == ("chain", "draw", "x", "t", "u_component")
    np.testing.assert_allclose(posterior["u"][:, :, 3, -1, 0], 2 * posterior["a"], rtol=1e-6)
    np.testing.assert_array_equal(posterior["twice"], 2 * posterior["a"])
    assert [posterior[name].attrs["units"] for name in ("a", "u", "t")] == ["m/s", "m", "s"]
    assert result.adequate is None
    assert len(result.plot().axes) == 12


def test_a_loaded_result_equals_the_saved_one(line, tmp_path):
    line.save(tmp_path / "first")
    loaded = load_result(tmp_path / "first")
    pd.testing.assert_frame_equal(loaded.summary(), line.summary())
    xr.testing.assert_identical(loaded.predict("dx(u)*u", x=[0.2, 0.4]), line.predict("dx(u)*u", x=[0.2, 0.4]))
    assert loaded.report() == line.report()
    loaded.save(tmp_path / "first")
    assert load_result(tmp_path / "first" / "posterior.nc").to_dict() == line.to_dict()
    assert len(list((tmp_path / "first").iterdir())) == 3


def test_what_is_not_a_result_is_refused(line, tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        load_result(tmp_path)
    (tmp_path / "posterior.nc").write_text("text")
    with pytest.raises(InputError, match="cannot be read"):
        load_result(tmp_path)
    xr.Dataset({"a": 1}).to_netcdf(tmp_path / "other.nc", engine="h5netcdf")
    with pytest.raises(InputError, match="not a result"):
        load_result(tmp_path / "other.nc")
    xr.Dataset(attrs=line.tree.attrs | {"format": 2}).to_netcdf(tmp_path / "later.nc", engine="h5netcdf")
    with pytest.raises(InputError, match="later release"):
        load_result(tmp_path / "later.nc")


@pytest.mark.parametrize(
    "how",
    [
        {"checks": []},
        {"checks": [Check("R-hat", np.False_, "1.2")]},
        {"checks": [Check("remark", True, "", verdict="note")]},
        {"interrupted": True},
        {"engine": "map"},
        {"engine": "dropout"},
    ],
)
def test_trust_has_to_be_earned(exact, how):
    assert exact.solve(exact.line(), 30, **how).trusted is False


def test_the_terminal_gives_verdicts_first_and_advice(exact):
    failed = Check("R-hat", False, "1.2 for [bold]k", "Raise --max-time.")
    text = repr(exact.solve(exact.line(title="[red]\x1b[2Jx"), 30, checks=[failed]))
    assert text.startswith("trusted: no")
    assert "1.2 for [bold]k" in text
    assert "Raise --max-time." in text
    assert "[red]" in text
    assert "\x1b" not in text


def test_reading_a_result_imports_neither_jax_nor_arviz(line, tmp_path):
    line.save(tmp_path)
    code = (
        "import sys; from pdeinfer.results.result import load_result; load_result(sys.argv[1]).summary();"
        "assert not {'jax', 'arviz'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


@given(st.floats(-1e12, 1e12), st.floats(1e-12, 1e12))
def test_rounding_never_loses_a_tenth_of_the_spread(value, spread):
    assert abs(float(summary.rounded(value, spread)) - value) <= (
        0.1 * spread if spread > 1e-11 * abs(value) else 1e-3 * abs(value)
    )
