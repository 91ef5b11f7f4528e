"""The coordinator: the one actor that a service is known by.

It hands out weights, and carries messages between the supervisor and everyone else. It holds nothing that
it cannot get back from them, so it may die at any time.
"""

from __future__ import annotations

import asyncio
import copy
import dataclasses
import logging
import math
import os
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from stepstream.control.coordinator.scores import Scores, Trials, Versions
from stepstream.control.coordinator.weight_server import INLINE_BYTES, WeightClient, WeightServer
from stepstream.control.coordinator.weights import WeightStore
from stepstream.control.messages import (
    ASKS,
    CHECKPOINT,
    ENV,
    FIX,
    POLICY,
    SCALE,
    SPEC,
    STATS,
    TRIALS,
    Blob,
    Broadcast,
    PollReply,
    Status,
    SyncReply,
    Ticket,
    WorkerReport,
)
from stepstream.control.plan import Plan
from stepstream.control.service_file import LearnerState
from stepstream.errors import ServiceStopped
from stepstream.rpc.calls import Remote, Unavailable
from stepstream.stats import Stats
from stepstream.support.waiting import SLICE_S, Changes
from stepstream_proto.codec import Array
from stepstream_proto.records import Evaluation

_GRACE_S = 8.0
"""After a restart, how long to wait for workers that may hold newer weights."""
_METRICS_S = 2.0

log = logging.getLogger("stepstream")


class _OfferedState(NamedTuple):
    """A learner's state, waiting for its checkpoint."""

    token: str
    ticket: Ticket
    data: LearnerState


