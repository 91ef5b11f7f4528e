"""Random streams, finding ended lanes, and setting a process up for its device."""

import functools
import os
import subprocess
import sys
import time

import jax
import jaxlib.version
import numpy as np
import pytest

from stepstream_workers import cgroups, compiler, device
from stepstream_workers.compiled.ended import EndedLanes
from stepstream_workers.keys import Purpose, StepKeys, lane_keys, policy_key, spread, step_keys


def all_keys(seed, worker):
    return spread(step_keys(seed, worker, 0, 64).reshape(-1, 2).T[..., None], np.arange(128))


def test_no_key_is_shared_between_seeds_workers_lanes_steps_or_purposes():
    keys = np.stack([all_keys(seed, worker) for seed in range(4) for worker in range(4)]).view(np.uint64)
    assert len(np.unique(keys)) == keys.size
    assert policy_key(0).tolist() != policy_key(1).tolist()


def test_neighbouring_keys_differ_in_half_their_bits():
    keys = all_keys(0, 0)
    for a, b in (
        (keys[1:], keys[:-1]),
        (keys[:, 1:], keys[:, :-1]),
        (keys, all_keys(1, 0)),
        (keys, all_keys(0, 1)),
    ):
        flipped = np.unpackbits((a ^ b).view(np.uint8), axis=-1).mean((0, 1))
        assert np.abs(flipped - 0.5).max() < 0.02


def test_keys_depend_on_the_step_and_not_on_the_chunk():
    assert (step_keys(1, 2, 5, 3) == step_keys(1, 2, 0, 8)[5:]).all()
    assert (lane_keys(0, 0, 5, 128, Purpose.RESET) == all_keys(0, 0)[5 * len(Purpose) + Purpose.RESET]).all()


@pytest.mark.parametrize("envs", [1, 95, 4200])
def test_ended_lanes_and_their_ranks(envs):
    @jax.jit
    def find(done):
        ended = EndedLanes(done)
        return ended.count, ended.ranks(), ended.lanes(np.arange(envs + 3, dtype=np.int32))

    for share in (0, 0.02, 0.5, 1):
        done = np.random.default_rng(0).random(envs) < share
        count, ranks, lanes = jax.device_get(find(done))
        assert (ranks == done.cumsum() - done).all()
        assert lanes[:count].tolist() == np.flatnonzero(done).tolist() and (lanes[count:] >= envs).all()


def test_keys_made_ahead_are_the_same_wherever_the_worker_goes():
    ahead, runs = StepKeys(1), [(0, 1), (3968, 128), (3968, 129), (4096, 129), (7, 3), (10**12, 5000), (0, 1)]
    for worker in (2, 0):
        for run in runs:
            np.testing.assert_array_equal(ahead.get(worker, *run), step_keys(1, worker, *run), strict=True)


PREALLOCATE, FRACTION = "XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_MEM_FRACTION"


@pytest.fixture
def user_sets(monkeypatch):
    for name in (PREALLOCATE, FRACTION, "XLA_CLIENT_MEM_FRACTION", "XLA_FLAGS"):
        monkeypatch.delenv(name, raising=False)
    return monkeypatch.setenv


