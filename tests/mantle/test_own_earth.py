"""What users bring: their constants, grids of temperature and density, a regional box, and sizes by zone."""

import assess
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.special import erfc

import pdeinfer
from pdeinfer.errors import InputError
from pdeinfer.mantle import MantleModel
from pdeinfer.models.mantle.earth import sphere
from pdeinfer.models.mantle.physics import Physics
from pdeinfer.models.mantle.structure import Structure
from pdeinfer.models.registry import plots
from pdeinfer.posterior.model import Observable
from pdeinfer.symbolic.expression import Field

COARSE = {"weak": {"width": 160, "core": 40}, "mesh": {"finest": 44, "plates": 88, "coarsest": 710}}
BOX = {"box": {"lon": [95, 145], "lat": [-15, 15]}, "mesh": {"finest": 480, "coarsest": 1000}}
DEPTH, LAT, LON = np.linspace(0, 2891, 120), np.array([-90.0, 0, 90]), np.arange(0, 360.0, 0.5)


def idealised(**keys):
    return MantleModel(pdeinfer.Problem(mantle={"idealised": {"length": 24, "trenches": 14}} | COARSE | keys).statement)


def read(model, name, *points):
    return model.observe(np.zeros((1, model.size)), [Observable(Field(name), np.reshape(points, (len(points), -1)))])[0]


def saved(path, values, unit):
    coordinates = {"depth": DEPTH, "lat": LAT, "lon": LON}
    values = np.broadcast_to(values, (len(DEPTH), len(LAT), len(LON)))
    xr.DataArray(values, coordinates, name="z", attrs={"units": unit}).to_netcdf(path)
    return str(path)


def test_every_constant_of_the_law_is_a_key():
    rock = {"least_viscosity": 1e19, "greatest_viscosity": "1e24 poise", "reference_rate": 1e-14, "n_lower": 2}
    rock |= {"surface_temperature": "27 degC", "mantle_temperature": 1600, "transition_depth": 900}
    model = idealised(
        rock=rock | {"diffusivity": "2 mm^2/s", "oldest_age": 40, "expansivity": 3e-5, "density": 3000, "gravity": 9}
    )
    p = dict(zip(model.earth.parameters, model.symbols.parameters(np.zeros((1, model.size)))[0], strict=True))
    medium, physics = model.flow.medium, Physics(model.flow.medium, p)
    inland = np.degrees(np.arctan2(medium.up[..., 1], medium.up[..., 0])) > 22
    deficit, usual = (erfc(medium.depth / (2 * np.sqrt(2 * 31.56 * age))) for age in (40, 60))
    shallow = inland & (medium.depth < 200)
    assert medium.temperature[shallow] == pytest.approx((1600 - 1299.85 * deficit)[shallow])
    weight = 1e3 * 3000 * 3e-5 * 1299.85 * 9 * (deficit - usual)
    assert -np.vecdot(physics.force, medium.up)[shallow] == pytest.approx(weight[shallow], abs=1)
    upper = medium.depth < 900
    n, energy = np.where(upper, 3, 2), 1e3 * np.where(upper, 500, 175)
    creep = np.where(upper, 1e20, 1e22) * np.exp(energy / (n * 8.314462618) * (1 / medium.temperature - 1 / 1600))
    expected = 1e19 + np.minimum(120e6 / 2e-16, physics.w * np.minimum(1e23, creep * 0.01 ** (1 / n - 1)))
    assert physics.viscosity(np.full(n.shape, 1e-16)).value == pytest.approx(expected, rel=1e-9)


