"""The worker whose sink is a replay shard."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import psutil

from stepstream.control.messages import WorkerReport
from stepstream.control.plan import Node
from stepstream.control.shard.shard_server import ShardClient
from stepstream.control.worker.worker import Worker, WorkerSetup
from stepstream.replay.delivery.writer import ReplayWriter
from stepstream.replay.settings import ShardSettings
from stepstream.rpc.calls import Peer
from stepstream_proto.roles import ChunkSink
from stepstream_workers import device

if TYPE_CHECKING:
    from stepstream_workers.source import Source

FREE_RUNNING_NICENESS = 10
"""Against a busy thread of the usual niceness, such a worker gets a tenth of a core."""


class ReplayWorker(Worker):
    """Feeds a shard, for ever."""

    def __init__(
        self, setup: WorkerSetup, node: Node, peer: Callable[[str], Peer], settings: ShardSettings
    ) -> None:
        super().__init__(setup, node, peer)
        self._settings, self._is_limited = settings, bool(settings.samples_per_insert)
        self._writer: ReplayWriter | None = None

    def _work(self) -> None:
        producer, setup, settings = self._build(), self._setup, self._settings
        source = producer.source
        producer.describe()
        shard = ShardClient(self._peer(setup.plan.shard_name(settings.index)))
        threads = device.copy_threads(setup.gpus, setup.threads_among)
        self._writer = writer = ReplayWriter(
            setup.number,
            settings,
            source.layout,
            source.state_bytes,
            self._node.id,
            shard,
            self._wake,
            threads,
        )
        self._repeat(writer.deliver)
        self._repeat(writer.watch)
        source.compile()
        is_paced = settings.mode == "queue" or self._is_limited
        if source.on_cpu and not is_paced and settings.max_policy_lag is None:
            _give_way()
        with self._sink_around(writer, source) as sink:
            self._run(source, sink, settings.max_policy_lag)

    def _sink_around(self, writer: ReplayWriter, source: Source[Any]) -> AbstractContextManager[ChunkSink]:
        return contextlib.nullcontext(writer)

    def _report(self) -> WorkerReport:
        report, writer = super()._report(), self._writer
        if writer is None:
            return report
        inbox = None if self._settings.max_policy_lag is None else self._wake.address
        return report._replace(progress=writer.sent, needs_version=writer.credit.min_version, inbox=inbox)


def _give_way() -> None:
    """Lets learners and shards go first. A CPU worker that nothing holds back takes every core."""
    for thread in psutil.Process().threads() if psutil.LINUX else ():  # where each has its own niceness
        with contextlib.suppress(OSError):  # it has ended
            if os.getpriority(os.PRIO_PROCESS, thread.id) < FREE_RUNNING_NICENESS:
                os.setpriority(os.PRIO_PROCESS, thread.id, FREE_RUNNING_NICENESS)
