"""Unit costs of the machine and of Ray, for a model of larger clusters."""

from __future__ import annotations

import numpy as np

from benchmarks.processes import Work
from benchmarks.timing import Rate, rate
from stepstream.runtime.ray.driver import load


def copier(n_bytes: int) -> Work:
    """Copies between two buffers of that size, on one thread."""
    source, target = np.ones(n_bytes, np.uint8), np.ones(n_bytes, np.uint8)

    def work() -> int:
        np.copyto(target, source)
        return n_bytes

    return work


class Echo:
    async def call(self) -> None:
        """Asynchronous, like a shard's methods."""


def ray_calls(seconds: float) -> Rate:
    """Empty calls a second to an actor on this node, each waited for."""
    ray = load()
    actor = ray.remote(num_cpus=0, enable_task_events=False)(Echo).remote()

    def work() -> int:
        ray.get(actor.call.remote(), timeout=60)
        return 1

    try:
        return rate(work, seconds)
    finally:
        ray.kill(actor)
