"""`check` sends the job to a fresh process, and so finds what would fail only under `start`."""

import os
import subprocess
import threading

import broken_envs
import pytest

import stepstream
from stepstream.checking import CheckError
from stepstream.envs import make_env


def checked(env):
    return stepstream.check({"env": env}, steps=2, measure=False)


def test_what_cannot_be_pickled_is_refused():
    lock = threading.Lock()
    with pytest.raises(CheckError, match=r"cannot be sent to workers: cannot pickle '_thread\.lock'"):
        checked(lambda: lock and make_env())


def test_an_inline_job_need_not_be_pickled_and_starts_no_process(monkeypatch):
    lock = threading.Lock()
    monkeypatch.setattr(subprocess, "Popen", None)
    config = {"env": lambda: lock and make_env(), "backend": "inline"}
    assert stepstream.check(config, steps=2, measure=False).steps == 64


def test_what_a_script_added_to_a_module_is_missed_there(monkeypatch):
    monkeypatch.setattr(broken_envs, "GRAVITY", 3.0, raising=False)
    with pytest.raises(CheckError, match=r"(?s)\[worker\]: in a fresh process.*has no attribute 'GRAVITY'"):
        checked(lambda: make_env(gravity=broken_envs.GRAVITY))


@pytest.mark.slow
def test_a_value_that_differs_there_gets_a_warning(monkeypatch):
    monkeypatch.setattr(broken_envs, "FORCE", 3.0, raising=False)
    report = checked(lambda: make_env(force_magnitude=getattr(broken_envs, "FORCE", 10.0)))
    (warning,) = (finding for finding in report.warnings if finding.kind == "worker")
    assert "next_obs is different in a fresh process" in warning.message


@pytest.mark.slow
def test_it_has_the_workers_variables():
    config = {"env": lambda: make_env(**{os.environ.get("SETTING", "gravity"): 1})}
    with pytest.raises(CheckError, match=r"\[worker\].* takes no argument 'gravy'"):
        stepstream.check(config, {"runtime_env.env_vars.SETTING": "gravy"}, steps=2, measure=False)
