"""What a worker calls to report and to get new weights: the coordinator, or a shard that relays for it."""

from __future__ import annotations

import abc
from typing import Any

import numpy as np

from stepstream.control.coordinator.weights import Channels
from stepstream.control.messages import ENV, POLICY, Blob, Broadcast, SyncReply, WorkerReport
from stepstream.rpc.calls import Client, Remote
from stepstream.rpc.inbox import Outbox
from stepstream.support.waiting import Changes

INLINE_BYTES = 2 << 20
"""A larger blob is fetched from Ray's store, so that each node gets one copy."""


class WeightServer(abc.ABC):
    """The calls that the coordinator and a relay both answer."""

    def __init__(self) -> None:
        self._changes = Changes()

    async def sync(
        self, have: dict[str, int], report: WorkerReport | None, order: Any, wait_s: float
    ) -> SyncReply:
        """Answers when there is something for the caller to do. Only a worker, which reports, gets blobs."""
        was_settled = self._broadcast().is_settled
        self._hear(have, report)

        def must_answer(reply: SyncReply) -> bool:
            if reply.wanted or reply.error or reply.order != order or reply.is_settled != was_settled:
                return True
            is_inline = all(blob.data is not None for blob in reply.blobs.values())
            if reply.blobs and is_inline and outbox.post(reply.blobs):
                have.update((channel, blob.version) for channel, blob in reply.blobs.items())
                return False
            return bool(reply.blobs)

        with Outbox(report and report.inbox) as outbox:
            life = report and report.life
            return await self._changes.until(lambda: self._reply(have, life), wait_s, must_answer)

    @abc.abstractmethod
    async def offer(self, channel: str, blob: Blob) -> None:
        """Takes a version that the caller was told is `wanted`."""

    @abc.abstractmethod
    async def fetch(self, *channels: str) -> dict[str, Blob]:
        """The newest blob of each channel. A large one's data is a reference into Ray's store."""

    @abc.abstractmethod
    def _broadcast(self) -> Broadcast: ...

    @abc.abstractmethod
    def _hear(self, have: dict[str, int], report: WorkerReport | None) -> None: ...

    def _reply(self, have: dict[str, int], life: str | None) -> SyncReply:
        """The answer for the worker process that `life` names, or else for a learner."""
        blobs, is_settled, error, orders = self._broadcast()
        wanted = tuple(c for c, version in have.items() if c not in blobs or version > blobs[c].version)
        if life is None:
            return SyncReply({}, wanted, is_settled, error)
        newer = {c: blob for c, blob in blobs.items() if blob.version > have.get(c, -1)}
        if not all(isinstance(b.data, np.ndarray) and b.data.nbytes <= INLINE_BYTES for b in newer.values()):
            newer = {channel: blob._replace(data=None) for channel, blob in newer.items()}
        return SyncReply(newer, wanted, is_settled, error, orders.get(life))


class WeightClient(Client):
    sync = Remote(WeightServer.sync)
    offer = Remote(WeightServer.offer)
    fetch = Remote(WeightServer.fetch)

    def exchange(
        self, channels: Channels, wait_s: float, report: WorkerReport | None = None, order: Any = None
    ) -> SyncReply:
        """One `sync`, after which neither side lacks anything that it should have of the other's channels."""
        reply = self.sync(channels.versions(), report, order, wait_s)
        self.put_back(channels, reply.wanted)
        blobs = reply.blobs
        if any(blob.data is None for blob in blobs.values()):
            blobs = self.download(*{*blobs, *channels.blobs.keys() & {POLICY, ENV}})  # as of one moment
        channels.keep(blobs)
        return reply

    def download(self, *channels: str) -> dict[str, Blob]:
        fetched = self.fetch(*channels)
        return {c: blob._replace(data=self.peer.resolve(blob.data)) for c, blob in fetched.items()}

    def put_back(self, channels: Channels, wanted: tuple[str, ...]) -> None:
        for channel in wanted:
            self.offer(channel, channels.blobs[channel])
