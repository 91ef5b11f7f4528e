"""How a worker on Ray ends and starts: its environments are closed, and the log says what happened."""

import logging
import os
import threading
import time
import uuid
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
from service_rig import config, kill, output_of, python, wait_until

import stepstream
from stepstream.runtime.ray.launch import RayDeployment

LANES = 2


class Marked(gym.Wrapper):
    """Has a file in `folder` while it is open. Other files there make it raise, hang, or close slowly."""

    def __init__(self, folder):
        super().__init__(gym.make("CartPole-v1"))
        self.folder, self.thread = Path(folder), threading.get_ident()
        self.mark = self.folder / f"open-{os.getpid()}-{uuid.uuid4().hex}"
        self.mark.touch()

    def step(self, action):
        if (self.folder / "raise").exists():
            (self.folder / "raise").unlink()
            raise ConnectionError("the licence server went away\nand will not be back")
        while (self.folder / "hang in step").exists():
            (self.folder / "hanging").touch()
            time.sleep(0.1)
        return super().step(action)

    def close(self):
        while (self.folder / "hang in close").exists():
            time.sleep(0.1)
        assert threading.get_ident() == self.thread or (self.folder / "hanging").exists()
        self.mark.unlink()


def hosted(folder, **sections):
    env = {"id": f"{__file__}:Marked", "kwargs": {"folder": str(folder)}}
    own = {"env": env, "workers": {"count": 1, "envs": LANES, "unroll": 8}, "replay": {"capacity": 256}}
    return stepstream.load_config(own, sections)


def pids_with_open(folder):
    return {int(path.name.split("-")[1]) for path in folder.glob("open-*")}


@pytest.mark.slow
def test_environments_are_closed_at_a_retirement_a_failure_and_a_stop(cluster, tmp_path, caplog, monkeypatch):
    def end_later(actors, number):
        time.sleep(2.5)  # its shard has told it by then that it is shut out
        was_alive.append(psutil.Process(retired).status() != psutil.STATUS_ZOMBIE)
        end_worker(actors, number)

    end_worker, was_alive = RayDeployment.end_worker, []
    monkeypatch.setattr(RayDeployment, "end_worker", end_later)
    settings = hosted(tmp_path, workers={"count": 2}, eval={"workers": 1, "envs": LANES})
    with stepstream.start(settings) as run:
        failing, retired, evaluator = (each.pid for each in (*run.stats().workers, *run.stats().eval_workers))
        run.evaluate()
        assert pids_with_open(tmp_path) == {failing, retired, evaluator}
        run.scale(workers=1)
        wait_until(lambda: was_alive)
        assert was_alive == [True], "Ray logs a worker that ends itself as dead"
        assert pids_with_open(tmp_path) == {failing, evaluator}
        assert not [record for record in caplog.records if record.levelno >= logging.WARNING]

        (tmp_path / "raise").touch()
        wait_until(lambda: run.stats().worker_restarts and run.stats().live_workers)
        assert pids_with_open(tmp_path) == {run.stats().workers[0].pid, evaluator}
        assert "ConnectionError: the licence server went away" in caplog.text and "in step" in caplog.text
        assert "has restarted" not in caplog.text
    assert pids_with_open(tmp_path) == set()


@pytest.mark.slow
def test_environments_are_closed_at_the_end_of_a_collection(cluster, tmp_path):
    assert stepstream.collect(hosted(tmp_path), 32, tmp_path / "data", progress=False).steps == 32
    assert pids_with_open(tmp_path) == set()


@pytest.mark.slow
def test_a_simulators_os_error_in_a_collection_is_not_blamed_on_the_disk(cluster, tmp_path):
    class Unlicensed(gym.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps > 20:
                raise ConnectionError("no licence")
            return super().step(action)

    settings = {"env": lambda: Unlicensed(gym.make("CartPole-v1")), "workers": {"count": 1, "envs": 2}}
    with pytest.raises(stepstream.ServiceError, match=r"(?s)in step.*ConnectionError: no licence"):
        stepstream.collect(settings, 100_000, tmp_path / "data", progress=False)


@pytest.mark.slow
@pytest.mark.parametrize(("where", "left_open"), [("step", 0), ("close", 1)])
def test_an_environment_that_hangs_does_not_hold_up_a_stop(cluster, tmp_path, where, left_open):
    with stepstream.start(hosted(tmp_path)) as run:
        worker = psutil.Process(run.stats().workers[0].pid)
        (tmp_path / f"hang in {where}").touch()
        wait_until(lambda: where == "close" or (tmp_path / "hanging").exists())
    assert len(pids_with_open(tmp_path)) == left_open
    wait_until(lambda: not worker.is_running())


@pytest.mark.slow
def test_a_long_start_shows_progress_and_a_death_with_no_error_is_logged(cluster, monkeypatch, caplog):
    monkeypatch.setattr("stepstream.control.supervisor.supervisor.LONG_S", 0)
    with stepstream.start(config(workers={"count": 1}, replay={"mode": "queue"})) as run:
        assert {record.levelname for record in caplog.records} == {"INFO"}
        assert {message.partition(":")[0] for message in caplog.messages} <= {"starting", "compiling"}
        kill(run.stats().workers[0].pid)
        wait_until(lambda: "worker 0 has restarted: its process was killed" in caplog.text)
        kill(run.stats().shards[0].pid, run.stats().coordinator_pid)
        wait_until(lambda: all(f"{who} has restarted" in caplog.text for who in ("shard 0", "coordinator")))


@pytest.mark.parametrize(
    ("set_up", "shown"),
    [
        ("", "compiling\n"),
        ("logging.basicConfig()", "INFO:stepstream.progress:compiling\n"),
        ("logging.getLogger('stepstream').setLevel('WARNING')", ""),
        ("logging.getLogger('stepstream.progress').setLevel('WARNING')", ""),
    ],
)
def test_progress_is_shown_once_unless_the_user_turns_it_off(set_up, shown):
    script = f"import logging; {set_up}\nfrom stepstream.support.waiting import progress\n"
    assert output_of(python("-c", script + "progress.info('compiling'); exit(1)"), 1) == shown
