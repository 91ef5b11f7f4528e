"""The sink of a collection: it writes a worker's chunks as parts.

One thread encodes row groups and another commits finished parts, so both overlap the making of chunks.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator

import numpy as np

from stepstream.datasets.format.columns import Columns
from stepstream.datasets.format.manifest import Built, Part, part_name
from stepstream.datasets.format.parts import PART_BYTES, PartWriter, Series, opening_of
from stepstream.datasets.format.sidecar import read_sidecar, state_hash
from stepstream.datasets.format.store import PendingFile
from stepstream.datasets.write.assignments import Assignment, SinkReport
from stepstream.datasets.write.task_thread import TaskThread
from stepstream.errors import DatasetError
from stepstream_proto.chunk import Chunk, ResumeState
from stepstream_proto.roles import Start


class ParquetSink:
    """The ChunkSink of a dataset. `assignment` waits until the driver has given one.

    It holds at most two row groups, and two parts that are not yet committed. A WriteFailed from it is one
    that the Store could not get past; if `is_transient`, a new worker can carry on from the last part.
    """

    lost = 0
    """A worker that dies makes its unfinished part again, so no chunk is ever lost."""

    def __init__(
        self, series: Series, built: Built, part_steps: int | None, assignment: Callable[[], Assignment]
    ) -> None:
        self._series, self._built, self._assignment = series, built, assignment
        self._part_steps = part_steps or PART_BYTES // Columns(series.layout.spec).row_bytes
        self._encoding, self._committing = TaskThread("encode"), TaskThread("commit")
        self._part: PartWriter | None = None
        self._files: list[PendingFile] = []
        self._committed: list[Part] = []
        self._chunks = 0

    def starts(self) -> Iterator[Start]:
        """One for each gap between the worker's parts, and one for what follows the last."""
        for chunks in self._assignment().ranges:
            seq, stop, after, _ = self._range = chunks
            with (
                self._series.store.writing()
            ):  # what the caller raises between two starts does not come in here
                last = self._last = None if after is None else read_sidecar(self._series.store, after)
                self._began = last.began if last else np.zeros(self._series.layout.spec.envs, np.int64)
                yield Start(seq, last.resume if last else None, stop)
                self._encoding.wait()
                self._committing.wait()

    def may_start(self, seq: int, policy_version: int) -> bool:
        return True

    def send(self, chunk: Chunk) -> None:
        """Takes a copy of the next chunk. It waits only while the disk or the network is behind."""
        with self._series.store.writing():
            self._committing.check()
            if (part := self._part) is None:
                opening = opening_of(self._series.layout, chunk)
                part = self._part = PartWriter(
                    self._series, chunk.seq, opening, self._began, self._encoding.run
                )
                self._files.append(part.file)
            part.add_chunk(chunk)
            if part.steps >= self._part_steps or chunk.seq + 1 == self._range.stop:
                assert chunk.resume is not None
                part.flush()
                commit = functools.partial(self._commit, part, copy.deepcopy(chunk.resume))
                self._encoding.run(lambda: self._committing.run(commit))
                self._began, self._part = part.began, None
        self._chunks += 1

    def report(self, parts_known: int = 0) -> SinkReport:
        """What it has written, without the first `parts_known` parts. Any thread may call it."""
        n_parts, nbytes = len(self._committed), sum(file.nbytes for file in self._files)
        return SinkReport(
            self._built, self._chunks, nbytes, n_parts, tuple(self._committed[parts_known:n_parts])
        )

    def close(self) -> None:
        """Lets a commit under way end, and drops an unfinished part."""
        self._encoding.pool.shutdown()
        self._committing.pool.shutdown()
        for file in self._files[len(self._committed) :]:
            file.discard()

    def _commit(self, part: PartWriter, resume: ResumeState) -> None:
        worker, closes = self._series.worker, state_hash(resume)
        if resume.seq == self._range.stop and self._range.must_close not in (None, closes):
            raise DatasetError(
                f"{part_name(worker, part.seq)} cannot be made again here: its steps do not lead into those "
                f"of {part_name(worker, resume.seq)}. Use the kind of device and the library versions "
                "that `stepstream inspect` names, or delete the worker's later parts too"
            )
        self._last = part.commit(self._last, resume, closes)
        self._committed.append(self._last.part)
