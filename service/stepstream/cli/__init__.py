"""The `stepstream` command. Each of its `COMMANDS` imports what it needs as it runs, so `--help` is quick."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from stepstream import __version__
from stepstream.cli import check, datasets, operate, play, project, service, submit
from stepstream.errors import ServiceError
from stepstream_workers.tracebacks import shows_all_frames, user_traceback

COMMANDS: list[Callable[..., None]] = [
    project.init,
    project.schema,
    service.serve,
    operate.list_,
    operate.status,
    operate.logs,
    operate.checkpoint,
    operate.scale,
    operate.stop,
    check.check,
    check.envs,
    play.play,
    datasets.collect,
    datasets.inspect,
    datasets.export,
    datasets.import_,
    submit.submit,
]


def main() -> None:
    """Runs the command. A user's mistake, or a failed service, prints its message and exits with 1."""
    app = typer.Typer(callback=_options, no_args_is_help=True, pretty_exceptions_enable=False)
    for command in COMMANDS:
        app.command(command.__name__.rstrip("_"))(command)
    try:
        app(prog_name="stepstream")
    except Exception as error:
        if isinstance(error, ValueError | OSError | ServiceError) and not shows_all_frames():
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
