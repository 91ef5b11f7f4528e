"""Steps loaded from a dataset, laid out in memory as a replay's ring is.

A *run* is some consecutive steps of one lane. The buffer holds runs end to end, as if they were a single
long chunk of a single lane, so replay's own `Reader` makes stacks, n-step returns and sequences from it. A
step's *place* is its index in that chunk. A run has `depth - 1` places before its first step, for the frames
that open it, and one after its last, for the frame that follows.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stepstream.datasets.format.catalog import Stretch
from stepstream.datasets.read.groups import RowGroup, RowGroupReader
from stepstream.replay.sampling.blocks import Block, BlockType
from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.layout import AGE_SHIFT, ENDED, MAX_AGE, RANK_SHIFT, Layout
from stepstream_proto.spec import ArraySpec, Spec
from stepstream_proto.stacks import opaque
from stepstream_proto.step_ids import as_keys, step_id
from stepstream_proto.tree import Tree

Read = Callable[[Block, Array, Array], None]
"""Writes to those rows of a block the windows that start at those places."""

_LAST = np.uint32(1 << 31)
"""Marks a run's last step, unless it ends an episode: windows stop there. Only an end has a rank there."""
_FIXED_BYTES = 25
"""Allowed for a place's marks, version, id and indexes. A change here changes every shuffle."""
_VERSION, _KEY = ArraySpec((), np.dtype(np.int32)), ArraySpec((2,), np.dtype(np.uint32))


class Extent(NamedTuple):
    """Steps `start` to `stop - 1` of some of a stretch's lanes."""

    stretch: Stretch
    lanes: Array
    start: int
    stop: int

    def places(self, depth: int) -> int:
        return len(self.lanes) * (depth + self.stop - self.start)


def place_bytes(spec: Spec) -> int:
    """The memory that a buffer takes for each place, not counting final frames."""
    dense = sum(
        leaf.nbytes for leaf in tree.leaves((spec.reward, spec.frame, spec.act, spec.info, spec.extras))
    )
    states = sum(leaf.nbytes for leaf in tree.leaves(spec.policy_state if spec.state_period else None))
    return _FIXED_BYTES + dense + states // (spec.state_period or 1)


