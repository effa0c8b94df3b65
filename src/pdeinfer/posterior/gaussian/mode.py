"""The MAP point of a `Posterior`, by Gauss-Newton, Newton-CG or BFGS."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pdeinfer.errors import InferenceError
from pdeinfer.posterior.gaussian.bfgs import InverseHessian, bfgs
from pdeinfer.posterior.gaussian.continuation import sharpened
from pdeinfer.posterior.gaussian.curvature import Curvature, Forcing
from pdeinfer.posterior.gaussian.gauss_newton import Local, affords_jacobian
from pdeinfer.posterior.gaussian.least_squares import Fit, minimise
from pdeinfer.posterior.gaussian.marginal_noise import NoiseFit
from pdeinfer.posterior.model import ConditionallyLinear
from pdeinfer.posterior.posterior import Posterior

type Method = Literal["gauss-newton", "gauss-newton-cg", "newton-cg", "bfgs"]

_GAUSS_NEWTON_FIRST = 5  # far from the mode the full Hessian is seldom positive
_NOISE_ROUNDS = 25


@dataclass(frozen=True, eq=False)
class Mode:
    """A local maximum of the posterior, and how it was reached."""

    latent: np.ndarray
    potential: float  # the negative log density, under a prior that is moved to `centre` if one was given
    iterations: int
    converged: bool
    local: Local  # keeps the model's factors for the Hessian
    products: int = 0  # with the Hessian, in conjugate gradients
    inverse_hessian: InverseHessian | None = None  # that BFGS built


def find_mode(
    posterior: Posterior,
    start: np.ndarray | None = None,
    *,
    centre: np.ndarray | None = None,
    method: Method = "gauss-newton",
    inverse_hessian: InverseHessian | None = None,
    anneal: bool | None = None,
    fit_noise: bool = True,
    tolerance: float = 1e-4,
    iterations: int = 300,
    stop: Callable[[], bool] = lambda: False,
) -> Mode:
    """Descend from `start`: by default `centre`, else the model's own fit, else the prior's centre.

    A prior draw as `centre` gives a randomised mode, which is spread much like a posterior draw. `anneal` shrinks the
    noise from inflated to true, and is the default from a random start. "gauss-newton" forms the Jacobian where
    that is cheap, and otherwise is "gauss-newton-cg". "bfgs" updates `inverse_hessian`.
    Raises `InferenceError` if the model fails at the start.
    """
    if start is None:
        start, random = (centre, True) if centre is not None else default_start(posterior)
        anneal = random if anneal is None else anneal
    start = np.concatenate([start, np.zeros(posterior.size - len(start))])
    centre = np.zeros(posterior.size) if centre is None else centre
    if posterior.model.traits.level_sets and (anneal or not start[: posterior.model.size].any()):
        coefficients, noise = posterior.split(start)
        start, anneal = np.append(sharpened(posterior, coefficients, noise, stop), noise), False
    tolerance = max(tolerance, posterior.model.traits.mode_tolerance)
    if method == "bfgs":
        mode = _by_bfgs(posterior, start, centre, inverse_hessian, tolerance, 5 * iterations, stop)
    else:
        mode = _Alternation(posterior, centre, method, tolerance, stop).run(start, bool(anneal), fit_noise, iterations)
    if not np.isfinite(mode.potential):
        raise InferenceError(
            f"the {posterior.model.traits.name} model gives no finite likelihood at the start "
            f"({posterior.describe(start)}); check that the equations can be solved there, or move the priors"
        )
    return mode


def default_start(posterior: Posterior) -> tuple[np.ndarray, bool]:
    """Return a start for a descent, and whether it is random."""
    model = posterior.model
    if (known := model.traits.start) is not None:
        return known, False
    if model.traits.overparameterised:  # zero weights are a saddle point
        start = np.random.default_rng(0).standard_normal(model.size)
        # With no output weights the fields start at their prior mean; a drawn field may lie in a false mode's basin.
        start[: model.inner if isinstance(model, ConditionallyLinear) else posterior.unknowns.size] = 0.0
        return start, True
    return np.zeros(model.size), False


def _by_bfgs(
    posterior: Posterior,
    start: np.ndarray,
    centre: np.ndarray,
    inverse: InverseHessian | None,
    tolerance: float,
    iterations: int,
    stop: Callable[[], bool],
) -> Mode:
    def objective(latent: np.ndarray) -> tuple[float, np.ndarray]:
        potential, gradient = posterior.potential_and_gradient(latent)
        return potential + centre @ (centre / 2 - latent), gradient - centre

    found = bfgs(objective, start, inverse=inverse, tolerance=tolerance, iterations=iterations, stop=stop)
    local = Local(posterior, posterior.split(found.point)[0])
    return Mode(found.point, found.value, found.iterations, found.converged, local, 0, found.inverse_hessian)


@dataclass
class _Alternation:
    """Least squares in the model's block, in turns with a fit of the noise block."""

    posterior: Posterior
    centre: np.ndarray
    method: Method
    tolerance: float
    stop: Callable[[], bool]

    def run(self, start: np.ndarray, anneal: bool, fit_noise: bool, iterations: int) -> Mode:
        coefficients, self.noise = self.posterior.split(start)
        self.local = Local(self.posterior, coefficients)
        dense = self.method == "gauss-newton" and affords_jacobian(self.posterior, self.local.linear)
        self.forcing = None if dense else Forcing()
        self.iterations, settled = 0, not (fit_noise and self.posterior.noise.size)
        if self.method == "newton-cg":
            self._descend(self.tolerance, anneal, _GAUSS_NEWTON_FIRST)
        for turn in range(_NOISE_ROUNDS):
            tolerance = (
                self.tolerance if settled else max(self.tolerance, 0.05, 5 * self.posterior.model.traits.mode_tolerance)
            )
            budget = iterations - self.iterations
            converged = self._descend(tolerance, anneal and not turn, budget, full=self.method == "newton-cg")
            if settled or self.iterations >= iterations or self.stop() or not np.isfinite(self._potential()):
                break
            self.noise, gain = NoiseFit(self.local, self.centre, dense).best(self.noise, self.tolerance)
            settled = gain < max(self.tolerance, 0.01)
        latent = np.concatenate([self.local.coefficients, self.noise])
        products = self.forcing.products if self.forcing else 0
        return Mode(latent, self._potential(), self.iterations, converged and settled, self.local, products)

    def _descend(self, tolerance: float, anneal: bool, iterations: int, *, full: bool = False) -> bool:
        first = self.local

        def linearise(coefficients: np.ndarray) -> Fit:
            local = first if np.array_equal(coefficients, first.coefficients) else self.local.moved_to(coefficients)
            fit = local.fit(self.noise, self.forcing, full=full)

            def curvature() -> np.ndarray | Curvature:  # which is asked of the points that are kept
                self.local = local
                return fit.jacobian()

            return replace(fit, jacobian=curvature)

        centre = self.posterior.split(self.centre)[0]
        found = minimise(
            linearise,
            first.coefficients,
            centre,
            anneal=anneal,
            tolerance=tolerance,
            iterations=iterations,
            stop=self.stop,
        )
        self.local = found.fit.source
        self.iterations += found.iterations
        return found.converged

    def _potential(self) -> float:
        offset = np.concatenate([self.local.coefficients, self.noise]) - self.centre
        return self.posterior.misfit_and_slopes(self.local.linear.value, self.noise)[0] + offset @ offset / 2
