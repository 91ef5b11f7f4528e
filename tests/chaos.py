"""Deals faults that overlap to a queue, a buffer and a collection, and checks every step that comes out.

    python tests/chaos.py --faults 200

Two of the services also record. Then, on nodes in network namespaces of their own, it cuts a worker's
node off: briefly, and for good.
`chaos_faults` has the faults, and `chaos_trials` the checks.
"""

import argparse
import contextlib
import itertools
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from chaos_faults import OVERLAPPING, Victims, is_gone, wait_for
from chaos_trials import FAILURES, BufferTrial, CollectTrial, QueueTrial
from cluster.ray_nodes import HEAD, RayNodes
from stepstream.runtime.ray import open_cluster
from stepstream.support.waiting import Deadline

ROOT = Path(__file__).resolve().parents[1]
TRIALS = {
    "queue": (QueueTrial, {}),
    "queue-calls": (QueueTrial, {"shared_memory": False, "records": True}),
    "queue-relays": (QueueTrial, {"has_relays": True}),
    "buffer": (BufferTrial, {"records": True}),
    "buffer-calls": (
        BufferTrial,
        {"shared_memory": False, "sampler": "prioritized", "samples_per_insert": 1},
    ),
    "collect": (CollectTrial, {}),
}


def run_trial(name, faults, rng, seconds=None, **settings):
    """Deals each fault once the trial has recovered from the last, and returns the verdict."""
    (kind, own), deadline = TRIALS[name], Deadline(seconds, "")
    with kind() as trial:
        took_s = []
        trial.start(**own, **settings)
        for fault in itertools.takewhile(lambda _: deadline.left > 0, faults):
            victims, began = Victims(trial, rng), time.monotonic()
            victims.linger(0.3)  # so that faults land at any point of the protocol
            fault(victims)
            print(f"  {fault.__name__}: {', '.join(victims.done)}", end="", flush=True)
            wait_for(lambda: all(map(is_gone, victims.frozen)), "the frozen to be killed")  # noqa: B023
            trial.recover()
            took_s.append(time.monotonic() - began)
            print(f"; {took_s[-1]:.0f} s", flush=True)
            trial.verdict.update(faults=1, signals=len(victims.done))
        trial.judge()
        if took_s:
            print(f"  until recovered: median {statistics.median(took_s):.0f} s, worst {max(took_s):.0f} s")
        return trial.verdict


@contextlib.contextmanager
def nodes_with_stepstream(gpus):
    """Ray nodes in namespaces, which Ray gives up as soon as it would real ones."""
    with tempfile.TemporaryDirectory() as folder, RayNodes(Path(folder), gpus, missed_checks=5) as nodes:
        (packages,) = Path(folder).glob("venv/lib/python*/site-packages")
        paths = [str(ROOT / name) for name in ("proto", "workers", "service")]
        (packages / "stepstream.pth").write_text("\n".join(paths))
        yield nodes


def cut_a_node_off():
    """The verdict, and the seconds until the node's worker ran elsewhere."""
    with nodes_with_stepstream(gpus=[0, 0]) as nodes:
        output = nodes.head.check(sys.executable, __file__, "--cut", f"{HEAD}:6379")
    return json.loads(re.search("^outcome: (.*)", output, re.MULTILINE)[1])


def cut_from_the_head(address):
    def set_link(node, state):
        subprocess.run(["ip", "link", "set", f"port{int(node.rpartition('.')[2]) - 2}", state], check=True)

    with QueueTrial() as trial:
        run = trial.start(address, stall_s=600, shards=1).run
        spared = {address.partition(":")[0], run.stats().shards[0].node}
        victim = next(worker for worker in run.stats().workers if worker.node not in spared)
        set_link(victim.node, "down")
        time.sleep(3)  # less than Ray takes to give a node up
        set_link(victim.node, "up")
        trial.recover()
        set_link(victim.node, "down")
        began = time.monotonic()
        trial.recover()
        seconds = time.monotonic() - began
        assert run.stats().workers[victim.index].node != victim.node
        set_link(victim.node, "up")  # the worker's old self can now reach the shard again
        for _ in range(5):
            trial.recover()
        trial.judge()
        print("outcome:", json.dumps([trial.verdict, seconds]))


def is_clean(verdict):
    return verdict["checked"] > 0 and not any(verdict[name] for name in FAILURES)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", type=int, default=200, help="shared evenly among the trials")
    parser.add_argument("--seconds", type=float, help="after which a trial is dealt no more")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=(*TRIALS, "node"), default=(*TRIALS, "node"))
    parser.add_argument("--cut", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.cut:
        return cut_from_the_head(options.cut)
    names, verdicts = [name for name in options.only if name != "node"], []
    for index, name in enumerate(names):
        rng = random.Random(f"{options.seed} {name}")
        kinds = rng.sample(OVERLAPPING, len(OVERLAPPING))
        faults = [kinds[i % len(kinds)] for i in range(len(range(index, options.faults, len(names))))]
        with open_cluster():
            verdicts.append(run_trial(name, faults, rng, options.seconds))
        print(f"{name}: {dict(verdicts[-1])}", flush=True)
    if "node" in options.only:
        verdict, seconds = cut_a_node_off()
        verdicts.append(verdict)
        print(f"a node cut off and restored: {verdict}; its worker ran elsewhere after {seconds:.0f} s")
    return 0 if all(map(is_clean, verdicts)) else "FAILED"


if __name__ == "__main__":
    sys.exit(main())
