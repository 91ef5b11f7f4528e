"""The worker of a collection: its sink is a Parquet dataset, and it comes to an end."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from stepstream.control.messages import Failure, WorkerReport
from stepstream.control.plan import Node
from stepstream.control.worker.worker import Worker, WorkerSetup
from stepstream.datasets.write.assignments import Assignment, Destination
from stepstream.datasets.write.recording_sink import WriteFailed
from stepstream.datasets.write.sink import ParquetSink
from stepstream.datasets.write.worker_side import collecting_sink, write_failure
from stepstream.rpc.calls import Peer


class DatasetWorker(Worker):
    """Writes the chunks that the driver assigns to it, and then waits to be stopped."""

    def __init__(
        self, setup: WorkerSetup, node: Node, peer: Callable[[str], Peer], destination: Destination
    ) -> None:
        super().__init__(setup, node, peer)
        self._destination = destination
        self._sink: ParquetSink | None = None

    def _work(self) -> None:
        source = self._build().source
        self._sink = collecting_sink(self._destination, source, self._device_kind, self._wait_for_assignment)
        self._report_now()
        with contextlib.closing(self._sink):
            self._run(source, self._sink)
        self._clock.enter("held")
        self._is_ready = True
        self._report_now()

    def _wait_for_assignment(self) -> Assignment:
        while (assignment := self._order) is None:
            self._wake.wait()
            self._wake.clear()
        return Assignment(*assignment)

    def _report(self) -> WorkerReport:
        report, order = super()._report(), self._order
        if self._sink is None:
            return report
        written = self._sink.report(order.parts_known if order else 0)
        return report._replace(progress=written.n_parts, sink=written)

    def _explain(self, error: BaseException) -> Failure:
        if isinstance(error, OSError) and self._sink is not None:  # by then, only the sink does I/O
            error = WriteFailed(error)
        if failure := write_failure(error, self._destination):
            return Failure(*failure)
        return super()._explain(error)
