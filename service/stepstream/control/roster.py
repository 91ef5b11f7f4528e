"""The coordinator's account of the workers and shards, rebuilt from their reports if it restarts."""

from __future__ import annotations

import collections
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from stepstream.control.messages import Failure, Plan, ShardReport, WorkerReport
from stepstream.stats import CAUSES, ShardStats, Stats, WorkerStats

_WINDOW_S = 5.0
_SILENT_S = 5.0


@dataclass
class _Worker:
    report: WorkerReport
    heard: float
    strikes: int = 0
    """Restarts since it last got anywhere."""
    has_run: bool = False
    first_produced: int | None = None
    error: str | None = None
    advanced: tuple[int, float] = (-1, 0.0)
    """Its latest count of chunks, and the seconds it had computed when it first reported that."""
    clock: collections.deque[tuple[float, dict[str, float]]] = field(default_factory=collections.deque)


class Roster:
    def __init__(self, plan: Plan, now: Callable[[], float] = time.monotonic) -> None:
        self._plan, self._now = plan, now
        self._workers: dict[int, _Worker] = {}
        self._shards: dict[int, ShardReport] = {}
        self.failure: Failure | None = None

    @property
    def all_heard(self) -> bool:
        return len(self._workers) == self._plan.all_workers

    @property
    def needs_version(self) -> int:
        return max((worker.report.needs_version for worker in self._workers.values()), default=0)

    def not_ready(self) -> list[int]:
        """The workers that have never yet run."""
        known = self._workers
        return [i for i in range(self._plan.all_workers) if i not in known or not known[i].has_run]

    def stalled(self) -> tuple[tuple[int, int], ...]:
        """Each (worker, incarnation) that has been silent, or computing one chunk, for too long."""
        limit_s, now = self._plan.config["workers"]["stall_s"], self._now()
        return tuple(
            (index, w.report.incarnation)
            for index, w in self._workers.items()
            if w.report.seconds and max(now - w.heard, w.report.seconds["compute"] - w.advanced[1]) > limit_s
        )

    def greet(self, report: WorkerReport, restarted: bool) -> WorkerReport:
        """For a process that has just started: its incarnation, and how far its last self came."""
        worker = self._workers.get(report.number)
        if worker is None:
            worker = _Worker(report._replace(incarnation=1 + restarted), self._now())
            self._workers[report.number] = worker
        elif (worker.report.pid, worker.report.node) != (report.pid, report.node):
            last = worker.report
            worker.report = report._replace(incarnation=last.incarnation + 1, progress=last.progress)
            worker.heard, worker.first_produced = self._now(), None
            worker.advanced = -1, 0.0
            worker.clock.clear()
            worker.strikes += 1
            if worker.strikes > (allowed := self._plan.config["workers"]["max_restarts"]):
                why = (
                    worker.error or "It left no traceback, so it stalled, ran out of memory, or crashed in C."
                )
                self.fail(
                    Failure(
                        f"worker {report.number} died {worker.strikes} times in a row "
                        f"(workers.max_restarts={allowed}).\n{why}"
                    )
                )
        return worker.report

    def hear(self, report: WorkerReport) -> None:
        now = self._now()
        worker = self._workers.setdefault(report.number, _Worker(report, now))
        if report.incarnation < worker.report.incarnation:
            return
        worker.report, worker.heard = report, now
        if report.state == "starting" or report.seconds is None:
            return
        worker.has_run = True
        if report.progress.produced != worker.advanced[0] or report.state == "held":
            worker.advanced = report.progress.produced, report.seconds["compute"]
        if worker.first_produced is None:
            worker.first_produced = report.progress.produced
        if report.state == "held" or report.progress.produced > worker.first_produced:
            worker.strikes, worker.error = 0, None
        worker.clock.append((now, report.seconds))
        while len(worker.clock) > 2 and worker.clock[1][0] < now - _WINDOW_S:
            worker.clock.popleft()

    def raised(self, index: int, failure: Failure, *, starting: bool) -> None:
        """An error ends the service if the worker could never start, or meets it twice running."""
        worker = self._workers.get(index)
        if worker is None or (starting and not worker.has_run) or worker.error == failure.message:
            self.fail(failure)
        else:
            worker.error = failure.message

    def fail(self, failure: Failure) -> None:
        self.failure = self.failure or failure

    def hear_shard(self, report: ShardReport, restarted: bool = False) -> ShardReport | None:
        """Returns what is known of the shard's last life, if this report is the first of a new one."""
        last = self._shards.get(report.number)
        is_new = last is None or last.epoch != report.epoch
        if report.restarts is None:
            restarts = int(restarted) if last is None else (last.restarts or 0) + is_new
            report = report._replace(restarts=restarts)
        self._shards[report.number] = report
        return last if is_new else None

    def shard_restarts(self, index: int) -> int:
        return self._shards[index].restarts or 0

    def stats(self, policy_version: int, checkpoints: int) -> Stats:
        """From the latest reports."""
        plan, shards = self._plan, [self._shards[i] for i in sorted(self._shards)]
        totals = {name: sum(shard.counts[name] for shard in shards) for name in shards[0].counts}
        return_sum, lanes = totals.pop("return_sum"), totals.pop("lanes_finished")
        workers = [self._describe(self._workers[i]) for i in sorted(self._workers)]
        return Stats(
            **totals,
            capacity=sum(plan.slots) * plan.config["workers"]["envs"] * plan.config["workers"]["unroll"],
            mean_return=return_sum / lanes if lanes else math.nan,
            policy_version=policy_version,
            checkpoints=checkpoints,
            coordinator_pid=os.getpid(),
            time_shares=self._time_shares(),
            workers=tuple(worker for worker in workers if worker.index < plan.workers),
            eval_workers=tuple(worker for worker in workers if worker.index >= plan.workers),
            shards=tuple(
                ShardStats(s.number, s.pid, s.node, s.restarts or 0, s.counts["size"]) for s in shards
            ),
        )

    def _describe(self, worker: _Worker) -> WorkerStats:
        r = worker.report
        state = "silent" if r.state != "starting" and self._now() - worker.heard > _SILENT_S else r.state
        return WorkerStats(r.number, r.pid, r.node, r.device, r.incarnation - 1, r.policy_version, state)

    def _time_shares(self) -> dict[str, float]:
        holder = "limiter" if self._plan.config["replay"]["samples_per_insert"] else "learner"
        seconds = dict.fromkeys(CAUSES, 0.0)
        for index, worker in self._workers.items():
            if index < self._plan.workers and worker.clock:
                first, last = worker.clock[0][1], worker.clock[-1][1]
                for phase, cause in (("compute", "workers"), ("send", "transport"), ("held", holder)):
                    seconds[cause] += max(0.0, last[phase] - first[phase])
        total = sum(seconds.values()) or 1.0
        return {cause: spent / total for cause, spent in seconds.items()}
