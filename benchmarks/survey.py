"""What every command, model and engine costs on fourteen problems, at a small size and at ten times that.

    python benchmarks/survey.py [PROBLEM...] [--sizes 1 10] [--parts commands studies python methods]
                                [--models M...] [--engines E...] [--max-time SECONDS]

Size 10 has ten times the rows, ten times the cells of a given mesh, and for an unknown function a length that gives it
ten times the freedom. Every job is a process of its own on one core. Prints a line of JSON for each, with its CPU
seconds, its peak memory, and how far the estimates are from the truth that made the data. Run it twice: the first run
compiles. All methods on all problems take hours; `--parts commands python` takes minutes.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

import meshio
import numpy as np
import pandas as pd
import tomli_w
from machine import ROOT, use_one_core

EXAMPLES = ("plucked-string", "predator-prey", "elastic-plate", "beam", "heated-bracket", "unknown-source")
PROBLEMS = {name: ROOT / "examples" / name / "problem.toml" for name in EXAMPLES}
PROBLEMS |= {path.stem: path for path in sorted((ROOT / "benchmarks" / "survey_problems").glob("*.toml"))}
MODELS = ("elements", "kernel", "network")
ENGINES = ("auto", "map", "laplace", "vi", "eki", "pcn", "hmc", "nuts", "sgmcmc", "dropout")
PARTS = ("commands", "studies", "python", "methods")
OUTCOMES = {0: "ok", 2: "refused", 3: "not trusted"}


def write_bracket(path, cuts):
    """An L of five cubes of 2 cm. Each is cut `cuts` times along each axis, and each piece into six tetrahedra."""
    pieces = np.indices((3 * cuts, cuts, 3 * cuts)).reshape(3, -1).T
    pieces = pieces[(pieces[:, 0] < cuts) | (pieces[:, 2] >= 2 * cuts)]
    paths = [
        np.vstack([[0, 0, 0], np.eye(3, dtype=int)[[*order]].cumsum(0)]) for order in itertools.permutations(range(3))
    ]
    corners, numbers = np.unique((pieces[:, None, None] + paths).reshape(-1, 3), axis=0, return_inverse=True)
    cells = numbers.reshape(-1, 4)
    foot = cells[(corners[cells[:, :3], 2] == 0).all(axis=1), :3]
    tags = [np.full(len(foot), 1), np.full(len(cells), 2)]
    meshio.Mesh(
        corners * 2 / cuts,
        [("triangle", foot), ("tetra", cells)],
        cell_data={"gmsh:physical": tags, "gmsh:geometrical": tags},
        field_data={"foot": [1, 2], "steel": [2, 3]},
    ).write(path, "gmsh22", binary=False, float_fmt="g")


def prepare(name, size, folder):
    keys = tomllib.loads(PROBLEMS[name].read_text())
    for stated in keys["simulate"]["tables"].values():
        for layout in stated if isinstance(stated, list) else [stated]:
            counted = next((each for each in layout.values() if isinstance(each, dict)), layout)
            counted["random" if counted is layout else "count"] *= size
    if "mesh" in keys["domain"]:
        write_bracket(folder / keys["domain"]["mesh"], round(2 * size ** (1 / 3) + 0.3))
    if "s" in keys["unknowns"]:
        keys["unknowns"]["s"] = keys["unknowns"]["s"].replace("length=0.4", f"length={0.4 / size**0.5:.3g}")
    (folder / "problem.toml").write_text(tomli_w.dumps(keys))


def write_candidates(folder):
    """Measuring the first table's rows again."""
    first = tomllib.loads((folder / "problem.toml").read_text())["data"][0]["file"]
    pd.read_csv(folder / "data" / first, comment="#").drop(columns="value").to_csv(folder / "again.csv", index=False)
    return "again.csv"


