"""A queue shard: it gives each chunk to one learner, and holds workers back while it is full.

Workers keep each chunk until it is acknowledged, so the shard's death alone loses nothing. A learner gets
its next chunk only when someone else knows that it acknowledged the last, so no death brings a chunk back.
"""

from __future__ import annotations

import collections

from stepstream.replay.delivery.leases import Leases
from stepstream.replay.delivery.ledger import Account, Ledger
from stepstream.replay.delivery.messages import Ask, ChunkId, Claim, Credit, Leased, Offer, Position
from stepstream.replay.delivery.shard import Shard
from stepstream.replay.settings import ShardSettings
from stepstream_proto.codec import Array

_DEPARTED_KEPT = 64
"""How many learners that have left are remembered, so that a late call brings none back."""


class QueueShard(Shard):
    """A shard whose chunks are leased to learners, and kept until they are acknowledged."""

    def __init__(self, settings: ShardSettings, node: str | None = "", sharing: int = 1) -> None:
        super().__init__(settings, node, sharing)
        self.leases = Leases(settings.slots, settings.lease_s)
        self.first_seqs = dict.fromkeys(settings.slots, 0)
        """Chunks below these are in no ring. Each is lost, unless a learner has it and acknowledges it."""
        self._confirmed = {worker: Account() for worker in settings.slots}
        """What each worker has been heard to know."""
        self._departed: collections.deque[str] = collections.deque(maxlen=_DEPARTED_KEPT)

    def recover(self, ledger: Ledger) -> None:
        super().recover(ledger)
        self.leases.recover(ledger.learners, ledger.min_version, ledger.redelivered)
        for worker in self.absent:
            self.leases.restore(worker, ledger.accounts[worker].floor, ledger.accounts[worker].acked)
            self.first_seqs[worker] = self.next_seqs[worker] = 0
            if self.table is not None:
                self.table.clear(worker)  # a checkpoint's chunks: the worker knows better which are still due

    def ledger(self) -> Ledger:
        ledger, leases = super().ledger(), self.leases
        return ledger._replace(
            learners=leases.learners, min_version=leases.min_version, redelivered=leases.redelivered
        )

    def restore_account(self, worker: int, account: Account) -> None:
        super().restore_account(worker, account)
        self.leases.restore(worker, account.floor, account.acked)
        self.first_seqs[worker] = account.head - len(self._table.slots_in_order(worker))

    def forget_policy_lag(self) -> None:
        for worker in self.accounts:
            if self.table and (state := self.table.ring.state(worker)):
                self.table.ring.set_state(worker, state._replace(chunks_under_version=0))

    def give_up(self, worker: int) -> bool:
        """Waits for every learner, since together they know how far the worker was let run."""
        if worker in self.absent:
            if not self.leases.all_heard:
                return False
            account = self.accounts[worker]
            account.granted = max(account.granted, min(self._room(worker), account.reserved))
        return super().give_up(worker)

    def confirm(self, worker: int, last: Credit) -> bool:
        super().confirm(worker, last)
        self._confirmed[worker] = last.account
        return True

    def credit(self, worker: int, incarnation: int) -> Credit:
        return super().credit(worker, incarnation)._replace(min_version=self.leases.min_version)

    # Learners

    def on_claim(self, claim: Claim) -> bool:
        """Applies a learner's claim. Returns whether workers' credit may have changed."""
        if claim.learner in self._departed:
            return False
        if claim.learner not in self.leases.learners:
            self.ask_for_record(needed=True)  # a shard that restarts must know whom to wait for
        before = self.leases.summary()
        self.leases.on_claim(claim)
        self._settle()
        return self.leases.summary() != before

    def answer(self, claim: Claim) -> Leased:
        """The answer, without chunks, to a claim that `on_claim` has applied."""
        floors = {worker: account.floor for worker, account in self.recorded.accounts.items()}
        if self.is_recorded:  # or a worker's floor may have passed a loss that is not yet counted for good
            floors = {worker: max(floor, self._confirmed[worker].floor) for worker, floor in floors.items()}
        return Leased(all(map(self._is_safe, claim.acks)), floors)

    def lease(self, claim: Claim, ask: Ask) -> Leased:
        """Like `answer`, and leases all the chunks asked for, or none."""
        answer, chunks = self.answer(claim), self._next_free(ask)
        may_have = answer.is_safe and claim.learner in self.recorded.learners
        is_taken = may_have and chunks and self.leases.take(claim, chunks)
        return self._offer(answer, chunks, ask) if is_taken else answer

    def peek(self, ask: Ask) -> Leased:
        """What `lease` would give next, with nothing leased."""
        return self._offer(Leased(False, {}), self._next_free(ask), ask)

    def leave(self, learner: str) -> None:
        self._departed.append(learner)
        self.leases.leave(learner)
        self.ask_for_record(needed=True)
        self._settle()

    def tick(self, seconds: float) -> bool:
        """Lets that much time pass for the leases. Returns whether anything changed."""
        before = self.leases.summary()
        if self.leases.tick(seconds):
            for worker in self.absent:  # what that learner acknowledged, and so what was granted, is unknown
                self.accounts[worker].granted = self.accounts[worker].reserved
        self._settle()
        return self.leases.summary() != before

    # Delivery

    @property
    def size(self) -> int:
        stored = {worker: self.stored(worker) for worker in self.accounts}
        done = sum(seq in seqs for worker, seqs in stored.items() for seq in self.leases.acked[worker])
        return (sum(map(len, stored.values())) - done) * self.settings.chunk_steps

    def limit(self, worker: int) -> int:
        # Only by a floor that a restarted shard could work out again, from the ledger and the learners.
        return self._room(worker) if self.is_recorded else 0

    def _room(self, worker: int) -> int:
        depth, lag = self.settings.slots[worker], self.settings.max_policy_lag
        return self.leases.floors[worker] + (depth if lag is None else min(depth, lag + 1))

    def _take_back(self, worker: int, position: Position) -> None:
        known = position.credit.account
        self.leases.restore(worker, known.floor, known.acked)
        self.leases.min_version = max(self.leases.min_version, position.credit.min_version)
        self.first_seqs[worker] = self.next_seqs[worker] = position.first_seq

    def _skip(self, worker: int, head: int) -> None:
        account = self.accounts[worker]
        account.stored += sum(self.leases.was_given((worker, seq)) for seq in range(account.head, head))
        self.first_seqs[worker] = head
        super()._skip(worker, head)

    def _missing(self, worker: int) -> int:
        return self.leases.write_off(worker, self.first_seqs[worker])

    def _unacked(self, worker: int) -> tuple[Array, ...]:
        return tuple(self._encoded((worker, seq)) for seq in self.stored(worker))

    def account(self, worker: int) -> Account:
        leases = self.leases
        return self.accounts[worker].copy(
            floor=leases.floors[worker], acked=tuple(sorted(leases.acked[worker]))
        )

    def _next_free(self, ask: Ask) -> list[ChunkId]:
        self.absorb_all()
        return self.leases.next_free({worker: self.stored(worker) for worker in self.accounts}, ask.workers)

    def _offer(self, answer: Leased, chunks: list[ChunkId], ask: Ask) -> Leased:
        if self.table is None or not chunks:
            return answer
        ring, handle = self.table.ring, self.table.ring.memory.handle
        if handle is not None and handle != ask.mapped:
            answer = answer._replace(ring=ring.handle)
        is_mapped, offers = handle is not None and handle == ask.mapped, []
        for worker, seq in chunks:
            encoded = None if is_mapped or (worker, seq) in ask.has else self._encoded((worker, seq))
            offers.append(Offer(worker, seq, ring.find(worker, seq), encoded))
        return answer._replace(chunks=tuple(offers))

    def stored(self, worker: int) -> range:
        """The seqs in the worker's ring, from the oldest that is not acknowledged."""
        return range(max(self.first_seqs[worker], self.leases.floors[worker]), self.next_seqs[worker])

    def _settle(self) -> None:
        for worker, floor in self.leases.floors.items():
            if floor < self.first_seqs[worker]:
                self._count_loss(worker, "the worker, its shard and the learner that held them all went")

    def _is_safe(self, chunk: ChunkId) -> bool:
        worker, seq = chunk
        witnesses = self._confirmed[worker], self.recorded.accounts[worker]
        return any(seq < known.floor or seq in known.acked for known in witnesses)

    def _encoded(self, chunk: ChunkId) -> Array:
        encoded = self._table.ring.encoded(*chunk)
        assert encoded is not None, f"chunk {chunk} was overwritten before it was acknowledged"
        return encoded
