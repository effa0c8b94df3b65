"""The model's error at a sensor that has no fitted rows.

A fit tunes the unknowns to the sensors that it has, and each of them shows only once how wrong the model can be at a
place. A new sensor's model error is therefore Student's t, with one degree of freedom for each fitted sensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtri, ndtri, stdtrit

from pdeinfer.posterior.likelihood.noise import Noise
from pdeinfer.posterior.model import Observable
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem.series import series
from pdeinfer.problem.statement import Distribution, Table
from pdeinfer.symbolic.calculus import differentiate, expand, leaves
from pdeinfer.symbolic.expression import Expression, Field, Number

_ERRORS = 4000


@dataclass(frozen=True, eq=False)
class NewSensors:
    """The noise of held-out rows, with Student's tails at sensors that were not fitted."""

    noise: Noise
    rows: np.ndarray  # the mask of those that come from a new sensor
    dof: np.ndarray  # for each of these

    @staticmethod
    def of(noise: Noise, tables: Sequence[Table], fitted: Sequence[Table]) -> "NewSensors":
        """Return that of `tables`, over whose rows `noise` runs."""
        dof = np.concatenate([np.zeros(0), *(_degrees_of_freedom(noise, table, fitted) for table in tables)])
        return NewSensors(noise, dof > 0, dof[dof > 0])

    def noises(self, count: int, rng: np.random.Generator) -> list[Noise]:
        """Return a normal noise for each of `count` draws. As a scale mixture, they give the heavy tails."""
        if not self.rows.any():
            return [self.noise] * count
        distinct, own = np.unique(self.dof, return_inverse=True)
        levels = (rng.permutation(count) + 0.5) / count
        return [self._inflated(np.sqrt(distinct / chdtri(distinct, level))[own]) for level in levels]

    def typical(self) -> Noise:
        """Return the normal noise with the same 95% intervals. The t itself may have no variance."""
        return self._inflated(stdtrit(self.dof, 0.975) / ndtri(0.975)) if self.rows.any() else self.noise

    def _inflated(self, own: np.ndarray) -> Noise:
        factors = np.ones(len(self.rows))
        factors[self.rows] = own
        return self.noise.with_model_error_times(factors)


def _degrees_of_freedom(noise: Noise, table: Table, fitted: Sequence[Table]) -> np.ndarray:
    """For each row of a new sensor, the number of fitted sensors that inform its model error; else 0."""
    dof = np.zeros(len(table.value))
    if not fitted or not isinstance(table.errors.model_error, Distribution):
        return dof
    latents = {name: dict(own).get("model_error") for name, own in noise.links}
    sources = [other for other in fitted if latents[other.name] == latents[table.name]]
    labelled = all(each.sensor is not None and each.name == table.name for each in (table, *sources))
    known = {_identity(other, rows[0], labelled) for other in sources for rows in series(other)}
    for rows in series(table):
        dof[rows] = 0 if _identity(table, rows[0], labelled) in known else len(known)
    return dof


def _identity(table: Table, row: int, labelled: bool) -> object:
    if labelled and table.sensor is not None:
        return table.sensor[row]
    return tuple(value for axis, value in enumerate(table.points[row]) if axis != table.errors.along)


def with_model_error(
    posterior: Posterior, observable: Observable, values: np.ndarray, latents: np.ndarray
) -> np.ndarray | None:
    """Return the ends (2, point) of the 95% interval of `values` (draw, point) plus the model's error there.

    None unless the observable is for a quantity whose model error a fitted table shows.
    """
    fitted, noise = posterior.statement.tables, posterior.noise
    for table in fitted:
        if isinstance(table.errors.model_error, Distribution) and (
            factor := _multiple(observable.expression, table.expression)
        ):
            break
    else:
        return None
    name = noise.names[dict(dict(noise.links)[table.name])["model_error"]]
    sd = abs(factor) * posterior.scalars(latents)[name]
    asked = replace(table, points=observable.points, value=np.zeros(len(observable.points)), sensor=None)
    dof = _degrees_of_freedom(noise, asked, fitted)
    # Each draw gets several errors, at evenly spaced quantiles, since the tails are heavy.
    count = max(1, _ERRORS // len(values))
    levels = (np.random.default_rng(0).permutation(count * len(values)).reshape(count, -1) + 0.5) / count / len(values)
    errors = {each: sd * (stdtrit(each, levels) if each else ndtri(levels)) for each in set(dof)}
    ends = [np.nanquantile(own + errors[each], [0.025, 0.975]) for own, each in zip(values.T, dof, strict=True)]
    return np.transpose(ends)


def _multiple(asked: Expression, observed: Expression) -> float:
    """The factor by which `asked` follows `observed`, as under a change of sign or unit; 0 if there is none."""
    fields = [leaf for leaf in leaves(observed) if isinstance(leaf, Field)]
    if asked == observed or len(fields) != 1 or set(leaves(asked)) != set(leaves(observed)):
        return float(asked == observed)
    above, below = (differentiate(expand(each), fields[0]) for each in (asked, observed))
    return above.value / below.value if isinstance(above, Number) and isinstance(below, Number) and below.value else 0.0
