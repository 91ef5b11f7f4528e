"""Prioritized sampling: one priority for each window of a ring, addressed by key."""

from __future__ import annotations

import numpy as np

from stepstream.replay.native import kernel
from stepstream.replay.ring import Ring
from stepstream.replay.sumtree import TINY, SumTree
from stepstream.replay.windows import Windows
from stepstream_proto.codec import Array
from stepstream_proto.records import WORKER_SHIFT

_MAX = 1e30


class Priorities:
    """A new window gets the highest priority that a learner gave to any window still stored.

    So an outlier stops mattering once it is updated or overwritten. `seqs` is what each slot holds, as far
    as the shard has taken note.
    """

    def __init__(self, ring: Ring, seqs: Array, windows: Windows, alpha: float) -> None:
        self._ring, self._seqs, self._windows, self._alpha = ring, seqs, windows, alpha
        self._spec = ring.layout.spec
        self._per_slot = self._spec.envs * windows.per_lane
        self.tree = SumTree(ring.n_slots * self._per_slot)
        self.by_slot = self.tree.leaves[: ring.n_slots * self._per_slot].reshape(
            ring.n_slots, self._spec.envs, -1
        )
        self.default = 1.0
        self.highest_elsewhere = 0.0
        self.stale_updates = 0
        self._rings = np.zeros((max(ring.slots) + 1, 3), np.int64)  # first slot, size, newest slot
        for worker, size in ring.slots.items():
            self._rings[worker] = ring.first_slot[worker], size, ring.first_slot[worker]
        self._rng = np.random.default_rng()

    def add(self, slot: int, gained: list[tuple[int, Array]]) -> None:
        """`slot` has a new chunk; `gained` is from `Windows.add`."""
        if (highest := max(self.tree.highest, self.highest_elsewhere)) > TINY:
            self.default = highest
        self._rings[self._ring.slot_workers[slot], 2] = slot
        self.by_slot[slot] = 0
        for at, counts in gained:
            # A lane's complete windows are a prefix, so only a few columns differ from lane to lane.
            leaves, common, most = self.by_slot[at], int(counts.min()), int(counts.max())
            had = 0 if at == slot else int(np.count_nonzero(leaves.all(axis=0)))
            if at == slot:
                leaves[:, :common], had = -self.default, common
            ragged = leaves[:, had:most]
            ragged[(ragged == 0) & (np.arange(had, most) < counts[:, None])] = -self.default
        for at in {slot, *(at for at, _ in gained)}:
            self.refresh(at)

    def restore(self, slot: int, saved: Array) -> None:
        """Gives the slot's complete windows the priorities that a copy of `by_slot` had for them."""
        leaves = self.by_slot[slot]
        if saved.shape != leaves.shape or not np.isfinite(saved).all():
            raise ValueError(f"its priorities are not {leaves.shape} finite numbers for each chunk")
        np.copyto(leaves, saved, where=(leaves != 0) & (saved != 0))
        self.refresh(slot)

    def refresh(self, slot: int) -> None:
        self.tree.refresh_range(slot * self._per_slot, (slot + 1) * self._per_slot)

    def draw(self, n: int) -> tuple[Array, Array]:
        """Independent draws: their rows, and their priorities ** alpha."""
        leaves = self.tree.find(self._rng.random(n if self.tree.total > 0 else 0))
        spec, windows = self._spec, self._windows
        rows = _rows(leaves, self._seqs, spec.envs, spec.unroll, windows.per_lane, windows.period)
        return rows, np.abs(self.tree.leaves[leaves])

    def update(self, keys: Array, priorities: Array) -> None:
        """`keys` are int64. Those of windows that are no longer stored are ignored and counted."""
        if not np.isfinite(priorities).all():
            raise ValueError(f"a priority is {priorities[~np.isfinite(priorities)][0]}; each must be finite")
        spec, windows = self._spec, self._windows
        leaves = _leaves(
            np.array(keys), self._seqs, self._rings, spec.envs, spec.unroll, windows.per_lane, windows.period
        )
        live = (leaves >= 0) & (self.tree.leaves[leaves] != 0)
        self.stale_updates += len(keys) - int(np.count_nonzero(live))
        with np.errstate(over="ignore"):
            values = np.clip(np.abs(priorities[live]) ** self._alpha, TINY, _MAX)
        self.tree.set(leaves[live], values)


@kernel
def _rows(leaves: Array, seqs: Array, envs: int, unroll: int, per_lane: int, period: int) -> Array:
    rows = np.empty((len(leaves), 4), np.int64)
    for i in range(len(leaves)):
        line, j = divmod(leaves[i], per_lane)
        slot, lane = divmod(line, envs)
        t = -(seqs[slot] * unroll) % period + j * period
        rows[i, 0], rows[i, 1], rows[i, 2], rows[i, 3] = slot, lane, t, seqs[slot]
    return rows


@kernel
def _leaves(
    keys: Array, seqs: Array, rings: Array, envs: int, unroll: int, per_lane: int, period: int
) -> Array:
    """The leaf of each key, or -1."""
    leaves = np.full(len(keys), -1, np.int64)
    for i in range(len(keys)):
        worker = keys[i] >> WORKER_SHIFT & 0xFFFF
        line, t = divmod(keys[i] & (1 << WORKER_SHIFT) - 1, unroll)
        seq, lane = divmod(line, envs)
        if worker >= len(rings) or rings[worker, 1] == 0 or (seq * unroll + t) % period:
            continue
        first, size, newest = rings[worker, 0], rings[worker, 1], rings[worker, 2]
        slot = first + (newest - first - (seqs[newest] - seq)) % size
        oldest = first + (newest - first + 1) % size
        if seqs[slot] != seq and seqs[newest] - seqs[oldest] != size - 1:  # the ring's seqs have a gap
            for other in range(first, first + size):
                slot = other if seqs[other] == seq else slot
        if seqs[slot] == seq:
            leaves[i] = (slot * envs + lane) * per_lane + t // period
    return leaves
