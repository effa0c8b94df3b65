import numpy as np
import pytest
import xarray as xr

from pdeinfer.errors import InputError
from pdeinfer.problem.netcdf import open_netcdf, physical_values

NAN = np.nan


@pytest.mark.parametrize(
    ("stored", "attributes", "expected"),
    [
        (np.float32([1, 9.96921e36]), {}, [1, NAN]),
        (np.int16([1, -32767]), {}, [1, NAN]),
        (np.int16([-32767, -1]), {"_FillValue": np.int16(-1)}, [-32767, NAN]),
        (np.int8([1, -127]), {}, [1, -127]),
        (np.float32([1, -999.9]), {"missing_value": -999.9}, [1, NAN]),
        (np.float32([0.1, 0.3, 0.4]), {"valid_range": [0.1, 0.3]}, [0.1, 0.3, NAN]),
        (np.float64([-1, 2]), {"valid_min": 0}, [NAN, 2]),
        (np.int16([100, 101]), {"scale_factor": 0.1, "add_offset": 5.0, "valid_max": np.int16(100)}, [15, NAN]),
        (np.int16([100, 101]), {"scale_factor": -0.1, "valid_max": np.int16(100)}, [-10, NAN]),
        (np.int16([100, 300]), {"scale_factor": 0.1, "valid_range": np.float32([5, 20])}, [10, NAN]),
        (np.int8([-56, -1]), {"_Unsigned": "true", "valid_range": np.int8([0, -6])}, [200, NAN]),
        (np.float64([1, -9]), {"scale_factor": "2.f", "missing_value": "-9"}, [2, NAN]),
    ],
)
def test_values_are_unpacked_and_masked(tmp_path, stored, attributes, expected):
    from scipy.io import netcdf_file

    with netcdf_file(tmp_path / "a.nc", "w") as file:
        file.createDimension("x", len(stored))
        variable = file.createVariable("h", stored.dtype, ("x",))
        variable[:] = stored
        for name, value in attributes.items():
            setattr(variable, name, value)
    with open_netcdf(tmp_path / "a.nc") as dataset:
        np.testing.assert_allclose(physical_values(dataset["h"]), expected, rtol=1e-6)


def test_a_scale_that_is_no_number_is_named():
    with pytest.raises(InputError, match="scale_factor is 'big'"):
        physical_values(xr.Variable("x", [1.0], {"scale_factor": "big"}))
