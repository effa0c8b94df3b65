"""compare and calibrate, from Python and from the command line."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import pdeinfer
from pdeinfer.cli.app import app
from pdeinfer.errors import InputError
from pdeinfer.studies import calibration

PROBLEM = """
fields = ["u"]
domain = { x = [0, 1] }
unknowns = { k = "Normal(0, 1)" }
data = [{ file = "u.csv", observe = "u" }, { file = "v.csv", observe = "u + k*x" }]
model = { amplitude = 1, length = 0.5, mean = 0 }
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("study"), np.linspace(0, 1, 6)
    pd.DataFrame({"x": x, "value": np.sin(3 * x), "sd": 0.3}).to_csv(folder / "u.csv", index=False)
    pd.DataFrame({"x": x, "value": np.sin(3 * x) + x, "sd": 0.03}).to_csv(folder / "v.csv", index=False)
    (folder / "problem.toml").write_text(PROBLEM)
    return folder / "problem.toml"


def test_compare_shows_which_methods_agree_and_which_to_trust(file, tmp_path):
    arguments = ["compare", str(file), "--engine", "vi,laplace", "--engine", "map", "--out", str(tmp_path), "-q"]
    outcome = CliRunner().invoke(app, arguments)
    assert outcome.exit_code == 3
    assert "against laplace" in outcome.output
    assert "vi is not trusted" in outcome.output
    table = pd.read_csv(tmp_path / "comparison.csv").set_index(["name", "method"])
    assert table.loc[("k", "vi"), "sd_ratio"] < 0.3
    assert table.loc["k", "shift"].abs().max() < 0.15
    assert table.loc["u", "trusted"].to_dict() == {"vi": False, "laplace": True, "map": False}
    assert pdeinfer.load_result(tmp_path / "laplace").trusted
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")


def test_a_method_that_cannot_do_the_job_is_reported_beside_the_others(file):
    compared = pdeinfer.compare(pdeinfer.load(file), models=["elements", "kernel"])
    assert list(compared.results) == ["kernel"]
    assert "elements cannot do the job" in compared.failures["elements"]
    assert not compared.trusted


@pytest.mark.parametrize("arguments", [["compare"], ["compare", "--engine", "laplace,hcm"], ["calibrate", "-n", "1"]])
def test_a_study_that_makes_no_sense_is_bad_input(file, tmp_path, arguments):
    assert CliRunner().invoke(app, [*arguments, str(file), "--out", str(tmp_path / "out")]).exit_code == 2
    assert not (tmp_path / "out").exists()


def test_an_exact_method_is_calibrated(file, tmp_path):
    outcome = CliRunner().invoke(app, ["calibrate", str(file), "-n", "60", "--out", str(tmp_path), "-q"])
    assert outcome.exit_code == 0
    table = pd.read_csv(tmp_path / "calibration.csv", index_col="name")
    np.testing.assert_allclose(table.loc[["k", "u"], "cover_90"], 0.9, atol=0.1)


def test_intervals_that_are_half_as_wide_are_found_out(file, monkeypatch):
    def narrowed(*arguments):
        fitted = fit(*arguments)
        latents = fitted.draws.latents
        return fitted._replace(draws=replace(fitted.draws, latents=(latents + latents.mean(axis=1)) / 2))

    fit = calibration.fit
    monkeypatch.setattr(calibration, "fit", narrowed)
    found = pdeinfer.calibrate(pdeinfer.load(file), count=30)
    assert not found.calibrated
    assert found.summary().loc["u", "cover_90"] == pytest.approx(0.59, abs=0.15)


def test_an_executor_gives_the_same_ranks(file):
    problem = pdeinfer.load(file)
    with ThreadPoolExecutor(2) as executor:
        spread = pdeinfer.calibrate(problem, count=3, executor=executor)
    np.testing.assert_allclose(spread.ranks["u"], pdeinfer.calibrate(problem, count=3).ranks["u"], atol=0.01)


def test_one_point_has_no_intervals_to_calibrate(file):
    with pytest.raises(InputError, match="no intervals"):
        pdeinfer.calibrate(pdeinfer.load(file), engine="map")


def test_compare_draws_each_component_of_a_vector(tmp_path):
    x = np.linspace(0.1, 0.9, 5)
    problem = pdeinfer.Problem(
        fields={"u": {"components": 2}},
        equations=["lap(u) = 0"],
        domain={"x": [0, 1]},
        boundary={"left": "u = 0", "right": "u = end"},
        unknowns={"a": "Normal(0, 1)"},
        define={"end": "[a, 2*a]"},
        data=[{"table": {"x": x, "value": x}, "observe": "u[1]", "noise": 0.1}],
    )
    compared = pdeinfer.compare(problem, engines=["laplace", "eki"])
    compared.save(tmp_path)
    panels = {axes.get_ylabel(): axes for axes in compared.plot().axes}
    ends = [panels[name].lines[0].get_ydata()[-1] for name in ("u[0]", "u[1]")]
    assert ends == pytest.approx([0.5, 1], abs=0.02)
