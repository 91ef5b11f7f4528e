"""A dataset's whole episodes, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepstream.datasets.groups import Groups
from stepstream.datasets.tape import Tape, place_bytes
from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.layout import ENDED, TERMINATED, TRUNCATED
from stepstream_proto.spec import Spec
from stepstream_proto.tree import Tree

_BLOCK_BYTES = 4 << 20


class Episode(NamedTuple):
    """From a reset to an end. Arrays have an entry for each of its T steps, but `obs` has T + 1."""

    obs: Tree
    """`obs[i]` is what action `i` saw, and `obs[T]` the final observation."""
    act: Tree
    reward: Array
    is_terminated: Array
    is_truncated: Array
    info: Tree
    extras: Tree
    id: int
    """As in the `episode` column."""
    lane: int
    """Counted over all workers."""
    t: int
    """Its first step's index in the lane."""


def read_episodes(groups: Groups, spec: Spec, longest: int, buffer_bytes: int) -> Iterator[Episode]:
    """Each load reaches `longest` steps back. Where that is too much for all lanes, it takes fewer."""
    stride = groups.span * -(-2 * longest // groups.span)
    lane_bytes = (spec.depth + longest + stride) * place_bytes(groups)
    width = max(1, buffer_bytes // lane_bytes)
    for worker, length in enumerate(groups.lengths):
        for start in range(0, length, stride):
            earliest, stop = max(0, start - longest + 1), min(start + stride, length)
            for lane in range(0, spec.envs, width):
                lanes = np.arange(lane, min(lane + width, spec.envs))
                tape = Tape(groups, spec, len(lanes) * (spec.depth + stop - earliest))
                first = tape.add(worker, lanes, earliest, stop) + start - earliest
                row, t = np.nonzero(tape.flags[first[:, None] + np.arange(stop - start)] & ENDED)
                ends = first[row] + t, lanes[row] + worker * spec.envs, start + t
                yield from _cut(tape, spec, groups.n_lanes, *ends)
                del tape


def _cut(tape: Tape, spec: Spec, n_lanes: int, ends: Array, lanes: Array, last_t: Array) -> Iterator[Episode]:
    """Gathers several episodes at a time; each is a view of that."""
    lengths = tape.age[ends].astype(np.int64) + 1
    row_bytes = 8 + sum(leaf.nbytes for leaf in tree.leaves((spec.obs, spec.act, spec.info, spec.extras)))
    blocks = np.cumsum(lengths + 1) * row_bytes // _BLOCK_BYTES
    for block in np.split(np.arange(len(ends)), np.flatnonzero(np.diff(blocks)) + 1):
        # Each episode's last place comes twice, and the second time stands for its final observation.
        counts, last = lengths[block] + 1, ends[block]
        stops = np.cumsum(counts)
        places = np.arange(counts.sum()) + np.repeat(last + 2 - stops, counts)
        places[stops - 1] = last
        obs, obs_structure = tree.flatten(tape.seen(places))
        for leaf, final in zip(obs, tree.leaves(tape.result(last)), strict=True):
            leaf[stops - 1] = final
        flags = tape.flags[places]
        act, info, extras = tape.others(places)
        rest = act, tape.reward[places], flags & TERMINATED != 0, flags & TRUNCATED != 0, info, extras
        steps, structure = tree.flatten(rest)
        build_obs, build = obs_structure.builder(), structure.builder()
        began = last_t[block] - lengths[block] + 1
        for stop, count, lane, t in zip(
            *(a.tolist() for a in (stops, counts, lanes[block], began)), strict=True
        ):
            seen = build_obs(leaf[stop - count : stop] for leaf in obs)
            taken = build(leaf[stop - count : stop - 1] for leaf in steps)
            yield Episode._make((seen, *taken, t * n_lanes + lane, lane, t))
