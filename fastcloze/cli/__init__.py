"""The command line: parse, call, print. Heavy modules are imported inside the commands."""

import io
import os
import signal
import sys
from typing import Annotated

import typer

from fastcloze import errors
from fastcloze.cli import bench_command, check_command, engine_commands, study_commands
from fastcloze.cli.display import say, show_notices
from fastcloze.cli.options import Command, Group
from fastcloze.errors import FastclozeError
from fastcloze.version import __version__

app = typer.Typer(
    cls=Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
_command = app.command(cls=Command)
_command(engine_commands.score)
_command(engine_commands.embed)
_command(engine_commands.words)
_command(engine_commands.predict)
_command(study_commands.choose)
_command(study_commands.prime)
_command(study_commands.stimuli)
_command(study_commands.similarity)
_command(check_command.check)
_command(bench_command.bench)
_command(engine_commands.export)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fastcloze {__version__}")
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """High-throughput surprisal and hidden layers from masked and causal language models."""


class _Stopped(BaseException):
    """Unlike KeyboardInterrupt, typer lets this through."""


def _stop(number: int, frame: object) -> None:
    signal.signal(number, signal.SIG_DFL)  # A second signal ends the process at once.
    raise _Stopped(number)


def main() -> None:
    show_notices()
    errors.Option.shows_flags = True
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For terminals without Unicode.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, _stop)
    try:
        app(prog_name="fastcloze")
    except _Stopped as stop:
        say(" ".join(["Stopped.", *getattr(stop, "__notes__", ["No output was changed."])]))
        sys.exit(128 + stop.args[0])
    except FastclozeError as error:
        say(f"Error: {error}")
        sys.exit(1)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        place = f": {error.filename}" if error.filename else ""
        say(f"Error: {cause}{place}. Mend that, and run it again.")
        sys.exit(1)
