"""Starting a service, and finding one that runs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import logging
import os
import secrets
import sys
import time
from types import TracebackType
from typing import TYPE_CHECKING

from stepstream.checkpoints.folder import BEGAN_FILE, FRESH, Checkpoints, Resumed
from stepstream.client.session import Session
from stepstream.config import Config, ConfigSource, Overrides, load_config
from stepstream.control.plan import SEPARATOR, Plan
from stepstream.errors import ConfigError, ServiceError, ServiceStopped
from stepstream.rpc.calls import Unavailable
from stepstream.run import Run
from stepstream.runtime.jobs import job_of
from stepstream.runtime.ray import Cluster, find_cluster, open_cluster, registry
from stepstream.runtime.ray.discovery import ADDRESS_VARIABLE, NAME_VARIABLE, STOPPED_CODE
from stepstream.runtime.ray.launch import launch
from stepstream.runtime.ray.peer import RayPeer, find_actor, running_services, this_node_id
from stepstream.support.redaction import storable
from stepstream.support.waiting import Deadline, Expired, check_timeout
from stepstream_proto.spec import Spec
from stepstream_workers.loading.job import Job
from stepstream_workers.loading.provenance import code_files, jax_settings_text
from stepstream_workers.tracebacks import user_traceback

if TYPE_CHECKING:
    from stepstream.datasets.write.assignments import RecordingSetup

_STOP_S = 660
"""Longer than a last checkpoint may take."""

log = logging.getLogger("stepstream")


def start(
    config: ConfigSource = None,
    overrides: Overrides = None,
    *,
    address: str | None = None,
    resume: bool = False,
) -> Run:
    """Starts a service, and returns once every worker is ready. It ends with the Run, or this process.

    Args:
        config: a YAML or JSON file, a dict or a Config.
        overrides: settings that win over `config`, as nested dicts or dotted keys.
        address: a Ray cluster. Without it: a live `ray.init`, else RAY_ADDRESS, else an embedded Ray.
        resume: carry on from the newest sound checkpoint in `checkpoint.dir`, if there is one. Where
            a learner has saved its state, it is the newest that has that. It also adds to a recording.

    Raises:
        ConfigError: for a wrong setting.
        ServiceError: with the traceback, if the environment or policy raises.
    """
    settings = load_config(config, overrides)
    if isinstance(files := settings.policy.weights, tuple):
        raise ConfigError(
            f"policy.weights has {len(files)} files, but a service acts with one policy, which its learner "
            "publishes; give one file, or use collect"
        )
    _check_offline(settings)
    name = settings.name or f"run-{secrets.token_hex(4)}"
    settings = settings.model_copy(update={"name": name})
    job = job_of(settings)
    with contextlib.ExitStack() as opened:
        held = opened.enter_context(contextlib.ExitStack())
        resumed = _prepare_checkpoints(settings, resume, held)
        plan = Plan.of(settings, resumed=resumed)._replace(
            code_files=code_files(job), jax_settings=jax_settings_text(job)
        )
        job = dataclasses.replace(job, workers=plan.workers, keeps_end_info=resumed.keeps_end_info)
        record = _prepare_recording(settings, job, resume, resumed, held)
        cluster = opened.enter_context(open_cluster(address, lambda: _preload(settings)))
        supervisor = launch(cluster, settings, plan, job, held, record=record)
        opened.callback(supervisor.stop)
        session = Session(name, this_node_id(), RayPeer, lambda _: supervisor.check())
        opened.callback(session.close)
        try:
            _, spec = session.open(
                Deadline(settings.cluster.start_timeout_s, f"the service {name!r} to start")
            )
        except ServiceError as error:  # Its message has the frames that matter; these are only of the wait.
            raise error.with_traceback(None) from None
        _check_offline(settings, spec)
        return Run(session, supervisor.plan, settings, spec, cluster.address, opened.pop_all(), supervisor)


def connect(name: str | None = None, address: str | None = None, timeout: float | None = 60) -> Run:
    """Attaches to the service `name`, waiting for it to be ready. Closing the Run leaves the service running.

    Without `address` it looks on this machine. A learner that `stepstream serve` or `submit` runs needs
    neither: they set STEPSTREAM_NAME and STEPSTREAM_ADDRESS. Neither this nor the Run imports JAX.
    """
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
        return Run(session, plan, Config.from_dict(plan.config_data), spec, cluster.address, opened.pop_all())


def stop(name: str, address: str | None = None, timeout: float | None = 60) -> None:
    """Stops the service `name`, and returns once it has gone. `timeout` is for finding it."""
    with contextlib.ExitStack() as opened:
        cluster, session = _attach(name, address, timeout, opened)
        deadline = Deadline(_STOP_S, f"the process that started {name!r} to end it")
        with contextlib.suppress(ServiceStopped):
            while cluster.alive():
                with contextlib.suppress(Unavailable, Expired):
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
    check_timeout(timeout)
    deadline = Deadline(timeout, "")
    cluster = opened.enter_context(find_cluster(name, address, timeout))
    may_move = not address and not cluster.embedded
    while (handle := find_actor(name)) is None:
        if deadline.left <= 0:
            running = ", ".join(map(repr, running_services())) or "none"
            raise TimeoutError(
                f"waited {timeout:g} s for a service named {name!r}; "
                f"the cluster at {cluster.address} runs {running}"
            )
        time.sleep(0.1)
        if may_move and registry.find(name):  # it has come up in an embedded Ray instead
            cluster.close()
            cluster, may_move = opened.enter_context(find_cluster(name, None, deadline.slice())), False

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


def _check_offline(config: Config, spec: Spec | None = None) -> None:
    if config.replay.offline.data is not None:
        from stepstream.client.offline import open_offline  # loads PyArrow

        open_offline(config, spec)


def _prepare_recording(
    config: Config, job: Job, resume: bool, resumed: Resumed, held: contextlib.ExitStack
) -> RecordingSetup | None:
    if config.record.dir is None:
        return None
    from stepstream.datasets.write.recording import recording  # likewise
    from stepstream.datasets.write.settings import recording_settings

    settings = recording_settings(config, job)
    return held.enter_context(
        recording(
            config.record.dir, storable(config.to_dict()), settings, resume=resume, afresh=not resumed.number
        )
    )


def _prepare_checkpoints(config: Config, resume: bool, held: contextlib.ExitStack) -> Resumed:
    if config.checkpoint.dir is None:
        if resume and config.record.dir is None:
            raise ConfigError("resuming needs checkpoint.dir; set it to the folder of the checkpoints")
        return FRESH
    store = Checkpoints(config.checkpoint.dir)
    held.enter_context(store.claimed())
    resumed = store.prepare(config.to_dict(), resume=resume)
    if resumed.passed_over:
        names = ", ".join(store.path(number).name for number in resumed.passed_over)
        log.warning("passing over %s, saved without the learner's state", names)
        if not resumed.has_learner:
            message = "the learner called restored() and saved no extra; to resume without one, remove %s"
            log.warning(message, store.folder / BEGAN_FILE)
    if resumed.number:
        log.warning("resuming from %s", store.path(resumed.number))
    elif resume and not resumed.passed_over:
        log.warning("%s holds no checkpoint yet, so the service starts afresh", store.folder)
    return resumed
