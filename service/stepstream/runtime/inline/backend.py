"""The inline backend: a learner's calls, answered in its own process."""

from __future__ import annotations

import contextlib
import functools
import secrets
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar, cast

from stepstream.client.backend import Backend
from stepstream.client.timeouts import TimeoutExplainer
from stepstream.config import Config
from stepstream.control.coordinator.requests import Request, ScaleRequest, ScoreRequest
from stepstream.control.messages import Blob
from stepstream.control.plan import Plan
from stepstream.control.service_file import LearnerState
from stepstream.control.shard.buffer_server import BufferClient
from stepstream.errors import ServiceError
from stepstream.runtime.inline.readers import InlineQueue, ShardPeer
from stepstream.runtime.inline.service import InlineService
from stepstream.support.waiting import Deadline
from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.records import Evaluation, Rollout
from stepstream_proto.tree import Tree
from stepstream_workers.loading.job import Job

if TYPE_CHECKING:
    from stepstream.client.batches import Batches
    from stepstream.datasets.write.assignments import RecordingSetup

T = TypeVar("T")


class InlineBackend(Backend):
    """The Backend of a service in this process. `held` is closed when it ends.

    Threads may share it, and take turns. Its work cannot be given up half done, so only a wait for data
    heeds its deadline.
    """

    def __init__(
        self, config: Config, plan: Plan, job: Job, record: RecordingSetup | None, held: contextlib.ExitStack
    ) -> None:
        with held:
            self._service = service = InlineService(config, plan, job, record, held)
            self._opened = held.pop_all()
        shards = [ShardPeer(service, index) for index in range(plan.shards)]
        super().__init__(config, plan, "inline", service.weights.encoder, shards)
        self._queue, self._scores_seen = InlineQueue(service), ("", 0)

    def check(self) -> None:
        self._service.check()

    def _open_batches(self) -> Batches:
        from stepstream.client.batches import Batches  # loads Numba, which a queue never needs

        with self._service.turn() as service:
            rings = [shard.table.ring for shard in service.shards if shard.table]
            explainer = TimeoutExplainer(self.config, self.check, lambda _: service.stats("running"))
            return Batches(
                service.paced, self.layout, [*map(BufferClient, self.shards)], "", explainer, rings
            )

    def queue(self) -> InlineQueue:
        self.check()
        return self._queue

    def rollouts(
        self, workers: range, is_rank: bool, build: Callable[[Sequence[Chunk]], Rollout], nbytes: int
    ) -> tuple[Callable[[Deadline], Rollout], Callable[[], None]]:
        if is_rank:
            raise _needs_ray("rollouts(shard=...), whose other ranks are other processes,")
        return functools.partial(self.queue().next, build, workers=workers), lambda: None

    def publish(self, params: Tree, deadline: Deadline) -> int:
        return self._service.publish(lambda weights: weights.publish(params))

    def send(self, channel: str, data: Array, after: int, deadline: Deadline) -> int:
        return self._service.publish(
            lambda weights: weights.encoded().publish(channel, data, secrets.token_hex(8), after)
        )

    def fetch(self, channel: str, deadline: Deadline) -> Blob:
        with self._service.turn() as service:
            return service.weights.encoded().blobs[channel]

    def ask(self, request: Request[T], deadline: Deadline) -> T:
        with self._service.turn() as service:
            if isinstance(request, ScoreRequest):
                return cast(T, service.score(request))
            return cast(
                T, len(service.workers) if isinstance(request, ScaleRequest) else service.stats("held")
            )

    def evaluations(self, deadline: Deadline) -> list[Evaluation]:
        with self._service.turn() as service:
            service.score_if_due()
            self._scores_seen, found = service.scores.since(self._scores_seen)
        return found

    def scale(self, workers: int, deadline: Deadline) -> None:
        raise _needs_ray("scale, which starts and ends processes,")

    def checkpoint(self, state: LearnerState | None, deadline: Deadline) -> str:
        with self._service.turn() as service:
            if state is not None:
                self._queue.acknowledge()
            return service.save(state)

    def wait(self, timeout: float | None) -> bool:
        if self._service.error is None and timeout != 0:
            raise _needs_ray("wait, during which only other processes could work,")
        return self._service.error is not None

    def close(self, *, acknowledge: bool) -> None:
        with self._opened:
            with contextlib.suppress(ServiceError, ValueError, OSError):  # what the service has ended with
                self._close_batches()
            with self._service.changed:
                if acknowledge:
                    self._queue.acknowledge()
                self._service.stop()


def _needs_ray(what: str) -> ValueError:
    return ValueError(f"{what} needs backend=ray, but this service has backend=inline")