class Coordinator(WeightServer):
    """The server of weights, evaluation scores and requests to the supervisor.

    `share` puts a large value where all workers can fetch it, and returns a reference.
    """

    def __init__(self, plan: Plan, share: Callable[[Array], Any] = lambda data: data) -> None:
        super().__init__()
        self._plan, self._share, self._epoch = plan, share, secrets.token_hex(6)
        self._store, self._scores = WeightStore(), Scores()
        self._supervisor = Changes()
        self._began, self._is_settled = time.monotonic(), False
        self._status = Status(-1, None, tuple(range(plan.all_workers)))
        self._latest: dict[int, WorkerReport] = {}
        self._unsent: dict[str, WorkerReport] = {}
        self._is_poll_due = self._is_stop_asked = False
        self._tickets = {kind: Ticket(self._epoch, kind, 0) for kind in (STATS, CHECKPOINT, SCALE, FIX)}
        self._answers: dict[str, tuple[int, Any]] = dict.fromkeys(self._tickets, (0, None))
        self._delivered: dict[str, int] = {}
        self._shared: dict[str, Blob] = {}
        self._asked, self._trials = Versions(-1, -1), Trials()
        self._offered: _OfferedState | None = None

    # The supervisor

    async def poll(self, status: Status, have: dict[str, int], wait_s: float) -> PollReply:
        """Answers when something cannot wait."""
        wanted, is_first = self._store.wanted(have), self._status.serial < 0
        await self.announce(status)
        await self._supervisor.until(lambda: self._is_poll_due or wanted or is_first, wait_s)
        reports, self._unsent, self._is_poll_due = list(self._unsent.values()), {}, False
        tickets = [each for each in self._tickets.values() if each.number > self._answers[each.kind][0]]
        return PollReply(self._epoch, reports, tickets, self._is_stop_asked, wanted)

    async def announce(self, status: Status) -> None:
        if status.serial > self._status.serial:
            self._status = status
            self._changes.notify()

    async def answer(self, ticket: Ticket, result: Any) -> None:
        """Takes the supervisor's result for a ticket, and so for every earlier one of its kind."""
        if ticket.epoch == self._epoch:
            self._answers[ticket.kind] = ticket.number, result
            self._changes.notify()

    async def weights(self) -> dict[str, Blob]:
        await self._wait_for(POLICY, ENV)
        return {channel: self._store.blobs[channel] for channel in (POLICY, ENV)}

    async def learner_state(self, ticket: Ticket) -> LearnerState | None:
        """The state that belongs in that ticket's checkpoint, whose shards have been saved.

        It must have been offered before the save began, and not withdrawn since: only then has its learner
        stood still for the whole of it.
        """
        if self._offered is None or ticket.epoch != self._epoch:
            return None
        answered, number = self._answers[CHECKPOINT][0], self._offered.ticket.number
        return self._offered.data if answered < number <= ticket.number else None

    # Workers and learners

    async def relay(
        self, have: dict[str, int], reports: list[tuple[dict[str, int], WorkerReport]], wait_s: float
    ) -> SyncReply:
        """Like `sync`, for all the workers of a relay that has the versions in `have`."""
        was_settled = self._settle()
        for versions, report in reports:
            self._hear(versions, report)
        return await self._changes.until(
            lambda: self._reply(have, ""),
            wait_s,
            lambda reply: reply.blobs or reply.wanted or reply.is_settled != was_settled,
        )

    async def offer(self, channel: str, blob: Blob) -> None:
        self._store.offer(channel, blob)
        self._changes.notify()

    async def evaluated(self, index: int, env_version: int, evaluation: Evaluation) -> None:
        self._scores.add(index, env_version, evaluation)
        self._changes.notify()

    async def next_trial(self) -> tuple[str, Array] | None:
        return self._trials.next()

    async def trial_scored(self, token: str, evaluation: Evaluation) -> None:
        self._trials.finish(token, evaluation)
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
        await self._wait_for(channel)
        if self._is_stop_asked or self._status.is_stopping:  # the last checkpoint might miss it
            raise ServiceStopped(f"the service {self._plan.name!r} was stopped")
        version = self._store.publish(channel, data, token, after)
        self._changes.notify()
        return version

    async def policy_version(self) -> int:
        await self._wait_for(POLICY)
        return self._store.version(POLICY)

    async def fetch(self, *channels: str) -> dict[str, Blob]:
        await self._wait_for(*channels)
        return {channel: self._blob(channel) for channel in channels}

    async def delivered(self, versions: dict[str, int], wait_s: float) -> bool:
        """Whether a worker holds each of these, so that they would outlive the coordinator."""
        return await self._changes.until(
            lambda: all(self._delivered.get(channel, -1) >= version for channel, version in versions.items()),
            wait_s,
        )

    async def evaluations(self, epoch: str, cursor: int) -> tuple[str, int, list[Evaluation]]:
        return self._scores.since(epoch, cursor)

    async def evaluate(self, versions: Versions | None) -> tuple[Versions, Evaluation | None]:
        """Has those versions, or else the current ones, scored. The answer may be of later ones."""
        await self._wait_for(POLICY, ENV)
        current = Versions(self._store.version(POLICY), self._store.version(ENV))
        wanted = versions or current
        if self._scores.find(wanted) is None and self._asked != current:
            self._asked = current
            await self._wake_evaluators(ASKS)
        return wanted, await self._changes.until(lambda: self._scores.find(wanted), SLICE_S)

    async def try_weights(self, token: str, data: Array | None) -> tuple[bool, Evaluation | None]:
        """Has unpublished weights scored. Returns whether it knows `token`, and the score, once there."""
        await self._wait_for(POLICY, ENV)
        if data is not None and token not in self._trials:
            self._store.check(POLICY, data, "the weights to evaluate")
            self._trials.add(token, np.array(data))
            await self._wake_evaluators(TRIALS)
        if token not in self._trials:
            return False, None
        return True, await self._changes.until(lambda: self._trials.score(token), SLICE_S)

    async def stats(self, ticket: Ticket | None) -> tuple[Ticket, Stats | None]:
        """A ticket, and fresh statistics. While those are None, call it again with the ticket."""
        await self._wait_for(POLICY)
        ticket, stats = await self._ask_supervisor(STATS, ticket)
        own = {"policy_version": self._store.version(POLICY), "coordinator_pid": os.getpid()}
        return ticket, stats and dataclasses.replace(stats, **own)

    async def checkpoint(self, ticket: Ticket | None, token: str = "") -> tuple[Ticket | None, str | None]:
        """A ticket, and a new checkpoint's folder. While that is None, call it again with the ticket.

        `token` names a state from `offer_state`. No ticket comes back if that has to be offered again.
        """
        if token:
            if (offered := self._offered) is None or offered.token != token:
                return None, None
            ticket = offered.ticket
        return await self._ask_supervisor(CHECKPOINT, ticket)

    async def offer_state(self, token: str, data: LearnerState) -> None:
        """Asks for a checkpoint with this state. Its learner waits until it has called `withdraw_state`."""
        offered = self._offered
        if (
            offered is not None
            and offered.token != token
            and offered.ticket.number > self._answers[CHECKPOINT][0]
        ):
            raise Unavailable("another learner's state is being saved")
        if offered is None or offered.token != token:
            self._offered = _OfferedState(token, self._new_ticket(CHECKPOINT), copy.deepcopy(data))

    async def withdraw_state(self, token: str) -> None:
        if self._offered is not None and self._offered.token == token:
            self._offered = None

    async def scale(self, workers: int, ticket: Ticket | None) -> tuple[Ticket, int | None]:
        """Like `stats`, for how many workers the service is now to run."""
        return await self._ask_supervisor(SCALE, ticket, workers)

    async def fix_workers(self, ticket: Ticket | None) -> tuple[Ticket, int | None]:
        """Likewise. From then on, `scale` is refused."""
        return await self._ask_supervisor(FIX, ticket)

    async def stop(self) -> None:
        self._is_stop_asked = True
        self._wake_supervisor()

    async def export_metrics(self, export: Callable[[Mapping[str, float]], None]) -> None:
        """Runs for ever."""
        while True:
            await asyncio.sleep(_METRICS_S)
            is_ready = self._plan.shards and not self._status.not_ready and self._has(POLICY)
            if is_ready and (stats := (await self.stats(None))[1]):
                export({name: value for name, value in stats.to_dict().items() if not math.isnan(value)})

    def _hear(self, have: dict[str, int], report: WorkerReport | None) -> None:
        self._store.wanted(have)
        if report is None:
            return
        last = self._latest.get(report.number)
        is_new = last is None or last.life != report.life
        if last is None or is_new or report.serial > last.serial:
            self._latest[report.number] = self._unsent[report.life] = report
            if last is None or is_new or _milestones(report) != _milestones(last):
                self._wake_supervisor()
        self._replace_lost_weights(report)
        newer = {c: version for c, version in have.items() if version > self._delivered.get(c, -1)}
        self._delivered |= newer
        if newer or is_new:
            self._changes.notify()

    async def _wake_evaluators(self, channel: str) -> None:
        """Wakes the evaluation workers, by a new version of a channel that has no content."""
        await self.offer(channel, Blob(self._store.version(channel) + 1, ()))

    def _wake_supervisor(self) -> None:
        self._is_poll_due = True
        self._supervisor.notify()

    def _new_ticket(self, kind: str, argument: int = 0) -> Ticket:
        self._tickets[kind] = Ticket(self._epoch, kind, self._tickets[kind].number + 1, argument)
        self._wake_supervisor()
        return self._tickets[kind]

    async def _ask_supervisor(
        self, kind: str, ticket: Ticket | None, argument: int = 0
    ) -> tuple[Ticket, Any]:
        if ticket is None or ticket.epoch != self._epoch:
            ticket = self._new_ticket(kind, argument)
        if not await self._changes.until(lambda: self._answers[kind][0] >= ticket.number, SLICE_S):
            return ticket, None
        if isinstance(result := self._answers[kind][1], Exception):
            raise result
        return ticket, result

    def _broadcast(self) -> Broadcast:
        return Broadcast(self._store.blobs, self._settle(), self._status.error, self._status.orders)

    def _has(self, *channels: str) -> bool:
        return self._settle() and all(channel in self._store.blobs for channel in channels)

    async def _wait_for(self, *channels: str) -> None:
        if not await self._changes.until(lambda: self._has(*channels), SLICE_S):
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
        """A worker in lock-step would otherwise wait for ever, for a version that nobody has."""
        store, needed = self._store, report.needs_version
        if (
            0 <= store.version(POLICY) < needed
            and store.caught_up
            and time.monotonic() - self._began > _GRACE_S
        ):
            message = "version %d of the weights died with all who held it; version %d stands in for it"
            log.warning(message, needed, store.version(POLICY))
            store.offer(POLICY, Blob(needed, store.blobs[POLICY].data))

    def _blob(self, channel: str) -> Blob:
        blob = self._store.blobs[channel]
        if blob.data.nbytes <= INLINE_BYTES:
            return blob
        if channel not in self._shared or self._shared[channel].version != blob.version:
            self._shared[channel] = blob._replace(data=self._share(blob.data))
        return self._shared[channel]


