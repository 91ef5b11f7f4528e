"""The simulators alone, through their own APIs: actions are drawn beforehand, and nothing is kept.

A step that a simulator spends on a reset is not counted.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.host.tasks import ATARI, CARTPOLE, CORES, LANDER, TASKS
from benchmarks.host.turns import Side
from benchmarks.processes import Team, Work

_DRAWN = 1009
_POOLS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "cartpole": (CARTPOLE, (512, 2048), {}),
    "lander-envpool": (LANDER, (16, 64), {}),
    "pong": ("Pong-v5", (16,), {"stack_num": 1, "repeat_action_probability": 0.25}),
}
"""EnvPool's id, the lanes for each core that are tried, and its settings."""


@contextlib.contextmanager
def alone(task: str, trial_s: float) -> Iterator[Side]:
    """The fastest way to run the task's simulator on all the cores: a process for each, or threads in one."""
    with contextlib.ExitStack() as stack:
        teams = {
            threads: stack.enter_context(Team(_ways, [(task, threads)] * (CORES // threads)))
            for threads in ([1] if task == "lander" else [1, CORES])
        }
        windows = {
            mode: functools.partial(team.window, mode)
            for threads, team in teams.items()
            for mode in _makers(task, threads)
        }
        for window in windows.values():
            window(trial_s)  # waits until it is built, and lets the lanes' episodes drift apart
        trials = [[window(trial_s) for window in windows.values()] for _ in range(3)]
        best = list(windows)[np.median(trials, axis=0).argmax()]
        # Between its windows a team is idle, so none of its processes need be suspended.
        yield Side(best, windows[best], [])


def _ways(task: str, threads: int) -> dict[str, Work]:
    return {mode: make() for mode, make in _makers(task, threads).items()}


def _makers(task: str, threads: int) -> dict[str, functools.partial[Work]]:
    """What one process can run on that many threads, by the name of the whole side's mode."""
    if task == "lander":
        return {f"{CORES} processes that each step one environment": functools.partial(_lander)}
    makers = {}
    for lanes in (threads * each for each in _POOLS[task][1]):
        shape = (
            f"{CORES} processes of {lanes} lanes" if threads == 1 else f"{lanes} lanes on {threads} threads"
        )
        makers[f"EnvPool, {shape}"] = functools.partial(_pool, task, lanes, lanes, threads)
        if threads > 1:
            makers[f"EnvPool, {shape}, async"] = functools.partial(_pool, task, lanes, lanes // 2, threads)
        if task == "pong":
            makers[f"ALE, {shape}"] = functools.partial(_ale, lanes, threads)
    return makers


def _actions(task: str, lanes: int) -> Iterator[Any]:
    rng = np.random.default_rng(0)
    return itertools.cycle(rng.integers(TASKS[task].n_actions, size=(_DRAWN, lanes), dtype=np.int32))


def _lander() -> Work:
    import gymnasium

    env = gymnasium.make(LANDER, disable_env_checker=True)
    env.reset(seed=0)
    actions = np.random.default_rng(0).integers(TASKS["lander"].n_actions, size=_DRAWN).tolist()

    def work() -> int:
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        return len(actions)

    return work


def _ale(lanes: int, threads: int) -> Work:
    from ale_py import AtariVectorEnv

    env = AtariVectorEnv("pong", lanes, num_threads=threads, stack_num=1, **ATARI)
    env.reset()
    actions = _actions("pong", lanes)

    def work() -> int:
        _, _, terminated, truncated, _ = env.step(next(actions))
        return lanes - np.count_nonzero(terminated | truncated)

    return work


def _pool(task: str, lanes: int, batch: int, threads: int) -> Work:
    import envpool

    warnings.filterwarnings("ignore", ".*precision lowered")
    id, _, settings = _POOLS[task]
    pool = envpool.make_gymnasium(id, num_envs=lanes, batch_size=batch, num_threads=threads, **settings)
    pool.async_reset()
    actions = _actions(task, batch)

    def work() -> int:
        _, _, terminated, truncated, info = pool.recv()
        pool.send(next(actions), info["env_id"])
        return batch - np.count_nonzero(terminated | truncated)

    return work
