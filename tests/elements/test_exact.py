"""Known solutions, at the resolution that the model chooses for itself."""

import numpy as np
import pytest
from scipy import special

ROD = dict(domain={"x": [0, 1], "t": [0, 1]}, initial=["u = 0"])


def held_out(**columns):
    count = len(next(iter(columns.values())))
    return [{"table": columns | {"value": np.zeros(count), "sd": np.ones(count)}, "observe": "u", "holdout": True}]


def test_theis_solution_over_four_decades_and_its_recovery(solved):
    times = np.geomspace(1e-2, 1e2, 30)
    case = solved(
        domain={"r": [1e-3, "inf"], "t": [0, 100]},
        equations=["dt(u) = 25*lap(u)"],
        initial=["u = 0"],
        boundary={"inner": "r*dr(u) = where(t < 20, -2, 0)", "outer": "u = 0"},
        data=held_out(r=np.ones(30), t=times),
    )
    exact = special.exp1(0.01 / times) - special.exp1(0.01 / np.maximum(times - 20, 1e-9))
    assert case.values("u", np.column_stack([np.ones(30), times])) == pytest.approx(exact, abs=2e-3)
    assert case.model.describe()["cut-off in r"] > 200  # the first cut-off, near 64, lies within the cone


def test_front_at_a_high_peclet_number(solved):
    times = np.linspace(0.7, 1.3, 13)
    case = solved(
        domain={"x": [0, "inf"], "t": [0, 1.3]},
        equations=["dt(u) + dx(u) = lap(u)/400"],
        initial=["u = 0"],
        boundary={"left": "u = 1", "right": "dn(u) = 0"},
        data=held_out(x=np.ones(13), t=times),
    )
    behind, ahead = ((1 + sign * times) * 10 / np.sqrt(times) for sign in (-1, 1))
    exact = (special.erfc(behind) + np.exp(400 - ahead**2) * special.erfcx(ahead)) / 2
    assert case.values("u", np.column_stack([np.ones(13), times])) == pytest.approx(exact, abs=5e-4)


def test_a_boundary_with_its_own_state_conserves_what_it_holds_on_one_cell(solved):
    case = solved(
        domain={"x": [0, 1], "t": [0, 30]},
        equations=["dt(u) = lap(u)"],
        initial=["u = where(x > 0.5, 1, 0)", {"on": "left", "set": "u = 2"}],
        boundary={"left": "3*dt(u) + dn(u) = 0", "right": "dn(u) = 0"},
        model={"cells": 2, "order": 1, "refine": False},
    )
    assert case.values("u", [[0, 0], [0.1, 0], [0.9, 0], [0.3, 30]]) == pytest.approx([2, 0, 1, 6.5 / 4], abs=1e-6)


def test_sources_that_switch_put_in_exactly_their_amount(solved):
    case = solved(
        **ROD,
        equations=["dt(u) = 100*lap(u) + where(mod(t, 0.3) < on, 1, 0) + where(t > 0.77, 2, 0)"],
        constants={"on": 0.01},
        boundary={"all": "dn(u) = 0"},
    )
    assert case.values("u", [[0.5, 0.2], [0.5, 1]]) == pytest.approx([0.01, 0.04 + 0.46], abs=1e-8)
    assert case.values("u", [0.5, 0.2], constants={"on": 0.123}) == pytest.approx(0.123, abs=1e-8)


def test_inputs_as_boundary_series_coefficient_and_first_profile(solved):
    case = solved(
        domain={"x": [0, 1], "t": [0, 1]},
        equations=["capacity*dt(u) = 1000*lap(u)"],
        initial=["u = profile"],
        boundary={"left": "1000*dn(u) = series", "right": "dn(u) = 0"},
        inputs={
            "capacity": {"table": {"x": [0, 1], "value": [1, 3]}},
            "profile": {"table": {"x": [0, 0.5, 1] * 2, "t": [0] * 3 + [1] * 3, "value": [0, 1, 0, 9, 9, 9]}},
            "series": {"table": {"t": [0, 0.31, 0.32, 0.33, 1], "value": [0, 0, 100, 0, 0]}},
        },
    )
    assert case.values("u", [[0.25, 0], [0.2, 0.3], [0.9, 1]]) == pytest.approx([0.5, 0.5, 1], abs=1e-6)


