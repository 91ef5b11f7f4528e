"""The delivery protocol with no cluster: real Links, Shard and QueueReaders, and deaths at any point."""

import collections
import functools
import threading

import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from stepstream.client.chunks import Follower, QueueReader
from stepstream.replay.link import Link
from stepstream.replay.messages import Reached, Request, Superseded, Unavailable
from stepstream.replay.settings import ShardSettings
from stepstream.replay.shard import Shard
from stepstream.waiting import Deadline
from stepstream_proto.chunk import Chunk, ResumeState
from stepstream_proto.layout import Layout
from stepstream_proto.spaces import Discrete
from stepstream_proto.spec import ArraySpec, Spec

NUMBER = ArraySpec((), np.dtype(np.int32))
LAYOUT = Layout(Spec(NUMBER, NUMBER, {}, {}, None, Discrete(2), envs=1, unroll=2))
WORKERS, DEPTH, LEASE_S = (0, 1), 3, 6


def make_chunk(worker, seq):
    """Its frames and its resume state both say which chunk it is."""
    sections = {
        name: np.zeros(s.shape, s.dtype) for name, s in (LAYOUT.fixed | LAYOUT.ends.shaped(0)).items()
    }
    LAYOUT.steps.columns.frame.read(sections)[...] = 1000 * worker + seq
    return Chunk(
        worker, seq, 0, sections, ResumeState(seq + 1, 0, 1, np.array([seq + 1], np.int64).view(np.uint8))
    )


class World:
    """Stands in for Ray: calls go straight to the current shard, and never wait."""

    def __init__(self, **options):
        self.settings = ShardSettings(0, (DEPTH,) * len(WORKERS), lease_s=LEASE_S, **options)
        self.shard = Shard(self.settings, "here")
        self.links, self.lose_answers = {}, False
        for worker in WORKERS:
            self.start_worker(worker)

    def start_worker(self, worker, known=Reached()):  # noqa: B008
        old = self.links.get(worker)
        link = self.links[worker] = Link(
            worker, self.settings, LAYOUT, 8, "here", self.call, threading.Event()
        )
        return link.resume(old.incarnation + 1 if old else 1, known)

    def restart_shard(self):
        self.shard = Shard(self.settings, "here")

    def produce(self, worker):
        link = self.links[worker]
        seq = link.progress.produced
        if link.may_start(seq, 0) and link.has_room():
            link.send(make_chunk(worker, seq))
            return True
        return False

    def settle(self):
        for link in [*self.links.values()] * 3:
            link.deliver(0)
            link.watch(0)

    def reader(self):
        return QueueReader([self], LAYOUT, lambda: 0)

    def call(self, method, *args, deadline=None):
        shard = self.shard
        if method == "watch":
            return shard.watch(*args[:3])
        if method == "follow":
            return shard.follow(args[0])
        if method == "lease":
            return shard.hear(args[0])._replace(chunks=shard.lease(args[0], from_each=args[1]))
        if method == "leave":
            shard.hear(args[0])
            return shard.leases.leave(args[0].learner)
        return getattr(shard, method)(*args)

    def attempt(self, *args, deadline=None):
        answer = self.call(*args)
        if self.lose_answers:
            raise Unavailable
        return answer


def names_of(chunks):
    for chunk in chunks:
        assert (LAYOUT.steps.columns.frame.read(chunk.sections) == 1000 * chunk.worker + chunk.seq).all()
    return [(chunk.worker, chunk.seq) for chunk in chunks]


def take(reader, from_each=False):
    try:
        return reader.next(names_of, Deadline(0, "a chunk"), from_each=from_each)
    except TimeoutError:
        return []


def assert_balanced(report):
    assert report["steps_produced"] == sum(
        report[f"steps_{part}"] for part in ("stored", "in_flight", "lost")
    )


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("stepstream.client.chunks.RETRY_S", 0)
    monkeypatch.setattr("stepstream.replay.link._NOTICE_S", 0)


