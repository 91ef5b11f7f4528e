"""The commands that operate running services: `list`, `status`, `logs`, `checkpoint`, `scale` and `stop`."""

import json
import sys
import time
from typing import Annotated

import typer

from stepstream.cli.dashboard import dashboard_address, follow, forward, stop_service
from stepstream.cli.options import JsonOption, duration, say
from stepstream.support.arguments import whole
from stepstream.support.units import counted

_FIND_S = 5

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The `name` in the service's config.")]
TimeoutOption = Annotated[float, duration("How long to wait for the service: 5, 5s or 1m.")]
ClusterOption = Annotated[
    str | None,
    typer.Option("--address", help="http://HEAD:8265, or on a node HEAD:6379. Default: this machine."),
]


def list_(
    address: ClusterOption = None,
    with_ended: Annotated[bool, typer.Option("--all", help="Also list jobs that have ended.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List the services on a cluster, or on this machine."""
    from stepstream.runtime.ray.discovery import find_services

    if url := dashboard_address(address):
        from stepstream.runtime.submit.api import JobsClient
        from stepstream.runtime.submit.listing import list_services

        listed = [each for each in list_services(JobsClient(url)) if with_ended or not each.has_ended]
        rows = [(each.name, each.state, each.job_id) for each in listed]
    elif with_ended:
        raise ValueError("only a dashboard knows the jobs that have ended; give its URL as --address")
    else:
        rows = [(name, "running", None) for name in find_services(address)]
    if as_json:
        print(json.dumps([{"name": name, "state": state, "job": job} for name, state, job in rows]))
    elif not rows:
        say("no service is running")
    else:
        width = max(len("NAME"), *(len(name) for name, _, _ in rows))
        for name, state, job in [("NAME", "STATE", "JOB"), *rows]:
            print(f"{name:{width}}  {state:9}  {job or '-'}")


def status(
    name: NameArgument, address: ClusterOption = None, timeout: TimeoutOption = 5, as_json: JsonOption = False
) -> None:
    """Show a running service's rates, totals, bottleneck and actors."""
    if url := dashboard_address(address, name):
        return forward(url, "status", name, timeout, *["--json"] * as_json)
    from rich.console import Console

    from stepstream.cli.view import Rates, as_data, panel
    from stepstream.service import connect

    rates = Rates()
    with connect(name, address, timeout) as run:
        rates.add(run.stats())
        time.sleep(0.5)
        rates.add(stats := run.stats())
    if as_json:
        print(json.dumps(as_data(name, stats, rates)))
    else:
        Console().print(panel(name, stats, rates, most_actors=None))


def logs(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The service's name, or its job's id.")],
    address: ClusterOption = None,
    follows: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    timeout: TimeoutOption = 5,
) -> None:
    """Print the log of a service's job, with its learner's, even after it has ended."""
    from stepstream.runtime.ray.discovery import find_dashboard
    from stepstream.runtime.submit.api import JobsClient
    from stepstream.runtime.submit.remote import find_service

    jobs = JobsClient(dashboard_address(address, name) or find_dashboard(name, address))
    if (job := find_service(jobs, name, timeout, lambda _: True).job_id) is None:
        raise ValueError(
            f"{name!r} is not a Ray job, so its log is the output of the process that started it"
        )
    if follows:
        follow(jobs, job, sys.stdout)
    else:
        print(jobs.log(job), end="")


def checkpoint(name: NameArgument, address: ClusterOption = None, timeout: TimeoutOption = 5) -> None:
    """Save a checkpoint of a running service now, and print its folder."""
    if url := dashboard_address(address, name):
        return forward(url, "checkpoint", name, timeout)
    from stepstream.service import connect

    with connect(name, address, timeout) as run:
        print(run.checkpoint())


def scale(
    name: NameArgument,
    count: Annotated[int | None, typer.Argument(metavar="[N]", help="The same as --workers.")] = None,
    workers: Annotated[int | None, typer.Option(metavar="N", help="Up to workers.max_count.")] = None,
    address: ClusterOption = None,
    timeout: Annotated[float, duration("How long to wait for the workers: 30, 30s or 10m.")] = 600,
) -> None:
    """Add or retire workers of a running service, and wait until it runs that many."""
    if len(given := {count, workers} - {None}) != 1:
        raise ValueError("give one number of workers, as in `stepstream scale NAME --workers 4`")
    workers = whole("--workers", given.pop(), 1)
    find_s = min(timeout, _FIND_S)
    if sys.stderr.isatty():
        say(f"waiting up to {timeout:g} s; `stepstream status` shows a worker with no room as waiting")
    if url := dashboard_address(address, name):
        return forward(url, "scale", name, timeout, f"--workers={workers}", find_s=find_s)
    from stepstream.service import connect

    with connect(name, address, find_s) as run:
        run.scale(workers, timeout)
    print(f"{name} runs {counted(workers, 'worker')}")


def stop(name: NameArgument, address: ClusterOption = None, timeout: TimeoutOption = 5) -> None:
    """Stop a service, and wait until it has gone. It saves a last checkpoint, if it keeps any."""
    if url := dashboard_address(address, name):
        stop_service(url, name, timeout)
    else:
        from stepstream import service

        service.stop(name, address, timeout)
    print(f"{name} has stopped")
