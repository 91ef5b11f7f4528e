"""A worker's process: it builds a source, and then feeds a sink from it or evaluates with it.

Its threads make its calls: to the coordinator, for weights and to report, and to its shard.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import secrets
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

import psutil

from stepstream.control.coordinator.coordinator import CoordinatorClient
from stepstream.control.coordinator.relay import Uplink
from stepstream.control.coordinator.requests import ScoreRequest
from stepstream.control.coordinator.weight_server import WeightClient
from stepstream.control.coordinator.weights import Channels
from stepstream.control.messages import ASKS, JOB, POLICY, Blob, Failure, SyncReply, WorkerReport
from stepstream.control.plan import Node, Plan
from stepstream.control.producer import EvalSettings, Producer, explain
from stepstream.control.shard.shard_server import ShardClient
from stepstream.control.worker.evaluator import Evaluator
from stepstream.errors import ServiceStopped, WriteFailed
from stepstream.replay.delivery.messages import Superseded
from stepstream.replay.delivery.writer import ReplayWriter
from stepstream.replay.settings import ShardSettings
from stepstream.rpc.calls import NO_ANSWER, Peer, Unavailable
from stepstream.rpc.inbox import Inbox
from stepstream.support.logs import log
from stepstream.support.waiting import SLICE_S, Deadline, retry, spawn
from stepstream_proto.records import Evaluation
from stepstream_proto.roles import ChunkSink
from stepstream_workers import device
from stepstream_workers.evaluation import EVAL_WORKER
from stepstream_workers.loading.shipping import unpack_job
from stepstream_workers.loop import Clock, Loop

if TYPE_CHECKING:
    from stepstream.datasets.write.assignments import Destination, RecordingSetup
    from stepstream.datasets.write.sink import ParquetSink
    from stepstream_workers.source import Source

T = TypeVar("T")
CLOSE_S = 10.0
"""The longest that a worker's environments get to close, before its process is ended."""
_RETIRE_S = 5.0
"""How long a worker that its shard has shut out waits to be retired, before it restarts instead."""
FREE_RUNNING_NICENESS = 10
"""The niceness of a CPU worker that nothing holds back. Against a busy learner it gets a tenth of a core."""
_FETCH_EVERY_S = 0.05
"""While the last weights are still unused, newer ones are fetched no more often than this."""
_LONG_S, _CALLS = 2.0, 12
"""After this long in one phase, a report names this many calls, in case the worker is restarted for it."""


class WorkerSetup(NamedTuple):
    """What a worker's process is started with. It has at most one of `shard`, `dataset` and `evaluation`."""

    plan: Plan
    number: int
    gpus: float
    threads_among: int
    """How many processes its node's cores are divided among."""
    shard: ShardSettings | None = None
    """The shard that it feeds, for ever."""
    record: RecordingSetup | None = None
    """The recording that gets each chunk before that shard does."""
    dataset: Destination | None = None
    """The collection for which it writes the chunks that it is assigned, and then waits to be ended."""
    evaluation: EvalSettings | None = None
    """How it scores each version of the weights that is due or asked for. It stores nothing."""
    describes: bool = False
    """Whether it supplies the Spec and version 0 of the weights, since no worker makes steps."""


