"""`serve CONFIG -- COMMAND`, as real processes."""

import contextlib
import json
import signal
import sys

import psutil
import pytest
from service_rig import config, output_of, python, wait_until

import stepstream
from stepstream.cli.learner import LearnerProcess

# On SIGTERM it saves its state, which needs the service to outlive it.
LEARNER = """
import signal, sys, stepstream

signals = []
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
with stepstream.connect() as run:
    print(run.name, run.restored() is not None, flush=True)
    while not signals:
        run.wait(0.1)
    run.checkpoint(extra={"updates": 7})
sys.exit(5)
"""


@pytest.fixture
def path(tmp_path):
    settings = config(workers={"count": 1, "max_policy_lag": 3}, checkpoint={"dir": str(tmp_path / "saved")})
    (tmp_path / "run.json").write_text(json.dumps(settings))
    return tmp_path / "run.json"


def command(*arguments):
    return python("-m", "stepstream", *arguments)


@pytest.mark.slow
def test_a_signal_ends_the_learner_first_and_a_second_run_carries_on(path):
    with command("serve", path, "--resume", "--", sys.executable, "-c", LEARNER) as process:
        try:
            name, was_restored = process.stdout.readline().split()
            assert was_restored == "False"
            assert name in [each["name"] for each in json.loads(output_of(command("list", "--json")))]
            assert "embedded Ray" in output_of(command("logs", name), code=1)
        finally:
            process.terminate()
        output_of(process, code=5)
    saved = sorted(path.parent.glob("saved/ckpt*"))
    assert [(each / "learner.bin").exists() for each in saved] == [True, False]

    again = (
        "import stepstream as s; print(s.connect().restored()['updates'], flush=True); raise SystemExit(1)"
    )
    with command("serve", path, "--resume", "--", sys.executable, "-c", again) as process:
        assert process.stdout.readline() == "7\n"
        output_of(process, code=1)


@pytest.mark.slow
def test_a_learner_whose_time_is_up_has_not_failed(path):
    errors = (process := command("serve", path, "--seconds=0.1", "--", "sleep", "600")).communicate(
        timeout=200
    )[1]
    assert process.returncode == 0 and "the learner exited with code 143" in errors
    assert (path.parent / "saved/ckpt-00000001/service.bin").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("last_words", "code"), [("pass", 0), ("open('/absent/weights', 'w')", 1)])
def test_after_a_stop_only_the_learners_own_error_fails_the_job(path, last_words, code):
    learner = (
        "import stepstream\nrun = stepstream.connect()\nprint(run.name, flush=True)\n"
        f"try:\n    run.wait()\n    run.stats()\nfinally:\n    {last_words}"
    )
    with command("serve", path, "--", sys.executable, "-c", learner) as process:
        output_of(command("stop", process.stdout.readline().strip()))
        output_of(process, code=code)


@pytest.mark.parametrize("program", ["sleep 600", f"{'env ' * 300}sleep 600"], ids=["asleep", "in exec"])
def test_what_a_learner_left_running_is_ended(tmp_path, monkeypatch, program):
    """Each `env` replaces itself with the next, so the second child is often met in the middle of an exec."""
    monkeypatch.setattr("stepstream.cli.learner._POLL_S", 0.001)
    for _ in range(40):
        learner = LearnerProcess(["sh", "-c", f"{program} & echo $! > {tmp_path}/pid"], {})
        learner.wait(30)
        child = psutil.Process(int((tmp_path / "pid").read_text()))
        learner.end(signal.SIGTERM)
        with contextlib.suppress(psutil.NoSuchProcess):
            status = child.status()
            child.kill()
            assert status == psutil.STATUS_ZOMBIE
        assert learner.exit_code == 0


def test_what_a_learner_starts_as_it_ends_is_ended_too(tmp_path):
    last_words = f"sleep 600 & echo \\$! > {tmp_path}/pid; exit 3"
    script = f'trap "{last_words}" TERM; : > {tmp_path}/ready; while :; do sleep 0.01; done'
    learner = LearnerProcess(["sh", "-c", script], {})
    wait_until((tmp_path / "ready").exists, 30)
    learner.end(signal.SIGTERM)
    wait_until(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())), 30)
    assert learner.exit_code == 3


def test_a_learner_that_ignores_the_signal_is_killed_with_its_children(tmp_path):
    script = f"trap '' TERM; sleep 600 & echo $! > {tmp_path}/new; mv {tmp_path}/new {tmp_path}/pid; wait"
    learner = LearnerProcess(["sh", "-c", script], {})
    wait_until((tmp_path / "pid").exists, 30)
    child = psutil.Process(int((tmp_path / "pid").read_text()))
    learner.end(signal.SIGTERM, grace_s=0.2)
    wait_until(lambda: learner.exit_code is not None and not child.is_running(), 30)
    assert learner.exit_code == 128 + signal.SIGKILL


def test_connect_without_a_name_says_where_one_comes_from(monkeypatch):
    monkeypatch.delenv("STEPSTREAM_NAME", raising=False)
    with pytest.raises(ValueError, match="needs the `name` in the service's config"):
        stepstream.connect()
