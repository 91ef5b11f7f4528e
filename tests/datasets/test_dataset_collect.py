"""`collect` on real Ray: killed workers and jobs, S3, a full disk and a folder that is not shared."""

import errno
import itertools
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import numpy as np
import psutil
import pytest
from making import PLAIN, ROUND, files, make, oracle_of, rows

import probe
from stepstream import ConfigError, ServiceError, collect, open_dataset, save_params
from stepstream.datasets import Progress
from stepstream.datasets.format.catalog import save_manifest
from stepstream.datasets.write.progress import ProgressDisplay

ONE = {"workers.count": 1}


def wait_until(condition, what):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)


def with_fault(folder, faults):
    """Settings under which a worker meets a fault, once, in each of the chunks that `faults` names.

    A fault is a signal to itself or an error in its sink. The rows stay those of the probe's policy.
    """

    def make_policy(env, key):
        from stepstream.datasets.format.parts import PartWriter

        def add_chunk(part, chunk, add_chunk=PartWriter.add_chunk):
            mark = folder / f"fault-{chunk.worker}-{chunk.seq}"
            if (chunk.worker, chunk.seq) in faults and not mark.exists():
                mark.write_text(str(os.getpid()))
                if isinstance(fault := faults[chunk.worker, chunk.seq], Exception):
                    raise fault
                os.kill(os.getpid(), fault)
            add_chunk(part, chunk)

        PartWriter.add_chunk = add_chunk
        return probe.make_policy(env, key)

    return {"policy.id": make_policy}


@pytest.fixture
def collect_command(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PLAIN))
    return [sys.executable, "-m", "stepstream", "collect", str(tmp_path / "config.json")]


def test_the_manifest_is_saved_again_only_with_new_parts(monkeypatch, tmp_path):
    listed = []

    def save(store, manifest, parts, *, complete):
        listed.append(len(parts))
        save_manifest(store, manifest, parts, complete=complete)

    monkeypatch.setattr("stepstream.collection._SAVE_EVERY_S", 0)
    monkeypatch.setattr("stepstream.datasets.write.planner.save_manifest", save)
    done = collect(PLAIN, 8 * ROUND, tmp_path / "data", overrides={"backend": "inline"}, progress=False)
    assert listed[:-1] == sorted(set(listed[:-1])) and listed[-1] == done.parts


@pytest.mark.slow
def test_killed_workers_change_no_row(cluster, plain, tmp_path):
    seen, overrides = [], with_fault(tmp_path, {(0, 4): signal.SIGKILL, (1, 7): signal.SIGKILL})
    done = collect(PLAIN, 8 * ROUND - 1, tmp_path / "new/data", overrides=overrides, progress=seen.append)
    assert (done.steps, done.new_steps, done.parts, done.restarts) == (512, 512, 6, 2)
    assert len(seen[-1].pids) == 2 and None not in seen[-1].pids
    assert rows(done.path) == rows(plain)
    assert len(files(done.path)) == 2 * 6 + 1
    assert (seen[-1].steps, seen[-1].total) == (512, 512)
    dataset = open_dataset(done.path)
    dataset.verify()
    assert dataset.manifest.complete and len(dataset.manifest.parts) == 6


def test_saved_weights_act_and_other_ones_are_refused(plain, tmp_path, collect_command, command):
    save_params(tmp_path / "weights", probe.weights(7))
    arguments = [*collect_command[3:], "--out", tmp_path / "data", "--resume", "--json", "--steps", "0.1k"]
    arguments += ["--set", f"policy.weights={tmp_path / 'weights'}", "--set", "workers.count=1"]
    arguments += ["--set", "backend=inline"]
    code, out, errors = command(*arguments)
    assert (code, json.loads(out)["steps"]) == (0, 128) and "100% 128/128 steps" in errors
    assert set(rows(tmp_path / "data")["act"].to_pylist()) == {7}
    assert (
        open_dataset(tmp_path / "data").manifest.weights_sha256 != open_dataset(plain).manifest.weights_sha256
    )
    save_params(tmp_path / "weights", probe.weights(8))
    code, _, errors = command(*arguments)
    assert code == 1 and "policy.weights is" in errors


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.slow
def test_a_folder_that_workers_do_not_share_is_refused_before_any_work(cluster, tmp_path, monkeypatch):
    def never_built():
        raise AssertionError

    monkeypatch.chdir(tmp_path)  # so that the path below is another folder in each process
    with pytest.raises(ConfigError, match="/proc/self/cwd/data is not shared: worker 0"):
        collect(PLAIN, ROUND, "/proc/self/cwd/data", overrides=ONE | {"env.id": never_built})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("backend", ["inline", pytest.param("ray", marks=pytest.mark.slow)], indirect=True)
