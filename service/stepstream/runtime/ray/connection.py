"""A process has one connection to Ray. Every service and learner in it holds a `Cluster`, a handle on it."""

import atexit
import contextlib
import os
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil

from stepstream.errors import ClusterError
from stepstream.runtime.ray import driver, embedded, registry
from stepstream.runtime.ray.installation import require_stepstream

_HEAD_AWAY_S = 60.0
"""A real cluster's head may come back, and Ray's own nodes wait this long for it."""


@dataclass
class _Connection:
    address: str
    is_ours: bool  # False where the user called `ray.init`.
    token: str | None = None  # Of an embedded Ray, whether or not this process started it.
    head: embedded.EmbeddedRay | None = None
    job: tuple[str, str] | None = field(default_factory=driver.current_job)
    handles: list["Cluster"] = field(default_factory=list)
    pid: int = field(default_factory=os.getpid)
    has_stepstream: bool = False  # Whether this node has been asked.


_lock = threading.RLock()
_connection: _Connection | None = None


class Cluster(contextlib.AbstractContextManager["Cluster"]):
    """A handle on this process's connection. Closing the last ends it, unless the user called `ray.init`."""

    def __init__(self, connection: _Connection) -> None:
        self._connection = connection
        self._announcement = contextlib.ExitStack()
        self.address = connection.address
        self.embedded = connection.token is not None  # By this process or another.
        connection.handles.append(self)

    def alive(self) -> bool:
        """Whether this handle is open and the head still listens. Ray's own calls wait on a dead one."""
        return self in self._connection.handles and driver.is_listening(self.address)

    def is_lost(self, silent_s: float) -> bool:
        """Whether the cluster has gone for good, given how long its actors have been silent."""
        return (self.embedded or silent_s > _HEAD_AWAY_S) and not self.alive()

    def variables(self) -> dict[str, str]:
        """What a child process needs in its environment to join this cluster."""
        return embedded.variables(token) if (token := self._connection.token) else {}

    def dashboard(self) -> str | None:
        """The URL of the cluster's dashboard, if it has one."""
        host = None if self.embedded else driver.load().init(ignore_reinit_error=True).dashboard_url
        return f"http://{host}" if host else None

    def announce(self, name: str) -> None:
        """Lets `find_cluster` find the service. Raises ConfigError if a live embedded one has the name."""
        if token := self._connection.token:
            record = registry.ServiceRecord(name, self.address, token, os.getpid())
            self._announcement.enter_context(registry.announced(record))

    def withdraw(self) -> None:
        """Undoes `announce`, as `close` and this process's death also do."""
        self._announcement.close()

    def close(self) -> None:
        """Lets go of the connection. Safe to repeat, and prompt even if the cluster has gone."""
        connection = self._connection
        if connection.pid != os.getpid():  # A forked child must not end what its parent holds.
            return
        with _lock:
            if self in connection.handles:
                self.withdraw()
                connection.handles.remove(self)
                if not connection.handles:
                    _end(connection)

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def open_cluster(address: str | None = None, meanwhile: Callable[[], object] = lambda: None) -> Cluster:
    """`join_cluster`, for starting actors. It also refuses a cluster that lacks stepstream on this node."""
    with contextlib.ExitStack() as opened:
        cluster = opened.enter_context(join_cluster(address, meanwhile))
        if not (cluster.embedded or cluster._connection.has_stepstream):
            require_stepstream([driver.load().get_runtime_context().get_node_id()])
            cluster._connection.has_stepstream = True
        opened.pop_all()
    return cluster


def join_cluster(address: str | None = None, meanwhile: Callable[[], object] = lambda: None) -> Cluster:
    """The cluster at `address`, else that of a live `ray.init`, else RAY_ADDRESS, else an embedded one.

    The address `auto` means the cluster that this machine is a node of, and `local` an embedded one.
    `meanwhile` is called if there is an embedded one to wait for.

    Raises:
        ClusterError: if the cluster cannot be reached or used.
    """
    with _lock:
        if address in (None, "", "auto", "local") and (cluster := current()):
            return cluster
        address = address or os.environ.get("RAY_ADDRESS") or "local"
        if address == "local":
            return _embed(meanwhile)
        if address == "auto":
            address = os.environ.get("RAY_ADDRESS") or "auto"
        if address == "auto" and not (address := next(iter(local_addresses()), None)):
            raise ClusterError("no Ray cluster runs on this machine; start one, or leave out the address")
        return attach(address)


