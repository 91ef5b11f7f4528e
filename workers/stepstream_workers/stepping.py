"""Takes one step at a time from a source whose `unroll` is 1, for `check` and `play`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.layout import TERMINATED, TRUNCATED
from stepstream_proto.pytrees import Action, Extras, Observation
from stepstream_proto.roles import Pending
from stepstream_proto.tree import Tree
from stepstream_workers.source import Source, Watched


class LaneStep(NamedTuple):
    """One step of a source's lanes. Every leaf has the leading axis `envs`."""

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
    watched: Watched
    """Empty unless the source watches a JAX environment."""


def take_step(source: Source[Pending]) -> LaneStep:
    """The source's next step, in arrays of its own."""
    sections = source.fetch(source.dispatch()).sections
    records, ends = source.layout.steps.read(sections), source.layout.ends.read(sections)
    now = tree.map_leaves(lambda leaf: np.array(leaf[:, -2]), records)
    following = tree.map_leaves(lambda leaf: np.array(leaf[:, -1]), records.frame)
    for leaf, final in zip(tree.leaves(following), tree.leaves(ends.frame), strict=True):
        leaf[ends.lane] = final
    terminated, truncated = now.marks & TERMINATED != 0, now.marks & TRUNCATED != 0
    return LaneStep(
        now.frame, now.act, now.reward, terminated, truncated, following, now.info, now.extras, source.watched
    )
