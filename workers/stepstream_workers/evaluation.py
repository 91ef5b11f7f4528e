"""Scores one version of the weights."""

from __future__ import annotations

from typing import Protocol, runtime_checkable

import numpy as np

from stepstream_proto import tree
from stepstream_proto.layout import ENDED
from stepstream_proto.records import Evaluation
from stepstream_proto.roles import ChunkSource, Pending


@runtime_checkable
class ScoresItself(Protocol):
    """A source whose scores cannot be summed from its steps."""

    def evaluate(self, max_steps: int) -> Evaluation: ...


def evaluate(source: ChunkSource[Pending], max_steps: int) -> Evaluation:
    """The score of each lane's first episode, cut at `max_steps`. Later ones would favour the short.

    Every version meets the same random keys, so differences between versions are not luck of the draw.
    """
    if isinstance(source, ScoresItself):
        return source.evaluate(max_steps)
    spec, columns = source.layout.spec, source.layout.steps.columns
    returns, lengths = np.zeros((spec.envs, *spec.reward.shape)), np.zeros(spec.envs, np.int32)
    info = tree.map_leaves(lambda leaf: np.zeros((spec.envs, *leaf.shape), leaf.dtype), spec.info)
    running = np.ones(spec.envs, bool)
    source.start()
    for first in range(0, max_steps, spec.unroll):
        sections = source.fetch(source.dispatch()).sections
        steps = slice(spec.depth - 1, spec.depth - 1 + min(spec.unroll, max_steps - first))
        ended = columns.marks.read(sections)[:, steps] & ENDED != 0
        counted = running[:, None] & (np.cumsum(ended, axis=1) == ended)
        rewards = columns.reward.read(sections)[:, steps]
        where = counted[..., None] if spec.agents else counted
        returns += rewards.sum(axis=1, where=where, dtype=np.float64)
        taken, lanes = counted.sum(axis=1, dtype=np.int32), np.flatnonzero(running)
        lengths += taken
        for last, column in zip(tree.leaves(info), tree.leaves(columns.info), strict=True):
            last[lanes] = column.read(sections)[lanes, steps.start + taken[lanes] - 1]
        running &= ~ended.any(axis=1)
        if not running.any():
            break
    return Evaluation(source.policy_version, returns.astype(np.float32), lengths, info)
