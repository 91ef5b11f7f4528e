"""What the peers' programs for `benchmarks.host` share: how they take turns with their parent.

The parent sends None for the next mode, and is answered with its name, or None after the last. It sends a
number of seconds for a window, and is answered with the steps a second.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection

from benchmarks.host.tasks import TASKS
from benchmarks.peers.harness import QUICK
from benchmarks.timing import window

Wait = Callable[[], int]
"""Waits for steps to be stored, and returns how many have been since its last call."""
Mode = Callable[[], AbstractContextManager[Wait]]


def capacity(task: str) -> int:
    return TASKS[task].capacity // (4 if QUICK else 1)


def serve(task: str, modes: Mapping[str, Mode], warm_up: int | None = None) -> None:
    """A mode is timed after `warm_up` steps, or once its buffer is full. A quick run tries only the first."""
    (number,) = (int(flag.removeprefix("--pipe=")) for flag in sys.argv if flag.startswith("--pipe="))
    pipe = Connection(number)
    pipe.recv()
    for name, mode in list(modes.items())[: 1 if QUICK else None]:
        with mode() as wait:
            stored = 0
            while stored < (warm_up or capacity(task)):
                stored += wait()
            pipe.send(name)
            while (seconds := pipe.recv()) is not None:
                window(wait, seconds / 3)  # takes whatever had piled up
                pipe.send(window(wait, seconds))
    pipe.send(None)
