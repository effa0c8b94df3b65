import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy.sparse import coo_array

from pdeinfer.linalg.banded import Banded
from pdeinfer.linalg.dissection import dissect
from pdeinfer.linalg.multifrontal import Multifrontal
from pdeinfer.linalg.storage import Stages
from pdeinfer.models.elements.discretisation.esdirk import EsdirkScheme
from pdeinfer.models.elements.discretisation.spaces import BoxSpace
from pdeinfer.models.elements.solvers import forward, stepping
from pdeinfer.models.elements.solvers.newton import DampedNewton
from pdeinfer.problem.statement import Axis


@settings(max_examples=25)
@given(
    shape=st.lists(st.integers(1, 6), min_size=1, max_size=3),
    order=st.integers(1, 2),
    periodic=st.booleans(),
    lanes=st.sampled_from([1, 8]),
    transposed=st.booleans(),
    banded=st.booleans(),
    symmetric=st.booleans(),
)
def test_a_sweep_solves_the_system_of_all_stages(shape, order, periodic, lanes, transposed, banded, symmetric):
    axes = [Axis(name, 0, 1, periodic) for name in "xyz"[: len(shape)]]
    box = BoxSpace(axes, [np.linspace(0, 1, count + 1) for count in shape], 1 if len(shape) == 3 else order)
    storage = Banded(box.nodes) if banded else Multifrontal(box.nodes, box.places)
    rng, timeline = np.random.default_rng(0), EsdirkScheme(np.array([0, 1.0, 3.0]), np.array([True, False]))
    rows, columns = (each.ravel() for each in np.broadcast_arrays(box.nodes[:, None], box.nodes[..., None]))
    dense, stored = np.zeros((2, box.size, box.size)), np.zeros((2, storage.size, 1, 1))
    dense[:, rows, columns] = rng.uniform(-1, 1, (2, len(rows))) + 30 * (rows == columns)
    dense += symmetric * dense.swapaxes(1, 2)
    stored[:, storage.positions(rows, columns), 0, 0] = dense[:, rows, columns]
    right = rng.standard_normal((timeline.size, box.size, lanes))

    coupling = Stages(timeline.shifts, timeline.history, timeline.influence)
    solution = storage.sweeper(lambda stages: tuple(stored.copy()), coupling, False)(right.copy(), transposed)

    (stiffness, mass), rates = dense, timeline.differentiation.toarray()
    if transposed:
        stiffness, mass, rates = stiffness.T, mass.T, rates.T
    assert stiffness @ solution + mass @ np.tensordot(rates, solution, 1) == pytest.approx(right, abs=1e-9)


@pytest.mark.parametrize("asymmetry", [0, 1e-9])
@pytest.mark.parametrize("columns", [1, 3, 8])
def test_wide_fronts_are_factored_by_half_only_if_they_are_symmetric(asymmetry, columns):
    box = BoxSpace([Axis(name, 0, 1) for name in "xyz"], [np.linspace(0, 1, 8)] * 3, 2)
    storage, rng = Multifrontal(box.nodes, box.places), np.random.default_rng(0)
    rows, others = storage.pattern.tocoo().coords
    values = np.cos(rows + others) + 60.0 * (rows == others) * (-1) ** rows + asymmetry * rng.random(len(rows))
    right = rng.standard_normal((box.size, columns))
    solution = storage.factor_unchecked(values)(right[None].copy())[0]
    assert storage.widest > 300
    assert coo_array((values, (rows, others))) @ solution == pytest.approx(right, abs=1e-12)


def test_the_compiled_march_agrees_with_numpy_on_every_operation(solved, monkeypatch):
    source = (
        "u^1.5 + u^3 - exp(u)/log(2 + u) + sqrt(u)*sin(u)*cos(u) - tanh(u) + abs(u - 1.2) + min(u, 1.1) - max(u, 1.3)"
        " + where(u < 1.2, u, 1.2) + where(u <= 1.1, 1.1, u) + where(u >= 1.25, 1.25, -(-u))"
    )
    keys = dict(
        domain={"x": [0, 1], "t": [0, 0.2]},
        equations=[f"dt(u) = k*lap(u) + ({source})/10"],
        boundary={"left": "u = 1 + t", "right": "dn(u) = u*t"},
        initial=["u = 1 + x/2"],
        unknowns={"k": "LogNormal(0, 1)"},
        model={"refine": False},
    )
    points, latents = [[0.3, 0.1], [0.9, 0.2]], np.linspace(-1, 1, 11)[:, None]
    with monkeypatch.context() as patched:
        patched.setattr(DampedNewton, "root", None)  # so that nothing falls back
        compiled = solved(**keys).values("u", points, latents)
    for module in (forward, stepping):
        monkeypatch.setattr(module, "can_march", lambda system: False)
    assert compiled == pytest.approx(solved(**keys).values("u", points, latents), rel=1e-8)


def test_the_stages_of_a_step_share_one_matrix():
    timeline = EsdirkScheme(np.array([0, 0.1, 0.2, 0.3, 0.7]), np.array([True, False, False, False]))
    assert len(set(timeline.shifts)) == 2
    assert timeline.shifts == pytest.approx(timeline.differentiation.diagonal(), rel=1e-13)


def test_a_bent_bar_is_first_cut_across_and_not_along():
    box = BoxSpace([Axis("x", 0, 20, False), Axis("y", 0, 20, False)], [np.arange(21.0)] * 2, 2)
    bent = (box.places < 3).any(axis=1)
    tree = dissect(np.unique(box.nodes[bent], return_inverse=True)[1], box.places[bent])
    assert tree.pivots[-1] == 7  # the nodes across three quadratic cells


@pytest.mark.parametrize("weak", [0, 1e-17])
@pytest.mark.parametrize("cubic", [0, 1])
def test_equations_that_need_pivoting_are_solved_also_by_the_march(solved, weak, cubic):
    """Each equation holds almost none of the field that it is listed for. u = k t cos(pi x) and v = t solve them."""
    case = solved(
        fields=["u", "v"],
        domain={"x": [0, 1], "t": [0, 1]},
        equations=[
            f"{weak}*u + v{' + v^3 - t^3' * cubic} = t + {weak}*k*t*cos(pi*x)",
            "dt(v) - 1 + u = k*t*cos(pi*x)",
        ],
        initial=["v = 0"],
        unknowns={"k": "Normal(1, 1)"},
        model={"refine": False, "cells": 16, "order": 3},
    )
    latents = np.linspace(-2, 2, 11)[:, None]
    assert case.values("u", [[0.25, 0.5]], latents) == pytest.approx((1 + latents) * 0.5**1.5, abs=1e-4)


def test_the_march_is_not_misled_by_a_step_that_a_tiny_pivot_has_swallowed(solved):
    """Without pivoting, the step in u can round to zero, and u would stay at its guess."""
    case = solved(
        fields=["u", "v"],
        domain={"t": [0, 1]},
        equations=["2^(-100)*u + v = k*t", "dt(v) + u + u^3 = 2 + t"],
        initial=["v = 0"],
        unknowns={"k": "LogNormal(0, 1)"},
        model={"refine": False},
    )
    values = [case.values("u + u^3 + k", [[0.5]], np.array([[z]])).item() for z in np.linspace(-1, 1, 7)]
    assert values == pytest.approx([2.5] * 7, abs=1e-3)
