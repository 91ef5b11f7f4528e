"""How the commands that operate a service work when their address is a Ray dashboard's."""

from __future__ import annotations

import os
import shutil
import sys
from typing import TYPE_CHECKING, TextIO

import typer

from stepstream.cli.options import say

if TYPE_CHECKING:
    from stepstream.runtime.submit.api import JobDetails, JobsClient
    from stepstream.runtime.submit.listing import ListedService

_DEFAULT_PORT = ":8265"


def default_address() -> str:
    """The cluster that Ray's variables name, in the order in which `ray job` reads them."""
    return os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS") or ""


def dashboard_address(address: str | None, name: str | None = None) -> str | None:
    """The dashboard that the command is to go through, or None if it is to join Ray itself.

    With no `address`, Ray's variables may name one; but a service `name` on this machine comes first.
    """
    from stepstream.runtime.ray import registry

    if not address and name and registry.find(name):
        return None
    address = (address or default_address()).strip()
    is_url = address.lower().startswith(("http://", "https://")) or address.rstrip("/").endswith(
        _DEFAULT_PORT
    )
    return address if is_url else None


def forward(
    address: str, command: str, name: str, timeout: float, *options: str, find_s: float | None = None
) -> None:
    """Runs the command on the head once the service answers, within `find_s`, and shows its result."""
    from stepstream.runtime.submit.api import JobsClient
    from stepstream.runtime.submit.remote import find_service

    jobs = JobsClient(address)
    service = find_service(jobs, name, find_s or timeout, lambda found: found.is_serving)
    print(_run_on_head(jobs, service, timeout, command, *options), end="")


def stop_service(address: str, name: str, timeout: float) -> None:
    """Ends the service with its last checkpoint, and a job of `submit` even if it has no service yet."""
    from stepstream.runtime.submit.api import JobsClient
    from stepstream.runtime.submit.listing import PYTHON_KEY
    from stepstream.runtime.submit.remote import end_job, find_service

    jobs = JobsClient(address)
    service = find_service(jobs, name, timeout, lambda found: not found.has_ended)
    submitted = service.job_id if PYTHON_KEY in service.metadata else None
    if service.is_serving or not submitted:
        _run_on_head(jobs, service, timeout, "stop")
    if submitted:
        end_job(jobs, service, submitted)


def follow(jobs: JobsClient, job: str, log: TextIO, on_interrupt: str = "") -> JobDetails:
    """Copies a job's log to `log` until it ends, and returns its state. Ctrl-C leaves the job running."""
    try:
        info = jobs.follow(job, lambda text: print(text, end="", file=log, flush=True), say)
    except KeyboardInterrupt:
        say(on_interrupt)
        raise typer.Exit(130) from None
    say(f"job {job} {info.status.value.lower()}")
    return info


def _run_on_head(jobs: JobsClient, service: ListedService, timeout: float, *arguments: str) -> str:
    """The output of `stepstream ARGUMENTS` for `service`. Its errors are shown, and a failure is an exit."""
    from stepstream.runtime.submit.remote import COMMAND_S, environment_of

    program = ["-m", "stepstream.cli.reply", str(shutil.get_terminal_size().columns)]
    words = [*arguments, "--address=auto", f"--timeout={timeout}", "--", service.name]
    reply = environment_of(jobs, service, say).ask(jobs, program + words, COMMAND_S + timeout)
    print(reply["err"], end="", file=sys.stderr)
    if reply["code"]:
        raise typer.Exit(reply["code"])
    return str(reply["out"])
