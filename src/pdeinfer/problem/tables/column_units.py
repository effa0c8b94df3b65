"""The unit that a file states for a column: in its header, under it, in a line above the table, or as an attribute.

What the file plainly states is used. What only may be a unit, as in h_cm, is never converted from: if it differs from
the unit that would be taken, the user is asked.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from pdeinfer.errors import InputError
from pdeinfer.problem.tables.headers import BEFORE_UNIT, BRACKETS, stems
from pdeinfer.problem.tables.numbers import is_blank
from pdeinfer.problem.tables.sheet import Sheet
from pdeinfer.problem.units import PURE, Unit, everyday_unit, fitting_unit, parse_unit, units_in_name

_UNIT_WORD = re.compile(r"(?i)(?<![a-z])units?(?![a-z])")
_BEFORE_UNIT_IN_PROSE = re.compile(r"[,:=]| in | / |(?i:units?) (?![:=(\[]|in )")
_LONE_WORD = re.compile(r"(?<![\w/])(?<!\d )(?!in\b)(?:[^\W\d_]|°)[\w/^]+")  # that follows no number
_BETWEEN_CLAUSES = re.compile(r"[,;](?=[^,;]*\w[^,;]*(?:[:=]| in |[(\[][^,;]*[,;]))|;|(?<=[\])]),")


class Mention(NamedTuple):
    """A piece of text that may be a column's unit."""

    text: str
    place: str
    binding: bool = False  # whether it is there to be a unit, so that it is a fault if it is none that fits


def column_unit(sheet: Sheet, column: int, role: str, needed: Unit | None) -> tuple[Unit, str]:
    """A column's unit, and where it came from. Where the file states none it is `needed`."""
    header, advice = sheet.headers[column], f'state the unit with units = {{ {role} = "..." }}'
    if stated := _agreed(list(_own_mentions(sheet, column)), needed, advice):
        return stated
    above = _preamble_mentions(sheet, column, needed, role)
    stated = _agreed(above["column"], needed, advice) or _agreed(above["kind"], needed, advice)
    taken, source = stated or (needed or PURE, "the values" if role == "sd" else "the problem")
    names = [Mention(header, "the header")]
    names += [Mention(cells[column], f"{sheet.line_word} {line}") for line, cells in sheet.under if cells[column:]]
    hints = [(unit, each) for each in names for unit in units_in_name(each.text, taken)[:1]] if needed else []
    if needed and not hints and not stated:
        hints = [
            (unit, each) for each in above["other"] if (unit := everyday_unit(each.text)) and unit.measures_like(taken)
        ]
    for unit, mention in hints:
        if not (unit.difference.equals(taken.difference) if role == "sd" else unit.equals(taken)):
            choice = advice.replace("...", str(unit)) if unit.measures_like(taken) else advice
            raise InputError(f"{mention.place} may give the unit {unit}, but {source} has {taken}; {choice}")
    return taken, f"{source}, as {hints[0][1].place} suggests" if hints and not stated else source


def _agreed(mentions: list[Mention], needed: Unit | None, advice: str) -> tuple[Unit, str] | None:
    """The one unit among the mentions that measures what is needed."""
    read = [(fitting_unit(each.text, needed), each) for each in mentions]
    fits = [
        (unit, each.place) for unit, each in read if unit and (each.binding or each.text == "-" or unit.is_everyday)
    ]
    for unit, place in fits[1:]:
        if needed and not unit.equals(fits[0][0]):
            raise InputError(f"{fits[0][1]} gives the unit {fits[0][0]}, but {place} gives {unit}; {advice}")
    for text, place, binding in () if fits else mentions:
        start = re.fullmatch(r"(\S+)\s\D*", text)  # as in m a.s.l.
        first = everyday_unit(start[1]) if start else None
        if binding and not (needed and first and first.equals(needed)):
            try:
                parse_unit(text).factor(needed or PURE)
            except InputError as error:
                raise InputError(f"in {place}, {error} ({advice})") from None
    return fits[0] if fits else None


def _mentions(text: str, place: str, separators: re.Pattern[str] = BEFORE_UNIT) -> Iterator[Mention]:
    """What stands in brackets, after a comma, a slash or "in", or after a blank if it has a symbol such as °."""
    for match in BRACKETS.finditer(text):
        if inside := (match[1] or match[2] or "").strip():
            telling = match.end() == len(text) or (len(inside) > 1 and fitting_unit(inside, None) is not None)
            yield Mention(inside, place, binding=telling and text[: match.start()][-1:] != "/")
            yield Mention(re.split(r"[,;] ", inside.removeprefix("in "))[0], place)
    for whole in dict.fromkeys(stems(text)[1::-1]):
        for match in separators.finditer(whole):
            if tail := whole[match.end() :].strip():
                yield Mention(tail, place, binding=whole[match.start() - 1 : match.end() + 1] == " / ")
        if symbol := re.search(r"(?<![\d\W])\s*([°º℃℉%].*)|(?<![\d\W])\s+(\S+/\S+|[dD]eg\w* ?[CFK])$", whole):
            yield Mention(symbol[1] or symbol[2], place)


