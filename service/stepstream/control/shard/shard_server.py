"""A shard as a server: its calls, and the waiting that the Shard itself never does."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Generic, NamedTuple, TypeVar

from stepstream.checkpoints.folder import Checkpoints, write_file
from stepstream.control.plan import Node, Plan
from stepstream.control.shard.opening import allocate, restored
from stepstream.errors import ServiceStopped
from stepstream.replay.delivery.ledger import Ledger, Shape
from stepstream.replay.delivery.messages import (
    NOTHING_KEPT,
    Ask,
    Claim,
    Credit,
    Joined,
    Kept,
    Leased,
    Position,
    ShardRestarted,
)
from stepstream.replay.delivery.queue import QueueShard
from stepstream.replay.delivery.shard import Shard
from stepstream.replay.delivery.snapshot import restore, snapshot
from stepstream.replay.settings import ShardSettings
from stepstream.replay.store.episodes import EpisodeCursor
from stepstream.rpc.calls import Client, Remote, Unavailable
from stepstream.rpc.inbox import Doorbell, Outbox
from stepstream.support.waiting import Changes
from stepstream_proto import codec
from stepstream_proto.codec import Array
from stepstream_proto.records import Episodes

S = TypeVar("S", bound=Shard)
_TICK_S = 0.25
_WITNESS_S = 0.02
"""How long to wait for a worker to hear of an acknowledgement, before telling the supervisor instead."""


class ShardReport(NamedTuple):
    """A shard's ledger, and the process that it came from."""

    pid: int
    node: Node
    ledger: Ledger


