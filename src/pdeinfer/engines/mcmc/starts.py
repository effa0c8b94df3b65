"""Independent starts for chains, screened so that none sits in a mode without mass."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pdeinfer.engines.execution.run import Run
from pdeinfer.errors import InferenceError
from pdeinfer.posterior.gaussian.affine import gaussian_at_noise
from pdeinfer.posterior.gaussian.low_rank import laplace
from pdeinfer.posterior.gaussian.mixture import Mixture
from pdeinfer.posterior.gaussian.mode import Mode, find_mode
from pdeinfer.posterior.posterior import Posterior

_SPARE = 1
_NEGLIGIBLE = 12.0  # in log density
_REAL_SHARE = 0.01


def around_modes(posterior: Posterior, modes: Mixture, chains: int, run: Run) -> np.ndarray:
    """Return a start for each chain, from the modes of real mass in turn, drawn in where a Gaussian is too wide."""
    real = [gaussian for gaussian, share in zip(modes.gaussians, modes.shares, strict=True) if share > _REAL_SHARE]
    starts = []
    for chain in range(chains):
        gaussian = real[chain % len(real)]
        deviation = gaussian.sample(run.rng(3, chain), 1)[0] - gaussian.mean
        trials = gaussian.mean + np.array([0, 1, 0.7, 0.4, 0.1])[:, None] * deviation
        excess = gaussian.log_density(trials) - posterior.log_density(trials)
        plausible = excess[1:] - excess[0] < 10 + len(gaussian.values) / 2
        starts.append(trials[1 + np.argmax(plausible)] if plausible.any() else trials[0])
    return np.array(starts)


def from_prior_draws(posterior: Posterior, chains: int, run: Run) -> list[Mode]:
    """Return starts by randomised maximum likelihood, since a network has countless copies of each mode.

    Each is screened by its misfit plus the cost of the pull, which scatters between copies with the root of the rows.
    That misses a mode which fits as well but is far narrower, so each is also screened by its mass in the wide limit.
    """
    model: Any = posterior.model
    wide = replace(posterior, model=widened) if (widened := model.widened()) else None
    found: list[tuple[Mode, float]] = []
    scatter = np.sqrt(len(posterior.noise.observed))
    margin, mass_margin = max(_NEGLIGIBLE + scatter, 3 * scatter), max(-np.log(_REAL_SHARE), 0.75 * scatter)
    for attempt in range(4 * chains):
        run.progress("finding starts", min(attempt / (chains + _SPARE), 1.0))
        with suppress(InferenceError):
            mode = _randomised_mode(posterior, run.rng(4, attempt), run, from_mean=not attempt % 2)
            found.append((mode, np.nan if wide is None else _log_mass(wide, model, mode, run)))
        found.sort(key=lambda pair: pair[0].potential)
        fitting = [(mode, mass) for mode, mass in found if mode.potential < found[0][0].potential + margin]
        heaviest = np.fmax.reduce([mass for _, mass in fitting], initial=-np.inf)
        kept = [mode for mode, mass in fitting if not mass < heaviest - mass_margin]
        if kept and (run.out_of_time or (len(kept) >= chains and attempt + 1 >= chains + _SPARE)):
            break
    if not kept:
        raise InferenceError("the model gives no finite likelihood at any start; check the observed expressions")
    return _unlike(kept, posterior.unknowns.size, chains)


def derivatives_at(model: Any, mode: Mode) -> Any:
    """Return the derivatives of a `ConditionallyLinear` model's predictions in the fields and unknowns."""
    latent, inner = mode.latent[: model.size], slice(model.held, model.inner)
    return model.given(np.delete(latent, inner)).slopes(latent[inner])


def _randomised_mode(posterior: Posterior, rng: np.random.Generator, run: Run, *, from_mean: bool) -> Mode:
    """Drawn fields lead to many modes. Fields that grow `from_mean` of the prior seldom miss the heaviest."""
    model: Any = posterior.model
    centre = rng.standard_normal(posterior.size)
    centre[model.size :] = 0.0
    start = centre.copy()
    start[posterior.unknowns.size : model.inner] *= not from_mean
    descend = partial(find_mode, centre=centre, anneal=True, tolerance=2, iterations=100, stop=lambda: run.out_of_time)
    if from_mean:
        with suppress(InferenceError):  # log(u) may be undefined at the mean
            return descend(posterior, start)
    return descend(posterior, centre)


def _log_mass(wide: Posterior, model: Any, mode: Mode, run: Run) -> float:
    """Of the mode of `wide` whose basin holds the same fields; NaN if there is none."""
    widened: Any = wide.model
    noise = mode.latent[model.size :]
    try:
        offset, matrix = widened.affine(derivatives_at(model, mode))
        start = gaussian_at_noise(wide, offset, matrix, noise).mean
        found = find_mode(wide, np.append(start, noise), tolerance=0.1, iterations=30, stop=lambda: run.out_of_time)
        return laplace(wide, found).log_evidence if found.converged else np.nan
    except (InferenceError, np.linalg.LinAlgError):
        return np.nan


def _unlike(left: list[Mode], unknowns: int, chains: int) -> list[Mode]:
    """The first, then each time the one whose unknowns are farthest from those chosen, so that no mode is dropped."""
    chosen = [left.pop(0)]
    while left and len(chosen) < chains:
        taken = np.array([mode.latent[:unknowns] for mode in chosen])
        gaps = [np.abs(taken - mode.latent[:unknowns]).sum(axis=1).min() for mode in left]
        chosen.append(left.pop(int(np.argmax(gaps))))
    return [chosen[chain % len(chosen)] for chain in range(chains)]
