"""Steps loaded from a dataset, laid out in memory as a replay's ring is.

A *run* is some consecutive steps of one lane. The buffer holds runs end to end, as if they were a single
long chunk of a single lane, so replay's own `Reader` makes stacks, n-step returns and sequences from it. A
step's *place* is its index in that chunk. A run has `depth - 1` places before its first step, for the frames
that open it, and one after its last, for the frame that follows.
"""

from __future__ import annotations

import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from stepstream.datasets.format.catalog import Stretch
from stepstream.datasets.read.groups import RowGroup, RowGroupReader
from stepstream.replay.sampling.blocks import Block, BlockType
from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.layout import AGE_SHIFT, ENDED, MAX_AGE, RANK_SHIFT, Layout, RecordType
from stepstream_proto.spec import ArraySpec, Spec
from stepstream_proto.stacks import opaque
from stepstream_proto.step_ids import as_keys, step_id
from stepstream_proto.tree import Tree
from stepstream_proto.windows import WindowRule, steps_to_start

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


class Rows(NamedTuple):
    """The kind of row that is read."""

    spec: Spec
    windows: WindowRule
    gamma: float
    goal_decay: float | None = None

    @staticmethod
    def transitions(spec: Spec, n_step: int, gamma: float, goal_decay: float | None = None) -> Rows:
        return Rows(stateless(spec), WindowRule(n_step, 1, cut=True), gamma, goal_decay)

    def block_type(self) -> BlockType:
        return BlockType(self.spec, None if self.windows.cut else self.windows.length)


def stateless(spec: Spec) -> Spec:
    """The spec of a reader that does not give the policy's state."""
    return dataclasses.replace(spec, policy_state=None, state_period=None)


def place_bytes(spec: Spec) -> int:
    """The memory that a buffer takes for each place, not counting final frames."""
    dense = sum(
        leaf.nbytes for leaf in tree.leaves((spec.reward, spec.frame, spec.act, spec.info, spec.extras))
    )
    states = sum(leaf.nbytes for leaf in tree.leaves(spec.policy_state if spec.state_period else None))
    return _FIXED_BYTES + dense + states // (spec.state_period or 1)


