"""A learner's connection to a service: its clients, and the threads that keep it in touch."""

from __future__ import annotations

import contextlib
import copy
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable
from typing import TypeVar, cast

from stepstream.client.timeouts import absences
from stepstream.control.coordinator.coordinator import CoordinatorClient
from stepstream.control.coordinator.requests import (
    CheckpointRequest,
    Forgotten,
    Request,
    ScaleRequest,
    ScoreRequest,
    StatsRequest,
)
from stepstream.control.coordinator.weights import NAMES, Channels
from stepstream.control.messages import ENV, POLICY, Blob
from stepstream.control.plan import Plan
from stepstream.control.service_file import LearnerState
from stepstream.errors import ClusterError, ServiceError, ServiceStopped
from stepstream.rpc.calls import Peer, Unavailable
from stepstream.stats import Stats
from stepstream.support.units import counted
from stepstream.support.waiting import RETRY_S, SLICE_S, Deadline, retry, spawn
from stepstream_proto import codec, tree
from stepstream_proto.codec import Array
from stepstream_proto.params import Signature, decode_params, encode_params, signature
from stepstream_proto.records import Evaluation
from stepstream_proto.spec import Spec
from stepstream_proto.static import check_static
from stepstream_proto.tree import Tree

T = TypeVar("T")
_SCALE_POLL_S = 0.2

log = logging.getLogger("stepstream")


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
        self.ended = threading.Event()
        self._error: Exception | None = None
        self._asked_version = 0
        self._pid, self._heard = os.getpid(), time.monotonic()
        self._signatures: dict[str, Signature] = {}
        self._static: dict[str, dict[str, str]] = {POLICY: {}, ENV: {}}
        self.moved_env_params: list[str] = []
        """Fields of a suite's own params that the workers' have None for."""
        self._has_published_nan = False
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

    def open(self, deadline: Deadline) -> tuple[Plan, Spec]:
        """Waits until every worker has been ready."""
        self.every(0, self._sync)
        while True:
            with contextlib.suppress(TimeoutError):
                plan, spec, missing = self.coordinator.until(Deadline(SLICE_S, "")).describe(deadline.slice())
                if spec is not None:
                    data, self._static, self.moved_env_params = codec.unpack(spec)
                    return plan, Spec.from_data(data)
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

    def publish(self, channel: str, params: Tree, deadline: Deadline) -> int:
        nans: list[str] = []
        on_nan = None if self._has_published_nan else nans.append
        data, token = self._encode(channel, params, NAMES[channel], deadline, on_nan), secrets.token_hex(8)
        version = self.coordinator.until(deadline).publish(
            channel, data, token, self.published.version(channel)
        )
        self.published.keep({channel: Blob(version, data, token)})
        if nans:
            self._has_published_nan = True
            message = "%s have a NaN at %s, in version %d; later NaNs get no warning"
            log.warning(message, NAMES[channel], nans[0], version)
        return version

    def evaluate(self, params: Tree, deadline: Deadline) -> Evaluation:
        """The score of `params`, or with None of the current weights."""
        data = None if params is None else self._encode(POLICY, params, "the weights to evaluate", deadline)
        return self._ask(ScoreRequest(data), deadline)

    @property
    def policy_version(self) -> int:
        """The newest weights that this learner has published, or has learnt of by `ask_policy_version`."""
        return max(self._asked_version, self.published.version(POLICY))

    def ask_policy_version(self, deadline: Deadline) -> None:
        self._asked_version = self.coordinator.until(deadline).policy_version()

    def fetch(self, channel: str, deadline: Deadline) -> Array:
        """The newest encoded tree on that channel."""
        blobs = retry(lambda: self.coordinator.once(deadline).download(channel), Unavailable, deadline)
        own = self.published.blobs.get(channel, blobs[channel])
        return max(own, blobs[channel], key=lambda blob: blob.version).data.copy()

    def stats(self, deadline: Deadline) -> Stats:
        return self._ask(StatsRequest(), deadline)

    def scale(self, workers: int, deadline: Deadline) -> None:
        """Adds or retires workers, and returns once exactly that many run."""
        self._ask(ScaleRequest(workers), deadline)
        while True:
            stats = self.stats(deadline)
            if stats.workers_wanted != workers:
                raise ServiceError(
                    f"the service has been scaled to {counted(stats.workers_wanted, 'worker')} instead"
                )
            numbers = [each.index for each in stats.workers]
            if numbers == list(range(workers)) and stats.live_workers == workers:
                return
            why = absences(stats) or "others have yet to be retired"
            deadline.what = f"{counted(workers, 'worker')}, which the service still aims for: {why}"
            deadline.check()
            time.sleep(_SCALE_POLL_S)

    def fix_workers(self, deadline: Deadline) -> int:
        """How many workers run. From now on that cannot change."""
        return self._ask(ScaleRequest(None), deadline)

    def checkpoint(self, deadline: Deadline, state: LearnerState | None = None) -> str:
        """Saves a checkpoint, with the learner's `state` if it gives one, and returns its folder."""
        self.hand_over()
        request = CheckpointRequest(state)
        try:
            return self._ask(request, deadline)
        finally:
            if state is not None:  # the learner may now go on, so its state must join no later checkpoint
                with contextlib.suppress(TimeoutError, ServiceError):
                    self.coordinator.until(Deadline(5, "the coordinator")).withdraw(request.token)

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

    def _ask(self, request: Request[T], deadline: Deadline) -> T:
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

    def _encode(
        self,
        channel: str,
        params: Tree,
        what: str,
        deadline: Deadline,
        on_nan: Callable[[str], None] | None = None,
    ) -> Array:
        def expected() -> Signature:
            if channel not in self._signatures:
                self._signatures[channel] = signature(decode_params(self.fetch(channel, deadline)))
            return self._signatures[channel]

        check_static(params, self._static[channel], what)
        if channel == ENV and self.moved_env_params:
            params = tree.without(params, self.moved_env_params)
        return encode_params(params, expected, on_nan)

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
