"""The mantle's checks that take too long for the tests.

python benchmarks/mantle.py coverage      # examples/mantle-twin under 20 draws of the noise
python benchmarks/mantle.py global-twin   # examples/mantle-global on a known truth, by BFGS and by Gauss-Newton

The second also runs under mpiexec.
"""

import argparse
import json
import time
from dataclasses import replace

import numpy as np
from machine import ROOT, SHARED

import pdeinfer
from pdeinfer import ranks
from pdeinfer.engines import auto
from pdeinfer.engines.execution.run import Run
from pdeinfer.engines.refinement.at_mode import fitted
from pdeinfer.models.mantle.model import MantleModel

GLOBAL_TRUTH = {"mu_upper": 3e20, "mu_lower": 2e22, "E": 430, "n": 2.7, "tau_yield": 90}
GLOBAL_TRUTH |= {"w_faults": 8e-3, "w_ridges": 1e-3, "typical_w_trench": 2e-3}
GLOBAL_NOISE = 3.0  # mm/yr, beyond the poles' own


def example(name, args):
    return pdeinfer.load(ROOT / "examples" / name / "problem.toml", None if name == "mantle-twin" else args.data_dir)


def coverage(args):
    """The data come from the finer mesh. Unless --afresh, each draw is sampled on the example run's emulator."""
    problem, rng = example("mantle-twin", args), np.random.default_rng(1)
    posterior = (pdeinfer.load_result(args.result) if args.result else pdeinfer.infer(problem)).posterior
    truth, tables = problem.simulate.truth, problem.statement.tables
    finer = MantleModel(problem.statement, problem.simulate.refine)
    exact = finer.observe(posterior.unknowns.latent(truth)[None])[0]
    covered = []
    for seed in range(args.draws):
        observed = exact + np.concatenate([table.sd for table in tables]) * rng.standard_normal(len(exact))
        if args.afresh:
            parts = np.split(observed, np.cumsum([len(table.value) for table in tables])[:-1])
            noisy = problem.with_values({table.name: part for table, part in zip(tables, parts, strict=True)})
            draws = pdeinfer.infer(noisy, seed=seed).tree["posterior"]
        else:
            noisy = replace(posterior, noise=posterior.noise.with_observed(observed))
            draws = noisy.scalars(auto.run(noisy, problem.engine, Run(seed, ess=200)).latents)
        covered.append([np.searchsorted(np.quantile(draws[name], [0.05, 0.95]), truth[name]) == 1 for name in truth])
    yield {"pooled": np.mean(covered)} | dict(zip(truth, np.mean(covered, axis=0), strict=True))


def globe(args, **mesh):
    problem = example("mantle-global", args)
    keys = problem.mantle.model_dump(exclude_unset=True)
    return problem.replace(mantle=keys | {"mesh": keys["mesh"] | {"zones": {"trenches": args.trenches}} | mesh})


def global_twin(args):
    """The data come from a mesh whose deep cells are half as large. Each optimiser finds the mode and its Gaussian.

    The second finds the solves of the coarsest mesh in the cache, so only the finer meshes are timed.
    """
    problem, rng = globe(args), np.random.default_rng(0)
    posterior, (table,) = pdeinfer.posterior_of(problem), problem.statement.tables
    trenches = [name for name in posterior.unknowns.names if name not in GLOBAL_TRUTH]
    stated = GLOBAL_TRUTH | {name: GLOBAL_TRUTH["typical_w_trench"] * rng.lognormal() for name in trenches}
    exact = MantleModel(globe(args, coarsest=650).statement).observe(posterior.unknowns.latent(stated)[None])[0]
    observed = exact + np.hypot(table.sd, GLOBAL_NOISE) * rng.standard_normal(len(exact))
    posterior, fits = replace(posterior, noise=posterior.noise.with_observed(observed)), []
    prior = posterior.scalars(rng.standard_normal((10_000, posterior.size)))
    for optimiser in args.optimisers:
        stages = []
        run = Run(progress=lambda *_, stages=stages: stages.append(time.monotonic()), collective=True)
        fits.append(fit := fitted(posterior, None, problem.replace(engine={"optimiser": optimiser}).engine, run))
        logs = {name: np.log(each) for name, each in posterior.scalars(fit.gaussian.sample(rng, 10_000)).items()}
        yield {
            "optimiser": optimiser,
            "seconds_on_the_coarsest": stages[1] - stages[0],
            "seconds_on_the_finer": time.monotonic() - stages[1],
            "iterations_on_the_finest": fit.mode.iterations,
            "negative_log_density": fit.mode.potential,
            "most_sd_from_the_first": np.abs(
                (fit.mode.latent - fits[0].mode.latent) / fit.gaussian.variance() ** 0.5
            ).max(),
            "off_in_sd": {name: (logs[name].mean() - np.log(stated[name])) / logs[name].std() for name in stated},
            "sd_over_prior": {name: logs[name].std() / np.log(prior[name]).std() for name in stated},
        }


def main():
    cases = {"coverage": coverage, "global-twin": global_twin}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--data-dir", default=SHARED / "data" / "earth")
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--result", help="the folder of a run of examples/mantle-twin, to spare making one")
    parser.add_argument("--afresh", action="store_true", help="run the whole inference for each draw")
    parser.add_argument("--trenches", type=float, default=80, metavar="KM", help="the globe's cells there")
    parser.add_argument("--optimisers", nargs="+", default=["bfgs", "gauss-newton"])
    args = parser.parse_args()
    for figures in cases[args.case](args):
        if ranks.is_first():
            print(json.dumps(figures, indent=2, default=np.generic.item), flush=True)


if __name__ == "__main__":
    main()
