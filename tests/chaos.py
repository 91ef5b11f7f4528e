"""Kills a queue's workers, shards, coordinator and learners at random, then checks every step that came out.

    python tests/chaos.py --kills 200

Then, on nodes in network namespaces of their own, it cuts a worker's node off: briefly, and for good.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np

import probe
import stepstream
from stepstream_proto import tree

ROOT = Path(__file__).resolve().parents[1]
KINDS = ("worker", "shard", "coordinator", "learner")
RECOVERY_S = 10
DEPTH = 4
"""Chunks in each worker's queue."""


def digest(batch):
    crc = 0
    for leaf in tree.leaves((batch.step, batch.first_obs, batch.extras, batch.first_state)):
        crc = zlib.crc32(np.ascontiguousarray(leaf).tobytes(), crc)
    return crc


def learn(name, address, log):
    """A learner process: it notes each chunk before it asks for the next."""
    with stepstream.connect(name, address) as run, open(log, "a", buffering=1) as out:
        for batch in run.steps():
            print(batch.worker, batch.seq, batch.policy_version, digest(batch), file=out)
            time.sleep(0.03)


class Learners:
    def __init__(self, run, folder):
        self._run, self._folder = run, Path(folder)
        self._logs, self._open, self.live = [], [], []
        self.newest = collections.defaultdict(lambda: (-1, 0))
        """Each worker's highest seq so far, with its version."""

    def start(self):
        log = self._folder / f"learner-{len(self._logs)}"
        log.touch()
        self._logs.append(log)
        self._open.append(os.open(log, os.O_RDONLY))
        arguments = ["--learn", self._run.name, self._run.address, log]
        self.live.append((subprocess.Popen([sys.executable, __file__, *arguments]), log))

    def kill(self, index):
        process, _ = self.live.pop(index)
        process.kill()
        process.wait()

    def all_reading(self):
        for process, log in self.live:
            assert process.poll() is None, f"{log.name} ended by itself"
        return all(log.stat().st_size for _, log in self.live)

    def follow(self):
        for descriptor in self._open:
            *lines, unfinished = os.read(descriptor, 1 << 24).split(b"\n")
            os.lseek(descriptor, -len(unfinished), os.SEEK_CUR)
            for line in lines:
                worker, seq, version, _ = map(int, line.split())
                self.newest[worker] = max(self.newest[worker], (seq, version))

    def records(self):
        return [
            [tuple(map(int, line.split())) for line in log.read_text().split("\n")[:-1]] for log in self._logs
        ]

    def close(self):
        while self.live:
            self.kill(0)
        for descriptor in self._open:
            os.close(descriptor)


class Trial:
    """A running queue with two learners."""

    def __init__(self, run, learners):
        self.run, self.learners, self.version = run, learners, 0
        self.recoveries = collections.defaultdict(list)
        learners.start()
        learners.start()
        self.wait_for_flow()

    def wait_for_flow(self, timeout_s=120):
        """Until new weights have come back, from every worker, in chunks that were made after this call."""
        deadline = time.monotonic() + timeout_s
        self.learners.follow()
        workers = range(self.run.config.workers.count)
        wanted = {w: self.learners.newest[w][0] + DEPTH + 2 for w in workers}
        assert self.run.params()["version"] == self.version, "the latest weights were lost"
        self.version += 1
        assert self.run.publish(probe.weights(self.version)) == self.version
        while True:
            self.learners.follow()
            newest = self.learners.newest
            flowing = all(newest[w][0] >= wanted[w] and newest[w][1] == self.version for w in workers)
            if self.learners.all_reading() and flowing:
                return
            assert time.monotonic() < deadline, (
                f"stuck at {dict(newest)}, short of {wanted}: {self.run.stats()}"
            )
            time.sleep(0.02)

    def kill(self, kind, rng):
        stats = self.run.stats()
        began = time.monotonic()
        if kind == "learner":
            self.learners.kill(rng.randrange(2))
            self.learners.start()
        else:
            actors = {"worker": stats.workers, "shard": stats.shards}.get(kind)
            os.kill(rng.choice(actors).pid if actors else stats.coordinator_pid, signal.SIGKILL)
        self.wait_for_flow()
        self.recoveries[kind].append(time.monotonic() - began)

    def verdict(self):
        """Counts of steps that were checked, wrong, lost and repeated."""
        self.learners.follow()
        due = {worker: seq + 1 for worker, (seq, _) in self.learners.newest.items()}
        self.wait_for_flow()  # a queue moves this far only once all before it is acknowledged
        lost_by_ledger = self.run.stats().steps_lost
        oracle, logs = probe.Oracle.of(self.run.config), self.learners.records()
        seen = collections.Counter(record[:2] for log in logs for record in log)
        in_hand = collections.Counter(log[-1][:2] for log in logs if log)  # when each learner was killed
        chunks = {
            "checked": seen.total(),
            "wrong": sum(digest(oracle.step_batch(*r[:3])) != r[3] for log in logs for r in log),
            "lost": sum((worker, seq) not in seen for worker, end in due.items() for seq in range(end)),
            "repeated": sum(max(0, count - 1 - in_hand[name]) for name, count in seen.items()),
            "unacknowledged": sum(min(count - 1, in_hand[name]) for name, count in seen.items()),
        }
        steps = {name: count * self.run.spec.chunk_steps for name, count in chunks.items()}
        return steps | {"lost": max(steps["lost"], lost_by_ledger)}


