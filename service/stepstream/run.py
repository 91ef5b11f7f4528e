"""A learner's handle on a service."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from stepstream.checkpoints.folder import Checkpoints
from stepstream.client.chunks import Follower, QueueReader
from stepstream.client.devices import copier
from stepstream.client.prefetch import Stream
from stepstream.client.session import Session
from stepstream.client.timeouts import TimeoutExplainer
from stepstream.config import Config
from stepstream.config.checks import check_scale
from stepstream.control.messages import ENV, POLICY
from stepstream.control.plan import Plan
from stepstream.control.service_file import LearnerState
from stepstream.control.shard.buffer_server import BufferClient
from stepstream.control.shard.shard_server import QueueClient, ShardClient
from stepstream.errors import ServiceError, ServiceStopped
from stepstream.replay.store import episodes
from stepstream.stats import Stats
from stepstream.support.arguments import fraction, whole
from stepstream.support.waiting import Deadline, check_timeout
from stepstream_proto.chunk import Chunk
from stepstream_proto.last_info import last_info_specs
from stepstream_proto.layout import Layout
from stepstream_proto.like import as_like, observations_like
from stepstream_proto.params import decode_params, decode_state, encode_state
from stepstream_proto.records import Episodes, Evaluation, GoalBatch, Rollout, Sequence, StepBatch, Transition
from stepstream_proto.spec import Spec
from stepstream_proto.stacks import step_batch
from stepstream_proto.static import check_static
from stepstream_proto.tree import Tree

if TYPE_CHECKING:
    from stepstream.client.batches import Batches
    from stepstream.client.rollouts import Rollouts
    from stepstream.control.supervisor.supervisor import Supervisor

T = TypeVar("T")
DATA_TIMEOUT_S = 300.0
CALL_TIMEOUT_S = 120.0
_BUILD_AHEAD_BYTES = 256 << 10
"""A smaller rollout takes less time to build than a thread takes to ask for it."""

log = logging.getLogger("stepstream")


class Run:
    """Made by `stepstream.start` or `stepstream.connect`. Close it, or use it in a `with`.

    Every wait takes a `timeout` in seconds (None for no limit) and then raises TimeoutError. An iterator's
    applies to each item, and the iterator can be used again afterwards. Once the service has ended, calls
    raise the error that ended it, or ServiceStopped.
    """

    def __init__(
        self,
        session: Session,
        plan: Plan,
        config: Config,
        spec: Spec,
        address: str,
        opened: contextlib.ExitStack,
        supervisor: Supervisor | None = None,
    ) -> None:
        """`opened` closes the session, the cluster and, in the process that started it, the supervisor."""
        self.name, self.config, self.spec, self.address = plan.name, config, spec, address
        self._session, self._opened, self._supervisor = session, opened, supervisor
        self._peers = [session.peer(plan.shard_name(i)) for i in range(plan.shards)]
        self._layout, self._most_workers = Layout(spec), plan.workers
        self._explainer = TimeoutExplainer(config, session.check, lambda: session.stats(Deadline(3, "")))
        self._lock, self._pid, self._closed = threading.Lock(), os.getpid(), False
        self._resumed, self._has_other_ranks = plan.resumed, False
        self._batches: Batches | None = None
        self._queue: QueueReader | None = None
        self._rollouts: weakref.WeakSet[Rollouts] = weakref.WeakSet()
        self._episode_cursors, self._evaluation_cursor = [episodes.EpisodeCursor()] * plan.shards, ("", 0)
        atexit.register(self._close_at_exit)

    # Buffer mode

    def sample(
        self, batch_size: int, timeout: float | None = DATA_TIMEOUT_S, *, like: Tree = None
    ) -> Transition:
        """One batch, drawn now. It reflects every earlier `update_priorities` of this Run."""
        batch: Transition = next(self._stream("sample", batch_size, timeout, 0, None, like))
        return batch

    def batches(
        self,
        batch_size: int,
        timeout: float | None = DATA_TIMEOUT_S,
        *,
        prefetch: int | None = None,
        device: Any = None,
        like: Tree = None,
    ) -> Iterator[Transition]:
        """Endless batches, drawn ahead of need.

        Args:
            prefetch: the most batches that may have been drawn before the one in hand was asked for, and so
                how many updates a batch's priorities can be behind. By default: about 40 ms of the learner's
                appetite, and at most 8 MB (128 MB from other nodes).
            device: True, a JAX device or a sharding, to have them copied there ahead of need too.
            like: an observation, to have the records' in its classes. All calls for data take it.
        """
        return self._stream("batches", batch_size, timeout, prefetch, device, like)

    def sequences(
        self,
        batch_size: int,
        timeout: float | None = DATA_TIMEOUT_S,
        *,
        prefetch: int | None = None,
        device: Any = None,
        like: Tree = None,
    ) -> Iterator[Sequence]:
        """Like `batches`, with the sequences that `replay.sequence` describes."""
        return self._stream("sequences", batch_size, timeout, prefetch, device, like)

    def goal_batches(
        self,
        batch_size: int,
        gamma: float = 0.99,
        *,
        timeout: float | None = DATA_TIMEOUT_S,
        prefetch: int | None = None,
        device: Any = None,
        like: Tree = None,
    ) -> Iterator[GoalBatch]:
        """Like `batches`, with a goal for each row from the same episode's future.

        An offset's chance is in proportion to `gamma ** offset`, up to the episode's end or its newest stored
        step, so `gamma=1` is uniform. The transitions' own discount is still `replay.gamma`.
        """
        gamma = fraction("gamma", gamma)
        return self._stream("goal_batches", batch_size, timeout, prefetch, device, like, gamma)

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Sets `abs(priorities)`, without waiting. Keys whose steps are gone are ignored, and counted."""
        if self.config.replay.sampler != "prioritized":
            raise ValueError("update_priorities needs replay.sampler=prioritized")
        self._session.check()
        (self._batches or self._open_batches()).sampler.update(keys, priorities)

    # Whole chunks

    def steps(self, timeout: float | None = DATA_TIMEOUT_S, *, like: Tree = None) -> Iterator[StepBatch]:
        """Chunks, in each worker's order.

        From a queue, each comes once; it is acknowledged when you ask for the next, or close. From a buffer,
        this follows the live stream without slowing it, and a gap in `seq` shows what it missed.
        """
        convert = observations_like(like, self.spec)

        def build(chunk: Chunk) -> StepBatch:
            batch: StepBatch = convert(step_batch(chunk, self._layout, self.config.replay.gamma))
            return batch

        if self.config.replay.mode == "queue":
            queue = self._open_queue()
            return self._each(
                timeout, "a chunk", lambda deadline: queue.next(lambda got: build(got[0]), deadline)
            )
        follower = Follower([*map(BufferClient, self._peers)], self._most_workers, self._layout)
        return self._each(timeout, "a chunk", lambda deadline: build(follower.next(deadline)))

    def rollouts(
        self,
        timeout: float | None = DATA_TIMEOUT_S,
        *,
        shard: tuple[int, int] | None = None,
        device: Any = None,
        like: Tree = None,
    ) -> Iterator[Rollout]:
        """The next chunk of every worker, side by side. Acknowledged like `steps`.

        Their shape is fixed, so from this call on the service refuses to `scale`.

        Args:
            shard: `(rank, world)`, for one of `world` learners that train one model. It always gets the
                `rank`-th block of workers, so `world` must divide their count.
            device: True, a JAX device or a sharding, to have them copied there.
        """
        from stepstream.client.rollouts import RolloutBuilder, Rollouts  # loads Numba

        if self.config.replay.mode != "queue":
            raise ValueError("rollouts needs replay.mode=queue; from a buffer, use batches or steps")
        check_timeout(timeout)
        count = self._session.fix_workers(Deadline(CALL_TIMEOUT_S, "the supervisor"))
        workers = _workers_of(shard, count)
        builder = RolloutBuilder(self._layout, self.config.replay.gamma, workers)
        to_device, convert = copier(device), observations_like(like, self.spec)
        ahead = self.config.workers.max_policy_lag != 0 and builder.nbytes >= _BUILD_AHEAD_BYTES
        rollouts = Rollouts(
            self._open_queue(), workers, lambda chunks: convert(to_device(builder.build(chunks))), ahead
        )
        self._rollouts.add(rollouts)
        has_other_ranks = len(workers) < count
        self._has_other_ranks |= has_other_ranks

        def take(deadline: Deadline) -> Rollout:
            if has_other_ranks and self.config.workers.max_policy_lag:
                self._session.ask_policy_version(deadline)  # which another rank may have published
            return rollouts.next(deadline)

        return self._each(timeout, "a chunk from every worker", take, rollouts.stop)

    # Weights

    def publish(self, params: Tree, timeout: float | None = CALL_TIMEOUT_S) -> int:
        """Workers take these up at their next chunk. Returns the version: 1, 2, ...

        Leaves may be NumPy, JAX or PyTorch arrays. The tree, shapes, dtypes and static fields must be those
        of the policy's own weights.
        """
        return self._session.publish(POLICY, params, Deadline(timeout, "the coordinator"))

    def params(self, timeout: float | None = CALL_TIMEOUT_S, *, like: Tree = None) -> Tree:
        """The current weights: NumPy arrays, or in the classes of `like`, with leaves matched by path."""
        found = decode_params(self._session.fetch(POLICY, Deadline(timeout, "the coordinator")))
        return as_like(found, like, "the weights")

    def publish_env_params(self, params: Tree, timeout: float | None = CALL_TIMEOUT_S) -> int:
        """Like `publish`, for the environment's parameters: a curriculum, with no recompile."""
        return self._session.publish(ENV, params, Deadline(timeout, "the coordinator"))

    def env_params(self, timeout: float | None = CALL_TIMEOUT_S, *, like: Tree = None) -> Tree:
        """Like `params`, for the environment's."""
        found = decode_params(self._session.fetch(ENV, Deadline(timeout, "the coordinator")))
        return as_like(found, like, "the environment's parameters", self._session.moved_env_params)

    # Reports

    def episodes(self, timeout: float | None = CALL_TIMEOUT_S) -> Episodes:
        """Episodes finished since this Run's last call. The latest are kept; `dropped` counts the rest."""
        deadline = Deadline(timeout, "a shard")
        pairs = zip(self._peers, self._episode_cursors, strict=True)
        calls = [ShardClient(peer, deadline).episodes.send(cursor) for peer, cursor in pairs]
        answers = [wait() for wait in calls]
        self._episode_cursors = [cursor for cursor, _ in answers]
        return episodes.join((found for _, found in answers), last_info_specs(self.spec), self.spec.reward)

    def evaluate(self, timeout: float | None = DATA_TIMEOUT_S, *, params: Tree = None) -> Evaluation:
        """Waits for an evaluation worker's score of the current weights and environment parameters.

        With `params`, it scores those weights instead, and publishes nothing.
        """
        if not self.config.eval.workers:
            raise ValueError("evaluate needs eval.workers to be at least 1")
        return self._session.evaluate(params, Deadline(timeout, "an evaluation worker's score"))

    def evaluations(self, timeout: float | None = CALL_TIMEOUT_S) -> list[Evaluation]:
        """What the evaluation workers have scored since this Run's last call, oldest first."""
        if not self.config.eval.workers:
            raise ValueError("evaluations needs eval.workers to be at least 1")
        deadline = Deadline(timeout, "the coordinator")
        epoch, count, found = self._session.coordinator.until(deadline).evaluations(*self._evaluation_cursor)
        self._evaluation_cursor = epoch, count
        return list(found)

    def stats(self, timeout: float | None = CALL_TIMEOUT_S) -> Stats:
        deadline = Deadline(timeout, "the coordinator and the supervisor to report")
        self._send_feedback()
        stats = self._session.stats(deadline)
        return self._batches.with_own_counts(stats) if self._batches else stats

    # The service

    def scale(self, workers: int, timeout: float | None = 600) -> None:
        """Adds or retires workers, up to `workers.max_count`, and returns once the service runs that many.

        The highest-numbered go first. One that comes back carries on its lanes. After a timeout the service
        still aims for that many.
        """
        check_scale(self.config, workers := whole("workers", workers, 1))
        self._session.scale(workers, Deadline(timeout, "the supervisor"))

    def checkpoint(self, timeout: float | None = 600, *, extra: Tree = None) -> Path:
        """Saves the whole service now, and returns the checkpoint's folder. Sampling goes on meanwhile.

        `extra` is the learner's own state, which `restored` gives back. It is saved in the same atomic
        checkpoint, and the chunk or rollout in hand counts as used.
        """
        if self.config.checkpoint.dir is None:
            raise ValueError("checkpoint needs checkpoint.dir in the service's config")
        deadline = Deadline(timeout, "a checkpoint")
        heads = [cursor.heads for cursor in self._episode_cursors]
        state: LearnerState | None = (
            None if extra is None else {"state": encode_state(extra), "episode_heads": heads}
        )
        if state is not None and self._has_other_ranks:
            raise ValueError(
                "extra cannot be saved by a learner that takes rollouts(shard=...), as the other ranks' "
                "rollouts would not count as used"
            )
        self._send_feedback()
        with contextlib.nullcontext() if state is None or not self._queue else self._queue.paused(deadline):
            return Path(self._session.checkpoint(deadline, state))

    def restored(self, like: Tree = None) -> Tree:
        """The newest `extra` that was saved, in the classes of `like`, or None if there is none.

        `episodes` then carries on from where it was at that checkpoint. Once this has returned None, a resume
        comes back to where this service began, and passes over later checkpoints until one has an `extra`.
        """
        if self.config.checkpoint.dir is None:
            return None
        store = Checkpoints(self.config.checkpoint.dir)
        if (saved := store.learner_file(self._resumed.passed_over)) is None:
            store.note_learner_began(self._resumed.number)
            return None
        state, static = decode_state(saved["state"])
        check_static(like, static, "like= and the saved state")
        for shard, heads in enumerate(saved.get("episode_heads", ())):
            self._episode_cursors[shard] = episodes.EpisodeCursor(heads=tuple(map(tuple, heads)))
        return as_like(state, like, "the saved state")

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for the service to be stopped, and returns whether it was. Raises if it failed."""
        check_timeout(timeout)
        if not (self._supervisor or self._session).ended.wait(timeout):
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
            self._session.stop_threads()
            for rollouts in list(self._rollouts):
                rollouts.stop()
            if self._queue is not None:
                with _if_possible():
                    self._queue.leave(acknowledge=acknowledge)
            if self._batches is not None:
                with _if_possible():
                    self._batches.close()
            if self._supervisor is None or self.config.checkpoint.dir is not None:
                with _if_possible():
                    self._session.hand_over()
        finally:
            self._batches = None
            self._session.close()
            for rollouts in list(self._rollouts):  # which that has interrupted
                rollouts.join()
            self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(acknowledge=kind is None)

    def __repr__(self) -> str:
        return f"<stepstream.Run {self.name!r} at {self.address}{', closed' if self._closed else ''}>"

    def _close_at_exit(self) -> None:
        self.close(acknowledge=not hasattr(sys, "last_value"))

    def _stream(self, method: str, *arguments: Any) -> Iterator[Any]:
        if self.config.replay.mode != "buffer":
            raise ValueError(f"{method} needs replay.mode=buffer; from a queue, use steps or rollouts")
        return self._open_batches().stream(method, *arguments)

    def _open_batches(self) -> Batches:
        from stepstream.client.batches import Batches  # loads Numba, which a queue never needs

        with self._lock:
            self._session.check()
            if self._batches is None:
                shards = [*map(BufferClient, self._peers)]
                self._batches = Batches(self.config, self._layout, shards, self._session, self._explainer)
            return self._batches

    def _send_feedback(self) -> None:
        """Has the shards count what this learner sampled, and take its priorities, if they answer."""
        if self._batches is not None:
            with contextlib.suppress(TimeoutError):
                self._batches.sampler.refresh(Deadline(3, "a shard"))

    def _each(
        self,
        timeout: float | None,
        what: str,
        get: Callable[[Deadline], T],
        on_close: Callable[[], None] = lambda: None,
    ) -> Iterator[T]:
        check_timeout(timeout)
        waiting = functools.partial(self._explainer.waiting, timeout, what)
        return Stream(lambda deadline: iter((get(deadline),)), waiting, on_close)

    def _open_queue(self) -> QueueReader:
        with self._lock:
            self._session.check()
            if self._queue is None:
                shards, session = [*map(QueueClient, self._peers)], self._session
                self._queue = QueueReader(shards, self._layout, lambda: session.policy_version, session.node)
                period_s = min(1.0, self.config.replay.lease_s / 6)
                for shard in range(len(shards)):
                    self._session.every(period_s, functools.partial(self._queue.keep_alive, shard))
            return self._queue


@contextlib.contextmanager
def _if_possible() -> Iterator[None]:
    """One of the things that a Run tells the service as it closes. If it fails, the others still go."""
    try:
        yield
    except TimeoutError as error:
        log.warning("%s", error)
    except (ServiceError, ValueError):
        pass  # the service has ended, so there is nobody to tell


def _workers_of(shard: tuple[int, int] | None, count: int) -> range:
    """The workers that `rollouts(shard=(rank, world))` takes its chunks from."""
    if shard is None:
        return range(count)
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise ValueError(f"shard={shard!r} must be (rank, world)")
    world = whole("shard's world", shard[1], 1)
    rank = whole("shard's rank", shard[0], 0, world - 1)
    if count % world:
        raise ValueError(f"shard's world={world} must divide workers.count={count}; change one of them")
    return range(rank * count // world, (rank + 1) * count // world)
