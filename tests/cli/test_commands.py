import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import pdeinfer
from pdeinfer.cli.app import app

PROBLEM = """
title = "Cooling [bold]rod"
fields = { u = "K" }
equations = ["dt(u) = D*lap(u)"]
initial = ["u = A*sin(pi*x/L)"]

[domain]
x = ["0 m", "L"]
t = ["0 s", "1 s"]

[boundary]
all = "u = 0"

[constants]
A = "2 K"
L = "1 m"

[unknowns]
D = { prior = "LogNormal(median=0.1, factor=2)", unit = "m^2/s" }

[[data]]
file = "u.csv"
observe = "u"

[predict]
rate = "D*pi^2/L^2"

[simulate]
truth = { D = 0.12 }
tables.u = { x = [0.25, 0.5], t = { count = 10, start = 0.1 }, sd = 0.02 }
"""


def call(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


def start(*arguments, **options):
    command = [sys.executable, "-m", "pdeinfer", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "jax"))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("rod") / "problem.toml"
    path.write_text(PROBLEM)
    assert call("simulate", path, "--out", path.parent).exit_code == 0
    return path


@pytest.fixture(scope="module")
def saved(file, tmp_path_factory):
    """A result whose problem file and data are gone."""
    folder = tmp_path_factory.mktemp("saved")
    shutil.copytree(file.parent, folder / "copy")
    ran = call("run", folder / "copy" / "problem.toml", "--out", folder / "out", "--seed", 4)
    shutil.rmtree(folder / "copy")
    assert ran.exit_code == 0
    assert ran.stdout.startswith("trusted: yes")
    assert "Cooling [bold]rod" in ran.stdout
    return folder / "out"


def test_run_recovers_the_truth_and_leaves_three_files(saved):
    assert sorted(path.name for path in saved.iterdir()) == ["posterior.nc", "report.html", "summary.json"]
    record = json.loads((saved / "summary.json").read_text())
    found = record["unknowns"]["D"]
    assert (record["seed"], found["unit"]) == (4, "m^2/s")
    assert abs(found["mean"] - 0.12) < 3 * found["sd"] < 0.005
    assert "could not be drawn" not in (saved / "report.html").read_text()


def test_predict_solves_again_under_other_constants(saved):
    arguments = [
        "u",
        "--take",
        "mean",
        "--at",
        "t=500 ms,1",
        "--set",
        "A=6 K",
        "--unit",
        "mK",
        "--above",
        "2 K",
        "--json",
    ]
    asked = call("predict", saved, *arguments)
    assert asked.exit_code == 0
    rates = np.pi**2 * pdeinfer.load_result(saved).tree["posterior"]["D"].values
    for figures, moment in zip(json.loads(asked.stdout)["predictions"]["answer"], (0.5, 1), strict=True):
        exact = 6000 * 2 / np.pi * np.exp(-rates * moment)
        assert figures["mean"] == pytest.approx(exact.mean(), abs=0.2 * exact.std())
        assert figures["sd"] == pytest.approx(exact.std(), rel=0.15)
        assert figures["chances"][0]["probability"] == (moment == 0.5)


def test_predict_takes_the_saved_questions_or_a_files(saved, tmp_path):
    assert "rate" in call("predict", saved).stdout
    (tmp_path / "more.toml").write_text('[predict]\ncentre = { value = "u", at = { x = 0.5, t = 0 } }')
    assert "centre" in call("predict", saved, "--file", tmp_path / "more.toml").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["u"], "depends on x, t"),
        (["--set", "L=2"], "extent of the domain"),
        (["--set", "D=2"], "no constant 'D'"),
        (["u", "--at", "x"], "NAME=VALUE"),
        (["u", "--take", "integarl"], "did you mean 'integral'"),
        (["--above", "1"], "go with an expression"),
    ],
)
def test_predict_refuses(saved, arguments, message):
    refused = call("predict", saved, *arguments)
    assert refused.exit_code == 2
    assert message in refused.stderr


