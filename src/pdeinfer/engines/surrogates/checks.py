"""Whether the mesh, the Gaussian and the emulator are close enough to the truth; and what trades against what."""

from typing import Any

import numpy as np

from pdeinfer.engines.approximate.importance import effective_size
from pdeinfer.engines.execution.run import Draws, Run
from pdeinfer.errors import InputError
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.gaussian.low_rank import Gaussian
from pdeinfer.posterior.gaussian.mode import Mode
from pdeinfer.posterior.model import Costly, Observable
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.symbolic.expression import Field

MOST_SHIFT = 0.3  # of an unknown by halving the cells, or of a prediction by the emulator, in posterior sd
MOST_ERROR = 0.3  # the `spread` of the weights, which bounds the shift of any mean, in posterior sd
FRESH_SOLVES = 24
STRONG = 0.5  # correlation


def spread(errors: np.ndarray) -> float:
    """The relative sd of the importance weights that correct these errors of the misfit."""
    if len(errors) < 4 or not np.isfinite(errors).all():
        return np.inf
    weights = np.exp(errors.min() - errors)
    return float(weights.std(ddof=1) / weights.mean())


def values_at(posterior: Posterior, latent: np.ndarray) -> dict[str, float]:
    return {name: float(value) for name, value in posterior.scalars(latent).items()}


def mesh(posterior: Posterior, mode: Mode, gaussian: Gaussian, run: Run) -> tuple[Check, dict[str, Any]]:
    """One solve with every cell halved, and the Gauss-Newton step that its predictions call for."""
    assert isinstance(posterior.model, Costly)
    if (finer := posterior.model.finer()) is None or run.out_of_time:
        advice = "Raise --max-time." if finer else "Set check = true under [mantle.mesh]."
        return Check("mesh", False, "no finer mesh was tried, so the unknowns hold for this one alone", advice), {}
    run.progress("checking on a finer mesh", None)
    (centre, noise), local = posterior.split(mode.latent), mode.local
    try:
        change = local.whiten(finer.observe(centre[None])[0] - local.linear.value, noise)
    except InputError as error:
        return Check("mesh", False, f"no finer mesh could be tried: {error}", "Run it with more memory."), {}
    if not np.isfinite(change).all():
        return Check("mesh", False, "the solve failed on a finer mesh", "Refine under [mantle.mesh]."), {}
    step = local.dense(noise).step(change, np.zeros_like(centre), 1.0)[0]
    shifts = step / np.sqrt(gaussian.variance(slice(len(step))))
    names, worst = posterior.unknowns.names, np.abs(shifts).argmax()
    detail = f"halving every cell moves {names[worst]} most, by {shifts[worst]:+.2f} sd (limit {MOST_SHIFT})"
    moved = values_at(posterior, np.append(centre + step, noise))
    details = {"mode_on_a_finer_mesh": moved, "shifts_in_sd": dict(zip(names, shifts.tolist(), strict=True))}
    advice = "Lower finest, plates and coarsest under [mantle.mesh]."
    return Check("mesh", bool(abs(shifts[worst]) <= MOST_SHIFT), detail, advice), details


def emulator(posterior: Posterior, emulated: Posterior, draws: Draws, run: Run) -> tuple[np.ndarray, list[Check]]:
    """The draws that were solved for, the worst first; the check of the likelihood, and that of the predictions."""
    run.progress("checking the emulator on fresh solves", None)
    flat, errors = draws.latents.reshape(-1, posterior.size).astype(float), list[float]()
    latents = run.rng(41).choice(flat, min(FRESH_SOLVES, len(flat)), replace=False)
    for latent in latents[: 0 if draws.interrupted else None]:
        if len(errors) < FRESH_SOLVES // 2 or not run.out_of_time:
            errors.append(posterior.misfit(latent[None])[0] - emulated.misfit(latent[None])[0])
    latents, error = latents[: len(errors)], spread(np.array(errors))
    detail = (
        f"on {len(errors)} fresh solves, its importance weights vary by {error:.2f} of their mean (limit {MOST_ERROR})"
    )
    found = [Check("emulator", error <= MOST_ERROR, detail, "Raise --max-time: the same command goes on from here.")]
    if np.isfinite(error):
        found += _predictions(posterior, emulated, latents, flat)
    departures = np.abs(np.nan_to_num(np.array(errors) - np.median(errors or 0)))
    return latents[np.argsort(-departures)], found


def _predictions(posterior: Posterior, emulated: Posterior, solved: np.ndarray, draws: np.ndarray) -> list[Check]:
    names, point = posterior.statement.integrals, np.zeros((1, len(posterior.statement.domain.axes)))

    def read(source: Posterior, latents: np.ndarray) -> np.ndarray:
        return np.hstack(
            source.model.observe_each(source.split(latents)[0], [Observable(Field(n), point) for n in names])
        )

    # In ranks, since many of them span decades.
    ordered = np.sort(read(emulated, draws[:: 1 + len(draws) // 1000]), axis=0)
    true, guessed = ((read(source, solved)[:, None] > ordered).mean(axis=1) for source in (posterior, emulated))
    errors = np.sqrt(12 * np.mean((true - guessed) ** 2, axis=0))
    poor = ", ".join(name for name, error in zip(names, errors, strict=True) if error > MOST_SHIFT)
    detail = f"their rms error on fresh solves is at most {errors.max():.2g} posterior sd ({names[errors.argmax()]})"
    return [Check("emulated predictions", not poor, detail, f"Take these as rough: {poor}.", "note")]


def gaussian(posterior: Posterior, gaussian: Gaussian, draws: Draws, errors: np.ndarray) -> Check:
    """`errors` are those of the misfit at draws of the Gaussian, with the flow linear about the mode."""
    names = posterior.unknowns.names
    flat, sd = draws.latents.reshape(-1, posterior.size), np.sqrt(gaussian.variance())
    shifts, ratios = ((flat.mean(axis=0) - gaussian.mean) / sd)[: len(names)], (flat.std(axis=0) / sd)[: len(names)]
    far, unlike = np.abs(shifts).argmax(), np.abs(np.log(ratios + 1e-300)).argmax()
    tested = f"solves at {len(errors)} of its draws give an effective sample of {effective_size(-errors):.1f}"
    detail = (
        f"{tested if len(errors) else 'there was no time to test it'}; "
        f"sampling moves {names[far]} by {shifts[far]:+.2f} of the Gaussian's sd, "
        f"and the sd of {names[unlike]} by a factor {ratios[unlike]:.2f}"
    )
    return Check("Gaussian at the mode", True, detail, verdict="note")


def trade_offs(posterior: Posterior, draws: Draws) -> list[Check]:
    names, flat = posterior.unknowns.names, draws.latents.reshape(-1, posterior.size)
    if len(flat) < 100 or len(names) < 2:
        return []
    pairs = np.triu_indices(len(names), 1)
    correlations = np.corrcoef(flat[:, : len(names)].T)[pairs]
    strongest = [each for each in np.argsort(-np.abs(correlations))[:5] if abs(correlations[each]) > STRONG]
    listed = "; ".join(f"{names[pairs[0][k]]} with {names[pairs[1][k]]} {correlations[k]:+.2f}" for k in strongest)
    detail = f"the strongest correlations are {listed}" if listed else f"no two unknowns correlate beyond {STRONG}"
    return [Check("trade-offs", True, detail, verdict="note")]
