"""Takes one step at a time from a source whose `unroll` is 1, for `check` and `play`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.last_info import LastInfo
from stepstream_proto.layout import TERMINATED, TRUNCATED
from stepstream_proto.pytrees import Action, Extras, Observation
from stepstream_proto.roles import Pending
from stepstream_proto.tree import Tree
from stepstream_workers.source import Source, Watched


class LaneStep(NamedTuple):
    """One step of a source's lanes. But for `scores`, every leaf has the leading axis `envs`."""

    frame: Observation
    """The newest frame that the policy saw, unstacked."""
    action: Action
    reward: Array
    terminated: Array
    truncated: Array
    next_frame: Observation
    """What the action led to: at an episode's end, its final frame."""
    info: Tree
    extras: Extras
    scores: dict[int, Array]
    """By lane, the true return of each game that ended. A game may have several episodes, as of lives."""
    watched: Watched
    """Empty unless the source watches a JAX environment."""


def take_step(source: Source[Pending]) -> LaneStep:
    """The source's next step, in arrays of its own."""
    chunk = source.fetch(source.dispatch())
    records, ends = source.layout.steps.read(chunk.sections), source.layout.ends.read(chunk.sections)
    now = tree.map_leaves(lambda leaf: np.array(leaf[:, -2]), records)
    following = tree.map_leaves(lambda leaf: np.array(leaf[:, -1]), records.frame)
    for leaf, final in zip(tree.leaves(following), tree.leaves(ends.frame), strict=True):
        leaf[ends.lane] = final
    terminated, truncated = now.marks & TERMINATED != 0, now.marks & TRUNCATED != 0
    finished = LastInfo(source.layout).read(chunk)
    scores = dict(zip(finished.lanes.tolist(), finished.returns, strict=True))
    return LaneStep(
        now.frame,
        now.act,
        now.reward,
        terminated,
        truncated,
        following,
        now.info,
        now.extras,
        scores,
        source.watched,
    )