class ShardServer(Generic[S]):
    """A shard's calls, and the waiting that they need.

    It answers nobody until the supervisor's first call has told it what came before.

    `sharing` is how many shards were placed on this node.
    """

    kind: type[S]
    patience_s = 2.0
    """How long a worker's call may wait for the supervisor, or for learners, before it must be made again."""

    def __init__(self, plan: Plan, settings: ShardSettings, node: Node, sharing: int = 1) -> None:
        self._plan, self._settings, self._node, self._sharing = plan, settings, node, sharing
        self._shard: S | None = None
        self._is_closed = self._has_handed_over = False
        self._learners, self._workers, self._supervisor = Changes(), Changes(), Changes()
        self._writing, self._saving, self._doorbell = asyncio.Lock(), asyncio.Lock(), Doorbell()

    @property
    def shard(self) -> S:
        if self._shard is None:
            raise Unavailable(f"shard {self._settings.index} is starting")
        return self._shard

    def background_tasks(self) -> list[Coroutine[None, None, None]]:
        """What must run beside its calls, for ever."""
        return [self._doorbell.answer(self._look)] if self._plan.uses_sockets else []

    # The supervisor

    async def report(
        self,
        recorded: Ledger | None,
        gone: tuple[int, ...],
        wait_s: float,
        running: int | None = None,
        kept: Kept | None = NOTHING_KEPT,
    ) -> ShardReport:
        """The next ledger, as soon as one is wanted. `recorded` is the last, and `gone` the dead workers.

        `kept` may be large, so it is None until a new process has asked for it by raising ShardRestarted.
        """
        if self._shard is None:
            if kept is None:
                raise ShardRestarted
            self._shard, wait_s = self._recover(recorded, kept), 0
            self._shard.on_record_wanted = self._supervisor.notify
        shard = self._shard
        shard.running = shard.running if running is None else running
        if recorded is not None:
            shard.record(recorded)
        for worker in shard.absent.intersection(gone):
            shard.give_up(worker)
        self._notify()
        await self._supervisor.until(lambda: shard.wants_record, wait_s)
        return ShardReport(os.getpid(), self._node, shard.ledger())

    async def request_ledger(self) -> tuple[str, int]:
        """Has a ledger sent now, and returns its epoch and serial."""
        return self.shard.epoch, self.shard.ask_for_record()

    async def save(self, number: int, is_last: bool) -> None:
        """Writes its part of a checkpoint. Inserts wait meanwhile; sampling goes on."""
        self._is_closed |= is_last and self._shard is not None
        self._check_whole()
        path = Checkpoints(self._plan.checkpoint_dir or "").shard_file(number, self._settings.index)
        async with self._without_inserts():
            await asyncio.to_thread(write_file, path, snapshot(self.shard))

    async def park(self, worker: int) -> Position:
        """Takes no more from the worker's process, and returns what the supervisor must keep in its stead."""
        async with self._without_inserts():
            position = self.shard.park(worker)
        if position is None:
            raise Unavailable(f"shard {self._settings.index} has restarted, and is waiting for that worker")
        self._notify()
        return position

    async def hand_over(self) -> tuple[str, Array | None]:
        """Its epoch, and its packed snapshot. It takes no more chunks, so workers keep them for the next."""
        shard = self.shard
        if shard.table is None and shard.accounts:
            return shard.epoch, None
        self._check_whole()
        async with self._without_inserts():
            self._has_handed_over = True
            return shard.epoch, await asyncio.to_thread(codec.pack, snapshot(shard))

    # Workers

    async def resume(self, worker: int, shape: Shape) -> Joined:
        """Tells a worker that has just started where to carry on."""
        async with self._inserting():
            allocate(self.shard, shape)
            incarnation = self.shard.resume(worker, shape)
        if incarnation is not None and (
            joined := await self._workers.until(
                lambda: self.shard.welcome(worker, incarnation), self.patience_s
            )
        ):
            return joined._replace(doorbell=self._doorbell.address)
        raise Unavailable("the shard is waiting for its learners or its supervisor")

    async def rejoin(self, worker: int, shape: Shape, position: Position) -> Joined:
        """Takes back a worker, and the chunks that it kept, after this shard has restarted."""
        async with self._inserting():
            joined = self.shard.rejoin(worker, shape, position)
        self._notify()
        return joined._replace(doorbell=self._doorbell.address)

    async def put(self, worker: int, incarnation: int, chunks: tuple[Array, ...], produced: int) -> Credit:
        async with self._inserting():
            credit = self.shard.put(worker, incarnation, chunks, produced)
        self._learners.notify()
        return credit

    async def watch(self, worker: int, last: Credit, inbox: bytes | None, wait_s: float) -> Credit:
        """Posts each new credit to the worker's inbox, and answers as soon as one cannot be posted."""
        shard, incarnation = self.shard, last.account.incarnation

        def confirm(credit: Credit) -> None:
            nonlocal last
            last = credit
            if shard.confirm(worker, credit):
                self._learners.notify()

        def must_answer(credit: Credit) -> bool:
            if (is_new := credit.terms() != last.terms()) and outbox.post(credit):
                confirm(credit)
                return False
            return is_new

        confirm(last)
        with Outbox(inbox) as outbox:
            return await self._workers.until(lambda: shard.credit(worker, incarnation), wait_s, must_answer)

    # Learners

    async def episodes(self, cursor: EpisodeCursor) -> tuple[EpisodeCursor, Episodes]:
        return self.shard.episodes(cursor)

    @contextlib.asynccontextmanager
    async def _inserting(self) -> AsyncIterator[None]:
        async with self._writing:
            if self._has_handed_over:
                raise Unavailable(f"shard {self._settings.index} is moving to another node")
            yield

    @contextlib.asynccontextmanager
    async def _without_inserts(self) -> AsyncIterator[None]:
        async with self._saving:  # one that was given up may still run, and the ring's lock does not nest
            with contextlib.ExitStack() as held:
                if (table := self.shard.table) is not None:
                    await asyncio.to_thread(held.enter_context, table.ring.memory.locked(exclusive=True))
                async with self._writing:
                    yield

    def _check_open(self) -> None:
        """Refuses an acknowledgement or an episode that the last checkpoint would not know of."""
        if self._is_closed:
            raise ServiceStopped(f"the service {self._plan.name!r} was stopped")

    def _check_whole(self) -> None:
        if (self.shard.table is None and self.shard.accounts) or self.shard.absent:
            raise Unavailable(f"shard {self._settings.index} has restarted, and is waiting for its workers")

    def _look(self) -> None:
        """Takes what workers have written to shared memory."""
        self.shard.absorb_all()
        self._learners.notify()
        if self._settings.samples_per_insert:
            self._workers.notify()

    def _notify(self) -> None:
        self._learners.notify()
        self._workers.notify()

    def _recover(self, recorded: Ledger | None, kept: Kept) -> S:
        if kept.contents is None:
            shard = restored(self._plan, self._empty)
        else:
            shard = self._empty()
            restore(shard, codec.unpack(kept.contents), with_learner=True)
        if recorded is not None:
            if recorded.shape is not None:
                allocate(shard, recorded.shape)
            shard.recover(recorded)
        for worker, position in kept.parked.items():
            shard.stand_in(worker, position)
        return shard

    def _empty(self) -> S:
        return self.kind(self._settings, self._node.id, self._sharing)


