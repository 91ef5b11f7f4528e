"""The newest sequences that a learner has not had, for `sequences(fresh=)`.

The learner keeps the record, so it outlives any shard. The sequences that each shard has completed since it
was last asked go on top of a stack, and are taken from there.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from stepstream.control.shard.buffer_server import BufferClient
from stepstream.support.waiting import ANSWER_S, Deadline, holding
from stepstream_proto.codec import Array

_KEPT = 1 << 16
"""A sequence is no longer fresh once so many newer ones are waiting."""


class Fresh:
    """One learner's record of sequences."""

    def __init__(self, shards: Sequence[BufferClient]) -> None:
        self._shards, self._since = shards, [dict[int, int]() for _ in shards]
        self._stack, self._had = np.empty(0, np.int64), set[int]()
        self._turn = threading.RLock()

    @contextlib.contextmanager
    def newest(self, n: int, deadline: Deadline) -> Iterator[list[int]]:
        """The ids of up to `n` of them, newest first, for one thread at a time.

        They stay fresh if the block raises.
        """
        with holding(self._turn, deadline, ANSWER_S):
            pairs = zip(self._shards, self._since, strict=True)
            answers = [
                wait() for wait in [each.until(deadline).newest.send(since, _KEPT) for each, since in pairs]
            ]
            self._since = [since for since, _ in answers]
            ids, ages = np.concatenate([found for _, found in answers]).T
            stack = np.concatenate([self._stack, ids[np.argsort(-ages, kind="stable")]])[-_KEPT:]
            if len(self._had) > 2 * _KEPT:
                self._had.intersection_update(stack.tolist())
            found: list[int] = []
            while len(stack) and (missing := n - len(found)):
                found += [each for each in stack[::-1][:missing].tolist() if each not in self._had]
                stack = stack[:-missing]
            self._stack = np.concatenate([stack, np.array(found[::-1], np.int64)])
            yield found
            self._had.update(found)  # also those that had been overwritten

    def mark(self, ids: Array) -> None:
        """Takes note that the learner has had those sequences."""
        if len(self._had) < 4 * _KEPT:  # or it has stopped asking for fresh ones
            self._had.update(ids.tolist())
