"""The default noise model gives honest intervals: on simulated series, and on real ones."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.signal import lfilter

import pdeinfer
from pdeinfer.engines.execution.run import Run
from pdeinfer.inference import fit
from pdeinfer.posterior.likelihood.noise import Noise

pytestmark = pytest.mark.slow


SETS, STEPS = 400, 800


def data_sets(sensors, correlation, sd):
    """The heat equation's slowest mode, of unknown amplitude, above an unknown level. Both have the prior N(0, 1)."""
    x = np.repeat(np.linspace(0, 1, sensors + 2)[1:-1], 500 // sensors)
    t = np.tile(np.linspace(0, 1, 500 // sensors), sensors)
    design = np.stack([np.ones(500), np.exp(-3 * t) * np.sin(np.pi * x)])
    rng = np.random.default_rng(0)
    truths, shocks = rng.standard_normal((SETS, 2)), sd * rng.standard_normal((SETS, sensors, 500 // sensors))
    shocks[..., 1:] *= np.sqrt(1 - correlation**2)
    values = truths @ design + lfilter([1], [1, -correlation], shocks).reshape(SETS, 500)
    return {"x": x, "t": t, "value": t}, design, truths, values


def simulated(sensors, correlation, noise, sd):
    table, design, truths, values = data_sets(sensors, correlation, sd)
    problem = pdeinfer.Problem(fields=["u"], domain={"x": [0, 1], "t": [0, 1]}, data={"table": table, "noise": noise})
    noises = [Noise.of(problem.with_values({"data": value}).statement) for value in values]
    return design, truths, jax.tree.map(lambda *leaves: jnp.stack(leaves), *noises)


@jax.jit
@partial(jax.vmap, in_axes=(None, 0, 0))
def given_noise(design, noise, latent):
    """With the two unknowns integrated out: the negative log density of `latent`, and their means and sds."""
    white = noise.whiten(jnp.vstack([design, noise.observed]), noise.observed, latent)
    precision = white[:2] @ white[:2].T + jnp.eye(2)
    covariance = jnp.linalg.inv(precision)
    mean = covariance @ white[:2] @ white[2]
    squares = jnp.sum((mean @ white[:2] - white[2]) ** 2) + mean @ mean + latent @ latent
    potential = noise.misfit(noise.observed, latent) + (squares + jnp.log(jnp.linalg.det(precision))) / 2
    return potential, mean, jnp.sqrt(jnp.diag(covariance))


def intervals(sensors, correlation, noise, sd=0.02):
    """For each data set and unknown: whether its 90% interval holds the truth, and its width.

    One Metropolis chain for each data set, all in step, is far quicker here than 400 runs of an engine.
    """
    design, truths, noises = simulated(sensors, correlation, noise, sd)
    rng, latent, draws = np.random.default_rng(1), np.zeros((SETS, noises.size)), []
    state = [np.array(each) for each in given_noise(design, noises, latent)]
    for _ in range(STEPS):
        proposal = latent + rng.choice([0.02, 0.08, 0.6], latent.shape) * rng.standard_normal(latent.shape)
        trial = [np.asarray(each) for each in given_noise(design, noises, proposal)]
        taken = rng.exponential(size=SETS) > trial[0] - state[0]
        for old, new in zip([latent, *state], [proposal, *trial], strict=True):
            old[taken] = new[taken]
        draws.append(state[1] + state[2] * rng.standard_normal((4, SETS, 2)))
    low, high = np.quantile(np.concatenate(draws[STEPS // 4 :]), [0.05, 0.95], axis=0)
    return (low < truths) & (truths < high), high - low


@pytest.mark.parametrize("sensors", [1, 5])
def test_intervals_cover_under_correlated_errors(sensors):
    honest, hopeful = (intervals(sensors, 0.9, noise)[0].mean(axis=0) for noise in (None, "independent"))
    print("coverage", honest, "and if independent", hopeful, flush=True)
    assert ((honest >= 0.85) & (honest <= 0.95)).all() and (hopeful < 0.5).all()


def test_the_default_model_and_engine_cover_under_correlated_errors():
    table, _, truths, values = data_sets(5, 0.9, 0.02)
    problem = pdeinfer.Problem(
        fields=["u"],
        equations=["dt(u) = 3/pi^2*lap(u)"],
        initial=["u = level + mode*sin(pi*x)"],
        boundary={"all": "u = level"},
        domain={"x": [0, 1], "t": [0, 1]},
        unknowns={"level": "Normal(0, 1)", "mode": "Normal(0, 1)"},
        data={"table": table},
    )
    covered, trusted = [], []
    for seed, (truth, own) in enumerate(zip(truths, values, strict=True)):
        posterior, draws, checks = fit(problem.with_values({"data": own}), "elements", Run(seed))
        found = posterior.scalars(draws.latents)
        low, high = np.quantile([found["level"].ravel(), found["mode"].ravel()], [0.05, 0.95], axis=1)
        covered.append((low < truth) & (truth < high))
        trusted.append(all(check.passed or check.verdict != "trusted" for check in (*draws.checks, *checks)))
    coverage = np.mean(covered, axis=0)
    print("coverage", coverage, "trusted", np.mean(trusted), flush=True)
    assert ((coverage >= 0.85) & (coverage <= 0.95)).all() and np.mean(trusted) > 0.97


@pytest.mark.parametrize(("sensors", "sd"), [(1, 0.02), (1, 0.0005), (5, 0.02)])
def test_intervals_are_little_wider_under_independent_errors(sensors, sd):
    ratio = np.mean(intervals(sensors, 0.0, None, sd)[1] / intervals(sensors, 0.0, "independent", sd)[1], axis=0)
    print("width ratio", ratio, flush=True)
    assert (ratio < 1.3).all()


def k_of(problem, **keys):
    entry = problem.data[0].model_dump(exclude_unset=True) | keys
    found = pdeinfer.infer(problem.replace(data=entry)).to_dict()
    print(keys, found["unknowns"]["k"])
    assert found["trusted"]
    return found["unknowns"]["k"]


def test_the_wells_of_oude_korendijk_agree(shared):
    problem = pdeinfer.load(shared / "cases" / "oude-korendijk")
    found = [k_of(problem, noise=None, where=where) for where in ({}, {"well": "P30"}, {"well": "P90"})]
    assert all(first["q025"] < second["q975"] for first, second in itertools.permutations(found, 2))
    assert all(each["q975"] / each["q025"] < 2.5 for each in found)


def test_the_interval_at_linz_widens_tenfold(shared, request):
    problem = pdeinfer.load(request.config.rootpath / "examples" / "linz", shared / "data" / "measured")
    assert k_of(problem, noise=None)["sd"] > 10 * k_of(problem, noise="independent")["sd"]
