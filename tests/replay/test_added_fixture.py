"""A shard's file with added episodes, as checkpoint version 2 stored it. It is never regenerated."""

from pathlib import Path

import numpy as np

from stepstream.checkpoints.folder import read_file
from stepstream.replay.delivery.added_steps import lane_layout
from stepstream.replay.delivery.buffer import BufferShard
from stepstream.replay.delivery.snapshot import restore
from stepstream.replay.sampling.selectors import reader_of
from stepstream.replay.settings import RowKind, ShardSettings


def test_it_has_the_newest_eight_steps_of_two_episodes_with_their_priorities():
    """A step's reward is its priority, and one less than the top row of the frame that it saw."""
    shard = BufferShard(settings := ShardSettings(0, (), 1, alpha=1.0, added_capacity=8))
    restore(shard, read_file(Path(__file__).with_name("added-shard-v2.bin")))
    ring, selector = shard.added.ring, shard.added.selector
    assert lane_layout(ring.layout.spec).spec == ring.layout.spec, (
        "learners must find its steps where they are"
    )
    reader = reader_of(ring, settings, RowKind.TRANSITION)
    block = reader.kind.block(200)
    assert not len(reader.read(block, np.arange(200), *selector.select(np.arange(200) / 200)))
    rows = block.record
    assert sorted(set(rows.reward)) == [2, 3, 4, 10, 11, 12, 13, 14] and (rows.weight == rows.reward).all()
    assert (rows.next_obs.reshape(200, 2, -1)[..., 0] == rows.reward[:, None] + [1, 2]).all()
    assert (rows.is_terminated == (rows.reward % 10 == 4)).all() and (rows.policy_version == -1).all()
