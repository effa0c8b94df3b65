"""The network with exact equations, for the approximate engines: trained once, and made linear about that fit.

Given the unknowns, the weights have their prior conditioned on the linearised equations. So the equations say which
fields go with which unknowns and nothing else, and with no data the unknowns keep their prior.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg

from pdeinfer.errors import InputError
from pdeinfer.models.collocation.network.free import Network
from pdeinfer.models.collocation.network.training import Conditioned, NetworkTraining
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.likelihood.noise import Noise
from pdeinfer.posterior.linearised import Linearised
from pdeinfer.posterior.model import Constants, ForwardModel, Linearization, Observable, Observables, Traits
from pdeinfer.posterior.prior.prior import Prior
from pdeinfer.progress import Progress

MOST_WEIGHTS = 6000
_ARRAYS = ("point", "shift", "by_unknowns", "root", "misses")


@dataclass(frozen=True, eq=False)
class Trained(ForwardModel):
    """weights = trained + shift + by_unknowns @ (unknowns - trained) + root^-1 @ (the other latents)."""

    network: Network
    point: np.ndarray  # the trained unknowns and weights
    shift: np.ndarray
    by_unknowns: np.ndarray
    root: np.ndarray
    misses: np.ndarray  # each equation's tolerance, as a share of the residual of a prior draw

    @staticmethod
    def of(network: Network, noise: Noise, progress: Progress, stop: Callable[[], bool]) -> "Trained":
        """Return the network trained on its problem's data and equations."""
        if (weights := network.size - network.prior.size) > MOST_WEIGHTS:
            raise InputError(
                f"model.hidden: {weights:,} weights is above the limit of {MOST_WEIGHTS:,} for training on equations"
            )
        training = NetworkTraining(network, noise)
        training.run(progress, stop)
        misses = training.tolerances / training.equations.prior_sizes
        return Trained(network, training.latent, *training.conditioned(), misses=misses)

    @staticmethod
    def restore(network: Network, state: Mapping[str, np.ndarray]) -> "Trained":
        """Return the trained network that `state` holds."""
        return Trained(network, *(state[f"trained_{name}"] for name in _ARRAYS))

    @cached_property
    def prior(self) -> Prior:
        return self.network.prior

    @property
    def size(self) -> int:
        return self.network.size

    def observing(self, observables: Sequence[Observable]) -> "Trained":
        return replace(self, network=self.network.observing(observables))

    @cached_property
    def traits(self) -> Traits:
        start = np.append(self.point[: self.prior.size], -self.root @ self.shift)
        return replace(self.network.traits, start=start, near_fit_only=True, linear=True)

    def linearize(self, latent: np.ndarray, observables: Observables = None) -> Linearization:
        if observables is not None:
            return self.observing(observables).linearize(latent)
        return Linearization.dense(self.observe(latent[None])[0], lambda: self._affine[1])

    def observe(self, latents: np.ndarray, observables: Observables = None, constants: Constants = None) -> np.ndarray:
        if observables is None:
            value, matrix = self._affine
            return value + (latents - self.traits.start) @ matrix.T
        if constants:
            raise InputError('a trained network cannot change a constant; use engine = "hmc", or another model')
        unknowns, white = np.split(latents, [self.prior.size], axis=1)
        weights = self.shift + (unknowns - self.point[: self.prior.size]) @ self.by_unknowns.T
        weights += self.point[self.prior.size :] + linalg.solve_triangular(self.root, white.T, check_finite=False).T
        return Linearised(self.network, self.point).observe(np.hstack([unknowns, weights]), observables)

    def checks(self, latents: np.ndarray) -> list[Check]:
        detail = (
            "the model is linearised about one trained network, which holds the equations to "
            f"{self.misses.max():.2%} of a prior draw's residual"
        )
        advice = 'For intervals to rely on, use engine = "auto", or the elements or kernel model.'
        return [Check("linearisation", False, detail, advice)]

    def describe(self) -> dict[str, Any]:
        return self.network.describe() | {"linearised": True, "tolerance": float(self.misses.max())}

    def state(self) -> dict[str, np.ndarray]:
        return self.network.state() | {f"trained_{name}": getattr(self, name) for name in _ARRAYS}

    @cached_property
    def _affine(self) -> tuple[np.ndarray, np.ndarray]:
        """The trained network's predictions, and their Jacobian in the latents."""
        linear = self.network.linearize(self.point)
        assert linear.jacobian is not None
        return linear.value, Conditioned(self.shift, self.by_unknowns, self.root).by_latents(linear.jacobian())
