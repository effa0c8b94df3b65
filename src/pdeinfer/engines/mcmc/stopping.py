"""The stopping rule: how far chains are from converged, as checks and as the factor of draws still needed."""

from dataclasses import dataclass

import numpy as np

from pdeinfer.engines.diagnostics import diagnose
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.outputs import Monitor

_RHAT, _DEFINED_RHAT, _DEFINED_ESS = 1.01, 1.05, 100
_DEFINED_DRAWS = 2500  # a chain; thinning to this can only understate the ESS of a defined quantity
_FIXED = 1e-7  # a value whose range is this share of its field's largest is fixed by a condition
_ADVICE = "Raise --max-time. If the chains stay apart, the posterior may have several modes: narrow the priors."


@dataclass(frozen=True)
class Convergence:
    """The checks of R-hat and ESS, with their figures by name."""

    checks: list[Check]
    shortfall: float  # at most 1 once every check passes
    ess: dict[str, float]
    rhat: dict[str, float]
    least_ess: float  # over the unknowns and fields

    @property
    def reached(self) -> bool:
        return all(check.passed for check in self.checks)


def assess(monitor: Monitor, watched: np.ndarray, wanted: int) -> Convergence:
    """Judge the convergence of `watched` (chain, draw, value), against an ESS of `wanted`."""
    scalars, strict = len(monitor.scalars), int(monitor.strict.sum())
    sparse = watched[:, :: -(-watched.shape[1] // _DEFINED_DRAWS)]
    defined = np.nan_to_num(sparse[..., strict:], nan=-np.finfo(watched.dtype).max / 4)  # log(u) may be undefined
    ess, rhat = map(np.concatenate, zip(diagnose(watched[..., :strict]), diagnose(defined), strict=True))
    varies = _varying(sparse, monitor)
    checks, shortfall = [], 0.0
    for name, chosen, most_rhat, least_ess in (
        ("", varies & monitor.strict, _RHAT, wanted),
        (" of defined quantities", varies & ~monitor.strict, _DEFINED_RHAT, _DEFINED_ESS),
    ):
        if not chosen.any():
            continue
        # A NaN counts as the worst, so a chain that never moved cannot pass.
        highest = np.flatnonzero(chosen)[np.argmax(np.nan_to_num(rhat[chosen], nan=np.inf))]
        fewest = np.flatnonzero(chosen)[np.argmin(np.nan_to_num(ess[chosen], nan=0.0))]
        apart = f"at most {rhat[highest]:.3f} ({monitor.labels[highest]}); the limit is {most_rhat}"
        enough = f"at least {ess[fewest]:.0f} ({monitor.labels[fewest]}); {least_ess} are needed"
        checks.append(Check(f"R-hat{name}", bool(rhat[highest] <= most_rhat), apart, _ADVICE))
        checks.append(Check(f"ESS{name}", bool(ess[fewest] >= least_ess), enough, "Raise --max-time."))
        factors = [least_ess / ess[fewest], (rhat[highest] ** 2 - 1) / (most_rhat**2 - 1)]
        shortfall = max(shortfall, *np.nan_to_num(factors, nan=np.inf, posinf=np.inf))
    least = np.nan_to_num(ess[varies & monitor.strict]).min(initial=watched[..., 0].size)
    by_name = [dict(zip(monitor.scalars, figures[:scalars].tolist(), strict=True)) for figures in (ess, rhat)]
    return Convergence(checks, shortfall, by_name[0], by_name[1], float(least))


def _varying(watched: np.ndarray, monitor: Monitor) -> np.ndarray:
    """Leaves out values that a condition fixes, and those that no draw defines, as at a point outside a mesh."""
    scalars, flat = len(monitor.scalars), watched.reshape(-1, watched.shape[-1])
    with np.errstate(invalid="ignore"):
        ranges = np.fmax.reduce(flat[:, scalars:]) - np.fmin.reduce(flat[:, scalars:])
    ranges = ranges.reshape(-1, len(monitor.points))
    largest = np.where(np.isfinite(ranges), ranges, 0).max(axis=1, keepdims=True)
    return np.concatenate([np.ones(scalars, bool), (ranges > _FIXED * largest).ravel()])