def test_temperature_density_and_wave_speed_that_weigh_alike_drive_the_same_flow(tmp_path):
    """1% in wave speed is 6.6 kg/m^3 and 100 K. A density leaves the viscosity as it was."""
    pattern = np.sin(np.radians(15 * LON)) * np.sin(np.pi * DEPTH / 2891)[:, None, None]
    below = {"below": 900}
    speed = {"tomography": below | {"file": saved(tmp_path / "s.nc", pattern, "%")}}
    heat = {"temperature": below | {"file": saved(tmp_path / "t.nc", 1399.85 - 100 * pattern, "degC")}}
    mass = {
        "density": below
        | {"file": saved(tmp_path / "d.nc", 4.5 + DEPTH[:, None, None] / 3000 + 6.6e-3 * pattern, "g/cm^3")}
    }
    plain, by_speed, by_heat, by_both = (read(idealised(**keys), "v", 7, 19) for keys in ({}, speed, heat, heat | mass))
    assert abs(by_speed - plain).max() > 0.05 * abs(plain).max()
    assert by_heat == pytest.approx(by_speed, abs=0.005 * abs(plain).max())
    assert by_both == pytest.approx(by_speed, abs=0.005 * abs(plain).max())
    assert np.array_equal(idealised(**mass).flow.medium.temperature, idealised().flow.medium.temperature)


def test_a_temperature_grid_takes_the_place_of_plates_and_slabs_where_it_has_values(tmp_path, on_planet):
    profile = 1673 - 1400 * erfc(DEPTH / 200)[:, None, None]
    grid = saved(tmp_path / "t.nc", np.where(LON < 200, profile, np.nan), "K")
    structure = Structure(on_planet({"temperature": grid, "age": None}).statement.earth)
    points = sphere.place_at([10, 122, 300], 0) * (6371 - DEPTH[5])
    expected = erfc(DEPTH[5] / np.array([200, 200, 2 * np.sqrt(31.56 * 80)]))
    assert sum(structure.deficit(points)) == pytest.approx(expected, abs=1e-4)


def test_fast_anomalies_fade_near_a_slab_and_slow_ones_stay(tmp_path):
    points = sphere.place_at([15.9, 3], 0)[:, :2] * (6371 - 230)
    for sign, expected in ((1, [0, 1]), (-1, [-1, -1])):
        grid = saved(tmp_path / "s.nc", sign * np.where(LON < 180, 1.0, -1.0), "%")
        structure = Structure(idealised(tomography={"file": grid, "below": 200, "clearance": 300}).earth)
        assert structure.deficit(points).deep * 1400 / 100 == pytest.approx(expected, abs=0.01)


def test_each_zone_has_cells_of_its_own_size():
    model = idealised(mesh=COARSE["mesh"] | {"zones": {"trenches": 11, "ridge": 22}})
    medium, sizes = model.flow.medium, model.flow.stokes.mesh.sizes
    for number, name in enumerate(model.earth.zones):
        widest = sizes[((medium.gap == 0) & (medium.zone == number)).any(axis=1)].max()
        assert 0.5 < widest / {"trench": 11, "ridge": 22, "ends": 44}[name] <= 1


def test_in_3d_a_zone_narrows_with_its_cells(on_planet):
    earth = on_planet({"mesh": {"finest": 640, "zones": {"trenches": 160}}}).statement.earth
    found = Structure(earth).weakness(sphere.place_at([0, 120], 0) * 6370)
    assert [earth.zones[each] for each in found.zone] == ["ridges", "trenches"]
    assert found.core.tolist() == [320, 80] and found.gap.max() < 5


def test_the_search_starts_with_the_finest_zones_widened_and_the_others_as_they_are(on_planet):
    model = MantleModel(on_planet({"mesh": {"finest": 320, "zones": {"trenches": 80}}}).statement)
    assert model.coarser().coarser().coarser() is None
    assert Structure(model.earth, 4).weakness(sphere.place_at([0, 120], 0) * 6370).core.tolist() == [160, 160]


