"""Visits each of a dataset's windows once an epoch, in a seeded order and in bounded memory.

A *segment* is a few neighbouring row groups of one worker. An epoch shuffles the segments, loads as many as
fit the buffer, and shuffles all their windows together.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stepstream.datasets.groups import Groups
from stepstream.datasets.tape import Tape, place_bytes
from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.spec import Spec

_SEGMENTS_IN_BUFFER = 8
_BLOCK_BYTES = 4 << 20
"""Rows are gathered about this many bytes at a time, and batches are views of that."""


class WindowRule(NamedTuple):
    """One starts every `period` steps of a lane and reaches over `length`. With `cut`, fewer will do."""

    length: int
    period: int
    cut: bool


@dataclass(frozen=True)
class Order:
    seed: int
    epochs: int | None
    shard: tuple[int, int]
    drop_last: bool
    buffer_bytes: int


class _Segment(NamedTuple):
    worker: int
    starts: range
    """The steps at which its windows start, in every lane."""
    chosen: range
    """Of those windows, counted lane by lane."""


class Shuffle:
    def __init__(self, groups: Groups, spec: Spec, windows: WindowRule, order: Order) -> None:
        self._groups, self._spec, self._windows, self._order = groups, spec, windows, order
        self._room = order.buffer_bytes // (place_bytes(groups) + 8)
        """In places, each with its entry in the shuffled order."""
        self._segments = [segment for worker in range(len(groups.lengths)) for segment in self._cut(worker)]
        total, (index, count) = sum(len(segment.chosen) for segment in self._segments), order.shard
        self.share = range(index * total // count, (index + 1) * total // count)
        """This shard's windows, among an epoch's."""
        if order.drop_last:
            self.share = self.share[: total // count]

    def batches(self, size: int, row_bytes: int, gather: Callable[[Tape, Array], Any]) -> Iterator[Any]:
        """Only the very last may be short: a batch runs on across loads and epochs."""
        block_rows, rest = size * max(1, _BLOCK_BYTES // (size * row_bytes)), None
        for load, rng in self._loads():
            tape, places = self._load(load)
            rng.shuffle(places)
            if rest is not None:
                missing = size - len(tree.leaves(rest)[0])
                rest = tree.map_leaves(
                    lambda *pair: np.concatenate(pair), rest, gather(tape, places[:missing])
                )
                if missing <= len(places):
                    yield rest
                    rest = None
                places = places[missing:]
            whole = len(places) - len(places) % size
            for start in range(0, whole, block_rows):
                yield from _split(gather(tape, places[start : min(start + block_rows, whole)]), size)
            if whole < len(places):
                rest = gather(tape, places[whole:])
            del tape, places  # or two would be held during the next load
        if rest is not None and not self._order.drop_last:
            yield rest

    def _cut(self, worker: int) -> Iterator[_Segment]:
        length, period, cut = self._windows
        limit = self._groups.lengths[worker] - (0 if cut else length - 1)
        # A segment much shorter than its windows would mostly be read for its neighbours' sake.
        wanted = max(
            self._room // _SEGMENTS_IN_BUFFER // self._spec.envs, min(length, self._room // self._spec.envs)
        )
        edges, start = self._groups.edges(worker), 0
        for stop in edges[1:]:
            if stop - start >= wanted or stop == edges[-1]:
                if starts := range(start + -start % period, min(stop, limit), period):
                    yield _Segment(worker, starts, range(len(starts) * self._spec.envs))
                start = stop

    def _loads(self) -> Iterator[tuple[list[_Segment], np.random.Generator]]:
        order = self._order
        for epoch in itertools.count() if order.epochs is None else range(order.epochs):
            # Every shard finds the same order of segments, and takes its own stretch of it.
            ranks = np.random.default_rng([order.seed, epoch]).permutation(len(self._segments))
            rng = np.random.default_rng([order.seed, epoch, 1 + order.shard[0]])
            load: list[_Segment] = []
            passed = used = 0
            for segment in (self._segments[rank] for rank in ranks):
                chosen = segment.chosen[max(0, self.share.start - passed) : max(0, self.share.stop - passed)]
                passed += len(segment.chosen)
                if chosen:
                    segment = segment._replace(chosen=chosen)
                    if load and used + self._places(segment) > self._room:
                        yield load, rng
                        load, used = [], 0
                    load.append(segment)
                    used += self._places(segment)
            if load:
                yield load, rng

    def _extent(self, segment: _Segment) -> tuple[range, int]:
        """The lanes to load, and the step to stop at."""
        each = len(segment.starts)
        stop = min(segment.starts[-1] + self._windows.length, self._groups.lengths[segment.worker])
        return range(segment.chosen[0] // each, segment.chosen[-1] // each + 1), stop

    def _places(self, segment: _Segment) -> int:
        lanes, stop = self._extent(segment)
        return len(lanes) * (self._spec.depth + stop - segment.starts[0])

    def _load(self, load: list[_Segment]) -> tuple[Tape, Array]:
        tape = Tape(self._groups, self._spec, sum(map(self._places, load)))
        places, filled = np.empty(sum(len(segment.chosen) for segment in load), np.int64), 0
        for segment in sorted(load, key=lambda segment: (segment.worker, segment.starts[0])):
            (lanes, stop), starts, count = self._extent(segment), segment.starts, len(segment.chosen)
            some = None if len(lanes) == self._spec.envs else np.array(lanes)
            first = tape.add(segment.worker, some, starts[0], stop)
            every = (first[:, None] + np.arange(len(starts)) * starts.step).reshape(-1)
            places[filled : filled + count] = every[segment.chosen[0] % len(starts) :][:count]
            filled += count
        return tape, places


def _split(block: Any, size: int) -> Iterator[Any]:
    leaves, structure = tree.flatten(block)
    build = structure.builder()
    cut = (leaf.reshape(len(leaf) // size, size, *leaf.shape[1:]) for leaf in leaves)
    return (build(iter(batch)) for batch in zip(*cut, strict=True))
