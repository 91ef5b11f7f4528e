"""What every test shares: one embedded Ray, repeatable property tests, JAX on the CPU and a hang guard."""

import faulthandler
import os
import signal

import pytest
from hypothesis import settings

settings.register_profile("stepstream", derandomize=True, deadline=None, database=None)
settings.load_profile("stepstream")

_HANG_S = 300
_HANG_LONG_S = 1200
_STDERR = pytest.StashKey[int]()


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
    if "gpu" not in config.getoption("markexpr").replace("not gpu", ""):
        os.environ["JAX_PLATFORMS"] = "cpu"
    config.stash[_STDERR] = os.dup(2)  # The real one: during a test it is captured.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A test that hangs, even in C, prints every thread's stack and ends the run."""
    is_long = any(item.get_closest_marker(name) for name in ("slow", "suite", "gpu"))
    limit_s = _HANG_LONG_S if is_long else _HANG_S
    faulthandler.dump_traceback_later(limit_s, exit=True, file=item.config.stash[_STDERR])
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


@pytest.fixture(scope="session")
def cluster():
    """One embedded Ray, which `stepstream.start` then reuses, for all the tests that ask for it."""
    from stepstream.runtime.ray import open_cluster

    with open_cluster() as opened:
        yield opened


@pytest.fixture(scope="class", params=["inline", "ray"])
def backend(request):
    """The config's `backend`, for a test that must hold on both."""
    if request.param == "ray":
        request.getfixturevalue("cluster")
    return request.param