def test_an_error_in_the_users_code_is_shown_and_leaves_no_folder(backend, tmp_path):
    def broken():
        return {}["speed"]

    with pytest.raises(ServiceError, match=r"(?s)worker 0 raised.*in broken.*KeyError: 'speed'"):
        collect(PLAIN, ROUND, tmp_path / "data", overrides=ONE | {"env.id": broken, "backend": backend})
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_evaluation_workers_are_neither_started_nor_given_gpus(cluster, tmp_path, monkeypatch):
    def wait_for_gpus(config, report, in_turns):
        raise ConfigError(f"{config.workers.count + config.eval.workers} workers")

    monkeypatch.setattr("stepstream.runtime.ray.launch.wait_for_gpus", wait_for_gpus)
    with pytest.raises(ConfigError, match=r"^2 workers"):
        collect(PLAIN, ROUND, tmp_path, overrides={"eval.workers": 3})


def test_only_the_sinks_own_os_error_is_blamed_on_the_disk(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    overrides = ONE | {"backend": "inline"}
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"cannot write to .* the disk is full"):
        patch.setattr("stepstream.datasets.format.encoder.ParquetEncoder.add", fail)
        collect(PLAIN, ROUND, tmp_path / "a", overrides=overrides)

    def simulator():
        import gymnasium

        class Failing(gymnasium.Wrapper):
            steps = itertools.count()

            def step(self, action):
                return fail() if next(self.steps) > 100 else self.env.step(action)

        return Failing(gymnasium.make("CartPole-v1"))

    with pytest.raises(ServiceError, match=r"(?s)worker 0 raised.*No space left"):
        collect(
            {"env": simulator, "workers": {"envs": 2, "unroll": 8}}, 999, tmp_path / "b", overrides=overrides
        )


def test_the_bar_shows_rate_size_and_time_left(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "100")
    display = ProgressDisplay()
    display.show(Progress(250_000_000, 10**9, 3_900_000_000, 5e6, 0, ()))
    display.close()
    shown = capsys.readouterr().err
    assert "25%" in shown and "250.00M/1.00B steps, 5.00M steps/s, 3.9 GB, 0:02:30 left" in shown


@pytest.mark.slow
def test_a_worker_that_keeps_dying_ends_the_collection(cluster, tmp_path):
    overrides = ONE | {"env.id": lambda: os._exit(1), "workers.max_restarts": 1}
    with pytest.raises(ServiceError, match=r"worker 0 died.*workers\.max_restarts=1"):
        collect(PLAIN, ROUND, tmp_path, overrides=overrides)


@pytest.mark.slow
def test_a_passing_error_of_the_store_restarts_only_its_worker(cluster, plain, tmp_path):
    error = OSError(errno.ESTALE, "the server restarted")
    done = collect(
        PLAIN, 8 * ROUND, tmp_path / "data", overrides=with_fault(tmp_path, {(1, 4): error, (1, 5): error})
    )
    assert done.restarts == 2 and rows(done.path) == rows(plain)


@pytest.mark.slow
def test_a_worker_that_hangs_is_replaced_and_the_warning_says_where(cluster, tmp_path, caplog):
    def make_policy(env, key):
        from stepstream.datasets.write.sink import ParquetSink

        if not (mark := tmp_path / "hung").exists():
            mark.touch()
            ParquetSink.send = lambda *_: time.sleep(600)
        return probe.make_policy(env, key)

    overrides = ONE | {"policy.id": make_policy, "workers.stall_s": 8}
    assert collect(PLAIN, ROUND, tmp_path / "data", overrides=overrides).restarts >= 1
    assert f" s at {__file__}:" in caplog.text


