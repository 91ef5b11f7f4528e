"""The gap that a worker without a resume state leaves in replay, with no cluster."""

import dataclasses
import itertools

import numpy as np
import pytest

from protocol_rig import DEPTH, LAYOUT, World, make_chunk, take
from stepstream.control.shard.shard_server import ShardClient
from stepstream.replay.delivery.writer import ReplayWriter
from stepstream.rpc.inbox import Inbox


class Stateless(World):
    """Only worker 0 makes chunks. `meanwhile` is called wherever a starting worker waits."""

    meanwhile = None

    def start_worker(self, worker):
        self.inboxes[worker] = inbox = Inbox(is_open=self.settings.shared_memory)
        inbox.wait = lambda timeout: (self.meanwhile(), self.settle(), inbox.read())
        client = ShardClient(self, retries=False)
        self.writers[worker] = ReplayWriter(worker, self.settings, LAYOUT, 0, "here", client, inbox)
        return list(self.writers[worker].starts())

    def make(self, chunks):
        for _ in range(chunks):
            self.settle()
            writer = self.writers[0]
            assert writer.may_start(writer.produced, 0)
            chunk = make_chunk(0, writer.produced)
            writer.send(dataclasses.replace(chunk, resume=chunk.resume._replace(data=np.empty(0, np.uint8))))
        self.settle()


@pytest.fixture(params=[True, False], ids=["shared memory", "calls"])
def world_of(request, monkeypatch):
    return lambda mode: Stateless(mode, monkeypatch, shared_memory=request.param)


@pytest.mark.parametrize("shard_dies_at", [None, *range(6)])
def test_a_queue_gives_out_all_that_it_holds_and_then_skips_one_chunk(world_of, shard_dies_at):
    world, turns, taken = world_of("queue"), itertools.count(), []
    world.make(DEPTH)
    reader = world.reader()

    def meanwhile():
        turn = next(turns)
        assert turn < 30
        if turn == shard_dies_at:
            world.restart_shard()
        taken.extend(take(reader))

    world.meanwhile = meanwhile
    ready, start = world.start_worker(0)
    assert (ready.seq, ready.stop, start) == (DEPTH, DEPTH, (DEPTH + 1, None, None))
    meanwhile()
    world.make(1)
    for _ in range(4):
        meanwhile(), world.settle()
    assert [seq for _, seq in taken] == [*range(DEPTH), DEPTH + 1]
    assert (world.total("lost"), world.total("stored"), world.total("produced")) == (1, DEPTH + 1, DEPTH + 2)


def test_a_buffer_counts_one_chunk_for_each_restart_that_cut_episodes(world_of):
    world = world_of("buffer")
    world.meanwhile = lambda: None
    assert world.start_worker(0) == [(0, None, None)]  # nothing was cut
    for lost in range(1, 20):
        world.make(1)
        assert world.start_worker(0)[-1].seq == 2 * lost
        assert world.start_worker(0) == [(2 * lost, None, None)]  # the gap is there already
        assert (world.total("lost"), world.total("stored")) == (lost, lost)
    world.restart_shard()
    world.settle()
    assert world.total("lost") == 2 * 19
