"""What every worker process does: it builds a source, and runs the worker loop from that to its sink.

It takes no calls. Its threads make them: to the coordinator, for weights and to report, and to its shard.
"""

from __future__ import annotations

import abc
import itertools
import os
import secrets
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from stepstream.control.coordinator.coordinator import CoordinatorClient
from stepstream.control.coordinator.relay import Uplink
from stepstream.control.coordinator.weight_server import WeightClient
from stepstream.control.coordinator.weights import Channels
from stepstream.control.messages import JOB, POLICY, Blob, Failure, WorkerReport
from stepstream.control.plan import Node, Plan
from stepstream.control.producer import Producer, explain
from stepstream.errors import ServiceStopped
from stepstream.replay.delivery.messages import Superseded
from stepstream.rpc.calls import Peer, Unavailable
from stepstream.rpc.inbox import Inbox
from stepstream.support.waiting import RETRY_S, SLICE_S, Deadline, Expired
from stepstream_proto.roles import ChunkSink
from stepstream_workers import device
from stepstream_workers.loading.job import Job
from stepstream_workers.loading.shipping import unpack_job
from stepstream_workers.loop import Clock, Loop

if TYPE_CHECKING:
    from stepstream_workers.source import Source

_FETCH_EVERY_S = 0.05
"""While the last weights are still unused, newer ones are fetched no more often than this."""
_LONG_S, _CALLS = 2.0, 12
"""After this long in one phase, a report names this many calls, in case the worker is restarted for it."""


class WorkerSetup(NamedTuple):
    """What a worker process is started with."""

    plan: Plan
    number: int
    gpus: float
    threads_among: int
    """How many processes its node's cores are divided among."""


class Worker(abc.ABC):
    """What every kind of worker does. `peer` gives the connection to a named actor."""

    _is_limited = False

    def __init__(self, setup: WorkerSetup, node: Node, peer: Callable[[str], Peer]) -> None:
        self._setup, self._node, self._peer = setup, node, peer
        self._coordinator = CoordinatorClient(peer(setup.plan.name))
        plan, relay = setup.plan, None
        if plan.has_relays:
            relay = WeightClient(peer(plan.shard_name(setup.number % plan.shards)))
        self._uplink = Uplink(self._coordinator, relay)
        self._channels, self._clock = Channels(), Clock()
        self._life, self._serials = secrets.token_hex(6), itertools.count()
        self._used, self._synced = threading.Event(), threading.Event()
        self._wake = Inbox(is_open=setup.plan.uses_sockets)
        self._wake.handlers[dict] = self._take_posted
        self._device, self._is_ready = "", False
        self._failure: Failure | None = None
        self._order: Any = None
        self._working: threading.Thread | None = None
        self._producer: Producer | None = None

    def start(self) -> None:
        self._repeat(self._sync)
        self._working = self._spawn(self._work)

    @abc.abstractmethod
    def _work(self) -> None:
        """Runs on a thread of its own."""

    def _build(self, adapt: Callable[[Job], Job] = lambda job: job) -> Producer:
        self._device = device.prepare(self._setup.gpus, device.cpu_threads(self._setup.threads_among))
        import stepstream_workers.sources  # noqa: F401 (loads JAX while the job is on its way)

        self._synced.wait()
        job = adapt(unpack_job(self._channels.blobs[JOB].data))
        self._producer = Producer(job, self._setup.number, self._channels)
        return self._producer

    @property
    def _device_kind(self) -> str:
        return self._device.partition("(")[2].rstrip(")") or self._device

    def _run(self, source: Source[Any], sink: ChunkSink, max_policy_lag: int | None = None) -> None:
        source.compile()
        Loop(source, sink, self._refresh, self._wake, self._clock, max_policy_lag).run(self._ready)

    def _ready(self) -> None:
        if not self._is_ready:
            self._is_ready = True
            self._report_now()

    def _refresh(self) -> None:
        assert self._producer is not None
        self._producer.refresh()
        self._used.set()

    def _take_posted(self, blobs: dict[str, Blob]) -> None:
        self._channels.keep(blobs)
        self._wake.set()

    def _report(self) -> WorkerReport:
        timing = self._clock.read()
        return WorkerReport(
            number=self._setup.number,
            life=self._life,
            serial=next(self._serials),
            pid=os.getpid(),
            node=self._node,
            timing=timing,
            device=self._device,
            is_ready=self._is_ready,
            policy_version=max(0, self._producer.applied[POLICY]) if self._producer else 0,
            failure=self._failure,
            stack=self._stack() if timing.phase != "held" and timing.phase_s > _LONG_S else "",
            first_nan=self._producer.first_nan if self._producer else None,
        )

    def _stack(self) -> str:
        frame = sys._current_frames().get((self._working and self._working.ident) or 0)
        calls = traceback.walk_stack(frame) if frame else ()
        return ", from ".join(
            f"{each.f_code.co_filename}:{line}" for each, line in itertools.islice(calls, _CALLS)
        )

    def _report_now(self) -> None:
        """Sends a report ahead of the next regular one, which carries the same if this one is lost."""
        try:
            reply = self._coordinator.once(Deadline(0, "")).exchange(self._channels, 0, self._report())
        except (Unavailable, Expired):
            return
        if reply.blobs:
            self._wake.set()

    def _sync(self) -> None:
        self._wake.read()  # so that the coordinator does not send again what it has posted
        try:
            reply = self._uplink.exchange(self._channels, self._report(), self._order)
        except Unavailable:
            time.sleep(RETRY_S)
            return
        if reply.error:
            raise ServiceStopped
        is_ordered, self._order = reply.order != self._order, reply.order
        if reply.is_settled and JOB in self._channels.blobs:
            self._synced.set()
        self._used.clear()
        if reply.blobs or is_ordered:
            self._wake.set()
        if reply.blobs and self._is_ready:
            self._used.wait(_FETCH_EVERY_S)
            if self._clock.read().phase == "held" and self._is_limited:
                time.sleep(_FETCH_EVERY_S)

    def _explain(self, error: BaseException) -> Failure:
        return Failure(explain(error, self._setup.number))

    def _repeat(self, step: Callable[[], None]) -> None:
        def for_ever() -> None:
            while True:
                step()

        self._spawn(for_ever)

    def _spawn(self, work: Callable[[], None]) -> threading.Thread:
        """After an error the process waits for the supervisor, which restarts it or ends the service."""

        def guarded() -> None:
            try:
                try:
                    work()
                except (ServiceStopped, Superseded):
                    raise
                except BaseException as error:
                    self._failure = self._failure or self._explain(error)
                    while True:
                        self._coordinator.sync(self._channels.versions(), self._report(), None, 0)
                        time.sleep(SLICE_S)
            except ServiceStopped:
                return
            except Superseded:
                os._exit(1)

        (thread := threading.Thread(target=guarded, daemon=True)).start()
        return thread
