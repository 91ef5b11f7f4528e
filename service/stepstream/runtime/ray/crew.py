"""A collection's workers as Ray actors: a service with no shards, under the same supervisor."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable, Iterator

from stepstream.config import Config
from stepstream.control.plan import SEPARATOR, Plan
from stepstream.control.supervisor.supervisor import Supervisor
from stepstream.datasets.format.manifest import Built
from stepstream.datasets.write.assignments import Assignment, Destination
from stepstream.datasets.write.planner import Planner
from stepstream.runtime.ray.connection import open_cluster
from stepstream.runtime.ray.launch import launch
from stepstream.support.waiting import Deadline
from stepstream_workers.loading.job import Job


@contextlib.contextmanager
def ray_crew(config: Config, job: Job, destination: Destination, address: str | None) -> Iterator[RayCrew]:
    config = _as_service(config)
    with open_cluster(address) as cluster:
        plan = Plan.of(config, has_replay=False)
        supervisor = launch(cluster, config, plan, job, contextlib.ExitStack(), destination)
        try:
            yield RayCrew(supervisor, config.cluster.start_timeout_s)
        finally:
            supervisor.stop()


class RayCrew:
    """The Crew on Ray."""

    def __init__(self, supervisor: Supervisor, start_timeout_s: float) -> None:
        self._supervisor, self._start_timeout_s = supervisor, start_timeout_s

    @property
    def restarts(self) -> int:
        return self._supervisor.pool.restarts

    @property
    def pids(self) -> tuple[int | None, ...]:
        return tuple(report.pid if report else None for report in self._supervisor.pool.reports)

    def built(self) -> list[Built]:
        """Waits for the workers that there are GPUs for."""
        supervisor, deadline = self._supervisor, Deadline(self._start_timeout_s, "")
        while True:
            reports = supervisor.pool.reports
            built = {report.number: report.sink.built for report in reports if report and report.sink}
            if not (missing := [worker for worker in supervisor.scaler.wanted if worker not in built]):
                return list(built.values())
            deadline.what = (
                f"workers {missing[:8]} to start; see `ray status`, or raise cluster.start_timeout_s"
            )
            deadline.check()
            supervisor.wait_for_reports(reports)

    def write(self, planner: Planner, on_progress: Callable[[], None]) -> None:
        """Gives each new process of a worker its assignment, and records its parts, until all are there."""
        supervisor, pool = self._supervisor, self._supervisor.pool
        assignments: dict[str, Assignment] = {}
        while not planner.is_complete:
            reports, before, assignments = pool.reports, assignments, {}
            for report in reports:
                if report is not None and report.sink is not None:
                    assignment = before.get(report.process_id) or planner.assign(
                        report.number, report.sink.built
                    )
                    assignments[report.process_id] = assignment._replace(parts_known=report.sink.n_parts)
                    planner.record(report.number, report.sink)
            supervisor.order(assignments)
            # Ray queues the unfinished workers. The finished go as soon as one of those has no GPU.
            unfinished = planner.unfinished()
            supervisor.scaler.wanted = {
                *unfinished,
                *(() if any(map(pool.is_waiting, unfinished)) else pool.started),
            }
            on_progress()
            if not planner.is_complete:
                supervisor.wait_for_reports(reports)


def _as_service(config: Config) -> Config:
    """The config without what only learners need, and under a name that nobody can attach to."""
    workers = config.workers.model_copy(update={"max_count": None})
    if "stall_s" not in workers.model_fields_set:  # then one chunk may take as long as a start
        workers = workers.model_copy(update={"stall_s": max(workers.stall_s, config.cluster.start_timeout_s)})
    return config.model_copy(
        update={
            "name": f"collect{SEPARATOR}{secrets.token_hex(4)}",
            "workers": workers,
            "eval": config.eval.model_copy(update={"workers": 0}),
            "record": config.record.model_copy(update={"dir": None}),
            "checkpoint": config.checkpoint.model_copy(update={"dir": None}),
        }
    )
