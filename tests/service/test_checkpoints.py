"""Checkpoints: the files alone, and a whole service saved and restored."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from service_rig import config, is_balanced, kill, output_of, python, slow_on_ray, wait_until

import probe
import stepstream
from probe_chunks import sample_of
from stepstream.checkpoints.folder import (
    LEARNER_FILE,
    SERVICE_FILE,
    Checkpoints,
    Resumed,
    read_file,
    write_file,
)
from stepstream.config import Config, load_config
from stepstream.replay.delivery.buffer import BufferShard
from stepstream.replay.delivery.queue import QueueShard
from stepstream.replay.delivery.snapshot import restore
from stepstream.replay.settings import ShardSettings
from stepstream.runtime.jobs import job_of
from stepstream_proto.params import decode_params, decode_state, encode_state

FIXTURE = Path(__file__).with_name("checkpoint-v1")
"""Saved by a service with these settings, after two versions of two chunks from each worker."""
SETTINGS = config(
    workers={"max_policy_lag": 1}, replay={"capacity": 192, "sampler": "prioritized", "n_step": 2}
)
FUZZ = """
import random, resource, sys, zlib
from pathlib import Path
from stepstream.config import load_config
from stepstream.config import Config
from stepstream.replay.delivery.queue import QueueShard
from stepstream.runtime.jobs import job_of
from stepstream_proto.params import encode_state
from stepstream.checkpoints.folder import LEARNER_FILE, Resumed, read_file
from stepstream.errors import ConfigError
from stepstream.replay.settings import ShardSettings
from stepstream.replay.delivery.buffer import BufferShard
from stepstream.replay.delivery.snapshot import restore
from stepstream_proto.codec import DecodeError

whole, path = Path(sys.argv[1]).read_bytes()[:-4], Path(sys.argv[2])
settings = ShardSettings.of(load_config(eval(sys.argv[3])), 0)
restore(BufferShard(settings), read_file(Path(sys.argv[1])))
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
rng, refused = random.Random(0), 0
header = 16 + int.from_bytes(whole[8:16], "little")
for _ in range(1500):
    data = bytearray(whole[: rng.randrange(len(whole))] if rng.random() < 0.05 else whole)
    for _ in range(rng.randint(1, 3)):
        if reach := min(len(data), header) if rng.random() < 0.8 else len(data):
            data[rng.randrange(reach)] = rng.randrange(256)
    path.unlink(missing_ok=True)
    path.write_bytes(data + zlib.crc32(data).to_bytes(4, "little"))  # a right checksum lets it reach the rest
    try:
        restore(BufferShard(settings), read_file(path))
    except (DecodeError, ConfigError):
        refused += 1
