"""Embedded Ray: a one-node cluster that belongs to the process that starts it.

It listens on loopback only, has a fresh token, calls no other host, and leaves no process or file behind,
however its owner ends. Ray's public API can promise none of this, so this file, and no other, uses Ray's
private names; pyproject.toml holds Ray to the versions that CI tries them on.

Ray runs under a child process, `run_head`, which has the session, variables and signal handlers that Ray
needs, and cleans up when its owner has gone.
"""

import contextlib
import ctypes
import multiprocessing.connection
import os
import re
import secrets
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from stepstream.errors import ClusterError
from stepstream.runtime.ray import driver
from stepstream.runtime.ray.actor_output import follow_logs
from stepstream.support.waiting import spawn
from stepstream_workers.environ import with_variables

FOLDER_PREFIX = "stepstream-ray-"
_SESSION = "session_0"  # Short, as a socket's path is limited to 103 bytes.
_START_TIMEOUT_S = 120
_PR_SET_CHILD_SUBREAPER = 36
_USUAL_ACTORS = 4
"""The coordinator, a shard and two workers. Their processes start with Ray's own, before any is asked for."""
_HEAD = f"import sys; sys.path[:] = sys.argv[3:]; import {__name__} as m; m.run_head(*sys.argv[1:3])"

_IDLE_AGENT = '/bin/sh -c "read line" agent'
"""The raylet insists on running its agents. This one costs nothing, and ends with the raylet's pipe."""
_LEAN_RAYLET = [
    f"--dashboard_agent_command={_IDLE_AGENT}",
    f"--runtime_env_agent_command={_IDLE_AGENT}",
    f"--num_prestart_python_workers={_USUAL_ACTORS}",
    f"--maximum_startup_concurrency={max(_USUAL_ACTORS, os.cpu_count() or 1)}",
]
_AGENT_PORTS = "METRICS_AGENT_PORT_NAME", "METRICS_EXPORT_PORT_NAME", "DASHBOARD_AGENT_LISTEN_PORT_NAME"

_TUNING = {
    "worker_niceness": 0,  # At Ray's own 15, any other busy process starves the workers.
    # With no dashboard, nothing would read these reports.
    "enable_metrics_collection": 0,
    "enable_timeline": 0,
    "event_stats": 0,
    "task_events_report_interval_ms": 0,
    "enable_core_worker_ray_event_to_aggregator": 0,
    "debug_dump_period_milliseconds": 0,
    # The head's process sees the node's death at once, and a busy node is not a dead one.
    "health_check_failure_threshold": 1_000_000,
    # The raylet's first try at its own object store comes too early, and it would sleep for a second.
    "raylet_client_connect_timeout_milliseconds": 10,
    "raylet_client_num_connect_attempts": 1000,
    # Many actors on few cores start slowly.
    "worker_register_timeout_seconds": 600,
    "agent_register_timeout_ms": 120_000,
    "enable_worker_prestart": 1,
    "enable_pipe_based_agent_to_parent_health_check": 1,
    "num_workers_soft_limit": _USUAL_ACTORS,
}
"""Ray's settings, each passed as the variable RAY_<name> unless the user has set that."""


def variables(token: str) -> dict[str, str]:
    """The environment for a process that starts or joins the embedded Ray with this token."""
    return {f"RAY_{name}": os.environ.get(f"RAY_{name}", str(value)) for name, value in _TUNING.items()} | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's only switch for listening on loopback alone.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Actors share this machine, and need no copy of a uv project.
        "RAY_USAGE_STATS_ENABLED": "0",
    }


def join(address: str, token: str) -> None:
    """`driver.join`, for an embedded Ray: this process's or another's."""
    ray, constants = driver.load(), driver.load("ray._private.ray_constants")
    # Actors can import what this process can. Ray puts each folder first in turn.
    job = ray.job_config.JobConfig(_py_driver_sys_path=[os.path.abspath(each) for each in sys.path[::-1]])
    # Ray read two of the variables into constants when it was imported, which may have been long ago.
    before = constants.ENABLE_RAY_CLUSTER, constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
    constants.ENABLE_RAY_CLUSTER = constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    try:
        with with_variables(variables(token)):
            forget_token()
            driver.join(address, job_config=job, log_to_driver=False)
    except BaseException:
        forget_token()
        raise
    finally:
        constants.ENABLE_RAY_CLUSTER, constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = before
    worker = driver.load("ray._private.worker")
    # Ray would report each death of an actor on standard output, in the midst of `serve --json`.
    worker.global_worker.threads_stopped.set()
    worker.global_worker.gcs_error_subscriber.close()
    if sys.excepthook is worker.custom_excepthook:  # It would wait for a head that has gone.
        sys.excepthook = worker.normal_excepthook


def forget_token() -> None:
    """Makes Ray read its token and its variables again: it keeps those that it first saw."""
    raylet = driver.load("ray._raylet")
    raylet.Config.initialize("")
    raylet.AuthenticationTokenLoader.instance().reset_cache()


