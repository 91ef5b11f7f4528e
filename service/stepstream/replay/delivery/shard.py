"""A shard: the part of replay that some of the workers feed. This is the receiving side of delivery.

It takes each worker's chunks once and in order, keeps the resume state that came with the newest, and
counts what is lost. BufferShard and QueueShard add what learners do. A shard never waits: a call that cannot
go ahead says so, and the server around it tries again.
"""

from __future__ import annotations

import abc
import itertools
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stepstream.errors import ConfigError
from stepstream.replay.delivery.ledger import Account, Ledger, Reserver, Shape
from stepstream.replay.delivery.messages import Credit, Joined, Position, ShardRestarted, Superseded
from stepstream.replay.delivery.table import Table
from stepstream.replay.settings import ShardSettings
from stepstream.replay.store.episodes import EpisodeCursor, join
from stepstream.support.logs import log
from stepstream_proto.chunk import Chunk, ResumeState
from stepstream_proto.codec import Array
from stepstream_proto.records import Episodes
from stepstream_proto.spec import Spec

GAP = "a host environment's state cannot be saved, so its episodes begin afresh"


class Shard(abc.ABC):
    """What a buffer's shard and a queue's have in common: taking chunks, giving credit, counting losses.

    `node` is where it runs, or None if no other process may map its ring. `sharing` is how many shards share
    that node's memory.
    """

    def __init__(self, settings: ShardSettings, node: str | None = "", sharing: int = 1) -> None:
        self.settings, self.epoch = settings, secrets.token_hex(6)
        self.accounts = {worker: Account() for worker in settings.slots}
        self.next_seqs = dict.fromkeys(settings.slots, 0)
        """The chunk that each worker's ring takes next. Below the account's head while a queue refills."""
        self.table: Table | None = None
        self.joined: set[int] = set()
        self.absent: set[int] = set()
        """Workers that fed this shard before it restarted, and have been neither heard from nor given up."""
        self.running = len(settings.all_slots)
        """How many workers the service runs. They are the lowest-numbered."""
        self.parked: set[int] = set()
        """Workers that have no process. The supervisor stands in for them."""
        self.recorded = Ledger("", -1, None, {worker: Account() for worker in settings.slots})
        """The newest ledger that the supervisor is known to have."""
        self.on_record_wanted: Callable[[], None] = lambda: None
        self._node, self._sharing = node if settings.shared_memory else None, sharing
        self._reservers = {worker: Reserver() for worker in settings.slots}
        self._credit_serials = itertools.count()
        self._serial, self._wanted_serial, self._needed_serial = 0, -1, -1

    def allocate(self, shape: Shape) -> Table:
        """The table, which is made when its shape is first known."""
        if self.table is None:
            self.table = Table(self.settings, shape, self._node, self._sharing)
        table = self.table
        differences = Spec.from_data(shape.spec).differences(table.spec)
        if shape.state_bytes != (held := table.shape.state_bytes):
            differences.append(f"the lanes' state takes {shape.state_bytes} bytes, but took {held}")
        if differences:
            raise ConfigError(
                f"a worker does not match what replay holds: {'; '.join(differences)}. The factories must "
                "build the same on every worker, and in every run that resumes a checkpoint"
            )
        return table

    @property
    def _table(self) -> Table:
        """The table, where a worker has joined and so there must be one."""
        assert self.table is not None
        return self.table

    # The supervisor

    def recover(self, ledger: Ledger) -> None:
        """Carries on from the ledger of an earlier process. Restore any checkpoint first."""
        self.recorded = ledger._replace(serial=-1)
        self.absent = {worker for worker, account in ledger.accounts.items() if account.incarnation}
        for worker in self.absent:
            account, before = self.accounts[worker], ledger.accounts[worker]
            account.catch_up(before)
            account.incarnation, account.granted = before.incarnation, before.granted
            account.reserved = before.reserved

    def ledger(self) -> Ledger:
        """For the supervisor to keep, and then to pass to `record`."""
        self.absorb_all()
        self._serial += 1
        accounts = {worker: self.account(worker) for worker in self.accounts}
        if (table := self.table) is None:
            return Ledger(self.epoch, self._serial, None, accounts, self.size)
        episodes = table.episodes
        totals = episodes.latest_totals()
        ledger = Ledger(self.epoch, self._serial, table.shape, accounts, self.size, table.nbytes, *totals)
        return ledger._replace(info_totals=episodes.info_totals(), agent_return_sums=episodes.agent_totals())

    def record(self, ledger: Ledger) -> None:
        if ledger.epoch == self.epoch and ledger.serial > self.recorded.serial:
            self.recorded = ledger

    def ask_for_record(self, *, needed: bool = False) -> int:
        """Returns the serial of the next ledger. `needed` is for a change that must not act before then."""
        self._wanted_serial = self._serial + 1
        if needed:
            self._needed_serial = self._wanted_serial
        self.on_record_wanted()
        return self._wanted_serial

    @property
    def wants_record(self) -> bool:
        return self._wanted_serial > self._serial

    @property
    def is_recorded(self) -> bool:
        """Whether the supervisor has every change that was `needed`."""
        return self.recorded.serial >= self._needed_serial

    def give_up(self, worker: int) -> bool:
        """Counts all that a dead worker may have made before the shard restarted. False: not yet known.

        It skips one seq more than the worker was granted, so that there is always a gap where the lanes
        start afresh, and no window leads across it.
        """
        if worker in self.absent:
            account = self.accounts[worker]
            self.absent.remove(worker)
            account.incarnation += 1
            self._skip(worker, max(account.head, account.granted + 1))
            self._count_loss(worker, "the worker and its shard both died")
        return True

    def park(self, worker: int) -> Position | None:
        """Shuts the worker's process out, and returns all that the worker would bring to a `rejoin`.

        None: it is absent, and may yet bring chunks. No write to the ring may be under way.
        """
        if worker in self.absent:
            return None
        if worker not in self.parked:
            self.accounts[worker].incarnation += 1
            self._set_aside(worker)
        head, unacked = self.next_seqs[worker], self._unacked(worker)
        credit = Credit(self.epoch, 0, head, self.account(worker))
        return Position(credit, head - len(unacked), unacked, self.state(worker))

    def stand_in(self, worker: int, position: Position) -> None:
        """Takes back a worker that an earlier process had parked, unless it has resumed since."""
        account, incarnation = self.accounts[worker], position.credit.account.incarnation
        if worker in self.absent and incarnation >= account.incarnation:
            account.incarnation = incarnation
            if self.table is not None:
                self.rejoin(worker, self.table.shape, position)
            self.absent.discard(worker)
            self._set_aside(worker)

    # Workers

    def resume(self, worker: int, shape: Shape) -> int | None:
        """Lets a process that has just started take the worker's place. Returns its incarnation, or None."""
        self.allocate(shape).ring.repair(worker)
        if not self.give_up(worker):
            return None
        self._absorb(worker)
        account = self.accounts[worker]
        account.incarnation += 1
        self.parked.discard(worker)
        self._admit(worker)
        return account.incarnation

    def welcome(self, worker: int, incarnation: int) -> Joined | None:
        """Where a worker that has resumed carries on; None until the supervisor has its incarnation."""
        self._check(worker, incarnation)
        if self.recorded.accounts[worker].incarnation < incarnation:
            return None
        return self._joined(worker)._replace(state=self.state(worker), unacked=self._unacked(worker))

    def rejoin(self, worker: int, shape: Shape, position: Position) -> Joined:
        """Takes back a worker that has outlived the shard's last process."""
        table, account, state = self.allocate(shape), self.accounts[worker], position.state
        incarnation, produced = position.credit.account.incarnation, position.first_seq + len(position.chunks)
        if incarnation < account.incarnation:
            raise Superseded
        if worker in self.absent:
            self.absent.remove(worker)
            account.catch_up(position.credit.account)
            account.granted = position.credit.account.granted
            self._take_back(worker, position)
            self._count_loss(worker, "the shard died with them")
            if account.lost > position.credit.account.lost:
                # Lost chunks do not count towards the policy lag.
                state = state and state._replace(chunks_under_version=0)
            self._admit(worker)
        self.put(worker, incarnation, position.chunks, produced)
        if state is not None and state.seq == self.next_seqs[worker]:
            table.ring.set_state(worker, state)
        return self._joined(worker)

    def put(self, worker: int, incarnation: int, chunks: Iterable[Array], produced: int) -> Credit:
        """Takes these chunks, and any in shared memory. A chunk sent twice is stored once.

        A worker that has no resume state leaves a gap by counting one chunk more than it has sent.
        """
        account = self._check(worker, incarnation)
        self._absorb(worker)
        for encoded in chunks:
            chunk, due = self._table.ring.decode(encoded), self.next_seqs[worker]
            if chunk.worker != worker or chunk.seq > due:
                raise ValueError(f"chunk {chunk.worker, chunk.seq} came where {worker, due} was due")
            if chunk.seq == due:
                self.store(chunk)
        if produced == self.next_seqs[worker] + 1 and not self._table.shape.state_bytes:
            self._leave_gap(worker)
            if self._reservers[worker].renew(account, time.monotonic()):
                self.ask_for_record()
        account.produced = max(account.produced, produced)
        return self.credit(worker, incarnation)

    def store(self, chunk: Chunk) -> None:
        """Takes the chunk that is due from its worker."""
        self._table.ring.write(chunk)
        self._absorb(chunk.worker)

    def confirm(self, worker: int, last: Credit) -> bool:
        """Notes the newest credit that the worker has seen. Returns whether learners may care."""
        self._check(worker, last.account.incarnation)
        return False

    def credit(self, worker: int, incarnation: int) -> Credit:
        account, next_seq = self._check(worker, incarnation), self.next_seqs[worker]
        allowed = min(self.limit(worker), self.recorded.accounts[worker].reserved)
        account.granted = max(account.granted, allowed)
        return Credit(self.epoch, next(self._credit_serials), next_seq, self.account(worker))

    def absorb_all(self) -> float:
        """Takes what workers have written to shared memory. Returns the largest part of a ring that was."""
        fullest = 0.0
        for worker in self.accounts:
            if self.table is not None and (backlog := self.table.ring.backlog(worker)):
                fullest = max(fullest, backlog / self.table.ring.slots[worker])
                self._absorb(worker)
        return fullest

    # Learners

    def episodes(self, cursor: EpisodeCursor) -> tuple[EpisodeCursor, Episodes]:
        """The episodes since an earlier call, and the cursor for the next."""
        self.absorb_all()
        return (cursor, join(())) if self.table is None else self.table.episodes.since(cursor)

    # Checkpoints

    def account(self, worker: int) -> Account:
        """A copy."""
        return self.accounts[worker].copy()

    def restore_account(self, worker: int, account: Account) -> None:
        """Call it once the worker's ring has been filled."""
        self.accounts[worker], self.next_seqs[worker] = account, account.head

    def forget_policy_lag(self) -> None:  # noqa: B027 (only a queue's workers would wait for ever)
        """Lets workers go on under the weights that they have, for a learner that starts again."""

    def sampling_state(self) -> dict[str, Any]:
        return {"priorities": None, "sampled": 0, "limiter": None, "samples_per_insert": None}

    def restore_sampling_state(self, data: Mapping[str, Any]) -> None:  # noqa: B027 (only a buffer has any)
        pass

    # What a buffer and a queue do differently

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """Steps that learners can still be given."""

    @abc.abstractmethod
    def limit(self, worker: int) -> int:
        """The first seq that the worker may not start yet, for a full queue or the rate limiter."""

    @abc.abstractmethod
    def _take_back(self, worker: int, position: Position) -> None:
        """Readies the worker's ring for the chunks that it kept."""

    @abc.abstractmethod
    def _missing(self, worker: int) -> int:
        """How many more of the worker's chunks are now known to be lost. Each is told once."""

    def _joined(self, worker: int) -> Joined:
        return Joined(self.credit(worker, self.accounts[worker].incarnation), self._table.ring.handle)

    def _unacked(self, worker: int) -> tuple[Array, ...]:
        """The chunks that a worker which has just started must keep."""
        return ()

    def _leave_gap(self, worker: int) -> None:
        """Passes over the chunk that a worker was making when its simulator died, and counts it."""
        self._skip(worker, self.next_seqs[worker] + 1)
        self._count_loss(worker, GAP)

    def _skip(self, worker: int, head: int) -> None:
        """Passes over chunks that will never come."""
        account = self.accounts[worker]
        account.head = self.next_seqs[worker] = head
        account.produced = max(account.produced, head)

    def _absorb(self, worker: int) -> list[Chunk]:
        """Counts the chunks that have reached the worker's ring, and frees their slots for writing over."""
        account, chunks = self.accounts[worker], self._table.index(worker)
        for chunk in chunks:
            episodes = self._table.episodes.add(chunk)
            self.next_seqs[worker] = chunk.seq + 1
            if chunk.seq >= account.head:  # or an earlier process counted it
                account.head, account.produced = chunk.seq + 1, max(account.produced, chunk.seq + 1)
                account.stored += 1
                account.episodes += episodes
        self._table.ring.note(worker, self._table.indexed[worker])
        if chunks and self._reservers[worker].renew(account, time.monotonic()):
            self.ask_for_record()
        return chunks

    def state(self, worker: int) -> ResumeState | None:
        """What the worker's next chunk starts from, if that is known."""
        state = self.table and self.table.ring.state(worker)
        return state if state and state.seq == self.next_seqs[worker] else None

    def _set_aside(self, worker: int) -> None:
        if self.table is not None:
            self.table.ring.set_writer(worker, self.accounts[worker].incarnation)
            self.table.ring.repair(worker)
            self._absorb(worker)
            self.table.episodes.set_latest(worker, {})
        self.joined.discard(worker)
        self.parked.add(worker)
        self.ask_for_record(needed=True)

    def _admit(self, worker: int) -> None:
        self.joined.add(worker)
        self._table.ring.set_writer(worker, self.accounts[worker].incarnation)
        self._reservers[worker].renew(self.accounts[worker], time.monotonic())
        self.ask_for_record(needed=True)

    def _check(self, worker: int, incarnation: int) -> Account:
        if incarnation < self.accounts[worker].incarnation:
            raise Superseded
        if worker not in self.joined:
            raise ShardRestarted
        return self.accounts[worker]

    def _count_loss(self, worker: int, reason: str) -> None:
        if missing := self._missing(worker):
            account = self.accounts[worker]
            account.lost += missing
            self.ask_for_record(needed=True)
            steps, last = missing * self.settings.chunk_steps, account.head - 1
            log.warning("lost %d steps of worker %d (up to chunk %d): %s", steps, worker, last, reason)