@contextlib.contextmanager
def trial(address=None, workers=3, **replay):
    config = probe.config(
        workers={"count": workers, "envs": 16, "unroll": 8},
        frame_stack={"n_frames": 3},
        replay={"mode": "queue", "capacity": workers * DEPTH * 16 * 8, "shards": 2} | replay,
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        stepstream.start(config, address=address) as run,
        contextlib.closing(Learners(run, folder)) as learners,
    ):
        yield Trial(run, learners)


def kill_at_random(kills, seed, **replay):
    """The verdict, and the seconds that each kill took to recover from, by kind."""
    rng = random.Random(seed)
    kinds = [KINDS[i % len(KINDS)] for i in range(kills)]
    rng.shuffle(kinds)
    with trial(**replay) as under_test:
        for kind in kinds:
            time.sleep(rng.random() * 0.1)  # so that kills land at any point of the protocol
            under_test.kill(kind, rng)
        return under_test.verdict(), under_test.recoveries


def cut_a_node_off():
    """The verdict, and the seconds until the node's worker ran elsewhere. It makes namespaces."""
    from cluster.ray_nodes import HEAD, RayNodes

    with (
        tempfile.TemporaryDirectory() as folder,
        RayNodes(Path(folder), gpus=[0, 0], missed_checks=5) as nodes,
    ):
        (packages,) = Path(folder).glob("venv/lib/python*/site-packages")
        (packages / "stepstream.pth").write_text(
            "\n".join(str(ROOT / p) for p in ("proto", "workers", "service"))
        )
        output = nodes.head.check(sys.executable, __file__, "--cut", f"{HEAD}:6379")
    return json.loads(re.search("^outcome: (.*)", output, re.MULTILINE)[1])


def cut_from_the_head(address):
    def set_link(node, state):
        subprocess.run(["ip", "link", "set", f"port{int(node.rpartition('.')[2]) - 2}", state], check=True)

    with trial(address, shards=1) as under_test:
        run = under_test.run
        spared = {address.partition(":")[0], run.stats().shards[0].node}
        victim = next(worker for worker in run.stats().workers if worker.node not in spared)
        set_link(victim.node, "down")
        time.sleep(3)  # less than Ray takes to give a node up
        set_link(victim.node, "up")
        under_test.wait_for_flow()
        set_link(victim.node, "down")
        began = time.monotonic()
        under_test.wait_for_flow(240)
        seconds = time.monotonic() - began
        assert run.stats().workers[victim.index].node != victim.node
        set_link(victim.node, "up")  # the worker's old self can now reach the shard again
        for _ in range(10):
            under_test.wait_for_flow()
        print("outcome:", json.dumps([under_test.verdict(), seconds]))


def is_clean(verdict):
    return verdict["checked"] > 0 and verdict["wrong"] == verdict["lost"] == verdict["repeated"] == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=("shared", "calls", "node"), help="one of its three parts")
    parser.add_argument("--learn", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("--cut", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.cut:
        return cut_from_the_head(options.cut)
    if options.learn:
        return learn(*options.learn)
    passed, half = True, options.kills // 2
    for part, kills in (("shared", half), ("calls", options.kills - half)):
        if options.only in (None, part):
            shared = part == "shared"
            verdict, recoveries = kill_at_random(kills, options.seed + shared, shared_memory=shared)
            print(f"{kills} kills, shared_memory={shared}; steps: {verdict}")
            for kind, seconds in recoveries.items():
                print(f"  {kind}: flowing in {np.median(seconds):.1f} s, at worst {max(seconds):.1f} s")
            passed &= is_clean(verdict) and all(max(s) <= RECOVERY_S for s in recoveries.values())
    if options.only in (None, "node"):
        verdict, seconds = cut_a_node_off()
        print(f"a node cut off and restored; steps: {verdict}")
        print(f"  its worker ran elsewhere after {seconds:.0f} s")
        passed &= is_clean(verdict)
    return 0 if passed else "FAILED"


if __name__ == "__main__":
    sys.exit(main())
