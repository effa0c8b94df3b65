"""Draws of one emulator that are kept while it improves, and weighted: by their own solves, or by the better emulator.

An emulator errs most at a few outlying draws, and a new sample would bring new ones. In a fixed sample they run out.
"""

from dataclasses import replace

import numpy as np

from pdeinfer import ranks
from pdeinfer.engines.approximate.importance import Weighted
from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.posterior.posterior import Posterior

_SURPLUS = 2.5  # draws for each effective one that is asked for
_FEWEST, _TOP_UPS = 250, 4  # draws of a pool; the parts in which the spare ones join it
_ADVICE = "Raise --max-time, or narrow the priors."


class Pool:
    """Draws of `emulated`, thinned to be nearly independent. Every other one is spare, until the weights need it."""

    def __init__(self, draws: Draws, emulated: Posterior, run: Run) -> None:
        chains, count = draws.latents.shape[:2]
        wanted = min(int(np.ceil(max(_SURPLUS * run.ess, _FEWEST) / chains)), count)
        own = np.linspace(0, count - 1, wanted).astype(int)
        kept = np.union1d(own, (own[1:] + own[:-1]) // 2)
        self.sample, self.run = draws.taken(np.tile(kept, (chains, 1))), run
        self._turns = ~np.isin(kept, own) * (1 + np.arange(len(kept)) // 2 % _TOP_UPS)  # in which a chain's draws join
        self._proposed = emulated.misfit(self.sample.flat).reshape(chains, -1)
        self._solved = np.full(self._proposed.shape, np.nan)
        self._weigh(emulated)

    @property
    def solved(self) -> np.ndarray:
        """The true misfits of the `weighted` draws: NaN until one is solved for, and infinite if that failed."""
        return self._joined(self._solved)

    @property
    def efficiency(self) -> float:
        return ranks.agreed(self.weighted.efficiency)

    def update(self, emulated: Posterior, latents: np.ndarray, misfits: np.ndarray) -> None:
        """Weigh by a better emulator, and by these true misfits."""
        for latent, misfit in zip(latents, misfits, strict=True):
            self._solved[(self.sample.latents == latent).all(axis=2)] = misfit
        self._weigh(emulated)

    def topped_up(self) -> bool:
        """Add spare draws until the ESS is enough. Return whether the weights then pass."""
        while ranks.agreed(self.weighted.resampled_ess < self.run.ess) and self._turns.max() > 0:
            self._turns -= 1
            self._weigh(self.weighted.posterior)
        return ranks.agreed(self.weighted.passes(self.run))

    def resampled(self) -> tuple[Draws, np.ndarray]:
        """Return the draws with their weights applied, and which of them have exact ones."""
        weighted, joined = self.weighted, np.flatnonzero(self._turns <= 0)
        draws = self.sample.taken(joined[weighted.chosen % len(joined)].reshape(weighted.chains, -1))
        if "log_evidence" in draws.details:
            draws.details = draws.details | {"log_evidence": draws.details["log_evidence"] + weighted.log_evidence}
        exact, check = np.isfinite(self.solved)[weighted.chosen], weighted.checks(self.run)[0]
        detail = f"{exact.sum()} are weighted by solves of their own, and the others by the emulator; {check.detail}"
        check = replace(check, name="weighted draws", detail=detail, advice=_ADVICE)
        return replace(draws, checks=[*draws.checks, check], ess=weighted.ess_by_name), exact

    def _joined(self, values: np.ndarray) -> np.ndarray:
        return np.concatenate(values[:, self._turns <= 0])

    def _weigh(self, emulated: Posterior) -> None:
        latents = self._joined(self.sample.latents).astype(float)
        logs = self._joined(self._proposed) - np.where(np.isfinite(self.solved), self.solved, emulated.misfit(latents))
        self.weighted = Weighted(emulated, latents, logs, self.run.rng(47).random(), chains=len(self._solved))
