"""Numbers in cells, with either decimal mark. One that can be read in two ways is refused."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from pdeinfer.problem.messages import shorten
from pdeinfer.problem.tables.dates import CellError, duration, is_date

_DASHES = ("-", "--", "---", "\u2013", "\u2014", ".", "?")
_SPREADSHEET_ERRORS = ("#n/a", "#nv", "#value!", "#div/0!", "#num!")
_BLANKS = frozenset(("", "na", "n/a", "n.a.", "nan", "nat", "null", "none", "missing", *_DASHES, *_SPREADSHEET_ERRORS))
_SPACERS = " \u00a0\u202f\u2009'\u2019"
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:[{other}{_SPACERS}]\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eEdD][-+]?\d+)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_TO_PYTHON = {mark: str.maketrans(mark + "dD", ".ee", other + _SPACERS) for mark, other in (".,", ",.")}


def _clean(cell: str) -> str:
    return cell.strip().replace("\u2212", "-")


def is_blank(cell: Any) -> bool:
    """Whether the cell is empty, or holds a usual word for a gap."""
    return cell.strip().casefold() in _BLANKS if isinstance(cell, str) else cell is None or bool(cell != cell)


def marks_of(cell: str) -> list[str]:
    """The decimal marks with which `cell` is a number."""
    return [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(_clean(cell).removesuffix("%").rstrip())]


def is_datum(cell: Any) -> bool:
    """A number, date or duration, as opposed to a word."""
    if not isinstance(cell, str):
        return not is_blank(cell)
    return bool(marks_of(cell)) or is_date(cell) or duration(cell) is not None


def decimal_mark(cells: Iterable[Any]) -> str | None:
    """The mark of the first cell that can be read in one way only."""
    for cell in cells:
        if isinstance(cell, str) and ("." in cell or "," in cell) and len(marks := marks_of(cell)) == 1:
            return marks[0]
    return None


def has_three_decimals(cells: Iterable[Any]) -> bool:
    """Whether some cell, as 0,250 does, shows that three digits after a comma are decimals."""
    return any(isinstance(cell, str) and re.search(r",\d{3}\s*$", cell) and marks_of(cell) == [","] for cell in cells)


def refuse_grouped(cells: Sequence[Any], numbers: np.ndarray) -> None:
    """Refuse a column, read with decimal commas as `numbers`, that looks like whole numbers such as 960 and 1,020.

    Every cell with a comma must allow that reading. The sign is then a last digit that is always 0, which decimals
    would not need, or a whole number beside them that is far larger than they would be.
    """
    marked = [index for index, cell in enumerate(cells) if isinstance(cell, str) and "," in cell]
    if not marked or any(len(marks_of(cells[index])) < 2 for index in marked):
        return
    whole = np.nanmax(np.abs(np.delete(numbers, marked)), initial=0.0)
    if all(_clean(cells[index]).endswith("0") for index in marked) or whole > 10 * np.abs(numbers[marked]).min():
        raise CellError(
            marked[0],
            f"{shorten(cells[marked[0]])} is ambiguous: other columns have decimal commas, but this one looks like "
            'whole numbers with commas between the thousands; remove those, or confirm with decimal = ","',
        )


def parse_numbers(cells: Sequence[Any] | np.ndarray, mark: str | None, percent: float | None) -> np.ndarray:
    """The numbers, NaN for a blank, and `percent` for 1%. With no `mark`, a cell that needs one is refused."""
    numbers = _quickly(cells, mark)
    if numbers is None:
        numbers = np.array([_number(index, cell, mark, percent) for index, cell in enumerate(cells)], dtype=float)
    if len(infinite := np.flatnonzero(np.isinf(numbers))):
        raise CellError(int(infinite[0]), f"{shorten(cells[infinite[0]])} is not a finite number")
    return numbers


def _quickly(cells: Sequence[Any] | np.ndarray, mark: str | None) -> np.ndarray | None:
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "fiub":
        return cells.astype(float)
    try:
        joined = "\n".join(cells)
        if "_" in joined or (mark != "." and "." in joined) or (mark != "," and "," in joined):
            return None
        return np.array([cell.replace(",", ".") for cell in cells] if mark == "," else list(cells), dtype=float)
    except (TypeError, ValueError):
        return None


def _number(index: int, cell: Any, mark: str | None, percent: float | None) -> float:
    if is_blank(cell):
        return np.nan
    if isinstance(cell, Real | Decimal) and not isinstance(cell, bool):
        return float(str(cell))  # an integer beyond the range of floats becomes infinite
    text, marks = _clean(str(cell)), marks_of(str(cell))
    if not marks:
        advice = f'if it marks a gap, write missing = [{shorten(text, 20)}]; skip = ["..."] leaves out rows of text'
        raise CellError(index, f"{shorten(text)} is not a number; {advice}")
    advice = 'state the decimal mark with decimal = "." or decimal = ","'
    if mark is None and ("." in text or "," in text):
        raise CellError(index, f"{shorten(text)} is ambiguous: its mark may set off decimals or thousands; {advice}")
    if (mark or ".") not in marks:
        raise CellError(index, f"{shorten(text)} is not a number with the decimal mark {mark!r}")
    if text.endswith("%") and percent is None:
        raise CellError(index, f"{shorten(text)} is a percentage, but the column's unit has dimensions")
    return float(text.rstrip("%").translate(_TO_PYTHON[mark or "."])) * ((text.endswith("%") and percent) or 1)
