"""A learner's batches from real buffer servers, with no cluster: a call runs at once."""

import asyncio
import contextlib
import itertools
from unittest.mock import Mock

import numpy as np
import pytest

import probe
from probe_chunks import STATE_BYTES, Chunks
from protocol_rig import PLAN, join
from stepstream.client.batches import Batches
from stepstream.client.timeouts import TimeoutExplainer
from stepstream.config import load_config
from stepstream.control.plan import Node
from stepstream.control.shard.buffer_server import BufferClient, BufferServer
from stepstream.replay.delivery.ledger import Shape
from stepstream.replay.settings import ShardSettings
from stepstream.rpc.calls import Unavailable
from stepstream.support.waiting import Deadline, Expired


class FilledShard:
    """The Peer of a server that holds three chunks from each of its workers. It logs each call's two ends."""

    def __init__(self, settings, chunks, log):
        self.server, self.log = BufferServer(PLAN, settings, Node("here", "")), log
        asyncio.run(self.server.report(None, (), 0))
        for worker in settings.slots:
            join(self.server.shard, worker, Shape(chunks.spec.to_data(), STATE_BYTES))
            self.server.shard.put(worker, 1, [chunks.make(worker, seq).encode() for seq in range(3)], 3)

    def send(self, method, args, kwargs, deadline):
        self.log.append("sent")
        answer = asyncio.run(getattr(self.server, method)(*args, **kwargs))
        return lambda: self.log.append("awaited") or answer


def _no_stats(deadline):
    raise TimeoutError  # asked for if the kernels take long to compile


class Buffer:
    """Three workers on two shards. The store is the same whatever the `seed`, which only the draws get."""

    def __init__(self, seed=0, chunks=None, **replay):
        self.chunks, self.log = chunks or Chunks(n_frames=3, n_step=2), []
        replay = {"capacity": 9 * 32, "shards": 2, "n_step": self.chunks.oracle.n_step} | replay
        self.config = load_config(probe.config(seed=seed, workers={"count": 3}, replay=replay))
        self.shards = [FilledShard(ShardSettings.of(self.config, i), self.chunks, self.log) for i in range(2)]

    def learner(self):
        explainer = TimeoutExplainer(self.config, lambda: None, _no_stats)
        return Batches(self.config, self.chunks.layout, [*map(BufferClient, self.shards)], "here", explainer)

    def keys(self, learner=None, prefetch=None):
        batches = list(itertools.islice((learner or self.learner()).stream("batches", 8, 60, prefetch), 40))
        self.chunks.oracle.check(batches[-1])
        return np.array([batch.key for batch in batches]).tolist()


@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
def test_draws_follow_the_seed_whatever_the_prefetch_or_the_transport(sampler):
    keys = Buffer(sampler=sampler).keys()
    for prefetch, shared_memory in [(0, True), (3, False), (None, False)]:
        assert Buffer(sampler=sampler, shared_memory=shared_memory).keys(prefetch=prefetch) == keys
    assert Buffer(1, sampler=sampler).keys() != keys


def test_no_two_learners_iterators_or_batches_draw_the_same():
    buffer = Buffer()
    first, second = buffer.learner(), buffer.learner()
    batches = [batch for learner in (first, first, second) for batch in buffer.keys(learner)]
    assert len(np.unique(batches, axis=0)) == 3 * 40


def test_shards_are_asked_at_once():
    buffer = Buffer(shared_memory=False)
    batches = buffer.learner().stream("batches", 200, 60, 0)
    next(batches)
    buffer.log.clear()
    next(batches)
    assert buffer.log[-4:] == ["sent", "sent", "awaited", "awaited"]


@pytest.mark.parametrize(
    ("replay", "is_asked"),
    [({}, False), ({"capacity": 18 * 32}, True), ({"sampler": "prioritized"}, True)],
    ids=["full", "filling", "prioritized"],
)
def test_a_shard_in_shared_memory_is_asked_again_only_if_its_share_can_change(replay, is_asked, monkeypatch):
    buffer = Buffer(**replay)
    batches = buffer.learner().stream("batches", 200, 60, 0)
    next(batches)
    buffer.log.clear()
    monkeypatch.setattr("stepstream.client.remote_buffer._STATUS_S", 0)
    next(batches)
    assert bool(buffer.log) == is_asked


@pytest.mark.parametrize(("then", "dropped"), [(Unavailable, 8), (None, 0)], ids=["dies", "thaws"])
def test_priorities_sent_to_a_frozen_shard_count_as_dropped_if_it_dies(then, dropped, monkeypatch):
    buffer = Buffer(sampler="prioritized")
    learner = buffer.learner()
    learner.sampler.update(next(learner.stream("batches", 8, 60, 0)).key, np.ones(8))
    for error in Expired, then:
        with monkeypatch.context() as patch, contextlib.suppress(Expired):
            if error:
                patch.setattr(FilledShard, "send", lambda *_, error=error: Mock(side_effect=error))
            learner.sampler.refresh(Deadline(0, ""))
    assert learner.sampler.dropped_updates == dropped
