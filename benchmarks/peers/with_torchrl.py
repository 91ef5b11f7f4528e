"""TorchRL, with whole stacks stored. With `--ray` its collectors and buffer are Ray actors.

Otherwise collectors are processes that write to shared memory, and the sampled buffer is the learner's own.
"""

import functools
import sys
from typing import Any

import torch
from tensordict import TensorDict
from torchrl import data
from torchrl.collectors import MultiAsyncCollector
from torchrl.collectors.distributed import RayCollector

from benchmarks.peers import harness
from benchmarks.peers.harness import ALPHA, BATCH, BETA, CAPACITY, COLLECT_S, SAMPLE_S, WORKERS
from benchmarks.peers.torch_cartpole import stacked_cartpole
from benchmarks.timing import Rate, counter_rate, rate, wait_until

ON_RAY = "--ray" in sys.argv


def collect(envs: int, length: int) -> Rate:
    factories, steps = [functools.partial(stacked_cartpole, envs)] * WORKERS, envs * length
    storage = functools.partial(data.LazyTensorStorage, max(CAPACITY["S"], 2 * steps), ndim=2)
    if ON_RAY:
        buffer = data.RayReplayBuffer(storage=storage, remote_config={"num_cpus": 0})
        collector = RayCollector(
            factories,
            None,
            frames_per_batch=steps,
            total_frames=steps * WORKERS * 10**6,  # with -1, it stops after one batch
            replay_buffer=buffer,
            remote_configs={"num_cpus": 1},
            sync=False,
        )
    else:
        buffer = data.ReplayBuffer(storage=storage(), shared=True)
        collector = MultiAsyncCollector(
            factories, None, frames_per_batch=steps, total_frames=-1, replay_buffer=buffer, extend_buffer=True
        )
    collector.start()
    try:
        wait_until(lambda: buffer.write_count >= 2 * WORKERS * length, "TorchRL's first batches")
        return counter_rate(lambda: int(buffer.write_count) * envs, COLLECT_S)  # it counts rows of `envs`
    finally:
        if ON_RAY:
            collector.shutdown()
            buffer.shutdown()
        else:
            collector.async_shutdown()


def filled(workload: str, prioritized: bool) -> Any:
    count = 10_000 if workload == "S" else 250
    obs, next_obs = map(torch.as_tensor, harness.stacks(workload, count, axis=1))
    flags = {name: torch.zeros(count, 1, dtype=torch.bool) for name in ("terminated", "truncated")}
    after = {"obs": next_obs, "reward": torch.ones(count, 1)} | flags
    steps = TensorDict({"obs": obs, "action": torch.zeros(count, dtype=torch.int32), "next": after}, [count])
    storage = functools.partial(data.LazyTensorStorage, CAPACITY[workload])
    sampler = data.RandomSampler
    if prioritized:
        sampler = functools.partial(data.PrioritizedSampler, CAPACITY[workload], ALPHA, BETA)
    if ON_RAY:
        buffer = data.RayReplayBuffer(storage=storage, sampler=sampler, remote_config={"num_cpus": 1})
    else:
        buffer = data.ReplayBuffer(storage=storage(), sampler=sampler())
    for _ in range(0, CAPACITY[workload], count):
        buffer.extend(steps)
    return buffer


def sample(buffer: Any, prioritized: bool, threads: int) -> Rate:
    torch.set_num_threads(threads)
    priorities = torch.as_tensor(harness.PRIORITIES, dtype=torch.float32)

    def work() -> int:
        if prioritized:
            buffer.update_priority(buffer.sample(BATCH, return_info=True)[1]["index"], priorities)
        else:
            buffer.sample(BATCH)
        return BATCH

    return rate(work, SAMPLE_S)


def main() -> None:
    cores = torch.get_num_threads()
    torch.set_num_threads(1)
    if ON_RAY:
        import ray

        ray.init("local", num_cpus=WORKERS, include_dashboard=False)
    if "collect" in harness.TASKS:
        for envs, length in [(1024, 8)] if harness.QUICK else [(4096, 16), (16_384, 16)]:
            with harness.attempt("collect", f"{envs} PyTorch envs × {length} steps") as report:
                report(collect(envs, length))
    for task, workload, prioritized in harness.sampling_tasks():
        with harness.attempt(task, "whole stacks") as report:
            buffer = filled(workload, prioritized)
            for threads in [1] if ON_RAY else sorted({1, max(2, cores)}):
                report(sample(buffer, prioritized, threads), "" if ON_RAY else f"threads: {threads}")
            if ON_RAY:
                buffer.shutdown()
            del buffer


if __name__ == "__main__":
    main()
