"""`collect`: a service whose workers write a Parquet dataset, and which ends when that is whole."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import NamedTuple

from stepstream.config import Config, ConfigSource, Overrides, load_config
from stepstream.control.crew import Crew
from stepstream.datasets.format.manifest import Built, Manifest
from stepstream.datasets.format.store import Location, Store
from stepstream.datasets.write.assignments import Destination
from stepstream.datasets.write.planner import Planner
from stepstream.datasets.write.progress import Progress, ProgressDisplay
from stepstream.datasets.write.resuming import check_built, find_resumable, mark_destination
from stepstream.datasets.write.settings import settings_of
from stepstream.errors import ConfigError, ServiceError
from stepstream.runtime.jobs import job_of, refuse_address
from stepstream.support.logs import log
from stepstream.support.redaction import storable
from stepstream.support.units import parse_count
from stepstream_proto.step_ids import MAX_LIVE_STEPS
from stepstream_workers.loading.job import Job

_MAX_CHUNKS = 10**10
_RATE_WINDOW_S = 10.0
_SAVE_EVERY_S = 30.0


class Collected(NamedTuple):
    """The result of `collect`."""

    path: str
    """The dataset's folder or URL, without credentials."""
    steps: int
    """The steps in the dataset."""
    episodes: int
    """The episodes in it that have ended."""
    parts: int
    """Its Parquet files."""
    nbytes: int
    """Their size."""
    new_steps: int
    """The steps that this call added."""
    seconds: float
    """The time spent adding them, from when the workers had been built."""
    restarts: int
    """How many times a worker was replaced."""


def collect(
    config: ConfigSource = None,
    steps: int | str | None = None,
    out: Location | None = None,
    resume: bool = False,
    *,
    overrides: Overrides = None,
    address: str | None = None,
    progress: bool | Callable[[Progress], None] = True,
) -> Collected:
    """Writes `steps` steps, rounded up to whole chunks on every worker, as a Parquet dataset.

    On one kind of device the rows depend only on the config, whatever is killed along the way. A host
    environment is the exception: a restart truncates its running episodes.

    Args:
        config: a YAML or JSON file, a dict or a Config.
        steps: how many, as a number or as text such as `"100M"`.
        out: a folder that every node shares, or an object store's URL.
        resume: keep the parts in `out`, unread, and make the rest; start a dataset if `out` is empty.
        overrides: settings that win over `config`, as nested dicts or dotted keys.
        address: the Ray cluster. By default RAY_ADDRESS, a live `ray.init`, or an embedded one.
        progress: whether to show it on standard error, or a function to give it to.

    Raises:
        ConfigError: before any part is written, for a bad setting or a folder that cannot be used.
        DatasetError: if a part of the dataset to resume has the wrong size, or lacks its state.
        OSError: if writing fails. Finished parts are kept.
        ServiceError: if a worker fails. Finished parts are kept.

    Example:
        ```python
        stepstream.collect("config.yaml", steps="100M", out="data", resume=True)
        ```
    """
    if steps is None or out is None:
        raise ValueError(
            "collect needs both steps and out, as in collect(config, steps=1_000_000, out='data')"
        )
    config = load_config(config, overrides, replay=False)
    refuse_address(config, address)
    round_steps = config.workers.count * config.chunk_steps
    try:
        chunks = -(
            -parse_count(steps, low=1, high=min(_MAX_CHUNKS * round_steps, MAX_LIVE_STEPS)) // round_steps
        )
    except ValueError as error:
        raise ConfigError(f"steps={steps!r} {error}") from None
    job, store = (
        dataclasses.replace(job_of(config, repeatable=True), keeps_end_info=False, has_fixed_weights=True),
        Store(out),
    )
    settings = settings_of(config, job)
    with store.claimed(), contextlib.ExitStack() as held:
        found = find_resumable(store, "collect", settings, resume=resume)
        planner = Planner(store, found.manifest, chunks, found.parts) if found else None
        held.callback(store.remove_drafts)
        seconds, restarts = 0.0, 0
        if planner is not None and planner.is_complete:
            planner.save()
        else:
            job = dataclasses.replace(job, resumed_spec=found.manifest.spec if found else None)
            destination = mark_destination(store, config.dataset.part_steps)
            crew = held.enter_context(_crew(config, job, destination, address))
            workers = crew.built()
            if planner is None:
                stored = storable(config.to_dict())
                manifest = Manifest.new("collect", stored, settings, workers[0], job.workers, chunks)
                planner = Planner(store, manifest, chunks)
            _check_workers(planner, workers, store.label)
            if progress and not callable(progress):
                progress = held.enter_context(contextlib.closing(ProgressDisplay())).show
            seconds, restarts = _write(planner, crew, progress or (lambda _: None)), crew.restarts
    return Collected(
        path=store.label,
        steps=planner.total,
        episodes=sum(part.lengths.count for part in planner.parts),
        parts=len(planner.parts),
        nbytes=sum(part.nbytes for part in planner.parts),
        new_steps=planner.total - (found.steps if found else 0),
        seconds=seconds,
        restarts=restarts,
    )


def _crew(
    config: Config, job: Job, destination: Destination, address: str | None
) -> contextlib.AbstractContextManager[Crew]:
    if config.backend == "inline":
        from stepstream.runtime.inline.crew import InlineCrew  # loads JAX

        return contextlib.closing(InlineCrew(config, job, destination))
    from stepstream.runtime.ray.crew import ray_crew

    return ray_crew(config, job, destination, address)


def _check_workers(planner: Planner, workers: list[Built], label: str) -> None:
    """Checks that the workers built the same as each other, and as the dataset's earlier ones."""
    for built in workers:
        check_built(planner.manifest, built, label)
    before = {part.device for part in planner.parts}
    changes = [f"{built.device} is not {device}" for built in workers for device in before - {built.device}]
    changes += [
        f"{name} {version} is not {old}"
        for name, version in workers[0].libraries.items()
        if (old := planner.manifest.libraries.get(name, version)) != version
        and name not in ("python", "ray", "pyarrow")
    ]
    if changes:
        what = ", and ".join(dict.fromkeys(changes))
        log.warning("%s: lanes carry on, but their rows may differ from an undisturbed run's", what)


def _write(planner: Planner, crew: Crew, show: Callable[[Progress], None]) -> float:
    """Has the crew write what is missing, and returns the seconds that it took.

    Meanwhile it shows progress, and keeps the manifest, which after an error lists the finished parts.
    """
    planner.save()
    began = time.monotonic()
    recent = collections.deque([(began, 0)])  # times, each with the chunks that had been made by then

    def on_progress() -> None:
        now, made = time.monotonic(), planner.chunks_made
        if now - planner.saved_at > _SAVE_EVERY_S and len(planner.parts) > planner.saved_parts:
            planner.save()
        if made > recent[-1][1] or planner.is_complete:
            while len(recent) > 1 and now - recent[1][0] > _RATE_WINDOW_S:
                recent.popleft()
            since, made_then = recent[0]
            recent.append((now, made))
            rate = (made - made_then) * planner.spec.chunk_steps / max(now - since, 1e-9)
            show(Progress(planner.steps, planner.total, planner.nbytes, rate, crew.restarts, crew.pids))

    try:
        crew.write(planner, on_progress)
    except BaseException as error:
        with contextlib.suppress(OSError):
            planner.save()
        if isinstance(error, ServiceError) and planner.parts:
            error.args = (f"{error}\nFinished parts are kept; run again with --resume",)
        raise
    planner.save()
    return time.monotonic() - began
