"""Draws of one emulator that are kept while it improves, and weighted: by their own solves, or by the better emulator.

An emulator errs most at a few outlying draws, and a new sample would bring new ones. In a fixed sample they run out.
"""

from dataclasses import dataclass, replace

import numpy as np

from pdeinfer import ranks
from pdeinfer.engines.approximate.importance import effective_size
from pdeinfer.engines.diagnostics import diagnose
from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.posterior import Posterior

_SURPLUS = 2.5  # draws for each effective one that is asked for
_FEWEST, _TOP_UPS = 250, 4  # draws of a pool; the parts in which the spare ones join it
_ADVICE = "Raise --max-time, or narrow the priors."


@dataclass(eq=False)
class Pool:
    """Arrays are (chain, draw). Every other draw is spare, and joins the pool if its weights cost too much ESS."""

    sample: Draws
    run: Run
    _proposed: np.ndarray  # the misfits under which they were drawn
    _solved: np.ndarray
    _turns: np.ndarray  # in which the draws of a chain join, or joined

    @staticmethod
    def of(draws: Draws, emulated: Posterior, run: Run) -> "Pool":
        """Return the draws of `emulated`, thinned to be nearly independent."""
        chains, count = draws.latents.shape[:2]
        wanted = min(int(np.ceil(max(_SURPLUS * run.ess, _FEWEST) / chains)), count)
        own = np.linspace(0, count - 1, wanted).astype(int)
        kept = np.union1d(own, (own[1:] + own[:-1]) // 2)
        turns = ~np.isin(kept, own) * (1 + np.arange(len(kept)) // 2 % _TOP_UPS)
        draws = draws.taken(np.tile(kept, (chains, 1)))
        misfits = emulated.misfit(draws.flat).reshape(chains, -1)
        return Pool(draws, run, misfits, np.full(misfits.shape, np.nan), turns)

    @property
    def draws(self) -> Draws:
        return self.sample.taken(np.tile(np.flatnonzero(self._turns <= 0), (len(self._solved), 1)))

    @property
    def solved(self) -> np.ndarray:
        """The true misfits of the `draws`: NaN until one is solved for, and infinite if that failed."""
        return self._solved[:, self._turns <= 0].ravel()

    def record(self, latent: np.ndarray, misfit: float) -> None:
        """Take note of a true misfit."""
        self._solved[(self.sample.latents == latent).all(axis=2)] = misfit

    def log_weights(self, emulated: Posterior) -> np.ndarray:
        best = np.where(np.isfinite(self.solved), self.solved, emulated.misfit(self.draws.flat))
        return self._proposed[:, self._turns <= 0].ravel() - best

    def efficiency(self, emulated: Posterior) -> float:
        """Return the share of the draws that the weights leave effective."""
        return ranks.agreed(effective_size(self.log_weights(emulated)) / len(self.solved))

    def topped_up(self, emulated: Posterior) -> bool:
        """Add spare draws until the ESS is enough, and return whether it is."""
        while not (enough := ranks.agreed(self.weighted(emulated)[0].checks[-1].passed)) and self._turns.max() > 0:
            self._turns -= 1
        return enough

    def weighted(self, emulated: Posterior) -> tuple[Draws, np.ndarray]:
        """Return the draws with their weights applied, and which of them have exact ones."""
        index = self.draws.resampling(logs := self.log_weights(emulated), self.run.rng(47))
        draws = self.draws.taken(index)
        if "log_evidence" in draws.details:
            gain = float(np.logaddexp.reduce(logs) - np.log(len(logs)))
            draws.details = draws.details | {"log_evidence": draws.details["log_evidence"] + gain}
        exact = np.take_along_axis(np.isfinite(self.solved).reshape(index.shape), index, axis=1).ravel()
        scalars, repeats = emulated.scalars(draws.latents), np.unique(draws.flat, axis=0, return_counts=True)[1]
        sizes = np.minimum(diagnose(np.stack(list(scalars.values()), axis=-1))[0], effective_size(np.log(repeats)))
        detail = (
            f"{exact.sum()} of the {len(exact)} draws are weighted by solves of their own, and the others by the "
            f"emulator; their ESS is at least {sizes.min():.0f} (needs {self.run.ess})"
        )
        check = Check("weighted draws", bool(sizes.min() >= self.run.ess), detail, _ADVICE)
        return replace(draws, checks=[*draws.checks, check], ess=dict(zip(scalars, sizes.tolist(), strict=True))), exact
