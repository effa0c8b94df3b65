"""Small models with known posteriors, which offer an engine only the abilities that a test asks for."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pdeinfer.posterior.likelihood.noise import Noise
from pdeinfer.posterior.model import ForwardModel, Linearization, Traits
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.posterior.pytree import PyTree
from pdeinfer.problem.statement import Axis, Distribution, Domain, Statement, Table, Unknown
from pdeinfer.symbolic.expression import Field


class BlackBox(PyTree, ForwardModel):
    """predictions = matrix @ z + bend * (matrix @ z)^2 + squares @ z^2, and NaN where z[0] exceeds `edge`."""

    matrix: np.ndarray
    squares: np.ndarray
    bend: np.ndarray
    edge: np.ndarray
    traits = Traits("toy", differentiable=False)

    @property
    def size(self):
        return self.matrix.shape[1]

    def predict(self, latents, xp=np):
        linear = latents @ self.matrix.T
        values = linear + self.bend * linear**2 + latents**2 @ self.squares.T
        return xp.where(latents[..., :1] > self.edge, np.nan, values)

    def observe(self, latents, observables=None, constants=None):
        if observables is None:
            return self.predict(latents)
        return np.zeros((len(latents), sum(len(each.points) for each in observables)))


class WithAdjoint(BlackBox):
    traits = Traits("toy")

    def linearize(self, latent, observables=None):
        jacobian = (1 + 2 * self.bend * (self.matrix @ latent))[:, None] * self.matrix + 2 * self.squares * latent

        def hessian(weights, metric):
            second = 2 * self.bend * (self.matrix.T * weights) @ self.matrix + 2 * np.diag(weights @ self.squares)
            return lambda vectors: metric(vectors @ jacobian.T) @ jacobian + vectors @ second

        return Linearization(self.predict(latent), lambda v: v @ jacobian.T, lambda w: w @ jacobian, hessian=hessian)


class Traced(WithAdjoint):
    traits = Traits("toy", thread_safe=True)

    def forward(self, latent):
        return self.predict(latent, jnp)


def make_posterior(matrix, observed, sd, *, bend=0.0, squares=None, edge=np.inf, model=WithAdjoint, priors=None):
    """The first latents are named unknowns: a, b and c with standard normal priors, unless `priors` are given."""
    matrix, observed = np.asarray(matrix, float), np.asarray(observed, float)
    rows, size = matrix.shape
    priors = priors or dict.fromkeys("abc"[:size], Distribution("Normal", {"mean": 0.0, "sd": 1.0}, "Normal(0, 1)"))
    noise, sd = ("independent", None) if sd is None else ("known", np.full(rows, sd, float))
    table = Table("y", "u", Field("u"), np.linspace(0, 1, rows)[:, None], observed, noise, sd)
    statement = Statement(
        "toy",
        Domain((Axis("x", 0.0, 1.0),), ()),
        (),
        unknowns=tuple(Unknown(name, prior) for name, prior in priors.items()),
        tables=(table,) if rows else (),
    )
    squares = np.zeros_like(matrix) if squares is None else np.asarray(squares, float)
    return Posterior(statement, model(matrix, squares, np.array(bend), np.array(edge)), Noise.of(statement))


def linear_case(rows, size, sd, *, decay=1.0, seed=0, known=True, **options):
    """A smoothing operator with data from a prior draw; and the exact posterior and evidence, if it is not bent."""
    rng = np.random.default_rng(seed)
    left, _, right = np.linalg.svd(rng.standard_normal((rows, size)), full_matrices=False)
    matrix = left * (1.0 + np.arange(len(right))) ** -decay @ right
    clean = matrix @ rng.standard_normal(size)
    observed = clean + options.get("bend", 0.0) * clean**2 + sd * rng.standard_normal(rows)
    marginal = matrix @ matrix.T + sd**2 * np.eye(rows)
    gain = np.linalg.solve(marginal, matrix).T
    return SimpleNamespace(
        posterior=make_posterior(matrix, observed, sd if known else None, **options),
        matrix=matrix,
        observed=observed,
        mean=gain @ observed,
        sd=np.sqrt(1 - np.sum(gain * matrix.T, axis=1)),
        informed=right,
        informed_sd=(1 + (1.0 + np.arange(len(right))) ** (-2 * decay) / sd**2) ** -0.5,
        log_evidence=-(observed @ np.linalg.solve(marginal, observed) + np.linalg.slogdet(2 * np.pi * marginal)[1]) / 2,
    )


def quadrature(posterior, centre, half_width, points=401):
    """The mean, the sd and the log evidence of a posterior with few latents, on a grid."""
    axes = [np.linspace(c - h, c + h, points) for c, h in zip(centre, half_width, strict=True)]
    grid = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(axes))
    log_density = posterior.log_density(grid)
    weights = np.exp(log_density - log_density.max())
    mean = np.average(grid, axis=0, weights=weights)
    cell = np.prod([(axis[1] - axis[0]) / np.sqrt(2 * np.pi) for axis in axes])
    sd = np.sqrt(np.average((grid - mean) ** 2, axis=0, weights=weights))
    return SimpleNamespace(mean=mean, sd=sd, log_evidence=log_density.max() + np.log(weights.sum() * cell))


@pytest.fixture(scope="session")
def toy():
    assert jax.config.jax_enable_x64
    return SimpleNamespace(
        posterior=make_posterior,
        linear=linear_case,
        quadrature=quadrature,
        BlackBox=BlackBox,
        WithAdjoint=WithAdjoint,
        Traced=Traced,
    )
