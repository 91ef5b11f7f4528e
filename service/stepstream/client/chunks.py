"""Whole chunks: each once from a queue, or following a buffer's live stream."""

from __future__ import annotations

import contextlib
import functools
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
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


def chunk_ids(chunks: Sequence[Chunk]) -> list[ChunkId]:
    return [(chunk.worker, chunk.seq) for chunk in chunks]


class Follower:
    """A reader of a buffer's live stream. It holds nothing up: once behind, it skips to the newest chunk."""

    def __init__(self, shards: Sequence[BufferClient], workers: int, layout: Layout) -> None:
        self._shards, self._layout, self._order = shards, layout, list(range(len(shards)))
        self._cursors = [dict.fromkeys(range(shard, workers, len(shards)), 0) for shard in self._order]

    def next(self, deadline: Deadline) -> Chunk:
        def ask(shard: int, wait_s: float) -> Chunk | None:
            encoded = self._shards[shard].once(deadline).follow(self._cursors[shard], wait_s)
            return None if encoded is None else Chunk.decode(encoded, self._layout)

        chunk = _from_any(ask, self._order, deadline)
        cursors = self._cursors[chunk.worker % len(self._shards)]
        del cursors[chunk.worker]  # so that it goes to the back
        cursors[chunk.worker] = chunk.seq + 1
        return chunk


