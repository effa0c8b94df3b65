"""The search for every mode that holds real mass, and the Gaussians at them."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from pdeinfer.engines.execution.run import Run
from pdeinfer.errors import InferenceError
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.gaussian.low_rank import Gaussian, laplace
from pdeinfer.posterior.gaussian.mixture import Mixture
from pdeinfer.posterior.gaussian.mode import Mode, find_mode
from pdeinfer.posterior.model import Cost
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem.settings import EngineSettings

_NEGLIGIBLE = 12.0  # in log evidence
_SCREENED = 256
_MOST_SCREENED_LATENTS = 10
_CHEAP_WORK = 1e9  # rows * latents * the smaller of them: the cost of one Gauss-Newton step
_REAL = np.log(100.0)  # the modes whose evidence is so close to the highest have their neighbours searched
_MOST_SEARCHED = 12
_STRETCHES, _JOLT = (3.0, 1.0, 2.0, 1.0), 0.5


def first_mode(
    posterior: Posterior, settings: EngineSettings, run: Run, start: np.ndarray | None = None, *, rough: bool = False
) -> Mode:
    """A `rough` one is only the start of the search on a finer mesh."""
    run.progress("finding the mode" + " on a coarser mesh" * rough, None)
    return find_mode(
        posterior,
        start,
        method=settings.optimiser,
        tolerance=0.1 if rough else 1e-4,
        iterations=settings.iterations or 300,
        stop=lambda: run.out_of_time,
    )


def restarts_are_cheap(posterior: Posterior) -> bool:
    rows, size = len(posterior.noise.observed), posterior.size
    return size <= 4000 and rows * size * min(rows, size) <= _CHEAP_WORK


def other_modes(posterior: Posterior, starts: np.ndarray, run: Run, known: Mode, slack: float = 0.0) -> list[Mode]:
    """Rough descents from `starts`, which may end at `known` again. Only those of some height are kept.

    `slack` is how far off their heights may be.
    """
    if len(starts) and (rough := posterior.rough) is not posterior:
        with suppress(InferenceError):  # its modes are moved by its error at the known one
            twin = find_mode(rough, known.latent, fit_noise=False)
            shift, rise = known.latent - twin.latent, known.potential - twin.potential
            error = abs(rough.log_density(known.latent[None])[0] + known.potential)
            found = other_modes(rough, starts, run, twin, 4 * error)
            return [replace(mode, latent=mode.latent + shift, potential=mode.potential + rise) for mode in found]
    modes, noise = [], posterior.split(known.latent)[1]  # a rival fits about as well, so its noise is about the same
    descend = partial(find_mode, anneal=True, fit_noise=False, tolerance=0.1, iterations=100)
    for start in starts:
        run.progress("looking for other modes", None)
        with suppress(InferenceError):
            modes.append(descend(posterior, np.append(start, noise), stop=lambda: run.out_of_time))
    return [mode for mode in modes if mode.potential < known.potential + 3 * _NEGLIGIBLE + slack]


def best_mode(posterior: Posterior, settings: EngineSettings, run: Run, start: np.ndarray | None = None) -> Mode:
    mode = first_mode(posterior, settings, run, start)
    starts = _starts(posterior, settings.restarts if restarts_are_cheap(posterior) else 0, run)
    rivals = other_modes(posterior, starts, run, mode)
    rival = min(rivals, key=lambda rival: rival.potential, default=mode)
    if rival.potential >= mode.potential - 0.5:
        return mode
    return min(mode, first_mode(posterior, settings, run, rival.latent), key=lambda each: each.potential)


def gaussian_at(posterior: Posterior, settings: EngineSettings, run: Run, mode: Mode) -> Gaussian:
    run.progress("Laplace approximation", None)
    return laplace(posterior, mode, settings.rank, settings.hessian)


def all_gaussians(posterior: Posterior, settings: EngineSettings, run: Run, mode: Mode, first: Gaussian) -> Mixture:
    """`first` and the Gaussians at the other modes, the heaviest first."""
    gaussians = [first]

    def is_new(candidate: Mode) -> bool:
        return all(np.sum(gaussian.whiten(candidate.latent) ** 2) > 4 for gaussian in gaussians)

    def search(starts: np.ndarray) -> None:
        for rough in other_modes(posterior, starts, run, mode):
            if is_new(rough) and is_new(polished := first_mode(posterior, settings, run, rough.latent)):
                gaussians.append(gaussian_at(posterior, settings, run, polished))
        gaussians.sort(key=lambda gaussian: -gaussian.log_evidence)

    search(_starts(posterior, settings.restarts, run))
    searched: list[Gaussian] = []
    while _has_branches(posterior) and len(searched) < _MOST_SEARCHED and not run.out_of_time:
        best = next((gaussian for gaussian in gaussians if gaussian not in searched), None)
        if best is None or not best.log_evidence > gaussians[0].log_evidence - _REAL:
            break
        searched.append(best)
        count = settings.restarts * (3 if len(gaussians) > 1 and best is gaussians[0] else 1)
        search(_neighbours(posterior.split(best.mean)[0], count, run.rng(42, len(searched))))
    return Mixture.by_evidence([g for g in gaussians if g.log_evidence > gaussians[0].log_evidence - _NEGLIGIBLE])


def single_mode_check(posterior: Posterior, settings: EngineSettings, run: Run, mode: Mode, found: Gaussian) -> Check:
    """For an approximation with one peak, whose weights say nothing about a mode that no draw comes near."""
    mixture = all_gaussians(posterior, settings, run, mode, found)
    elsewhere = sum(share for part, share in zip(mixture.parts, mixture.shares, strict=True) if part is not found)
    detail = f"other modes found from prior draws hold {elsewhere:.1%} of the mass (limit 1%)"
    return Check("other modes", bool(elsewhere < 0.01), detail, 'Use engine = "auto", which weighs all modes.')


def mode_note(mode: Mode) -> Check:
    detail = f"{'converged' if mode.converged else 'not converged'} after {mode.iterations} iterations"
    return Check("mode", mode.converged, detail, "Raise `iterations` under [engine], or --max-time.", "note")


def mode_details(mode: Mode) -> dict[str, float]:
    return {"iterations": mode.iterations, "hessian_products": mode.products, "log_density": -float(mode.potential)}


def _has_branches(posterior: Posterior) -> bool:
    """A free field that is seen through a nonlinear expression may take any of its roots in each region.

    That makes so many modes that prior draws miss the heaviest. But it has neighbours that differ in one region.
    """
    return (
        posterior.model.traits.cost == Cost.FORMULA
        and posterior.model.traits.linear
        and not posterior.model.traits.near_fit_only
    )


def _neighbours(latent: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Half of them are stretched, since descents favour the roots nearest to the prior's mean."""
    return np.outer(np.resize(_STRETCHES, count), latent) + _JOLT * rng.standard_normal((count, len(latent)))


def _starts(posterior: Posterior, count: int, run: Run) -> np.ndarray:
    """Mirrored pairs, which find the twin of a symmetric mode; and in few dimensions the best of many draws too."""
    rng, size = run.rng(34), posterior.model.size
    if posterior.model.traits.near_fit_only or not count or not size or not len(posterior.noise.observed):
        return np.empty((0, size))
    half = rng.standard_normal(((count + 1) // 2, size))
    starts = np.vstack([half, -half])[:count]
    if size > _MOST_SCREENED_LATENTS or run.out_of_time:
        return starts
    rough = posterior.rough
    screened = _SCREENED if (traits := rough.model.traits).batched else int(np.clip(2e7 / traits.work, 32, _SCREENED))
    draws = np.hstack([rng.standard_normal((screened, size)), np.zeros((screened, posterior.noise.size))])
    return np.vstack([draws[np.argsort(-rough.log_density(draws))[: len(half)], :size], starts])