def job(folder, *arguments):
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=folder, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        last = (output.read().splitlines() or [""])[-1]
    outcome = OUTCOMES.get(os.waitstatus_to_exitcode(status), "failed")
    figures = {"outcome": outcome, "cpu": round(usage.ru_utime + usage.ru_stime, 1), "mb": usage.ru_maxrss // 1024}
    return figures | ({"message": last} if outcome in ("refused", "failed") else {}), last


def command(folder, *arguments):
    return job(folder, "-m", "pdeinfer", *arguments)[0]


def run(folder, out, *options):
    figures = command(folder, "run", ".", "--data-dir", "data", "--out", out, "--restart", *options)
    if "message" in figures:
        return figures
    found, truth = (json.loads((folder / name).read_text()) for name in (f"{out}/summary.json", "data/truth.json"))
    estimates = [(found["unknowns"][name], value) for name, value in truth["truth"].items()]
    errors = [abs(each["mean"] - value) / each["sd"] for each, value in estimates if each["sd"]]
    return figures | {
        "ran": f"{found['model']} {found['engine']}",
        "error_in_sd": round(max(errors), 1) if errors else None,
        "failed_checks": [each["name"] for each in found["checks"] if not each["passed"] and each["verdict"] != "note"],
    }


def in_python(max_time):
    """The CPU seconds of each call, in one process and in the current folder. Each includes what it first imports."""
    import pdeinfer

    seconds = {}

    def timed(name, call):
        started, value = time.process_time(), call()
        seconds[name] = round(time.process_time() - started, 2)
        return value

    problem = timed("load", lambda: pdeinfer.load(".", "data"))
    timed("check", lambda: problem.statement)
    result = timed("infer", lambda: pdeinfer.infer(problem, max_time=max_time))
    timed("report", result.report)
    timed("save", lambda: result.save("saved"))
    loaded = timed("load_result", lambda: pdeinfer.load_result("saved"))
    timed("predict", loaded.ask)
    timed("simulate", lambda: pdeinfer.simulate(problem))
    print(json.dumps(seconds))


def survey(folder, arguments):
    """Each job's name and figures."""
    limit, data = ("--max-time", arguments.max_time), (".", "--data-dir", "data")
    yield "simulate", command(folder, "simulate", ".", "--out", "data")
    if "commands" in arguments.parts:
        yield "check", command(folder, "check", *data)
        yield "run", run(folder, "out", *limit)
        yield "predict", command(folder, "predict", "out")
        yield "design", command(folder, "design", "out", "--candidates", write_candidates(folder), "--choose", 2)
    if "studies" in arguments.parts:
        yield "compare", command(folder, "compare", *data, "--engine", "auto,laplace", *limit)
        yield "cross-validate", command(folder, "cross-validate", *data, "--folds", 3, *limit)
    if "python" in arguments.parts:
        figures, last = job(folder, Path(__file__).resolve(), "--in-python", *limit)
        yield "python", figures | (json.loads(last) if figures["outcome"] == "ok" else {})
    for model in arguments.models if "methods" in arguments.parts else ():
        if "message" in (checked := command(folder, "check", *data, "--model", model)):
            yield model, checked
            continue
        for engine in arguments.engines:
            if engine != "dropout" or model == "network":
                yield (
                    f"{model} {engine}",
                    run(folder, f"{model}-{engine}", "--model", model, "--engine", engine, *limit),
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problems", nargs="*", choices=PROBLEMS)
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 10])
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--max-time", type=float, default=120, help="of each run")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the problems, data and results here")
    parser.add_argument("--in-python", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.in_python:
        return in_python(arguments.max_time)
    use_one_core()
    with tempfile.TemporaryDirectory() as scratch:
        for size, name in itertools.product(arguments.sizes, arguments.problems or PROBLEMS):
            folder = (arguments.keep or Path(scratch)) / f"{name}-{size}"
            folder.mkdir(parents=True, exist_ok=True)
            prepare(name, size, folder)
            for task, figures in survey(folder, arguments):
                print(json.dumps({"problem": name, "size": size, "job": task} | figures), flush=True)


if __name__ == "__main__":
    main()
