"""Starts a service's actors on Ray, under a supervisor. They belong to this process, and die with it."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING

import numpy as np

from stepstream.config import Config
from stepstream.control.coordinator.relay import MOST_DIRECT
from stepstream.control.plan import Plan
from stepstream.control.producer import EvalSettings
from stepstream.control.supervisor.supervisor import Supervisor
from stepstream.control.worker.worker import CLOSE_S, WorkerSetup
from stepstream.errors import ConfigError, ServiceStopped
from stepstream.replay.settings import ShardSettings
from stepstream.runtime.ray import registry
from stepstream.runtime.ray.connection import Cluster
from stepstream.runtime.ray.driver import NAMESPACE, load
from stepstream.runtime.ray.gpus import wait_for_gpus
from stepstream.runtime.ray.installation import require_stepstream
from stepstream.runtime.ray.peer import RayPeer, find_actor, refuse_failed_start, this_node_id
from stepstream.runtime.ray.placement import GpuGrant, emptiest, near, node_room, place
from stepstream.runtime.ray.runtime_envs import upload_runtime_env
from stepstream.support.logs import log
from stepstream.support.waiting import ANSWER_S, polling
from stepstream_workers.loading.job import Job, JobError
from stepstream_workers.loading.shipping import pack_job

if TYPE_CHECKING:
    from stepstream.datasets.write.assignments import Destination, RecordingSetup


def launch(
    cluster: Cluster,
    config: Config,
    plan: Plan,
    job: Job,
    held: contextlib.ExitStack,
    dataset: Destination | None = None,
    record: RecordingSetup | None = None,
) -> Supervisor:
    """Starts a service whose workers feed replay, or else `dataset`. `held` is closed when it ends."""
    plan = plan._replace(has_relays=len(plan.slots) > MOST_DIRECT)
    try:  # As bytes: if Ray unpickled the job, a JAX array would start JAX before a device is chosen.
        pickled = np.frombuffer(pack_job(job, load("ray.cloudpickle").Pickler), np.uint8)
    except JobError as error:
        raise ConfigError(str(error)) from error.__cause__
    if cluster.token is None:
        require_stepstream([this_node_id()])
    elif dataset is None:
        service = registry.ServiceRecord(plan.name, cluster.address, cluster.token, os.getpid())
        held.enter_context(registry.announced(service))
    actors = RayDeployment(cluster, plan)
    try:
        computes = config.workers.count or config.eval.workers
        gpus = wait_for_gpus(config, log.warning, in_turns=dataset is not None) if computes else GpuGrant()
        actors.start(config, gpus, dataset, record)
        supervisor = Supervisor(config, plan, pickled, actors, held)
        supervisor.start()
    except BaseException:
        actors.end()
        raise
    return supervisor


class RayActor:
    """An Actor that Ray restarts whenever it dies."""

    card: int | None = None
    """A worker's bundle in `GpuGrant.cards`."""

    def __init__(
        self, label: str, cls: type, node: str | None, *arguments: object, **options: object
    ) -> None:
        self._ray, self._label, self.node = load(), label, node
        options = (
            near(node) | options | {"max_restarts": -1, "max_task_retries": 0, "enable_task_events": False}
        )
        self.handle = self._ray.remote(namespace=NAMESPACE, **options)(cls).remote(*arguments)
        self._ping: object = None

    def ping(self) -> bool:
        if self._ping is None:
            self._ping = self.handle.ping.remote()
        if not self._ray.wait([self._ping], timeout=0)[0]:
            return False
        answer, self._ping = self._ping, None
        try:
            self._ray.get(answer)
        except self._ray.exceptions.RayError as error:
            refuse_failed_start(error, self._label)
            return False
        return True

    def restart(self) -> None:
        self._ping = None
        self._ray.kill(self.handle, no_restart=False)


