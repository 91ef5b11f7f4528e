"""Rates as medians of three windows. Only the standard library is used, so the peers' venvs can import it."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

WINDOWS = 3
PATIENCE_S = 180.0


class Rate(NamedTuple):
    median: float
    low: float
    high: float

    @staticmethod
    def of(windows: list[float]) -> Rate:
        return Rate(statistics.median(windows), min(windows), max(windows))


def window(work: Callable[[], int], seconds: float) -> float:
    """Repeats `work`, which returns how many items it did, and gives the items a second."""
    began, items = time.perf_counter(), 0
    while True:
        items += work()
        if (elapsed := time.perf_counter() - began) >= seconds:
            return items / elapsed


def rate(work: Callable[[], int], seconds: float) -> Rate:
    """After a first call, which may compile, and half a window to warm up."""
    work()
    window(work, seconds / 2)
    return Rate.of([window(work, seconds) for _ in range(WINDOWS)])


def counter_rate(count: Callable[[], float], seconds: float, repeats: int = WINDOWS) -> Rate:
    """How fast other processes raise a running total. A window lasts until the total has moved."""

    def read() -> tuple[float, float]:
        asked = time.perf_counter()
        return count(), (asked + time.perf_counter()) / 2

    time.sleep(seconds / 3)
    windows, (before, began) = [], read()
    while len(windows) < repeats:
        time.sleep(seconds)
        total, now = read()
        if total > before:
            windows.append((total - before) / (now - began))
            before, began = total, now
        elif now - began > PATIENCE_S:
            raise TimeoutError(f"the count stood at {total:g} for {PATIENCE_S:g} s")
    return Rate.of(windows)


def wait_until(condition: Callable[[], object], what: str, poll_s: float = 0.05) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {PATIENCE_S:g} s for {what}")
        time.sleep(poll_s)
