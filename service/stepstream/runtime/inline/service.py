"""An inline service: its workers, shards, weights and scores, and the rules for when each worker steps."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from stepstream.checkpoints.folder import write_file
from stepstream.config import Config
from stepstream.control.coordinator.requests import ScoreRequest
from stepstream.control.coordinator.scores import Scores
from stepstream.control.coordinator.weights import WeightStore
from stepstream.control.messages import Blob
from stepstream.control.plan import Plan
from stepstream.control.producer import EvalSettings, Producer
from stepstream.control.service_file import CheckpointWriter, LearnerState, resumed_channels
from stepstream.control.shard.opening import restored
from stepstream.control.totals import Readings, add_reading, stats_of, time_shares
from stepstream.control.worker.evaluator import Evaluator
from stepstream.errors import ClusterError, ServiceError, ServiceStopped
from stepstream.replay.delivery.buffer import BufferShard
from stepstream.replay.delivery.queue import QueueShard
from stepstream.replay.delivery.shard import Shard
from stepstream.replay.delivery.snapshot import snapshot
from stepstream.replay.settings import ShardSettings
from stepstream.runtime.inline.weights import InlineWeights
from stepstream.runtime.inline.workers import InlineWorker, device_kind, failure, warn_of_nan
from stepstream.stats import ShardStats, Stats, WorkerStats
from stepstream.support.logs import log
from stepstream.support.waiting import Deadline, Expired
from stepstream_proto.records import Evaluation
from stepstream_workers.building import guest_source_of
from stepstream_workers.evaluation import EVAL_WORKER
from stepstream_workers.loading.job import Job
from stepstream_workers.loop import Clock

if TYPE_CHECKING:
    from stepstream.datasets.write.assignments import RecordingSetup

_NODE = "127.0.0.1"


def in_turn(workers: Sequence[InlineWorker]) -> list[InlineWorker]:
    """The workers, from the one whose turn it is. That depends only on how far they have come."""
    turn = sum(worker.shard.next_seqs[worker.number] for worker in workers) % (len(workers) or 1)
    return [*workers[turn:], *workers[:turn]]


class InlineService:
    """All that a service holds. Take a `turn` to use it; `opened` closes it."""

    def __init__(
        self,
        config: Config,
        plan: Plan,
        job: Job,
        record: RecordingSetup | None,
        opened: contextlib.ExitStack,
    ) -> None:
        self.config, self.paced, self._plan = config, _paced(config), plan
        self.changed, self._pid = threading.Condition(), os.getpid()
        self.error: Exception | None = None
        """What the service has ended with."""
        self.device, self.clock, self._has_met_nan = device_kind(config), Clock(), False
        store = WeightStore()
        store.keep(resumed_channels(plan))
        self.scores, self._checkpoints = Scores(), CheckpointWriter(plan, config.checkpoint.keep)
        self.stored_at = self._tried_at = time.monotonic()

        kind = BufferShard if config.replay.mode == "buffer" else QueueShard
        self.shards: list[Shard] = []
        for index in range(plan.shards):  # with no node to share it with, a ring's memory is private
            settings = ShardSettings.of(self.paced, index, plan.slots)
            self.shards.append(restored(plan, functools.partial(kind, settings, None, plan.shards)))

        def build(job: Job, number: int, like: Producer | None = None) -> Producer:
            producer = Producer(guest_source_of(job, number, like.source if like else None), store)
            opened.callback(producer.source.close)
            return producer

        self.workers: list[InlineWorker] = []
        for number in range(config.workers.count):
            with self._running(number):
                producer = build(job, number, self.workers[0].producer if number else None)
                shard = self.shard_of(number)
                self.workers.append(InlineWorker(producer, shard, record, self.device, self.clock, opened))
        with self._running(0):
            first = self.workers[0].producer if self.workers else build(job, 0)
        first.describe()
        self.weights = InlineWeights(store, [worker.producer for worker in self.workers])
        if plan.evaluators:
            with self._running(plan.workers):
                source = guest_source_of(job.for_evaluation(config.eval.envs), EVAL_WORKER)
                opened.callback(source.close)
                self._evaluator = Evaluator(source, store, EvalSettings.of(config.eval))
        for shard in self.shards:
            shard.running = len(self.workers)
        for number in range(len(self.workers), plan.workers):
            if self.shard_of(number).accounts[number].head:  # the checkpoint's service ran more
                self.shard_of(number).park(number)
        self.clock.enter("held")
        self._readings = Readings([(time.monotonic(), self.clock.read().seconds)])

    def check(self) -> None:
        if os.getpid() != self._pid:
            raise ClusterError("a Run cannot be used after a fork; spawn the process, and start one there")
        if self.error is not None:
            raise copy.copy(self.error)

    @contextlib.contextmanager
    def turn(self) -> Iterator[InlineService]:
        """Keeps other threads out for the block, unless the service has ended."""
        with self.changed:
            self.check()
            yield self

    def shard_of(self, worker: int) -> Shard:
        return self.shards[worker % len(self.shards)]

    def step(self, worker: InlineWorker) -> bool:
        """Has the worker make a chunk, and returns whether the policy lag let it."""
        self.save_if_due()
        self.share_highest_priority()
        with self._running(worker.number):
            has_stepped = worker.step()
        self._has_met_nan = self._has_met_nan or warn_of_nan(worker.producer)
        if has_stepped:
            self.stored_at = time.monotonic()
        return has_stepped

    def share_highest_priority(self) -> None:
        """Tells each selector of the others', as of now: the learner's last call may be by the clock."""
        stores = [store for shard in self.shards if isinstance(shard, BufferShard) for store in shard.stores]
        if len(stores) > 1:
            highest = max(store.selector.extremes[1] for store in stores)
            for store in stores:
                store.selector.highest_elsewhere = highest

    def begin(self, worker: InlineWorker) -> None:
        """Has the device start the worker's next chunk, if it may, for a later `step`. A host cannot."""
        if worker.producer.source.state_bytes:
            with self._running(worker.number):
                worker.begin()

    def step_one(self, workers: Sequence[InlineWorker]) -> bool:
        """Has the next in turn of these workers, that may, make a chunk. Returns whether one did."""
        return any(map(self.step, in_turn(workers)))

    def publish(self, change: Callable[[InlineWeights], int]) -> int:
        """Changes the weights or the environment parameters, and returns their new version."""
        with self.changed:
            self.check()
            self.catch_up()
            version = change(self.weights)
            self.changed.notify_all()
            self.save_if_due()
        return version

    def catch_up(self) -> None:
        """Does what workers on Ray would have done by now, under weights that are about to be replaced.

        In lock-step, that is each one's next chunk. Only so are the two backends' steps the same.
        """
        if self.config.workers.max_policy_lag == 0:
            for worker in self.workers:
                if not (isinstance(worker.shard, QueueShard) and worker.shard.stored(worker.number)):
                    self.step(worker)
        if "every" in self.config.eval.model_fields_set:  # the default would cost a score at each publish
            self.score_if_due()

    def score_if_due(self) -> None:
        if self._plan.evaluators and self._evaluator.is_due(self.weights.version):
            self.score(ScoreRequest())

    def wait_for_learner(self, deadline: Deadline) -> None:
        """Waits a moment, since no worker may step until the learner does something on another thread."""
        if sum(not each.name.startswith("stepstream") for each in threading.enumerate()) == 1:
            raise Expired(f"nothing can bring {deadline.what}")
        self.changed.wait(deadline.slice())
        self.check()

    def score(self, request: ScoreRequest) -> Evaluation:
        """The answer to a request. That to a plain one is also kept in `scores`."""
        self.weights.encoded()
        with self._running(self._plan.workers):
            score = self._evaluator.score(request)
        if request.is_plain:
            self.scores.add(score)
        return copy.deepcopy(score)

    def stats(self, state: str) -> Stats:
        """`state` is the workers': they run only while a batch is being drawn."""
        with self.turn():
            add_reading(self._readings, time.monotonic(), self.clock.read().seconds)
            ledgers, version = [shard.ledger() for shard in self.shards], self.weights.version
            numbers = *range(len(self.workers)), self._plan.workers
            stats = stats_of(
                self.config,
                self._plan,
                ledgers,
                shards=[ShardStats(i, self._pid, _NODE, 0, ledger.size) for i, ledger in enumerate(ledgers)],
                workers=[
                    WorkerStats(number, self._pid, _NODE, self.device, 0, version, state)
                    for number in numbers
                ],
                wanted=len(self.workers),
                shares=time_shares(self.config, [self._readings]),
                stored_at=self.stored_at,
                checkpoints=self._checkpoints,
            )
        return dataclasses.replace(stats, policy_version=version, coordinator_pid=self._pid)

    def save(self, state: LearnerState | None = None) -> str:
        """Saves a checkpoint, and returns its folder. Raises only ServiceError."""
        store = self._checkpoints.store

        def write_shards(number: int) -> tuple[dict[str, Blob], LearnerState | None]:
            for index, shard in enumerate(self.shards):
                write_file(store.shard_file(number, index), snapshot(shard))
            return self.weights.encoded().blobs, state

        try:
            return self._checkpoints.write(write_shards)
        except OSError as error:
            raise ServiceError(f"cannot save a checkpoint in {store.folder}: {error}") from None
        finally:
            self._tried_at = time.monotonic()

    def stop(self) -> None:
        """Ends it after a last checkpoint, which a worker's error leaves whole, and frees replay's memory."""
        self.error = self.error or ServiceStopped("this Run is closed")
        self.changed.notify_all()
        try:
            self.weights.encoded()  # which warns of a NaN in the last ones
            if self._plan.checkpoint_dir:
                self.save()
        except ServiceError as error:
            log.warning("no last checkpoint was saved: %s", error)
        self.shards, self.workers = [], []

    def save_if_due(self) -> None:
        every_s = self.config.checkpoint.every_s
        if self._plan.checkpoint_dir and time.monotonic() - self._tried_at > every_s:
            try:
                self.save()
            except ServiceError as error:
                log.warning("%s; trying again in %g s", error, every_s)

    @contextlib.contextmanager
    def _running(self, worker: int) -> Iterator[None]:
        """Around a worker's code. Its first error ends the service, since no restart would hide a bug."""
        try:
            yield
        except Exception as error:
            self.error = failure(error, worker)
            raise self.error from None


def _paced(config: Config) -> Config:
    """The config with a limiter in a buffer: one sample for each insert, unless the user chose a ratio."""
    if config.replay.mode == "queue" or config.replay.samples_per_insert or not config.workers.count:
        return config
    return config.model_copy(update={"replay": config.replay.model_copy(update={"samples_per_insert": 1.0})})
