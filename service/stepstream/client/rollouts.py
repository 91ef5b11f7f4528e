"""Rollouts: the next chunk of each of some workers, side by side, copied once into their final arrays."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from stepstream.client.chunks import QueueReader, RingChunk, chunk_ids
from stepstream.replay.sampling.blocks import BlockType
from stepstream.replay.sampling.reader import Reader
from stepstream.replay.store.ring import Ring
from stepstream.support.waiting import SLICE_S, Deadline, spawn
from stepstream_proto import tree
from stepstream_proto.chunk import Chunk
from stepstream_proto.layout import Layout
from stepstream_proto.records import Rollout, Transition

_SLOT, _LANE, _T, _SEQ = range(4)


class RolloutBuilder:
    """Turns one chunk of each of `workers` into a Rollout, with the kernel that gathers a buffer's rows."""

    def __init__(self, layout: Layout, gamma: float, workers: Sequence[int]) -> None:
        self._layout, self._gamma, self._kind = layout, gamma, BlockType(layout.spec)
        envs, unroll = layout.spec.envs, layout.spec.unroll
        self._shape = unroll, len(workers) * envs
        self.nbytes = self._kind.row_bytes * len(workers) * envs * unroll
        t, lane = np.divmod(np.arange(envs * unroll), envs)
        self._rows = np.zeros((envs * unroll, 4), np.int64)
        self._rows[:, _T], self._rows[:, _LANE] = t, lane
        self._places = [t * self._shape[1] + lane + column * envs for column in range(len(workers))]
        self._own = Ring.create(layout, 0, dict.fromkeys(workers, 1), None, False)
        """For chunks that came through Ray. Its memory costs nothing until one does."""
        self._readers: weakref.WeakKeyDictionary[Ring, Reader] = weakref.WeakKeyDictionary()

    def build(self, chunks: Sequence[Chunk]) -> Rollout:
        block, rows = self._kind.block(self._shape[0] * self._shape[1]), self._rows
        for chunk, places in zip(chunks, self._places, strict=True):
            ring, rows[:, _SLOT] = self._locate(chunk)
            rows[:, _SEQ] = chunk.seq
            if ring not in self._readers:
                self._readers[ring] = Reader(weakref.proxy(ring), self._kind, 1, self._gamma)
            self._readers[ring].read(block, places, rows, None)
        transitions: Transition = self._kind.record(
            leaf.reshape(self._shape + leaf.shape[1:]) for leaf in block.finish().leaves
        )
        first_state = tree.map_leaves(
            lambda column: np.concatenate([column.read(chunk.sections)[0] for chunk in chunks]),
            self._layout.starts.columns,
        )
        return Rollout(transitions, first_state)

    def _locate(self, chunk: Chunk) -> tuple[Ring, int]:
        if isinstance(chunk, RingChunk):
            return chunk.ring, chunk.slot
        self._own.write(chunk)
        return self._own, self._own.slot(chunk.worker, 0)


class Rollouts:
    """One iterator's rollouts. With `ahead`, a thread builds the next while the learner uses the last.

    That thread only looks at the next chunks, and leases none, so it changes nothing about who gets what.
    `before` is called each time that the learner asks.
    """

    def __init__(
        self,
        queue: QueueReader,
        workers: Sequence[int],
        build: Callable[[Sequence[Chunk]], Rollout],
        ahead: bool,
        before: Callable[[Deadline], None] | None = None,
    ) -> None:
        self._queue, self._workers, self._build, self._before = queue, workers, build, before
        self._building, self._is_due, self._is_closed = threading.Lock(), threading.Event(), False
        self._built: tuple[list[tuple[int, int]], Rollout] | None = None
        self._thread = spawn(self._build_ahead, "prefetch") if ahead else None

    def next(self, deadline: Deadline) -> Rollout:
        if self._before is not None:
            self._before(deadline)
        self._is_due.clear()
        rollout = self._queue.next(self._take, deadline, workers=self._workers)
        self._is_due.set()
        return rollout

    def stop(self) -> None:
        self._is_closed = True
        self._is_due.set()

    def join(self) -> None:
        self.stop()
        if self._thread is not None:
            self._thread.join(30)

    def _take(self, chunks: list[Chunk]) -> Rollout:
        with self._building:
            built, self._built = self._built, None
            return built[1] if built and built[0] == chunk_ids(chunks) else self._build(chunks)

    def _build_ahead(self) -> None:
        while self._is_due.wait() and not self._is_closed:
            chunks = None
            # Whatever goes wrong here goes wrong again in `next`, which tells the learner.
            with contextlib.suppress(Exception):
                chunks = self._queue.peek(self._workers, Deadline(SLICE_S, "the next chunks"))
            with self._building, contextlib.suppress(Exception):
                if self._is_due.is_set() and not self._is_closed and chunks != []:
                    self._is_due.clear()
                    self._built = (chunk_ids(chunks), self._build(chunks)) if chunks else None
