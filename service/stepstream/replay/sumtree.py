"""A 16-way tree over priorities, for drawing in proportion to them.

A node is always recomputed from its children, never adjusted, so sums cannot drift. A leaf is one float32:
0 is not sampleable, a positive one was set by a learner, and a negative one still has its default, whose
size is the priority.
"""

from __future__ import annotations

import itertools

import numpy as np

from stepstream.replay.native import inlined, kernel
from stepstream_proto.codec import Array

_FAN = 16
TINY = float(np.float32(1e-30))
"""Stands for a priority of 0: drawn only if nothing else can be."""


class SumTree:
    def __init__(self, size: int) -> None:
        widths = [-(-size // _FAN)]
        while widths[-1] > 1:
            widths.append(-(-widths[-1] // _FAN))
        self.leaves = np.zeros(widths[0] * _FAN, np.float32)
        # Where each level of nodes begins, lowest first. Levels are padded to whole families.
        self._levels = np.array([0, *itertools.accumulate(-(-w // _FAN) * _FAN for w in widths)], np.int64)
        self._sums = np.zeros(self._levels[-1], np.float64)
        self._lows = np.full(self._levels[-1], np.inf, np.float32)
        self._highs = np.zeros(self._levels[-1], np.float32)
        self._root = int(self._levels[-2])

    @property
    def total(self) -> float:
        return float(self._sums[self._root])

    @property
    def lowest(self) -> float:
        """Among priorities above TINY; infinite if there is none."""
        return float(self._lows[self._root])

    @property
    def highest(self) -> float:
        """Among those that a learner set; 0 if there is none."""
        return float(self._highs[self._root])

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.leaves, self._sums, self._lows, self._highs))

    def refresh_range(self, start: int, stop: int) -> None:
        """Call after changing `leaves[start:stop]`."""
        parents = np.arange(start // _FAN, -(-stop // _FAN))
        _refresh(self.leaves, self._sums, self._lows, self._highs, self._levels, parents)

    def set(self, indices: Array, values: Array) -> None:
        """Of several values for one index, the last holds."""
        self.leaves[indices] = values
        _refresh(self.leaves, self._sums, self._lows, self._highs, self._levels, np.sort(indices) // _FAN)

    def find(self, fractions: Array) -> Array:
        """The leaf at each fraction of the total: never one of 0, while the total is above 0."""
        return _find(self.leaves, self._sums, self._levels, fractions * self.total)


@kernel
def _refresh(leaves: Array, sums: Array, lows: Array, highs: Array, levels: Array, nodes: Array) -> None:
    """Recomputes `nodes` of the lowest level, which are sorted, and all above them. Overwrites `nodes`."""
    count = len(nodes)
    for level in range(len(levels) - 1):
        kept, previous = 0, -1
        for i in range(count):
            node = nodes[i]
            if node == previous:
                continue
            previous, total, low, high = node, 0.0, np.float32(np.inf), np.float32(0)
            if level == 0:
                for child in range(np.uint64(node * _FAN), np.uint64(node * _FAN + _FAN)):
                    size = abs(leaves[child])
                    total += size
                    low, high = min(low, size if size > TINY else low), max(high, leaves[child])
            else:
                first = levels[level - 1] + node * _FAN
                for child in range(np.uint64(first), np.uint64(first + _FAN)):
                    total += sums[child]
                    low, high = min(low, lows[child]), max(high, highs[child])
            at = levels[level] + node
            sums[at], lows[at], highs[at] = total, low, high
            nodes[kept] = node // _FAN
            kept += 1
        count = kept


@inlined
def _descend(values: Array, first: int, target: float) -> tuple[int, float]:
    """The child that `target` falls in, and how far into it. Without branches, so that misses overlap."""
    through, passed, child = 0.0, 0.0, 0
    for k in range(_FAN):
        through += abs(values[np.uint64(first + k)])
        beyond = through <= target
        child += beyond
        passed = through if beyond else passed
    if child < _FAN:
        return child, target - passed
    child = _FAN - 1  # rounding took the target past the end
    while child and values[first + child] == 0:
        child -= 1
    return child, np.inf


@kernel
def _find(leaves: Array, sums: Array, levels: Array, targets: Array) -> Array:
    nodes = np.zeros(len(targets), np.int64)
    for level in range(len(levels) - 3, -1, -1):
        for i in range(len(targets)):
            child, targets[i] = _descend(sums, levels[level] + nodes[i] * _FAN, targets[i])
            nodes[i] = nodes[i] * _FAN + child
    for i in range(len(targets)):
        nodes[i] = nodes[i] * _FAN + _descend(leaves, nodes[i] * _FAN, targets[i])[0]
    return nodes