class QueueReader:
    """A learner's end of a queue. Asking for more acknowledges what was handed out last.

    It keeps all that it must be able to tell a shard again, should that restart. `version` gives the newest
    weights that this learner knows of.
    """

    def __init__(
        self, shards: Sequence[QueueClient], layout: Layout, version: Callable[[], int], node: str = ""
    ) -> None:
        self._shards, self._layout, self._version, self._node = shards, layout, version, node
        self._name, self._serials = secrets.token_hex(8), itertools.count()
        self._order = list(range(len(shards)))
        self._lock, self._reading = threading.Lock(), threading.RLock()
        self._waiting: list[Chunk] = []
        """Leased, but not yet handed to the learner."""
        self._handed: list[ChunkId] = []
        self._handed_for: Deadline | None = None
        self._acked_version = 0
        self._acks = [set[ChunkId]() for _ in shards]
        """For each shard, those that its `_floors` do not cover."""
        self._floors = [dict[int, int]() for _ in shards]
        self._is_safe = [True] * len(shards)
        """Whether the shard has said that its `_acks` would outlive both it and this learner."""
        self._leasing: int | None = None
        """The shard that has a call under way whose answer may bring more."""
        self._rings: dict[int, Ring | None] = {}
        """Those of the shards on this node."""
        self._peeked: dict[int, list[Chunk]] = {}

    def next(
        self, build: Callable[[list[Chunk]], T], deadline: Deadline, *, workers: Sequence[int] | None = None
    ) -> T:
        """`build` gets a chunk of each of `workers`, or one of any. If it raises, none is lost."""
        with holding(self._reading, deadline):
            self._acknowledge()
            while True:
                try:
                    if workers is None:
                        _from_any(functools.partial(self._lease, None, deadline), self._order, deadline)
                    # Always in the shards' order, so that two learners never each hold what the other needs.
                    for shard, own in self._by_shard(workers or ()):
                        _from_any(functools.partial(self._lease, own, deadline), [shard], deadline)
                    built = build(sorted(self._waiting, key=lambda chunk: chunk.worker))
                    if all(map(_is_whole, self._waiting)):
                        with self._lock:
                            self._handed_for, self._handed = deadline, chunk_ids(self._waiting)
                        return built
                except Exception:
                    if all(map(_is_whole, self._waiting)):
                        raise
                finally:
                    self._waiting = []

    def recall(self, deadline: Deadline) -> None:
        """Takes back what the call with that deadline handed out, since it never reached the learner."""
        with self._lock:
            if deadline is self._handed_for:
                self._handed = []

    def peek(self, workers: Sequence[int], deadline: Deadline) -> list[Chunk]:
        """The chunks that `next` would get, unless another learner takes them first; [] if they are late."""
        chunks = []
        for shard, own in self._by_shard(workers):
            _, self._peeked[shard] = self._ask(
                shard, self._shards[shard].once(deadline).peek, own, deadline.slice()
            )
            if not self._peeked[shard]:
                return []
            chunks += self._peeked[shard]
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
            self._note(shard, self._shards[shard].once(deadline).on_claim(self._claim(shard, aside=True), 0))

    def leave(self, *, acknowledge: bool) -> None:
        """Gives up every lease. What is not acknowledged goes to the next learner at once."""
        if acknowledge:
            self._acknowledge()
        self._handed = []
        deadline = Deadline(10, "the queue to take this learner's last acknowledgement")
        with contextlib.ExitStack() as answers:  # each is awaited, even once another has failed
            for shard, client in enumerate(self._shards):
                answers.callback(client.until(deadline).leave.send(self._claim(shard)))

    def _acknowledge(self) -> None:
        with self._lock:
            for worker, seq in self._handed:
                self._is_safe[worker % len(self._shards)] = False
                self._acks[worker % len(self._shards)].add((worker, seq))
            self._handed, self._acked_version = [], self._version()

    def _by_shard(self, workers: Sequence[int]) -> list[tuple[int, tuple[int, ...]]]:
        count = len(self._shards)
        return [
            (s, tuple(w for w in workers if w % count == s)) for s in sorted({w % count for w in workers})
        ]

    def _tell_others(self, asked: int | None, deadline: Deadline) -> None:
        """Nothing new is handed out until every shard has the acknowledgements safe."""
        while unsafe := [s for s, is_safe in enumerate(self._is_safe) if not is_safe and s != asked]:
            calls = [
                self._shards[s].until(deadline).on_claim.send(self._claim(s), deadline.slice())
                for s in unsafe
            ]
            for shard, answer in zip(unsafe, calls, strict=True):
                self._is_safe[shard] = self._note(shard, answer())
            if not all(self._is_safe[shard] for shard in unsafe):
                deadline.check()

    def _lease(self, workers: tuple[int, ...] | None, deadline: Deadline, shard: int, wait_s: float) -> bool:
        """Adds what the shard offers to `_waiting`, and returns whether there was any."""
        self._tell_others(shard, deadline)
        self._leasing = shard
        try:
            lease = functools.partial(self._shards[shard].once(deadline).lease, self._claim(shard))
            leased, chunks = self._ask(shard, lease, workers, wait_s)
            self._is_safe[shard] = self._note(shard, leased)
            self._waiting += chunks
        finally:
            self._leasing = None
        return bool(chunks)

    def _ask(
        self, shard: int, call: Callable[[Ask, float], Leased], workers: tuple[int, ...] | None, wait_s: float
    ) -> tuple[Leased, list[Chunk]]:
        """The call's answer and its chunks. The shard sends none that is in a mapped ring, or was peeked."""
        ring, chunks = self._rings.get(shard), []
        copies = {(c.worker, c.seq): c for c in self._peeked.get(shard, ()) if not isinstance(c, RingChunk)}
        leased = call(Ask(workers, ring.memory.handle if ring else None, (*copies,)), wait_s)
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
            self._rings[shard] = Ring.attach(leased.ring, self._layout, self._node, writable=False)
        return leased, chunks

    def _note(self, shard: int, leased: Leased) -> bool:
        """Forgets the acknowledgements that the answer's floors cover. Returns whether all are safe."""
        with self._lock:
            floors = self._floors[shard]
            floors |= {worker: max(floor, floors.get(worker, 0)) for worker, floor in leased.floors.items()}
            self._acks[shard] = {(worker, seq) for worker, seq in self._acks[shard] if seq >= floors[worker]}
        return leased.is_safe

    def _claim(self, shard: int, *, aside: bool = False) -> Claim:
        """What it holds and has acknowledged. `aside`: from another thread, while `next` may be waiting."""
        with self._lock:
            complete = not (aside and self._leasing == shard)  # read before `_waiting`, which is set first
            held = [*self._handed, *chunk_ids(self._waiting)]
            own = tuple((worker, seq) for worker, seq in held if worker % len(self._shards) == shard)
            acks, floors, serial = (*self._acks[shard],), (*self._floors[shard].items(),), next(self._serials)
            return Claim(self._name, own, acks, self._acked_version, serial, complete, floors)
