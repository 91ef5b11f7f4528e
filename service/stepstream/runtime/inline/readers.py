"""A learner's ends of inline shards. Where a shard's server would wait, these have its workers step."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

from stepstream.client.chunks import RingChunk
from stepstream.replay.delivery.added_steps import Addition
from stepstream.replay.delivery.buffer import BufferShard
from stepstream.replay.delivery.queue import QueueShard
from stepstream.replay.sampling.draws import Drawn, Feedback, Request, ShardStatus
from stepstream.runtime.inline.service import InlineService, in_turn
from stepstream.runtime.inline.workers import Uninterrupted
from stepstream.support.waiting import Deadline
from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array

T = TypeVar("T")


class ShardPeer:
    """The Peer of an inline shard. It answers a learner's calls of `BufferServer`, at once.

    A call that has no method here goes to the shard as it is.
    """

    def __init__(self, service: InlineService, index: int) -> None:
        self._service, self._index, self._deadline = service, index, Deadline(None, "")
        self._stepped_at = service.weights.version
        """The weights' version when a draw last made a worker step."""

    @property
    def _shard(self) -> BufferShard:
        return cast(
            BufferShard, self._service.shards[self._index]
        )  # a queue's is asked only for its episodes

    def send(
        self, method: str, args: Sequence[object], kwargs: Mapping[str, object], deadline: Deadline | None
    ) -> Callable[[], object]:
        with self._service.changed:
            self._service.check()
            self._deadline = deadline or self._deadline
            answer = (getattr(self, method, None) or getattr(self._shard, method))(*args, **kwargs)
        return lambda: answer

    def resolve(self, data: T, deadline: Deadline | None = None) -> T:
        return data

    def next_insert(self, wait_s: float) -> None:
        """Any shard's will do, since the learner waits for their sum."""
        if not self._service.step_one(self._service.workers):
            self._service.wait_for_learner(self._deadline)

    def charge(self, steps: int, wait_s: float) -> tuple[bool, ShardStatus]:
        """Workers that the policy lag holds back hold up no sampling, as on Ray.

        A learner that needs a chunk for each version has the next put on the device ahead of its update. Its
        next draw then overlaps that update, and its steps are one version older.
        """
        service, deadline, has_stepped = self._service, self._deadline, False
        workers = service.workers[self._index :: len(service.shards)]
        is_lock_step = self._shard.settings.max_policy_lag == 0
        if is_lock_step:
            service.catch_up()
        while not self._shard.charge(steps) and service.step_one(workers):
            has_stepped = True
            deadline.check()
        if has_stepped:
            if service.weights.version == self._stepped_at + 1 and not is_lock_step:
                service.begin(in_turn(workers)[0])
            self._stepped_at = service.weights.version
        return True, self._shard.status()

    def draw(self, request: Request | None, feedback: Feedback) -> Drawn:
        with contextlib.nullcontext() if feedback.ids is None else Uninterrupted():
            self._shard.on_feedback(feedback)
        return self._shard.draw(request)

    def draw_added(self, request: Request | None, feedback: Feedback) -> Drawn:
        with contextlib.nullcontext() if feedback.ids is None else Uninterrupted():
            return self._shard.draw_added(request, feedback)

    def add(self, addition: Addition) -> None:
        self._service.share_highest_priority()
        with Uninterrupted():
            self._shard.add(addition)
        self._service.stored_at = time.monotonic()
        self._service.changed.notify_all()
        self._service.save_if_due()

    def update_states(self, ids: Array, states: dict[str, Array]) -> None:
        with Uninterrupted():
            self._shard.update_states(ids, states)

    def follow(self, cursors: dict[int, int], wait_s: float) -> Array | None:
        """A follower asks every shard with no wait first, so a worker steps only once none had anything."""
        service = self._service
        if self._shard.follow(cursors) is None and (wait_s or len(service.shards) == 1):
            allowed = service.workers
            if (
                service.config.replay.samples_per_insert
            ):  # the user's own, so it may not run ahead of sampling
                allowed = [
                    each
                    for each in allowed
                    if each.shard.limit(each.number) > each.shard.next_seqs[each.number]
                ]
            if not service.step_one(allowed):
                service.wait_for_learner(self._deadline)
        return self._shard.follow(cursors)


class InlineQueue:
    """The Queue of an inline service. It has one learner, so nothing is leased."""

    def __init__(self, service: InlineService) -> None:
        self._service = service
        self._handed: list[tuple[int, int]] = []
        """The worker and seq of each chunk that was handed out last."""
        self._handed_for: Deadline | None = None

    def next(
        self, build: Callable[[list[Chunk]], T], deadline: Deadline, *, workers: Sequence[int] | None = None
    ) -> T:
        service = self._service
        with service.changed:
            service.check()
            self.acknowledge()
            while not (chunks := self._any() if workers is None else self._of_each(workers)):
                service.wait_for_learner(deadline)
                deadline.check()
                self.acknowledge()  # what another thread took meanwhile
            built = build(chunks)
            self._handed_for, self._handed = deadline, [(chunk.worker, chunk.seq) for chunk in chunks]
            return built

    def recall(self, deadline: Deadline) -> None:
        if deadline is self._handed_for:
            self._handed = []

    def acknowledge(self) -> None:
        for worker, seq in self._handed:
            self._shard_of(worker).leases.restore(worker, 0, [seq])
        self._handed = []

    def _any(self) -> list[Chunk]:
        """The oldest stored chunk, which is made now if there is none."""
        shards = cast(list[QueueShard], self._service.shards)
        while not (held := [(seqs[0], w) for s in shards for w in s.accounts if (seqs := s.stored(w))]):
            if not self._service.step_one(self._service.workers):
                return []
        return [self._oldest(min(held)[1])]

    def _of_each(self, workers: Sequence[int]) -> list[Chunk]:
        """Under a policy lag, the chunks after them are put on the device ahead of the learner's update."""
        service = self._service
        due = [service.workers[worker] for worker in workers if not self._shard_of(worker).stored(worker)]
        for each in due:
            service.begin(each)
        if not all(map(service.step, due)):
            return []
        if service.config.workers.max_policy_lag:
            for each in due:
                service.begin(each)
        return [*map(self._oldest, workers)]

    def _oldest(self, worker: int) -> Chunk:
        shard = self._shard_of(worker)
        assert shard.table is not None
        ring = shard.table.ring
        view = ring.view(slot := ring.find(worker, shard.stored(worker)[0]))
        return RingChunk(worker, view.seq, view.policy_version, view.sections, ring=ring, slot=slot)

    def _shard_of(self, worker: int) -> QueueShard:
        return cast(QueueShard, self._service.shard_of(worker))
