"""`collect`: a service whose workers write a Parquet dataset, and which ends when that is whole."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from stepstream.config import Config, ConfigSource, Overrides, load_config
from stepstream.config.fingerprint import Fingerprint
from stepstream.control.crew import Crew
from stepstream.datasets.format.catalog import Catalog
from stepstream.datasets.format.manifest import Built
from stepstream.datasets.format.store import Location, Store
from stepstream.datasets.write.planner import Planner, find_resumable, mark_destination
from stepstream.datasets.write.progress import Progress, ProgressDisplay
from stepstream.datasets.write.resuming import check_built
from stepstream.datasets.write.settings import settings_of
from stepstream.errors import ConfigError, ServiceError
from stepstream.runtime.jobs import job_of, refuse_address
from stepstream.support.redaction import storable
from stepstream.support.units import parse_count
from stepstream_proto.step_ids import MAX_LIVE_STEPS
from stepstream_workers.loading.job import Job

log = logging.getLogger("stepstream")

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
    with store.claimed(), contextlib.closing(ProgressDisplay()) as display:
        found = find_resumable(store, settings, chunks, resume=resume)
        job = dataclasses.replace(job, resumed_spec=found.manifest.spec if found else None)
        show = progress if callable(progress) else display.show if progress else lambda _: None
        return _Collection(config, job, store, settings, chunks, show).run(found, address)


class _Collection:
    """The driver's side: it has a Crew write what is missing, and keeps the manifest."""

    def __init__(
        self,
        config: Config,
        job: Job,
        store: Store,
        settings: Fingerprint,
        chunks: int,
        show: Callable[[Progress], None],
    ) -> None:
        self._config, self._job, self._store = config, job, store
        self._settings, self._chunks, self._show = settings, chunks, show
        self._recent: collections.deque[tuple[float, int]] = collections.deque()
        """Times, each with the chunks that the workers' processes had made by then."""
        self._saved = time.monotonic(), 0
        """When the manifest was last saved, and with how many parts."""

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
        config = self._config
        destination = mark_destination(self._store, config.dataset.part_steps)
        opened: contextlib.AbstractContextManager[Crew]
        if config.backend == "inline":
            from stepstream.runtime.inline.crew import InlineCrew  # loads JAX

            opened = contextlib.closing(InlineCrew(config, self._job, destination))
        else:
            from stepstream.runtime.ray.crew import ray_crew

            opened = ray_crew(config, self._job, destination, address)
        with opened as crew:
            checked = self._check_workers(planner, crew.built())
            checked.save()
            began = time.monotonic()
            self._saved = began, len(checked.parts)
            self._recent.append((began, 0))
            try:
                crew.write(checked, lambda: self._note_progress(checked, crew))
            except BaseException as error:
                with contextlib.suppress(OSError):
                    checked.save()
                if isinstance(error, ServiceError) and checked.parts:
                    error.args = (f"{error}\nFinished parts are kept; run again with --resume",)
                raise
            checked.save()
            return checked, time.monotonic() - began, crew.restarts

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

    def _note_progress(self, planner: Planner, crew: Crew) -> None:
        """Shows the progress, and now and then saves the manifest."""
        now, made = time.monotonic(), crew.chunks_made
        if now - self._saved[0] > _SAVE_EVERY_S and len(planner.parts) > self._saved[1]:
            planner.save()
            self._saved = time.monotonic(), len(planner.parts)
        if made == self._recent[-1][1] and not planner.is_complete:
            return
        while len(self._recent) > 1 and now - self._recent[1][0] > _RATE_WINDOW_S:
            self._recent.popleft()
        since, made_then = self._recent[0]
        self._recent.append((now, made))
        rate = (made - made_then) * self._config.chunk_steps / max(now - since, 1e-9)
        self._show(Progress(planner.steps, planner.total, planner.nbytes, rate, crew.restarts, crew.pids))
