"""Reverb, with its server, two writers and the learner in processes of their own.

An item is a step or, with `--chunks`, a block of steps, from which single ones cannot then be sampled. Two
things favour it: stacks are not cut at episode ends, and the table that is sampled holds only what two
seconds of writing put there.
"""

import contextlib
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
import reverb
import tensorflow as tf

from benchmarks.peers import harness
from benchmarks.peers.harness import BATCH, CAPACITY, COLLECT_S, N_FRAMES, PRIORITIES, SAMPLE_S, WORKERS
from benchmarks.timing import PATIENCE_S, Rate, counter_rate, rate, wait_until

TABLE = "steps"
FIELDS = ("obs", "act", "reward", "terminated", "truncated")
FILL_S = 0.2 if harness.QUICK else 2.0

processes = multiprocessing.get_context("forkserver")  # imports TensorFlow once for all of them


def serve(capacity: int, prioritized: bool, tell: Any) -> None:
    sampler = reverb.selectors.Prioritized(harness.ALPHA) if prioritized else reverb.selectors.Uniform()
    table = reverb.Table(TABLE, sampler, reverb.selectors.Fifo(), capacity, reverb.rate_limiters.MinSize(1))
    server = reverb.Server([table])
    tell.put(server.port)
    server.wait()


@contextlib.contextmanager
def running(target: Callable[..., None], *arguments: Any) -> Iterator[None]:
    process = processes.Process(target=target, args=arguments, daemon=True)
    process.start()
    try:
        yield
        if not process.is_alive():
            raise RuntimeError(f"{target.__name__} ended early")
    finally:
        process.kill()
        process.join()


@contextlib.contextmanager
def server(capacity: int, prioritized: bool = False) -> Iterator[str]:
    ports = processes.Queue()
    with running(serve, capacity, prioritized, ports):
        yield f"127.0.0.1:{ports.get(timeout=PATIENCE_S)}"


def step_writer(address: str, chunk_length: int | None) -> tuple[Callable[[Any], None], Any]:
    """An item refers to five single frames. Without `chunk_length` it is a StructuredWriter."""

    def item(steps: Any) -> dict[str, Any]:
        return {name: steps[name][-N_FRAMES - 1 :] if name == "obs" else steps[name][-2] for name in FIELDS}

    client = reverb.Client(address)
    if chunk_length is None:
        pattern = item(reverb.structured_writer.create_reference_step(dict.fromkeys(FIELDS)))
        writer = client.structured_writer([reverb.structured_writer.create_config(pattern, TABLE)])
        return writer.append, writer
    kept = max(N_FRAMES + 1, chunk_length)
    writer = client.trajectory_writer(kept, validate_items=False)
    for name in FIELDS:
        writer.configure((name,), num_keep_alive_refs=kept, max_chunk_length=chunk_length)

    def append(step: Any) -> None:
        writer.append(step)
        if writer.episode_steps > N_FRAMES:
            writer.create_item(TABLE, 1.0, item(writer.history))

    return append, writer


def write_steps(address: str, chunk_length: int | None) -> None:
    env, rng = gymnasium.make("CartPole-v1").unwrapped, np.random.default_rng()
    (append, writer), (obs, _) = step_writer(address, chunk_length), env.reset()
    while True:
        for action in rng.integers(0, 2, 512, np.int32):
            result, reward, terminated, truncated, _ = env.step(action)
            append(dict(zip(FIELDS, (obs, action, np.float32(reward), terminated, truncated), strict=True)))
            obs = env.reset()[0] if terminated else result
        writer.flush(512)


def write_chunks(address: str, envs: int, length: int) -> None:
    env = gymnasium.make_vec("CartPole-v1", envs, vectorization_mode="vector_entry_point")
    writer, rng = reverb.Client(address).trajectory_writer(1), np.random.default_rng()
    env.reset()
    while True:  # single frames: the least that it can send
        actions = rng.integers(0, 2, (length, envs), np.int32)
        results = zip(*(env.step(action)[:4] for action in actions), strict=True)
        writer.append([actions, *map(np.stack, results)])
        writer.create_item(TABLE, 1.0, [column[-1] for column in writer.history])
        writer.flush(2)


def collect(item_steps: int, write: Callable[..., None], *arguments: Any) -> Rate:
    with server(max(1, CAPACITY["S"] // item_steps)) as address, contextlib.ExitStack() as writers:
        client = reverb.Client(address)
        for _ in range(WORKERS):
            writers.enter_context(running(write, address, *arguments))

        def stored() -> int:
            return client.server_info()[TABLE].rate_limiter_info.insert_stats.completed * item_steps

        wait_until(stored, "Reverb's first item")
        return counter_rate(stored, COLLECT_S)


def fill(address: str, workload: str, chunk_length: int) -> dict[str, Any]:
    """Returns an item like those that it wrote."""
    (append, writer), frames = step_writer(address, chunk_length), harness.frames(workload, 512)
    rest = dict(zip(FIELDS[1:], (np.int32(0), np.float32(1), np.False_, np.False_), strict=True))
    until = time.monotonic() + FILL_S
    while time.monotonic() < until:
        for frame in frames:
            append({"obs": frame} | rest)
        writer.flush(256)
    writer.flush()
    return {"obs": frames[: N_FRAMES + 1]} | rest


def sample(address: str, item: dict[str, Any], prioritized: bool, streams: int) -> Rate:
    stream = reverb.TrajectoryDataset(
        address,
        TABLE,
        shapes={name: tf.TensorShape(x.shape) for name, x in item.items()},
        dtypes={name: tf.as_dtype(x.dtype) for name, x in item.items()},
        max_in_flight_samples_per_worker=2 * BATCH,
        num_workers_per_iterator=1,
    ).batch(BATCH, drop_remainder=True)
    dataset = stream
    if streams > 1:
        dataset = tf.data.Dataset.range(streams).interleave(
            lambda _: stream, streams, num_parallel_calls=streams, deterministic=False
        )
    batches, client = dataset.prefetch(1).as_numpy_iterator(), reverb.Client(address)
    priorities = PRIORITIES.tolist()

    def work() -> int:
        keys = next(batches).info.key
        if prioritized:
            client.mutate_priorities(TABLE, dict(zip(keys.tolist(), priorities, strict=True)))
        return BATCH

    return rate(work, SAMPLE_S)


def main() -> None:
    processes.set_forkserver_preload(["gymnasium", "reverb", "tensorflow"])
    if "--chunks" in sys.argv:
        for envs, length in ((1024, 32), (4096, 16)):
            with harness.attempt("collect", f"{envs} NumPy envs × {length} steps") as report:
                report(collect(envs * length, write_chunks, envs, length))
    elif "collect" in harness.TASKS:
        for mode, chunk_length in (("StructuredWriter", None), ("TrajectoryWriter", 32)):
            with harness.attempt("collect", mode) as report:
                report(collect(1, write_steps, chunk_length))
    for task, workload, prioritized in harness.sampling_tasks():
        for chunk_length in (1, N_FRAMES + 1):
            with (
                harness.attempt(task, f"chunks of {chunk_length}") as report,
                server(CAPACITY[workload], prioritized) as address,
            ):
                item = fill(address, workload, chunk_length)
                for streams in (1, 2):
                    report(sample(address, item, prioritized, streams), f"streams: {streams}")
    os._exit(0)  # TensorFlow's iterators would wait for servers that have gone


if __name__ == "__main__":
    main()
