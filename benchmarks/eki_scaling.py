"""The CPU time of one iteration of `eki` on the paper's inverse problem, from 1e3 to 1e5 weights. Prints JSON lines.

python benchmarks/eki_scaling.py
"""

import json
import time
from contextlib import suppress

from paper import problem_of

import pdeinfer
from pdeinfer.engines.approximate import eki
from pdeinfer.engines.execution.run import Run


def measure(width):
    problem = problem_of("inverse", 0.1).replace(model={"hidden": [width, width], "weights": "standard"})
    posterior, clock = pdeinfer.posterior_of(problem, "network"), []

    def iteration_begins(stage, fraction):
        clock.append(time.process_time())
        if len(clock) == 4:
            raise TimeoutError

    with suppress(TimeoutError):
        eki.run(posterior, problem.engine, Run(progress=iteration_begins))
    seconds = (clock[3] - clock[1]) / 2  # the first compiles
    return {"weights": posterior.size, "seconds": seconds, "microseconds_a_weight": 1e6 * seconds / posterior.size}


if __name__ == "__main__":
    for width in (30, 98, 314):
        print(json.dumps(measure(width)), flush=True)
