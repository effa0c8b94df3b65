"""The problems of Yang, Meng and Karniadakis (2021) by every method, at both noise levels.

    python benchmarks/paper.py [--out DIR] [--problems NAME,...] [--methods NAME,...] [--max-time SECONDS]

Writes table.md and a figure for each problem. Each run is kept in DIR/runs and is not made again: delete it to repeat.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import pdeinfer
from pdeinfer.engines.execution.run import Run
from pdeinfer.inference import fit, with_settings
from pdeinfer.posterior.model import Observable
from pdeinfer.posterior.outputs import grid_points, output_grid
from pdeinfer.results.summary import is_trusted

NOISES = (0.01, 0.1)
PAPERS_PRIOR = {"hidden": [50, 50], "weights": "standard"}
METHODS = {
    "default": ("kernel", {"kind": "auto"}),  # the only one without the paper's prior
    "kernel": ("kernel", {"kind": "auto"}),
    "hmc": ("network", {"kind": "hmc"}),
    "vi": ("network", {"kind": "vi", "restarts": 0}),
    "dropout-1": ("network", {"kind": "dropout", "rate": 0.01}),
    "dropout-5": ("network", {"kind": "dropout", "rate": 0.05}),
    "eki": ("network", {"kind": "eki"}),
}
# The paper's mean and sd of k. Its Karhunen-Loeve prior stands beside our kernel model.
PUBLISHED = {
    ("inverse", 0.01): {
        "kernel": (0.706, 0.00563),
        "hmc": (0.705, 0.00575),
        "vi": (0.708, 0.00401),
        "dropout-1": (0.714, 0.00438),
        "dropout-5": (0.669, 0.0202),
    },
    ("inverse", 0.1): {
        "kernel": (0.694, 0.0582),
        "hmc": (0.665, 0.0563),
        "vi": (0.775, 0.0358),
        "dropout-1": (0.746, 0.00651),
        "dropout-5": (0.633, 0.00645),
    },
    ("inverse-2d", 0.01): {"hmc": (1.003, 0.00575), "vi": (0.895, 0.00283)},
    ("inverse-2d", 0.1): {"hmc": (0.978, 0.0498), "vi": (1.116, 0.0345)},
}


def line(count, low=-0.7, high=0.7):
    return np.linspace(low, high, count)[:, None]


def scattered(count):
    return np.random.default_rng(count).uniform(-1, 1, (count, 2))


def rim(count=25):
    along, ends = np.linspace(-1, 1, count)[:-1], np.ones(count - 1)
    sides = ((along, -ends), (ends, along), (-along, ends), (-ends, -along))
    return np.vstack([np.column_stack(side) for side in sides])


# The term beside 0.01 lap(u), as text and as a function; the sensors of f; and those of u.
PROBLEMS = {
    "regression": (None, None, None, np.vstack([line(16, -0.8, -0.2), line(16, 0.2, 0.8)])),
    "linear": ("0", np.zeros_like, line(16), line(2)),
    "nonlinear": ("0.7*tanh(u)", lambda u: 0.7 * np.tanh(u), line(32), line(2)),
    "inverse": ("k*tanh(u)", lambda u: 0.7 * np.tanh(u), line(32), line(8)),
    "allen-cahn-2d": ("u*(u^2 - 1)", lambda u: u * (u**2 - 1), scattered(200), rim()),
    "inverse-2d": ("k*u^2", np.square, scattered(100), np.vstack([scattered(100), rim()])),
}


def exact(points):
    """u and its Laplacian."""
    if points.shape[1] == 2:
        u = np.sin(np.pi * points).prod(axis=1)
        return u, -2 * np.pi**2 * u
    sine = np.sin(6 * points[:, 0])
    return sine**3, 108 * sine * (2 - 3 * sine**2)


def problem_of(name, noise, prior=PAPERS_PRIOR):
    term, reaction, at_f, at_u = PROBLEMS[name]
    rng, axes, half = np.random.default_rng(0), "xy"[: at_u.shape[1]], 0.7 if term and at_u.shape[1] == 1 else 1.0

    def table(observe, points, values):
        columns = dict(zip(axes, points.T, strict=True)) | {"value": rng.normal(values, noise)}
        return {"name": observe, "observe": observe, "table": columns, "noise": noise}

    keys = {"fields": ["u"], "domain": {axis: [-half, half] for axis in axes}}
    data = [table("u", at_u, exact(at_u)[0])]
    if term:
        u, laplacian = exact(at_f)
        keys |= {"define": {"f": f"0.01*lap(u) + {term}"}, "unknowns": {"k": "Normal(0, 1)"} if "k" in term else {}}
        data.insert(0, table("f", at_f, 0.01 * laplacian + reaction(u)))
    return pdeinfer.Problem(**keys, data=data, model=prior)


def measure(name, noise, method, max_time):
    model, engine = METHODS[method]
    problem = with_settings(problem_of(name, noise, {} if method == "default" else PAPERS_PRIOR), model, **engine)
    started, cpu = time.monotonic(), time.process_time()
    posterior, draws, checks = fit(problem, model, Run(deadline=started + max_time))
    record = {"seconds": time.monotonic() - started, "cpu_seconds": time.process_time() - cpu}
    record["cut_short"] = record["seconds"] >= max_time
    latents = draws.latents.reshape(-1, posterior.size)
    points = grid_points(output_grid(problem.statement))
    observable = Observable(problem.statement.fields[0].expression, points)
    (u,) = posterior.model.observe_each(latents[:: max(1, len(latents) // 200)], [observable])
    k = posterior.scalars(latents).get("k")
    return record | {
        "trusted": is_trusted([*draws.checks, *checks]),
        "details": draws.details,
        "failed": [f"{check.name}: {check.detail}" for check in (*draws.checks, *checks) if not check.passed],
        "k": None if k is None else [float(k.mean()), float(k.std())],
        "mean": u.mean(axis=0, dtype=float).tolist(),
        "sd": u.std(axis=0, dtype=float).tolist(),
    }


def row(name, noise, method, record):
    error = np.array(record["mean"]) - exact(grid_points(output_grid(problem_of(name, noise).statement)))[0]
    k = [record["k"], PUBLISHED.get((name, noise), {}).get(method)]
    cells = [
        *(name, noise, method, "yes" if record["trusted"] else "no"),
        *(f"{np.sqrt(np.mean(np.square(each))):.2g}" for each in (error, record["sd"])),
        f"{np.mean(np.abs(error) < 2 * np.array(record['sd'])):.0%}",
        *("" if each is None else f"{each[0]:.3f} ({each[1]:.3g})" for each in k),
        f"{record['cpu_seconds']:.0f}" + " (cut short)" * record["cut_short"],
    ]
    return "| " + " | ".join(map(str, cells)) + " |"


def figure_of(name, records):
    """Bands of two sd; in 2D, along y = 0.5."""
    figure = Figure(figsize=(2.1 * len(METHODS), 3.8), layout="constrained")
    panels = figure.subplots(2, len(METHODS), sharex=True, sharey=True)
    for (noise, method), record in records.items():
        statement = problem_of(name, noise).statement
        points, axes = grid_points(output_grid(statement)), panels[NOISES.index(noise), list(METHODS).index(method)]
        shown = np.isclose(points[:, -1], 0.5) | (points.shape[1] == 1)
        x, mean, sd = points[shown, 0], np.array(record["mean"])[shown], np.array(record["sd"])[shown]
        axes.fill_between(x, mean - 2 * sd, mean + 2 * sd, alpha=0.25, linewidth=0)
        axes.plot(x, mean, x, exact(points[shown])[0], "k--", linewidth=1)
        if points.shape[1] == 1:
            axes.plot(statement.tables[-1].points, statement.tables[-1].value, "r.", markersize=3)
        axes.set(ylim=(-2, 2), title=f"{method}, noise {noise}")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("out/paper"))
    parser.add_argument("--problems", default=",".join(PROBLEMS))
    parser.add_argument("--methods", default=",".join(METHODS))
    parser.add_argument("--max-time", type=float, default=300, help="of one run")
    given = parser.parse_args()
    (given.out / "runs").mkdir(parents=True, exist_ok=True)
    lines = ["| Problem | Noise | Method | Trusted | Error of u | sd of u | Within 2 sd | k | Paper's k | CPU s |"]
    lines.append("|---" * 10 + "|")
    for name in PROBLEMS:
        records = {}
        for noise, method in ((noise, method) for noise in NOISES for method in METHODS):
            path = given.out / "runs" / f"{name}_{noise}_{method}.json"
            if not path.exists() and name in given.problems.split(",") and method in given.methods.split(","):
                path.write_text(json.dumps(measure(name, noise, method, given.max_time), default=float))
            if path.exists():
                records[noise, method] = json.loads(path.read_text())
                lines.append(row(name, noise, method, records[noise, method]))
                print(lines[-1], flush=True)
        if records:
            figure_of(name, records).savefig(given.out / f"{name}.png", dpi=80)
    (given.out / "table.md").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