class Worker:
    """The threads of one worker's process. `peer` gives the connection to a named actor."""

    def __init__(self, setup: WorkerSetup, node: Node, peer: Callable[[str], Peer]) -> None:
        plan, self._setup, self._node = setup.plan, setup, node
        self._coordinator = CoordinatorClient(peer(plan.name))
        self._shard = ShardClient(peer(plan.shard_name(setup.number % (plan.shards or 1))))
        self._uplink = Uplink(self._coordinator, WeightClient(self._shard.peer) if plan.has_relays else None)
        self._channels, self._clock = Channels(), Clock()
        self._process_id, self._serials = secrets.token_hex(6), itertools.count()
        self._weights_used = threading.Event()
        self._wake = Inbox(is_open=plan.uses_sockets)
        self._wake.handlers[dict] = self._on_posted_weights
        self._device, self._is_ready = "", False
        self._failure: Failure | None = None
        self._reply = SyncReply({}, (), False, None)
        """The coordinator's latest."""
        self._source: Source[Any] | None = None
        self._producer: Producer | None = None
        self._writer: ReplayWriter | None = None
        self._parquet: ParquetSink | None = None
        self._evaluations = 0
        self._stopping, self._closing, self._closed = threading.Event(), threading.Lock(), threading.Event()

    def start(self) -> None:
        self._working = spawn(self._work_and_close, "worker")
        self._repeat(lambda: retry(self._sync, Unavailable))

    def close(self) -> None:
        """Stops the work and closes the environments, and returns within CLOSE_S. Safe to repeat.

        The thread that stepped them closes them, as a simulator may require, unless that is stuck.
        """
        self._stopping.set()
        self._wake.set()
        if self._needs_closing and not self._closed.wait(CLOSE_S / 2):
            spawn(self._close_source, "worker")
            self._closed.wait(CLOSE_S / 2)

    @property
    def _needs_closing(self) -> bool:
        """Whether it has simulators, whose state is not in its chunks."""
        return self._source is not None and not self._source.state_bytes

    def _close_source(self) -> None:
        if self._source is not None and self._closing.acquire(blocking=False):  # it is never released
            try:
                self._source.close()
            except Exception:
                log.exception("worker %d could not close its environments", self._setup.number)
            self._closed.set()

    # The working thread

    def _work_and_close(self) -> None:
        self._guard(self._work)
        self._stopping.wait()
        self._close_source()

    def _work(self) -> None:
        setup = self._setup
        if setup.dataset:
            from stepstream.datasets.write.worker_side import shared_store  # loads PyArrow

            shared_store(setup.dataset, setup.number)  # so that a wrong folder is refused before any work
        self._device = device.prepare(setup.gpus, device.cpu_threads(setup.threads_among))
        from stepstream_workers.building import source_of  # loads JAX while the job is on its way

        self._wait_for(lambda: self._reply.is_settled and JOB in self._channels.blobs)
        job = unpack_job(self._channels.blobs[JOB].data.data)
        if setup.describes:
            with contextlib.closing(source_of(job, 0)) as source:
                Producer(source, self._channels).describe()
        if setup.evaluation:
            self._source = source_of(job.for_evaluation(setup.evaluation.envs), EVAL_WORKER)
            self._evaluate(self._source, setup.evaluation)
        elif not setup.describes:
            self._source = source_of(job, setup.number)
            self._producer = producer = Producer(self._source, self._channels)
            with self._open_sink(producer) as sink:
                producer.source.compile()
                lag = setup.shard.max_policy_lag if setup.shard else None
                Loop(producer.source, sink, self._refresh, self._wake, self._clock, lag).run(self._on_ready)
        self._clock.enter("held")
        self._on_ready()

    def _open_sink(self, producer: Producer) -> contextlib.AbstractContextManager[ChunkSink]:
        setup, source = self._setup, producer.source
        if setup.shard and not setup.record:
            return contextlib.nullcontext(self._open_writer(producer, setup.shard))
        from stepstream.datasets.write.worker_side import collecting_sink, recording_sink  # loads PyArrow

        kind = self._device.partition("(")[2].rstrip(")") or self._device
        if setup.shard and setup.record:
            writer = self._open_writer(producer, setup.shard)
            return recording_sink(writer, setup.record, source, kind, self._clock)
        assert setup.dataset is not None
        self._parquet = collecting_sink(
            setup.dataset, source, kind, lambda: self._wait_for(lambda: self._reply.order)
        )
        self._report_now()
        return contextlib.closing(self._parquet)

    def _open_writer(self, producer: Producer, settings: ShardSettings) -> ReplayWriter:
        setup, source = self._setup, producer.source
        producer.describe()
        threads = device.copy_threads(setup.gpus, setup.threads_among)
        self._writer = ReplayWriter(
            setup.number,
            settings,
            source.layout,
            source.state_bytes,
            self._node.id,
            self._shard,
            self._wake,
            threads,
        )
        self._repeat(self._writer.deliver)
        self._repeat(self._writer.watch)
        source.compile()
        if source.on_cpu and not settings.is_paced and settings.max_policy_lag is None:
            _lower_priority()
        return self._writer

    def _wait_for(self, news: Callable[[], T | None]) -> T:
        """The first true result of `news`, which looks at what has come from the coordinator.

        The wait counts as part of the start, which the supervisor bounds.
        """
        while not (found := news()):
            self._refresh()
            self._wake.wait()
            self._wake.clear()
        return found

    def _evaluate(self, source: Source[Any], settings: EvalSettings) -> NoReturn:
        while POLICY not in self._channels.blobs:  # whose version 0 is the training environment's
            self._hold()
        self._clock.enter("start")
        plan, asks_served = self._setup.plan, -1
        evaluator = Evaluator(
            source, self._channels, settings, self._setup.number - plan.workers, plan.evaluators
        )
        self._on_ready()
        while True:
            self._refresh()
            asks = self._channels.version(ASKS)
            if requests := self._coordinator.requests(ScoreRequest, 0, most=1) if asks > asks_served else []:
                # Its weights are then at least as new as the request.
                retry(lambda: self._coordinator.exchange(self._channels, 0, self._report()), Unavailable)
                self._coordinator.answer([requests[0].token], self._score(evaluator, requests[0]))
            else:
                asks_served = asks
            if evaluator.is_due(self._channels.version(POLICY)):
                self._score(evaluator, ScoreRequest())
            elif not requests:
                self._hold()

    def _score(self, evaluator: Evaluator, request: ScoreRequest) -> Evaluation:
        """The answer to a request. The coordinator logs that to a plain one."""
        self._clock.enter("compute")
        score = evaluator.score(request)
        self._clock.enter("send")
        if request.is_plain:
            self._coordinator.evaluated(score)
        self._evaluations += 1
        return score

    def _hold(self) -> None:
        """Waits for news from the coordinator."""
        self._refresh()
        self._clock.enter("held")
        self._wake.wait()
        self._wake.clear()

    def _on_ready(self) -> None:
        self._is_ready = True
        self._report_now()

    def _refresh(self) -> None:
        if self._stopping.is_set():
            raise ServiceStopped
        if self._producer is not None:
            self._producer.refresh()
        self._weights_used.set()

    def _on_posted_weights(self, blobs: dict[str, Blob]) -> None:
        self._channels.keep(blobs)
        self._wake.set()

    # Keeping in touch

    def _report(self) -> WorkerReport:
        timing, producer, writer, order = self._clock.read(), self._producer, self._writer, self._reply.order
        written = self._parquet.report(order.parts_known if order else 0) if self._parquet else None
        waits_for_weights = self._setup.shard and self._setup.shard.max_policy_lag is not None
        return WorkerReport(
            number=self._setup.number,
            process_id=self._process_id,
            serial=next(self._serials),
            pid=os.getpid(),
            node=self._node,
            timing=timing,
            device=self._device,
            is_ready=self._is_ready,
            needs_closing=self._needs_closing,
            progress=writer.sent if writer else written.n_parts if written else self._evaluations,
            policy_version=max(0, producer.applied[POLICY] if producer else self._channels.version(POLICY)),
            needs_version=writer.credit.min_version if writer else 0,
            failure=self._failure,
            sink=written,
            inbox=self._wake.address if writer and waits_for_weights else None,
            first_nan=producer.first_nan if producer else None,
            stack=self._stack() if timing.phase != "held" and timing.phase_s > _LONG_S else "",
        )

    def _stack(self) -> str:
        frame = sys._current_frames().get(self._working.ident or 0)
        calls = itertools.islice(traceback.walk_stack(frame) if frame else (), _CALLS)
        return ", from ".join(f"{call.f_code.co_filename}:{line}" for call, line in calls)

    def _report_now(self) -> None:
        """Sends a report ahead of the next regular one, which carries the same if this one is lost."""
        with contextlib.suppress(*NO_ANSWER):
            if self._coordinator.once(Deadline(0, "")).exchange(self._channels, 0, self._report()).has_news:
                self._wake.set()

    def _sync(self) -> None:
        self._wake.read()  # so that the coordinator does not send again what it has posted
        last = self._reply
        self._reply = reply = self._uplink.exchange(self._channels, self._report(), last.order)
        if reply.error:
            raise ServiceStopped
        self._weights_used.clear()
        if reply.has_news or (reply.order, reply.is_settled) != (last.order, last.is_settled):
            self._wake.set()
        if reply.has_news and self._is_ready:
            self._weights_used.wait(_FETCH_EVERY_S)
            is_limited = self._setup.shard and self._setup.shard.samples_per_insert
            if is_limited and self._clock.read().phase == "held":
                time.sleep(_FETCH_EVERY_S)

    # Errors

    def _repeat(self, step: Callable[[], None]) -> None:
        def for_ever() -> None:
            while True:
                step()

        spawn(lambda: self._guard(for_ever), "worker")

    def _guard(self, work: Callable[[], None]) -> None:
        """Runs a thread's work, and leaves its first error to `_fail`."""
        try:
            work()
        except ServiceStopped:
            pass
        except BaseException as error:
            if not self._stopping.is_set():
                self._stopping.set()
                spawn(functools.partial(self._fail, error), "worker")

    def _fail(self, error: BaseException) -> None:
        """Closes the environments, and then reports the error until the supervisor ends this process."""
        self.close()
        if isinstance(error, Superseded):
            time.sleep(_RETIRE_S)  # Ray would log an exit as a death
            os._exit(1)
        self._failure = Failure(
            explain(error, self._setup.number), isinstance(error, WriteFailed) and error.is_transient
        )
        with contextlib.suppress(ServiceStopped):
            while True:
                self._coordinator.sync(self._channels.versions(), self._report(), None, 0)
                time.sleep(SLICE_S)


def _lower_priority() -> None:
    """Lets learners and shards go first. A CPU worker that nothing holds back takes every core."""
    for thread in psutil.Process().threads() if psutil.LINUX else ():  # where each has its own niceness
        with contextlib.suppress(OSError):  # it has ended
            if os.getpriority(os.PRIO_PROCESS, thread.id) < FREE_RUNNING_NICENESS:
                os.setpriority(os.PRIO_PROCESS, thread.id, FREE_RUNNING_NICENESS)
