"""Shows what the actors of an embedded Ray print, by following their log files.

Ray's own log monitor takes a process, mixes in Ray's messages, and loses the last lines before a stop.
"""

import contextlib
import re
import sys
import threading
from pathlib import Path

from stepstream.support.waiting import spawn

_NOISE = re.compile(r":(job_id|actor_name|task_name):|.*Target machine feature \+prefer-no-")
"""Ray's own markers, and XLA's false alarm as it loads a program on a CPU with AVX-512."""


class ActorOutput:
    """Copies the logs in `folder` to this process's standard output and error, until `close`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shown: dict[Path, int] = {}  # Bytes of each file.
        self._closed = threading.Event()
        self._thread = spawn(self._follow, "output")

    def close(self) -> None:
        """Returns once all that has been printed is shown."""
        self._closed.set()
        self._thread.join(5)

    def _follow(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closed.wait(timeout=0.25)
            with contextlib.suppress(OSError, ValueError):  # The folder has gone, or the stream is closed.
                for path in self._folder.glob("worker-*.???"):
                    self._show(path, is_last)

    def _show(self, path: Path, is_last: bool) -> None:
        size, start = path.stat().st_size, self._shown.get(path, 0)
        if size == start:
            return
        with path.open("rb") as file:
            file.seek(start if start < size else 0)  # Ray rotates a long log.
            while (line := file.readline()) and (is_last or line.endswith(b"\n")):
                self._shown[path] = file.tell()
                if not _NOISE.match(text := line.decode(errors="replace").rstrip("\n")):
                    stream = sys.stderr if path.suffix == ".err" else sys.stdout
                    print(f"(pid={path.stem.rpartition('-')[2]}) {text}", file=stream, flush=True)
                if file.tell() >= size:  # Or an actor that never stops printing would hold up the others.
                    return
