"""The worker loop: take up new weights, start the source's next chunk, and give the sink the one before."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Generic, Literal, NamedTuple, Protocol, get_args

from stepstream_proto.roles import ChunkSink, ChunkSource, Pending, Start

Phase = Literal["start", "compute", "record", "send", "held"]


class Timing(NamedTuple):
    """Where a worker's time has gone."""

    seconds: dict[Phase, float]
    phase: Phase
    phase_s: float
    """The seconds since it last entered a phase, which it does at least once for each chunk."""


class Clock:
    """A worker's stopwatch, with a total for each phase. Any thread may read it."""

    def __init__(self) -> None:
        totals: dict[Phase, float] = dict.fromkeys(get_args(Phase), 0.0)
        self._state: tuple[dict[Phase, float], Phase, float] = totals, "start", time.monotonic()

    def enter(self, phase: Phase) -> None:
        self._state = self.read().seconds, phase, time.monotonic()

    def read(self) -> Timing:
        totals, phase, since = self._state
        phase_s = time.monotonic() - since
        return Timing(totals | {phase: totals[phase] + phase_s}, phase, phase_s)


class Wake(Protocol):
    """What the loop waits on when it may not start a chunk, such as a `threading.Event`."""

    def clear(self) -> None: ...

    def wait(self, timeout: float) -> object: ...


class Loop(Generic[Pending]):
    """Moves chunks from a source to a sink, computing each while the one before is sent.

    `refresh` gives the source the newest weights. Set `wake` when they, or the sink's answer, change.
    """

    def __init__(
        self,
        source: ChunkSource[Pending],
        sink: ChunkSink,
        refresh: Callable[[], None],
        wake: Wake,
        clock: Clock,
        max_policy_lag: int | None = None,
    ) -> None:
        self._source, self._sink, self._refresh, self._wake = source, sink, refresh, wake
        self._clock, self._lag = clock, max_policy_lag
        self._pending: Pending | None = None
        self._lost = 0

    def run(self, on_start: Callable[[], None] = lambda: None) -> None:
        """Returns once the sink wants no more. `on_start` is called whenever the source is ready to go."""
        for start in self._sink.starts():
            self._refresh()
            self.go_to(start)
            self._clock.enter("compute")
            on_start()
            while self._pending is not None or self._source.seq != start.stop:
                self._turn(start)
            self._clock.enter("send")

    def go_to(self, start: Start) -> None:
        """Readies the source for the chunk that the sink wants next."""
        if start.state is None:
            self._source.start(start.seq)
        else:
            self._source.resume(start.state)
        self._lost = self._sink.lost

    def _turn(self, start: Start, idle_s: float = 0.5) -> None:
        source, pending, clock = self._source, self._pending, self._clock
        if pending is not None and source.on_cpu:
            pending.wait()  # a CPU gains nothing from a queue of work, and the weights will be fresher
        self._wake.clear()
        self._refresh()
        self._pending = None
        if source.seq != start.stop and self.may_start():
            clock.enter("compute")
            self._pending = source.dispatch()
        if pending is not None:
            pending.wait()
            clock.enter("send")  # which includes waiting for the copy to the host
            self._sink.send(source.fetch(pending))
            clock.enter("compute")
        elif self._pending is None:
            clock.enter("held")
            self._wake.wait(idle_s)

    def may_start(self) -> bool:
        """Whether the policy lag and the sink allow the source's next chunk."""
        source = self._source
        if (lost := self._sink.lost) > self._lost:
            # Lost chunks do not count towards the lag, or it would wait for a learner that has no data.
            self._lost, source.chunks_under_version = lost, 0
        if self._lag is not None and source.next_chunks_under_version() > self._lag + 1:
            return False
        return self._sink.may_start(source.seq, source.policy_version)
