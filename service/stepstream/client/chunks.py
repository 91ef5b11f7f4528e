"""Whole chunks: each once from a queue, or following a buffer's live stream."""

from __future__ import annotations

import contextlib
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from stepstream.actors.peer import RETRY_S, Peer
from stepstream.replay.messages import Claim, Leased, Name, Unavailable
from stepstream.waiting import SLICE_S, Deadline
from stepstream_proto import tree
from stepstream_proto.chunk import Chunk
from stepstream_proto.layout import Layout
from stepstream_proto.records import Rollout, StepBatch
from stepstream_proto.tree import Tree

T = TypeVar("T")
_TURN_S = 0.02
"""How long to wait at one of several shards, once none had anything."""
_LEAVE_S = 3.0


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


def side_by_side(batches: Sequence[StepBatch]) -> Rollout:
    def join(axis: int, trees: list[Tree]) -> Tree:
        return tree.map_leaves(lambda *parts: np.concatenate(parts, axis=axis), *trees)

    return Rollout(join(1, [b.transitions() for b in batches]), join(0, [b.first_state for b in batches]))


class Follower:
    """Holds nothing up. Where it falls behind a worker's ring, it skips to the newest chunk."""

    def __init__(self, shards: Sequence[Peer], workers: int, layout: Layout) -> None:
        self._shards, self._layout, self._order = shards, layout, list(range(len(shards)))
        self._cursors = [dict.fromkeys(range(shard, workers, len(shards)), 0) for shard in self._order]

    def next(self, deadline: Deadline) -> Chunk:
        def ask(shard: int, wait_s: float) -> Chunk | None:
            cursors = self._cursors[shard]
            encoded = self._shards[shard].attempt("follow", cursors, wait_s, deadline=deadline)
            if encoded is None:
                return None
            chunk = Chunk.decode(encoded, self._layout)
            del cursors[chunk.worker]
            cursors[chunk.worker] = chunk.seq + 1
            return chunk

        return _from_any(ask, self._order, deadline)


@dataclass
class _Account:
    """What a learner must be able to tell one shard again, should the shard restart."""

    waiting: list[Chunk] = field(default_factory=list)
    """Leased, but not yet handed to the learner."""
    handed: list[Name] = field(default_factory=list)
    acks: set[Name] = field(default_factory=set)
    """Kept until the chunk's worker has heard of them."""
    seen: dict[int, int] = field(default_factory=dict)
    untold: bool = False


class QueueReader:
    """Asking for more acknowledges what was handed out last, before anything new is handed out.

    `version` gives the newest weights that this learner has published.
    """

    def __init__(self, shards: Sequence[Peer], layout: Layout, version: Callable[[], int]) -> None:
        self._shards, self._layout, self._version = shards, layout, version
        self._name, self._serials = secrets.token_hex(8), itertools.count()
        self._accounts = [_Account() for _ in shards]
        self._order = list(range(len(shards)))
        self._lock, self._reading = threading.Lock(), threading.Lock()
        self._acked_version = 0

    def next(self, build: Callable[[list[Chunk]], T], deadline: Deadline, *, from_each: bool) -> T:
        """`build` gets one chunk, or one of every worker. If it raises or is interrupted, none is lost."""
        with self._reading:
            self._acknowledge()
            try:
                chunks = self._lease_all(deadline) if from_each else self._lease_one(deadline)
                built = build(chunks)
                with self._lock:
                    for account in self._accounts:
                        account.handed = [(chunk.worker, chunk.seq) for chunk in account.waiting]
                        account.seen |= {w: max(seq, account.seen.get(w, 0)) for w, seq in account.handed}
                return built
            finally:
                for account in self._accounts:
                    account.waiting = []

    def keep_alive(self, deadline: Deadline) -> None:
        for shard in range(len(self._shards)):
            with contextlib.suppress(Unavailable):
                self._tell(shard, "hear", deadline, aside=True)

    def leave(self, *, acknowledge: bool) -> None:
        """What is not acknowledged goes to the next learner at once."""
        if acknowledge:
            self._acknowledge()
        deadline = Deadline(10, "the queue to take this learner's last acknowledgement")
        for shard, account in enumerate(self._accounts):
            account.handed = []
            self._shards[shard].call("leave", self._claim(shard, False), _LEAVE_S, deadline=deadline)

    def _acknowledge(self) -> None:
        with self._lock:
            for account in self._accounts:
                account.untold |= bool(account.handed)
                account.acks.update(account.handed)
                account.handed = []
            self._acked_version = self._version()

    def _lease_one(self, deadline: Deadline) -> list[Chunk]:
        first = self._order[0]
        self._tell_others(first, deadline)

        def ask(shard: int, wait_s: float) -> list[Chunk]:
            if shard != first:
                self._tell_others(shard, deadline)
            return self._lease(shard, False, wait_s, deadline)

        return _from_any(ask, self._order, deadline)

    def _lease_all(self, deadline: Deadline) -> list[Chunk]:
        """Always in the shards' order, so that two learners never each hold what the other waits for."""
        self._tell_others(0, deadline)
        chunks = []
        for shard in range(len(self._shards)):
            chunks += _from_any(lambda s, wait_s: self._lease(s, True, wait_s, deadline), [shard], deadline)
        return sorted(chunks, key=lambda chunk: chunk.worker)

    def _tell_others(self, asked: int, deadline: Deadline) -> None:
        for shard, account in enumerate(self._accounts):
            while account.untold and shard != asked:
                try:
                    self._tell(shard, "hear", deadline)
                    account.untold = False
                except Unavailable:
                    deadline.check()
                    time.sleep(RETRY_S)

    def _lease(self, shard: int, from_each: bool, wait_s: float, deadline: Deadline) -> list[Chunk]:
        account = self._accounts[shard]
        leased = self._tell(shard, "lease", deadline, from_each, wait_s)
        account.untold = False
        account.waiting = [Chunk.decode(encoded, self._layout) for encoded in leased.chunks]
        return account.waiting

    def _tell(
        self, shard: int, method: str, deadline: Deadline, *args: object, aside: bool = False
    ) -> Leased:
        leased: Leased = self._shards[shard].attempt(
            method, self._claim(shard, aside), *args, deadline=deadline
        )
        with self._lock:
            account = self._accounts[shard]
            account.acks = {(worker, seq) for worker, seq in account.acks if seq >= leased.settled[worker]}
        return leased

    def _claim(self, shard: int, aside: bool) -> Claim:
        """`aside`: from another thread, while `next` may be waiting for a lease."""
        with self._lock:
            complete = not (aside and self._reading.locked())
            account = self._accounts[shard]
            holding = (*account.handed, *((chunk.worker, chunk.seq) for chunk in account.waiting))
            known = tuple(account.acks), dict(account.seen), self._acked_version
            return Claim(self._name, holding, *known, next(self._serials), complete)
