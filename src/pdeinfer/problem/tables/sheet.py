"""A table's cells under its headers, and how they are found among title rows, notes, comments and footers."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, takewhile
from typing import Any

import numpy as np

from pdeinfer.errors import InputError
from pdeinfer.problem.tables.headers import COMMENT_MARK, Name, count_present, find, header_text, stems
from pdeinfer.problem.tables.numbers import decimal_mark, has_three_decimals, is_blank, is_datum
from pdeinfer.problem.units import everyday_unit

HEAD = 300  # the header is looked for among this many lines
_NOTE_ROWS = 12  # at most, between the header and the numbers
_COMMENT = re.compile(rf"\s*(?:{COMMENT_MARK})")

type Row = tuple[int, Sequence[Any]]  # its line in the file, and its cells


@dataclass(frozen=True)
class Wanted:
    """The columns that may be read."""

    numeric: Sequence[Name]  # those that hold numbers or dates
    labels: Sequence[Name] = ()

    @property
    def all(self) -> list[Name]:
        return [*self.numeric, *self.labels]

    def indices(self, headers: Sequence[str]) -> list[int]:
        """Where they are among `headers`. A column of milliseconds comes with the time of day before it."""
        found = {index for name in self.all if (index := find(name, headers)) is not None}
        return sorted(found | {index + 1 for index in found if precedes_milliseconds(index, headers)})


def precedes_milliseconds(column: int, headers: Sequence[str]) -> bool:
    """Whether the next column is headed by nothing but that unit."""
    return bool(re.fullmatch(r"(?i)ms(ec)?|millisec(onds?)?", "".join(headers[column + 1 : column + 2])))


@dataclass
class Sheet:
    """The wanted columns of a table of any format, with all that the file says about them."""

    headers: list[str]  # empty texts where there is no header
    cells: dict[int, Any] = field(default_factory=dict)  # a list, or an array of numbers, by the column's index
    lines: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # where each row is in the file
    line_word: str = "row"
    above: list[Row] = field(default_factory=list)  # the rows before the header
    under: list[Row] = field(default_factory=list)  # the rows of units or notes under it
    attributes: dict[int, dict[str, str]] = field(default_factory=dict)  # units and calendar, as in netCDF
    percent_lines: Callable[[int], list[int] | None] = lambda column: []  # where a fraction shows as %; None if unknown
    last_labels: dict[int, str] = field(default_factory=dict)  # by line, of the last rows if they begin with a word
    decimal: str | None = "."  # None where nothing shows which it is
    doubtful_commas: bool = False  # whether 1,020 may be a whole number, though other cells have decimal commas
    skipped: int = 0
    notes: list[str] = field(default_factory=list)


def _filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None


def _width(cells: Sequence[Any]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if _filled(cell)), default=0)


def is_comment(cells: Sequence[Any]) -> bool:
    """Whether the row begins with a comment mark."""
    return isinstance(cells[0], str) and bool(_COMMENT.match(cells[0])) and not is_blank(cells[0])


def _texts(cells: Sequence[Any]) -> list[str]:
    """A header may stand behind a comment mark, as NumPy writes it."""
    first, *others = map(header_text, cells)
    return [_COMMENT.sub("", first, count=1).strip() if is_comment([first]) else first, *others]


def _is_word(cell: Any) -> bool:
    """A damaged number is no word, so that a first row with one is refused and not taken for a header."""
    if not isinstance(cell, str) or is_blank(cell):
        return False
    return not re.search(r"(?i)(?<![^\W\d])\d|^\W*inf", stems(cell[:300])[2])


def _holds_data(cells: Sequence[Any]) -> bool:
    return not is_comment(cells) and 2 * sum(map(is_datum, cells)) >= sum(not is_blank(cell) for cell in cells) > 0


def names_found(cells: Sequence[Any], wanted: Wanted) -> int:
    """How many of the wanted headers are in a row. A long row of numbers, which is costly to search, has none."""
    if not len(cells) or (len(cells) > 20 and all(map(is_datum, cells[:20]))):
        return 0
    return count_present([name for name in wanted.all if isinstance(name, str)], _texts(cells))


def _locate(head: Sequence[Row], wanted: Wanted) -> tuple[int | None, int]:
    """Which row is the header, if any, and which is the first below it."""
    rows = [cells for _, cells in head]
    found = [names_found(cells, wanted) for cells in rows]
    numbered = [name for name in wanted.numeric if isinstance(name, int)]
    usual = int(np.median([_width(cells) for cells in rows if _holds_data(cells)] or [_width(rows[-1])]))
    if max(found) > (len(numbered) > 1):  # a title may name the columns too
        start = found.index(max(found))
        later = takewhile(
            lambda i: i == start or _width(rows[i]) < usual or not _holds_data(rows[i]), range(start, len(rows))
        )
        header = max(later, key=lambda i: (found[i], _width(rows[i]) >= usual, not is_comment(rows[i])))
        return header, header + 1
    least = max(numbered, default=usual)
    for index, cells in enumerate(rows):
        used = [cells[number - 1] for number in numbered if number <= len(cells)]
        data = any(map(is_datum, used)) and not any(map(_is_word, used)) if numbered else _holds_data(cells)
        if data and _width(cells) >= least and not is_comment(cells):
            above = _header_above(rows[:index], len(cells), least)
            return above, index if above is None else above + 1
    return 0, 1


def _header_above(rows: Sequence[Sequence[Any]], length: int, least: int) -> int | None:
    """The last of `rows`, or the full row above it if rows of units or notes follow that."""
    if not rows or not (len(rows[-1]) == length or (_width(rows[-1]) >= least and not is_comment(rows[-1]))):
        return None
    header = len(rows) - 1 if _width(rows[-1]) >= least else None
    for index in range(len(rows) - 2, max(len(rows) - _NOTE_ROWS, -1), -1):
        own, below = _texts(rows[index]), _texts(rows[index + 1])
        if len(own) != length or any(map(is_datum, own + below)) or is_comment(rows[index]) != is_comment(rows[-1]):
            break
        # Two columns look like the names and values of a preamble, unless units follow.
        if all(own) and (
            length > 2 or not any(re.match(r"[^\W\d]", text) and not everyday_unit(text) for text in below)
        ):
            header = index
    return header


def _is_note(cells: Sequence[Any], numeric: Sequence[int]) -> bool:
    """Whether a row under the header holds words, such as units, in place of numbers."""
    texts = _texts(cells)
    used = [texts[index] for index in numeric if index < len(texts)]
    if any(is_datum(text.lstrip("<>")) for text in used):
        return False
    return not all(map(is_blank, used)) or not (any(map(is_datum, texts)) or all(map(is_blank, texts)))


def from_rows(rows: Iterable[Row], wanted: Wanted, skip: Sequence[str], line_word: str, *, aligned: bool) -> Sheet:
    """The table among a file's rows. They are not `aligned` if blanks separate the cells, as a gap shifts the rest."""
    filled = (row for row in rows if any(map(_filled, row[1])))
    head = list(islice(filled, HEAD))
    if not head:
        raise InputError("the table is empty")
    header, first = _locate(head, wanted)
    headers = [""] * len(head[first][1]) if header is None else _texts(head[header][1])
    sheet = Sheet(headers, {index: [] for index in wanted.indices(headers)}, line_word=line_word)
    numeric = Wanted(wanted.numeric).indices(headers)
    top = first if header is None else header
    while header is not None and first < min(len(head) - 1, top + _NOTE_ROWS) and _is_note(head[first][1], numeric):
        sheet.under.append((head[first][0], _texts(head[first][1])))
        sheet.notes.append(f"{line_word} {head[first][0]} is taken for units or notes")
        first += 1
    sheet.above = [(line, _texts(cells if aligned else [" ".join(cells)])) for line, cells in head[:top]]
    sheet.notes += [f"{top} {line_word}{'s' * (top > 1)} above the table skipped"] * bool(top)
    repeated, lines = [cells for _, cells in head[top:first]], []
    for line, cells in _measurements(chain(head[first:], filled), sheet, numeric, repeated, tuple(skip)):
        if len(cells) != len(headers):
            if _width(cells) > len(headers) or not aligned:
                advice = "; decimal commas between commas need quotes, or another separator" * aligned
                raise InputError(
                    f"{line_word} {line} has {_width(cells)} cells, but the table has {len(headers)} columns{advice}"
                )
            cells = [*cells, *[""] * (len(headers) - len(cells))]
        lines.append(line)
        for index, column in sheet.cells.items():
            column.append(cells[index])
    sheet.lines = np.array(lines, int)
    sample = [cell for _, cells in head[first:] if _holds_data(cells) for cell in cells]
    sheet.decimal = decimal_mark(chain(*(sheet.cells[index] for index in numeric), sample))
    sheet.doubtful_commas = sheet.decimal == "," and not has_three_decimals(sample)
    return sheet


