"""A buffer shard as a server: the calls of the learners that sample from it."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine

from stepstream.control.shard.shard_server import ShardClient, ShardServer
from stepstream.replay.delivery.buffer import BufferShard
from stepstream.replay.sampling.draws import Drawn, Feedback, Request, ShardStatus
from stepstream.rpc.calls import Remote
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
        self.shard.hear(feedback)
        return self.shard.draw(request)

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
    follow = Remote(BufferServer.follow)
