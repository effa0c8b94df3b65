"""A solve and a gradient on two million nodes in 3D, against a manufactured solution. Prints one line of JSON.

python benchmarks/large_3d.py [CELLS]
"""

import json
import resource
import sys
import time

from machine import use_one_core

use_one_core()

import numpy as np  # noqa: E402

import pdeinfer  # noqa: E402

cells = int(sys.argv[1]) if sys.argv[1:] else 63
x, y, z = np.random.default_rng(0).uniform(0.1, 0.9, (3, 20))
exact = np.sin(3 * x) * np.cos(2 * y) * np.exp(z)
problem = pdeinfer.Problem(
    fields=["u"],
    equations=["div(k*shape*grad(u)) = div(shape*grad(exact))"],
    define={"exact": "sin(3*x)*cos(2*y)*exp(z)", "shape": "exp(3*sin(5*x + 3*y)*cos(4*z))"},
    domain={axis: [0, 1] for axis in "xyz"},
    boundary={"all": "u = exact"},
    unknowns={"k": "LogNormal(0, 1)"},
    data=[{"table": {"x": x, "y": y, "z": z, "value": exact + 0.01}, "observe": "u", "noise": 0.01}],
    model={"order": 2, "cells": cells, "refine": False},
)
posterior = pdeinfer.posterior_of(problem)
error = np.abs(posterior.predict(np.zeros((1, 1)))[0] - exact).max()
started = time.process_time()
posterior.potential_and_gradient(np.full(1, 0.1))
figures = {
    "nodes": posterior.model.describe()["nodal values"],
    "largest_error": float(error),
    "seconds_before": round(started, 1),
    "seconds_of_a_solve_and_its_adjoint": round(time.process_time() - started, 1),
    "peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, 1),
}
print(json.dumps(figures))
