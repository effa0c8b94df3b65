"""The unit that a file states for a column: in its header, under it, in a line above the table, or as an attribute.

What the file plainly states is used. What only may be a unit, as in h_cm, is never converted from: if it differs from
the unit that would be taken, the user is asked.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pdeinfer.errors import InputError
from pdeinfer.problem.tables.headers import BRACKETS, spellings, stems
from pdeinfer.problem.tables.numbers import is_blank
from pdeinfer.problem.tables.sheet import HEAD, Sheet
from pdeinfer.problem.units import PURE, Unit, everyday_unit, fitting_unit, parse_unit, units_in_name

_UNIT_WORD = re.compile(r"(?i)(?<![a-z])units?(?: of | for |(?![a-z]))")
_LONE_WORD = re.compile(r"(?<![\w/])(?<!\d )(?!in\b)(?:[^\W\d_]|°)[\w/^]+")  # that follows no number
_BETWEEN_CLAUSES = re.compile(r"[,;](?=[^,;]*\w[^,;]*(?:[:=]| in |[(\[][^,;]*[,;]))|;|(?<=[\])]),(?! *[-+\d])")
_BETWEEN_PARTS = re.compile(r"[,:=]| in | / |\s\s+(?=[^\d\s])|\[.*?\]|\(.*?\)")
_OF_A_NUMBER = re.compile(r"[\])=:][\s:=,]*[-+]?[\d.,]+$")  # as "Depth (m): 12" is, and so of no column


class Mention(NamedTuple):
    """A piece of text that may be a column's unit."""

    text: str
    place: str
    binding: bool = False  # whether it is there to be a unit, so that it is a fault if it is none that fits


type Remarks = dict[int | str | None, list[Mention]]


def remarks_in(sheet: Sheet) -> Remarks:
    """What the text around a table says of units, by the subject with which each clause begins.

    That is a column's index, a word such as "length", or "" for none. Under None is all that only may be a unit.
    """
    names = {f"column{index + 1}": index for index in range(len(sheet.headers))}
    for index, header in enumerate(sheet.headers):
        names |= {_subject(header): index} if header else {}
    remarks: Remarks = defaultdict(list)
    vague: dict[str, str] = {}
    before: int | str = ""  # the column whose name ended the last clause
    for line, cells in (*sheet.above, *(row for row in sheet.under if not row[1][1:]), *sheet.skipped[-HEAD:]):
        place, heading = f"{sheet.line_word} {line}", bool(np.all(line < sheet.lines[:1]))
        if len(cells) >= max(len(sheet.headers) - 1, 3) and all(cells[:3]) and _UNIT_WORD.search(str(cells[0])):
            for index, cell in enumerate(cells):  # a row of units
                remarks[index].append(Mention(str(cell), place))
        prose = re.sub(r"(?<=[:=]),|,(?= [:=(\[])|[\"'{}]|\.$", "", ", ".join(filter(None, map(str, cells)))[:300])
        for clause in _BETWEEN_CLAUSES.split(prose):
            says_unit = bool(_UNIT_WORD.search(clause))
            text = re.sub(r"^[^\w°%(\[]+|^%+ ", "", _UNIT_WORD.sub(":", clause))
            first, *others = [each.strip(" _") for each in _BETWEEN_PARTS.split(text) if each.strip(" _:%")] or [""]
            units = [*others, *(each.text for each in _mentions(text, place))]
            units = [each for each in units if says_unit or each not in names]
            subject = names.get(_subject(first), _subject(first))
            settled = heading and isinstance(subject, int) and any(map(everyday_unit, units))
            if says_unit and not units:
                subject, units = before, [first]
            before = names.get(_subject(others[-1] if others else first), "")
            if _OF_A_NUMBER.search(text):
                continue
            if heading and (says_unit or isinstance(subject, int)):
                remarks[subject] += [Mention(each, place, binding=says_unit and len(set(units)) == 1) for each in units]
            words = re.findall(r"\S*[^\W\d]\S*", text)
            telling = says_unit or " in " in text or any(_subject(word) in names for word in words)
            if telling or 2 * sum(bool(everyday_unit(word)) for word in words) > len(words):
                units += _LONE_WORD.findall(text)
            vague |= {each: place for each in units if not settled and each not in vague}
    return remarks | {None: [Mention(text, place) for text, place in vague.items() if everyday_unit(text)]}


def _subject(text: str) -> str:
    """A name as it is compared. A single letter keeps its case."""
    return spellings(text)[5 if stems(text)[2][1:] else 2]


