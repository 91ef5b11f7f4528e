"""Sampling over all shards as if they were one, with global importance weights."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepstream.actors.peer import RETRY_S, Peer
from stepstream.client.source import Source
from stepstream.config import Config
from stepstream.replay.blocks import Block, BlockType
from stepstream.replay.messages import Census, Unavailable
from stepstream.replay.settings import ShardSettings
from stepstream.waiting import Deadline
from stepstream_proto.codec import Array
from stepstream_proto.layout import Layout
from stepstream_proto.records import WORKER_SHIFT

_CENSUS_S = 0.02
"""Where shards need not be asked for rows, their sizes may be this old."""


class Sampler:
    def __init__(self, config: Config, layout: Layout, shards: Sequence[Peer], node: str) -> None:
        self._replay, spec = config.replay, layout.spec
        self._sources = [
            Source(peer, ShardSettings.of(config, i), layout, node) for i, peer in enumerate(shards)
        ]
        self.kinds = {False: BlockType(spec)}
        """By whether they are sequences."""
        if self._replay.sequence:
            self.kinds[True] = BlockType(spec, self._replay.sequence.length)
        self._rng, self._counted = np.random.default_rng(), 0.0

    @property
    def dropped_updates(self) -> int:
        return sum(source.dropped_updates for source in self._sources)

    def block(self, n: int, sequences: bool, deadline: Deadline) -> Block:
        """`n` independent draws. Each row picks its shard in proportion to what the shard holds."""
        block, places = self.kinds[sequences].block(n), np.arange(n)
        prepaid = len(self._sources) > 1 and self._replay.samples_per_insert is not None
        if prepaid:  # by workers rather than by rows drawn, or low priorities would starve a shard of inserts
            self._masses(sequences, deadline)
            for source in self._sources:
                source.pay(n * (block.kind.length or 1), sequences, deadline)
        while True:
            masses = self._masses(sequences, deadline)
            if len(masses) == 1:
                places = self._sources[0].fill(block, places, deadline)
            else:
                owners = self._rng.choice(len(masses), len(places), p=masses / masses.sum())
                shares = ((source, places[owners == i]) for i, source in enumerate(self._sources))
                left = [
                    source.fill(block, own, deadline, charge=not prepaid)
                    for source, own in shares
                    if len(own)
                ]
                places = np.sort(np.concatenate(left))
            if not len(places):
                break
            deadline.check()
            time.sleep(0.001)
        if self._replay.sampler == "prioritized":
            self._weigh(block)
        return block

    def update(self, keys: Any, priorities: Any) -> None:
        keys, priorities = _checked(keys, priorities)
        if len(self._sources) == 1:
            self._sources[0].update(keys, priorities)
            return
        owners = (keys >> WORKER_SHIFT) % len(self._sources)
        for i, source in enumerate(self._sources):
            source.update(keys[owners == i], priorities[owners == i])

    def refresh(self, deadline: Deadline) -> None:
        """Reports what is pending to every shard that is there, and notices those that have restarted."""
        for source in self._sources:
            with contextlib.suppress(Unavailable):
                source.refresh(deadline)

    def _masses(self, sequences: bool, deadline: Deadline) -> Array:
        """Waits until there is enough to sample."""
        sources = self._sources
        recent = all(source.is_free for source in sources) and time.monotonic() - self._counted < _CENSUS_S
        fresh_enough = len(sources) == 1 or recent
        while True:
            if not fresh_enough:
                self.refresh(deadline)
                self._counted = time.monotonic()
            known = [census for source in sources if (census := source.census) is not None]
            masses = np.array([census.mass(sequences) for census in known], np.float64)
            if (
                len(known) == len(sources)
                and masses.any()
                and sum(c.size for c in known) >= self._replay.min_size
            ):
                self._share_highest(known)
                return masses
            if not fresh_enough:
                deadline.check()
                try:
                    sources[0].wait_for_insert(deadline.slice(0.05), deadline)
                except Unavailable:
                    time.sleep(RETRY_S)
            fresh_enough = False

    def _share_highest(self, known: list[Census]) -> None:
        if len(known) > 1 and self._replay.sampler == "prioritized":
            for i, source in enumerate(self._sources):
                source.highest_elsewhere = max(census.highest for j, census in enumerate(known) if j != i)

    def _weigh(self, block: Block) -> None:
        """Turns priorities ** alpha into weights, scaled so that the least likely stored row would get 1."""
        replay, weight = self._replay, block.record.weight
        known = [census for source in self._sources if (census := source.census) is not None]
        done = (
            min(1.0, sum(census.sampled for census in known) / replay.beta_steps)
            if replay.beta_steps
            else 0.0
        )
        beta = replay.beta + done * (replay.beta_final - replay.beta)
        lowest = min((census.lowest for census in known), default=np.inf)
        weight[...] = np.minimum(lowest / weight.astype(np.float64), 1.0) ** beta


def _checked(keys: Any, priorities: Any) -> tuple[Array, Array]:
    """Flat copies: int64 keys, and float64 priorities."""
    keys, priorities = (
        np.asarray(x.detach().cpu() if hasattr(x, "detach") else x) for x in (keys, priorities)
    )
    if keys.dtype != np.uint32 or keys.shape[-1:] != (2,):
        raise ValueError(
            f"keys are {keys.dtype}{list(keys.shape)}; pass a batch's `key` as it came, uint32[..., 2]"
        )
    if priorities.shape != keys.shape[:-1] or priorities.dtype.kind in "OUSc":
        raise ValueError(
            f"priorities are {priorities.dtype}{list(priorities.shape)}; pass one number for each key, "
            f"{list(keys.shape[:-1])}"
        )
    values = priorities.astype(np.float64).reshape(-1)
    if not np.isfinite(values).all():
        bad = np.flatnonzero(~np.isfinite(values))
        raise ValueError(
            f"priority {bad[0]} is {values[bad[0]]} ({len(bad)} of {len(values)} are not finite); "
            "none was applied"
        )
    return np.array(keys, order="C").reshape(-1).view(np.int64), values
