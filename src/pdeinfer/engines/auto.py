"""The cheapest engine that earns trust: Laplace with importance weights, then an adapted proposal, then chains."""

from dataclasses import replace

from pdeinfer.engines.approximate import laplace
from pdeinfer.engines.approximate.conditional import conditional
from pdeinfer.engines.approximate.importance import Weighted, weigh
from pdeinfer.engines.approximate.population import MOST_ADAPTED, adapted
from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.linearised import with_derivatives
from pdeinfer.posterior.model import ConditionallyLinear
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem.settings import EngineSettings


def run(posterior: Posterior, settings: EngineSettings, run: Run) -> Draws:
    if isinstance(posterior.model, ConditionallyLinear):
        from pdeinfer.engines.mcmc.hamiltonian import hmc

        return _explained(hmc.run(posterior, settings, run), "hmc, as no Gaussian describes a network's weights")
    adaptable = posterior.size <= MOST_ADAPTED
    first = laplace.approximate(with_derivatives(posterior), settings, run, 0.3 if adaptable else 0.1)
    weighted, jumps = first.weighted, None
    if _is_final(weighted, run):
        return _explained(first.draws(posterior, run), "laplace, tested by importance weights")
    reason = f"the Laplace approximation was not close enough ({_figures(weighted)})"
    if proposal := conditional(posterior, first.mixture, run):
        following = weigh(posterior, proposal, run, least_efficiency=0.25, stream=101)
        if following.passes(run) or following.interrupted:
            draws = replace(first, weighted=following).draws(posterior, run)
            return _explained(draws, f"importance sampling from a Gaussian that follows the noise, as {reason}")
    if adaptable:
        jumps, covers = adapted(posterior, first.mixture, run)
        weighted = weigh(posterior, jumps, run, least_efficiency=0.03, count=None if covers else 0, stream=100)
        if _is_final(weighted, run):
            draws = replace(first, weighted=weighted).draws(posterior, run)
            return _explained(draws, f"importance sampling from an adapted mixture, as {reason}")
        reason += f", nor was an adapted mixture ({_figures(weighted) if covers else 'it misses the tails'})"
    if posterior.differentiable:
        from pdeinfer.engines.mcmc.hamiltonian import hmc

        draws = hmc.sample("hmc", posterior, settings, run, first.mixture)
    else:
        from pdeinfer.engines.mcmc import pcn

        draws = pcn.sample(posterior, settings, run, first.mixture, jumps)
    draws.details |= {"laplace_log_evidence": first.mixture.log_evidence}
    return _explained(draws, f"{draws.engine}, as {reason}")


def _is_final(weighted: Weighted, run: Run) -> bool:
    return weighted.passes(run) or weighted.interrupted or run.out_of_time


def _figures(weighted: Weighted) -> str:
    return f"Pareto k {weighted.pareto_k:.2f}, weighted ESS {weighted.ess:.0f} of {len(weighted.latents)}"


def _explained(draws: Draws, choice: str) -> Draws:
    draws.checks.append(Check("choice of engine", True, choice, verdict="note"))
    return draws
