"""Starting a service on Ray, attaching to one that runs, and stopping it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import time
from types import TracebackType
from typing import TYPE_CHECKING

from stepstream.client.session import Session
from stepstream.config import Config
from stepstream.control.plan import SEPARATOR, Plan
from stepstream.errors import ServiceError, ServiceStopped
from stepstream.rpc.calls import NO_ANSWER
from stepstream.runtime.ray.backend import RayBackend
from stepstream.runtime.ray.connection import Cluster, open_cluster
from stepstream.runtime.ray.discovery import ADDRESS_VARIABLE, NAME_VARIABLE, STOPPED_CODE, find_coordinator
from stepstream.runtime.ray.launch import launch
from stepstream.runtime.ray.peer import RayPeer, this_node_id
from stepstream.support.waiting import Deadline
from stepstream_workers.loading.job import Job
from stepstream_workers.tracebacks import user_traceback

if TYPE_CHECKING:
    from stepstream.datasets.write.assignments import RecordingSetup

_STOP_S = 660
"""Longer than a last checkpoint may take."""


def start(
    config: Config,
    plan: Plan,
    job: Job,
    record: RecordingSetup | None,
    held: contextlib.ExitStack,
    address: str | None,
) -> RayBackend:
    """Starts a service, and returns once every worker is ready. `held` is closed when it ends."""
    with contextlib.ExitStack() as opened:
        opened.enter_context(held)
        cluster = opened.enter_context(open_cluster(address, lambda: _preload(config)))
        supervisor = launch(cluster, config, plan, job, held, record=record)
        opened.callback(supervisor.stop)
        if config.replay.mode == "buffer":
            import numba

            numba.njit(lambda: None)()  # Its first use takes 0.3 s, better spent while the workers compile.
        session = Session(plan.name, this_node_id(), RayPeer, lambda _: supervisor.check())
        opened.callback(session.close)
        try:
            _, spec = session.open(
                Deadline(config.cluster.start_timeout_s, f"the service {plan.name!r} to start")
            )
        except ServiceError as error:  # Its message has the frames that matter; these are only of the wait.
            raise error.with_traceback(None) from None
        return RayBackend(
            session, supervisor.plan, config, spec, cluster.address, opened.pop_all(), supervisor
        )


def connect(name: str | None, address: str | None, timeout: float | None) -> RayBackend:
    """Attaches to a running service, and returns once its workers are ready."""
    own = os.environ.get(NAME_VARIABLE)
    if (name := own if name is None else name) is None:
        raise ValueError(
            "connect needs the `name` in the service's config, unless the service runs this learner, "
            "as in `stepstream serve CONFIG -- python train.py`"
        )
    if name == own:
        address = address or os.environ.get(ADDRESS_VARIABLE)
        _tell_a_stop_from_a_crash()
    deadline = Deadline(timeout, f"the service {name!r} to start")
    with contextlib.ExitStack() as opened:
        cluster, session = _attach(name, address, timeout, opened)
        plan, spec = session.open(deadline)
        config = Config.from_dict(plan.config_data)
        return RayBackend(session, plan, config, spec, cluster.address, opened.pop_all())


def stop(name: str, address: str | None, timeout: float | None) -> None:
    """Asks the process that started the service to end it, and returns once it has."""
    with contextlib.ExitStack() as opened, contextlib.suppress(ServiceStopped):
        cluster, session = _attach(name, address, timeout, opened)
        deadline = Deadline(_STOP_S, f"the process that started {name!r} to end it")
        while cluster.alive():
            with contextlib.suppress(*NO_ANSWER):
                session.coordinator.once(Deadline(0, "")).stop()
            deadline.check()
            time.sleep(0.1)


@functools.cache
def _tell_a_stop_from_a_crash() -> None:
    """Gives an uncaught ServiceStopped an exit code of its own, for the `serve` that runs this learner."""
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if isinstance(error, ServiceStopped):
            print(user_traceback(error), file=sys.stderr)
            sys.exit(STOPPED_CODE)
        show(kind, error, frames)

    sys.excepthook = hook


def _attach(
    name: str, address: str | None, timeout: float | None, opened: contextlib.ExitStack
) -> tuple[Cluster, Session]:
    """A session with the service `name`, which may still be starting."""
    if not isinstance(name, str) or not name or SEPARATOR in name:
        raise ValueError(f"name={name!r} is not a service's name; give the `name` in its config")
    cluster, handle = find_coordinator(name, address, timeout, opened)

    def check_service(silent_s: float) -> None:
        if silent_s and cluster.is_lost(silent_s):
            raise ServiceStopped(f"the service {name!r} has stopped: its Ray has gone")

    session = Session(
        name,
        this_node_id(),
        lambda actor, guard: RayPeer(actor, guard, handle if actor == name else None),
        check_service,
    )
    opened.callback(session.close)
    return cluster, session


def _preload(config: Config) -> None:
    """Imports Numba while a core is idle, rather than at the first batch."""
    if config.replay.mode == "buffer":
        importlib.import_module("stepstream.client.batches")