@pytest.mark.slow
@pytest.mark.long
def test_a_frozen_worker_is_replaced(cluster, plain, tmp_path):
    overrides = ONE | with_fault(tmp_path, {(0, 4): signal.SIGSTOP}) | {"workers.stall_s": 8}
    assert collect(PLAIN, 256, tmp_path / "data", overrides=overrides).restarts == 1
    assert rows(tmp_path / "data").drop_columns("episode") == rows(plain).drop_columns("episode").slice(
        0, 256
    )


@pytest.mark.slow
@pytest.mark.long
def test_a_killed_job_resumes_to_the_same_rows(tmp_path, collect_command):
    out, overrides = tmp_path / "data", {"dataset.part_steps": 640}
    base = [*collect_command, "--out", str(out), "--resume", "--set", "dataset.part_steps=640"]

    def count():
        return len(list(out.glob("*.parquet")))

    for how, code in (signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 143):
        with subprocess.Popen([*base, "--steps", "1e9"], stderr=subprocess.PIPE, text=True) as job:
            try:
                enough = count() + 3
                wait_until(lambda: count() >= enough or job.poll() is not None, "parts")  # noqa: B023
                processes = psutil.Process(job.pid).children(recursive=True)
            finally:
                job.send_signal(how)
            errors = job.communicate(timeout=120)[1]
        assert job.returncode == code and "Traceback" not in errors, errors
        assert ("--resume" in errors) == (how == signal.SIGTERM)
        wait_until(lambda: not any(map(is_alive, processes)), "the job's processes to end")  # noqa: B023
        assert not open_dataset(out).complete
    chunks = int(np.max(rows(out)["t"])) // 8 + 30
    subprocess.run([*base, "--steps", str(chunks * ROUND)], check=True, capture_output=True)
    calm = make(tmp_path / "calm", PLAIN, chunks, overrides=overrides)
    assert rows(out) == rows(calm)
    assert files(out).keys() == files(calm).keys()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_a_full_disk_stops_with_a_clear_error_and_can_be_resumed(plain, tmp_path, collect_command):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", str(disk)]
    if (
        sys.platform != "linux"
        or subprocess.run(["unshare", "--mount", *mount], capture_output=True).returncode
    ):
        pytest.skip("needs the right to mount a small file system")
    run = shlex.join([*collect_command, "--out", str(disk), "--steps", "512"])
    script = f"{shlex.join(mount)} && {run}; code=$?; cp -r disk kept; exit $code"
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert f"cannot write to {disk}: the disk is full" in done.stderr and "--resume" in done.stderr
    assert not list(tmp_path.glob("kept/_draft*"))
    assert rows(make(tmp_path / "kept", PLAIN, 8, resume=True)) == rows(plain)


@pytest.fixture
def s3_url(tmp_path):
    """A bucket on an S3 server on loopback. The URL has all that the client would otherwise look up."""
    pytest.importorskip("moto")
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]

    def make_bucket():
        request = urllib.request.Request(f"http://127.0.0.1:{port}/bucket", method="PUT")
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).status == 200
        except OSError:
            assert server.poll() is None, (tmp_path / "s3.log").read_text()
            return False

    arguments = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with open(tmp_path / "s3.log", "w") as log, subprocess.Popen(arguments, stdout=log, stderr=log) as server:
        try:
            wait_until(make_bucket, "the S3 server")
            yield f"s3://name:hunter2@bucket/runs/a?scheme=http&endpoint_override=127.0.0.1:{port}&region=us-east-1"
        finally:
            server.kill()


@pytest.mark.slow
def test_s3_is_written_resumed_and_read(cluster, s3_url, tmp_path, command, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    overrides = ONE | {"runtime_env": {"env_vars": {"AWS_EC2_METADATA_DISABLED": "true"}}}
    overrides |= with_fault(tmp_path, {(0, 4): signal.SIGKILL})
    assert collect(PLAIN, 160, s3_url, overrides=overrides).restarts == 1
    with pytest.raises(ConfigError, match=r"^s3://bucket/runs/a is not empty"):
        collect(PLAIN, 256, s3_url, overrides=overrides)
    assert collect(PLAIN, 256, s3_url, resume=True, overrides=overrides).new_steps == 96
    batches = list(open_dataset(s3_url).steps())
    assert len(batches) == 8
    for batch in batches:
        oracle_of(PLAIN).check(batch)
    code, out, _ = command("inspect", s3_url)
    assert code == 0 and "all match" in out and "hunter2" not in out
