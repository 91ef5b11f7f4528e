"""The Ray backend: a learner's calls, carried to a service's actors."""

from __future__ import annotations

import contextlib
import functools
import secrets
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from stepstream.client.backend import Backend
from stepstream.client.chunks import QueueReader
from stepstream.client.encoder import Encoder
from stepstream.client.session import Session
from stepstream.client.timeouts import TimeoutExplainer, absences
from stepstream.config import Config
from stepstream.config.checks import check_scale
from stepstream.control.coordinator.requests import (
    CheckpointRequest,
    Request,
    ScaleRequest,
    StatsRequest,
)
from stepstream.control.messages import POLICY, Blob
from stepstream.control.plan import Plan
from stepstream.control.service_file import LearnerState
from stepstream.control.shard.buffer_server import BufferClient
from stepstream.control.shard.shard_server import QueueClient
from stepstream.errors import ServiceError
from stepstream.rpc.calls import Unavailable
from stepstream.support.logs import log
from stepstream.support.units import counted
from stepstream.support.waiting import Deadline, retry
from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.records import Evaluation, Rollout
from stepstream_proto.tree import Tree

if TYPE_CHECKING:
    from stepstream.client.batches import Batches
    from stepstream.client.rollouts import Rollouts
    from stepstream.control.supervisor.supervisor import Supervisor

T = TypeVar("T")
_BUILD_AHEAD_BYTES = 256 << 10
"""A smaller rollout takes less time to build than a thread takes to ask for it."""
_REPORT_S = 0.25


