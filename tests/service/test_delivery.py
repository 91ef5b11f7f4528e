"""The delivery protocol with no cluster, one case at a time."""

import functools

import pytest

from protocol_rig import DEPTH, LAYOUT, LEASE_S, WORKERS, World, make_chunk, names_of, take
from stepstream.client.chunks import Follower, QueueReader
from stepstream.control.shard.buffer_server import BufferClient
from stepstream.control.shard.shard_server import QueueClient
from stepstream.replay.delivery.leases import Leases
from stepstream.replay.delivery.ledger import LEAST_RESERVED
from stepstream.replay.delivery.messages import Leased, Offer, Superseded
from stepstream.replay.settings import RowKind
from stepstream.rpc.calls import Unavailable
from stepstream.support.waiting import Deadline


@pytest.fixture(params=[True, False], ids=["shared memory", "calls"])
def world_of(request, monkeypatch):
    return functools.partial(World, monkeypatch=monkeypatch, shared_memory=request.param)


@pytest.fixture
def queue(world_of):
    world = world_of("queue")
    world.fill()
    return world


def test_a_full_queue_holds_workers_until_a_chunk_is_acknowledged(queue):
    reader = queue.reader()
    assert take(reader) == [(0, 0)]
    queue.settle()
    assert not queue.produce(0)
    assert take(reader) == [(1, 0)]
    queue.settle()
    assert queue.produce(0) and not queue.produce(1)


@pytest.mark.parametrize(("acknowledge", "next_seq"), [(True, 1), (False, 0)])
def test_a_learner_that_leaves_hands_on_what_it_did_not_acknowledge(queue, acknowledge, next_seq):
    reader = queue.reader()
    assert take(reader, from_each=True) == [(0, 0), (1, 0)]
    reader.leave(acknowledge=acknowledge)
    assert take(queue.reader(), from_each=True) == [(0, next_seq), (1, next_seq)]


def test_a_call_that_arrives_after_its_learner_has_left_takes_no_chunk_back(queue):
    reader = queue.reader()
    assert take(reader) == [(0, 0)]
    late = reader._claim(0, aside=True)
    reader.leave(acknowledge=False)
    queue.send("on_claim", (late, 0), {}, None)
    assert take(queue.reader(), from_each=True) == [(0, 0), (1, 0)]


def test_a_chunk_on_its_way_from_a_dead_shard_is_not_written_off_by_the_next():
    claims = []

    class Dying:
        def send(self, method, args, *_):
            claims.append(reader._claim(0, aside=True))
            return lambda: Leased(True, {0: 0}, (Offer(0, 0, 0, make_chunk(0, 0).encode()),))

    reader, leases = QueueReader([QueueClient(Dying())], LAYOUT, lambda: 0), Leases([0], LEASE_S)
    assert take(reader) == [(0, 0)]
    leases.recover([claims[0].learner], 0, 0)
    leases.on_claim(claims[0])
    assert leases.write_off(0, 2) == 0
    leases.on_claim(reader._claim(0, aside=True))
    assert leases.write_off(0, 2) == 1 and not leases.is_acked((0, 0))


def test_a_learner_leaves_every_shard_that_answers_though_the_first_is_frozen(queue):
    class Frozen:
        def send(self, *_):
            return lambda: Deadline(0, "a frozen shard").check()

    reader = QueueReader([QueueClient(Frozen()), QueueClient(queue)], LAYOUT, lambda: 0, "here")
    assert reader.next(names_of, Deadline(0, "a chunk"), workers=[1]) == [(1, 0)]
    with pytest.raises(TimeoutError, match="frozen"):
        reader.leave(acknowledge=True)
    assert take(queue.reader(), from_each=True) == [(0, 0), (1, 1)]


def test_an_acknowledgement_that_was_only_posted_outlives_the_shard_and_the_learner(monkeypatch):
    queue = World("queue", monkeypatch)
    queue.fill()
    reader, writer = queue.reader(), queue.writers[0]
    assert take(reader) == [(0, 0)]
    before = queue.supervise()
    assert take(reader) == [(1, 0)]
    queue.send("watch", (0, writer.credit, queue.inboxes[0].address, 0), {}, None)  # its answer is lost
    queue.ledger = before
    queue.restart_shard()
    queue.settle()
    queue.shard.tick(LEASE_S + 1)
    assert take(queue.reader(), from_each=True) == [(0, 1), (1, 0)]


def test_an_interrupt_while_a_chunk_is_rebuilt_does_not_lose_it(queue):
    def interrupted(chunks):
        raise KeyboardInterrupt

    reader = queue.reader()
    with pytest.raises(KeyboardInterrupt):
        reader.next(interrupted, Deadline(0, ""), workers=WORKERS)
    assert take(reader, from_each=True) == [(0, 0), (1, 0)]


def test_an_acknowledgement_that_reaches_a_new_shard_before_the_worker_does_holds(queue):
    first, second = queue.reader(), queue.reader()
    assert take(first, True) + take(first, True) == [(0, 0), (1, 0), (0, 1), (1, 1)]
    queue.restart_shard()
    for reader in (second, first):
        reader.keep_alive(0, Deadline(0, ""))
    queue.settle()
    assert take(second, True) == [(0, 2), (1, 2)]


