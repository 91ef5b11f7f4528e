"""The worker of a service that records: its sink is a replay shard and a dataset at once."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from stepstream.control.messages import Failure
from stepstream.control.plan import Node
from stepstream.control.worker.replay_worker import ReplayWorker
from stepstream.control.worker.worker import WorkerSetup
from stepstream.datasets.write.assignments import RecordingSetup
from stepstream.datasets.write.worker_side import recording_sink, write_failure
from stepstream.replay.delivery.writer import ReplayWriter
from stepstream.replay.settings import ShardSettings
from stepstream.rpc.calls import Peer
from stepstream_proto.roles import ChunkSink

if TYPE_CHECKING:
    from stepstream_workers.source import Source


class RecordingWorker(ReplayWorker):
    """Feeds a shard for ever, and records each chunk first."""

    def __init__(
        self,
        setup: WorkerSetup,
        node: Node,
        peer: Callable[[str], Peer],
        settings: ShardSettings,
        record: RecordingSetup,
    ) -> None:
        super().__init__(setup, node, peer, settings)
        self._record = record

    def _sink_around(self, writer: ReplayWriter, source: Source[Any]) -> AbstractContextManager[ChunkSink]:
        return recording_sink(writer, self._record, source, self._device_kind, self._clock)

    def _explain(self, error: BaseException) -> Failure:
        failure = write_failure(error, self._record.destination)
        return Failure(*failure) if failure else super()._explain(error)
