"""Every side-by-side benchmark, in turn on one core, and a table of how many times as fast pdeinfer is.

    python benchmarks/all.py [NAME...] [--quick] [--log FILE]

A benchmark whose peer or data are missing is skipped, with the reason.
The whole takes about an hour, nearly all of it the peers'. `--quick` takes the first case of each. The status is 1 if
a benchmark failed or none ran.

The NumPyro peers need uv, and the others these environments:

    micromamba create -y -n dolfinx -c conda-forge python=3.12 fenics-dolfinx petsc4py mpi4py mpich scipy
    micromamba create -y -n hippylib -c conda-forge fenics=2019.1.0 matplotlib-base scipy pip
    micromamba run -n hippylib pip install --no-deps hippylib
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from machine import ROOT, SHARED, has_environment, use_one_core

type Rows = Iterator[tuple[str, float, dict]]  # the case, the ratio, and all the figures


def figures_of(*command):
    return json.loads(subprocess.check_output(list(map(str, command)), text=True).splitlines()[-1])


def script(name, *arguments):
    return figures_of(sys.executable, ROOT / "benchmarks" / f"{name}.py", *arguments)


def bpinn(case) -> Rows:
    figures = script("bpinn", case)
    for model, ratio in figures["ratios"].items():
        yield f"{case}, {model}", ratio, figures


def transient(case) -> Rows:
    script("transient", case, "--alone")  # compiles
    figures = script("transient", case)
    yield case, figures["speedup"], figures


def subsurface(cells) -> Rows:
    script("subsurface", 64, "--alone")  # compiles
    figures = script("subsurface", cells)
    yield f"{cells} x {cells}", figures["speedup"], figures


def subsurface_sampling(cells) -> Rows:
    script("subsurface", 64, "--alone")  # compiles
    figures = script("subsurface_sampling", cells)
    yield f"{cells} x {cells}, against {figures['peer']['kernel']}", figures["speedup"], figures


def sinker(case) -> Rows:
    cells, count, contrast = case
    options = "--n", cells, "--sinkers", count, "--dr", contrast
    ours = script("sinker", *options)
    peer = figures_of("micromamba", "run", "-n", "dolfinx", "python", SHARED / "peers" / "sinker_dolfinx.py", *options)
    # An unconverged peer was stopped early, so the ratio is then a lower bound.
    name = f"{cells}^3, {count} sinkers, {contrast:g}" + ("" if peer["converged"] else " (peer stopped)")
    ratio = ours["dofs_per_second"] / peer["dofs_per_second"] if ours["converged"] else 0.0
    yield name, ratio, ours | {"peer": peer}


class Benchmark(NamedTuple):
    measure: Callable[..., Rows]
    cases: list
    peer: str
    environment: str | None = None  # of micromamba; the other peers are scripts that uv installs


BENCHMARKS = {
    "bpinn": Benchmark(bpinn, ["0.1", "0.01", "wider", "2d"], "NumPyro"),
    "transient": Benchmark(transient, ["pumping", "scratch"], "NumPyro with Diffrax"),
    "subsurface": Benchmark(subsurface, [64, 112, 256], "hIPPYlib", "hippylib"),
    "subsurface-sampling": Benchmark(subsurface_sampling, [32], "hIPPYlib", "hippylib"),
    "sinker": Benchmark(sinker, [(32, 4, 1e4), (32, 16, 1e6)], "DOLFINx with PETSc", "dolfinx"),
}


def obstacle(benchmark):
    if not SHARED.is_dir():
        return f"{SHARED} is missing"
    if benchmark.environment and not has_environment(benchmark.environment):
        return f"micromamba has no environment {benchmark.environment}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", choices=BENCHMARKS)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--log", type=Path, metavar="FILE", help="append every figure to it, as lines of JSON")
    arguments = parser.parse_args()
    use_one_core()
    ran = failed = False
    print("| Benchmark | Case | Peer | Times as fast |\n|---|---|---|---|", flush=True)
    for name in arguments.names or BENCHMARKS:
        benchmark = BENCHMARKS[name]
        if reason := obstacle(benchmark):
            print(f"| {name} | | {benchmark.peer} | skipped: {reason} |", flush=True)
            continue
        for case in benchmark.cases[: 1 if arguments.quick else None]:
            try:
                rows = list(benchmark.measure(case))
            except subprocess.CalledProcessError as error:
                print(f"| {name} | {case} | {benchmark.peer} | failed with status {error.returncode} |", flush=True)
                failed = True
                continue
            for label, ratio, figures in rows:
                print(f"| {name} | {label} | {benchmark.peer} | {ratio:.1f} |", flush=True)
                ran = True
                if arguments.log:
                    with arguments.log.open("a") as log:
                        print(json.dumps({"benchmark": name, "label": label} | figures), file=log)
    sys.exit(failed or not ran)


if __name__ == "__main__":
    main()
