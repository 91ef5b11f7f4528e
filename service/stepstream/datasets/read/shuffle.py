"""The plan by which each of a dataset's windows is visited once an epoch, in bounded memory.

A *segment* is a few neighbouring row groups of one worker. An epoch shuffles the segments, and deals them
into *loads*, whose windows are shuffled together. The plan follows from the seed and the parts' sizes alone,
so any row of it can be reached without reading what comes before.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepstream.datasets.format.catalog import Stretch
from stepstream.datasets.read.groups import RowGroupReader
from stepstream.datasets.read.members import Member
from stepstream.datasets.read.step_buffer import Extent, Rows, place_bytes
from stepstream_proto.windows import complete_before, steps_to_start

BUFFER_BYTES = 256 << 20
_SEGMENTS_IN_LOAD = 4
_GROUPS_IN_LOAD = 256
"""The most row groups in a load, however small: each takes a millisecond, and a batch waits for all."""
_INDEX_BYTES = 8
"""The size of each window's entry in the shuffled order."""


class ShuffleOptions(NamedTuple):
    """The arguments of `Dataset.batches` that decide the order of rows."""

    seed: int
    shard: tuple[int, int]
    drop_last: bool
    buffer_bytes: int


class Segment(NamedTuple):
    """The windows that start in a few neighbouring row groups of one stretch."""

    stretch: Stretch
    starts: range
    """The steps at which its windows start, in every lane."""
    stop: int
    """The first step that none of them needs."""
    groups: int
    chosen: range
    """Which of those windows it has, counting them lane by lane."""

    @property
    def extent(self) -> Extent:
        lanes = np.arange(self.chosen[0] // len(self.starts), self.chosen[-1] // len(self.starts) + 1)
        return Extent(self.stretch, lanes, self.starts[0], self.stop)


class Shuffle:
    """One shard's share of a member's windows, epoch after epoch."""

    def __init__(self, member: Member, rows: Rows, options: ShuffleOptions) -> None:
        self.member, self.rows, self.options = member, rows, options
        self.groups, source = RowGroupReader(member.catalog), member.catalog.spec
        period = source.state_period if member.has_states(rows.spec, rows.windows.period) else None
        self.spec = dataclasses.replace(rows.spec, state_period=period)
        """The spec of what is loaded."""
        self._room = options.buffer_bytes // (place_bytes(self.spec) + _INDEX_BYTES)
        """The places that one load may take."""
        reaches = [(stretch, self._reach(stretch)) for stretch in member.catalog.stretches]
        self.segments = [segment for each in reaches for segment in self._cut(*each)]
        self.is_one_load = len(list(self._deal(self.segments))) <= 1
        if not self.is_one_load:
            self._room //= 2  # one is read while the next is loaded
            self.segments = [segment for each in reaches for segment in self._cut(*each)]
        total, (index, count) = sum(len(segment.chosen) for segment in self.segments), options.shard
        self.share = range(index * total // count, (index + 1) * total // count)
        """This shard's windows, among an epoch's."""
        if options.drop_last:
            self.share = self.share[: total // count]

    def loads(self, epoch: int, pass_number: int) -> Iterator[list[Segment]]:
        """The segments of each of an epoch's loads. Each `pass_number` gives the same rows in another order.

        Every shard finds the same order of segments, and takes its own stretch of it.
        """
        own, passed = [], 0
        for rank in np.random.default_rng([self.options.seed, epoch]).permutation(len(self.segments)):
            segment = self.segments[rank]
            if chosen := segment.chosen[max(0, self.share.start - passed) : max(0, self.share.stop - passed)]:
                own.append(segment._replace(chosen=chosen))
            passed += len(segment.chosen)
        if pass_number:
            own = [own[rank] for rank in np.random.default_rng([epoch, pass_number]).permutation(len(own))]
        return self._deal(own)

    def _deal(self, segments: list[Segment]) -> Iterator[list[Segment]]:
        load: list[Segment] = []
        places = groups = 0
        for segment in segments:
            places, groups = places + segment.extent.places(self.spec.depth), groups + segment.groups
            if load and (places > self._room or groups > _GROUPS_IN_LOAD):
                yield load
                load, places, groups = [], segment.extent.places(self.spec.depth), segment.groups
            load.append(segment)
        if load:
            yield load

    def _reach(self, stretch: Stretch) -> int:
        """How many steps a row may need, from its first on."""
        gamma, length = self.rows.goal_decay, self.rows.windows.length
        if not gamma:
            return length
        furthest = math.inf if gamma == 1 else 2 + math.log(2.0**-53) / math.log(gamma)  # of a 53-bit draw
        return max(length, int(min(furthest, self.groups.longest_episode(stretch))))

    def _cut(self, stretch: Stretch, reach: int) -> Iterator[Segment]:
        """The stretch's segments, in order."""
        windows, source, depth = self.rows.windows, self.groups.spec, self.spec.depth
        limit = int(complete_before(windows, stretch.stop, after_end=stretch.stop))  # a lane's end cuts too
        # A segment much shorter than its reach would mostly be read for its neighbours' sake.
        fitting, least = self._room // source.envs, 4 * (reach + depth)
        wanted = max(fitting // _SEGMENTS_IN_LOAD, min(least, max(reach, fitting - reach - depth)))
        start, groups = stretch.first_stacked(source.depth, depth), 0
        group_stops = (
            min(t + part.group_span, part.stop * source.unroll)
            for part in stretch.parts
            for t in range(part.seq * source.unroll, part.stop * source.unroll, part.group_span)
        )
        for edge in group_stops:
            groups, steps = groups + 1, edge - start
            is_full = steps >= wanted or (groups >= _GROUPS_IN_LOAD // _SEGMENTS_IN_LOAD and steps >= least)
            if steps > 0 and (is_full or edge == stretch.stop):
                if starts := range(
                    start + steps_to_start(start, windows.period), min(edge, limit), windows.period
                ):
                    stop = min(starts[-1] + reach, stretch.stop)
                    # Where all its lanes cannot be held that far, its groups are read again for each few.
                    lanes = (
                        max(1, self._room // (depth + stop - starts[0]))
                        if reach > self.groups.span
                        else source.envs
                    )
                    for lane in range(0, source.envs, lanes):
                        chosen = range(lane * len(starts), min(lane + lanes, source.envs) * len(starts))
                        yield Segment(stretch, starts, stop, groups, chosen)
                start, groups = edge, 0
