"""Finding GPUs for the workers: what share of one each gets, and on which nodes.

Ray counts a GPU whether or not JAX can use it, and tells only how many are free in the whole cluster. So the
workers' GPUs are first reserved as a placement group, which shows the nodes that have room and is also the
request that an autoscaler answers. JAX is tried on each of those nodes, and the group is then given back.
It is kept where `auto` gives out shares on a node with several GPUs: see `GpuGrant.cards`.
"""

from __future__ import annotations

import collections
import contextlib
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from stepstream.config import Config
from stepstream.errors import ClusterError, ConfigError
from stepstream.runtime.ray.autoscaler import gpu_limit
from stepstream.runtime.ray.driver import load
from stepstream.runtime.ray.gpu_trial import why_unusable
from stepstream.runtime.ray.placement import GpuGrant, away_from, bundle_nodes, in_bundle
from stepstream.runtime.ray.runtime_envs import upload_runtime_env
from stepstream.support.units import counted
from stepstream.support.waiting import LONG_S, polling, progress

if TYPE_CHECKING:
    from ray.util.placement_group import PlacementGroup

_UNITS = 10_000  # Ray counts a resource in these parts.
_POLL_S = 0.25
_REPORT_S = 30
_RELEASE_S = 2  # The GPUs of a service that has just stopped take a moment to show as free.
_SMALLER_SHARES = 3  # How often `auto` halves its share, where the free parts of GPUs are scattered.
_NO_ROOM = ("NO_RESOURCES", "INFEASIBLE", "FAILED_TO_COMMIT_RESOURCES")


class GpuCount(NamedTuple):
    """A cluster's GPUs, and how much of them is not reserved."""

    total: float
    free: float