def test_workers_that_share_a_gpu_take_memory_as_needed_up_to_their_share_and_others_see_none(user_sets):
    assert device.variables(0.5, 1) == {FRACTION: "0.4500", PREALLOCATE: "false", "JAX_PLATFORMS": ""}
    assert device.variables(0, 1)["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.parametrize("spelling", [FRACTION, "XLA_CLIENT_MEM_FRACTION"])
def test_the_users_own_memory_settings_stand(user_sets, spelling):
    user_sets(spelling, "0.2")
    user_sets(PREALLOCATE, "true")
    assert device.variables(0.5, 1) == {PREALLOCATE: "true", "JAX_PLATFORMS": ""}
    with device.without_preallocation():
        assert os.environ[PREALLOCATE] == "true"


def test_preallocation_is_off_only_inside_the_block(user_sets):
    with device.without_preallocation():
        assert os.environ[PREALLOCATE] == "false"
    assert PREALLOCATE not in os.environ


def test_compiler_options_give_way_to_the_user_and_to_a_jaxlib_that_refuses(user_sets, monkeypatch, caplog):
    monkeypatch.setattr(jaxlib.version, "__version_info__", (0, 10, 1))
    assert compiler.gpu_options(repeatable=False) == compiler.GRAPHS
    assert compiler.gpu_options(repeatable=True) == compiler.GRAPHS | compiler.REPEATABLE
    jax.jit(lambda x: x).lower(0).compile(compiler.gpu_options(repeatable=True))
    user_sets("XLA_FLAGS", "--xla_dump_to=x --xla_gpu_enable_command_buffer=")
    assert compiler.gpu_options(repeatable=True) == compiler.REPEATABLE
    user_sets("XLA_FLAGS", "")
    monkeypatch.setattr(compiler, "GRAPHS", {"xla_gpu_enable_command_buffer": "NEW", "xla_gpu_new": True})
    assert compiler.gpu_options(repeatable=False) == {}
    assert "refuses xla_gpu_new" in caplog.text


@pytest.mark.parametrize("version", [(0, 7, 2), (0, 8, 2), (0, 9, 0)])
def test_a_jaxlib_that_may_abort_on_a_loop_in_a_graph_gets_none(user_sets, monkeypatch, version):
    monkeypatch.setattr(jaxlib.version, "__version_info__", version)
    assert compiler.gpu_options(repeatable=True) == compiler.REPEATABLE


V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("group", "kind", "files", "threads"),
    [
        ("0::/", V2, {"cpu.max": "800000 100000"}, [8, 2]),
        ("0::/", V2, {"cpu.max": "50000 100000"}, [1, 1]),
        ("0::/", V2, {"cpu.max": "max 100000"}, [64, 16]),
        ("0::/", V2, {"cpu.max": "9900000 100000"}, [64, 16]),
        ("0::/pod/app", V2, {"pod/cpu.max": "750000 100000", "pod/app/cpu.max": "max 100000"}, [8, 2]),
        ("3:cpu,cpuacct:/job", V1, {"job/cpu.cfs_quota_us": 40000, "job/cpu.cfs_period_us": 10000}, [4, 1]),
        ("3:cpu,cpuacct:/", V1, {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000}, [64, 16]),
    ],
)
def test_threads_keep_to_a_containers_quota(tmp_path, monkeypatch, group, kind, files, threads):
    assert cgroups.cpu_quota(tmp_path) == float("inf")  # as off Linux
    (tmp_path / "cgroup").write_text(f"{group}\n")
    (tmp_path / "mountinfo").write_text(f"2 1 0:2 / {tmp_path}/fs rw shared:4 - {kind}\n")
    for name, text in files.items():
        (path := tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "cpu_quota", functools.partial(cgroups.cpu_quota, tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert [device.cpu_threads(workers) for workers in (1, 4)] == threads


def test_a_worker_that_cannot_use_its_gpu_fails_saying_why(tmp_path):
    code = "from stepstream_workers.device import prepare; prepare(0.5)"
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "99", "XDG_CACHE_HOME": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 1
    assert "was given GPU 99 (workers.gpus=0.5), but JAX cannot use it" in result.stderr
    assert "set workers.gpus=0" in result.stderr


CACHED_WORKER = """
from stepstream_workers.device import prepare
prepare(0)
import jax

jax.monitoring.register_event_listener(lambda event, **_: print(event))
assert jax.jit(lambda x: x + 1)(1) == 2
"""


@pytest.mark.slow
def test_a_half_written_cache_entry_costs_only_a_compile_until_it_expires(tmp_path):
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    env.pop("JAX_COMPILATION_CACHE_DIR", None)

    def hits():
        return "cache_hits" in subprocess.check_output(
            [sys.executable, "-c", CACHED_WORKER], env=env, text=True
        )

    assert [hits(), hits()] == [False, True]
    entries = list(tmp_path.rglob("*-cache"))
    for kept in (0.5, 0):
        for entry in entries:
            os.truncate(entry, int(entry.stat().st_size * kept))
        assert not hits()
    for entry in entries:
        os.utime(entry, (0, time.time() - device.CACHE_AGE_S - 1))
    assert [hits(), hits()] == [False, True]


def test_the_cache_keeps_its_newest_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(device, "CACHE_BYTES", 25)
    for age in range(4):
        (path := tmp_path / f"{age}-cache").write_bytes(bytes(10))
        os.utime(path, (0, time.time() - age))
    device.trim(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0-cache", "1-cache"]


def test_replay_and_the_wire_format_never_import_jax():
    modules = "stepstream.replay.delivery.snapshot, stepstream.replay.sampling.reader"
    modules += ", stepstream.replay.sampling.priorities"
    code = f"import sys, {modules}, stepstream_proto.stacks, stepstream_proto.params; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).split()
    assert "numba" in loaded and "jax" not in loaded and "ray" not in loaded
