"""Finding a column by its header, whatever its letter case and whether or not it ends in a unit."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from pdeinfer.errors import InputError
from pdeinfer.problem.messages import listing, shorten

type Name = str | int  # a header, or a column's number counted from 1

BRACKETS = re.compile(r"\[([^\[\]]*)\]|\(((?:[^()]|\([^()]*\))*)\)")
COMMENT_MARK = r"[#%!;]+|//+|(?:/?\*+|--+|['$@])(?=\s|[^\W\d])"


def header_text(cell: Any) -> str:
    """A header or label with single blanks, and without the apostrophe that keeps a spreadsheet from evaluating it."""
    text = "" if cell is None or cell != cell else f"{cell:.15g}" if isinstance(cell, float) else str(cell)
    return " ".join(unicodedata.normalize("NFC", re.sub(r"^'(?=[-=+@])", "", text[:300])).split())


def stems(header: str) -> tuple[str, str, str]:
    """The header, the same without a last pair of brackets, and its start up to anything that may be a unit."""
    short = re.sub(rf"\s*(?:{BRACKETS.pattern})$", "", header)
    return header, short, re.split(r"[\[(,/]| in ", header)[0].strip() or header


@lru_cache(maxsize=20_000)
def spellings(header: str) -> tuple[str, ...]:
    """The stems, and then the same without letter case, blanks, underscores or a comment mark."""
    loose = (re.sub(rf"^(?:{COMMENT_MARK})(?=.)|[\s_]+", "", text.casefold()) for text in stems(header))
    return *stems(header), *loose


def find(name: Name, headers: Sequence[str]) -> int | None:
    """The column that fits `name` most closely. Letter case is the last to go, as t and T often stand side by side."""
    if isinstance(name, int):
        return name - 1 if name <= len(headers) else None
    for level in range(6):
        wanted = spellings(header_text(name))[level // 3 * 3]
        found = [index + 1 for index, header in enumerate(headers) if spellings(header)[level] == wanted]
        if len(found) > 1 and level % 3 < 2:
            advice = "give the number of the one that is meant"
            raise InputError(f"the columns {listing(found)} all fit the header {shorten(name)}; {advice}")
        if len(found) == 1:
            return found[0] - 1
    return None
