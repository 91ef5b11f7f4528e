"""One buffer shard, as a learner samples from it."""

from __future__ import annotations

import collections
import math
import threading
import time
from collections.abc import Callable

import numpy as np

from stepstream.control.shard.buffer_server import AddedClient, BufferClient
from stepstream.replay.sampling.blocks import Block
from stepstream.replay.sampling.draws import Drawn, Feedback, Request, ShardStatus
from stepstream.replay.sampling.packed_rows import unpack
from stepstream.replay.sampling.reader import Reader, fill
from stepstream.replay.sampling.selectors import reader_of
from stepstream.replay.settings import RowKind, ShardSettings
from stepstream.replay.store.ring import Ring, RingHandle
from stepstream.rpc.calls import Unavailable
from stepstream.support.waiting import Deadline
from stepstream_proto.codec import Array
from stepstream_proto.layout import Layout

_PENDING_UPDATES = 1 << 22
_STATUS_S = 0.02
"""Rows are shared out among shards by statuses that may be this old."""


class RemoteBuffer:
    """What a learner knows of one shard, and has yet to tell it.

    On the shard's node it maps the ring, and copies rows straight from there. Each call is started by one
    method and waited for by the function that this returns, so that all shards can be asked at once.
    `ring` is the shard's own, if that is in this process.
    """

    def __init__(
        self,
        shard: BufferClient,
        settings: ShardSettings,
        layout: Layout,
        node: str,
        ring: Ring | None = None,
    ) -> None:
        self._shard, self.settings, self._layout, self._node = shard, settings, layout, node
        self.is_uniform = settings.alpha is None and not isinstance(shard, AddedClient)
        """Whether its ring alone says what can be drawn, and how likely each row is."""
        self.status, self.is_away = ShardStatus(0, running=len(settings.all_slots)), True
        """Its last status. It is away until it has given one, and again once a call has failed."""
        self.heard_at, self.unanswered_since = -math.inf, math.inf
        self.highest_elsewhere = self._owed = 0.0
        self.sent_share = 1.0
        """The bytes that its last rows took on their way here, as a share of their own."""
        self.dropped_updates = self._n_updates = self.unreported = 0
        self._unconfirmed_updates = 0
        """Those sent since it last answered. A frozen shard applies them if it thaws, and not if it dies."""
        self._mapped: tuple[RingHandle | None, dict[RowKind, Reader]] = None, self._readers(ring)
        self._lock = threading.Lock()  # never held across a call
        self._updates: collections.deque[tuple[Array, Array]] = collections.deque()

    @property
    def is_mapped(self) -> bool:
        return bool(self._mapped[1])

    @property
    def is_out_of_date(self) -> bool:
        """Whether its masses are old, or leave out priority updates. A full uniform shard's stay the same."""
        if self.is_away or self._n_updates or self._unconfirmed_updates:
            return True
        capacity = self.settings.chunk_steps * sum(self.settings.running_slots(self.status.running))
        return time.monotonic() - self.heard_at > _STATUS_S and not (
            self.is_uniform and self.status.size == capacity
        )

    def update(self, ids: Array, priorities: Array) -> None:
        """Keeps them for the next call. Past a limit, the oldest are dropped and counted."""
        with self._lock:
            self._updates.append((ids, priorities))
            self._n_updates += len(ids)
            while self._n_updates > _PENDING_UPDATES and len(self._updates) > 1:
                dropped = len(self._updates.popleft()[0])
                self._n_updates -= dropped
                self.dropped_updates += dropped

    def ask(self, request: Request | None, deadline: Deadline) -> Callable[[], Drawn]:
        """Reports what is pending, and asks for rows or only for the status. One that is away gives none."""
        with self._lock:
            updates, sampled = self._updates, self.unreported
            self._unconfirmed_updates += self._n_updates
            self._updates, self._n_updates, self.unreported = collections.deque(), 0, 0
            self.unanswered_since = min(self.unanswered_since, time.monotonic())
        ids, priorities = map(np.concatenate, zip(*updates, strict=True)) if updates else (None, None)
        feedback = Feedback(sampled, ids, priorities, self.highest_elsewhere)
        answer = self._shard.once(deadline).draw.send(request, feedback)

        def drawn() -> Drawn:
            try:
                found = answer()
                self._see(found.status)
            except Unavailable:
                with self._lock:
                    self.is_away, found = True, Drawn(self.status)
                    self.unreported += sampled
                    self.dropped_updates += self._unconfirmed_updates
            self._unconfirmed_updates = 0
            return found

        return drawn

    def share_of(self, steps: int) -> int:
        """Its limiter's share: by workers and not by rows, or low priorities would starve it of inserts."""
        running = self.status.running
        with self._lock:
            due, self._owed = divmod(
                self._owed + steps * (len(self.settings.running_slots(running)) / running), 1
            )
        return int(due)

    def charge(self, steps: int, deadline: Deadline) -> Callable[[], bool]:
        """Asks the limiter to count `steps`. False: it has not, yet."""
        answer = self._shard.once(deadline).charge.send(steps, deadline.slice())

        def is_granted() -> bool:
            try:
                granted, status = answer()
            except Unavailable:
                self.is_away = True
                return False
            self._see(status)
            return granted

        return is_granted

    def read(self, block: Block, kind: RowKind, places: Array, randoms: Array, drawn: Drawn | None) -> Array:
        """Fills `places` with the shard's answer, or without one uniformly. Returns those left unfilled."""
        (ring, readers), unfilled = self._mapped, places
        if drawn is None:
            if reader := readers.get(kind):
                unfilled = fill(
                    places, randoms, reader.select_uniformly, lambda at, rows: reader.read(block, at, *rows)
                )
        elif drawn.packed:
            for packed in drawn.packed:
                unpack(packed, block, places)
                self.sent_share = packed.nbytes / (len(packed.places) * block.kind.row_bytes)
            unfilled = places[drawn.missing]
        elif drawn.selection is not None and readers and drawn.status.ring == ring:
            unfilled = readers[kind].read(block, places, *drawn.selection)
        with self._lock:
            self.unreported += (len(places) - len(unfilled)) * (block.kind.length or 1)
        return unfilled

    def _see(self, status: ShardStatus) -> None:
        with self._lock:
            if status.ring != self._mapped[0]:
                ring = Ring.attach(status.ring, self._layout, self._node, writable=False)
                self._mapped = status.ring, self._readers(ring)
            self.status, self.is_away = status, False
            self.heard_at, self.unanswered_since = time.monotonic(), math.inf

    def _readers(self, ring: Ring | None) -> dict[RowKind, Reader]:
        """A reader for each kind of row, unless the ring is out of reach."""
        return (
            {kind: reader_of(ring, self.settings, kind) for kind in self.settings.row_kinds} if ring else {}
        )
