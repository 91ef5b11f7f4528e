"""The Crew: the workers of a collection, wherever they run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from stepstream.datasets.format.manifest import Built
from stepstream.datasets.write.planner import Planner


class Crew(Protocol):
    """What `collect` needs of a backend."""

    @property
    def restarts(self) -> int:
        """How many times a worker has been replaced."""

    @property
    def pids(self) -> tuple[int | None, ...]:
        """Each worker's process; None while it has none."""

    def built(self) -> list[Built]:
        """What the first workers have built, once they have."""

    def write(self, planner: Planner, on_progress: Callable[[], None]) -> None:
        """Has every missing part written, and recorded in `planner`."""
