"""Relays, between a real coordinator and hundreds of workers' uplinks; and in a real service."""

import asyncio
import collections
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from benchmarks.coordinator import simulate_worker
from service_rig import config, freeze, kill, wait_until

import probe
import stepstream
from stepstream.config import load_config
from stepstream.control.coordinator.coordinator import Coordinator, CoordinatorClient
from stepstream.control.coordinator.relay import Relay, Uplink
from stepstream.control.coordinator.weight_server import INLINE_BYTES, WeightClient
from stepstream.control.coordinator.weights import Channels
from stepstream.control.messages import POLICY, Blob, SharedBlob, Status
from stepstream.control.plan import Plan
from stepstream.rpc.calls import Unavailable
from stepstream.runtime.ray.actors import _or_exit
from stepstream.runtime.ray.peer import RayPeer
from stepstream.support.waiting import Deadline
from stepstream_proto.params import decode_params, encode_params

NODES = 4


class LocalPeer:
    """The connection to a server on an event loop, or to none. It counts the calls."""

    def __init__(self, loop, server):
        self.loop, self.server, self.calls = loop, server, collections.Counter()

    def send(self, method, args, kwargs, deadline):
        if self.server is None:
            raise Unavailable("it is away")
        self.calls[method] += 1
        return asyncio.run_coroutine_threadsafe(
            getattr(self.server, method)(*args, **kwargs), self.loop
        ).result

    def resolve(self, data, deadline=None):
        return data


class Service:
    def __init__(self, workers, floats):
        self.floats, self.loop, self.stop = floats, asyncio.new_event_loop(), threading.Event()
        self.loop.set_default_executor(ThreadPoolExecutor(4 * NODES))
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self.plan = Plan.of(load_config({"name": "test", "workers": {"count": workers}}))._replace(
            shards=NODES, has_relays=True
        )
        self.peer = LocalPeer(self.loop, Coordinator(self.plan))
        self.coordinator = CoordinatorClient(self.peer)
        self.coordinator.announce(Status(0, None, ()))
        self.coordinator.offer(POLICY, Blob(0, self.weights(0)))
        self.relays = [LocalPeer(self.loop, Relay(self.coordinator)) for _ in range(NODES)]
        self.relaying = [asyncio.run_coroutine_threadsafe(r.server.run(), self.loop) for r in self.relays]
        wait_until(lambda: self.peer.calls["relay"] >= 2 * NODES)
        self.held, self.threads = [Channels() for _ in range(workers)], []
        for number, channels in enumerate(self.held):
            uplink = Uplink(self.coordinator, WeightClient(self.relays[number % NODES]))
            self.threads.append(
                threading.Thread(target=simulate_worker, args=(number, uplink, channels, self.stop))
            )
            self.threads[-1].start()

    def weights(self, version):
        return encode_params({"w": np.full(self.floats, version, np.float32)})

    def publish(self, version):
        assert self.coordinator.publish(POLICY, self.weights(version), str(version), 0) == version
        wait_until(lambda: all(channels.version(POLICY) == version for channels in self.held))
        assert all(decode_params(channels.blobs[POLICY].data)["w"][-1] == version for channels in self.held)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop.set()
        for running in self.relaying:
            running.cancel()
        for thread in self.threads:
            thread.join()


@pytest.mark.parametrize("floats", [4, INLINE_BYTES // 4 + 1])
def test_the_coordinator_hears_every_worker_and_is_called_by_relays_alone(floats):
    with Service(256, floats) as service:
        for version in 1, 2, 3:
            service.publish(version)
        heard = set()
        poll = lambda: service.coordinator.poll(Status(0, None, ()), {}, 0)  # noqa: E731
        wait_until(lambda: heard.update(report.number for report in poll().reports) or len(heard) == 256)
        assert service.peer.calls["sync"] == 0
        assert service.peer.calls["fetch"] <= 4 * NODES  # each version once


def test_workers_go_direct_while_their_relay_is_away():
    with Service(8, 4) as service:
        service.publish(1)
        service.relays[0].server = None
        service.publish(2)
        assert service.peer.calls["sync"] > 0


def test_a_new_coordinator_gets_the_weights_back():
    with Service(64, 4) as service:
        service.publish(1)
        service.peer.server = Coordinator(service.plan)
        service.coordinator.announce(Status(0, "an earlier one", ()))
        assert service.coordinator.download(POLICY)[POLICY].version == 1
        service.publish(2)


@pytest.mark.slow
def test_lock_step_through_relays_outlives_a_frozen_shard_and_a_dead_coordinator(cluster, monkeypatch):
    monkeypatch.setattr("stepstream.runtime.ray.launch.MOST_DIRECT", 1)
    settings = config(workers={"max_policy_lag": 0, "stall_s": 10}, replay={"mode": "queue"})
    with stepstream.start(settings) as run:
        oracle, rollouts = probe.Oracle.of(run.config), run.rollouts()
        for version in range(8):
            oracle.check(rollout := next(rollouts))
            assert (rollout.transitions.policy_version == version).all()
            if version == 2:
                freeze(run.stats().shards[0].pid)
            if version == 5:
                kill(run.stats().coordinator_pid)
            run.publish(probe.weights(version + 1))
        stats = run.stats()
        assert [actor.restarts for actor in (*stats.workers, *stats.shards)] == [0, 0, 1]


def test_an_actor_whose_background_task_fails_ends_its_process(monkeypatch, caplog):
    async def failing():
        raise OSError("too many open files")

    exits = []
    monkeypatch.setattr("os._exit", exits.append)
    asyncio.run(_or_exit(failing()))
    assert exits == [1] and "too many open files" in caplog.text


def test_a_download_whose_bytes_never_come_times_out(cluster, monkeypatch):
    import ray

    never = ray.remote(resources={"absent": 1})(lambda: None).remote()
    monkeypatch.setattr(WeightClient, "fetch", lambda *_: {POLICY: SharedBlob(1, never, "")})
    with pytest.raises(TimeoutError, match="for the weights"):
        WeightClient(RayPeer("coordinator"), Deadline(0, "the weights")).download(POLICY)
    ray.cancel(never)
