"""Tracks which windows of a worker's ring are complete, and so may be sampled."""

from __future__ import annotations

import collections

import numpy as np

from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.layout import Layout
from stepstream_proto.windows import WindowRule, complete_before, steps_to_start


class Windows:
    """Counts the complete windows in each slot, as chunks arrive. The arguments are a `WindowRule`'s.

    For each lane it keeps one number, the step before which its windows are complete.
    """

    def __init__(self, layout: Layout, n_slots: int, length: int, period: int, *, cut: bool) -> None:
        self._layout, self.rule = layout, WindowRule(length, period, cut)
        self._ends_matter = cut and length > 1
        self.period = period
        self.per_lane = -(-layout.spec.unroll // period)
        self.per_slot = layout.spec.envs * self.per_lane
        self.total = 0
        self._counts = [0] * n_slots
        self._waiting: dict[int, collections.deque[tuple[int, int]]] = {}  # (slot, seq) with windows to come
        self._bounds: dict[int, Array] = {}
        self._all = np.array([self.per_lane])

    def add(self, slot: int, chunk: Chunk) -> list[tuple[int, Array]]:
        """Each slot that gained windows, with how many of them each lane now has."""
        spec = self._layout.spec
        if self.rule.length == self.period == 1:  # the usual case: all of a chunk's windows are complete
            self.total += spec.chunk_steps - self._counts[slot]
            self._counts[slot] = spec.chunk_steps
            return [(slot, self._all)]
        waiting = self._waiting.setdefault(chunk.worker, collections.deque())
        if waiting and waiting[-1][1] != chunk.seq - 1:
            waiting.clear()  # no window spans a gap
        if not waiting:
            self._bounds[chunk.worker] = np.zeros(spec.envs if self._ends_matter else 1, np.int64)
        elif waiting[0][0] == slot:
            waiting.popleft()
        waiting.append((slot, chunk.seq))
        bound = self._advance(self._bounds[chunk.worker], chunk)

        gained = []
        for at, seq in waiting:
            first = seq * spec.unroll
            room = np.minimum(bound - first, spec.unroll) - steps_to_start(first, self.period)
            counts = np.maximum(-(-room // self.period), 0)
            count = int(counts.sum()) * (spec.envs // len(counts))
            if count != (0 if at == slot else self._counts[at]):
                gained.append((at, counts))
            self.total += count - self._counts[at]
            self._counts[at] = count
        while waiting and (waiting[0][1] + 1) * spec.unroll <= bound.min():
            waiting.popleft()
        return gained

    def remove(self, slot: int, worker: int) -> None:
        """Forgets the worker's oldest chunk, which is in that slot."""
        self.total -= self._counts[slot]
        self._counts[slot] = 0
        if (waiting := self._waiting.get(worker)) and waiting[0][0] == slot:
            waiting.popleft()

    def _advance(self, bound: Array, chunk: Chunk) -> Array:
        """Moves each lane's `bound` past the windows that the chunk completes."""
        unroll, after_end = self._layout.spec.unroll, np.zeros_like(bound)
        first = chunk.seq * unroll
        if self._ends_matter:
            tail = max(0, unroll - self.rule.length + 1)  # earlier windows are complete without an end
            before = chunk.sections["ends_before"][tail:]
            lanes = self._layout.ends.columns.lane.read(chunk.sections)[before[0] :]
            np.maximum.at(after_end, lanes, np.repeat(np.arange(tail, unroll), np.diff(before)) + first + 1)
        np.maximum(bound, complete_before(self.rule, first + unroll, after_end), out=bound)
        return bound
