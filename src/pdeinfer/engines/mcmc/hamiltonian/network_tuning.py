"""The tuning of hmc and nuts for a network that JAX can trace.

Trajectories are short, and the hidden weights keep their momentum from one to the next, which carries them far.
"""

from typing import Any

import jax
import numpy as np

from pdeinfer.engines.mcmc.hamiltonian.sampler import Hamiltonian, in_precision
from pdeinfer.engines.mcmc.hamiltonian.transitions import Tuning
from pdeinfer.engines.mcmc.starts import derivatives_at
from pdeinfer.posterior.gaussian.low_rank import Gaussian
from pdeinfer.posterior.gaussian.mode import Mode
from pdeinfer.posterior.posterior import Posterior

_FEWEST_STEPS, _MOST_STEPS, _PLAIN_STEPS = 4, 32, 40
_STIFF = 500  # beyond it trajectories need more steps, or rejections would reverse the momentum before it got far
_PERSISTENCE = 3.0  # about half a period of a weight under its prior
_ROUNDING = 0.05  # the most, in noise sd over all rows, that single precision may move the predictions
_DEAREST = 10  # the most that collapsing may cost, in gradients
_ACCEPTANCE = 0.9


def sampler(posterior: Posterior, starts: list[Mode], max_depth: int | None, *, collapse: bool) -> Hamiltonian:
    """Return the sampler for a network whose chains begin at `starts`."""
    model: Any = posterior.model
    size, rows, inner = posterior.size, len(posterior.noise.observed), slice(model.held, model.inner)
    collapse &= 0 < model.inner**2 * (rows + model.inner) * bool(rows) < _DEAREST * 3 * max(rows, 100) * model.size
    jacobians = [mode.local.dense(posterior.split(mode.latent)[1]).matrix for mode in starts]
    scales, stiffness = _layer_scales(
        model.layers, [_absorbed(each, inner) if collapse else each for each in jacobians]
    )
    scales, persistence, share = np.resize(scales, size), np.full(size, _PERSISTENCE), np.ones(size)
    # These coordinates turn by a quarter of their period in each trajectory, from a new momentum.
    turned = np.arange(size) >= model.size
    share[turned] = 1 / np.sqrt(10 * rows + 1)  # about the posterior sd of a noise level's latent
    turned[inner] = collapse
    most = _MOST_STEPS if max_depth is None else _FEWEST_STEPS  # nuts decides for itself
    steps = int(np.clip(_FEWEST_STEPS * (stiffness / _STIFF) ** 2, _FEWEST_STEPS, most)) if collapse else _PLAIN_STEPS
    scales[turned] = np.maximum(3 * stiffness / steps, 1) * share[turned]
    persistence[turned] = persistence[: model.held] = 0.0
    return Hamiltonian(
        posterior,
        max_depth,
        Gaussian.standard(size),
        Tuning(scales, share, persistence, most_steps=float(steps), target_acceptance=_ACCEPTANCE),
        first_step=min(0.7 / stiffness, 0.7),
        warmup=200,
        gradients=steps * (3 if collapse else 1),
        dtype=np.float32 if all(_single_is_enough(posterior, mode) for mode in starts) else np.float64,
        derivatives=_mean_derivatives(model, starts) if collapse else None,
    )


def _mean_derivatives(model: Any, starts: list[Mode]) -> Any:
    return jax.tree.map(lambda *each: np.mean(each, axis=0), *(derivatives_at(model, mode) for mode in starts))


def _absorbed(jacobian: np.ndarray, inner: slice) -> np.ndarray:
    """What is left of each column once the inner latents make up for it as far as their prior lets them."""
    left, singular, _ = np.linalg.svd(jacobian[:, inner], full_matrices=False)
    return jacobian - (left * (1 - 1 / np.sqrt(1 + singular**2))) @ (left.T @ jacobian)


def _layer_scales(layers: tuple[slice, ...], jacobians: list[np.ndarray]) -> tuple[np.ndarray, float]:
    """Slows the layers that are small but stiff, which would else set the step for all. Also the stiffness left."""
    counts = np.array([layer.stop - layer.start for layer in layers])
    norms = np.mean([[_norm(jacobian[:, layer]) for layer in layers] for jacobian in jacobians], axis=0)
    ideal = counts**0.4 / norms
    scales = np.repeat(np.minimum(ideal / ideal[np.argmax(counts)], 1.0), counts)
    return scales, float(np.mean([_norm(jacobian * scales) for jacobian in jacobians]))


def _norm(jacobian: np.ndarray) -> float:
    """The root of the largest eigenvalue of I + J'J, by power iteration."""
    vector = np.ones(jacobian.shape[1])
    for _ in range(12):
        vector /= np.linalg.norm(vector)
        vector += jacobian @ vector @ jacobian
    return float(np.sqrt(np.linalg.norm(vector)))


def _single_is_enough(posterior: Posterior, mode: Mode) -> bool:
    (coefficients, noise), exact = posterior.split(mode.latent), mode.local.linear.value
    model: Any = in_precision(posterior.model, np.float32)
    with np.errstate(all="ignore"):
        rounded = model.forward(coefficients.astype(np.float32)) - posterior.noise.observed.astype(np.float32)
        error = mode.local.whiten(rounded - (exact - posterior.noise.observed), noise)
        in_range = np.all(np.abs(np.log10(posterior.noise.sd(exact, noise))) < 15)
        return bool(np.linalg.norm(error) < _ROUNDING and in_range)
