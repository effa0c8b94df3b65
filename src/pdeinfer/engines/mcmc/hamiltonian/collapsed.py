"""Coordinates in which a network's last layer follows its hidden layers.

The data pin down a few curved directions among the weights, which forces tiny steps. But with the hidden layers held,
the last layer and the unknowns are nearly Gaussian, N(m, inverse(L L')). Here they are m + inverse(L') white. So
`white` is nearly standard normal, and the hidden weights move as if the last layer were integrated out: with steps
ten times as long at low noise. This is a change of variables, exact however rough the Gaussian is.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from pdeinfer.posterior.likelihood.noise import Noise
from pdeinfer.posterior.model import Array


class Collapsed(NamedTuple):
    """Stands in for a `Potential`. A position is a latent vector with `white` in place of the inner latents."""

    model: Any  # ConditionallyLinear and Traceable
    noise: Noise
    slopes: Any  # of the predictions in the fields and unknowns, at the fit

    def misfit(self, position: Array) -> Array:
        """The negative log density, less that of a standard normal."""
        white = position[self._inner]
        linear, mean, root = self._gaussian(position)
        inner = mean + solve_triangular(root, white.astype(float), lower=True, trans=1)
        misfit = self.noise.misfit(linear.forward(inner.astype(position.dtype)), position[self.model.size :])
        return misfit + (jnp.log(jnp.diag(root)).sum() + (inner @ inner - white @ white) / 2).astype(position.dtype)

    def __call__(self, position: Array) -> Array:
        return self.misfit(position) + position @ position / 2

    def latent(self, position: Array) -> Array:
        _, mean, root = self._gaussian(position)
        inner = mean + solve_triangular(root, position[self._inner].astype(float), lower=True, trans=1)
        return position.at[self._inner].set(inner.astype(position.dtype))

    @property
    def _inner(self) -> slice:
        return slice(self.model.held, self.model.inner)

    def _gaussian(self, position: Array) -> tuple[Any, Array, Array]:
        """In double precision, which the factorisation needs even where the network does not."""
        model, noise = self.model, self.noise
        linear = model.given(jnp.concatenate([position[: model.held], position[model.inner : model.size]]))
        offset, matrix = linear.affine(self.slopes)
        rows = jnp.vstack([matrix.T, noise.observed - offset])
        whitened = noise.whiten(rows, noise.observed, position[model.size :]).astype(float)
        mean, root = _solved(whitened)
        return linear, mean, root


def _solved(whitened: Array) -> tuple[Array, Array]:
    """From the rows [J' | misfit]: the least-squares solution under a standard normal prior, and L."""
    gram = whitened[:-1] @ whitened.T
    root = jnp.linalg.cholesky(gram[:, :-1] + jnp.eye(len(gram)), symmetrize_input=False)
    return solve_triangular(root, solve_triangular(root, gram[:, -1], lower=True), lower=True, trans=1), root
