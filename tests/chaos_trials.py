"""A queue, a buffer and a collection under faults, each with the checks of what came out of it.

A trial has `pids()`, `saving()`, `recover()` and, last, `judge()`. It counts what it finds in `verdict`.
"""

import collections
import concurrent.futures
import contextlib
import signal
import tempfile
import threading
from pathlib import Path
from unittest import mock

import chaos_processes
import probe
import stepstream
from chaos_faults import RECOVERY_S, actors, wait_for
from chaos_processes import Learner, Seen, noted
from stepstream.checkpoints.folder import Checkpoints, read_file
from stepstream.runtime.ray import launch
from stepstream_proto.chunk import Chunk
from stepstream_proto.layout import Layout
from stepstream_proto.stacks import step_batch

FAILURES = ("wrong", "repeated", "reused", "unrecorded", "miscounted", "totals_fell")
"""The first five are in steps. `miscounted` is any error in `steps_lost` beyond those that the ledger
allows, which count as `overcounted`. Of the true gap, `lost`, the part that no worker began is `unmade`."""
_WORKERS, _CHUNK = 3, 4 * 8
_DEPTH = 4
"""Chunks in each worker's queue."""
_SLOTS = 1 << 14
"""Chunks in each worker's part of a buffer, which must never be full: then all that it lacks is lost."""
_LAG = 1 << 20
"""It holds no worker back, but with any `max_policy_lag` weights are posted to workers' inboxes."""
_TOTALS = ("steps_produced", "steps_stored", "steps_lost", "steps_sampled", "episodes", "checkpoints")


