"""What datasets and checkpoints both need of a local folder."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
from collections.abc import Iterator

from stepstream.errors import ConfigError

_IN_A_JOBS_FOLDER = "/runtime_resources/working_dir_files/"

log = logging.getLogger("stepstream")


@contextlib.contextmanager
def exclusive(descriptor: int, folder: object, in_use: str) -> Iterator[None]:
    """Locks `descriptor` until the block or this process ends, and closes it. `in_use` is the refusal."""
    if _IN_A_JOBS_FOLDER in str(folder):
        log.warning("%s is in the job's own folder, which Ray deletes; give an absolute path", folder)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(in_use) from None
        except OSError:  # as on some network file systems
            log.warning("%s cannot be locked, so take care that nothing else writes there", folder)
        yield
    finally:
        os.close(descriptor)


def sync(folder: str | os.PathLike[str]) -> None:
    """Makes a rename in it survive a power cut, where the file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
