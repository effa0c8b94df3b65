"""The unit that a file states for a column: in its header, under it, in a line above the table, or as an attribute.

What the file plainly states is used. What only may be a unit, as in h_cm, is never converted from: if it differs from
the unit that would be taken, the user is asked.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from pdeinfer.errors import InputError
from pdeinfer.problem.tables.headers import BEFORE_UNIT, BRACKETS, stems
from pdeinfer.problem.tables.sheet import Sheet
from pdeinfer.problem.units import PURE, Unit, everyday_unit, fitting_unit, parse_unit, units_in_name

_UNIT_WORD = re.compile(r"(?i)(?<![a-z])units?(?![a-z])")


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
    named, general, loose = _preamble_mentions(sheet, column, needed, role not in ("value", "sd"))
    stated = _agreed(named, needed, advice) or _agreed(general, needed, advice)
    taken, source = stated or (needed or PURE, "the values" if role == "sd" else "the problem")
    names = [Mention(header, "the header")]
    names += [Mention(cells[column], f"{sheet.line_word} {line}") for line, cells in sheet.under if cells[column:]]
    hints = [(unit, each) for each in names for unit in units_in_name(each.text, taken)[:1]] if needed else []
    if needed and not hints and not stated:
        hints = [(unit, each) for each in loose if (unit := everyday_unit(each.text)) and unit.measures_like(taken)]
    for unit, mention in hints:
        if not (unit.difference.equals(taken.difference) if role == "sd" else unit.equals(taken)):
            choice = advice.replace("...", str(unit)) if unit.measures_like(taken) else advice
            raise InputError(f"{mention.place} may give the unit {unit}, but {source} has {taken}; {choice}")
    return taken, f"{source}, as {hints[0][1].place} suggests" if hints and not stated else source


def _agreed(mentions: list[Mention], needed: Unit | None, advice: str) -> tuple[Unit, str] | None:
    """The one unit among the mentions that measures what is needed."""
    read = [(fitting_unit(each.text, needed), each) for each in mentions]
    fits = [(unit, each.place) for unit, each in read if unit and (each.binding or unit.is_everyday)]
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
            yield Mention(inside, place, binding=match.end() == len(text) and text[: match.start()][-1:] != "/")
    for whole in {text, stems(text)[1]}:
        for match in separators.finditer(whole):
            yield Mention(whole[match.end() :].strip(), place, binding=f"{match[0]:^3}" == " / " and " / " in whole)
        if symbol := re.search(r"(?<![\d\W])\s*([°º℃℉%].*)|(?<![\d\W])\s+(\S+/\S+|[dD]eg\w* ?[CFK])$", whole):
            yield Mention(symbol[1] or symbol[2], place)


def _own_mentions(sheet: Sheet, column: int) -> Iterator[Mention]:
    if units := sheet.attributes.get(column, {}).get("units", "").strip():
        yield Mention(units, "its attribute", binding=True)
    yield from _mentions(sheet.headers[column], "the header")
    for line, cells in sheet.under:
        texts = [re.sub(r"^[\[(](.*)[\])]$", r"\1", cell) for cell in cells]
        if "".join(texts[column : column + 1]):  # in a row of units, and not of notes, each cell must be one
            binding = any(everyday_unit(re.sub(r"^[\d.]+ ", "", text)) for text in texts[:50])
            yield Mention(texts[column], f"{sheet.line_word} {line}", binding or texts[column] != cells[column])


def _preamble_mentions(
    sheet: Sheet, column: int, needed: Unit | None, coordinate: bool
) -> tuple[list[Mention], list[Mention], list[Mention]]:
    """From the lines above the table: those about this column, those about all of its kind, and any others."""
    named: list[Mention] = []
    general: list[Mention] = []
    loose: list[Mention] = []
    names = [stems(header)[2] for header in sheet.headers]
    patterns = {index: _word(name) for index, name in enumerate(names) if name and (index < 50 or index == column)}
    kinds = [name.strip("[]") for name, power in needed.dimensions if power == 1] if needed else []
    heading: set[int] = set()  # the columns that the line before named
    for line, cells in sheet.above:
        place, filled = f"{sheet.line_word} {line}", [cell for cell in cells if cell]
        if (
            len(cells) >= len(names) - 1
            and cells[column:]
            and column
            and len(filled) > 2
            and _UNIT_WORD.search(cells[0])
        ):
            named.append(Mention(cells[column], place))
            continue
        if len(cells) == len(names) and line >= sheet.above[-1][0] - 2 and len(cells[column]) > 1:
            loose += [Mention(cells[column], place), *_mentions(cells[column], place)]  # a header of several rows
        text = re.sub(r"(?<=[:=]),|,(?= [:=(\[])|(?<=\bin),", "", ", ".join(filled))[:300]
        about: set[int] = set()
        for clause in re.split(r"[,;](?=[^,;]*\w[^,;]*(?:[:=]| in |[(\[][^,;]*[,;]))|;|(?<=[\])]),", text):
            about = {index for index, pattern in patterns.items() if pattern.search(clause)}
            says_unit = bool(_UNIT_WORD.search(clause))
            rest = patterns[column].sub("", clause) if column in about else clause
            mentions = _mentions(clause, place, re.compile(r"[,:=]| in |\s/\s|(?i:units?) (?![:=(\[])"))
            found = [each._replace(binding=False) for each in mentions if says_unit or each.text not in names]
            # The other words of "Length unit: mm" say which columns it is for.
            key = (
                re.sub(r"[\W_]", "", _UNIT_WORD.sub("", "".join(clause.rsplit(found[0].text, 1)))).lower()
                if found
                else ""
            )
            numbered = bool(re.search(r"(?<![\w^-])\d", rest))  # as in "Depth (m): 12"
            if (about or (heading if says_unit and not key else None)) == {column} and not numbered:
                named += [each._replace(binding=says_unit and ":" not in each.text) for each in found]
            elif says_unit and not about and (key in kinds or not (key or heading or coordinate)):
                general += found
            elif column in about or not (about or (numbered and not says_unit)):
                loose += [each._replace(text=text) for each in found for text in {each.text, each.text.split(" ")[0]}]
        heading = about
    return named, general, loose


def _word(name: str) -> re.Pattern[str]:
    """A header among other words. A single letter must keep its case."""
    parts = r"[\W_]+".join(map(re.escape, re.split(r"[\s_]+", name)))
    return re.compile(rf"(?<![^\W_]){parts}(?![^\W_]|/)", re.IGNORECASE if len(name) > 1 else 0)
