"""A buffer shard: it keeps the newest chunks, and learners sample rows from them."""

from __future__ import annotations

import dataclasses
import itertools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from stepstream.replay.delivery.ledger import Ledger
from stepstream.replay.delivery.limiter import Limiter
from stepstream.replay.delivery.messages import Joined, Position
from stepstream.replay.delivery.shard import Shard
from stepstream.replay.sampling.draws import Drawn, Feedback, Request, ShardStatus
from stepstream.replay.settings import RowKind, ShardSettings
from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.step_ids import first_prefill_seq


class BufferShard(Shard):
    """A shard that learners sample from. When it dies, all that it took since its last checkpoint is lost."""

    def __init__(self, settings: ShardSettings, node: str | None = "", sharing: int = 1) -> None:
        super().__init__(settings, node, sharing)
        ratio = settings.samples_per_insert
        self.limiter = Limiter(ratio, settings.chunk_steps, len(self.accounts)) if ratio else None
        self.sampled = 0
        self._sampled_before, self._learners = 0, itertools.count()
        self._restored = dict.fromkeys(self.accounts, 0)
        """How many of each worker's chunks the checkpoint had, and had not counted as lost."""

    def recover(self, ledger: Ledger) -> None:
        self._restored = {worker: account.head - account.lost for worker, account in self.accounts.items()}
        super().recover(ledger)
        self.sampled = self._sampled_before = max(self.sampled, ledger.sampled)
        if self.table is not None:
            selector = self.table.selector
            selector.stale_updates = max(selector.stale_updates, ledger.stale_priority_updates)
        for worker in self.absent:
            account = self.accounts[worker]
            account.granted = account.reserved  # it may have been granted more since that ledger
            self._skip(worker, account.head)
            self._count_loss(worker, "the shard died with them")

    def ledger(self) -> Ledger:
        stale = self.table.selector.stale_updates if self.table else 0
        return super().ledger()._replace(sampled=self.sampled, stale_priority_updates=stale)

    def set_running(self, running: int) -> None:
        super().set_running(running)
        if self.limiter is not None:
            self.limiter.workers = len(self.settings.running_slots(running))

    def prefill(self, chunks: Iterable[Chunk]) -> None:
        """Stores a dataset's chunks, under seqs that live ones never reach. They count in no total."""
        assert self.table is not None
        first = first_prefill_seq(self.settings.chunk_steps, self.table.spec.state_period)
        for chunk in chunks:
            self.table.insert(dataclasses.replace(chunk, seq=first + chunk.seq))

    def sampling_state(self) -> dict[str, Any]:
        limiter = self.limiter and (self.limiter.inserted, self.limiter.sampled)
        ratio = self.settings.samples_per_insert
        saved = self.table and (self.table.selector.default, self.table.selector.stale_updates)
        return {"priorities": saved, "sampled": self.sampled, "limiter": limiter, "samples_per_insert": ratio}

    def restore_sampling_state(self, data: Mapping[str, Any]) -> None:
        self.sampled = self._sampled_before = int(data["sampled"])
        if self.limiter is not None and data["limiter"]:
            inserted, sampled = map(int, data["limiter"])
            self.limiter.restore(inserted, sampled, float(data["samples_per_insert"]))
        if self.table is not None and data["priorities"]:
            default, stale_updates = data["priorities"]
            self.table.selector.default = float(default)
            self.table.selector.stale_updates = int(stale_updates)

    # Learners

    def enrol(self) -> tuple[int, int]:
        """Numbers to seed one learner's draws with. They differ between learners, and after a resume."""
        return self._sampled_before, next(self._learners)

    def hear(self, feedback: Feedback) -> None:
        self.sampled += feedback.sampled
        self.absorb_all()
        if self.table is not None:
            self.table.selector.highest_elsewhere = feedback.highest_elsewhere
            if feedback.ids is not None and feedback.priorities is not None:
                self.table.selector.update(feedback.ids, feedback.priorities)

    def status(self) -> ShardStatus:
        if (table := self.table) is None:
            return ShardStatus(self.sampled, running=self.running)
        masses = table.mass(RowKind.TRANSITION), table.mass(RowKind.SEQUENCE)
        lowest, highest = table.selector.extremes
        return ShardStatus(self.sampled, table.ring.handle, self.size, masses, lowest, highest, self.running)

    def charge(self, steps: int) -> bool:
        """Counts steps that a learner is about to sample, if the limiter allows them."""
        self.absorb_all()
        return self.limiter is None or self.limiter.take(steps)

    def draw(self, request: Request | None) -> Drawn:
        table, status = self.table, self.status()
        # With several shards, the learner holds their sum against min_size.
        too_small = self.settings.shards == 1 and self.size < self.settings.min_size
        if request is None or table is None or too_small or not status.masses[request.kind]:
            return Drawn(status)
        selector = table.selectors[request.kind]
        randoms = np.array(request.randoms)  # writable, as the kernels were compiled for
        if not request.gather:
            return Drawn(status, selector.select(randoms))
        return Drawn(status, None, *selector.gather(randoms, request.goal_decay))

    def follow(self, cursors: Mapping[int, int]) -> Array | None:
        """The next chunk of the first worker in `cursors` that has one; its newest if that one is gone."""
        self.absorb_all()
        for worker, seq in cursors.items():
            if self.table is not None and seq < (head := self.next_seqs[worker]):
                for wanted in (seq, head - 1):
                    if (encoded := self.table.ring.encoded(worker, wanted)) is not None:
                        return encoded
        return None

    # Delivery

    @property
    def size(self) -> int:
        return self.table.held * self.settings.chunk_steps if self.table else 0

    def limit(self, worker: int) -> int:
        if self.limiter is None:
            return sys.maxsize
        return self.next_seqs[worker] + max(self.limiter.chunks_allowed(), self._is_filling())

    def _take_back(self, worker: int, position: Position) -> None:
        self._skip(worker, max(self.accounts[worker].head, position.first_seq))

    def _leave_gap(self, worker: int) -> None:
        account = self.accounts[worker]
        self._restored[worker] = account.head - account.lost  # this process has lost nothing of its own
        super()._leave_gap(worker)

    def _missing(self, worker: int) -> int:
        account = self.accounts[worker]
        return max(0, account.head - self._restored[worker] - account.lost)

    def _joined(self, worker: int) -> Joined:
        assert self.table is not None
        credit = self.credit(worker, self.accounts[worker].incarnation)
        return Joined(credit, self.table.ring.handle, is_paced=self.limiter is not None)

    def _absorb(self, worker: int) -> list[Chunk]:
        chunks = super()._absorb(worker)
        if self.limiter is not None:
            self.limiter.inserted += len(chunks) * self.settings.chunk_steps
        if self.parked:
            for _ in chunks:
                self._age_out()
        return chunks

    def _age_out(self) -> None:
        """Drops a retired worker's oldest chunk, while the shard holds more than the others' rings can."""
        assert self.table is not None
        if self.table.held > sum(self.settings.running_slots(self.running)):
            rings = [self.table.slots_in_order(worker) for worker in self.parked if worker >= self.running]
            if len(fullest := max(rings, key=len, default=np.empty(0))):
                self.table.drop(int(fullest[0]))

    def _is_filling(self) -> bool:
        """Whether sampling cannot begin yet, so that the limiter must not hold inserts back."""
        assert self.table is not None
        sampleable = all(selector.mass for selector in self.table.selectors.values())
        return self.size < self.settings.min_size_share(self.running) or not sampleable