def current() -> Cluster | None:
    """A handle on the connection that this process already has, if it has a working one."""
    global _connection
    with _lock:
        if _connection is not None and not _works(_connection):
            _close_all()
        if _connection is None and (job := driver.current_job()):
            _connection = _Connection(job[0], is_ours=False)
        return Cluster(_connection) if _connection else None


def attach(address: str, token: str | None = None) -> Cluster:
    """A handle on a connection to `address`. A `token` marks another process's embedded Ray."""
    with _lock:
        driver.split_address(address)
        cluster = current()
        if cluster is None:
            _check_joinable(address)
            return _begin(address, token)
        if not _same_head(address, cluster.address):
            cluster.close()
            raise ClusterError(
                f"this process is connected to the cluster at {cluster.address}, and Ray allows only one; "
                f"close that first, or use another process for {address}"
            )
        return cluster


def local_addresses(*, with_embedded: bool = False) -> list[str]:
    """The heads of the clusters that this machine is a node of, newest first."""
    raylets = driver.running_flags("raylet")
    if not with_embedded:
        raylets = [flags for flags in raylets if embedded.FOLDER_PREFIX not in flags.get("--temp_dir", "")]
    return list(dict.fromkeys(flags["--gcs-address"] for flags in raylets))


def _check_joinable(address: str) -> None:
    """Refuses at once what `ray.init` would wait a minute over."""
    if not driver.is_listening(address):
        raise ClusterError(f"nothing answers at {address}; check the address, and that Ray runs there")
    # Only ports are compared, since a head has many names: under Kubernetes, its service's and its pod's.
    ports = {driver.split_address(each)[1] for each in local_addresses(with_embedded=True)}
    if driver.split_address(address)[1] not in ports:
        raise ClusterError(
            f"this machine is not a node of a cluster at {address}. Give the port that `ray start` printed, "
            f"not the dashboard's; join the cluster with `ray start --address`; or use `stepstream submit`"
        )


def _embed(meanwhile: Callable[[], object]) -> Cluster:
    head = embedded.EmbeddedRay()
    try:
        driver.load()  # While the head starts.
        meanwhile()
        return _begin(head.wait_for_address(), head.token, head)
    except BaseException:
        head.stop()
        raise


def _begin(address: str, token: str | None, head: embedded.EmbeddedRay | None = None) -> Cluster:
    global _connection
    if token is None:
        driver.join(address)
    else:
        embedded.join(address, token)
    _connection = _Connection(address, is_ours=True, token=token, head=head)
    atexit.register(_close_all)  # After Ray's own handler, so that it runs before it.
    return Cluster(_connection)


def _end(connection: _Connection) -> None:
    global _connection
    _connection = None
    try:
        if connection.is_ours and connection.job == driver.current_job():  # The user may have shut Ray down.
            driver.leave(connection.address, embedded.forget_token if connection.token else lambda: None)
    finally:
        if connection.head is not None:
            connection.head.stop()
        atexit.unregister(_close_all)


def _close_all() -> None:
    for handle in list(_connection.handles) if _connection else []:
        handle.close()


def _works(connection: _Connection) -> bool:
    if connection.pid != os.getpid():
        raise ClusterError("Ray cannot be used after a fork; start this process with the spawn method")
    is_current = connection.job == driver.current_job()
    return is_current and (connection.token is None or driver.is_listening(connection.address))


def _same_head(one: str, other: str) -> bool:
    """Whether two addresses name one head, which this machine may know by several."""
    (host, port), (other_host, other_port) = driver.split_address(one), driver.split_address(other)
    if port != other_port or host == other_host:
        return port == other_port
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    try:
        hosts = {socket.gethostbyname(host), socket.gethostbyname(other_host)}
    except OSError:
        return False
    return len(hosts) == 1 or hosts <= own