print(refused)
"""


@pytest.fixture
def store(tmp_path):
    """Two copies of the fixture."""
    store = Checkpoints(tmp_path)
    for number in (1, 2):
        shutil.copytree(FIXTURE, store.path(number))
    return store


def prepare(store, resume=True, **overrides):
    return store.prepare(load_config(SETTINGS, overrides), resume=resume).number


def damage(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_format_version_1_opens_whole():
    settings = load_config(SETTINGS)
    shard = BufferShard(ShardSettings.of(settings, 0))
    restore(shard, read_file(FIXTURE / "shard-0.bin"))
    probe.Oracle.of(settings).check(sample_of(shard, 2000))
    assert (
        32 * sum(account.stored for account in shard.accounts.values()),
        shard.size,
        shard.table.ring.state(1).seq,
    ) == (256, 192, 4)
    version, weights, _ = read_file(FIXTURE / SERVICE_FILE)["channels"]["policy"]
    assert (version, decode_params(weights)) == (1, probe.weights(1))


@pytest.mark.parametrize("name", [SERVICE_FILE, "shard-0.bin"])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(store, name, caplog):
    damage(store.path(2) / name)
    assert prepare(store) == 1
    assert (
        f"{name} does not match its checksum" in caplog.text and "falling back to checkpoint 1" in caplog.text
    )
    assert len(list(store.folder.glob("ckpt-00000002.damaged-*"))) == 1
    damage(store.path(1) / name)
    with pytest.raises(stepstream.ConfigError, match=r"every checkpoint in .* is damaged"):
        prepare(store)


def test_a_save_that_was_killed_is_ignored_and_later_pruned(store, caplog):
    (store.path(2) / SERVICE_FILE).unlink()
    assert prepare(store) == 1
    assert "ckpt-00000002 lacks service.bin" in caplog.text
    store.prune(keep=2)
    assert store.numbers() == [1]


def test_other_settings_and_a_missing_resume_are_refused_by_name(store):
    with pytest.raises(stepstream.ConfigError, match=r"seed=4 \(was 0\), workers.envs=2 \(was 4\)"):
        prepare(store, seed=4, workers={"envs": 2})
    with pytest.raises(stepstream.ConfigError, match="--resume"):
        prepare(store, resume=False)
    assert prepare(store, replay={"beta": 0.9}, name="renamed") == 2


def test_a_folder_in_use_is_refused_until_it_is_let_go(store):
    with store.claimed(), pytest.raises(stepstream.ConfigError, match="in use by another service"):
        stepstream.start(SETTINGS, {"checkpoint.dir": store.folder}, resume=True)
    with store.claimed():
        assert prepare(store) == 2


def test_a_later_format_is_refused_and_left_alone(store):
    write_file(store.path(2) / SERVICE_FILE, {"checkpoint_version": 3})
    with pytest.raises(stepstream.ConfigError, match=r"format version is 3; .* upgrade"):
        prepare(store)
    assert store.finished() == [2, 1]


def test_fuzzed_files_give_only_clean_errors_under_a_memory_cap(tmp_path):
    assert int(output_of(python("-c", FUZZ, FIXTURE / "shard-0.bin", tmp_path / "fuzzed", SETTINGS))) > 500


@slow_on_ray
def test_a_service_resumes_with_its_rows_priorities_weights_and_episodes(backend, store):
    """From the stored fixture, and then a killed shard from a new checkpoint."""

    def rows():
        batch = run.sample(20_000)
        oracle.check(batch)
        return dict(zip(map(tuple, batch.key.tolist()), batch.weight.tolist(), strict=True))

    overrides = {"backend": backend, "checkpoint.dir": store.folder}
    if backend == "ray":
        overrides["runtime_env"] = {"env_vars": {"KEY": "hunter2"}}
    with stepstream.start(SETTINGS, overrides, resume=True) as run:
        oracle = probe.Oracle.of(run.config)
        assert run.params() == probe.weights(1)
        assert run.stats().steps_stored == 256
        assert len(set(rows().values())) > 1
        assert run.publish(probe.weights(2)) == 2
        wait_until(lambda: rows() and run.stats().steps_stored == 384)  # the oracle knows of no cut
        keys = np.array(list(rows()), np.uint32)
        run.update_priorities(keys, 1 + keys[:, 0] % 3)
        before = rows()
        assert run.checkpoint() == store.path(3)
        assert store.numbers() == [3, 2]
        assert b"hunter2" not in (store.path(3) / SERVICE_FILE).read_bytes()

        if backend == "ray":
            kill(run.stats().shards[0].pid)
            wait_until(lambda: run.stats().shards[0].restarts)
        stats = run.stats()
        assert is_balanced(stats) and (stats.steps_stored, stats.steps_lost, stats.checkpoints) == (384, 0, 3)
        assert rows() == before
    assert store.finished() == [4, 3]


@pytest.mark.slow
def test_kills_during_saves_leave_a_checkpoint_that_restores_the_same_twice(cluster, tmp_path):
    settings = config(workers={"count": 1}, replay={"mode": "queue", "capacity": 128})
    with stepstream.start(settings, {"checkpoint": {"dir": tmp_path / "a", "every_s": 0.01}}) as run:
        steps = run.steps()
        for victim in (lambda stats: stats.shards[0].pid, lambda stats: stats.coordinator_pid):
            saved = run.stats().checkpoints
            wait_until(lambda: next(steps) and run.stats().checkpoints > saved + 2)  # noqa: B023
            kill(victim(run.stats()))
        last = next(steps).seq
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for folder in "ab":
        with stepstream.start(settings, {"checkpoint.dir": tmp_path / folder}, resume=True) as run:
            for seq, batch in zip(range(last + 1, last + 10), run.steps(), strict=False):
                probe.Oracle.of(run.config).check(batch)
                assert batch.seq == seq


@slow_on_ray
def test_a_resume_warns_of_other_text_in_a_file_but_not_of_another_folder(backend, tmp_path, caplog):
    def warnings_from(folder, text):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "env.py").write_text(f"from probe import make_env\n{text}")
        env = {"id": f"{tmp_path / folder}/env.py:make_env"}
        caplog.clear()
        with stepstream.start(
            config(backend=backend, env=env, checkpoint={"dir": str(tmp_path / "saved")}), resume=True
        ):
            return [message for message in caplog.messages if "steps came from" in message]

    assert warnings_from("first", "") == warnings_from("moved", "") == []
    (warning,) = warnings_from("edited", "REWARD = -7")
    assert warning.startswith("env.id is env.py:make_env")


def learner_state(store, resumed):
    return decode_state(store.learner_file(resumed.passed_over)["state"])[0]


def add_learner(store, number):
    write_file(store.path(number) / LEARNER_FILE, {"state": encode_state({"updates": number})})
    service = read_file(store.path(number) / SERVICE_FILE)
    write_file(store.path(number) / SERVICE_FILE, service | {"has_learner": True})


def test_a_resume_takes_the_newest_sound_checkpoint_with_the_learners_state(store):
    for number in (3, 4):
        shutil.copytree(FIXTURE, store.path(number))
    add_learner(store, 1)
    add_learner(store, 2)
    store.prune(keep=1)
    assert store.finished() == [4, 2]
    add_learner(store, 4)
    shutil.copytree(FIXTURE, store.path(5))
    damage(store.path(4) / LEARNER_FILE)
    resumed = store.prepare(load_config(SETTINGS), resume=True)
    assert resumed == Resumed(2, has_learner=True, passed_over=(5,), slots=(3, 3))
    assert learner_state(store, resumed) == {"updates": 2}


@pytest.mark.parametrize("began", [0, 1])
def test_until_a_learner_has_saved_a_resume_goes_back_to_where_it_began(store, began):
    store.note_learner_began(began)
    store.prune(keep=1)
    assert prepare(store) == began
    shutil.copytree(FIXTURE, store.path(3))
    store.prune(keep=1, passed_over=[2])
    add_learner(store, 2)
    assert prepare(store) == 2


def test_weights_load_from_a_checkpoint_or_a_folder_of_them(store):
    assert stepstream.load_params(FIXTURE) == stepstream.load_params(store.folder) == probe.weights(1)
    job = job_of(load_config(SETTINGS, {"policy.weights": store.path(1)}))
    assert decode_params(job.weights) == probe.weights(1)
    (empty := store.folder / "empty").mkdir()
    with pytest.raises(ValueError, match="is a folder, but no checkpoint"):
        stepstream.load_params(empty)


def test_format_version_1_with_a_learner_opens_whole(tmp_path):
    shutil.copytree(FIXTURE.with_name("checkpoint-v1-learner"), (store := Checkpoints(tmp_path)).path(1))
    settings = Config.from_dict(read_file(store.path(1) / SERVICE_FILE)["config"])
    resumed = store.prepare(settings, resume=True)
    assert resumed == Resumed(1, has_learner=True, slots=(2,))
    state = learner_state(store, resumed)
    assert state.pop("moments").tolist() == [0, 1, 2] and state == {"round": 2**70, "name": "é", "rate": 0.1}
    shard = QueueShard(ShardSettings.of(settings, 0))
    restore(shard, read_file(store.shard_file(1, 0)), with_learner=True)
    assert (shard.account(0).floor, shard.table.ring.state(0).chunks_under_version) == (2, 1)
    _, lengths, lanes = probe.Oracle.of(settings).episodes(0, 0, 16)
    assert shard.ledger().info_totals["step"] == (sum(dict(zip(lanes, lengths, strict=True)).values()), 4)