def test_point_sources(solved):
    line = solved(domain={"x": [0, 1]}, equations=["-lap(u) = 2*delta(x - 0.3)"], boundary={"all": "u = 0"})
    assert line.values("u", [0.15, 0.3, 0.9]) == pytest.approx([0.21, 0.42, 0.06])
    green = "-log((x - 0.3)^2 + (y - 0.6)^2)/(4*pi)"
    plane = solved(
        domain={"x": [0, 1], "y": [0, 1]},
        equations=["-lap(u) = delta(x - 0.3, y - 0.6)"],
        boundary={"all": f"u = {green}"},
    )
    assert plane.rms(f"u - ({green})") < 3e-4


@pytest.mark.parametrize(
    ("equation", "middle"),
    [("dx(k*dx(u)) = 0", 0.75), ("k*lap(u) = 0", 0.5), ("div(k*grad(u))/k = 0", 0.75), ("dx(dx(u) - k) = 0", 0.0)],
)
def test_a_jump_inside_a_divergence_differs_from_one_outside(solved, equation, middle):
    case = solved(
        domain={"x": [0, 1]},
        define={"k": "where(x < 0.5, 1, 3)"},
        equations=[equation],
        boundary={"all": "u = x"},
    )
    assert case.values("u", [0.5]) == pytest.approx(middle, abs=1e-9)


def test_a_value_for_each_region_of_a_mesh(solved, cube_mesh):
    case = solved(
        domain={"mesh": cube_mesh("triangle", 4)},
        equations=["div(k*grad(u)) = 0"],
        boundary={"x0": "u = 0", "x1": "u = 1", "all": "dn(u) = 0"},
        unknowns={"k": "Cells(LogNormal(0, 1), regions=all)"},
    )
    latents = np.log([[1, 3], [4, 1]])
    assert case.values("u", [0.5, 0.37], latents)[:, 0] == pytest.approx([0.75, 0.2])
    assert np.isnan(case.values("u", [2, 0.5]))


def test_a_system_without_space(solved):
    case = solved(domain={"t": [0, 5]}, equations=["dt(u) = u*(1 - u)"], initial=["u = 0.1"])
    assert case.rms("u - 1/(1 + 9*exp(-t))") < 5e-5


def test_a_steep_front_of_nonlinear_diffusion(solved):
    """Barenblatt's solution, raised a little so that the diffusivity stays positive."""
    case = solved(
        domain={"x": [0, 6], "t": [1, 3]},
        define={"U": "max(1 - x^2/(6*t^(2/3)), 0)/t^(1/3)"},
        equations=["dt(u) = dx((abs(u) + 1e-4)*dx(u))"],
        initial=["u = U"],
        boundary={"all": "dn(u) = 0"},
        model={"cells": 100, "order": 2, "steps": 4, "refine": False},
    )
    assert case.rms("u - U") < 2e-3


def test_the_laplacian_can_be_read_on_the_axis(solved):
    case = solved(domain={"r": [0, 1]}, equations=["lap(u) = exp(r^2)"], boundary={"outer": "u = 0"})
    assert case.values("lap(u)", [0, 0.5]) == pytest.approx(np.exp([0, 0.25]), rel=2e-3)


@pytest.mark.parametrize("w", [1e-5, 0.02, 3.0])
def test_an_oscillator_of_any_frequency_needs_no_pivoting(solved, monkeypatch, w):
    from pdeinfer.linalg.banded import Banded

    monkeypatch.setattr(Banded, "_pivoted", None)  # which is a thousand times slower
    keys = {"equations": [f"dt(dt(u)) = -{w}^2*u"], "initial": ["u = 0", "dt(u) = 1"], "domain": {"t": [0, 5]}}
    times = np.array([0.7, 2.0, 4.5])
    assert solved(**keys).values("u", times) == pytest.approx(np.sin(w * times) / w, abs=1e-3)
