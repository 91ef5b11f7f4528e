"""The coordinator: the one actor that a service is known by.

It hands out weights, and carries messages between the supervisor and everyone else. It holds nothing that
it cannot get back from them, so it may die at any time.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
import os
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

import numpy as np

from stepstream.control.coordinator.requests import Request, RequestServer, ScoreRequest, StatsRequest
from stepstream.control.coordinator.scores import Scores
from stepstream.control.coordinator.weight_server import INLINE_BYTES, WeightClient, WeightServer
from stepstream.control.coordinator.weights import WeightStore
from stepstream.control.messages import (
    ASKS,
    ENV,
    POLICY,
    SPEC,
    Blob,
    Broadcast,
    PollReply,
    SharedBlob,
    Status,
    SyncReply,
    WorkerReport,
)
from stepstream.control.plan import Plan
from stepstream.errors import ServiceStopped
from stepstream.rpc.calls import Remote, Unavailable
from stepstream.stats import Stats
from stepstream.support.logs import log
from stepstream.support.waiting import SLICE_S, Changes
from stepstream_proto.codec import Array
from stepstream_proto.records import Evaluation

Q = TypeVar("Q", bound=Request[object])
_GRACE_S = 8.0
"""After a restart, how long to wait for workers that may hold newer weights."""


class Coordinator(WeightServer, RequestServer):
    """The server of weights, evaluation scores and learners' requests.

    `share` puts a large value where all workers can fetch it, and returns a reference.
    """

    def __init__(self, plan: Plan, share: Callable[[Array], object] = lambda data: data) -> None:
        WeightServer.__init__(self)
        RequestServer.__init__(self)
        self._plan, self._share, self._epoch = plan, share, secrets.token_hex(6)
        self._store, self._scores = WeightStore(), Scores()
        self._supervisor = Changes()
        self._began, self._is_settled = time.monotonic(), False
        self._status = Status(-1, None, tuple(range(plan.all_workers)))
        self._latest: dict[int, WorkerReport] = {}
        self._unsent: dict[str, WorkerReport] = {}
        self._is_poll_due = self._is_stop_asked = False
        self._delivered: dict[str, int] = {}
        self._shared: dict[str, tuple[int, asyncio.Future[object]]] = {}

    # The supervisor

    async def poll(self, status: Status, have: dict[str, int], wait_s: float) -> PollReply:
        """Takes the supervisor's status, and returns the workers' reports as soon as one cannot wait."""
        wanted, is_first = self._store.wanted(have), self._status.serial < 0
        await self.announce(status)
        await self._supervisor.until(lambda: self._is_poll_due or wanted or is_first, wait_s)
        reports, self._unsent, self._is_poll_due = list(self._unsent.values()), {}, False
        return PollReply(self._epoch, reports, self._is_stop_asked, wanted)

    async def announce(self, status: Status) -> None:
        if status.serial > self._status.serial:
            self._status = status
            self._changes.notify()

    async def answer(self, tokens: Sequence[str], result: object) -> None:
        if isinstance(result, Stats):
            version = self._store.version(POLICY)
            result = dataclasses.replace(result, policy_version=version, coordinator_pid=os.getpid())
        await super().answer(tokens, result)

    # Workers and learners

    async def relay(
        self, have: dict[str, int], reports: list[tuple[dict[str, int], WorkerReport]], wait_s: float
    ) -> SyncReply:
        """Like `sync`, for all the workers of a relay that has the versions in `have`."""
        was_settled = self._settle()
        for versions, report in reports:
            self._on_report(versions, report)
        return await self._changes.until(
            lambda: self._reply(have, ""),
            wait_s,
            lambda reply: reply.has_news or reply.wanted or reply.is_settled != was_settled,
        )

    async def offer(self, channel: str, blob: Blob) -> None:
        self._store.offer(channel, blob)
        self._changes.notify()

    async def evaluated(self, evaluation: Evaluation) -> None:
        self._scores.add(evaluation)
        self._changes.notify()

    # Learners

    async def describe(self, wait_s: float) -> tuple[Plan, Array | None, tuple[int, ...]]:
        """The plan, the encoded Spec once every worker has been ready, and the workers that have not."""

        def is_ready() -> bool:
            return not self._status.not_ready and {SPEC, POLICY, ENV} <= set(self._store.blobs)

        await self._changes.until(lambda: is_ready() or self._status.error, wait_s)
        if self._status.error:
            raise self._status.error
        return self._plan, self._store.blobs[SPEC].data if is_ready() else None, self._status.not_ready

    async def publish(self, channel: str, data: Array, token: str, after: int) -> int:
        """Stores new weights or environment parameters, and returns their version."""
        await self._wait_for(channel)
        if self._is_stop_asked or self._status.is_stopping:  # the last checkpoint might miss it
            raise ServiceStopped(f"the service {self._plan.name!r} was stopped")
        version = self._store.publish(channel, data, token, after)
        self._changes.notify()
        return version

    async def policy_version(self) -> int:
        await self._wait_for(POLICY)
        return self._store.version(POLICY)

    async def fetch(self, *channels: str) -> dict[str, Blob | SharedBlob]:
        await self._wait_for(*channels)
        blobs = self._store.blobs  # all of one moment
        return {channel: await self._to_send(channel, blobs[channel]) for channel in channels}

    async def small_blob(self, channel: str) -> Blob | None:
        """The newest blob, unless it is so large that it needs `fetch`, which takes no socket."""
        await self._wait_for(channel)
        blob = self._store.blobs[channel]
        return blob if blob.data.nbytes <= INLINE_BYTES else None

    async def delivered(self, versions: dict[str, int], wait_s: float) -> bool:
        """Whether a worker holds each of these, so that they would outlive the coordinator."""
        return await self._changes.until(
            lambda: all(self._delivered.get(channel, -1) >= version for channel, version in versions.items()),
            wait_s,
        )

    async def evaluations(self, seen: tuple[str, int]) -> tuple[tuple[str, int], list[Evaluation]]:
        return self._scores.since(seen)

    async def ask(self, request: Request[object]) -> object:
        await self._wait_for(POLICY, ENV)
        if isinstance(request, ScoreRequest):
            if request.is_plain and (score := self._scores.find(self._store.version(POLICY))):
                return score
            await self.offer(ASKS, Blob(self._store.version(ASKS) + 1, np.zeros(0, np.uint8)))
        return await super().ask(request)

    async def stop(self) -> None:
        self._is_stop_asked = True
        self._wake_supervisor()

    async def export_metrics(self, export: Callable[[Mapping[str, float]], None]) -> None:
        """Gives `export` fresh statistics every few seconds, for ever."""
        while True:
            await asyncio.sleep(2.0)
            if self._plan.shards and not self._status.not_ready:
                with contextlib.suppress(Unavailable):
                    if isinstance(stats := await self.ask(StatsRequest()), Stats):
                        export(
                            {name: value for name, value in stats.to_dict().items() if not math.isnan(value)}
                        )

    def _on_report(self, have: dict[str, int], report: WorkerReport | None) -> None:
        self._store.wanted(have)
        if report is None:
            return
        last = self._latest.get(report.number)
        is_new = last is None or last.process_id != report.process_id
        if last is None or is_new or report.serial > last.serial:
            self._latest[report.number] = self._unsent[report.process_id] = report
            if last is None or is_new or _milestones(report) != _milestones(last):
                self._wake_supervisor()
        self._replace_lost_weights(report)
        newer = {c: version for c, version in have.items() if version > self._delivered.get(c, -1)}
        self._delivered |= newer
        if newer or is_new:
            self._changes.notify()

    def _wake_supervisor(self) -> None:
        self._is_poll_due = True
        self._supervisor.notify()

    def _broadcast(self) -> Broadcast:
        return Broadcast(self._store.blobs, self._settle(), self._status.error, self._status.orders)

    async def _wait_for(self, *channels: str) -> None:
        if not await self._changes.until(
            lambda: self._settle() and self._store.blobs.keys() >= {*channels}, SLICE_S
        ):
            raise Unavailable("the coordinator has restarted, and is getting the weights back")

    def _settle(self) -> bool:
        """Whether it has the latest of every channel that anyone alive has."""
        store, has_waited = self._store, time.monotonic() - self._began > _GRACE_S
        if not self._is_settled and self._status.serial >= 0:
            is_first = self._status.first_coordinator in (None, self._epoch)
            all_heard = is_first or len(self._latest) >= (self._status.workers or self._plan.all_workers)
            self._is_settled = (all_heard and store.caught_up) or (has_waited and not is_first)
        return self._is_settled

    def _replace_lost_weights(self, report: WorkerReport) -> None:
        """Renumbers the newest weights as a version that died, which a worker in lock-step waits for."""
        store, needed = self._store, report.needs_version
        if (
            0 <= store.version(POLICY) < needed
            and store.caught_up
            and time.monotonic() - self._began > _GRACE_S
        ):
            message = "version %d of the weights died with all who held it; version %d stands in for it"
            log.warning(message, needed, store.version(POLICY))
            store.offer(POLICY, Blob(needed, store.blobs[POLICY].data))

    async def _to_send(self, channel: str, blob: Blob) -> Blob | SharedBlob:
        """A large blob is shared once, and on a thread, so that the next `publish` does not wait for that."""
        if blob.data.nbytes <= INLINE_BYTES:
            return blob
        if channel not in self._shared or self._shared[channel][0] != blob.version:
            sharing = asyncio.ensure_future(asyncio.to_thread(self._share, blob.data))
            self._shared[channel] = blob.version, sharing
        try:
            return SharedBlob(blob.version, await asyncio.shield(self._shared[channel][1]), blob.token)
        except Exception:
            self._shared.pop(channel, None)  # the next call tries again
            raise


def _milestones(report: WorkerReport) -> tuple[object, ...]:
    """The part of a report whose change the supervisor should hear of at once."""
    return (
        report.is_ready,
        report.failure is None,
        report.sink and report.progress,
        report.sink is None,
        report.first_nan,
    )


class CoordinatorClient(WeightClient):
    """The calls to a Coordinator."""

    poll = Remote(Coordinator.poll)
    announce = Remote(Coordinator.announce)
    answer = Remote(Coordinator.answer)
    relay = Remote(Coordinator.relay)
    evaluated = Remote(Coordinator.evaluated)
    describe = Remote(Coordinator.describe)
    publish = Remote(Coordinator.publish)
    policy_version = Remote(Coordinator.policy_version)
    small_blob = Remote(Coordinator.small_blob)
    delivered = Remote(Coordinator.delivered)
    evaluations = Remote(Coordinator.evaluations)
    ask = Remote(Coordinator.ask)
    result = Remote(Coordinator.result)
    withdraw = Remote(Coordinator.withdraw)
    take = Remote(Coordinator.take)
    is_taken = Remote(Coordinator.is_taken)
    stop = Remote(Coordinator.stop)

    def requests(self, kind: type[Q], wait_s: float, most: int | None = None) -> list[Q]:
        """`take`, with its result typed."""
        return cast(list[Q], self.take(kind, wait_s, most))
