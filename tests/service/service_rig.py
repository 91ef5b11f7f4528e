"""What the tests of a live service share."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import probe

TESTS = Path(__file__).resolve().parents[1]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


slow_on_ray = pytest.mark.parametrize("backend", ["inline", slow("ray")], indirect=True)
"""For a test of both backends, whose run on Ray `make test` leaves out."""


def config(**sections):
    """The probe, always with the same shapes, so that its program is compiled once for all these tests."""
    return probe.config(frame_stack={"n_frames": 3}, **sections)


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s in vain"
        time.sleep(0.02)
    return result


def kill(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)


def freeze(pid):
    """Returns once it has stopped: on a busy machine, its threads go on answering after the signal."""
    (process := psutil.Process(pid)).suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
    return process


def python(*arguments, **options):
    """Another process, which can import the probe and does not inherit this one's Ray."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=variables, **pipes, **options)


def output_of(process, code=0):
    out, err = process.communicate(timeout=200)
    assert process.returncode == code, out + err
    return out if code == 0 else err


def is_balanced(stats):
    return stats.steps_produced == stats.steps_stored + stats.steps_in_flight + stats.steps_lost
