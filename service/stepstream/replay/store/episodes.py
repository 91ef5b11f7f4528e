"""The returns, lengths and last `info` of finished episodes."""

from __future__ import annotations

import collections
import copy
import secrets
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from stepstream_proto import tree
from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.last_info import LastInfo
from stepstream_proto.layout import Layout
from stepstream_proto.records import Episodes
from stepstream_proto.spec import SCALAR_REWARD, ArraySpec
from stepstream_proto.tree import Tree

KEPT = 1 << 18
"""Episodes that a shard keeps for `Run.episodes`, in at most `_KEPT_CHUNKS` chunks."""
_KEPT_CHUNKS = 1 << 13
_KEPT_BYTES = 64 << 20
"""Of their returns and `info`."""


def join(parts: Iterable[Episodes], info: Tree = None, reward: ArraySpec = SCALAR_REWARD) -> Episodes:
    """The parts' episodes as one record. `info` and `reward` are specs, which an empty part need not fit."""
    none, parts = np.empty(0, np.int32), list(parts)
    no_info = tree.map_leaves(lambda leaf: np.empty((0, *leaf.shape), leaf.dtype), info)
    filled = [part for part in parts if len(part.lanes)]
    infos = (part.info for part in filled)
    no_returns = np.empty((0, *reward.shape), reward.dtype)
    columns = zip((no_returns, none, none, none), *(part[:4] for part in filled), strict=True)
    joined_info = tree.map_leaves(lambda *each: np.concatenate(each), no_info, *infos)
    return Episodes._make((*map(np.concatenate, columns), sum(part.dropped for part in parts), joined_info))


class EpisodeCursor(NamedTuple):
    """How far a learner has read one shard's episodes."""

    epoch: str = ""
    """Names the log that `position` is in."""
    position: int = 0
    heads: tuple[tuple[int, int], ...] = ()
    """Each worker with its first unread seq, since a queue that restarts is sent some chunks again."""


class _ChunkEpisodes(NamedTuple):
    """One chunk's episodes. Most are never asked for, so they are kept as they came."""

    returns: Array
    lengths: Array
    lanes: Array
    worker: int
    seq: int
    policy_version: int
    info: list[Array]
    """The leaves of the episodes' last `info`."""

    def episodes(self, envs: int, info: tree.Structure) -> Episodes:
        lanes = (self.lanes + self.worker * envs).astype(np.int32)
        versions = np.full_like(lanes, self.policy_version)
        return Episodes(self.returns, self.lengths, lanes, versions, info=info.unflatten(self.info))


class EpisodeLog:
    """The latest episodes that finished in one shard's chunks."""

    def __init__(self, layout: Layout, workers: Iterable[int]) -> None:
        self._layout = layout
        self._epoch, self._count = secrets.token_hex(6), 0
        reward = layout.spec.reward
        self.latest = {w: np.zeros((layout.spec.envs, *reward.shape), reward.dtype) for w in workers}
        """Each lane's latest return, where `finished`."""
        self.finished = {worker: np.zeros(layout.spec.envs, bool) for worker in self.latest}
        self._info = info = LastInfo(layout)
        self.latest_info = {w: np.full((len(info.scalars), layout.spec.envs), np.nan) for w in self.latest}
        """The numbers in each lane's latest episode's `info`; NaN before there is one."""
        self._most = min(KEPT, _KEPT_BYTES // (reward.nbytes + info.nbytes))
        self._recent: collections.deque[_ChunkEpisodes] = collections.deque()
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
        info = self._info.read(chunk)
        for latest, leaf in zip(self.latest_info[chunk.worker], self._info.scalars.values(), strict=True):
            latest[lanes] = info[leaf]
        self._keep(
            _ChunkEpisodes(returns, lengths, lanes, chunk.worker, chunk.seq, chunk.policy_version, info)
        )

    def forget_latest(self, worker: int) -> None:
        """Leaves the worker's lanes out of the totals, until they finish another episode."""
        self.latest[worker][:], self.finished[worker][:], self.latest_info[worker][:] = 0, False, np.nan

    def save(self) -> list[_ChunkEpisodes]:
        """The episodes that it keeps, as plain data."""
        return list(self._recent)

    def restore(self, saved: Iterable[Tree]) -> None:
        """Takes back what `save` gave."""
        for fields in copy.deepcopy(saved):
            self._keep(_ChunkEpisodes(*fields))

    def _keep(self, part: _ChunkEpisodes) -> None:
        self._recent.append(part)
        self._count += len(part.lanes)
        self._kept += len(part.lanes)
        while len(self._recent) > _KEPT_CHUNKS or (self._kept > self._most and len(self._recent) > 1):
            self._kept -= len(self._recent.popleft().lanes)

    def since(self, cursor: EpisodeCursor) -> tuple[EpisodeCursor, Episodes]:
        """The cursor for the next call, and the episodes since this one."""
        unread, wanted = [], self._count - (cursor.position if cursor.epoch == self._epoch else 0)
        for part in reversed(self._recent):
            if wanted <= 0:
                break
            unread.append(part)
            wanted -= len(part.lanes)
        parts, heads = [], dict(cursor.heads)
        for part in reversed(unread):
            if part.seq >= heads.get(part.worker, 0):
                parts.append(part.episodes(self._layout.spec.envs, self._info.structure))
                heads[part.worker] = part.seq + 1
        found = join(parts, self._info.specs, self._layout.spec.reward)._replace(dropped=max(0, wanted))
        return EpisodeCursor(self._epoch, self._count, tuple(heads.items())), found

    def info_totals(self) -> dict[str, tuple[float, int]]:
        """For each number in `info`: its sum over the lanes' latest episodes, and how many have it."""
        lanes = np.concatenate(list(self.latest_info.values()), axis=1)
        totals = zip(np.nansum(lanes, axis=1).tolist(), (~np.isnan(lanes)).sum(axis=1).tolist(), strict=True)
        return dict(zip(self._info.scalars, totals, strict=True))

    def latest_totals(self) -> tuple[float, int]:
        """The sum of each lane's latest return, as a mean over agents, and how many lanes have one."""
        total = sum(float(returns.sum(dtype=np.float64)) for returns in self.latest.values())
        lanes = sum(int(finished.sum()) for finished in self.finished.values())
        return total / self._layout.spec.reward.size, lanes

    def agent_totals(self) -> tuple[float, ...]:
        """The sum of each lane's latest return, for each agent. It is empty if rewards are scalars."""
        if not self._layout.spec.agents:
            return ()
        return tuple(np.concatenate(list(self.latest.values())).sum(axis=0, dtype=np.float64).tolist())