class RayDeployment:
    """A service's actors on Ray. Making it starts the coordinator, here, which claims the service's name."""

    def __init__(self, cluster: Cluster, plan: Plan) -> None:
        from stepstream.runtime.ray.actors import PINGS, CoordinatorActor

        self._ray, self._cluster, self._plan = load(), cluster, plan
        self._server = {"max_concurrency": 1_000_000, "concurrency_groups": {PINGS: 1}}
        self.shards: list[RayActor] = []
        self.workers: dict[int, RayActor] = {}
        self._lock, self._has_ended = threading.Lock(), False
        self._gpus = GpuGrant()
        self._sees_drains = cluster.token is None
        try:
            self.coordinator = RayActor(
                "the coordinator", CoordinatorActor, this_node_id(), plan, name=plan.name, **self._server
            )
        except ValueError:
            if find_actor(plan.name) is None:
                raise
            raise ConfigError(
                f"name={plan.name} is in use on this cluster; choose another, "
                "or end that one with `stepstream stop`"
            ) from None

    def start_shards(self, config: Config, nodes: list[str]) -> list[ShardSettings]:
        """Starts a shard on each of `nodes`."""
        from stepstream.runtime.ray.actors import ShardActor

        settings = [ShardSettings.of(config, index, self._plan.slots) for index in range(len(nodes))]
        for index, node in enumerate(nodes):
            arguments, name = (self._plan, settings[index], nodes.count(node)), self._plan.shard_name(index)
            self.shards.append(
                RayActor(f"shard {index}", ShardActor, node, *arguments, name=name, **self._server)
            )
        return settings

    def start(
        self, config: Config, gpus: GpuGrant, dataset: Destination | None, record: RecordingSetup | None
    ) -> None:
        """Starts the shards and the workers: of a collection's, those that there are GPUs for."""
        plan, self._has_workers = self._plan, bool(config.workers.count)
        self._gpus, self._dataset, self._record = gpus, dataset, record
        self._evaluation = EvalSettings.of(config.eval) if config.eval.workers else None
        self._runtime_env = upload_runtime_env(config.runtime_env)
        count = int(sum(gpus.room.values())) if dataset and gpus.share else config.workers.count
        where = place(node_room(gpus), count, plan.shards, plan.evaluators)
        self._settings = self.start_shards(config, where.shards)
        self._most_neighbours = max(map(where.workers.count, where.workers))
        numbers = (*range(count), *range(plan.workers, plan.all_workers))
        for number, node in zip(numbers, where.workers, strict=True):
            self._start_worker(number, node, where.workers.count(node))

    def start_worker(self, number: int, nodes: Mapping[int, str | None], avoid: Collection[str]) -> RayActor:
        """Starts a further worker. Ray places one that needs a GPU, as it does not tell which are free."""
        if self._gpus.share:
            return self._start_worker(number, None, self._most_neighbours, avoid)
        busy = [nodes.get(other) or actor.node or "" for other, actor in self.workers.items()]
        room = {node: cpus for node, cpus in node_room(self._gpus).items() if node not in avoid}
        node = emptiest(room, busy)
        return self._start_worker(number, node or None, busy.count(node) + 1)

    def is_pinned(self, number: int) -> bool:
        return number in self.workers and self.workers[number].card is not None

    def close_workers(self, numbers: Collection[int]) -> None:
        if numbers and self._ray.is_initialized() and self._cluster.alive():
            closing = [actor.handle.close.remote() for n in numbers if (actor := self.workers.get(n))]
            self._ray.wait(closing, num_returns=len(closing), timeout=CLOSE_S + ANSWER_S)

    def end_worker(self, number: int) -> None:
        self._ray.kill(self.workers.pop(number).handle, no_restart=True)

    def _start_worker(
        self, number: int, node: str | None, neighbours: int, avoid: Collection[str] = ()
    ) -> RayActor:
        from stepstream.runtime.ray.actors import WorkerActor

        plan = self._plan
        setup = WorkerSetup(plan, number, self._gpus.share, neighbours + bool(plan.shards))  # and a learner
        if self._dataset is not None:
            setup = setup._replace(dataset=self._dataset)
        elif number < plan.workers:
            setup = setup._replace(shard=self._settings[number % plan.shards], record=self._record)
        else:
            setup = setup._replace(
                evaluation=self._evaluation, describes=not self._has_workers and number == plan.workers
            )
        card = self._gpus.emptiest_card([other.card for other in self.workers.values()], node, avoid)
        own = self._gpus.options(card) | {"runtime_env": self._runtime_env}
        with self._lock:
            if self._has_ended:
                raise ServiceStopped(f"the service {plan.name!r} was stopped")
            actor = self.workers[number] = RayActor(f"worker {number}", WorkerActor, node, setup, **own)
        actor.card = card
        return actor

    def peer(self, name: str, guard: Callable[[], None]) -> RayPeer:
        named = {self._plan.shard_name(index): shard for index, shard in enumerate(self.shards)}
        return RayPeer(name, guard, named.get(name, self.coordinator).handle)

    def dead_nodes(self) -> set[str]:
        return {node["NodeID"] for node in self._ray.nodes() if not node["Alive"]}

    def draining_nodes(self) -> set[str]:
        if not self._sees_drains:
            return set()
        try:  # What `ray status` calls. No public API tells of a drain.
            status = load("ray.autoscaler.v2.sdk").get_cluster_status(self._cluster.address, timeout=5)
            return {node.node_id for node in status.active_nodes if node.node_status == "DRAINING"}
        except self._ray.exceptions.RayError:  # the head is busy or gone, which others notice
            pass
        except (ImportError, AttributeError, TypeError) as error:  # `submit` accepts a newer Ray
            self._sees_drains = False
            log.warning("this Ray does not tell of drains, so a drained node counts as lost: %r", error)
        return set()

    def is_lost(self, silent_s: float) -> bool:
        return self._cluster.is_lost(silent_s)

    def end(self) -> None:
        with self._lock:
            self._has_ended = True
        if not (self._ray.is_initialized() and self._cluster.alive()):
            return
        for actor in (*self.workers.values(), *self.shards, self.coordinator):
            self._ray.kill(actor.handle, no_restart=True)
        if self._gpus.cards:
            self._ray.util.remove_placement_group(self._gpus.cards)
        for _ in polling(timeout=5, pause_s=0.01):
            if find_actor(self._plan.name) != self.coordinator.handle:
                return
