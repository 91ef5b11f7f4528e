"""The supervisor: it watches a service's actors, restarts and scales them, saves checkpoints, and ends it.

It runs on threads of the process that started the service. Every actor dies with that process, so the
supervisor is the one party that outlives any fault, and it keeps what must: the shards' ledgers, the
positions of retired workers, and the count of restarts. No step or weight passes through it on its way to a
learner or a worker.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import operator
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from stepstream.config import Config
from stepstream.control.coordinator.coordinator import CoordinatorClient, Q
from stepstream.control.coordinator.requests import CheckpointRequest, Request, ScaleRequest, StatsRequest
from stepstream.control.coordinator.weights import Channels
from stepstream.control.messages import JOB, Blob, Status, WorkerReport
from stepstream.control.plan import Plan
from stepstream.control.shard.shard_server import ShardClient
from stepstream.control.supervisor.checkpointer import Checkpointer
from stepstream.control.supervisor.scaler import Scaler, Workforce
from stepstream.control.supervisor.watchdog import SILENT_S, Actor, Watchdog
from stepstream.control.supervisor.watched_shard import WatchedShard
from stepstream.control.supervisor.worker_pool import WorkerPool
from stepstream.control.totals import stats_of
from stepstream.errors import ClusterError, ConfigError, ServiceError, ServiceStopped
from stepstream.rpc.calls import NO_ANSWER, Peer
from stepstream.stats import Stats
from stepstream.support.logs import log
from stepstream.support.units import counted
from stepstream.support.waiting import LONG_S, RETRY_S, SLICE_S, Deadline, progress, spawn
from stepstream_proto.codec import Array

if TYPE_CHECKING:
    from stepstream.datasets.write.assignments import Assignment

_TICK_S = 0.25
_PROGRESS_S = 60.0
"""The longest pause between two lines about a long start."""
_NODES_S = 2.0
"""How often Ray is asked which nodes it is draining."""
_FIXED = (
    "a learner takes rollouts, whose shape is fixed at {}, so this service cannot be scaled; take "
    "steps() instead, or resume a checkpoint with another workers.count"
)
_SERVER_SILENCE_S = 60.0
"""The most silence allowed a shard or the coordinator. It is what Ray allows a node."""
_SAVE_S, _LAST_SAVE_S = 3600.0, 600.0
_LINGER_S = 0.3
"""Lets other learners hear why the service ended, before its actors go."""


class Deployment(Workforce, Protocol):
    """A service's actors, on whatever runs them."""

    @property
    def coordinator(self) -> Actor: ...

    @property
    def shards(self) -> Sequence[Actor]: ...

    @property
    def workers(self) -> Mapping[int, Actor]: ...

    def peer(self, name: str, guard: Callable[[], None]) -> Peer:
        """The connection to a named actor. `guard` runs while a call waits, and raises to give it up."""

    def dead_nodes(self) -> set[str]: ...

    def draining_nodes(self) -> set[str]: ...

    def is_lost(self, silent_s: float) -> bool:
        """Whether the cluster itself has gone, given how long the coordinator has been silent."""

    def end(self) -> None:
        """Ends every actor, and returns once the service's name is free."""