class QueueServer(ShardServer[QueueShard]):
    """A queue shard as a server: the calls of the learners that lease its chunks.

    A learner's every call is a full claim: what it holds and what it has acknowledged. A restarted shard
    waits for one from each learner, made while no answer was on its way. A learner gets its next chunk only
    once the worker or the supervisor knows of its last acknowledgement, so no death brings a chunk back. Only
    the chunk in hand is leased, which keeps what a dead learner can repeat to one; a rollout that is built
    ahead of need only peeks at the next.
    """

    kind = QueueShard

    def background_tasks(self) -> list[Coroutine[None, None, None]]:
        return [*super().background_tasks(), self._expire_leases()]

    async def on_claim(self, claim: Claim, wait_s: float) -> Leased:
        """Waits until the claim's acknowledgements are safe."""
        return await self._answer(claim, lambda: self.shard.answer(claim), wait_s, lambda got: got.is_safe)

    async def lease(self, claim: Claim, ask: Ask, wait_s: float) -> Leased:
        return await self._answer(claim, lambda: self.shard.lease(claim, ask), wait_s, lambda got: got.chunks)

    async def peek(self, ask: Ask, wait_s: float) -> Leased:
        return await self._learners.until(lambda: self.shard.peek(ask), wait_s, lambda leased: leased.chunks)

    async def leave(self, claim: Claim) -> None:
        """Returns once the supervisor has the learner's acknowledgements, which it cannot repeat later."""
        shard = self.shard
        await self.on_claim(claim, 0)
        shard.leave(claim.learner)
        self._notify()
        if not await self._learners.until(lambda: shard.is_recorded, self.patience_s):
            raise Unavailable("the shard is waiting for its supervisor")

    async def _answer(
        self, claim: Claim, attempt: Callable[[], Leased], wait_s: float, done: Callable[[Leased], object]
    ) -> Leased:
        self._check_open()
        if self.shard.on_claim(claim):
            self._workers.notify()
        self._learners.notify()
        if done(leased := await self._learners.until(attempt, min(wait_s, _WITNESS_S), done)) or not wait_s:
            return leased
        if not leased.is_safe:
            self.shard.ask_for_record()
        return await self._learners.until(attempt, wait_s, done)

    async def _expire_leases(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)  # counted as no more, so that the shard's own stalls expire nobody
            if self._shard is not None and self._shard.tick(_TICK_S):
                self._notify()


class ShardClient(Client):
    """The calls to any ShardServer."""

    report = Remote(ShardServer.report)
    request_ledger = Remote(ShardServer.request_ledger)
    save = Remote(ShardServer.save)
    park = Remote(ShardServer.park)
    hand_over = Remote(ShardServer.hand_over)
    resume = Remote(ShardServer.resume)
    rejoin = Remote(ShardServer.rejoin)
    put = Remote(ShardServer.put)
    watch = Remote(ShardServer.watch)
    episodes = Remote(ShardServer.episodes)


class QueueClient(ShardClient):
    """The calls to a QueueServer."""

    on_claim = Remote(QueueServer.on_claim)
    lease = Remote(QueueServer.lease)
    peek = Remote(QueueServer.peek)
    leave = Remote(QueueServer.leave)
