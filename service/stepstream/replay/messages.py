"""What workers and learners say to a shard, and what it answers. Chunks travel encoded."""

from __future__ import annotations

from typing import Any, NamedTuple

from stepstream.replay.memory import Handle
from stepstream_proto.chunk import ResumeState
from stepstream_proto.codec import Array

Name = tuple[int, int]
"""A chunk's (worker, seq)."""

NO_LIMIT = 1 << 62


class Unavailable(Exception):
    """The actor is restarting or out of reach. The call may or may not have run."""


class Unknown(Exception):
    """The shard has restarted since the worker joined it; the worker must join again."""


class Superseded(Exception):
    """A later incarnation of the worker has taken over."""


class Shape(NamedTuple):
    """What sizes a ring."""

    spec: dict[str, Any]
    state_bytes: int


class Credit(NamedTuple):
    """What a worker may do, and what it must remember in case the shard dies."""

    epoch: str
    """Names this life of the shard."""
    serial: int
    """Orders credits, which can arrive out of order."""
    head: int
    """The next seq that the shard expects."""
    lost: int
    limit: int = NO_LIMIT
    """The first seq that the worker may not start."""
    floor: int = 0
    """Queue mode: every seq below is acknowledged."""
    acked: tuple[int, ...] = ()
    """Queue mode: acknowledged above the floor."""
    learners: tuple[str, ...] = ()
    min_version: int = 0
    """What the learner had published when it last acknowledged a chunk."""

    def news(self) -> tuple[Any, ...]:
        """The part that changes without the worker's doing."""
        return self.epoch, self.limit, self.floor, self.acked, self.learners, self.min_version


class Reached(NamedTuple):
    """How far a worker had come, as the coordinator last heard, in chunks."""

    produced: int = 0
    floor: int = 0
    lost: int = 0


class Joined(NamedTuple):
    incarnation: int
    credit: Credit
    memory: Handle | None
    state: ResumeState | None = None
    """None: begin fresh episodes at `credit.head`."""
    unacked: tuple[Array, ...] = ()
    """Queue mode: the chunks from `credit.floor` on, for the worker to keep."""


class Position(NamedTuple):
    """A live worker's account of itself, for a shard that has restarted."""

    incarnation: int
    base: int
    """The seq of the first of `chunks`, or of the worker's next chunk."""
    chunks: tuple[Array, ...]
    state: ResumeState | None
    credit: Credit


class Notes(NamedTuple):
    """What a learner has to report. It rides along with any call, and is sent at most once."""

    sampled: int = 0
    """Steps that it took without asking."""
    keys: Array | None = None
    priorities: Array | None = None
    highest_elsewhere: float | None = None
    """The highest priority ** alpha on the other shards."""


class Census(NamedTuple):
    """What a shard can be sampled for."""

    epoch: str
    memory: Handle | None
    shape: Shape | None
    size: int
    transitions: float
    """Their count, or the sum of their priorities ** alpha."""
    sequences: float
    lowest: float
    highest: float
    sampled: int

    def mass(self, sequences: bool) -> float:
        return self.sequences if sequences else self.transitions


class Request(NamedTuple):
    n: int
    sequences: bool
    gather: bool
    """False: the learner reads the rows from shared memory."""
    charge: bool = True
    """False: it was counted already, as for rows that were overwritten before they were read."""
    steps: int | None = None
    """What to count, if not the steps in its rows."""


class Drawn(NamedTuple):
    census: Census
    granted: bool
    buffer: Array | None = None
    """The gathered block, with priorities ** alpha for weights."""
    missing: Array | None = None
    """Rows of the block that could not be filled."""
    rows: Array | None = None
    priorities: Array | None = None


class Claim(NamedTuple):
    """A queue learner's whole account of itself. Repeating it is harmless."""

    learner: str
    holding: tuple[Name, ...]
    acks: tuple[Name, ...]
    seen: dict[int, int]
    """The highest seq that it has had from each worker."""
    version: int
    serial: int = 0
    """Orders a learner's claims, which can arrive out of order."""
    complete: bool = True
    """The learner holds nothing else and awaits no earlier call, so any other lease is taken back."""


class Leased(NamedTuple):
    settled: dict[int, int]
    """Each worker knows that all its chunks below this seq are acknowledged."""
    chunks: tuple[Array, ...] = ()
