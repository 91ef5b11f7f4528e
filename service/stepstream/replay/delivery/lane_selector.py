"""The Selectors of added episodes. In one lane of whole episodes, the complete windows are a range."""

from __future__ import annotations

import numpy as np

from stepstream.replay.sampling.priorities import PrioritizedSelector
from stepstream.replay.sampling.selectors import RingSelector
from stepstream_proto.codec import Array
from stepstream_proto.roles import Selection


class LaneSelector(RingSelector):
    """The uniform Selector of an AddedLane. Window `w` starts at the place `w * period`.

    The lane's chunks are filled in place, so it calls `hold` and never `add`.
    """

    _complete = range(0)

    @property
    def mass(self) -> float:
        return len(self._complete)

    def hold(self, places: range) -> None:
        """Takes note that the lane now holds those steps."""
        length, period = self._settings.length_of(self._kind) or 1, self._rule.period
        self._complete = range(-(-places.start // period), max(places.stop - length + period, 0) // period)

    def select(self, randoms: Array) -> Selection:
        windows = self._complete.start + (randoms * len(self._complete)).astype(np.int64)
        write, t = np.divmod(windows * self._rule.period, self._spec.unroll)
        slot = write % self._ring.n_slots
        return Selection(np.stack([slot, np.zeros_like(t), t, self._seqs[slot]], axis=1))


class PrioritizedLaneSelector(PrioritizedSelector, LaneSelector):
    """The Selector of an AddedLane by priority. It saves a priority for each window, not each slot."""

    def hold(self, places: range) -> None:
        old = self._complete
        super().hold(places)
        new = self._complete
        self._tree.set(self._leaves(range(old.start, min(old.stop, new.start))), np.float32(0))
        self._note_newest((places.stop - 1) // self._spec.unroll % self._ring.n_slots)
        self._tree.set(self._leaves(range(max(old.stop, new.start), new.stop)), np.float32(-self.default))

    def save(self, slots: Array) -> Array:
        return self._tree.leaves.take(self._leaves(self._complete))

    def restore(self, slots: Array, saved: Array) -> None:
        self._tree.set(self._leaves(self._complete), saved[len(saved) - len(self._complete) :])

    def _leaves(self, windows: range) -> Array:
        return np.arange(windows.start, windows.stop) % self._by_slot.size
