"""`Posterior`: a model and a noise model over one latent vector with a standard normal prior."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pdeinfer.errors import InputError
from pdeinfer.posterior import lazy_jax
from pdeinfer.posterior.likelihood import closed_form
from pdeinfer.posterior.likelihood.noise import Noise
from pdeinfer.posterior.model import Array, ForwardModel, Linearization, Traceable
from pdeinfer.posterior.prior.scalars import Unknowns
from pdeinfer.problem.statement import Statement

_PREDICTIONS_AT_ONCE = 8_000_000


class Potential(NamedTuple):
    """The negative log density of a traceable model, as a pytree to pass into compiled code."""

    model: Traceable
    noise: Noise

    def misfit(self, latent: Array) -> Array:
        """The negative log likelihood."""
        split = len(latent) - self.noise.size
        return self.noise.misfit(self.model.forward(latent[:split]), latent[split:])

    def __call__(self, latent: Array) -> Array:
        return self.misfit(latent) + latent @ latent / 2


@dataclass(frozen=True, eq=False)
class Posterior:
    """The latent vector is [scalar unknowns | the model's coefficients | noise parameters]."""

    statement: Statement
    model: ForwardModel
    noise: Noise
    coarse: ForwardModel | None = field(default=None, kw_only=True)  # of the same latents, and roughly right

    @property
    def rough(self) -> "Posterior":
        """On the coarse model, which is good enough to look for modes and to plot the prior; else itself."""
        return self if self.coarse is None else replace(self, model=self.coarse, coarse=None)

    @property
    def size(self) -> int:
        return self.model.size + self.noise.size

    @cached_property
    def unknowns(self) -> Unknowns:
        return Unknowns.of(self.statement)

    @property
    def differentiable(self) -> bool:
        return self.model.traits.differentiable

    @property
    def potential(self) -> Potential | None:
        """None unless JAX can trace the model."""
        return Potential(self.model, self.noise) if isinstance(self.model, Traceable) else None

    def split(self, latents: Array) -> tuple[Array, Array]:
        """The model's block and the noise block."""
        return latents[..., : self.model.size], latents[..., self.model.size :]

    def scalars(self, latents: np.ndarray) -> dict[str, np.ndarray]:
        """Unknowns and noise parameters by name, each in its own unit, for latents shaped (..., size)."""
        latents = np.asarray(latents)
        unknowns = self.unknowns.values(latents[..., : self.unknowns.size].astype(float))
        noise = self.noise.values(self.split(latents)[1].astype(float))
        return {name: np.asarray(values) for name, values in (unknowns | noise).items()}

    def describe(self, latent: np.ndarray) -> str:
        """Where one latent vector lies, for a message."""
        return ", ".join(f"{name} = {value:.4g}" for name, value in self.scalars(latent).items()) or "the prior mean"

    def predict(self, latents: np.ndarray) -> np.ndarray:
        """Return the predicted measurements (count, rows) for latents (count, size)."""
        return self.model.observe(self.split(latents)[0])

    def misfit(self, latents: np.ndarray) -> np.ndarray:
        """The negative log likelihood of each row of `latents`; infinite where the solve failed."""
        most = max(1, _PREDICTIONS_AT_ONCE // max(len(self.noise.observed), 1))
        if len(latents) > most:
            return np.concatenate([self.misfit(latents[at : at + most]) for at in range(0, len(latents), most)])
        return self.misfit_under(latents, self.predict(latents))

    def misfit_under(self, latents: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """The same, from the model's predictions for them."""
        evaluate = closed_form.misfits if self.noise.is_least_squares else _misfits
        values = np.asarray(evaluate(self.noise, predicted, self.split(latents)[1]))
        return np.where(np.isnan(values), np.inf, values)

    def log_density(self, latents: np.ndarray) -> np.ndarray:
        """Return the log posterior density of each row of `latents`, up to a constant."""
        return -self.misfit(latents) - np.sum(latents**2, axis=-1) / 2

    def linearize(self, latent: np.ndarray) -> Linearization:
        """The predictions, and their Jacobian in the model's block."""
        if not self.differentiable:
            raise InputError(
                f"the {self.model.traits.name} model gives no derivatives; the engines eki and pcn need none"
            )
        return self.model.linearize(self.split(latent)[0])

    def perturbed(self, rng: np.random.Generator, noise_latent: np.ndarray) -> "Posterior":
        """Return the posterior of data that have a further draw of this noise."""
        observed = self.noise.simulate(rng, self.noise.observed, noise_latent)
        return replace(self, noise=self.noise.with_observed(observed))

    def potential_and_gradient(self, latent: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative log density and its gradient, from one forward and one adjoint solve."""
        return self.potential_and_gradient_from(self.linearize(latent), latent)

    def potential_and_gradient_from(self, linear: Linearization, latent: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the negative log density and its gradient, given the model's linearization at `latent`."""
        if not np.isfinite(linear.value).all():
            return np.inf, np.zeros(self.size)
        misfit, slope = self.misfit_and_gradient(linear, latent)
        return misfit + latent @ latent / 2, slope + latent

    def misfit_and_gradient(self, linear: Linearization, latent: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the negative log likelihood and its gradient, given the model's linearization at `latent`."""
        misfit, by_prediction, by_noise = self.misfit_and_slopes(linear.value, self.split(latent)[1])
        return misfit, np.concatenate([linear.vjp(by_prediction[None])[0], by_noise])

    def misfit_and_slopes(
        self, predicted: np.ndarray, noise_latent: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """The negative log likelihood (infinite in place of NaN), and its gradients in both arguments."""
        evaluate = closed_form.misfit_and_slopes if self.noise.is_least_squares else _misfit_and_slopes
        misfit, slopes = evaluate(self.noise, np.asarray(predicted, float), np.asarray(noise_latent))
        return np.inf if np.isnan(float(misfit)) else float(misfit), np.asarray(slopes[0]), np.asarray(slopes[1])


@lazy_jax.jit
def _misfits(noise: Noise, predictions: Array, noise_latents: Array) -> Array:
    import jax

    return jax.vmap(noise.misfit)(predictions, noise_latents)


@lazy_jax.jit
def _misfit_and_slopes(noise: Noise, predicted: Array, noise_latent: Array) -> tuple[Array, tuple[Array, Array]]:
    import jax

    return jax.value_and_grad(noise.misfit, (0, 1))(predicted, noise_latent)
