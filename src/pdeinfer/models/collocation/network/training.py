"""Fits a network's weights to data and exact equations together, by Gauss-Newton in stages. The unknowns move between.

Each stage draws new collocation points, and weighs every equation by the residual that it has there. So the tolerance
follows what the network can do, and the first stages, which need only some of the rows, are cheap.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg

from pdeinfer.errors import InferenceError
from pdeinfer.models.collocation.basis.geometry import quadrature
from pdeinfer.models.collocation.basis.scales import rms, terms_of
from pdeinfer.models.collocation.basis.sites import Site
from pdeinfer.models.collocation.network.free import Network, Rows
from pdeinfer.posterior.gaussian.bfgs import bfgs
from pdeinfer.posterior.gaussian.curvature import DenseJacobian
from pdeinfer.posterior.gaussian.least_squares import Fit, minimise
from pdeinfer.posterior.likelihood.noise import Noise
from pdeinfer.posterior.model import observables_of
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem.measurements import subset
from pdeinfer.problem.statement import Equation, Side
from pdeinfer.progress import Progress
from pdeinfer.symbolic.algebra import subtract

_STEPS = 7  # a stage
_LEVELS = ((1, 9), (3, 4))  # rows of data and of equations for each weight, and the most stages with so many
_POINTS = 300  # in the interior, in one call of compiled code
_MOST_ON_A_LINE = 1000  # weights that ask for rows
_TIGHTEST = 1e-4  # of the size of an equation
_TERMS = 10  # that size is a prior draw's residual, and at most so many times the fit's largest term
_MUTE = 0.3  # of that term: the tolerance above which the unknowns wait


@dataclass(frozen=True, eq=False)
class SampledEquations:
    """The residuals of the exact equations at random points."""

    network: Network

    @cached_property
    def _groups(self) -> list[tuple[list[Equation], np.ndarray, np.ndarray]]:
        """The equations that hold at the same places, with points to draw from and their shares."""
        places: dict[tuple[Side | None, bool], list[Equation]] = {}
        for equation in self.network.statement.equations:
            places.setdefault((equation.side, equation.initial), []).append(equation)
        domain = self.network.statement.domain
        counts = [min(400, round(5e4 ** (1 / len(domain.axes))))] * len(domain.axes)
        return [(group, *quadrature(domain, counts, *place)) for place, group in places.items()]

    def sites(self, rng: np.random.Generator, points: int = _POINTS) -> list[Site]:
        """Return the residuals at a new draw of collocation points."""
        sites = []
        for group, candidates, shares in self._groups:
            count = min(len(candidates), points // 4 if group[0].side or group[0].initial else points)
            chosen = candidates[rng.choice(len(candidates), count, replace=False, p=shares / shares.sum())]
            residuals = [subtract(each.left, each.right) for each in group]
            sites.append(Site.of(self.network.statement, residuals, chosen, group[0].side))
        return sites

    def rows(self, sites: list[Site]) -> Rows:
        """Return these sites as a function of the latents."""
        return Rows.of(self.network.origin.content.architecture, self.network.prior, sites)

    @cached_property
    def lengths(self) -> list[int]:
        """The rows of each equation."""
        return [len(site.points) for site in self.sites(np.random.default_rng(0)) for _ in site.expressions]

    def sizes(self, residuals: list[np.ndarray]) -> np.ndarray:
        """The root mean square of each equation."""
        return np.array([rms(part) for part in np.split(np.array(residuals), np.cumsum(self.lengths)[:-1], axis=1)])

    def largest_terms(self, latent: np.ndarray) -> np.ndarray:
        """The root mean square of each equation's largest term; infinite if it has only one, which is to vanish."""
        sizes = []
        for site in self.sites(np.random.default_rng(0)):
            for terms in map(terms_of, site.expressions):
                values = self.rows([replace(site, expressions=tuple(terms))]).forward(latent).reshape(len(terms), -1)
                sizes.append(max(map(rms, values)) if len(terms) > 1 else np.inf)
        return np.array(sizes)

    @cached_property
    def prior_sizes(self) -> np.ndarray:
        """The root mean square of each equation's residual under the prior."""
        rng = np.random.default_rng(0)
        rows, draws = self.rows(self.sites(rng)), rng.standard_normal((4, self.network.size))
        draws[:, : self.network.prior.size] *= 0.3
        sizes = self.sizes([rows.forward(draw) for draw in draws])
        return np.where(sizes > 0, sizes, 1.0)


