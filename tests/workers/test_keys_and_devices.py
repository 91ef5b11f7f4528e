"""Random streams, finding ended lanes, and setting a process up for its device."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from stepstream_workers import device
from stepstream_workers.ended import Ended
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
        ended = Ended(done)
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


def test_workers_that_share_a_gpu_share_its_memory_and_others_see_none():
    assert device.variables(0.5, 1)["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.4500"
    assert device.variables(0, 1)["CUDA_VISIBLE_DEVICES"] == ""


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
import os, pathlib, sys
from stepstream_workers.device import prepare
prepare(0)
import jax

def die(path, data):
    path.write_text("half")
    os._exit(9)

if sys.argv[1] == "die":
    pathlib.Path.write_bytes = die
jax.monitoring.register_event_listener(lambda event, **_: print(event))
jax.jit(lambda x: x + 1)(1)
"""


@pytest.mark.slow
def test_a_worker_that_dies_while_caching_does_not_spoil_the_cache(tmp_path):
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    env.pop("JAX_COMPILATION_CACHE_DIR", None)
    died, cold, warm = (
        subprocess.run([sys.executable, "-c", CACHED_WORKER, fate], env=env, capture_output=True, text=True)
        for fate in ("die", "live", "live")
    )
    assert (died.returncode, cold.returncode, warm.returncode) == (9, 0, 0)
    assert "cache_hits" not in cold.stdout and "cache_hits" in warm.stdout
    assert "Error reading" not in cold.stderr


def test_the_cache_keeps_its_newest_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(device, "CACHE_BYTES", 25)
    for age in range(4):
        (path := tmp_path / f"{age}-cache").write_bytes(bytes(10))
        os.utime(path, (0, 100 - age))
    device._trim(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0-cache", "1-cache"]


def test_replay_and_the_wire_format_never_import_jax():
    modules = "stepstream.replay.snapshot, stepstream.replay.reader, stepstream.replay.priorities"
    code = f"import sys, {modules}, stepstream_proto.stacks, stepstream_proto.params; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).split()
    assert "numba" in loaded and "jax" not in loaded and "ray" not in loaded
