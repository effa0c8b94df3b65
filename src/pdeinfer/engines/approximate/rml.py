"""Randomised maximum likelihood (Kitanidis 1995; Oliver, He and Reynolds 1996).

Each member is the mode under its own draws of the prior's mean and of the data's errors. That is an exact draw if the
model is linear and the noise normal. Otherwise it still visits the many modes between which no chain passes.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import threadpool_limits

from pdeinfer.blas import cores
from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.engines.optimise.modes import first_mode, gaussian_at
from pdeinfer.errors import InferenceError
from pdeinfer.interrupts import finishing
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.gaussian.continuation import sharpened
from pdeinfer.posterior.gaussian.mode import find_mode
from pdeinfer.posterior.linearised import with_derivatives
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem.settings import EngineSettings

_STUCK = 6.0  # in distances from the lower quartile of the misfits to their median


def run(posterior: Posterior, settings: EngineSettings, run: Run) -> Draws:
    """Return `members` randomised modes, or as many as the time allows."""
    posterior = with_derivatives(posterior)
    noises = np.zeros((settings.members, 0))
    if posterior.noise.size:
        gaussian = gaussian_at(posterior, settings, run, first_mode(posterior, settings, run, run.start))
        noises = posterior.split(gaussian.sample(run.rng(110), settings.members))[1]
    found: dict[int, np.ndarray] = {}
    with finishing() as interrupted:

        def add(number: int) -> None:
            # The first is finished whatever the time, so that there is a result.
            def stop() -> bool:
                return number > 0 and (interrupted.is_set() or run.out_of_time)

            member = None if stop() else _member(posterior, noises[number], run.rng(111, number), stop)
            if member is not None and not stop():
                found[number] = member
                run.progress("randomised modes", len(found) / settings.members)

        posterior.linearize(np.zeros(posterior.size))  # builds what the threads share
        threads = cores() if posterior.model.traits.thread_safe else 1
        with ThreadPoolExecutor(threads) as pool, threadpool_limits(1 if threads > 1 else None):
            list(pool.map(add, range(settings.members)))
    if not found:
        raise InferenceError(f"the {posterior.model.traits.name} model fails in every descent; narrow the priors")
    members = np.array([found[number] for number in sorted(found)])
    misfits = posterior.misfit(members)
    lower, median = np.quantile(misfits, [0.25, 0.5], method="lower")
    kept = members[misfits <= median + _STUCK * max(median - lower, 2.0)]
    detail = f"the {len(kept)} draws are randomised modes, which nothing corrects to the posterior"
    detail += f"; {len(members) - len(kept)} more were stuck at a poor fit" * (len(kept) < len(members))
    check = Check("exact draws", False, detail, 'Their spread is a guide. Only engine = "auto" can confirm it.')
    details = {"members": len(kept), "stuck": len(members) - len(kept)}
    return Draws("rml", kept[None], [check], details=details, interrupted=interrupted.is_set())


def _member(
    posterior: Posterior, noise: np.ndarray, rng: np.random.Generator, stop: Callable[[], bool]
) -> np.ndarray | None:
    centre, perturbed = rng.standard_normal(posterior.model.size), posterior.perturbed(rng, noise)
    if posterior.model.traits.level_sets:
        return np.append(sharpened(perturbed, centre, noise, stop), noise)
    try:
        return find_mode(perturbed, centre=np.append(centre, noise), fit_noise=False, tolerance=0.01, stop=stop).latent
    except InferenceError:
        return None
