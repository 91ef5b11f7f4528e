"""Streams of sampled batches: which are allowed, and how far each draws ahead."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import sys
import weakref
from collections.abc import Iterator, Sequence

from numpy.typing import ArrayLike

from stepstream.client.devices import Device, copier
from stepstream.client.prefetch import Fetcher, OnDemand, Stream
from stepstream.client.prioritized import PrioritizedSampler
from stepstream.client.sampler import Sampler
from stepstream.client.shares import Share
from stepstream.client.timeouts import TimeoutExplainer
from stepstream.config import Config
from stepstream.control.shard.buffer_server import BufferClient
from stepstream.replay.sampling.blocks import LARGEST_BYTES, Record
from stepstream.replay.settings import RowKind
from stepstream.replay.store.ring import Ring
from stepstream.stats import Stats
from stepstream.support.arguments import whole
from stepstream.support.node_memory import memory_limit
from stepstream.support.waiting import Deadline, check_timeout
from stepstream_proto.layout import Layout
from stepstream_proto.like import observations_like
from stepstream_proto.tree import Tree

_CACHED_BYTES = 4 << 20
"""A block of this size stays in the cache."""
_FEWEST_BATCHES = 4
"""Batches that are too large for the cache anyway share a block's fixed cost, which grows with the shards."""
_LARGEST_BYTES = 64 << 20
"""A block that travels in this size is worth a call to each shard through Ray."""


class Batches:
    """A learner's streams from a buffer, which share one Sampler.

    `rings` are the shards' own, if they are in this process. Inline, nothing is drawn on another thread, or
    by the clock, so the batches depend on the seed alone.
    """

    def __init__(
        self,
        config: Config,
        layout: Layout,
        shards: Sequence[BufferClient],
        node: str,
        explainer: TimeoutExplainer,
        rings: Sequence[Ring] = (),
    ) -> None:
        self._config, self._explainer, self._is_inline = config, explainer, config.backend == "inline"
        self._spec, self._memory = layout.spec, memory_limit()
        self._is_prioritized = config.replay.sampler == "prioritized"
        self.sampler = (PrioritizedSampler if self._is_prioritized else Sampler)(
            config, layout, shards, node, rings
        )
        self._fetchers: weakref.WeakSet[Fetcher[Record]] = weakref.WeakSet()
        self._streams = itertools.count()

    def stream(
        self,
        method: str,
        batch_size: int,
        timeout: float | None,
        prefetch: int | None,
        device: Device = None,
        like: Tree = None,
        goal_decay: float | None = None,
        fresh: float = 0,
    ) -> Iterator[Record]:
        """Endless batches, for the method of Run that is named."""
        size = whole("batch_size", batch_size, 1)
        kind = RowKind.SEQUENCE if method == "sequences" else RowKind.TRANSITION
        check_timeout(timeout)
        if kind not in self.sampler.block_types:
            raise ValueError(
                "sequences needs replay.sequence, such as {length: 80, period: 40}"
                if kind == RowKind.SEQUENCE
                else f"{method} cannot be used: with replay.sequence, priorities belong to sequences"
            )
        n_bytes = size * self.sampler.block_types[kind].row_bytes
        if n_bytes > self._memory // 4:
            raise ValueError(f"batch_size={size:_} makes batches of {n_bytes / 2**30:,.1f} GiB; lower it")
        allowed = sys.maxsize if prefetch is None else whole("prefetch", prefetch, 0)
        if prefetch is None and self._is_inline and self._is_prioritized:
            allowed = 0  # with no other thread to draw them, early batches would only have older priorities

        to_device = None if device is None or device is False else copier(device)
        convert = None if like is None else observations_like(like, self._spec)
        stream, share = next(self._streams), Share(fresh) if fresh else None
        if share:  # as late as can be, and none that the learner may never take
            allowed = int(bool(prefetch) and not self._is_inline)
            self.sampler.track_sequences()

        def fetch(first: int, count: int, deadline: Deadline) -> Iterator[Record]:
            self._explainer.check()
            randoms = self.sampler.randoms(stream, first * size, count * size, deadline)
            batches = self.sampler.block(randoms, kind, deadline, size, goal_decay, share).batches(size)
            batches = batches if to_device is None else iter([to_device(batch) for batch in batches])
            return batches if convert is None else map(convert, batches)

        waiting = functools.partial(self._explainer.waiting, timeout, "a batch")
        if self._is_inline or not allowed:
            return Stream(OnDemand(fetch, min(allowed + 1, self._block_size(size, kind))), waiting)
        # Under a limiter, a later block must not take the steps that an earlier one is waiting for.
        threads = 1 if share or self._config.replay.samples_per_insert else 2
        fetcher = Fetcher(fetch, lambda: min(allowed, 2 * self._block_size(size, kind)), threads)
        self._fetchers.add(fetcher)
        return Stream(fetcher.take, waiting, fetcher.stop)

    def update_priorities(self, keys: ArrayLike, priorities: ArrayLike) -> None:
        self.sampler.update(keys, priorities)
        if self._is_inline:  # at once, or when they took effect would depend on calls such as `stats`
            self.report()

    def report(self) -> None:
        """Has the shards count what this learner sampled, and take its priorities, if they answer."""
        with contextlib.suppress(TimeoutError):
            self.sampler.refresh(Deadline(3, "a shard"))

    def with_own_counts(self, stats: Stats) -> Stats:
        """With the priority updates that only this learner knows to have had no effect."""
        offline = self.sampler.offline
        stale = stats.stale_priority_updates + (offline.stale_updates if offline else 0)
        dropped = self.sampler.dropped_updates
        return dataclasses.replace(stats, stale_priority_updates=stale, dropped_priority_updates=dropped)

    def close(self) -> None:
        for fetcher in list(self._fetchers):
            fetcher.join()
        self.sampler.refresh(Deadline(0, "a shard to take the last priorities"))

    def _block_size(self, size: int, kind: RowKind) -> int:
        """The most batches that are drawn together."""
        rows = self.sampler.block_types[kind]
        n_bytes = min(_LARGEST_BYTES, max(_CACHED_BYTES, _FEWEST_BATCHES * size * rows.row_bytes))
        if sent_share := self.sampler.sent_share:  # a few blocks are held at a time, unpacked
            n_bytes = max(
                _LARGEST_BYTES, min(int(_LARGEST_BYTES / sent_share), LARGEST_BYTES, self._memory // 32)
            )
        in_block = n_bytes // (size * rows.row_bytes)
        if ratio := self._config.replay.samples_per_insert:  # no more than one insert allows
            in_block = min(in_block, int(ratio * self._config.chunk_steps) // (size * (rows.length or 1)))
        return max(1, in_block)
