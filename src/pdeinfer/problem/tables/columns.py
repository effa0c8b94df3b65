"""A sheet's columns as numbers, times and labels, and the rows that a selection picks."""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from pdeinfer.errors import InputError
from pdeinfer.problem.gaps import suspected_marks
from pdeinfer.problem.keys import SelectionKeys, SourceKeys, listed
from pdeinfer.problem.messages import at, listing, no_such, shorten
from pdeinfer.problem.statement import Axis
from pdeinfer.problem.tables import dates
from pdeinfer.problem.tables.column_units import column_unit
from pdeinfer.problem.tables.dates import CellError, duration, is_date, parse_date, seconds_between, time_of_day
from pdeinfer.problem.tables.headers import Name, find, header_text
from pdeinfer.problem.tables.numbers import decimal_mark, is_blank, is_datum, parse_numbers, refuse_grouped
from pdeinfer.problem.tables.sheet import Sheet, precedes_milliseconds
from pdeinfer.problem.units import PURE, Unit, magnitude, parse_unit

_BOUNDS = {"start": operator.ge, "stop": operator.le, "above": operator.gt, "below": operator.lt}

type Role = tuple[int, Callable[[], Unit]]  # its column, and its unit, which a column of dates must not be asked for


@dataclass
class Columns:
    """A sheet's columns in the chosen `rows` only, so that a fault in any other row does no harm."""

    sheet: Sheet
    keys: SourceKeys
    time: Axis | None
    rows: np.ndarray = field(init=False)
    time_parts: dict[int, list[int]] = field(default_factory=dict)  # for a column of dates, those that complete it

    def __post_init__(self) -> None:
        self.rows = np.arange(len(self.sheet.lines))

    def index(self, name: Name) -> int:
        """The index of a column that must be there."""
        headers = self.sheet.headers
        if (index := find(name, headers)) is not None:
            return index
        if isinstance(name, int):
            raise InputError(f"there is no column {name}: the table has {len(headers)}")
        if not any(headers):
            raise InputError("the table has no header; number its columns, as in columns = { x = 1, value = 2 }")
        raise no_such("column", name, filter(None, headers))

    def title(self, column: int) -> str:
        """The column as a message names it."""
        return shorten(self.sheet.headers[column]) if self.sheet.headers[column] else str(column + 1)

    @contextmanager
    def _reading(self, column: int, rows: np.ndarray) -> Iterator[None]:
        try:
            yield
        except CellError as error:
            line = self.sheet.lines[rows[error.index]]
            raise InputError(f"{self.sheet.line_word} {line}, column {self.title(column)}: {error}") from None

    def _cells(self, column: int) -> Any:
        cells = self.sheet.cells[column]
        if isinstance(cells, np.ndarray):
            return cells[self.rows]
        if len(self.rows) < len(cells):
            cells = [cells[row] for row in self.rows.tolist()]
        if gaps := {each.strip().casefold() for each in self.keys.missing or () if isinstance(each, str)}:
            cells = ["" if isinstance(cell, str) and cell.strip().casefold() in gaps else cell for cell in cells]
        return cells

    def labels(self, column: int) -> np.ndarray:
        """The cells as text."""
        cells = self._cells(column)
        texts = {cell: "" if cell != cell else header_text(cell) for cell in set(cells)}
        return np.array([texts.get(cell, "") for cell in cells], dtype=str)

    def unit(self, column: int, role: str, needed: Unit | None) -> tuple[Unit, str]:
        """The column's unit, and where it came from: the key, the file, or else `needed`."""
        if role in self.keys.units:
            with at(f"units.{role}"):
                return parse_unit(self.keys.units[role]), "the key units"
        with at(f"column {self.title(column)}"):
            return column_unit(self.sheet, column, role, needed)

    def numbers(self, column: int, unit: Unit = PURE, role: str = "") -> np.ndarray:
        """The cells as numbers, NaN for a gap. A percentage is converted to `unit`, which the others are in."""
        keys, cells = self.keys, self._cells(column)
        percent = None if unit.dimensions else float(f"{0.01 / unit.scale:.12g}")
        with self._reading(column, self.rows):
            try:
                numbers = parse_numbers(cells, self.sheet.decimal, percent)
            except CellError:  # columns that were pasted together may differ in their mark
                numbers = parse_numbers(cells, keys.decimal or decimal_mark(cells) or self.sheet.decimal, percent)
            if self.sheet.doubtful_commas and not keys.decimal:
                refuse_grouped(cells, numbers)
            gaps = [each for each in keys.missing or () if not isinstance(each, str)]
            numbers[_among(numbers, gaps)] = np.nan
            unvouched = np.where(_among(numbers, keys.not_missing), np.nan, numbers)
            for mark in suspected_marks(unvouched, measured=role == "value") if keys.missing != [] else ():
                advice = f"add it to missing = [{mark:.10g}], or to not_missing = [{mark:.10g}] if it is a measurement"
                raise CellError(int(np.argmax(numbers == mark)), f"{mark:.10g} looks like a mark for a gap; {advice}")
        if percent not in (None, 0.01):
            lines = self.sheet.percent_lines(column)
            if lines is None and role not in keys.units and np.nanmax(np.abs(numbers), initial=0) <= 2:
                advice = f'write units = {{ {role} = "1" }} if they do, else units = {{ {role} = "{unit}" }}'
                raise InputError(f"column {self.title(column)}: the cells may show 0.25 as 25%; {advice}")
            numbers[np.isin(self.sheet.lines[self.rows], lines or [])] *= 100 * (percent or 0)
        return numbers

    def _first(self, column: int) -> Any:
        return next((cell for cell in self._cells(column) if not is_blank(cell)), None)

    def _calendar(self, column: int) -> str | None:
        """That of a column which counts from a date, as in netCDF, unless the key says that it counts from t = 0."""
        attributes = self.sheet.attributes.get(column, {})
        relative = "t" in self.keys.units and not (self.time and self.time.start)
        counts = " since " in attributes.get("units", "").lower() and not relative
        return attributes.get("calendar", "standard") if counts else None

    def holds_times(self, column: int) -> bool:
        """Whether the cells are dates, durations or times of day."""
        first = self._first(column)
        timely = is_date(first) or duration(first) is not None or time_of_day(first) is not None
        return timely or column in self.time_parts or self._calendar(column) is not None

    def joins(self, columns: list[int]) -> bool:
        """If the columns are the parts of one time, read them as one from now on."""
        first = self._first(columns[0])
        parts = len(columns) == len((self.keys.date_format or "").split()) > 1 and not is_date(first)
        clock = len(columns) == 2 and time_of_day(self._first(columns[1])) is not None and time_of_day(first) is None
        if parts or clock:
            self.time_parts[columns[0]] = columns[1:]
        return parts or clock

    def times(self, column: int) -> np.ndarray:
        """Dates or durations, as values of t."""
        axis = self.time
        if axis is None or not parse_unit(axis.unit).measures_like(parse_unit("s")):
            advice = 't = ["2025-05-01", "2025-06-01"] or t with a unit of time'
            raise InputError(f"the column {self.title(column)} holds times, so the domain needs {advice}")
        if calendar := self._calendar(column):
            with at(f"column {self.title(column)}"):
                step, zero = dates.epoch(self.sheet.attributes[column]["units"])
                start = _start(axis, zero)
                zero = zero if start.tzinfo or zero.utcoffset() else zero.replace(tzinfo=None)
                seconds = self.numbers(column) * step + seconds_between(start, zero, calendar)
        else:
            seconds = self._seconds(column, axis)
        return seconds / parse_unit(axis.unit).factor(parse_unit("s"))

    def _seconds(self, column: int, axis: Axis) -> np.ndarray:
        parts, pattern = self.time_parts.get(column, []), self.keys.date_format
        clock = parts[0] if len(parts) == 1 and time_of_day(self._first(parts[0])) is not None else None
        cells = self._cells(column)
        if parts and clock is None:
            cells = [
                "" if "" in row else " ".join(row) for row in zip(*map(self.labels, [column, *parts]), strict=True)
            ]
        filled = np.array([index for index, cell in enumerate(cells) if not is_blank(cell)], int)
        seconds, cells = np.full(len(cells), np.nan), [cells[index] for index in filled]
        with self._reading(column, self.rows[filled]):
            if cells and not pattern and not (is_date(cells[0]) and (axis.start or duration(cells[0]) is None)):
                seconds[filled] = _durations(cells, axis)
            elif cells:
                moments = dates.parse_dates(cells, pattern)
                if clock is not None:
                    moments = [moment.replace(hour=0, minute=0, second=0, microsecond=0) for moment in moments]
                start = _start(axis, moments[0])
                labels = [self.sheet.headers, *(cells for _, cells in self.sheet.under)]
                texts = (text for row in labels for each in (column, *parts) for text in row[each : each + 1])
                zone = start.tzinfo and dates.zone_in(" ".join(texts))
                seconds[filled] = [seconds_between(start, each.replace(tzinfo=each.tzinfo or zone)) for each in moments]
        if clock is not None and precedes_milliseconds(clock, self.sheet.headers):
            seconds += self.numbers(clock + 1) / 1000
        return seconds if clock is None else seconds + self._times_of_day(clock)

    def _times_of_day(self, column: int) -> np.ndarray:
        cells = self._cells(column)
        seconds = [np.nan if is_blank(cell) else time_of_day(cell) for cell in cells]
        with self._reading(column, self.rows):
            if None in seconds:
                raise CellError(seconds.index(None), f"{shorten(cells[seconds.index(None)])} is not a time of day")
        return np.array(seconds)

    def select(self, selections: Mapping[str, SelectionKeys], roles: Mapping[str, Role]) -> np.ndarray:
        """Which of `rows` meet every condition. A key is a header, or one of `roles`."""
        chosen = np.ones(len(self.rows), bool)
        for name, selection in selections.items():
            with at(name):
                number = name.isdecimal() and int(name) > 0 and name not in self.sheet.headers
                column = roles[name][0] if name in roles else self.index(int(name) if number else name)
                unit = next((unit for index, unit in roles.values() if index == column), None)
                chosen &= self._meets(column, selection, unit)
        return chosen

    def _meets(self, column: int, selection: SelectionKeys, unit: Callable[[], Unit] | None) -> np.ndarray:
        values = [] if selection.values is None else listed(selection.values)
        bounds = {key: getattr(selection, key) for key in _BOUNDS if getattr(selection, key) is not None}
        if not values and not bounds:
            raise InputError("give a value, a list of values, or a range with from, to, above or below")
        if not bounds and not all(is_blank(cell) or is_datum(cell) for cell in set(self._cells(column))):
            return has_label(self.labels(column), values)
        if self.holds_times(column):
            numbers, wanted = self.times(column), lambda value: time_value(value, self.time, self._calendar(column))
        else:
            quantities = any(isinstance(each, str) for each in (*values, *bounds.values()))
            own = unit() if unit else self.unit(column, "where", None)[0] if quantities else PURE
            numbers, wanted = self.numbers(column, own), lambda value: magnitude(value, own)
        met = np.ones(len(numbers), bool)
        for key, bound in bounds.items():
            met &= _BOUNDS[key](np.where(_equal(numbers, wanted(bound)), wanted(bound), numbers), wanted(bound))
        hits = [_equal(numbers, wanted(value)) for value in values]
        for value, hit in zip(values, hits, strict=True):
            if not hit.any():
                present = (f"{each:g}" for each in np.unique(numbers[~np.isnan(numbers)])[:1000])
                raise InputError(f"no row has the value {value}; the column holds {listing(present)}")
        return met & np.any(hits, axis=0) if hits else met


