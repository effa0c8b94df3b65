"""The No-U-Turn sampler of BlackJAX, with the starts, metric and tuning of hmc."""

from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.engines.mcmc.hamiltonian import hmc
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem.settings import EngineSettings


def run(posterior: Posterior, settings: EngineSettings, run: Run) -> Draws:
    """Sample by NUTS."""
    return hmc.sample("nuts", posterior, settings, run)
