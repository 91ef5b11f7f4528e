"""Builds chunks a step at a time with NumPy, in the layout that the compiled scan fills on a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stepstream_proto import codec, tree
from stepstream_proto.codec import Array
from stepstream_proto.layout import AGE_SHIFT, ENDED, MAX_AGE, MAX_LENGTH, RANK_SHIFT, TRUNCATED, Layout
from stepstream_proto.spec import ArraySpec
from stepstream_proto.stacks import observations
from stepstream_proto.tree import Tree

Leaves = Sequence[Array]
Sections = dict[str, Array]


class Results(NamedTuple):
    """What one step gave in some lanes, before any reset. Trees come as their leaves, lanes first."""

    frame: Leaves
    reward: Array
    terminated: Array
    truncated: Array
    info: Leaves
    end_info: Leaves
    """It is read only where an episode has ended."""


class _Ends(NamedTuple):
    """Episodes that ended at one step."""

    t: int
    lanes: Array
    leaves: list[Array]
    """Of their EndFields."""


class ChunkBuilder:
    """The chunk that is being filled, and each lane's episode so far.

    For each step `t`, `add` takes the results of a run of lanes, and `begin` then gives those that ended
    their next first frame. Runs of lanes may be at different steps.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout, self._spec = layout, layout.spec
        self.returns = np.zeros((self._spec.envs, *self._spec.reward.shape))
        self.lengths = np.zeros(self._spec.envs, np.int64)
        self._open()

    def begin(self, t: int, lanes: Array | slice, frame: Leaves) -> None:
        """Starts an episode in those lanes, whose first action will be step `t`."""
        self.returns[lanes] = self.lengths[lanes] = 0
        for column, leaf in zip(self._frame, frame, strict=True):
            column[lanes, self._record(t)] = leaf

    def add(self, t: int, lanes: slice, action: Leaves, extras: Leaves, results: Results) -> Array:
        """Stores step `t`. Returns where an episode has ended, counted from the first of `lanes`."""
        at, lengths = self._record(t), self.lengths[lanes]
        flags = results.terminated | results.truncated * np.uint8(TRUNCATED)
        self._marks[lanes, at] = np.minimum(lengths, MAX_AGE) << AGE_SHIFT | flags
        for column, leaf in zip(
            self._outcome, (results.reward, *action, *results.info, *extras), strict=True
        ):
            column[lanes, at] = leaf
        for column, leaf in zip(self._frame, results.frame, strict=True):
            column[lanes, at + 1] = leaf
        lengths += 1
        self.returns[lanes] += results.reward
        (ended,) = flags.nonzero()
        if ended.size:
            self._end(t, ended + lanes.start, [leaf[ended] for leaf in results.end_info])
        return ended

    def add_policy_state(self, place: int, lanes: slice, state: Leaves) -> None:
        """Stores the chunk's `place`-th policy state."""
        for column, leaf in zip(tree.leaves(self._layout.starts.read(self._sections)), state, strict=True):
            column[place, lanes] = leaf

    def observations(self, t: int) -> Tree:
        """What the policy sees at step `t` in every lane, in fresh arrays."""
        windows = [column[:, t : t + self._spec.depth] for column in self._frame]
        return observations(self._spec, windows, self.lengths)

    def finish(self) -> Sections:
        """The full chunk. The next one is opened, with this one's last frames."""
        spec, sections, frames = self._spec, self._sections, self._frame
        marks = self._marks[:, self._record(0) : -1]
        ended = marks & ENDED != 0
        marks |= (np.cumsum(ended, axis=0, dtype=np.uint32) - 1) * ended << RANK_SHIFT
        self._marks[:, -1] = np.minimum(self.lengths, MAX_AGE) << AGE_SHIFT
        sections["ends_before"][1:] = ended.sum(axis=0).cumsum()

        sections |= self._end_sections()
        self._open()
        for column, before in zip(self._frame, frames, strict=True):
            column[:, : spec.depth] = before[:, spec.unroll :]
        return sections

    def save_first_step(self) -> Array:
        """As bytes, all that it holds when every lane has taken step 0 and no other."""
        steps = {name: self._sections[name][:, : self._record(2)] for name in self._layout.steps.sections}
        starts = {name: self._sections[name][:1] for name in self._layout.starts.sections}
        return codec.pack((steps, starts, self._ends, self.returns, self.lengths))

    def restore_first_step(self, saved: Array) -> None:
        """Takes back that step, and truncates every episode that it did not end. Then `begin` all at 1."""
        self._open()
        steps, starts, ends, self.returns[...], self.lengths[...] = codec.unpack(saved.copy())
        for name, records in steps.items():
            self._sections[name][:, : self._record(2)] = records
        for name, records in starts.items():
            self._sections[name][:1] = records
        self._ends.extend(map(_Ends._make, ends))
        cut = np.flatnonzero(self._marks[:, self._record(0)] & ENDED == 0)
        self._marks[cut, self._record(0)] |= TRUNCATED
        self._end(
            0,
            cut,
            [np.zeros((len(cut), *leaf.shape), leaf.dtype) for leaf in tree.leaves(self._spec.end_info)],
        )

    def _record(self, t: int) -> int:
        return self._spec.depth - 1 + t

    def _open(self) -> None:
        self._sections = _zeros(self._layout.fixed)
        steps = self._layout.steps.read(self._sections)
        self._marks, self._frame = steps.marks, tree.leaves(steps.frame)
        self._outcome = tree.leaves((steps.reward, steps.act, steps.info, steps.extras))
        self._ends: list[_Ends] = []

    def _end(self, t: int, lanes: Array, end_info: Leaves) -> None:
        final = (column[lanes, self._record(t + 1)] for column in self._frame)
        totals = self.returns[lanes], np.minimum(self.lengths[lanes], MAX_LENGTH)
        self._ends.append(_Ends(t, lanes, [*totals, lanes, *final, *end_info]))

    def _end_sections(self) -> Sections:
        ends, record = self._ends, self._layout.ends
        counts = [len(each.lanes) for each in ends]
        sections = _zeros(record.shaped(sum(counts)))
        if ends:
            steps = np.repeat([each.t for each in ends], counts)
            order = np.lexsort((np.concatenate([each.lanes for each in ends]), steps))
            for index, column in enumerate(tree.leaves(record.read(sections))):
                column[...] = np.concatenate([each.leaves[index] for each in ends])[order]
        return sections


def _zeros(specs: dict[str, ArraySpec]) -> Sections:
    return {name: np.zeros(spec.shape, spec.dtype) for name, spec in specs.items()}
