"""Relaying: in a large service, each shard stands between its workers and the coordinator.

It sends their reports in one call and takes each version of the weights once, so the coordinator's load grows
with shards, of which a node needs one, and not with workers. A worker whose relay is away goes direct.
"""

from __future__ import annotations

import asyncio
import math
import time
from typing import TYPE_CHECKING

from stepstream.control.coordinator.coordinator import CoordinatorClient
from stepstream.control.coordinator.weight_server import WeightClient, WeightServer
from stepstream.control.coordinator.weights import Channels
from stepstream.control.messages import Blob, Broadcast, SharedBlob, SyncReply, WorkerReport
from stepstream.errors import ServiceError
from stepstream.rpc.calls import NO_ANSWER, Unavailable
from stepstream.support.waiting import RETRY_S, SLICE_S, Deadline

if TYPE_CHECKING:
    from stepstream.datasets.write.assignments import Assignment

MOST_DIRECT = 16
"""A service with no more workers than this has no relays, which would only add a hop."""
_DIRECT_S = 2.0
"""How long a worker goes direct, once its relay has failed it."""


class Relay(WeightServer):
    """A shard's copy of what the coordinator has for workers, and their reports on the way back."""

    def __init__(self, coordinator: CoordinatorClient) -> None:
        super().__init__()
        self._coordinator = coordinator.once()
        self._latest: Broadcast | None = None
        self._reports: dict[str, tuple[dict[str, int], WorkerReport]] = {}
        self._offering = asyncio.Lock()

    async def run(self) -> None:
        """Keeps in touch with the coordinator, for ever."""
        reported = -math.inf
        while True:
            reports = []
            if (now := time.monotonic()) - reported >= SLICE_S:
                reports, self._reports, reported = list(self._reports.values()), {}, now
            try:
                self._latest = await asyncio.to_thread(self._ask, reports, reported + SLICE_S - now)
            except (*NO_ANSWER, ServiceError):
                self._latest, self._reports = None, {}  # a new coordinator may know other versions
                await asyncio.sleep(RETRY_S)
            self._changes.notify()

    async def offer(self, channel: str, blob: Blob) -> None:
        async with self._offering:  # all its workers have the same to offer
            if self._reply({channel: blob.version}, None).wanted:
                await asyncio.to_thread(self._coordinator.offer, channel, blob)
                await self._changes.until(
                    lambda: not self._reply({channel: blob.version}, None).wanted, SLICE_S
                )

    async def fetch(self, *channels: str) -> dict[str, Blob | SharedBlob]:
        if not (blobs := self._broadcast().blobs).keys() >= {*channels}:
            raise Unavailable("the coordinator is getting the weights back")
        return {channel: blobs[channel] for channel in channels}

    def _broadcast(self) -> Broadcast:
        if self._latest is None:
            raise Unavailable("the relay is out of touch with the coordinator")
        return self._latest

    def _on_report(self, have: dict[str, int], report: WorkerReport | None) -> None:
        if report is not None:
            self._reports[report.process_id] = have, report

    def _ask(self, reports: list[tuple[dict[str, int], WorkerReport]], wait_s: float) -> Broadcast:
        known = self._latest.blobs if self._latest else {}
        have = {channel: blob.version for channel, blob in known.items()}
        reply = self._coordinator.relay(have, reports, wait_s if self._latest else 0)
        if reply.wanted:
            raise Unavailable("the coordinator has restarted")
        newer = self._coordinator.fetch(*{*known, *reply.to_fetch}) if reply.to_fetch else reply.blobs
        return Broadcast({**known, **newer}, reply.is_settled, reply.error, {})


class Uplink:
    """A worker's connection to the coordinator: through its relay, if it has one that answers."""

    def __init__(self, coordinator: WeightClient, relay: WeightClient | None) -> None:
        self._coordinator, self._relay, self._direct_until = coordinator, relay, 0.0

    def exchange(self, channels: Channels, report: WorkerReport, order: Assignment | None) -> SyncReply:
        if self._relay is not None and time.monotonic() >= self._direct_until:
            try:
                return self._relay.once(Deadline(0, "a relay")).exchange(channels, SLICE_S, report, order)
            except NO_ANSWER:
                self._direct_until = time.monotonic() + _DIRECT_S
        return self._coordinator.once().exchange(channels, SLICE_S, report, order)
