"""Sends the job to a fresh process, as `start` sends it to a worker, and compares the first step there."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import cloudpickle
import numpy as np

from stepstream.checking.findings import Fatal, Finding, running, warning
from stepstream.checking.probe import probe_of
from stepstream.checking.values import Leaves
from stepstream_proto.codec import Array
from stepstream_workers import device
from stepstream_workers.envs.build import env_of
from stepstream_workers.loading.job import Job
from stepstream_workers.loading.shipping import pack_job, unpack_job

_MAIN = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as m; m.main(sys.argv[1])"
_WHY = "A worker gets the job by pickle, and `runtime_env`, but not what a script changes in other modules"
_CLOSING_S = 5


@contextlib.contextmanager
def fresh_process(
    job: Job, variables: dict[str, str]
) -> Iterator[Callable[[Leaves, float], Iterator[Finding]]]:
    """Runs a process that builds the job and takes one step, while the block goes on. Gives its `_faults`."""
    with running("sending the job"):
        packed = pack_job(job, sys.modules.get("ray.cloudpickle", cloudpickle).Pickler)
    with tempfile.TemporaryDirectory(prefix="stepstream-check-") as folder:
        Path(folder, "job").write_bytes(packed)
        with device.without_preallocation(), Path(folder, "output").open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, folder, *map(os.path.abspath, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | variables | {"PYTHONBREAKPOINT": "0"},
            )
        try:
            yield functools.partial(_faults, process, Path(folder))
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_CLOSING_S)
            process.kill()
            process.wait()


def _faults(
    process: subprocess.Popen[bytes], folder: Path, here: Leaves, timeout_s: float
) -> Iterator[Finding]:
    """What went wrong in the fresh process, once it has ended. `here` is this process's first step."""
    try:
        code = process.wait(timeout_s)
    except subprocess.TimeoutExpired:
        yield Finding("worker", f"a fresh process took over cluster.start_timeout_s={timeout_s:g} to start")
        return
    if code:
        output = (folder / "output").read_text(errors="replace")[-2000:]
        yield Finding("worker", f"a fresh process that got the job ended with {code}", traceback=output)
    elif isinstance(there := pickle.loads((folder / "result").read_bytes()), Finding):
        yield there._replace(kind="worker", message=f"in a fresh process, {there.message}. {_WHY}")
    elif name := next((n for n in here | there if not _is_same(here.get(n), there.get(n))), None):
        yield warning(
            "worker",
            f"the first step's {name} is different in a fresh process. {_WHY}, or draws without the key",
        )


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
        with probe_of(job, env) as probe:
            result = probe.first_values
    except Fatal as fatal:
        result = fatal.finding
    Path(folder, "result").write_bytes(pickle.dumps(result))
