"""Finding, from a second process, the cluster that a named service runs on."""

import contextlib
import os
import signal

from stepstream.errors import ClusterError
from stepstream.runtime.ray import connection, registry
from stepstream.runtime.ray.connection import Cluster, open_cluster
from stepstream.runtime.ray.driver import load
from stepstream.runtime.ray.peer import find_actor, running_services
from stepstream.support.waiting import polling

NAME_VARIABLE, ADDRESS_VARIABLE = "STEPSTREAM_NAME", "STEPSTREAM_ADDRESS"
"""What `serve` and `submit` tell the learner that they run."""
STOPPED_CODE = 128 + signal.SIGTERM
"""That learner's exit code if the service's stop ends it, whether by ServiceStopped or by SIGTERM."""


def find_coordinator(
    name: str, address: str | None, timeout: float | None, opened: contextlib.ExitStack
) -> tuple[Cluster, object]:
    """Waits for the service `name`, and returns its cluster and its coordinator's handle.

    It looks at `address`, else on the cluster of a live `ray.init` or RAY_ADDRESS, else among this user's
    embedded services and on this machine's cluster. It never starts one. `opened` is to close the cluster.

    Raises:
        TimeoutError: naming the services that were found instead.
        ClusterError: if the cluster cannot be reached or used.
    """
    given = _given(address)
    cluster, joining = None, opened.enter_context(contextlib.ExitStack())
    for _ in polling(timeout, pause_s=0.1):
        record = registry.find(name)
        try:
            if record and given in (None, record.address):
                if cluster is None or cluster.address != record.address:
                    joining.close()
                    cluster = joining.enter_context(open_cluster(record.address, token=record.token))
            elif cluster is None and (nearest := given or _nearest()):
                cluster = joining.enter_context(open_cluster(nearest))
        except ClusterError:
            if registry.find(name) == record:
                raise
            cluster = None  # It stopped just now, and may start again.
        if cluster and (handle := find_actor(name)):
            return cluster, handle
    waited = f"waited {timeout:g} s for a service named {name!r}"
    running = ", ".join(map(repr, running_services() if cluster else registry.names()))
    if cluster:
        raise TimeoutError(f"{waited}; the cluster at {cluster.address} runs {running or 'none'}")
    raise TimeoutError(
        f"{waited} on this machine; "
        + (f"those running are {running}" if running else "none is running")
        + ". Start it with `stepstream serve`, or give its cluster's address"
    )


def find_services(address: str | None = None) -> list[str]:
    """The names of the services at `address`, or without it of those that this machine can attach to."""
    names = [] if address and address != "local" else registry.names()
    if found := _given_or_nearest(address):
        with open_cluster(found):
            names += running_services()
    return sorted(names)


def find_dashboard(name: str, address: str | None = None) -> str:
    """The dashboard's URL of the cluster that has the service `name`. Raises ValueError if it has none."""
    elsewhere = "its log is the output of the process that started it"
    if (record := registry.find(name)) and address in (None, "", "local", record.address):
        raise ValueError(f"{name!r} runs on an embedded Ray, so {elsewhere} (pid {record.pid})")
    if not (found := _given_or_nearest(address)):
        raise ValueError("no Ray cluster runs on this machine; give --address http://HEAD:8265")
    with open_cluster(found) as cluster:
        if host := load().init(ignore_reinit_error=True).dashboard_url:
            return f"http://{host}"
        raise ValueError(f"the cluster at {cluster.address} has no dashboard, and so no jobs; {elsewhere}")


def _given(address: str | None) -> str | None:
    """The real cluster that the user has chosen: by its address, a live `ray.init` or RAY_ADDRESS."""
    if address in (None, "", "local") and (joined := connection.current()):
        return None if joined.token else joined.address
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    return None if address == "local" else address


def _nearest() -> str | None:
    """The cluster that this process has joined, else one that this machine is a node of."""
    joined = connection.current()
    return joined.address if joined else next(iter(connection.local_addresses()), None)


def _given_or_nearest(address: str | None) -> str | None:
    """Where a command looks for a real cluster: nowhere, if its address is `local`."""
    address = address or os.environ.get("RAY_ADDRESS") or _nearest()
    return None if address == "local" else address
