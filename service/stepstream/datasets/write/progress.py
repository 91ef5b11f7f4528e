"""How far a collection has come, and showing that on a terminal or in a log."""

from __future__ import annotations

import datetime
import sys
import time
from typing import Any, NamedTuple

from stepstream.support.units import short_count, short_size

_LOG_EVERY_S = 10.0


class Progress(NamedTuple):
    """How far a collection has come. `steps` and `total` count steps, and `nbytes` bytes written."""

    steps: int
    """Made so far, in this run and earlier ones. It falls when a worker dies with a part unfinished."""
    total: int
    nbytes: int
    steps_per_s: float
    """Over the last few seconds."""
    restarts: int
    pids: tuple[int | None, ...]
    """Each worker's process, on its own node; None while it is being replaced."""

    @property
    def seconds_left(self) -> float | None:
        return (self.total - self.steps) / self.steps_per_s if self.steps_per_s > 0 else None

    def __str__(self) -> str:
        left = "?" if self.seconds_left is None else datetime.timedelta(seconds=round(self.seconds_left))
        return (
            f"{short_count(self.steps)}/{short_count(self.total)} steps, {short_count(self.steps_per_s)} "
            f"steps/s, {short_size(self.nbytes)}, {left} left"
        )


class ProgressDisplay:
    """A bar on standard error where that is a terminal, and otherwise a line now and then."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._logged = -_LOG_EVERY_S

    def show(self, progress: Progress) -> None:
        if sys.stderr.isatty():
            self._draw(progress)
        elif time.monotonic() - self._logged >= _LOG_EVERY_S or progress.steps == progress.total:
            self._logged = time.monotonic()
            print(f"{progress.steps / progress.total:4.0%} {progress}", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def _draw(self, progress: Progress) -> None:
        if self._bar is None:
            from rich import progress as bars
            from rich.console import Console

            columns = bars.BarColumn(None), bars.TaskProgressColumn(), bars.TextColumn("{task.description}")
            self._bar = bars.Progress(*columns, console=Console(stderr=True), refresh_per_second=4)
            self._task = self._bar.add_task(str(progress), total=progress.total)
            self._bar.start()
        self._bar.update(self._task, completed=progress.steps, description=str(progress))
