"""The course of a run: coarse meshes, the mode, the checks of mesh and Gaussian, the emulator, and its draws."""

import math
import time
from dataclasses import dataclass, replace

from pdeinfer import ranks
from pdeinfer.engines.big_data import Fitted
from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.engines.optimise import modes
from pdeinfer.engines.registry import Engine
from pdeinfer.engines.surrogates import checks
from pdeinfer.engines.surrogates.training import Training
from pdeinfer.errors import InputError
from pdeinfer.posterior.gaussian.low_rank import Gaussian
from pdeinfer.posterior.gaussian.mode import Mode
from pdeinfer.posterior.model import Costly
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem.settings import EngineSettings

_LEAST_SAMPLING = 60.0  # seconds, which are granted even when the time is up, since the solves are paid for


@dataclass(frozen=True)
class _SharedRun(Run):
    """All ranks go by the first one's clock."""

    @property
    def out_of_time(self) -> bool:
        return ranks.agreed(super().out_of_time)


def fit(posterior: Posterior, settings: EngineSettings, run: Run, engine: Engine) -> Fitted:
    model = posterior.model
    assert isinstance(model, Costly)
    if not model.size:
        raise InputError("unknowns: every parameter is a constant, so there is nothing to infer; use pdeinfer simulate")
    if run.checkpoint is not None:  # the run is the same each time, so with its solves it is soon where it stopped
        if ranks.is_first():
            model.cache = run.checkpoint.solves("solves", room=math.inf)
        model.cache.entries |= ranks.agreed(model.cache.entries)
    return _study(posterior, settings, _SharedRun(run.seed, run.ess, run.deadline, run.progress), engine)


def _study(posterior: Posterior, settings: EngineSettings, run: _SharedRun, engine: Engine) -> Fitted:
    model, started = posterior.model, time.monotonic()
    assert isinstance(model, Costly)
    mode, gaussian = mode_and_gaussian(posterior, settings, run)
    centre, seconds = posterior.split(mode.latent)[0], {"mode and Gaussian": time.monotonic() - started}
    model.learn(centre)
    model.portray(centre)
    mesh, refined = checks.mesh(posterior, mode, gaussian, run)
    seconds["mesh check"] = time.monotonic() - started - sum(seconds.values())
    training = Training(posterior, mode, gaussian, run)
    if settings.kind in ("map", "laplace"):
        draws = engine(posterior, settings, run)  # which finds the mode again in the cache
        reader, found = training.for_reading(draws)
    else:
        reader, draws, found = training.until_true(lambda emulated: _sampled(emulated, settings, run, engine))
        draws.checks[:] = [check for check in draws.checks if check.name != "mode"]  # that of the emulator
        found += [modes.mode_note(mode), checks.gaussian(posterior, gaussian, draws, training.first_errors)]
    seconds["correction"] = time.monotonic() - started - sum(seconds.values())
    draws.details |= modes.mode_details(mode) | {"seconds": seconds, "stopped_early": run.out_of_time or training.cut}
    draws.details |= {"mode": checks.values_at(posterior, mode.latent), **refined}
    return Fitted(reader, draws, [mesh, *found, *checks.trade_offs(posterior, draws)])


def mode_and_gaussian(posterior: Posterior, settings: EngineSettings, run: Run) -> tuple[Mode, Gaussian]:
    mode = _continued(posterior, settings, run, rough=False)
    return mode, modes.gaussian_at(posterior, settings, run, mode)


def _continued(posterior: Posterior, settings: EngineSettings, run: Run, *, rough: bool) -> Mode:
    """Each mesh starts from the mode on the next coarser one."""
    assert isinstance(posterior.model, Costly)
    if (coarser := posterior.model.coarser()) is not None:
        posterior.model.start = _continued(replace(posterior, model=coarser), settings, run, rough=True).latent
    return modes.first_mode(posterior, settings, run, rough=rough)


def _sampled(emulated: Posterior, settings: EngineSettings, run: _SharedRun, engine: Engine) -> Draws:
    deadline = max(run.deadline, time.monotonic() + _LEAST_SAMPLING)
    return engine(emulated, settings, Run(run.seed, run.ess, deadline, run.progress))
