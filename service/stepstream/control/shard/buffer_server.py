"""A buffer shard as a server: the calls of the learners that sample from it and write to it."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine

from stepstream.control.shard.shard_server import ShardClient, ShardServer
from stepstream.replay.delivery.added_steps import Addition
from stepstream.replay.delivery.buffer import BufferShard
from stepstream.replay.sampling.draws import Drawn, Feedback, Request, ShardStatus
from stepstream.rpc.calls import Remote, Unavailable
from stepstream_proto.codec import Array

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.004, 0.05


class BufferServer(ShardServer[BufferShard]):
    """A buffer shard's server.

    It also looks at shared memory by itself, so that workers on its node need not call.
    """

    kind = BufferShard

    def background_tasks(self) -> list[Coroutine[None, None, None]]:
        return [*super().background_tasks(), self._absorb_regularly()] if self._settings.shared_memory else []

    async def enrol(self) -> tuple[int, int]:
        return self.shard.enrol()

    async def next_insert(self, wait_s: float) -> None:
        shard, size = self.shard, self.shard.size
        shard.absorb_all()
        await self._learners.until(lambda: shard.size != size, wait_s)

    async def charge(self, steps: int, wait_s: float) -> tuple[bool, ShardStatus]:
        """Waits until the limiter has counted `steps`, and returns whether it has."""
        shard = self.shard

        def attempt() -> bool:
            granted = shard.charge(steps)
            if shard.limiter and shard.limiter.chunks_allowed():
                self._workers.notify()
            return granted

        return await self._learners.until(attempt, wait_s), shard.status()

    async def draw(self, request: Request | None, feedback: Feedback) -> Drawn:
        self.shard.on_feedback(feedback)
        return self.shard.draw(request)

    async def draw_added(self, request: Request | None, feedback: Feedback) -> Drawn:
        return self.shard.draw_added(request, feedback)

    async def newest(self, since: dict[int, int], most: int) -> tuple[dict[int, int], Array]:
        return self.shard.newest(since, most)

    async def add(self, addition: Addition) -> None:
        """Stores episodes, once the supervisor knows which ids this process gives them."""
        if not await self._learners.until(lambda: self.shard.is_recorded, self.patience_s):
            raise Unavailable("the shard is waiting for its supervisor")
        async with self._inserting():
            self._check_open()
            self.shard.add(addition)
        self._learners.notify()

    async def update_states(self, ids: Array, states: dict[str, Array]) -> None:
        async with self._without_inserts():
            self.shard.update_states(ids, states)

    async def follow(self, cursors: dict[int, int], wait_s: float) -> Array | None:
        return await self._learners.until(lambda: self.shard.follow(cursors), wait_s, lambda c: c is not None)

    async def _absorb_regularly(self) -> None:
        """Takes chunks from shared memory as seldom as keeps the rings half free. Calls would cost more."""
        pause_s = _LONGEST_PAUSE_S
        while True:
            await asyncio.sleep(pause_s)
            if fullest := self._shard.absorb_all() if self._shard else 0:
                self._learners.notify()
            pause_s *= 0.6 if fullest > 0.5 else 1.05
            pause_s = min(max(pause_s, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)


class BufferClient(ShardClient):
    """The calls to a BufferServer."""

    enrol = Remote(BufferServer.enrol)
    next_insert = Remote(BufferServer.next_insert)
    charge = Remote(BufferServer.charge)
    draw = Remote(BufferServer.draw)
    newest = Remote(BufferServer.newest)
    add = Remote(BufferServer.add)
    update_states = Remote(BufferServer.update_states)
    follow = Remote(BufferServer.follow)


class AddedClient(BufferClient):
    """The calls to shard 0 as if its added episodes were a shard of their own."""

    draw = Remote(BufferServer.draw_added)
