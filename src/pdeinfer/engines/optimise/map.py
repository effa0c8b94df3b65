"""The most probable latent vector, with no uncertainty."""

from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.engines.optimise.modes import Modes, mode_details, mode_note
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem.settings import EngineSettings


def run(posterior: Posterior, settings: EngineSettings, run: Run) -> Draws:
    """Return the MAP point as a single draw."""
    modes = Modes(posterior, settings, run)
    mode = (modes.search() if modes.is_cheap else modes).best
    point = Check("uncertainty", False, "map gives one point and no uncertainty", 'Use engine = "auto" for intervals.')
    return Draws("map", mode.latent[None, None], [point, mode_note(mode)], details=mode_details(mode))
