"""The writer of a part: one Parquet file of a worker's consecutive steps, and its sidecar.

Collections, recordings and outside episodes all come through `PartWriter`. A part is a series of row groups,
each a span of steps of every lane, lane after lane. It exists once its file is renamed, and not before.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from stepstream.datasets.format import statistics
from stepstream.datasets.format.columns import Columns
from stepstream.datasets.format.encoder import Cells, ParquetEncoder
from stepstream.datasets.format.manifest import Gap, Part, Totals
from stepstream.datasets.format.sidecar import FRESH, Sidecar, write_sidecar
from stepstream.datasets.format.store import PendingFile, Store
from stepstream_proto import tree
from stepstream_proto.chunk import Chunk, ResumeState
from stepstream_proto.codec import Array
from stepstream_proto.layout import ENDED, TERMINATED, TRUNCATED, Layout
from stepstream_proto.stacks import opaque

PART_BYTES = 256 << 20
"""A part's default size, counting its rows as they are in memory. On disk it is smaller."""
GROUP_BYTES = 16 << 20
GROUP_ROWS = 1 << 17
"""A row group has at most these bytes, in memory, and these rows unless one chunk has more."""


class Series(NamedTuple):
    """What all the parts of one worker share."""

    store: Store
    layout: Layout
    worker: int
    workers: int
    device: str
    policies: Array | None = None
    """`int32[envs]`: each lane's `policy_version`, if that is not its chunk's."""


class Steps(NamedTuple):
    """A few consecutive steps of each lane, in arrays that nothing else will change."""

    by_lane: list[Array]
    """`[envs, steps or starts, ...]`: flags, version, reward, and the leaves of obs, values and state."""
    by_end: list[Array]
    """`[ends, ...]`, in order of time: each end's lane, return and length, and the leaves of init_obs."""


