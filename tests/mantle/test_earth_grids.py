"""Grids of ages, slabs and tomography, as their publishers save them."""

import numpy as np
import pytest
import xarray as xr

from pdeinfer.errors import InputError
from pdeinfer.models.mantle.earth import sphere
from pdeinfer.models.mantle.structure import Structure

LON, LAT, DEPTH = np.arange(0, 360.0, 4), np.arange(-90, 91.0, 4), np.array([100.0, 700, 1500, 2800])
PLACES = sphere.fibonacci_lattice(300)
AGES = 90 + 89.9 * np.sin(np.radians(LON + LAT[:, None] / 7))
LAND = np.broadcast_to(np.abs(LON - 180) > 50, AGES.shape)


def pattern(lon, lat, depth):
    return np.cos(np.radians(lat)) * np.sin(np.radians(lon)) * (1 + depth / 1000)


ANOMALY = pattern(LON, LAT[:, None], DEPTH[:, None, None])


@pytest.fixture
def read(tmp_path, on_planet):
    """The Earth with this grid under `key`. `level` is the levels' name, values and attributes."""

    def read(key, values, attrs, level=("depth", DEPTH, {}), **keys):
        coordinates = [level] * (values.ndim - 2) + [("lat", LAT), ("lon", LON)]
        xr.DataArray(values, coordinates, name="z", attrs=attrs).to_netcdf(tmp_path / "grid.nc")
        return on_planet({key: {"file": str(tmp_path / "grid.nc")} | keys}).statement.earth

    return read


@pytest.mark.parametrize(
    ("names", "lon", "level", "unit", "order"),
    [
        (("depth", "lat", "lon"), np.arange(-180, 181.0), DEPTH, "", (0, 1, 2)),
        (("Z", "Y", "X"), np.arange(0.5, 360), -1000 * DEPTH, "meters", (2, 1, 0)),
        (("radius", "Latitude", "Longitude"), np.arange(359.0, -1, -1), 6371 - DEPTH, "Kilometers", (1, 0, 2)),
    ],
)
def test_a_grid_reads_the_same_however_it_is_saved(tmp_path, on_planet, names, lon, level, unit, order):
    lat = np.arange(90.0, -91, -1)
    coordinates = [(names[0], level, {"units": unit}), (names[1], lat), (names[2], lon)]
    saved = xr.DataArray(pattern(lon, lat[:, None], DEPTH[:, None, None]), coordinates, attrs={"units": "%"})
    saved.rename("anything").transpose(*(names[k] for k in order)).to_netcdf(tmp_path / "grid.nc")
    grid = on_planet({"tomography": str(tmp_path / "grid.nc")}).statement.earth.tomography
    at = np.linspace(100, 2800, len(PLACES))
    assert grid.at(PLACES, at) == pytest.approx(pattern(*sphere.lon_lat(PLACES).T, at), abs=1e-3)


@pytest.mark.parametrize(
    ("scale", "attrs", "keys"),
    [
        (1, {}, {"unit": "Percent"}),
        (1, {"units": "unknown"}, {"unit": "%"}),
        (0.01, {"units": "1"}, {}),
        (0.01, {}, {"unit": "fraction"}),
        (10, {"units": "permille"}, {}),
        (1, {"units": "%"}, {"level": ("depth", 1000 * DEPTH, {}), "depth_unit": "m"}),
    ],
)
def test_anomalies_are_read_in_their_stated_unit(read, scale, attrs, keys):
    assert np.abs(read("tomography", scale * ANOMALY, attrs, **keys).tomography.values[..., :-1] - ANOMALY).max() < 1e-5


@pytest.mark.parametrize(
    ("scale", "attrs", "keys", "message"),
    [
        (1, {}, {}, "key unit: the file gives none"),
        (1, {"units": "%"}, {"unit": "procent"}, "there is no unit 'procent'"),
        (1, {"units": "km/s"}, {}, "units do not match"),
        (1, {"units": "1"}, {}, "380 % are impossible"),
        (0.01, {"units": "%"}, {}, "too small"),
        (1, {"units": "%"}, {"level": ("depth", 1000 * DEPTH, {})}, "depth_unit"),
        (1, {"units": "%"}, {"level": ("depth", 2 * DEPTH, {})}, "depth_unit"),
        (1, {"units": "%"}, {"level": ("depth", DEPTH, {"units": "m"})}, "spans the depths 0.1 to 2.8 km"),
        (1, {"units": "%"}, {"level": ("depth", DEPTH / 2, {})}, "to 1400 km, but is used from 660 to 2891"),
        (1, {"units": "%"}, {"level": ("depth", 2000 + DEPTH / 4, {})}, "spans the depths 2025"),
        (np.array([1, 1, np.nan, np.nan])[:, None, None], {"units": "%"}, {}, "spans the depths 100 to 700"),
    ],
)
def test_no_unit_is_guessed_and_no_model_is_stretched(read, scale, attrs, keys, message):
    with pytest.raises(InputError, match=f"tomography.*{message}"):
        read("tomography", scale * ANOMALY, attrs, **keys)


def test_a_shallow_model_is_used_only_where_asked(read):
    earth = read("tomography", ANOMALY, {"units": "%"}, ("depth", DEPTH / 4, {}), below=200, above=700)
    deep = Structure(earth).deficit(np.outer(6371 - np.array([100, 500, 900]), [0, 1, 0])).deep
    assert deep[0] == deep[2] == 0 < deep[1]


@pytest.mark.parametrize("flag", [-1, -999, 32767, 9.96921e36, -1e300])
@pytest.mark.parametrize(
    ("key", "scale", "attrs"),
    [("age", 1, {}), ("age", 1000, {"units": "kyr"}), ("slabs", 1, {}), ("slabs", 1000, {"units": "metres"})],
)
def test_impossible_values_are_gaps(read, flag, key, scale, attrs):
    earth = read(key, np.where(LAND, flag, AGES) * scale, attrs)
    values = (earth.age if key == "age" else earth.slabs[0]).values[:, :-1]
    np.testing.assert_allclose(values, np.where(LAND, np.nan, AGES), rtol=1e-6)


def test_packed_heights_of_a_slab_with_a_scale_in_text(read):
    packed = np.where(LAND, -32767, np.rint(-10 * AGES)).astype(np.int16)
    values = read("slabs", packed, {"scale_factor": "0.1f"}).slabs[0].values[:, :-1]
    np.testing.assert_allclose(values, np.where(LAND, np.nan, AGES), atol=0.051)


@pytest.mark.parametrize("flag", [0, 255, 999])
def test_a_flag_that_could_be_an_age_is_asked_about(read, flag):
    ages = np.where(LAND, flag, AGES)
    with pytest.raises(InputError, match=rf"age.*missing = \[{flag}\]"):
        read("age", ages, {})
    assert np.array_equal(np.isnan(read("age", ages, {}, missing=flag).age.values[:, :-1]), LAND)


def test_unmarked_metres_are_refused_for_slabs(read):
    with pytest.raises(InputError, match=r"slabs.*impossible"):
        read("slabs", 1000 * AGES, {})
    np.testing.assert_allclose(read("slabs", 1000 * AGES, {}, unit="m").slabs[0].values[:, :-1], AGES, rtol=1e-6)
