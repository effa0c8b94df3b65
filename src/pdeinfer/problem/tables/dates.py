"""Dates and durations. One that can be read in two ways is refused."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from typing import Any

from pdeinfer.errors import InputError
from pdeinfer.problem.messages import shorten
from pdeinfer.problem.units import fitting_unit, parse_unit

_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d\S*)?)?")
_YEAR_FIRST = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d\d?(?!\d)|\d{8}T\d")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?!\d),?")
_MONTH_NAME = re.compile(r"(?i)(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*(?![a-z])")
_DURATION = re.compile(r"(?:(-?\d+) ?d(?:ays?)?,? \+?)?(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
_ISO_DURATION = re.compile(r"P(?=.*[DHMS]$)(?:#D)?(?:T(?:#H)?(?:#M)?(?:#S)?)?".replace("#", r"(\d+(?:\.\d+)?)"))
_OFFSET = r"\s*([-+\u2212]?)\s*(\d\d?):?(\d\d)?"
_EPOCH = rf"(?i)(\w+) since (\d+)-(\d+)-(\d+)(?:[ T]+(\d\d?)(?::(\d+)(?::([\d.]+))?)?)?\s*(?:Z|UTC|GMT)?({_OFFSET})?"
CLOCK = re.compile(r"(?<![^ T])\d\d?:\d\d.*")  # a time of day, with all that follows it


def is_date(cell: Any) -> bool:
    """Whether the cell is a date, or text that begins like one."""
    text = str(cell).strip()
    named = len(text) < 80 and _MONTH_NAME.search(text) and len(re.findall(r"\d+", text)) >= 2
    return bool(_YEAR_FIRST.match(text) or _YEAR_LAST.match(text) or named)


def duration(cell: Any) -> float | None:
    """The seconds in a cell such as 40:30:00, 1 day 16:30:00 or PT40H30M."""
    if isinstance(cell, datetime) and cell.year == 1900 and cell.month < 3:
        cell = cell - datetime(1899, 12, 31)  # as a spreadsheet holds a time of day past 24:00
    if not (match := _DURATION.fullmatch(str(cell).strip()) or _ISO_DURATION.fullmatch(str(cell).strip())):
        return None
    days, hours, minutes, seconds = (float(part.replace(",", ".")) for part in match.groups("0"))
    return days * 86400 + hours * 3600 + minutes * 60 + seconds


def parse_date(text: str) -> datetime:
    """A date in the problem file."""
    try:
        return datetime.fromisoformat(text.strip())
    except ValueError:
        raise InputError(f'{shorten(text)} is not a date in the form "2025-05-01 13:30"') from None


def zone_in(text: str) -> timezone | None:
    """The zone in a text such as "Date (UTC)" or "Date Time, GMT-04:00"."""
    if not (match := re.search(rf"(?i)(?<![a-z])(?:UTC|GMT)(?![a-z])(?:{_OFFSET}(?!\d))?", text)):
        return None
    minutes = (60 * int(match[2] or 0) + int(match[3] or 0)) * (1 if match[1] in (None, "", "+") else -1)
    return timezone(timedelta(minutes=minutes)) if abs(minutes) < 1440 else None


def epoch(units: str) -> tuple[float, datetime]:
    """The seconds in one step of a time axis in CF's "hours since 2025-05-01 00:00 -06:00", and when it is zero."""
    match, second = re.fullmatch(_EPOCH, units.strip()), parse_unit("s")
    with suppress(ValueError, OverflowError):
        if match and (step := fitting_unit(match[1], second)) and step.scale < 1e6:
            year, month, day, hour, minute = map(int, match.groups("0")[1:6])
            zero = datetime(year, month, day, hour, minute, tzinfo=zone_in(f"UTC{match[8] or ''}"))
            return step.factor(second), zero + timedelta(seconds=float(match[7] or 0))
    raise InputError(f"the times are in {shorten(units)}, and not in days or shorter steps since a date")