class PartWriter:
    """Writes one part, from the chunk `seq` on. Add its steps, and then `commit`.

    Args:
        opening: for each leaf of a frame, `[envs, depth, ...]`: the stack that the first action saw.
        began: `int64[envs]`: the step at which each lane's running episode began.
        encode: runs the tasks that encode row groups, in order. If it does so on another thread, `flush`
            and wait for them before `commit`.
    """

    def __init__(
        self,
        series: Series,
        seq: int,
        opening: list[Array],
        began: Array,
        encode: Callable[[Callable[[], None]], None] = operator.call,
    ) -> None:
        spec = self._spec = series.layout.spec
        self._series, self.seq, self._opening, self._encode = series, seq, opening, encode
        self._columns, self.began = Columns(spec), began
        most = max(
            1, min(GROUP_BYTES // self._columns.row_bytes, max(GROUP_ROWS, spec.chunk_steps)) // spec.envs
        )
        self._span = most - most % spec.unroll or max(n for n in range(1, most + 1) if spec.unroll % n == 0)
        """Steps of each lane in a row group: several small chunks, or an even share of a large one."""
        self._length = self._terminated = 0
        self._held: list[Steps] = []
        self._ends: list[list[Array]] = []
        self._sums: statistics.Sums = {}
        self.file = series.store.retrying(
            "begin a part", lambda: PendingFile(series.store, str(series.worker))
        )
        self._encoder = ParquetEncoder(self._columns, self.file.write)

    @property
    def steps(self) -> int:
        """The steps added so far, over all lanes."""
        return self._length * self._spec.envs

    @property
    def room(self) -> int:
        """The most steps of each lane that `add` takes next, which fill a row group."""
        return self._span - self._length % self._span

    def add(self, steps: Steps) -> None:
        self._held.append(steps)
        self._length += steps.by_lane[0].shape[1]
        if self.room == self._span:
            self.flush()

    def add_chunk(self, chunk: Chunk) -> None:
        """Adds a copy of the chunk's steps."""
        width = min(self._span, self._spec.unroll)
        for start in range(0, self._spec.unroll, width):
            self.add(_steps_of(self._series, chunk, start, start + width))

    def flush(self) -> None:
        """Makes a row group of the steps that are in none yet. Only a part's last may be short."""
        if self._held:
            (by_lane, by_end), self._held = zip(*self._held, strict=True), []
            steps = Steps(_join(by_lane, axis=1), _join(by_end, axis=0))
            self._ends.append(steps.by_end[:3])
            self._terminated += int(np.count_nonzero(steps.by_lane[0] & TERMINATED))
            self._encode(functools.partial(self._write_group, steps.by_lane[0].size, self._cells(steps)))

    def commit(
        self, last: Sidecar | None, resume: ResumeState, closes: str, gap: Gap | None = None
    ) -> Sidecar:
        """Stores the part and its sidecar. `last` is the sidecar before it, and `closes` hashes `resume`."""
        with self.file.discarded_on_error(), np.errstate(invalid="ignore"):
            self.flush()
            series, (lanes, by_agent, lengths) = self._series, _join(self._ends, axis=0)
            returns = by_agent.mean(axis=1, dtype=np.float64) if self._spec.agents else by_agent
            policies = np.empty(0) if series.policies is None else series.policies[lanes]
            before = last.sums if last else {}
            sums = None if before is None else statistics.joined([before, self._sums])
            self._encoder.finish()
            self.file.finish()
            part = Part(
                worker=series.worker,
                seq=self.seq,
                chunks=self._length // self._spec.unroll,
                group_span=self._span,
                nbytes=self.file.nbytes,
                sha256=self.file.digest.hexdigest(),
                opens=last.part.closes if last else FRESH,
                closes=closes,
                device=series.device,
                terminated=self._terminated,
                returns=Totals.of(returns),
                lengths=Totals.of(lengths),
                agent_returns=tuple(map(Totals.of, by_agent.T)) if self._spec.agents else (),
                policy_returns={
                    str(each): Totals.of(returns[policies == each]) for each in np.unique(policies)
                },
                gap=gap,
            )
            sidecar = Sidecar(part, self._opening, resume, self.began, sums)
            write_sidecar(series.store, sidecar)
            series.store.rename(self.file.name, part.name)
        return sidecar

    def _write_group(self, rows: int, group: Mapping[str, Cells]) -> None:
        self._encoder.add(rows, group)
        self._sums = statistics.joined([self._sums, statistics.sums_of(self._columns, group)])

    def _cells(self, steps: Steps) -> dict[str, Cells]:
        """The columns of a row group of the steps that were added last."""
        columns, worker, (flags, *by_lane) = self._columns, self._series.worker, steps.by_lane
        (envs, span), done = flags.shape, flags != 0
        lanes = np.arange(envs, dtype=np.int32) + worker * envs
        t = self.seq * self._spec.unroll + np.arange(self._length - span, self._length)
        has_state = np.tile(t % (self._spec.state_period or 1) == 0, envs)
        cells = {
            columns.worker.name: Cells(np.broadcast_to(np.int32(worker), done.shape)),
            columns.lane.name: Cells(np.broadcast_to(lanes[:, None], done.shape)),
            columns.t.name: Cells(np.broadcast_to(t, done.shape)),
            columns.episode.name: Cells(self._episodes(done, lanes, int(t[0]))),
            columns.terminated.name: Cells((flags & TERMINATED != 0).view(np.int8)),
            columns.truncated.name: Cells((flags & TRUNCATED != 0).view(np.int8)),
        }
        copied = columns.version, columns.reward, *columns.obs, *columns.values, *columns.state
        for column, values in zip(copied, by_lane, strict=True):
            cells[column.name] = Cells(values, has_state if column.sparse else None)
        order = np.argsort(steps.by_end[0], kind="stable")
        for column, frames in zip(columns.init_obs, steps.by_end[3:], strict=True):
            cells[column.name] = Cells(frames.take(order, axis=0), done.reshape(-1))
        return cells

    def _episodes(self, done: Array, lanes: Array, start: int) -> Array:
        """Each row's episode id: `t` of the episode's first step × lanes over all workers + lane."""
        envs, span = done.shape
        opens, n_lanes = np.ones((envs, span), bool), self._series.workers * envs
        opens[:, 1:] = done[:, :-1]
        rows = np.flatnonzero(opens)
        lane, t = np.divmod(rows, span)
        began = np.where(t == 0, self.began[lane], start + t)
        ids = np.repeat(began * n_lanes + lanes[lane], np.diff(rows, append=envs * span))
        self.began = np.where(done[:, -1], start + span, ids[span - 1 :: span] // n_lanes)
        return ids


def opening_of(layout: Layout, chunk: Chunk) -> list[Array]:
    """A copy of the frames that the chunk's first action saw, as a PartWriter takes them."""
    return [
        leaf[:, : layout.spec.depth].copy() for leaf in tree.leaves(layout.steps.read(chunk.sections).frame)
    ]


def _steps_of(series: Series, chunk: Chunk, start: int, stop: int) -> Steps:
    """A copy of the chunk's steps `start` to `stop - 1`."""
    layout, spec = series.layout, series.layout.spec
    steps, ends = layout.steps.read(chunk.sections), layout.ends.read(chunk.sections)
    acted = slice(spec.depth - 1 + start, spec.depth - 1 + stop)
    before = chunk.sections["ends_before"][start : stop + 1]
    ended = slice(before[0], before[-1])
    lane = ends.lane[ended].astype(np.min_scalar_type(spec.envs))  # 16 bits sort fastest
    rows = lane.astype(np.intp) * (stop - start) + np.repeat(np.arange(stop - start), np.diff(before))
    # After an end, a chunk's next frame is the reset's. A row has the true result there instead.
    obs = [_copy(frames[:, spec.depth + start : spec.depth + stop]) for frames in tree.leaves(steps.frame)]
    by_end = [lane, ends.episode_return[ended].copy(), ends.length[ended].copy()]
    for frames, final in zip(obs, tree.leaves(ends.frame), strict=True):
        by_row = frames.reshape(len(frames) * (stop - start), *frames.shape[2:])
        by_end.append(by_row.take(rows, axis=0))
        if len(rows):
            opaque(by_row, 1)[rows] = opaque(final[ended], 1)
    period, first = spec.state_period or 1, layout.first_start(chunk.seq)
    starts = slice(*(max(0, -(-(at - first) // period)) for at in (start, stop)))
    flags = steps.marks[:, acted].astype(np.uint8) & ENDED
    version = np.int32(chunk.policy_version) if series.policies is None else series.policies[:, None]
    by_lane = [
        flags,
        np.broadcast_to(version, flags.shape),
        _copy(steps.reward[:, acted]),
        *obs,
        *(_copy(leaf[:, acted]) for leaf in tree.leaves((steps.act, steps.info, steps.extras))),
        *(s[starts].swapaxes(0, 1).copy() for s in tree.leaves(layout.starts.read(chunk.sections))),
    ]
    return Steps(by_lane, by_end)


def _copy(column: Array) -> Array:
    out = np.empty(column.shape, column.dtype)
    opaque(out, 2)[...] = opaque(column, 2)
    return out


def _join(pieces: Iterable[list[Array]], axis: int) -> list[Array]:
    return [each[0] if len(each) == 1 else np.concatenate(each, axis) for each in zip(*pieces, strict=True)]
