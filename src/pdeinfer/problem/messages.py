"""The parts of an error message: the place, and the nearest valid choice."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from pdeinfer.errors import InputError


@contextmanager
def at(place: str) -> Iterator[None]:
    """Put `place` in front of any `InputError` raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}" if place else str(error)) from None


def shorten(text: object, length: int = 70) -> str:
    """Quoted, with control characters escaped."""
    text = str(text)
    return repr(text if len(text) <= length else text[: length - 3] + "...")


def listing(choices: Iterable[object], most: int = 20) -> str:
    """Return the choices with commas between them, cut short if there are many."""
    names = [shorten(choice, 40)[1:-1] for choice in choices]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def nearest(name: object, choices: Iterable[object], cutoff: float = 0.5) -> str | None:
    """Return the choice that is spelt most like `name`, if any is close."""
    folded = {str(choice)[:100].casefold(): str(choice) for choice in choices}
    close = difflib.get_close_matches(str(name)[:100].casefold(), folded, n=1, cutoff=cutoff)
    return folded[close[0]] if close else None


def no_such(kind: str, name: object, choices: Iterable[object]) -> InputError:
    """The error for a name that is not among `choices`."""
    choices = list(choices)
    close = nearest(name, choices[:5000])
    hint = f"; did you mean {shorten(close)}?" if close else "."
    valid = f"The choices are: {listing(choices)}" if choices else "None is available here"
    return InputError(f"there is no {kind} {shorten(name)}{hint} {valid}")
