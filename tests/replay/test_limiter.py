"""The rate limiter, alone and in a shard."""

import itertools
import random

import pytest

from probe_chunks import STATE_BYTES, Chunks
from protocol_rig import join, record
from stepstream.replay.delivery.buffer import BufferShard
from stepstream.replay.delivery.ledger import Shape
from stepstream.replay.delivery.limiter import Limiter
from stepstream.replay.delivery.snapshot import restore, snapshot
from stepstream.replay.settings import ShardSettings


@pytest.mark.parametrize("ratio", [0.01, 0.1, 1 / 3, 0.7, 1, 8, 1000])
def test_it_holds_the_ratio_and_never_stops_both_sides(ratio):
    for batch, chunk, workers in itertools.product([1, 32, 5000], [1, 30, 4096], [1, 3]):
        limiter, rng = Limiter(ratio, chunk), random.Random(0)
        for _ in range(300):
            if rng.random() < 0.5:  # every worker uses all that it is allowed, at once
                limiter.inserted += limiter.chunks_allowed(workers) * workers * chunk
            elif not limiter.take(batch):
                assert limiter.chunks_allowed(workers)
            ahead = ratio * limiter.inserted - limiter.sampled
            assert 0 <= ahead <= ratio * chunk * workers + batch + 1e-6


def test_rounding_cannot_stop_both_sides():
    for tenths, inserted, chunk in itertools.product(range(1, 30), range(0, 400, 10), [7, 30, 1000]):
        limiter = Limiter(tenths / 10, chunk)
        limiter.inserted = inserted
        assert limiter.take(tenths * inserted // 10) or limiter.chunks_allowed()


@pytest.mark.parametrize(
    ("ratio", "batch", "settings"),
    [
        (0.5, 4, {}),
        (4, 64, {"min_size": 96}),
        (16, 300, {"alpha": 0.6, "n_step": 10}),
        (3, 2, {"sequence_length": 12}),
    ],
)
def test_a_shard_keeps_within_five_percent(ratio, batch, settings):
    chunks = Chunks(envs=2, n_step=settings.get("n_step", 1), state_period=4)
    shard = BufferShard(
        ShardSettings(0, (5, 5), chunks.spec.chunk_steps, samples_per_insert=ratio, **settings)
    )
    for worker in (0, 1):
        join(shard, worker, Shape(chunks.spec.to_data(), STATE_BYTES))
    length = settings.get("sequence_length")
    while (stored := sum(a.stored for a in shard.accounts.values()) * chunks.spec.chunk_steps) < 1600:
        record(shard)
        is_ready = shard.size >= shard.settings.min_size and shard.table.selector.mass
        moved = is_ready and shard.charge(batch * (length or 1))
        for worker in (0, 1):
            if (credit := shard.credit(worker, 1)).next_seq < credit.account.granted:
                shard.put(worker, 1, [chunks.make(worker, credit.next_seq).encode()], credit.next_seq + 1)
                moved = True
        assert moved
    assert shard.limiter.sampled / stored == pytest.approx(ratio, rel=0.05)


@pytest.mark.parametrize("ratio", [0.5, 2, 8])
def test_a_ratio_that_is_changed_at_a_resume_counts_from_there(ratio):
    chunks = Chunks(envs=2)
    old, new = (
        BufferShard(ShardSettings(0, (5,), chunks.spec.chunk_steps, samples_per_insert=r)) for r in (2, ratio)
    )
    join(old, 0, Shape(chunks.spec.to_data(), STATE_BYTES))
    old.put(0, 1, [chunks.make(0, 0).encode()], 1)
    assert old.limiter.take(2 * chunks.spec.chunk_steps - 3)
    restore(new, snapshot(old))
    assert new.limiter.take(3) and not new.limiter.take(1)
