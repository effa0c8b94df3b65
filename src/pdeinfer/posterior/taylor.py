"""Taylor tests of a model's derivatives, which need nothing but its own predictions."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pdeinfer.errors import InferenceError
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.posterior.refinement import Refinable

_STEPS = 0.1 * 0.5 ** np.arange(14)
_LEAST_RATE = 1.9
_SOLVER_ERROR = 1e-9  # of an iterative solver at its tightest
_ADVICE = "The derivative does not belong to the predictions; check the adjoint and the solver's tolerance."


def taylor_test(posterior: Posterior, latent: np.ndarray | None = None, seed: int = 0) -> list[Check]:
    """Check the tangent, the adjoint, the gradient and, where the model has them, Hessian-vector products.

    Along a random direction, the error of a first-order expansion must fall with the square of the step.

    Args:
        posterior: From `posterior_of`, or a result's own.
        latent: The point of the test; by default a random one near the prior's centre.
        seed: Chooses the point and the direction.
    """
    rng, roughness = np.random.default_rng(seed), 0.0
    if posterior.model.traits.mode_tolerance and isinstance(posterior.model, Refinable):
        posterior = replace(posterior, model=posterior.model.finer("solver") or posterior.model)
        roughness = _SOLVER_ERROR
    latent = 0.3 * rng.standard_normal(posterior.size) if latent is None else np.asarray(latent, float)
    linear, direction = posterior.linearize(latent), rng.standard_normal(posterior.size)
    if not np.isfinite(linear.value).all():
        raise InferenceError("the model fails at the point of the Taylor test; give another `latent` or `seed`")
    along, weights = posterior.split(direction)[0][None], rng.standard_normal((1, len(linear.value)))
    potential, gradient = posterior.potential_and_gradient(latent)
    tangent, adjoint = linear.jvp(along)[0], linear.vjp(weights)[0]
    mismatch = abs(tangent @ weights[0] - adjoint @ along[0]) / (np.linalg.norm(tangent) or 1.0)

    def check(name: str, function: Callable[[np.ndarray], np.ndarray], value: np.ndarray, slope: np.ndarray) -> Check:
        changes = [function(latent + step * direction) - value for step in _STEPS]
        return _rate_check(
            name, np.reshape(changes, (len(_STEPS), -1)), np.ravel(slope), roughness * float(np.linalg.norm(value))
        )

    checks = [
        check("tangent", lambda z: posterior.linearize(z).value, linear.value, tangent),
        Check("adjoint", bool(mismatch < 1e-6), f"w'(Jv) and (J'w)'v differ by {mismatch:.1e} (limit 1e-6)", _ADVICE),
        check("gradient", lambda z: -posterior.log_density(z[None]), np.array(potential), gradient @ direction),
    ]
    if linear.hessian is not None:
        product = linear.hessian(weights[0], np.zeros_like)(along)[0]
        checks.append(check("Hessian product", lambda z: posterior.linearize(z).vjp(weights)[0], adjoint, product))
    return checks


def _rate_check(name: str, changes: np.ndarray, slope: np.ndarray, floor: float) -> Check:
    """A wrong derivative shows at short steps, so the rate is taken at the shortest that rounding leaves clear."""
    errors = np.linalg.norm(changes - _STEPS[:, None] * slope, axis=1)
    clear = np.flatnonzero(errors > 1e-5 * np.linalg.norm(changes, axis=1) + 1e-12 + floor)
    if not np.isfinite(errors[-4:]).all():
        return Check(name, False, "the model fails next to the point of the test", _ADVICE)
    if len(clear) < 3:
        return Check(name, True, "the first-order expansion is exact to rounding")
    last = clear[-3:]
    rate = np.polyfit(np.log(_STEPS[last]), np.log(errors[last]), 1)[0]
    return Check(name, bool(rate > _LEAST_RATE), f"rate {rate:.2f} (needs {_LEAST_RATE})", _ADVICE)
