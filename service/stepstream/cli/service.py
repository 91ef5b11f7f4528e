"""`stepstream serve`."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable
from typing import Annotated

import typer

from stepstream.cli.options import (
    AddressOption,
    ConfigArgument,
    JsonOption,
    LearnerArgument,
    SetOption,
    duration,
    interrupt,
    learner_command,
    refuse_inline,
    say,
)


def serve(
    config: ConfigArgument,
    learner: LearnerArgument = None,
    settings: SetOption = None,
    address: AddressOption = None,
    seconds: Annotated[float | None, duration("Serve for this long: 90, 90s, 5m or 2h.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Carry on from checkpoint.dir.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Run the service, with a live view, until Ctrl-C, `stepstream stop` or the end of its learner."""
    from stepstream.cli.learner import check_program, run_learner
    from stepstream.cli.view import live_view
    from stepstream.config import load_config
    from stepstream.service import start

    def watch(is_over: Callable[[], object] = lambda: False) -> bool:
        """Shows the service until it ends, time is up, or `is_over`. Returns whether time is up."""
        end = time.monotonic() + (math.inf if seconds is None else seconds)
        with live_view(run, as_json, beside_learner=bool(command)) as show_if_due:
            while True:
                show_if_due()
                if is_over() or time.monotonic() >= end or run.wait(timeout=0.1):
                    return time.monotonic() >= end

    if command := learner_command(learner):
        check_program(command)
    refuse_inline("serve", loaded := load_config(config, settings))
    signal.signal(signal.SIGTERM, interrupt)
    try:
        with start(loaded, address=address, resume=resume) as run:
            say(f"{run.name} is ready; attach with stepstream.connect({run.name!r})")
            if not command:
                watch()
                return
            code = run_learner(run, command, watch)
    except KeyboardInterrupt as sign:  # A learner has not run, or the last checkpoint was cut.
        code = 128 + (sign.args[0] if sign.args else signal.SIGINT) if command else 0
    raise typer.Exit(code)


COMMANDS = [serve]
