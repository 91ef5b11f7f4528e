"""A restored shard carries on as the one that was saved."""

import dataclasses

import numpy as np
import pytest
from replay_rig import numbers

import probe
from probe_chunks import STATE_BYTES, Chunks, sample_of
from protocol_rig import join
from stepstream.replay.delivery.buffer import BufferShard
from stepstream.replay.delivery.ledger import Shape
from stepstream.replay.delivery.messages import Position
from stepstream.replay.delivery.queue import QueueShard
from stepstream.replay.delivery.snapshot import restore, snapshot
from stepstream.replay.sampling.draws import Feedback
from stepstream.replay.settings import ShardSettings
from stepstream.replay.store.episodes import EpisodeCursor
from stepstream_proto import codec

CHUNKS = Chunks(envs=3, unroll=4, n_frames=3, n_step=3, state_period=3)
SHAPE = Shape(CHUNKS.spec.to_data(), STATE_BYTES)


def feed(shard, counts):
    for worker, n in enumerate(counts):
        joined = join(shard, worker, SHAPE)
        head = joined.credit.next_seq
        assert head == 0 or joined.state.data.view(np.int64).tolist() == [head]
        encoded = [CHUNKS.make(worker, seq).encode() for seq in range(head, head + n)]
        shard.put(worker, joined.credit.account.incarnation, encoded, head + n)
    return shard


def contents(shard):
    """Each window's weight, by key."""
    batch = sample_of(shard, 4000, bool(shard.settings.sequence_length))
    CHUNKS.oracle.check(batch)
    return dict(zip(numbers(batch.key).tolist(), batch.weight.tolist(), strict=True))


def copy_of(shard, **changes):
    copy = BufferShard(dataclasses.replace(shard.settings, **changes))
    restore(copy, codec.unpack(codec.pack(snapshot(shard))))
    return copy


def totals(shard):
    ledger = shard.ledger()
    accounts = [a.copy(incarnation=0, granted=0, reserved=0) for a in ledger.accounts.values()]
    return ledger._replace(epoch="", serial=0, nbytes=0, shape=None, accounts=accounts)


def prioritize(shard):
    keys = np.array(sorted(contents(shard)))[::2]
    assert shard.charge(4000)
    updates = (keys, 1 + np.arange(len(keys), dtype=np.float32) % 2) if shard.settings.alpha else ()
    shard.on_feedback(Feedback(4000, *updates))
    return shard


@pytest.mark.parametrize("alpha", [None, 1.0])
@pytest.mark.parametrize("length", [None, 6])
def test_restoring_twice_gives_the_same_rows_priorities_and_counts(alpha, length):
    settings = ShardSettings(
        0, (4, 3), 12, alpha=alpha, n_step=3, sequence_length=length, samples_per_insert=1e4
    )
    shard = prioritize(feed(BufferShard(settings), (7, 2)))
    assert shard.enrol() != shard.enrol() != copy_of(shard).enrol() != BufferShard(settings).enrol()
    copy = copy_of(copy_of(shard))
    assert totals(copy) == totals(shard)
    assert (copy.limiter.inserted, copy.limiter.sampled) == (shard.limiter.inserted, shard.limiter.sampled)
    assert contents(copy) == contents(shard)
    assert contents(feed(copy, (2, 2))) == contents(feed(shard, (2, 2)))


def test_a_smaller_ring_keeps_the_newest_with_their_priorities():
    shard = prioritize(feed(BufferShard(ShardSettings(0, (5,), 12, alpha=1.0, n_step=3)), (7,)))
    newest = {key: weight for key, weight in contents(shard).items() if key >= 5 * 12}
    assert contents(copy_of(shard, all_slots=(2,))) == newest


@pytest.mark.parametrize(("saved", "restored"), [(None, 1.0), (1.0, None)])
def test_the_sampler_may_change(saved, restored):
    shard = feed(BufferShard(ShardSettings(0, (3,), 12, alpha=saved, n_step=3)), (4,))
    assert contents(copy_of(shard, alpha=restored)) == contents(shard)


