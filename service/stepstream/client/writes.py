"""What a learner writes to a buffer: whole episodes, and fresher states of the policy."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from stepstream.client.keys import ids_of, shards_of
from stepstream.config import Config
from stepstream.control.shard.buffer_server import BufferClient
from stepstream.replay.delivery.added_steps import (
    ADDED_VERSION,
    Addition,
    EpisodeRecords,
    lane_layout,
)
from stepstream.replay.settings import ADDED_WORKER
from stepstream.replay.store.packing import Packing
from stepstream.rpc.calls import Peer
from stepstream.support.waiting import Deadline, check_timeout
from stepstream_proto import tree
from stepstream_proto.chunk import Chunk
from stepstream_proto.layout import AGE_SHIFT, MAX_AGE, MAX_ENVS, RANK_SHIFT, Layout, RecordType
from stepstream_proto.params import decode_params, encode_params
from stepstream_proto.spec import ArraySpec
from stepstream_proto.tree import Tree

if TYPE_CHECKING:
    from stepstream.datasets.write.outside_episodes import Checked, EpisodeChecker
    from stepstream_proto.codec import Array


class Writes:
    """One learner's writes. Each call is checked whole before any of it is sent. Threads may share it."""

    def __init__(self, config: Config, layout: Layout, shards: Sequence[Peer]) -> None:
        self._replay, self._layout, self._shards = config.replay, layout, [*map(BufferClient, shards)]
        self._lane = lane_layout(layout.spec)
        self._lane_spec = self._lane.spec.to_data()
        self._packing = Packing.of(self._lane, config.replay.compress)

    def add_episodes(self, episodes: Iterable[object], timeout: float | None) -> None:
        if self._replay.mode != "buffer":
            raise ValueError("add_episodes needs replay.mode=buffer")
        check_timeout(timeout)
        records, steps, capacity = [], 0, self._replay.added.capacity
        for checked in self._checker.checked(episodes):
            if (steps := steps + len(checked.flags)) > capacity:
                raise ValueError(
                    f"the episodes have {steps:_} steps or more, and replay.added.capacity={capacity:_}; "
                    "none was added. Raise that, or add fewer at a time"
                )
            rows = self._packing.shrunk(_rows_of(checked, self._lane))
            records.append(EpisodeRecords(rows, checked.lengths))
        if records:
            deadline = Deadline(timeout, "shard 0, which may yet store all of these episodes")
            self._shards[0].until(deadline).add(Addition(secrets.randbits(63), self._lane_spec, records))

    def update_state(self, keys: ArrayLike, state: Tree, timeout: float | None) -> None:
        if self._replay.sequence is None:
            raise ValueError("update_state needs replay.sequence, since only sequences have a stored state")
        deadline, ids = Deadline(timeout, "a shard"), ids_of(keys)
        states = _states(state, self._layout.starts, ids.shape)
        ids, calls = ids.ravel(), []
        owners = shards_of(ids, len(self._shards), added=0)
        for index, shard in enumerate(self._shards):
            if len(own := np.flatnonzero(owners == index)):
                records = {name: section[own] for name, section in states.items()}
                calls.append(shard.until(deadline).update_states.send(ids[own], records))
        for wait in calls:
            wait()

    @functools.cached_property
    def _checker(self) -> EpisodeChecker:
        from stepstream.datasets.write.outside_episodes import EpisodeChecker  # loads PyArrow

        return EpisodeChecker(None, self._layout.spec)


def _zeros(record: RecordType, n: int) -> dict[str, Array]:
    return {name: np.zeros(each.shape, each.dtype) for name, each in record.shaped(n).items()}


def _rows_of(episodes: Checked, lane: Layout) -> Chunk:
    lengths, n = episodes.lengths, len(episodes.flags)
    stops = lengths.cumsum()
    firsts, sections = stops - lengths, _zeros(lane.steps, n) | _zeros(lane.ends, len(stops))
    steps, ends = lane.steps.read(sections), lane.ends.read(sections)
    ages = np.arange(n) - firsts.repeat(lengths)
    later = np.minimum(lengths.repeat(lengths) - 1 - ages, MAX_ENVS - 1)
    steps.marks[:] = later << RANK_SHIFT | np.minimum(ages, MAX_AGE) << AGE_SHIFT | episodes.flags
    outcomes = tree.leaves((steps.reward, steps.act, steps.info, steps.extras))
    for column, leaf in zip(outcomes, (episodes.reward, *episodes.values), strict=True):
        column[:] = leaf
    frames = tree.leaves(steps.frame), tree.leaves(ends.frame), episodes.first, episodes.obs
    for seen, final, first, results in zip(*frames, strict=True):
        seen[1:], seen[firsts], final[:] = results[:-1], first, results[stops - 1]
    return Chunk(ADDED_WORKER, 0, ADDED_VERSION, sections)


def _states(state: Tree, starts: RecordType, shape: tuple[int, ...]) -> dict[str, Array]:
    """A record of `starts` for each key. Raises ValueError unless `state` has a policy's state for each."""

    def refuse_nan(leaf: str) -> None:
        raise ValueError(f"state has a NaN at {leaf}; none of it was stored")

    given = dict(tree.items(decode_params(encode_params(state, on_nan=refuse_nan))))
    found = {path: ArraySpec.of(leaf) for path, leaf in given.items()}
    columns = dict(tree.items(starts.columns))
    wanted = {path: ArraySpec(shape + each.spec.shape, each.spec.dtype) for path, each in columns.items()}
    for path in wanted | found:
        if found.get(path) != wanted.get(path):
            raise ValueError(
                f"state is {found.get(path, 'absent')} at {tree.label(path)}, but the policy's state for "
                f"each key is {wanted.get(path, 'absent')} there"
            )
    records = _zeros(starts, n := int(np.prod(shape)))
    for path, column in columns.items():
        column.read(records)[:] = given[path].reshape(n, *column.spec.shape)
    return records
