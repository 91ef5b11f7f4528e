"""Making one part: its row groups and totals from a worker's chunks, and its files from those."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from stepstream.datasets.format import statistics
from stepstream.datasets.format.columns import Columns
from stepstream.datasets.format.encoder import Cells, ParquetEncoder
from stepstream.datasets.format.manifest import Gap, Part, Totals
from stepstream.datasets.format.sidecar import Sidecar, write_sidecar
from stepstream.datasets.format.store import Store
from stepstream.datasets.write.rows import RowGroupBuilder
from stepstream_proto import tree
from stepstream_proto.chunk import Chunk, ResumeState
from stepstream_proto.codec import Array
from stepstream_proto.layout import Layout

PART_BYTES = 256 << 20
"""A part's default size, counting its rows as they are in memory. On disk it is smaller."""


class EpisodeTotals:
    """What a part's record says of the episodes that end in it."""

    def __init__(self, agents: int | None) -> None:
        self.terminated, self._returns, self._lengths = 0, Totals(), Totals()
        self._by_agent, self._by_policy = (Totals(),) * (agents or 0), dict[str, Totals]()

    def add(self, returns: Array, lengths: Array, policies: Array | None = None) -> None:
        if self._by_agent:
            pairs = zip(self._by_agent, map(Totals.of, returns.T), strict=True)
            self._by_agent = tuple(map(Totals.joined, pairs))
            with np.errstate(invalid="ignore"):
                returns = returns.mean(axis=1, dtype=np.float64)
        self._returns = Totals.joined([self._returns, Totals.of(returns)])
        self._lengths = Totals.joined([self._lengths, Totals.of(lengths)])
        for policy in () if policies is None else np.unique(policies).tolist():
            own = self._by_policy.get(str(policy), Totals()), Totals.of(returns[policies == policy])
            self._by_policy[str(policy)] = Totals.joined(own)

    def record(
        self,
        worker: int,
        seqs: range,
        span: int,
        hashes: tuple[str, str],
        device: str,
        gap: Gap | None = None,
    ) -> Part:
        """The part's record, but for the size and checksum of its file. `hashes` are `opens` and `closes`."""
        return Part(
            worker=worker,
            seq=seqs.start,
            chunks=len(seqs),
            group_span=span,
            nbytes=0,
            sha256="",
            opens=hashes[0],
            closes=hashes[1],
            device=device,
            terminated=self.terminated,
            returns=self._returns,
            lengths=self._lengths,
            agent_returns=self._by_agent,
            policy_returns=self._by_policy,
            gap=gap,
        )


class PartBuilder:
    """Turns consecutive chunks, from `first` on, into one part's row groups and sidecar.

    `began: int64[envs]` is the step at which each lane's running episode began. `policies: int32[envs]` is
    each lane's `policy_version`, if that is not the chunk's.
    """

    def __init__(
        self, layout: Layout, workers: int, first: Chunk, began: Array, policies: Array | None = None
    ) -> None:
        frames = tree.leaves(layout.steps.read(first.sections).frame)
        self._layout, self._policies = layout, policies
        self._opening = [leaf[:, : layout.spec.depth].copy() for leaf in frames]
        self._rows = RowGroupBuilder(layout, first.worker, workers, first.seq, began, policies)
        self._worker, self.seqs = first.worker, range(first.seq, first.seq)
        self._totals, self._ends = EpisodeTotals(layout.spec.agents), list[list[Array]]()

    def add(self, chunk: Chunk, *, is_last: bool) -> Iterator[tuple[int, dict[str, Cells]]]:
        """The rows and cells of each group that the chunk completes. None shares memory with it."""
        ends, terminated = self._layout.ends.columns, self._rows.columns.terminated.name
        self._ends.append(
            [each.read(chunk.sections).copy() for each in (ends.episode_return, ends.length, ends.lane)]
        )
        self.seqs = range(self.seqs.start, chunk.seq + 1)
        for rows, group in self._rows.add(chunk, flush=is_last):
            self._totals.terminated += int(np.count_nonzero(group[terminated].values))
            if self._ends:
                returns, lengths, lanes = map(np.concatenate, zip(*self._ends, strict=True))
                self._totals.add(returns, lengths, None if self._policies is None else self._policies[lanes])
                self._ends = []
            yield rows, group

    def sidecar(
        self, resume: ResumeState, hashes: tuple[str, str], device: str, gap: Gap | None = None
    ) -> Sidecar:
        record = self._totals.record(self._worker, self.seqs, self._rows.span, hashes, device, gap)
        return Sidecar(record, self._opening, resume, self._rows.began)


class PartFile:
    """A part's Parquet file, while it is written. `sums` are those of the worker's rows before it."""

    def __init__(self, store: Store, columns: Columns, worker: int, sums: statistics.Sums | None) -> None:
        self._store, self._columns, self.sums = store, columns, sums
        self.pending = store.retrying("begin a part", lambda: store.create(str(worker)))
        self._encoder = ParquetEncoder(columns, self.pending.write)

    def add(self, rows: int, group: Mapping[str, Cells]) -> None:
        self._encoder.add(rows, group)
        if self.sums is not None:
            self.sums = statistics.joined([self.sums, statistics.sums_of(self._columns, group)])

    def commit(self, sidecar: Sidecar) -> Sidecar:
        """Stores the part and its sidecar. The rename is the commit: a crash before it leaves no part."""
        with (file := self.pending).discarded_on_error():
            self._encoder.finish()
            file.finish()
            part = sidecar.part.model_copy(update={"nbytes": file.nbytes, "sha256": file.sha256})
            write_sidecar(self._store, sidecar := sidecar._replace(part=part, sums=self.sums))
            file.publish(part.name)
        return sidecar
