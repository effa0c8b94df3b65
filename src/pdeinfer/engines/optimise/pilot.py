"""The pilot fit by least squares, about which the default noise is adjusted."""

from dataclasses import replace

import numpy as np

from pdeinfer.engines.execution.run import Run
from pdeinfer.engines.optimise.modes import Modes
from pdeinfer.posterior.gaussian import sandwich
from pdeinfer.posterior.linearised import with_derivatives
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem.settings import EngineSettings


def needs_pilot(posterior: Posterior) -> bool:
    """Return whether a fitted table has the default noise."""
    return any(table.errors.sandwich for table in posterior.statement.tables)


def with_final_noise(
    posterior: Posterior, settings: EngineSettings, run: Run, start: np.ndarray | None = None, *, search: bool = True
) -> tuple[Posterior, np.ndarray | None]:
    """Return `posterior` with its default noise adjusted, and the model's latents at the pilot fit.

    The fit descends from `start`. With `search`, it is the best of all modes: a false one would inflate the noise.
    """
    if not needs_pilot(posterior) or settings.kind == "dropout":
        return posterior, start
    pilot = with_derivatives(replace(posterior, noise=sandwich.pilot_noise(posterior)))
    modes = Modes(pilot, settings, run, start)
    mode = (modes.search() if search and modes.is_cheap else modes).best
    return replace(posterior, noise=sandwich.adjusted_noise(pilot, mode)), posterior.split(mode.latent)[0]
