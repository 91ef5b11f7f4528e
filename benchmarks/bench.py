"""One run's measurements of stepstream. Each is taken when first asked for, and only once."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, Self, TypeVar

from benchmarks import ceilings, service, workloads
from benchmarks.timing import Rate
from stepstream import Config
from stepstream.runtime.ray import Cluster, open_cluster

T = TypeVar("T")
Changes = dict[str, Any] | None

PRIORITIZED = {"replay.sampler": "prioritized"}
BETWEEN_NODES = {"replay.shared_memory": False}


class Bench:
    """All its services share one embedded Ray, which starts with the first."""

    def __init__(self, quick: bool) -> None:
        self.quick = quick
        self.collect_s, self.sample_s = (0.2, 0.1) if quick else (1.2, 0.6)
        """The length of a window."""
        self._cluster: Cluster | None = None
        self._taken: dict[str, Any] = {}

    def config(self, workload: str, changes: Changes = None) -> Config:
        return workloads.config(workload, self.quick, changes)

    def loop(self) -> tuple[Rate, str]:
        return self.once("loop", lambda: ceilings.in_process_loop(self.collect_s, self.quick))

    def alone(self, workload: str, changes: Changes = None) -> Rate:
        return self.once(
            ["alone", workload, changes],
            lambda: ceilings.unroll_alone(self.config(workload, changes), self.collect_s),
        )

    def stored(self, workload: str, changes: Changes = None) -> service.Stored:
        config = self.config(workload, changes)
        return self.on_ray(["stored", workload, changes], lambda: service.stored(config, self.collect_s))

    def paired(self, workload: str) -> service.Paired:
        config, pairs = self.config(workload), 2 if self.quick else 7
        return self.on_ray(["paired", workload], lambda: service.beside_alone(config, self.collect_s, pairs))

    def sampled(self, workload: str, changes: Changes = None, *, held: bool = True) -> service.Sampled:
        config = self.config(workload, changes)
        return self.on_ray(
            ["sampled", workload, changes, held],
            lambda: service.sampled(service.held(config) if held else config, self.sample_s),
        )

    def once(self, name: Any, measure: Callable[[], T]) -> T:
        """A failure is kept too, so that the rows which rest on it do not repeat it."""
        key = json.dumps(name)
        if key not in self._taken:
            try:
                self._taken[key] = measure()
            except Exception as error:
                self._taken[key] = error
        if isinstance(self._taken[key], Exception):
            raise self._taken[key]
        result: T = self._taken[key]
        return result

    def on_ray(self, name: Any, measure: Callable[[], T]) -> T:
        def with_ray() -> T:
            self._cluster = self._cluster or open_cluster("local")
            return measure()

        return self.once(name, with_ray)

    def stop_ray(self) -> None:
        cluster, self._cluster = self._cluster, None
        if cluster is not None:
            cluster.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_ray()
