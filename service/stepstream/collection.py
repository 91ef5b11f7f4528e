"""`collect`: a service whose workers write a Parquet dataset, and which ends when that is whole."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import logging
import secrets
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from stepstream.config import Config, ConfigSource, Overrides, load_config
from stepstream.config.values import count
from stepstream.control.plan import SEPARATOR, Plan
from stepstream.control.supervisor.supervisor import Supervisor
from stepstream.datasets.format.catalog import Catalog
from stepstream.datasets.format.manifest import Built
from stepstream.datasets.format.store import Location, Store
from stepstream.datasets.write.assignments import Assignment
from stepstream.datasets.write.planner import Planner, find_resumable, mark_destination
from stepstream.datasets.write.progress import Progress, ProgressDisplay
from stepstream.datasets.write.resuming import check_built
from stepstream.datasets.write.settings import settings_of
from stepstream.errors import ConfigError, ServiceError
from stepstream.runtime.jobs import job_of
from stepstream.runtime.ray import open_cluster
from stepstream.runtime.ray.launch import launch
from stepstream.support.redaction import storable
from stepstream.support.waiting import Deadline
from stepstream_proto.step_ids import MAX_LIVE_STEPS
from stepstream_workers.loading.job import Job

log = logging.getLogger("stepstream")

_MAX_CHUNKS = 10**10
_RATE_WINDOW_S = 10.0
_SAVE_EVERY_S = 30.0


class Collected(NamedTuple):
    """The result of `collect`."""

    path: str
    steps: int
    """In the dataset, as are `episodes`, `parts` and `nbytes`."""
    episodes: int
    parts: int
    nbytes: int
    new_steps: int
    """Added by this call."""
    seconds: float
    """Spent adding them, from when the workers had been built."""
    restarts: int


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
        out: a folder that every node shares, or an object store's URL.
        resume: keep the parts in `out`, unread, and make the rest; start a dataset if `out` is empty.
        address: the Ray cluster. By default RAY_ADDRESS, a live `ray.init`, or an embedded one.
        progress: whether to show it on standard error, or a function to give it to.

    Raises:
        ConfigError: before any part is written, for a bad setting or a folder that cannot be used.
        DatasetError: if a part of the dataset to resume has the wrong size, or lacks its state.
        OSError: if writing fails. ServiceError: if a worker does. Finished parts are kept either way.
    """
    if steps is None or out is None:
        raise ValueError(
            "collect needs both steps and out, as in collect(config, steps=1_000_000, out='data')"
        )
    config = load_config(config, overrides, replay=False)
    round_steps = config.workers.count * config.chunk_steps
    try:
        chunks = -(-count(1, min(_MAX_CHUNKS * round_steps, MAX_LIVE_STEPS))(steps) // round_steps)
    except ValueError as error:
        raise ConfigError(f"steps={steps!r} {error}") from None
    job, store = (
        dataclasses.replace(job_of(config, repeatable=True), keeps_end_info=False, has_fixed_weights=True),
        Store(out),
    )
    settings = settings_of(config, job)
    with store.claimed(), contextlib.closing(ProgressDisplay()) as display:
        found = find_resumable(store, settings, chunks, resume=resume)
        show = progress if callable(progress) else display.show if progress else lambda _: None
        return _Collection(config, job, store, settings, chunks, show).run(found, address)


class _Collection:
    """The driver's side: it tells each worker what is left to write, and keeps the manifest."""

    def __init__(
        self,
        config: Config,
        job: Job,
        store: Store,
        settings: dict[str, Any],
        chunks: int,
        show: Callable[[Progress], None],
    ) -> None:
        self._config, self._job, self._store = config, job, store
        self._settings, self._chunks, self._show = settings, chunks, show
        self._recent: collections.deque[tuple[float, int]] = collections.deque()
        """Times, each with the chunks that the workers' processes had made by then."""
        self._made: dict[str, int] = {}

    def run(self, found: Catalog | None, address: str | None) -> Collected:
        store = self._store
        planner = Planner(store, found.manifest, found.spec, self._chunks, found.parts) if found else None
        had, seconds, restarts = found.steps if found else 0, 0.0, 0
        try:
            if planner is not None and planner.is_complete:
                planner.save()
            else:
                planner, seconds, restarts = self._with_workers(planner, address)
        finally:
            store.remove_drafts()
        parts = planner.parts
        steps = sum(part.chunks for part in parts) * self._config.chunk_steps
        episodes, nbytes = sum(part.lengths.count for part in parts), sum(part.nbytes for part in parts)
        return Collected(store.label, steps, episodes, len(parts), nbytes, steps - had, seconds, restarts)

    def _with_workers(self, planner: Planner | None, address: str | None) -> tuple[Planner, float, int]:
        store, config = self._store, self._config
        destination = mark_destination(store, config.dataset.part_steps)
        with open_cluster(address) as cluster:
            plan = Plan.of(service := _as_service(config), has_replay=False)
            supervisor = launch(cluster, service, plan, self._job, contextlib.ExitStack(), destination)
            try:
                planner = self._check_workers(planner, self._wait_until_built(supervisor))
                planner.save()
                began = time.monotonic()
                try:
                    self._supervise(supervisor, planner)
                except BaseException as error:
                    with contextlib.suppress(OSError):
                        planner.save()
                    if isinstance(error, ServiceError) and planner.parts:
                        raise type(error)(
                            f"{error}\nFinished parts are kept; run again with --resume"
                        ) from None
                    raise
                planner.save()
                return planner, time.monotonic() - began, supervisor.pool.restarts
            finally:
                supervisor.stop()

    def _wait_until_built(self, supervisor: Supervisor) -> list[Built]:
        """Waits for the workers that there are GPUs for."""
        deadline = Deadline(self._config.cluster.start_timeout_s, "")
        while True:
            reports = supervisor.pool.reports
            built = {report.number: report.sink.built for report in reports if report and report.sink}
            if not (missing := [worker for worker in supervisor.scaler.wanted if worker not in built]):
                return list(built.values())
            deadline.what = (
                f"workers {missing[:8]} to start; see `ray status`, or raise cluster.start_timeout_s"
            )
            deadline.check()
            supervisor.wait_for_reports(reports)

    def _check_workers(self, planner: Planner | None, workers: list[Built]) -> Planner:
        """Checks that the workers built the same as each other, and as the dataset's earlier ones."""
        first = workers[0]
        if planner is None:
            config = storable(self._config.to_dict())
            planner = Planner.new(self._store, config, self._settings, first, self._job.workers, self._chunks)
        for built in workers:
            check_built(planner.manifest, built, self._store.label)
        before = {part.device for part in planner.parts}
        changes = [
            f"{built.device} is not {device}" for built in workers for device in before - {built.device}
        ]
        changes += [
            f"{name} {version} is not {old}"
            for name, version in first.libraries.items()
            if (old := planner.manifest.libraries.get(name, version)) != version
            and name not in ("python", "ray", "pyarrow")
        ]
        if changes:
            what = ", and ".join(dict.fromkeys(changes))
            log.warning("%s: lanes carry on, but their rows may differ from an undisturbed run's", what)
        return planner

    def _supervise(self, supervisor: Supervisor, planner: Planner) -> None:
        """Gives each new process of a worker its assignment, and records its parts, until all are there."""
        assignments: dict[str, Assignment] = {}
        saved_at, saved_parts = time.monotonic(), len(planner.parts)
        self._recent.append((saved_at, 0))
        while True:
            reports = supervisor.pool.reports
            before, assignments = assignments, {}
            for report in reports:
                if report is not None and report.sink is not None:
                    if report.life not in before:
                        check_built(planner.manifest, report.sink.built, self._store.label)
                        before[report.life] = Assignment(planner.plan(report.number))
                    assignments[report.life] = before[report.life]._replace(parts_known=report.sink.n_parts)
                    planner.record(report.number, report.sink)
                    self._made[report.life] = report.sink.chunks
            supervisor.order(assignments)
            _take_turns(supervisor, planner.unfinished())
            self._show_progress(
                planner, supervisor.pool.restarts, tuple(r.pid if r else None for r in reports)
            )
            if planner.is_complete:
                return
            if time.monotonic() - saved_at > _SAVE_EVERY_S and len(planner.parts) > saved_parts:
                planner.save()
                saved_at, saved_parts = time.monotonic(), len(planner.parts)
            supervisor.wait_for_reports(reports)

    def _show_progress(self, planner: Planner, restarts: int, pids: tuple[int | None, ...]) -> None:
        now, made = time.monotonic(), sum(self._made.values())
        if made == self._recent[-1][1] and not planner.is_complete:
            return
        while len(self._recent) > 1 and now - self._recent[1][0] > _RATE_WINDOW_S:
            self._recent.popleft()
        since, made_then = self._recent[0]
        self._recent.append((now, made))
        rate = (made - made_then) * self._config.chunk_steps / max(now - since, 1e-9)
        self._show(Progress(planner.steps, planner.total, planner.nbytes, rate, restarts, pids))


def _take_turns(supervisor: Supervisor, unfinished: list[int]) -> None:
    """Wants every unfinished worker, which Ray queues. The finished go as soon as one of those has no GPU."""
    pool = supervisor.pool
    supervisor.scaler.wanted = {*unfinished, *(() if any(map(pool.is_waiting, unfinished)) else pool.started)}


def _as_service(config: Config) -> Config:
    """The config without what only learners need, and under a name that nobody can attach to."""
    workers = config.workers.model_copy(update={"max_count": None})
    if "stall_s" not in workers.model_fields_set:  # then one chunk may take as long as a start
        workers = workers.model_copy(update={"stall_s": max(workers.stall_s, config.cluster.start_timeout_s)})
    return config.model_copy(
        update={
            "name": f"collect{SEPARATOR}{secrets.token_hex(4)}",
            "workers": workers,
            "eval": config.eval.model_copy(update={"workers": 0}),
            "record": config.record.model_copy(update={"dir": None}),
            "checkpoint": config.checkpoint.model_copy(update={"dir": None}),
        }
    )