class GpuRequest:
    """What a config asks for: a share of one GPU for each worker, evaluation workers included."""

    def __init__(self, config: Config) -> None:
        self.asked, self.workers = config.workers.gpus, config.workers.count + config.eval.workers
        self._to_come = (config.workers.max_count or config.workers.count) - config.workers.count
        self.is_auto = self.asked == "auto"

    @property
    def most_workers(self) -> int:
        """Those that the share must leave room for: with `auto`, also all that `scale` may add."""
        return self.workers + self._to_come * self.is_auto

    def largest_share(self, free: float) -> float:
        """The share that fits in `free` GPUs, or 0. For `auto` it is the largest of 1, 1/2, 1/3..."""
        # Rounded down, since three shares of 0.3334 would not fit.
        fractions = (_UNITS // parts / _UNITS for parts in range(1, _UNITS + 1))
        shares = fractions if self.asked == "auto" else [self.asked]
        needed = self.most_workers
        return next((share for share in shares if free and _shares_in(free, share) >= needed), 0.0)

    def cut_to(self, gpus: float) -> None:
        """Asks for no more workers than that many GPUs hold, and for at least one."""
        if self.asked != "auto":
            self.workers = max(1, min(self.workers, _shares_in(gpus, self.asked)))

    def refusal(self, gpus: GpuCount) -> ConfigError:
        """The error for a cluster whose `gpus` cannot hold the workers."""
        supply = f"the cluster has {counted(gpus.total, 'GPU')}"
        if gpus.free < gpus.total:
            supply += f", {gpus.free:g} of them free"
        if self.largest_share(gpus.free):
            supply += " but only in smaller parts"
        if self.asked == "auto":
            return ConfigError(f"workers.gpus=auto finds no room: {supply}; free one, or set workers.gpus=0")
        lower = "lower workers.count or workers.gpus, or use auto"
        return ConfigError(
            f"workers.gpus={self.asked:g} for {counted(self.workers, 'worker')} needs "
            f"{counted(_gpus_needed(self.workers, self.asked), 'GPU')}, but {supply}; "
            + (lower if gpus.total else "set workers.gpus to auto or 0")
        )


def wait_for_gpus(config: Config, report: Callable[[str], None], *, in_turns: bool = False) -> GpuGrant:
    """Finds GPUs that JAX can use in the workers' runtime_env, asking an autoscaler for what is missing.

    Where there are none, `auto` means CPUs. `report` is told of GPUs that JAX cannot use.
    `in_turns`: the workers need not run at once, so it finds room for as many as fit, and at least one.

    Raises:
        ConfigError: at once, if the cluster has too few GPUs and cannot grow enough.
        TimeoutError: if it has not grown after `cluster.autoscale_timeout_s`.
        ClusterError: if `workers.gpus` is a number, and JAX can use too few of the GPUs.
    """
    return GpuGrant() if config.workers.gpus == 0 else _GpuSearch(config, report, in_turns).run()


class _GpuSearch:
    """Reserves GPUs and tries JAX on them, again and again without the nodes on which that fails."""

    def __init__(self, config: Config, report: Callable[[str], None], in_turns: bool) -> None:
        self._config, self._report, self._request = config, report, GpuRequest(config)
        self._in_turns = in_turns
        self._ray = load()
        self._unusable: dict[str, str] = {}  # For each node that failed the trial, why.
        self._reserved = contextlib.ExitStack()  # Closing it gives back the latest placement group.

    def run(self) -> GpuGrant:
        with self._reserved:
            while found := self._reserve():
                share, group = found
                nodes = bundle_nodes(group)
                if not (failures := self._try_jax(share, group, nodes)):
                    break
                self._unusable |= failures
                self._reserved.close()
            else:
                return GpuGrant()
            if cards := group if group.bundle_specs[0]["GPU"] > share else None:
                self._reserved.pop_all()
        if self._unusable:
            self._report(f"workers keep off {counted(len(self._unusable), 'node')}: {self._explain()}")
        room = collections.Counter(nodes[worker % len(nodes)] for worker in range(self._request.workers))
        return GpuGrant(share, room, tuple(self._unusable), cards)

    def _reserve(self) -> tuple[float, PlacementGroup] | None:
        """The share, and a placement group that has room for each worker; or None, for CPUs."""
        request = self._request
        if self._in_turns:
            request.cut_to(self._count().total)
        for _ in polling(_RELEASE_S, _POLL_S):
            gpus = self._count()
            if request.largest_share(gpus.free) >= request.largest_share(gpus.total):
                break
        if self._in_turns:
            request.cut_to(gpus.free)
        share = request.largest_share(gpus.free)
        tries = [(_units(share) >> n) / _UNITS for n in range(1 + _SMALLER_SHARES * request.is_auto)]
        plans = [(each, [each] * request.workers) for each in tries if each]
        is_packed = request.is_auto and 0 < share < 1 and any(each > 1 for each in self._gpus_by_node())
        if is_packed and _shares_in(int(gpus.free), share) >= request.most_workers:
            plans.insert(0, (share, [1.0] * int(gpus.free)))
        for share, bundles in plans:
            if self._is_granted(group := self._group(bundles)):
                return share, group
            self._reserved.close()
        if not self._unusable:  # Otherwise more nodes would be no better than one that has failed the trial.
            return self._grow(gpus)
        if not request.is_auto:
            raise ClusterError(
                f"workers.gpus={request.asked:g} cannot be met: {self._explain()}, or set workers.gpus=0"
            )
        self._report(f"workers use CPUs: {self._explain()}; workers.gpus=0 silences this")
        return None

    def _grow(self, gpus: GpuCount) -> tuple[float, PlacementGroup] | None:
        """`_reserve`, on a cluster whose `gpus` are too few: it waits for an autoscaler to add the rest."""
        request, limit = self._request, gpu_limit()
        if request.is_auto and gpus.total == 0 and not limit:
            if limit is None:
                self._report(
                    "the cluster has no GPU now, so workers use CPUs; workers.gpus=1 asks its autoscaler"
                )
            return None
        if limit is not None and limit <= gpus.total:
            raise request.refusal(gpus)
        to_come = min(request.most_workers, math.inf if limit is None else limit - gpus.total)
        grown = GpuCount(gpus.total + to_come, gpus.free + to_come)
        if not (share := request.largest_share(grown.free)):
            raise ConfigError(f"even at the autoscaler's limit, {request.refusal(grown)}")
        group, timeout_s = self._group([share] * request.workers), self._config.cluster.autoscale_timeout_s
        started, reported, shown = time.monotonic(), -math.inf, None
        while not group.wait(_POLL_S):
            missing = max(1, request.workers - _shares_in(self._count().free, share))
            more = counted(_gpus_needed(missing, share), "more GPU")
            what = f"the autoscaler to add {more}, for {missing} of {counted(request.workers, 'worker')}"
            if (waited := time.monotonic() - started) >= timeout_s:
                raise TimeoutError(
                    f"waited {timeout_s:g} s for {what}; see `ray status`, "
                    "lower workers.count or raise cluster.autoscale_timeout_s"
                )
            if missing != shown or waited - reported >= _REPORT_S:
                progress.info("waiting for %s (%.0f s left)", what, timeout_s - waited)
                reported, shown = waited, missing
        return share, group

    def _group(self, gpus: list[float]) -> PlacementGroup:
        """A placement group. Unlike `request_resources`, it adds to other jobs' demand."""
        bundles = [{"GPU": each} for each in gpus]
        selectors = [away_from(self._unusable)] * len(bundles) if self._unusable else None
        group: PlacementGroup = self._ray.util.placement_group(
            bundles, "SPREAD", bundle_label_selector=selectors
        )
        self._reserved.callback(self._ray.util.remove_placement_group, group)
        return group

    def _is_granted(self, group: PlacementGroup) -> bool:
        began = time.monotonic()
        while not group.wait(_POLL_S):
            state = self._ray.util.placement_group_table(group)["stats"]["scheduling_state"]
            if time.monotonic() - began > (_RELEASE_S if state in _NO_ROOM else _REPORT_S):
                return False
        return True

    def _try_jax(self, share: float, group: PlacementGroup, nodes: dict[int, str]) -> dict[str, str]:
        """Runs the trial in one bundle on each node, and returns why it failed where it did."""
        ray, timeout_s = self._ray, self._config.cluster.start_timeout_s
        runtime_env = upload_runtime_env(self._config.runtime_env)
        trial = ray.remote(num_cpus=0, num_gpus=share, runtime_env=runtime_env)(why_unusable)
        bundles = {node: bundle for bundle, node in nodes.items()}
        running = [
            trial.options(**in_bundle(group, each)).remote(self._request.is_auto) for each in bundles.values()
        ]
        if ray.wait(running, num_returns=len(running), timeout=min(LONG_S, timeout_s))[1]:
            progress.info("starting: trying JAX on the GPUs of %s", counted(len(running), "node"))
        try:
            answers = ray.get(running, timeout=timeout_s)
        except ray.exceptions.GetTimeoutError:
            raise TimeoutError(
                f"waited {timeout_s:g} s to try JAX on the workers' GPUs; raise cluster.start_timeout_s"
            ) from None
        except ray.exceptions.RayError as error:
            raise ClusterError(f"Ray could not start a process on a GPU node: {error}") from None
        return {node: cause for node, cause in zip(bundles, answers, strict=True) if cause}

    def _explain(self) -> str:
        (node, cause), *others = self._unusable.items()
        [address] = (each["NodeManagerAddress"] for each in self._ray.nodes() if each["NodeID"] == node)
        more = f" and {counted(len(others), 'other node')}" if others else ""
        return f"JAX cannot use the GPU of {address}{more}, as {cause}"

    def _gpus_by_node(self) -> list[float]:
        nodes = [node for node in self._ray.nodes() if node["Alive"] and node["NodeID"] not in self._unusable]
        return [node["Resources"].get("GPU", 0) for node in nodes]

    def _count(self) -> GpuCount:
        """The GPUs of the usable nodes. If any node is unusable, `free` is only an upper bound."""
        total = sum(self._gpus_by_node())
        return GpuCount(total, total and min(total, self._ray.available_resources().get("GPU", 0)))


def _units(amount: float) -> int:
    return int(amount * _UNITS + 1e-6)


def _gpus_needed(workers: int, share: float) -> int:
    return -(-workers // _shares_in(1, share))


def _shares_in(gpus: float, share: float) -> int:
    """How many shares fit, if what is reserved is packed tight. A share never spans two GPUs."""
    whole, rest = divmod(_units(gpus), _UNITS)
    return whole * (_UNITS // _units(share)) + rest // _units(share)
