"""Real shard servers, writers and readers with no cluster: a call runs at once, and never waits."""

import numpy as np

from stepstream.client.chunks import QueueReader
from stepstream.config import load_config
from stepstream.control.plan import Node, Plan
from stepstream.control.shard.servers import SERVERS
from stepstream.control.shard.shard_server import QueueClient, ShardClient
from stepstream.replay.delivery.writer import ReplayWriter
from stepstream.replay.settings import ShardSettings
from stepstream.rpc.inbox import Inbox
from stepstream.support.waiting import Deadline
from stepstream_proto.chunk import Chunk, ResumeState
from stepstream_proto.layout import Layout
from stepstream_proto.spaces import Discrete
from stepstream_proto.spec import ArraySpec, Spec

NUMBER = ArraySpec((), np.dtype(np.int32))
LAYOUT = Layout(Spec(NUMBER, NUMBER, {}, {}, None, Discrete(2), envs=1, unroll=2))
WORKERS, DEPTH, LEASE_S = (0, 1), 3, 6
PLAN = Plan.of(load_config({"name": "test"}))


def record(shard):
    """What the supervisor does for a shard."""
    shard.record(shard.ledger())


def join(shard, worker, shape):
    incarnation = shard.resume(worker, shape)
    record(shard)
    return shard.welcome(worker, incarnation)


def make_chunk(worker, seq):
    """Its frames and its resume state both say which chunk it is."""
    shapes = LAYOUT.fixed | LAYOUT.ends.shaped(0)
    sections = {name: np.zeros(s.shape, s.dtype) for name, s in shapes.items()}
    LAYOUT.steps.columns.frame.read(sections)[...] = 1000 * worker + seq
    state = ResumeState(seq + 1, 0, 1, np.array([seq + 1], np.int64).view(np.uint8))
    return Chunk(worker, seq, 0, sections, state)


def names_of(chunks):
    for chunk in chunks:
        assert (LAYOUT.steps.columns.frame.read(chunk.sections) == 1000 * chunk.worker + chunk.seq).all()
    return [(chunk.worker, chunk.seq) for chunk in chunks]


def take(reader, from_each=False):
    try:
        return reader.next(names_of, Deadline(0, "a chunk"), workers=WORKERS if from_each else None)
    except TimeoutError:
        return []


class World:
    """One shard and its workers. It is the Peer of that shard, and stands in for the supervisor.

    Wherever the server would wait, the supervisor records a ledger instead.
    """

    def __init__(self, mode, monkeypatch, **options):
        self.mode = mode
        self.settings = ShardSettings(0, (DEPTH,) * len(WORKERS), 2, mode=mode, lease_s=LEASE_S, **options)
        self.ledger, self.writers, self.gone, self.after_call = None, {}, (), lambda: None
        monkeypatch.setattr("stepstream.support.waiting.Changes.until", self._until)
        monkeypatch.setattr("stepstream.client.chunks.RETRY_S", 0)
        self._is_supervising, self.inboxes = False, {}
        self.restart_shard()
        for worker in WORKERS:
            self.start_worker(worker)

    @property
    def shard(self):
        return self.server.shard

    def restart_shard(self):
        self.server = SERVERS[self.mode](PLAN, self.settings, Node("here", ""))
        self.supervise()

    def supervise(self):
        self._is_supervising = True
        for _ in range(2):
            self.ledger = _run(self.server.report(self.ledger, self.gone, 0)).ledger
        self._is_supervising = False
        return self.ledger

    def total(self, name):
        return sum(getattr(account, name) for account in self.supervise().accounts.values())

    def start_worker(self, worker):
        client = ShardClient(self, retries=False)
        self.inboxes[worker] = Inbox(is_open=self.settings.shared_memory)
        writer = ReplayWriter(worker, self.settings, LAYOUT, 8, "here", client, self.inboxes[worker])
        start = next(writer.starts())
        self.writers[worker] = writer
        return start

    def produce(self, worker):
        writer = self.writers[worker]
        if writer.may_start(writer.produced, 0) and writer.has_room():
            writer.send(make_chunk(worker, writer.produced))
            return True
        return False

    def settle(self):
        for writer in [*self.writers.values()] * 3:
            writer.deliver(0)
            self.supervise()
            writer.watch(0)

    def fill(self, chunks=DEPTH):
        for worker in WORKERS * chunks:
            assert self.produce(worker)
            self.settle()

    def reader(self):
        return QueueReader([QueueClient(self)], LAYOUT, lambda: 0, "here")

    def send(self, method, args, kwargs, deadline):
        answer = _run(getattr(self.server, method)(*args, **kwargs))
        self.after_call()
        return lambda: answer

    async def _until(self, attempt, wait_s, done=bool):
        if not done(result := attempt()) and not self._is_supervising:
            self.supervise()
            result = attempt()
        return result


def _run(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("the call waited")
