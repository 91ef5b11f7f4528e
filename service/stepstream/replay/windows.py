"""Tracks which windows of a worker's ring are complete, and so may be sampled."""

from __future__ import annotations

import collections

import numpy as np

from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.layout import Layout


class Windows:
    """Windows of `length` steps, one starting every `period` steps of a lane.

    With `cut`, an episode's end completes a window early. In each lane the complete windows are those that
    start before some step, so one number a lane says which they are.
    """

    def __init__(self, layout: Layout, n_slots: int, length: int, period: int, *, cut: bool) -> None:
        self._layout, self._length, self._cut = layout, length, cut
        self.period = period
        self.per_lane = -(-layout.spec.unroll // period)
        self.total = 0
        self._counts = [0] * n_slots
        self._waiting: dict[int, collections.deque[tuple[int, int]]] = {}  # (slot, seq) with windows to come
        self._bounds: dict[int, Array] = {}
        self._all = np.array([self.per_lane])

    def first_start(self, seq: int) -> int:
        return -(seq * self._layout.spec.unroll) % self.period

    def drop(self, slot: int) -> None:
        self.total -= self._counts[slot]
        self._counts[slot] = 0

    def add(self, slot: int, chunk: Chunk) -> list[tuple[int, Array]]:
        """Each slot that gained windows, with how many of them each lane now has."""
        spec = self._layout.spec
        if self._length == self.period == 1:  # the usual case, in which a chunk's windows are all complete
            self.total += spec.chunk_steps - self._counts[slot]
            self._counts[slot] = spec.chunk_steps
            return [(slot, self._all)]
        waiting = self._waiting.setdefault(chunk.worker, collections.deque())
        if waiting and waiting[-1][1] != chunk.seq - 1:
            waiting.clear()  # no window spans a gap
        if not waiting:
            self._bounds[chunk.worker] = np.zeros(
                spec.envs if self._cut and self._length > 1 else 1, np.int64
            )
        elif waiting[0][0] == slot:
            waiting.popleft()
        waiting.append((slot, chunk.seq))
        bound = self._advance(self._bounds[chunk.worker], chunk)

        gained = []
        for at, seq in waiting:
            room = np.minimum(bound - seq * spec.unroll, spec.unroll) - self.first_start(seq)
            counts = np.maximum(-(-room // self.period), 0)
            count = int(counts.sum()) * (spec.envs // len(counts))
            if count != (0 if at == slot else self._counts[at]):
                gained.append((at, counts))
            self.total += count - self._counts[at]
            self._counts[at] = count
        while waiting and (waiting[0][1] + 1) * spec.unroll <= bound.min():
            waiting.popleft()
        return gained

    def _advance(self, bound: Array, chunk: Chunk) -> Array:
        unroll = self._layout.spec.unroll
        np.maximum(bound, (chunk.seq + 1) * unroll - self._length + 1, out=bound)
        if self._cut and self._length > 1:
            tail = max(0, unroll - self._length + 1)
            before = chunk.sections["ends_before"][tail:]
            lanes = self._layout.ends.columns.lane.read(chunk.sections)[before[0] :]
            np.maximum.at(
                bound, lanes, np.repeat(np.arange(tail, unroll), np.diff(before)) + chunk.seq * unroll + 1
            )
        return bound
