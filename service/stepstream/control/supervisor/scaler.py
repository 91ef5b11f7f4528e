"""The scaler: it starts the workers that should run, retires the others, and empties draining nodes.

It holds no plan of its own. Each round it compares what runs with what should, and takes the steps that it
can, so a step that fails is simply due again.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from stepstream.control.plan import Plan
from stepstream.control.supervisor.watchdog import Actor, Watchdog
from stepstream.control.supervisor.watched_shard import WatchedShard
from stepstream.control.supervisor.worker_pool import WorkerPool
from stepstream.rpc.calls import NO_ANSWER
from stepstream.support.logs import log


class Workforce(Protocol):
    """The means of starting and ending single workers."""

    def start_worker(self, number: int, nodes: Mapping[int, str | None], avoid: Collection[str]) -> Actor:
        """`nodes` has where the others last reported from, and `avoid` the nodes that are draining."""

    def is_pinned(self, number: int) -> bool:
        """Whether it is tied to one GPU, and so must be started anew if that is lost."""

    def close_workers(self, numbers: Collection[int]) -> None:
        """Has those workers close their environments, and waits a bounded time for that."""

    def end_worker(self, number: int) -> None: ...


class Scaler:
    """Brings `pool` to the `wanted` workers. `lock` guards the pool, and is not held across a call."""

    def __init__(
        self,
        plan: Plan,
        stall_s: float,
        pool: WorkerPool,
        shards: Sequence[WatchedShard],
        actors: Workforce,
        lock: threading.Condition,
    ) -> None:
        self._plan, self._pool, self._shards, self._actors, self._lock = plan, pool, shards, actors, lock
        self._stall_s = stall_s
        self.wanted: Collection[int] = [number for number in pool.started if number < plan.workers]
        """The numbers of the workers that should make steps. Evaluation workers are always wanted."""

    def adjust(self, draining: Collection[str] = ()) -> None:
        """One round. Workers leave a node before its shards do, since they write to the shards' memory."""
        wanted = {*self.wanted, *range(self._plan.workers, self._plan.all_workers)}
        # Highest first, so that one that waits for room is not given another's and then killed as it starts.
        for number in sorted(self._pool.started, reverse=True):
            node = self._pool.node_of(number)
            has_lost_gpu = node and self._pool.is_waiting(number) and self._actors.is_pinned(number)
            if number not in wanted or node in draining or has_lost_gpu:
                with contextlib.suppress(*NO_ANSWER):
                    self._retire(number, is_moving=number in wanted)
        started = set(self._pool.started)
        for number in range(self._plan.workers):
            if number not in started and (shard := self._shard_of(number)) and shard.needs_parking(number):
                with contextlib.suppress(*NO_ANSWER):
                    shard.park(number)
        for shard in self._shards:
            shard.forget_resumed()
            if self._is_on(shard, draining) and not shard.is_moving and not self._has_neighbours(shard):
                with contextlib.suppress(*NO_ANSWER):
                    shard.move()
        for number in sorted(wanted - started):
            if not self._is_on(self._shard_of(number), draining):  # or it could not be placed beside it
                self._start(number, draining)

    def _retire(self, number: int, *, is_moving: bool) -> None:
        """Parks a worker and ends it. A silent one may hold its ring's lock, so it is parked later."""
        if (shard := self._shard_of(number)) and not (
            self._pool.is_silent(number) and not shard.watchdog.is_silent
        ):
            shard.park(number)
        if is_moving:
            log.warning("worker %d is on a node that is draining or lost; moving it", number)
        with self._lock:
            to_close = {number} & self._pool.to_close()
            self._pool.remove(number)
        self._actors.close_workers(to_close)
        self._actors.end_worker(number)

    def _start(self, number: int, draining: Collection[str]) -> None:
        nodes = {other: self._pool.node_of(other) for other in self._pool.started}
        actor = self._actors.start_worker(number, nodes, draining)
        with self._lock:
            self._pool.add(number, Watchdog(f"worker {number}", actor, self._stall_s))

    def _shard_of(self, number: int) -> WatchedShard | None:
        is_fed = self._shards and number < self._plan.workers
        return self._shards[number % len(self._shards)] if is_fed else None

    def _has_neighbours(self, shard: WatchedShard) -> bool:
        """Whether one of its workers is on its node."""
        assert shard.report is not None
        own = (number for number in self._pool.started if self._shard_of(number) is shard)
        return any(self._pool.node_of(number) == shard.report.node.id for number in own)

    @staticmethod
    def _is_on(shard: WatchedShard | None, nodes: Collection[str]) -> bool:
        return bool(shard and shard.report and shard.report.node.id in nodes)