def _own_mentions(sheet: Sheet, column: int) -> Iterator[Mention]:
    if units := sheet.attributes.get(column, {}).get("units", "").strip():
        yield Mention(units, "its attribute", binding=True)
    yield from _mentions(sheet.headers[column], "the header")
    for line, cells in sheet.under:
        texts = [re.sub(r"^[\[(](.*)[\])]$", r"\1", cell) for cell in cells]
        if "".join(texts[column : column + 1]):  # in a row of units, and not of notes, each cell must be one
            binding = texts[column] != cells[column] or any(
                everyday_unit(re.sub(r"^[\d.]+ ", "", each)) for each in texts[:50]
            )
            yield Mention(texts[column], f"{sheet.line_word} {line}", binding and not is_blank(texts[column]))


def _preamble_mentions(sheet: Sheet, column: int, needed: Unit | None, role: str) -> dict[str, list[Mention]]:
    """From the lines above the table: those for this "column", those for all of its "kind", and any "other"."""
    found: dict[str, list[Mention]] = {"column": [], "kind": [], "other": []}
    names = tuple(stems(header)[2] for header in sheet.headers)
    kinds = [name.strip("[]") for name, _ in needed.dimensions] if needed and not needed.dimensions[1:] else []
    is_value = role in ("value", "sd")
    before: set[int] = set()  # the columns that the line before names
    for line, cells in sheet.above:
        place, own = f"{sheet.line_word} {line}", "".join(cells[column : column + 1])
        if len(cells) >= len(names) - 1 and all(cells[:3]) and cells[2:] and _UNIT_WORD.search(cells[0]) and own:
            found["column"].append(Mention(own, place))  # a row of units
        elif len(cells) == len(names) and line >= sheet.above[-1][0] - 2 and len(own) > 1:
            found["other"] += [Mention(own, place), *_mentions(own, place)]  # a header of several rows
        for clause in _clauses(", ".join(filter(None, cells))[:300], names):
            about, plain = clause.columns, clause.says_unit and not clause.words
            if (about or (before if plain else None)) == {column} and not clause.has_number:
                found["column"] += [Mention(text, place, binding=plain) for text in clause.units]
            elif clause.says_unit and not about and (clause.words in kinds or (plain and is_value and not before)):
                found["kind"] += [Mention(text, place) for text in clause.units]
            if column in about or not (about or (clause.has_number and not clause.says_unit)):
                found["other"] += [Mention(text, place) for text in clause.units]
                if about or clause.says_unit or " in " in clause.text:
                    found["other"] += [Mention(word, place) for word in _LONE_WORD.findall(clause.text)]
            before = about
    return found


class _Clause(NamedTuple):
    text: str
    units: list[str]  # its parts that may be one
    columns: set[int]  # that it names
    words: str  # what is left, such as "length" of "Length unit: mm"
    says_unit: bool
    has_number: bool  # as "Depth (m): 12" has, which is about that number and no column


@lru_cache(maxsize=1000)
def _clauses(line: str, names: tuple[str, ...]) -> list[_Clause]:
    clauses = []
    for text in _BETWEEN_CLAUSES.split(re.sub(r"(?<=[:=]),|,(?= [:=(\[])|[\"']|\.$", "", line)):
        says_unit = bool(_UNIT_WORD.search(text))
        units = [
            each.text for each in _mentions(text, "", _BEFORE_UNIT_IN_PROSE) if says_unit or each.text not in names
        ]
        unit = min(units, key=lambda each: (fitting_unit(each, None) is None, len(each)), default="")
        words = _UNIT_WORD.sub("", "".join(text.rsplit(unit, 1)) if fitting_unit(unit, None) else text)
        about = {index for index, name in enumerate(names) if _word(name).search(words)}
        for index in about:
            words = _word(names[index]).sub("", words)
        has_number = bool(re.search(r"(?<![\w^-])\d", words)) or unit == "1"
        clauses.append(_Clause(text, units, about, re.sub(r"[\W_]", "", words).lower(), says_unit, has_number))
    return clauses


@lru_cache(maxsize=20_000)
def _word(name: str) -> re.Pattern[str]:
    """A header among other words. A single letter must keep its case."""
    parts = r"[\W_]+".join(map(re.escape, filter(None, re.split(r"[\W_]+", name)))) or "(?!)"
    return re.compile(rf"(?<![^\W_]){parts}(?![^\W_]|/)", re.IGNORECASE if len(name) > 1 else 0)