class RayBackend(Backend):
    """The Backend of a service on Ray.

    `description` is the SPEC channel's content.
    `opened` closes the session, the cluster and, in the process that started the service, the supervisor.
    """

    def __init__(
        self,
        session: Session,
        plan: Plan,
        config: Config,
        description: Array,
        address: str,
        opened: contextlib.ExitStack,
        supervisor: Supervisor | None = None,
    ) -> None:
        shards = [session.peer(plan.shard_name(i)) for i in range(plan.shards)]
        super().__init__(config, plan, address, Encoder(description), shards)
        self._session, self._opened, self._supervisor = session, opened, supervisor
        self._queue: QueueReader | None = None
        self._rollouts: weakref.WeakSet[Rollouts] = weakref.WeakSet()
        self._scores_seen = "", 0
        self._is_rank, self._asked_version = False, 0

    def check(self) -> None:
        self._session.check()

    def _open_batches(self) -> Batches:
        from stepstream.client.batches import Batches  # loads Numba, which a queue never needs

        explainer = TimeoutExplainer(self.config, self.check, lambda until: self.ask(StatsRequest(), until))
        batches = Batches(
            self.config, self.layout, [*map(BufferClient, self.shards)], self._session.node, explainer
        )
        self._session.every(_REPORT_S, batches.sampler.refresh)
        return batches

    def queue(self) -> QueueReader:
        with self._lock:
            self.check()
            if self._queue is None:
                shards, session = [*map(QueueClient, self.shards)], self._session
                self._queue = QueueReader(shards, self.layout, self._policy_version, session.node)
                period_s = min(1.0, self.config.replay.lease_s / 6)
                for shard in range(len(shards)):
                    session.every(period_s, functools.partial(self._queue.keep_alive, shard))
            return self._queue

    def rollouts(
        self, workers: range, is_rank: bool, build: Callable[[Sequence[Chunk]], Rollout], nbytes: int
    ) -> tuple[Callable[[Deadline], Rollout], Callable[[], None]]:
        from stepstream.client.rollouts import Rollouts

        lag = self.config.workers.max_policy_lag
        self._is_rank |= is_rank
        # Another rank may have published, and this one's workers must wait for those weights too.
        before = self._ask_policy_version if is_rank and lag else None
        rollouts = Rollouts(self.queue(), workers, build, lag != 0 and nbytes >= _BUILD_AHEAD_BYTES, before)
        self._rollouts.add(rollouts)
        return rollouts.next, rollouts.stop

    def publish(self, params: Tree, deadline: Deadline) -> int:
        after = self._session.published.version(POLICY)
        return self.encoder.publish(POLICY, params, lambda data: self.send(POLICY, data, after, deadline))

    def send(self, channel: str, data: Array, after: int, deadline: Deadline) -> int:
        token = secrets.token_hex(8)
        version = self._session.coordinator.until(deadline).publish(channel, data, token, after)
        self._session.published.keep({channel: Blob(version, data, token)})
        return version

    def fetch(self, channel: str, deadline: Deadline) -> Blob:
        coordinator = self._session.coordinator.once(deadline)
        theirs = retry(
            lambda: coordinator.small_blob(channel) or coordinator.download(channel)[channel],
            Unavailable,
            deadline,
        )
        return max(self._session.published.blobs.get(channel, theirs), theirs, key=lambda blob: blob.version)

    def ask(self, request: Request[T], deadline: Deadline) -> T:
        return self._session.ask(request, deadline)

    def evaluations(self, deadline: Deadline) -> list[Evaluation]:
        self._scores_seen, found = self._session.coordinator.until(deadline).evaluations(self._scores_seen)
        return found

    def scale(self, workers: int, deadline: Deadline) -> None:
        check_scale(self.config, workers)
        self.ask(ScaleRequest(workers), deadline)
        while (stats := self.ask(StatsRequest(), deadline)).workers_wanted == workers:
            if [each.index for each in stats.workers] == [*range(workers)] and stats.live_workers == workers:
                return
            why = absences(stats) or "others have yet to be retired"
            deadline.what = f"{counted(workers, 'worker')}, which the service still aims for: {why}"
            deadline.check()
            time.sleep(0.2)
        raise ServiceError(
            f"the service has been scaled to {counted(stats.workers_wanted, 'worker')} instead"
        )

    def checkpoint(self, state: LearnerState | None, deadline: Deadline) -> str:
        if state is not None and self._is_rank:
            raise ValueError(
                "extra cannot be saved by a learner that takes rollouts(shard=...), as the other ranks' "
                "rollouts would not count as used"
            )
        with contextlib.nullcontext() if state is None or not self._queue else self._queue.paused(deadline):
            self._session.hand_over()
            request = CheckpointRequest(state)
            try:
                return self.ask(request, deadline)
            finally:
                if state is not None:  # the learner may now go on, so its state must join no later checkpoint
                    with contextlib.suppress(TimeoutError, ServiceError):
                        self._session.coordinator.until(Deadline(5, "")).withdraw(request.token)

    def wait(self, timeout: float | None) -> bool:
        return (self._supervisor or self._session).ended.wait(timeout)

    @property
    def is_stopping(self) -> bool:
        """Whether a service that this process started has been asked to stop."""
        return self._supervisor is not None and self._supervisor.is_stopping

    def close(self, *, acknowledge: bool) -> None:
        with self._opened, contextlib.ExitStack() as last:
            self._session.stop_threads()
            for rollouts in list(self._rollouts):
                rollouts.stop()
                last.callback(rollouts.join)
            last.callback(self._session.close)  # before those, whose calls it interrupts
            if self._queue is not None:
                with _if_possible():
                    self._queue.leave(acknowledge=acknowledge)
            with _if_possible():
                self._close_batches()
            if self._supervisor is None or self.config.checkpoint.dir is not None:
                with _if_possible():
                    self._session.hand_over()

    def _policy_version(self) -> int:
        """The newest weights that this learner has published, or has asked the coordinator about."""
        return max(self._asked_version, self._session.published.version(POLICY))

    def _ask_policy_version(self, deadline: Deadline) -> None:
        self._asked_version = self._session.coordinator.until(deadline).policy_version()


@contextlib.contextmanager
def _if_possible() -> Iterator[None]:
    """One of the things that a learner tells the service as it leaves. If it fails, the others still go."""
    try:
        yield
    except TimeoutError as error:
        log.warning("%s", error)
    except (ServiceError, ValueError):
        pass  # the service has ended, so there is nobody to tell
