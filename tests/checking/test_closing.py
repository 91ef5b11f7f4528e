"""`check` and `play` close every host environment that they make, also when it fails."""

import contextlib
import uuid
from pathlib import Path

import gymnasium as gym
import pytest

import stepstream
from stepstream.checking import CheckError
from stepstream_workers.loading.job import Job
from stepstream_workers.playing import player_of


class Noted(gym.Env):
    """While it is open, it has a file in `folder`."""

    action_space = observation_space = gym.spaces.Discrete(2)

    def __init__(self, folder, fails=False, render_mode=None):
        self.render_mode, self._fails, self._t = render_mode, fails, 0
        self._file = Path(folder, uuid.uuid4().hex)
        self._file.touch()
        Path(folder, "made").touch()

    def reset(self, **_):
        self._t = 0
        return 0, {}

    def step(self, action):
        self._t += 1
        if self._fails and self._t == 5:
            raise KeyError("mine")
        return 1, 1.0, self._t == 6, False, {}

    def render(self):
        return gym.spaces.Box(0, 9, (2, 2, 3), "uint8").low

    def close(self):
        self._file.unlink(missing_ok=True)


def files(folder):
    return [path.name for path in folder.iterdir()]


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("backend", ["inline", pytest.param("ray", marks=pytest.mark.slow)])
def test_check(tmp_path, backend, fails):
    env = {"id": Noted, "kwargs": {"folder": str(tmp_path), "fails": fails}}
    config = {"env": env, "backend": backend, "workers": {"envs": 4, "unroll": 4}}
    with pytest.raises(CheckError, match="mine") if fails else contextlib.nullcontext():
        stepstream.check(config, steps=8)
    assert files(tmp_path) == ["made"]


def test_check_times_a_factory_and_closes_what_it_made(tmp_path):
    report = stepstream.check(
        lambda: Noted(tmp_path), {"backend": "inline", "workers.envs": 32, "workers.unroll": 4}, steps=8
    )
    assert report.speed.envs == report.spec.envs == 32 and files(tmp_path) == ["made"]


@pytest.mark.parametrize("fails", [False, True])
def test_play(tmp_path, fails):
    with pytest.raises(KeyError, match="mine") if fails else contextlib.nullcontext():
        player_of(Job(Noted, {"folder": tmp_path, "fails": fails})).play(10)
    assert files(tmp_path) == ["made"]
