"""Writes a worker's parts. Encoding and committing each have a thread, so both overlap the unroll."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq

from stepstream.datasets.manifest import Part, Totals, part_name
from stepstream.datasets.rows import Rows
from stepstream.datasets.sidecar import FRESH, Sidecar, state_hash, write_sidecar
from stepstream.datasets.store import Draft, Store
from stepstream.errors import DatasetError
from stepstream_proto import tree
from stepstream_proto.chunk import Chunk
from stepstream_proto.layout import TERMINATED, Layout

PART_BYTES = 256 << 20
"""Of rows in memory, for a part whose size was not set. On disk it is smaller."""


class Stretch(NamedTuple):
    """Chunks `seq` to `stop - 1` of one worker, all still to be written."""

    seq: int
    stop: int
    after: str | None = None
    """The part that ends where it begins."""
    must_close: str | None = None
    """Where it fills a gap: the hash of the state that the next part opens with."""


class _Stage:
    """A thread that runs one task while the next is prepared. Every later call raises a task's error."""

    def __init__(self, name: str) -> None:
        self._pool = ThreadPoolExecutor(1, f"stepstream-{name}")
        self._task: Future[None] | None = None

    def run(self, task: Callable[..., None], *args: Any) -> None:
        self.wait()
        self._task = self._pool.submit(task, *args)

    def wait(self) -> None:
        if self._task is not None:
            self._task.result()

    def check(self) -> None:
        if self._task is not None and self._task.done():
            self._task.result()

    def close(self) -> None:
        self._pool.shutdown()


class _Tally:
    """What is known of a part before its last chunk."""

    def __init__(self, first: Chunk, layout: Layout) -> None:
        frames = tree.leaves(layout.steps.read(first.sections).frame)
        self.seq, self.opening = first.seq, [leaf[:, : layout.spec.depth].copy() for leaf in frames]
        self.terminated, self.returns, self.lengths = 0, Totals(), Totals()

    def add(self, chunk: Chunk, layout: Layout) -> None:
        if chunk.n_ends:
            ends, (t, lane) = layout.ends.columns, chunk.end_places(layout)
            marks = layout.steps.columns.marks.read(chunk.sections)[lane, t + layout.spec.depth - 1]
            self.terminated += int(np.count_nonzero(marks & TERMINATED))
            self.returns = Totals.joined([self.returns, Totals.of(ends.episode_return.read(chunk.sections))])
            self.lengths = Totals.joined([self.lengths, Totals.of(ends.length.read(chunk.sections))])


class Writer:
    """Takes a stretch's chunks in order. It holds at most two row groups, and two parts not yet committed."""

    def __init__(
        self,
        store: Store,
        layout: Layout,
        stretch: Stretch,
        before: Sidecar | None,
        *,
        worker: int,
        workers: int,
        part_steps: int | None,
        device: str,
    ) -> None:
        self._store, self._layout, self._stretch = store, layout, stretch
        self._worker, self._device, spec = worker, device, layout.spec
        began = np.zeros(spec.envs, np.int64) if before is None else before.began
        self._opens = FRESH if before is None else before.part.closes
        self._rows = Rows(layout, worker, workers, stretch.seq * spec.unroll, began)
        steps = part_steps or PART_BYTES // self._rows.columns.row_bytes
        self._part_chunks = -(-max(1, steps) // spec.chunk_steps)
        self._encoder, self._committer = _Stage("encode"), _Stage("commit")
        self._tally: _Tally | None = None
        self._file: tuple[Draft, Any] | None = None
        self.committed: collections.deque[Part] = collections.deque()
        """For the caller to take."""
        self.nbytes = 0
        """Written so far, committed or not."""

    def add(self, chunk: Chunk) -> None:
        """Waits only while the disk is behind. Nothing refers to the chunk's memory afterwards."""
        self._committer.check()
        tally = self._tally = self._tally or _Tally(chunk, self._layout)
        tally.add(chunk, self._layout)
        stop = chunk.seq + 1
        is_last = stop in (tally.seq + self._part_chunks, self._stretch.stop)
        for table in self._rows.add(chunk, flush=is_last):
            self._encoder.run(self._encode, table)
        if not is_last:
            return
        assert chunk.resume is not None
        resume = chunk.resume._replace(data=chunk.resume.data.copy())
        part = Part(
            worker=self._worker,
            seq=tally.seq,
            chunks=stop - tally.seq,
            group_span=self._rows.span,
            nbytes=0,
            sha256="",
            opens=self._opens,
            closes=state_hash(resume),
            device=self._device,
            terminated=tally.terminated,
            returns=tally.returns,
            lengths=tally.lengths,
        )
        if stop == self._stretch.stop and self._stretch.must_close not in (None, part.closes):
            raise DatasetError(
                f"{part.name} cannot be made again here: its steps do not lead into those of "
                f"{part_name(self._worker, stop)}. Use the kind of device and the library versions that "
                "`stepstream inspect` names, or delete the worker's later parts too"
            )
        self._opens, self._tally = part.closes, None
        self._encoder.run(self._seal, Sidecar(part, tally.opening, resume, self._rows.began))

    def finish(self) -> None:
        """Returns once every part is committed."""
        self._encoder.wait()
        self._committer.wait()

    def close(self) -> None:
        """Lets a commit under way end, and drops an unfinished part."""
        self._encoder.close()
        self._committer.close()
        if self._file is not None:
            (draft, parquet), self._file = self._file, None
            draft.discard()
            with contextlib.suppress(Exception):  # it may fail again with what stopped it
                if parquet is not None:
                    parquet.close()

    def _encode(self, table: Any) -> None:
        if self._file is None:
            draft, columns = Draft(self._store, str(self._worker)), self._rows.columns
            self._file = draft, None  # so that it is discarded if its first bytes already fail
            self._file = draft, pq.ParquetWriter(draft, columns.schema, **columns.writer_options(table))
        draft, parquet = self._file
        before = draft.nbytes
        parquet.write_table(table, row_group_size=len(table))
        self.nbytes += draft.nbytes - before

    def _seal(self, sidecar: Sidecar) -> None:
        assert self._file is not None
        draft, parquet = self._file
        parquet.close()
        part = sidecar.part.model_copy(update={"nbytes": draft.nbytes, "sha256": draft.sha256})
        self._committer.run(self._commit, draft, sidecar._replace(part=part))
        self._file = None

    def _commit(self, draft: Draft, sidecar: Sidecar) -> None:
        """The rename is the commit: whatever is cut off before it leaves no part."""
        try:
            draft.finish()
            write_sidecar(self._store, sidecar)
            draft.publish(sidecar.part.name)
        except BaseException:
            draft.discard()
            raise
        self.committed.append(sidecar.part)
