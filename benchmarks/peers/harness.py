"""What the peers' programs share: the workloads' data, and how a result goes back to the parent."""

from __future__ import annotations

import contextlib
import json
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.timing import Rate

MARK = "RESULT "
BATCH, N_FRAMES, WORKERS = 256, 4, 2
ALPHA, BETA = 0.6, 0.4
SAMPLING = {"S": ("S", False), "S-prioritized": ("S", True), "P": ("P", False)}
"""Each sampling task's workload, and whether it is prioritized. The other task is `collect`."""
EPISODE_STEPS = {"S": 22, "P": 500}
PRIORITIES = np.random.default_rng(0).random(BATCH) + 0.1

QUICK = "--quick" in sys.argv
TASKS = [argument for argument in sys.argv[1:] if not argument.startswith("--")]
CAPACITY = {"S": 62_500, "P": 2000} if QUICK else {"S": 1_000_000, "P": 100_000}
COLLECT_S, SAMPLE_S = (0.2, 0.05) if QUICK else (1.0, 0.4)


def frames(workload: str, count: int) -> Any:
    rng = np.random.default_rng(0)
    if workload == "S":
        return rng.standard_normal((count, 4), np.float32)
    return rng.integers(0, 256, (count, 84, 84), np.uint8)


def stacks(workload: str, count: int, axis: int) -> tuple[Any, Any]:
    """`obs` and `next_obs` of that many consecutive steps, with their frames along `axis`."""
    single = frames(workload, count + N_FRAMES)
    stacked = np.stack([single[first : first + count + 1] for first in range(N_FRAMES)], axis)
    return stacked[:-1].copy(), stacked[1:].copy()


@contextlib.contextmanager
def attempt(task: str, mode: str) -> Iterator[Callable[..., None]]:
    """Yields the function that reports a rate. If the block raises, that is reported, and the rest go on."""

    def send(**fields: Any) -> None:
        print(f"\n{MARK}{json.dumps({'task': task} | fields)}", flush=True)

    def report(rate: Rate, variant: str = "") -> None:
        send(mode=", ".join(filter(None, (mode, variant))), rate=rate)

    try:
        yield report
    except Exception as error:
        traceback.print_exc()
        send(mode=mode, error=f"{type(error).__name__}: {error}".splitlines()[0][:200])


def sampling_tasks() -> Iterator[tuple[str, str, bool]]:
    return ((task, *SAMPLING[task]) for task in TASKS if task in SAMPLING)
