"""The arguments and options that several commands share."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from stepstream.support.units import parse_duration

if TYPE_CHECKING:
    from stepstream.config import Config


def interrupt(number: int, frame: object) -> None:
    """A signal handler that stops a command as Ctrl-C does."""
    raise KeyboardInterrupt(number)


def say(message: str) -> None:
    """Prints a line for the user that is no part of the command's result."""
    print(
        f"{message}\n", end="", file=sys.stderr, flush=True
    )  # In one piece, as a learner may share the log.


def print_result(as_json: bool, data: object, lines: Iterable[str]) -> None:
    """Prints a command's result: `data` on one line with `--json`, and otherwise `lines`."""
    print(json.dumps(data) if as_json else "\n".join(lines), flush=True)


def learner_command(words: list[str] | None) -> list[str]:
    """The words after `--`. Without it, a stray word such as a forgotten `--set`'s would be run."""
    if words and sys.argv[-len(words) - 1 :] != ["--", *words]:
        raise ValueError(
            f"{words[0]!r} is not expected here; a setting goes after --set, "
            "and a learner after --, as in `-- python train.py`"
        )
    return words or []


def refuse_inline(command: str, config: Config) -> None:
    """Raises ValueError if the config's backend is one that this command cannot run."""
    if config.backend == "inline":
        raise ValueError(
            f"`stepstream {command}` needs other processes, and backend=inline runs everything inside the "
            "learner's; add --set backend=ray, or call stepstream.start in the learner"
        )


def duration(help: str) -> object:
    """An option that takes `90`, `90s`, `5m`, `1.5h` or `inf`, and gives seconds."""
    return typer.Option(parser=_seconds, metavar="TIME", help=help)


def _seconds(text: str) -> float:
    try:
        seconds = math.inf if str(text).lower() in ("inf", "infinity") else parse_duration(text)
    except ValueError as error:
        raise typer.BadParameter(f"{text} {error}") from None
    if seconds < 0:
        raise typer.BadParameter(f"{text} must be at least 0")
    return seconds


ConfigArgument = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML or JSON config file.")]
LearnerArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[-- COMMAND...]", help="A learner, whose end also ends the service."),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in workers.count=4."),
]
AddressOption = Annotated[
    str | None, typer.Option("--address", help="The Ray cluster. Default: this machine.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
