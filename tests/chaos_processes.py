"""What runs in a chaos trial's other processes: the workers' policy, and the learners."""

import base64
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

import probe
import stepstream
from stepstream_proto import tree

POLICY = f"{Path(__file__).resolve()}:make_policy"
_CHUNK_S = 0.15


def make_policy(env, key, folder):
    """The probe's. It slows its worker down, and notes in `folder` each fresh start and each chunk."""
    from stepstream_workers.compiled.unroll import Unroll

    def start(unroll, seq=0, start=Unroll.start):
        Path(folder, f"fresh {unroll.worker} {seq}").touch()
        start(unroll, seq)

    def dispatch(unroll, dispatch=Unroll.dispatch):
        time.sleep(_CHUNK_S)
        Path(folder, f"begun {unroll.worker} {unroll.seq}").touch()
        return dispatch(unroll)

    Unroll.start, Unroll.dispatch = start, dispatch
    return probe.make_policy(env, key)


def noted(folder, what):
    """The (worker, seq) of each chunk that was "begun", or that was a "fresh" start."""
    return {tuple(map(int, path.name.split()[1:])) for path in Path(folder).glob(f"{what} *")}


class Seen(NamedTuple):
    """A chunk that a learner was given."""

    worker: int
    seq: int
    version: int
    digest: int

    @staticmethod
    def of(batch):
        crc = 0
        for leaf in tree.leaves((batch.step, batch.first_obs, batch.extras, batch.first_state)):
            crc = zlib.crc32(np.ascontiguousarray(leaf).tobytes(), crc)
        return Seen(batch.worker, batch.seq, batch.policy_version, crc)


class Learner:
    """A learner's process, and what it has logged."""

    def __init__(self, run, log):
        log.touch()
        self._log, self._read = log, 0
        self.chunks, self.samples = [], []
        self.process = subprocess.Popen([sys.executable, __file__, run.name, run.address, log])

    def catch_up(self):
        with open(self._log, "rb") as file:
            file.seek(self._read)
            *lines, _unfinished = file.read().split(b"\n")
        for line in lines:
            self._read += len(line) + 1
            record = pickle.loads(base64.b64decode(line))
            if isinstance(record, stepstream.Transition):
                self.samples.append(record)
            else:
                self.chunks.append(Seen(*record))


def _learn(name, address, log):
    """It logs each chunk before it asks for the next. From a buffer it samples too."""

    def note(record):
        os.write(out, base64.b64encode(pickle.dumps(record)) + b"\n")

    def sample():
        try:
            for batch in run.batches(128):
                note(batch)
                if run.config.replay.sampler == "prioritized":
                    run.update_priorities(batch.key, 1 + abs(batch.reward))
                time.sleep(0.2)
        finally:
            traceback.print_exc()
            os._exit(1)

    out = os.open(log, os.O_WRONLY | os.O_APPEND)
    with stepstream.connect(name, address) as run:
        if run.config.replay.mode == "buffer":
            threading.Thread(target=sample, daemon=True).start()
        for batch in run.steps():
            note(tuple(Seen.of(batch)))
            time.sleep(0.08 if run.config.replay.mode == "queue" else 0)


if __name__ == "__main__":
    _learn(*sys.argv[1:])
