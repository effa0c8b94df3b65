"""The priors of unknown functions, from their exact covariance on the grid."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy import special

from pdeinfer.posterior.prior.matern import Matern
from pdeinfer.problem.statement import Distribution, Unknown


def covariance(points, length, nu, angle=0.0, periodic=(), level=0):
    axes = "xyz"[: points.shape[1]]
    prior = Distribution("Matern", {"mean": 0, "sd": 2.0, "length": length, "angle": angle, "nu": nu}, "")
    field = Matern.of(
        Unknown("m", prior, axes=tuple(axes)), np.tile([0.0, 1.0], (len(axes), 1)), set(periodic), {}, level
    )
    root = field.vjp(None, field.stencil(points).matrix.toarray())
    return root @ root.T


def matern(offsets, nu):
    distance = np.sqrt(2 * nu) * np.linalg.norm(offsets, axis=-1) + 1e-9
    return 4 * 2 ** (1 - nu) / special.gamma(nu) * distance**nu * special.kv(nu, distance)


@settings(max_examples=12)
@given(length=st.floats(0.03, 5), nu=st.sampled_from([1.5, 2.5, 4.0]))
def test_covariance_on_an_interval_holds_up_to_its_ends(length, nu):
    points = np.linspace(0, 1, 37)[:, None]
    exact = matern((points[:, None] - points) / length, nu)
    assert covariance(points, (length,), nu) == pytest.approx(exact, abs=0.05)


@pytest.mark.parametrize(("length", "angle"), [((0.3, 0.3), 0.0), ((0.8, 0.2), 0.6)])
def test_anisotropic_covariance_holds_in_the_corners(length, angle):
    points = np.indices((6, 6)).reshape(2, -1).T / 5
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    exact = matern((points[:, None] - points) @ turn / length, 1.5)
    assert covariance(points, length, 1.5, angle) == pytest.approx(exact, abs=0.05)


def test_a_periodic_field_is_stationary_across_the_seam():
    points = np.linspace(0, 1, 21)[:, None]
    exact = sum(matern((points[:, None] - points + turns) / 0.1, 1.5) for turns in (-1, 0, 1))
    assert covariance(points, (0.1,), 1.5, periodic="x") == pytest.approx(exact, abs=0.05)


def test_cells_run_along_the_first_axis_first(solved):
    case = solved(
        domain={"x": [0, 3], "y": [0, 2]},
        equations=["lap(u) = c"],
        boundary={"all": "u = 0"},
        unknowns={"c": "Cells(Normal(0, 1), shape=[3, 2])"},
    )
    assert case.values("c", [[0.5, 0.5], [2.5, 0.5], [0, 1.5], [3, 2]], np.arange(6.0)[None])[0] == pytest.approx(
        [0, 2, 3, 5]
    )
