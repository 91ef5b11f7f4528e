"""Timing work in fresh processes, each of which starts JAX with settings of its own."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Self

import psutil

from benchmarks.timing import PATIENCE_S, WINDOWS, Rate, window

Work = Callable[[], int]
Builder = Callable[..., Mapping[Any, Work]]

_modes: dict[Hashable, Work] = {}  # in a child


class Team:
    """A process for each of `arguments`. There `build(*arguments)` returns the modes that can be timed."""

    def __init__(self, build: Builder, arguments: Sequence[tuple[Any, ...]]) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._pools = [ProcessPoolExecutor(1, spawn) for _ in arguments]
        self._pids = [pool.submit(os.getpid) for pool in self._pools]
        self._building = [
            pool.submit(_build, build, own) for pool, own in zip(self._pools, arguments, strict=True)
        ]

    def window(self, mode: Hashable, seconds: float) -> float:
        """Items a second, over all the processes working at once."""
        for future in self._building:
            future.result(PATIENCE_S)
        running = [pool.submit(_window, mode, seconds) for pool in self._pools]
        return sum(future.result(PATIENCE_S) for future in running)

    def rate(self, mode: Hashable, seconds: float) -> Rate:
        self.window(mode, seconds / 3)
        return Rate.of([self.window(mode, seconds) for _ in range(WINDOWS)])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for pool, pid in zip(self._pools, self._pids, strict=True):
            if kind is not None:  # it may be stuck
                with contextlib.suppress(Exception):
                    os.kill(pid.result(0), signal.SIGKILL)
            pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def suspended(processes: Sequence[psutil.Process]) -> Iterator[None]:
    """Keeps them off the cores meanwhile. Any that has ended is passed over."""
    with contextlib.ExitStack() as stack:
        for process in processes:
            stack.callback(_signal, process, signal.SIGCONT)
            _signal(process, signal.SIGSTOP)
        yield


def _signal(process: psutil.Process, number: signal.Signals) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process.send_signal(number)


def _build(build: Builder, arguments: tuple[Any, ...]) -> None:
    _modes.update(build(*arguments))
    for work in _modes.values():
        work()


def _window(mode: Hashable, seconds: float) -> float:
    work = _modes[mode]
    work()  # finishes at once if it was left in flight while the process idled
    return window(work, seconds)
