"""The list of commands, and how their errors are reported."""

import functools
import gc
import logging
import warnings
from collections.abc import Callable
from concurrent.futures import BrokenExecutor

import typer

from pdeinfer import ranks
from pdeinfer.caches import use_caches
from pdeinfer.cli import commands, studies
from pdeinfer.cli.console import say
from pdeinfer.cli.options import ExitStatus
from pdeinfer.errors import InferenceError, InputError
from pdeinfer.results.store import folder

app = typer.Typer(
    help="Bayesian inference in PDE models.",
    epilog="Exit status: 0 trusted, 3 saved but not trusted, 2 bad input, 1 could not finish, 130 interrupted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _with_status(command: Callable[..., ExitStatus]) -> Callable[..., None]:
    @functools.wraps(command)
    def wrapped(**arguments: object) -> None:
        try:
            ranks.join_command()
            status = command(**arguments)
        except Exception as error:
            if not isinstance(error, InputError | InferenceError):  # which all ranks meet together
                ranks.leave()
            if not isinstance(error, InputError | InferenceError | OSError | MemoryError | BrokenExecutor):
                raise
            say(f"error: {str(error) or 'out of memory'}", stderr=True)
            status = ExitStatus.BAD_INPUT if isinstance(error, InputError) else ExitStatus.FAILED
        except KeyboardInterrupt:
            say("interrupted before there was a result to save", stderr=True)
            status = ExitStatus.INTERRUPTED
        raise typer.Exit(status)

    return wrapped


def _show_version(asked: bool) -> None:
    if asked:
        import importlib.metadata

        say(f"pdeinfer {importlib.metadata.version('pdeinfer')}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", help="Show the version.", callback=_show_version),
) -> None:
    pass


for _command in (*commands.ALL, *studies.ALL):
    app.command()(_with_status(_command))


def main() -> None:
    """Run the command with the arguments in `sys.argv`."""
    use_caches()
    folder.log.setLevel(logging.ERROR)  # the commands say the same among their results
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")  # as on a full disk
    # Imports and tracing make many objects and little garbage. A small run ends before the first collection.
    gc.set_threshold(600_000)
    gc.callbacks.append(lambda *_: gc.set_threshold(200_000))
    try:
        app(prog_name="pdeinfer")
    finally:
        gc.freeze()  # the interpreter would search them all once more on its way out
