import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import pdeinfer
from pdeinfer.errors import InputError
from pdeinfer.problem import limits
from pdeinfer.problem_file import Problem, load
from pdeinfer.symbolic.expression import Field, Parameter

FILE = """\
title = "Cooling"
fields = { T = "degC" }
equations = ["dt(T) = alpha*lap(T)"]
initial = ["T = T0", { on = "left", set = "T = T0" }]

[domain]
x = ["0 m", "L"]
t = ["0 s", "2 hour"]

[boundary]
left = "T = top"
all = "dn(T) = 0"

[constants]
L = "50 cm"
half = "L/2"
T0 = "20 degC"

[unknowns]
alpha = { prior = "LogNormal(median=1e-6, factor=3)", unit = "m^2/s" }

[define]
rise = "T - T0"

[inputs.top]
table = { t = [0, 2], value = [20, 30] }
unit = "degC"

[[data]]
file = "data/probes.csv"
observe = "T"
holdout = { sensor = "b" }

[model]
kind = "elements"
"""
TABLE = "sensor,x,t,value\na,10,0.5,21\na,10,1,22\na,10,2,24\nb,20,1,20.5\n"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "probes.csv").write_text(TABLE)
    (tmp_path / "problem.toml").write_text(FILE)
    return tmp_path / "problem.toml"


def test_a_whole_file(path):
    statement = load(path).statement
    assert [(a.name, a.low, a.high, a.unit) for a in statement.domain.axes] == [("x", 0, 50, "cm"), ("t", 0, 2, "hour")]
    places = [(each.place, each.side and each.side.name, each.initial) for each in statement.equations]
    assert places == [
        ("equations[1]", None, False),
        ("boundary.left", "left", False),
        ("boundary.all", "right", False),
        ("initial[1]", None, True),
        ("initial[2]", "left", True),
    ]
    assert statement.constants == {"L": 50, "T0": 20}
    assert [(t.name, t.noise, len(t.value)) for t in (*statement.tables, *statement.held_out)] == [
        ("probes", "correlated", 3),
        ("probes", "correlated", 1),
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("equations =", "equation =", "no key 'equation'; did you mean 'equations'"),
        ("observe =", "obsrve =", r"data\[1\]: there is no key 'obsrve'; did you mean 'observe'"),
        ("{ prior =", "{ priors =", "unknowns.alpha: .*did you mean 'prior'"),
        ('"elements"', '"element"', "model.kind: .*did you mean 'elements'"),
        ('"elements"', '"elements"\nfields = ["u"]', "fields belongs at the top"),
        ("alpha*lap", "alpah*lap", r"equations\[1\]: .*did you mean 'alpha'.*\n.*alpah.*\n {12}\^"),
        ("alpha*lap(T)", "alpha*T_xx", r"did you mean 'dx\(dx\(T\)\)'"),
        ("alpha*lap", "alpha*lapl", "no function 'lapl'; did you mean 'lap'"),
        ("alpha*lap", "alpha lap", "character 15: an operator such as . is missing"),
        ("lap(T)", "lap(T", "a bracket is not closed"),
        ("dt(T) = ", "dt(T) == ", "write = once"),
        ("dt(T) = ", "dt(T) - ", "has no ="),
        ("lap(T)", "dy(T)", "no coordinate y"),
        ("lap(T)", "dn(T)", "only on a boundary"),
        ('"m^2/s"', '"m/s"', r"equations\[1\]: the units do not match"),
        ('left = "T', 'lfet = "T', "boundary: there is no side 'lfet'; did you mean 'left'"),
        ("[domain]", '[domain]\nperiodic = ["x"]', "x is periodic, so there is no side 'left'"),
        ('"0 m", "L"', '"L", "0 m"', "domain.x: the lower end"),
        ('"0 m", "L"', '1, "L"', "domain.x: one end has a unit"),
        ('"2 hour"', '"inf"', "domain.t: only the upper end of a space"),
        ('rise = "T - T0"', 'a = "b"\nb = "a"', "circle: a -> b -> a"),
        ("rise =", "alpha =", "define.alpha: alpha is already declared under unknowns"),
        ("rise =", "noise =", "define.noise: results use this name"),
        ('T0 = "20', 'x = 1\nT0 = "20', "x is already declared under constants"),
        ("probes.csv", "probe.csv", "no file 'probe.csv'.*did you mean 'probes.csv'"),
        ('title = "Cooling"', "title = Cooling", "not valid TOML.*line 1"),
        ('x = ["0 m", "L"]', "x = 1", "domain.x: expected a list"),
    ],
)
def test_faults_name_the_file_the_place_and_the_nearest_choice(path, old, new, message):
    assert old in FILE
    path.write_text(FILE.replace(old, new, 1))
    with pytest.raises(InputError, match=f"problem.toml: .*{message}"):
        _ = load(path).statement


@pytest.mark.parametrize(
    "keys",
    [
        {"equations": "u = " + "x + " * 3000 + "1"},
        {"equations": "u = " + "sin(" * 100 + "x" + ")" * 100},
        {"equations": "u = " + "-" * 5000 + "x"},
        {"equations": "u = dx(lap(lap(u)))"},
        {"equations": ["u = " + "+".join(["x"] * 2000)] * 100},
        {"define": {f"a{i}": f"sin(a{i + 1})" for i in range(900)} | {"a900": "u"}},
        {"define": {"a0": "u"} | {f"a{i}": f"sin(a{i - 1})" for i in range(1, 900)}},
        {"constants": {f"c{i}": 1 for i in range(limits.NAMES + 1)}},
        {"fields": {"u": {"components": 10**9}}},
        {"data": {"table": {"x": np.zeros(limits.ROWS + 1), "value": np.zeros(limits.ROWS + 1)}}},
    ],
)
def test_limits(keys):
    with pytest.raises(InputError, match=r"above the limit|at most|less than or equal"):
        _ = Problem(**{"fields": ["u"], "domain": {"x": [0, 1]}} | keys).statement


