"""Reads a dataset's row groups as arrays. Each page's checksum is verified as it is read."""

from __future__ import annotations

import bisect
import collections
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stepstream.datasets.format.catalog import Catalog, Stretch, how_to_repair
from stepstream.datasets.format.columns import Columns, ParquetColumn
from stepstream.datasets.format.manifest import Part
from stepstream.datasets.format.sidecar import Sidecar, read_sidecar
from stepstream.datasets.format.store import is_transient
from stepstream.errors import DatasetError
from stepstream_proto.codec import Array
from stepstream_proto.layout import AGE_SHIFT, MAX_AGE, TERMINATED, TRUNCATED
from stepstream_proto.windows import steps_to_start


class RowGroup(NamedTuple):
    """Steps `start` to `stop - 1` of a worker's lanes. Arrays are `[envs, steps, ...]` unless noted."""

    start: int
    stop: int
    marks: Array
    """Each step's flags and age, as in a chunk, but without ranks."""
    ended: Array
    version: Array
    reward: Array
    values: list[Array]
    """The leaves of (act, info, extras)."""
    seen_next: list[Array]
    """The frame that the next action saw: after an end, the reset's."""
    end_rows: Array
    """At an end, its row in `finals` and `lengths`."""
    finals: list[Array]
    """`[ends, ...]`: each episode's last frame."""
    lengths: Array
    """`[ends]`: each episode's steps."""
    states: list[Array]
    """`[envs, starts, ...]`: the leaves of the policy's state, at every `state_period`-th step."""


class RowGroupReader(threading.local):
    """Reads row groups. For each thread it keeps the two that it read last, and no open file."""

    def __init__(self, catalog: Catalog) -> None:
        self.spec, self._catalog, self._columns = catalog.spec, catalog, Columns(catalog.spec)
        self.n_lanes = catalog.manifest.workers * self.spec.envs
        self.span = max((part.group_span for part in catalog.parts), default=1)
        self._kept: collections.deque[tuple[Part, RowGroup]] = collections.deque(maxlen=2)
        self._footers: dict[str, pq.FileMetaData] = {}

    def between(self, stretch: Stretch, start: int, stop: int) -> Iterator[RowGroup]:
        """The row groups that hold any of these steps, in order."""
        while start < stop:
            group = self._group_at(self._part_at(stretch, start), start)
            yield group
            start = group.stop

    def opening(self, stretch: Stretch, start: int) -> list[Array] | None:
        """If a part begins at `start`, the frames up to the one seen then: `[envs, depth, ...]` a leaf."""
        part = self._part_at(stretch, start)
        return self._sidecar(part).opening if part.seq * self.spec.unroll == start else None

    def longest_episode(self, stretch: Stretch) -> int:
        """The most steps that one of its episodes has, counting those that have not ended."""
        ended = max((int(part.lengths.max) for part in stretch.parts if part.lengths.count), default=0)
        running = stretch.stop - int(self._sidecar(stretch.parts[-1]).began.min())
        return min(max(ended, running), stretch.stop - stretch.start)

    def _part_at(self, stretch: Stretch, t: int) -> Part:
        return stretch.parts[
            bisect.bisect_right(stretch.parts, t // self.spec.unroll, key=lambda p: p.seq) - 1
        ]

    def _sidecar(self, part: Part) -> Sidecar:
        try:
            return read_sidecar(self._catalog.store, part.name)
        except DatasetError as error:
            raise self._damaged(part, str(error)) from None

    def _damaged(self, part: Part, how: str) -> DatasetError:
        advice = how_to_repair([part.name], self._catalog.manifest.origin)
        return DatasetError(f"in {self._catalog.store.label}: {how}. {advice}")

    def _group_at(self, part: Part, t: int) -> RowGroup:
        for owner, group in self._kept:
            if owner is part and group.start <= t < group.stop:
                return group
        try:
            self._kept.append((part, self._read(part, (t - part.seq * self.spec.unroll) // part.group_span)))
        except (pa.ArrowException, OSError, ValueError, IndexError, KeyError) as error:
            if isinstance(error, MemoryError) or is_transient(error):
                raise
            raise self._damaged(part, f"{part.name} is damaged or cannot be read ({error})") from None
        return self._kept[-1][1]

    def _read(self, part: Part, index: int) -> RowGroup:
        spec, columns = self.spec, self._columns
        start = part.seq * spec.unroll + index * part.group_span
        stop = min(start + part.group_span, part.stop * spec.unroll)

        def read_table(source: pa.NativeFile) -> pa.Table:
            file = pq.ParquetFile(
                source, metadata=self._footers.get(part.name), page_checksum_verification=True
            )
            self._footers = {part.name: file.metadata}
            return file.reader.read_row_group(index, use_threads=False)

        table = self._catalog.store.reading(part.name, read_table)
        if not table.schema.equals(columns.schema) or len(table) != spec.envs * (stop - start):
            raise ValueError("its columns or rows are not those that the manifest gives")

        def dense(column: ParquetColumn) -> Array:
            return column.from_arrow(table, len(table)).reshape(spec.envs, stop - start, *column.spec.shape)

        if (dense(columns.worker)[0, 0], dense(columns.t)[0, 0]) != (part.worker, start):
            raise ValueError("it holds another part's steps")

        flags = (dense(columns.terminated) * TERMINATED | dense(columns.truncated) * TRUNCATED).view(np.uint8)
        ends = np.flatnonzero(flags != 0)
        end_rows = np.zeros(len(table), np.int32)
        end_rows[ends] = np.arange(len(ends))
        seen_next, finals = [], []
        for obs, init_obs in zip(columns.obs, columns.init_obs, strict=True):
            frames = obs.from_arrow(table, len(table)).copy()
            finals.append(frames.take(ends, axis=0))
            frames[ends] = init_obs.from_arrow(table, len(ends))
            seen_next.append(frames.reshape(*flags.shape, *obs.spec.shape))
        period = spec.state_period or 1
        starts = len(range(steps_to_start(start, period), stop - start, period))
        age = np.arange(start, stop) - dense(columns.episode) // self.n_lanes
        return RowGroup(
            start=start,
            stop=stop,
            marks=np.minimum(age, MAX_AGE).astype(np.uint32) << AGE_SHIFT | flags,
            ended=flags != 0,
            version=dense(columns.version),
            reward=dense(columns.reward),
            values=[dense(column) for column in columns.values],
            seen_next=seen_next,
            end_rows=end_rows.reshape(flags.shape),
            finals=finals,
            lengths=np.minimum(age.take(ends) + 1, np.iinfo(np.int32).max).astype(np.int32),
            states=[
                column.from_arrow(table, spec.envs * starts).reshape(spec.envs, starts, *column.spec.shape)
                for column in columns.state
            ],
        )
