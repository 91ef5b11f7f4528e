"""stepstream's side: a worker for each core, and one shard."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil

import stepstream
from benchmarks import service
from benchmarks.host import tasks
from benchmarks.host.turns import Side
from benchmarks.timing import counter_rate
from stepstream import Config, Policy

# Steps are counted a chunk at a time, so chunks are kept to a small part of a window.
_SETTINGS: dict[str, dict[str, Any]] = {
    "cartpole": {"env.id": f"envpool/{tasks.CARTPOLE}", "workers.envs": 2048, "workers.unroll": 32},
    "lander": {"env.id": f"gymnasium/{tasks.LANDER}", "workers.envs": 32, "workers.unroll": 64},
    "lander-envpool": {"env.id": f"envpool/{tasks.LANDER}", "workers.envs": 128, "workers.unroll": 32},
    "pong": {
        "env.id": "ale/pong",
        "env.kwargs": tasks.ATARI,
        "frame_stack.n_frames": tasks.N_FRAMES,
        "frame_stack.layout": "stacked",
        "workers.envs": 16,
        "workers.unroll": 32,
    },
}


class Service(NamedTuple):
    side: Side
    workers: list[psutil.Process]


def config(task: str, policy: str, quick: bool) -> Config:
    """`policy` is `mlp` or `random`. `quick` makes the lanes, and the capacity, 16 times fewer."""
    settings = {
        "workers.count": tasks.CORES,
        "workers.gpus": 0,
        "replay.capacity": tasks.TASKS[task].capacity,
    }
    settings |= _SETTINGS[task]
    if policy == "mlp":
        settings |= {"policy.id": f"{__name__}:mlp_policy", "policy.kwargs": {"task": task}}
    if quick:
        settings |= {key: settings[key] // 16 for key in ("workers.envs", "replay.capacity")}
    return stepstream.load_config(None, settings)


@contextlib.contextmanager
def serving(config: Config) -> Iterator[Service]:
    """Its processes are all of this one's descendants, but for the simulators alone and a later peer."""
    with service.full(config) as run, _without_silence_warnings():

        def window(seconds: float) -> float:
            return counter_rate(lambda: run.stats().steps_stored, seconds, 1).median

        workers = [psutil.Process(worker.pid) for worker in run.stats().workers]
        family = set(psutil.Process().children(recursive=True))
        family -= {psutil.Process(team.pid) for team in multiprocessing.active_children()}
        yield Service(Side("stepstream", window, list(family)), workers)


@contextlib.contextmanager
def _without_silence_warnings() -> Iterator[None]:
    """The service takes a suspended worker for a frozen one, and says so. A restart is still reported."""

    def is_news(record: logging.LogRecord) -> bool:
        return "it is frozen" not in str(record.msg)

    (log := logging.getLogger("stepstream")).addFilter(is_news)
    try:
        yield
    finally:
        log.removeFilter(is_news)


def mlp_policy(env: Any, key: Any, task: str) -> Policy:
    import jax

    def act(layers: Any, key: Any, obs: Any, state: Any, ctx: Any) -> tuple[Any, Any, Any]:
        x = tasks.inputs(task, obs[None])[0]
        for weights, biases in layers[:-1]:
            x = jax.nn.relu(x @ weights + biases)
        return jax.random.categorical(key, x @ layers[-1][0] + layers[-1][1]), state, {}

    return Policy(act, tasks.layers(task))
