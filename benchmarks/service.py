"""Measurements of a real service. This process is the learner; workers and shards are Ray actors."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import psutil

import stepstream
from benchmarks.ceilings import unrollers
from benchmarks.processes import Work, suspended
from benchmarks.timing import Rate, counter_rate, rate, wait_until
from benchmarks.workloads import BATCH, table_weights
from stepstream import Config, Run


class Stored(NamedTuple):
    steps: Rate
    bytes_per_step: float
    shard_cores: float
    """The CPU time that the shards took, for each second."""
    bottleneck: str


class Paired(NamedTuple):
    alone: Rate
    stored: Rate
    share: Rate
    bytes_per_step: float


class Sampled(NamedTuple):
    rows: Rate
    steps_stored: float
    """A second, meanwhile."""


class Delay(NamedTuple):
    seconds: Rate
    unroll_s: float


@contextlib.contextmanager
def full(config: Config) -> Iterator[Run]:
    """A service whose ring has filled, so that no page is touched for the first time while it is timed."""
    with stepstream.start(config) as run:
        capacity = run.stats().capacity
        wait_until(lambda: run.stats().size >= capacity, "the ring to fill")
        yield run


def held(config: Config) -> Config:
    """Its workers fill the ring, and then wait for weights that never come."""
    return stepstream.load_config(config, {"workers.max_policy_lag": max(config.slots) - 1})


def stored(config: Config, seconds: float) -> Stored:
    with full(config) as run:
        shards = [psutil.Process(shard.pid) for shard in run.stats().shards]

        def shard_s() -> float:
            return sum(sum(shard.cpu_times()[:2]) for shard in shards)

        before, began = shard_s(), time.perf_counter()
        steps = counter_rate(lambda: run.stats().steps_stored, seconds)
        cores, stats = (shard_s() - before) / (time.perf_counter() - began), run.stats()
        return Stored(steps, stats.replay_bytes / stats.size, cores, stats.bottleneck)


def beside_alone(config: Config, seconds: float, pairs: int) -> Paired:
    """The service and its unroll alone take turns, since a machine's speed drifts by more than they differ.

    While the unroll runs alone, the service and all of Ray are suspended.
    """
    alone_rates, stored_rates = [], []
    with full(config) as run:
        ray_processes = psutil.Process().children(recursive=True)
        with unrollers(config) as team:
            team.window("unroll", 0)  # waits until they have compiled
            for _ in range(pairs):
                with suspended(ray_processes):
                    alone_rates.append(team.window("unroll", seconds))
                stored_rates.append(counter_rate(lambda: run.stats().steps_stored, seconds, 1).median)
        stats = run.stats()
    shares = [ours / most for ours, most in zip(stored_rates, alone_rates, strict=True)]
    return Paired(
        Rate.of(alone_rates), Rate.of(stored_rates), Rate.of(shares), stats.replay_bytes / stats.size
    )


def sampling(run: Run, batch_size: int) -> Work:
    """Takes a batch from `Run.batches`. Under the prioritized sampler, it is answered with an update."""
    batches, priorities = run.batches(batch_size), np.random.default_rng(0).random(batch_size) + 0.1
    prioritized = run.config.replay.sampler == "prioritized"

    def work() -> int:
        batch = next(batches)
        if prioritized:
            run.update_priorities(batch.key, priorities)
        return len(batch.reward)

    return work


def sampled(config: Config, seconds: float) -> Sampled:
    with full(config) as run:
        work = sampling(run, BATCH)
        work()
        before, began = run.stats().steps_stored, time.perf_counter()
        rows, stats = rate(work, seconds), run.stats()
        if stats.dropped_priority_updates:
            raise RuntimeError(f"{stats.dropped_priority_updates} priority updates were dropped")
        return Sampled(rows, (stats.steps_stored - before) / (time.perf_counter() - began))


def streamed(config: Config, seconds: float) -> Rate:
    """Steps from `Run.steps`, with every stack rebuilt."""
    with stepstream.start(config) as run:
        chunks = run.steps()
        return rate(lambda: next(chunks).step.reward.size, seconds)


def publish_delay(config: Config, seconds: float, repeats: int) -> Delay:
    """From the call of `publish` until the learner has sampled a step that those weights took."""
    weights, delays = [table_weights(action) for action in (0, 1)], []
    with full(config) as run:
        steps = counter_rate(lambda: run.stats().steps_stored, seconds / 3).median
        run.sample(BATCH)
        for action in itertools.islice(itertools.cycle((1, 0)), repeats):
            began = time.perf_counter()
            _wait_for_step(run, run.publish(weights[action]), action)
            delays.append(time.perf_counter() - began)
            time.sleep(seconds / 4)  # for the other workers to take them up too
    return Delay(Rate.of(delays), config.workers.count * config.chunk_steps / steps)


def _wait_for_step(run: Run, version: int, action: int) -> None:
    def arrived() -> bool:
        batch = run.sample(BATCH)
        actions = batch.act[batch.policy_version == version]
        if (actions != action).any():
            raise RuntimeError(f"steps stamped with version {version} were taken under other weights")
        return len(actions) > 0

    wait_until(arrived, f"a step of version {version}", poll_s=0.003)
