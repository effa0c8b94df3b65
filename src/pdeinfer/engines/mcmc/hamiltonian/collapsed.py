"""Coordinates in which a network's last layer follows its hidden layers.

The data pin down a few curved directions among the weights, which forces tiny steps. But with the hidden layers held,
the last layer and the unknowns are nearly Gaussian, N(m, inverse(L L')). Here they are m + inverse(L') white. So
`white` is nearly standard normal, and the hidden weights move as if the last layer were integrated out: with steps
ten times as long at low noise. This is a change of variables, exact however rough the Gaussian is.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from pdeinfer.posterior.gaussian.linear import LinearGaussian
from pdeinfer.posterior.likelihood.noise import Noise
from pdeinfer.posterior.model import Array


class Collapsed(NamedTuple):
    """Stands in for a `Potential`. A position is a latent vector with `white` in place of the inner latents."""

    model: Any  # ConditionallyLinear and Traceable
    noise: Noise
    derivatives: Any  # of the predictions in the fields and unknowns, at the fit

    def misfit(self, position: Array) -> Array:
        """The negative log density, less that of a standard normal."""
        white = position[self._inner]
        linear, gaussian, inner = self._given_outer(position)
        misfit = self.noise.misfit(linear.forward(inner.astype(position.dtype)), position[self.model.size :])
        return misfit + ((inner @ inner - white @ white) / 2 - gaussian.log_volume).astype(position.dtype)

    def __call__(self, position: Array) -> Array:
        return self.misfit(position) + position @ position / 2

    def latent(self, position: Array) -> Array:
        """Return the latent vector at `position`."""
        return position.at[self._inner].set(self._given_outer(position)[2].astype(position.dtype))

    @property
    def _inner(self) -> slice:
        return slice(self.model.held, self.model.inner)

    def _given_outer(self, position: Array) -> tuple[Any, LinearGaussian, Array]:
        """The model of the inner latents, their Gaussian, and their values."""
        model, noise = self.model, self.noise
        linear = model.given(jnp.concatenate([position[: model.held], position[model.inner : model.size]]))
        offset, matrix = linear.affine(self.derivatives)
        gaussian = LinearGaussian(noise, position[model.size :], offset, matrix, reference=noise.observed)
        white = position[self._inner].astype(float)
        return linear, gaussian, gaussian.mean + solve_triangular(gaussian.root, white, lower=True, trans=1)
