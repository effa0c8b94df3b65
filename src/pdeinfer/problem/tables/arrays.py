"""Tables that come as named arrays: netCDF, Parquet, NumPy and MATLAB files, and objects in memory."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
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


def in_memory(table: Any, wanted: Wanted) -> Sheet:
    """The table in a pandas or Polars frame, an xarray object, or a list of values for each header."""
    if hasattr(table, "coords"):
        return _dataset(table if hasattr(table, "data_vars") else table.to_dataset(name=table.name or "value"), wanted)
    if hasattr(table, "iloc") and hasattr(table, "columns"):
        indexed = any(name is not None and name not in table.columns for name in table.index.names)
        frame = table.reset_index() if indexed else table
        return _named(frame.columns, lambda index: frame.iloc[:, index], wanted)
    if hasattr(table, "get_columns"):
        return _named(table.columns, lambda index: table.to_series(index).to_list(), wanted)
    if not isinstance(table, Mapping) or not table:
        raise InputError("table must be a DataFrame, an xarray Dataset, or a list of values for each header")
    return _named(list(table), list(table.values()).__getitem__, wanted)


def read_netcdf(content: bytes, keys: SourceKeys, wanted: Wanted) -> Sheet:
    """The variables of a netCDF file."""
    with open_netcdf(io.BytesIO(content)) as dataset:
        return _dataset(dataset, wanted)


def read_parquet(content: bytes, keys: SourceKeys, wanted: Wanted) -> Sheet:
    """The columns of a Parquet file."""
    from arro3.core import DataType
    from arro3.io import read_parquet as read_batches

    if not content[:4] == content[-4:] == b"PAR1":  # on which arro3 would print a panic
        raise InputError("this is no Parquet file, or it is cut short")
    reader = read_batches(content, batch_size=2**14)
    names, count = reader.schema.names, 0
    parts: dict[int, list[np.ndarray]] = {index: [] for index in wanted.indices(list(map(header_text, names)))}
    for batch in reader:
        limits.require(count := count + batch.num_rows, limits.ROWS, "rows")
        for index, own in parts.items():
            column = batch.column(index)
            kind = float if DataType.is_floating(column.type) or DataType.is_integer(column.type) else object
            own.append(np.fromiter((np.nan if each is None else each for each in column.to_pylist()), kind))
    return _named(names, lambda index: np.concatenate(parts[index] or [np.zeros(0)]), wanted)


def read_numpy(content: bytes, keys: SourceKeys, wanted: Wanted) -> Sheet:
    """The arrays of an .npz file."""
    require_small_archive(content, limits.FILE_BYTES)
    with np.load(io.BytesIO(content), allow_pickle=False) as archive:
        return _variables(archive.files, archive.__getitem__, keys, wanted)


def read_matlab(content: bytes, keys: SourceKeys, wanted: Wanted) -> Sheet:
    """The numeric variables of a .mat file. From version 7.3 on it is HDF5, with the axes reversed."""
    import h5py
    from scipy.io import matlab

    def within_limit(name: str, shape: Sequence[int]) -> str:
        limits.require(8 * math.prod(shape), limits.FILE_BYTES, "unpacked bytes")
        return name

    if matlab.matfile_version(stream := io.BytesIO(content))[0] == 2:
        with h5py.File(stream) as file:  # links, and arrays that are kept in other files, are not followed
            own = [name for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink)]
            names = [name for name in own if getattr(file[name], "external", 1) is None and not file[name].is_virtual]
            return _variables(names, lambda name: file[within_limit(name, file[name].shape)][()].T, keys, wanted)
    shapes = {name: shape for name, shape, kind in matlab.whosmat(stream) if kind.startswith(_MATLAB_NUMBERS)}
    if not shapes:
        raise InputError("it holds no numeric array; a struct is saved as such arrays by save(file, '-struct', name)")

    def load(name: str) -> np.ndarray:
        return matlab.loadmat(stream, variable_names=[within_limit(name, shapes[name])])[name]

    return _variables(list(shapes), load, keys, wanted)


def _variables(names: list[str], load: Callable[[str], np.ndarray], keys: SourceKeys, wanted: Wanted) -> Sheet:
    """The columns of one matrix; or each array as a column, with the axes of a grid matched by their lengths."""
    if keys.sheet is not None or len(names) == 1:
        if (name := keys.sheet or names[0]) not in names:
            raise no_such("matrix", name, names)
        matrix = load(name)
        if fields := matrix.dtype.names:
            return _named(fields, lambda index: matrix[fields[index]], wanted)
        if matrix.ndim == 2 and (keys.sheet is not None or 1 not in matrix.shape):
            return _named([""] * matrix.shape[1], lambda index: matrix[:, index], wanted)
    used = {index: np.squeeze(load(names[index])) for index in wanted.indices(names)}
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
    sizes: dict[Any, int] = {}
    for variable in sorted(used.values(), key=lambda variable: -variable.ndim):
        sizes |= dict(variable.sizes)
    limits.require(math.prod(sizes.values()), limits.ROWS, "rows")
    return _named(names, lambda index: used[index].set_dims(sizes).stack({" row": list(sizes)}), wanted)


def _named(names: Sequence[Any], column: Callable[[int], Any], wanted: Wanted) -> Sheet:
    sheet = Sheet(list(map(header_text, names)))
    for index in wanted.indices(sheet.headers):
        values = column(index)
        stated = getattr(values, "attrs", {})
        sheet.attributes[index] = {key: str(stated[key]) for key in ("units", "calendar") if key in stated}
        for holder in (getattr(values, "dtype", None), hasattr(values, "dims") and values.data, values):
            if hasattr(units := getattr(holder, "units", None), "dimensionality"):  # Pint's, also in pandas or xarray
                sheet.attributes[index]["units"] = f"{units:D}"
        sheet.cells[index] = cells = _cells(values, sheet.headers[index])
        if len(cells) and hasattr(cells[0], "calendar"):  # as xarray decodes the dates of other calendars
            sheet.attributes[index] = {"units": f"seconds since {cells[0]}", "calendar": cells[0].calendar}
            sheet.cells[index] = np.array([(cell - cells[0]).total_seconds() for cell in cells])
    lengths = [len(cells) for cells in sheet.cells.values()] or [1]
    if len(set(lengths)) > 1:
        raise InputError(f"the columns differ in length: {', '.join(map(str, lengths))}")
    sheet.lines = np.arange(1, lengths[0] + 1)
    sheet.decimal = decimal_mark(
        cell for each in sheet.cells.values() if isinstance(each, list) for cell in each[:HEAD]
    )
    return sheet


def _cells(values: Any, header: str) -> Any:
    """An array of numbers, else a list. What is masked becomes a gap."""
    if hasattr(values, "dims"):
        values = physical_values(values.copy(data=getattr(values.data, "magnitude", values.data)))
    elif hasattr(values, "iloc") and not isinstance(getattr(values, "dtype", None), np.dtype):
        values = values.pint.magnitude if hasattr(values, "pint") else values.to_numpy(object, na_value=None)
    values = getattr(values, "magnitude", values)
    array = np.ma.asarray(values) if hasattr(values, "dtype") else np.ma.asarray(np.asarray(values, dtype=object))
    if array.shape[1:] not in ((), (1,)) or not array.ndim:
        raise InputError(f"the column {shorten(header)} must be a list of values, but has the shape {array.shape}")
    limits.require(len(array), limits.ROWS, "rows")
    array, kind = array.reshape(-1), array.dtype.kind
    if kind in "fiu":
        return np.ma.filled(array.astype(float), np.nan) if np.ma.is_masked(array) else np.asarray(array)
    return array.astype(f"{kind}8[us]" if kind in "Mm" else str if kind == "S" else object).tolist()
