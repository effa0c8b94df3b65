"""A result as the terminal shows it. Users' text goes in as `Text`, which Rich never reads as markup."""

import io
import re
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from pdeinfer.results import summary
from pdeinfer.results.summary import Record

COLOURS = {True: "bold green", False: "bold red", None: "bold yellow"}


def printable(text: str) -> str:
    """`text` without the control characters that a terminal would obey."""
    return "".join(character if character.isprintable() or character == "\n" else " " for character in text)


def table(rows: Sequence[Sequence[str]]) -> Table:
    """Return a Rich table whose header is `rows[0]`."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name, *cells in zip(*rows, strict=True):
        numeric = all(re.fullmatch(r"[-+\d.,e%]*", cell) for cell in cells)
        made.add_column(Text(printable(name)), justify="right" if numeric else "left", overflow="fold", no_wrap=numeric)
    for row in rows[1:]:
        made.add_row(*(Text(printable(cell)) for cell in row))
    return made


def render(record: Record) -> Group:
    """Return the verdicts, tables and notes of a result."""
    return Group(*_verdicts(record), *_tables(record), *_remarks(record))


def _verdicts(record: Record) -> Iterator[RenderableType]:
    for verdict, words in (("trusted", summary.trust_in_words), ("adequate", summary.adequacy_in_words)):
        outcome = record[verdict]
        yield Text.assemble((f"{verdict}: {summary.answer(outcome)}", COLOURS[outcome]), f" ({words(record)})")
        yield from map(_finding, summary.failed_checks(record, verdict))


def _tables(record: Record) -> Iterator[RenderableType]:
    heading = ": ".join(filter(None, (summary.draws_are(record), record["title"])))
    for title, parts in (
        (heading, [summary.unknowns_table(record)]),
        ("Predictions", summary.prediction_tables(record["predictions"])),
        ("Validation", [summary.validation_table(record)] if record["adequate"] is not None else []),
    ):
        for number, rows in enumerate(filter(None, parts)):
            yield Text("" if number else f"\n{printable(title)}", "bold")
            yield table(rows)


def _remarks(record: Record) -> Iterator[RenderableType]:
    yield Text()
    yield from (_finding(check, indent=0) for check in summary.failed_checks(record, "note"))
    yield from (Text(printable(note), "dim") for note in record["notes"])
    method = f"{record['model']} model, {record['engine']} engine, {record['chains']} x {record['draws']} draws"
    yield Text(f"{method}, seed {record['seed']}, {record['seconds']:.1f} s", "dim")


def _finding(check: Record, indent: int = 2) -> RenderableType:
    text = Text.assemble((printable(check["name"]), "bold"), ": ", printable(check["detail"]))
    if check["advice"]:
        text.append("\n" + printable(check["advice"]), "italic")
    return Padding(text, (0, 0, 0, indent), expand=False)


def as_text(renderable: RenderableType) -> str:
    """Return what a terminal without colours would show."""
    console = Console(file=io.StringIO(), width=100, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(renderable)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
