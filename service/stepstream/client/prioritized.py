"""Sampling by priority over all shards, with global importance weights."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from stepstream.client.keys import ids_of, shards_of
from stepstream.client.remote_buffer import RemoteBuffer
from stepstream.client.sampler import Sampler
from stepstream.replay.sampling.blocks import Block
from stepstream.replay.sampling.draws import Drawn, Request
from stepstream.replay.sampling.priorities import importance_weights
from stepstream.replay.settings import ADDED_WORKER
from stepstream.support.waiting import ANSWER_S, Deadline, holding
from stepstream_proto.codec import Array
from stepstream_proto.step_ids import worker_of
from stepstream_proto.tensors import to_numpy


class PrioritizedSampler(Sampler):
    """One learner's draws by priority. Only a shard can pick its rows, and updates go with the calls."""

    def update(self, keys: ArrayLike, priorities: ArrayLike) -> None:
        ids, priorities = _checked(keys, priorities)
        if self.offline is not None:
            self.offline.update(ids[is_offline := ids < 0], priorities[is_offline])
            ids, priorities = ids[~is_offline], priorities[~is_offline]
        if self._shards is self._fed and worker_of(ids.max(initial=0)) == ADDED_WORKER:
            self.expect_added()  # another learner drew them
        if len(self._shards) == 1:
            self._shards[0].update(ids, priorities)
            return
        owners = shards_of(ids, len(self._fed), added=len(self._fed))
        for index, shard in enumerate(self._shards):
            shard.update(ids[own := owners == index], priorities[own])

    def _ask(
        self, requests: Mapping[RemoteBuffer, Request | None], deadline: Deadline
    ) -> dict[RemoteBuffer, Drawn]:
        for shard in requests:
            others = (other.status.highest for other in self._shards if other is not shard)
            shard.highest_elsewhere = max(others, default=0.0)
        with holding(self._turn, deadline, ANSWER_S):  # so that updates keep their order
            return super()._ask(requests, deadline)

    def _weigh(self, block: Block, places: Array) -> None:
        lows = np.array([shard.status.lowest for shard in self._shards])
        at, lowest = slice(None) if len(places) == block.n else places, self._by_chance(lows).min()
        if self._added_share and len(lows) > len(self._fed):  # they have priorities among themselves
            keys = (block.record.transitions if block.kind.has_goals else block.record).key
            lowest = np.where(worker_of(ids_of(keys[at])) == ADDED_WORKER, lows[-1], lowest)
        block.weight[at] = importance_weights(block.weight[at], lowest, self._beta())


def _checked(keys: ArrayLike, priorities: ArrayLike) -> tuple[Array, Array]:
    """Flat copies: int64 step ids, and float64 priorities."""
    ids, priorities = ids_of(keys), to_numpy(priorities)
    if priorities.shape != ids.shape or priorities.dtype.kind in "OUSc":
        raise ValueError(
            f"priorities are {priorities.dtype}{list(priorities.shape)}; pass one number for each key, "
            f"{list(ids.shape)}"
        )
    values = priorities.astype(np.float64).reshape(-1)
    if not np.isfinite(values).all():
        bad = np.flatnonzero(~np.isfinite(values))
        raise ValueError(
            f"priority {bad[0]} is {values[bad[0]]} ({len(bad)} of {len(values)} are not finite); "
            "none was applied"
        )
    return ids.reshape(-1), values
