"""A model whose posterior is known exactly, so that results are tested without any engine."""

import types
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from pdeinfer.engines.execution.run import Draws
from pdeinfer.models import registry
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.likelihood.noise import Noise
from pdeinfer.posterior.model import ForwardModel, Traits, observables_of
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.posterior.prior.scalars import Unknowns
from pdeinfer.problem_file import Problem
from pdeinfer.results.result import Result
from pdeinfer.symbolic import calculus
from pdeinfer.symbolic.expression import Field


@dataclass
class Formula(ForwardModel):
    """Each field is the expression defined as `true_<name>`; the latents are the scalar unknowns'."""

    statement: object
    traits = Traits("formula", differentiable=False)
    solves: int = 0

    @property
    def size(self):
        return len(self.statement.unknowns)

    def observe(self, latents, observables=None, constants=None):
        self.solves += len(latents)
        statement = self.statement
        fields = {Field(each.name.removeprefix("true_")): each.expression for each in statement.defined}
        scalars = {name: values[:, None] for name, values in Unknowns.of(statement).values(latents).items()}
        answers = []
        for observable in observables_of(statement.tables) if observables is None else observables:
            coordinates = dict(zip(statement.domain.names, observable.points.T, strict=True))
            symbols = {**statement.constants, **(constants or {}), **scalars, **coordinates}
            value = calculus.evaluate(
                calculus.substitute(observable.expression, fields), lambda leaf, s=symbols: s[leaf.name]
            )
            answers.append(np.broadcast_to(value, (len(latents), len(observable.points))))
        return np.hstack([np.zeros((len(latents), 0)), *answers])

    def describe(self):
        return {"latents": self.size}

    def state(self):
        return {
            "a/b": np.arange(6).reshape(2, 3),
            "flag": np.array(True),
            "empty": np.zeros((0, 2)),
            "word": np.array("hi"),
        }


@pytest.fixture(autouse=True)
def formula_is_a_model(monkeypatch):
    def restore(statement, settings, state):
        for name, array in Formula(statement).state().items():
            np.testing.assert_array_equal(state[name], array)
        return Formula(statement)

    builder, own = registry.builder, types.SimpleNamespace(restore=restore)
    monkeypatch.setattr(registry, "builder", lambda kind: own if kind == "formula" else builder(kind))


def exact_moments(posterior):
    """Of the latents, for predictions that are linear in them and known normal noise."""
    at = posterior.model.observe(np.vstack([np.zeros(posterior.model.size), np.eye(posterior.model.size)]))
    white = posterior.noise.whiten(np.vstack([posterior.noise.observed, at[1:]]) - at[0], at[0], np.zeros(0))
    covariance = np.linalg.inv(np.eye(posterior.model.size) + white[1:] @ white[1:].T)
    return covariance @ white[1:] @ white[0], covariance


def solve_exactly(problem, draws=1000, engine="hmc", checks=None, deadline=np.inf, **more):
    statement = problem.statement
    posterior = Posterior(statement, Formula(statement), Noise.of(statement))
    latents = np.random.default_rng(0).multivariate_normal(*exact_moments(posterior), (4, draws))
    idle = np.random.default_rng(1).standard_normal((4, draws, posterior.noise.size))  # of wholly held-out tables
    latents = np.concatenate([latents, idle], axis=-1)
    made = Draws(engine, latents, [Check("convergence", True, "exact draws")] if checks is None else checks, **more)
    return Result.build(problem, posterior, made, [], seed=3, seconds=1.0, notes=["a note"], deadline=deadline)


def line_problem(rows=20, sd=0.1, stated_sd=None, seed=0, bend=0.0, errors=None, table=(), **keys):
    """u = a + b x on [0, 1], measured where it is 1 + 2 x + bend x^2."""
    x = np.linspace(0, 1, rows)
    errors = np.random.default_rng(seed).standard_normal(rows) if errors is None else errors
    frame = pd.DataFrame({"x": x, "value": 1 + 2 * x + bend * x**2 + sd * errors, "sd": stated_sd or sd})
    defaults = {
        "fields": ["u"],
        "domain": {"x": [0, 1]},
        "constants": {"gain": 1},
        "unknowns": {"a": "Normal(0, 5)", "b": "Normal(0, 5)"},
        "define": {"true_u": "gain*(a + b*x)"},
        "data": [{"table": frame, "observe": "u", **dict(table)}],
    }
    return Problem(**defaults | keys)


@pytest.fixture(scope="session")
def exact():
    return types.SimpleNamespace(solve=solve_exactly, line=line_problem, moments=exact_moments)


@pytest.fixture(scope="session")
def line():
    return solve_exactly(line_problem(title="A line", predict={"sum": "a + b"}))