@settings(max_examples=40, stateful_step_count=50, phases=[Phase.generate])
class Queue(RuleBasedStateMachine):
    """One process dies at a time. Each chunk must come out once, but for one in a dead learner's hand."""

    @initialize(shared_memory=st.booleans())
    def begin(self, shared_memory):
        self.world = World(queue=True, shared_memory=shared_memory)
        self.readers, self.in_hand = [self.world.reader(), self.world.reader()], [[], []]
        self.seen, self.excused = collections.Counter(), collections.Counter()
        self.shard_recovering = False

    @rule(worker=st.sampled_from(WORKERS))
    def produce(self, worker):
        self.world.produce(worker)

    @rule(worker=st.sampled_from(WORKERS))
    def deliver(self, worker):
        self.world.links[worker].deliver(0)

    @rule(worker=st.sampled_from(WORKERS))
    def watch(self, worker):
        self.world.links[worker].watch(0)

    @rule(learner=st.sampled_from((0, 1)), from_each=st.booleans(), lose_answer=st.booleans())
    def read(self, learner, from_each, lose_answer):
        self.world.lose_answers = lose_answer
        self.in_hand[learner] = take(self.readers[learner], from_each)
        self.seen.update(self.in_hand[learner])
        self.world.lose_answers = False

    @rule()
    def recover(self):
        for reader in self.readers:
            reader.keep_alive(Deadline(0, ""))
        self.world.settle()
        self.shard_recovering = False

    @precondition(lambda self: not self.shard_recovering)
    @rule(worker=st.sampled_from(WORKERS))
    def kill_worker(self, worker):
        seq, state = self.world.start_worker(worker)
        assert seq == 0 if state is None else state.data.view(np.int64)[0] == seq

    @precondition(lambda self: not self.shard_recovering)
    @rule()
    def kill_shard(self):
        self.world.restart_shard()
        self.shard_recovering = True
        for reader in self.readers:  # they hear of it within a second, and a restart takes longer
            reader.keep_alive(Deadline(0, ""))

    @precondition(lambda self: not self.shard_recovering)
    @rule(learner=st.sampled_from((0, 1)))
    def kill_learner(self, learner):
        self.excused.update(self.in_hand[learner])
        self.readers[learner], self.in_hand[learner] = self.world.reader(), []
        for _ in range(LEASE_S + 1):
            self.recover()
            self.world.shard.leases.tick(1)

    @invariant()
    def nothing_repeats(self):
        assert all(count <= 1 + self.excused[name] for name, count in self.seen.items())

    @invariant()
    def the_ledger_balances(self):
        assert_balanced(report := self.world.shard.report())
        assert report["steps_lost"] == 0

    def teardown(self):
        if not hasattr(self, "world"):
            return
        due = {(w, seq) for w, link in self.world.links.items() for seq in range(link.progress.produced + 2)}
        for _ in range(LEASE_S + 4 * DEPTH * len(WORKERS)):
            self.recover()
            self.world.shard.leases.tick(1)
            for i in (0, 1):
                self.produce(i)
                self.read(i, False, False)
        assert due <= set(self.seen)
        self.nothing_repeats()


TestQueue = Queue.TestCase


def fill(world, chunks=DEPTH):
    for worker in WORKERS * chunks:
        assert world.produce(worker)
        world.settle()


def test_a_full_queue_holds_workers_until_a_chunk_is_acknowledged():
    world = World(queue=True)
    fill(world)
    reader = world.reader()
    assert take(reader) == [(0, 0)]
    world.settle()
    assert not world.produce(0)
    assert take(reader) == [(1, 0)]
    world.settle()
    assert world.produce(0) and not world.produce(1)