def _measurements(
    rows: Iterable[Row], sheet: Sheet, numeric: Sequence[int], repeated: list[Sequence[Any]], skip: tuple[str, ...]
) -> Iterator[Row]:
    """The rows that are no comment, repeated header or footer. The others are counted in `sheet`."""
    prose: list[Row] = []  # a footer, unless more data follow
    labelled: dict[str, int] = {}  # the line of each first word, or 0 if it comes twice
    for line, cells in rows:
        place = 0 if cells[0] else next(index for index, cell in enumerate(cells) if _filled(cell))
        first = cells[place].strip() if isinstance(cells[place], str) else ""
        if cells in repeated or first.startswith(skip):
            sheet.skipped += 1
            continue
        if first and not first[0].isdigit() and (is_comment([first]) or not first[1:2].isdigit()):
            data = [index < len(cells) and is_datum(cells[index]) for index in numeric]
            if is_comment([first]) and (place in numeric or not all(data)):  # but #1 may be a sensor
                sheet.skipped += 1
                continue
            if not is_blank(first) and not is_datum(first):
                if place in numeric or not any(data):
                    prose.append((line, cells))
                    continue
                labelled[first] = 0 if first in labelled else line
        yield from prose
        prose.clear()
        yield line, cells
    sheet.skipped += len(prose)
    sheet.last_labels = {line: label for label, line in list(labelled.items())[-5:] if line}
