"""What a worker calls to report and to get new weights: the coordinator, or a shard that relays for it."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, cast

from stepstream.control.coordinator.weights import Channels
from stepstream.control.messages import ENV, POLICY, Blob, Broadcast, SharedBlob, SyncReply, WorkerReport
from stepstream.rpc.calls import Client, Remote
from stepstream.rpc.inbox import Outbox
from stepstream.support.waiting import Changes
from stepstream_proto.codec import Array

if TYPE_CHECKING:
    from stepstream.datasets.write.assignments import Assignment

INLINE_BYTES = 2 << 20
"""A larger blob is fetched from Ray's store, so that each node gets one copy."""


class WeightServer(abc.ABC):
    """The calls that the coordinator and a relay both answer."""

    def __init__(self) -> None:
        self._changes = Changes()

    async def sync(
        self, have: dict[str, int], report: WorkerReport | None, order: Assignment | None, wait_s: float
    ) -> SyncReply:
        """Answers when there is something for the caller to do. Only a worker, which reports, gets blobs."""
        was_settled = self._broadcast().is_settled
        self._on_report(have, report)

        def must_answer(reply: SyncReply) -> bool:
            if reply.wanted or reply.error or reply.order != order or reply.is_settled != was_settled:
                return True
            if reply.blobs and outbox.post(reply.blobs):
                have.update((channel, blob.version) for channel, blob in reply.blobs.items())
                return False
            return reply.has_news

        with Outbox(report and report.inbox) as outbox:
            process = report.process_id if report else None
            return await self._changes.until(lambda: self._reply(have, process), wait_s, must_answer)

    @abc.abstractmethod
    async def offer(self, channel: str, blob: Blob) -> None:
        """Takes a version that the caller was told is `wanted`."""

    @abc.abstractmethod
    async def fetch(self, *channels: str) -> dict[str, Blob | SharedBlob]:
        """The newest blob of each channel."""

    @abc.abstractmethod
    def _broadcast(self) -> Broadcast: ...

    @abc.abstractmethod
    def _on_report(self, have: dict[str, int], report: WorkerReport | None) -> None: ...

    def _reply(self, have: dict[str, int], process: str | None) -> SyncReply:
        """The answer for the worker process of that id, or else for a learner."""
        blobs, is_settled, error, orders = self._broadcast()
        wanted = tuple(c for c, version in have.items() if c not in blobs or version > blobs[c].version)
        if process is None:
            return SyncReply({}, wanted, is_settled, error)
        newer = {c: blob for c, blob in blobs.items() if blob.version > have.get(c, -1)}
        small = {c: b for c, b in newer.items() if isinstance(b, Blob) and b.data.nbytes <= INLINE_BYTES}
        if len(small) < len(newer):
            return SyncReply({}, wanted, is_settled, error, orders.get(process), to_fetch=tuple(newer))
        return SyncReply(small, wanted, is_settled, error, orders.get(process))


class WeightClient(Client):
    """The calls to a WeightServer."""

    sync = Remote(WeightServer.sync)
    offer = Remote(WeightServer.offer)
    fetch = Remote(WeightServer.fetch)

    def exchange(
        self,
        channels: Channels,
        wait_s: float,
        report: WorkerReport | None = None,
        order: Assignment | None = None,
    ) -> SyncReply:
        """One `sync`, after which neither side lacks anything that it should have of the other's channels."""
        reply = self.sync(channels.versions(), report, order, wait_s)
        self.put_back(channels, reply.wanted)
        channels.keep(reply.blobs)
        if reply.to_fetch:  # with the weights, so that all are of one moment
            channels.keep(self.download(*{*reply.to_fetch, *channels.blobs.keys() & {POLICY, ENV}}))
        return reply

    def download(self, *channels: str) -> dict[str, Blob]:
        """The newest blob of each channel, with its bytes."""
        return {
            c: b
            if isinstance(b, Blob)
            else Blob(b.version, cast(Array, self.peer.resolve(b.reference, self.deadline)), b.token)
            for c, b in self.fetch(*channels).items()
        }

    def put_back(self, channels: Channels, wanted: tuple[str, ...]) -> None:
        """Offers this process's copies to a coordinator that is behind, as after a restart."""
        for channel in wanted:
            self.offer(channel, channels.blobs[channel])
