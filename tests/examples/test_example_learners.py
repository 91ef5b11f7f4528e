"""Each example, run as a user runs it. Their budgets are in updates or steps, never in seconds."""

import contextlib
import csv
import importlib.util
import itertools
import re
import secrets
import signal
import struct
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


def learn(folder, script, *args, status=0, complaint="Traceback"):
    """The rows of the example's curve, and the finished process."""
    path = folder / "curve.csv"
    command = [sys.executable, *script, "--csv", path, *args]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)
    assert done.returncode == status, done.stdout + done.stderr
    assert not re.search(complaint, done.stderr), done.stderr
    with path.open() as file:
        curve = [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]
    printed = re.match(r"(?:greedy|sampled) return (\S+) ", done.stdout.splitlines()[-1])
    assert float(printed[1]) == curve[-1]["return"]
    assert done.stdout.count(" updates ") == len(curve), "off a terminal, each score gets one plain line"
    return curve, done


@pytest.mark.parametrize(
    ("name", "untrained", "target"),
    [("apex", 0.5, 0.95), ("recurrent", 200, 300)],
)
@pytest.mark.long
def test_learns_from_a_buffer(tmp_path, name, untrained, target):
    curve, _ = learn(tmp_path, [EXAMPLES / f"{name}.py"])
    assert curve[0]["return"] < untrained
    assert curve[-1]["return"] >= target


def test_dqn_learns_and_an_offline_learner_then_does_from_its_recording(tmp_path):
    for script, *args in ("dqn.py", "--record", "data"), ("offline.py", "data"):
        curve, _ = learn(tmp_path, [EXAMPLES / script], *args)
        assert curve[0]["return"] < 200 < 475 <= curve[-1]["return"]


@pytest.mark.long
def test_her_reaches_goals_that_the_same_learner_misses_without_it(tmp_path):
    curve, _ = learn(tmp_path, [EXAMPLES / "her.py"])
    assert curve[0]["return"] == 0 and curve[-1]["return"] >= 0.95
    without, _ = learn(
        tmp_path, [EXAMPLES / "her.py"], "--no-her", "--updates", str(int(curve[-1]["updates"])), status=1
    )
    assert max(row["return"] for row in without) < 0.05


@pytest.mark.long
def test_sac_learns_within_twenty_thousand_steps(tmp_path):
    curve, _ = learn(tmp_path, [EXAMPLES / "sac.py"])
    assert curve[0]["return"] < -800
    assert curve[-1]["return"] >= -200
    assert curve[-1]["updates"] == 4_500, "it goes on past the target, to the end of its budget"
    assert curve[-1]["steps"] <= 20_000


@pytest.mark.long
def test_apex_falls_short_with_one_frame(tmp_path):
    curve, _ = learn(tmp_path, [EXAMPLES / "apex.py"], "--n-frames", "1", "--updates", "500", status=1)
    assert curve[-1]["updates"] >= 500
    assert max(row["return"] for row in curve) < 0.5


def logged(folder, tag):
    """The (step, value) pairs in a TensorBoard log, whose records are a length, a CRC, an event and a CRC."""
    from tensorboardX.proto.event_pb2 import Event

    (path,) = folder.glob("events.*")
    data = path.read_bytes()
    while data:
        (length,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        yield from ((event.step, value.simple_value) for value in event.summary.value if value.tag == tag)


def test_ppo_learns_from_a_queue_and_logs_to_tensorboard(tmp_path):
    curve, _ = learn(tmp_path, [EXAMPLES / "ppo.py"], "--logdir", "board")
    assert curve[0]["return"] < 200
    assert curve[-1]["return"] >= 475
    steps, returns = zip(*logged(tmp_path / "board", "ppo/greedy_return"), strict=True)
    assert list(steps) == [row["steps"] for row in curve[1:]]
    assert returns == pytest.approx([row["return"] for row in curve[1:]], abs=0.01)
    versions = [version for _, version in logged(tmp_path / "board", "service/policy_version")]
    assert versions == list(range(1, len(curve)))


def kill_after(folder, command, n_scores):
    """Sends SIGKILL once the command has printed that many scores, and waits for its service to end too."""
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            lines = list(itertools.islice(process.stdout, n_scores))
            children = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    assert len(lines) == n_scores
    assert process.returncode == -signal.SIGKILL
    psutil.wait_procs(children, timeout=30)


@pytest.mark.skipif(not importlib.util.find_spec("gymnax"), reason="needs the gymnax extra")
@pytest.mark.long
def test_breakout_killed_and_resumed_ends_as_if_left_alone(tmp_path):
    script = [EXAMPLES / "breakout.py", "--steps", "200000"]
    curve, alone = learn(tmp_path, script, status=1)
    assert [row["steps"] for row in curve] == list(range(0, 200_001, 10_000))
    assert curve[0]["return"] < 1
    assert curve[-1]["return"] > 4

    script += ["--checkpoint", "saved"]
    kill_after(tmp_path, [sys.executable, *script, "--csv", "curve.csv"], n_scores=8)
    resumed_curve, resumed = learn(tmp_path, script, status=1)
    assert 70_000 <= int(re.search(r"resuming at step (\S+)", resumed.stdout)[1].replace(",", "")) < 200_000
    assert resumed_curve == curve
    checksums = [re.search(r"SHA-256 (\w{64})", done.stdout)[1] for done in (alone, resumed)]
    assert checksums[0] == checksums[1]


@pytest.mark.long
def test_two_ranks_teach_one_model_from_lanes_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "600")  # for a busy machine
    # Ray Train prints tracebacks of its own, for a missing dashboard and for calls that it tries again.
    ours = r'File ".*/(data_parallel|stepstream\w*/(?!.*site-packages).*)\.py"'
    curve, done = learn(tmp_path, [EXAMPLES / "data_parallel.py"], complaint=ours)
    assert curve[0]["return"] < 200
    assert curve[-1]["return"] >= 475
    ends = re.findall(r"rank (\d) has weights (\w+), from lanes ([\d ]+)", done.stdout)
    ranks, weights, lanes = zip(*sorted(ends), strict=True)
    assert ranks == ("0", "1")
    assert weights[0] == weights[1]
    assert [list(map(int, own.split())) for own in lanes] == [list(range(32)), list(range(32, 64))]


@contextlib.contextmanager
def serving(config, name, log):
    command = [sys.executable, "-m", "stepstream", "serve", config, "--set", f"name={name}"]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as service:
        try:
            yield service
        finally:
            service.terminate()


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch: pip install torch")
def test_pytorch_learns_from_a_second_process_without_jax(tmp_path):
    name = f"pytorch-{secrets.token_hex(4)}"
    script = ["-X", "importtime", EXAMPLES / "pytorch/learner.py"]
    with serving(EXAMPLES / "pytorch/service.yaml", name, tmp_path / "serve.log") as service:
        curve, done = learn(tmp_path, script, "--name", name)
        assert service.poll() is None, "a learner that leaves must not end the service"
    assert curve[0]["return"] < 200
    assert curve[-1]["return"] >= 475
    imported = set(re.findall(r"^import time:.*\| +(\w+)", done.stderr, re.MULTILINE))
    assert "torch" in imported
    assert not imported & {"jax", "jaxlib"}
    assert "UserWarning" not in done.stderr