def _start(axis: Axis, example: object) -> Any:
    if axis.start is None:
        raise InputError(f'a date needs the date of t = 0; under [domain], write start = "{example}"')
    return parse_date(axis.start)


def _durations(cells: list[Any], axis: Axis) -> list[Any]:
    """Where t = 0 is not midnight, 09:30:00 may as well be a time of day."""
    seconds = list(map(duration, cells))
    advice = 'for times of day, name the dates too, as in columns = { t = ["Date", "Time"] }'
    if None in seconds:
        raise CellError(seconds.index(None), f"{shorten(cells[seconds.index(None)])} is not h:mm:ss; {advice}")
    begins = parse_date(axis.start).time().isoformat() if axis.start else "00:00"
    if (opening := time_of_day(begins)) and (time_of_day(cells[0]) or 0) >= opening:
        raise CellError(0, f"{shorten(cells[0])} is ambiguous: a time of day, or the time since the start; {advice}")
    return seconds


def has_label(labels: np.ndarray, values: list[Any]) -> np.ndarray:
    """Which labels are among `values`, each of which some row must have."""
    present, chosen = np.unique(labels).tolist(), []
    for text in map(header_text, values):
        fits = [text] if text in present else [label for label in present if label.casefold() == text.casefold()]
        if not fits:
            raise no_such("row with the value", text, present)
        chosen += fits
    return np.isin(labels, chosen)


def time_value(value: float | str, axis: Axis | None, calendar: str | None = None) -> float:
    """A date, a quantity or a number, as a value of t."""
    unit = parse_unit(axis.unit if axis else None)
    if not is_date(value):
        return magnitude(value, unit)
    if axis is None or axis.start is None:
        raise InputError("a date needs the date of t = 0; give start under [domain]")
    return seconds_between(parse_date(axis.start), parse_date(str(value)), calendar) / unit.factor(parse_unit("s"))


def _equal(numbers: np.ndarray, value: float, tolerance: float = 1e-12) -> np.ndarray:
    """To rounding; to single precision where that is all the column has."""
    with np.errstate(over="ignore"):
        single = np.array_equal(numbers.astype(np.float32), numbers, equal_nan=True) and np.nansum(numbers % 1) > 0
    return np.isclose(numbers, value, rtol=max(1e-7 * single, tolerance), atol=0)


def _among(numbers: np.ndarray, values: list[float]) -> np.ndarray:
    """Which numbers equal one of the values, to the ten digits that a message shows, or five of a fill value."""
    hits = (_equal(numbers, value, 1e-9 if abs(value) < 1e15 else 1e-5) for value in values)
    return reduce(operator.or_, hits, np.zeros(len(numbers), bool))
