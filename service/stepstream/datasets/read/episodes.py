"""A dataset's whole episodes, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepstream.datasets.format.manifest import Totals
from stepstream.datasets.read.groups import RowGroupReader
from stepstream.datasets.read.members import Member
from stepstream.datasets.read.step_buffer import Extent, Rows, StepBuffer, place_bytes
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
) -> Iterator[Iterator[Episode]]:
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
                yield _ending_in(member, groups, spec, extent, start, place)


def _ending_in(
    member: Member, groups: RowGroupReader, spec: Spec, extent: Extent, start: int, place: tuple[int, int]
) -> Iterator[Episode]:
    """The whole episodes that end from `start` on. It reads several at a time, and each is a view of that."""
    buffer, rows = StepBuffer(groups, spec, [extent]), Rows.transitions(spec, 1, 1.0)
    read, kind = buffer.reader(rows), rows.block_type()
    ends = np.flatnonzero(buffer.steps.marks & ENDED)
    lengths = buffer.ends.length[buffer.end_rows[ends]].astype(np.int64)
    run, last_t = np.divmod(ends - buffer.firsts[0][0], spec.depth + extent.stop - extent.start)
    began, lanes = (
        extent.start + last_t - lengths + 1,
        extent.lanes[run] + extent.stretch.worker * groups.spec.envs,
    )
    wanted = np.flatnonzero((began + lengths > start) & (began >= extent.stretch.start))
    blocks = np.cumsum(lengths[wanted] + 1) * kind.row_bytes // _BLOCK_BYTES
    for own in np.split(wanted, np.flatnonzero(np.diff(blocks)) + 1):
        # Each episode's last place comes twice, and the second time stands for its final observation.
        counts = lengths[own] + 1
        stops = np.cumsum(counts)
        places = np.arange(counts.sum()) + np.repeat(ends[own] + 2 - stops, counts)
        places[stops - 1] = ends[own]
        read(block := kind.block(len(places)), np.arange(len(places)), places)
        found = block.finish().record
        obs, obs_structure = tree.flatten(found.obs)
        for leaf, results in zip(obs, tree.leaves(found.next_obs), strict=True):
            leaf[stops - 1] = results[stops - 1]
        rest = found.act, found.reward, found.is_terminated, found.is_truncated, found.info, found.extras
        steps, structure = tree.flatten((*rest, found.policy_version))
        build_obs, build = obs_structure.builder(), structure.builder()
        for stop, count, lane, t in np.stack([stops, counts, lanes[own], began[own]], axis=1).tolist():
            seen = build_obs(leaf[stop - count : stop] for leaf in obs)
            *taken, versions = build(leaf[stop - count : stop - 1] for leaf in steps)
            id = (t * groups.n_lanes + lane) * place[1] + place[0]
            yield Episode._make((seen, *taken, id, member.first_lane + lane, t, versions))
