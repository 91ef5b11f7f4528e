"""Finding, from a second process, the cluster that a named service runs on."""

import os
import signal

from stepstream.errors import ClusterError
from stepstream.runtime.ray import connection, registry
from stepstream.runtime.ray.connection import Cluster
from stepstream.runtime.ray.peer import running_services
from stepstream.support.waiting import polling

NAME_VARIABLE, ADDRESS_VARIABLE = "STEPSTREAM_NAME", "STEPSTREAM_ADDRESS"
"""What `serve` and `submit` tell the learner that they run."""
STOPPED_CODE = 128 + signal.SIGTERM
"""That learner's exit code if the service's stop ends it, whether by ServiceStopped or by SIGTERM."""


def find_cluster(name: str, address: str | None = None, timeout: float | None = 60) -> Cluster:
    """The cluster on which to look for the service `name`. It never starts one.

    Without `address` it tries a live `ray.init`, RAY_ADDRESS, the embedded services of this user, and the
    other clusters on this machine, waiting up to `timeout` seconds for one of the last two.

    Raises:
        TimeoutError: naming the services that were found instead.
        ClusterError: if the cluster cannot be reached or used.
    """
    if address and address != "local":
        record = registry.find(name)
        if record and record.address == address:
            return connection.attach(address, record.token)
        return connection.join_cluster(address)
    if cluster := connection.current():
        record = registry.find(name)
        if not (cluster.embedded and record and record.address != cluster.address):
            return cluster
        with cluster:
            return connection.attach(record.address, record.token)  # Which explains why it cannot.
    if not address and os.environ.get("RAY_ADDRESS", "local") not in ("", "local"):
        return connection.join_cluster()
    return _wait_on_this_machine(name, timeout)


def find_services(address: str | None = None) -> list[str]:
    """The names of the services at `address`, or without it of those that this machine can attach to."""
    names = [] if address and address != "local" else registry.names()
    if found := _given_or_local(address):
        with connection.join_cluster(found):
            names += running_services()
    return sorted(names)


def find_dashboard(name: str, address: str | None = None) -> str:
    """The dashboard's URL of the cluster that has the service `name`. Raises ValueError if it has none."""
    elsewhere = "its log is the output of the process that started it"
    if (record := registry.find(name)) and address in (None, "", "local", record.address):
        raise ValueError(f"{name!r} runs on an embedded Ray, so {elsewhere} (pid {record.pid})")
    if not (found := _given_or_local(address)):
        raise ValueError("no Ray cluster runs on this machine; give --address http://HEAD:8265")
    with connection.join_cluster(found) as cluster:
        if url := cluster.dashboard():
            return url
        raise ValueError(f"the cluster at {cluster.address} has no dashboard, and so no jobs; {elsewhere}")


def _given_or_local(address: str | None) -> str | None:
    """The address of a real cluster: the one given, else RAY_ADDRESS, else one that this machine is in."""
    address = address or os.environ.get("RAY_ADDRESS") or next(iter(connection.local_addresses()), None)
    return None if address == "local" else address


def _wait_on_this_machine(name: str, timeout: float | None) -> Cluster:
    for _ in polling(timeout, pause_s=0.1):
        if record := registry.find(name):
            try:
                return connection.attach(record.address, record.token)
            except ClusterError:
                if registry.find(name) == record:  # Otherwise it stopped just now, and may start again.
                    raise
        elif addresses := connection.local_addresses():
            return connection.attach(addresses[0])
    running = ", ".join(map(repr, registry.names()))
    raise TimeoutError(
        f"waited {timeout:g} s for a service named {name!r} on this machine; "
        + (f"those running are {running}" if running else "none is running")
        + ". Start it with `stepstream serve`, or give its cluster's address"
    )
