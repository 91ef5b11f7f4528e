"""One seed's schedule: a random service, random events and faults, and then calm until it has recovered.

A call to a shard is a coroutine, which runs a step at a time. While its caller waits, other events happen,
among them other calls. A caller that dies or gives up leaves its call behind, to run late.
Given a folder, its workers also record there, in real journals and parts.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import random
import tempfile

import pyarrow.parquet as pq

from protocol_rig import LAYOUT, LEASE_S, PLAN
from simulation.history import History
from simulation.machine import Inbox, Tries, current
from stepstream.client.chunks import QueueReader
from stepstream.control.plan import Node
from stepstream.control.shard.servers import SERVERS
from stepstream.control.shard.shard_server import QueueClient, ShardClient
from stepstream.datasets.format.journal import Committer
from stepstream.datasets.format.manifest import PART_NAME, Built, Manifest
from stepstream.datasets.format.parts import Series
from stepstream.datasets.format.sidecar import read_sidecar
from stepstream.datasets.format.store import Store
from stepstream.datasets.write.recording_sink import RecordingSink
from stepstream.replay.delivery import ledger
from stepstream.replay.delivery.messages import Kept, Superseded
from stepstream.replay.delivery.writer import ReplayWriter
from stepstream.replay.settings import ShardSettings
from stepstream.replay.store.episodes import EpisodeCursor
from stepstream.rpc.calls import Refused, Unavailable
from stepstream.support.waiting import Expired
from stepstream_workers.loop import Clock

WORKERS = (0, 1)
_PLAN = PLAN._replace(checkpoint_dir="simulated")
_LOCKING = "save", "park"
"""Calls that hold the ring's lock, and so must run to their end."""
_EVENTS, _DEEPEST, _CALM_ROUNDS = 70, 3, 40


class _Died(BaseException):
    """Unwinds a thread whose process was killed while it waited."""


class _Call:
    def __init__(self, shard, method, *arguments):
        self.shard, self.method, self._arguments, self._coroutine = shard, method, arguments, None
        self.is_done, self.answer, self.error = False, None, None

    def step(self):
        if self.is_done:
            return
        try:
            if not self.shard.is_alive:
                raise Unavailable
            current.shard = self.shard
            self._coroutine = self._coroutine or getattr(self.shard.server, self.method)(*self._arguments)
            self._coroutine.send(None)
        except StopIteration as stop:
            self.is_done, self.answer = True, stop.value
        except (Refused, Unavailable) as error:
            self.is_done, self.error = True, error


@dataclasses.dataclass(eq=False)
class _Process:
    """A shard's, a worker's or a learner's."""

    name: str
    is_alive: bool = True
    busy: set = dataclasses.field(default_factory=set)
    """Its threads that are waiting for a call."""


class _Peer:
    def __init__(self, schedule, caller, index):
        self._schedule, self._caller, self._index = schedule, caller, index

    def send(self, method, args, kwargs, deadline):
        return lambda: self._schedule.call(self._caller, self._index, method, args)


