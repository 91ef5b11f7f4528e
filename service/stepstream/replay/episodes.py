"""The returns and lengths of finished episodes."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.layout import Layout
from stepstream_proto.records import Episodes

KEPT = 1 << 18
"""Episodes that a shard keeps for `Run.episodes`, in at most `_KEPT_CHUNKS` chunks."""
_KEPT_CHUNKS = 1 << 13


def join(parts: Iterable[Episodes]) -> Episodes:
    none = np.empty(0, np.int32)
    parts = [Episodes(np.empty(0, np.float32), none, none, none), *parts]
    returns, lengths, lanes, versions, dropped = zip(*parts, strict=True)
    return Episodes._make((*map(np.concatenate, (returns, lengths, lanes, versions)), sum(dropped)))


class _Batch(NamedTuple):
    """One chunk's episodes. Most are never asked for, so they are kept as they came."""

    returns: Array
    lengths: Array
    lanes: Array
    first_lane: int
    policy_version: int

    def episodes(self) -> Episodes:
        lanes = (self.lanes + self.first_lane).astype(np.int32)
        return Episodes(self.returns, self.lengths, lanes, np.full_like(lanes, self.policy_version))


class EpisodeLog:
    def __init__(self, layout: Layout, workers: Iterable[int]) -> None:
        self._layout = layout
        self.count = 0
        self.count_at_start = 0
        """What a checkpoint had counted."""
        self.latest = {worker: np.zeros(layout.spec.envs, np.float32) for worker in workers}
        """Each lane's latest return, where `finished`."""
        self.finished = {worker: np.zeros(layout.spec.envs, bool) for worker in self.latest}
        self._recent: collections.deque[_Batch] = collections.deque()
        self._kept = 0

    def add(self, chunk: Chunk) -> None:
        if not chunk.n_ends:
            return
        ends = self._layout.ends.columns
        returns, lengths = (
            ends.episode_return.read(chunk.sections).copy(),
            ends.length.read(chunk.sections).copy(),
        )
        lanes = ends.lane.read(chunk.sections).astype(np.intp)
        self.latest[chunk.worker][lanes] = returns  # of a lane's several episodes, the last is assigned last
        if np.count_nonzero(finished := self.finished[chunk.worker]) < len(finished):
            finished[lanes] = True
        first_lane = chunk.worker * self._layout.spec.envs
        self._recent.append(_Batch(returns, lengths, lanes, first_lane, chunk.policy_version))
        self.count += len(lanes)
        self._kept += len(lanes)
        while len(self._recent) > _KEPT_CHUNKS or (self._kept > KEPT and len(self._recent) > 1):
            self._kept -= len(self._recent.popleft().lanes)

    def since(self, cursor: int) -> Episodes:
        """Those after the first `cursor`, which is an earlier `count`."""
        parts, wanted = [], self.count - cursor
        for part in reversed(self._recent):
            if wanted <= 0:
                break
            parts.append(part.episodes())
            wanted -= len(part.lanes)
        return join(reversed(parts))._replace(dropped=max(0, wanted))

    def latest_totals(self) -> tuple[float, int]:
        """The sum of each lane's latest return, and how many lanes have one."""
        total = sum(float(returns.sum(dtype=np.float64)) for returns in self.latest.values())
        return total, sum(int(finished.sum()) for finished in self.finished.values())
