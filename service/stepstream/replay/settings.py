"""What a shard needs to know of the config, as plain data."""

from __future__ import annotations

import enum
import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from stepstream_proto.step_ids import MAX_WORKERS

if TYPE_CHECKING:
    from stepstream.config import Config

ADDED_WORKER = MAX_WORKERS - 1
"""The worker that an added step's id names."""


class RowKind(enum.IntEnum):
    """What one sampled row is."""

    TRANSITION = 0
    SEQUENCE = 1


@dataclass(frozen=True)
class ShardSettings:
    """One shard's settings. Worker `w` feeds shard `w % shards`."""

    index: int
    all_slots: tuple[int, ...]
    """Every worker's ring size, in chunks, whether or not it is running."""
    chunk_steps: int
    shards: int = 1
    mode: Literal["buffer", "queue"] = "buffer"
    min_size: int = 1
    alpha: float | None = None
    """None samples uniformly."""
    n_step: int = 1
    gamma: float = 0.99
    sequence_length: int | None = None
    samples_per_insert: float | None = None
    max_policy_lag: int | None = None
    lease_s: float = 6.0
    compress: bool | Literal["auto"] = "auto"
    added_capacity: int = 100_000
    """The steps of added episodes that the service holds."""
    added_share: float | None = None
    """Their share of each batch. None is in proportion to the steps held."""
    shared_memory: bool = True
    prefill: str | None = None
    prefill_workers: int = 0
    """How many workers' rings the prefill is dealt among."""

    @staticmethod
    def of(config: Config, index: int, all_slots: tuple[int, ...] = ()) -> ShardSettings:
        replay = config.replay
        return ShardSettings(
            index=index,
            all_slots=all_slots or config.all_slots,
            chunk_steps=config.chunk_steps,
            shards=replay.shards,
            mode=replay.mode,
            min_size=replay.min_size,
            alpha=replay.alpha if replay.sampler == "prioritized" else None,
            n_step=replay.n_step,
            gamma=replay.gamma,
            sequence_length=replay.sequence.length if replay.sequence else None,
            samples_per_insert=replay.samples_per_insert,
            max_policy_lag=config.workers.max_policy_lag,
            lease_s=replay.lease_s,
            compress=replay.compress,
            added_capacity=replay.added.capacity,
            added_share=replay.added.share,
            shared_memory=replay.shared_memory,
            prefill=replay.prefill,
            prefill_workers=config.workers.count,
        )

    @functools.cached_property
    def slots(self) -> dict[int, int]:
        """The ring size of each worker that feeds this shard."""
        return {w: n for w, n in enumerate(self.all_slots) if w % self.shards == self.index}

    def running_slots(self, running: int) -> list[int]:
        """The ring sizes of those that are among the service's first `running` workers."""
        return list(self.all_slots[self.index : running : self.shards])

    @property
    def row_kinds(self) -> tuple[RowKind, ...]:
        """What can be sampled. Priorities belong to one kind of row: to sequences, if there are any."""
        if not self.sequence_length:
            return (RowKind.TRANSITION,)
        return tuple(RowKind) if self.alpha is None else (RowKind.SEQUENCE,)

    @property
    def ring_compress(self) -> bool | Literal["auto"]:
        """`compress`, but a queue's chunks are read where they lie, and soon gone, so never packed."""
        return self.mode == "buffer" and self.compress

    @property
    def is_paced(self) -> bool:
        """Whether a worker's credit depends on what learners do, so it must report each chunk at once."""
        return self.mode == "queue" or bool(self.samples_per_insert)

    def length_of(self, kind: RowKind) -> int | None:
        """The steps in a sequence; None for a transition."""
        return self.sequence_length if kind == RowKind.SEQUENCE else None

    def min_size_share(self, running: int) -> int:
        """This shard's part of `min_size`, which it can always reach."""
        return math.ceil(self.min_size * sum(self.running_slots(running)) / sum(self.all_slots[:running]))
