"""The uniform Selector of a replay shard, which the others extend."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import numpy as np

from stepstream.replay.sampling.blocks import BlockType
from stepstream.replay.settings import RowKind, ShardSettings
from stepstream.replay.store.ring import Ring
from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.roles import Selection, Selector
from stepstream_proto.windows import WindowRule, complete_before, steps_to_start

if TYPE_CHECKING:
    from stepstream.replay.sampling.reader import Reader


class RingSelector(Selector):
    """A Selector of a ring's transitions, or of its sequences, with what a shard reports and saves of it.

    Every complete window is equally likely. `seqs` is what the slots held when `add` was told of them; a
    worker may have written on.
    """

    window_bytes = 0.0
    stale_updates = 0
    """How many priorities came for windows that were no longer stored."""
    default = 1.0
    """The priority ** alpha of a new window."""
    highest_elsewhere = 0.0
    """The highest priority ** alpha that a learner has set on another shard."""

    def __init__(self, ring: Ring, seqs: Array, settings: ShardSettings, kind: RowKind) -> None:
        self._ring, self._seqs, self._settings, self._kind = ring, seqs, settings, kind
        self._spec, length = ring.layout.spec, settings.length_of(kind)
        period = self._spec.state_period if length else None
        self._rule = WindowRule(length or settings.n_step, period or 1, cut=not length)
        self._per_lane = -(-self._spec.unroll // self._rule.period)
        self._per_slot = self._spec.envs * self._per_lane
        self._counts, self._total = [0] * ring.n_slots, 0
        """The complete windows in each slot, and in all."""
        lanes = self._spec.envs if self._rule.cut and self._rule.length > 1 else 1
        self._bounds = {worker: np.zeros(lanes, np.int64) for worker in ring.slots}
        """The step before which a lane's windows are complete. One serves all if ends do not matter."""
        self._previous_slots = ring.next_slots.argsort()

    @functools.cached_property
    def reader(self) -> Reader:
        """Reads the windows that it selects, for packing."""
        return reader_of(self._ring, self._settings, self._kind, by_address=True)

    @property
    def nbytes(self) -> int:
        return int(self.window_bytes * self._ring.n_slots * self._per_slot)

    @property
    def extremes(self) -> tuple[float, float]:
        """The lowest priority ** alpha above 0, and the highest that a learner has set."""
        return math.inf, 0.0

    @property
    def mass(self) -> float:
        return self._total

    def add(self, slot: int, chunk: Chunk) -> None:
        self._count(slot, chunk)

    def select(self, randoms: Array) -> Selection:
        return self.reader.select_uniformly(randoms)

    def update(self, ids: Array, priorities: Array) -> None:
        raise ValueError("update_priorities needs replay.sampler=prioritized")

    def remove(self, slot: int) -> None:
        """Takes note that a ring's oldest chunk has gone, with none in its place."""
        self._set_count(slot, 0)

    def save(self, slots: Array) -> Array | None:
        """A copy of those slots' priorities, for a checkpoint."""
        return None

    def restore(self, slots: Array, saved: Array) -> None:
        """Gives the slots the last of the priorities that `save` returned."""

    def _count(self, slot: int, chunk: Chunk) -> list[tuple[int, Array]]:
        """The chunk's slot and each earlier one whose windows reach it, with each lane's complete ones."""
        unroll, (length, period, _) = self._spec.unroll, self._rule
        if length == period == 1:  # the usual case: all of a chunk's windows are complete
            self._set_count(slot, self._per_slot)
            return [(slot, np.array([unroll]))]
        bound, reached = self._advance(chunk), []
        for seq in range(chunk.seq, max((chunk.seq * unroll - length + 1) // unroll, 0) - 1, -1):
            if self._seqs[slot] != seq:  # no window spans a gap
                break
            room = np.minimum(bound - seq * unroll, unroll) - steps_to_start(seq * unroll, period)
            counts = np.maximum(-(-room // period), 0)
            self._set_count(slot, int(counts.sum()) * (self._spec.envs // len(counts)))
            reached.append((slot, counts))
            slot = self._previous_slots[slot]
        return reached

    def _set_count(self, slot: int, count: int) -> None:
        self._total += count - self._counts[slot]
        self._counts[slot] = count

    def _advance(self, chunk: Chunk) -> Array:
        """Moves the bounds of the chunk's lanes past the windows that it completes."""
        unroll, bound = self._spec.unroll, self._bounds[chunk.worker]
        first, after_end = chunk.seq * unroll, np.zeros_like(bound)
        if self._rule.cut:
            tail = max(0, unroll - self._rule.length + 1)  # earlier windows are complete without an end
            before = chunk.sections["ends_before"][tail:]
            lanes = self._ring.stored_layout.ends.columns.lane.read(chunk.sections)[before[0] :]
            np.maximum.at(after_end, lanes, np.repeat(np.arange(tail, unroll), np.diff(before)) + first + 1)
        # The first live chunk has a lower seq than the prefill before it.
        bound[:] = np.maximum(
            np.where(bound > first, 0, bound), complete_before(self._rule, first + unroll, after_end)
        )
        return bound


def reader_of(ring: Ring, settings: ShardSettings, kind: RowKind, *, by_address: bool = False) -> Reader:
    from stepstream.replay.sampling.reader import Reader  # loads Numba, which a queue never needs

    block_type = BlockType(ring.layout.spec, settings.length_of(kind), by_address=by_address)
    return Reader(ring, block_type, settings.n_step, settings.gamma)
