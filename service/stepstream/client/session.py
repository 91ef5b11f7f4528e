"""A learner's connection to a service: its requests, and the threads that keep it in touch."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar, cast

from stepstream.control.coordinator.coordinator import CoordinatorClient
from stepstream.control.coordinator.requests import Forgotten, Request
from stepstream.control.coordinator.weights import Channels
from stepstream.control.plan import Plan
from stepstream.errors import ClusterError, ServiceError, ServiceStopped
from stepstream.rpc.calls import Peer, Unavailable
from stepstream.support.waiting import RETRY_S, SLICE_S, Deadline, spawn
from stepstream_proto.codec import Array

T = TypeVar("T")


class Session:
    """One learner's connection to a service.

    `peer` gives the connection to a named actor, with a guard that raises once the session has ended.

    `check_service` is given the seconds since the coordinator was heard, and raises if it will never be.
    """

    def __init__(
        self,
        name: str,
        node: str,
        peer: Callable[[str, Callable[[], None]], Peer],
        check_service: Callable[[float], None],
    ) -> None:
        self.name, self.node, self._peer, self._check_service = name, node, peer, check_service
        self.coordinator = CoordinatorClient(self.peer(name))
        self.published = Channels()
        """This learner's copies of what it has published, for a coordinator that restarts."""
        self.ended = threading.Event()
        self._error: Exception | None = None
        self._pid, self._heard = os.getpid(), time.monotonic()
        self._threads: list[threading.Thread] = []
        self._stopping = threading.Event()

    def peer(self, name: str) -> Peer:
        return self._peer(name, self.check)

    def check(self) -> None:
        """Raises the error that the service or this session has ended with, if either has."""
        if os.getpid() != self._pid:
            raise ClusterError("a Run cannot be used after a fork; spawn the process, and connect from there")
        if self._error is not None:
            raise copy.copy(self._error)
        self._check_service(0)

    def open(self, deadline: Deadline) -> tuple[Plan, Array]:
        """Waits until every worker has been ready, and returns the plan and the SPEC channel's content."""
        self.every(0, self._sync)
        while True:
            with contextlib.suppress(TimeoutError):
                plan, spec, missing = self.coordinator.until(Deadline(SLICE_S, "")).describe(deadline.slice())
                if spec is not None:
                    return plan, spec
                workers = f"workers {list(missing[:8])} of {self.name!r}"
                deadline.what = f"{workers} to be placed and compile (see `ray status`)"
            deadline.check()

    def every(self, seconds: float, task: Callable[[Deadline], None]) -> None:
        """Repeats `task` in a thread of its own, until `stop_threads` or the service's end."""

        def repeat() -> None:
            while not self._stopping.wait(seconds):
                try:
                    task(Deadline(0, "an answer"))
                except (Unavailable, TimeoutError):
                    time.sleep(RETRY_S)
                except (ServiceError, ValueError) as error:
                    self._end(error)

        self._threads.append(spawn(repeat, "watch"))

    def stop_threads(self) -> None:
        self._stopping.set()

    def ask(self, request: Request[T], deadline: Deadline) -> T:
        """The answer to a request. A coordinator that restarts meanwhile is asked again."""
        coordinator, is_known = self.coordinator.until(deadline), False
        while True:
            try:
                answer = coordinator.result(request.token) if is_known else coordinator.ask(request)
                if answer is not None:
                    return cast(T, answer)
                is_known = True
            except Forgotten:
                is_known = False
            deadline.check()

    def hand_over(self) -> None:
        """Waits until what this learner published would outlive both it and the coordinator."""
        mine, deadline = (
            self.published.versions(),
            Deadline(10, "a worker to take the last published weights"),
        )
        while mine and not self.coordinator.until(deadline).delivered(mine, SLICE_S):
            deadline.check()
            with contextlib.suppress(Unavailable):
                self.coordinator.once(deadline).exchange(self.published, 0)

    def close(self) -> None:
        self._end(ServiceStopped("this Run is closed"))
        for thread in self._threads:
            thread.join(10)

    def _sync(self, deadline: Deadline) -> None:
        try:
            reply = self.coordinator.once(deadline).exchange(self.published, SLICE_S)
        except (Unavailable, TimeoutError):
            self._check_service(time.monotonic() - self._heard)
            raise
        self._heard = time.monotonic()
        if reply.error is not None:
            self._end(reply.error)

    def _end(self, error: Exception) -> None:
        self._error = self._error or error
        self.stop_threads()
        self.ended.set()