def start(owned: contextlib.ExitStack, meanwhile: Callable[[], object]) -> tuple[str, str]:
    """Starts an embedded Ray, and returns its address and its token. `meanwhile` is called during the wait.

    Once `owned` is closed, or this process has gone, no process and no file of it is left.
    """
    token, folder, ended = secrets.token_hex(32), _make_folder(), threading.Event()
    owned.callback(shutil.rmtree, folder, ignore_errors=True)
    log = owned.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
    head = subprocess.Popen(
        [sys.executable, "-c", _HEAD, folder, str(os.getpid()), *map(str, sys.path)],
        env=os.environ | variables(token),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=log,
        start_new_session=True,  # Out of reach of Ctrl-C, so that the owner decides what ends.
    )
    owned.callback(_stop, head)
    owned.callback(spawn(lambda: follow_logs(Path(folder, _SESSION, "logs"), ended), "output").join, 5)
    owned.callback(ended.set)
    driver.load()
    meanwhile()
    assert head.stdout is not None
    if multiprocessing.connection.wait([head.stdout.fileno()], _START_TIMEOUT_S) and (
        line := head.stdout.readline()
    ):
        return line.decode().strip(), token
    log.seek(0)
    tail = log.read().decode(errors="replace").strip().splitlines()[-12:]
    reason = "\n".join(tail) or f"it gave no address within {_START_TIMEOUT_S} s"
    raise ClusterError(f"the embedded Ray did not start:\n{reason}")


def _stop(head: "subprocess.Popen[bytes]") -> None:
    with head:
        head.terminate()
        try:
            head.wait(timeout=30)
        except subprocess.TimeoutExpired:
            head.kill()  # Ray's processes share its fate.


def _make_folder() -> str:
    base = os.path.abspath(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir())
    # Ray puts sockets here, whose paths must be short, and pastes the path into command lines.
    if not re.fullmatch(r"[\w./-]{1,44}", base, re.ASCII):
        base = "/tmp"
    try:
        os.makedirs(base, exist_ok=True)
        return tempfile.mkdtemp(prefix=FOLDER_PREFIX, dir=base)
    except OSError as error:
        raise ClusterError(f"cannot make Ray's folder in {base}: {error.strerror}; set RAY_TMPDIR") from None


def run_head(folder: str, owner: str) -> None:
    """Starts Ray and prints its address. At SIGTERM, or the owner's death, it ends all that it started."""
    reply = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    if sys.platform == "linux":  # Adopt whatever loses its parent, so that none escapes the end.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        # The agent for runtime_envs starts when the raylet first calls its port. Most runs never do.
        listeners = [socket.create_server(("127.0.0.1", 0))]
        node, agent_command = _start_node(folder, agent_port=listeners[0].getsockname()[1])
        print(node.gcs_address, file=reply)
        while os.getppid() == int(owner) and not node.dead_processes():
            if select.select(listeners, [], [], 0.25)[0]:
                listeners.pop().close()  # The raylet calls again until the agent listens here.
                watched_parent = {"RAY_RAYLET_PID": str(os.getpid())}
                # It ends with its pipe, so the variable must stay.
                _agent = subprocess.Popen(
                    agent_command, stdin=subprocess.PIPE, env=os.environ | watched_parent
                )
            _reap_orphans()
    except Exception:
        traceback.print_exc()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _kill_descendants()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)  # Ray's destructors would wait for the processes that have gone.


def _start_node(folder: str, agent_port: int) -> tuple[Any, list[str]]:
    """Starts Ray's head and raylet without their two agents, which would double the time that Ray takes.

    Returns Ray's Node, and the command that starts the agent for runtime_envs.
    """
    services, raylet = driver.load("ray._private.services"), driver.load("ray._raylet")
    start_process, agent_command = services.start_ray_process, list[str]()

    def start_without_agents(command: list[str], *args: object, **kwargs: object) -> object:
        flags = dict(part.partition("=")[::2] for part in command)
        if "--runtime_env_agent_command" in flags:
            agent_command.extend(shlex.split(flags["--runtime_env_agent_command"]))
            command = command + _LEAN_RAYLET  # Of a flag that is given twice, the last counts.
        return start_process(command, *args, **kwargs)

    class NodeWithoutDashboard(driver.load("ray._private.node").Node):  # type: ignore[misc]
        def start_api_server(self, **options: object) -> None:
            """Even with the dashboard and usage reports off, this would call the clouds' metadata hosts."""
            for port in _AGENT_PORTS:
                if name := getattr(raylet, port, None):  # Since Ray 2.54 the raylet waits for each.
                    raylet.persist_port(self._session_dir, self._node_id, name, -1)

    services.start_ray_process = start_without_agents  # Ray has no switch; this process runs nothing else.
    params = driver.load("ray._private.parameter").RayParams(
        node_ip_address="127.0.0.1",
        temp_dir=folder,
        session_name=_SESSION,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        runtime_env_agent_port=agent_port,
    )
    return NodeWithoutDashboard(params, head=True, shutdown_at_exit=False, spawn_reaper=True), agent_command


def _reap_orphans() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            os.wait()
        _reap_orphans()