def test_limits_on_files(path):
    (path.parent / "data" / "probes.csv").write_text("x,t,value\n" + "1\n" * (limits.ROWS + 1000))
    with pytest.raises(InputError, match="rows is above the limit"):
        _ = load(path).statement
    for text, message in [("a = " + "[" * 5000, "nested too deeply"), ("#" * 2_000_000, "above the limit")]:
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            load(path)


def test_reading_imports_neither_jax_nor_pandas(path):
    loaded = "{'jax', 'pandas'} & set(sys.modules)"
    script = f"import sys, pdeinfer; pdeinfer.load({str(path)!r}).statement; sys.exit(bool({loaded}))"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_data_dir(path, tmp_path_factory):
    other = tmp_path_factory.mktemp("other")
    (other / "probes.csv").write_text(TABLE.replace("21", "19"))
    assert load(path, data_dir=other).statement.tables[0].value[0] == 19


def test_a_packed_problem_needs_no_files(path):
    problem = load(path).holding_out({"probes": np.array([False, True, False])})
    text, arrays = problem.pack()
    (path.parent / "data" / "probes.csv").unlink()
    for copy in (Problem.unpack(text, arrays), pickle.loads(pickle.dumps(problem))):
        statement = copy.replace(title="Other").statement
        assert (statement.tables[0].value.tolist(), statement.held_out[0].sensor.tolist()) == ([21, 24], ["a", "b"])
        assert statement.inputs["top"].values.tolist() == [20, 30]
        assert statement.equations == problem.statement.equations and copy.text == FILE


def test_an_infinite_end_survives_packing():
    problem = Problem(fields=["u"], domain={"x": [0, np.inf]})
    assert Problem.unpack(*problem.pack()).statement.domain.axes[0].high == np.inf


def test_other_measurements(path):
    problem = load(path)
    assert problem.with_values({"probes": [1, 2, 3]}).statement.tables[0].value.tolist() == [1, 2, 3]
    assert problem.statement.tables[0].value.tolist() == [21, 22, 24]


def test_the_text_of_a_problem_made_in_python_is_a_problem_file(tmp_path):
    problem = Problem(
        fields=["u"], domain={"x": (0, np.float64(1))}, equations="lap(u) = k", unknowns={"k": "Normal(0, 1)"}
    )
    (tmp_path / "problem.toml").write_text(problem.text)
    assert load(tmp_path).statement.equations == problem.statement.equations


@pytest.mark.parametrize(
    ("domain", "sides"),
    [
        ({"x": [0, 1], "z": [0, 1]}, "left right bottom top"),
        ({"x": [0, 1], "y": [0, 1], "z": [0, 1], "periodic": "x"}, "bottom top front back"),
        ({"r": [1, "inf"], "z": [0, 1]}, "inner outer bottom top"),
    ],
)
def test_sides(domain, sides):
    assert [side.name for side in Problem(fields=["u"], domain=domain).statement.domain.sides] == sides.split()


def two_experiments():
    x = np.linspace(0.1, 0.9, 9)
    errors = 0.001 * np.random.default_rng(0).standard_normal((2, 9))
    frames = [
        pd.DataFrame({"x": x, "value": q * x * (1 - x) / 4 + b + e})
        for q, b, e in zip((1, 3), (0.5, -1), errors, strict=True)
    ]
    return Problem(
        fields=["u"],
        equations="-k*lap(u) = twice/2",
        domain={"x": [0, 1]},
        boundary={"all": "u = b"},
        constants={"q": 1, "twice": "2*q"},
        unknowns={"k": "LogNormal(0, 1)", "b": {"prior": "Normal(0, 2)", "shared": False}},
        experiments={"low": {}, "high": {"constants": {"q": 3}}},
        data=[
            {"table": frame, "experiment": name, "noise": 0.001}
            for name, frame in zip(("low", "high"), frames, strict=True)
        ],
    )


def test_experiments_share_some_unknowns(value_of):
    statement = two_experiments().statement
    assert [each.name for each in statement.unknowns] == ["k", "b_low", "b_high"]
    assert [table.expression for table in statement.tables] == [Field("u_low"), Field("u_high")]
    assert [value_of(each.right, **statement.constants) for each in statement.equations if not each.side] == [1, 3]
    assert statement.equations[-1].right == Parameter("b_high")


@pytest.mark.slow
def test_experiments_are_fitted_together():
    found = pdeinfer.infer(two_experiments()).to_dict()["unknowns"]
    for name, truth in {"k": 2, "b_low": 0.5, "b_high": -1}.items():
        assert found[name]["mean"] == pytest.approx(truth, abs=3 * found[name]["sd"]) and found[name]["sd"] < 0.03


def test_the_reference_cases_load(shared):
    rows = {
        path.parent.name: [len(t.value) for t in load(path).statement.tables]
        for path in shared.glob("cases/*/problem.toml")
    }
    assert rows["poisson-inverse-0.1"] == [32, 8] and rows["oude-korendijk"] == [69] and rows["scratch-assay"] == [190]
    assert rows["sand-column"] == [(pd.read_csv(shared / "data/measured/sand_column.csv").depth_cm == 11).sum()]


def test_another_model_that_infers_its_scales_gets_their_factors():
    problem = Problem(fields=["u"], domain={"x": [0, 1]})
    assert not problem.statement.unknowns
    changed = problem.replace(model={"kind": "kernel", "infer": ["length"]})
    assert [unknown.name for unknown in changed.statement.unknowns] == ["length_factor_x"]
