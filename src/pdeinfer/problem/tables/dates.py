"""Dates and clock times. One that can be read in two ways is refused."""

import datetime
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pdeinfer.errors import InputError
from pdeinfer.problem.messages import shorten
from pdeinfer.problem.units import fitting_unit, parse_unit

_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?!\d)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d])")
_MONTH_NAME = re.compile(r"(?i)(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*(?![a-z])")
_DURATION = re.compile(r"(?:(\d+) days?,? )?(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
_ISO_DURATION = re.compile(r"P(?=.*[DHMS]$)(?:(\d+)D)?(?:T(?:(\d+)H)?(?:(\d+)M)?(?:(\d+(?:\.\d+)?)S)?)?")
_EPOCH = re.compile(r"(?i)(\w+) since (\d+)-(\d+)-(\d+)(?:[ T]+(\d\d?)(?::(\d+)(?::([\d.]+))?)?)?\s*(.*)")
_OFFSET = r"\s*([-+\u2212]?)(\d\d?):?(\d\d)?"
_CLOCK = re.compile(r"(?i)([01]?\d|2[0-4]):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?(?:\s*([ap])m)?")


class CellError(InputError):
    """A fault in one cell of a column."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(cause)
        self.index = index


def is_date(cell: Any) -> bool:
    """Whether the cell is a date, or text that begins like one."""
    if not isinstance(cell, str):
        return isinstance(cell, datetime.date)
    text = cell.strip()
    named = len(text) < 50 and _MONTH_NAME.search(text) and len(re.findall(r"\d+", text)) >= 2
    return bool(_YEAR_FIRST.match(text) or _YEAR_LAST.match(text) or named)


def duration(cell: Any) -> float | None:
    """The seconds in a cell such as 40:30:00, 1 day 16:30:00 or PT40H30M."""
    if isinstance(cell, datetime.datetime) and cell.timetuple()[:2] in ((1900, 1), (1900, 2)):
        cell = cell - datetime.datetime(1899, 12, 31)  # as a spreadsheet holds a time of day past 24:00
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    if not (match := _DURATION.fullmatch(str(cell).strip()) or _ISO_DURATION.fullmatch(str(cell).strip())):
        return None
    days, hours, minutes, seconds = (float((part or "0").replace(",", ".")) for part in match.groups())
    return days * 86400 + hours * 3600 + minutes * 60 + seconds


def time_of_day(cell: Any) -> float | None:
    """The seconds since midnight in a cell such as 14:30 or 2:30:00 PM."""
    if not (match := _CLOCK.fullmatch(str(cell).strip())):
        return None
    hours = int(match[1]) % 12 + 12 * (match[4] in "pP") if match[4] else int(match[1])
    return hours * 3600 + int(match[2]) * 60 + float((match[3] or "0").replace(",", "."))


def parse_date(text: str) -> datetime.datetime:
    """A date in the problem file."""
    try:
        return datetime.datetime.fromisoformat(text.strip())
    except ValueError:
        raise InputError(f'{shorten(text)} is not a date in the form "2025-05-01 13:30"') from None


def zone_in(text: str) -> datetime.timezone | None:
    """The zone in a text such as "Date (UTC)" or "Date Time, GMT-04:00"."""
    if not (match := re.search(rf"(?i)(?<![a-z])(?:UTC|GMT)(?![a-z])(?:{_OFFSET}(?!\d))?", text)):
        return None
    minutes = (60 * int(match[2] or 0) + int(match[3] or 0)) * (1 if match[1] in (None, "", "+") else -1)
    return datetime.timezone(datetime.timedelta(minutes=minutes)) if abs(minutes) < 1440 else None


def epoch(units: str) -> tuple[float, datetime.datetime]:
    """The seconds in one step of a time axis in CF's "hours since 2025-05-01 00:00 -06:00", and when it is zero."""
    match = _EPOCH.fullmatch(units.strip())
    step = match and fitting_unit(match[1], parse_unit("s"))
    if match and step and step.scale < 1e6 and re.fullmatch(rf"(?:Z|UTC|GMT)?(?:{_OFFSET})?", match[8]):
        with suppress(ValueError, OverflowError):
            moment = datetime.datetime(*(int(part or 0) for part in match.groups()[1:6]))  # type: ignore[arg-type]
            moment += datetime.timedelta(seconds=float(match[7] or 0))
            return step.factor(parse_unit("s")), moment.replace(tzinfo=zone_in("UTC" + match[8].lstrip("ZUTCGM")))
    raise InputError(f"the times are in {shorten(units)}, and not in days or shorter steps since a date")


def seconds_between(start: datetime.datetime, moment: datetime.datetime, calendar: str | None = None) -> float:
    """The time from `start` to `moment`, counted in one of CF's calendars if it is given."""
    if (start.tzinfo is None) != (moment.tzinfo is None):
        raise InputError(
            f"of {moment.isoformat()} and the domain's start, {start.isoformat()}, only one has a time zone; "
            "write the start as the table's dates are written"
        )
    if calendar is None:
        return (moment - start).total_seconds()
    import cftime

    try:
        first, second = (
            cftime.datetime(*each.timetuple()[:6], each.microsecond, calendar=calendar.lower())
            - (each.utcoffset() or datetime.timedelta())
            for each in (start, moment)
        )
    except ValueError as error:
        raise InputError(f"in the calendar {shorten(calendar)}: {error}") from None
    return (second - first).total_seconds()


def parse_dates(cells: Sequence[Any], pattern: str | None) -> list[datetime.datetime]:
    """The dates in a column, by a `pattern` in strftime codes or else in any of the usual forms."""
    texts = [f"{cell:.0f}" if isinstance(cell, float) else str(cell).strip() for cell in cells]
    day_first = pattern is None and _day_first(texts)
    moments = []
    for index, (cell, text) in enumerate(zip(cells, texts, strict=True)):
        try:
            text, days = re.subn(r"(?<=[ T])24(?=:00(?::00(?:\.0+)?)?(?![:.\d]))", "00", text)  # the end of a day
            stated = pattern and not isinstance(cell, datetime.date)
            moment = datetime.datetime.strptime(text, pattern or "") if stated else _read(text, day_first)
            moments.append(moment + datetime.timedelta(days))
        except (ValueError, OverflowError, re.error):
            wanted = (
                f"a date in the form {pattern}" if pattern else 'a date; state its form, as in date_format = "%d/%m/%y"'
            )
            raise CellError(index, f"{shorten(text)} is not {wanted}") from None
    return moments


def _day_first(texts: Sequence[str]) -> bool:
    """A day above 12 settles the order for the whole column."""
    matches = [(index, match) for index, text in enumerate(texts) if (match := _YEAR_LAST.match(text))]
    for index, match in matches:
        if len(match[4]) == 2:
            advice = 'state the order, as in date_format = "%d/%m/%y %H:%M"'
            raise CellError(index, f"the year in {shorten(texts[index])} has two digits, which is ambiguous; {advice}")
    if any(int(match[1]) > 12 or match[2] == "." for _, match in matches):
        return True
    unclear = [index for index, match in matches if int(match[1]) != int(match[3])]
    if unclear and all(int(match[3]) <= 12 for _, match in matches):
        advice = 'state the order, as in date_format = "%d/%m/%Y %H:%M"'
        raise CellError(unclear[0], f"{shorten(texts[unclear[0]])} is ambiguous: day or month may come first; {advice}")
    return False


def _read(text: str, day_first: bool) -> datetime.datetime:
    if match := _YEAR_LAST.match(text):
        day, month = (match[1], match[3]) if day_first else (match[3], match[1])
        text = f"{match[4]}-{month:0>2}-{day:0>2}{text[match.end() :].replace(', ', ' ')}"
    if not is_date(text) or not re.search(r"\d{4}", text):
        raise ValueError(text)
    try:
        return datetime.datetime.fromisoformat(text)
    except ValueError:
        from dateutil.parser import parse

        # dateutil would read UTC+2 as POSIX does, with the opposite sign.
        return parse(re.sub(r"(?i)(?:UTC|GMT)\s*(?=[-+]\d)", "", text.replace("\u2212", "-")), tzinfos=_zone)


def _zone(name: str | None, offset: int | None) -> datetime.tzinfo | None:
    """An abbreviation such as CST names several zones."""
    if name and offset is None:
        raise ValueError(name)
    return None if offset is None else datetime.timezone(datetime.timedelta(seconds=offset))
