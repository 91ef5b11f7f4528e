"""The supervisor's record of the workers, and its rules for when one is restarted or ends the service."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from stepstream.config import Config
from stepstream.control.messages import Failure, WorkerReport
from stepstream.control.plan import Plan
from stepstream.control.supervisor.watchdog import Watchdog
from stepstream.control.totals import Readings, add_reading, time_shares
from stepstream.errors import ServiceError
from stepstream.stats import WorkerStats
from stepstream.support.logs import log
from stepstream.support.units import counted
from stepstream_workers.loop import Phase

_LATE_REPORTS = 20
"""More than this many in a row, from a process that is thought dead, show that it lives."""


@dataclass
class _WatchedWorker:
    """What the supervisor knows of one worker, through all its processes."""

    watchdog: Watchdog | None
    """None while the worker is not meant to have a process."""
    report: WorkerReport | None = None
    restarts: int = 0
    restarts_in_a_row: int = 0
    """Restarts since it last made progress."""
    was_ready: bool = False
    failure: Failure | None = None
    """Its latest error, unless it has made progress since."""
    stall: str | None = None
    """How long and where it last stalled, unless it has made progress since."""
    dead_processes: collections.deque[str] = field(default_factory=lambda: collections.deque(maxlen=16))
    late_reports: int = 0
    clocks: Readings = field(default_factory=collections.deque)


class WorkerPool:
    """The supervisor's view of the workers, which decides when one is restarted or has failed for good.

    There is one watchdog for each worker that has been started, evaluation workers last.
    """

    def __init__(
        self,
        config: Config,
        plan: Plan,
        watchdogs: Sequence[Watchdog | None],
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._config, self._plan, self._now, self._has_met_nan = config, plan, now, False
        self._workers = [_WatchedWorker(watchdog) for watchdog in watchdogs]
        self._dead_nodes: set[str] = set()
        self.error: Exception | None = None
        """Set once a worker has failed in a way that ends the service."""

    @property
    def reports(self) -> list[WorkerReport | None]:
        """The latest of each worker; None while it has no process that is known to live."""
        return [
            None if w.report is None or w.report.process_id in w.dead_processes else w.report
            for w in self._workers
        ]

    @property
    def restarts(self) -> int:
        """The restarts of the workers that make steps, retired ones included."""
        return sum(worker.restarts for worker in self._workers[: self._plan.workers])

    @property
    def watchdogs(self) -> dict[int, Watchdog]:
        return {index: each for index, worker in enumerate(self._workers) if (each := worker.watchdog)}

    @property
    def started(self) -> list[int]:
        return list(self.watchdogs)

    def add(self, number: int, watchdog: Watchdog) -> None:
        """Watches a new worker. One that joins a running service counts as ready, and holds up nobody."""
        worker = self._workers[number]
        worker.was_ready |= any(other.was_ready for other in self._workers)
        worker.watchdog = watchdog

    def remove(self, number: int) -> None:
        """Forgets a worker that is being retired, so that its next process counts as no restart."""
        last = self._workers[number]
        last.dead_processes.extend([last.report.process_id] if last.report else [])
        self._workers[number] = _WatchedWorker(
            None, restarts=last.restarts, was_ready=last.was_ready, dead_processes=last.dead_processes
        )

    def node_of(self, number: int) -> str | None:
        """The id of the node that it last reported from."""
        return report.node.id if (report := self._workers[number].report) else None

    def is_silent(self, number: int) -> bool:
        return bool((watchdog := self._workers[number].watchdog) and watchdog.is_silent)

    def is_waiting(self, number: int) -> bool:
        """Whether it has no process, since Ray has found it no node with room."""
        if (watchdog := self._workers[number].watchdog) is None:
            return False
        return not watchdog.has_answered or (watchdog.is_silent and self.node_of(number) in self._dead_nodes)

    def not_ready(self) -> tuple[int, ...]:
        return tuple(index for index in self.started if not self._workers[index].was_ready)

    def start_stage(self) -> str:
        """What the workers that have never been ready are doing."""
        late = [self._workers[number].report for number in self.not_ready()]
        if starting := sum(report is None or not report.device for report in late):
            return f"starting: waiting for the processes of {counted(starting, 'worker')}"
        return f"compiling: the environment and the policy, in {counted(len(late), 'worker')}"

    def to_close(self) -> set[int]:
        """The workers that have environments to close, and would answer."""
        return {r.number for r in self.reports if r and r.needs_closing and not self.is_silent(r.number)}

    def gone(self, dead_nodes: Callable[[], set[str]]) -> tuple[int, ...]:
        """The workers whose last process is certainly dead, and whose next has not been heard."""
        self._dead_nodes = dead_nodes() if any(map(self.is_silent, self.started)) else set()
        return tuple(
            index
            for index, worker in enumerate(self._workers)
            if (watchdog := worker.watchdog) is None
            or (watchdog.is_silent and worker.report and (watchdog.restarts or self.is_waiting(index)))
        )

    def on_report(self, report: WorkerReport) -> None:
        """Records a report, and restarts its worker if that has failed or stalled."""
        worker, last = self._workers[report.number], self._workers[report.number].report
        if worker.watchdog is None:
            return
        if report.process_id in worker.dead_processes:
            worker.late_reports += 1
            if worker.late_reports > _LATE_REPORTS:  # it answers pings, so the watchdog would leave it
                self._restart(worker, report, "was given up for dead, but still runs")
            return
        if last and last.process_id == report.process_id and last.serial >= report.serial:
            return
        worker.report, worker.late_reports = report, 0
        if worker.watchdog.on_report(report.process_id) and last is not None:
            self._count_restart(worker, last)
        if report.first_nan and not self._has_met_nan:
            self._has_met_nan = True
            log.warning("%s; later NaNs get no warning", report.first_nan)
        worker.was_ready |= report.is_ready
        has_advanced = report.progress or (report.is_ready and report.timing.phase == "held")
        if has_advanced and report.failure is None:
            worker.restarts_in_a_row, worker.failure, worker.stall = 0, None, None
        if report.failure is not None:
            self._on_failure(worker, report, report.failure)
        elif report.timing.phase_s > self._limit_s(worker, report.timing.phase):
            where = report.stack and f" at {report.stack}"
            worker.stall = f"has stalled for {report.timing.phase_s:.0f} s{where}"
            self._restart(worker, report, worker.stall)
        if report.is_ready:
            add_reading(worker.clocks, self._now(), report.timing.seconds)

    def stats(self) -> list[WorkerStats]:
        return [self._stats_of(number) for number in self.started]

    def time_shares(self) -> dict[str, float]:
        """What the workers' last few seconds went on, by cause."""
        return time_shares(self._config, (worker.clocks for worker in self._workers[: self._plan.workers]))

    def _stats_of(self, number: int) -> WorkerStats:
        worker, is_waiting = self._workers[number], self.is_waiting(number)
        if (report := worker.report) is None or is_waiting:
            return WorkerStats(number, 0, "", "", worker.restarts, 0, "waiting" if is_waiting else "starting")
        state = "held" if report.timing.phase == "held" else "running"
        state = "silent" if self.is_silent(number) else state if report.is_ready else "starting"
        where = report.pid, report.node.address, report.device
        return WorkerStats(number, *where, worker.restarts, report.policy_version, state)

    def _limit_s(self, worker: _WatchedWorker, phase: Phase) -> float:
        """How long it may stay in one phase. Waiting for a learner, a shard or a disk is not its fault."""
        if phase == "start" and worker.was_ready:
            return self._config.cluster.start_timeout_s
        is_own_work = phase == "compute" or (phase == "send" and not self._plan.shards)
        return worker.watchdog.limit_s if worker.watchdog and is_own_work else float("inf")

    def _count_restart(self, worker: _WatchedWorker, last: WorkerReport) -> None:
        if last.process_id not in worker.dead_processes:
            worker.dead_processes.append(last.process_id)
        worker.restarts, worker.restarts_in_a_row = worker.restarts + 1, worker.restarts_in_a_row + 1
        worker.clocks.clear()
        if worker.restarts_in_a_row <= (allowed := self._config.workers.max_restarts):
            return
        failure = worker.failure
        why = (
            failure.error
            if failure
            else f"It {worker.stall}; if a chunk may take that long, raise workers.stall_s."
            if worker.stall
            else "It left no traceback, so it stalled, ran out of memory, or crashed in C."
        )
        times = counted(worker.restarts_in_a_row, "time")
        message = f"worker {last.number} died {times} in a row (workers.max_restarts={allowed})"
        self.error = self.error or (
            failure.error if failure and failure.is_transient else ServiceError(f"{message}.\n{why}")
        )

    def _on_failure(self, worker: _WatchedWorker, report: WorkerReport, failure: Failure) -> None:
        """Restarts the worker for an error that may pass, and ends the service for any other."""
        is_repeat = worker.failure is not None and str(worker.failure.error) == str(failure.error)
        may_pass = type(failure.error) is ServiceError and worker.was_ready and not is_repeat
        if failure.is_transient or may_pass:
            worker.failure = failure
            self._restart(worker, report, "failed", str(failure.error))
        else:
            self.error = self.error or failure.error

    def _restart(self, worker: _WatchedWorker, report: WorkerReport, why: str, details: str = "") -> None:
        worker.dead_processes.append(report.process_id)
        worker.late_reports = 0
        assert worker.watchdog is not None
        worker.watchdog.restart(why, details)
