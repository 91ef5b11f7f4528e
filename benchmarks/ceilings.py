"""What the service is held against: its own unroll alone, and the loop a JAX user writes in one process."""

from __future__ import annotations

import importlib.util
from typing import Any

import numpy as np

from benchmarks.processes import Team, Work
from benchmarks.report import NotMeasured
from benchmarks.timing import Rate
from stepstream import Config
from stepstream.runtime.jobs import job_of
from stepstream_workers import device
from stepstream_workers.loading.job import Job

LOOP_SHAPES = [(512, 128), (2048, 128), (8192, 32)]
"""Environments and scan lengths that the loop may choose from."""


def unroll_alone(config: Config, seconds: float) -> Rate:
    with unrollers(config) as team:
        return team.rate("unroll", seconds)


def unrollers(config: Config) -> Team:
    """As many processes as the service has workers, set up as its workers are. Their mode is `unroll`."""
    count = config.workers.count
    settings = job_of(config), float(config.workers.gpus), device.cpu_threads(count + 1)
    return Team(_unroll, [(worker, *settings) for worker in range(count)])


def _unroll(worker: int, job: Job, gpus: float, threads: int) -> dict[str, Work]:
    device.prepare(gpus, threads)
    from stepstream_workers.compiled.unroll import Unroll

    unroll = Unroll(job, worker, packed=False)
    in_flight = [unroll.dispatch()]

    def work() -> int:
        in_flight.append(unroll.dispatch())  # so that the device never waits for Python
        pending = in_flight.pop(0)
        pending.wait()
        unroll._spare.append(pending.result.sections)  # as `fetch` does, less its copy
        return job.envs * job.unroll

    return {"unroll": work}


def in_process_loop(seconds: float, quick: bool) -> tuple[Rate, str]:
    """Steps/s of S with gymnax, and the settings that won: it tries one thread and all, and each shape."""
    if importlib.util.find_spec("gymnax") is None:
        raise NotMeasured('it needs gymnax: pip install ".[gymnax]"')
    shapes, cores = [(256, 32)] if quick else LOOP_SHAPES, device.cpu_threads(1)
    with Team(_loops, [(1, shapes)]) as one, Team(_loops, [(cores, shapes)]) as every:
        teams = {1: one, cores: every}
        for team in (one, every):
            team.window(shapes[0], 0)  # neither is timed while the other compiles
        threads, shape = max(
            ((threads, shape) for threads in teams for shape in shapes),
            key=lambda choice: teams[choice[0]].window(choice[1], seconds / 3),
        )
        return teams[threads].rate(shape, seconds), f"{shape[0]} envs × {shape[1]} steps, threads: {threads}"


def _loops(threads: int, shapes: list[tuple[int, int]]) -> dict[tuple[int, int], Work]:
    device.prepare(0, threads)
    return {shape: _loop(*shape) for shape in shapes}


def _loop(envs: int, length: int) -> Work:
    """gymnax's auto-resetting step under vmap, jit and scan. Stacks reach the host, and are not stored."""
    import gymnax
    import jax
    import jax.numpy as jnp

    env, params = gymnax.make("CartPole-v1")

    def step(carry: Any, inputs: Any) -> tuple[Any, Any]:
        (state, stack), (key, action) = carry, inputs
        keys = jax.random.split(key, envs)
        obs, state, reward, terminated, truncated, _ = jax.vmap(env.step, (0, 0, 0, None))(
            keys, state, action, params
        )
        older = jnp.where((terminated | truncated)[:, None], 0, stack[:, 4:])
        stack = jnp.concatenate([older, obs], axis=1)
        return (state, stack), (stack, reward, terminated, truncated)

    @jax.jit
    def scan(key: Any, carry: Any) -> tuple[Any, Any, Any]:
        key, for_steps, for_actions = jax.random.split(key, 3)
        actions = jax.random.randint(for_actions, (length, envs), 0, 2)
        carry, results = jax.lax.scan(step, carry, (jax.random.split(for_steps, length), actions))
        return key, carry, (actions, *results)

    @jax.jit
    def begin(key: Any) -> Any:
        obs, state = jax.vmap(env.reset, (0, None))(jax.random.split(key, envs), params)
        return state, jnp.pad(obs, ((0, 0), (12, 0)))

    latest = scan(jax.random.key(0), begin(jax.random.key(1)))

    def work() -> int:
        nonlocal latest
        results, latest = latest[2], scan(*latest[:2])
        for array in results:
            np.asarray(array)
        return envs * length

    return work
