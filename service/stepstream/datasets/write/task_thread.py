"""A thread that works one task behind its caller, which so never gets more than one ahead."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class TaskThread:
    """A thread that runs one task while the next is prepared. Every later call raises a task's error."""

    def __init__(self, name: str) -> None:
        self.pool = ThreadPoolExecutor(1, f"stepstream-{name}")
        self._task: Future[None] | None = None

    def run(self, task: Callable[[], None]) -> None:
        self.wait()
        self._task = self.pool.submit(task)

    def wait(self) -> None:
        if self._task is not None:
            self._task.result()

    def check(self) -> None:
        if self._task is not None and self._task.done():
            self._task.result()
