"""Whole chunks: each once from a queue, or following a buffer's live stream."""

from __future__ import annotations

import contextlib
import functools
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from stepstream.control.shard.buffer_server import BufferClient
from stepstream.control.shard.shard_server import QueueClient
from stepstream.replay.delivery.messages import Ask, ChunkId, Claim, Leased
from stepstream.replay.store.ring import Ring
from stepstream.rpc.calls import Unavailable
from stepstream.support.waiting import RETRY_S, SLICE_S, Deadline, holding
from stepstream_proto.chunk import Chunk
from stepstream_proto.layout import Layout

T = TypeVar("T")
_Known = tuple[Ring | None, dict[ChunkId, Chunk]]
_TURN_S = 0.02
"""How long to wait at one of several shards, once none had anything."""


def _from_any(ask: Callable[[int, float], T | None], order: list[int], deadline: Deadline) -> T:
    """Asks the shards in turn. The one that answers goes to the back of `order`."""
    wait_s = SLICE_S if len(order) == 1 else 0
    while True:
        for shard in order:
            try:
                found = ask(shard, deadline.slice(wait_s))
            except Unavailable:
                time.sleep(RETRY_S)
                continue
            if found:
                order.remove(shard)
                order.append(shard)
                return found
        deadline.check()
        wait_s = wait_s or _TURN_S


@dataclass(frozen=True, kw_only=True)
class RingChunk(Chunk):
    """A chunk whose sections are views of a shard's ring. It stays there until it is acknowledged."""

    ring: Ring
    slot: int


def _is_whole(chunk: Chunk) -> bool:
    """False if this learner stalled for so long that the chunk went to another, and was written over."""
    return not isinstance(chunk, RingChunk) or chunk.ring.seqs[chunk.slot] == chunk.seq


class Follower:
    """A reader of a buffer's live stream. It holds nothing up: once behind, it skips to the newest chunk."""

    def __init__(self, shards: Sequence[BufferClient], workers: int, layout: Layout) -> None:
        self._shards, self._layout, self._order = shards, layout, list(range(len(shards)))
        self._cursors = [dict.fromkeys(range(shard, workers, len(shards)), 0) for shard in self._order]

    def next(self, deadline: Deadline) -> Chunk:
        def ask(shard: int, wait_s: float) -> Chunk | None:
            cursors = self._cursors[shard]
            encoded = self._shards[shard].once(deadline).follow(cursors, wait_s)
            if encoded is None:
                return None
            chunk = Chunk.decode(encoded, self._layout)
            del cursors[chunk.worker]
            cursors[chunk.worker] = chunk.seq + 1
            return chunk

        return _from_any(ask, self._order, deadline)


@dataclass
class _Holdings:
    """What a learner must be able to tell one shard again, should the shard restart."""

    waiting: list[Chunk] = field(default_factory=list)
    """Leased, but not yet handed to the learner."""
    handed: list[ChunkId] = field(default_factory=list)
    acks: set[ChunkId] = field(default_factory=set)
    """Those that `floors` does not cover."""
    floors: dict[int, int] = field(default_factory=dict)
    is_safe: bool = True
    """The shard has said that all of `acks` would outlive both it and this learner."""
    is_leasing: bool = False
    """A call is under way whose answer may bring more."""
    ring: Ring | None = None
    """The shard's own, if it is on this node."""
    peeked: list[Chunk] = field(default_factory=list)