def test_a_snapshot_of_other_workers_is_refused():
    with pytest.raises(ValueError, match="other workers"):
        copy_of(feed(BufferShard(ShardSettings(0, (3, 3), 12)), (1, 1)), all_slots=(3,))


def test_a_shard_with_more_workers_takes_it():
    shard = feed(BufferShard(ShardSettings(0, (3,), 12, n_step=3)), (2,))
    both = feed(BufferShard(ShardSettings(0, (3, 3), 12, n_step=3)), (3, 2))
    assert contents(feed(copy_of(shard, all_slots=(3, 3)), (1, 2))) == contents(both)


@pytest.mark.parametrize("alpha", [None, 1.0])
@pytest.mark.parametrize("length", [None, 6])
def test_a_retired_workers_chunks_age_out_one_for_each_new_chunk(alpha, length):
    settings = ShardSettings(0, (4, 4), 12, alpha=alpha, n_step=3, sequence_length=length)
    shard = feed(BufferShard(settings), (4, 6))
    before = {key for key in contents(shard) if CHUNKS.oracle.locate(np.array([key]))[0] == 1}
    shard.running = 1
    shard.park(1)
    for first_kept in 3, 4, 5, 6, 6:
        found = contents(feed(shard, (1,)))
        kept = {key for key in before if CHUNKS.oracle.locate(np.array([key]))[2] >= 4 * first_kept}
        assert before & found.keys() == kept
        assert shard.size == 12 * (4 + 6 - first_kept)
        assert shard.table.selector._total == len(found)
        assert contents(copy_of(shard)) == found
    shard.running = 2
    whole = feed(BufferShard(settings), (9, 10))
    assert contents(feed(shard, (0, 4))) == contents(whole)


def test_episodes_are_reported_once_and_in_order():
    shard = feed(BufferShard(ShardSettings(0, (2, 2), 12)), (0, 3))
    cursor, first = shard.episodes(EpisodeCursor())
    second = feed(shard, (0, 4)).episodes(cursor)[1]
    probe.assert_same(tuple(first[:3]), CHUNKS.oracle.episodes(1, 0, 12))
    probe.assert_same(tuple(second[:3]), CHUNKS.oracle.episodes(1, 12, 28))
    latest = dict(zip(second.lanes.tolist(), second.returns.tolist(), strict=True))
    assert shard.table.episodes.latest_totals() == (sum(latest.values()), 3)


def test_episodes_that_are_no_longer_kept_are_counted(monkeypatch):
    monkeypatch.setattr("stepstream.replay.store.episodes.KEPT", 5)
    episodes = feed(BufferShard(ShardSettings(0, (2,), 12)), (9,)).episodes(EpisodeCursor())[1]
    returns = CHUNKS.oracle.episodes(0, 0, 36)[0]
    assert episodes.dropped > 0
    assert episodes.returns.tolist() == returns[episodes.dropped :].tolist()


def test_a_restarted_queue_neither_counts_nor_gives_an_episode_twice():
    old, new = (QueueShard(ShardSettings(0, (8,), 12)) for _ in range(2))
    cursor, first = feed(old, (3,)).episodes(EpisodeCursor())
    new.recover(old.ledger())
    resent = tuple(CHUNKS.make(0, seq).encode() for seq in range(5))
    new.rejoin(0, SHAPE, Position(old.credit(0, 1), 0, resent, None))
    probe.assert_same(tuple(first[:3]), CHUNKS.oracle.episodes(0, 0, 12))
    probe.assert_same(tuple(new.episodes(cursor)[1][:3]), CHUNKS.oracle.episodes(0, 12, 20))
    assert (new.accounts[0].stored, new.accounts[0].episodes) == (5, len(CHUNKS.oracle.episodes(0, 0, 20)[0]))