class Schedule:
    def __init__(self, seed, trace, folder):
        current.schedule = self
        self.rng = rng = random.Random(seed)
        self.history, self.now, self.files, self.checkpoints = History(), 0.0, {}, []
        self._store, self._recorders, self._part_chunks = folder and Store(folder), [], 1 + seed % 3
        if self._store:
            built = Built(LAYOUT.spec.to_data(), "", "", {}, "cpu")
            Manifest.new("record", {}, {}, built, len(WORKERS), 1).write(self._store)
        self.seen = collections.Counter()
        """How often each thing of note came about."""
        self._trace, self._depth, self._is_calm = trace, 0, True
        self._is_queue, self._from_each = rng.random() < 0.7, rng.random() < 0.3
        self._n_learners, self._may_freeze = rng.choice((1, 2, 2)), rng.random() < 0.1
        n_shards, depth, is_shared = rng.choice((1, 1, 2)), rng.choice((1, 2, 3)), rng.random() < 0.6
        options = {"mode": "queue", "max_policy_lag": rng.choice((None, None, 0, 1))}
        if not self._is_queue:
            options = {"samples_per_insert": rng.choice((None, None, 1))}
        self._settings = [
            ShardSettings(i, (depth,) * 2, 2, n_shards, lease_s=LEASE_S, shared_memory=is_shared, **options)
            for i in range(n_shards)
        ]
        ledger.LEAST_RESERVED = rng.choice((1, 2, 4, 16))
        self._shards = [self._new_shard(i) for i in range(n_shards)]
        self._workers, self._learners = [self._new_worker(w) for w in WORKERS], []
        self._zombies, self._late, self._gone = [], [], set()
        self._parked, self._scaler = [{} for _ in range(n_shards)], _Process("the scaler")
        self._ledgers, self._reports = [None] * n_shards, [None] * n_shards
        self._numbers, self._saving, self._is_loss_exact = itertools.count(1), None, True
        self._handed, self._cursors = collections.Counter(), [EpisodeCursor()] * n_shards
        events = {
            self._supervise: rng.choice((1, 3, 6)),
            self._work: 10,
            self._learn: 7,
            self._read_episodes: 1,
            self._run_late: 1,
            self._checkpoint: rng.choice((0, 0, 4)),
            self._pass_time: 1,
            self._restart: 3,
            self._retire: rng.choice((0, 0, 2)),
            self._kill: rng.choice((0.5, 1)),
        }
        self._events, self._weights = list(events), list(itertools.accumulate(events.values()))
        self._mishaps = rng.choice((0, 0.05, 0.2))
        self._note("queue" if self._is_queue else "buffer", self._settings[0], ledger.LEAST_RESERVED)

    def run(self):
        for _ in range(self.rng.randrange(1, 4)):
            self._calm_round()
        self._is_calm, self._events_left = False, _EVENTS
        while self._events_left > 0:
            self._happen()
        self._is_calm = True
        self._note("calm")
        self._recover()
        self._check_losses()
        if self._store:
            self._check_recording()

    def patience(self, most):
        """How many more times a wait is tried."""
        return 0 if self._is_calm else self.rng.randint(0, most)

    # Calls

    def call(self, caller, index, method, arguments):
        call, rng = _Call(self._shards[index], method, *arguments), self.rng
        self._note(caller.name, "sends", method, "to", call.shard.name)
        try:
            self._wait(caller)
            while not call.is_done:
                call.step()
                if not call.is_done and (self._is_calm or rng.random() < 0.5):
                    self._supervise(index)
                    self._step_checkpoint()
                self._wait(caller)
        finally:
            if not call.is_done:
                self._late.append(call)
        self._note(caller.name, "hears", method, call.error or call.answer)
        if call.error:
            raise call.error
        return call.answer

    def _wait(self, caller, *, is_call=True):
        if self._is_calm:
            return
        if self._depth < _DEEPEST and self.rng.random() < 0.15:
            self._depth += 1
            for _ in range(self.rng.choice((1, 2, 4, 16))):
                self._happen()
            self._depth -= 1
        if not caller.is_alive:
            raise _Died
        if is_call and self.rng.random() < self._mishaps / 2:
            self._note(caller.name, "gives its call up")
            raise Unavailable

    def _on_thread(self, process, thread, work):
        if process.is_alive and thread not in process.busy:
            process.busy.add(thread)
            try:
                work()
            except Superseded:
                self._end(process)
            except (_Died, Unavailable, Expired):
                pass
            process.busy.remove(thread)

    def _happen(self):
        self._events_left -= 1
        self.now += 0.1
        self.rng.choices(self._events, cum_weights=self._weights)[0]()

    def _run_late(self):
        if self._late:
            call = self.rng.choice(self._late)
            self._note("late:", call.method, "at", call.shard.name)
            self.seen["late calls"] += call.shard.is_alive
            call.step()
            self._late = [call for call in self._late if not call.is_done]

    # The supervisor

    def _supervise(self, index=None):
        """One step of its call for a ledger, or taking the answer and making the next call."""
        index = self.rng.randrange(len(self._shards)) if index is None else index
        call = self._reports[index]
        if call is not None and call.is_done and call.answer:
            if self._is_calm or self.rng.random() >= self._mishaps:
                self._note("the supervisor has", call.answer.ledger._replace(shape=None))
                self.history.check_ledger(self._ledgers[index], call.answer.ledger)
                self._ledgers[index] = call.answer.ledger
            if not self._is_calm and self.rng.random() < 0.3:
                self._reports[index] = None
                return
        if call is None or call.is_done:
            wait_s = 0 if self._is_calm else self.rng.choice((0, 0.5))
            arguments = self._ledgers[index], tuple(self._gone), wait_s, None, Kept(dict(self._parked[index]))
            call = self._reports[index] = _Call(self._shards[index], "report", *arguments)
        call.step()

    def _retire(self):
        """Parks a worker and ends its process. It comes back like any that has died."""
        number = self.rng.choice(WORKERS)
        index = number % len(self._shards)

        def retire():
            self._parked[index][number] = self.call(self._scaler, index, "park", (number,))
            self._end(self._workers[number])
            self._gone.add(number)
            self.seen["retirements"] += 1

        self._on_thread(self._scaler, "main", retire)

    def _checkpoint(self):
        if self._saving is None or self.rng.random() < self._mishaps:
            self._late += self._saving[1] if self._saving else []
            number = next(self._numbers)
            self._saving = number, [_Call(shard, "save", number, False) for shard in self._shards]
        for _ in range(self.rng.randrange(1, 5)):
            self._step_checkpoint()

    def _step_checkpoint(self):
        for call in self._late:
            if call.method in _LOCKING:
                call.step()
        if self._saving is None:
            return
        number, calls = self._saving
        if any(call.error for call in calls):
            self._late, self._saving = self._late + calls, None
        elif all(call.is_done for call in calls):
            self._note("checkpoint", number, "is whole")
            self.checkpoints.append(number)
            self._saving = None
            # It holds steps that a shard which has restarted meanwhile has counted as lost.
            self._is_loss_exact &= all(call.shard in self._shards for call in calls)
        else:
            for call in calls:
                call.step()

    # Workers

    def _work(self):
        worker = self.rng.choice(self._workers + self._zombies)
        for act in self.rng.sample((self._produce, self._produce, self._deliver, self._watch), 3):
            act(worker)

    def _produce(self, worker):
        def resume():
            start = next(worker.sink.starts())
            worker.has_started, worker.state = True, start.state
            assert start.state is None or start.state.seq == start.seq
            self.seen["resumed" if start.state else "fresh starts after a gap"] += start.seq > 0

        writer = worker.writer
        if self._is_calm or self.rng.random() < 0.5:
            worker.inbox.read()
        if not worker.has_started:
            self._on_thread(worker, "main", resume)
        elif worker.is_alive and writer.may_start(writer.produced, 0) and writer.has_room():
            memory = writer._ring and writer._ring.memory
            if not (memory and memory.is_locked and memory.owner.is_alive):
                self._note(worker.name, "makes", writer.produced)
                chunk = self.history.make(worker.number, writer.produced, worker.state)
                worker.state = chunk.resume
                self._on_thread(worker, "main", lambda: worker.sink.send(chunk))

    def _deliver(self, worker):
        self._on_thread(worker, "deliver", lambda: worker.writer.deliver(0))

    def _watch(self, worker):
        self._on_thread(worker, "watch", lambda: worker.writer.watch(0.5 * worker.writer._is_joined))

    # Learners

    def _learn(self):
        if not self._is_queue:
            self._sample()
        elif self._learners:
            learner, act = self.rng.choice(self._learners), self.rng.random()
            if act < 0.7:
                self._take(learner, self._from_each)
            elif act < 0.8 and self._from_each:
                self._on_thread(learner, "ahead", lambda: learner.reader.peek(WORKERS, Tries()))
            elif act < 0.96:
                self._keep_alive(learner)
            else:
                self._leave(learner, acknowledge=act < 0.99)

    def _read_episodes(self):
        index = self.rng.randrange(len(self._shards))
        (call := _Call(self._shards[index], "episodes", self._cursors[index])).step()
        if call.answer:
            self._cursors[index], episodes = call.answer
            self.history.read_episodes(episodes)

    def _sample(self):
        for shard in self._shards:
            _Call(shard, "charge", 2, 0).step()

    def _take(self, learner, from_each):
        def build(chunks):
            self._wait(learner, is_call=False)  # they may be views of a ring
            return [*map(self.history.name, chunks)]

        def take():
            self.history.half_acknowledged |= learner.hand
            learner.asked_past, learner.hand = learner.asked_past | learner.hand, set()
            names = learner.reader.next(build, Tries(), workers=WORKERS if from_each else None)
            self._note(learner.name, "gets", names)
            self._acknowledge(learner)
            if not learner.has_expired:
                others = [other for other in self._learners if other.is_alive and not other.has_expired]
                self.history.hand_out(names, set().union(*(o.hand | o.asked_past for o in others)))
            learner.hand = set(names)
            self._handed.update(worker for worker, _ in names)

        self._on_thread(learner, "main", take)

    def _keep_alive(self, learner):
        for index in range(len(self._shards)):
            renew = functools.partial(learner.reader.keep_alive, index, Tries())
            self._on_thread(learner, f"keep alive {index}", renew)

    def _leave(self, learner, acknowledge):
        def leave():
            self._note(learner.name, "leaves, acknowledge =", acknowledge)
            learner.asked_past, learner.hand = (
                learner.asked_past | (learner.hand if acknowledge else set()),
                set(),
            )
            self.history.half_acknowledged |= learner.asked_past
            try:
                learner.reader.leave(acknowledge=acknowledge)
                self._acknowledge(learner)
                learner.acknowledged.clear()  # none may now count as lost
            finally:
                self._end(learner)

        self._on_thread(learner, "main", leave)

    def _acknowledge(self, learner):
        if not learner.has_expired:
            self.history.acknowledged |= learner.asked_past
            learner.acknowledged |= learner.asked_past
        learner.asked_past = set()

    def _pass_time(self):
        """Only where learners may freeze does it pass so fast that a live one's lease runs out."""
        seconds = LEASE_S * 0.6
        for shard in self._shards:
            if self._is_queue and shard.is_alive and (queue := shard.server._shard):
                known = queue.leases._learners
                overdue = [
                    learner
                    for learner in self._learners
                    if learner.is_alive and getattr(known.get(learner.reader._name), "silent_s", 0) > 0
                ]
                if overdue and (self._is_calm or not self._may_freeze):
                    continue
                for learner in overdue:
                    learner.has_expired = True
                    self._forget(learner)
                self._note(seconds, "s pass at", shard.name)
                queue.tick(seconds)

    # Deaths and restarts

    def _kill(self):
        rng = self.rng
        for process in (*self._shards, *self._workers, *self._learners):
            if process.is_alive and rng.random() < 0.4:
                if process in self._workers and process.node == "far" and rng.random() < 0.6:
                    self._note(process.name, "is given up for dead, but lives")
                    self._zombies.append(process)
                    self._workers[process.number] = self._new_worker(process.number)
                else:
                    self._end(process)
                if hasattr(process, "writer") and rng.random() < 0.3:
                    self._gone.add(process.number)
        if rng.random() < 0.5:
            self._restart()

    def _end(self, process):
        self._note(process.name, "ends")
        process.is_alive = False
        if process in self._learners:
            self._forget(process)

    def _forget(self, learner):
        for worker, seq in learner.acknowledged:
            account = self._ledgers[worker % len(self._shards)].accounts[worker]
            if seq >= account.floor and seq not in account.acked:
                self.history.unrecorded.add((worker, seq))

    def _restart(self):
        def is_due(process):
            return not process.is_alive and (self._is_calm or self.rng.random() < 0.7)

        self._shards = [self._new_shard(i) if is_due(s) else s for i, s in enumerate(self._shards)]
        for number, worker in enumerate(self._workers):
            if is_due(worker):
                self._workers[number] = self._new_worker(number)
            elif worker.is_alive:
                self._gone.discard(number)
        self._learners = [learner for learner in self._learners if learner.is_alive]
        if self._is_queue and len(self._learners) < self._n_learners and is_due(_Process("", False)):
            self._learners.append(self._new_learner())

    def _new_process(self, kind):
        self.seen[kind] += 1
        return _Process(f"{kind}.{self.seen[kind]}")

    def _new_shard(self, index):
        shard, server = self._new_process(f"shard {index}"), SERVERS["queue" if self._is_queue else "buffer"]
        shard.server = server(_PLAN, self._settings[index], Node("near", ""))
        shard.intact = set()  # the chunks that it has taken, or that its checkpoint had
        return shard

    def _new_worker(self, number):
        worker, index = self._new_process(f"worker {number}"), number % len(self._settings)
        worker.number, worker.has_started, worker.node = (
            number,
            False,
            self.rng.choice(("near", "near", "far")),
        )
        client = ShardClient(_Peer(self, worker, index), retries=False)
        settings = self._settings[index]
        worker.inbox = Inbox(is_open=settings.shared_memory and worker.node == "near")
        worker.writer = ReplayWriter(number, settings, LAYOUT, 8, worker.node, client, worker.inbox)
        worker.sink = worker.writer
        if self._store:
            series = Series(self._store, LAYOUT, number, len(WORKERS), "cpu")
            worker.sink = RecordingSink(
                worker.writer, series, self._part_chunks * LAYOUT.spec.unroll, Clock()
            )
            self._recorders.append(worker.sink)
        return worker

    def _new_learner(self):
        learner = self._new_process("learner")
        clients = [QueueClient(_Peer(self, learner, index)) for index in range(len(self._shards))]
        learner.reader = QueueReader(clients, LAYOUT, lambda: 0, self.rng.choice(("near", "far")))
        learner.has_expired = False
        learner.hand, learner.asked_past, learner.acknowledged = set(), set(), set()
        return learner

    # The end

    def _calm_round(self, *, producing=True):
        self._restart()
        self._step_checkpoint()
        for index in range(len(self._shards)):
            self._supervise(index)
        for worker in self._workers:
            if producing or not worker.has_started:
                self._produce(worker)
            self._deliver(worker)
            self._watch(worker)
        for learner in self._learners:
            self._take(learner, self._from_each and producing)
            self._keep_alive(learner)
        if not self._is_queue:
            self._sample()
        self._pass_time()

    def _recover(self):
        """Until a new chunk of every worker has come through."""
        self._late = [call for call in self._late if call.method in _LOCKING]
        self._gone.clear()

        def progress(worker):
            if self._is_queue:
                return self._handed[worker]
            return sum(w == worker for w, _ in self._shards[worker % len(self._shards)].intact)

        self._calm_round()
        wanted = [progress(worker) + 1 for worker in WORKERS]
        self._until(lambda: all(progress(worker) >= wanted[worker] for worker in WORKERS), producing=True)

    def _check_losses(self):
        def account(worker):
            return self._ledgers[worker % len(self._shards)].accounts[worker]

        def is_drained(worker):
            found = account(worker.number)
            is_done = found.floor == found.head or not self._is_queue
            is_joined = found.incarnation == worker.writer.credit.account.incarnation
            return is_done and is_joined and found.head == worker.writer.produced

        self._calm_round(producing=False)
        self._until(lambda: all(map(is_drained, self._workers)), producing=False)
        history = self.history
        for worker in WORKERS:
            if self._is_queue:
                # What a live learner has asked past is acknowledged, though no more came.
                asked_past = [each.asked_past for each in self._learners if not each.has_expired]
                surely = history.acknowledged.union(*asked_past) - history.unrecorded
                perhaps = history.half_acknowledged
            else:
                perhaps = self._shards[worker % len(self._shards)].intact
                surely = perhaps if self._is_loss_exact else ()
            history.check_loss(worker, account(worker), surely, perhaps)
            self.seen["losses"] += account(worker).lost > 0
        self.seen["checkpoints"] += len(self.checkpoints)

    def _check_recording(self):
        for worker in WORKERS:
            Committer(self._store, worker).commit_all()
        chunks, gaps = [], set()
        for name in filter(PART_NAME.fullmatch, self._store.names()):
            part = read_sidecar(self._store, name).part
            marks = (
                pq.ParquetFile(self._store.path(name)).read(["obs"])["obs"].to_pylist()[:: LAYOUT.spec.unroll]
            )
            chunks += [((part.worker, seq), mark) for seq, mark in enumerate(marks, part.seq)]
            gaps |= {(part.worker, part.seq)} if part.gap else set()
        self.history.check_recording(chunks, gaps)
        self.seen["gaps in a recording"] += len(gaps)

    def close(self):
        for sink in self._recorders:
            sink.close()

    def _until(self, condition, producing):
        for _ in range(_CALM_ROUNDS):
            if condition():
                return
            self._calm_round(producing=producing)
        raise AssertionError(f"no progress once faults had stopped: {self._ledgers}")

    def _note(self, *words):
        if self._trace:
            self._trace(" " * 4 * self._depth, *words)


def run(seed, trace=None, records=False):
    """Call it inside `simulated()`. Returns how often each thing of note came about."""
    try:
        with (
            tempfile.TemporaryDirectory() if records else contextlib.nullcontext() as folder,
            contextlib.closing(Schedule(seed, trace, folder)) as schedule,
        ):
            schedule.run()
    except Exception as error:
        error.add_note(f"to replay it: cd tests && python -m simulation {seed}" + " --record" * records)
        raise
    return schedule.seen
