"""What sixteen experiments cost beside one, in CPU time on one core.

    python benchmarks/experiments.py [CASE...] [--runs]

Times one solve and one gradient at the resolution that refinement chooses for one experiment, and with `--runs` whole
runs of `infer`. In "operators" each experiment has an operator of its own; in the other cases only the source differs.
Prints one line of JSON for each case: the seconds for one experiment, and the ratio for sixteen.
"""

import argparse
import json
import time
import timeit

from machine import use_one_core

LINE, SQUARE, TIME = {"x": [0, 1]}, {"x": [0, 1], "y": [0, 1]}, {"t": [0, 0.2]}
SCALAR, FIELD = {"k": "LogNormal(0, 0.5)"}, {"m": "Matern(mean=0, sd=0.5, length=0.4)"}
CASES = {
    "line": ("-k*lap(u) = 10*cos(3*x - 6*a)", LINE, SCALAR),
    "line-points": ("-k*lap(u) = 3*delta(x - a)", LINE, SCALAR),
    "line-transient": ("dt(u) - k*lap(u) = 10*cos(3*x - 6*a)", LINE | TIME, SCALAR),
    "square": ("-k*lap(u) = 10*cos(3*x - 6*a)*cos(y - b)", SQUARE, SCALAR),
    "square-field": ("-div(exp(m)*grad(u)) = 10*cos(3*x - 6*a)*cos(y - b)", SQUARE, FIELD),
    "square-points": ("-div(exp(m)*grad(u)) = 3*delta(x - a, y - b)", SQUARE, FIELD),
    "square-transient": ("dt(u) - k*lap(u) = 10*cos(3*x - 6*a)*cos(y - b)", SQUARE | TIME, SCALAR),
    "operators": ("dt(u) - k*lap(u) + a*u = 10", LINE | TIME, SCALAR),
}


def problem_of(case, count):
    """With measurements of the solution at the priors' medians."""
    import numpy as np

    import pdeinfer

    equation, domain, unknowns = CASES[case]
    rng = np.random.default_rng(0)
    places = {axis: rng.uniform(0.05, 0.95, 12) * high for axis, (_, high) in domain.items()}
    sources = rng.uniform(0.15, 0.85, (count, 2))

    def measured(values, **model):
        return pdeinfer.Problem(
            fields=["u"],
            equations=[equation],
            initial=["u = 0"] * ("t" in domain),
            domain=domain,
            boundary={"all": "u = 0"},
            unknowns=unknowns,
            model=model,
            experiments={f"e{k}": {"constants": {"a": a, "b": b}} for k, (a, b) in enumerate(sources)},
            data=[{"table": places | {"value": y}, "noise": 0.03, "experiment": f"e{k}"} for k, y in enumerate(values)],
        )

    model = pdeinfer.posterior_of(measured(np.zeros((count, 12)), refine=False, order=4)).model
    return measured(model.observe(np.zeros((1, model.size))).reshape(count, 12) + rng.normal(0, 0.03, (count, 12)))


def seconds(case, runs):
    import numpy as np

    import pdeinfer
    from pdeinfer.models import elements
    from pdeinfer.posterior.likelihood.noise import Noise
    from pdeinfer.posterior.posterior import Posterior

    rng, figures = np.random.default_rng(0), []
    state = pdeinfer.posterior_of(problem_of(case, 1)).model.state()
    for count in (1, 16):
        problem = problem_of(case, count)
        model = elements.restore(problem.statement, problem.model, state)
        posterior = Posterior(problem.statement, model, Noise.of(problem.statement))
        calls = {
            "solve": lambda model=model: model.observe(rng.normal(size=(1, model.size))),
            "gradient": lambda each=posterior: each.potential_and_gradient(rng.normal(size=each.size)),
        }
        if runs:
            calls["run"] = lambda problem=problem: pdeinfer.infer(problem)
        timers = {name: timeit.Timer(call, timer=time.process_time) for name, call in calls.items()}
        figures.append({name: min(each.repeat(2 if name == "run" else 15, number=1)) for name, each in timers.items()})
    one, many = figures
    return {name: {"seconds": round(one[name], 5), "ratio": round(many[name] / one[name], 1)} for name in one}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=CASES)
    parser.add_argument("--runs", action="store_true")
    arguments = parser.parse_args()
    use_one_core()
    for case in arguments.cases or CASES:
        print(json.dumps({"case": case} | seconds(case, arguments.runs)), flush=True)


if __name__ == "__main__":
    main()