class _Trial(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.verdict = collections.Counter(dict.fromkeys(("checked", *FAILURES), 0))
        self._threads = concurrent.futures.ThreadPoolExecutor()
        self._is_over = threading.Event()
        self.callback(self._is_over.set)

    def _config(self, stall_s, lag=None, **sections):
        return probe.config(
            policy={"id": chaos_processes.POLICY, "kwargs": {"folder": str(self.folder)}},
            workers={"count": _WORKERS, "stall_s": stall_s, "max_restarts": 10, "max_policy_lag": lag},
            frame_stack={"n_frames": 3},
            **sections,
        )


class _ServiceTrial(_Trial):
    """Learners in processes of their own follow its steps, and a thread watches its totals."""

    _recording = None

    def start(self, n_learners, address, stall_s, replay, lag=None):
        checkpoint = {"dir": str(self.folder / "saved"), "every_s": 20}
        self._recording = str(self.folder / "recorded") if replay.pop("records", False) else None
        sections = {
            "checkpoint": checkpoint,
            "record": self._recording,
            "dataset": {"part_steps": 2 * _CHUNK},
        }
        config = self._config(stall_s, lag, replay={"shards": 2} | replay, **sections)
        self.run = self.enter_context(stepstream.start(config, address=address))
        self._checkpoints, self._version = Checkpoints(checkpoint["dir"]), 0
        self._learners, self._live, self._saves = [], [None] * n_learners, []
        self._stats = self.run.stats()
        self.callback(self._stop_learners)
        self._watching = self._threads.submit(self._watch_totals)
        self.recover()
        return self

    def pids(self):
        stats = self._stats
        return {
            ("coordinator", 0): stats.coordinator_pid,
            **{("worker", worker.index): worker.pid for worker in stats.workers},
            **{("shard", shard.index): shard.pid for shard in stats.shards},
            **{("learner", index): learner.process.pid for index, learner in enumerate(self._live)},
        }

    @contextlib.contextmanager
    def saving(self):
        """Its block runs once a shard has begun to write. The checkpoint may fail, but must not hang."""
        newest = max(self._checkpoints.numbers(), default=0)
        self._saves.append(self._threads.submit(self.run.checkpoint, RECOVERY_S))
        wait_for(lambda: max(self._checkpoints.numbers(), default=0) > newest, "a checkpoint to begin", 0.001)
        yield

    @contextlib.contextmanager
    def scaling(self, workers):
        """Its block runs while the service goes to that many workers."""
        scaled = self._threads.submit(self.run.scale, workers, RECOVERY_S)
        yield
        scaled.result()

    def recover(self):
        """Waits until new weights have come back from every worker, and all before them is settled."""
        before, n_learners = self._stats, len(self._learners)
        assert self.run.params()["version"] == self._version, "the latest weights were lost"
        self._version += 1
        assert self.run.publish(probe.weights(self._version)) == self._version
        self._settled = wait_for(self._flow, "steps to flow again")
        while self._saves:
            with contextlib.suppress(stepstream.ServiceError):
                self._saves.pop().result()
        self._stats = self.run.stats()
        if self._stats.steps_lost > before.steps_lost:
            assert _restarts(self._stats.shards) > _restarts(before.shards), "a loss, though no shard died"
        self._count_losses(before, has_learner_died=len(self._learners) > n_learners)

    def _flow(self):
        """Each worker's first seq under the newest weights, once a queue's length of chunks has followed."""
        if self._watching.done():
            self._watching.result()
        for index, learner in enumerate(self._live):
            if learner is None or learner.process.poll() is not None:
                assert learner is None or learner.process.poll() == -signal.SIGKILL, "a learner failed"
                self._live[index] = Learner(self.run, self.folder / f"learner-{len(self._learners)}")
                self._learners.append(self._live[index])
        for learner in self._learners:
            learner.catch_up()
        newest = [chunk for chunk in self._seen() if chunk.version == self._version]
        seqs = [sorted({chunk.seq for chunk in newest if chunk.worker == w}) for w in range(_WORKERS)]
        is_flowing = all(len(each) > _DEPTH for each in seqs) and all(each.chunks for each in self._live)
        return is_flowing and [each[-_DEPTH - 1] for each in seqs]

    def _seen(self):
        return [chunk for learner in self._learners for chunk in learner.chunks]

    def _watch_totals(self):
        before = self._stats
        while not self._is_over.wait(0.5):
            stats = self.run.stats(RECOVERY_S)
            fell = [name for name in _TOTALS if getattr(stats, name) < getattr(before, name)]
            self.verdict["totals_fell"] += len(fell)
            in_flight = stats.steps_produced - stats.steps_stored - stats.steps_lost
            self.verdict["miscounted"] += abs(in_flight - max(0, stats.steps_in_flight))
            for name in fell:
                print(f"  {name} fell from {getattr(before, name)} to {getattr(stats, name)}")
            before = stats

    def _stop_learners(self):
        self._is_over.set()
        for learner in self._learners:
            learner.process.kill()
            learner.process.wait()
            learner.catch_up()

    def _note_gap(self, gap):
        unmade = gap - noted(self.folder, "begun")
        self.verdict["lost"], self.verdict["unmade"] = _CHUNK * len(gap), _CHUNK * len(unmade)

    def _recorded(self):
        """The chunks of its recording, once the service has ended."""
        self.run.close()
        dataset = stepstream.open_dataset(self._recording)
        dataset.verify()
        return [Seen.of(batch) for batch in dataset.steps()]

    def _check(self, chunks):
        """Returns the oracle. Lanes may start afresh only after a gap. A recording has each chunk once."""
        if self._recording:
            recorded = self._recorded()
            self.verdict["unrecorded"] += _CHUNK * len(set(chunks) - set(recorded))
            self.verdict["repeated"] += _CHUNK * (len(recorded) - len({chunk.digest for chunk in recorded}))
            chunks = chunks + recorded
        oracle, names = probe.Oracle.of(self.run.config), {chunk[:2] for chunk in chunks}
        for worker, seq in noted(self.folder, "fresh"):
            oracle.restart(worker, seq)
            self.verdict["wrong"] += _CHUNK * ({(worker, seq - 1), (worker, seq)} <= names)
        self.verdict["checked"] += _CHUNK * len(chunks)
        self.verdict["reused"] += _CHUNK * (len(set(chunks)) - len(names))
        for chunk in set(chunks):
            want = oracle.step_batch(*chunk[:3])
            want = want if self.run.spec.state_period else want._replace(first_state=None)
            self.verdict["wrong"] += _CHUNK * (Seen.of(want) != chunk)
        return oracle


class QueueTrial(_ServiceTrial):
    def start(self, address=None, stall_s=6, has_relays=False, **replay):
        if has_relays:
            self.enter_context(mock.patch.object(launch, "MOST_DIRECT", 0))
        replay |= {"mode": "queue", "lease_s": 4, "capacity": _WORKERS * _DEPTH * _CHUNK}
        return super().start(2, address, stall_s, replay, _LAG)

    def _count_losses(self, before, has_learner_died):
        """The true gap is the chunks that no learner has logged."""
        names, lost_before = {chunk[:2] for chunk in self._seen()}, self.verdict["lost"]
        self._note_gap({(w, seq) for w, stop in enumerate(self._settled) for seq in range(stop)} - names)
        lost = self.verdict["lost"] - lost_before
        error = self._stats.steps_lost - before.steps_lost - lost
        if lost:
            assert _restarts(self._stats.workers) > _restarts(before.workers), "a loss, though no worker died"
        self.verdict["overcounted" if error > 0 and lost and has_learner_died else "miscounted"] += abs(error)

    def judge(self):
        self._stop_learners()
        self._watching.result()
        self._check(self._seen())
        times = collections.Counter(chunk[:2] for chunk in self._seen())
        in_hand = collections.Counter(each.chunks[-1][:2] for each in self._learners if each.chunks)
        self.verdict["repeated"] += _CHUNK * sum(max(0, n - 1 - in_hand[name]) for name, n in times.items())


class BufferTrial(_ServiceTrial):
    def start(self, address=None, stall_s=6, **replay):
        replay |= {"capacity": _WORKERS * _SLOTS * _CHUNK, "min_size": _CHUNK}
        self._error = 0
        return super().start(1, address, stall_s, replay)

    def _count_losses(self, before, has_learner_died):
        """The true gap is the chunks that a checkpoint lacks, below the last that it has."""
        number = int(self.run.checkpoint(RECOVERY_S).name.removeprefix("ckpt-"))
        shards = [read_file(self._checkpoints.shard_file(number, i)) for i in range(len(before.shards))]
        self._held = [entry["chunks"] for shard in shards for entry in shard["workers"]]
        assert all(len(chunks) < _SLOTS for chunks in self._held), "the trial has run too long"
        names = {(chunk["worker"], chunk["seq"]) for chunks in self._held for chunk in chunks}
        self._note_gap({(w, seq) for w, stop in dict(sorted(names)).items() for seq in range(stop)} - names)
        error = self._stats.steps_lost - self.verdict["lost"] - self._error
        self._error += error
        # A checkpoint that ends after its shard has died brings steps back, if the shard dies again.
        deaths = [
            now.restarts - then.restarts for now, then in zip(self._stats.shards, before.shards, strict=True)
        ]
        self.verdict["overcounted" if error > 0 and max(deaths) > 1 else "miscounted"] += abs(error)

    def judge(self):
        self._stop_learners()
        self._watching.result()
        layout, gamma = Layout(self.run.spec), self.run.config.replay.gamma
        held = [Chunk.from_fields(fields, layout) for chunks in self._held for fields in chunks]
        chunks = self._seen() + [Seen.of(step_batch(chunk, layout, gamma)) for chunk in held]
        oracle, versions = self._check(chunks), {chunk[:2]: chunk.version for chunk in chunks}
        for learner in self._learners:
            self.verdict["repeated"] += _CHUNK * (len(learner.chunks) - len(set(learner.chunks)))
        for batch in (batch for learner in self._learners for batch in learner.samples):
            self.verdict["checked"] += len(batch.key)
            try:
                oracle.check(batch)
            except AssertionError as error:
                print(" ", error)
                self.verdict["wrong"] += len(batch.key)
            for worker, _, t, version in zip(*oracle.locate(batch.key), batch.policy_version, strict=True):
                self.verdict["reused"] += int(versions.setdefault((worker, t // 8), version) != version)


class CollectTrial(_Trial):
    """A collection without end, which is interrupted after the last fault and then resumed to an end."""

    class _Interrupt(Exception):
        pass

    def start(self, stall_s=6):
        self._settings = self._config(stall_s, dataset={"part_steps": 4 * _CHUNK})
        self._out, self._progress, self._files = self.folder / "data", None, set()
        self._collecting = self._threads.submit(self._collect, "1e9", self._hear)
        self.callback(self._interrupt)
        self.recover()
        return self

    def pids(self):
        workers = {("worker", index): pid for index, pid in enumerate(self._progress.pids)}
        return workers | {("coordinator", 0): actors("coordinator").pop().pid}

    @contextlib.contextmanager
    def saving(self):
        wait_for(lambda: any(self._out.glob("_draft*")), "a part to be written", 0.001)
        yield

    def recover(self):
        """Waits until every worker has written more parts, and the driver has heard from each process."""

        def is_flowing():
            if self._collecting.done():
                self._collecting.result()
            files = set(self._out.glob("part-*.parquet"))
            self.verdict["totals_fell"] += len(self._files - files)
            self._files = files
            is_heard = self._progress and set(self._progress.pids) == {p.pid for p in actors("worker")}
            return is_heard and all(now > then + 1 for now, then in zip(self._parts(), before, strict=True))

        before, self._progress = self._parts(), None
        wait_for(is_flowing, "parts to be written again", 0.2)

    def judge(self):
        self._interrupt()
        chunks = 4 * max(self._parts()) + 1
        self._collect(_WORKERS * chunks * _CHUNK, False)
        dataset, oracle = stepstream.open_dataset(self._out), probe.Oracle(n_frames=3)
        dataset.verify()
        times = collections.Counter()
        for batch in dataset.steps():
            times[batch.worker, batch.seq] += 1
            try:
                oracle.check(batch)
            except AssertionError as error:
                print(" ", error)
                self.verdict["wrong"] += _CHUNK
        self.verdict["checked"] += _CHUNK * times.total()
        self.verdict["repeated"] += _CHUNK * (times.total() - len(times))
        self.verdict["miscounted"] += _CHUNK * (_WORKERS * chunks - len(times))

    def _parts(self):
        return [len([*self._out.glob(f"part-{worker:05}-*.parquet")]) for worker in range(_WORKERS)]

    def _collect(self, steps, progress):
        stepstream.collect(self._settings, steps, self._out, resume=True, progress=progress)

    def _hear(self, progress):
        self._progress = progress
        if self._is_over.is_set():
            raise self._Interrupt

    def _interrupt(self):
        self._is_over.set()
        with contextlib.suppress(self._Interrupt):
            self._collecting.result(RECOVERY_S)


def _restarts(processes):
    return sum(process.restarts for process in processes)
