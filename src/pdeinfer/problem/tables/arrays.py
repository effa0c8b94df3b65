"""Tables that come as named arrays: netCDF, Parquet, NumPy and MATLAB files, and objects in memory."""

import io
import math
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from pdeinfer.errors import InputError
from pdeinfer.problem import limits
from pdeinfer.problem.files import require_small_archive
from pdeinfer.problem.keys import SourceKeys
from pdeinfer.problem.messages import no_such, shorten
from pdeinfer.problem.netcdf import open_netcdf, physical_values
from pdeinfer.problem.tables.headers import header_text
from pdeinfer.problem.tables.numbers import decimal_mark
from pdeinfer.problem.tables.sheet import HEAD, Sheet, Wanted

_MATLAB_NUMBERS = ("double", "single", "int", "uint", "logical")
_PLAIN = (float, str, type(None), Number)  # any other cell, such as a date, is read from its text


def in_memory(table: Any, wanted: Wanted) -> Sheet:
    """The table in a pandas or Polars frame, an xarray object, or a list of values for each header."""
    if hasattr(table, "coords"):
        return _dataset(table if hasattr(table, "data_vars") else table.to_dataset(name=table.name or "value"), wanted)
    if hasattr(table, "iloc") and hasattr(table, "columns"):
        indexed = any(name is not None and name not in table.columns for name in table.index.names)
        frame = table.reset_index() if indexed else table
        return _named(frame.columns, lambda index: frame.iloc[:, index], wanted)
    table = table.to_dict() if hasattr(table, "get_columns") else table
    if not isinstance(table, Mapping) or not table:
        raise InputError("table must be a DataFrame, an xarray Dataset, or a list of values for each header")
    return _named(list(table), list(table.values()).__getitem__, wanted)


def read_netcdf(content: bytes, keys: SourceKeys, wanted: Wanted) -> Sheet:
    """The variables of a netCDF file."""
    with open_netcdf(io.BytesIO(content)) as dataset:
        return _dataset(dataset, wanted)


def read_parquet(content: bytes, keys: SourceKeys, wanted: Wanted) -> Sheet:
    """The columns of a Parquet file."""
    from arro3.io import read_parquet as read_batches

    with open(os.devnull, "w") as nowhere, open(os.dup(2), "w") as stderr:
        os.dup2(nowhere.fileno(), 2)  # at a damaged footer arro3 panics, which Rust prints as well as raises
        try:
            reader = read_batches(content, batch_size=2**14)
        finally:
            os.dup2(stderr.fileno(), 2)
    names = reader.schema.names
    count = 0
    columns: dict[int, list] = {index: [] for index in wanted.indices(list(map(header_text, names)))}
    for batch in reader:
        limits.require(count := count + batch.num_rows, limits.ROWS, "rows")
        for index, column in columns.items():
            column += batch.column(index).to_pylist()
    return _named(names, columns.__getitem__, wanted)


def read_numpy(content: bytes, keys: SourceKeys, wanted: Wanted) -> Sheet:
    """The arrays of an .npz file."""
    require_small_archive(content, limits.FILE_BYTES)
    return _variables(np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False), keys, wanted)


def read_matlab(content: bytes, keys: SourceKeys, wanted: Wanted) -> Sheet:
    """The numeric variables of a .mat file. From version 7.3 on it is HDF5, with the axes reversed."""
    import h5py
    from scipy.io import matlab

    if matlab.matfile_version(stream := io.BytesIO(content))[0] == 2:
        with h5py.File(stream) as file:  # links, and arrays that are kept in other files, are not followed
            own = [name for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink)]
            names = [name for name in own if getattr(file[name], "external", 1) is None and not file[name].is_virtual]
            limits.require(sum(file[name].nbytes for name in names), limits.FILE_BYTES, "unpacked bytes")
            return _variables({name: file[name][()].T for name in names}, keys, wanted)
    shapes = {name: shape for name, shape, kind in matlab.whosmat(stream) if kind.startswith(_MATLAB_NUMBERS)}
    if not shapes:
        raise InputError("it holds no numeric array; a struct is saved as such arrays by save(file, '-struct', name)")
    limits.require(8 * sum(map(math.prod, shapes.values())), limits.FILE_BYTES, "unpacked bytes")
    arrays = matlab.loadmat(stream, variable_names=list(shapes))
    return _variables({name: arrays[name] for name in shapes}, keys, wanted)


