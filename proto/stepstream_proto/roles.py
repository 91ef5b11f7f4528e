"""The roles in stepstream's one pipeline. Read this first.

    ChunkSource ──▶ worker loop ──▶ ChunkSink ──▶ Selector ──▶ learner

A *lane* is one environment, stepped for ever. A *chunk* is the next `unroll` steps of all of one worker's
lanes, and `seq` counts a worker's chunks from 0. A service is workers whose sink is replay; `collect` is
workers whose sink is a Parquet dataset, and which therefore come to an end.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Protocol, TypeVar

from stepstream_proto.chunk import Chunk, ResumeState
from stepstream_proto.codec import Array, Buffer
from stepstream_proto.layout import Layout


class PendingChunk(Protocol):
    """A chunk that a source may still be computing."""

    def wait(self) -> object:
        """Returns once it is computed, though it may not have reached the host yet."""


Pending = TypeVar("Pending", bound=PendingChunk)


class ChunkSource(Protocol[Pending]):
    """What makes one worker's chunks, in order. One may be dispatched before the last is fetched."""

    layout: Layout
    on_cpu: bool
    seq: int
    """The seq of the chunk that it will dispatch next."""
    policy_version: int
    """The version of the weights that it has."""
    chunks_under_version: int
    """How many chunks in a row have had the same policy version."""

    def start(self, seq: int = 0) -> None:
        """Begins a fresh episode in every lane."""

    def resume(self, state: ResumeState) -> None:
        """Carries on exactly where the chunk that had this state stopped."""

    def set_weights(self, encoded: Buffer, version: int) -> None: ...

    def set_env_params(self, encoded: Buffer, per_lane: bool = False, resets: int = 0) -> None:
        """Takes params for all lanes, or with `per_lane` a row for each lane of all workers.

        `resets` counts the publishes that asked for a reset. Once it rises, the next chunk's first step
        is the last of every running episode: it is taken under their old params, and truncated.
        """

    def next_chunks_under_version(self) -> int:
        """What `chunks_under_version` will be once the next chunk is dispatched."""

    def dispatch(self) -> Pending:
        """Starts the next chunk, without waiting for it."""

    def fetch(self, pending: Pending) -> Chunk:
        """Waits until the chunk is in the host's memory."""


class Start(NamedTuple):
    """Where a sink wants its source to carry on."""

    seq: int
    state: ResumeState | None
    """None begins fresh episodes."""
    stop: int | None = None
    """The first seq that it does not want, or None for no end."""


class ChunkSink(Protocol):
    """What takes one worker's chunks. It alone remembers how far the worker came, should the worker die."""

    @property
    def lost(self) -> int:
        """How many of the worker's chunks have been lost."""

    def starts(self) -> Iterator[Start]:
        """Each run of chunks that it wants. Ask for the next once it has been sent all of the last."""

    def may_start(self, seq: int, policy_version: int) -> bool:
        """Whether that chunk may be computed now. This is how a sink holds its worker back."""

    def send(self, chunk: Chunk) -> None:
        """Takes the next chunk. It may block, and keeps no view of the chunk's memory."""


class Selection(NamedTuple):
    """The windows that a Selector has picked. A *window* is the steps of one lane that make a sampled row."""

    rows: Array
    """int64[n, 4]: where each begins in the shard's ring, as (slot, lane, t, seq)."""
    priorities: Array | None = None
    """f32[n]: each one's priority ** alpha, unless all windows are equally likely."""


class Selector(Protocol):
    """What picks the rows of a draw, from the complete windows in one replay shard."""

    @property
    def mass(self) -> float:
        """The sum of its windows' chances. Each row of a batch picks its shard in proportion to this."""

    def add(self, slot: int, chunk: Chunk) -> None:
        """Takes note of a chunk that has replaced the one in a slot of the ring."""

    def select(self, randoms: Array) -> Selection:
        """A window for each number in [0, 1), or fewer if it finds none. It has no randomness of its own."""

    def update(self, ids: Array, priorities: Array) -> None:
        """Gives new priorities to the windows that begin with those steps, if they are still stored."""
