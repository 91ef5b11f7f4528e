"""A collection's workers in the calling process, one after another."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable

from stepstream.config import Config
from stepstream.control.coordinator.weights import Channels
from stepstream.control.producer import Producer
from stepstream.datasets.format.manifest import Built
from stepstream.datasets.write.assignments import Destination
from stepstream.datasets.write.planner import Planner
from stepstream.datasets.write.provenance import built_by
from stepstream.datasets.write.worker_side import collecting_sink
from stepstream.runtime.inline.workers import device_kind, failure, warn_of_nan
from stepstream_workers.building import guest_source_of
from stepstream_workers.loading.job import Job
from stepstream_workers.loop import Clock, Loop


class InlineCrew:
    """The Crew of `backend: inline`. It holds one worker's environments at a time."""

    restarts = 0

    def __init__(self, config: Config, job: Job, destination: Destination) -> None:
        self._job, self._destination, self._device = job, destination, device_kind(config)
        self._has_met_nan = False
        self.pids: tuple[int | None, ...] = (os.getpid(),) * job.workers
        self._producer: Producer | None = None

    def built(self) -> list[Built]:
        return [built_by(self._build(0).source, self._device)]

    def write(self, planner: Planner, on_progress: Callable[[], None]) -> None:
        for worker in planner.unfinished():
            self._write(self._build(worker), planner, on_progress)

    def close(self) -> None:
        if self._producer is not None:
            self._producer.source.close()
        self._producer = None

    def _build(self, worker: int) -> Producer:
        if self._producer is None or self._producer.source.worker != worker:
            last = self._producer.source if self._producer else None
            self.close()
            try:
                self._producer = Producer(guest_source_of(self._job, worker, last), Channels())
                self._producer.source.compile()
            except Exception as error:
                raise failure(error, worker) from None
        return self._producer

    def _write(self, producer: Producer, planner: Planner, on_progress: Callable[[], None]) -> None:
        source = producer.source
        assignment = planner.assign(source.worker, built_by(source, self._device))
        sink = collecting_sink(self._destination, source, self._device, lambda: assignment)
        parts_known, is_reporting = 0, False

        def report() -> None:
            nonlocal parts_known, is_reporting
            is_reporting = True
            written = sink.report(parts_known)
            planner.record(source.worker, written)
            parts_known = written.n_parts
            self._has_met_nan = self._has_met_nan or warn_of_nan(producer)
            on_progress()
            is_reporting = False

        try:
            with contextlib.closing(sink):
                Loop(source, sink, report, threading.Event(), Clock()).run()
        except Exception as error:
            if is_reporting:  # such as the user's own function for progress
                raise
            raise failure(error, source.worker) from None
        finally:
            planner.record(source.worker, sink.report(parts_known))
        report()
