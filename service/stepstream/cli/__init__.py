"""The `stepstream` command. Each module in `_MODULES` lists its own `COMMANDS`, and imports lazily."""

import importlib
import sys
from typing import Annotated

import typer

from stepstream import __version__
from stepstream.errors import ServiceError, UserCodeError
from stepstream_workers.tracebacks import shows_all_frames, user_traceback

_MODULES = ("project", "service", "operate", "check", "play", "datasets", "submit")


def main() -> None:
    """Runs the command. A user's mistake, or a failed service, prints its message and exits with 1."""
    app = typer.Typer(callback=_options, no_args_is_help=True, pretty_exceptions_enable=False)
    for name in _MODULES:
        for command in importlib.import_module(f"{__name__}.{name}").COMMANDS:
            app.command(command.__name__.rstrip("_"))(command)
    try:
        app(prog_name="stepstream")
    except Exception as error:
        if isinstance(error, ValueError | OSError | ServiceError | UserCodeError) and not shows_all_frames():
            print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        else:
            print(user_traceback(error), file=sys.stderr)
        sys.exit(1)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"stepstream {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Stream steps from JAX or Gymnasium environments to a learner or a dataset."""
