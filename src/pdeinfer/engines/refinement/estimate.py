"""How far the discretisation error moves the posterior, from the difference to a finer discretisation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from pdeinfer.engines.surrogates.multifidelity import Corrected
from pdeinfer.engines.surrogates.polynomial import MOST_LATENTS, Region
from pdeinfer.mesh import simplex
from pdeinfer.posterior.gaussian.gauss_newton import Local
from pdeinfer.posterior.gaussian.low_rank import Gaussian, laplace
from pdeinfer.posterior.gaussian.mode import Mode, find_mode
from pdeinfer.posterior.linearised import Shifted
from pdeinfer.posterior.model import Cost, ForwardModel
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.posterior.prior.matern import Matern
from pdeinfer.posterior.refinement import FieldProbes, Refinable

CHEAP = 4e5  # the work of a solve that can be repeated for many draws
_FIELD_PROBES = 400
_FUNCTION_PROBES = 24
_MOST_CELLS = 256


@dataclass(frozen=True, eq=False)
class Error:
    """An estimate of what a discretisation gets wrong."""

    shift: float = 0.0  # the largest move of an unknown, in its posterior sd
    name: str = ""  # of that unknown
    field: float = 0.0  # the largest root-mean-square error of a field, relative to its variation
    step: np.ndarray | None = None  # from the mode to that of the finer model

    @staticmethod
    def total(errors: Sequence["Error"]) -> "Error":
        """Return the sum in squares of the errors of independent directions."""
        shift, field = np.linalg.norm([(0, 0), *((each.shift, each.field) for each in errors)], axis=0)
        worst = max(errors, key=lambda each: each.shift, default=Error())
        return replace(worst, shift=float(shift), field=float(field))


def is_large(model: ForwardModel) -> bool:
    """Return whether it has costly solves that are smooth in its latents, and too many of those for a polynomial."""
    traits = model.traits
    return traits.cost == Cost.SOLVE and traits.work > CHEAP and model.size > MOST_LATENTS and not traits.level_sets


def _probes(bounds: np.ndarray, count: int) -> np.ndarray:
    """Evenly scattered over a box, by an additive recurrence."""
    steps = np.sqrt([2.0, 3.0, 5.0, 7.0][: len(bounds)])
    return bounds[:, 0] + np.ptp(bounds, axis=1) * (np.outer(np.arange(1, count + 1), steps) % 1)


@dataclass(frozen=True, eq=False)
class Fit:
    """A mode with its Laplace approximation. The posterior's model may be a coarse one with a correction."""

    posterior: Posterior
    mode: Mode
    approximate: Callable[[Posterior, Mode], Gaussian] = laplace
    _surveys: dict[ForwardModel, np.ndarray] = field(default_factory=dict, init=False)

    @property
    def correction(self) -> Corrected | None:
        """The posterior's model, if it is a corrected one."""
        return self.posterior.model if isinstance(self.posterior.model, Corrected) else None

    @property
    def model(self) -> ForwardModel:
        """The model that is solved for each draw."""
        return self.correction.model if self.correction else self.posterior.model

    @property
    def finest(self) -> Refinable:
        """The model whose accuracy the posterior has."""
        model = self.correction.fine if self.correction else self.model
        assert isinstance(model, Refinable)
        return model

    @property
    def centre(self) -> np.ndarray:
        """The model's block of the mode."""
        return self.posterior.split(self.mode.latent)[0]

    @cached_property
    def gaussian(self) -> Gaussian:
        """The Laplace approximation."""
        return self.approximate(self.posterior, self.mode)

    @cached_property
    def axes(self) -> np.ndarray:
        """As rows, one posterior sd along each of a set of uncorrelated directions of the model's latents."""
        return self.gaussian.axes(self.model.size)

    def randomised_modes(
        self, surrogate: Posterior, rng: np.random.Generator, count: int, tolerance: float
    ) -> Iterator[np.ndarray]:
        """Yield modes under perturbed data and priors. They are spread much like draws, and cost far less."""
        for level in surrogate.split(self.gaussian.sample(rng, count))[1]:
            perturbed, centre = surrogate.perturbed(rng, level), rng.standard_normal(surrogate.size)
            start = np.append(self.centre, level)
            yield find_mode(perturbed, start, centre=centre, fit_noise=False, tolerance=tolerance, iterations=30).latent

    @cached_property
    def _probed(self) -> tuple[list[str], np.ndarray]:
        """The scalars, and the stated functions at some points, as linear functions of the prior's flat values."""
        prior = self.model.prior
        names, rows = list(prior.names), [np.eye(len(prior.names), prior.width)]
        for unknown in self.posterior.statement.functions:
            function, part = prior.functions[unknown.name], prior.value_slices[unknown.name]
            if isinstance(function, Matern):
                own = function.stencil(self._inside(function.axes, function.bounds, _FUNCTION_PROBES)).matrix.toarray()
            else:
                own = np.eye(min(function.size, _MOST_CELLS), function.size)
            rows.append(np.pad(own, ((0, 0), (part.start, prior.width - part.stop))))
            names += [unknown.name] * len(own)
        return names, np.concatenate(rows)

    def _inside(self, axes: Sequence[str], bounds: np.ndarray, count: int) -> np.ndarray:
        """Scattered points in the domain. Just outside a mesh, polynomials of two orders would part ways."""
        points, domain = _probes(bounds, count), self.posterior.statement.domain
        if (mesh := domain.mesh) and tuple(axes[: mesh.dimension]) == tuple(domain.names[: mesh.dimension]):
            points[:, : mesh.dimension] = simplex.scattered(mesh.simplices(), count)
        return points

    @cached_property
    def _expansion_point(self) -> np.ndarray:
        """Where the prior is linearised. At zero that gives the scores, which under a hierarchy hide the values."""
        return self.centre if self.model.prior.is_hierarchical else np.zeros(self.model.size)

    @cached_property
    def watched(self) -> tuple[list[str], np.ndarray]:
        """The unknowns and the noise parameters as linear functions of the latent vector."""
        prior, posterior, (names, probes) = self.model.prior, self.posterior, self._probed
        own = np.pad(prior.vjp(self._expansion_point, probes), ((0, 0), (0, posterior.size - prior.size)))
        noise = np.eye(posterior.noise.size, posterior.size, self.model.size)
        return [*names, *posterior.noise.names], np.vstack([own, noise])

    @cached_property
    def _watched_at_mode(self) -> np.ndarray:
        point = np.pad(self._expansion_point, (0, self.posterior.noise.size))
        values = np.pad(self._probed[1] @ self.model.prior.flat(point), (0, self.posterior.noise.size))
        return values + self.watched[1] @ (self.mode.latent - point)

    @cached_property
    def watched_sd(self) -> np.ndarray:
        """The Gaussian's sd of each of the watched values."""
        return np.linalg.norm(self.gaussian.apply_root(self.watched[1]), axis=1)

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
    def _field_probes(self) -> FieldProbes:
        """A single number has no variation by which to measure it, and is judged through the other fields."""
        statement = self.posterior.statement
        points = self._inside(list(statement.spans), np.array(list(statement.spans.values())), _FIELD_PROBES)
        varying = [each for each in statement.fields if statement.over.get(each.name) != ()]
        return FieldProbes(varying or statement.fields, self.finest.yardsticks, points)

    def _fields(self, model: ForwardModel, latent: np.ndarray) -> np.ndarray:
        """A large nonlinear model shows a draw's roughness through its tangent, on the factors that it has."""
        if is_large(self.finest) and self.mode.local.linear.nearby:
            linear = model.linearize(self.centre, self._field_probes.observables)
            return (linear.value + linear.jvp((latent - self.centre)[None])).reshape(-1, _FIELD_PROBES)
        return model.observe(latent[None], self._field_probes.observables).reshape(-1, _FIELD_PROBES)

    @cached_property
    def _own_fields(self) -> np.ndarray:
        return self._fields(self.finest, self._typical)

    def _field_difference(self, fields: np.ndarray, others: np.ndarray) -> float:
        inside, count = np.isfinite(fields[0]), len(self._field_probes.fields)
        own, other = fields[:, inside], others[:count, inside]
        if not inside.any() or not np.isfinite(other).all():
            return np.inf
        return float(np.max(np.sqrt(np.mean((own[:count] - other) ** 2, axis=1)) / self._field_probes.scales(own)))

    @cached_property
    def field_spread(self) -> float:
        """How far a draw's fields lie from the mode's, on the scale of `Error.field`."""
        return self._field_difference(self._fields(self.model, self._draw), self._fields(self.model, self.centre))

    def _worst(self, shifts: np.ndarray) -> Error:
        if not len(shifts):
            return Error()
        shifts = np.nan_to_num(np.abs(shifts), nan=np.inf, posinf=np.inf)
        return Error(self.finest.accuracy.safety * float(shifts.max()), self.watched[0][int(shifts.argmax())])

    def error(self, finer: ForwardModel, *, by_differences: bool = False) -> Error:
        """Return the error that the step from this mode towards the finer posterior's shows. Its latents are the same.

        Going `by_differences` spares a large model with few latents the matrices of its adjoint.
        """
        error, accuracy = Error(), self.finest.accuracy
        if len(self.posterior.noise.observed):  # first, so that the fields can share its solve
            if finer.traits.emulated:
                step = self._step_along_tangent(finer)
            else:
                change = self._change_of_gradient(finer, by_differences)
                step = -self.gaussian.apply_root(self.gaussian.apply_root(change))
            error = replace(self._worst(self.watched[1] @ step / self.watched_sd), step=step)
        if accuracy.field is None:
            return error
        difference = self._field_difference(self._own_fields, self._fields(finer, self._typical))
        return replace(error, field=accuracy.safety * difference)

    def _step_along_tangent(self, finer: ForwardModel) -> np.ndarray:
        """The whole way to the mode, since one Newton step takes for noise a change that the unknowns would absorb."""
        change = (finer.observe(self.centre[None]) - self.model.observe(self.centre[None]))[0]
        if not np.isfinite(change).all():
            return np.full(self.posterior.size, np.nan)
        tangents = (Shifted(self.model, self.centre, shift) for shift in (np.zeros_like(change), change))
        own, other = (find_mode(replace(self.posterior, model=each), self.mode.latent).latent for each in tangents)
        return other - own

    def _change_of_gradient(self, finer: ForwardModel, by_differences: bool) -> np.ndarray:
        """NaN if the finer solve fails."""
        posterior, linear, latent = self.posterior, self.mode.local.linear, self.mode.latent

        def moved_by(change: np.ndarray) -> tuple[float, np.ndarray]:
            return posterior.potential_and_gradient_from(replace(linear, value=linear.value + change), latent)

        if self.correction or finer.traits.cost == Cost.SECONDS:
            centre = (self.correction.region.centre if self.correction else self.centre)[None]
            potential, gradient = moved_by((finer.observe(centre) - self.finest.observe(centre))[0])
        elif by_differences:
            potential, gradient = moved_by(self._survey(finer)[0] - self._survey(self.model)[0])
            if np.isfinite(potential):
                gradient[: finer.size] += np.linalg.solve(self.axes, self._departures(finer)[0])
        else:
            potential, gradient = replace(posterior, model=finer).potential_and_gradient(latent)
        return gradient - self._gradient if np.isfinite(potential) else np.full(len(latent), np.nan)

    def _survey(self, model: ForwardModel) -> np.ndarray:
        """Its predictions at the mode, and one step along each of the `axes`."""
        if model not in self._surveys:
            self._surveys[model] = model.observe(np.vstack([self.centre, self.centre + self.axes]))
        return self._surveys[model]

    def _departures(self, finer: ForwardModel) -> tuple[np.ndarray, np.ndarray]:
        """Of `finer` from this model corrected at the mode, along each axis: in the misfit, and in noise sd."""
        own, fine = self._survey(self.model), self._survey(finer)
        corrected, noise = own + (fine[0] - own[0]), self.posterior.split(self.mode.latent)[1]
        misfits = np.array([[self.posterior.noise.misfit(row, noise) for row in y[1:]] for y in (fine, corrected)])
        with np.errstate(invalid="ignore"):
            return misfits[0] - misfits[1], self.mode.local.whiten((fine - corrected)[1:], noise)

    def corrected(self, finer: Refinable, others: Sequence[Refinable], least_radius: float) -> Corrected | None:
        """Return this model corrected to `finer`, if that holds out to `least_radius` sd from the mode.

        `others` are finer in the directions that may be refined later, when nothing is surveyed again.
        """
        if self.correction:
            return replace(self.correction, fine=finer)
        limit, safety = finer.accuracy.shift, finer.accuracy.safety
        in_misfit, in_rows = zip(*map(self._departures, (finer, *others)), strict=True)
        radius = limit / (safety * np.linalg.norm(in_rows) + 1e-6)
        if not (radius >= least_radius and safety * np.linalg.norm(in_misfit) <= limit / 4):
            return None
        return Corrected(self.model, finer, Region(self.centre, radius * self.axes))

    def error_against(self, finer: "Fit") -> Error:
        """Return the error that the mode of a model with more latents shows."""
        return self._worst((finer._watched_at_mode - self._watched_at_mode) / self.watched_sd)

    def error_over(self, latents: np.ndarray, sampled: Posterior, finer: ForwardModel) -> Error:
        """Return the error at the draws `latents` of `sampled`, each with its own noise.

        To first order, a change of the log likelihood moves a mean by its covariance with the quantity. That is blind
        to a move within one of several modes, which the change's sd shows.
        """
        with np.errstate(all="ignore"):
            change = replace(sampled, model=finer).misfit(latents) - sampled.misfit(latents)
        solved = np.isfinite(change)
        if solved.sum() <= len(latents) / 2:
            return Error(np.inf, "the draws")
        values = latents[solved] @ self.watched[1].T
        spread = np.maximum(values.std(axis=0), 0.1 * self.watched_sd)
        error = self._worst(change[solved] @ (values - values.mean(axis=0)) / spread / solved.sum())
        return replace(error, shift=max(error.shift, float(change[solved].std() / np.sqrt(self.posterior.size))))

    def error_of(self, surrogate: Posterior, latents: Iterable[np.ndarray]) -> Error:
        """Return how far this posterior would move draws of `surrogate`, each by a Newton step, in the rms.

        Among many latents, weights would vary with the error in all directions together, and say little of any one.
        """
        shifts, fields, posterior = [], 0.0, self.posterior
        for latent in latents:
            own, noise = posterior.split(latent)
            local, (potential, gradient) = Local(surrogate, own), posterior.potential_and_gradient(latent)
            if not np.isfinite(potential + local.linear.value.sum()):
                return Error(np.inf, "the draws")
            change = gradient - surrogate.potential_and_gradient_from(local.linear, latent)[1]
            step = local.dense(noise).step(np.zeros(len(local.linear.value)), change[: len(own)], 1.0)[0]
            step = np.append(step, -(change * self.gaussian.variance())[len(own) :])
            shifts.append(self.watched[1] @ step / self.watched_sd)
            if len(shifts) == 1:
                probes = self._field_probes.observables
                both = (each.model.observe(own[None], probes) for each in (posterior, surrogate))
                fields = self._field_difference(*(each.reshape(-1, _FIELD_PROBES) for each in both))
        rms = np.sqrt(np.mean(np.square(shifts), axis=0)) if shifts else np.full(1, np.inf)
        return Error(float(rms.max()), self.watched[0][int(rms.argmax())], fields)