def test_an_untrusted_result_is_saved_with_status_3(file, tmp_path):
    ran = call("run", file, "--out", tmp_path, "--engine", "map")
    assert ran.exit_code == 3
    assert ran.stdout.startswith("trusted: no")
    assert json.loads((tmp_path / "summary.json").read_text())["unknowns"]["D"]["sd"] is None
    assert "could not be drawn" not in (tmp_path / "report.html").read_text()
    assert call("predict", tmp_path).exit_code == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--engine", "hmcc"], "did you mean 'hmc'"),
        (["--ess", "0"], "ess"),
        (["--data-dir", "nowhere"], "no folder"),
        (["--seed", "x"], "--seed"),
    ],
)
def test_bad_options_leave_a_result_alone(file, saved, arguments, message):
    before = {path: path.read_bytes() for path in saved.iterdir()}
    refused = call("run", file, "--out", saved, *arguments)
    assert refused.exit_code == 2
    assert message in refused.stderr
    assert before == {path: path.read_bytes() for path in saved.iterdir()}


def test_a_run_that_cannot_start_has_status_1(file, tmp_path):
    (tmp_path / "problem.toml").write_text(PROBLEM.replace("D*lap(u)", "D*lap(u) + sqrt(-1 - (u/A)^2)*A*D/L^2"))
    failed = call("run", tmp_path, "--data-dir", file.parent, "--out", tmp_path / "out")
    assert failed.exit_code == 1
    assert "error: " in failed.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("command", "change", "status"),
    [("run", ("D*lap", "DD*lap"), 2), ("run", ('"D*pi', '"d*pi'), 2), ("check", ("", ""), 0)],
)
def test_input_is_read_before_jax_is_imported(file, tmp_path, command, change, status):
    (tmp_path / "problem.toml").write_text(PROBLEM.replace(*change))
    process = start(command, tmp_path, "--data-dir", file.parent, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    errors = process.communicate()[1]
    assert process.returncode == status
    assert "pdeinfer.problem" in errors
    assert " jax\n" not in errors
    assert "Traceback" not in errors


def test_check_shows_what_was_understood(file):
    shown = " ".join(call("check", file).stdout.split())
    for part in ("x 0 1 m", "D LogNormal(median=0.1, factor=2) m^2/s", "left, right u = 0", "u u 20", "sd 0.02", "1/s"):
        assert part in shown


def test_examples_are_listed_and_never_copied_over_files(tmp_path):
    assert "poisson-inverse" in call("examples").stdout
    assert call("examples", "poisson-inverse", tmp_path / "mine").exit_code == 0
    assert call("check", tmp_path / "mine").exit_code == 0
    assert call("examples", "poisson-inverse", tmp_path / "mine").exit_code == 2
    assert "did you mean 'poisson-inverse'" in call("examples", "poison-inverse").stderr


def test_cross_validation_prefers_the_true_physics(file, monkeypatch):
    monkeypatch.chdir(file.parent)  # a long path would wrap in the table
    file, wrong = Path(file.name), Path("wrong.toml")
    wrong.write_text(PROBLEM.replace('A = "2 K"', 'A = "2.2 K"'))
    ran = call("cross-validate", wrong, file, "--by", "period", "--folds", 2)
    assert ran.exit_code == 0
    best, other = (line.split() for line in ran.stdout.split("\n\n")[1].splitlines()[2:])
    assert (best[0], other[0]) == (str(file), str(wrong))
    assert float(best[4]) < 1.4 < float(other[4])


@pytest.mark.parametrize(
    ("stop", "status", "more"),
    [(signal.SIGINT, 130, []), pytest.param(signal.SIGKILL, -9, ["--workers", 2], marks=pytest.mark.slow)],
)
def test_a_stopped_process_goes_on_to_the_same_result(file, tmp_path, stop, status, more):
    problem, out = tmp_path / "problem.toml", tmp_path / "out"
    problem.write_text(PROBLEM + '[engine]\nkind = "pcn"\ncheckpoint_every = 0\n')
    arguments = "run", problem, "--data-dir", file.parent, "--out", out
    process = start(*arguments, *more)
    # The chains' file is an archive. That of the workers' solves comes earlier.
    while not any(zipfile.is_zipfile(path) for path in out.glob("*.checkpoint*") if path.suffix != ".partial"):
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(stop)
    process.communicate(timeout=120)  # this ends only when the workers, which share its pipes, have gone too
    assert process.returncode == status
    if stop == signal.SIGINT:
        assert pdeinfer.load_result(out).interrupted
    assert call(*arguments).exit_code == 0
    resumed, unbroken = pdeinfer.load_result(out), pdeinfer.infer(pdeinfer.load(problem, file.parent))
    assert resumed.to_dict()["engine_details"]["resumed_after"]
    assert resumed.to_dict()["unknowns"] == unbroken.to_dict()["unknowns"]
    assert not list(out.glob("pdeinfer.checkpoint*"))