def test_an_acknowledgement_outlives_both_its_learner_and_its_shard(queue):
    reader = queue.reader()
    assert take(reader, True) + take(reader, True) == [(0, 0), (1, 0), (0, 1), (1, 1)]
    queue.restart_shard()
    queue.settle()
    queue.shard.tick(LEASE_S + 1)
    assert take(queue.reader(), True) == [(0, 1), (1, 1)]
    assert (queue.total("stored"), queue.total("lost")) == (2 * DEPTH, 0)


def test_a_dead_workers_late_calls_are_shut_out(monkeypatch):
    world = World("queue", monkeypatch, shared_memory=False)
    dead = world.writers[0]
    world.produce(0)
    world.start_worker(0)
    with pytest.raises(Superseded):
        dead.deliver(0)
    assert world.total("stored") == 0


def test_a_worker_that_was_replaced_cannot_write_to_shared_memory(monkeypatch):
    world = World("queue", monkeypatch)
    replaced = world.writers[0]
    world.start_worker(0)
    with pytest.raises(Superseded):
        replaced.send(make_chunk(0, 0))
    assert world.total("stored") == 0


def test_a_chunk_sent_twice_is_stored_once_and_one_out_of_order_is_refused(monkeypatch):
    world = World("buffer", monkeypatch, shared_memory=False)
    put = functools.partial(world.shard.put, 0, 1)
    assert put([make_chunk(0, 0).encode()] * 2, 1).next_seq == 1
    with pytest.raises(ValueError, match=r"\(0, 2\) came where \(0, 1\) was due"):
        put([make_chunk(0, 2).encode()], 3)
    assert world.total("stored") == 1


def test_a_dead_buffer_counts_and_logs_its_loss(world_of, caplog):
    world = world_of("buffer")
    world.fill(5)
    world.restart_shard()
    assert (world.total("lost"), world.total("stored")) == (10, 10)  # even if no worker comes back
    world.settle()
    world.fill(1)
    assert (world.total("lost"), world.total("stored"), world.total("head")) == (10, 12, 12)
    assert "lost 10 steps of worker 1 (up to chunk 4)" in caplog.text
    assert world.shard.status().masses[RowKind.TRANSITION] == 4


def test_a_buffer_that_dies_with_its_worker_names_no_chunk_twice(world_of):
    world = world_of("buffer")
    while world.produce(0):  # with no word to the supervisor, until the reservation is used up
        world.writers[0].deliver(0)
    assert world.writers[0].produced == LEAST_RESERVED
    world.restart_shard()
    start = world.start_worker(0)
    assert (start.seq, start.state, world.total("lost")) == (LEAST_RESERVED + 1, None, LEAST_RESERVED + 1)


def test_a_queue_that_dies_with_its_worker_counts_the_gap_once_its_learner_has_spoken(queue, caplog):
    reader = queue.reader()
    assert take(reader, True) + take(reader, True) == [(0, 0), (1, 0), (0, 1), (1, 1)]
    queue.settle()
    queue.restart_shard()
    with pytest.raises(Unavailable):
        queue.start_worker(0)
    reader.keep_alive(0, Deadline(0, ""))
    assert queue.start_worker(0)[:2] == (5, None)
    assert queue.total("lost") == 3 and "the worker and its shard both died" in caplog.text
    queue.settle()
    assert take(reader, True) == []  # which acknowledges the chunks in hand, and so makes room
    queue.settle()
    assert queue.produce(0)
    queue.settle()
    assert take(reader, True) == [(0, 5), (1, 2)]
    assert queue.total("lost") == 3


def test_with_no_learner_attached_acknowledged_chunks_do_not_come_again(queue):
    reader = queue.reader()
    assert take(reader, True) + take(reader, True) == [(0, 0), (1, 0), (0, 1), (1, 1)]
    reader.leave(acknowledge=True)
    queue.restart_shard()
    assert [queue.start_worker(worker).seq for worker in WORKERS] == [2 + DEPTH + 1] * 2
    assert queue.total("lost") == 2 * (DEPTH + 1)


def test_a_worker_that_cannot_return_is_counted_once_the_supervisor_knows(queue):
    del queue.writers[0]
    queue.restart_shard()
    queue.settle()
    assert (queue.total("stored"), queue.total("lost")) == (2 * DEPTH, 0)
    queue.gone = (0,)
    assert (queue.total("stored"), queue.total("lost")) == (2 * DEPTH, DEPTH + 1)


def test_following_a_buffer_skips_to_the_newest_chunk_once_behind(world_of):
    world = world_of("buffer")
    follower = Follower([BufferClient(world)], len(WORKERS), LAYOUT)
    world.fill(1)
    assert names_of([follower.next(Deadline(0, "")) for _ in WORKERS]) == [(0, 0), (1, 0)]
    with pytest.raises(TimeoutError, match="waited 0 s for a chunk"):
        follower.next(Deadline(0, "a chunk"))
    world.fill(2 * DEPTH)
    assert names_of([follower.next(Deadline(0, "")) for _ in WORKERS]) == [(0, 6), (1, 6)]
