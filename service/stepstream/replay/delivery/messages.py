"""What workers and a queue's learners say to a shard, and what it answers. Chunks travel encoded."""

from __future__ import annotations

from typing import Any, NamedTuple

from stepstream.replay.delivery.ledger import Account
from stepstream.replay.store.memory import Handle
from stepstream.replay.store.ring import RingHandle
from stepstream.rpc.calls import Refused
from stepstream_proto.chunk import ResumeState
from stepstream_proto.codec import Array

ChunkId = tuple[int, int]
"""(worker, seq)."""


class ShardRestarted(Refused):
    """The shard has restarted since the worker joined it, so the worker must join again."""


class Superseded(Refused):
    """A later incarnation of the worker has taken over."""


# Workers


class Credit(NamedTuple):
    """What a worker may do, and what it must remember in case the shard dies."""

    epoch: str
    """Names the shard's process."""
    serial: int
    """Orders credits, which can arrive out of order."""
    next_seq: int
    """The first chunk that the shard has not received."""
    account: Account
    """The worker may start any seq below `account.granted`."""
    min_version: int = 0
    """The oldest weights that it may use: what the learner had published when it last acknowledged."""

    def terms(self) -> tuple[Any, ...]:
        """The part that changes without the worker's doing."""
        account = self.account
        return self.epoch, account.granted, account.lost, account.floor, account.acked, self.min_version


class Joined(NamedTuple):
    """A shard's answer to a worker that resumes or rejoins."""

    credit: Credit
    ring: RingHandle | None
    """For a worker on the same node."""
    doorbell: bytes | None = None
    """Where a worker that writes to the ring may say so."""
    state: ResumeState | None = None
    """Where to resume. None begins fresh episodes at `credit.next_seq`."""
    unacked: tuple[Array, ...] = ()
    """The chunks just before `credit.next_seq`, for the worker to keep."""


class Position(NamedTuple):
    """How far a live worker has come, for a shard that has restarted."""

    credit: Credit
    """The last that it had."""
    first_seq: int
    """Of `chunks`, or of the worker's next chunk if it has kept none."""
    chunks: tuple[Array, ...]
    state: ResumeState | None


# The supervisor


class Kept(NamedTuple):
    """What the supervisor holds for a shard's next process, besides its ledger."""

    parked: dict[int, Position] = {}  # noqa: RUF012 (a NamedTuple's default)
    """Of the workers that have no process, and so cannot rejoin."""
    contents: Array | None = None
    """A packed snapshot, from a process that has handed its work over."""


NOTHING_KEPT = Kept()


# A queue's learners


class Claim(NamedTuple):
    """All that a learner holds and has acknowledged of one queue shard. Repeating it is harmless."""

    learner: str
    holding: tuple[ChunkId, ...]
    acks: tuple[ChunkId, ...]
    version: int
    """The newest weights that it knew of when it last acknowledged."""
    serial: int = 0
    """Orders a learner's claims, which can arrive out of order."""
    complete: bool = True
    """The learner holds nothing else and awaits no earlier call, so any other lease is taken back."""
    floors: tuple[tuple[int, int], ...] = ()
    """The last `Leased.floors`. They stand for its older acknowledgements."""


class Ask(NamedTuple):
    """Which chunks a learner wants of one queue shard, and whose bytes it can do without."""

    workers: tuple[int, ...] | None = None
    """One chunk of each of these; None for one of any worker."""
    mapped: Handle | None = None
    """The ring that it reads by itself."""
    has: tuple[ChunkId, ...] = ()


class Offer(NamedTuple):
    """A chunk in a queue's ring."""

    worker: int
    seq: int
    slot: int
    encoded: Array | None


class Leased(NamedTuple):
    """A queue's answer to a Claim."""

    is_safe: bool
    """The claim's acknowledgements would outlive both the shard and the learner."""
    floors: dict[int, int]
    """For each worker, a seq below which the worker or the supervisor knows every chunk to be done with."""
    chunks: tuple[Offer, ...] = ()
    ring: RingHandle | None = None
    """Only if the learner has not mapped it."""
