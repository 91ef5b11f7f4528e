"""Carries out a Shuffle's plan: each load is read, on a few threads, while the one before is in use."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from stepstream.datasets.read.shuffle import Segment, Shuffle
from stepstream.datasets.read.step_buffer import Read, StepBuffer
from stepstream.support.waiting import RETRY_S, Deadline
from stepstream_proto.codec import Array
from stepstream_workers.cgroups import usable_cores

_MOST_THREADS = 4


class Load(NamedTuple):
    """Some segments in memory."""

    keys: Array
    """The key of the step at each place."""
    places: Array
    """Where each of their windows starts."""
    read: Read
    goal_seed: int = 0


def load_segments(shuffle: Shuffle, segments: Sequence[Segment]) -> Load:
    """Reads the segments. The windows come in the segments' order, and within each lane by lane."""
    extents, places = [segment.extent for segment in segments], []
    with ThreadPoolExecutor(min(_MOST_THREADS, usable_cores()), "stepstream-read") as pool:
        buffer = StepBuffer(shuffle.groups, shuffle.spec, extents, shuffle.member.first_worker, pool.map)
    for segment, first in zip(segments, buffer.firsts, strict=True):
        every = (first[:, None] + np.arange(len(segment.starts)) * segment.starts.step).reshape(-1)
        places.append(every[segment.chosen[0] % len(segment.starts) :][: len(segment.chosen)])
    return Load(buffer.keys, np.concatenate(places), buffer.reader(shuffle.rows))


def _shuffled_loads(shuffle: Shuffle, stop: int, pass_number: int, start: int) -> Iterator[Load]:
    """The loads that have the rows from `start` to `stop - 1`, counting on through the epochs."""
    options, held = shuffle.options, None
    first_epoch, skipped = divmod(start, len(shuffle.share) or 1)
    for epoch in itertools.count(first_epoch) if shuffle.share else ():
        for index, segments in enumerate(shuffle.loads(epoch, pass_number)):
            if start >= stop:
                return
            if skipped >= (rows := sum(len(segment.chosen) for segment in segments)):
                skipped -= rows
                continue
            segments.sort(key=lambda each: (each.stretch.worker, each.starts[0], each.chosen[0]))
            if segments != held:
                load = load_segments(shuffle, segments)
            # The only load that there is stays, and the next epoch only shuffles it again.
            held, places = (segments, load.places.copy()) if shuffle.is_one_load else (None, load.places)
            seed = [options.seed, epoch, 1 + options.shard[0], index, shuffle.member.first_lane]
            rng = np.random.default_rng(seed + [pass_number] * bool(pass_number))
            rng.shuffle(places)
            yield load._replace(places=places[skipped:], goal_seed=int(rng.integers(1 << 53)))
            start, skipped = start + rows - skipped, 0


class Loader:
    """Rows `start` to `stop - 1` of a shuffle, in their shuffled order. It holds two loads at most."""

    def __init__(self, shuffle: Shuffle, start: int, stop: int, pass_number: int = 0) -> None:
        self._loads_from = functools.partial(_shuffled_loads, shuffle, stop, pass_number)
        self._loads, self._row = self._loads_from(start), start
        self._current = self._next = self._read_next()
        self._left: Array = np.empty(0, np.int64)

    def take(self, n: int, deadline: Deadline | None = None) -> tuple[Load, Array]:
        """A load, and the places of up to `n` next rows in it. After an error, that load is tried again."""
        if not len(self._left):
            self._current = self._next
            while deadline is not None and not wait([self._current], RETRY_S).done:
                deadline.check()
            if self._current.exception():
                self._loads = self._loads_from(self._row)
            self._next = self._read_next()
            self._left = self._current.result().places
        places, self._left = self._left[:n], self._left[n:]
        self._row += len(places)
        return self._current.result(), places

    def _read_next(self) -> Future[Load]:
        """Its thread ends with the load, so a Loader needs no closing."""
        return ThreadPoolExecutor(1, "stepstream-load").submit(next, self._loads)
