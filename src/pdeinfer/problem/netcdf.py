"""netCDF variables as the CF conventions define their values."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from pdeinfer.errors import InputError
from pdeinfer.problem.messages import shorten

# What netCDF leaves in a cell that was never written (netcdf.h). Bytes have no such value.
_DEFAULT_FILLS = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.9692099683868690e36,
    "f8": 9.9692099683868690e36,
}
_NUMERIC = ("scale_factor", "add_offset", "_FillValue", "missing_value", "valid_min", "valid_max", "valid_range")


@contextmanager
def open_netcdf(source: Path | IO[bytes]) -> Iterator[Any]:
    """An xarray Dataset with nothing loaded or unpacked. Take each variable's values with `physical_values`."""
    import xarray

    as_stored: Any = dict.fromkeys(("mask_and_scale", "decode_times", "decode_timedelta"), False)
    try:
        with xarray.open_dataset(source, create_default_indexes=False, **as_stored) as dataset:
            yield dataset
    except InputError:
        raise
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot be read as netCDF: {shorten(error, 100)}") from None


def physical_values(variable: Any) -> np.ndarray:
    """The values of an xarray variable, scaled, with NaN for each fill value and each value outside the valid range."""
    import xarray

    stored = np.asarray(variable.values)
    if stored.dtype.kind not in "fiu":
        return stored
    stated = {name: _numbers(name, variable.attrs[name]) for name in _NUMERIC if name in variable.attrs}
    gaps = np.zeros(stored.shape, bool)
    fills = [*stated.get("_FillValue", [_DEFAULT_FILLS.get(stored.dtype.str[1:])]), *stated.get("missing_value", [])]
    for fill in fills:
        if fill is not None:  # a double-precision mark in single-precision data was rounded as it was written
            gaps |= stored == (np.asarray(fill).astype(stored.dtype) if stored.dtype.kind == "f" else fill)
    packing = {name: stated[name][0] for name in ("scale_factor", "add_offset") if name in stated}
    signs = {name: value for name, value in variable.attrs.items() if name == "_Unsigned"}
    packed = xarray.Dataset({"values": (variable.dims, stored, packing | signs)})
    values = xarray.decode_cf(packed)["values"].values
    low, high = _valid_range(stated, variable.encoding | packing, variable.encoding.get("dtype", stored.dtype), signs)
    gaps |= (values < low) | (values > high)
    return np.where(gaps, np.nan, values) if gaps.any() else values


def _numbers(name: str, value: Any) -> np.ndarray:
    """An attribute's numbers. Some files hold them as text in the notation of CDL, such as "1.f"."""
    if not isinstance(value, str):
        return np.ravel(value)
    try:
        return np.array([word.rstrip("fF") for word in value.replace(",", " ").split() or [""]], float)
    except ValueError:
        raise InputError(f"the attribute {name} is {shorten(value)}, which is not a number") from None


def _valid_range(stated: dict[str, np.ndarray], packing: dict[str, Any], dtype: Any, signs: dict) -> np.ndarray:
    """The lowest and highest valid value after unpacking."""
    ends = list(stated["valid_range"][[0, -1]]) if "valid_range" in stated else [-np.inf, np.inf]
    ends = [stated.get(name, [end])[0] for name, end in zip(("valid_min", "valid_max"), ends, strict=True)]
    whole = any(isinstance(end, np.integer) for end in ends)
    if whole and signs.get("_Unsigned") == "true":
        ends = [end.view(f"u{end.itemsize}") if isinstance(end, np.integer) else end for end in ends]
    limits = np.array(ends, float)
    if whole or np.dtype(dtype).kind == "f":  # else decimal limits on packed integers are unpacked already
        margin = 0.5 * (np.dtype(dtype).kind != "f")
        limits = (limits + np.array([-margin, margin])) * packing.get("scale_factor", 1) + packing.get("add_offset", 0)
    limits = np.sort(limits)
    return limits + 1e-7 * np.abs(limits) * [-1, 1]  # a value at the limit may be in single precision
