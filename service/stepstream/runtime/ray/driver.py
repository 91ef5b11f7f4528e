"""Joining a Ray cluster as a driver, and leaving it, while the process keeps its own signals and hooks."""

import contextlib
import importlib
import logging
import os
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar
from urllib.parse import urlsplit

import psutil

from stepstream.errors import ClusterError
from stepstream.support.waiting import spawn
from stepstream_workers.environ import with_variables

T = TypeVar("T")
NAMESPACE = "stepstream"
_JOIN_S = 60
# Ray reads some of these when it is imported, and the others when it connects.
_SETTINGS = {
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It would take SIGTERM.
    "RAY_NUM_REDIS_GET_RETRIES": "3",  # Ray 2.53 offers a wrong token this often, a second apart.
    "RAY_gcs_rpc_server_reconnect_timeout_s": str(2**31 - 1),  # After this, Ray ends a driver with no head.
}

_unfinished: Future[None] | None = None
"""The latest `ray.init` or `ray.shutdown`. Either may hang on a dead head, and the next must wait for it."""


def load(module: str = "ray") -> Any:
    """Imports a module of Ray's, keeping the user's excepthook and environment."""
    if "ray" not in sys.modules:
        hook, before = sys.excepthook, set(os.environ)
        with with_variables(_SETTINGS):
            importlib.import_module("ray")
        sys.excepthook = hook
        for name in set(os.environ) - before:
            if name.startswith("RAY_"):
                del os.environ[name]
    return importlib.import_module(module)


def join(address: str, **options: object) -> None:
    """`ray.init`, with a time limit. Any failure is a ClusterError that names the cause."""
    global _unfinished
    ray = load()
    own = {
        "PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", ""),  # `ray.init` overwrites it.
        "RAY_RAYLET_PID": str(os.getpid()),  # Ray ends a driver when this process has gone.
    }
    with with_variables(_SETTINGS | own), _keeping_sigterm(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"ray\b")
        # Off the main thread, `ray.init` sets no signal handler of its own.
        _unfinished = joining = in_background(
            lambda: ray.init(address, namespace=NAMESPACE, logging_level=logging.ERROR, **options)
        )
        try:
            error = joining.exception(_JOIN_S)
        except TimeoutError:
            raise ClusterError(f"the Ray head at {address} has not answered in {_JOIN_S} s") from None
        except BaseException:  # Ctrl-C. Ray aborts a process whose cluster ends while it joins.
            if wait([joining], _JOIN_S).done:
                leave(address)
            raise
    if error is not None:
        leave(address)
        raise _explain(address, error) from error


def leave(address: str, then: Callable[[], object] = lambda: None) -> None:
    """`ray.shutdown`, and `then`. If the head has gone, this returns soon and leaves them to a thread."""
    global _unfinished

    def shut_down() -> None:
        load().shutdown()
        then()

    with _keeping_sigterm():
        if is_listening(address):
            shut_down()
        else:
            _unfinished = in_background(shut_down)
            wait([_unfinished], timeout=2)


def current_job() -> tuple[str, str] | None:
    """The head's address and the job's id, if this process is connected, whoever called `ray.init`."""
    if _unfinished is not None and not wait([_unfinished], _JOIN_S).done:
        raise ClusterError("Ray is still waiting for a cluster that has gone; restart this process")
    if "ray" not in sys.modules or not load().is_initialized():
        return None
    context = load().get_runtime_context()
    return context.gcs_address or "", context.get_job_id()


def split_address(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and "://" not in address:
            return parts.hostname, parts.port
    what = "is for Ray's Jobs API or client" if "://" in address else "is not a Ray address"
    raise ClusterError(
        f"{address!r} {what}; give the head's HOST:PORT as `ray start` printed it (port 6379 by default), "
        "or auto"
    )


def is_listening(address: str) -> bool:
    try:
        socket.create_connection(split_address(address), timeout=4).close()
    except (OSError, UnicodeError):
        return False
    return True


def running_flags(program: str) -> list[dict[str, str]]:
    """The flags of each of this machine's Ray processes that run the file `program`, newest first."""
    processes = [process.info for process in psutil.process_iter(["cmdline", "create_time"])]
    processes.sort(key=lambda process: process["create_time"] or 0, reverse=True)
    commands = (dict(part.partition("=")[::2] for part in each["cmdline"] or []) for each in processes)
    return [
        flags for flags in commands if "--gcs-address" in flags and program in map(os.path.basename, flags)
    ]


def in_background(call: Callable[[], T]) -> Future[T]:
    """Runs a call of Ray's that takes no timeout, on a thread that (unlike an executor's) delays no exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    spawn(run, "ray")
    return future


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Restores the SIGTERM handler, which Ray replaces on joining and leaving if the user imported it."""
    try:
        yield
    finally:
        handler = signal.getsignal(signal.SIGTERM)
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _explain(address: str, error: BaseException) -> ClusterError:
    cause = " ".join(str(error).split())[:400] or type(error).__name__
    if isinstance(error, load("ray.exceptions").AuthenticationError):
        return ClusterError(
            f"the Ray cluster at {address} wants a token, and this process has none or the wrong one; start "
            "it again with RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN set to what `ray get-auth-token` prints "
            "on the head (or with RAY_AUTH_MODE=disabled, if the cluster runs without)"
        )
    return ClusterError(
        f"cannot connect to Ray at {address}: {cause}\nThis process needs the cluster's token, if it has "
        "one, and its versions of Ray and Python; or use `stepstream submit`"
    )
