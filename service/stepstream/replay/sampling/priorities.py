"""Prioritized sampling: one priority for each window of a ring, addressed by its first step's id."""

from __future__ import annotations

import numpy as np

from stepstream.replay.sampling.by_id import locate
from stepstream.replay.sampling.selectors import RingSelector
from stepstream.replay.sampling.sumtree import TINY, SumTree
from stepstream.replay.settings import RowKind, ShardSettings
from stepstream.replay.store.ring import EMPTY, Ring
from stepstream.support.native import inlined, kernel
from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.roles import Selection
from stepstream_proto.step_ids import split_step_id
from stepstream_proto.windows import steps_to_start

_split_step_id, _steps_to_start = inlined(split_step_id), inlined(steps_to_start)
_MAX_PRIORITY = 1e30
_PAST_A_GAP = -2
"""For an id whose slot cannot be found by counting back, since its ring's seqs are not consecutive."""


def as_leaves(priorities: Array, alpha: float) -> Array:
    """A learner's priorities as a sum tree holds them."""
    with np.errstate(over="ignore"):
        return np.asarray(np.abs(priorities) ** alpha).clip(TINY, _MAX_PRIORITY)


def importance_weights(leaves: Array, lowest: float, beta: float) -> Array:
    """From rows' priorities ** alpha, scaled so that the least likely stored row would get 1."""
    return np.minimum(lowest / leaves.astype(np.float64), 1.0) ** beta


class PrioritizedSelector(RingSelector):
    """A window's chance is its priority ** alpha, which is a leaf of a sum tree.

    A new window gets the highest priority that a learner gave to any window still stored, so an outlier stops
    mattering once it is updated or overwritten.
    """

    window_bytes = 5.6  # a leaf, and its share of the nodes above it

    def __init__(self, ring: Ring, seqs: Array, settings: ShardSettings, kind: RowKind) -> None:
        super().__init__(ring, seqs, settings, kind)
        size = ring.n_slots * self._per_slot
        self._tree = SumTree(size)
        self._by_slot = self._tree.leaves[:size].reshape(ring.n_slots, self._spec.envs, -1)
        self._whole = np.zeros(ring.n_slots, np.int64)  # each slot's columns that are complete in all lanes
        self._rings = np.zeros((max(ring.slots) + 1, 3), np.int64)  # first slot, size, newest slot
        for worker, n_slots in ring.slots.items():
            self._rings[worker] = ring.first_slot[worker], n_slots, ring.first_slot[worker]

    @property
    def mass(self) -> float:
        return self._tree.total

    @property
    def extremes(self) -> tuple[float, float]:
        return self._tree.lowest, self._tree.highest

    def add(self, slot: int, chunk: Chunk) -> None:
        reached = self._count(slot, chunk)
        self._note_newest(slot)
        self._whole[slot] = reached[0][1].min()
        self._by_slot[slot, :, : self._whole[slot]] = -self.default
        self._by_slot[slot, :, self._whole[slot] :] = 0
        self._refresh(slot)
        for at, counts in reached:
            # A lane's complete windows are a prefix, so only a few columns differ from lane to lane.
            first, stop = self._whole[at], counts.max()
            if first < stop:
                is_new = (self._by_slot[at, :, first:stop] == 0) & (np.arange(first, stop) < counts[:, None])
                lanes, columns = np.nonzero(is_new)
                leaves = at * self._per_slot + lanes * self._per_lane + first + columns
                self._tree.set(leaves, np.float32(-self.default))
                self._whole[at] = counts.min()

    def remove(self, slot: int) -> None:
        super().remove(slot)
        self._by_slot[slot] = 0
        self._refresh(slot)

    def select(self, randoms: Array) -> Selection:
        leaves = self._tree.find(randoms if self.mass else randoms[:0])
        spec, rows = self._spec, np.empty((len(leaves), 4), np.int64)
        _rows(leaves, self._seqs, spec.envs, spec.unroll, self._per_lane, self._rule.period, rows)
        return Selection(rows, np.abs(self._tree.leaves[leaves]))

    def update(self, ids: Array, priorities: Array) -> None:
        if not np.isfinite(priorities).all():
            raise ValueError(f"a priority is {priorities[~np.isfinite(priorities)][0]}; each must be finite")
        leaves = self._find(np.array(ids))
        live = (leaves >= 0) & (self._tree.leaves[leaves] != 0)
        self.stale_updates += len(ids) - int(np.count_nonzero(live))
        self._tree.set(leaves[live], as_leaves(priorities[live], self._settings.alpha or 0))

    def save(self, slots: Array) -> Array:
        return self._by_slot.take(slots, axis=0)

    def restore(self, slots: Array, saved: Array) -> None:
        shape = self._by_slot.shape[1:]
        if saved.shape[1:] != shape or not np.isfinite(saved).all():
            raise ValueError(f"its priorities are not {shape} finite numbers for each chunk")
        for slot, values in zip(slots, saved[len(saved) - len(slots) :], strict=True):
            np.copyto(self._by_slot[slot], values, where=(self._by_slot[slot] != 0) & (values != 0))
            self._refresh(slot)

    def _note_newest(self, slot: int) -> None:
        """Takes note of its worker's newest slot, and works out the priority of the new windows there."""
        self._rings[self._ring.slot_workers[slot], 2] = slot
        if (highest := max(self._tree.highest, self.highest_elsewhere)) > TINY:
            self.default = highest

    def _refresh(self, slot: int) -> None:
        self._tree.refresh_range(slot * self._per_slot, (slot + 1) * self._per_slot)

    def _find(self, ids: Array) -> Array:
        """The leaf of each id, or -1."""
        spec, per_lane, period = self._spec, self._per_lane, self._rule.period
        leaves = np.full(len(ids), -1, np.int64)
        _leaves(ids, self._seqs, self._rings, spec.envs, spec.unroll, per_lane, period, leaves)
        if (rest := np.flatnonzero(leaves == _PAST_A_GAP)).size:
            slot, lane, t, _ = locate(self._ring, self._seqs, ids[rest]).T
            leaves[rest] = np.where(slot == EMPTY, -1, slot * self._per_slot + lane * per_lane + t // period)
        return leaves


@kernel
def _rows(
    leaves: Array, seqs: Array, envs: int, unroll: int, per_lane: int, period: int, rows: Array
) -> None:
    """Sets the row, (slot, lane, t, seq), of each leaf's first step."""
    for i in range(len(leaves)):
        line, j = divmod(leaves[i], per_lane)
        slot, lane = divmod(line, envs)
        t = _steps_to_start(seqs[slot] * unroll, period) + j * period
        rows[i, 0], rows[i, 1], rows[i, 2], rows[i, 3] = slot, lane, t, seqs[slot]


@kernel
def _leaves(
    ids: Array, seqs: Array, rings: Array, envs: int, unroll: int, per_lane: int, period: int, leaves: Array
) -> None:
    """Sets the leaf of each stored id, counting back from its worker's newest slot."""
    for i in range(len(ids)):
        worker, seq, lane, t = _split_step_id(ids[i], envs, unroll)
        if not 0 <= worker < len(rings) or rings[worker, 1] == 0 or _steps_to_start(seq * unroll + t, period):
            continue
        first, size, newest = rings[worker, 0], rings[worker, 1], rings[worker, 2]
        slot = first + (newest - first - (seqs[newest] - seq)) % size
        oldest = first + (newest - first + 1) % size
        if seqs[slot] == seq:
            leaves[i] = (slot * envs + lane) * per_lane + t // period
        elif seqs[newest] - seqs[oldest] != size - 1:
            leaves[i] = _PAST_A_GAP
