"""A shard's side of the delivery protocol: each worker's chunks once and in order, and a ledger of them."""

from __future__ import annotations

import itertools
import logging
import math
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepstream.errors import ConfigError
from stepstream.replay.episodes import join
from stepstream.replay.leases import Leases
from stepstream.replay.limiter import Limiter
from stepstream.replay.messages import (
    NO_LIMIT,
    Census,
    Claim,
    Credit,
    Drawn,
    Joined,
    Leased,
    Notes,
    Position,
    Reached,
    Request,
    Shape,
    Superseded,
    Unknown,
)
from stepstream.replay.settings import ShardSettings
from stepstream.replay.table import Table
from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.records import WORKER_SHIFT, Episodes
from stepstream_proto.spec import Spec

log = logging.getLogger("stepstream")


@dataclass
class Feed:
    """One worker's standing with the shard. Counts are in chunks, and `head == stored + lost`."""

    joined: bool = False
    incarnation: int = 0
    head: int = 0
    produced: int = 0
    stored: int = 0
    lost: int = 0
    limit: int = 0
    settled: int = 0


class Shard:
    """Never waits: a call that cannot go ahead says so, and the actor around it tries again."""

    def __init__(self, settings: ShardSettings, node: str = "", sharing: int = 1) -> None:
        self.settings = settings
        self.epoch = secrets.token_hex(6)
        self.feeds = {worker: Feed() for worker in settings.slots}
        self.leases = Leases(settings.slots, settings.lease_s)
        self.table: Table | None = None
        self.limiter: Limiter | None = None
        self.sampled = 0
        self._node, self._sharing = node if settings.shared_memory else None, sharing
        self._serial = itertools.count()

    def allocate(self, shape: Shape, *, prefill: bool = True) -> Table:
        if self.table is None:
            table = Table(self.settings, shape, self._node, self._sharing)
            if prefill and self.settings.prefill:
                self._prefill(table, self.settings.prefill)
            if ratio := self.settings.samples_per_insert:
                self.limiter = Limiter(ratio, table.spec.chunk_steps, len(self.feeds))
            self.table = table
        elif (self.table.spec, self.table.shape.state_bytes) != (
            Spec.from_data(shape.spec),
            shape.state_bytes,
        ):
            raise ConfigError(
                f"a worker makes {Spec.from_data(shape.spec)} with {shape.state_bytes} bytes of state, "
                f"but the replay holds {self.table.spec} with {self.table.shape.state_bytes}; "
                "the code must be the same"
            )
        return self.table

    # Workers

    def resume(self, worker: int, shape: Shape, incarnation: int, known: Reached) -> Joined:
        """For a worker that has just started. It shuts out the calls of the worker's earlier selves."""
        table, feed = self.allocate(shape), self.feeds[worker]
        table.ring.repair(worker)
        self._absorb(worker)
        reached = max(known.produced, self.leases.seen[worker] + 1)
        if not feed.joined and reached > feed.head:
            # Worker and shard both died. One more seq is skipped, so that no window leads into the new
            # episodes, and so that the chunk which the worker was making is not named twice.
            if self.settings.queue:
                table.clear(worker)
                feed.head = max(known.floor, self.leases.seen[worker] + 1)
                feed.stored, feed.lost = feed.head - known.lost, known.lost
                self.leases.restore(worker, reached + 1)
            self._lose(worker, reached + 1, "the worker and its shard both died")
        feed.joined, feed.incarnation, feed.produced = True, max(feed.incarnation + 1, incarnation), feed.head
        state = table.ring.state(worker)
        kept = range(self.leases.floors[worker], feed.head) if self.settings.queue else ()
        return Joined(
            feed.incarnation,
            self.credit(worker),
            table.ring.memory.handle,
            state if state is not None and state.seq == feed.head else None,
            tuple(self._must_have(worker, seq) for seq in kept),
        )

    def rejoin(self, worker: int, shape: Shape, position: Position) -> Joined:
        """For a worker that lost touch with the shard, which may have restarted."""
        table, feed, old = self.allocate(shape), self.feeds[worker], position.credit
        if position.incarnation < feed.incarnation:
            raise Superseded
        if not feed.joined and self.settings.queue:
            table.clear(worker)  # a checkpoint's chunks: the worker knows better which are still due
            feed.head, feed.stored, feed.lost = position.base, position.base - old.lost, old.lost
            self.leases.restore(worker, position.base, old.acked, old.learners)
            self.leases.min_version = max(self.leases.min_version, old.min_version)
        self._absorb(worker)
        state = position.state
        if position.base > feed.head:
            state = state and state._replace(streak=0)  # lost chunks do not count towards the policy lag
            self._lose(worker, position.base, "the shard died with them")
        feed.joined, feed.incarnation = True, position.incarnation
        self.put(worker, position.incarnation, position.chunks, position.base + len(position.chunks))
        if state is not None and state.seq == feed.head:
            table.ring.set_state(worker, state)
        return Joined(feed.incarnation, self.credit(worker), table.ring.memory.handle)

    def put(self, worker: int, incarnation: int, chunks: Iterable[Array], produced: int) -> Credit:
        """Takes these chunks, and any in shared memory. A chunk sent twice is stored once."""
        feed = self.check(worker, incarnation)
        assert self.table is not None
        self._absorb(worker)
        for encoded in chunks:
            chunk = Chunk.decode(encoded, self.table.layout)
            if chunk.worker != worker or chunk.seq > feed.head:
                raise ValueError(f"chunk {chunk.worker, chunk.seq} came where {worker, feed.head} was due")
            if chunk.seq == feed.head:
                self.table.ring.write(chunk)
                self._absorb(worker)
        feed.produced = max(feed.produced, produced)
        return self.credit(worker)

    def watch(self, worker: int, incarnation: int, last: Credit) -> Credit:
        """`last` is the newest credit that the worker has seen."""
        feed = self.check(worker, incarnation)
        if last.epoch == self.epoch:
            feed.settled = max(feed.settled, last.floor)
        return self.credit(worker)

    def check(self, worker: int, incarnation: int) -> Feed:
        feed = self.feeds[worker]
        if incarnation < feed.incarnation:
            raise Superseded
        if not feed.joined:
            raise Unknown
        return feed

    def credit(self, worker: int) -> Credit:
        feed, leases, settings = self.feeds[worker], self.leases, self.settings
        credit = Credit(self.epoch, next(self._serial), feed.head, feed.lost, NO_LIMIT)
        if settings.queue:
            depth, lag, floor = settings.slots[worker], settings.max_policy_lag, leases.floors[worker]
            return credit._replace(
                limit=floor + (depth if lag is None else min(depth, lag + 1)),
                floor=floor,
                acked=tuple(sorted(leases.acked[worker])),
                learners=leases.learners,
                min_version=leases.min_version,
            )
        if self.limiter is not None:
            feed.limit = max(feed.limit, feed.head + max(self.limiter.chunks_allowed(), self._filling()))
            return credit._replace(limit=feed.limit)
        return credit

    # Learners, in buffer mode

    def note(self, notes: Notes) -> Census:
        self.sampled += notes.sampled
        self.absorb_all()
        if self.table is not None and self.table.priorities is not None:
            if notes.highest_elsewhere is not None:
                self.table.priorities.highest_elsewhere = notes.highest_elsewhere
            if notes.keys is not None and notes.priorities is not None:
                self.table.priorities.update(notes.keys, notes.priorities)
        return self.census()

    def census(self) -> Census:
        table = self.table
        if table is None:
            return Census(self.epoch, None, None, 0, 0, 0, np.inf, 0, self.sampled)
        tree = table.priorities.tree if table.priorities else None
        extremes = (tree.lowest, tree.highest) if tree else (math.inf, 0.0)
        masses = table.mass(False), table.mass(True)
        return Census(
            self.epoch, table.ring.memory.handle, table.shape, self.size, *masses, *extremes, self.sampled
        )

    def draw(self, request: Request) -> Drawn:
        """Not granted while the shard is under `min_size`, or the limiter says to wait."""
        self.absorb_all()
        table, settings = self.table, self.settings
        # With several shards, the learner holds their sum against min_size.
        if (
            table is None
            or not table.mass(request.sequences)
            or (settings.shards == 1 and self.size < settings.min_size)
        ):
            return Drawn(self.census(), granted=False)
        length = settings.sequence_length if request.sequences else None
        if request.charge:
            steps = request.n * (length or 1) if request.steps is None else request.steps
            if self.limiter is not None and not self.limiter.take(steps):
                return Drawn(self.census(), granted=False)
            self.sampled += steps
        if not request.gather:
            rows, priorities = table.priorities.draw(request.n) if table.priorities else (None, None)
            return Drawn(self.census(), granted=True, rows=rows, priorities=priorities)
        reader = table.reader(request.sequences)
        block = reader.kind.block(request.n)
        draw = table.priorities.draw if table.priorities else reader.draw_uniform
        missing = reader.fill(block, np.arange(request.n), draw)
        return Drawn(self.census(), granted=True, buffer=block.buffer, missing=missing)

    def follow(self, cursors: Mapping[int, int]) -> Array | None:
        """The next chunk of the first worker in `cursors` that has one; its newest if that one is gone."""
        self.absorb_all()
        for worker, seq in cursors.items():
            head = self.feeds[worker].head
            if self.table is not None and seq < head:
                for wanted in (seq, head - 1):
                    if (encoded := self.table.encoded(worker, wanted)) is not None:
                        return encoded
        return None

    # Learners, in queue mode

    def hear(self, claim: Claim) -> Leased:
        self.leases.hear(claim)
        return Leased({worker: feed.settled for worker, feed in self.feeds.items()})

    def lease(self, claim: Claim, *, from_each: bool) -> tuple[Array, ...]:
        """For a claim that was heard: one chunk, or one of every worker, or none."""
        self.absorb_all()
        heads = {worker: feed.head for worker, feed in self.feeds.items() if feed.joined}
        return tuple(self._must_have(*name) for name in self.leases.take(claim, heads, from_each=from_each))

    # Reports

    @property
    def size(self) -> int:
        """Steps in the buffer, or in the queue and not yet acknowledged."""
        if self.table is None:
            return 0
        chunks, leases = self.table.held, self.leases
        if self.settings.queue:
            chunks = sum(
                max(0, f.head - leases.floors[w] - len(leases.acked[w])) for w, f in self.feeds.items()
            )
        return chunks * self.table.spec.chunk_steps

    def episodes(self, epoch: str, cursor: int) -> tuple[str, int, Episodes]:
        """The episodes since an earlier call, with the two arguments for the next."""
        self.absorb_all()
        if self.table is None:
            return self.epoch, 0, join(())
        found = self.table.episodes
        return self.epoch, found.count, found.since(cursor if epoch == self.epoch else found.count_at_start)

    def report(self) -> dict[str, Any]:
        """Numbers that add up over shards."""
        self.absorb_all()
        table, feeds = self.table, self.feeds.values()
        steps = table.spec.chunk_steps if table else 0
        return_sum, lanes = table.episodes.latest_totals() if table else (0.0, 0)
        return {
            "steps_produced": steps * sum(feed.produced for feed in feeds),
            "steps_stored": steps * sum(feed.stored for feed in feeds),
            "steps_in_flight": steps * sum(feed.produced - feed.head for feed in feeds),
            "steps_lost": steps * sum(feed.lost for feed in feeds),
            "steps_sampled": self.sampled,
            "size": self.size,
            "replay_bytes": table.nbytes if table else 0,
            "episodes": table.episodes.count if table else 0,
            "stale_priority_updates": table.priorities.stale_updates if table and table.priorities else 0,
            "chunks_redelivered": self.leases.redelivered,
            "return_sum": return_sum,
            "lanes_finished": lanes,
        }

    def absorb_all(self) -> float:
        """Takes what workers have written to shared memory. Returns the largest part of a ring that was."""
        fullest = 0.0
        for worker in self.feeds:
            if self.table is not None and (backlog := self.table.ring.backlog(worker)):
                fullest = max(fullest, backlog / self.table.ring.slots[worker])
                self._absorb(worker)
        return fullest

    def _absorb(self, worker: int) -> None:
        assert self.table is not None
        feed = self.feeds[worker]
        for chunk in self.table.index(worker):
            self.table.episodes.add(chunk)
            feed.head, feed.stored = chunk.seq + 1, feed.stored + 1
            feed.produced = max(feed.produced, feed.head)
            if self.limiter is not None:
                self.limiter.inserted += self.table.spec.chunk_steps
        self.table.release(worker)

    def _lose(self, worker: int, head: int, reason: str) -> None:
        assert self.table is not None
        feed = self.feeds[worker]
        steps = (head - feed.head) * self.table.spec.chunk_steps
        log.warning(
            "lost %d steps of worker %d (chunks %d to %d): %s", steps, worker, feed.head, head - 1, reason
        )
        feed.lost, feed.head, feed.produced = feed.lost + head - feed.head, head, head

    def _filling(self) -> bool:
        """Sampling cannot begin yet, so the limiter must not hold inserts back."""
        assert self.table is not None
        sampleable = all(windows.total for windows in self.table.windows.values())
        return self.size < self.settings.min_size_share or not sampleable

    def _must_have(self, worker: int, seq: int) -> Array:
        encoded = None if self.table is None else self.table.encoded(worker, seq)
        assert encoded is not None, f"chunk {worker, seq} was overwritten before it was acknowledged"
        return encoded

    def _prefill(self, table: Table, path: str) -> None:
        from stepstream.datasets.prefill import prefill_chunks

        # Named from the middle of the key space, which live chunks never reach.
        base = (1 << WORKER_SHIFT - 1) // table.spec.chunk_steps
        base -= base % (table.spec.state_period or 1)
        for worker in self.feeds:
            for chunk in prefill_chunks(path, table.spec, self.settings.all_slots, worker):
                table.insert(Chunk(worker, base + chunk.seq, chunk.policy_version, chunk.sections))