def column_unit(sheet: Sheet, column: int, role: str, needed: Unit | None, remarks: Remarks) -> tuple[Unit, str]:
    """A column's unit, and where it came from. Where the file states none it is `needed`."""
    advice = f'state the unit with units = {{ {role} = "..." }}'
    if stated := _agreed(list(_own_mentions(sheet, column)), needed, advice):
        return stated
    subjects = [name.strip("[]") for name, _ in needed.dimensions] if needed and not needed.dimensions[1:] else []
    subjects += [""] * (role in ("value", "sd"))
    of_its_kind = [each._replace(binding=False) for subject in subjects for each in remarks.get(subject, ())]
    stated = _agreed(remarks.get(column, []), needed, advice) or _agreed(of_its_kind, needed, advice)
    taken, source = stated or (needed or PURE, "the values" if role == "sd" else "the problem")
    names = sheet.captions(column) | {"its long_name": sheet.attributes.get(column, {}).get("long_name", "")}
    hints = [(unit, place) for place, text in names.items() if needed for unit in units_in_name(text, taken)[:1]]
    if needed and not hints and not stated:
        vague = ((everyday_unit(each.text), each.place) for each in remarks.get(None, ()))
        hints = [(unit, place) for unit, place in vague if unit and unit.measures_like(taken)]
    for unit, place in hints:
        if not (unit.difference.equals(taken.difference) if role == "sd" else unit.equals(taken)):
            choice = advice.replace("...", str(unit)) if unit.measures_like(taken) else advice
            raise InputError(f"{place} may give the unit {unit}, but {source} has {taken}; {choice}")
    return taken, f"{source}, as {hints[0][1]} suggests" if hints and not stated else source


def _agreed(mentions: list[Mention], needed: Unit | None, advice: str) -> tuple[Unit, str] | None:
    """The one unit among the mentions that measures what is needed."""
    read = ((fitting_unit(text, needed), place, binding or text == "-") for text, place, binding in mentions)
    fits = [(unit, place) for unit, place, sure in read if unit and (sure or unit.is_everyday)]
    for unit, place in fits[1:]:
        if needed and not unit.equals(fits[0][0]):
            raise InputError(f"{fits[0][1]} gives the unit {fits[0][0]}, but {place} gives {unit}; {advice}")
    for text, place, binding in () if fits else mentions:
        first = everyday_unit(re.sub(r"\s\D*$", "", text))  # as in m a.s.l.
        if binding and not (needed and first and first.equals(needed)):
            try:
                parse_unit(text).factor(needed or PURE)
            except InputError as error:
                raise InputError(f"in {place}, {error} ({advice})") from None
    return fits[0] if fits else None


def _mentions(text: str, place: str) -> Iterator[Mention]:
    """What stands in brackets, after a comma, a slash or "in", or after a blank if it has a symbol such as °."""
    for match in BRACKETS.finditer(text):
        if inside := (match[1] or match[2] or "").strip():
            telling = match.end() == len(text) or (len(inside) > 1 and fitting_unit(inside, None) is not None)
            yield Mention(inside, place, binding=telling and text[: match.start()][-1:] != "/")
            yield Mention(re.split(r"[,;] ", inside.removeprefix("in "))[0], place)
    for whole in dict.fromkeys(stems(text)[1::-1]):
        for match in re.finditer(r"( / )|[,/]| in ", whole):
            yield Mention(whole[match.end() :].strip(), place, binding=bool(match[1]))
        if symbol := re.search(r"(?<![\d\W])\s*([°º℃℉]\S* ?\w?|%)|(?<![\d\W])\s+(\S+/\S+|[dD]eg\w* ?[CFK])$", whole):
            yield Mention(symbol[1] or symbol[2], place)


def _own_mentions(sheet: Sheet, column: int) -> Iterator[Mention]:
    if units := sheet.attributes.get(column, {}).get("unit"):
        yield Mention(units, "its attribute", binding=True)
    yield from _mentions(sheet.headers[column], "the header")
    for line, cells in sheet.under:
        if not is_blank(cell := "".join(cells[column : column + 1])) or cell == "-":
            text = re.sub(r"^[\[(](.*)[\])]$|^in (.*)", r"\1\2", cell)
            # In a row of units, and not of notes, each cell must be one.
            binding = text != cell or any(everyday_unit(re.sub(r"^[\d.]+ ", "", each)) for each in cells[:50])
            yield Mention(text, f"{sheet.line_word} {line}", binding and cell != "-")
