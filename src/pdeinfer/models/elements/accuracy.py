"""How far the discretisation error moves the posterior, from the difference to a finer discretisation."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from pdeinfer.mesh import simplex
from pdeinfer.models.elements.correction import Corrected
from pdeinfer.models.elements.discretisation.resolution import Resolution
from pdeinfer.models.elements.interpolant import Region
from pdeinfer.models.elements.model import Elements
from pdeinfer.posterior.gaussian.low_rank import Gaussian, laplace
from pdeinfer.posterior.gaussian.mode import Mode, find_mode
from pdeinfer.posterior.likelihood.noise import Noise
from pdeinfer.posterior.model import Observable
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.posterior.prior.matern import Matern
from pdeinfer.problem.statement import Statement

SAFETY = 1.5  # the error over the difference, if one refinement gains no more than a factor of three
_FIELD_PROBES, _FUNCTION_PROBES, _MOST_CELLS = 400, 24, 256


@dataclass(frozen=True)
class Error:
    shift: float = 0.0  # the largest move of an unknown, in its posterior sd
    name: str = ""  # of that unknown
    field: float = 0.0  # the largest root-mean-square error of a field, relative to its variation

    def over(self, divisor: float) -> "Error":
        return Error(self.shift / divisor, self.name, self.field / divisor)


def _probes(bounds: np.ndarray, count: int) -> np.ndarray:
    """Evenly scattered over a box, by an additive recurrence."""
    steps = np.sqrt([2.0, 3.0, 5.0, 7.0][: len(bounds)])
    return bounds[:, 0] + np.ptp(bounds, axis=1) * (np.outer(np.arange(1, count + 1), steps) % 1)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2))) if values.size else 0.0


@dataclass(frozen=True, eq=False)
class Fit:
    """A model's mode and Gaussian approximation. The posterior's model is `model`, perhaps corrected."""

    model: Elements
    posterior: Posterior
    mode: Mode
    _surveys: dict[Resolution, np.ndarray] = field(default_factory=dict, init=False)

    @staticmethod
    def of(stated: Elements | Corrected, statement: Statement, noise: Noise, start: np.ndarray) -> "Fit":
        model = stated.coarse if isinstance(stated, Corrected) else stated
        posterior = Posterior(statement, stated, noise)
        model.centre_on(posterior.split(start)[0])
        mode = find_mode(posterior, start, tolerance=1e-5, iterations=100)
        model.centre_on(posterior.split(mode.latent)[0])
        return Fit(model, posterior, mode)

    @property
    def correction(self) -> Corrected | None:
        return self.posterior.model if isinstance(self.posterior.model, Corrected) else None

    @property
    def finest(self) -> Elements:
        return self.correction.fine if self.correction else self.model

    @cached_property
    def axes(self) -> np.ndarray:
        """As rows, one posterior sd along each of a set of uncorrelated directions of the model's latents."""
        return np.linalg.qr(self.gaussian.apply_root(np.eye(self.model.size, self.posterior.size)).T, "r")

    @cached_property
    def gaussian(self) -> Gaussian:
        return laplace(self.posterior, self.mode)

    @cached_property
    def watched(self) -> tuple[list[str], np.ndarray]:
        """The unknowns as linear functions of the latent vector: scores, and values of the stated Matern fields."""
        parameters, size = self.model.prior, self.posterior.size
        names = [*parameters.names, *self.posterior.noise.names]
        rows = [np.eye(len(parameters.names), size), np.eye(self.posterior.noise.size, size, self.model.size)]
        if self.posterior.unknowns.mixing is not None:
            rows[0] = self.posterior.unknowns.mixing @ rows[0]
        for unknown in self.posterior.statement.functions:
            function, part = parameters.functions[unknown.name], parameters.slices[unknown.name]
            if isinstance(function, Matern):
                points = _probes(function.bounds, _FUNCTION_PROBES)
                own = function.vjp(points, function.stencil(points).matrix.toarray())
            else:
                own = np.eye(min(function.size, _MOST_CELLS), function.size)
            rows.append(np.pad(own, ((0, 0), (part.start, size - part.stop))))
            names += [unknown.name] * len(own)
        return names, np.concatenate(rows)

    @cached_property
    def _roots(self) -> np.ndarray:
        return self.gaussian.apply_root(self.watched[1])

    @cached_property
    def _gradient(self) -> np.ndarray:
        return self.posterior.potential_and_gradient_from(self.mode.local.linear, self.mode.latent)[1]

    @cached_property
    def _draw(self) -> np.ndarray:
        return self.gaussian.sample(np.random.default_rng(0), 1)[0, : self.model.size]

    @cached_property
    def _typical(self) -> np.ndarray:
        """The mode, with functions as rough as they are in a draw."""
        if self.correction:
            return self.correction.region.centre
        scalars = len(self.model.prior.names)
        return np.concatenate([self.mode.latent[:scalars], self._draw[scalars:]])

    @cached_property
    def _field_probes(self) -> np.ndarray:
        model = self.model
        points = _probes(np.array(list(model.statement.spans.values())), _FIELD_PROBES)
        if mesh := model.statement.domain.mesh:  # just outside it, polynomials of two orders would part ways
            points[:, : len(model.axes)] = simplex.scattered(mesh.simplices(), _FIELD_PROBES)
        return points

    def _fields(self, model: Elements, latent: np.ndarray) -> list[np.ndarray]:
        observables = [Observable(field.expression, self._field_probes) for field in model.statement.fields]
        return [values[0] for values in model.observe_each(latent[None], observables)]

    @cached_property
    def _own_fields(self) -> list[np.ndarray]:
        return self._fields(self.finest, self._typical)

    def _field_difference(self, fields: list[np.ndarray], others: list[np.ndarray]) -> float:
        """A vector's components share their scale, and a field that is nearly constant is measured by its size."""
        names = [field.name.partition("[")[0] for field in self.model.statement.fields]
        inside = np.isfinite(fields[0])
        own, other = np.array(fields)[:, inside], np.array(others)[:, inside]
        if not inside.any() or not np.isfinite(other).all():
            return np.inf
        scales = own.std(axis=1) + 1e-6 * np.abs(own).max(axis=1) + 1e-300
        shared = [max(s for s, n in zip(scales, names, strict=True) if n == name) for name in names]
        return max(_rms(difference) / scale for difference, scale in zip(own - other, shared, strict=True))

    @cached_property
    def field_spread(self) -> float:
        """How far a draw's fields lie from the mode's, on the scale of `Error.field`."""
        draw, mode = (self._fields(self.model, each) for each in (self._draw, self.mode.latent[: self.model.size]))
        return self._field_difference(draw, mode)

    def _worst(self, shifts: np.ndarray) -> Error:
        if not len(shifts):
            return Error()
        shifts = np.nan_to_num(np.abs(shifts), nan=np.inf, posinf=np.inf)
        return Error(SAFETY * float(shifts.max()), self.watched[0][int(shifts.argmax())])

    def error(self, finer: Elements, *, by_differences: bool = False) -> Error:
        """The shift is one Newton step from this mode on the finer posterior, which has the same latent vector."""
        finer.centre_on(self.model.centre)
        shift = Error()
        if self.model.rows:  # first, so that the fields can share its solve
            pull = self.gaussian.apply_root(self._change_of_gradient(finer, by_differences))
            shift = self._worst(np.sum(self._roots * pull, axis=1) / np.linalg.norm(self._roots, axis=1))
        field = self._field_difference(self._own_fields, self._fields(finer, self._typical))
        return replace(shift, field=SAFETY * field)

    def _change_of_gradient(self, finer: Elements, by_differences: bool) -> np.ndarray:
        """NaN if the finer solve fails. Differences spare a large model the matrices of its adjoint."""
        posterior, linear, latent = self.posterior, self.mode.local.linear, self.mode.latent

        def moved_by(change: np.ndarray) -> tuple[float, np.ndarray]:
            return posterior.potential_and_gradient_from(replace(linear, value=linear.value + change), latent)

        if self.correction:
            centre = self.correction.region.centre[None]
            potential, gradient = moved_by((finer.observe(centre) - self.finest.observe(centre))[0])
        elif by_differences:
            potential, gradient = moved_by(self._survey(finer)[0] - self._survey(self.model)[0])
            if np.isfinite(potential):
                gradient[: finer.size] += np.linalg.solve(self.axes, self._departures(finer)[0])
        else:
            potential, gradient = replace(posterior, model=finer).potential_and_gradient(latent)
        return gradient - self._gradient if np.isfinite(potential) else np.full(len(latent), np.nan)

    def _survey(self, model: Elements) -> np.ndarray:
        """Its predictions at the mode, and one step along each of the `axes`."""
        if model.resolution not in self._surveys:
            centre = self.mode.latent[: model.size]
            self._surveys[model.resolution] = model.observe(np.vstack([centre, centre + self.axes]))
        return self._surveys[model.resolution]

    def _departures(self, finer: Elements) -> tuple[np.ndarray, np.ndarray]:
        """Of `finer` from this model corrected at the mode, along each axis: in the misfit, and in noise sd."""
        own, fine, noise = self._survey(self.model), self._survey(finer), self.posterior.split(self.mode.latent)[1]
        corrected = own + (fine[0] - own[0])
        misfits = np.array(
            [[self.posterior.misfit_and_slopes(row, noise)[0] for row in y[1:]] for y in (fine, corrected)]
        )
        with np.errstate(invalid="ignore"):
            return misfits[0] - misfits[1], self.mode.local.whiten((fine - corrected)[1:], noise)

    def corrected(
        self, finer: Elements, others: Sequence[Elements], limit: float, least_radius: float
    ) -> Corrected | None:
        """Out to where the correction could move a mode by `limit` sd, if that is as far as `least_radius` sd.

        `others` are finer in the directions that may be refined later, when nothing is tested again.
        """
        if self.correction:
            return replace(self.correction, fine=finer)
        in_misfit, in_rows = zip(*map(self._departures, (finer, *others)), strict=True)
        radius = limit / (SAFETY * np.linalg.norm(in_rows) + 1e-6)
        if not (radius >= least_radius and SAFETY * np.linalg.norm(in_misfit) <= limit / 4):
            return None
        return Corrected(self.model, finer, Region(self.mode.latent[: finer.size], radius * self.axes))

    def error_of_functions(self, finer: "Fit") -> Error:
        move = finer.watched[1] @ finer.mode.latent - self.watched[1] @ self.mode.latent
        return self._worst(move / np.linalg.norm(self._roots, axis=1))

    def error_over(self, latents: np.ndarray, finer: Elements) -> Error:
        """To first order, a change of the log likelihood moves a mean by its covariance with the quantity."""
        finer.centre_on(self.model.centre)
        noise = np.broadcast_to(self.mode.latent[self.model.size :], (len(latents), self.posterior.noise.size))
        latents = np.hstack([latents[:, : self.model.size], noise])
        with np.errstate(all="ignore"):
            change = replace(self.posterior, model=finer).misfit(latents) - self.posterior.misfit(latents)
        solved = np.isfinite(change)
        if solved.sum() <= len(latents) / 2:
            return Error(np.inf, "the draws")
        values = latents[solved] @ self.watched[1].T
        spread = np.maximum(values.std(axis=0), 0.1 * np.linalg.norm(self._roots, axis=1))
        return self._worst(change[solved] @ (values - values.mean(axis=0)) / spread / solved.sum())

    def start_for(self, other: Elements) -> np.ndarray:
        coefficients, noise = self.posterior.split(self.mode.latent)
        return np.concatenate([other.prior.adopt(self.model.prior, coefficients), noise])
