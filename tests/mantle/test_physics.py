from functools import cache

import assess
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings, strategies as st
from scipy import integrate, stats

import pdeinfer
from pdeinfer.mantle import MantleModel
from pdeinfer.models.mantle import structure
from pdeinfer.models.mantle.physics import Physics
from pdeinfer.posterior.model import Observable
from pdeinfer.posterior.taylor import taylor_test
from pdeinfer.symbolic.expression import Field

COARSE = {"weak": {"width": 160, "core": 40}, "mesh": {"finest": 44, "plates": 88, "coarsest": 710}}
EQUATOR = {"section": {"start": [0, 0], "pole": [0, 90]}}
SECONDS_A_YEAR = 365.25 * 86400


@cache
def idealised():
    return MantleModel(pdeinfer.Problem(mantle={"idealised": {"length": 24, "trenches": 14}, **COARSE}).statement)


@given(st.floats(-150, 250), st.floats(1, 100), st.floats(1, 80))
def test_a_slab_is_a_half_space_that_has_diffused(below, age, spread):
    def source(depth):
        return structure.half_space(depth, age) * stats.norm.pdf(below, depth, spread)

    expected = integrate.quad(source, max(below - 8 * spread, 0), max(below + 8 * spread, 0))[0]
    assert structure.sunken_half_space(below, age, spread) == pytest.approx(expected, abs=1e-6)


@settings(max_examples=15)
@given(st.integers(0, 1000))
def test_the_law_is_the_documented_formula(seed):
    model, rng = idealised(), np.random.default_rng(seed)
    p = dict(zip(model.earth.parameters, model.symbols.parameters(rng.uniform(-2, 2, (1, model.size)))[0], strict=True))
    medium = model.flow.medium
    rate, upper = 10 ** rng.uniform(-18, -12, medium.depth.shape), medium.depth < 660
    n, energy = np.where(upper, p["n"], 1), 1e3 * np.where(upper, p["E"], p["E_lower"])
    arrhenius = np.exp(energy / (n * 8.314462618) * (1 / medium.temperature - 1 / 1673))
    creep = np.where(upper, p["mu_upper"], p["mu_lower"]) * arrhenius * (rate / 1e-15) ** (1 / n - 1)
    factor = np.array([p[f"w_{zone}"] for zone in model.earth.zones])[medium.zone]
    w = 1 - (1 - factor) * np.exp(-(medium.gap**2) / (2 * 60**2))
    expected = 1e18 + np.minimum(1e6 * p["tau_yield"] / (2 * rate), w * np.minimum(1e24, creep))
    assert Physics(medium, p).viscosity(rate).value == pytest.approx(expected, rel=1e-9)


def test_a_uniform_mantle_flows_as_the_exact_solution_does_in_physical_units(on_planet, tmp_path):
    """1% in wave speed is 0.2% in density."""
    depth, lat, lon = np.linspace(0, 2891, 40), np.array([-90.0, 0, 90]), np.arange(0, 360.0, 0.5)
    pattern = (1 - depth / 6371)[:, None, None] ** 2 * np.cos(np.radians(2 * lon)) * np.ones((3, 1))
    xr.DataArray(pattern, {"depth": depth, "lat": lat, "lon": lon}, name="dlnvs").to_netcdf(tmp_path / "deep.nc")
    xr.DataArray(np.full((3, 720), 60.0), {"lat": lat, "lon": lon}, name="age").to_netcdf(tmp_path / "age.nc")
    keys = {"tomography": {"file": str(tmp_path / "deep.nc"), "unit": "%", "below": 0}, "age": str(tmp_path / "age.nc")}
    keys |= {"weak": {"width": 400, "core": 200, "each_boundary": False}, "mesh": {"finest": 180, "plates": 180}}
    uniform = dict.fromkeys(("w_ridges", "w_trenches", "w_faults", "n"), 1) | {"tau_yield": 1e6}
    uniform |= dict.fromkeys(("E", "E_lower", "slab_buoyancy"), 1e-9) | {"mu_upper": 1e22, "mu_lower": 1e22}
    model = MantleModel(on_planet(EQUATOR | keys | {"plates": None}, constants=uniform).statement)
    angles = np.array([[10.0], [50], [100], [200]])
    asked = [Observable(Field(name), angles) for name in ("v", "topography", "viscosity_lower_mantle")]
    velocity, topography, viscosity = (each[0] for each in model.observe_each(np.zeros((1, 0)), asked))
    exact = assess.CylindricalStokesSolutionSmoothFreeSlip(2, 2, Rp=1, Rm=3480 / 6371)
    stress, turn = 0.002 * 3300 * 9.81 * 6371e3, np.radians(angles[:, 0])
    assert velocity == pytest.approx(
        np.vectorize(exact.u_phi)(1.0, turn) * stress * 6371e6 / 1e22 * SECONDS_A_YEAR, rel=0.01
    )
    lifting = -np.vectorize(exact.radial_stress)(1 - 250 / 6371, turn) * stress
    assert topography == pytest.approx(lifting / (1e3 * (3300 - 1030) * 9.81), rel=0.02)
    assert viscosity == pytest.approx(1.0001e22)


