"""Starting a service on either backend, and finding one that runs."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
from pathlib import Path
from typing import TYPE_CHECKING

from stepstream.checkpoints.folder import BEGAN_FILE, FRESH, Checkpoints, Resumed, read_file
from stepstream.client.backend import Backend
from stepstream.config import Config, ConfigSource, Overrides, load_config
from stepstream.config.schema import AddedConfig
from stepstream.control.plan import Plan
from stepstream.errors import ConfigError
from stepstream.replay.delivery.added_steps import lane_layout
from stepstream.run import Run
from stepstream.runtime.jobs import job_of, refuse_address
from stepstream.support.logs import log
from stepstream_proto.spec import Spec
from stepstream_workers.loading.job import Job
from stepstream_workers.loading.provenance import code_files, jax_settings_text

if TYPE_CHECKING:
    from stepstream.datasets.write.assignments import RecordingSetup

_inline_names: set[str] = set()
"""Of the services that run in this process."""


def start(
    config: ConfigSource = None,
    overrides: Overrides = None,
    *,
    address: str | None = None,
    resume: bool = False,
) -> Run:
    """Starts a service, and returns once every worker is ready. It ends with the Run, or this process.

    The config's `backend` says where it runs: as actors on Ray, or `inline`, in this process alone.

    ```python
    with stepstream.start({"env": "cartpole-control", "backend": "inline"}) as run:
        batch = run.sample(256)
    ```

    Args:
        config: A YAML or JSON file, a dict or a Config.
        overrides: Settings that win over `config`, as nested dicts or dotted keys.
        address: A Ray cluster. Without it: a live `ray.init`, else RAY_ADDRESS, else an embedded Ray.
        resume: Carry on from the newest sound checkpoint in `checkpoint.dir`, if there is one. Where
            a learner has saved its state, it is the newest that has that. It also adds to a recording.

    Raises:
        ConfigError: For a wrong setting.
        ServiceError: With the traceback, if the environment or policy raises.
    """
    _refuse_a_second_service()
    settings = load_config(config, overrides)
    if isinstance(files := settings.policy.weights, tuple):
        raise ConfigError(
            f"policy.weights has {len(files)} files, but a service acts with one policy, which its learner "
            "publishes; give one file, or use collect"
        )
    refuse_address(settings, address)
    _check_offline(settings)
    name = settings.name or f"run-{secrets.token_hex(4)}"
    settings = settings.model_copy(update={"name": name})
    job = job_of(settings)
    with contextlib.ExitStack() as held:
        resumed = _prepare_checkpoints(settings, resume, held)
        plan = Plan.of(settings, resumed=resumed)
        plan = plan._replace(code_files=code_files(job), jax_settings=jax_settings_text(job))
        job = dataclasses.replace(job, workers=plan.workers or 1)
        added_spec = None
        if settings.checkpoint.dir and resumed.number:
            shard_file = Checkpoints(settings.checkpoint.dir).shard_file(resumed.number, 0)
            job, added_spec = _as_saved(job, shard_file, settings.replay.added)
        job, record = _prepare_recording(settings, job, resume, resumed, held)
        backend: Backend
        if settings.backend == "inline":
            from stepstream.runtime.inline.backend import InlineBackend  # loads JAX

            if name in _inline_names:
                raise ConfigError(f"name={name} is in use in this process; choose another, or close that Run")
            _inline_names.add(name)
            held.callback(_inline_names.discard, name)
            backend = InlineBackend(settings, plan, job, record, held.pop_all())
        else:
            from stepstream.runtime.ray import services

            backend = services.start(settings, plan, job, record, held.pop_all(), address)
        run = held.enter_context(Run(backend))
        _check_offline(settings, run.spec)
        if added_spec and added_spec != (now := lane_layout(run.spec).spec):
            raise ConfigError(
                f"the checkpoint's added episodes are {added_spec}, but this service's would be {now}; "
                "the code must be the same"
            )
        held.pop_all()
    return run


def connect(name: str | None = None, address: str | None = None, timeout: float | None = 60) -> Run:
    """Attaches to a service on Ray, waiting for it to be ready. Closing the Run leaves the service running.

    A learner that `stepstream serve` or `submit` runs needs no arguments: they set STEPSTREAM_NAME and
    STEPSTREAM_ADDRESS. Neither this nor the Run imports JAX.

    Args:
        name: The `name` in the service's config.
        address: Its Ray cluster. Without it, the service is looked for on this machine.
        timeout: The seconds to wait for it, or None for no limit.
    """
    _refuse_inline("connect", name)
    from stepstream.runtime.ray import services

    return Run(services.connect(name, address, timeout))


def stop(name: str, address: str | None = None, timeout: float | None = 60) -> None:
    """Stops the service `name` on Ray, and returns once it has gone. `timeout` is for finding it."""
    _refuse_inline("stop", name)
    from stepstream.runtime.ray import services

    services.stop(name, address, timeout)


def _as_saved(job: Job, shard_file: Path, added: AddedConfig) -> tuple[Job, Spec | None]:
    """The job, bound to store the same `info` as a checkpoint's chunks; and its added episodes' Spec."""
    saved = read_file(shard_file)
    lane = saved.get("added", {}).get("lane")
    if (
        lane
        and (held := len(range(*lane["held"]))) > added.capacity
        and "capacity" not in added.model_fields_set
    ):
        raise ConfigError(
            f"the checkpoint has {held:_} added steps, and replay.added.capacity is now {added.capacity:_} "
            f"by default; set it to {held:_} or more to keep them all, or to less to keep only the newest"
        )
    added_spec = Spec.from_data(lane["spec"]) if lane else None
    if "shape" not in saved:  # it had no workers
        return job, added_spec
    spec = saved["shape"][0]
    return dataclasses.replace(job, resumed_spec=spec, keeps_end_info="end_info" in spec), added_spec


def _refuse_a_second_service() -> None:
    """Refuses a start in the learner of a job that `submit` has already given a service."""
    if "STEPSTREAM_SUBMITTED" in os.environ and (name := os.environ.get("STEPSTREAM_NAME")):
        raise ConfigError(
            f"this job already runs the service {name!r} for its learner; attach with stepstream.connect(), "
            "or submit with --no-serve. For a second on purpose, take STEPSTREAM_NAME out of os.environ"
        )


def _refuse_inline(call: str, name: str | None) -> None:
    if isinstance(name, str) and name in _inline_names:
        raise ConfigError(
            f"{call} needs backend=ray, but {name!r} has backend=inline; use the Run that start returned"
        )


def _check_offline(config: Config, spec: Spec | None = None) -> None:
    if config.replay.offline.data is not None:
        from stepstream.client.offline import open_offline  # loads PyArrow

        open_offline(config, spec)


def _prepare_recording(
    config: Config, job: Job, resume: bool, resumed: Resumed, held: contextlib.ExitStack
) -> tuple[Job, RecordingSetup | None]:
    """Opens the recording, if there is one. The job then has its seed, and stores the `info` that it has."""
    if config.record.dir is None:
        return job, None
    from stepstream.datasets.format.manifest import MANIFEST, read_manifest  # these load PyArrow
    from stepstream.datasets.format.store import Store
    from stepstream.datasets.write.recording import recording
    from stepstream.datasets.write.settings import recording_settings

    settings = recording_settings(config, job)
    record = held.enter_context(
        recording(config.record.dir, config, settings, resume=resume, afresh=not resumed.number)
    )
    if not resumed.number and (store := Store(config.record.dir)).has(MANIFEST):
        job = dataclasses.replace(job, resumed_spec=read_manifest(store)[0].spec)
    return dataclasses.replace(job, seed=record.seed), record


def _prepare_checkpoints(config: Config, resume: bool, held: contextlib.ExitStack) -> Resumed:
    if config.checkpoint.dir is None:
        if resume and config.record.dir is None:
            raise ConfigError("resuming needs checkpoint.dir; set it to the folder of the checkpoints")
        return FRESH
    store = Checkpoints(config.checkpoint.dir)
    held.enter_context(store.claimed())
    resumed = store.prepare(config, resume=resume)
    if resumed.passed_over:
        names = ", ".join(store.path(number).name for number in resumed.passed_over)
        log.warning("passing over %s, saved without the learner's state", names)
        if not resumed.has_learner:
            message = "the learner called restored() and saved no extra; to resume without one, remove %s"
            log.warning(message, store.folder / BEGAN_FILE)
    if resumed.number:
        log.info("resuming from %s", store.path(resumed.number))
    elif resume and not resumed.passed_over:
        log.info("%s holds no checkpoint yet, so the service starts afresh", store.folder)
    return resumed