class Supervisor:
    """The threads that watch one service, from its start to its end.

    `job` is the pickled Job. `held` is closed once the service has ended.
    """

    def __init__(
        self, config: Config, plan: Plan, job: Array, actors: Deployment, held: contextlib.ExitStack
    ) -> None:
        self._config, self.plan, self._actors, self._held = config, plan, actors, held
        self.error: Exception | None = None
        """What the service has ended with."""
        self.ended = threading.Event()
        """Set once its actors have gone."""
        self._changed, self._ending, self._pid = threading.Condition(), threading.Lock(), os.getpid()
        self._channels = Channels()
        self._channels.keep({JOB: Blob(0, job)})
        self._coordinator = CoordinatorClient(actors.peer(plan.name, self.check))
        limit_s = min(config.workers.stall_s, _SERVER_SILENCE_S)
        self._coordinator_watchdog = Watchdog("the coordinator", actors.coordinator, limit_s)
        self._shards = [
            WatchedShard(
                ShardClient(actors.peer(plan.shard_name(i), self.check)),
                Watchdog(f"shard {i}", actor, limit_s),
            )
            for i, actor in enumerate(actors.shards)
        ]
        self._server_watchdogs = [self._coordinator_watchdog, *(shard.watchdog for shard in self._shards)]
        watchdogs = {
            i: Watchdog(f"worker {i}", each, config.workers.stall_s) for i, each in actors.workers.items()
        }
        self.pool = WorkerPool(config, plan, [watchdogs.get(number) for number in range(plan.all_workers)])
        self.scaler = Scaler(plan, config.workers.stall_s, self.pool, self._shards, actors, self._changed)
        self._is_count_fixed = False
        self._draining: set[str] = set()
        self._status = Status(0, None, self.pool.not_ready())
        self._gone: tuple[int, ...] = ()
        self._began, self._next_progress_s = time.monotonic(), LONG_S
        clients = [shard.client for shard in self._shards]
        self._checkpointer = Checkpointer(
            plan, config.checkpoint.keep, self._coordinator, clients, self._channels, self._silent
        )
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        duties = [self._poll_coordinator, self._watch, self._scale, self._watch_nodes]
        duties += [functools.partial(self._record_ledger, shard) for shard in self._shards]
        duties += [self._answer_stats] if self._shards else []
        duties += [self._save_when_due] if self.plan.checkpoint_dir else []
        self._threads += [spawn(functools.partial(self._repeat, duty), "supervisor") for duty in duties]

    def check(self) -> None:
        """Raises the error that the service has ended with, if it has."""
        if self.error is not None:
            raise copy.copy(self.error)

    @property
    def is_stopping(self) -> bool:
        """Whether a stop was asked for. It has not ended until its last checkpoint is saved."""
        return self._status.is_stopping

    def _wait(self, condition: Callable[[], object], timeout: float) -> None:
        """Waits on reports from the actors until `condition` holds, or for `timeout`."""
        with self._changed:
            self._changed.wait_for(lambda: self.error or condition(), timeout)
            self.check()

    def wait_for_reports(self, seen: list[WorkerReport | None]) -> None:
        """Waits a moment for the workers' reports to be other than `seen`."""
        self._wait(lambda: any(map(operator.is_not, self.pool.reports, seen)), SLICE_S)

    def order(self, orders: Mapping[str, Assignment]) -> None:
        """Sets what each process of a collection's workers is to write, by the id in its reports."""
        if orders != self._status.orders:
            self._announce(orders=dict(orders))  # a copy, or a change to theirs would not count as one

    def stop(self) -> None:
        """Ends the service, after a last checkpoint if it keeps any. Safe to repeat."""
        if self._pid == os.getpid():  # a forked child must not end what its parent runs
            self._end(None)
            self.ended.wait()
            for thread in self._threads:
                thread.join(10)

    # Its threads

    def _poll_coordinator(self) -> None:
        coordinator = self._coordinator.once()
        polled = coordinator.poll(self._status, self._channels.versions(), SLICE_S)
        coordinator.put_back(self._channels, polled.wanted)
        with self._changed:
            self._coordinator_watchdog.on_report(polled.epoch)
            for report in polled.reports:
                self.pool.on_report(report)
            first = self._status.first_coordinator or polled.epoch
            self._update(
                first_coordinator=first, not_ready=self.pool.not_ready(), workers=len(self.pool.started)
            )
            self._changed.notify_all()
        if self.pool.error is not None:
            self._end(self.pool.error, linger=True)
        elif polled.is_stop_asked and not self._status.is_stopping:
            self._update(is_stopping=True)
            # On another thread, since the last checkpoint needs this one.
            self._threads.append(spawn(lambda: self._end(None, linger=True), "supervisor"))

    def _record_ledger(self, shard: WatchedShard) -> None:
        report = shard.poll(self._gone, len(self.scaler.wanted))
        with self._changed:
            shard.on_report(report)
            self._changed.notify_all()

    def _watch(self) -> None:
        time.sleep(_TICK_S)
        if self._coordinator_watchdog.silent_s > 1 and self._actors.is_lost(
            self._coordinator_watchdog.silent_s
        ):
            raise ClusterError(f"the service {self.plan.name!r} has stopped: its Ray has gone")
        for watchdog in (*self._server_watchdogs, *self.pool.watchdogs.values()):
            watchdog.tick(_TICK_S)
        self._gone = self.pool.gone(self._actors.dead_nodes)
        if self.pool.not_ready() and (waited_s := time.monotonic() - self._began) > self._next_progress_s:
            self._next_progress_s = waited_s + min(2 * waited_s, _PROGRESS_S)
            progress.info("%s (%.0f s so far)", self.pool.start_stage(), waited_s)

    def _watch_nodes(self) -> None:
        self._wait(lambda: False, _NODES_S)
        self._draining = self._actors.draining_nodes()

    def _scale(self) -> None:
        for request in self._take(ScaleRequest, _TICK_S):
            self._answer([request], self._aim_for(request.workers))
        if not self._status.is_stopping:
            self.scaler.adjust(self._draining)

    def _aim_for(self, workers: int | None) -> int | ValueError:
        """The answer to a ScaleRequest."""
        self._is_count_fixed |= workers is None
        if workers is not None and workers != (count := len(self.scaler.wanted)):
            if self._is_count_fixed:
                return ValueError(_FIXED.format(counted(count, "worker")))
            progress.info("scaling to %s", counted(workers, "worker"))
            self.scaler.wanted = range(workers)
        return len(self.scaler.wanted)

    def _answer_stats(self) -> None:
        if requests := self._take(StatsRequest, SLICE_S):
            self._answer(requests, self._fresh_stats())

    def _save_when_due(self) -> None:
        """Saves one checkpoint for all who have asked, or after `every_s`. It holds one learner's state."""
        due = Deadline(self._config.checkpoint.every_s, "")
        while not (requests := self._take(CheckpointRequest, due.slice())) and due.left > 0:
            self.check()
        if not requests and (self._status.not_ready or self._status.is_stopping):
            return
        with_state = next((request for request in requests if request.state is not None), None)
        served = [request for request in requests if request.state is None or request is with_state]
        try:
            self._answer(served, self._checkpointer.save(_SAVE_S, with_state))
        except ServiceError as error:
            self.check()
            if not served:
                log.warning("%s; trying again in %g s", error, due.timeout)
            self._answer(served, error)

    def _repeat(self, duty: Callable[[], None]) -> None:
        """Repeats a duty until the service ends, as it does at any error but an absent actor."""
        try:
            while self.error is None:
                try:
                    duty()
                except NO_ANSWER:
                    time.sleep(RETRY_S)
        except (ServiceError, ConfigError) as error:
            self._end(error, linger=True)
        except Exception as error:
            if self.error is None:  # or a wait has only passed on what ended the service
                log.exception("the supervisor failed")
            self._end(ServiceError(f"the supervisor failed: {error!r}"), linger=True)

    # Their helpers

    def _take(self, kind: type[Q], wait_s: float) -> list[Q]:
        """The waiting requests of that kind: none while the coordinator is away, so that a duty goes on."""
        try:
            return self._coordinator.once(Deadline(wait_s, "")).requests(kind, wait_s)
        except NO_ANSWER:
            time.sleep(RETRY_S)
            return []

    def _answer(self, requests: Sequence[Request[object]], result: object) -> None:
        self._coordinator.once().answer([request.token for request in requests], result)

    def _fresh_stats(self) -> Stats:
        """Statistics from ledgers made after this call, except those of shards that are away."""
        deadline, due = Deadline(0, "a shard"), {}
        heard = [shard for shard in self._shards if shard.watchdog.silent_s <= 2]
        for shard, answer in [(shard, shard.client.once(deadline).request_ledger.send()) for shard in heard]:
            with contextlib.suppress(*NO_ANSWER):
                due[shard] = answer()
        self._wait(lambda: all(shard.has_ledger(*ledger) for shard, ledger in due.items()), 2)
        with self._changed:
            stats = stats_of(
                self._config,
                self.plan,
                [shard.report.ledger for shard in self._shards if shard.report],
                shards=[
                    shard.stats(index, shard.report)
                    for index, shard in enumerate(self._shards)
                    if shard.report
                ],
                workers=self.pool.stats(),
                wanted=len(self.scaler.wanted),
                shares=self.pool.time_shares(),
                stored_at=max(shard.stored_at for shard in self._shards),
                checkpoints=self._checkpointer,
            )
            return dataclasses.replace(stats, worker_restarts=self.pool.restarts)

    def _silent(self) -> str | None:
        return next((watchdog.name for watchdog in self._server_watchdogs if watchdog.is_silent), None)

    def _update(self, **changes: object) -> None:
        with self._changed:
            if (status := self._status._replace(**changes)) != self._status:  # type: ignore[arg-type]
                self._status = status._replace(serial=status.serial + 1)

    def _announce(self, **changes: object) -> None:
        """Tells the coordinator at once if it is there, and otherwise with the next poll."""
        self._update(**changes)
        with contextlib.suppress(*NO_ANSWER, ServiceError):
            self._coordinator.once(Deadline(0, "the coordinator")).announce(self._status)

    def _end(self, failure: Exception | None, *, linger: bool = False) -> None:
        """Ends the service. Without a `failure` it is a stop, and saves a last checkpoint."""
        if not self._ending.acquire(blocking=False):  # it is never released: a service ends once
            return
        error = failure or ServiceStopped(f"the service {self.plan.name!r} was stopped")
        try:
            if not failure and self.plan.checkpoint_dir and not self._status.not_ready:
                self._announce(is_stopping=True)
                for watchdog in self.pool.watchdogs.values():  # a frozen worker may hold its ring's lock
                    watchdog.limit_s = min(watchdog.limit_s, SILENT_S)
                try:
                    self._checkpointer.save(_LAST_SAVE_S, is_last=True)
                except ServiceError as why:
                    log.warning("no last checkpoint was saved: %s", why)
            if linger and not isinstance(error, ClusterError):
                self._announce(error=error)
        finally:
            with self._changed:
                self.error = error
                self._changed.notify_all()
            with contextlib.ExitStack() as last_steps:  # in reverse, and each even after Ctrl-C
                last_steps.callback(self.ended.set)
                last_steps.enter_context(self._held)
                last_steps.callback(self._actors.end)
                self._actors.close_workers(self.pool.to_close())
                time.sleep(_LINGER_S * linger)
