"""The sink of a worker that records: replay's own, with each chunk first written to a journal.

So whatever a learner is given is in the recording already. The dataset numbers chunks as the service does,
and a learner's keys are the dataset's, until a resumed service goes back to a checkpoint. It then passes over
the chunks that it makes again exactly. From the first that differs, they follow those recorded, after a gap.

Two more rules keep each chunk there once. A journal becomes a part only when replay has all its chunks for
good, since the next process makes any others again. And only a worker's newest process may begin or commit a
journal, since one that was given up for dead may still be running.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import secrets
import time
from collections.abc import Iterator
from typing import Protocol

from stepstream.datasets.format.columns import Columns
from stepstream.datasets.format.journal import Committer, Header, Journal, state_mark
from stepstream.datasets.format.parts import Series
from stepstream.datasets.format.store import DRAFT_PREFIX
from stepstream.datasets.write.recorded import Recorded
from stepstream.datasets.write.task_thread import TaskThread
from stepstream.replay.delivery.messages import Superseded
from stepstream.support.logs import log
from stepstream_proto.chunk import Chunk
from stepstream_proto.layout import MAX_AGE
from stepstream_proto.roles import ChunkSink, Start
from stepstream_workers.loop import Clock

_PART_BYTES, _PART_S = 64 << 20, 300.0
"""By default a journal is committed at this size or age, so that little is left to do when a service ends."""


class DeliveringSink(ChunkSink, Protocol):
    """Replay's sink, which can tell the chunks that it has for good from those still on their way."""

    @property
    def delivered(self) -> int:
        """The seq below which no later process of this worker will make a chunk again."""


class RecordingSink:
    """A ChunkSink around `replay`. It waits while the disk is behind.

    It holds two journals, and any more that have chunks on their way to replay, which bounds those.
    """

    def __init__(self, replay: DeliveringSink, series: Series, part_steps: int | None, clock: Clock) -> None:
        self._replay, self._series, self._clock = replay, series, clock
        self._store, self._worker, spec = series.store, series.worker, series.layout.spec
        self._part_chunks = -(-(part_steps or _PART_BYTES // Columns(spec).row_bytes) // spec.chunk_steps)
        self._committing = TaskThread("commit")
        self._journal: Journal | None = None
        self._closed: collections.deque[Journal] = collections.deque()
        """The journals that are full, and wait for their chunks to be delivered."""
        self._offset: int | None = None
        """What is added to the service's seqs. It is decided by the first chunk that is new."""
        self._owner_file, self._token = f"{DRAFT_PREFIX}owner-{self._worker}", secrets.token_bytes(8)
        with self._writing():
            self._store.write(self._owner_file, [self._token], "owner")

    @property
    def lost(self) -> int:
        return self._replay.lost

    def starts(self) -> Iterator[Start]:
        for start in self._replay.starts():
            with self._writing():
                self._close_journal()
                self._closed.clear()
                self._committing.wait()
                self._check_owner()
                self._committer = Committer(self._store, self._worker)
                # Replay never had the chunks from `start.seq` on, and they will be made again.
                self._committer.commit_all(before=start.seq)
                last = self._committer.last
                # If their seqs differ, an earlier service went back, and may not have caught up.
                may_repeat = last and (start.seq < last.resume.seq or last.part.stop != last.resume.seq)
                self._recorded = Recorded(self._series) if may_repeat else None
            self._offset, self._opens = None, state_mark(start.state)
            yield start

    def may_start(self, seq: int, policy_version: int) -> bool:
        self._commit_what_is_due()  # as when a slow learner holds the worker back
        return self._replay.may_start(seq, policy_version)

    def send(self, chunk: Chunk) -> None:
        with self._writing():
            self._committing.check()
            closes = state_mark(chunk.resume)
            if not (self._recorded and self._recorded.holds(chunk)):
                self._journal = self._journal or self._new_journal(chunk.seq)
                self._journal.append(chunk, closes)
            self._opens = closes
        self._replay.send(chunk)
        self._commit_what_is_due()

    def close(self) -> None:
        """Lets a commit under way end. Its other journals stay, for whoever comes next."""
        self._committing.pool.shutdown()
        with contextlib.suppress(OSError):  # it flushes what a full disk has already refused
            self._close_journal()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        phase = self._clock.read().phase
        self._clock.enter("record")
        with self._store.writing():
            yield
        self._clock.enter(phase)

    def _check_owner(self) -> None:
        """Raises Superseded if a later process of this worker has taken its journals over."""
        if self._store.read(self._owner_file) != self._token:
            raise Superseded

    def _new_journal(self, seq: int) -> Journal:
        self._check_owner()
        if self._offset is None:
            self._offset, self._recorded = self._offset_from(seq), None
        series = self._series
        header = Header(
            series.layout.spec.to_data(), series.workers, series.device, self._offset, self._opens
        )
        return Journal(self._store, self._worker, seq, header)

    def _close_journal(self) -> None:
        journal, self._journal = self._journal, None
        if journal is not None:
            self._closed.append(journal)
            journal.close()

    def _commit_what_is_due(self) -> None:
        """Closes the journal if it is full or old, and commits those that replay has been delivered."""
        journal = self._journal
        if journal and (
            len(journal.seqs) >= self._part_chunks or time.monotonic() > journal.opened_at + _PART_S
        ):
            with self._writing():
                self._close_journal()
        while self._closed and self._closed[0].seqs.stop <= self._replay.delivered:
            with self._writing():
                self._check_owner()
                self._committing.run(functools.partial(self._committer.commit, self._closed.popleft().name))

    def _offset_from(self, seq: int) -> int:
        """What to add to the service's seqs from `seq` on, so that they follow those recorded."""
        if (last := self._committer.last) is None:
            return 0
        spec = self._series.layout.spec
        furthest = self._recorded.stop if self._recorded else last.resume.seq
        if seq > furthest and self._opens is not None:
            steps = (seq - furthest) * spec.chunk_steps
            log.warning(
                "the recording lacks %d steps of worker %d, which it marks as a gap", steps, self._worker
            )
        if seq > furthest or self._opens == last.part.closes:
            return last.part.stop - last.resume.seq
        # The gap has room for the running episodes to have begun in it, so that their ids are new.
        least = last.part.stop + -(-MAX_AGE // spec.unroll) - min(seq, last.resume.seq)
        return least + -least % (spec.state_period or 1)