def _milestones(report: WorkerReport) -> tuple[Any, ...]:
    """The part of a report whose change the supervisor should hear of at once."""
    return (
        report.is_ready,
        report.failure is None,
        report.sink and report.progress,
        report.sink is None,
        report.first_nan,
    )


class CoordinatorClient(WeightClient):
    poll = Remote(Coordinator.poll)
    announce = Remote(Coordinator.announce)
    answer = Remote(Coordinator.answer)
    weights = Remote(Coordinator.weights)
    relay = Remote(Coordinator.relay)
    evaluated = Remote(Coordinator.evaluated)
    describe = Remote(Coordinator.describe)
    publish = Remote(Coordinator.publish)
    policy_version = Remote(Coordinator.policy_version)
    delivered = Remote(Coordinator.delivered)
    evaluations = Remote(Coordinator.evaluations)
    evaluate = Remote(Coordinator.evaluate)
    stats = Remote(Coordinator.stats)
    checkpoint = Remote(Coordinator.checkpoint)
    offer_state = Remote(Coordinator.offer_state)
    withdraw_state = Remote(Coordinator.withdraw_state)
    learner_state = Remote(Coordinator.learner_state)
    try_weights = Remote(Coordinator.try_weights)
    next_trial = Remote(Coordinator.next_trial)
    trial_scored = Remote(Coordinator.trial_scored)
    scale = Remote(Coordinator.scale)
    fix_workers = Remote(Coordinator.fix_workers)
    stop = Remote(Coordinator.stop)