def _variables(arrays: Mapping[str, np.ndarray], keys: SourceKeys, wanted: Wanted) -> Sheet:
    """The columns of one matrix; or each array as a column, with the axes of a grid matched by their lengths."""
    names = list(arrays)
    if keys.sheet is not None or len(names) == 1:
        if (name := keys.sheet or names[0]) not in names:
            raise no_such("matrix", name, names)
        if fields := (matrix := arrays[name]).dtype.names:
            return _named(fields, lambda index: matrix[fields[index]], wanted)
        if matrix.ndim == 2 and (keys.sheet is not None or 1 not in matrix.shape):
            return _named([""] * matrix.shape[1], lambda index: matrix[:, index], wanted)
    used = {index: np.squeeze(arrays[names[index]]) for index in wanted.indices(names)}
    shape = max((each.shape for each in used.values()), key=len, default=())
    limits.require(math.prod(shape), limits.ROWS, "rows")
    for index, array in used.items():
        if array.ndim and array.shape != shape:
            if array.ndim > 1 or shape.count(len(array)) != 1:
                raise InputError(f"{names[index]} has the shape {array.shape}, which fits no one axis of {shape}")
            array = array.reshape([length if length == len(array) else 1 for length in shape])
        used[index] = np.broadcast_to(array, shape).reshape(-1)
    return _named(names, used.__getitem__, wanted)


def _dataset(dataset: Any, wanted: Wanted) -> Sheet:
    """A grid becomes one row for each point."""
    names = list(dataset.variables)
    used = {index: dataset.variables[names[index]] for index in wanted.indices(list(map(header_text, names)))}
    sizes = {name: size for each in sorted(used.values(), key=lambda v: -v.ndim) for name, size in each.sizes.items()}
    limits.require(math.prod(sizes.values()), limits.ROWS, "rows")
    return _named(names, lambda index: used[index].set_dims(sizes).stack({" row": list(sizes)}), wanted)


def _named(names: Sequence[Any], column: Callable[[int], Any], wanted: Wanted) -> Sheet:
    sheet = Sheet(list(map(header_text, names)))
    for index in wanted.indices(sheet.headers):
        sheet.cells[index], sheet.attributes[index] = _cells(column(index), sheet.headers[index])
    lengths = [len(cells) for cells in sheet.cells.values()] or [1]
    if len(set(lengths)) > 1:
        raise InputError(f"the columns differ in length: {', '.join(map(str, lengths))}")
    sheet.lines = np.arange(1, lengths[0] + 1)
    sheet.decimal = decimal_mark(cell for cells in sheet.cells.values() for cell in cells[:HEAD])
    return sheet


def _cells(values: Any, header: str) -> tuple[Any, dict[str, str]]:
    """An array of numbers, else a list of numbers and texts; and its attributes. What is masked becomes a gap."""
    stated = getattr(values, "attrs", {})
    attributes = {str(key).lower().replace("units", "unit"): str(stated[key]).strip() for key in stated}
    quantity = values.data if hasattr(values, "dims") else getattr(values, "pint", values)  # Pint's, if it has units
    if hasattr(getattr(quantity, "units", None), "dimensionality"):
        attributes["unit"], values = f"{quantity.units:D}", quantity.magnitude
    elif hasattr(values, "dims"):
        values = physical_values(values)
    if not isinstance(getattr(values, "dtype", None), np.dtype):
        values = np.asarray(values.to_list() if hasattr(values, "to_list") else values, dtype=object)
    array = np.ma.asarray(values)
    if array.shape[1:] not in ((), (1,)) or not array.ndim:
        raise InputError(f"the column {shorten(header)} must be a list of values, but has the shape {array.shape}")
    limits.require(len(array), limits.ROWS, "rows")
    array, kind = array.reshape(-1), array.dtype.kind
    if kind in "fiu":
        return np.ma.filled(array.astype(float), np.nan) if np.ma.is_masked(array) else np.asarray(array), attributes
    cells = array.astype(f"{kind}8[us]" if kind in "Mm" else str if kind == "S" else object).tolist()
    if cells and hasattr(cells[0], "calendar"):  # as xarray decodes the dates of other calendars
        attributes = {"unit": f"seconds since {cells[0]}", "calendar": cells[0].calendar}
        return np.array([(cell - cells[0]).total_seconds() for cell in cells]), attributes
    return [cell if isinstance(cell, _PLAIN) else str(cell) for cell in cells], attributes
