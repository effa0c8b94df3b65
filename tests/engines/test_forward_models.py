"""What every model promises, whatever its kind."""

import jax.numpy as jnp
import numpy as np
import pytest

import pdeinfer
from pdeinfer.posterior.model import Observable

DATA = [{"table": {"x": [0.2, 0.5, 0.8], "value": [0.08, 0.125, 0.08]}, "observe": "u", "noise": 0.005}]
PHYSICS = {"equations": "-k*lap(u) = 1", "boundary": {"all": "u = 0"}}


def parabola(xp):
    return lambda parameters, points: xp.asarray(points["x"] * (1 - points["x"])) / (2 * parameters["k"])


MODELS = {
    "elements": {"model": "elements", **PHYSICS},
    "kernel": {"model": "kernel"},
    "kernel with equations": {"model": "kernel", **PHYSICS},
    "network": {"model": {"kind": "network", "hidden": [5], "weights": "standard"}},
    "black box": {"model": parabola(np)},
    "traced": {"model": parabola(jnp)},
}


@pytest.mark.parametrize("name", MODELS)
def test_any_observable_is_linearized_to_second_order_with_its_adjoint(name):
    problem = pdeinfer.Problem(
        fields=["u"], domain={"x": [0, 1]}, unknowns={"k": "LogNormal(0, 1)"}, data=DATA, **MODELS[name]
    )
    model, rng = pdeinfer.posterior_of(problem).model, np.random.default_rng(0)
    asked = [
        Observable(problem.quantity(text)[0].expression, points)
        for text, points in (("k*exp(u)", np.array([[0.1], [0.65]])), ("u^2", np.array([[0.4]])))
    ]
    latent, direction = 0.3 * rng.standard_normal((2, model.size))
    linear, weights = model.linearize(latent, asked), rng.standard_normal(3)
    change = linear.jvp(direction[None])[0]
    steps = np.array([0.02, 0.01])
    moved = model.observe(latent + np.outer(steps, direction), asked) - linear.value - np.outer(steps, change)
    assert np.divide(*np.linalg.norm(moved, axis=1)) == pytest.approx(4, rel=0.1)
    assert linear.vjp(weights[None])[0] @ direction == pytest.approx(weights @ change)
