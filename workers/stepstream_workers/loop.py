"""A worker's endless loop: take up new weights, compute a chunk, and send the one before meanwhile."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from stepstream_proto.chunk import Chunk

if TYPE_CHECKING:
    from stepstream_workers.unroll import Pending, Unroll


class Outlet(Protocol):
    @property
    def lost(self) -> int:
        """How many of the chunks that it was given have been lost."""

    def may_start(self, seq: int, policy_version: int) -> bool: ...

    def send(self, chunk: Chunk) -> None:
        """May block. It keeps no view of the chunk's sections."""


class Clock:
    """The seconds that a worker has spent computing, sending, and held back. Any thread may read it."""

    def __init__(self) -> None:
        self._state = {"compute": 0.0, "send": 0.0, "held": 0.0}, "compute", time.monotonic()

    @property
    def phase(self) -> str:
        return self._state[1]

    def enter(self, phase: str) -> None:
        self._state = self.seconds(), phase, time.monotonic()

    def seconds(self) -> dict[str, float]:
        totals, phase, since = self._state
        return totals | {phase: totals[phase] + time.monotonic() - since}


class Loop:
    """`refresh` gives the unroll the newest weights. Set `wake` when they, or the outlet's answer, change."""

    def __init__(
        self,
        unroll: Unroll,
        outlet: Outlet,
        refresh: Callable[[], None],
        wake: threading.Event,
        clock: Clock,
        max_policy_lag: int | None,
    ) -> None:
        self._unroll, self._outlet, self._refresh, self._wake = unroll, outlet, refresh, wake
        self._clock, self._lag = clock, max_policy_lag
        self._pending: Pending | None = None
        self._lost = outlet.lost

    def turn(self, idle_s: float = 0.5) -> None:
        unroll, pending = self._unroll, self._pending
        if pending is not None and unroll.on_cpu:
            pending.wait()  # a CPU gains nothing from a queue of work, and the weights will be fresher
        self._wake.clear()
        self._refresh()
        self._pending = None
        if self._may_start():
            self._clock.enter("compute")
            self._pending = unroll.dispatch()
        if pending is not None:
            chunk = unroll.fetch(pending)
            self._clock.enter("send")
            self._outlet.send(chunk)
            self._clock.enter("compute")
        elif self._pending is None:
            self._clock.enter("held")
            self._wake.wait(idle_s)

    def _may_start(self) -> bool:
        unroll = self._unroll
        if (lost := self._outlet.lost) > self._lost:
            self._lost, unroll.streak = (
                lost,
                0,
            )  # or it would wait for a learner that has nothing to learn from
        if self._lag is not None and unroll.next_streak() > self._lag + 1:
            return False
        return self._outlet.may_start(unroll.seq, unroll.policy_version)
