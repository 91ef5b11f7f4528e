"""The coordinator's load under hundreds of simulated workers, with relays and without.

The coordinator and the shards are real actors, and every call goes through Ray, as between nodes. A simulated
worker is a thread that reports and takes weights as a worker does, and makes no steps.
"""

from __future__ import annotations

import functools
import itertools
import sys
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks import report
from benchmarks.report import Figure, Row
from benchmarks.timing import wait_until
from stepstream.config import load_config
from stepstream.control.coordinator.coordinator import CoordinatorClient
from stepstream.control.coordinator.relay import Uplink
from stepstream.control.coordinator.weight_server import WeightClient
from stepstream.control.coordinator.weights import Channels
from stepstream.control.messages import POLICY, Blob, Status, WorkerReport
from stepstream.control.plan import Node, Plan
from stepstream.rpc.calls import Unavailable
from stepstream.runtime.ray import open_cluster
from stepstream.runtime.ray.launch import RayDeployment
from stepstream.runtime.ray.peer import this_node_id
from stepstream.support.waiting import RETRY_S, Deadline
from stepstream_proto.params import encode_params
from stepstream_workers.loop import Clock

WEIGHTS = encode_params({"w": np.zeros(10_000, np.float32)})
PUBLISH_EVERY_S = 1.0


class Load(NamedTuple):
    cores: float
    """The coordinator's CPU time, for each second."""
    delay_s: float
    """From a publish until every worker has it: the median."""


def simulate_worker(number: int, uplink: Uplink, channels: Channels, stop: threading.Event) -> None:
    clock, serials = Clock(), itertools.count()
    while not stop.is_set():
        own = WorkerReport(number, str(number), next(serials), 0, Node("", ""), clock.read(), is_ready=True)
        try:
            uplink.exchange(channels, own, None)
        except Unavailable:
            time.sleep(RETRY_S)


@functools.cache
def load(nodes: int, workers: int, relays: bool, versions: int) -> Load:
    settings = {"workers.count": workers, "replay.shards": nodes, "replay.shared_memory": False}
    config, stop = load_config({"workers": {"envs": 1, "unroll": 1}}, settings), threading.Event()
    plan, held = (
        Plan.of(config)._replace(name="load", shards=nodes, has_relays=relays),
        [Channels() for _ in range(workers)],
    )

    def publish() -> float:
        deadline = Deadline(120, "every worker to have the weights")
        version = coordinator.until(deadline).publish(POLICY, WEIGHTS, str(time.monotonic()), 0)
        while any(channels.version(POLICY) < version for channels in held):
            deadline.check()
            time.sleep(0.01)
        delay_s = deadline.waited
        time.sleep(max(0, PUBLISH_EVERY_S - delay_s))
        return delay_s

    with open_cluster("local") as cluster:
        actors, threads = RayDeployment(cluster, plan), []
        try:
            actors.start_shards(config, [this_node_id()] * nodes)
            coordinator = CoordinatorClient(actors.peer(plan.name, lambda: None))
            coordinator.announce(Status(0, None, ()))
            coordinator.offer(POLICY, Blob(0, WEIGHTS))
            shards = [WeightClient(actors.peer(plan.shard_name(i), lambda: None)) for i in range(nodes)]
            for shard in actors.shards:
                wait_until(shard.ping, "the shards to start")
            for number, channels in enumerate(held):
                uplink = Uplink(coordinator, shards[number % nodes] if relays else None)
                threads.append(
                    threading.Thread(target=simulate_worker, args=(number, uplink, channels, stop))
                )
                threads[-1].start()
            for _ in range(3):
                publish()
            children = psutil.Process().children(recursive=True)
            (process,) = (child for child in children if "CoordinatorActor" in "".join(child.cmdline()[:1]))
            used, began = sum(process.cpu_times()[:2]), time.monotonic()
            delays = [publish() for _ in range(versions)]
            cores = (sum(process.cpu_times()[:2]) - used) / (time.monotonic() - began)
            return Load(cores, float(np.median(delays)))
        finally:
            stop.set()
            for thread in threads:
                thread.join()
            actors.end()


def rows(quick: bool) -> Iterator[Row]:
    def figure(nodes: int, workers: int, relays: bool) -> Figure:
        found = load(nodes, workers, relays, 1 if quick else 6)
        return Figure(found.cores, f"every worker has a version after {found.delay_s:.2f} s")

    sizes = [(2, 8)] if quick else [(4, 64), (4, 256), (8, 256)]
    for relays, (nodes, workers) in itertools.product((False, True), sizes):
        if relays or nodes == sizes[0][0]:
            name = f"{'relayed' if relays else 'direct'}.{nodes}-nodes.{workers}-workers"
            yield Row(name, "cores", functools.partial(figure, nodes, workers, relays))


def main() -> int:
    options = report.parser("benchmarks.coordinator", __doc__).parse_args()
    with open_cluster("local"):
        return report.exit_code(report.run(list(rows(options.quick)), options))


if __name__ == "__main__":
    sys.exit(main())
