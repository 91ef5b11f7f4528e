"""A recording's folder, as the process that starts the service keeps it: claimed, listed, and closed."""

from __future__ import annotations

import contextlib
import fcntl
import threading
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from stepstream.config import Config
from stepstream.datasets.format.catalog import Catalog, save_manifest
from stepstream.datasets.format.journal import Committer, journals_of
from stepstream.datasets.format.manifest import MANIFEST, Built, Manifest, read_manifest
from stepstream.datasets.format.store import DRAFT_PREFIX, Store
from stepstream.datasets.write.assignments import RecordingSetup
from stepstream.datasets.write.resuming import check_built, find_resumable, mark_destination
from stepstream.errors import DatasetError
from stepstream.support.logs import log
from stepstream.support.redaction import storable
from stepstream.support.waiting import Deadline, Expired, retry, spawn
from stepstream_workers.cgroups import usable_cores

LOCK_WAIT_S = 10.0
"""How long a worker that has been told to die may keep the lock on its journals."""
_SAVE_EVERY_S = 30.0


@contextlib.contextmanager
def recording(
    folder: str, config: Config, settings: dict[str, object], *, resume: bool, afresh: bool = False
) -> Iterator[RecordingSetup]:
    """Holds the folder for a service. Leave the block once the workers are dead: it commits their journals.

    `afresh`: the service has no checkpoint to carry on from, so its lanes begin at their first step. If
    the recording was already begun with the config's seed, they then get another, which the setup has.

    Raises:
        ConfigError: if the folder cannot be used, or holds what cannot be carried on.
    """
    store, stopped = Store(folder), threading.Event()
    with store.claimed("record.dir"):
        seed = config.seed
        if find_resumable(store, "record", settings, resume=resume):
            _commit_journals(store)
            _list_parts(store, complete=False)
            seed = _workers_seed(store, seed, afresh=afresh)
        destination = mark_destination(store, config.dataset.part_steps)

        def list_regularly() -> None:
            while not stopped.wait(_SAVE_EVERY_S):
                with contextlib.suppress(OSError, DatasetError):  # the sidecars describe the parts meanwhile
                    _list_parts(store, complete=False)

        lister = spawn(list_regularly, "record")
        try:
            yield RecordingSetup(destination, storable(config.to_dict()), settings, seed)
        finally:
            stopped.set()
            lister.join()
            try:
                if store.has(MANIFEST):
                    _list_parts(store, complete=_commit_journals(store))
            except (OSError, DatasetError) as error:
                log.warning(
                    "the last steps stay in journals in %s until it is resumed: %s", store.label, error
                )
            if not journals_of(store):
                store.remove_drafts()


def join(store: Store, setup: RecordingSetup, built: Built, workers: int) -> None:
    """For a worker, before its first chunk: it begins the manifest, or checks itself against it."""
    if store.has(MANIFEST):
        check_built(read_manifest(store)[0], built, store.label)
    else:
        Manifest.new("record", setup.config, setup.settings, built, workers, 1).write(store)


@contextlib.contextmanager
def worker_lock(store: Store, worker: int) -> Iterator[bool]:
    """Holds the lock on a worker's journals, which ends with its process. False: another still has it."""
    with open(store.path(f"{DRAFT_PREFIX}lock-{worker}"), "ab") as file:
        is_held = True
        try:
            retry(
                lambda: fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB),
                BlockingIOError,
                Deadline(LOCK_WAIT_S, ""),
            )
        except Expired:
            is_held = False
        except OSError:
            pass  # the file system has no locks, of which the service has warned
        yield is_held


def close_abandoned(store: Store) -> None:
    """Makes parts of a killed service's journals, and marks the recording complete. A live one is refused."""
    if journals_of(store):
        with store.claimed("folder"):
            _list_parts(store, complete=_commit_journals(store))
            store.remove_drafts()


def _workers_seed(store: Store, seed: int, *, afresh: bool) -> int:
    """The seed for a service that adds to the recording. Each fresh start under one seed gets its own.

    A service that carries on from a checkpoint gets that of the last fresh start again.
    """
    manifest = read_manifest(store)[0]
    starts = manifest.fresh_starts or {manifest.config.get("seed", 0): 1}
    if afresh:
        starts = starts | {seed: starts.get(seed, 0) + 1}
        manifest.model_copy(update={"fresh_starts": starts}).write(store)
    count = starts.get(seed, 1)
    return seed if count == 1 else zlib.crc32(f"{seed} {count}".encode()) >> 1


def _commit_journals(store: Store) -> bool:
    """Commits the journals, but for those of a worker that still lives. Returns whether none is left."""

    def commit(worker: int) -> bool:
        with worker_lock(store, worker) as is_held:
            if is_held:
                Committer(store, worker).commit_all()
            else:
                log.warning("worker %d still holds its journals in %s", worker, store.label)
        return is_held

    with ThreadPoolExecutor(usable_cores()) as pool:
        # A Run may be closed as Python exits, when no thread can be started.
        each = pool.map if threading.main_thread().is_alive() else map
        return all([*each(commit, range(read_manifest(store)[0].workers))])


def _list_parts(store: Store, *, complete: bool) -> None:
    """Brings the manifest up to date. A listed part that has gone stays listed, so that it is missed."""
    catalog = Catalog.of(store)
    by_name = {part.name: part for part in (*catalog.manifest.parts, *catalog.parts)}
    parts = [by_name[name] for name in sorted(by_name)]
    save_manifest(store, catalog.manifest, parts, complete=complete and not catalog.faults)
