"""Draws of one emulator that are kept while it improves, and weighted: by their own solves, or by the better emulator.

An emulator errs most at a few outlying draws, and a new sample would bring new ones. In a fixed sample they run out.
"""

from dataclasses import dataclass, replace

import numpy as np

from pdeinfer.engines.approximate.importance import effective_size
from pdeinfer.engines.diagnostics import diagnose
from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.posterior import Posterior

_SURPLUS = 2.5  # draws for each effective one that is asked for
_FEWEST = 250
_LEAST_EFFICIENCY = 0.7  # of the weights, below which the emulator that was sampled may have missed a tail


@dataclass(eq=False)
class Pool:
    """`solved` holds the true misfits: NaN until a draw is solved for, and infinite if that failed."""

    draws: Draws
    run: Run
    proposed: np.ndarray  # the misfits under which they were drawn
    solved: np.ndarray

    @staticmethod
    def of(draws: Draws, emulated: Posterior, run: Run) -> "Pool":
        """Return the draws of `emulated`, thinned to be nearly independent."""
        chains, count = draws.latents.shape[:2]
        wanted = int(np.ceil(max(_SURPLUS * run.ess, _FEWEST) / chains))
        kept = np.linspace(0, count - 1, min(count, wanted)).astype(int)
        draws = draws.taken(np.tile(kept, (chains, 1)))
        misfits = emulated.misfit(draws.flat)
        return Pool(draws, run, misfits, np.full(len(misfits), np.nan))

    def log_weights(self, emulated: Posterior) -> np.ndarray:
        return self.proposed - np.where(np.isfinite(self.solved), self.solved, emulated.misfit(self.draws.flat))

    def is_even(self, emulated: Posterior) -> bool:
        """Return whether the weights vary little."""
        return effective_size(self.log_weights(emulated)) >= _LEAST_EFFICIENCY * len(self.solved)

    def serves(self, emulated: Posterior) -> bool:
        """Return whether it could be the result."""
        return self.is_even(emulated) and self.weighted(emulated)[0].checks[-1].passed

    def weighted(self, emulated: Posterior) -> tuple[Draws, np.ndarray]:
        """Return the draws with their weights applied, and which of them have exact ones."""
        index = self.draws.resampling(self.log_weights(emulated), self.run.rng(47))
        draws = self.draws.taken(index)
        exact = np.take_along_axis(np.isfinite(self.solved).reshape(index.shape), index, axis=1).ravel()
        scalars, repeats = emulated.scalars(draws.latents), np.unique(draws.flat, axis=0, return_counts=True)[1]
        sizes = np.minimum(diagnose(np.stack(list(scalars.values()), axis=-1))[0], effective_size(np.log(repeats)))
        detail = (
            f"{exact.sum()} of the {len(exact)} draws are weighted by solves of their own, and the others by the "
            f"emulator; their ESS is at least {sizes.min():.0f} (needs {self.run.ess})"
        )
        check = Check("weighted draws", bool(sizes.min() >= self.run.ess), detail, "Raise --max-time.")
        return replace(draws, checks=[*draws.checks, check], ess=dict(zip(scalars, sizes.tolist(), strict=True))), exact
