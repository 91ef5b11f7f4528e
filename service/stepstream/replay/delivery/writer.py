"""The replay sink: the sending side of delivery.

`tests/simulation/` tries its rules under crashes and delays:

- A shard keeps the resume state that came with each worker's newest chunk.
- A restarted worker calls `resume`. That raises its incarnation, which shuts out its dead self, and gives it
  the state and any unacknowledged chunks.
- A worker may start a chunk only within its credit, which is how a full queue, the limiter and the policy lag
  hold it back. It keeps its chunks from its floor on: the first that is neither acknowledged nor lost.
- A shard's new epoch tells its workers that it has restarted. They then `rejoin` with the chunks they kept.
  A gap in `seq` is a loss, and no window crosses it.
- A host worker's resume state is empty, so its next process leaves such a gap on purpose. It cannot mark the
  cut episodes as truncated instead, since their last stored step may have been sampled.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Iterator
from typing import Protocol

from stepstream.replay.delivery.ledger import Account, Shape
from stepstream.replay.delivery.messages import Credit, Joined, Position, ShardRestarted, Superseded
from stepstream.replay.settings import ShardSettings
from stepstream.replay.store.packing import Packing
from stepstream.replay.store.ring import Ring
from stepstream.rpc.inbox import Inbox, Outbox
from stepstream_proto.chunk import Chunk, ResumeState
from stepstream_proto.codec import Array
from stepstream_proto.layout import Layout
from stepstream_proto.roles import Start

_UNSENT_BYTES = 32 << 20
"""Small chunks gather up to this while a call is in flight; a second chunk may always wait."""
_NOTICE_S = 2.0
"""Between two chunks the caches are cold, and a call costs several milliseconds; so few are made."""
_WATCH_S = 2.0
_RECHECK_S = 0.005
"""How often a writer looks at a full ring, since the shard frees slots without sending a message."""


class Receiver(Protocol):
    """The calls that a writer makes to its shard. Each is tried until the shard answers."""

    @property
    def resume(self) -> Callable[[int, Shape], Joined]: ...

    @property
    def rejoin(self) -> Callable[[int, Shape, Position], Joined]: ...

    @property
    def put(self) -> Callable[[int, int, tuple[Array, ...], int], Credit]: ...

    @property
    def watch(self) -> Callable[[int, Credit, bytes | None, float], Credit]: ...


class ReplayWriter:
    """Sends one worker's chunks to its shard, in order, and again if the shard dies while they are due.

    On the shard's node it writes them straight into the ring, whose mapping outlives the shard. Two threads
    must repeat `deliver` and `watch`. It sets `inbox` whenever `may_start` may have changed.
    """

    def __init__(
        self,
        worker: int,
        settings: ShardSettings,
        layout: Layout,
        state_bytes: int,
        node: str,
        shard: Receiver,
        inbox: Inbox,
        copy_threads: int = 1,
    ) -> None:
        self._copy_threads = copy_threads
        self._packing = Packing.of(layout, settings.ring_compress)
        self._worker, self._settings, self._layout, self._node = worker, settings, layout, node
        self._shape, self._shard, self._inbox = Shape(layout.spec.to_data(), state_bytes), shard, inbox
        self._slots, inbox.handlers[Credit] = settings.slots[worker], self._on_credit
        self._changed = threading.Condition()
        self._kept: collections.deque[Array] = collections.deque()
        """Copies of the chunks just before `produced`, while there is no ring to read them from."""
        self._ring: Ring | None = None
        self._doorbell = Outbox(None)
        self._state: ResumeState | None = None
        self._is_joined = self._must_rejoin = self._is_call_due = False
        self.produced = 0
        """The seq of the next chunk."""
        self.sent = 0
        """How many this process has sent."""
        self.credit = Credit("", 0, 0, Account())

    @property
    def lost(self) -> int:
        return self.credit.account.lost

    @property
    def delivered(self) -> int:
        """The seq below which no later process of this worker will make a chunk again."""
        return self.produced if self._ring else self.credit.next_seq

    def starts(self) -> Iterator[Start]:
        """A run of chunks that has no end. An empty one comes first if there is a gap to wait for."""
        joined = self._shard.resume(self._worker, self._shape)
        with self._changed:
            self._kept.extend(chunk.copy() for chunk in joined.unacked)  # out of Ray's store
            self.produced, self._state = joined.credit.next_seq, joined.state
            self._adopt(joined)
        if self._state is not None and not self._shape.state_bytes:
            yield Start(self.produced, None, stop=self.produced)  # a learner may wait for it to be ready
            self._leave_gap()
        yield Start(self.produced, self._state)

    def may_start(self, seq: int, policy_version: int) -> bool:
        credit = self.credit
        return seq < credit.account.granted and policy_version >= credit.min_version

    def has_room(self) -> bool:
        if not self._is_joined:
            return False
        if self._ring is not None:
            return self._ring.backlog(self._worker) < self._slots
        chunk_bytes = self._layout.fixed_bytes + self._shape.state_bytes
        return self._unconfirmed < max(2, _UNSENT_BYTES // chunk_bytes)

    def send(self, chunk: Chunk) -> None:
        """Stores or queues a chunk. It waits for room, through a restart of the shard too."""
        with self._changed:
            while not self._changed.wait_for(self.has_room, _RECHECK_S):
                self._call_soon()
            if self._ring is None:
                self._kept.append(self._packing.encode(chunk, self._copy_threads))
            else:
                with self._ring.memory.locked(exclusive=False):
                    if self._ring.writer(self._worker) != self.credit.account.incarnation:
                        raise Superseded
                    self._ring.write(chunk, self._copy_threads)
            self.produced, self.sent, self._state = chunk.seq + 1, self.sent + 1, chunk.resume
            if not self._doorbell.post() and self._is_urgent():
                self._call_soon()

    def deliver(self, idle_s: float = _NOTICE_S) -> None:
        """Makes the next call when it is due, or after `idle_s` if the shard has not confirmed a chunk."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_call_due or self._must_rejoin, idle_s)
            self._is_call_due, must_rejoin, unconfirmed = False, self._must_rejoin, self._unconfirmed
            credit, produced, state, kept = self.credit, self.produced, self._state, (*self._kept,)
        if must_rejoin:
            position = Position(credit, produced - len(kept), kept, state)
            joined = self._shard.rejoin(self._worker, self._shape, position)
            with self._changed:
                self._adopt(joined)
        elif unconfirmed > 0:
            incarnation, unsent = credit.account.incarnation, kept[-unconfirmed:]
            try:
                self._on_credit(self._shard.put(self._worker, incarnation, unsent, produced))
            except ShardRestarted:
                self._lose_touch(credit)

    def watch(self, wait_s: float = _WATCH_S) -> None:
        """Waits for news of acknowledgements, the limiter, or a restart of the shard."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._is_joined, wait_s):
                return
            credit = self.credit
        try:
            self._on_credit(self._shard.watch(self._worker, credit, self._inbox.address, wait_s))
        except ShardRestarted:
            self._lose_touch(credit)

    def _leave_gap(self) -> None:
        """Skips a seq, so that nothing leads from the last process's episodes into fresh ones.

        A queue holds consecutive chunks, so it must first have given out those that it has.
        """
        self._wait_until(lambda: self._first_kept >= self.produced)
        with self._changed:
            self.produced, self._state = self.produced + 1, None
            self._call_soon()
        self._wait_until(lambda: self._unconfirmed <= 0)

    def _wait_until(self, is_so: Callable[[], bool]) -> None:
        while True:
            self._inbox.clear()
            with self._changed:
                if self._is_joined and is_so():
                    return
            self._inbox.wait(_WATCH_S)

    @property
    def _unconfirmed(self) -> int:
        return self.produced - self.credit.next_seq

    @property
    def _first_kept(self) -> int:
        """The oldest seq to keep: the first that the shard lacks, or in a queue that is not acknowledged."""
        credit = self.credit
        return (
            min(credit.account.floor, credit.next_seq) if self._settings.mode == "queue" else credit.next_seq
        )

    def _is_urgent(self) -> bool:
        """Whether a call is due now. The shard finds chunks in shared memory by itself, but not at once."""
        if self._settings.is_paced or self._ring is None:
            return True
        is_full = self._ring.backlog(self._worker) >= max(1, self._slots - 1)
        return is_full or self.produced >= self.credit.account.granted

    def _call_soon(self) -> None:
        self._is_call_due = True
        self._changed.notify_all()

    def _on_credit(self, credit: Credit) -> None:
        with self._changed:
            if self._is_joined and credit.epoch == self.credit.epoch and credit.serial > self.credit.serial:
                self._take(credit)

    def _lose_touch(self, last: Credit) -> None:
        self._inbox.read()  # the shard counted on this worker to remember what it posted
        with self._changed:
            if last.epoch == self.credit.epoch and self._is_joined:
                self._is_joined, self._must_rejoin = False, True
                if self._ring is not None and self._settings.mode == "queue":
                    for seq in reversed(range(self._first_kept, self.produced)):
                        if (encoded := self._ring.encoded(self._worker, seq)) is None:
                            break  # those before it were lost
                        self._kept.appendleft(encoded)
                self._changed.notify_all()

    def _adopt(self, joined: Joined) -> None:
        self._ring = ring = Ring.attach(joined.ring, self._layout, self._node, writable=True)
        if ring:
            self._kept.clear()
        self._doorbell.close()
        self._doorbell = Outbox(joined.doorbell if ring and self._settings.is_paced else None)
        self._is_joined, self._must_rejoin = True, False
        self._take(joined.credit)
        self._changed.notify_all()

    def _take(self, credit: Credit) -> None:
        self.credit = credit
        while len(self._kept) > max(0, self.produced - self._first_kept):
            self._kept.popleft()
        if not self._doorbell.is_open:  # only then can `send` be waiting for this
            self._changed.notify_all()
        self._inbox.set()
