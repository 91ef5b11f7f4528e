"""Time limits, retries, threads, progress during a long wait, and waiting inside an async actor."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import numbers
import reprlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from stepstream.support.logs import log

T = TypeVar("T")
SLICE_S = 0.5
"""The longest that an actor holds a call open. Ray cannot cancel one whose caller has given up or died."""
ANSWER_S = 2.0
"""Past a deadline, a call that was already made still has this long to answer."""
RETRY_S = 0.05
"""The pause before a call to an absent actor is tried again."""
LONG_S = 5.0
"""A wait that has lasted this long shows its progress."""


class _LastResort(logging.Handler):
    """Prints to standard error where logging has not been set up, as Python does for warnings."""

    def emit(self, record: logging.LogRecord) -> None:
        if not log.hasHandlers():
            print(self.format(record), file=sys.stderr, flush=True)


progress = logging.getLogger("stepstream.progress")
"""The log of what a long wait is for. Its `info` is shown, unless its level or `stepstream`'s is raised."""
progress.setLevel(progress.level or logging.INFO)
progress.addHandler(_LastResort())
progress.addFilter(lambda record: record.levelno >= log.level)


class Expired(TimeoutError):
    """A Deadline has passed. Its message says what was being waited for."""


class Deadline:
    """A time limit in seconds from now, or None for no limit, on waiting for `what`."""

    def __init__(self, timeout: float | None, what: str) -> None:
        check_timeout(timeout)
        self.timeout, self.what = timeout, what
        self._began = time.monotonic()

    @property
    def waited(self) -> float:
        return time.monotonic() - self._began

    @property
    def left(self) -> float:
        return math.inf if self.timeout is None else self.timeout - self.waited

    def slice(self, longest: float = SLICE_S) -> float:
        """How long the next call may wait."""
        return max(0.0, min(longest, self.left))

    def check(self, grace_s: float = 0) -> None:
        """Raises Expired once the limit is `grace_s` past."""
        if self.left + grace_s <= 0:
            raise Expired(f"waited {self.timeout:g} s for {self.what}")


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
        hint = (
            "" if isinstance(timeout, numbers.Real | str) else "; give a tree by its keyword, such as like="
        )
        raise ValueError(
            f"timeout={reprlib.repr(timeout)} must be at least 0 seconds, or None for no limit{hint}"
        )


def polling(timeout: float | None, pause_s: float) -> Iterator[None]:
    """The turns of a loop that looks for something: one at once, and one after each pause until `timeout`."""
    deadline = Deadline(timeout, "")
    yield
    while deadline.left > 0:
        time.sleep(deadline.slice(pause_s))
        yield


def retry(
    attempt: Callable[[], T],
    again: type[Exception] | Callable[[Exception], bool],
    deadline: Deadline | None = None,
    *,
    longest_pause_s: float = RETRY_S,
) -> T:
    """The first result of `attempt`, which must be safe to repeat.

    `again` is the class of error that deserves another try, or a test for one. Pauses double from RETRY_S
    up to `longest_pause_s`. Past the deadline it raises Expired, with the last error as its `__context__`.
    """
    pause_s = RETRY_S
    while True:
        try:
            return attempt()
        except Exception as error:
            if not (isinstance(error, again) if isinstance(again, type) else again(error)):
                raise
            if deadline is not None:
                deadline.check()
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, longest_pause_s)


def spawn(work: Callable[[], object], name: str) -> threading.Thread:
    """Starts a thread that does not keep the process alive."""
    thread = threading.Thread(target=work, name=f"stepstream-{name}", daemon=True)
    thread.start()
    return thread


@contextlib.contextmanager
def holding(lock: threading.RLock, deadline: Deadline, grace_s: float = 0) -> Iterator[None]:
    """Holds the lock for the block. It waits no longer for it than the deadline allows.

    An interrupt can leave the lock held. It is re-entrant so that its own thread can still go on.
    """
    while not lock.acquire(timeout=RETRY_S):
        deadline.check(grace_s)
    try:
        yield
    finally:
        lock.release()


class Changes:
    """The coroutines that wait for some state. Only those whose wait is over are woken."""

    def __init__(self) -> None:
        self._waiting: dict[object, Callable[[], None]] = {}
        self._is_check_due = False

    def notify(self) -> None:
        """Says that the state may have changed."""
        if self._waiting and not self._is_check_due:
            self._is_check_due = True
            asyncio.get_running_loop().call_soon(self._check_all)

    async def until(self, attempt: Callable[[], T], wait_s: float, done: Callable[[T], object] = bool) -> T:
        """The first result that is `done`, or the last one after `wait_s`."""
        if done(result := attempt()) or wait_s <= 0:
            return result
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[T] = loop.create_future()

        def check(is_last: bool = False) -> None:
            try:
                if not answer.done() and (done(result := attempt()) or is_last):
                    answer.set_result(result)
            except Exception as error:
                answer.set_exception(error)

        self._waiting[answer], timer = check, loop.call_later(wait_s, check, True)
        try:
            return await answer
        finally:
            timer.cancel()
            del self._waiting[answer]

    def _check_all(self) -> None:
        self._is_check_due = False
        for check in self._waiting.values():
            check()
