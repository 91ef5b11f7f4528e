"""The three Ray actors. Each only wraps a plain object from `stepstream.control`."""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import Coroutine, Mapping, Sequence

import ray
from ray.util.metrics import Gauge

from stepstream.control.coordinator.coordinator import Coordinator, CoordinatorClient
from stepstream.control.coordinator.relay import Relay
from stepstream.control.plan import Node, Plan
from stepstream.control.shard.servers import SERVERS
from stepstream.control.worker.worker import Worker, WorkerSetup
from stepstream.replay.settings import ShardSettings
from stepstream.rpc import sockets
from stepstream.rpc.calls import Args, Kwargs
from stepstream.runtime.ray.peer import RayPeer
from stepstream.stats import AGENT_PREFIX, INFO_PREFIX
from stepstream.support.logs import log

PINGS = "pings"
"""A concurrency group, and so a thread of its own: a server that is busy for long still answers."""


class _ServerActor:
    """An actor around servers. With `replay.shared_memory`, processes on its node call it over a socket."""

    def __init__(
        self, plan: Plan, servers: Sequence[object], tasks: list[Coroutine[None, None, None]]
    ) -> None:
        async def handle(method: str, args: Args, kwargs: Kwargs) -> object:
            server = next(server for server in servers if hasattr(server, method))
            return await getattr(server, method)(*args, **kwargs)

        self._handle, self._address = handle, None
        if plan.uses_sockets:
            listener = sockets.listen()
            self._address, tasks = listener.getsockname(), [*tasks, sockets.serve(listener, handle)]
        self._tasks = [asyncio.ensure_future(_or_exit(task)) for task in tasks]

    async def call(self, method: str, args: Args, kwargs: Kwargs) -> tuple[bytes | None, object]:
        return self._address, await self._handle(method, args, kwargs)

    @ray.method(concurrency_group=PINGS)
    async def ping(self) -> None:
        pass


class CoordinatorActor(_ServerActor):
    """The coordinator. It exports statistics as Ray's gauges, `ray_stepstream_<name>{service=...}`."""

    def __init__(self, plan: Plan) -> None:
        @functools.cache
        def gauge(name: str, *labels: str) -> Gauge:
            return Gauge(f"stepstream_{name}", name.replace("_", " "), ("service", *labels))

        def export(values: Mapping[str, float]) -> None:
            for name, value in values.items():
                if (entry := name.removeprefix(INFO_PREFIX)) != name:  # the user's text, so no metric's name
                    gauge("mean_info", "entry").set(value, {"service": plan.name, "entry": entry})
                elif (agent := name.removeprefix(AGENT_PREFIX)) != name:
                    gauge("mean_agent_return", "agent").set(value, {"service": plan.name, "agent": agent})
                else:
                    gauge(name).set(value, {"service": plan.name})

        coordinator = Coordinator(plan, ray.put)
        super().__init__(plan, [coordinator], [coordinator.export_metrics(export)])


class ShardActor(_ServerActor):
    """A replay shard, and the relay for its workers."""

    def __init__(self, plan: Plan, settings: ShardSettings, sharing: int) -> None:
        server = SERVERS[settings.mode](plan, settings, _this_node(), sharing)
        os.environ["RAY_WARN_BLOCKING_GET_INSIDE_ASYNC"] = "0"  # the relay waits on threads, not on the loop
        relay = Relay(CoordinatorClient(RayPeer(plan.name)))
        relaying = [relay.run()] if plan.has_relays else []
        super().__init__(plan, [server, relay], [*server.background_tasks(), *relaying])


class WorkerActor:
    """A worker. Its own threads do its work, so it is free to answer."""

    def __init__(self, setup: WorkerSetup) -> None:
        self._worker = Worker(setup, _this_node(), RayPeer)
        self._worker.start()

    def close(self) -> None:
        self._worker.close()

    def ping(self) -> None:
        pass


async def _or_exit(task: Coroutine[None, None, None]) -> None:
    """Ends the process if a background task fails, which no ping would show. Ray then starts another."""
    try:
        await task
    except Exception:
        log.exception("a background task failed, so this actor restarts")
        os._exit(1)


def _this_node() -> Node:
    return Node(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]
