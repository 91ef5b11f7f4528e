"""How the commands that operate a service work when their address is a Ray dashboard's."""

from __future__ import annotations

import os
import shutil
import sys
from typing import TYPE_CHECKING

import typer

from stepstream.cli.options import say

if TYPE_CHECKING:
    from stepstream.runtime.submit.api import JobsClient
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

    if not address:
        if name and registry.find(name):
            return None
        address = default_address()
    address = address.strip()
    is_url = address.lower().startswith(("http://", "https://")) or address.rstrip("/").endswith(
        _DEFAULT_PORT
    )
    return address if is_url else None


def open_dashboard(address: str) -> JobsClient:
    from stepstream.runtime.submit.api import JobsClient, dashboard_url

    return JobsClient(dashboard_url(address))


def forward(
    address: str, command: str, name: str, timeout: float, *options: str, find_s: float | None = None
) -> None:
    """Runs the command on the head once the service answers, within `find_s`, and shows its result."""
    from stepstream.runtime.submit.remote import find_service

    jobs = open_dashboard(address)
    service = find_service(jobs, name, find_s or timeout, lambda found: found.is_serving)
    print(_run_on_head(jobs, service, command, timeout, *options), end="")


def stop_service(address: str, name: str, timeout: float) -> None:
    """Ends the service with its last checkpoint, and a job of `submit` even if it has no service yet."""
    from stepstream.runtime.submit.remote import end_job, find_service

    jobs = open_dashboard(address)
    service = find_service(jobs, name, timeout, lambda found: not found.has_ended)
    if service.is_serving or not service.is_submitted:
        _run_on_head(jobs, service, "stop", timeout)
    if service.is_submitted:
        end_job(jobs, service)


def _run_on_head(
    jobs: JobsClient, service: ListedService, command: str, timeout: float, *options: str
) -> str:
    """The command's output. Exits with its code, if it fails."""
    from stepstream.runtime.submit.remote import ask_head

    columns = str(shutil.get_terminal_size().columns)
    words = [command, "--address=auto", f"--timeout={timeout}", *options, "--", service.name]
    reply = ask_head(jobs, service, ["-m", "stepstream.cli.reply", columns, *words], timeout, say)
    print(reply["err"], end="", file=sys.stderr)
    if reply["code"]:
        raise typer.Exit(reply["code"])
    return str(reply["out"])
