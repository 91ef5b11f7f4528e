"""The Parquet sink: it writes a worker's chunks as parts, files that each hold some consecutive chunks.

One thread encodes row groups and another commits finished parts, so both overlap the making of chunks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from stepstream.datasets.format.columns import Columns
from stepstream.datasets.format.encoder import Cells
from stepstream.datasets.format.manifest import Part, part_name
from stepstream.datasets.format.sidecar import FRESH, Sidecar, read_sidecar, state_hash
from stepstream.datasets.format.store import Store
from stepstream.datasets.write.assignments import Assignment, SinkReport
from stepstream.datasets.write.parts import PART_BYTES, PartBuilder, PartFile
from stepstream.datasets.write.provenance import built_by
from stepstream.datasets.write.task_thread import TaskThread
from stepstream.errors import DatasetError
from stepstream_proto.chunk import Chunk
from stepstream_proto.roles import Start

if TYPE_CHECKING:
    from stepstream_workers.source import Source


class ParquetSink:
    """The ChunkSink of a dataset. `assignment` waits until the driver has given one.

    It holds at most two row groups, and two parts that are not yet committed. An OSError from it is one that
    the Store could not get past; if `is_transient`, a new worker can carry on from the last committed part.
    """

    lost = 0
    """A worker that dies makes its unfinished part again, so no chunk is ever lost."""

    def __init__(
        self,
        store: Store,
        source: Source[Any],
        part_steps: int | None,
        device: str,
        assignment: Callable[[], Assignment],
    ) -> None:
        self._store, self._source, self._part_steps, self._assignment = store, source, part_steps, assignment
        self._built, self._columns = built_by(source, device), Columns(source.spec)
        self._encoding, self._committing = TaskThread("encode"), TaskThread("commit")
        self._part: PartBuilder | None = None
        self._file: PartFile | None = None
        self._chunks = self._nbytes = 0
        self._committed: list[Part] = []

    def starts(self) -> Iterator[Start]:
        """One for each gap between the worker's parts, and one for what follows the last."""
        for chunks in self._assignment().ranges:
            seq, stop, after, _ = self._range = chunks
            before = None if after is None else read_sidecar(self._store, after)
            self._began = before.began if before else np.zeros(self._source.spec.envs, np.int64)
            self._opens, self._sums = (before.part.closes, before.sums) if before else (FRESH, {})
            yield Start(seq, before.resume if before else None, stop)
            self._encoding.wait()
            self._committing.wait()

    def may_start(self, seq: int, policy_version: int) -> bool:
        return True

    def send(self, chunk: Chunk) -> None:
        """Takes a copy of the next chunk. It waits only while the disk or the network is behind."""
        self._committing.check()
        source = self._source
        if (part := self._part) is None:
            policies = source.deal.policies if source.deal else None
            part = self._part = PartBuilder(source.layout, source.job.workers, chunk, self._began, policies)
        steps = (len(part.seqs) + 1) * source.spec.chunk_steps
        is_full = steps >= (self._part_steps or PART_BYTES // self._columns.row_bytes)
        is_last = is_full or chunk.seq + 1 == self._range.stop
        for rows, group in part.add(chunk, is_last=is_last):
            self._encoding.run(self._encode, rows, group)
        if is_last:
            self._encoding.run(self._finish_file, self._close_part(part, chunk))
        self._chunks += 1

    def report(self, parts_known: int = 0) -> SinkReport:
        """Any thread may call it."""
        n_parts = len(self._committed)
        parts = tuple(self._committed[parts_known:n_parts])
        return SinkReport(self._built, self._chunks, self._nbytes, n_parts, parts)

    def close(self) -> None:
        """Lets a commit under way end, and drops an unfinished part."""
        self._encoding.pool.shutdown()
        self._committing.pool.shutdown()
        if self._file is not None:
            self._file.pending.discard()

    def _close_part(self, part: PartBuilder, last: Chunk) -> Sidecar:
        """The part's sidecar, but for the size and checksum of a file that is still being encoded."""
        assert last.resume is not None
        resume = last.resume._replace(data=last.resume.data.copy())
        sidecar = part.sidecar(resume, (self._opens, state_hash(resume)), self._built.device)
        record = sidecar.part
        if record.stop == self._range.stop and self._range.must_close not in (None, record.closes):
            raise DatasetError(
                f"{record.name} cannot be made again here: its steps do not lead into those of "
                f"{part_name(record.worker, record.stop)}. Use the kind of device and the library versions "
                "that `stepstream inspect` names, or delete the worker's later parts too"
            )
        self._opens, self._began, self._part = record.closes, sidecar.began, None
        return sidecar

    def _encode(self, rows: int, group: dict[str, Cells]) -> None:
        file = self._file = self._file or PartFile(
            self._store, self._columns, self._source.worker, self._sums
        )
        before = file.pending.nbytes
        file.add(rows, group)
        self._nbytes += file.pending.nbytes - before

    def _finish_file(self, sidecar: Sidecar) -> None:
        assert self._file is not None
        self._committing.run(self._commit, self._file, sidecar)
        self._sums, self._file = self._file.sums, None

    def _commit(self, file: PartFile, sidecar: Sidecar) -> None:
        self._committed.append(file.commit(sidecar).part)
