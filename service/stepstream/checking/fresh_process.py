"""Sends the job to a fresh process, as `start` sends it to a worker, and compares the first step there."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import cloudpickle
import numpy as np

from stepstream.checking.findings import Fatal, Finding, running
from stepstream.checking.probe import first_step, named_values, probed_lanes
from stepstream.checking.resets import Leaves
from stepstream_proto.codec import Array
from stepstream_workers import device
from stepstream_workers.envs.build import env_of
from stepstream_workers.loading.job import Job
from stepstream_workers.loading.shipping import pack_job, unpack_job

_MAIN = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as m; m.main(sys.argv[1])"
_WHY = "A worker gets the job by pickle, and `runtime_env`, but not what a script changes in other modules"
_CLOSING_S = 5


class FreshProcess:
    """A process that builds the job and takes one step, while this one goes on checking."""

    def __init__(self, job: Job, variables: dict[str, str]) -> None:
        with running("sending the job"):
            packed = pack_job(job, sys.modules.get("ray.cloudpickle", cloudpickle).Pickler)
        self._folder = tempfile.TemporaryDirectory(prefix="stepstream-check-")
        self._path = Path(self._folder.name)
        (self._path / "job").write_bytes(packed)
        with device.without_preallocation(), (self._path / "output").open("wb") as output:
            command = [sys.executable, "-c", _MAIN, self._folder.name, *map(os.path.abspath, sys.path)]
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | variables | {"PYTHONBREAKPOINT": "0"},
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSING_S)
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()

    def faults(self, here: Leaves, timeout_s: float) -> Iterator[Finding]:
        """What went wrong in it, once it has ended. `here` is this process's first step."""
        try:
            code = self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            yield Finding(
                "worker", f"a fresh process took over cluster.start_timeout_s={timeout_s:g} to start"
            )
            return
        if code:
            output = (self._path / "output").read_text(errors="replace")[-2000:]
            yield Finding("worker", f"a fresh process that got the job ended with {code}", traceback=output)
            return
        there = pickle.loads((self._path / "result").read_bytes())
        if isinstance(there, Finding):
            yield there._replace(kind="worker", message=f"in a fresh process, {there.message}. {_WHY}")
        elif name := next((n for n in here | there if not _is_same(here.get(n), there.get(n))), None):
            message = f"the first step's {name} is different in a fresh process. {_WHY}"
            yield Finding("worker", f"{message}, or draws without the key", is_error=False)


def _is_same(one: Array | None, other: Array | None) -> bool:
    if one is None or other is None or (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return bool(np.allclose(one.astype(float), other.astype(float), rtol=1e-3, atol=1e-5, equal_nan=True))


def main(folder: str) -> None:
    """The fresh process's work."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it closes its environments
    result: Leaves | Finding
    try:
        with running("loading the job"):
            job = unpack_job(Path(folder, "job").read_bytes())
        with running("making the environment"):
            env = env_of(job)
        with probed_lanes(job, env) as source:
            result = named_values(first_step(source))
    except Fatal as fatal:
        result = fatal.finding
    Path(folder, "result").write_bytes(pickle.dumps(result))
