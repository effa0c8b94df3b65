"""A Gaussian at each mode, tested by importance sampling."""

from dataclasses import dataclass

from pdeinfer.engines.approximate.importance import Weighted, judged, weigh
from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.engines.optimise import modes
from pdeinfer.posterior.gaussian.mixture import Mixture
from pdeinfer.posterior.gaussian.mode import Mode
from pdeinfer.posterior.linearised import for_gaussian_draws
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem.settings import EngineSettings


@dataclass
class Approximation:
    mode: Mode  # the first that was found
    mixture: Mixture
    weighted: Weighted

    def draws(self, posterior: Posterior, run: Run) -> Draws:
        draws = judged("laplace", posterior, self.weighted, self.mixture, run)
        heaviest = self.mixture.gaussians[0]
        draws.checks.append(modes.mode_note(self.mode))
        draws.details |= modes.mode_details(self.mode) | {
            "modes": len(self.mixture.parts),
            "rank": len(heaviest.values),
            "informed_directions": int((heaviest.values > 1).sum()),
            "laplace_log_evidence": self.mixture.log_evidence,
        }
        if not self.weighted.passes(run):
            draws.model = for_gaussian_draws(posterior.model, posterior.split(heaviest.mean)[0])
        return draws


def run(posterior: Posterior, settings: EngineSettings, run: Run) -> Draws:
    return approximate(posterior, settings, run).draws(posterior, run)


def approximate(
    posterior: Posterior, settings: EngineSettings, run: Run, least_efficiency: float = 0.05
) -> Approximation:
    copied = posterior.model.traits.overparameterised
    mode = (modes.best_mode if copied else modes.first_mode)(posterior, settings, run)
    gaussian = modes.gaussian_at(posterior, settings, run, mode)
    mixture = Mixture.by_evidence([gaussian])
    weighted = weigh(posterior, mixture.defensive(), run, least_efficiency=least_efficiency)
    # Weights say nothing about a mode that no draw comes near, so a pass always calls for the search.
    worthwhile = modes.restarts_are_cheap(posterior) and not run.out_of_time
    if not copied and not weighted.interrupted and (weighted.passes(run) or worthwhile):
        mixture = modes.all_gaussians(posterior, settings, run, mode, gaussian)
        if mixture.gaussians != [gaussian]:
            weighted = weigh(posterior, mixture.defensive(), run, least_efficiency=least_efficiency)
    return Approximation(mode, mixture, weighted)
