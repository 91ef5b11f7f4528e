"""A dataset's whole episodes, in bounded memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from stepstream.datasets.format.manifest import Totals
from stepstream.datasets.read.groups import RowGroupReader
from stepstream.datasets.read.members import Member
from stepstream.datasets.read.step_buffer import Extent, StepBuffer, place_bytes
from stepstream.replay.sampling.blocks import BlockType
from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.layout import ENDED
from stepstream_proto.spec import Spec
from stepstream_proto.tree import Tree

_BLOCK_BYTES = 4 << 20


class Episode(NamedTuple):
    """One whole episode of T steps, as `Dataset.episodes` gives it and `write_dataset` takes it."""

    obs: Tree
    """`[T + 1, ...]`: `obs[i]` is what action `i` saw, and `obs[T]` the final observation."""
    act: Tree
    """`[T, ...]`: the actions."""
    reward: Array
    """`f32[T]`, or `f32[T, agents]`: each action's reward."""
    is_terminated: Array
    """`bool[T]`: set at the last step, if the episode reached a terminal state."""
    is_truncated: Array
    """`bool[T]`: set at the last step, if the episode was cut short."""
    info: Tree
    """`[T, ...]`: the environment's info after each action."""
    extras: Tree
    """`[T, ...]`: what the policy gave beside each action."""
    id: int
    """Its value in the `episode` column; of several datasets, that × their count + its dataset's index."""
    lane: int
    """The environment that ran it, counted over all workers."""
    t: int
    """Its first step's index in the lane."""
    policy_version: Array
    """`int32[T]`: the version of the weights that chose each action."""


def episode_pieces(
    member: Member, spec: Spec, buffer_bytes: int, place: tuple[int, int]
) -> Iterator[Callable[[], Iterator[Episode]]]:
    """Readers that between them give each whole episode. The member is the `place[0]`-th of `place[1]`.

    Each reaches back by the longest episode, so that it has the whole of each that ends in it. Where that
    is too much memory for all the lanes at once, it takes fewer.
    """
    groups, envs = RowGroupReader(member.catalog), member.catalog.spec.envs
    for stretch in member.catalog.stretches:
        if not (lengths := Totals.joined(part.lengths for part in stretch.parts)).count:
            continue
        longest = int(lengths.max)
        stride = groups.span * -(-2 * longest // groups.span)
        width = max(1, buffer_bytes // ((spec.depth + longest + stride) * place_bytes(spec)))
        for start in range(stretch.start, stretch.stop, stride):
            # An episode that begins just after a gap has all its frames, however deep the stack.
            earliest, stop = max(stretch.start, start - longest + 1), min(start + stride, stretch.stop)
            for lane in range(0, envs, width):
                extent = Extent(stretch, np.arange(lane, min(lane + width, envs)), earliest, stop)
                yield functools.partial(_ending_in, member, groups, spec, extent, start, place)


def _ending_in(
    member: Member, groups: RowGroupReader, spec: Spec, extent: Extent, start: int, place: tuple[int, int]
) -> Iterator[Episode]:
    """The whole episodes that end from `start` on. It reads several at a time, and each is a view of that."""
    buffer, kind = StepBuffer(groups.spec, spec, extent.places(spec.depth)), BlockType(spec)
    first = buffer.add(groups, extent) + start - extent.start
    row, t = np.nonzero(buffer.steps.marks[first[:, None] + np.arange(extent.stop - start)] & ENDED)
    lengths, read = buffer.ends.length[buffer.end_rows[first[row] + t]].astype(np.int64), buffer.reader(kind)
    is_whole = start + t - lengths + 1 >= extent.stretch.start
    row, t, lengths = row[is_whole], t[is_whole], lengths[is_whole]
    ends, lanes, last_t = (
        first[row] + t,
        extent.lanes[row] + extent.stretch.worker * groups.spec.envs,
        start + t,
    )
    blocks = np.cumsum(lengths + 1) * kind.row_bytes // _BLOCK_BYTES
    for block in np.split(np.arange(len(ends)), np.flatnonzero(np.diff(blocks)) + 1):
        # Each episode's last place comes twice, and the second time stands for its final observation.
        counts, last = lengths[block] + 1, ends[block]
        stops = np.cumsum(counts)
        places = np.arange(counts.sum()) + np.repeat(last + 2 - stops, counts)
        places[stops - 1] = last
        read(gathered := kind.block(len(places)), np.arange(len(places)), places)
        rows = gathered.finish().record
        obs, obs_structure = tree.flatten(rows.obs)
        for leaf, results in zip(obs, tree.leaves(rows.next_obs), strict=True):
            leaf[stops - 1] = results[stops - 1]
        rest = rows.act, rows.reward, rows.is_terminated, rows.is_truncated, rows.info, rows.extras
        steps, structure = tree.flatten((*rest, rows.policy_version))
        build_obs, build = obs_structure.builder(), structure.builder()
        began = last_t[block] - lengths[block] + 1
        for stop, count, lane, t in zip(
            *(a.tolist() for a in (stops, counts, lanes[block], began)), strict=True
        ):
            seen = build_obs(leaf[stop - count : stop] for leaf in obs)
            *taken, versions = build(leaf[stop - count : stop - 1] for leaf in steps)
            id = (t * groups.n_lanes + lane) * place[1] + place[0]
            yield Episode._make((seen, *taken, id, member.first_lane + lane, t, versions))
