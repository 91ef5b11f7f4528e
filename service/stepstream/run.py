"""A learner's handle on a service: it checks arguments and shapes records, and a Backend does the rest."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from numpy.typing import ArrayLike

from stepstream.checkpoints.folder import Checkpoints
from stepstream.client.backend import Backend
from stepstream.client.chunks import Follower
from stepstream.client.devices import Device, copier
from stepstream.client.encoder import Encoder
from stepstream.client.prefetch import Stream
from stepstream.client.timeouts import TimeoutExplainer
from stepstream.client.writes import Writes
from stepstream.config import Config
from stepstream.config.values import MAX_COUNT
from stepstream.control.coordinator.env_params import Delivery
from stepstream.control.coordinator.requests import ScaleRequest, ScoreRequest
from stepstream.control.coordinator.weights import Outdated
from stepstream.control.messages import ENV, EVAL_ENV, EVAL_SPEC, POLICY
from stepstream.control.service_file import LearnerState
from stepstream.control.shard.buffer_server import BufferClient
from stepstream.errors import ServiceStopped
from stepstream.replay.store import episodes
from stepstream.stats import Stats
from stepstream.support.arguments import fraction, whole
from stepstream.support.waiting import Deadline, check_timeout, retry
from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.device_chunk import DeviceChunk
from stepstream_proto.like import as_like, observations_like
from stepstream_proto.params import decode_params, decode_state, encode_state
from stepstream_proto.pytrees import EnvParams, Observation, Params
from stepstream_proto.records import Episodes, Evaluation, GoalBatch, Rollout, Sequence, StepBatch, Transition
from stepstream_proto.spec import Spec
from stepstream_proto.stacks import step_batch
from stepstream_proto.static import check_static
from stepstream_proto.tree import Tree

if TYPE_CHECKING:
    from stepstream.client.batches import Batches

T = TypeVar("T")
DATA_TIMEOUT_S = 300.0
CALL_TIMEOUT_S = 120.0


class Run:
    """A learner's handle on a service, from `start` or `connect`. Close it, or use it in a `with`.

    Every wait takes a `timeout` in seconds (None for no limit) and then raises TimeoutError. An iterator's
    applies to each item, and the iterator can be used again afterwards. Once the service has ended, calls
    raise the error that ended it, or ServiceStopped.

    ```python
    with stepstream.start(config) as run:
        for batch in run.batches(256):
            params = update(params, batch)
            run.publish(params)
    ```
    """

    def __init__(self, backend: Backend) -> None:
        self.name: str = backend.plan.name
        """The config's `name`, or one that was made up."""
        self.config: Config = backend.config
        """The service's settings, with every default filled in."""
        self.spec: Spec = backend.layout.spec
        """The shapes and dtypes of its steps."""
        self.address: str = backend.address
        """Its Ray cluster, or "inline"."""
        self._backend = backend
        self._explainer = TimeoutExplainer(self.config, backend.check, backend.stats)
        self._lock, self._pid, self._closed = threading.Lock(), os.getpid(), False
        self._episode_cursors = [episodes.EpisodeCursor()] * backend.plan.shards
        self._writes = Writes(self.config, backend.layout, backend.shards)
        atexit.register(self.close, acknowledge=False)

    # Buffer mode

    def sample(
        self, batch_size: int, timeout: float | None = DATA_TIMEOUT_S, *, like: Observation = None
    ) -> Transition:
        """One batch from a buffer, drawn now. It reflects every earlier `update_priorities` of this Run."""
        batch: Transition = next(self._buffer("sample").stream("sample", batch_size, timeout, 0, None, like))
        return batch

    def batches(
        self,
        batch_size: int,
        timeout: float | None = DATA_TIMEOUT_S,
        *,
        prefetch: int | None = None,
        device: Device = None,
        like: Observation = None,
    ) -> Iterator[Transition]:
        """Endless batches from a buffer, drawn ahead of need.

        A batch is writable, and never changes under you. Batches that were drawn together share one
        allocation (up to 4 MB; 64 MB for large batches and from other nodes), so copy any that you keep for
        long. Threads may share the iterator: each batch goes to one of them, and they are served in turn.

        Args:
            batch_size: The rows in each.
            timeout: For each batch.
            prefetch: The most batches that may have been drawn before the one in hand was asked for, and so
                how many updates a batch's priorities can be behind. By default, on Ray: about 40 ms of the
                learner's appetite, and at most 8 MB (128 MB from other nodes). Inline: what one chunk
                allows, and with priorities none.
            device: True, a JAX device or a sharding, to have them copied there ahead of need too.
            like: One observation, whose values do not matter, to have the records' in its classes. All
                calls for data take it.
        """
        return self._buffer("batches").stream("batches", batch_size, timeout, prefetch, device, like)

    def sequences(
        self,
        batch_size: int,
        timeout: float | None = DATA_TIMEOUT_S,
        *,
        fresh: float = 0,
        prefetch: int | None = None,
        device: Device = None,
        like: Observation = None,
    ) -> Iterator[Sequence]:
        """Endless batches of the sequences that `replay.sequence` describes, with `batches`' arguments.

        `fresh` is the share of each batch that is the newest sequences which this learner has not had, with a
        `weight` of 1. Where there are too few, the rest are drawn as usual. At most one batch is drawn ahead.
        """
        share, batches = fraction("fresh", fresh), self._buffer("sequences")
        return batches.stream("sequences", batch_size, timeout, prefetch, device, like, fresh=share)

    def goal_batches(
        self,
        batch_size: int,
        gamma: float = 0.99,
        *,
        timeout: float | None = DATA_TIMEOUT_S,
        prefetch: int | None = None,
        device: Device = None,
        like: Observation = None,
    ) -> Iterator[GoalBatch]:
        """Endless batches with a goal for each row, from its episode's future. Arguments are as in `batches`.

        An offset's chance is in proportion to `gamma ** offset`, up to the episode's end or its newest stored
        step, so `gamma=1` is uniform. The transitions' own discount is still `replay.gamma`.
        """
        decay, batches = fraction("gamma", gamma), self._buffer("goal_batches")
        return batches.stream("goal_batches", batch_size, timeout, prefetch, device, like, decay)

    def update_priorities(self, keys: ArrayLike, priorities: ArrayLike) -> None:
        """Gives sampled rows the priorities `abs(priorities)`, without waiting.

        Keys whose steps are gone are ignored, and counted. A NaN or an infinity refuses the whole call. Other
        learners' updates arrive with their next draw, or within a quarter of a second.

        Args:
            keys: A batch's `key`, as it came.
            priorities: One number for each key.
        """
        if self.config.replay.sampler != "prioritized":
            raise ValueError("update_priorities needs replay.sampler=prioritized")
        self._backend.batches().update_priorities(keys, priorities)

    def update_state(self, keys: ArrayLike, state: Tree, timeout: float | None = CALL_TIMEOUT_S) -> None:
        """Replaces the policy's stored state before those steps, wherever a sequence starts at one.

        Sequences that are drawn once it has returned have the new `first_state`. Keys whose steps are gone
        are ignored, and counted in `Stats.stale_state_updates`. A NaN refuses the whole call.

        Args:
            keys: A batch's `key`, or those of any of its steps, `uint32[..., 2]`.
            state: The policy's state, with the leading axes of `keys`.
            timeout: For the shards, which do this only between checkpoints.

        Example:
            ```python
            run.update_state(batch.transitions.key, states_before_each_step)
            ```
        """
        self._writes.update_state(keys, state, timeout)

    def add_episodes(self, episodes: Iterable[object], timeout: float | None = CALL_TIMEOUT_S) -> None:
        """Puts whole episodes in the buffer, where they are sampled with `policy_version` -1.

        A call is stored whole or not at all, and once. The newest `replay.added.capacity` steps are kept,
        whatever the workers store.

        Args:
            episodes: As `write_dataset` takes them, so each entry of `obs` is one frame. Entries of `info`
                and `extras` that they lack are zero, as is the policy's state.
            timeout: For the shard to store them. After a TimeoutError it may have, or may yet.

        Raises:
            ValueError: For a wrong shape or dtype, or a NaN, by its episode and leaf. Nothing is added.

        Example:
            ```python
            run.add_episodes(stepstream.open_dataset("demonstrations").episodes())
            ```
        """
        self._writes.add_episodes(episodes, timeout)
        if (batches := self._backend.sampling) is not None:
            batches.sampler.expect_added()

    # Whole chunks

    def steps(
        self, timeout: float | None = DATA_TIMEOUT_S, *, like: Observation = None
    ) -> Iterator[StepBatch]:
        """Endless whole chunks, in each worker's order.

        From a queue, each comes once; it is acknowledged when you ask for the next, or close. From a buffer,
        this follows the live stream without slowing it, and a gap in `seq` shows what it missed.
        """
        backend, convert = self._backend, observations_like(like, self.spec)

        def build(chunk: Chunk) -> StepBatch:
            batch: StepBatch = convert(step_batch(chunk, backend.layout, self.config.replay.gamma))
            return batch

        return self._chunks("steps", timeout, build)

    def chunks(
        self, timeout: float | None = DATA_TIMEOUT_S, *, device: Device = True
    ) -> Iterator[DeviceChunk]:
        """The chunks of `steps`, on a JAX device or sharding, in the form that `pure.Replay.add` takes.

        Each frame crosses to the device once. Use a queue, unless the learner may miss some.

        Example:
            ```python
            replay = stepstream.pure.Replay(run)
            buffer, add = replay.init(), jax.jit(replay.add, donate_argnums=0)
            for chunk in run.chunks():
                buffer = add(buffer, chunk)
            ```
        """
        from stepstream.client.device_chunks import chunk_copier  # loads JAX

        return self._chunks("chunks", timeout, chunk_copier(self._backend.layout, device))

    def rollouts(
        self,
        timeout: float | None = DATA_TIMEOUT_S,
        *,
        shard: tuple[int, int] | None = None,
        device: Device = None,
        like: Observation = None,
    ) -> Iterator[Rollout]:
        """Endless rollouts from a queue: the next chunk of every worker, side by side.

        They are acknowledged like `steps`. Their shape is fixed, so from this call on the service refuses to
        `scale`. On Ray, large ones are built and copied ahead of need, except in lock-step.

        Args:
            timeout: For each rollout.
            shard: `(rank, world)`, for one of `world` learners that train one model. It always gets the
                `rank`-th block of workers, so `world` must divide their count. A rank that leaves publishing
                to another gets data at most `max_policy_lag` versions old if they meet in a barrier after
                each publish, and otherwise one more. Lock-step needs no barrier.
            device: True, a JAX device or a sharding, to have them copied there.
            like: As in `batches`.
        """
        from stepstream.client.rollouts import RolloutBuilder  # loads Numba

        self._need_workers("rollouts")
        if self.config.replay.mode != "queue":
            raise ValueError("rollouts needs replay.mode=queue; from a buffer, use batches or steps")
        check_timeout(timeout)
        count = self._backend.ask(ScaleRequest(None), Deadline(CALL_TIMEOUT_S, "the supervisor"))
        workers = _workers_of(shard, count)
        builder = RolloutBuilder(self._backend.layout, self.config.replay.gamma, workers)
        to_device, convert = copier(device), observations_like(like, self.spec)
        take, stop = self._backend.rollouts(
            workers,
            len(workers) < count,
            lambda chunks: convert(to_device(builder.build(chunks))),
            builder.nbytes,
        )
        return self._each(timeout, "a chunk from every worker", take, stop)

    # Weights

    def publish(self, params: Params, timeout: float | None = CALL_TIMEOUT_S) -> int:
        """Gives the workers new weights, which they take up at their next chunk.

        Leaves may be NumPy, JAX or PyTorch arrays. The tree, shapes, dtypes and static fields must be those
        of the policy's own weights.

        Returns:
            The new version: 1, 2, ...
        """
        return self._backend.publish(params, Deadline(timeout, "the coordinator"))

    def params(self, timeout: float | None = CALL_TIMEOUT_S, *, like: Params = None) -> Params:
        """The current weights: NumPy arrays, or in the classes of `like`.

        Leaves are matched by path, and each is of the kind that `like` has there. Another path, shape or
        dtype is refused, but where `like` has None or an empty container, that part comes as it is.
        """
        found = decode_params(self._backend.fetch(POLICY, Deadline(timeout, "the coordinator")).data.copy())
        return as_like(found, like, "the weights")

    def publish_env_params(
        self,
        params: EnvParams,
        timeout: float | None = CALL_TIMEOUT_S,
        *,
        per_lane: bool = False,
        reset: bool = False,
    ) -> int:
        """Gives the workers new environment parameters, as `publish` does weights. Evaluations ignore them.

        In lock-step, call it before `publish`, and the next rollout has them.

        Args:
            params: A tree with the shapes and dtypes of the environment's own.
            timeout: For the whole call.
            per_lane: Whether every leaf has a leading axis with an entry for each running lane. A lane that
                `scale` adds later takes the entry of its number modulo that length.
            reset: Whether to end the running episodes. The first step of each worker's next chunk is then
                their last, under the old parameters, and is a truncation. New episodes begin at the second.

        Returns:
            The new version: 1, 2, ...

        Example:
            ```python
            levels = jax.vmap(make_level)(jax.random.split(key, lanes))
            run.publish_env_params(levels, per_lane=True, reset=True)
            ```
        """
        backend, deadline = self._backend, Deadline(timeout, "the coordinator")
        lanes = backend.stats(deadline).workers_wanted * self.spec.envs if per_lane else None

        def send(data: Array) -> int:
            last = backend.fetch(ENV, deadline)
            delivery = Delivery(lanes is not None, Delivery.of(last.data).resets + bool(reset))
            return backend.send(ENV, delivery.added_to(data), last.version, deadline)

        return backend.encoder.publish(
            ENV, params, lambda data: retry(lambda: send(data), Outdated, deadline), lanes
        )

    def env_params(
        self, timeout: float | None = CALL_TIMEOUT_S, *, like: EnvParams = None, evaluation: bool = False
    ) -> EnvParams:
        """The environment parameters that were last published, as `params` gives the weights.

        With `evaluation`, they are those that `evaluate` takes by default: the first, under `eval.env`.
        """
        deadline, channel, encoder = Deadline(timeout, "the coordinator"), ENV, self._backend.encoder
        if evaluation:
            self._need_evaluators("env_params(evaluation=True)")
            channel, encoder = EVAL_ENV, Encoder(self._backend.fetch(EVAL_SPEC, deadline).data)
        found = decode_params(self._backend.fetch(channel, deadline).data.copy())
        return as_like(found, like, "the environment's parameters", encoder.moved_env_params)

    # Reports

    def episodes(self, timeout: float | None = CALL_TIMEOUT_S) -> Episodes:
        """The episodes that have finished since this Run's last call.

        Each shard keeps about the latest 260,000, in at most 64 MiB, and `dropped` counts the rest.
        """
        deadline = Deadline(timeout, "a shard")
        pairs = zip(self._backend.shards, self._episode_cursors, strict=True)
        calls = [BufferClient(peer, deadline).episodes.send(cursor) for peer, cursor in pairs]
        answers = [wait() for wait in calls]
        self._episode_cursors = [cursor for cursor, _ in answers]
        return episodes.join((found for _, found in answers), self.spec)

    def evaluate(
        self,
        params: Params = None,
        env_params: EnvParams = None,
        seed: int | None = None,
        *,
        per_lane: bool = False,
        timeout: float | None = DATA_TIMEOUT_S,
    ) -> Evaluation:
        """An evaluation worker's score: the first episode of each of `eval.envs` lanes, in `eval.env`.

        The same call gives the same answer. It publishes nothing, and other values compile nothing.

        Args:
            params: Weights to score, as version -1. By default, the current ones.
            env_params: The environment's parameters. By default its first, whatever has been published.
            seed: Picks the episodes. By default the config's, so every version meets the same random keys.
            per_lane: Whether every leaf of `env_params` has a leading axis with an entry for each lane.
            timeout: For the score.

        Example:
            ```python
            scores = [run.evaluate(env_params=level, seed=1).mean_return for level in levels]
            ```
        """
        self._need_evaluators("evaluate")
        if per_lane and env_params is None:
            raise ValueError("per_lane=True needs env_params, with an entry for each of eval.envs lanes")
        backend, deadline = self._backend, Deadline(timeout, "an evaluation worker's score")
        request = ScoreRequest(seed=None if seed is None else whole("seed", seed, 0, MAX_COUNT))
        if params is not None:
            request.weights = backend.encoder.encode(POLICY, params, "the weights to evaluate")
        if env_params is not None:
            encoder, lanes = (
                Encoder(backend.fetch(EVAL_SPEC, deadline).data),
                self.config.eval.envs if per_lane else None,
            )
            data = encoder.encode(ENV, env_params, "the environment parameters to evaluate on", lanes)
            request.env_params = Delivery(lanes is not None).added_to(data)
        return backend.ask(request, deadline)

    def evaluations(self, timeout: float | None = CALL_TIMEOUT_S) -> list[Evaluation]:
        """The scores of published versions since this Run's last call, oldest first: one for each."""
        self._need_evaluators("evaluations")
        return self._backend.evaluations(Deadline(timeout, "the coordinator"))

    def stats(self, timeout: float | None = CALL_TIMEOUT_S) -> Stats:
        """The service's totals, and the state of its workers and shards, as of now."""
        return self._backend.stats(Deadline(timeout, "the coordinator and the supervisor to report"))

    # The service

    def scale(self, workers: int, timeout: float | None = 600) -> None:
        """Adds or retires workers on Ray, up to `workers.max_count`, and returns once that many run.

        The highest-numbered go first. One that comes back carries on its lanes. After a timeout the service
        still aims for that many.
        """
        self._backend.scale(whole("workers", workers, 1), Deadline(timeout, "the supervisor"))

    def checkpoint(self, timeout: float | None = 600, *, extra: Tree = None) -> Path:
        """Saves the whole service now, and returns the checkpoint's folder.

        On Ray, sampling goes on meanwhile. It waits up to 20 s for an actor that is restarting, and then
        raises ServiceError; the service runs on.

        Args:
            timeout: For the whole save.
            extra: The learner's own state, which `restored` gives back: any pytree of arrays, tensors, typed
                keys, Python numbers and text. It is saved in the same atomic checkpoint, and the chunk or
                rollout in hand counts as used. Functions and static fields are not stored:
                `restored(like=)` supplies them. A rank of `rollouts(shard=)` cannot save one.
        """
        if self.config.checkpoint.dir is None:
            raise ValueError("checkpoint needs checkpoint.dir in the service's config")
        deadline = Deadline(timeout, "a checkpoint")
        heads = [cursor.heads for cursor in self._episode_cursors]
        state = None if extra is None else LearnerState(state=encode_state(extra), episode_heads=heads)
        if (batches := self._backend.sampling) is not None:
            batches.report()
        return Path(self._backend.checkpoint(state, deadline))

    def restored(self, like: Tree = None) -> Tree:
        """The newest `extra` that was saved, in the classes of `like`, or None if there is none.

        `episodes` then carries on from where it was at that checkpoint. Once this has returned None, a resume
        comes back to where this service began, and passes over later checkpoints until one has an `extra`.
        A learner that attaches to a running service gets the newest too, but the service does not go back.
        """
        if self.config.checkpoint.dir is None:
            return None
        store, resumed = Checkpoints(self.config.checkpoint.dir), self._backend.plan.resumed
        if (saved := store.learner_file(resumed.passed_over)) is None:
            store.note_learner_began(resumed.number)
            return None
        state, static = decode_state(saved["state"])
        check_static(like, static, "like= and the saved state")
        for shard, heads in enumerate(saved.get("episode_heads", ())):
            self._episode_cursors[shard] = episodes.EpisodeCursor(heads=tuple(map(tuple, heads)))
        return as_like(state, like, "the saved state")

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for a service on Ray to be stopped, and returns whether it was. Raises if it failed."""
        check_timeout(timeout)
        if not self._backend.wait(timeout):
            return False
        with contextlib.suppress(ServiceStopped):
            self._backend.check()
        return True

    def close(self, *, acknowledge: bool = True) -> None:
        """Ends the service if this Run started it, and otherwise only leaves. Safe to repeat.

        With `acknowledge=False` the queued chunk in hand goes out again. So it does when a `with` block
        raises, and when Python exits with the Run still open.
        """
        with self._lock:
            if self._closed or self._pid != os.getpid():
                return
            self._closed = True
        atexit.unregister(self.close)
        self._backend.close(acknowledge=acknowledge)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(acknowledge=kind is None)

    def __repr__(self) -> str:
        return f"<stepstream.Run {self.name!r} at {self.address}{', closed' if self._closed else ''}>"

    def _buffer(self, method: str) -> Batches:
        if self.config.replay.mode != "buffer":
            raise ValueError(f"{method} needs replay.mode=buffer; from a queue, use steps or rollouts")
        return self._backend.batches()

    def _need_evaluators(self, method: str) -> None:
        if not self.config.eval.workers:
            raise ValueError(f"{method} needs eval.workers to be at least 1")

    def _need_workers(self, method: str) -> None:
        if not self.config.workers.count:
            raise ValueError(f"{method} gives what workers make, and this service has workers.count=0")

    def _chunks(self, method: str, timeout: float | None, build: Callable[[Chunk], T]) -> Iterator[T]:
        self._need_workers(method)
        backend = self._backend
        if self.config.replay.mode == "queue":
            queue = backend.queue()
            return self._each(
                timeout, "a chunk", lambda deadline: queue.next(lambda got: build(got[0]), deadline)
            )
        follower = Follower([*map(BufferClient, backend.shards)], backend.plan.workers, backend.layout)
        return self._each(timeout, "a chunk", lambda deadline: build(follower.next(deadline)))

    def _each(
        self,
        timeout: float | None,
        what: str,
        get: Callable[[Deadline], T],
        on_close: Callable[[], None] = lambda: None,
    ) -> Iterator[T]:
        check_timeout(timeout)
        waiting = functools.partial(self._explainer.waiting, timeout, what)
        recall = self._backend.queue().recall if self.config.replay.mode == "queue" else lambda _: None
        return Stream(lambda deadline: iter((get(deadline),)), waiting, on_close, recall)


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
