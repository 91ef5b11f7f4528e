"""A learner's handle on a service."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from stepstream.arguments import whole
from stepstream.client.chunks import Follower, QueueReader
from stepstream.client.patience import Patience
from stepstream.client.prefetch import Fetch, Fetcher, Stream, onto_device
from stepstream.client.session import Session
from stepstream.cluster.driver import load
from stepstream.config import Config
from stepstream.control.messages import ENV, POLICY, Plan
from stepstream.errors import ServiceError, ServiceStopped
from stepstream.replay import episodes
from stepstream.replay.memory import memory_limit
from stepstream.stats import Stats
from stepstream.waiting import Deadline, check_timeout
from stepstream_proto import tree
from stepstream_proto.chunk import Chunk
from stepstream_proto.layout import Layout
from stepstream_proto.params import decode_params, encode_params
from stepstream_proto.records import Episodes, Evaluation, Rollout, Sequence, StepBatch, Transition
from stepstream_proto.spec import Spec
from stepstream_proto.stacks import step_batch
from stepstream_proto.tree import Tree

if TYPE_CHECKING:
    from stepstream.client.sampler import Sampler

T = TypeVar("T")
DATA_TIMEOUT_S = 300.0
CALL_TIMEOUT_S = 120.0
_BLOCK_BYTES = 4 << 20

log = logging.getLogger("stepstream")


class Run:
    """Made by `stepstream.start` or `stepstream.connect`. Close it, or use it in a `with`.

    Every wait takes a `timeout` in seconds (None for no limit) and then raises TimeoutError. An iterator's
    applies to each item, and the iterator can be used again afterwards. Once the service has ended, calls
    raise the error that ended it, or ServiceStopped.
    """

    def __init__(self, session: Session, plan: Plan, config: Config, spec: Spec) -> None:
        self.name, self.config, self.spec = plan.name, config, spec
        self.address = session.cluster.address
        self._session, self._shards, self._layout = session, session.shards(plan), Layout(spec)
        self._patience = Patience(config, session.check, lambda: self.stats(timeout=2))
        self._lock, self._pid, self._closed = threading.Lock(), os.getpid(), False
        self._sampler: Sampler | None = None
        self._queue: QueueReader | None = None
        self._fetchers: weakref.WeakSet[Fetcher[Any]] = weakref.WeakSet()
        self._episode_cursors, self._evaluation_cursor = [("", 0)] * plan.shards, ("", 0)
        atexit.register(self._close_at_exit)

    # Buffer mode

    def sample(self, batch_size: int, timeout: float | None = DATA_TIMEOUT_S) -> Transition:
        """One batch, drawn now. It reflects every earlier `update_priorities` of this Run."""
        fetch = self._fetch("sample", batch_size, sequences=False)
        batch: Transition = self._patience.wait(timeout, "a batch", lambda deadline: next(fetch(1, deadline)))
        return batch

    def batches(
        self,
        batch_size: int,
        timeout: float | None = DATA_TIMEOUT_S,
        *,
        prefetch: int | None = None,
        device: Any = None,
    ) -> Iterator[Transition]:
        """Endless batches, drawn ahead of need.

        Args:
            prefetch: the most batches that may have been drawn before the one in hand was asked for, and so
                how many updates a batch's priorities can be behind. By default: about 40 ms of the learner's
                appetite, and at most 8 MB.
            device: True, a JAX device or a sharding, to have them copied there ahead of need too.
        """
        return self._stream("batches", batch_size, False, timeout, prefetch, device)

    def sequences(
        self,
        batch_size: int,
        timeout: float | None = DATA_TIMEOUT_S,
        *,
        prefetch: int | None = None,
        device: Any = None,
    ) -> Iterator[Sequence]:
        """Like `batches`, with the sequences that `replay.sequence` describes."""
        return self._stream("sequences", batch_size, True, timeout, prefetch, device)

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Sets `abs(priorities)`, without waiting. Keys whose steps are gone are ignored, and counted."""
        if self.config.replay.sampler != "prioritized":
            raise ValueError("update_priorities needs replay.sampler=prioritized")
        self._session.check()
        (self._sampler or self._open_sampler()).update(keys, priorities)

    # Whole chunks

    def steps(self, timeout: float | None = DATA_TIMEOUT_S) -> Iterator[StepBatch]:
        """Chunks, in each worker's order.

        From a queue, each comes once; it is acknowledged when you ask for the next, or close. From a buffer,
        this follows the live stream without slowing it, and a gap in `seq` shows what it missed.
        """
        if self.config.replay.mode == "queue":
            return self._leased(
                lambda chunks: self._step_batch(chunks[0]), timeout, "a chunk", from_each=False
            )
        follower = Follower(self._shards, self.config.workers.count, self._layout)
        return self._each(timeout, "a chunk", lambda deadline: self._step_batch(follower.next(deadline)))

    def rollouts(self, timeout: float | None = DATA_TIMEOUT_S) -> Iterator[Rollout]:
        """The next chunk of every worker, side by side. Acknowledged like `steps`."""
        if self.config.replay.mode != "queue":
            raise ValueError("rollouts needs replay.mode=queue; from a buffer, use batches or steps")
        return self._leased(self._rollout, timeout, "a chunk from every worker", from_each=True)

    # Weights

    def publish(self, params: Tree, timeout: float | None = CALL_TIMEOUT_S) -> int:
        """Workers take these up at their next chunk. Returns the version: 1, 2, ...

        Leaves may be NumPy, JAX or PyTorch arrays. The tree, shapes and dtypes must be those of `params()`.
        """
        return self._session.publish(POLICY, encode_params(params), Deadline(timeout, "the coordinator"))

    def params(self, timeout: float | None = CALL_TIMEOUT_S) -> Tree:
        """The current weights, as NumPy arrays."""
        return decode_params(self._session.fetch(POLICY, Deadline(timeout, "the coordinator")))

    def publish_env_params(self, params: Tree, timeout: float | None = CALL_TIMEOUT_S) -> int:
        """Like `publish`, for the environment's parameters: a curriculum, with no recompile."""
        return self._session.publish(ENV, encode_params(params), Deadline(timeout, "the coordinator"))

    def env_params(self, timeout: float | None = CALL_TIMEOUT_S) -> Tree:
        return decode_params(self._session.fetch(ENV, Deadline(timeout, "the coordinator")))

    # Reports

    def episodes(self, timeout: float | None = CALL_TIMEOUT_S) -> Episodes:
        """Those finished since this Run's last call. Only the latest are kept; `dropped` counts the rest."""
        deadline = Deadline(timeout, "a shard")
        pairs = zip(self._shards, self._episode_cursors, strict=True)
        answers = [shard.call("episodes", *cursor, deadline=deadline) for shard, cursor in pairs]
        self._episode_cursors = [(epoch, count) for epoch, count, _ in answers]
        return episodes.join(found for _, _, found in answers)

    def evaluate(self, timeout: float | None = DATA_TIMEOUT_S) -> Evaluation:
        """Waits for an evaluation worker's score of the current weights and environment parameters."""
        if not self.config.eval.workers:
            raise ValueError("evaluate needs eval.workers to be at least 1")
        deadline, version = Deadline(timeout, "an evaluation worker's score"), None
        while True:
            version, score = self._session.ask("evaluate", version, deadline=deadline)
            if score is not None:
                return Evaluation._make(score)
            deadline.check()

    def evaluations(self, timeout: float | None = CALL_TIMEOUT_S) -> list[Evaluation]:
        """What the evaluation workers have scored since this Run's last call, oldest first."""
        if not self.config.eval.workers:
            raise ValueError("evaluations needs eval.workers to be at least 1")
        deadline = Deadline(timeout, "the coordinator")
        epoch, count, found = self._session.ask("evaluations", *self._evaluation_cursor, deadline=deadline)
        self._evaluation_cursor = epoch, count
        return list(found)

    def stats(self, timeout: float | None = CALL_TIMEOUT_S) -> Stats:
        deadline = Deadline(timeout, "the coordinator and every shard to report")
        if self._sampler is not None:
            self._sampler.refresh(deadline)
        stats: Stats = self._session.ask("stats", deadline=deadline)
        return dataclasses.replace(
            stats, dropped_priority_updates=self._sampler.dropped_updates if self._sampler else 0
        )

    # The service

    def checkpoint(self, timeout: float | None = 600) -> Path:
        """Saves the whole service now, and returns the checkpoint's folder. Sampling goes on meanwhile."""
        if self.config.checkpoint.dir is None:
            raise ValueError("checkpoint needs checkpoint.dir in the service's config")
        deadline = Deadline(timeout, "a checkpoint")
        if self._sampler is not None:
            self._sampler.refresh(deadline)
        return Path(self._session.checkpoint(deadline))

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for the service to be stopped, and returns whether it was. Raises if it failed."""
        check_timeout(timeout)
        if not self._session.ended.wait(timeout):
            return False
        with contextlib.suppress(ServiceStopped):
            self._session.check()
        return True

    def close(self, *, acknowledge: bool = True) -> None:
        """Ends the service if this Run started it, and otherwise only leaves. Safe to repeat.

        With `acknowledge=False`, as when a `with` block raises, the queued chunk in hand goes out again.
        """
        with self._lock:
            if self._closed or self._pid != os.getpid():
                return
            self._closed = True
        atexit.unregister(self._close_at_exit)
        try:
            self._session.hush()
            for fetcher in list(self._fetchers):
                fetcher.join()
            if self._queue is not None:
                self._queue.leave(acknowledge=acknowledge)
            if self._sampler is not None:
                self._sampler.refresh(Deadline(0, "a shard to take the last priorities"))
        except TimeoutError as error:
            log.warning("%s", error)
        except (ServiceError, ValueError):
            pass  # the service has ended, so there is nobody to tell
        finally:
            self._sampler = None
            self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(acknowledge=kind is None)

    def __repr__(self) -> str:
        return f"<stepstream.Run {self.name!r} at {self.address}{', closed' if self._closed else ''}>"

    def _close_at_exit(self) -> None:
        self.close(acknowledge=not hasattr(sys, "last_value"))

    def _open_sampler(self) -> Sampler:
        from stepstream.client.sampler import Sampler  # loads Numba, which a queue never needs

        with self._lock:
            self._session.check()
            if self._sampler is None:
                node = load().get_runtime_context().get_node_id()
                self._sampler = Sampler(self.config, self._layout, self._shards, node)
                self._session.every(0.25, self._sampler.refresh)
            return self._sampler

    def _fetch(self, method: str, batch_size: int, *, sequences: bool) -> Fetch[Any]:
        replay, size = self.config.replay, whole("batch_size", batch_size, 1)
        if replay.mode == "queue":
            raise ValueError(f"{method} needs replay.mode=buffer; from a queue, use steps or rollouts")
        if sequences and replay.sequence is None:
            raise ValueError("sequences needs replay.sequence, such as {length: 80, period: 40}")
        if not sequences and replay.sequence and replay.sampler == "prioritized":
            raise ValueError(f"{method} cannot be used: with replay.sequence, priorities belong to sequences")
        sampler = self._sampler or self._open_sampler()
        if (
            n_bytes := size * sampler.kinds[sequences].row_bytes
        ) > _BLOCK_BYTES and n_bytes > memory_limit() // 4:
            raise ValueError(f"batch_size={size:_} makes batches of {n_bytes / 2**30:,.1f} GiB; lower it")

        def fetch(count: int, deadline: Deadline) -> Iterator[Any]:
            self._session.check()
            return sampler.block(count * size, sequences, deadline).batches(size)

        return fetch

    def _stream(
        self,
        method: str,
        size: int,
        sequences: bool,
        timeout: float | None,
        prefetch: int | None,
        device: Any,
    ) -> Iterator[Any]:
        check_timeout(timeout)
        fetch, what = self._fetch(method, size, sequences=sequences), "a batch"
        kind = self._open_sampler().kinds[sequences]
        limit = 2 * max(1, _BLOCK_BYTES // (size * kind.row_bytes))
        if ratio := self.config.replay.samples_per_insert:  # a request is no larger than one insert allows
            limit = min(limit, 2 * max(1, int(ratio * self.spec.chunk_steps) // (size * (kind.length or 1))))
        if prefetch is not None:
            limit = min(limit, whole("prefetch", prefetch, 0))
        if device is not None and device is not False:
            fetch = onto_device(fetch, device)
        if not limit:
            return self._each(timeout, what, lambda deadline: next(fetch(1, deadline)))
        fetcher = Fetcher(fetch, limit)
        self._fetchers.add(fetcher)
        return Stream(lambda: self._patience.wait(timeout, what, fetcher.take), fetcher)

    def _each(self, timeout: float | None, what: str, get: Callable[[Deadline], T]) -> Iterator[T]:
        check_timeout(timeout)
        return Stream(lambda: iter((self._patience.wait(timeout, what, get),)))

    def _leased(
        self, build: Callable[[list[Chunk]], T], timeout: float | None, what: str, *, from_each: bool
    ) -> Iterator[T]:
        with self._lock:
            self._session.check()
            if self._queue is None:
                holder = self._session.holder
                self._queue = QueueReader(self._shards, self._layout, lambda: max(0, holder.version(POLICY)))
                self._session.every(min(1.0, self.config.replay.lease_s / 6), self._queue.keep_alive)
            queue = self._queue
        return self._each(timeout, what, lambda deadline: queue.next(build, deadline, from_each=from_each))

    def _step_batch(self, chunk: Chunk) -> StepBatch:
        return step_batch(chunk, self._layout, self.config.replay.gamma)

    def _rollout(self, chunks: list[Chunk]) -> Rollout:
        batches = [self._step_batch(chunk) for chunk in chunks]
        return Rollout(
            tree.map_leaves(
                lambda *parts: np.concatenate(parts, axis=1), *(b.transitions() for b in batches)
            ),
            tree.map_leaves(lambda *parts: np.concatenate(parts), *(b.first_state for b in batches)),
        )