def seconds_between(start: datetime, moment: datetime, calendar: str | None = None) -> float:
    """The time from `start` to `moment`, counted in one of CF's calendars if it is given."""
    if (start.tzinfo is None) != (moment.tzinfo is None):
        both = f"{moment.isoformat()} and the domain's start, {start.isoformat()}"
        raise InputError(f"of {both}, only one has a time zone; write the start as the table's dates are written")
    if calendar is None:
        return (moment - start).total_seconds()
    import cftime

    try:  # the calendars differ only in their days
        days = [cftime.datetime(*each.timetuple()[:3], calendar=calendar.lower()) for each in (start, moment)]
    except ValueError as error:
        raise InputError(f"in the calendar {shorten(calendar)}: {error}") from None
    return (moment - start - (moment.date() - start.date()) + (days[1] - days[0])).total_seconds()


def day_comes_first(cells: Iterable[Any]) -> bool | None:
    """The order in a column of dates such as 13/05/2025; None unless a day above 12 settles it."""
    matches = [match for cell in cells if (match := _YEAR_LAST.match(str(cell).strip()))]
    if any(int(match[1]) > 12 or match[2] == "." for match in matches):
        return True
    return False if any(int(match[3]) > 12 for match in matches) else None


def parse_moment(text: str, pattern: str | None, day_first: bool | None) -> datetime:
    """A date in the strftime codes of `pattern`, which may leave out the time of day; else in any usual form."""
    if not pattern and _ISO.fullmatch(text):
        with suppress(ValueError):  # the commonest form, quickly
            return datetime.fromisoformat(text)
    plain, days = re.subn(r"(?<=[ T])24(?=:00(?::00(?:\.0+)?)?(?![:.\d]))", "00", text)  # the end of a day
    if pattern:
        with suppress(ValueError, re.error):  # a spreadsheet's own dates stay in ISO form
            clock = "" if re.search("%[HIXc]", pattern) else "".join(CLOCK.findall(plain))
            moment = datetime.strptime(plain.removesuffix(clock).rstrip(), pattern)
            plain = f"{moment.date()} {clock}" if clock else str(moment)
    elif match := _YEAR_LAST.match(plain):
        if len(match[4]) == 2 or (day_first is None and int(match[1]) != int(match[3])):
            doubt, year = ("its year has two digits", "%y") if len(match[4]) == 2 else ("day and month may swap", "%Y")
            raise InputError(f'{shorten(text)} is ambiguous: {doubt}; write, for example, date_format = "%d/%m/{year}"')
        day, month = (match[1], match[3]) if day_first else (match[3], match[1])
        plain = f"{match[4]}-{month:0>2}-{day:0>2}{plain[match.end() :]}"
    with suppress(ValueError, OverflowError):
        if _ISO.match(plain) if pattern else is_date(plain) and re.search(r"\d{4}", plain):
            return _usual_form(plain) + timedelta(days)
    wanted = f"a date in the form {pattern}" if pattern else 'a date; state its form, as in date_format = "%d/%m/%y"'
    raise InputError(f"{shorten(text)} is not {wanted}")


def _usual_form(text: str) -> datetime:
    if re.search(r"\d[ T]\d\d?(:\d\d)?[.,]\d", text):  # both parsers would misread 12.30
        raise ValueError(text)
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    from dateutil.parser import parse

    # dateutil would read UTC+2 as POSIX does, with the opposite sign.
    text = re.sub(r"(?i)\(?(?:UTC|GMT)\s*([-+])\s*([\d:]+)\)?", r"\1\2", text.replace("\u2212", "-"))
    return parse(text, default=datetime(2000, 1, 1), tzinfos=_zone)


def _zone(name: str | None, offset: int | None) -> timezone | None:
    if name and offset is None:  # an abbreviation such as CST names several zones
        raise ValueError(name)
    return None if offset is None else timezone(timedelta(seconds=offset))
