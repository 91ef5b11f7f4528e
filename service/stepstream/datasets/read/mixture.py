"""Shuffled batches from one dataset or several, each of which gives a fixed share of the rows.

Which member gives a row follows from the row's number alone. So the count of rows given is all the state
that there is, and the shares hold in every batch, not only on average.
"""

from __future__ import annotations

import contextlib
import fractions
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stepstream.datasets.read.iterators import Pass, Position
from stepstream.datasets.read.loader import Loader
from stepstream.datasets.read.members import Member
from stepstream.datasets.read.shuffle import Rows, Shuffle, ShuffleOptions
from stepstream.replay.sampling.blocks import GoalDraw
from stepstream_proto.codec import Array
from stepstream_proto.tree import Tree

_BLOCK_BYTES = 4 << 20
"""Rows are gathered about this many bytes at a time, and batches are views of that."""
_WEIGHT_STEPS = 720_720 * 1000
"""Weights count in this many parts of their sum, which most small sums divide."""


class Mixture(NamedTuple):
    """All that decides a reader's batches. Without `weights`, an epoch has each member's rows once."""

    members: Sequence[Member]
    weights: Sequence[float] | None
    rows: Rows
    options: ShuffleOptions
    size: int
    epochs: int | None

    def shuffles(self) -> list[Shuffle]:
        """Each member's plan. Raises ValueError if one must give rows for ever or by weight, and has none."""
        options = self.options._replace(buffer_bytes=self.options.buffer_bytes // len(self.members))
        shuffles = [Shuffle(member, self.rows, options) for member in self.members]
        needed = [each for each, weight in zip(shuffles, self.weights or (), strict=False) if weight]
        if self.epochs is None and not any(each.share for each in shuffles):
            needed = shuffles
        for shuffle in needed:
            if not shuffle.share:
                rows = "steps" if self.rows.windows.cut else f"sequence of {self.rows.windows.length} steps"
                raise ValueError(
                    f"{shuffle.member.label} has nothing for shard {options.shard} to repeat, as it gets no "
                    f"{rows}; add more steps"
                )
        return shuffles

    def batches(self, start: Position, part: Pass) -> Iterator[tuple[Tree, Position]]:
        """The batches after `start[0]` rows, of one process's part of its shard.

        They run on across loads and epochs, so only the last may be short.
        """
        (index, count), (given,), size = self.options.shard, start, self.size
        options = self.options._replace(shard=(index * part.processes + part.process, count * part.processes))
        shuffles, kind = self._replace(options=options).shuffles(), self.rows.block_type()
        lengths = [len(shuffle.share) for shuffle in shuffles]
        weights = lengths if self.weights is None else _whole_weights(self.weights)
        total = None if self.epochs is None else self.epochs * sum(lengths)
        if total is not None and options.drop_last:
            total -= (total - given) % size
        stops = [None] * len(weights) if total is None else _counts(weights, total)
        with contextlib.ExitStack() as stack:
            loaders = [
                stack.enter_context(contextlib.closing(Loader(*each, part.number)))
                for each in zip(shuffles, _counts(weights, given), stops, strict=True)
            ]
            while total is None or given < total:
                n = size * max(1, _BLOCK_BYTES // (size * kind.row_bytes))
                if total is not None and (left := total - given) < n:
                    n = left - left % size or left
                gamma = self.rows.goal_decay
                block = kind.block_for(n, None if gamma is None else GoalDraw(gamma, np.empty(n, np.int64)))
                for loader, places in zip(loaders, _places(weights, given, n), strict=True):
                    loader.fill(block, places)
                for batch in block.finish().batches(min(size, n)):
                    given += min(size, n)
                    yield batch, (given,)


def _whole_weights(weights: Sequence[float]) -> list[int]:
    exact = [fractions.Fraction(weight) for weight in weights]
    return [max(round(weight / sum(exact) * _WEIGHT_STEPS), weight > 0) for weight in exact]


def _counts(weights: Sequence[int], rows: int) -> list[int]:
    """How many of the first `rows` each member gives. Each takes its share of what those before it left."""
    counts = []
    for index, weight in enumerate(weights):
        counts.append(rows * weight // max(1, sum(weights[index:])))
        rows -= counts[-1]
    return counts


def _places(weights: Sequence[int], given: int, n: int) -> Iterator[Array]:
    """Which of the `n` rows after the first `given` each member gives, as `_counts` has it."""
    left = np.arange(n)
    for index, weight in enumerate(weights):
        if weight == (rest := sum(weights[index:])):
            yield left
            left = left[:0]
            continue
        before, over = divmod(given * weight, rest)
        is_own = np.diff((over + np.arange(len(left) + 1) * weight) // rest) > 0
        yield left[is_own]
        left, given = left[~is_own], given - before
