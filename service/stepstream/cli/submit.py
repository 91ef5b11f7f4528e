"""`stepstream submit`."""

import math
import secrets
import shlex
import sys
from typing import Annotated

import typer

from stepstream.cli.dashboard import default_address, follow
from stepstream.cli.options import (
    ConfigArgument,
    JsonOption,
    LearnerArgument,
    SetOption,
    duration,
    learner_command,
    print_result,
    refuse_inline,
    say,
)
from stepstream.support.units import parse_count


def submit(
    config: ConfigArgument,
    command: LearnerArgument = None,
    address: Annotated[
        str | None, typer.Option(metavar="URL", help="The Ray dashboard, as in http://HEAD:8265.")
    ] = None,
    overrides: SetOption = None,
    wait: Annotated[bool, typer.Option(help="Follow the log, and exit with the job's code.")] = True,
    seconds: Annotated[float | None, duration("Serve for this long: 90, 90s, 5m or 2h.")] = None,
    steps: Annotated[str | None, typer.Option(metavar="N", help="Collect this many steps.")] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="The dataset's folder or URI.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue a checkpoint or a dataset.")] = False,
    learner_gpus: Annotated[float, typer.Option(metavar="N", help="GPUs for the learner, on one node.")] = 0,
    serve: Annotated[
        bool, typer.Option(help="Start the service. Give --no-serve if the learner calls stepstream.start.")
    ] = True,
    as_json: JsonOption = False,
) -> None:
    """Run serve as a Ray job, with a learner if one follows --; with --steps and --out, collect."""
    from stepstream.config import load_config
    from stepstream.runtime.submit.api import JobsClient
    from stepstream.runtime.submit.job import exit_code, submit_job
    from stepstream.runtime.submit.learner import plan_learner

    arguments = job_arguments(seconds, steps, out, resume)
    serves = arguments[0] == "serve"
    command = learner_command(command)
    if command and not serves:
        raise ValueError("a job that collects has no learner; leave out --steps and --out, or the command")
    if not command and (learner_gpus or not serve):
        raise ValueError("--learner-gpus and --no-serve need a learner; add one, as in `-- python train.py`")
    if not serve and (overrides or resume or seconds):
        raise ValueError(
            "--set, --seconds and --resume cannot reach a service that the learner starts itself; pass the "
            "setting to its stepstream.start, or have it call stepstream.connect() and leave out --no-serve"
        )
    settings = load_config(config, overrides, replay=serves, suites=False, relative=not serves)
    refuse_inline("submit", settings)
    learner = plan_learner(command, settings, config, learner_gpus, serve) if command else None
    serves = serves and serve
    if learner and not learner.runs_python and not settings.runtime_env.get("working_dir"):
        say("only the files that the command names are shipped; for all, set runtime_env.working_dir=.")
    if serves and resume and settings.checkpoint.dir is None and settings.record.dir is None:
        raise ValueError("--resume needs checkpoint.dir; set it to a folder that every node shares")
    if serves and settings.name is None:  # A learner needs to know it, and nothing may be following the log.
        settings = settings.model_copy(update={"name": f"run-{secrets.token_hex(4)}"})
    jobs = JobsClient(address or default_address())
    job = submit_job(jobs, settings, arguments, say, learner)

    print_result(
        as_json,
        {"job": job, "name": settings.name, "address": jobs.url},
        [f"submitted job {job}" + f", which is to serve {settings.name!r}" * serves],
    )
    target = shlex.join(["--address", jobs.url, job])
    hint = f"follow it: stepstream logs --follow {target}\nstop it:   stepstream stop {target}"
    if wait:
        info = follow(jobs, job, sys.stderr if as_json else sys.stdout, f"\nthe job is still running\n{hint}")
        raise typer.Exit(exit_code(info))
    say(hint)


def job_arguments(seconds: float | None, steps: str | None, out: str | None, resume: bool) -> list[str]:
    """The command for the cluster, less its config. What it would refuse is refused here, sooner."""
    flags = ["--resume"] * resume
    if steps is None and out is None:
        if seconds is not None and not 0 < seconds < math.inf:
            raise ValueError(f"--seconds={seconds:g} must be above 0; leave it out to serve until stopped")
        return ["serve", *flags, *([] if seconds is None else [f"--seconds={seconds}"])]
    if steps is None or out is None or seconds is not None:
        raise ValueError("to collect, give both --steps and --out, and no --seconds")
    if not out.startswith("/") and "://" not in out:
        raise ValueError(
            f"--out={out} is relative, and Ray deletes a job's own folder; "
            "give a URI, or an absolute path that every node shares"
        )
    try:
        return ["collect", *flags, f"--steps={parse_count(steps, low=1)}", f"--out={out}"]
    except ValueError as error:
        raise ValueError(f"--steps={steps} {error}") from None
