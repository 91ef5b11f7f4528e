"""A folder's lock ends with its block or its process, whatever that process has forked."""

import contextlib
import signal
import subprocess
import sys

import pytest

from stepstream import ConfigError
from stepstream.checkpoints.folder import Checkpoints
from stepstream.datasets.format.store import Store

# A helper lives until standard input closes. The parent goes on when it is sent SIGUSR1.
PROGRAM = """
import ctypes, os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
from stepstream.checkpoints.folder import Checkpoints
from stepstream.datasets.format.store import Store

kind, folder, fork = sys.argv[1:]
with {"Checkpoints": Checkpoints, "Store": Store}[kind](folder).claimed():
    if (child := ctypes.PyDLL(None).fork() if fork == "in C" else os.fork()) == 0:
        if fork == "leaves":
            sys.exit()
        print("forked", flush=True)
        sys.stdin.read()
        os._exit(0)
    if fork == "leaves":
        print("forked" if os.waitpid(child, 0)[1] == 0 else "the child failed", flush=True)
    signal.sigwait([signal.SIGUSR1])
print("closed", flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def holder(kind, folder, fork):
    """A process that holds the folder and has forked."""
    command = [sys.executable, "-c", PROGRAM, kind.__name__, folder, fork]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "forked\n"
            assert is_locked(kind, folder)
            yield process
        finally:
            process.kill()


def is_locked(kind, folder):
    try:
        with kind(folder).claimed():
            return False
    except ConfigError:
        return True


@pytest.mark.parametrize(("kind", "fork"), [(Checkpoints, "stays"), (Store, "in C"), (Store, "leaves")])
def test_the_lock_ends_with_the_parents_block(tmp_path, kind, fork):
    with holder(kind, tmp_path, fork) as process:
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "closed\n"
        assert not is_locked(kind, tmp_path)


@pytest.mark.parametrize("kind", [Checkpoints, Store])
def test_the_lock_ends_with_the_parents_death(tmp_path, kind):
    with holder(kind, tmp_path, "stays") as process:
        process.kill()
        process.wait()
        assert not is_locked(kind, tmp_path)
