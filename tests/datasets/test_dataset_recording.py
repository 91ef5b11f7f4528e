"""A recording holds each chunk that replay was sent, through deaths, losses and resumes."""

import contextlib
import itertools
import json
import pickle
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from making import PLAIN, counting_episodes, files, flip_byte, joined, keys

import probe
from goals import check_goals
from probe import assert_same
from probe_chunks import Chunks
from stepstream import ConfigError, open_dataset, start, write_dataset
from stepstream.config import load_config
from stepstream.datasets import DatasetError
from stepstream.datasets.format import journal
from stepstream.datasets.format.manifest import Built
from stepstream.datasets.format.parts import Series
from stepstream.datasets.format.store import Store
from stepstream.datasets.read.prefill import prefill_chunks
from stepstream.datasets.write import recording
from stepstream.datasets.write.recording_sink import RecordingSink
from stepstream.errors import WriteFailed
from stepstream_proto import tree
from stepstream_proto.layout import Layout
from stepstream_proto.roles import Start
from stepstream_proto.stacks import step_batch
from stepstream_workers.loop import Clock

HERE = Path(__file__).parent
SHAPE = {"n_frames": 2, "max_steps": 30, "longest": 40}


class Replay:
    """A sink that carries on at `start`, and logs the seq and version of the chunks before `stop`."""

    def __init__(self, start, stop, given):
        self.start, self.stop, self.given, self.delivered = start, stop, given, start.seq

    def starts(self):
        yield self.start

    def send(self, chunk):
        if chunk.seq < self.stop:
            self.given.append((chunk.seq, chunk.policy_version))
            self.delivered = chunk.seq + 1


def config_with(seed):
    return load_config(PLAIN, {"dataset.part_steps": 96, "seed": seed}, replay=False)


class Service:
    """One worker, in parts of 3 chunks. Each of its processes acts with another version of the weights."""

    def __init__(self, folder):
        self.folder, self.chunks, self.given, self.versions = (
            folder,
            Chunks(state_period=3, **SHAPE),
            [],
            itertools.count(),
        )

    @contextlib.contextmanager
    def running(self, resume=False, settings=None):
        with recording.recording(self.folder, config_with(seed=0), settings or {}, resume=resume) as setup:
            recording.join(Store(self.folder), setup, Built(self.chunks.spec.to_data(), "", "", {}, "cpu"), 1)
            yield self

    def work(self, seq, n, *, fresh=False, unsent=0, clock=None, versions=None):
        """A process that makes `n` chunks and dies. Replay does not get the last `unsent`.

        `versions` gives each chunk's weights, in place of the process's own.
        """
        version, state = (
            next(self.versions),
            None if fresh or not seq else self.chunks.make(0, seq - 1).resume,
        )
        if fresh:
            self.chunks.oracle.restart(0, seq)
        replay = Replay(Start(seq, state), seq + n - unsent, self.given)
        series = Series(Store(self.folder), Layout(self.chunks.spec), 0, 1, "cpu")
        sink = RecordingSink(replay, series, 96, clock or Clock())
        with contextlib.closing(sink):
            next(sink.starts())
            for each in range(seq, seq + n):
                sink.send(self.chunks.make(0, each, versions[each - seq] if versions else version))
        return seq + n - unsent

    def journals(self):
        return sorted(self.folder.glob("_journal-*"))