class QueueReader:
    """A learner's end of a queue. Asking for more acknowledges what was handed out last.

    `version` gives the newest weights that this learner knows of.
    """

    def __init__(
        self, shards: Sequence[QueueClient], layout: Layout, version: Callable[[], int], node: str = ""
    ) -> None:
        self._node = node
        self._shards, self._layout, self._version = shards, layout, version
        self._name, self._serials = secrets.token_hex(8), itertools.count()
        self._holdings = [_Holdings() for _ in shards]
        self._order = list(range(len(shards)))
        self._lock, self._reading = threading.Lock(), threading.RLock()
        self._acked_version = 0
        self._handed_for: Deadline | None = None

    def next(
        self, build: Callable[[list[Chunk]], T], deadline: Deadline, *, workers: Sequence[int] | None = None
    ) -> T:
        """`build` gets a chunk of each of `workers`, or one of any. If it raises, none is lost."""
        with holding(self._reading, deadline):
            self._acknowledge()
            while True:
                chunks: list[Chunk] = []
                try:
                    chunks = (
                        self._lease_one(deadline) if workers is None else self._lease_all(workers, deadline)
                    )
                    built = build(chunks)
                    if all(map(_is_whole, chunks)):
                        with self._lock:
                            self._handed_for = deadline
                            for held in self._holdings:
                                held.handed = [(chunk.worker, chunk.seq) for chunk in held.waiting]
                        return built
                except Exception:
                    if all(map(_is_whole, chunks)):
                        raise
                finally:
                    for held in self._holdings:
                        held.waiting = []

    def recall(self, deadline: Deadline) -> None:
        with self._lock:
            for held in self._holdings if deadline is self._handed_for else ():
                held.handed = []

    def peek(self, workers: Sequence[int], deadline: Deadline) -> list[Chunk]:
        """The chunks that `next` would get, unless another learner takes them first; [] if they are late."""
        chunks = []
        for shard, own in self._by_shard(workers):
            held = self._holdings[shard]
            ask, known = self._ask(held, own)
            held.peeked = self._open(
                held, self._shards[shard].once(deadline).peek(ask, deadline.slice()), known
            )
            if not held.peeked:
                return []
            chunks += held.peeked
        return sorted(chunks, key=lambda chunk: chunk.worker)

    @contextlib.contextmanager
    def paused(self, deadline: Deadline) -> Iterator[None]:
        """Acknowledges what was handed out, tells every shard, and hands out no more until the block ends."""
        with holding(self._reading, deadline):
            self._acknowledge()
            self._tell_others(None, deadline)
            yield

    def keep_alive(self, shard: int, deadline: Deadline) -> None:
        """Renews the leases on one shard. Each needs a thread, so that a frozen one holds up no other."""
        with contextlib.suppress(Unavailable):
            self._note(shard, self._shards[shard].once(deadline).hear(self._claim(shard, aside=True), 0))

    def leave(self, *, acknowledge: bool) -> None:
        """Gives up every lease. What is not acknowledged goes to the next learner at once."""
        if acknowledge:
            self._acknowledge()
        deadline = Deadline(10, "the queue to take this learner's last acknowledgement")
        with contextlib.ExitStack() as answers:  # each is awaited, even once another has failed
            for shard, held in enumerate(self._holdings):
                held.handed = []
                answers.callback(self._shards[shard].until(deadline).leave.send(self._claim(shard)))

    def _acknowledge(self) -> None:
        with self._lock:
            for held in self._holdings:
                held.is_safe &= not held.handed
                held.acks.update(held.handed)
                held.handed = []
            self._acked_version = self._version()

    def _lease_one(self, deadline: Deadline) -> list[Chunk]:
        def ask(shard: int, wait_s: float) -> list[Chunk]:
            self._tell_others(shard, deadline)
            return self._lease(shard, wait_s, None, deadline)

        return _from_any(ask, self._order, deadline)

    def _lease_all(self, workers: Sequence[int], deadline: Deadline) -> list[Chunk]:
        """Always in the shards' order, so that two learners never each hold what the other waits for."""
        chunks, shards = [], self._by_shard(workers)
        self._tell_others(shards[0][0], deadline)
        for shard, own in shards:
            chunks += _from_any(
                functools.partial(self._lease, workers=own, deadline=deadline), [shard], deadline
            )
        return sorted(chunks, key=lambda chunk: chunk.worker)

    def _by_shard(self, workers: Sequence[int]) -> list[tuple[int, tuple[int, ...]]]:
        count = len(self._shards)
        return [
            (s, tuple(w for w in workers if w % count == s)) for s in sorted({w % count for w in workers})
        ]

    def _tell_others(self, asked: int | None, deadline: Deadline) -> None:
        """Nothing new is handed out until every shard has the acknowledgements safe."""
        while unsafe := [s for s, held in enumerate(self._holdings) if not held.is_safe and s != asked]:
            calls = [
                self._shards[s].until(deadline).hear.send(self._claim(s), deadline.slice()) for s in unsafe
            ]
            for shard, answer in zip(unsafe, calls, strict=True):
                self._holdings[shard].is_safe = self._note(shard, answer()).is_safe
            if not all(self._holdings[shard].is_safe for shard in unsafe):
                deadline.check()

    def _lease(
        self, shard: int, wait_s: float, workers: tuple[int, ...] | None, deadline: Deadline
    ) -> list[Chunk]:
        held = self._holdings[shard]
        ask, known = self._ask(held, workers)
        held.is_leasing = True
        try:
            leased = self._shards[shard].once(deadline).lease(self._claim(shard), ask, wait_s)
            held.is_safe, held.waiting = self._note(shard, leased).is_safe, self._open(held, leased, known)
        finally:
            held.is_leasing = False
        return held.waiting

    def _ask(self, held: _Holdings, workers: tuple[int, ...] | None) -> tuple[Ask, _Known]:
        ring, copies = held.ring, {(c.worker, c.seq): c for c in held.peeked if not isinstance(c, RingChunk)}
        return Ask(workers, ring.memory.handle if ring else None, (*copies,)), (ring, copies)

    def _open(self, held: _Holdings, leased: Leased, known: _Known) -> list[Chunk]:
        """The offered chunks, each from the answer itself or from what the Ask said was `known`."""
        (ring, copies), chunks = known, []
        for worker, seq, slot, encoded in leased.chunks:
            if encoded is not None:
                chunks.append(Chunk.decode(encoded, self._layout))
            elif (worker, seq) in copies:
                chunks.append(copies[worker, seq])
            else:
                assert ring is not None
                view = ring.view(slot)
                chunks.append(
                    RingChunk(worker, seq, view.policy_version, view.sections, ring=ring, slot=slot)
                )
        if leased.ring is not None:
            held.ring = Ring.attach(leased.ring, self._layout, self._node, writable=False)
        return chunks

    def _note(self, shard: int, leased: Leased) -> Leased:
        with self._lock:
            held = self._holdings[shard]
            held.floors = {w: max(floor, held.floors.get(w, 0)) for w, floor in leased.floors.items()}
            held.acks = {(worker, seq) for worker, seq in held.acks if seq >= held.floors[worker]}
        return leased

    def _claim(self, shard: int, *, aside: bool = False) -> Claim:
        """What it holds and has acknowledged. `aside`: from another thread, while `next` may be waiting."""
        with self._lock:
            held = self._holdings[shard]
            complete = not (aside and held.is_leasing)  # read before `waiting`, which is set before it ends
            chunks = (*held.handed, *((chunk.worker, chunk.seq) for chunk in held.waiting))
            acks, floors, serial = (*held.acks,), (*held.floors.items(),), next(self._serials)
            return Claim(self._name, chunks, acks, self._acked_version, serial, complete, floors)