class Conditioned(NamedTuple):
    """The weights' prior given the equations, as a move: shift + by_unknowns @ (their move) + root^-1 @ white."""

    shift: np.ndarray
    by_unknowns: np.ndarray
    root: np.ndarray

    def by_latents(self, jacobian: np.ndarray) -> np.ndarray:
        """From a Jacobian in unknowns and weights to that in unknowns and white."""
        by_unknowns, by_weights = np.split(jacobian, [self.by_unknowns.shape[1]], axis=1)
        by_white = linalg.solve_triangular(self.root, by_weights.T, trans="T", check_finite=False).T
        return np.hstack([by_unknowns + by_weights @ self.by_unknowns, by_white])


class NetworkTraining:
    """The state of the training: the weights, the noise and the tolerance of each equation."""

    def __init__(self, network: Network, noise: Noise) -> None:
        self.statement = network.statement
        self.network = network
        self.noise = noise
        self.equations = SampledEquations(network)
        self.rng = np.random.default_rng(0)
        self.first = 0.6 * self.rng.standard_normal(network.size)
        self.first[: network.inner] *= 0.1
        self.latent, self.noise_latent = self.first, np.zeros(noise.size)
        # The data lead at first, however few they are.
        lead = np.clip(np.sqrt(network.size / max(len(noise.observed), 1)), 1.0, 10.0)
        self.tolerances = lead * self.equations.prior_sizes
        self.stages = 0
        self.damping = 0.0
        self.chunks: list[Rows] = []  # the equations at the points of the last stage

    def run(self, progress: Progress, stop: Callable[[], bool]) -> None:
        """Train in stages, until the misses of data and equations settle."""
        weights = max(self.network.size, 500)
        if len(self.statement.domain.axes) == 1:  # further rows would only repeat the few hundred points of a line
            weights = min(weights, _MOST_ON_A_LINE)
        for rows_a_weight, most in _LEVELS:
            rows = rows_a_weight * weights
            data, log_miss = self._data(rows), np.inf
            for stage in range(most):
                progress("training the network", self.stages / sum(count for _, count in _LEVELS))
                before, log_miss = log_miss, self._stage(data, rows, stop, patient=rows_a_weight == 1)
                if stage > 1 and abs(before - log_miss) < 0.03:
                    break

    def conditioned(self) -> Conditioned:
        """On the last stage's equations, linearised."""
        linear = [rows.linearize(self.latent) for rows in self.chunks]
        weights = np.tile(np.repeat(1 / self.tolerances, self.equations.lengths), len(linear))
        jacobian = np.vstack([each.jacobian() for each in linear if each.jacobian])
        residual, count = weights * np.concatenate([each.value for each in linear]), self.network.prior.size
        by_unknowns, by_weights = np.split(weights[:, None] * jacobian, [count], axis=1)
        padding = np.zeros((max(0, by_weights.shape[1] - len(residual)), by_weights.shape[1]))  # for parameter space
        root = DenseJacobian(np.vstack([by_weights, padding]) if len(padding) else by_weights).factor()
        pulls = np.column_stack([residual @ by_weights + self.latent[count:], by_weights.T @ by_unknowns])
        moves = -linalg.cho_solve((root, False), pulls)
        return Conditioned(moves[:, 0], moves[:, 1:], root)

    def _move_unknowns(self, data: Posterior, inflation: float) -> None:
        """By the data alone. Fitted to the residuals too, coefficients would shrink to hide the network's errors."""
        prior, linear, count = self.conditioned(), data.linearize(self.latent), self.network.prior.size
        assert linear.jacobian is not None
        jacobian = linear.jacobian()
        rows = np.vstack(
            [prior.by_latents(jacobian).T, linear.value + jacobian[:, count:] @ prior.shift - data.noise.observed]
        )
        white = data.noise.whiten(rows, linear.value, self.noise_latent) / inflation
        offset = np.pad(self.latent[:count], (0, len(prior.shift)))
        step = DenseJacobian(white[:-1].T).step(white[-1], offset, 1.0)[0][:count]
        if np.isfinite(step).all():
            self.latent = self.latent + np.pad(step / max(np.abs(step).max(), 1.0), (0, len(prior.shift)))

    def _data(self, rows: int) -> Posterior:
        """With about so many rows, if there are far more."""
        statement, total = self.statement, len(self.noise.observed)
        if total <= 2 * rows:
            return Posterior(statement, self.network, self.noise)
        tables = [
            subset(table, np.sort(self.rng.permutation(len(table.value))[: max(100, len(table.value) * rows // total)]))
            for table in statement.tables
        ]
        return Posterior(statement, self.network.observing(observables_of(tables)), self.noise.on(tables))

    def _stage(self, data: Posterior, rows: int, stop: Callable[[], bool], *, patient: bool) -> float:
        """Returns the logarithm of how far data and equations were missed at its start."""
        equations, noise = self.equations, data.noise
        self.chunks = [
            equations.rows(equations.sites(self.rng)) for _ in range(math.ceil(rows / sum(equations.lengths)))
        ]
        inflation, unexplained = self._fit_noise(data)
        achieved = equations.sizes([chunk.forward(self.latent) for chunk in self.chunks])
        sizes, terms = equations.prior_sizes, equations.largest_terms(self.latent)
        if inflation == 1:  # a prior draw's high derivatives can be thousands of times the solution's
            sizes = np.minimum(sizes, _TERMS * terms)
        # An equation that could be held much more closely, and is missed by as much as its terms, says nothing yet.
        mute = (achieved < self.tolerances / 2) & (self.tolerances > _MUTE * terms)
        # While the data are missed, the equations stay loose: else a constant field would satisfy them for good.
        floor = max(0.05 * unexplained, _TIGHTEST) * sizes
        self.tolerances = np.maximum(np.clip(achieved, self.tolerances / 3, 2 * self.tolerances), floor)
        weights, count = np.repeat(1 / self.tolerances, equations.lengths), self.network.prior.size
        if count and not (patient and mute.any()) and not stop():
            self._move_unknowns(data, inflation)
        unknowns = self.latent[:count]

        def linearise(own: np.ndarray) -> Fit:
            latent = np.append(unknowns, own)
            fitted, held = data.linearize(latent), [chunk.linearize(latent) for chunk in self.chunks]

            def white(vectors: np.ndarray) -> np.ndarray:
                return noise.whiten(vectors, fitted.value, self.noise_latent) / inflation

            def jacobian() -> np.ndarray:
                first, *others = (each.jacobian() for each in (fitted, *held) if each.jacobian)
                return np.vstack([white(first.T).T, *(weights[:, None] * other for other in others)])[:, count:]

            return Fit(
                np.concatenate([white(fitted.value - noise.observed), *(weights * h.value for h in held)]), jacobian
            )

        centre = self.first * 0.5**self.stages  # zero weights are a saddle point, which a weak likelihood would reach
        found = minimise(
            linearise,
            self.latent[count:],
            centre[count:],
            damping=self.damping,
            tolerance=0.5,
            iterations=_STEPS,
            stop=stop,
        )
        if not np.isfinite(found.cost):
            raise InferenceError(
                "the equations or the observed expressions are not finite on the network; set model.mean"
            )
        self.latent = np.append(unknowns, found.latent)
        self.damping = found.damping
        self.stages += 1
        return float(np.log(max(unexplained, 1e-9)) + np.log(self.tolerances).mean())

    def _fit_noise(self, data: Posterior) -> tuple[float, float]:
        """Also a factor on the noise while the data are far off, and the share of their spread that is missed."""
        noise, predicted = data.noise, data.model.observe(self.latent[None])[0]

        def potential(latent: np.ndarray) -> tuple[float, np.ndarray]:
            misfit, _, slope = data.misfit_and_slopes(predicted, latent)
            return misfit + latent @ latent / 2, slope + latent

        if noise.size:
            self.noise_latent = bfgs(potential, self.noise_latent, tolerance=0.05).point
        residual = predicted - noise.observed
        missed, spread = (
            rms(noise.whiten(each, predicted, self.noise_latent))
            for each in (residual, noise.observed - self._levels(data))
        )
        return max(missed / 3, 1.0), min(missed / spread, 1.0) if spread else 0.0

    def _levels(self, data: Posterior) -> np.ndarray:
        """The predictions of constant fields."""
        return data.model.observe(np.zeros((1, self.network.size)))[0]