def check_readers(data, oracle, stretches):
    """Each reader is exact, and stays within the `stretches` of chunks."""
    stop_of = {seq: seqs.stop * 8 for seqs in stretches for seq in seqs}
    assert [batch.seq for batch in data.steps()] == list(stop_of)
    for batch in data.steps():
        oracle.check(batch)
    goals = joined(data.goal_batches(64, 1, n_step=5, buffer_bytes=20_000))
    t = oracle.locate(goals.transitions.key)[2]
    stops = np.array([stop_of[seq] for seq in t // 8])
    check_goals(oracle, goals, stops)
    for steps in np.unique(room := np.minimum(stops - t, 5)).tolist():
        oracle.check_transitions(
            tree.map_leaves(lambda leaf, own=room == steps: leaf[own], goals.transitions), steps
        )
    assert len(set(keys(goals.transitions))) == len(data) == 32 * len(stop_of)
    for episode in data.episodes():
        t = episode.t + np.arange(len(episode.reward))
        assert stop_of[t[0] // 8] > t[-1] and (episode.extras["count"] == t - t[0]).all()


@settings(max_examples=10)
@given(
    lives=st.lists(
        st.tuples(st.integers(1, 7), st.sampled_from(["killed", "unsent", "lost"])), min_size=1, max_size=4
    )
)
def test_it_has_what_replay_was_sent_under_the_same_keys(tmp_path_factory, lives):
    seq, fresh, stretches = 0, False, [range(0)]
    with Service(tmp_path_factory.mktemp("record")).running() as service:
        for n, death in [*lives, (1, "killed")]:
            if fresh:
                stretches.append(range(seq := seq + 2, seq))
            seq = service.work(seq, n, fresh=fresh, unsent=(n + 1) // 2 if death == "unsent" and n > 1 else 0)
            stretches[-1], fresh = range(stretches[-1].start, seq), death == "lost"
    data = open_dataset(service.folder)
    data.verify()
    assert data.complete and not list(service.folder.glob("_[dj]*"))
    assert [(batch.seq, batch.policy_version) for batch in data.steps()] == service.given
    check_readers(data, service.chunks.oracle, stretches)
    service.chunks.oracle.check(joined(data.sequences(16, 5, 3)))


@pytest.mark.parametrize("damage", [lambda data: data[:-100], lambda data: data[:-200] + bytes(200)])
def test_a_journal_that_lost_its_end_leaves_a_counted_gap(tmp_path, command, caplog, damage):
    with Service(tmp_path).running() as service:
        service.work(0, 5)
        (last,) = service.journals()
        last.write_bytes(damage(last.read_bytes()))
        service.work(5, 4)
    assert "lacks 32 steps of worker 0" in caplog.text
    summary = json.loads(command("inspect", tmp_path, "--json")[1])
    assert (summary["gaps"], summary["steps_lost"], summary["verified"]) == (1, 32, True)
    check_readers(open_dataset(tmp_path), service.chunks.oracle, [range(4), range(5, 9)])

    # A deeper stack would need frames from inside the gap, so its first steps after that are left out.
    deeper, deep = open_dataset(tmp_path, n_frames=5), Chunks(**SHAPE | {"n_frames": 5})
    every = joined(deeper.batches(50))
    at = deep.oracle.locate(every.key)
    assert sorted(set(at[2].tolist())) == [*range(32), *range(43, 72)] and len(deeper) == len(at[2])
    assert_same(every.obs, deep.oracle.obs(*at))
    assert [batch.seq for batch in deeper.steps()] == [0, 1, 2, 3, 6, 7, 8]
    for chunk in prefill_chunks(tmp_path, deep.spec, [9], 0):
        frames = step_batch(chunk, Layout(deep.spec)).transitions().obs.reshape(32, -1)
        assert all((every.obs == frame).all(axis=1).any() for frame in frames)


def test_a_journal_that_is_damaged_in_the_middle_keeps_its_other_chunks_and_is_kept(
    tmp_path, command, caplog
):
    with Service(tmp_path).running() as service:
        service.work(0, 5)
        service.work(5, 2)
        (last,) = service.journals()
        data = bytearray(last.read_bytes())
        data[len(data) // 3] ^= 1
        last.write_bytes(data)
    assert [path.suffix for path in service.journals()] == [".damaged"] and "checksums" in caplog.text
    summary = json.loads(command("inspect", tmp_path, "--json")[1])
    assert (summary["gaps"], summary["steps_lost"], summary["verified"]) == (1, 32, True)
    check_readers(open_dataset(tmp_path), service.chunks.oracle, [range(5), range(6, 7)])


def test_chunks_that_replay_never_had_are_in_no_part_and_so_do_not_come_twice(tmp_path):
    with Service(tmp_path).running() as service:
        service.work(service.work(0, 11, unsent=7), 5)
    data = open_dataset(tmp_path)
    assert [(batch.seq, batch.policy_version) for batch in data.steps()] == service.given
    assert len(service.given) == 9 and not any(part.gap for part in data.manifest.parts)


def test_each_fresh_start_gets_a_seed_of_its_own_which_a_checkpoint_keeps(tmp_path):
    def opened(seed, **options):
        return recording.recording(tmp_path, config_with(seed), {"seed": seed}, **options)

    def seed_for(seed, afresh):
        with opened(seed, resume=True, afresh=afresh) as setup:
            return setup.seed

    service = Service(tmp_path)
    with opened(5, resume=False, afresh=True) as setup:
        recording.join(Store(tmp_path), setup, Built(service.chunks.spec.to_data(), "", "", {}, "cpu"), 1)
        service.work(0, 2)
    assert setup.seed == seed_for(5, afresh=False) == 5 and seed_for(6, afresh=True) == 6
    later = [seed_for(seed, afresh=True) for seed in (5, 6, 5)]
    assert len({5, 6, *later}) == 5 and seed_for(5, afresh=False) == later[-1]


def test_a_service_that_resumes_with_no_checkpoint_repeats_no_episode(tmp_path):
    config = {"backend": "inline", "record": tmp_path, "workers": {"count": 1, "envs": 8, "unroll": 64}}
    counts = []
    for _ in range(3):
        with start(config, {"replay.mode": "queue"}, resume=True) as run:
            next(run.steps())
        counts.append(open_dataset(tmp_path).n_episodes)
    first_frames = {episode.obs[0].tobytes() for episode in open_dataset(tmp_path).episodes()}
    assert 0 < counts[0] < counts[1] < counts[2] == len(first_frames)


def test_a_service_that_goes_back_to_a_checkpoint_adds_to_what_was_recorded(tmp_path):
    with Service(tmp_path).running() as service:
        service.work(0, 7)
    with service.running(resume=True):
        service.work(service.work(4, 2), 3)
    with service.running(resume=True):
        service.work(9, 1)
    data, oracle = open_dataset(tmp_path), service.chunks.oracle
    batches = list(data.steps())
    assert [batch.seq for batch in batches] == [*range(7), *range(40, 46)]
    for batch, (seq, version) in zip(batches, service.given, strict=True):
        oracle.check(batch._replace(seq=seq))
        assert batch.policy_version == version
    sequences = joined(data.sequences(9, 4, 3))
    assert (sequences.first_state["count"] == sequences.transitions.extras["count"][:, 0]).all()
    assert len(set(keys(sequences))) == 4 * (18 + 15)
    table = pq.read_table(tmp_path).to_pandas()
    assert not set(table.episode[table.t < 56]) & set(table.episode[table.t >= 56])


@pytest.mark.parametrize("group_bytes", [1, 1 << 20], ids=["groups within a chunk", "chunks within a group"])
def test_chunks_that_are_made_again_alike_are_passed_over(tmp_path, monkeypatch, group_bytes):
    monkeypatch.setattr("stepstream.datasets.format.parts.GROUP_BYTES", group_bytes)
    service = Service(tmp_path)
    for seq, n in (0, 7), (2, 3), (4, 3), (1, 8):
        with service.running(resume=True):
            service.work(seq, n, versions=[0] * n)
    data = open_dataset(tmp_path)
    data.verify()
    assert not any(part.gap for part in data.manifest.parts)
    check_readers(data, service.chunks.oracle, [range(9)])


def test_a_resume_is_compared_with_what_each_earlier_one_recorded(tmp_path, caplog):
    service = Service(tmp_path)
    lives = [
        (0, [0] * 8, [0] * 8),
        (2, [0, 1, 1], [1, 1]),
        (2, [0, 1, 1, 1], [1]),  # as the second, and further
        (2, [0, 0, 0, 0, 0], []),  # as the first
        (7, [0, 2], [2]),  # beyond the recording's last stretch
        (3, [1, 3], [3]),
    ]
    expected = []
    for seq, versions, new in lives:
        with service.running(resume=True):
            service.work(seq, len(versions), versions=versions)
        expected += enumerate(new, seq + len(versions) - len(new))
    data = open_dataset(tmp_path)
    data.verify()
    for batch, (seq, version) in zip(data.steps(), expected, strict=True):
        service.chunks.oracle.check(batch._replace(seq=seq))
        assert batch.policy_version == version
    assert [part.gap.lost for part in data.manifest.parts if part.gap] == [0, 0, 0]
    assert "lacks" not in caplog.text


def test_chunks_whose_part_is_damaged_are_recorded_again(tmp_path):
    with Service(tmp_path).running() as service:
        service.work(0, 3)
    flip_byte(tmp_path / "part-00000-0000000000.parquet", 4)
    with service.running(resume=True):
        service.work(1, 2, versions=[0, 0])
    assert [part.chunks for part in open_dataset(tmp_path).manifest.parts] == [3, 2]


@pytest.mark.parametrize("mode", ["queue", "buffer"])
def test_a_service_that_goes_back_to_a_checkpoint_records_as_an_undisturbed_one(tmp_path, backend, mode):
    def life(chunks, saves_at=None):
        own = {"backend": backend, "record": tmp_path / "data", "checkpoint": tmp_path / "checkpoints"}
        lag = {"workers.max_policy_lag": 0} if mode == "queue" else {"replay.samples_per_insert": 1}
        with start(probe.config(**own), {"workers.count": 1, "replay.mode": mode, **lag}, resume=True) as run:
            done = (run.restored(like={"done": 0}) or {"done": 0})["done"]
            batches = run.steps() if mode == "queue" else run.batches(32, prefetch=0)
            for count in range(done + 1, chunks + 1):
                next(batches)
                if mode == "queue":
                    run.publish(probe.weights(count))
                if count == saves_at:
                    run.checkpoint(extra={"done": count})
            return probe.Oracle.of(run.config)

    life(8, saves_at=3)
    first = len(open_dataset(tmp_path / "data"))
    oracle = life(30)
    data = open_dataset(tmp_path / "data")
    assert len(data) > first and not any(part.gap for part in data.manifest.parts)
    for seq, batch in enumerate(data.steps()):
        assert (batch.seq, batch.policy_version) == (seq, seq if mode == "queue" else 0)
        oracle.check(batch)


def test_a_reader_gets_the_journals_steps_and_neither_writes_nor_locks(tmp_path, command, monkeypatch):
    with Service(tmp_path / "live").running() as service:
        service.work(0, 5)
        killed = shutil.copytree(service.folder, tmp_path / "killed")
        live = open_dataset(service.folder)
        assert (len(live), live.complete, len(service.journals())) == (160, False, 1)
        with (
            pytest.raises(ConfigError, match="another collection or service"),
            Service(service.folder).running(resume=True),
        ):
            pass
    before = files(killed), killed.stat().st_mtime_ns
    with monkeypatch.context() as patch:
        patch.setattr("fcntl.flock", lambda *_: pytest.fail("a reader took a lock"))
        data = open_dataset(killed)
        data.verify()
        assert json.loads(command("inspect", killed, "--json")[1])["steps"] == 160
    assert (files(killed), killed.stat().st_mtime_ns) == before and not data.complete
    assert_same(data.statistics, open_dataset(service.folder).statistics)

    # What a reader has opened stays as it was, while a resumed service commits the journal and adds more.
    with Service(killed).running(resume=True) as resumed:
        resumed.work(5, 4)
    for each in live, data, pickle.loads(pickle.dumps(data)):
        check_readers(each, service.chunks.oracle, [range(5)])


def test_inspect_commits_a_killed_recording_for_other_readers_only_if_asked(tmp_path, command):
    with Service(tmp_path / "live").running() as service:
        service.work(0, 5)
        killed = shutil.copytree(service.folder, tmp_path / "killed")
        assert "another collection or service" in command("inspect", service.folder, "--commit")[2]
    assert command("inspect", killed)[0] == 0 and len(pq.read_table(killed)) == 96
    assert command("inspect", killed, "--commit")[0] == 0 and len(pq.read_table(killed)) == 160
    assert open_dataset(killed).complete and not list(killed.glob("_[dj]*"))


def test_a_reader_misses_no_journal_that_is_committed_as_it_opens(tmp_path, monkeypatch):
    with Service(tmp_path).running() as service:
        service.work(0, 5)
        read = Store.read

        def commit_first(store, name):
            if name.startswith("_journal"):
                journal.Committer(Store(tmp_path), 0).commit_all()
            return read(store, name)

        monkeypatch.setattr(Store, "read", commit_first)
        assert len(open_dataset(tmp_path)) == 160 and not service.journals()


def test_a_journal_whose_part_was_committed_is_not_committed_twice(tmp_path):
    with Service(tmp_path).running() as service:
        service.work(0, 2)
        kept = {path: path.read_bytes() for path in service.journals()}
    for path, data in kept.items():
        path.write_bytes(data)
    assert len(open_dataset(tmp_path)) == 64
    with service.running(resume=True):
        assert len(open_dataset(tmp_path)) == 64 and not service.journals()


def test_a_slow_disk_holds_the_worker_back_and_a_failed_one_stops_it(tmp_path, monkeypatch):
    released, clock = threading.Event(), Clock()
    monkeypatch.setattr(
        journal.Committer, "commit", lambda *at, real=journal.Committer.commit: released.wait() and real(*at)
    )
    with Service(tmp_path).running() as service:
        (worker := threading.Thread(target=service.work, args=(0, 20), kwargs={"clock": clock})).start()
        while (timing := clock.read()).phase != "record" or timing.phase_s < 0.2 or len(service.given) < 6:
            time.sleep(0.01)
        assert (len(service.given), len(service.journals())) == (6, 2)
        released.set()
        worker.join()

        def full(*_):
            raise OSError(28, "No space left on device")

        monkeypatch.setattr(journal.Journal, "append", full)
        with pytest.raises(WriteFailed, match="No space"):
            service.work(20, 1)
    assert len(open_dataset(tmp_path)) == 32 * len(service.given) == 640


def test_a_folder_that_cannot_be_carried_on_is_refused(tmp_path, plain):
    service = Service(tmp_path)
    with service.running(settings={"env.id": 0}):
        pass  # a start that fails leaves nothing in the way
    with service.running(settings={"env.id": 0}):
        service.work(0, 7)
    for other, arguments, message in [
        (service, {}, "already holds a recording"),
        (service, {"resume": True, "settings": {"env.id": 1}}, "env.id is 1, but was 0.*record.dir"),
        (Service(plain), {"resume": True}, "holds no recording"),
    ]:
        with pytest.raises(ConfigError, match=message), other.running(**arguments):
            pass
    (tmp_path / "part-00000-0000000003.parquet").unlink()
    with pytest.raises(DatasetError, match=r"0003\.parquet is missing.*from a copy"):
        open_dataset(tmp_path)


def make_fixtures(folder):
    """How the files of format 2 were made. They are never made again."""
    with Service(folder / "live").running() as service:
        service.work(0, 4)
        service.work(6, 2, fresh=True)
        shutil.copytree(service.folder, folder / "format_v2_record", ignore=shutil.ignore_patterns("_draft*"))
    write_dataset(folder / "format_v2_written", counting_episodes([3, 1, 5]), part_steps=4)


def test_the_files_of_format_2_still_open_with_their_journal(tmp_path):
    folder, oracle = shutil.copytree(HERE / "format_v2_record", tmp_path / "record"), Chunks(**SHAPE).oracle
    assert list(folder.glob("_journal-*"))
    oracle.restart(0, 6)
    check_readers(data := open_dataset(folder), oracle, [range(4), range(6, 8)])
    data.verify()
    (written := open_dataset(HERE / "format_v2_written")).verify()
    assert_same(
        [each.obs for each in written.episodes()], [each["obs"] for each in counting_episodes([3, 1, 5])]
    )
