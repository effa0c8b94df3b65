"""The cheapest engine that earns trust: Laplace with importance weights, then better proposals, then chains."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from pdeinfer.engines.approximate import laplace
from pdeinfer.engines.approximate.importance import FEWEST_EFFECTIVE, Proposal, Weighted, weigh
from pdeinfer.engines.approximate.population import MOST_ADAPTED, adapted, patched
from pdeinfer.engines.approximate.ridge import Ridge
from pdeinfer.engines.approximate.stiff import sheared
from pdeinfer.engines.approximate.straightening import Straightened
from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.engines.optimise.modes import Modes
from pdeinfer.engines.optimise.scan import MOST_SCANNED
from pdeinfer.engines.refinement.at_mode import TRIVIAL
from pdeinfer.engines.surrogates.multifidelity import FirstOrder
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.gaussian.mixture import Mixture
from pdeinfer.posterior.linearised import with_derivatives
from pdeinfer.posterior.model import ConditionallyLinear, Cost
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem.settings import EngineSettings

_NEARLY_RIGHT = 0.1  # the efficiency of a proposal's weights
_PATCHED = 1000  # a further stream of random numbers
_ANNEALING = 64, 256
_MOST_ANNEALED = 8  # latents; beyond them a gradient is worth more than a batch of random steps


def run(posterior: Posterior, settings: EngineSettings, run: Run) -> Draws:
    """Return the draws of the first route that passes its checks; once the time is up, the best so far."""
    if isinstance(posterior.model, ConditionallyLinear):
        from pdeinfer.engines.mcmc.hamiltonian import hmc

        return _explained(hmc.run(posterior, settings, run), "hmc, as no Gaussian describes a network's weights")
    adaptable = posterior.size <= MOST_ADAPTED
    best = laplace.approximate(with_derivatives(posterior), settings, run, 0.3 if adaptable else 0.1)
    choice = "laplace, tested by importance weights"
    reason = f"the Laplace approximation was not close enough ({_figures(best.weighted)})"

    def goes_on() -> bool:
        return not (best.weighted.passes(run) or best.weighted.interrupted or run.out_of_time)

    nearly_right = best.weighted.efficiency > _NEARLY_RIGHT and best.weighted.pareto_k < 1 and not best.weighted.missed
    proposals = _Proposals(posterior, best.modes, best.ridge, run, nearly_right)
    routes = iter(proposals)
    while goes_on() and (route := next(routes, None)):
        if route.proposal is None:
            continue
        weighed = partial(weigh, posterior, run=run, least_efficiency=route.least_efficiency, annealing=route.annealing)
        weighted = weighed(proposal := route.proposal, stream=route.stream)
        if isinstance(proposal, Mixture) and weighted.lacks_only_tails(run):
            second = weighed(other := patched(proposal, weighted), stream=route.stream + _PATCHED)
            weighted, proposal = (second, other) if second.interrupted or second.passes(run) else (weighted, proposal)
        if best.ridge.examined(weighted, proposal).passes(run) or weighted.interrupted or weighted.is_usable:
            best = replace(best, weighted=weighted)
            choice = f"importance sampling from {route.name}, as {reason}"
    if goes_on():
        if posterior.differentiable:
            from pdeinfer.engines.mcmc.hamiltonian import hmc

            chains = hmc.sample("hmc", posterior, settings, run, best.modes)
        else:
            from pdeinfer.engines.mcmc import pcn

            chains = pcn.sample(posterior, settings, run, best.modes, proposals.mixture)
        to_beat = best.weighted.resampled_ess if best.weighted.is_usable else FEWEST_EFFECTIVE
        if not run.out_of_time or chains.details["least_ess"] >= min(to_beat, run.ess):
            chains.details |= {"laplace_log_evidence": best.modes.mixture.log_evidence}
            return _explained(chains, f"{chains.engine}, as {reason}" + ", nor was an adapted mixture" * adaptable)
        choice += f"; the time ran out when {chains.engine} had made only {chains.latents[..., 0].size} draws"
    return _explained(best.draws(posterior, run), choice)


class _Route(NamedTuple):
    name: str
    proposal: Proposal | None  # None where it does not apply
    least_efficiency: float  # below which it is given up
    stream: int
    annealing: int = 0


@dataclass
class _Proposals:
    """Those that follow the Laplace approximation, in order. Each is made only when the one before has failed."""

    posterior: Posterior
    modes: Modes
    ridge: Ridge
    run: Run
    nearly_right: bool  # whether the Laplace approximation was
    mixture: Mixture | None = None  # the adapted one, once it is made

    def __iter__(self) -> Iterator[_Route]:
        posterior, run = self.posterior, self.run
        modes = self.modes.search().mixture  # weights say nothing of a mode that no draw comes near
        model, traits, statement = posterior.model, posterior.model.traits, posterior.statement
        solves = traits.cost == Cost.SOLVE and traits.differentiable and not traits.near_fit_only
        bends = solves and len(modes.parts) == 1 and model.size > (MOST_ADAPTED if traits.batched else MOST_SCANNED)
        following = None
        if statement.unknowns or posterior.noise.size:
            from pdeinfer.engines.approximate.hierarchical import nested  # which imports JAX

            following = nested(posterior, modes, run)
        if following and following.follows_hyperparameters:
            least = 0.25 if bends and statement.functions and not traits.batched else 0.02
            yield _Route("a Gaussian that follows the hyperparameters", following, least, stream=103)
        else:
            yield _Route("a Gaussian that follows the noise", following, 0.25, stream=101)
        yield _Route("a Gaussian with sheared stiff directions", sheared(posterior, modes, run), 0.15, stream=104)
        hierarchical = any(each.prior.given for each in (*statement.unknowns, *statement.functions))
        if bends and (not hierarchical or (following and statement.functions)):
            for own in [model.coarse.model] if isinstance(model, FirstOrder) else [posterior.coarse, model]:
                if own is not None:
                    tangents = following.tangents(own) if following and hierarchical else None
                    bent = Straightened.of(self.modes, own, following, tangents)
                    least = 0.15 if own is posterior.coarse else 0.03  # the model itself may steer better
                    yield _Route("a Gaussian bent by randomize-then-optimize", bent, least, stream=105)
        # Where the Gaussians are nearly right, adapting them takes far fewer solves than the ridge's kernels do.
        builders = [self._adapted, self._along_ridge] if self.nearly_right else [self._along_ridge, self._adapted]
        yield from (build() for build in builders)
        if posterior.size <= _MOST_ANNEALED and traits.cost < Cost.CALL and traits.batched and traits.work <= TRIVIAL:
            for steps in _ANNEALING:
                yield _Route(f"a mixture annealed in {steps} steps", self.mixture, 0.1, stream=steps, annealing=steps)

    def _along_ridge(self) -> _Route:
        return _Route("a mixture adapted to a curved ridge", self.ridge.proposal(), 0.03, stream=102)

    def _adapted(self) -> _Route:
        covers = False
        if self.posterior.size <= MOST_ADAPTED:
            self.mixture, covers = adapted(self.posterior, self.modes.mixture, self.run)
        return _Route("an adapted mixture", self.mixture if covers else None, 0.03, stream=100)


def _figures(weighted: Weighted) -> str:
    ridge = ", and it misses a curved ridge" * (weighted.missed > 0)
    return f"Pareto k {weighted.pareto_k:.2f}, weighted ESS {weighted.ess:.0f} of {len(weighted.latents)}{ridge}"


def _explained(draws: Draws, choice: str) -> Draws:
    draws.checks.append(Check("choice of engine", True, choice, verdict="note"))
    return draws