def test_a_uniform_box_flows_as_the_exact_solution_does(on_planet, tmp_path):
    """No flow of the zonal harmonic of degree 3 crosses the parallels at which its slope is zero."""
    wall, lat = np.degrees(np.arcsin(5**-0.5)), np.arange(-90, 91.0)
    sine = np.sin(np.radians(lat))[:, None]
    density = (
        10 * (1 - DEPTH / 6371)[:, None, None] ** 3 * np.sqrt(7 / 16 / np.pi) * (5 * sine**3 - 3 * sine) * [1, 1, 1]
    )
    xr.DataArray(density, {"depth": DEPTH, "lat": lat, "lon": [0.0, 120, 240]}, name="rho").to_netcdf(tmp_path / "d.nc")
    keys = {"box": {"lon": [114, 126], "lat": [-wall, wall]}, "density": str(tmp_path / "d.nc"), "plates": None}
    uniform = {
        "w_ends": 1,
        "w_trenches": 1,
        "n": 1,
        "tau_yield": 1e6,
        "E": 1e-9,
        "E_lower": 1e-9,
        "mu_upper": 1e22,
        "mu_lower": 1e22,
    }
    model = MantleModel(on_planet(keys | {"mesh": {"finest": 340, "coarsest": 340}}, constants=uniform).statement)
    exact = assess.SphericalStokesSolutionSmoothFreeSlip(3, 0, 3, Rp=1, Rm=3480 / 6371)
    southward = np.array([exact.u_theta(1.0, np.radians(90 - each), 0.0) for each in (0, 12, -20)])
    in_mm_a_year = 10 * 9.81 * 6371e3 * 6371e6 / 1e22 * 365.25 * 86400
    north = read(model, "vn", [120, 0], [116, 12], [126, -20], [150, 0])
    assert north == pytest.approx([*(-southward * in_mm_a_year), np.nan], rel=0.03, nan_ok=True)
    model.centre_on(np.zeros(model.size))
    assert plots("mantle", model.statement, model.state(), {})["flow"]().axes[0].get_xlim() == pytest.approx((114, 126))


def test_the_map_of_coupling_gives_each_trench_its_own_factor(on_planet):
    zones = {"north": {"kind": "trench", "lat": [2, 90]}}
    statement, rng = on_planet({"zones": zones}).statement, np.random.default_rng(0)
    draws = {"w_north": 10 ** rng.normal(-2, 0.1, (1, 4000)), "w_trenches": 10 ** rng.normal(-4, 0.5, (1, 4000))}
    state = {"portrait_cells": np.array([[[-180.0, -90], [180, 90]]])}
    maps = [axes for axes in plots("mantle", statement, state, draws)["coupling"]().axes if axes.get_xlim()[1] == 180]
    for axes, expected in zip(maps, [(-2, -4), (0.1, 0.5)], strict=True):
        (lon, lat), values = axes.collections[-1].get_offsets().T, axes.collections[-1].get_array()
        assert np.allclose(lon, 120) and np.allclose(values, np.where(lat > 2, *expected), atol=0.03)


def test_the_plates_of_a_box_are_sampled_inside_it(on_planet):
    statement = on_planet({"box": {"lon": [80, 160], "lat": [-30, 30]}, "mesh": {"finest": 160}}).statement
    plates, (table,) = statement.earth.plates, statement.tables
    assert table.sensor.tolist() == ["a"] * 3 + ["b"] * 3
    lon, lat = sphere.lon_lat(plates.places[plates.motions[0].samples]).T
    assert 82 < lon.min() < lon.max() < 118 and abs(lat).max() < 28


def test_a_box_may_cross_the_date_line_and_refuses_rows_outside(on_planet):
    def table(lon):
        data = [{"table": pd.DataFrame({"lon": lon, "lat": 5.0, "value": 1.0}), "observe": "ve", "noise": 1}]
        return on_planet({"box": {"lon": [110, -150], "lat": [-20, 20]}}, data=data).statement.tables[-1]

    assert table([170.0, -170, 200]).points[:, 0].tolist() == [170, 190, 200]
    with pytest.raises(InputError, match="outside the domain"):
        table([100.0])


@pytest.mark.parametrize(
    ("mantle", "message"),
    [
        ({"box": {"lon": [20, 60], "lat": [0, 30]}}, "box: no plate boundary"),
        ({"box": {"lon": [119, 121], "lat": [0, 30]}}, "at least 5 degrees"),
        (BOX | {"section": {"start": [0, 0], "pole": [0, 90]}}, "either a section or a box"),
        ({"mesh": {"zones": {"trenchs": 80}}}, "did you mean 'trenches'"),
        ({"rock": {"least_viscosity": 1e25}}, "must be below greatest_viscosity"),
        ({"rock": {"gravity": "9 m"}}, "rock.gravity"),
    ],
)
def test_bad_input_is_refused_with_its_cause(on_planet, mantle, message):
    with pytest.raises(InputError, match=message):
        pdeinfer.posterior_of(on_planet(mantle))
