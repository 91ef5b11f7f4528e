"""Carries out a Shuffle's plan: each load is read, on a few threads, while the one before is in use."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from stepstream.datasets.read.shuffle import LoadPlan, Segment, Shuffle
from stepstream.datasets.read.step_buffer import Read, StepBuffer
from stepstream.replay.sampling.blocks import Block
from stepstream.support.waiting import RETRY_S, Deadline
from stepstream_proto.codec import Array
from stepstream_workers.cgroups import usable_cores

_MOST_THREADS = 4


class Load(NamedTuple):
    """Some segments in memory."""

    buffer: StepBuffer
    places: Array
    """Where each of their windows starts."""
    read: Read
    goal_seed: int = 0


def load_segments(shuffle: Shuffle, segments: Sequence[Segment]) -> Load:
    """Reads the segments. The windows come in the segments' order, and within each lane by lane."""
    spec, rows = shuffle.spec, shuffle.rows
    *bases, size = itertools.accumulate(
        (segment.extent.places(spec.depth) for segment in segments), initial=0
    )
    buffer = StepBuffer(shuffle.groups.spec, spec, size, shuffle.member.first_worker)

    def add(segment: Segment, at: int) -> Array:
        first, starts = buffer.add(shuffle.groups.another(), segment.extent, at), segment.starts
        every = (first[:, None] + np.arange(len(starts)) * starts.step).reshape(-1)
        own: Array = every[segment.chosen[0] % len(starts) :][: len(segment.chosen)]
        return own

    with ThreadPoolExecutor(min(_MOST_THREADS, usable_cores()), "stepstream-read") as pool:
        added = pool.map(add, segments, bases)
        from stepstream.replay.sampling import reader  # noqa: F401 (Numba loads while the threads wait for files)

        places = np.concatenate(list(added))
    if rows.goal_decay is not None:
        buffer.last_places  # noqa: B018 (worked out here, and not by the thread that waits for a batch)
    return Load(buffer, places, buffer.reader(rows.block_type(), rows.windows.length, rows.gamma))


class Loader:
    """Rows `start` to `stop - 1` of a shuffle, in their shuffled order. It holds two loads at most."""

    def __init__(self, shuffle: Shuffle, start: int, stop: int | None, pass_number: int = 0) -> None:
        self._shuffle, self._plans = shuffle, shuffle.loads(start, stop, pass_number)
        self._thread = ThreadPoolExecutor(1, "stepstream-load")
        self._kept: tuple[list[Segment], Load] | None = None
        """The only load that there is, which the next epoch only shuffles again."""
        self._current: Load | None = None
        self._used = 0
        self._order(next(self._plans, None))

    def take(self, n: int, deadline: Deadline | None = None) -> tuple[Load, Array]:
        """A load, and the places of up to `n` next rows in it. After an error, that load is tried again."""
        if self._current is None or self._used == len(self._current.places):
            assert self._next is not None
            self._current = None
            while deadline is not None and not wait([self._next], RETRY_S).done:
                deadline.check()
            try:
                self._current, self._used = self._next.result(), 0
            finally:
                self._order(self._plan if self._current is None else next(self._plans, None))
        places = self._current.places[self._used : self._used + n].copy()
        self._used += len(places)
        return self._current, places

    def fill(self, block: Block, at: Array) -> None:
        """Writes the next rows to those of the block."""
        while len(at):
            load, places = self.take(len(at))
            these, at = at[: len(places)], at[len(places) :]
            if block.goals is not None:
                block.goals.seeds[these] = places + load.goal_seed
            load.read(block, these, places)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _order(self, plan: LoadPlan | None) -> None:
        self._plan = plan
        self._next: Future[Load] | None = None if plan is None else self._thread.submit(self._load, plan)

    def _load(self, plan: LoadPlan) -> Load:
        segments = sorted(
            plan.segments, key=lambda each: (each.stretch.worker, each.starts[0], each.chosen[0])
        )
        if self._kept is not None and self._kept[0] == segments:
            load = self._kept[1]
        else:
            self._kept = None
            load = load_segments(self._shuffle, segments)
        places = load.places
        if self._shuffle.is_one_load:
            self._kept, places = (segments, load), places.copy()
        rng = np.random.default_rng(plan.seed)
        rng.shuffle(places)
        return load._replace(places=places[plan.skipped :], goal_seed=int(rng.integers(1 << 53)))
