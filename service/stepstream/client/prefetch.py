"""Batches drawn ahead of need, many to a block."""

from __future__ import annotations

import collections
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, suppress
from typing import Generic, TypeVar

from stepstream.errors import ServiceStopped
from stepstream.support.waiting import ANSWER_S, RETRY_S, Deadline, spawn

T = TypeVar("T")
Fetch = Callable[[int, int, Deadline], Iterator[T]]
"""Draws a block of batches, given the index of the first and their count."""

_BLOCK_S = 0.02
"""A block holds about what the learner takes in this time, so a slow learner's batches stay fresh."""


class _UntilStopped(Deadline):
    """A deadline that never passes, since giving up a wait would waste what a limiter has granted so far."""

    is_stopped = False

    def check(self, grace_s: float = 0) -> None:
        if self.is_stopped:
            raise ServiceStopped("this iterator is closed")


class OnDemand(Generic[T]):
    """Draws a block when the last is used up. Blocks double in size, up to `most` batches."""

    def __init__(self, fetch: Fetch[T], most: int = 1) -> None:
        self._fetch, self._most, self._next = fetch, most, 0

    def __call__(self, deadline: Deadline) -> Iterator[T]:
        count = min(self._most, self._next + 1)
        batches = self._fetch(self._next, count, deadline)
        self._next += count
        return batches


class Fetcher(Generic[T]):
    """Keeps one block ready behind the one in use, and at most `limit()` batches in both.

    A learner that has to wait has two blocks on order, which two `threads` draw side by side.
    """

    def __init__(self, fetch: Fetch[T], limit: Callable[[], int], threads: int = 1) -> None:
        self._fetch, self._limit = fetch, limit
        self._orders: queue.SimpleQueue[tuple[Future[Iterator[T]], int, int] | None] = queue.SimpleQueue()
        self._blocks: collections.deque[tuple[Future[Iterator[T]], int]] = collections.deque()
        self._next, self._taken, self._lifetime = 0, (0.0, 0), _UntilStopped(None, "")
        self._order(1)
        # Not an executor, whose threads would keep the process from ending while they wait for rows.
        self._threads = [spawn(self._run, "prefetch") for _ in range(threads)]

    def take(self, deadline: Deadline) -> Iterator[T]:
        """The next block. Call it from one thread at a time, once the last block is used up."""
        began, used = self._taken
        if len(self._blocks) == 1:
            fitting = int(_BLOCK_S * used / max(time.monotonic() - began, 1e-9))
            self._order(max(1, min(fitting, 4 * used, self._limit() // 2)))
        block, count = self._blocks[0]
        while not block.done():
            self._lifetime.check()
            if used or deadline.waited > ANSWER_S:  # the first block has only just been asked for
                deadline.check()
            wait([block], 0.1)
        self._blocks.popleft()  # also if it failed, so that the next call gets the next block
        self._taken = time.monotonic(), count
        return block.result()

    def stop(self) -> None:
        self._lifetime.is_stopped = True
        for _ in self._threads:
            self._orders.put(None)

    def join(self) -> None:
        self.stop()
        for thread in self._threads:
            thread.join(30)

    def _order(self, count: int) -> None:
        block: Future[Iterator[T]] = Future()
        self._blocks.append((block, count))
        self._orders.put((block, self._next, count))
        self._next += count

    def _run(self) -> None:
        while (order := self._orders.get()) and not self._lifetime.is_stopped:
            block, first, count = order
            try:
                block.set_result(self._fetch(first, count, self._lifetime))
            except BaseException as error:
                block.set_exception(error)
            del order, block  # so that the batches' memory is free as soon as the learner is done with it


class Stream(Iterator[T]):
    """An endless iterator that threads may share. Unlike a generator, it survives a timeout or an interrupt.

    `refill` gives its next items, and `waiting` the deadline for each wait. `recall` is given that
    deadline if an interrupt, or anything else, keeps what `refill` gave from the learner.
    """

    def __init__(
        self,
        refill: Callable[[Deadline], Iterator[T]],
        waiting: Callable[[], AbstractContextManager[Deadline]],
        on_close: Callable[[], None] = lambda: None,
        recall: Callable[[Deadline], None] = lambda _: None,
    ) -> None:
        self._refill, self._waiting, self._recall = refill, waiting, recall
        self._line: collections.deque[int] = collections.deque()
        """The ids of the threads that wait. One that an interrupt left here takes up its place again."""
        self._line_moved = threading.Condition()
        self._items: Iterator[T] = iter(())
        self._finalizer = weakref.finalize(self, on_close)

    def __next__(self) -> T:
        for item in self._items:
            return item
        if not self._finalizer.alive:
            raise StopIteration
        deadline = None
        try:
            with self._waiting() as deadline:
                return self._in_turn(deadline)
        except BaseException:
            if deadline is not None:
                self._recall(deadline)
            raise

    def close(self) -> None:
        """Stops drawing ahead, and ends the iteration. Dropping the iterator does as much."""
        self._items = iter(())
        self._finalizer()

    def _in_turn(self, deadline: Deadline) -> T:
        """Lets threads in one by one, in the order they came. With a lock, a quick one keeps others out."""
        thread = threading.get_ident()
        try:
            if thread not in list(self._line):
                self._line.append(thread)
            while self._line[0] != thread:
                deadline.check()
                with self._line_moved:
                    self._line_moved.wait_for(lambda: self._line[0] == thread, RETRY_S)
            for item in self._items:  # another thread has refilled it meanwhile
                return item
            items = self._refill(deadline)
            first, self._items = next(items), items
            return first
        finally:
            with suppress(ValueError):
                self._line.remove(thread)
            with self._line_moved:
                self._line_moved.notify_all()
