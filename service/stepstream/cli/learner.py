"""A learner that runs beside its service, as a child of `serve`.

Whatever ends the two, the learner ends first if it can, so it may still save its state; the service's last
checkpoint follows.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence

import psutil

from stepstream.cli.options import say
from stepstream.cli.view import watch
from stepstream.run import Run
from stepstream.runtime.ray.discovery import ADDRESS_VARIABLE, NAME_VARIABLE, STOPPED_CODE

_POLL_S = 0.1
_GRACE_S = 20.0
"""How long a learner has to end: once its service has, and again after a signal."""
_EXEC_S = 1.0
"""The longest that a process is waited for to finish an `exec`."""
_MARK_VARIABLE = "STEPSTREAM_LEARNER"
"""A variable that marks the learner's processes, even those whose parent has gone."""


def check_program(command: Sequence[str]) -> None:
    """Raises ValueError unless the command's program can be run."""
    if shutil.which(command[0]) is None:
        raise ValueError(
            f"the learner's program {command[0]!r} is missing, or not executable; "
            "write it like `-- python train.py` or `-- bash train.sh`"
        )


class LearnerProcess:
    """A running command, and the processes that it starts."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        self._mark = secrets.token_hex(8)
        self._process = subprocess.Popen(command, env={**os.environ, **variables, _MARK_VARIABLE: self._mark})
        self._learner = psutil.Process(self._process.pid)
        self._found = {self._learner}

    @property
    def exit_code(self) -> int | None:
        """Its exit code as a shell gives it, or None while it runs."""
        code = self._process.poll()
        return 128 - code if code is not None and code < 0 else code

    def wait(self, timeout_s: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_s)

    def end(self, sign: int | None, grace_s: float = _GRACE_S) -> None:
        """Sends the signal, if any, to them all, and kills those that are left after `grace_s`.

        A process that they start meanwhile, perhaps to save their state, is signalled once they have ended.
        """
        give_up = time.monotonic() + grace_s
        while (family := self._family()) and time.monotonic() < give_up:
            if sign is not None:
                _send(family, sign)
            sign = sign or signal.SIGTERM
            while any(map(_is_alive, family)) and time.monotonic() < give_up:
                time.sleep(_POLL_S)
        if family:
            say(f"the learner has not ended in {grace_s:g} s, so it is killed")
        while family and time.monotonic() < give_up + _GRACE_S:
            _send(family, signal.SIGKILL)
            family = self._family()
        self.wait(grace_s)

    def _family(self) -> list[psutil.Process]:
        """The live processes that descend from the learner or have its mark.

        The learner comes first, so that a signal ends it before it can see a child's end, and exit with 0.
        """
        with contextlib.suppress(psutil.Error):
            self._found.update(self._learner.children(recursive=True))
        seen: set[int] = set()
        while new := set(psutil.pids()) - seen:  # One may fork, and exit before it is looked at.
            seen |= new
            for pid in new:
                with contextlib.suppress(psutil.Error):
                    process = psutil.Process(pid)
                    if (
                        process.create_time() >= self._learner.create_time()
                        and _mark_of(process) == self._mark
                    ):
                        self._found.add(process)
        return sorted(filter(_is_alive, self._found), key=lambda process: process != self._learner)


def run_learner(run: Run, command: Sequence[str], as_json: bool, seconds: float | None) -> int:
    """Runs the learner until it ends, the service does, a signal comes or time is up. Returns the exit code.

    That is the learner's own, except that an end on request is no failure.
    """
    signals: list[int] = []
    for each in (signal.SIGINT, signal.SIGTERM):  # The second stays, or it could cut the last checkpoint.
        signal.signal(each, lambda number, _: signals.append(number))
    learner = LearnerProcess(command, {NAME_VARIABLE: run.name, ADDRESS_VARIABLE: run.address})
    try:
        is_asked = watch(run, as_json, seconds, lambda: signals or learner.exit_code is not None)
        # A learner may hear of a stop, and exit, while the last checkpoint is still being saved.
        if run.wait(0) or run._backend.is_stopping:
            is_asked = True
            learner.wait(_GRACE_S)
    finally:
        sign = signals[0] if signals else signal.SIGTERM
        learner.end(None if sign == signal.SIGINT and os.isatty(0) else sign)  # A terminal signals it too.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    code = 128 + signal.SIGKILL if learner.exit_code is None else learner.exit_code
    say(f"the learner exited with code {code}")
    return 0 if is_asked and code == STOPPED_CODE else code


def _mark_of(process: psutil.Process) -> str | None:
    """A process's mark. In the middle of an `exec` its environment reads as empty, so that is waited out."""
    give_up, was_idle = time.monotonic() + _EXEC_S, False
    while not (variables := process.environ()) and not was_idle and time.monotonic() < give_up:
        was_idle = process.status() not in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        time.sleep(0.001)
    return variables.get(_MARK_VARIABLE)


def _send(processes: Sequence[psutil.Process], sign: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(sign)


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
