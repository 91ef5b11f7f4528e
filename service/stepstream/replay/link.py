"""A worker's side of the delivery protocol."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable
from typing import Any

from stepstream.replay.memory import Memory
from stepstream.replay.messages import NO_LIMIT, Credit, Joined, Position, Reached, Shape, Unknown
from stepstream.replay.ring import Ring
from stepstream.replay.settings import ShardSettings
from stepstream_proto.chunk import Chunk, ResumeState
from stepstream_proto.codec import Array
from stepstream_proto.layout import Layout

_UNSENT_BYTES = 32 << 20
"""Small chunks gather up to this while a call is in flight; a second chunk may always wait."""
_NOTICE_S = 2.0
"""Between two chunks the caches are cold, and a call costs several milliseconds; so few are made."""
_WATCH_S = 2.0
_RECHECK_S = 0.005
"""The shard can make room in shared memory without a word."""


class Link:
    """Sends one worker's chunks to its shard, in order, and again if the shard dies while they are due.

    On the shard's node it writes them straight into the ring, and only says so now and then. `call` reaches
    the shard, and retries while it is away. Two threads must repeat `deliver` and `watch`.
    """

    def __init__(
        self,
        worker: int,
        settings: ShardSettings,
        layout: Layout,
        state_bytes: int,
        node: str,
        call: Callable[..., Any],
        wake: threading.Event,
    ) -> None:
        self._worker, self._settings, self._layout, self._node = worker, settings, layout, node
        self._shape, self._call, self._wake = Shape(layout.spec.to_data(), state_bytes), call, wake
        self._slots = settings.slots[worker]
        self._changed = threading.Condition()
        self._kept: collections.deque[Array] = collections.deque()  # the chunks just before `_next`
        self._ring: Ring | None = None
        self._joined = False
        self._next = self.incarnation = 0
        self._state: ResumeState | None = None
        self.credit = Credit("", 0, 0, 0, limit=0)

    @property
    def progress(self) -> Reached:
        return Reached(self._next, self.credit.floor, self.credit.lost)

    @property
    def lost(self) -> int:
        return self.credit.lost

    def resume(self, incarnation: int, known: Reached) -> tuple[int, ResumeState | None]:
        """The seq to make next, and the state to make it from, if the shard has it."""
        joined: Joined = self._call("resume", self._worker, self._shape, incarnation, known)
        with self._changed:
            self._kept.extend(chunk.copy() for chunk in joined.unacked)  # out of Ray's store
            self._next, self._state = joined.credit.head, joined.state
            self._adopt(joined)
        return self._next, self._state

    def may_start(self, seq: int, policy_version: int) -> bool:
        credit = self.credit
        return seq < credit.limit and policy_version >= credit.min_version

    def has_room(self) -> bool:
        if not self._joined:
            return False
        if self._ring is not None:
            return self._ring.backlog(self._worker) < self._slots
        return self._unconfirmed < max(
            2, _UNSENT_BYTES // (self._layout.fixed_bytes + self._shape.state_bytes)
        )

    def send(self, chunk: Chunk) -> None:
        """Waits for room, so through a restart of the shard too."""
        with self._changed:
            while not self._changed.wait_for(self.has_room, _RECHECK_S):
                self._changed.notify_all()
            if self._ring is not None:
                with self._ring.memory.locked(exclusive=False):
                    self._ring.write(chunk)
            if self._ring is None or self._settings.queue:
                self._kept.append(chunk.encode())
            self._next, self._state = chunk.seq + 1, chunk.resume
            if self._unconfirmed == 1 or self._is_urgent():
                self._changed.notify_all()

    def deliver(self, idle_s: float = _WATCH_S) -> None:
        """Makes the next call that is due, if one falls due within `idle_s`."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._unconfirmed or not self._joined, idle_s):
                return
            self._changed.wait_for(self._is_urgent, _NOTICE_S)
            joined, epoch, produced, kept = self._joined, self.credit.epoch, self._next, tuple(self._kept)
            unsent = () if self._ring is not None else kept[len(kept) - self._unconfirmed :]
        if joined:
            self._ask(epoch, "put", unsent, produced)
            return
        position = Position(self.incarnation, produced - len(kept), kept, self._state, self.credit)
        answer = self._call("rejoin", self._worker, self._shape, position)
        with self._changed:
            self._adopt(answer)

    def watch(self, wait_s: float = _WATCH_S) -> None:
        """Waits for news of acknowledgements, the limiter, or a restart of the shard."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._joined, wait_s):
                return
            credit = self.credit
        self._ask(credit.epoch, "watch", credit, wait_s)

    @property
    def _unconfirmed(self) -> int:
        return self._next - self.credit.head

    def _is_urgent(self) -> bool:
        """The shard looks at shared memory by itself, so a call is due only for credit or a full ring."""
        if self._joined and self._ring is not None and self.credit.limit == NO_LIMIT:
            return self._ring.backlog(self._worker) >= max(1, self._slots - 1)
        return True

    def _ask(self, epoch: str, method: str, *args: Any) -> None:
        try:
            credit: Credit | None = self._call(method, self._worker, self.incarnation, *args)
        except Unknown:
            credit = None
        with self._changed:
            if credit is None and epoch == self.credit.epoch:
                self._joined = False
                self._changed.notify_all()
            elif (
                self._joined
                and credit
                and credit.epoch == self.credit.epoch
                and credit.serial > self.credit.serial
            ):
                self._take(credit)

    def _adopt(self, joined: Joined) -> None:
        memory = Memory.attach(joined.memory, self._node, writable=True)
        self._ring = (
            None
            if memory is None
            else Ring(self._layout, self._shape.state_bytes, self._settings.slots, lambda _: memory)
        )
        self._joined, self.incarnation = True, joined.incarnation
        self._take(joined.credit)

    def _take(self, credit: Credit) -> None:
        self.credit = credit
        due = self._next - (credit.floor if self._settings.queue else credit.head)
        while len(self._kept) > max(0, due):
            self._kept.popleft()
        self._changed.notify_all()
        self._wake.set()
