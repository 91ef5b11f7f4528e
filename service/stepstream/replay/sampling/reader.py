"""Fills blocks with sampled rows: from a ring, in its shard or a learner, or from a dataset's buffer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from stepstream.replay.sampling import kernels
from stepstream.replay.sampling.blocks import Block, BlockType, GoalDraw
from stepstream.replay.sampling.episode_ends import EpisodeEnds
from stepstream.replay.settings import ADDED_WORKER
from stepstream.replay.store.ring import Ring
from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.layout import ENDED, RANK_SHIFT, Column, Layout
from stepstream_proto.records import Transition
from stepstream_proto.roles import Selection
from stepstream_proto.windows import WindowRule

_ATTEMPTS = 8
_CACHED_TABLES = 64
_Tables: TypeAlias = tuple[Array, Array, Transition | None, int]
"""Where `kernels.gather` finds each leaf and puts it: its `frames`, `others`, `out` and `is_first_out`."""


class Slots(Protocol):
    """Chunks in memory, one in each slot. See `Ring`, whose attributes these are."""

    layout: Layout
    sections: dict[str, Array]
    slot_bytes: tuple[int, int]
    seqs: Array
    versions: Array
    next_slots: Array
    slot_workers: Array


class Runs(NamedTuple):
    """How to read a slot that holds runs of steps from many lanes and chunks, end to end.

    Its records' `extras` are a tuple: the policy's extras, the policy version, and the step's key.
    """

    last_mark: int
    """The bit in a step's marks which says that its run stops there."""
    remaining: Callable[[Array], Array]
    """As `EpisodeEnds.remaining`."""


