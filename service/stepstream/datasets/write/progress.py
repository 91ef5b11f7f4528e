"""How far a collection has come, and showing that on a terminal or in a log."""

from __future__ import annotations

import datetime
import sys
import time
from typing import NamedTuple

from stepstream.support.units import short_count, short_size

_LOG_EVERY_S = 10.0


class Progress(NamedTuple):
    """How far a collection has come, as `collect(progress=)` is told of it."""

    steps: int
    """The steps made so far, in this run and earlier ones. It falls when a worker dies within a part."""
    total: int
    """The steps that the dataset will have."""
    nbytes: int
    """The bytes written so far."""
    steps_per_s: float
    """The rate over the last few seconds."""
    restarts: int
    """How many times a worker has been replaced."""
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
        from rich import progress as bars
        from rich.console import Console

        columns = bars.BarColumn(None), bars.TaskProgressColumn(), bars.TextColumn("{task.description}")
        self._bar = bars.Progress(*columns, console=Console(stderr=True), refresh_per_second=4)
        self._task, self._logged = self._bar.add_task(""), -_LOG_EVERY_S

    def show(self, progress: Progress) -> None:
        if sys.stderr.isatty():
            self._bar.update(
                self._task, total=progress.total, completed=progress.steps, description=str(progress)
            )
            self._bar.start()
        elif time.monotonic() - self._logged >= _LOG_EVERY_S or progress.steps == progress.total:
            self._logged = time.monotonic()
            print(f"{progress.steps / progress.total:4.0%} {progress}", file=sys.stderr, flush=True)

    def close(self) -> None:
        self._bar.live.stop()