class StepBuffer:
    """The steps of some extents. They are read in turn, unless `each` is a thread pool's `map`.

    `spec` may stack otherwise than the dataset's own, have other widths of number, and have other `info` and
    `extras`: those that the dataset lacks are zero. So is the policy's state, without a `state_period`.
    """

    # What a Reader needs of a ring: here one slot, which is never overwritten.
    seqs = versions = next_slots = slot_workers = np.zeros(1, np.int64)
    slot_bytes = 0, 0

    def __init__(
        self,
        groups: RowGroupReader,
        spec: Spec,
        extents: Sequence[Extent],
        first_worker: int = 0,
        each: Callable[..., Iterable[Array]] = map,
    ) -> None:
        source, self._first_worker = groups.spec, first_worker
        *bases, places = itertools.accumulate((extent.places(spec.depth) for extent in extents), initial=0)
        # The version and the key lie in each step's record, so that a row costs no further cache miss.
        self.layout = layout = Layout(
            dataclasses.replace(
                spec, envs=1, unroll=places, state_period=None, extras=(spec.extras, _VERSION, _KEY)
            )
        )
        self._period = source.state_period if spec.state_period else None
        most_states = places // (self._period or places) + sum(len(extent.lanes) for extent in extents)
        starts = RecordType("starts", spec.policy_state)
        # Pages cost nothing until they are written, so the ends have room for every step.
        shapes = layout.fixed | layout.ends.shaped(places) | starts.shaped(most_states)
        self.sections = {name: np.zeros((1, *s.shape), s.dtype) for name, s in shapes.items()}
        self._records = {name: section[0] for name, section in self.sections.items()}
        self._records |= {name: self.sections[name][0, 0, spec.depth - 1 :] for name in layout.steps.sections}
        self.steps, self.ends = layout.steps.read(self._records), layout.ends.read(self._records)
        extras, self.version, self.keys = self.steps.extras
        self.end_rows = self._records["ends_before"]
        """At each place that ends an episode, its row in `ends`."""
        self._states, self._state_rows = starts.read(self._records), np.zeros(places, np.int32)
        self._lock, self._used = threading.Lock(), {"ends": 0, "states": 0}
        self._frames = _by_source(source.frame, self.steps.frame)
        self._finals = _by_source(source.frame, self.ends.frame)
        self._values = _by_source(
            (source.act, source.info, source.extras), (self.steps.act, self.steps.info, extras)
        )
        self._loaded_states = _by_source(source.policy_state, self._states if self._period else None)
        self.firsts = list(each(self._add, itertools.repeat(groups), extents, bases))
        """For each extent, the place of each lane's first step."""

    def _add(self, groups: RowGroupReader, extent: Extent, at: int) -> Array:
        """Loads those steps, from the place `at` on. Returns each lane's first place."""
        (stretch, lanes, start, stop), source, depth = extent, groups.spec, self.layout.spec.depth
        is_all = np.array_equal(lanes, np.arange(source.envs))
        width, marks = depth + stop - start, self.steps.marks
        own = slice(at, at + extent.places(depth))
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
            t, t_stop = max(earliest, group.start), min(stop, group.stop)
            for leaf, frames in self._frames:
                put(frames, t + 1, group.seen_next[leaf][:, t - group.start : t_stop - group.start])
            if (t := max(start, group.start)) >= t_stop:
                continue
            rows = slice(t - group.start, t_stop - group.start)
            pairs = [(marks, group.marks), (self.steps.reward, group.reward), (self.version, group.version)]
            for array, values in pairs + [(array, group.values[leaf]) for leaf, array in self._values]:
                put(array, t, values[:, rows])
            seq, in_chunk = np.divmod(np.arange(t, t_stop), source.unroll)
            worker, every = self._first_worker + stretch.worker, np.arange(source.envs)[:, None]
            put(self.keys, t, as_keys(step_id(worker, seq, every, in_chunk, source.envs, source.unroll)))
            self._add_ends(group, rows, lanes, first + t - start)
            if self._period:
                kept = np.arange(t + steps_to_start(t, self._period), t_stop, self._period)
                mine = self._new_rows("states", self._state_rows, (first[:, None] + kept - start).ravel())
                for leaf, states in self._loaded_states:
                    found = group.states[leaf][lanes[:, None], (kept - group.start) // self._period]
                    states[mine] = found.reshape(states[mine].shape)

        last = first + stop - start - 1
        last = last[marks[last] & ENDED == 0]
        marks[last + 1] = np.minimum((marks[last] >> AGE_SHIFT) + 1, MAX_AGE) << AGE_SHIFT
        marks[last] |= _LAST
        return first

    def _add_ends(self, group: RowGroup, rows: slice, lanes: Array, first: Array) -> None:
        lane, t = np.divmod(np.flatnonzero(group.ended[lanes, rows]), rows.stop - rows.start)
        mine = self._new_rows("ends", self.end_rows, first[lane] + t)
        theirs = group.end_rows[lanes[lane], t + rows.start]
        self.ends.length[mine] = group.lengths.take(theirs)
        for leaf, frames in self._finals:
            finals = group.finals[leaf].take(theirs, axis=0).astype(frames.dtype, copy=False)
            opaque(frames[mine], 1)[...] = opaque(finals, 1)

    def _new_rows(self, table: str, index: Array, places: Array) -> slice:
        """The table's next free rows, one for each place. They are noted in `index`."""
        with self._lock:
            first = self._used[table]
            self._used[table] += len(places)
        index[places] = first + np.arange(len(places))
        return slice(first, first + len(places))

    def reader(self, rows: Rows) -> Read:
        """What gathers that kind of row."""
        from stepstream.replay.sampling.reader import Reader, Runs  # loads Numba, which `steps` never needs

        # For goals: each place's last of its episode, as far as its run goes.
        lasts = np.flatnonzero([] if rows.goal_decay is None else self.steps.marks & (_LAST | ENDED))
        lasts = np.repeat(lasts.astype(np.min_scalar_type(len(self.end_rows))), np.diff(lasts, prepend=-1))
        runs = Runs(int(_LAST), lambda windows: lasts.take(windows[:, 2]).astype(np.int64) - windows[:, 2])
        reader = Reader(self, rows.block_type(), rows.windows.length, rows.gamma, runs)

        def read(block: Block, at: Array, places: Array) -> None:
            windows = np.zeros((len(places), 4), np.int64)
            windows[:, 2] = places  # as (slot, lane, t, seq)
            reader.read(block, at, windows, None)
            if block.kind.length:
                for leaf, states in zip(
                    *map(tree.leaves, (block.record.first_state, self._states)), strict=True
                ):
                    leaf[at] = states[self._state_rows[places]]

        return read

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
        sections |= {name: self._records[name].take(ends, axis=0) for name in layout.ends.sections}
        layout.ends.columns.lane.read(sections)[...] = lane
        # A chunk may have room for one more start than it has, whose state nobody reads.
        starts = (
            first + layout.first_start(seq) + np.arange(layout.n_starts)[:, None] * (spec.state_period or 1)
        )
        states = self._state_rows.take(starts, mode="clip")
        return sections | {name: self._records[name].take(states, axis=0) for name in layout.starts.sections}


def _by_source(source: Tree, wanted: Tree) -> list[tuple[int, Tree]]:
    """Each leaf of `wanted` that `source` has too, after its index there."""
    index = {path: i for i, (path, _) in enumerate(tree.items(source))}
    return [(index[path], leaf) for path, leaf in tree.items(wanted) if path in index]
