"""Shows what the actors of an embedded Ray print, by following their log files.

Ray's own log monitor takes a process, mixes in Ray's messages, and loses the last lines before a stop.
"""

import contextlib
import re
import sys
import threading
from pathlib import Path

_NOISE = re.compile(r":(job_id|actor_name|task_name):|.*Target machine feature \+prefer-no-")
"""Ray's own markers, and XLA's false alarm as it loads a program on a CPU with AVX-512."""


def follow_logs(folder: Path, ended: threading.Event) -> None:
    """Copies the logs in `folder` to standard output and error, up to their last line once `ended` is set."""
    shown: dict[Path, int] = {}  # Bytes of each file.
    is_last = False
    while not is_last:
        is_last = ended.wait(timeout=0.25)
        with contextlib.suppress(OSError, ValueError):  # The folder has gone, or the stream is closed.
            for path in folder.glob("worker-*.???"):
                if (size := path.stat().st_size) != (start := shown.get(path, 0)):
                    # Ray rotates a long log, which then starts again.
                    shown[path] = _show(path, start if start < size else 0, size, is_last)


def _show(path: Path, start: int, end: int, is_last: bool) -> int:
    """Prints whole lines, and returns how far it got. It stops at `end`, so no actor holds up the others."""
    stream = sys.stderr if path.suffix == ".err" else sys.stdout
    with path.open("rb") as file:
        file.seek(start)
        while start < end and (line := file.readline()) and (is_last or line.endswith(b"\n")):
            start += len(line)
            if not _NOISE.match(text := line.decode(errors="replace").rstrip("\n")):
                with contextlib.suppress(OSError, ValueError):  # Or the lines before it would be shown again.
                    print(f"(pid={path.stem.rpartition('-')[2]}) {text}", file=stream, flush=True)
    return start
