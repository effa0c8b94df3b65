"""The sampler behind hmc and nuts: warm-up, and the host's side of the transitions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from pdeinfer.engines.mcmc.chains import Stats
from pdeinfer.engines.mcmc.hamiltonian.collapsed import Collapsed
from pdeinfer.engines.mcmc.hamiltonian.host_callback import Tally, bridged
from pdeinfer.engines.mcmc.hamiltonian.transitions import (
    UNIFORMS,
    Chain,
    Frame,
    Tuning,
    compiled_transitions,
    host_transitions,
)
from pdeinfer.posterior.gaussian.low_rank import Gaussian
from pdeinfer.posterior.gaussian.mixture import Mixture
from pdeinfer.posterior.posterior import Posterior

_BROKEN = 0.01  # the share of diverging trajectories at which a chain is tuned anew
_WORK_A_CHUNK = 2e8  # rows * latents * gradients
_DRAWS_A_JUMP, _CHUNK_BETWEEN_JUMPS = 5, 25


@dataclass(frozen=True, eq=False)
class Hamiltonian:
    posterior: Posterior
    max_depth: int | None  # of nuts; None for hmc
    metric: Gaussian  # the chain moves in its whitened coordinates
    tuning: Tuning
    first_step: float
    warmup: int
    gradients: float  # about the cost of one transition
    dtype: type = np.float64
    modes: Mixture | None = None  # if there are several, jumps between them follow each chunk
    slopes: Any = None  # with these, the chain moves in collapsed coordinates
    longest_chunk: int = 1000

    @property
    def chunk(self) -> int:
        if self.posterior.potential is None:
            return _DRAWS_A_JUMP
        work = self.gradients * max(len(self.posterior.noise.observed), 20) * self.posterior.size
        longest = self.longest_chunk if self.modes is None else _CHUNK_BETWEEN_JUMPS
        return int(np.clip(10 * round(_WORK_A_CHUNK / work / 10), 10, longest))

    def warm_up(self, start: np.ndarray, rng: np.random.Generator, stop: Callable[[], bool]) -> Chain:
        chain, steps = self.started(start, rng), []
        for done in range(0, self.warmup, self.chunk):
            if stop():
                break
            gains = 1.5 / (3 + done + np.arange(self.chunk)) ** 0.6
            chain = self.moved(chain, rng, gains)[0]
            steps.append(chain.log_step)
        return chain._replace(log_step=np.mean(steps[len(steps) // 2 :], dtype=self.dtype)) if steps else chain

    def started(self, latent: np.ndarray, rng: np.random.Generator) -> Chain:
        size = len(latent)
        white = self.metric.whiten(latent)
        if self.slopes is not None:  # the inner latents start from a draw of their Gaussian
            model: Any = self.posterior.model
            white[model.held : model.inner] = rng.standard_normal(model.inner - model.held)
        parts = (white, rng.standard_normal(size), np.nan, np.zeros(size), rng.uniform(-1, 1))
        return self._cast(Chain(*parts, np.log(self.first_step)))

    def advance(self, state: Chain, rng: np.random.Generator, count: int) -> tuple[Chain, np.ndarray, Stats]:
        return self.moved(state, rng, np.zeros(count))

    def moved(self, chain: Chain, rng: np.random.Generator, gains: np.ndarray) -> tuple[Chain, np.ndarray, Stats]:
        count, width = len(gains), self.posterior.size
        random = rng.standard_normal((count, width), self.dtype), rng.random((count, UNIFORMS), self.dtype)
        inputs: tuple[Any, ...] = (*self._geometry, chain, *random, gains.astype(self.dtype))
        if self._potential is not None:
            chain, (latents, stats) = jax.device_get(compiled_transitions(self.max_depth, self._potential, *inputs))
        else:
            if self.max_depth is None:
                chain, (latents, stats) = host_transitions(tally := Tally(self.posterior), *inputs)
            else:
                with bridged(self.posterior) as (potential, tally):
                    chain, (latents, stats) = jax.device_get(compiled_transitions(self.max_depth, potential, *inputs))
            stats |= {"solves": np.full(count, tally.solves / count), "failed": np.full(count, tally.failed / count)}
        return chain if self.modes is None else self._jumped(chain, self.modes, rng), latents, stats

    def pooled(self, states: list[Chain]) -> list[Chain]:
        """One chain's step suits only the part of the posterior that it has just seen."""
        steps = np.array([state.log_step for state in states])
        shared = steps.mean() - (steps - steps[0]).std() / 2
        return [state._replace(log_step=shared) for state in states]

    def more_careful(self, stats: Stats) -> "Hamiltonian | None":
        """Stiffness varies over a posterior, so a step tuned in one part of it may break down in another."""
        broken = stats["diverging"].mean(axis=1).max() > _BROKEN
        stuck = stats["acceptance_rate"].mean(axis=1).min() < 0.5 * self.tuning.acceptance
        unsolvable = "failed" in stats and stats["failed"].sum() > _BROKEN * stats["solves"].sum()
        if unsolvable or not self.tuning.adapts or not (broken or stuck):
            return None
        tuning = self.tuning._replace(acceptance=1 - (1 - self.tuning.acceptance) / 2.5)
        first_step = float(stats["step_size"].mean()) / 2
        return replace(self, tuning=tuning, first_step=first_step, warmup=2 * self.warmup)

    def _jumped(self, chain: Chain, modes: Mixture, rng: np.random.Generator) -> Chain:
        """Independent proposals from all modes, which give each its true share of the draws."""
        proposals = modes.sample(rng, self.chunk // _DRAWS_A_JUMP)
        points = np.vstack([self.metric.mean + self.metric.apply_root(chain.white), proposals])
        weights, at = self.posterior.log_density(points) - modes.log_density(points), 0
        for proposed in range(1, len(points)):
            at = proposed if np.log(rng.random()) < weights[proposed] - weights[at] else at
        return self._cast(chain._replace(white=self.metric.whiten(points[at]), misfit=np.nan)) if at else chain

    @cached_property
    def _potential(self) -> Any:
        potential = self.posterior.potential
        if potential is not None and self.slopes is not None:
            return jax.device_put(self._cast(Collapsed(*potential, self.slopes)))
        return jax.device_put(self._cast(potential))

    @cached_property
    def _geometry(self) -> tuple[Frame, Tuning]:
        metric = self.metric
        geometry = self._cast((Frame(metric.mean, metric.vectors, (1 + metric.values) ** -0.5 - 1), self.tuning))
        return geometry if self._potential is None else jax.device_put(geometry)

    def _cast[Tree](self, tree: Tree) -> Tree:
        return in_precision(tree, self.dtype)


def in_precision[Tree](tree: Tree, dtype: type) -> Tree:
    def cast(leaf: Any) -> np.ndarray:
        array = np.asarray(leaf)
        return array.astype(dtype, copy=False) if array.dtype.kind == "f" else array

    with np.errstate(over="ignore"):
        return jax.tree.map(cast, tree)
