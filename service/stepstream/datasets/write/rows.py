"""Turns a worker's chunks into row groups: a span of steps of every lane, lane after lane."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepstream.datasets.format.columns import Columns
from stepstream.datasets.format.encoder import Cells
from stepstream_proto import tree
from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.layout import ENDED, TERMINATED, TRUNCATED, Layout
from stepstream_proto.spec import Spec
from stepstream_proto.stacks import opaque

GROUP_BYTES = 16 << 20
GROUP_ROWS = 1 << 17
"""A row group has at most these bytes, in memory, and these rows unless one chunk has more."""


def group_span(spec: Spec, row_bytes: int) -> int:
    """Steps of each lane in a row group: several small chunks, or an even share of a large one."""
    most = max(1, min(GROUP_BYTES // row_bytes, max(GROUP_ROWS, spec.chunk_steps)) // spec.envs)
    if most >= spec.unroll:
        return most - most % spec.unroll
    return next(span for span in range(most, 0, -1) if spec.unroll % span == 0)


class _StepSlice(NamedTuple):
    """A few steps of a chunk, copied."""

    by_lane: list[Array]
    """`[envs, steps or starts, ...]`: flags, version, reward, and the leaves of obs, values and state."""
    by_end: list[Array]
    """`[ends, ...]`, in order of time: each end's lane, and the leaves of init_obs."""


class RowGroupBuilder:
    """Gathers one worker's chunks, in order, into row groups of `span` steps of each lane.

    `seq` is the first chunk's. `began` and `policies` are as for a PartBuilder.
    """

    def __init__(
        self, layout: Layout, worker: int, workers: int, seq: int, began: Array, policies: Array | None = None
    ) -> None:
        self._layout, self._spec, self.columns = layout, layout.spec, Columns(layout.spec)
        self._worker, self._n_lanes = worker, workers * layout.spec.envs
        self._t, self.began = seq * layout.spec.unroll, began
        self.span = group_span(layout.spec, self.columns.row_bytes)
        self._policies = None if policies is None else policies[:, None]
        self._held: list[_StepSlice] = []

    def add(self, chunk: Chunk, *, flush: bool) -> Iterator[tuple[int, dict[str, Cells]]]:
        """The rows and cells of each group that the chunk completes. None shares memory with it."""
        unroll = self._spec.unroll
        width = min(self.span, unroll)
        for start in range(0, unroll, width):
            self._held.append(self._slice(chunk, start, start + width))
            if len(self._held) * width == self.span or (flush and start + width == unroll):
                (by_lane, by_end), self._held = zip(*self._held, strict=True), []
                yield self._group(_join(by_lane, axis=1), _join(by_end, axis=0))

    def _slice(self, chunk: Chunk, start: int, stop: int) -> _StepSlice:
        layout, depth = self._layout, self._spec.depth
        steps, ends = layout.steps.read(chunk.sections), layout.ends.read(chunk.sections)
        acted, seen_next = slice(depth - 1 + start, depth - 1 + stop), slice(depth + start, depth + stop)
        before = chunk.sections["ends_before"][start : stop + 1]
        ended = slice(before[0], before[-1])
        lane = ends.lane[ended].astype(np.min_scalar_type(self._spec.envs))  # 16 bits sort fastest
        rows = lane.astype(np.intp) * (stop - start) + np.repeat(np.arange(stop - start), np.diff(before))
        # After an end, a chunk's next frame is the reset's. A row has the true result there instead.
        obs = [_copy(frames[:, seen_next]) for frames in tree.leaves(steps.frame)]
        init_obs = []
        for frames, final in zip(obs, tree.leaves(ends.frame), strict=True):
            by_row = frames.reshape(len(frames) * (stop - start), *frames.shape[2:])
            init_obs.append(by_row.take(rows, axis=0))
            if len(rows):
                opaque(by_row, 1)[rows] = opaque(final[ended], 1)
        period, first = self._spec.state_period or 1, layout.first_start(chunk.seq)
        starts = slice(*(max(0, -(-(at - first) // period)) for at in (start, stop)))
        flags = steps.marks[:, acted].astype(np.uint8) & ENDED
        values = tree.leaves((steps.act, steps.info, steps.extras))
        by_lane = [
            flags,
            np.broadcast_to(
                np.int32(chunk.policy_version) if self._policies is None else self._policies, flags.shape
            ),
            _copy(steps.reward[:, acted]),
            *obs,
            *(_copy(leaf[:, acted]) for leaf in values),
            *(s[starts].swapaxes(0, 1).copy() for s in tree.leaves(layout.starts.read(chunk.sections))),
        ]
        return _StepSlice(by_lane, [lane, *init_obs])

    def _group(self, by_lane: list[Array], by_end: list[Array]) -> tuple[int, dict[str, Cells]]:
        columns, flags, (envs, span) = self.columns, by_lane[0], by_lane[0].shape
        lanes = np.arange(envs, dtype=np.int32) + self._worker * envs
        t, done = np.arange(self._t, self._t + span), flags != 0
        has_state = np.tile(t % (self._spec.state_period or 1) == 0, envs)
        cells = {
            columns.worker.name: Cells(np.broadcast_to(np.int32(self._worker), done.shape)),
            columns.lane.name: Cells(np.broadcast_to(lanes[:, None], done.shape)),
            columns.t.name: Cells(np.broadcast_to(t, done.shape)),
            columns.episode.name: Cells(self._episodes(done, lanes)),
            columns.terminated.name: Cells((flags & TERMINATED != 0).view(np.int8)),
            columns.truncated.name: Cells((flags & TRUNCATED != 0).view(np.int8)),
        }
        copied = columns.version, columns.reward, *columns.obs, *columns.values, *columns.state
        for column, values in zip(copied, by_lane[1:], strict=True):
            cells[column.name] = Cells(values, has_state if column.sparse else None)
        order = np.argsort(by_end[0], kind="stable")
        for column, frames in zip(columns.init_obs, by_end[1:], strict=True):
            cells[column.name] = Cells(frames.take(order, axis=0), done.reshape(-1))
        self._t += span
        return envs * span, cells

    def _episodes(self, done: Array, lanes: Array) -> Array:
        """Each row's episode id: `t` of the episode's first step × lanes over all workers + lane."""
        envs, span = done.shape
        opens = np.ones((envs, span), bool)
        opens[:, 1:] = done[:, :-1]
        rows = np.flatnonzero(opens)
        lane, t = np.divmod(rows, span)
        began = np.where(t == 0, self.began[lane], self._t + t)
        ids = np.repeat(began * self._n_lanes + lanes[lane], np.diff(rows, append=envs * span))
        self.began = np.where(done[:, -1], self._t + span, ids[span - 1 :: span] // self._n_lanes)
        return ids


def _copy(column: Array) -> Array:
    out = np.empty(column.shape, column.dtype)
    opaque(out, 2)[...] = opaque(column, 2)
    return out


def _join(slices: tuple[list[Array], ...], axis: int) -> list[Array]:
    return slices[0] if len(slices) == 1 else [np.concatenate(s, axis) for s in zip(*slices, strict=True)]
