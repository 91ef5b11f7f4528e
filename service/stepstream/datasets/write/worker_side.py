"""How a worker opens the sink of a collection or of a recording. Both backends come in here."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from stepstream.datasets.format.parts import Series
from stepstream.datasets.format.store import Store
from stepstream.datasets.write import recording
from stepstream.datasets.write.assignments import Assignment, Destination, RecordingSetup
from stepstream.datasets.write.provenance import built_by
from stepstream.datasets.write.recording_sink import DeliveringSink, RecordingSink
from stepstream.datasets.write.sink import ParquetSink
from stepstream.errors import ConfigError
from stepstream.support.waiting import Deadline, Expired, retry
from stepstream_proto.roles import ChunkSink
from stepstream_workers.loop import Clock

if TYPE_CHECKING:
    from stepstream_workers.source import Source

_APPEAR_S = 2.0
"""How long a network file system may take to show a new file."""


def shared_store(destination: Destination, worker: int) -> Store:
    """The folder, for a worker. Raises ConfigError unless this node sees the same one as the driver."""
    store = Store(destination.location)
    try:
        retry(lambda: store.read(destination.marker), FileNotFoundError, Deadline(_APPEAR_S, ""))
    except Expired:
        raise ConfigError(
            f"{store.label} is not shared: worker {worker}, on {socket.gethostname()}, does not see what was "
            "written there. Give a folder that every node mounts or, to collect, a URL such as s3://name"
        ) from None
    return store


def _series(destination: Destination, source: Source[Any], device: str) -> Series:
    store = shared_store(destination, source.worker)
    policies = source.assignment.policies if source.assignment else None
    return Series(store, source.layout, source.worker, source.job.workers, device, policies)


def collecting_sink(
    destination: Destination, source: Source[Any], device: str, assignment: Callable[[], Assignment]
) -> ParquetSink:
    """The sink of a collection's worker. `assignment` waits until the driver has given one. Close it."""
    series = _series(destination, source, device)
    return ParquetSink(series, built_by(source, device), destination.part_steps, assignment)


@contextlib.contextmanager
def recording_sink(
    replay: DeliveringSink, setup: RecordingSetup, source: Source[Any], device: str, clock: Clock
) -> Iterator[ChunkSink]:
    """A sink that records each chunk, and then gives it to `replay`."""
    series = _series(setup.destination, source, device)
    recording.join(series.store, setup, built_by(source, device), series.workers)
    # A last process that keeps the lock is frozen or cut off, and replay takes no more from it.
    with (
        recording.worker_lock(series.store, series.worker),
        contextlib.closing(RecordingSink(replay, series, setup.destination.part_steps, clock)) as sink,
    ):
        yield sink
