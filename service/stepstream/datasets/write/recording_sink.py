"""The sink of a worker that records: replay's own, with each chunk first written to a journal.

So whatever a learner is given is in the recording already. The dataset numbers chunks as the service does,
and a learner's keys are the dataset's, until a resumed service goes back to a checkpoint. Its chunks then
follow those already recorded, after a gap.
"""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Iterator

from stepstream.datasets.format.columns import Columns
from stepstream.datasets.format.journal import Committer, Header, Journal, state_mark
from stepstream.datasets.format.parts import Series
from stepstream.datasets.write.task_thread import TaskThread
from stepstream_proto.chunk import Chunk
from stepstream_proto.layout import MAX_AGE
from stepstream_proto.roles import ChunkSink, Start
from stepstream_workers.loop import Clock

_PART_BYTES, _PART_S = 64 << 20, 300.0
"""By default a journal is committed at this size or age, so that little is left to do when a service ends."""

log = logging.getLogger("stepstream")


class WriteFailed(Exception):
    """An OSError of the recording's, and not of the user's environment."""

    def __init__(self, cause: OSError) -> None:
        super().__init__(str(cause))
        self.cause = cause


class RecordingSink:
    """A ChunkSink around `replay`. It holds at most two journals, and waits while the disk is behind."""

    def __init__(self, replay: ChunkSink, series: Series, part_steps: int | None, clock: Clock) -> None:
        self._replay, self._store, self._worker, self._clock = replay, series.store, series.worker, clock
        spec = self._spec = series.layout.spec
        self._header = Header(spec.to_data(), series.workers, series.device, 0, None)
        self._part_chunks = -(-(part_steps or _PART_BYTES // Columns(spec).row_bytes) // spec.chunk_steps)
        self._committer, self._committing = Committer(series.store, self._worker), TaskThread("commit")
        self._journal: Journal | None = None
        self._due = math.inf

    @property
    def lost(self) -> int:
        return self._replay.lost

    def starts(self) -> Iterator[Start]:
        for start in self._replay.starts():
            # Replay never had the chunks from `start.seq` on, and they will be made again.
            with self._writing():
                self._committer.commit_all(before=start.seq)
            opens = None if start.state is None else state_mark(start.state)
            self._header = self._header._replace(offset=self._offset(start.seq, opens), opens=opens)
            yield start
            with self._writing():
                self._commit()
                self._committing.wait()

    def may_start(self, seq: int, policy_version: int) -> bool:
        if time.monotonic() > self._due:  # as when a slow learner holds the worker back
            with self._writing():
                self._commit()
        return self._replay.may_start(seq, policy_version)

    def send(self, chunk: Chunk) -> None:
        with self._writing():
            self._committing.check()
            if self._journal is None:
                self._journal = Journal(
                    self._store, self._worker, chunk.seq + self._header.offset, self._header
                )
                self._due = time.monotonic() + _PART_S
            self._closes = self._journal.append(chunk)
        self._replay.send(chunk)
        if self._journal.chunks >= self._part_chunks:
            with self._writing():
                self._commit()

    def close(self) -> None:
        """Lets a commit under way end. An open journal stays, for whoever comes next."""
        self._committing.pool.shutdown()
        if self._journal is not None:
            with contextlib.suppress(OSError):  # it flushes what a full disk has already refused
                self._journal.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        phase = self._clock.read().phase
        self._clock.enter("record")
        try:
            yield
        except OSError as error:
            raise WriteFailed(error) from None
        self._clock.enter(phase)

    def _commit(self) -> None:
        if (journal := self._journal) is not None:
            self._journal, self._due, self._header = None, math.inf, self._header._replace(opens=self._closes)
            journal.close()
            self._committing.run(lambda: self._committer.commit(journal.name))

    def _offset(self, seq: int, opens: str | None) -> int:
        """What to add to the service's seqs from `seq` on, so that they follow those recorded."""
        if (last := self._committer.last) is None:
            return 0
        offset, unroll = last.part.stop - last.resume.seq, self._spec.unroll
        if seq > last.resume.seq and opens is not None:
            steps = (seq - last.resume.seq) * self._spec.chunk_steps
            log.warning(
                "the recording lacks %d steps of worker %d, which it marks as a gap", steps, self._worker
            )
        if seq > last.resume.seq or opens == last.part.closes:
            return offset
        # The gap has room for the running episodes to have begun in it, so that their ids are new.
        least = last.part.stop + -(-MAX_AGE // unroll) - seq
        return least + -least % (self._spec.state_period or 1)
