"""A lock that keeps a second writer out of a dataset's or a checkpoint's folder.

The lock belongs to the process that took it, and ends with its block or its death. `flock` alone does not
give that: a forked child shares the lock, and holds it for as long as it lives. So a child closes its copy.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator

from stepstream.errors import ConfigError
from stepstream.support.logs import log

_IN_A_JOBS_FOLDER = "/runtime_resources/working_dir_files/"
_descriptors: set[int] = set()
"""The file descriptors through which this process holds a lock."""


@contextlib.contextmanager
def exclusive(descriptor: int, folder: object, in_use: str) -> Iterator[None]:
    """Locks `descriptor` for the block, and then closes it. Raises ConfigError(in_use) if another has it."""
    owner = os.getpid()
    _descriptors.add(descriptor)
    try:
        if _IN_A_JOBS_FOLDER in str(folder):
            raise ConfigError(
                f"{folder} is in the job's own folder, which Ray deletes; give a path outside it"
            )
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(in_use) from None
        except OSError:  # as on some network file systems
            log.warning("%s cannot be locked, so take care that nothing else writes there", folder)
        yield
    finally:
        if os.getpid() == owner:  # a child that leaves the block must not unlock its parent's folder
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # also for a child that C code forked, past the hook
            _descriptors.remove(descriptor)
            os.close(descriptor)


def _close_in_child() -> None:
    while _descriptors:
        os.close(_descriptors.pop())


os.register_at_fork(after_in_child=_close_in_child)
