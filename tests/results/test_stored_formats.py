"""Results that earlier releases saved must open, and predict the fields that they hold.

Running this file adds the samples that are missing for the current format. Those that were released never change.
"""

from pathlib import Path

import numpy as np
import pytest

import pdeinfer
from pdeinfer.results.summary import FORMAT

STORED = Path(__file__).with_name("stored")
KINDS = ("elements", "kernel", "network")


@pytest.mark.parametrize("kind", KINDS)
def test_format_1_opens_and_predicts(kind):
    result = pdeinfer.load_result(STORED / f"{kind}-1.nc")
    np.testing.assert_allclose(result.predict("u"), result.tree["posterior"]["u"], atol=1e-5)
    assert np.ptp(result.tree["posterior"]["u"].values) > 0.1
    assert "could not be drawn" not in result.report()


def parabola(parameters, points):
    return parameters["q"] * points["x"] * (1 - points["x"]) / (2 * parameters["k"])


@pytest.mark.parametrize(
    ("name", "function", "rtol"),
    [("external", parabola, 1e-9), ("kernel-equations", None, 0.01), ("network-equations", None, 0.02)],
)
def test_format_1_solves_again_under_another_constant(name, function, rtol):
    """Each was fitted with -k u'' = q = 1."""
    result = pdeinfer.load_result(STORED / f"{name}-1.nc", function)
    drawn = result.predict("k*u", x=[0.3], constants={"q": 2})
    np.testing.assert_allclose(drawn, 0.3 * 0.7, rtol=rtol)
    np.testing.assert_allclose(result.predict("u"), result.tree["posterior"]["u"].sel(draw=drawn["draw"]), atol=1e-5)


def test_format_1_of_the_mantle_opens_and_predicts():
    result = pdeinfer.load_result(STORED / "mantle-1.nc")
    np.testing.assert_allclose(result.predict("v"), result.tree["posterior"]["v"], rtol=1e-5, atol=1e-5)
    assert "could not be drawn" not in result.report()


def sample(kind):
    data = [{"table": {"x": [0.2, 0.5, 0.8], "value": [0.2, 0.3, 0.1]}, "observe": "u", "noise": 0.005}]
    physics = {"equations": "-k*lap(u) = exp(m)", "boundary": {"all": "u = 0"}}
    physics["unknowns"] = {"k": "LogNormal(0, 1)", "m": "Matern(mean=0, sd=0.5, length=0.5)"}
    model = {"kind": kind} | ({"hidden": [8, 8]} if kind == "network" else {})
    keys = physics if kind == "elements" else {}
    return pdeinfer.Problem(fields=["u"], domain={"x": [0, 1]}, data=data, model=model, engine="map", **keys)


if __name__ == "__main__":
    STORED.mkdir(exist_ok=True)
    for kind in KINDS:
        if not (path := STORED / f"{kind}-{FORMAT}.nc").exists():
            pdeinfer.infer(sample(kind)).tree.to_netcdf(path, engine="h5netcdf")
