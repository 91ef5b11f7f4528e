"""Shuffled batches from one dataset or several, each of which gives a fixed share of the rows.

Which member gives a row follows from the row's number alone. So the count of rows given is all the state
that there is, and the shares hold in every batch, not only on average.
"""

from __future__ import annotations

import fractions
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stepstream.datasets.read.iterators import Pass, Position
from stepstream.datasets.read.loader import Loader
from stepstream.datasets.read.members import Member
from stepstream.datasets.read.shuffle import Shuffle, ShuffleOptions
from stepstream.datasets.read.step_buffer import Rows
from stepstream.replay.sampling.blocks import GoalDraw
from stepstream_proto.codec import Array
from stepstream_proto.tree import Tree

_BLOCK_BYTES = 4 << 20
"""Rows are gathered about this many bytes at a time, and batches are views of that."""
_WEIGHT_STEPS = 720_720 * 1000
"""Weights count in this many parts of their sum, which most small sums divide."""


class Mixture(NamedTuple):
    """All that decides the order of a reader's rows. Without `weights`, an epoch has each member's once."""

    members: Sequence[Member]
    weights: Sequence[float] | None
    rows: Rows
    options: ShuffleOptions
    epochs: int | None

    def shuffles(self) -> list[Shuffle]:
        """Each member's plan. Raises ValueError if one must give rows for ever or by weight, and has none."""
        options = self.options._replace(buffer_bytes=self.options.buffer_bytes // len(self.members))
        plans = [Shuffle(member, self.rows, options) for member in self.members]
        has_no_end = self.epochs is None and not any(plan.share for plan in plans)
        for index, plan in enumerate(plans):
            if not plan.share and (has_no_end or (self.weights and self.weights[index])):
                windows = self.rows.windows
                kind = "steps" if windows.cut else f"sequence of {windows.length} steps"
                raise ValueError(
                    f"{plan.member.label} has nothing for shard {options.shard} to repeat, as it gets no "
                    f"{kind}; add more steps"
                )
        return plans

    def batches(self, size: int, start: Position, part: Pass) -> Iterator[tuple[Tree, Position]]:
        """The batches after `start[0]` rows, of one process's part of its shard.

        They run on across loads and epochs, so only the last may be short.
        """
        (index, count), (given,) = self.options.shard, start
        options = self.options._replace(shard=(index * part.processes + part.process, count * part.processes))
        plans, kind = self._replace(options=options).shuffles(), self.rows.block_type()
        lengths = [len(plan.share) for plan in plans]
        shares = lengths if self.weights is None else _whole_weights(self.weights)
        total = sys.maxsize if self.epochs is None else self.epochs * sum(lengths)
        if options.drop_last:
            total -= (total - given) % size
        spans = zip(plans, _deal(shares, given), _deal(shares, total), strict=True)
        loaders = [Loader(plan, first, stop, part.number) for plan, (first, _), (stop, _) in spans]
        from stepstream.replay.sampling import reader  # noqa: F401 (Numba loads while threads wait for files)

        while given < total:
            n = min(size * max(1, _BLOCK_BYTES // (size * kind.row_bytes)), total - given)
            n = n - n % size or n
            block = kind.block_for(n, GoalDraw.of(self.rows.goal_decay, np.zeros(n)))
            for loader, (_, at) in zip(loaders, _deal(shares, given, n), strict=True):
                while len(at):
                    load, places = loader.take(len(at))
                    these, at = at[: len(places)], at[len(places) :]
                    if block.goals is not None:
                        block.goals.seeds[these] = places + load.goal_seed
                    load.read(block, these, places)
            for batch in block.finish().batches(min(size, n)):
                given += min(size, n)
                yield batch, (given,)


def _whole_weights(weights: Sequence[float]) -> list[int]:
    exact = [fractions.Fraction(weight) for weight in weights]
    return [max(round(weight / sum(exact) * _WEIGHT_STEPS), weight > 0) for weight in exact]


def _deal(weights: Sequence[int], given: int, n: int = 0) -> Iterator[tuple[int, Array]]:
    """For each member: how many of the first `given` rows it gives, and which of the next `n`.

    Each takes its share of what those before it left.
    """
    left = np.arange(n)
    for index, weight in enumerate(weights):
        rest = max(1, sum(weights[index:]))
        before, over = divmod(given * weight, rest)
        is_own = (
            np.ones(len(left), bool)
            if weight == rest
            else np.diff((over + np.arange(len(left) + 1) * weight) // rest) > 0
        )
        yield before, left[is_own]
        left, given = left[~is_own], given - before
