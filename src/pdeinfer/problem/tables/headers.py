"""Finding a column by its header, whatever its letter case and whether or not it ends in a unit."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import Any

from pdeinfer.errors import InputError
from pdeinfer.problem.messages import listing, shorten

type Name = str | int  # a header, or a column's number counted from 1

BRACKETS = re.compile(r"\[([^\[\]]*)\]|\(((?:[^()]|\([^()]*\))*)\)")
BEFORE_UNIT = re.compile(r"[,/]| in ")
COMMENT_MARK = r"[#%!;]+|//+|(?:/?\*+|--+|['$@])(?=\s|[^\W\d])"


def header_text(cell: Any) -> str:
    """A header or label with single blanks, and without the apostrophe that keeps a spreadsheet from evaluating it."""
    text = f"{cell:.15g}" if isinstance(cell, float) else "" if cell is None else str(cell)
    return " ".join(unicodedata.normalize("NFC", re.sub(r"^'(?=[-=+@])", "", text[:300])).split())


@lru_cache(maxsize=20_000)
def stems(header: str) -> tuple[str, str, str]:
    """The header, the same without a last pair of brackets, and its start up to anything that may be a unit."""
    short = re.sub(rf"\s*(?:{BRACKETS.pattern})$", "", header)
    return header, short, BEFORE_UNIT.split(re.split(r"[\[(]", header)[0])[0].strip() or header


@lru_cache(maxsize=20_000)
def _loose(text: str) -> str:
    return re.sub(rf"^(?:{COMMENT_MARK})(?=.)|[\s_]+", "", text.casefold())


def count_present(names: Sequence[str], headers: Sequence[str]) -> int:
    """How many of `names` fit some header."""
    present = {_loose(text) for header in headers for text in stems(header)}
    return sum(_loose(header_text(name)) in present for name in names)


def find(name: Name, headers: Sequence[str]) -> int | None:
    """The column that fits `name` most closely. Letter case is the last to go, as t and T often stand side by side."""
    if isinstance(name, int):
        return name - 1 if name <= len(headers) else None
    folds: tuple[Any, ...] = (str, _loose)
    for fold, stem in product(folds, range(3)):
        wanted = fold(header_text(name))
        found = [index for index, header in enumerate(headers) if fold(stems(header)[stem]) == wanted]
        if len(found) > 1 and stem < 2:
            raise InputError(
                f"the columns {listing(index + 1 for index in found)} all fit the header {shorten(name)}; "
                "give the number of the one that is meant"
            )
        if len(found) == 1:
            return found[0]
    return None
