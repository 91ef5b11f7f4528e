"""A restored shard carries on as the one that was saved."""

import dataclasses

import numpy as np
import pytest
from replay_rig import numbers

import probe
from probe_chunks import STATE_BYTES, Chunks
from stepstream.replay.messages import Notes, Reached, Request, Shape
from stepstream.replay.settings import ShardSettings
from stepstream.replay.shard import Shard
from stepstream.replay.snapshot import restore, snapshot
from stepstream_proto import codec

CHUNKS = Chunks(envs=3, unroll=4, n_frames=3, n_step=3, state_period=3)
SHAPE = Shape(CHUNKS.spec.to_data(), STATE_BYTES)


def feed(shard, counts):
    for worker, n in enumerate(counts):
        joined = shard.resume(worker, SHAPE, 0, Reached())
        head = joined.credit.head
        assert head == 0 or joined.state.data.view(np.int64).tolist() == [head]
        encoded = [CHUNKS.make(worker, seq).encode() for seq in range(head, head + n)]
        shard.put(worker, joined.incarnation, encoded, head + n)
    return shard


def contents(shard):
    """Each window's weight, by key."""
    sequences = bool(shard.settings.sequence_length)
    drawn = shard.draw(Request(4000, sequences, gather=True))
    batch = shard.table.reader(sequences).kind.block(4000, drawn.buffer).record
    CHUNKS.oracle.check(batch)
    return dict(zip(numbers(batch.key).tolist(), batch.weight.tolist(), strict=True))


def copy_of(shard, **changes):
    copy = Shard(dataclasses.replace(shard.settings, **changes))
    restore(copy, codec.unpack(codec.pack(snapshot(shard))))
    return copy


def prioritize(shard):
    keys = np.array(sorted(contents(shard)))[::2]
    shard.note(Notes(keys=keys, priorities=1 + np.arange(len(keys), dtype=np.float32) % 2))
    return shard


@pytest.mark.parametrize("alpha", [None, 1.0])
@pytest.mark.parametrize("length", [None, 6])
def test_restoring_twice_gives_the_same_rows_priorities_and_counts(alpha, length):
    settings = ShardSettings(0, (4, 3), alpha=alpha, n_step=3, sequence_length=length, samples_per_insert=1e4)
    shard = prioritize(feed(Shard(settings), (7, 2)))
    copy = copy_of(copy_of(shard))
    assert copy.report() | {"replay_bytes": 0} == shard.report() | {"replay_bytes": 0}
    assert (copy.limiter.inserted, copy.limiter.sampled) == (shard.limiter.inserted, shard.limiter.sampled)
    assert contents(copy) == contents(shard)
    assert contents(feed(copy, (2, 2))) == contents(feed(shard, (2, 2)))


def test_a_smaller_ring_keeps_the_newest_with_their_priorities():
    shard = prioritize(feed(Shard(ShardSettings(0, (5,), alpha=1.0, n_step=3)), (7,)))
    newest = {key: weight for key, weight in contents(shard).items() if key >= 5 * 12}
    assert contents(copy_of(shard, all_slots=(2,))) == newest


@pytest.mark.parametrize(("saved", "restored"), [(None, 1.0), (1.0, None)])
def test_the_sampler_may_change(saved, restored):
    shard = feed(Shard(ShardSettings(0, (3,), alpha=saved, n_step=3)), (4,))
    assert contents(copy_of(shard, alpha=restored)) == contents(shard)


def test_a_snapshot_of_other_workers_is_refused():
    with pytest.raises(ValueError, match="other workers"):
        copy_of(feed(Shard(ShardSettings(0, (3,))), (1,)), all_slots=(3, 3))


def test_episodes_are_reported_once_and_in_order():
    shard = feed(Shard(ShardSettings(0, (2, 2))), (0, 3))
    epoch, cursor, first = shard.episodes("", 0)
    second = feed(shard, (0, 4)).episodes(epoch, cursor)[2]
    probe.assert_same(tuple(first[:3]), CHUNKS.oracle.episodes(1, 0, 12))
    probe.assert_same(tuple(second[:3]), CHUNKS.oracle.episodes(1, 12, 28))
    latest = dict(zip(second.lanes.tolist(), second.returns.tolist(), strict=True))
    assert shard.table.episodes.latest_totals() == (sum(latest.values()), 3)


def test_episodes_that_are_no_longer_kept_are_counted(monkeypatch):
    monkeypatch.setattr("stepstream.replay.episodes.KEPT", 5)
    episodes = feed(Shard(ShardSettings(0, (2,))), (9,)).episodes("", 0)[2]
    returns = CHUNKS.oracle.episodes(0, 0, 36)[0]
    assert episodes.dropped > 0
    assert episodes.returns.tolist() == returns[episodes.dropped :].tolist()
