"""A process has one connection to Ray, a `Cluster`, which all its services and learners share."""

import atexit
import contextlib
import os
import socket
import threading
from collections.abc import Callable

import psutil

from stepstream.errors import ClusterError
from stepstream.runtime.ray import driver, embedded

_HEAD_AWAY_S = 60.0
"""A real cluster's head may come back, and Ray's own nodes wait this long for it."""

_lock = threading.RLock()
_current: "Cluster | None" = None


class Cluster(contextlib.AbstractContextManager["Cluster"]):
    """This process's connection. Each `open_cluster` needs one `close`, and the last of those ends it.

    `token` is that of an embedded Ray, whether or not this process started it. `owned` is closed once this
    process has left Ray. It is None where the user called `ray.init`, and then Ray is never left.
    """

    def __init__(self, address: str, token: str | None, owned: contextlib.ExitStack | None) -> None:
        self.address, self.token, self._owned = address, token, owned
        self._job, self._pid = driver.current_job(), os.getpid()
        self.holders = 0

    def alive(self) -> bool:
        """Whether the connection is open and the head still listens. Ray's own calls wait on a dead one."""
        return self is _current and driver.is_listening(self.address)

    def is_lost(self, silent_s: float) -> bool:
        """Whether the cluster has gone for good, given how long its actors have been silent."""
        return (self.token is not None or silent_s > _HEAD_AWAY_S) and not self.alive()

    def close(self, *, for_all: bool = False) -> None:
        """Lets go of the connection. This is prompt even if the cluster has gone."""
        global _current
        if self._pid != os.getpid():  # A forked child must not end what its parent holds.
            return
        with _lock:
            self.holders -= 1
            if self is not _current or (self.holders and not for_all):
                return
            _current = None
            atexit.unregister(self.close)
            with self._owned or contextlib.nullcontext():
                if self._owned and self._job == driver.current_job():  # The user may have shut Ray down.
                    driver.leave(self.address, embedded.forget_token if self.token else lambda: None)

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def open_cluster(
    address: str | None = None, meanwhile: Callable[[], object] = lambda: None, token: str | None = None
) -> Cluster:
    """The cluster at `address`, else that of a live `ray.init`, else RAY_ADDRESS, else an embedded one.

    The address `auto` means the cluster that this machine is a node of, and `local` an embedded one.
    `meanwhile` is called if there is an embedded one to wait for. A `token` marks another process's.

    Raises:
        ClusterError: if the cluster cannot be reached or used.
    """
    global _current
    with _lock:
        if not (cluster := current()):
            _current = cluster = _join(address or os.environ.get("RAY_ADDRESS") or "local", token, meanwhile)
            atexit.register(cluster.close, for_all=True)  # After Ray's own handler, so it runs before it.
        elif address and address not in ("auto", "local") and _head(address) != _head(cluster.address):
            raise ClusterError(
                f"this process is connected to the cluster at {cluster.address}, and Ray allows only one; "
                f"close that first, or use another process for {address}"
            )
        cluster.holders += 1
        return cluster


def current() -> Cluster | None:
    """The connection that this process already has, if it works. Only `open_cluster` keeps it open."""
    global _current
    with _lock:
        if cluster := _current:
            if cluster._pid != os.getpid():
                raise ClusterError(
                    "Ray cannot be used after a fork; start this process with the spawn method"
                )
            if cluster._job != driver.current_job() or cluster.is_lost(silent_s=0):
                cluster.close(for_all=True)
        if _current is None and (job := driver.current_job()):
            _current = Cluster(job[0], token=None, owned=None)
        return _current


def local_addresses(*, with_embedded: bool = False) -> list[str]:
    """The heads of the clusters that this machine is a node of, newest first."""
    return [
        flags["--gcs-address"]
        for flags in driver.running_flags("raylet")
        if with_embedded or embedded.FOLDER_PREFIX not in flags.get("--temp_dir", "")
    ]


def _join(address: str, token: str | None, meanwhile: Callable[[], object]) -> Cluster:
    with contextlib.ExitStack() as owned:
        address, token = (
            embedded.start(owned, meanwhile) if address == "local" else (_joinable(address), token)
        )
        if token is None:
            driver.join(address)
        else:
            embedded.join(address, token)
        return Cluster(address, token, owned.pop_all())


def _joinable(address: str) -> str:
    """The head that `address` means. It refuses at once what `ray.init` would wait a minute over."""
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or "auto"
    if address == "auto" and not (address := next(iter(local_addresses()), "")):
        raise ClusterError("no Ray cluster runs on this machine; start one, or leave out the address")
    if not driver.is_listening(address):
        raise ClusterError(f"nothing answers at {address}; check the address, and that Ray runs there")
    # Only ports are compared, since a head has many names: under Kubernetes, its service's and its pod's.
    ports = {driver.split_address(each)[1] for each in local_addresses(with_embedded=True)}
    if driver.split_address(address)[1] not in ports:
        raise ClusterError(
            f"this machine is not a node of a cluster at {address}. Give the port that `ray start` printed, "
            f"not the dashboard's; join the cluster with `ray start --address`; or use `stepstream submit`"
        )
    return address


def _head(address: str) -> tuple[str, int]:
    """A head's host and port, which are the same under every name that this machine has for it."""
    host, port = driver.split_address(address)
    with contextlib.suppress(OSError, UnicodeError):
        host = socket.gethostbyname(host)
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    return "localhost" if host in own else host, port