class StepBuffer:
    """Room for that many `places`, of a dataset whose own spec is `source`. Threads may `add` at once.

    `spec` may stack otherwise, have other widths of number, and have other `info` and `extras`: those that
    the dataset lacks are zero. The policy's state is loaded only if `spec` has a `state_period`.
    """

    # What a Reader needs of a ring: here one slot, which is never overwritten.
    seqs = versions = next_slots = slot_workers = np.zeros(1, np.int64)
    slot_bytes = 0, 0

    def __init__(self, source: Spec, spec: Spec, places: int, first_worker: int = 0) -> None:
        self._source, self._spec, self._first_worker = source, spec, first_worker
        self._lock, self._used, self._n_ends = threading.Lock(), 0, 0
        # The version and the key lie in each step's record, so that a row costs no further cache miss.
        self.layout = layout = Layout(
            dataclasses.replace(
                spec, envs=1, unroll=places, state_period=None, extras=(spec.extras, _VERSION, _KEY)
            )
        )
        shapes = layout.fixed | layout.ends.shaped(places)  # pages cost nothing until they are written
        self.sections = {name: np.zeros((1, *s.shape), s.dtype) for name, s in shapes.items()}
        self._records = {name: self.sections[name][0, 0, spec.depth - 1 :] for name in layout.steps.sections}
        self._end_records = {name: self.sections[name][0] for name in layout.ends.sections}
        self.steps, self.ends = layout.steps.read(self._records), layout.ends.read(self._end_records)
        self.end_rows = self.sections["ends_before"][0]
        """At each place that ends an episode, its row in `ends`."""
        extras, self.version, self.keys = self.steps.extras
        self._frames = _by_source(source.frame, self.steps.frame)
        self._finals = _by_source(source.frame, self.ends.frame)
        self._values = _by_source(
            (source.act, source.info, source.extras), (self.steps.act, self.steps.info, extras)
        )
        self._state_leaves = _by_source(source.policy_state, spec.policy_state if spec.state_period else None)
        self._state_rows, self._n_states = np.zeros(places, np.int32), 0
        self._states = [[np.empty((0, *leaf.shape), leaf.dtype)] for _, leaf in self._state_leaves]

    def add(self, groups: RowGroupReader, extent: Extent, at: int | None = None) -> Array:
        """Loads those steps, from the place `at` or after the last. Returns each lane's first place."""
        (stretch, lanes, start, stop), source, depth = extent, self._source, self._spec.depth
        is_all = len(lanes) == source.envs and bool((np.diff(lanes) == 1).all())
        width, marks = depth + stop - start, self.steps.marks
        at = self._used if at is None else at
        own = slice(at, at + extent.places(depth))
        self._used = own.stop
        first = np.arange(own.start + depth - 1, own.stop, width)

        def put(array: Array, t: int, values: Array) -> None:
            at, runs = t - start + depth - 1, array[own].reshape(len(lanes), width, *array.shape[1:])
            values = opaque(values.astype(array.dtype, copy=False), 2)
            opaque(runs[:, at : at + values.shape[1]], 2)[...] = values if is_all else values[lanes]

        # The frame seen at step t is in row t - 1, or in the opening of a part that begins at t.
        earliest, opening = start, groups.opening(stretch, start) if depth <= source.depth else None
        if opening is None:
            earliest = max(stretch.start, start - depth)
            opening = groups.opening(stretch, earliest) if start - depth < earliest else None
        if opening is not None:
            count = min(source.depth, earliest - start + depth)
            for leaf, frames in self._frames:
                put(frames, earliest - count + 1, opening[leaf][:, -count:])
        for group in groups.between(stretch, earliest, stop):
            rows = _rows(group, earliest, stop)
            for leaf, frames in self._frames:
                put(frames, group.start + rows.start + 1, group.seen_next[leaf][:, rows])
            if group.stop > start:
                rows = _rows(group, start, stop)
                t = group.start + rows.start
                pairs = [
                    (marks, group.marks),
                    (self.steps.reward, group.reward),
                    (self.version, group.version),
                ]
                for array, values in pairs + [(array, group.values[leaf]) for leaf, array in self._values]:
                    put(array, t, values[:, rows])
                put(self.keys, t, self._keys_of(stretch, t, group.start + rows.stop))
                self._add_ends(group, rows, lanes, first + t - start)
                if self._states:
                    self._add_states(group, rows, lanes, first + t - start)

        last = first + stop - start - 1
        last = last[marks[last] & ENDED == 0]
        marks[last + 1] = np.minimum((marks[last] >> AGE_SHIFT) + 1, MAX_AGE) << AGE_SHIFT
        marks[last] |= _LAST
        return first

    def _keys_of(self, stretch: Stretch, start: int, stop: int) -> Array:
        """`uint32[envs, steps, 2]`: the keys of those steps."""
        shape = envs, unroll = self._source.envs, self._source.unroll
        seq, t = np.divmod(np.arange(start, stop), unroll)
        in_lane = step_id(self._first_worker + stretch.worker, seq, 0, t, *shape)
        return as_keys(in_lane + step_id(0, 0, np.arange(envs)[:, None], 0, *shape))

    def _add_ends(self, group: RowGroup, rows: slice, lanes: Array, first: Array) -> None:
        lane, t = np.divmod(np.flatnonzero(group.ended[lanes, rows]), rows.stop - rows.start)
        with self._lock:
            mine = slice(self._n_ends, self._n_ends + len(t))
            self._n_ends = mine.stop
        theirs = group.end_rows[lanes[lane], t + rows.start]
        self.end_rows[first[lane] + t] = np.arange(mine.start, mine.stop)
        self.ends.length[mine] = group.lengths.take(theirs)
        for leaf, frames in self._finals:
            finals = group.finals[leaf].take(theirs, axis=0).astype(frames.dtype, copy=False)
            opaque(frames[mine], 1)[...] = opaque(finals, 1)

    def _add_states(self, group: RowGroup, rows: slice, lanes: Array, first: Array) -> None:
        wanted = np.flatnonzero((group.state_steps >= rows.start) & (group.state_steps < rows.stop))
        places = (first[:, None] + group.state_steps[wanted] - rows.start).reshape(-1)
        with self._lock:
            self._state_rows[places] = self._n_states + np.arange(len(places))
            self._n_states += len(places)
            for pieces, (leaf, spec) in zip(self._states, self._state_leaves, strict=True):
                pieces.append(group.states[leaf][lanes[:, None], wanted].reshape(len(places), *spec.shape))

    def states(self, places: Array) -> list[Array]:
        """The leaves of the policy's state before the action at each place, where the dataset has kept it."""
        self._states = [pieces if len(pieces) == 1 else [np.concatenate(pieces)] for pieces in self._states]
        return [whole.take(self._state_rows[places], axis=0) for (whole,) in self._states]

    def reader(self, kind: BlockType, n_step: int = 1, gamma: float = 1.0) -> Read:
        """What gathers rows, once all is added. A `first_state` is zero unless states were loaded."""
        from stepstream.replay.sampling.reader import (  # loads Numba, which reading in order never needs
            Reader,
            Runs,
        )

        reader = Reader(self, kind, n_step, gamma, Runs(int(_LAST), self._remaining))

        def read(block: Block, at: Array, places: Array) -> None:
            rows = np.zeros((len(places), 4), np.int64)
            rows[:, 2] = places  # as (slot, lane, t, seq)
            reader.read(block, at, rows, None)
            if kind.length:
                states = self.states(places)
                for index, leaf in enumerate(tree.leaves(block.record.first_state)):
                    leaf[at] = states[index] if states else 0

        return read

    @functools.cached_property
    def last_places(self) -> Array:
        """For each place, the last of its episode that its run has."""
        lasts = np.flatnonzero(self.steps.marks & (_LAST | ENDED))
        return np.repeat(lasts.astype(np.min_scalar_type(len(self.end_rows))), np.diff(lasts, prepend=-1))

    def _remaining(self, rows: Array) -> Array:
        remaining: Array = self.last_places.take(rows[:, 2]).astype(np.int64) - rows[:, 2]
        return remaining

    def chunk_sections(self, layout: Layout, first: Array, seq: int) -> dict[str, Array]:
        """Chunk `seq` of a worker whose lanes start at the places `first`. Its episodes' returns are 0."""
        spec = layout.spec
        records = first[:, None] + np.arange(1 - spec.depth, spec.unroll + 1)
        sections = {
            name: self._records[name].take(records, axis=0)[..., : record.size]
            for name, record in layout.steps.sections.items()
        }
        marks = layout.steps.columns.marks.read(sections)
        marks &= ~_LAST
        t, lane = np.divmod(np.flatnonzero((marks[:, spec.depth - 1 : -1] & ENDED != 0).T), spec.envs)
        before = sections["ends_before"] = np.searchsorted(t, np.arange(spec.unroll + 1)).astype(np.int32)
        marks[lane, t + spec.depth - 1] |= (np.arange(len(t)) - before[t]).astype(np.uint32) << RANK_SHIFT
        ends = self.end_rows[first[lane] + t]
        sections |= {name: section.take(ends, axis=0) for name, section in self._end_records.items()}
        layout.ends.columns.lane.read(sections)[...] = lane
        sections |= {n: np.zeros(layout.fixed[n].shape, s.dtype) for n, s in layout.starts.sections.items()}
        if layout.starts.nbytes:
            starts = first + np.arange(layout.first_start(seq), spec.unroll, spec.state_period)[:, None]
            for column, states in zip(
                tree.leaves(layout.starts.read(sections)), self.states(starts), strict=True
            ):
                column[: len(starts)] = states
        return sections


def _by_source(source: Tree, wanted: Tree) -> list[tuple[int, Tree]]:
    """Each leaf of `wanted` that `source` has too, after its index there."""
    index = {path: i for i, (path, _) in enumerate(tree.items(source))}
    return [(index[path], leaf) for path, leaf in tree.items(wanted) if path in index]


def _rows(group: RowGroup, start: int, stop: int) -> slice:
    """Those of the group's steps that are from `start` to `stop - 1`."""
    return slice(max(start, group.start) - group.start, min(stop, group.stop) - group.start)
