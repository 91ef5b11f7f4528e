"""The returns, lengths, last `info` and last extras of finished episodes."""

from __future__ import annotations

import collections
import copy
import secrets
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from stepstream_proto import tree
from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.last_info import LastInfo, blank, concatenate, last_info_specs, scalars, small_entries
from stepstream_proto.layout import Layout
from stepstream_proto.records import Episodes
from stepstream_proto.spec import SCALAR_REWARD, Spec
from stepstream_proto.tree import Tree

KEPT = 1 << 18
"""Episodes that a shard keeps for `Run.episodes`, in at most `_KEPT_CHUNKS` chunks."""
_KEPT_CHUNKS = 1 << 13
_KEPT_BYTES = 64 << 20
"""Of their returns, `info` and extras."""


def join(parts: Iterable[Episodes], spec: Spec | None = None) -> Episodes:
    """The parts' episodes as one record. An empty part need not fit `spec`, which a new shard lacks."""
    none, parts = np.empty(0, np.int32), list(parts)
    specs = (
        (spec.reward, last_info_specs(spec), small_entries(spec.extras))
        if spec
        else (SCALAR_REWARD, None, None)
    )
    returns, info, extras = _blanks(specs, 0)
    empty = Episodes(returns, none, none, none, 0, info, extras)
    filled = [empty, *(part for part in parts if len(part.lanes))]
    columns = map(np.concatenate, zip(*(part[:4] for part in filled), strict=True))
    last = concatenate([part.info for part in filled], [len(part.lanes) for part in filled])
    extras = tree.map_leaves(lambda *leaves: np.concatenate(leaves), *(part.extras for part in filled))
    return Episodes._make((*columns, sum(part.dropped for part in parts), last, extras))


def _blanks(specs: Tree, rows: int) -> Tree:
    return tree.map_leaves(lambda leaf: np.full((rows, *leaf.shape), blank(leaf.dtype), leaf.dtype), specs)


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
    late: dict[str, Tree] = {}  # noqa: RUF012 (a NamedTuple's default)
    """With `info`, as in `Finished`."""
    extras: list[Array] = []  # noqa: RUF012
    """The leaves of the small extras. An older checkpoint has none, and they are then `blank`."""

    @property
    def nbytes(self) -> int:
        late = tree.leaves(self.late) if self.late else ()
        return sum(leaf.nbytes for leaf in (self.returns, *self.info, *late, *self.extras))

    def episodes(self, spec: Spec, reader: LastInfo) -> Episodes:
        lanes = (self.lanes + self.worker * spec.envs).astype(np.int32)
        versions = np.full_like(lanes, self.policy_version)
        extras = (
            reader.extras(self.extras) if self.extras else _blanks(small_entries(spec.extras), len(lanes))
        )
        return Episodes(
            self.returns, self.lengths, lanes, versions, 0, reader.info(self.info, self.late), extras
        )


class EpisodeLog:
    """The latest episodes that finished in one shard's chunks."""

    def __init__(self, layout: Layout, workers: Iterable[int]) -> None:
        self._layout, self._reader = layout, LastInfo(layout)
        self._epoch, self._count = secrets.token_hex(6), 0
        self._rows = {worker: row for row, worker in enumerate(workers)}
        self._finished = np.zeros((len(self._rows), layout.spec.envs), bool)
        self._latest = np.zeros(self._finished.shape + layout.spec.reward.shape, layout.spec.reward.dtype)
        """Each lane's latest return, where `_finished`."""
        leaves = enumerate(tree.items(self._reader.specs))
        self._scalars = {"/".join(path): index for index, (path, leaf) in leaves if not leaf.shape}
        """Which of the leaves of `info` are single numbers, by name."""
        self._numbers = {name: (np.full(self._finished.shape, np.nan), np.nan) for name in self._scalars}
        """Each number in the lanes' latest `info`, NaN before there is one; and its value if absent."""
        self._recent: collections.deque[_ChunkEpisodes] = collections.deque()
        self._kept = self._kept_bytes = 0

    def add(self, chunk: Chunk) -> int:
        """Takes note of the chunk's episodes, and returns how many there are."""
        if not chunk.n_ends:
            return 0
        returns, lengths, lanes, info, late, extras = self._reader.read(chunk)
        row, numbers = self._rows[chunk.worker], {name: info[leaf] for name, leaf in self._scalars.items()}
        self._latest[row][lanes] = returns  # of a lane's several episodes, the last is assigned last
        self._finished[row][lanes] = True
        for name, values in scalars(late) if late else ():
            numbers[name], lacking = values, blank(values.dtype)
            if name not in self._numbers:
                self._numbers[name] = np.where(self._finished, lacking, np.nan), lacking
        for name, (latest, lacking) in self._numbers.items():
            latest[row][lanes] = numbers.get(name, lacking)
        if len(lanes):
            origin = chunk.worker, chunk.seq, chunk.policy_version
            self._keep(_ChunkEpisodes(returns, lengths, lanes, *origin, info, late, extras))
        return len(lanes)

    def latest(self, worker: int) -> dict[str, Array]:
        """A copy of what it knows of the latest episode in each of the worker's lanes."""
        row = self._rows[worker]
        info = np.reshape(
            [self._numbers[name][0][row] for name in self._scalars], (-1, self._layout.spec.envs)
        )
        return {
            "latest_returns": self._latest[row].copy(),
            "latest_info": info,
            "finished": self._finished[row].copy(),
        }

    def set_latest(self, worker: int, saved: Mapping[str, Tree]) -> None:
        """Takes back what `latest` gave. With nothing, a lane counts in no total until its next episode."""
        row, info = self._rows[worker], dict(zip(self._scalars, saved.get("latest_info", ()), strict=False))
        self._latest[row], self._finished[row] = saved.get("latest_returns", 0), saved.get("finished", False)
        for name, (latest, _) in self._numbers.items():
            latest[row] = info.get(name, np.nan)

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
        self._kept_bytes += part.nbytes
        while len(self._recent) > 1 and (
            len(self._recent) > _KEPT_CHUNKS or self._kept > KEPT or self._kept_bytes > _KEPT_BYTES
        ):
            oldest = self._recent.popleft()
            self._kept -= len(oldest.lanes)
            self._kept_bytes -= oldest.nbytes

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
                parts.append(part.episodes(self._layout.spec, self._reader))
                heads[part.worker] = part.seq + 1
        found = join(parts, self._layout.spec)._replace(dropped=max(0, wanted))
        return EpisodeCursor(self._epoch, self._count, tuple(heads.items())), found

    def info_totals(self) -> dict[str, tuple[float, int]]:
        """For each number in `info`: its sum over the lanes' latest episodes, and how many have it."""
        return {
            name: (float(np.nansum(latest)), int((~np.isnan(latest)).sum()))
            for name, (latest, _) in self._numbers.items()
        }

    def latest_totals(self) -> tuple[float, int]:
        """The sum of each lane's latest return, as a mean over agents, and how many lanes have one."""
        return float(self._latest.sum(dtype=np.float64)) / self._layout.spec.reward.size, int(
            self._finished.sum()
        )

    def agent_totals(self) -> tuple[float, ...]:
        """The sum of each lane's latest return, for each agent. It is empty if rewards are scalars."""
        return tuple(self._latest.sum((0, 1), np.float64).tolist()) if self._layout.spec.agents else ()