class Reader:
    """Reads n-step transitions, with any goals that a block wants; or sequences if `kind` has a length."""

    def __init__(
        self, ring: Slots, kind: BlockType, n_step: int, gamma: float, runs: Runs | None = None
    ) -> None:
        self._ring, self.kind, self._gamma, self._runs = ring, kind, float(gamma), runs
        self._layout = ring.stored_layout if isinstance(ring, Ring) else ring.layout
        self._packed = dict.fromkeys(ring.packing.leaves, ring.frames.bytes) if isinstance(ring, Ring) else {}
        """For each leaf of a frame that the ring packs, the bytes that its references name."""
        spec = self._layout.spec
        self._period = spec.state_period if kind.length and spec.state_period else 1
        self._rule = WindowRule(kind.length or n_step, self._period, cut=not kind.length)
        self._geometry = kernels.Geometry(
            *ring.slot_bytes,
            spec.envs,
            spec.unroll,
            spec.depth,
            int(spec.padding == "repeat"),
            *_locate(ring.sections, self._layout.steps.columns.marks),
            ring.sections["ends_before"].ctypes.data,
            ENDED | (runs.last_mark if runs else 0),
        )
        # Numba compiles a kernel again for read-only arguments, as a learner's mapping would give it.
        self._seqs, self._versions = (_as_if_writable(table) for table in (ring.seqs, ring.versions))
        tables = functools.partial(_tables, self._layout, ring.sections, runs is not None)
        self._tables = functools.lru_cache(_CACHED_TABLES)(tables)

    def select_uniformly(self, randoms: Array) -> Selection:
        """`Selector.select` with all complete windows equally likely, from the ring's memory alone."""
        rows, live, found = np.empty((len(randoms), 4), np.int64), np.flatnonzero(self._seqs >= 0), 0
        if live.size:
            ring = self._geometry, self._seqs, self._ring.next_slots
            found = kernels.select_uniformly(*ring, live, self._rule, randoms, rows)
        return Selection(rows[:found])

    def is_stored(self, rows: Array) -> Array:
        """Whether each row's chunk is still whole."""
        return np.asarray(self._seqs[rows[:, 0]] == rows[:, 3])

    def origin(self, leaf: int) -> int:
        """The address from which the references that it gathers to a leaf's frames count."""
        return self._packed[leaf].ctypes.data if leaf in self._packed else 0

    def read(self, block: Block, places: Array, rows: Array, priorities: Array | None) -> Array:
        """Copies `rows` to the first of `places`. Returns the places still unfilled."""
        used, length = places[: len(rows)], self.kind.length
        if priorities is not None or length:
            rows = np.array(rows)  # writable, also if it came through Ray
        if length is None:
            sound = self._gather(block, rows, used, self._rule.length)
            if block.goals is not None:
                sound &= self._gather_goals(block, block.goals, rows, used)
        else:
            has_state = self._read_states(block, rows, used)  # first, so the gather's last check covers it
            steps = np.empty((len(rows) * length, 4), np.int64)
            kernels.extend(self._geometry.unroll, self._ring.next_slots, rows, length, steps)
            sound = self._gather(block, steps, (used[:, None] * length + np.arange(length)).ravel())
            sound = np.logical_and.reduce(sound.reshape(-1, length), axis=1) & has_state
            block.record.key[used] = block.record.transitions.key[used, 0]
            block.weight[used] = 1
        if self._packed and not block.kind.by_address:
            for leaf, packed in self._packed.items():
                block.unpack_frames(leaf, used[sound], packed)
            sound &= self.is_stored(rows)
        if priorities is not None:
            block.weight[used] = priorities
        return np.concatenate([used[~sound], places[len(rows) :]])

    def _gather(
        self, block: Block, rows: Array, places: Array, n_step: int = 1, goals: bool = False
    ) -> Array:
        """Copies transitions, or goals, and returns which of them are sound."""
        ring, sound = self._ring, np.ones(len(rows), bool)
        kernels.gather(
            self._geometry,
            self._seqs,
            self._versions,
            ring.next_slots,
            ring.slot_workers,
            *self._tables(block.kind, block.n, goals),
            block.buffer.ctypes.data,
            rows,
            places,
            n_step,
            self._gamma,
            ring.layout.spec.agents,
            sound,
        )
        return sound

    def _gather_goals(self, block: Block, draw: GoalDraw, rows: Array, places: Array) -> Array:
        g, goals, offsets = self._geometry, np.array(rows), np.empty(len(rows), np.int32)
        remaining = self._remaining(goals)
        kernels.choose_goals(g.unroll, self._rings, goals, remaining, draw.seeds[places], draw.gamma, offsets)
        block.record.offset[places] = offsets
        return self._gather(block, goals, places, goals=True) & (remaining >= 0)

    def _remaining(self, rows: Array) -> Array:
        """As `EpisodeEnds.remaining`. Added episodes grow in place, past any index, so their marks say it."""
        if self._ring.slot_workers[0] != ADDED_WORKER:
            return (self._runs or self._ends).remaining(rows)
        marks = self._layout.steps.columns.marks.read(self._ring.sections)[:, 0, self._geometry.depth - 1 :]
        later = (marks[rows[:, 0], rows[:, 2]] >> RANK_SHIFT).astype(np.int64)
        return np.where(self.is_stored(rows), later, -1)

    @functools.cached_property
    def _ends(self) -> EpisodeEnds:
        lanes = _locate(self._ring.sections, self._layout.ends.columns.lane)
        return EpisodeEnds(self._geometry, self._seqs, self._ring.next_slots, lanes)

    @functools.cached_property
    def _rings(self) -> Array:
        """For each slot, the first slot of its worker's ring, and that ring's size."""
        _, first, ring, size = np.unique(self._ring.slot_workers, True, True, True)
        return np.stack([first[ring], size[ring]], axis=1)

    def _read_states(self, block: Block, rows: Array, places: Array) -> Array | bool:
        """Copies each row's first policy state, and returns which of them nobody replaced meanwhile."""
        if not isinstance(ring := self._ring, Ring):  # the owner of runs keeps their states
            return True
        stored, edits = ring.layout.starts.read(ring.sections), ring.state_edits[rows[:, 0]]
        for out, states in zip(tree.leaves(block.record.first_state), tree.leaves(stored), strict=True):
            out[places] = states[rows[:, 0], rows[:, 2] // self._period, rows[:, 1]]
        return np.asarray((edits % 2 == 0) & (edits == ring.state_edits[rows[:, 0]]))


def _locate(sections: Mapping[str, Array], column: Column) -> tuple[int, int]:
    """The column's address in slot 0, and the bytes from one record to the next."""
    section = sections[column.section]
    return section.ctypes.data + column.offset * section.itemsize, section.shape[-1] * section.itemsize


def _tables(
    layout: Layout, sections: Mapping[str, Array], has_runs: bool, kind: BlockType, n: int, goals: bool
) -> _Tables:
    """For the steps in a block of `n` rows, or for their goals."""
    offsets, steps = kind.offsets(n), layout.steps.columns
    at = kind.record(offsets)
    out, is_first = kind.steps_of(at), at.is_first if kind.length else offsets[-1]
    frame_parts = steps.frame, layout.ends.columns.frame, out.obs, at.goal_obs if goals else out.next_obs
    by_leaf = zip(*map(tree.leaves, frame_parts), layout.spec.depths, kind.frame_bytes, strict=True)
    frames = [
        (*_locate(sections, seen), seen.spec.nbytes, obs, next_obs, depth, *_locate(sections, final), size)
        for seen, final, obs, next_obs, depth, size in by_leaf
    ]
    extras = (out.extras, out.policy_version, out.key) if has_runs else out.extras
    copied = (
        (steps.info, at.goal_info)
        if goals
        else ((steps.act, steps.info, steps.extras), (out.act, out.info, extras))
    )
    others = [
        (*_locate(sections, column), column.spec.nbytes, to)
        for column, to in zip(*map(tree.leaves, copied), strict=True)
    ]
    fields = None if goals else Transition._make(each if isinstance(each, int) else 0 for each in out)
    return (
        np.array(frames, np.int64).reshape(-1, 9),
        np.array(others, np.int64).reshape(-1, 4),
        fields,
        is_first,
    )


def fill(
    places: Array,
    randoms: Array,
    select: Callable[[Array], Selection],
    read: Callable[[Array, Selection], Array],
) -> Array:
    """Has `read` fill the places, selecting afresh for those that it returns. Returns any still left."""
    for _ in range(_ATTEMPTS):
        selection = select(randoms)
        if not len(selection.rows) or not len(places := read(places, selection)):
            break
        randoms = redrawn(randoms, (len(places),))
    return places


def redrawn(randoms: Array, shape: tuple[int, ...]) -> Array:
    """New numbers in [0, 1) for rows that could not be filled. They follow from the last ones."""
    return np.random.default_rng(int(randoms.flat[0] * 2**53)).random(shape)


def _as_if_writable(table: Array) -> Array:
    interface = table.__array_interface__ | {"data": (table.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, keeps_mapped=table))
