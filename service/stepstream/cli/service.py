"""`stepstream serve`."""

from __future__ import annotations

import signal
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
    from stepstream.cli.view import watch
    from stepstream.config import load_config
    from stepstream.service import start

    if command := learner_command(learner):
        check_program(command)
    refuse_inline("serve", loaded := load_config(config, settings))
    signal.signal(signal.SIGTERM, interrupt)
    try:
        with start(loaded, address=address, resume=resume) as run:
            say(f"{run.name} is ready; attach with stepstream.connect({run.name!r})")
            if not command:
                watch(run, as_json, seconds)
                return
            code = run_learner(run, command, as_json, seconds)
    except KeyboardInterrupt as sign:  # A learner has not run, or the last checkpoint was cut.
        code = 128 + (sign.args[0] if sign.args else signal.SIGINT) if command else 0
    raise typer.Exit(code)
