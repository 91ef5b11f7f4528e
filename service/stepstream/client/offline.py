"""The offline share of a learner's batches: rows of `replay.offline.data`, read in the learner's process.

A dataset that fits the buffer is loaded once. A larger one passes through it a load at a time, as in a
shuffled read, and a load stays until it has given as many rows as it holds. Priorities last as long as
their load.
"""

from __future__ import annotations

import dataclasses
import sys
import threading

import numpy as np

from stepstream.client.shares import Share
from stepstream.config import Config
from stepstream.datasets.read.loader import Load, Loader
from stepstream.datasets.read.members import Member, open_member
from stepstream.datasets.read.shuffle import BUFFER_BYTES, Shuffle, ShuffleOptions
from stepstream.datasets.read.step_buffer import Rows
from stepstream.errors import ConfigError
from stepstream.replay.sampling.blocks import Block
from stepstream.replay.sampling.priorities import as_leaves, importance_weights
from stepstream.replay.sampling.sumtree import SumTree
from stepstream.support.waiting import ANSWER_S, Deadline, holding
from stepstream_proto.codec import Array
from stepstream_proto.spec import Spec
from stepstream_proto.step_ids import MAX_WORKERS
from stepstream_proto.windows import WindowRule

OFFLINE_VERSION = -1


def open_offline(config: Config, spec: Spec | None = None) -> Member:
    """The dataset, whose ids are negative. Raises ConfigError if it is unreadable or does not fit `spec`."""
    assert config.replay.offline.data is not None
    try:
        member = open_member(config.replay.offline.data)._replace(first_worker=-MAX_WORKERS)
        length = config.replay.sequence.length if config.replay.sequence else 1
        if member.longest_lane < length:
            wanted = f"sequence of replay.sequence.length={length}" if length > 1 else "steps"
            raise ValueError(f"{member.label} has no {wanted}")
        if spec is not None:
            member.check_fits(spec, "this service")
    except (ValueError, OSError) as error:
        raise ConfigError(f"replay.offline.data: {error}") from None
    return member


class OfflineShare:
    """One learner's draws from the dataset. Threads may share it."""

    def __init__(self, config: Config, spec: Spec) -> None:
        self._replay, self._seed = config.replay, config.seed
        self._member, self._spec = open_offline(config, spec), dataclasses.replace(spec, end_info=None)
        self._pools: dict[tuple[int | None, float | None], _Pool] = {}
        """A pool for each kind of row: by the length of a sequence, and the gamma of goals."""
        self.stale_updates = 0
        self.share = Share(config.replay.offline.share)

    def fill(self, block: Block, places: Array, randoms: Array, beta: float, deadline: Deadline) -> None:
        """Writes a row to each of the places, chosen by its number in `randoms`."""
        kind = block.kind.length, block.goals.gamma if block.goals else None
        pool = self._pools.get(kind) or self._pools.setdefault(kind, self._new_pool(*kind))
        versions = block.kind.steps_of(block.record).policy_version
        while len(places):
            load, chosen, weights = pool.draw(randoms, beta, deadline)
            these, places, randoms = places[: len(chosen)], places[len(chosen) :], randoms[len(chosen) :]
            load.read(block, these, chosen)
            block.weight[these], versions[these] = weights, OFFLINE_VERSION

    def update(self, ids: Array, priorities: Array) -> None:
        leaves, is_held = as_leaves(priorities, self._replay.alpha), np.zeros(len(ids), bool)
        for pool in list(self._pools.values()):
            is_held |= pool.priorities is not None and pool.priorities.update(ids, leaves)
        self.stale_updates += len(ids) - int(is_held.sum())

    def _new_pool(self, length: int | None, goal_decay: float | None) -> _Pool:
        replay = self._replay
        if length and replay.sequence:
            rows = Rows(self._spec, WindowRule(length, replay.sequence.period, cut=False), replay.gamma)
        else:
            rows = Rows.transitions(self._spec, replay.n_step, replay.gamma, goal_decay)
        shuffle = Shuffle(self._member, rows, ShuffleOptions(self._seed, (0, 1), False, BUFFER_BYTES))
        if not shuffle.share:
            raise ConfigError(f"replay.offline.data: {self._member.label} has no whole row to sample")
        return _Pool(shuffle, is_prioritized=replay.sampler == "prioritized")


class _Pool:
    """The load that one kind of row is being drawn from."""

    def __init__(self, shuffle: Shuffle, *, is_prioritized: bool) -> None:
        self._is_whole, self._is_prioritized = shuffle.is_one_load, is_prioritized
        self._loader = Loader(shuffle, 0, len(shuffle.share) if self._is_whole else sys.maxsize)
        self._lock = threading.RLock()
        self.priorities: _Priorities | None = None

    def draw(self, randoms: Array, beta: float, deadline: Deadline) -> tuple[Load, Array, Array | float]:
        """The load, a place in it for each of the first few randoms, and their importance weights."""
        with holding(self._lock, deadline, ANSWER_S):
            load, taken = self._loader.take(0 if self._is_whole else len(randoms), deadline)
            randoms = randoms if self._is_whole else randoms[: len(taken)]
            if not self._is_prioritized:
                return load, load.places[(randoms * len(load.places)).astype(np.int64)], 1.0
            if self.priorities is None or self.priorities.drawn_from is not load.places:
                self.priorities = _Priorities(load, self.priorities)
            return load, *self.priorities.draw(randoms, beta)


class _Priorities:
    """A sum tree over a load's windows, in order of id. They start at the last load's highest, or at 1."""

    def __init__(self, load: Load, last: _Priorities | None) -> None:
        self.drawn_from, ids = load.places, load.keys[load.places].view(np.int64)[:, 0]
        order = np.argsort(ids)
        self._ids, self._places, self._tree = ids[order], load.places[order], SumTree(len(ids))
        self._lock = threading.RLock()
        self._tree.leaves[: len(ids)] = last._tree.highest if last else 1
        self._tree.refresh_range(0, len(ids))

    def draw(self, randoms: Array, beta: float) -> tuple[Array, Array]:
        with self._lock:
            leaves = self._tree.find(np.array(randoms))
            weights = importance_weights(np.abs(self._tree.leaves[leaves]), self._tree.lowest, beta)
        return self._places[leaves], weights

    def update(self, ids: Array, values: Array) -> Array:
        """Sets the leaves of those steps. Returns which of the ids it holds."""
        leaves = np.minimum(np.searchsorted(self._ids, ids), len(self._ids) - 1)
        is_held: Array = self._ids[leaves] == ids
        with self._lock:
            self._tree.set(leaves[is_held], values[is_held])
        return is_held