def test_the_zones_dissipate_part_of_the_work_of_buoyancy():
    model = idealised()
    solved, stokes = model.solved(np.zeros(model.size)), model.flow.stokes
    flow, read = (
        solved.solution.flow,
        {name: np.exp(solved.readings[at]) for name, at in model.layout.slices.items() if "diss" in name},
    )
    work = 1e6 * stokes.integrate(np.vecdot(solved.physics.force, flow.velocity))
    assert 1e6 * stokes.integrate(4 * solved.solution.viscosity * flow.strain_rate_invariant**2) == pytest.approx(
        work, rel=1e-4
    )
    assert 0.05 * work < sum(read.values()) < work


def every_reading(points, zone):
    """A table for each, with errors of about the size of its changes."""
    sds = {"topography": 0.1, "log10(strain_rate*second)": 0.1, f"shear_{zone}": 3, f"normal_{zone}*n": 10}
    sds |= {f"log(dissipation_{zone}/power)": 0.3, "log(viscosity_upper_mantle/mu_lower)": 0.3}
    rows = pd.DataFrame(points).assign(value=0.0)
    return [{"table": rows, "name": f"t{k}", "observe": each, "noise": sd} for k, (each, sd) in enumerate(sds.items())]


@pytest.mark.parametrize("dim", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_gradients_pass_taylor_tests_through_yielding(on_planet, dim):
    unknowns = {"tau_yield": "LogNormal(median=15, factor=1.3)", "slab_buoyancy": "LogNormal(median=1, factor=1.2)"}
    unknowns |= {"E_lower": "LogNormal(median=175, factor=1.2)"}
    if dim == 2:
        keys = {
            "section": {"start": [-20, 0], "towards": [140, 0]},
            "mesh": {"finest": 90, "plates": 180, "coarsest": 730},
        }
        keys |= {"weak": {"width": 240, "core": 80}}
        data, power = every_reading({"angle": [20.0, 138]}, "trench_a_b"), "1 W/m"
    else:
        keys = {"mesh": {"finest": 1300, "coarsest": 2600}, "weak": {"depth": 300}}
        data, power = every_reading({"lon": [10.0, 125], "lat": [5.0, 40]}, "trenches"), "1 W"
        unknowns["tau_yield"] = "LogNormal(median=3, factor=1.3)"
    problem = on_planet(keys, unknowns=unknowns, constants={"second": "1 s", "power": power}, data=data)
    posterior = pdeinfer.posterior_of(problem)
    latent = np.zeros(posterior.size)
    solved = posterior.model.solved(posterior.split(latent)[0])
    assert (solved.physics.regimes(solved.solution.flow.strain_rate_invariant).yielding > 0.5).mean() > 0.005
    assert [check for check in taylor_test(posterior, latent) if not check.passed] == []


def test_motions_are_referred_to_the_fixed_plate(on_planet, planet):
    plates = {"poles": str(planet / "poles.csv"), "outlines": str(planet / "outlines.csv"), "fixed": "b"}
    keys = {
        "plates": plates,
        "mesh": {"finest": 90, "plates": 180, "coarsest": 730},
        "weak": {"width": 240, "core": 80},
    }
    statement = on_planet(EQUATOR | keys).statement
    assert statement.tables[0].value == pytest.approx(6371 * np.radians([0.5, -0.2]))
    model = MantleModel(statement)
    own = model.observe_each(np.zeros((1, model.size)), [Observable(Field("v"), np.linspace(132, 228, 500)[:, None])])[
        0
    ]
    towards_trench = model.observe(np.zeros((1, model.size)))[0, 0]
    assert abs(own.mean()) < 0.005 * towards_trench


def test_no_cell_at_the_globes_surface_is_softer_than_its_zone_makes_it(on_planet):
    """However young the sea floor. Softer cells overturn, with speeds of 800 mm/yr at the East Pacific Rise."""
    model = MantleModel(on_planet({"mesh": {"finest": 1300, "coarsest": 2600}}).statement)
    values = dict(zip(model.earth.parameters, model.symbols.parameters(np.zeros((1, model.size)))[0], strict=True))
    viscosity = Physics(model.flow.medium, values).viscosity(np.full(model.flow.medium.depth.shape, 1e-15)).value
    assert viscosity[model.flow.stokes.mesh.touches("outer")].min() >= 1e24 * values["w_ridges"]
