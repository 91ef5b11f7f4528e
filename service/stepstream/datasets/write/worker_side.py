"""How a worker opens the sink of a collection or of a recording. Both backends come in here."""

from __future__ import annotations

import contextlib
import socket
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from stepstream.datasets.format.store import Store, is_transient
from stepstream.datasets.write import recording
from stepstream.datasets.write.assignments import Assignment, Destination, RecordingSetup
from stepstream.datasets.write.journal import worker_lock
from stepstream.datasets.write.provenance import built_by
from stepstream.datasets.write.recording_sink import RecordingSink, WriteFailed
from stepstream.datasets.write.sink import ParquetSink
from stepstream.errors import ConfigError
from stepstream_proto.roles import ChunkSink
from stepstream_workers.loop import Clock

if TYPE_CHECKING:
    from stepstream_workers.source import Source

_APPEAR_S = 2.0
"""How long a network file system may take to show a new file."""


def _open_store(destination: Destination, worker: int, fix: str) -> Store:
    """Raises ConfigError unless this node sees the same folder as the driver."""
    store, give_up = Store(destination.location), time.monotonic() + _APPEAR_S
    while not store.has(destination.marker):
        if time.monotonic() > give_up:
            raise ConfigError(
                f"{store.label} is not shared: worker {worker}, on {socket.gethostname()}, does not see what "
                f"was written there. {fix}"
            )
        time.sleep(0.1)
    return store


def collecting_sink(
    destination: Destination, source: Source[Any], device: str, assignment: Callable[[], Assignment]
) -> ParquetSink:
    """The sink of a collection's worker. `assignment` waits until the driver has given one. Close it."""
    fix = "Give a folder that every node mounts, or a URL such as s3://bucket/name"
    store = _open_store(destination, source.worker, fix)
    return ParquetSink(store, source, destination.part_steps, device, assignment)


@contextlib.contextmanager
def recording_sink(
    replay: ChunkSink, setup: RecordingSetup, source: Source[Any], device: str, clock: Clock
) -> Iterator[ChunkSink]:
    """A sink that records each chunk, and then gives it to `replay`."""
    destination, worker, workers = setup.destination, source.worker, source.job.workers
    store = _open_store(destination, worker, "Give record.dir a folder that every node mounts")
    recording.join(store, setup, built_by(source, device), workers)
    # A last process that keeps the lock is frozen or cut off, and replay takes no more from it.
    with worker_lock(store, worker, recording.LOCK_WAIT_S):
        sink = RecordingSink(
            replay, store, source.spec, (worker, workers), device, destination.part_steps, clock
        )
        with contextlib.closing(sink):
            yield sink


def write_failure(error: BaseException, destination: Destination) -> tuple[OSError, bool] | None:
    """If the error is a sink's own: what to tell the user, and whether it may pass by itself."""
    if not isinstance(error, WriteFailed):
        return None
    return Store(destination.location).write_error(error.cause), is_transient(error.cause)