@pytest.mark.parametrize(("acknowledge", "next_seq"), [(True, 1), (False, 0)])
def test_a_learner_that_leaves_hands_on_what_it_did_not_acknowledge(acknowledge, next_seq):
    world = World(queue=True)
    fill(world)
    reader = world.reader()
    assert take(reader, from_each=True) == [(0, 0), (1, 0)]
    reader.leave(acknowledge=acknowledge)
    assert take(world.reader(), from_each=True) == [(0, next_seq), (1, next_seq)]


def test_an_interrupt_while_a_chunk_is_rebuilt_does_not_lose_it():
    def interrupted(chunks):
        raise KeyboardInterrupt

    world = World(queue=True)
    fill(world)
    reader = world.reader()
    with pytest.raises(KeyboardInterrupt):
        reader.next(interrupted, Deadline(0, ""), from_each=True)
    assert take(reader, from_each=True) == [(0, 0), (1, 0)]


def test_an_acknowledgement_that_reaches_a_new_shard_before_the_worker_does_holds():
    world = World(queue=True)
    fill(world)
    first, second = world.reader(), world.reader()
    assert take(first, True) + take(first, True) == [(0, 0), (1, 0), (0, 1), (1, 1)]
    world.restart_shard()
    for reader in (second, first):
        reader.keep_alive(Deadline(0, ""))
    world.settle()
    assert take(second, True) == [(0, 2), (1, 2)]


def test_a_dead_workers_late_calls_are_shut_out():
    world = World(queue=True, shared_memory=False)
    dead = world.links[0]
    world.produce(0)
    world.start_worker(0)
    with pytest.raises(Superseded):
        dead.deliver(0)
    assert world.shard.report()["steps_stored"] == 0


def test_a_chunk_sent_twice_is_stored_once_and_one_out_of_order_is_refused():
    world = World(shared_memory=False)
    put = functools.partial(world.shard.put, 0, 1)
    assert put([make_chunk(0, 0).encode()] * 2, 1).head == 1
    with pytest.raises(ValueError, match=r"\(0, 2\) came where \(0, 1\) was due"):
        put([make_chunk(0, 2).encode()], 3)
    assert world.shard.report()["steps_stored"] == 2


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_dead_buffer_counts_and_logs_its_loss(shared_memory, caplog):
    world = World(shared_memory=shared_memory)
    fill(world, 5)
    world.restart_shard()
    world.settle()
    fill(world, 1)
    assert_balanced(report := world.shard.report())
    assert (report["steps_lost"], report["steps_stored"]) == (20, 4)
    assert "lost 10 steps of worker 1 (chunks 0 to 4)" in caplog.text
    assert world.shard.draw(Request(8, False, True)).granted


def test_a_double_fault_is_counted_and_names_no_chunk_twice(caplog):
    world = World(queue=True)
    fill(world)
    reader = world.reader()
    assert take(reader, True) + take(reader, True) == [(0, 0), (1, 0), (0, 1), (1, 1)]
    world.settle()
    world.restart_shard()
    reader.keep_alive(Deadline(0, ""))
    assert world.start_worker(0, world.links[0].progress) == (4, None)
    world.settle()
    assert world.produce(0)
    world.settle()
    assert take(reader, True) == [(0, 4), (1, 2)]
    assert_balanced(report := world.shard.report())
    assert report["steps_lost"] == 4
    assert "the worker and its shard both died" in caplog.text


def test_following_a_buffer_skips_to_the_newest_chunk_once_behind():
    world = World()
    follower = Follower([world], len(WORKERS), LAYOUT)
    fill(world, 1)
    assert names_of([follower.next(Deadline(0, "")) for _ in WORKERS]) == [(0, 0), (1, 0)]
    with pytest.raises(TimeoutError, match="waited 0 s for a chunk"):
        follower.next(Deadline(0, "a chunk"))
    fill(world, 2 * DEPTH)
    assert names_of([follower.next(Deadline(0, "")) for _ in WORKERS]) == [(0, 6), (1, 6)]
