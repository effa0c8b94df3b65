"""A table from a file of any format, or from memory, as a `Sheet`."""

import io
import re
from functools import partial

from pdeinfer.errors import InputError
from pdeinfer.problem import limits
from pdeinfer.problem.files import Files, read_unpacked, require_small_archive
from pdeinfer.problem.keys import SourceKeys
from pdeinfer.problem.messages import no_such, shorten
from pdeinfer.problem.tables import arrays
from pdeinfer.problem.tables.headers import find
from pdeinfer.problem.tables.sheet import HEAD, Sheet, Wanted, from_rows
from pdeinfer.problem.tables.text import read_text


def read_sheet(keys: SourceKeys, wanted: Wanted, files: Files) -> Sheet:
    """The wanted columns of the table that `keys` name."""
    if (keys.file is None) == (keys.table is None):
        raise InputError("give either file, or table with the values themselves")
    if keys.file is None:
        return arrays.in_memory(keys.table, wanted)
    content, ending = read_unpacked(files.path(keys.file), limits.FILE_BYTES)
    reader = _READERS.get(ending, read_text)
    if keys.sheet is not None and reader not in (_spreadsheet, arrays.read_matlab, arrays.read_numpy):
        raise InputError("sheet applies only to a spreadsheet, or to the matrices in a .mat or .npz file")
    try:
        return reader(content, keys, wanted)
    except (InputError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # each library has its own for a damaged file, and Rust's panic is no Exception
        raise InputError(f"cannot be read as a {ending or 'text'} file: {shorten(error, 150)}") from None


def _spreadsheet(content: bytes, keys: SourceKeys, wanted: Wanted) -> Sheet:
    from python_calamine import CalamineWorkbook

    members = require_small_archive(content, limits.SPREADSHEET_BYTES)
    with CalamineWorkbook.from_filelike(io.BytesIO(content)) as book:
        names = book.sheet_names
        if keys.sheet is not None:
            if isinstance(keys.sheet, list) or (index := find(keys.sheet, names)) is None:
                raise no_such("sheet", keys.sheet, names)
            names = [names[index]]
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
        grids = {name: sheet.to_python(skip_empty_area=False) for name, sheet in sheets.items()}
    found = {name: max(map(wanted.count_in, grid[:HEAD])) for name, grid in grids.items() if grid}
    best = [name for name in found if found[name] == max(found.values())] or names
    if len(best) > 1 and found:
        raise InputError(f"the sheets {shorten(best[0])} and {shorten(best[1])} both fit; choose with sheet = ...")
    sheet = from_rows(enumerate(grids[best[0]], 1), wanted, keys.skip or (), "row", aligned=True)
    sheet.percent_lines = partial(_percent_lines, content, best[0]) if "xl/workbook.xml" in members else lambda _: None
    return sheet


def _percent_lines(content: bytes, name: str, column: int) -> list[int]:
    """The rows in which a column shows its fraction as a percentage. Calamine does not tell a cell's format."""
    from openpyxl import load_workbook

    sheet = load_workbook(io.BytesIO(content), read_only=True)[name]
    sheet.reset_dimensions()  # which some programs state wrongly
    cells = (cell for (cell,) in sheet.iter_rows(min_col=column + 1, max_col=column + 1))
    return [cell.row for cell in cells if "%" in re.sub(r'"[^"]*"|[\\_*].', "", cell.number_format or "")]


_READERS = (
    dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], _spreadsheet)
    | dict.fromkeys([".parquet", ".pq"], arrays.read_parquet)
    | dict.fromkeys([".nc", ".nc4", ".cdf"], arrays.read_netcdf)
    | {".npz": arrays.read_numpy, ".mat": arrays.read_matlab}
)
